"""Winograd's convolution F(4×4, 3×3) (Lavin and Gray, 2016), with a quarter of the multiplications.

A 6×6 patch of pixels and a 3×3 filter are each transformed into 36 numbers. Their products,
summed over the channels, are transformed back into a 4×4 patch of the result. Over many patches,
that sum is 36 independent matrix products, one per plane.
"""

from typing import NamedTuple

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from sgdlab.kernels.jit import helper, inlined
from sgdlab.kernels.vectors import (
    LANES,
    TILE_ROWS,
    Pointer,
    add_offset,
    broadcast_column,
    broadcast_row,
    define_2d_transform,
    fill_tile,
    load_strided_tile,
    store_strided_tile,
)
from sgdlab.problems.resnet.kernels.elementwise import View, get_pixel

PATCH_SIZE, INPUT_PATCH_SIZE, TAP_COUNT = 4, 6, 9
PLANE_COUNT = INPUT_PATCH_SIZE * INPUT_PATCH_SIZE
# With a stride of 2, one row and one column of the 6×6 planes are skipped: the last affect only odd
# pixels of the result, and the first come only from odd pixels of its gradient, which are 0.
SKIP_NONE, SKIP_FIRST, SKIP_LAST = -1, 0, INPUT_PATCH_SIZE - 1

# The polynomials are evaluated at these points and at infinity. They give smaller rounding errors
# than the usual 0, ±1 and ±2, and their powers are exact in float32.
_POINTS = [0, 5 / 8, -5 / 8, 3 / 2, -3 / 2]
_BASIS = [polyfromroots([other for other in _POINTS if other != point]) for point in _POINTS]
_SCALES = [*(polyval(point, basis) for point, basis in zip(_POINTS, _BASIS, strict=True)), 1]
_INPUT_MATRIX = np.array([*(np.append(basis, 0) for basis in _BASIS), polyfromroots(_POINTS)])
_OUTPUT_MATRIX, _FILTER_MATRIX = (
    np.vstack([np.vander(_POINTS, size, True), np.eye(size)[-1]]) for size in (PATCH_SIZE, 3)
)
_FILTER_MATRIX /= np.array(_SCALES)[:, None]

_input_to_planes = define_2d_transform(_INPUT_MATRIX)
_output_to_planes = define_2d_transform(_OUTPUT_MATRIX)
_planes_to_output = define_2d_transform(_OUTPUT_MATRIX.T)
_filter_to_planes = define_2d_transform(_FILTER_MATRIX)
_planes_to_filter = define_2d_transform(_FILTER_MATRIX.T)


class Planes(NamedTuple):
    """36 matrices, `stride` floats apart. A row is a patch or, for filters, a channel."""

    start: Pointer
    stride: int
    column_count: int


class Filters(NamedTuple):
    """A view of 3×3 filters in PyTorch's layout as a matrix, rotated by 180° if `flipped`."""

    start: Pointer
    row_count: int
    row_stride: int
    column_count: int
    column_stride: int
    flipped: bool


@inlined
def _get_plane_grid(planes: Planes, row: int, column: int) -> tuple[Pointer, int, int]:
    """Return the 6×6 grid of the vectors at `row` and `column` of each of the `planes`."""
    start = add_offset(planes.start, row * planes.column_count + column)
    return start, INPUT_PATCH_SIZE * planes.stride, planes.stride


@inlined
def _get_patch_grid(image: View, row: int, column: int, channel: int) -> tuple[Pointer, int, int]:
    return get_pixel(image, row, column, channel), image.row_stride, image.column_stride


@inlined
def _get_taps(filters: Filters, row: int, column: int) -> Pointer:
    return add_offset(filters.start, row * filters.row_stride + column * filters.column_stride)


@helper
def transform_input(image: View, row: int, column: int, planes: Planes, patch_index: int) -> None:
    """Transform the patch at `row`, `column` of `image` into row `patch_index` of `planes`.

    The patch includes a border of one pixel.
    """
    for channel in range(0, planes.column_count, LANES):
        _input_to_planes(
            _get_patch_grid(image, row - 1, column - 1, channel),
            _get_plane_grid(planes, patch_index, channel),
        )


@helper
def transform_output(image: View, row: int, column: int, planes: Planes, patch_index: int) -> None:
    """Apply the transpose of `untransform_output`, from `image` to `planes`."""
    for channel in range(0, planes.column_count, LANES):
        _output_to_planes(
            _get_patch_grid(image, row, column, channel),
            _get_plane_grid(planes, patch_index, channel),
        )


@helper
def untransform_output(
    planes: Planes, patch_index: int, image: View, row: int, column: int
) -> None:
    """Transform row `patch_index` of `planes` into the patch at `row`, `column` of `image`."""
    for channel in range(0, planes.column_count, LANES):
        _planes_to_output(
            _get_plane_grid(planes, patch_index, channel),
            _get_patch_grid(image, row, column, channel),
        )


@helper
def transform_filters(filters: Filters, planes: Planes, temporary: Pointer) -> None:
    """Transform `filters` into `planes`. `temporary` has room for one row of filters."""
    width = planes.column_count
    first_offset, tap_stride = ((TAP_COUNT - 1) * width, -width) if filters.flipped else (0, width)
    for row in range(filters.row_count):
        for column in range(filters.column_count):
            taps = _get_taps(filters, row, column)
            for tap in range(TAP_COUNT):
                temporary[first_offset + tap * tap_stride + column] = taps[tap]
        for column in range(0, width, LANES):
            tap_grid = add_offset(temporary, column), 3 * width, width
            _filter_to_planes(tap_grid, _get_plane_grid(planes, row, column))


@helper
def untransform_filter_gradients(planes: Planes, filters: Filters, temporary: Pointer) -> None:
    """Apply the transpose of `transform_filters`, from `planes` to flipped `filters`."""
    width = planes.column_count
    for row in range(filters.row_count):
        for column in range(0, width, LANES):
            tap_grid = add_offset(temporary, column), 3 * width, width
            _planes_to_filter(_get_plane_grid(planes, row, column), tap_grid)
        for column in range(filters.column_count):
            taps = _get_taps(filters, row, column)
            for tap in range(TAP_COUNT):
                taps[tap] = temporary[(TAP_COUNT - 1 - tap) * width + column]


class _ProductLayout(NamedTuple):
    row_stride: int  # in the left matrix
    term_stride: int  # in the left matrix, along the summed dimension
    term_count: int
    column_count: int
    accumulates: bool  # whether the product is added to `out`


@inlined
def _multiply_tiles(
    left: Pointer,
    right: Pointer,
    out: Pointer,
    layout: _ProductLayout,
    two_rows: bool,
    two_columns: bool,
) -> None:
    """Compute 1 or 2 rows by 1 or 2 columns of tiles. The flags are constants in each caller."""
    top_left = top_right = bottom_left = bottom_right = fill_tile(0.0)
    width, bottom_offset = layout.column_count, TILE_ROWS * layout.column_count
    if layout.accumulates:
        top_left = load_strided_tile(out, width)
        if two_columns:
            top_right = load_strided_tile(add_offset(out, LANES), width)
        if two_rows:
            bottom_left = load_strided_tile(add_offset(out, bottom_offset), width)
        if two_rows and two_columns:
            bottom_right = load_strided_tile(add_offset(out, bottom_offset + LANES), width)
    for term in range(layout.term_count):
        left_columns = broadcast_row(add_offset(right, term * width))
        right_columns = broadcast_row(add_offset(right, term * width + LANES))
        top_rows = broadcast_column(add_offset(left, term * layout.term_stride), layout.row_stride)
        bottom_rows = broadcast_column(
            add_offset(left, term * layout.term_stride + TILE_ROWS * layout.row_stride),
            layout.row_stride,
        )
        top_left = top_left + top_rows * left_columns
        top_right = top_right + top_rows * right_columns
        bottom_left = bottom_left + bottom_rows * left_columns
        bottom_right = bottom_right + bottom_rows * right_columns
    store_strided_tile(out, width, top_left)
    if two_columns:
        store_strided_tile(add_offset(out, LANES), width, top_right)
    if two_rows:
        store_strided_tile(add_offset(out, bottom_offset), width, bottom_left)
    if two_rows and two_columns:
        store_strided_tile(add_offset(out, bottom_offset + LANES), width, bottom_right)


@inlined
def _multiply_all_planes(
    left: Planes, right: Planes, out: Planes, row_count: int, base: _ProductLayout, skip: int
) -> None:
    """Compute `row_count` rows of each plane of `out`, rounded up to at most a multiple of 8."""
    two_rows = LANES > 8  # only AVX-512 has the registers for four tiles
    for plane in range(PLANE_COUNT):
        is_skipped = plane // INPUT_PATCH_SIZE == skip or plane % INPUT_PATCH_SIZE == skip
        term_count = 0 if is_skipped else base.term_count
        layout = _ProductLayout(
            base.row_stride, base.term_stride, term_count, base.column_count, base.accumulates
        )
        right_plane = add_offset(right.start, plane * right.stride)
        for row in range(0, row_count, 2 * TILE_ROWS if two_rows else TILE_ROWS):
            left_rows = add_offset(left.start, plane * left.stride + row * layout.row_stride)
            out_rows = add_offset(out.start, plane * out.stride + row * layout.column_count)
            if two_rows and layout.column_count == LANES:
                _multiply_tiles(left_rows, right_plane, out_rows, layout, True, False)
                continue
            for column in range(0, layout.column_count, 2 * LANES):
                right_columns = add_offset(right_plane, column)
                out_tile = add_offset(out_rows, column)
                _multiply_tiles(left_rows, right_columns, out_tile, layout, two_rows, True)


@helper
def multiply_planes(
    left: Planes, right: Planes, out: Planes, row_count: int, term_count: int, skip: int
) -> None:
    """Set out = left · right, from `row_count` rows and `term_count` columns of `left`.

    `skip` is one of the SKIP constants. The product of a skipped plane is zero.
    """
    layout = _ProductLayout(left.column_count, 1, term_count, out.column_count, False)
    _multiply_all_planes(left, right, out, row_count, layout, skip)


@helper
def multiply_transposed_planes(
    left: Planes, right: Planes, out: Planes, term_count: int, accumulates: bool, skip: int
) -> None:
    """Set out = leftᵀ · right over `term_count` rows, or add that product if it `accumulates`.

    `skip` is as in `multiply_planes`.
    """
    layout = _ProductLayout(1, left.column_count, term_count, out.column_count, accumulates)
    _multiply_all_planes(left, right, out, left.column_count, layout, skip)
