"""The `Trainer` of the compiled ResNet and optimizer. It imports torch only to export weights."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from sgdlab.core.batches import STATISTICS_BATCH_SIZE, draw_statistics_batches
from sgdlab.core.problem import Batches
from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.data.prepared import Data
from sgdlab.kernels.jit import kernel
from sgdlab.kernels.optimizer import CompiledTrainer, FlatOptimizer
from sgdlab.optim.grids import Hyperparameters
from sgdlab.problems.images import ImageProblem
from sgdlab.problems.resnet.kernels.elementwise import NORM_MOMENTUM
from sgdlab.problems.resnet.kernels.network import Backbone, Floats, create_initial_statistics
from sgdlab.problems.resnet.weights import compute_pixel_statistics, initialize_weights

if TYPE_CHECKING:
    from torch import Tensor


@kernel
def _crop_and_normalize(
    images: NDArray[np.uint8], batch: Batches, padding: int, lookup_table: Floats, inputs: Floats
) -> None:
    """Write the crops of `images` that `batch` describes to `inputs`, as `crop_and_flip` does.

    `lookup_table[channel, pixel value]` is the normalized value.
    """
    _, height, width, channel_count = images.shape
    for sample in range(batch.shape[1]):
        index, flipped = batch[0, sample], batch[3, sample]
        top, left = batch[1, sample], batch[2, sample]
        for row in range(height):
            for column in range(width):
                y = row + top - padding
                x = (width - 1 - column if flipped else column) + left - padding
                is_inside = 0 <= y < height and 0 <= x < width
                for channel in range(channel_count):
                    pixel_value = images[index, y, x, channel] if is_inside else 0
                    inputs[sample, row, column, channel] = lookup_table[channel, pixel_value]


def _log_softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    shifted = logits.astype(float) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))  # type: ignore[no-any-return]


class ResNetTrainer(CompiledTrainer):
    """Trains the ResNet `problem`, whose arguments are `depth`, `padding` and `initial`."""

    def __init__(
        self,
        problem: ImageProblem,
        config: TrainerConfig,
        hyperparameters: Hyperparameters,
        data: Data,
        *,
        depth: int,
        padding: int,
        initial: str,
    ) -> None:
        super().__init__(config, hyperparameters)
        self._problem, self._padding = problem, padding
        self._statistics_image_count = config.statistics_images
        # numba compiles once per array type, so all callers get a contiguous, writable one.
        self._splits = {
            name: (np.require(images, requirements=["C", "W"]), labels)
            for name, (images, labels) in data.splits.items()
        }
        image_shape = self._splits["train"][0].shape[1:]
        mean, deviation = compute_pixel_statistics(self._splits["train"][0])[..., None]
        self._lookup_table = (np.arange(256, dtype=np.float32) - mean) / deviation
        rng = problem.stream("weights")
        weights = initialize_weights(depth, image_shape[-1], problem.classes, rng, initial)
        self.optimizer = FlatOptimizer(weights, self.rule, self.weight_decay)
        self._training_backbone = Backbone(
            depth, (config.batch_size, *image_shape), supports_backward=True
        )
        self._evaluation_backbone = Backbone(
            depth, (STATISTICS_BATCH_SIZE, *image_shape), supports_backward=False
        )
        self._running_statistics = create_initial_statistics(depth)
        self._batch_statistics = create_initial_statistics(depth)
        self._head_weight, self._head_bias = self._get_head_views(self.optimizer.weights)

    def _get_head_views(self, flat: Floats) -> tuple[Floats, Floats]:
        """Return the weight and bias of the final linear layer, as views of `flat`."""
        class_count, end = self._problem.classes, len(self.optimizer.weights)
        weight = flat[self._training_backbone.weight_count : end - class_count]
        return weight.reshape(class_count, -1), flat[end - class_count : end]

    def _forward(
        self, backbone: Backbone, split: str, batch: Batches, training: bool
    ) -> tuple[Floats, Floats]:
        """Return the features and the logits of `batch`, which indexes `split`."""
        if batch.shape[1] > len(backbone.inputs):
            raise ValueError(
                f"the batch of {batch.shape[1]} images is larger than the {len(backbone.inputs)} "
                "that the buffers were allocated for"
            )
        images, batch = self._splits[split][0], np.ascontiguousarray(batch)
        _crop_and_normalize(images, batch, self._padding, self._lookup_table, backbone.inputs)
        statistics = self._batch_statistics if training else self._running_statistics
        features = backbone.forward(batch.shape[1], self.optimizer.weights, statistics, training)
        # Unlike BLAS, `einsum` starts no threads.
        return features, np.einsum("if,cf->ic", features, self._head_weight) + self._head_bias

    @np.errstate(all="ignore")
    def train(
        self, batches: Batches, _first_step: int, learning_rates: list[float] | None
    ) -> float:
        """Step on `batches` at `learning_rates`; return the mean loss, or NaN if diverged."""
        optimizer, backbone = self.optimizer, self._training_backbone
        total_loss, samples = 0.0, np.arange(batches.shape[2])
        head_weight_gradient, head_bias_gradient = self._get_head_views(optimizer.gradient)
        coefficient_table = optimizer.tabulate_coefficients(
            len(batches), self.compute_coefficients(learning_rates)
        )
        for batch, coefficients in zip(batches, coefficient_table, strict=True):
            labels = self._splits["train"][1][batch[0]]
            features, logits = self._forward(backbone, "train", batch, True)
            self._running_statistics += NORM_MOMENTUM * (
                self._batch_statistics - self._running_statistics
            )
            log_probabilities = _log_softmax(logits)
            total_loss -= log_probabilities[samples, labels].sum() / len(samples)
            if not math.isfinite(total_loss):
                return math.nan
            logit_gradients = np.exp(log_probabilities)
            logit_gradients[samples, labels] -= 1
            logit_gradients = np.divide(logit_gradients, len(samples), dtype=np.float32)
            np.einsum("ic,if->cf", logit_gradients, features, out=head_weight_gradient)
            logit_gradients.sum(0, out=head_bias_gradient)
            feature_gradients = np.einsum("ic,cf->if", logit_gradients, self._head_weight)
            backbone.backward(optimizer.weights, feature_gradients, optimizer.gradient)
            optimizer.step(coefficients)
        mean_loss = float(total_loss) / len(batches)
        return mean_loss if optimizer.has_finite_weights() else math.nan

    @np.errstate(all="ignore")
    def evaluate(self, splits: list[str]) -> dict[str, float]:
        """Return `<split>_loss` and `<split>_error` for each of `splits`.

        With `statistics_images`, the batch normalization statistics are first recomputed.
        """
        if requested_count := self._statistics_image_count:
            sample_count = len(self._splits["train"][0])
            batches = draw_statistics_batches(self._problem, sample_count, requested_count)
            self._running_statistics[:] = 0
            for batch in batches:
                self._forward(self._evaluation_backbone, "train", batch, True)
                self._running_statistics += self._batch_statistics / len(batches)
        return {
            f"{split}_{name}": value
            for split in splits
            for name, value in self._compute_metrics(split).items()
        }

    def _compute_metrics(self, split: str) -> dict[str, float]:
        labels, batch_size = self._splits[split][1], self._problem.evaluation_batch("cpu")
        samples = np.arange(len(labels))
        centre_offsets = np.full_like(samples, self._padding)
        unaugmented = np.stack([samples, centre_offsets, centre_offsets, np.zeros_like(samples)])
        batches = np.split(unaugmented, range(batch_size, len(labels), batch_size), axis=1)
        logits = np.concatenate(
            [self._forward(self._evaluation_backbone, split, batch, False)[1] for batch in batches]
        )
        loss = -_log_softmax(logits)[samples, labels].mean()
        error = (logits.argmax(1) != labels).mean()
        return {"loss": float(loss), "error": float(error)}

    def samples(self) -> None:
        """Return None: the ResNet records no samples."""

    def weights(self) -> dict[str, "Tensor"]:
        """Return the `state_dict` of the equivalent PyTorch model."""
        import torch

        from sgdlab.problems.resnet.model import (
            find_norm_layers,
            get_running_statistics,
            get_statistics_views,
            load_flat_weights,
        )

        model = self._problem.model({"train": [torch.tensor(self._splits["train"][0])]})
        load_flat_weights(model, self.optimizer.weights)
        norms = find_norm_layers(model)
        torch._foreach_copy_(
            get_running_statistics(norms), get_statistics_views(norms, self._running_statistics)
        )
        return dict(model.state_dict())

    def dump(self) -> bytes:
        """Return the running statistics, weights and optimizer state, serialized."""
        return self._running_statistics.tobytes() + self.optimizer.dump()

    def restore(self, serialized: bytes) -> None:
        """Load `serialized`, a result of `dump`."""
        statistics = self._running_statistics
        statistics.reshape(-1)[:] = np.frombuffer(serialized, np.float32, statistics.size)
        self.optimizer.restore(serialized[statistics.nbytes :])
