"""The memory layout of the compiled autoencoder, and the calls to its kernels."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sgdlab.kernels.jit import aligned_zeros, round_up
from sgdlab.kernels.optimizer import FlatOptimizer
from sgdlab.kernels.updates import ACCUMULATE, Update
from sgdlab.kernels.vectors import CACHE_LINE_FLOATS, LANES, PAGE_FLOATS, TILE_ROWS
from sgdlab.optim.coefficients import Coefficients
from sgdlab.optim.spec import AdamHyperparameters
from sgdlab.problems.autoencoder.kernels.blocks import DEFERRED_ROW_LENGTH
from sgdlab.problems.autoencoder.kernels.passes import reconstruct_images, train_batches
from sgdlab.problems.autoencoder.weights import Matrices

_EVALUATION_BATCH_SIZE = 8
# The kernel rereads the whole batch for each block, so a larger batch is split into micro-batches.
MAX_MICRO_BATCH_SIZE = 128


def _to_tiles(matrix: NDArray[np.float32], column_count: int) -> NDArray[np.float32]:
    """Return `matrix`, zero-padded to `column_count` columns, as consecutive tiles."""
    padded = np.zeros((round_up(len(matrix), TILE_ROWS), column_count), np.float32)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded.reshape(-1, TILE_ROWS, column_count // LANES, LANES).swapaxes(1, 2).ravel()


def _from_tiles(tiles: NDArray[np.float32], column_count: int) -> NDArray[np.float32]:
    """Return the padded matrix with `column_count` columns that `tiles` stores."""
    blocks = tiles.reshape(-1, column_count // LANES, TILE_ROWS, LANES)
    return blocks.swapaxes(1, 2).reshape(-1, column_count)


class CompiledAutoencoder:
    """An autoencoder with the initial weights `matrices` that trains on `images`.

    `rule` and `weight_decay` are passed to its `FlatOptimizer`.
    """

    def __init__(
        self,
        matrices: Matrices,
        rule: Coefficients | AdamHyperparameters,
        images: NDArray[np.uint8],
        weight_decay: float = 0,
    ) -> None:
        widths = [len(matrix) - 1 for matrix in matrices]
        padded_widths = [round_up(width + 1, 2 * LANES) for width in widths]
        tiled_matrices = [
            *map(_to_tiles, matrices[:-1], padded_widths[1:]),
            _to_tiles(matrices[-1].T, padded_widths[-1]),
        ]
        unit_offsets = np.cumsum([0, *padded_widths])
        weight_offsets = np.cumsum([0, *map(len, tiled_matrices)])
        self._layers = np.column_stack(
            [widths, padded_widths, unit_offsets[:-1], weight_offsets[:-1]]
        )
        # Arrays that are a whole number of pages apart would compete for the same cache sets.
        # Hence the extra cache lines between samples, and the extra rows between the three planes.
        self._sample_stride = round_up(int(unit_offsets[-1]), PAGE_FLOATS) + 9 * CACHE_LINE_FLOATS
        self._scratch = aligned_zeros(np.float32, 3, MAX_MICRO_BATCH_SIZE + 5, self._sample_stride)
        self.optimizer = FlatOptimizer(np.concatenate(tiled_matrices), rule, weight_decay)
        self._state = self.optimizer.state
        self._pixel_count = widths[0]
        self._images = self._flatten_images(images)

    def train(self, batches: NDArray[np.int64], coefficients: Sequence[Coefficients] = ()) -> float:
        """Take one step per row of image indices in `batches`; return the mean loss.

        The result is NaN if the weights diverged. `coefficients` has one entry per step, or one for
        all steps. If it is empty, those of the constructor's `rule` are used.
        """
        if batches.size and not 0 <= batches.min() <= batches.max() < len(self._images):
            raise IndexError(
                f"batches has indices from {batches.min()} to {batches.max()}, but there are "
                f"{len(self._images)} images"
            )
        optimizer = self.optimizer
        table = optimizer.tabulate_coefficients(len(batches), coefficients)
        if batches.shape[1] > MAX_MICRO_BATCH_SIZE:
            loss = float(np.mean(list(map(self._step_with_accumulation, batches, table))))
        else:
            loss = self._run_kernel(batches, table, optimizer.update, batches.shape[1])
            optimizer.step_count += len(batches)
        return loss if optimizer.has_finite_weights() else np.nan

    def _step_with_accumulation(
        self, batch: NDArray[np.int64], coefficients: NDArray[np.float64]
    ) -> float:
        """Take one step with the gradient accumulated over the micro-batches of `batch`."""
        gradient, loss = self.optimizer.gradient, 0.0
        gradient_offset = (gradient.ctypes.data - self._state.ctypes.data) // gradient.itemsize
        update = self.optimizer.update._replace(kind=ACCUMULATE, state_offset=gradient_offset)
        gradient[:] = 0
        for micro_batch in np.array_split(batch, -(-len(batch) // MAX_MICRO_BATCH_SIZE)):
            loss += self._run_kernel(micro_batch[None], coefficients[None], update, len(batch))
        self.optimizer.step(coefficients)
        return loss

    def _run_kernel(
        self,
        batches: NDArray[np.int64],
        coefficient_table: NDArray[np.float64],
        update: Update,
        full_batch_size: int,
    ) -> float:
        return train_batches(
            self._state,
            self._layers,
            self._scratch,
            np.empty((self._pixel_count // TILE_ROWS + 1, DEFERRED_ROW_LENGTH)),
            self._images,
            np.ascontiguousarray(batches),
            full_batch_size,
            coefficient_table,
            update,
            self.optimizer.step_count,
        )

    def get_matrices(self) -> Matrices:
        """Return the current weights, in the format of the constructor's `matrices`."""
        widths, padded_widths, _, offsets = self._layers.T
        end = offsets[-1] + round_up(self._pixel_count, TILE_ROWS) * padded_widths[-1]
        *hidden_tiles, output_tiles = np.split(self._state[0, :end], offsets[1:])
        padded_matrices = [
            *map(_from_tiles, hidden_tiles, padded_widths[1:]),
            _from_tiles(output_tiles, padded_widths[-1]).T,
        ]
        shapes = zip(widths + 1, [*widths[1:], self._pixel_count], strict=True)
        return [
            matrix[:row_count, :column_count]
            for matrix, (row_count, column_count) in zip(padded_matrices, shapes, strict=True)
        ]

    def reconstruct(self, images: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Return the network's outputs for `images`, as [image, pixel]."""
        outputs = np.empty((len(images), self._pixel_count), np.float32)
        scratch = aligned_zeros(np.float32, 3, _EVALUATION_BATCH_SIZE, self._sample_stride)
        flat_images = self._flatten_images(images)
        reconstruct_images(self._state, self._layers, scratch, flat_images, outputs)
        return outputs

    def dump(self) -> bytes:
        """Return the weights and optimizer state, serialized in this processor's tile layout."""
        return LANES.to_bytes(1) + self.optimizer.dump()

    def restore(self, serialized: bytes) -> None:
        """Load `serialized`, a result of `dump`. Raise ValueError if its tile layout differs."""
        if serialized[0] != LANES:
            raise ValueError(
                f"it was written on a processor with {serialized[0]} SIMD lanes, not {LANES}"
            )
        self.optimizer.restore(serialized[1:])

    def _flatten_images(self, images: NDArray[np.uint8]) -> NDArray[np.uint8]:
        # numba compiles once per array type, so all callers get a contiguous, writable one.
        return np.require(images.reshape(len(images), self._pixel_count), requirements=["C", "W"])
