"""The autoencoder's forward pass, backward pass and update, compiled by numba.

- A bias is the weight of an extra unit that is always 1.
- A matrix has one row per input unit, so the blocks of zero pixels can be skipped.
- The last matrix has one row per output instead. An output's gradient depends on no other output,
  so each block of that matrix is loaded once for the forward pass, backward pass and update.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdlab.kernels.jit import helper, inlined, kernel, set_flush_denormal
from sgdlab.kernels.updates import ACCUMULATE, ADAM, STATELESS, Update, get_step_update
from sgdlab.kernels.vectors import TILE_ROWS, Pointer, add_offset, to_pointer
from sgdlab.problems.autoencoder.kernels.blocks import (
    Batch,
    add_transposed_product,
    apply_deferred,
    defer_update,
    get_sample,
    multiply_block,
    reset_deferred,
    slice_batch,
    update_block,
)

f32 = np.float32


class Layer(NamedTuple):
    """The sizes and offsets of a layer of units, and of the matrix from it to the next layer."""

    width: int
    padded_width: int
    unit_offset: int
    weight_offset: int


class Buffers(NamedTuple):
    """The weights, and the values of all units for each sample of a batch."""

    weights: Pointer
    activations: Batch
    gradients: Batch
    outputs: Batch  # of one block of the last matrix


@inlined
def _get_layer(layers: NDArray[np.int64], index: int) -> Layer:
    return Layer(layers[index, 0], layers[index, 1], layers[index, 2], layers[index, 3])


@inlined
def _get_buffers(weights: NDArray[f32], scratch: NDArray[f32], batch_size: int) -> Buffers:
    start, stride = to_pointer(scratch.ctypes.data), scratch.shape[2]
    plane_size = scratch.shape[1] * stride
    return Buffers(
        to_pointer(weights.ctypes.data),
        Batch(start, stride, batch_size),
        Batch(add_offset(start, plane_size), stride, batch_size),
        Batch(add_offset(start, 2 * plane_size), TILE_ROWS, batch_size),
    )


@inlined
def sigmoid(x: f32) -> f32:
    """Return 1 / (1 + exp(-x)) to float32 precision. Unlike a call to `exp`, LLVM vectorizes it."""
    y = f32(-80) if x > 80 else (f32(80) if x < -80 else -x)
    exponent = np.floor(y * f32(1 / math.log(2)) + f32(0.5))
    # ln 2 is split into two terms, the first exact in float32, to keep the remainder precise.
    remainder = y - exponent * f32(0.693359375) - exponent * f32(math.log(2) - 0.693359375)
    series = f32(1 / 120) + remainder * (f32(1 / 720) + remainder * f32(1 / 5040))
    series = f32(1 / 2) + remainder * (f32(1 / 6) + remainder * (f32(1 / 24) + remainder * series))
    series = f32(1) + remainder * (f32(1) + remainder * series)
    power_of_two = np.int32((np.int32(exponent) + 127) << 23).view(f32)
    return f32(f32(1) / (f32(1) + series * power_of_two))


@inlined
def _fill_zeros(batch: Batch, length: int) -> None:
    for index in range(batch.size):
        vector = get_sample(batch, index, 0)
        for unit in range(length):
            vector[unit] = 0


@inlined
def _is_all_zero(row_values: Batch) -> bool:
    for index in range(row_values.size):
        values = get_sample(row_values, index, 0)
        if values[0] != 0 or values[1] != 0 or values[2] != 0 or values[3] != 0:
            return False
    return True


@helper
def _load_images(buffers: Buffers, images: NDArray[np.uint8], indices: NDArray[np.int64]) -> None:
    for sample in range(len(indices)):
        pixels, image_index = get_sample(buffers.activations, sample, 0), indices[sample]
        for pixel in range(images.shape[1]):
            pixels[pixel] = f32(images[image_index, pixel]) / f32(255)
        pixels[images.shape[1]] = 1


@helper
def _forward_hidden_layers(buffers: Buffers, layers: NDArray[np.int64]) -> None:
    """Compute the activations of all hidden layers. The code layer has no sigmoid."""
    for index in range(len(layers) - 1):
        source, target = _get_layer(layers, index), _get_layer(layers, index + 1)
        sums = slice_batch(buffers.activations, target.unit_offset)
        _fill_zeros(sums, target.padded_width)
        for row in range(0, source.width + 1, TILE_ROWS):
            inputs = slice_batch(buffers.activations, source.unit_offset + row)
            if not _is_all_zero(inputs):
                block = add_offset(
                    buffers.weights, source.weight_offset + row * target.padded_width
                )
                add_transposed_product(block, target.padded_width, inputs, sums)
        for sample in range(sums.size):
            units = get_sample(sums, sample, 0)
            if index + 1 != len(layers) // 2:
                for unit in range(target.padded_width):
                    units[unit] = sigmoid(units[unit])
            units[target.width] = 1
            for unit in range(target.width + 1, target.padded_width):
                units[unit] = 0


@helper
def _forward_output_block(buffers: Buffers, last: Layer, row: int) -> Pointer:
    """Write output pixels `row` to `row + 3` to `buffers.outputs`, and return their block."""
    block = add_offset(buffers.weights, last.weight_offset + row * last.padded_width)
    hidden = slice_batch(buffers.activations, last.unit_offset)
    multiply_block(block, last.padded_width, hidden, buffers.outputs)
    values = buffers.outputs.start
    for index in range(TILE_ROWS * buffers.outputs.size):
        values[index] = sigmoid(values[index])
    return block


@helper
def _train_output_layer(
    buffers: Buffers, last: Layer, pixel_count: int, update: Update, full_batch_size: int
) -> float:
    """Update the last matrix. Return the summed loss before the update, over `full_batch_size`."""
    hidden = slice_batch(buffers.activations, last.unit_offset)
    gradients = slice_batch(buffers.gradients, last.unit_offset)
    scale = f32(2 / full_batch_size)
    _fill_zeros(gradients, last.padded_width)
    loss = 0.0
    for row in range(0, pixel_count, TILE_ROWS):
        block = _forward_output_block(buffers, last, row)
        for sample in range(hidden.size):
            outputs = get_sample(buffers.outputs, sample, 0)
            targets = get_sample(buffers.activations, sample, row)
            squared_error = f32(0)
            for unit in range(TILE_ROWS):
                y = outputs[unit]
                error = y - targets[unit] if row + unit < pixel_count else f32(0)
                outputs[unit] = scale * error * y * (f32(1) - y)
                squared_error += error * error
            loss += float(squared_error)
        add_transposed_product(block, last.padded_width, buffers.outputs, gradients)
        update_block(block, last.padded_width, buffers.outputs, hidden, update)
    return loss / full_batch_size


@helper
def _train_hidden_layers(
    buffers: Buffers, layers: NDArray[np.int64], update: Update, deferred: NDArray[np.float64]
) -> None:
    """Backpropagate through and update all matrices but the last. Zero pixels defer `update`."""
    for index in range(len(layers) - 2, -1, -1):
        source, target = _get_layer(layers, index), _get_layer(layers, index + 1)
        gradients = slice_batch(buffers.gradients, target.unit_offset)
        for sample in range(gradients.size):
            gradient = get_sample(gradients, sample, 0)
            units = get_sample(buffers.activations, sample, target.unit_offset)
            if index + 1 != len(layers) // 2:
                for unit in range(target.padded_width):
                    gradient[unit] *= units[unit] * (f32(1) - units[unit])
            gradient[target.width] = 0
        for row in range(0, source.width + 1, TILE_ROWS):
            block = add_offset(buffers.weights, source.weight_offset + row * target.padded_width)
            inputs = slice_batch(buffers.activations, source.unit_offset + row)
            if index > 0:
                input_gradients = slice_batch(buffers.gradients, source.unit_offset + row)
                multiply_block(block, target.padded_width, gradients, input_gradients)
            elif update.kind != ADAM and _is_all_zero(inputs):
                defer_update(deferred, row // TILE_ROWS, update)
                continue
            update_block(block, target.padded_width, inputs, gradients, update)


@helper
def _flush_deferred_updates(
    buffers: Buffers,
    column_count: int,
    update: Update,
    deferred: NDArray[np.float64],
    all_blocks: bool,
) -> None:
    """Apply the `deferred` updates of the blocks that the batch uses, or of `all_blocks`."""
    if update.kind in (ADAM, ACCUMULATE) or (update.kind == STATELESS and not update.weight_decay):
        return
    for block_index in range(len(deferred)):
        inputs = slice_batch(buffers.activations, block_index * TILE_ROWS)
        if deferred[block_index, 0] and (all_blocks or not _is_all_zero(inputs)):
            block = add_offset(buffers.weights, block_index * TILE_ROWS * column_count)
            apply_deferred(block, column_count, update, deferred[block_index])
            reset_deferred(deferred, block_index)


@kernel
def train_batches(
    weights: NDArray[f32],
    layers: NDArray[np.int64],
    scratch: NDArray[f32],
    deferred: NDArray[np.float64],
    images: NDArray[np.uint8],
    batches: NDArray[np.int64],
    full_batch_size: int,
    coefficients: NDArray[np.float64],
    base: Update,
    completed_steps: int,
) -> float:
    """Update `weights` once per row of `batches`, which indexes `images`; return the mean loss.

    Each step's update is `base` with its row of `coefficients`, and steps are counted on from
    `completed_steps`. A row of `batches` may be a micro-batch of `full_batch_size` samples.
    `layers` has one `Layer` per row. `scratch` and `deferred` are overwritten.
    """
    was_flushing, loss = set_flush_denormal(True), 0.0
    buffers = _get_buffers(weights, scratch, batches.shape[1])
    first_column_count = _get_layer(layers, 1).padded_width
    for block_index in range(len(deferred)):
        reset_deferred(deferred, block_index)
    for step in range(len(batches)):
        update = get_step_update(base, coefficients[step], completed_steps + step + 1)
        _load_images(buffers, images, batches[step])
        _flush_deferred_updates(buffers, first_column_count, update, deferred, False)
        _forward_hidden_layers(buffers, layers)
        last = _get_layer(layers, len(layers) - 1)
        loss += _train_output_layer(buffers, last, images.shape[1], update, full_batch_size)
        _train_hidden_layers(buffers, layers, update, deferred)
    _flush_deferred_updates(buffers, first_column_count, base, deferred, True)
    set_flush_denormal(was_flushing)
    return loss / len(batches)


@kernel
def reconstruct_images(
    weights: NDArray[f32],
    layers: NDArray[np.int64],
    scratch: NDArray[f32],
    images: NDArray[np.uint8],
    reconstructions: NDArray[f32],
) -> None:
    """Write the outputs of the network (`weights`, `layers`) for `images` to `reconstructions`.

    `scratch` is overwritten, and its second dimension is the batch size.
    """
    was_flushing = set_flush_denormal(True)
    for start in range(0, len(images), scratch.shape[1]):
        indices = np.arange(start, min(start + scratch.shape[1], len(images)))
        buffers = _get_buffers(weights, scratch, len(indices))
        _load_images(buffers, images, indices)
        _forward_hidden_layers(buffers, layers)
        for row in range(0, images.shape[1], TILE_ROWS):
            _forward_output_block(buffers, _get_layer(layers, len(layers) - 1), row)
            for sample in range(len(indices)):
                outputs = get_sample(buffers.outputs, sample, 0)
                for unit in range(min(TILE_ROWS, images.shape[1] - row)):
                    reconstructions[start + sample, row + unit] = outputs[unit]
    set_flush_denormal(was_flushing)
