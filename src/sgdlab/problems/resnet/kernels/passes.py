"""The ResNet's forward and backward pass up to its pooled features, compiled by numba.

A layer is a batch normalization, a ReLU and a convolution. The first layer has only the
convolution, and the last has average pooling instead. Only each layer's input is stored: an image
is activated as it is copied to a zero-padded buffer, and is convolved while it is in the cache.

- A stride of 2 keeps every second pixel of the stride-1 result.
- The input's gradient is a convolution with flipped filters, and the filters' gradient is computed
  from the same transformed patches.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdlab.kernels.jit import helper, inlined, kernel, set_flush_denormal
from sgdlab.kernels.vectors import CACHE_LINE_FLOATS, Pointer, add_offset, to_pointer
from sgdlab.problems.resnet.kernels import elementwise, winograd
from sgdlab.problems.resnet.kernels.elementwise import MAX_CHANNELS, NORM_SIZE, View, subsample_view
from sgdlab.problems.resnet.kernels.winograd import PATCH_SIZE, TAP_COUNT, Filters, Planes

f32 = np.float32
# Few enough patches to stay in the cache, and enough to amortize a pass over the filters.
PATCHES_PER_CHUNK = 32
Layer = Any  # a record of LAYER_DTYPE
LAYER_DTYPE = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("height", "width", "channels"),  # of the layer's input
            "padded_channels",  # `channels`, rounded up to whole vectors
            "stride",
            "starts_stage",
            "ends_block",
            "is_pooling",
            "filter_offset",  # in the flat weights, directly after the norm's weights and biases
            # Addresses.
            "norm",
            "x",
            "d_normalized",  # the gradient of norm(x)
            "d_shortcut",  # the gradient that flows through a shortcut, in the shape of x
        )
    ]
)


class Scratch(NamedTuple):
    """The addresses of the buffers that a layer needs only while it runs."""

    source_image: int
    result_image: int
    activated_image: int
    source_planes: int
    result_planes: int
    activated_planes: int
    filter_planes: int
    filter_gradient_planes: int
    temporary: int


@inlined
def _get_image(layer: Layer, address: int, image: int) -> View:
    """Return image number `image` of the batch at `address`, in the shape of `layer`'s input."""
    height, width, channels = layer.height, layer.width, layer.channels
    start = add_offset(to_pointer(address), image * height * width * channels)
    return View(start, height, width, channels, width * channels, channels)


@inlined
def _make_optional(is_present: bool, view: View) -> View:
    """Return `view` if `is_present`, and otherwise a view with 0 channels."""
    channels = view.channels * is_present
    return View(view.start, view.height, view.width, channels, view.row_stride, view.column_stride)


@inlined
def _count_patches(layer: Layer) -> tuple[int, int]:
    row_count = (layer.height + PATCH_SIZE - 1) // PATCH_SIZE
    return row_count, (layer.width + PATCH_SIZE - 1) // PATCH_SIZE


@helper
def _get_padded_image(layer: Layer, address: int, channels: int, zero_fill: bool) -> View:
    """Return the interior of a buffer at `address` that has whole patches and a 1-pixel border."""
    patch_rows, patch_columns = _count_patches(layer)
    row_stride = (patch_columns * PATCH_SIZE + 2) * channels
    if zero_fill:
        elementwise.fill_zeros(to_pointer(address), (patch_rows * PATCH_SIZE + 2) * row_stride)
    start = add_offset(to_pointer(address), row_stride + channels)
    return View(start, layer.height, layer.width, channels, row_stride, channels)


@inlined
def _get_planes(address: int, row_count: int, column_count: int) -> Planes:
    # The extra cache line keeps the planes from competing for the same cache sets.
    return Planes(to_pointer(address), row_count * column_count + CACHE_LINE_FLOATS, column_count)


@inlined
def _get_next_patch(layer: Layer, image: int, row: int, column: int) -> tuple[int, int, int]:
    if column + PATCH_SIZE < layer.width:
        return image, row, column + PATCH_SIZE
    return (image, row + PATCH_SIZE, 0) if row + PATCH_SIZE < layer.height else (image + 1, 0, 0)


@helper
def _load_activated_input(layer: Layer, image: int, target: View) -> None:
    """Write relu(norm(x)) of one image to `target`, or x itself in the first layer."""
    if layer.channels == layer.padded_channels:
        x = _get_image(layer, layer.x, image)
        elementwise.apply_norm_relu(x, to_pointer(layer.norm), target)
    else:
        elementwise.copy_image(_get_image(layer, layer.x, image), target)


@helper
def _store_output(
    previous: Layer, layer: Layer, next_layer: Layer, image: int, result: View, scratch: Scratch
) -> None:
    """Store `result` plus any shortcut as the input of `next_layer`, and accumulate its sums."""
    shortcut = _make_optional(layer.ends_block != 0, _get_image(previous, previous.x, image))
    if layer.ends_block and previous.starts_stage:
        activated = _get_padded_image(layer, scratch.activated_image, previous.channels, False)
        elementwise.apply_norm_relu(
            subsample_view(shortcut, previous.stride), to_pointer(previous.norm), activated
        )
        shortcut = activated
    y, norm = _get_image(next_layer, next_layer.x, image), to_pointer(next_layer.norm)
    if image == 0:
        # Shifting by the first image's mean avoids catastrophic cancellation in the variance.
        elementwise.fill_zeros(norm, NORM_SIZE)
        elementwise.add_shortcut(result, shortcut, y, norm)
        elementwise.compute_statistics(
            norm, y.channels, y.height * y.width, to_pointer(scratch.temporary)
        )
    elementwise.add_shortcut(result, shortcut, y, norm)


@helper
def _forward_layer(
    previous: Layer,
    layer: Layer,
    next_layer: Layer,
    image_count: int,
    weights: Pointer,
    scratch: Scratch,
) -> None:
    in_channels, out_channels = layer.channels, next_layer.channels
    skip = winograd.SKIP_LAST if layer.stride == 2 else winograd.SKIP_NONE
    source = _get_padded_image(layer, scratch.source_image, layer.padded_channels, True)
    result = _get_padded_image(layer, scratch.result_image, out_channels, False)
    source_planes = _get_planes(scratch.source_planes, PATCHES_PER_CHUNK, layer.padded_channels)
    result_planes = _get_planes(scratch.result_planes, PATCHES_PER_CHUNK, out_channels)
    filter_planes = _get_planes(scratch.filter_planes, in_channels, out_channels)
    start = add_offset(weights, layer.filter_offset)
    filters = Filters(start, in_channels, TAP_COUNT, out_channels, in_channels * TAP_COUNT, False)
    winograd.transform_filters(filters, filter_planes, to_pointer(scratch.temporary))
    pending_patch = 0, 0, 0  # (image, row, column) of the first patch without a result
    while pending_patch[0] < image_count:
        (image, row, column), patch_count = pending_patch, 0
        while patch_count < PATCHES_PER_CHUNK and image < image_count:
            if row == column == 0:
                _load_activated_input(layer, image, source)
            winograd.transform_input(source, row, column, source_planes, patch_count)
            image, row, column = _get_next_patch(layer, image, row, column)
            patch_count += 1
        winograd.multiply_planes(
            source_planes, filter_planes, result_planes, patch_count, in_channels, skip
        )
        for patch_index in range(patch_count):
            image, row, column = pending_patch
            winograd.untransform_output(result_planes, patch_index, result, row, column)
            pending_patch = _get_next_patch(layer, image, row, column)
            if pending_patch[0] > image:
                subsampled = subsample_view(result, layer.stride)
                _store_output(previous, layer, next_layer, image, subsampled, scratch)


@helper
def _load_output_gradient(layer: Layer, next_layer: Layer, image: int, target: View) -> None:
    """Write the gradient of `layer`'s output for one image to `target`.

    Between blocks, it includes the later block's shortcut gradient, and becomes the earlier one's.
    """
    ends_block = layer.ends_block != 0
    d_shortcut = _get_image(next_layer, next_layer.d_shortcut, image)
    feeds_shortcut = ends_block and not (next_layer.is_pooling or next_layer.starts_stage)
    elementwise.backpropagate_norm(
        _get_image(next_layer, next_layer.d_normalized, image),
        _get_image(next_layer, next_layer.x, image),
        to_pointer(next_layer.norm),
        _make_optional(feeds_shortcut, d_shortcut),
        _make_optional(ends_block, d_shortcut),
        subsample_view(target, layer.stride),
    )


@helper
def _store_input_gradient(layer: Layer, next_layer: Layer, image: int, d_activated: View) -> None:
    """Store the gradient of `layer`'s norm(x) for one image, given that of its convolution's input.

    At the start of a stage, the shortcut's gradient is first added to `d_activated`.
    """
    if layer.starts_stage:
        d_shortcut = _get_image(next_layer, next_layer.d_shortcut, image)
        elementwise.add_image(d_shortcut, subsample_view(d_activated, layer.stride))
    x = _get_image(layer, layer.x, image)
    d_normalized = _get_image(layer, layer.d_normalized, image)
    elementwise.backpropagate_relu(d_activated, x, to_pointer(layer.norm), d_normalized)


@inlined
def _get_flipped_filters(layer: Layer, out_channels: int, weights: Pointer) -> Filters:
    start, in_channels = add_offset(weights, layer.filter_offset), layer.channels
    return Filters(start, out_channels, in_channels * TAP_COUNT, in_channels, TAP_COUNT, True)


@helper
def _backward_layer(
    layer: Layer,
    next_layer: Layer,
    image_count: int,
    weights: Pointer,
    gradients: Pointer,
    scratch: Scratch,
) -> None:
    in_channels, out_channels = layer.padded_channels, next_layer.channels
    skip = winograd.SKIP_FIRST if layer.stride == 2 else winograd.SKIP_NONE
    needs_input_gradient = layer.channels == in_channels  # all layers but the first
    temporary = to_pointer(scratch.temporary)
    source = _get_padded_image(layer, scratch.source_image, out_channels, True)
    result = _get_padded_image(layer, scratch.result_image, in_channels, False)
    activated = _get_padded_image(layer, scratch.activated_image, in_channels, True)
    source_planes = _get_planes(scratch.source_planes, PATCHES_PER_CHUNK, out_channels)
    result_planes = _get_planes(scratch.result_planes, PATCHES_PER_CHUNK, in_channels)
    activated_planes = _get_planes(scratch.activated_planes, PATCHES_PER_CHUNK, in_channels)
    filter_planes = _get_planes(scratch.filter_planes, out_channels, in_channels)
    gradient_planes = _get_planes(scratch.filter_gradient_planes, out_channels, in_channels)
    if needs_input_gradient:
        filters = _get_flipped_filters(layer, out_channels, weights)
        winograd.transform_filters(filters, filter_planes, temporary)
    pending_patch, accumulates = (0, 0, 0), False
    while pending_patch[0] < image_count:
        (image, row, column), patch_count = pending_patch, 0
        while patch_count < PATCHES_PER_CHUNK and image < image_count:
            if row == column == 0:
                _load_output_gradient(layer, next_layer, image, source)
                _load_activated_input(layer, image, activated)
            winograd.transform_input(source, row, column, source_planes, patch_count)
            winograd.transform_output(activated, row, column, activated_planes, patch_count)
            image, row, column = _get_next_patch(layer, image, row, column)
            patch_count += 1
        winograd.multiply_transposed_planes(
            source_planes, activated_planes, gradient_planes, patch_count, accumulates, skip
        )
        accumulates = True
        if not needs_input_gradient:
            pending_patch = image, row, column
            continue
        winograd.multiply_planes(
            source_planes, filter_planes, result_planes, patch_count, out_channels, skip
        )
        for patch_index in range(patch_count):
            image, row, column = pending_patch
            winograd.untransform_output(result_planes, patch_index, result, row, column)
            pending_patch = _get_next_patch(layer, image, row, column)
            if pending_patch[0] > image:
                _store_input_gradient(layer, next_layer, image, result)
    filter_gradients = _get_flipped_filters(layer, out_channels, gradients)
    winograd.untransform_filter_gradients(gradient_planes, filter_gradients, temporary)


@kernel
def forward(
    layers: NDArray[Any],
    scratch: Scratch,
    weights: NDArray[f32],
    statistics: NDArray[f32],
    training: bool,
    features: NDArray[f32],
) -> None:
    """Run `layers` with the flat `weights`, and write the pooled [image, channel] to `features`.

    `statistics` is [norm, mean or variance, channel]. It receives the batch's statistics if
    `training`, and otherwise supplies the running ones. The buffers in `scratch` are overwritten.
    """
    was_flushing, image_count = set_flush_denormal(True), len(features)
    weights_start = to_pointer(weights.ctypes.data)
    for index in range(len(layers) - 1):
        previous, next_layer = layers[max(0, index - 1)], layers[index + 1]
        _forward_layer(previous, layers[index], next_layer, image_count, weights_start, scratch)
        norm, channels = to_pointer(next_layer.norm), next_layer.channels
        norm_statistics = add_offset(to_pointer(statistics.ctypes.data), index * 2 * MAX_CHANNELS)
        if training:
            pixel_count = image_count * next_layer.height * next_layer.width
            elementwise.compute_statistics(norm, channels, pixel_count, norm_statistics)
        else:
            elementwise.load_statistics(norm, channels, norm_statistics)
        norm_parameters = add_offset(weights_start, next_layer.filter_offset - 2 * channels)
        elementwise.load_affine_parameters(norm, channels, norm_parameters)
    last = layers[-1]
    activated = _get_padded_image(last, scratch.source_image, MAX_CHANNELS, False)
    for image in range(image_count):
        _load_activated_input(last, image, activated)
        image_features = add_offset(to_pointer(features.ctypes.data), image * MAX_CHANNELS)
        elementwise.average_pixels(activated, image_features)
    set_flush_denormal(was_flushing)


@kernel
def backward(
    layers: NDArray[Any],
    scratch: Scratch,
    weights: NDArray[f32],
    pixel_gradients: NDArray[f32],
    gradients: NDArray[f32],
) -> None:
    """Write the gradient of `weights` to `gradients`, for the last training `forward` of `layers`.

    `pixel_gradients` is [image, channel]: the gradient that all pooled pixels of an image share.
    The buffers in `scratch` are overwritten.
    """
    was_flushing, image_count = set_flush_denormal(True), len(pixel_gradients)
    weights_start = to_pointer(weights.ctypes.data)
    gradients_start = to_pointer(gradients.ctypes.data)
    for layer in layers[1:]:
        sums = add_offset(to_pointer(layer.norm), elementwise.SUM)
        elementwise.fill_zeros(sums, 2 * MAX_CHANNELS)
    last = layers[-1]
    for image in range(image_count):
        shared = add_offset(to_pointer(pixel_gradients.ctypes.data), image * MAX_CHANNELS)
        broadcast = View(shared, last.height, last.width, MAX_CHANNELS, 0, 0)
        _store_input_gradient(last, last, image, broadcast)
    for index in range(len(layers) - 2, -1, -1):
        next_layer = layers[index + 1]
        norm, channels = to_pointer(next_layer.norm), next_layer.channels
        pixel_count = image_count * next_layer.height * next_layer.width
        norm_gradients = add_offset(gradients_start, next_layer.filter_offset - 2 * channels)
        elementwise.compute_affine_gradients(norm, channels, pixel_count, norm_gradients)
        _backward_layer(
            layers[index], next_layer, image_count, weights_start, gradients_start, scratch
        )
    set_flush_denormal(was_flushing)
