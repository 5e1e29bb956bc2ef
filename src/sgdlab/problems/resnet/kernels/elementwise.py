"""Batch normalization, ReLU and shortcuts, applied to one image before or after a convolution.

A `norm` points at a normalization layer's table: the rows named below, with one float per channel.
"""

import math
from typing import NamedTuple

from sgdlab.kernels.jit import helper, inlined
from sgdlab.kernels.vectors import (
    LANES,
    Pointer,
    Vector,
    add_offset,
    fill_vector,
    load_vector,
    mask_nonpositive,
    store_vector,
)
from sgdlab.problems.resnet.weights import STAGE_WIDTHS

NORM_EPS, NORM_MOMENTUM = 1e-5, 0.1  # the defaults of nn.BatchNorm2d
MAX_CHANNELS = STAGE_WIDTHS[-1]
# The offsets of the rows of `norm`. SUM and PRODUCT_SUM accumulate over the batch: the centred
# inputs and their squares in the forward pass, and the gradients and their products with the
# centred inputs in the backward pass.
MEAN, INVERSE_STD, SCALE, BIAS, SUM, PRODUCT_SUM, NORM_SIZE = range(
    0, 7 * MAX_CHANNELS, MAX_CHANNELS
)


class View(NamedTuple):
    """A strided view of one channels-last image. A view with 0 channels represents None."""

    start: Pointer
    height: int
    width: int
    channels: int
    row_stride: int
    column_stride: int


@inlined
def get_pixel(view: View, row: int, column: int, channel: int) -> Pointer:
    """Return the pointer to the element of `view` at `row`, `column` and `channel`."""
    return add_offset(view.start, row * view.row_stride + column * view.column_stride + channel)


@inlined
def subsample_view(view: View, stride: int) -> View:
    """Return the view of every `stride`-th row and column of `view`."""
    start, height, width, channels, row_stride, column_stride = view
    height, width = (height + stride - 1) // stride, (width + stride - 1) // stride
    return View(start, height, width, channels, row_stride * stride, column_stride * stride)


@helper
def fill_zeros(start: Pointer, count: int) -> None:
    """Set `count` floats at `start` to zero. `count` is rounded up to a multiple of LANES."""
    for offset in range(0, count, LANES):
        store_vector(add_offset(start, offset), fill_vector(0.0))


@inlined
def _accumulate_vector(total: Pointer, vector: Vector) -> None:
    store_vector(total, load_vector(total) + vector)


@helper
def copy_image(source: View, target: View) -> None:
    """Copy `source` to `target` one float at a time, for inputs with fewer channels than LANES."""
    for row in range(source.height):
        for channel in range(source.channels):
            for column in range(source.width):
                value = get_pixel(source, row, column, channel)[0]
                get_pixel(target, row, column, channel)[0] = value


@helper
def add_image(source: View, target: View) -> None:
    """Add `source` to `target`, in the channels that `target` has."""
    for row in range(source.height):
        for column in range(source.width):
            for channel in range(0, target.channels, LANES):
                term = load_vector(get_pixel(source, row, column, channel))
                _accumulate_vector(get_pixel(target, row, column, channel), term)


@helper
def apply_norm_relu(x: View, norm: Pointer, target: View) -> None:
    """Set target = relu(norm(x))."""
    for channel in range(0, x.channels, LANES):
        channel_norm = add_offset(norm, channel)
        mean = load_vector(add_offset(channel_norm, MEAN))
        scale = load_vector(add_offset(channel_norm, SCALE))
        bias = load_vector(add_offset(channel_norm, BIAS))
        for row in range(x.height):
            for column in range(x.width):
                value = (load_vector(get_pixel(x, row, column, channel)) - mean) * scale + bias
                store_vector(
                    get_pixel(target, row, column, channel), mask_nonpositive(value, value)
                )


@helper
def add_shortcut(residual: View, shortcut: View, y: View, norm: Pointer) -> None:
    """Set y = residual + shortcut, and add y - MEAN and its square to the sums in `norm`."""
    for channel in range(0, y.channels, LANES):
        shift = load_vector(add_offset(norm, MEAN + channel))
        # Summing by row, then by image, then by batch limits the rounding error of float32.
        sums = squares = fill_vector(0.0)
        for row in range(y.height):
            row_sums = row_squares = fill_vector(0.0)
            for column in range(y.width):
                value = load_vector(get_pixel(residual, row, column, channel))
                if channel < shortcut.channels:
                    value = value + load_vector(get_pixel(shortcut, row, column, channel))
                store_vector(get_pixel(y, row, column, channel), value)
                value = value - shift
                row_sums, row_squares = row_sums + value, row_squares + value * value
            sums, squares = sums + row_sums, squares + row_squares
        _accumulate_vector(add_offset(norm, SUM + channel), sums)
        _accumulate_vector(add_offset(norm, PRODUCT_SUM + channel), squares)


@helper
def compute_statistics(norm: Pointer, channels: int, pixel_count: int, statistics: Pointer) -> None:
    """Set MEAN and INVERSE_STD in `norm` from its sums over `pixel_count` pixels; reset the sums.

    `statistics` receives the mean and the unbiased variance of each of the `channels`.
    """
    for channel in range(channels):
        offset = norm[SUM + channel] / pixel_count
        variance = abs(norm[PRODUCT_SUM + channel] / pixel_count - offset * offset)
        norm[MEAN + channel] += offset
        norm[SUM + channel] = norm[PRODUCT_SUM + channel] = 0
        norm[INVERSE_STD + channel] = 1 / math.sqrt(variance + NORM_EPS)
        statistics[channel] = norm[MEAN + channel]
        statistics[MAX_CHANNELS + channel] = variance * pixel_count / (pixel_count - 1)


@helper
def load_statistics(norm: Pointer, channels: int, statistics: Pointer) -> None:
    """Set MEAN and INVERSE_STD of the `channels` in `norm` from the running `statistics`."""
    for channel in range(channels):
        norm[MEAN + channel] = statistics[channel]
        norm[INVERSE_STD + channel] = 1 / math.sqrt(statistics[MAX_CHANNELS + channel] + NORM_EPS)


@helper
def load_affine_parameters(norm: Pointer, channels: int, parameters: Pointer) -> None:
    """Set SCALE and BIAS of the `channels` in `norm` from `parameters`: weights, then biases."""
    for channel in range(channels):
        norm[SCALE + channel] = parameters[channel] * norm[INVERSE_STD + channel]
        norm[BIAS + channel] = parameters[channels + channel]


@helper
def backpropagate_relu(d_activated: View, x: View, norm: Pointer, d_normalized: View) -> None:
    """Write the gradient of norm(x) to `d_normalized`, given `d_activated`, that of its ReLU.

    The result, and its product with x - MEAN, are added to the sums in `norm`.
    """
    for channel in range(0, x.channels, LANES):
        channel_norm = add_offset(norm, channel)
        mean = load_vector(add_offset(channel_norm, MEAN))
        scale = load_vector(add_offset(channel_norm, SCALE))
        bias = load_vector(add_offset(channel_norm, BIAS))
        sums = products = fill_vector(0.0)
        for row in range(x.height):
            row_sums = row_products = fill_vector(0.0)
            for column in range(x.width):
                centred = load_vector(get_pixel(x, row, column, channel)) - mean
                value = load_vector(get_pixel(d_activated, row, column, channel))
                value = mask_nonpositive(centred * scale + bias, value)
                store_vector(get_pixel(d_normalized, row, column, channel), value)
                row_sums, row_products = row_sums + value, row_products + value * centred
            sums, products = sums + row_sums, products + row_products
        _accumulate_vector(add_offset(channel_norm, SUM), sums)
        _accumulate_vector(add_offset(channel_norm, PRODUCT_SUM), products)


@helper
def compute_affine_gradients(
    norm: Pointer, channels: int, pixel_count: int, gradients: Pointer
) -> None:
    """Write the gradients of the weights and biases of the `channels` in `norm` to `gradients`.

    Its sums over `pixel_count` pixels become the intercept and slope for `backpropagate_norm`.
    """
    for channel in range(channels):
        inverse_std = norm[INVERSE_STD + channel]
        gradients[channel] = norm[PRODUCT_SUM + channel] * inverse_std
        gradients[channels + channel] = norm[SUM + channel]
        norm[SUM + channel] /= pixel_count
        norm[PRODUCT_SUM + channel] = gradients[channel] * inverse_std / pixel_count


@helper
def backpropagate_norm(
    d_normalized: View, x: View, norm: Pointer, d_shortcut: View, dx_copy: View, dx: View
) -> None:
    """Write the gradient of `x` to `dx`, given `d_normalized`, that of norm(x).

    The optional `d_shortcut` is added to it, and the optional `dx_copy` receives it too.
    """
    for channel in range(0, x.channels, LANES):
        channel_norm = add_offset(norm, channel)
        mean = load_vector(add_offset(channel_norm, MEAN))
        scale = load_vector(add_offset(channel_norm, SCALE))
        intercept = load_vector(add_offset(channel_norm, SUM))
        slope = load_vector(add_offset(channel_norm, PRODUCT_SUM))
        for row in range(x.height):
            for column in range(x.width):
                centred = load_vector(get_pixel(x, row, column, channel)) - mean
                value = load_vector(get_pixel(d_normalized, row, column, channel))
                value = (value - intercept - centred * slope) * scale
                if d_shortcut.channels:
                    value = value + load_vector(get_pixel(d_shortcut, row, column, channel))
                if dx_copy.channels:
                    store_vector(get_pixel(dx_copy, row, column, channel), value)
                store_vector(get_pixel(dx, row, column, channel), value)


@helper
def average_pixels(source: View, means: Pointer) -> None:
    """Write the mean of each channel of `source` to `means`."""
    for channel in range(0, source.channels, LANES):
        total = fill_vector(0.0)
        for row in range(source.height):
            for column in range(source.width):
                total = total + load_vector(get_pixel(source, row, column, channel))
        store_vector(
            add_offset(means, channel), total * fill_vector(1 / (source.height * source.width))
        )
