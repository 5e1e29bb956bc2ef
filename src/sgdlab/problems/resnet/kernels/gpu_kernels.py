"""Triton kernels for one layer of the ResNet: y = convolution(relu(norm(x))) + shortcut.

Feature maps are [image, row, column, channel] and weights [output, row, column, input]. The
normalized map is never stored: the kernel that writes a map accumulates its `sums` (of values, then
of squares), and the kernel that reads it normalizes it while loading. `norm` is the tuple (gamma,
beta, running mean, running variance, momentum, eps). Code that uses a None argument is skipped.

A program handles TILE pixels and all their channels. `forward` can instead handle TILE groups of
PACK horizontally adjacent pixels, and load their overlapping patches once. `backward` would gain
nothing from that, since its atomic additions are the bottleneck.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# The number of a patch's values in one matrix product. It is a multiple of every stage's width.
CHUNK_SIZE = constexpr(64)
# A GPU truncates fp32 operands to TF32, which would bias every layer's output towards zero. Adding
# half a TF32 ulp first turns the truncation into rounding. The interpreter does not truncate.
TF32_HALF_ULP = constexpr(0 if triton.knobs.runtime.interpret else 1 << 12)


@triton.jit
def _round_operand(values: tensor, dtype: constexpr) -> tensor:
    """Return `values` as an operand of `tl.dot` with `dtype`."""
    if dtype == tl.float32:
        values = (values.to(tl.int32, bitcast=True) + TF32_HALF_ULP).to(dtype, bitcast=True)
    return values.to(dtype)


@triton.jit
def _get_tile_pixels(
    image_count: tensor, HEIGHT: constexpr, WIDTH: constexpr, TILE: constexpr, PACK: constexpr
) -> tensor:
    """Return columns for each group's first pixel: flat index, image, row, column, and validity."""
    pixel = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None] * PACK
    image = pixel // (HEIGHT * WIDTH)
    return pixel, image, pixel // WIDTH % HEIGHT, pixel % WIDTH, image < image_count


@triton.jit
def _get_lane_indices(CHANNELS: constexpr, PACK: constexpr) -> tensor:
    """Return rows with each lane's pixel offset within its group, and its channel."""
    lane = tl.arange(0, PACK * CHANNELS)[None, :]
    return lane // CHANNELS, lane % CHANNELS


@triton.jit
def _get_patch_indices(chunk: tensor, PATCH_WIDTH: constexpr, CHANNELS: constexpr) -> tensor:
    """Return the row, column and channel of each value in `chunk` of a 3×PATCH_WIDTH patch."""
    index = chunk * CHUNK_SIZE + tl.arange(0, CHUNK_SIZE)
    return index // (PATCH_WIDTH * CHANNELS), index // CHANNELS % PATCH_WIDTH, index % CHANNELS


@triton.jit
def _gather_pixels(
    source: tensor,
    image: tensor,
    row: tensor,
    column: tensor,
    channel: tensor,
    mask: tensor,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    CHANNELS: constexpr,
    DILATION: constexpr,
) -> tensor:
    """Return values of `source`, zero-padded and dilated by DILATION, and the load's mask."""
    loaded = mask & (row >= 0) & (row < HEIGHT * DILATION) & (row % DILATION == 0)
    loaded = loaded & (column >= 0) & (column < WIDTH * DILATION) & (column % DILATION == 0)
    pixel = (image * HEIGHT + row // DILATION) * WIDTH + column // DILATION
    return tl.load(source + pixel * CHANNELS + channel, loaded, 0.0), loaded


@triton.jit
def _compute_moments(sums: tensor, channel: tensor, pixel_count: tensor) -> tensor:
    """Return the mean and the biased variance of `channel`, from `sums` over `pixel_count`."""
    mean = tl.load(sums + channel) / pixel_count
    return mean, tl.maximum(tl.load(sums + CHUNK_SIZE + channel) / pixel_count - mean * mean, 0.0)


@triton.jit
def _compute_affine(norm: tensor, sums: tensor, channel: tensor, pixel_count: tensor) -> tensor:
    """Return `norm` as a scale and a shift, from `sums` or, if None, its running statistics."""
    gamma, beta, running_mean, running_variance, _, eps = norm
    if sums is None:
        mean, variance = tl.load(running_mean + channel), tl.load(running_variance + channel)
    else:
        mean, variance = _compute_moments(sums, channel, pixel_count)
    scale = tl.load(gamma + channel) * tl.rsqrt(variance + eps)
    return scale, tl.load(beta + channel) - mean * scale


@triton.jit
def _update_running_statistics(
    norm: tensor, sums: tensor, pixel_count: tensor, CHANNELS: constexpr
) -> None:
    _, _, running_mean, running_variance, momentum, _ = norm
    channel = tl.arange(0, CHANNELS)
    mean, variance = _compute_moments(sums, channel, pixel_count)
    old_mean, old_variance = tl.load(running_mean + channel), tl.load(running_variance + channel)
    unbiased = variance * pixel_count / (pixel_count - 1)
    tl.debug_barrier()  # all threads that hold a channel must read it before one writes it
    tl.store(running_mean + channel, old_mean + momentum * (mean - old_mean))
    tl.store(running_variance + channel, old_variance + momentum * (unbiased - old_variance))


@triton.jit
def _add_column_sums(totals: tensor, values: tensor) -> None:
    tl.atomic_add(totals, tl.sum(values, 0, keep_dims=True), sem="relaxed")


@triton.jit(do_not_specialize=["image_count"])
def forward(
    x: tensor,
    x_sums: tensor,
    norm: tensor,
    weight: tensor,
    shortcut: tensor,
    activated: tensor,
    y: tensor,
    y_sums: tensor,
    image_count: tensor,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    IN_CHANNELS: constexpr,
    OUT_CHANNELS: constexpr,
    STRIDE: constexpr,
    SHORTCUT_CHANNELS: constexpr,
    TILE: constexpr,
    PACK: constexpr = 1,
) -> None:
    """Write the layer's output to `y`, and add its sums to `y_sums`.

    `activated` receives relu(norm(x)) at every STRIDE-th pixel. With `x_sums`, the running
    statistics in `norm` are updated. HEIGHT and WIDTH are those of `x`.
    """
    dtype: constexpr = x.dtype.element_ty
    PATCH_WIDTH: constexpr = (PACK - 1) * STRIDE + 3
    pixel_count = image_count * (HEIGHT * WIDTH)
    pixel, image, row, column, is_valid = _get_tile_pixels(
        image_count, (HEIGHT - 1) // STRIDE + 1, (WIDTH - 1) // STRIDE + 1, TILE, PACK
    )
    row, column = row * STRIDE, column * STRIDE
    pack_offset, out_channel = _get_lane_indices(OUT_CHANNELS, PACK)
    if norm is not None:
        scale, shift = _compute_affine(
            norm, x_sums, tl.arange(0, CHUNK_SIZE)[None, :] % IN_CHANNELS, pixel_count
        )
    total = tl.zeros((TILE, PACK * OUT_CHANNELS), tl.float32)
    for chunk in range((3 * PATCH_WIDTH * IN_CHANNELS + CHUNK_SIZE - 1) // CHUNK_SIZE):
        patch_row, patch_column, channel = _get_patch_indices(chunk, PATCH_WIDTH, IN_CHANNELS)
        rows, columns, mask = (
            row + patch_row - 1,
            column + patch_column - 1,
            is_valid & (patch_row < 3),
        )
        patch, loaded = _gather_pixels(
            x, image, rows, columns, channel, mask, HEIGHT, WIDTH, IN_CHANNELS, 1
        )
        if norm is not None:
            patch = tl.where(loaded, tl.maximum(patch * scale + shift, 0.0).to(dtype), 0.0)
        tap = patch_column[:, None] - pack_offset * STRIDE
        offsets = (out_channel * 9 + patch_row[:, None] * 3 + tap) * IN_CHANNELS + channel[:, None]
        filters = tl.load(weight + offsets, (patch_row[:, None] < 3) & (tap >= 0) & (tap < 3), 0.0)
        total = tl.dot(_round_operand(patch, dtype), _round_operand(filters, dtype), total)
    if shortcut is not None:
        shortcut_mask = is_valid & (out_channel < SHORTCUT_CHANNELS)
        total += tl.load(
            shortcut + (pixel + pack_offset) * SHORTCUT_CHANNELS + out_channel, shortcut_mask, 0.0
        )
    rounded = total.to(dtype)
    tl.store(y + (pixel + pack_offset) * OUT_CHANNELS + out_channel, rounded, is_valid)
    if y_sums is not None:
        stored = tl.where(is_valid, rounded.to(tl.float32), 0.0)
        _add_column_sums(y_sums + out_channel, stored)
        _add_column_sums(y_sums + CHUNK_SIZE + out_channel, stored * stored)
    if activated is not None:
        pack_offset, in_channel = _get_lane_indices(IN_CHANNELS, PACK)
        scale, shift = _compute_affine(norm, x_sums, in_channel, pixel_count)
        column += pack_offset * STRIDE
        centre = _gather_pixels(
            x, image, row, column, in_channel, is_valid, HEIGHT, WIDTH, IN_CHANNELS, 1
        )[0]
        centre = tl.maximum(centre * scale + shift, 0.0)
        tl.store(activated + (pixel + pack_offset) * IN_CHANNELS + in_channel, centre, is_valid)
    if x_sums is not None:  # noqa: SIM102 (the first condition is evaluated at compile time)
        if tl.program_id(0) == 0:
            _update_running_statistics(norm, x_sums, pixel_count, IN_CHANNELS)


@triton.jit(do_not_specialize=["image_count"])
def backward(
    x: tensor,
    x_sums: tensor,
    norm: tensor,
    weight: tensor,
    dy: tensor,
    d_activated: tensor,
    d_normalized: tensor,
    d_weight: tensor,
    d_gamma: tensor,
    d_beta: tensor,
    image_count: tensor,
    HEIGHT: constexpr,
    WIDTH: constexpr,
    IN_CHANNELS: constexpr,
    OUT_CHANNELS: constexpr,
    STRIDE: constexpr,
    TILE: constexpr,
) -> None:
    """Backpropagate `dy` through the convolution and the ReLU, loading each of its patches once.

    It writes `d_normalized`, and adds to `d_weight`, `d_gamma` and `d_beta`. `d_activated` is the
    gradient of `forward`'s `activated`, in the shape of `dy`.
    """
    dtype: constexpr = x.dtype.element_ty
    OUT_HEIGHT: constexpr = (HEIGHT - 1) // STRIDE + 1
    OUT_WIDTH: constexpr = (WIDTH - 1) // STRIDE + 1
    PADDED_CHANNELS: constexpr = max(IN_CHANNELS, 16)  # the minimum width of `tl.dot`
    pixel_count = image_count * (HEIGHT * WIDTH)
    pixel, image, row, column, is_valid = _get_tile_pixels(image_count, HEIGHT, WIDTH, TILE, 1)
    channel = tl.arange(0, PADDED_CHANNELS)[None, :]
    x_values = tl.load(x + pixel * IN_CHANNELS + channel, is_valid & (channel < IN_CHANNELS), 0.0)
    inputs = x_values
    if norm is not None:
        scale, shift = _compute_affine(norm, x_sums, channel, pixel_count)
        inputs = tl.maximum(x_values * scale + shift, 0.0).to(dtype)
    total = tl.zeros((TILE, PADDED_CHANNELS), tl.float32)
    for chunk in range((9 * OUT_CHANNELS + CHUNK_SIZE - 1) // CHUNK_SIZE):
        patch_row, patch_column, out_channel = _get_patch_indices(chunk, 3, OUT_CHANNELS)
        rows, columns, mask = (
            row + 1 - patch_row,
            column + 1 - patch_column,
            is_valid & (patch_row < 3),
        )
        patch = _gather_pixels(
            dy, image, rows, columns, out_channel, mask, OUT_HEIGHT, OUT_WIDTH, OUT_CHANNELS, STRIDE
        )[0]
        patch = _round_operand(patch, dtype)
        offsets = (out_channel * 9 + patch_row * 3 + patch_column)[:, None] * IN_CHANNELS + channel
        weight_mask = (patch_row[:, None] < 3) & (channel < IN_CHANNELS)
        products = tl.dot(tl.trans(patch), _round_operand(inputs, dtype))
        tl.atomic_add(d_weight + offsets, products, weight_mask, sem="relaxed")
        if norm is not None:
            total = tl.dot(
                patch, _round_operand(tl.load(weight + offsets, weight_mask, 0.0), dtype), total
            )
    if d_activated is not None:
        total += _gather_pixels(
            d_activated,
            image,
            row,
            column,
            channel,
            is_valid,
            OUT_HEIGHT,
            OUT_WIDTH,
            OUT_CHANNELS,
            STRIDE,
        )[0]
    if norm is not None:
        total = tl.where(inputs > 0, total, 0.0)
        tl.store(d_normalized + pixel * IN_CHANNELS + channel, total, is_valid)
        mean, variance = _compute_moments(x_sums, channel, pixel_count)
        _add_column_sums(d_beta + channel, total)
        _add_column_sums(
            d_gamma + channel, total * (x_values - mean) * tl.rsqrt(variance + norm[5])
        )


@triton.jit(do_not_specialize=["pixel_count"])
def backward_norm(
    x: tensor,
    x_sums: tensor,
    norm: tensor,
    d_normalized: tensor,
    d_gamma: tensor,
    d_beta: tensor,
    d_shortcut: tensor,
    dx: tensor,
    pixel_count: tensor,
    CHANNELS: constexpr,
    TILE: constexpr,
) -> None:
    """Backpropagate `d_normalized` through `norm`, add `d_shortcut`, and write the sum to `dx`.

    It is a separate kernel because it needs `d_gamma` and `d_beta` summed over the whole batch.
    """
    gamma, _, _, _, _, eps = norm
    pixel = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    channel = tl.arange(0, CHANNELS)[None, :]
    offsets, is_valid = pixel * CHANNELS + channel, pixel < pixel_count
    mean, variance = _compute_moments(x_sums, channel, pixel_count)
    inverse_std = tl.rsqrt(variance + eps)
    slope, intercept = (
        tl.load(d_gamma + channel) * inverse_std / pixel_count,
        tl.load(d_beta + channel) / pixel_count,
    )
    projection = intercept + slope * (tl.load(x + offsets, is_valid) - mean)
    result = (
        tl.load(gamma + channel)
        * inverse_std
        * (tl.load(d_normalized + offsets, is_valid) - projection)
    )
    if d_shortcut is not None:
        result += tl.load(d_shortcut + offsets, is_valid)
    tl.store(dx + offsets, result, is_valid)
