"""Products and updates on a block: four rows of a weight matrix, stored as consecutive tiles.

A block is loaded from memory once and then stays in the L1 cache, so a layer can backpropagate
through it and update it in one pass. The gradient matrix is never stored.

A `Batch` points at one vector per sample. `column_values` have one element per column of the block,
and `row_values` one for each of its four rows.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdlab.kernels.jit import helper, inlined
from sgdlab.kernels.updates import STATELESS, Update, update_tile
from sgdlab.kernels.vectors import (
    LANES,
    TILE_ROWS,
    TILE_SIZE,
    Pointer,
    add_column_sums,
    add_offset,
    broadcast_column,
    broadcast_row,
    fill_tile,
    load_tile,
    store_row_sums,
    store_tile,
)

# The length of a block's row in the `deferred` table. See `defer_update`.
DEFERRED_ROW_LENGTH = 5


class Batch(NamedTuple):
    """`size` vectors, the first at `start` and each `stride` floats after the previous one."""

    start: Pointer
    stride: int
    size: int


@inlined
def get_sample(batch: Batch, index: int, offset: int) -> Pointer:
    """Return the pointer to element `offset` of the vector of sample `index` in `batch`."""
    return add_offset(batch.start, index * batch.stride + offset)


@inlined
def slice_batch(batch: Batch, offset: int) -> Batch:
    """Return `batch` without the first `offset` elements of each vector."""
    return Batch(add_offset(batch.start, offset), batch.stride, batch.size)


@helper
def multiply_block(
    block: Pointer, column_count: int, column_values: Batch, row_values: Batch
) -> None:
    """Set row_values = block · column_values per sample; `block` has `column_count` columns."""
    unrolled_count = column_values.size - column_values.size % 4
    for index in range(0, unrolled_count, 4):
        sum0 = sum1 = sum2 = sum3 = fill_tile(0.0)
        for column in range(0, column_count, LANES):
            weights = load_tile(add_offset(block, column * TILE_ROWS))
            sum0 = sum0 + weights * broadcast_row(get_sample(column_values, index, column))
            sum1 = sum1 + weights * broadcast_row(get_sample(column_values, index + 1, column))
            sum2 = sum2 + weights * broadcast_row(get_sample(column_values, index + 2, column))
            sum3 = sum3 + weights * broadcast_row(get_sample(column_values, index + 3, column))
        store_row_sums(get_sample(row_values, index, 0), sum0)
        store_row_sums(get_sample(row_values, index + 1, 0), sum1)
        store_row_sums(get_sample(row_values, index + 2, 0), sum2)
        store_row_sums(get_sample(row_values, index + 3, 0), sum3)
    for index in range(unrolled_count, column_values.size):
        sum0 = fill_tile(0.0)
        for column in range(0, column_count, LANES):
            weights = load_tile(add_offset(block, column * TILE_ROWS))
            sum0 = sum0 + weights * broadcast_row(get_sample(column_values, index, column))
        store_row_sums(get_sample(row_values, index, 0), sum0)


@helper
def add_transposed_product(
    block: Pointer, column_count: int, row_values: Batch, column_values: Batch
) -> None:
    """Add blockᵀ · row_values to `column_values` per sample; `block` has `column_count` columns."""
    unrolled_count = row_values.size - row_values.size % 4
    for index in range(0, unrolled_count, 4):
        factors0 = broadcast_column(get_sample(row_values, index, 0), 1)
        factors1 = broadcast_column(get_sample(row_values, index + 1, 0), 1)
        factors2 = broadcast_column(get_sample(row_values, index + 2, 0), 1)
        factors3 = broadcast_column(get_sample(row_values, index + 3, 0), 1)
        for column in range(0, column_count, LANES):
            weights = load_tile(add_offset(block, column * TILE_ROWS))
            add_column_sums(get_sample(column_values, index, column), weights * factors0)
            add_column_sums(get_sample(column_values, index + 1, column), weights * factors1)
            add_column_sums(get_sample(column_values, index + 2, column), weights * factors2)
            add_column_sums(get_sample(column_values, index + 3, column), weights * factors3)
    for index in range(unrolled_count, row_values.size):
        factors0 = broadcast_column(get_sample(row_values, index, 0), 1)
        for column in range(0, column_count, LANES):
            weights = load_tile(add_offset(block, column * TILE_ROWS))
            add_column_sums(get_sample(column_values, index, column), weights * factors0)


@helper
def update_block(
    block: Pointer, column_count: int, row_values: Batch, column_values: Batch, update: Update
) -> None:
    """Apply `update` to the `column_count` columns of `block`.

    The gradient is the sum over the samples of the outer product row_values ⊗ column_values.
    """
    for column in range(0, column_count, 2 * LANES):
        left = right = fill_tile(0.0)
        for index in range(row_values.size):
            factors = broadcast_column(get_sample(row_values, index, 0), 1)
            left = left + factors * broadcast_row(get_sample(column_values, index, column))
            right = right + factors * broadcast_row(
                get_sample(column_values, index, column + LANES)
            )
        block_size = column_count * TILE_ROWS
        update_tile(add_offset(block, column * TILE_ROWS), left, update, block_size)
        update_tile(add_offset(block, column * TILE_ROWS + TILE_SIZE), right, update, block_size)


@inlined
def defer_update(deferred: NDArray[np.float64], block_index: int, update: Update) -> None:
    """Record `update` in `deferred` for a block whose only gradient is its weight decay.

    Such updates are linear in (weight, buffer). Row `block_index` holds their number, and then the
    2×2 matrix that maps (weight, buffer) to (change of the weight, new buffer). Storing the change
    preserves the precision of a very small decay.
    """
    deferred[block_index, 0] += 1
    for column in range(2):
        change, buffer = deferred[block_index, 1 + column], deferred[block_index, 3 + column]
        gradient = update.weight_decay * (change + (column == 0))
        buffer = update.decay * buffer + update.gain * gradient
        deferred[block_index, 1 + column] = (
            change - update.direct * gradient - update.through * buffer
        )
        deferred[block_index, 3 + column] = buffer


@inlined
def reset_deferred(deferred: NDArray[np.float64], block_index: int) -> None:
    """Reset row `block_index` of `deferred` to zero updates, which leave the block unchanged."""
    for column in range(DEFERRED_ROW_LENGTH):
        deferred[block_index, column] = column == 4


@helper
def apply_deferred(
    block: Pointer, column_count: int, update: Update, deferred_row: NDArray[np.float64]
) -> None:
    """Apply all updates in `deferred_row` at once to the `column_count` columns of `block`.

    `update` supplies the optimizer's kind and the offset of its buffer.
    """
    weight_to_change, buffer_to_change = fill_tile(deferred_row[1]), fill_tile(deferred_row[2])
    weight_to_buffer, buffer_to_buffer = fill_tile(deferred_row[3]), fill_tile(deferred_row[4])
    for offset in range(0, column_count * TILE_ROWS, TILE_SIZE):
        tile = add_offset(block, offset)
        weights = load_tile(tile)
        if update.kind == STATELESS:
            store_tile(tile, weights + weight_to_change * weights)
        else:
            buffer_tile = add_offset(tile, update.state_offset)
            buffer = load_tile(buffer_tile)
            store_tile(tile, weights + weight_to_change * weights + buffer_to_change * buffer)
            store_tile(buffer_tile, weight_to_buffer * weights + buffer_to_buffer * buffer)
