"""The `Trainer` of the compiled autoencoder. It imports torch only to export weights."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sgdlab.core.problem import Batches
from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.data.prepared import Data
from sgdlab.kernels.optimizer import CompiledTrainer
from sgdlab.optim.grids import Hyperparameters
from sgdlab.problems.autoencoder.kernels.network import CompiledAutoencoder
from sgdlab.problems.autoencoder.samples import SAMPLE_COUNT, encode_samples
from sgdlab.problems.autoencoder.weights import Matrices

if TYPE_CHECKING:
    from torch import Tensor


def compute_mean_loss(
    reconstruct: Callable[[NDArray[np.uint8]], NDArray[np.float32]],
    images: NDArray[np.uint8],
    batch_size: int = 256,
) -> float:
    """Return the squared error of `reconstruct` per image, on `images` in `batch_size` batches."""
    total = 0.0
    for start in range(0, len(images), batch_size):
        batch = images[start : start + batch_size]
        errors = reconstruct(batch) - batch.reshape(len(batch), -1) / np.float32(255)
        total += float(np.einsum("ij,ij->i", errors, errors).sum(dtype=np.float64))
    return total / len(images)


class AutoencoderTrainer(CompiledTrainer):
    """Trains the autoencoder with the initial weights `matrices` on `data`.

    `samples` returns None unless `records_samples` is set.
    """

    def __init__(
        self,
        matrices: Matrices,
        config: TrainerConfig,
        hyperparameters: Hyperparameters,
        data: Data,
        records_samples: bool,
    ) -> None:
        super().__init__(config, hyperparameters)
        self._records_samples = records_samples
        self._images = {name: split[0] for name, split in data.splits.items()}
        images = self._images["train"]
        self._network = CompiledAutoencoder(matrices, self.rule, images, self.weight_decay)
        self.optimizer = self._network.optimizer
        self.dump, self.restore = self._network.dump, self._network.restore

    def train(
        self, batches: Batches, _first_step: int, learning_rates: list[float] | None
    ) -> float:
        """Step on `batches` at `learning_rates`; return the mean loss, or NaN if diverged."""
        return self._network.train(batches[:, 0], self.compute_coefficients(learning_rates))

    def evaluate(self, splits: list[str]) -> dict[str, float]:
        """Return `<split>_loss` for each of `splits`."""
        reconstruct = self._network.reconstruct
        return {
            f"{name}_loss": compute_mean_loss(reconstruct, self._images[name]) for name in splits
        }

    def samples(self) -> Any:
        """Return the first test images and their reconstructions, encoded for JSON."""
        if not self._records_samples:
            return None
        originals = self._images["test"][:SAMPLE_COUNT]
        return encode_samples(originals, self._network.reconstruct(originals))

    def weights(self) -> dict[str, "Tensor"]:
        """Return the `state_dict` of the equivalent PyTorch model."""
        from sgdlab.problems.autoencoder.model import build_autoencoder

        return dict(build_autoencoder(self._network.get_matrices()).state_dict())
