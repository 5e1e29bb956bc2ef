"""The deep autoencoder as a problem."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

import numpy as np
from pydantic import Field

from sgdlab.core.presentation import FigureResults, Picture, Presentation
from sgdlab.core.problem import ProblemMetadata, Trainer
from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.data.prepared import Data
from sgdlab.data.sources import FOLDER_SOURCE
from sgdlab.optim.grids import Hyperparameters
from sgdlab.problems.autoencoder.samples import SAMPLE_COUNT, encode_samples
from sgdlab.problems.autoencoder.weights import Matrices, initialize_sparse, initialize_uniform
from sgdlab.problems.images import ImageProblem, validated_dataclass
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.records import Count

# Planning needs neither torch, numba nor matplotlib, so the methods import them.
if TYPE_CHECKING:
    from torch import Tensor, nn


@validated_dataclass
class Autoencoder(ImageProblem):
    """Reconstructs images with a fully connected network.

    `widths` lists the encoder's layers, ending with the code; the decoder mirrors them. `initial`
    selects `initialize_sparse` or, for "pytorch", `initialize_uniform`.
    """

    widths: Annotated[list[Count], Field(min_length=1)]
    initial: Literal["sparse", "pytorch"] = "sparse"

    score = "train_loss"
    entry_defaults: ClassVar[dict[str, Any]] = {"measure": "after_epoch"}
    replayable = True

    def data(self, rng: np.random.Generator) -> Mapping[str, Any]:
        """Return the splits of `ImageProblem.data(rng)` without their labels."""
        return {name: split.images for name, split in super().data(rng).items()}

    def model(self, data: Mapping[str, Any]) -> "nn.Module":
        """Return an untrained network for the image size of `data`."""
        from sgdlab.problems.autoencoder.model import build_autoencoder

        return build_autoencoder(self._initialize_matrices(data["train"][0][0].numel()))

    def loss(self, model: "nn.Module", images: "Tensor") -> "Tensor":
        """Return the squared error of `model`, summed over pixels and averaged over `images`."""
        from torch.nn.functional import mse_loss

        pixels = images.flatten(1) / 255
        return mse_loss(model(pixels), pixels, reduction="sum") / len(pixels)

    def chance(self, data: Mapping[str, Any]) -> dict[str, float]:
        """Return 98% of the training loss of a network that outputs the mean image of `data`."""
        if type(self).loss is not Autoencoder.loss:
            return {}
        (images,) = data["train"]
        variance = sum(row.var(axis=0).sum() for row in np.moveaxis(images, 1, 0)) / 255**2
        return {"train_loss": round(0.98 * variance, 6)}

    def samples(self, model: "nn.Module", data: Mapping[str, Any]) -> Any:
        """Return the first test images of `data` and their reconstructions by `model`, encoded."""
        if not self._records_samples:
            return None
        originals = data["test"][0][:SAMPLE_COUNT]
        outputs = model(originals.flatten(1) / 255)
        return encode_samples(originals.cpu().numpy(), outputs.cpu().numpy())

    @exclude_from_cache_key
    def figures(self, results: FigureResults) -> Iterable[Picture]:
        """Return the figure of the reconstructions in `results`, if they contain any."""
        from sgdlab.problems.autoencoder.figures import plot_reconstructions

        return plot_reconstructions(results)

    @exclude_from_cache_key
    def presentation(self) -> Presentation:
        """Return the titles and labels for the report."""
        return Presentation(
            title="Autoencoder",
            data=self.data_title,
            model="encoder " + "-".join(map(str, self.widths)),
            unit="images",
            curves={
                "train_loss": "training loss (squared error per image)",
                "test_loss": "test loss (squared error per image)",
            },
            headline="train_loss",
            table="table2",
            note="The loss is the squared error per image."
            + " Kumar and Varshney's Table II gives its square root."
            * (self.source != FOLDER_SOURCE),
        )

    @exclude_from_cache_key
    def get_metadata(self) -> ProblemMetadata:
        """Return the split sizes, and time and memory estimates from the number of weights."""
        side, channel_count = self.shape
        widths = [side**2 * channel_count, *self.widths]
        weight_count = 2 * sum(fan_in * fan_out for fan_in, fan_out in pairwise(widths))
        return ProblemMetadata(
            self.sizes(),
            ("loss",),
            step_seconds=weight_count * 1.2e-10,
            sample_seconds=weight_count * 4e-11,
            step_bytes=16 * weight_count,
            sample_bytes=16 * sum(widths),
        )

    def compiles(self, config: TrainerConfig) -> bool:
        """Return whether `trainer` supports `config`; never in a subclass, which may differ."""
        return type(self) is Autoencoder and config.supports_kernels

    def trainer(
        self, config: TrainerConfig, hyperparameters: Hyperparameters, data: Data
    ) -> Trainer:
        """Return the compiled trainer for `config` and `hyperparameters` on `data`."""
        from sgdlab.problems.autoencoder.kernels.trainer import AutoencoderTrainer

        matrices = self._initialize_matrices(data.splits["train"][0][0].size)
        return AutoencoderTrainer(matrices, config, hyperparameters, data, self._records_samples)

    @property
    def _records_samples(self) -> bool:
        """False for the user's images, because figures are committed to git."""
        return self.source != FOLDER_SOURCE

    def _initialize_matrices(self, pixel_count: int) -> Matrices:
        initialize = initialize_uniform if self.initial == "pytorch" else initialize_sparse
        return initialize(pixel_count, self.widths, self.stream("weights"))
