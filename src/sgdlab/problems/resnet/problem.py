"""Image classification with the ResNet, as a problem."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field

from sgdlab.core.presentation import Presentation
from sgdlab.core.problem import Batches, ProblemMetadata, Trainer
from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.data.prepared import Data
from sgdlab.data.sources import FOLDER_SOURCE, SOURCES
from sgdlab.optim.grids import Hyperparameters
from sgdlab.problems.images import ImageProblem, validated_dataclass
from sgdlab.problems.resnet.backends import select_backend, should_use_cpu_kernel
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.errors import StudyError
from sgdlab.utils.records import Count, Fraction, NonNegativeInteger

# Planning needs neither torch nor numba, so the methods import them.
if TYPE_CHECKING:
    from torch import Tensor, nn

    from sgdlab.problems.resnet.model import Classifier

# The hooks that receive the model, and so may attach hooks to its layers or replace them.
_HOOKS_WITH_MODEL = ("loss", "metrics", "parameter_groups", "samples")


def _validate_depth(depth: int) -> int:
    if depth < 8 or (depth - 2) % 6:
        raise ValueError("must be 6n + 2: 8, 14, 20, 26, …")
    return depth


@validated_dataclass
class ResNet(ImageProblem):
    """Classifies images with a pre-activation ResNet of `depth` layers.

    Training images are padded with `padding` pixels and randomly cropped. `flip` enables random
    horizontal flips for `source: folder`. `initial` is passed to `initialize_weights`.
    """

    depth: Annotated[Count, AfterValidator(_validate_depth)]
    padding: Annotated[NonNegativeInteger, Field(le=32)] = 4
    validation_share: Annotated[Fraction, Field(gt=0)] = 0.1
    initial: Literal["he", "pytorch"] = "he"
    flip: bool = True

    replayable = faster_on_gpu = True
    # The kernels bypass the layers' `forward`, so they would ignore a hook on a layer or a change
    # to it. A subclass that overrides any of _HOOKS_WITH_MODEL must set this to keep the kernels.
    leaves_layers_alone = False

    def data(self, rng: np.random.Generator) -> Mapping[str, Any]:
        """Return the splits of `ImageProblem.data(rng)`, which must have at least two classes."""
        splits = super().data(rng)
        if self.classes < 2:
            raise StudyError(
                f"{self.folder} has one class directory, but the ResNet needs at least two"
            )
        return splits

    def model(self, data: Mapping[str, Any]) -> "nn.Module":
        """Return an untrained `Classifier` for the training images of `data`."""
        from sgdlab.problems.resnet.model import Classifier, build_preresnet

        images, rng = data["train"][0], self.stream("weights")
        network = build_preresnet(self.depth, images.shape[-1], self.classes, rng, self.initial)
        return Classifier(network, images)

    def loss(self, model: "nn.Module", images: "Tensor", labels: "Tensor") -> "Tensor":
        """Return the mean cross entropy of `model` on `images` and `labels`."""
        from torch.nn.functional import cross_entropy

        return cross_entropy(model(images), labels)

    def metrics(self, model: "nn.Module", images: "Tensor", labels: "Tensor") -> dict[str, Any]:
        """Return the loss and the error rate of `model` on `images` and `labels`, in float64."""
        from torch.nn.functional import cross_entropy

        logits = model(images).double()
        error = (logits.argmax(1) != labels).double().mean()
        return {"loss": cross_entropy(logits, labels), "error": error}

    def chance(self, data: Mapping[str, Any]) -> dict[str, float]:
        """Return the test error of the majority class of `data`, minus two standard errors."""
        labels = data["test"][1]
        error = 1 - np.bincount(labels).max() / len(labels)
        return (
            {"test_error": error - 2 * np.sqrt(error * (1 - error) / len(labels))} if error else {}
        )

    def draw_augmentations(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batches:
        """Return `indices` with each crop's top, left and horizontal flip, drawn from `rng`."""
        top, left = rng.integers(0, 2 * self.padding + 1, (2, *indices.shape))
        allows_flip = self.flip if self.source == FOLDER_SOURCE else SOURCES[self.source].flip
        flipped = rng.integers(0, 2 if allows_flip else 1, indices.shape)
        return np.stack([indices, top, left, flipped], axis=1)

    def augment(self, images: "Tensor", labels: "Tensor", *draws: "Tensor") -> tuple[Any, ...]:
        """Return `images`, cropped and flipped according to `draws`, and `labels`."""
        from sgdlab.problems.resnet.augment import crop_and_flip

        return crop_and_flip(images, self.padding, *draws), labels

    def evaluation_batch(self, device: str) -> int:
        """Return the batch size for evaluation on `device`."""
        return 32 if device == "cpu" else 1000  # on a CPU the activations stay in the cache

    def accelerate(self, model: "Classifier", config: TrainerConfig, device: str) -> "nn.Module":
        """Return `model` with the fastest layers that compute the same for `config` on `device`."""
        from sgdlab.problems.resnet.flat_parameters import flatten_parameters

        inherits_model, inherits_hooks = self._inherits("model"), self._inherits(*_HOOKS_WITH_MODEL)
        if inherits_model and (self.leaves_layers_alone or inherits_hooks):
            model.network = select_backend(model.network, config, device)
        is_elementwise = config.optimizer.path is None and config.decay_on == "all"
        # This applies on a CPU too, so that a run with `prefers_gpu` can resume on either device.
        if config.prefers_gpu and is_elementwise and inherits_model and inherits_hooks:
            flatten_parameters(model.network)
        return model

    def _inherits(self, *method_names: str) -> bool:
        return all(getattr(type(self), name) is getattr(ResNet, name) for name in method_names)

    def compiles(self, config: TrainerConfig) -> bool:
        """Return whether `trainer` supports `config`; never in a subclass, which may differ."""
        return type(self) is ResNet and config.supports_kernels and should_use_cpu_kernel(config)

    def trainer(
        self, config: TrainerConfig, hyperparameters: Hyperparameters, data: Data
    ) -> Trainer:
        """Return the compiled trainer for `config` and `hyperparameters` on `data`."""
        from sgdlab.problems.resnet.kernels.trainer import ResNetTrainer

        return ResNetTrainer(
            self,
            config,
            hyperparameters,
            data,
            depth=self.depth,
            padding=self.padding,
            initial=self.initial,
        )

    @exclude_from_cache_key
    def presentation(self) -> Presentation:
        """Return the titles and labels for the report."""
        return Presentation(
            title="ResNet",
            data=self.data_title,
            model=f"PreResNet-{self.depth} in {{precision}}",
            unit="images",
            curves={
                "validation_loss": "validation loss (cross entropy, nats)",
                "test_error": "test error (share of images)",
                "lr": "step size δ",
            },
            headline="test_error",
            table="table3",
        )

    @exclude_from_cache_key
    def get_metadata(self) -> ProblemMetadata:
        """Return the split sizes, and time and memory estimates from `depth`."""
        # A layer has 16,000 weights on average, and stores 9 floats per pixel for backpropagation.
        return ProblemMetadata(
            self.sizes(),
            ("loss", "error"),
            step_seconds=self.depth * 5e-5,
            sample_seconds=self.depth * 3e-5,
            step_bytes=self.depth * 16 * 16_000,
            sample_bytes=self.depth * 4 * 9 * self.shape[0] ** 2,
        )
