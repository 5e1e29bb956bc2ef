"""SIMD types for numba that stay in registers: a vector of LANES floats, and a tile of 4 vectors.

LLVM vectorizes plain loops, but does not keep a block of partial sums in registers, which a small
matrix product needs. These intrinsics let a kernel do so explicitly. They check no bounds.

Each intrinsic is defined by the function that emits its LLVM code. Kernels call it without the
`builder` argument.
"""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

TILE_ROWS = 4
# The CPU features that numba compiles for and keys its cache by. A generic processor has "".
_FEATURES = numba.config.CPU_FEATURES
LANES = 16 if "+avx512f" in (get_host_cpu_features() if _FEATURES is None else _FEATURES) else 8
TILE_SIZE = TILE_ROWS * LANES
CACHE_LINE_FLOATS, PAGE_FLOATS = 16, 1024

# Annotations for the types that exist only in compiled code.
Pointer = Any
Vector = Any
Tile = Any

_INT32 = ir.IntType(32)
_LLVM_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_ALLOW_FMA = ("contract",)


class _VectorArrayType(types.Type):
    """The numba type of `row_count` vectors."""

    def __init__(self, row_count: int) -> None:
        self.row_count = row_count
        super().__init__(f"VectorArray{row_count}")


_POINTER = types.CPointer(types.float32)
_VECTOR, _TILE = _VectorArrayType(1), _VectorArrayType(TILE_ROWS)
_GRID = types.Tuple([_POINTER, types.intp, types.intp])


@register_model(_VectorArrayType)
class _VectorArrayModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, ir.ArrayType(_LLVM_VECTOR, numba_type.row_count))


def _define_intrinsic(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Return a decorator that turns `emit(builder, *args)` into an intrinsic with `signature`.

    `emit` receives and returns vectors and tiles as lists of LLVM vectors.
    """

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate_code(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            values = [
                cgutils.unpack_tuple(builder, arg) if arg_type in (_VECTOR, _TILE, _GRID) else arg
                for arg_type, arg in zip(signature.args, args, strict=True)
            ]
            result = emit(builder, *values)
            if signature.return_type in (_VECTOR, _TILE):
                return cgutils.pack_array(builder, result)
            return context.get_dummy_value() if signature.return_type == types.void else result

        # numba reads the number of arguments from the typing function.
        typing_functions = (
            lambda context, a: (signature, generate_code),
            lambda context, a, b: (signature, generate_code),
            lambda context, a, b, c: (signature, generate_code),
        )
        return intrinsic(typing_functions[len(signature.args) - 1])

    return decorate


def _get_vector_pointer(builder: Any, start: Any, row: int = 0) -> Any:
    return builder.bitcast(builder.gep(start, [_INT32(row * LANES)]), _LLVM_VECTOR.as_pointer())


def _get_strided_pointers(
    builder: Any, start: Any, stride: Any, count: int = TILE_ROWS
) -> list[Any]:
    return [builder.gep(start, [builder.mul(stride, stride.type(i))]) for i in range(count)]


def _emit_broadcast(builder: Any, scalar: Any) -> Any:
    vector = builder.insert_element(_LLVM_VECTOR(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, LANES)(None))


def _emit_call(builder: Any, name: str, return_type: Any, *args: Any) -> Any:
    function_type = ir.FunctionType(return_type, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), args)


@_define_intrinsic(_POINTER(types.uintp))
def to_pointer(builder: Any, address: Any) -> Any:
    """Return the integer `address` as a pointer to float32."""
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@_define_intrinsic(_POINTER(_POINTER, types.intp))
def add_offset(builder: Any, start: Any, offset: Any) -> Any:
    """Return the pointer `offset` floats after `start`."""
    return builder.gep(start, [offset])


@_define_intrinsic(_VECTOR(_POINTER))
def load_vector(builder: Any, start: Any) -> Any:
    """Return the vector at `start`."""
    return [builder.load(_get_vector_pointer(builder, start), align=4)]


@_define_intrinsic(types.void(_POINTER, _VECTOR))
def store_vector(builder: Any, start: Any, vector: Any) -> None:
    """Write `vector` to `start`."""
    builder.store(vector[0], _get_vector_pointer(builder, start), align=4)


@_define_intrinsic(_VECTOR(types.float32))
def fill_vector(builder: Any, scalar: Any) -> Any:
    """Return a vector with `scalar` in every lane."""
    return [_emit_broadcast(builder, scalar)]


@_define_intrinsic(_VECTOR(_VECTOR, _VECTOR))
def mask_nonpositive(builder: Any, condition: Any, values: Any) -> Any:
    """Return `values` with 0 in the lanes where `condition` is at most 0. NaN masks nothing."""
    zero = _LLVM_VECTOR(None)
    return [builder.select(builder.fcmp_ordered("<=", condition[0], zero), zero, values[0])]


@_define_intrinsic(_TILE(_POINTER))
def load_tile(builder: Any, start: Any) -> Any:
    """Return the contiguous tile at `start`."""
    return [
        builder.load(_get_vector_pointer(builder, start, row), align=4) for row in range(TILE_ROWS)
    ]


@_define_intrinsic(types.void(_POINTER, _TILE))
def store_tile(builder: Any, start: Any, tile: Any) -> None:
    """Write `tile` contiguously to `start`."""
    for row, vector in enumerate(tile):
        builder.store(vector, _get_vector_pointer(builder, start, row), align=4)


@_define_intrinsic(_TILE(_POINTER, types.intp))
def load_strided_tile(builder: Any, start: Any, stride: Any) -> Any:
    """Return the tile at `start` whose rows are `stride` floats apart."""
    pointers = _get_strided_pointers(builder, start, stride)
    return [builder.load(_get_vector_pointer(builder, pointer), align=4) for pointer in pointers]


@_define_intrinsic(types.void(_POINTER, types.intp, _TILE))
def store_strided_tile(builder: Any, start: Any, stride: Any, tile: Any) -> None:
    """Write `tile` to `start`, with its rows `stride` floats apart."""
    for pointer, vector in zip(_get_strided_pointers(builder, start, stride), tile, strict=True):
        builder.store(vector, _get_vector_pointer(builder, pointer), align=4)


@_define_intrinsic(types.void(_POINTER))
def prefetch_tile(builder: Any, start: Any) -> None:
    """Prefetch the contiguous tile at `start` into the cache. An invalid address is harmless."""
    for offset in range(0, TILE_SIZE, CACHE_LINE_FLOATS):
        address = builder.bitcast(builder.gep(start, [_INT32(offset)]), cgutils.voidptr_t)
        options = _INT32(0), _INT32(3), _INT32(1)  # for reading, all cache levels, data cache
        _emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), address, *options)


@_define_intrinsic(_TILE(types.float32))
def fill_tile(builder: Any, scalar: Any) -> Any:
    """Return a tile with `scalar` in every element."""
    return [_emit_broadcast(builder, scalar)] * TILE_ROWS


@_define_intrinsic(_TILE(_POINTER))
def broadcast_row(builder: Any, start: Any) -> Any:
    """Return the tile in which every row is the vector at `start`."""
    return [builder.load(_get_vector_pointer(builder, start), align=4)] * TILE_ROWS


@_define_intrinsic(_TILE(_POINTER, types.intp))
def broadcast_column(builder: Any, start: Any, stride: Any) -> Any:
    """Return the tile in which every column is the TILE_ROWS floats at `start`, `stride` apart."""
    pointers = _get_strided_pointers(builder, start, stride)
    return [_emit_broadcast(builder, builder.load(pointer)) for pointer in pointers]


@_define_intrinsic(types.void(_POINTER, _TILE))
def store_row_sums(builder: Any, start: Any, tile: Any) -> None:
    """Write the sum of each row of `tile` to the TILE_ROWS floats at `start`."""

    def add_adjacent_lanes(left: Any, right: Any) -> Any:
        """Return the pairwise sums of the concatenation of `left` and `right`."""
        even, odd = (
            builder.shuffle_vector(
                left, right, ir.VectorType(_INT32, LANES)(list(range(first, 2 * LANES, 2)))
            )
            for first in (0, 1)
        )
        return builder.fadd(even, odd)

    sums = add_adjacent_lanes(
        add_adjacent_lanes(tile[0], tile[1]), add_adjacent_lanes(tile[2], tile[3])
    )
    for _ in range((LANES // TILE_ROWS).bit_length() - 1):
        sums = add_adjacent_lanes(sums, sums)
    first_lanes = ir.VectorType(_INT32, TILE_ROWS)(list(range(TILE_ROWS)))
    row_sums = builder.shuffle_vector(sums, sums, first_lanes)
    builder.store(row_sums, builder.bitcast(start, row_sums.type.as_pointer()), align=4)


@_define_intrinsic(types.void(_POINTER, _TILE))
def add_column_sums(builder: Any, start: Any, tile: Any) -> None:
    """Add the sum of each column of `tile` to the vector at `start`."""
    total = builder.load(_get_vector_pointer(builder, start), align=4)
    for vector in tile:
        total = builder.fadd(total, vector, flags=_ALLOW_FMA)
    builder.store(total, _get_vector_pointer(builder, start), align=4)


@_define_intrinsic(_TILE(_TILE))
def sqrt(builder: Any, tile: Any) -> Any:
    """Return the elementwise square root of `tile`."""
    return [_emit_call(builder, f"llvm.sqrt.v{LANES}f32", _LLVM_VECTOR, vector) for vector in tile]


def _emit_weighted_sum(builder: Any, factors: Any, vectors: Any) -> Any:
    # A factor of 1 goes first, so that each other term costs one fused multiply-add.
    pairs = sorted(zip(factors, vectors, strict=True), key=lambda pair: pair[0] != 1)
    terms = [
        builder.fmul(_LLVM_VECTOR([float(factor)] * LANES), vector, flags=_ALLOW_FMA)
        for factor, vector in pairs
        if factor
    ]
    return reduce(lambda total, term: builder.fadd(term, total, flags=_ALLOW_FMA), terms)


def _emit_matrix_product(builder: Any, matrix: NDArray[np.float64], vectors: Any) -> list[Any]:
    return [_emit_weighted_sum(builder, row, vectors) for row in matrix]


def define_2d_transform(matrix: NDArray[np.float64]) -> Any:
    """Return an intrinsic `(source, target)` that sets target = matrix · source · matrixᵀ per lane.

    `source` and `target` are square grids of vectors, each as (start, row stride, column stride).
    """

    def get_grid_pointers(builder: Any, grid: Any, size: int) -> list[list[Any]]:
        start, row_stride, column_stride = grid
        return [
            [
                _get_vector_pointer(builder, pointer)
                for pointer in _get_strided_pointers(builder, row_start, column_stride, size)
            ]
            for row_start in _get_strided_pointers(builder, start, row_stride, size)
        ]

    @_define_intrinsic(types.void(_GRID, _GRID))
    def apply_transform(builder: Any, source: Any, target: Any) -> None:
        transformed_rows = [
            _emit_matrix_product(
                builder, matrix, [builder.load(pointer, align=4) for pointer in row]
            )
            for row in get_grid_pointers(builder, source, matrix.shape[1])
        ]
        columns = zip(*get_grid_pointers(builder, target, len(matrix)), strict=True)
        for column, vectors in zip(columns, zip(*transformed_rows, strict=True), strict=True):
            results = _emit_matrix_product(builder, matrix, vectors)
            for pointer, vector in zip(column, results, strict=True):
                builder.store(vector, pointer, align=4)

    return apply_transform


def _overload_operator(
    operand_type: _VectorArrayType, python_operator: Callable[..., Any], instruction: str
) -> None:
    """Implement `python_operator` on two values of `operand_type` by the LLVM `instruction`."""

    @_define_intrinsic(operand_type(operand_type, operand_type))
    def apply_operator(builder: Any, left: Any, right: Any) -> Any:
        emit = getattr(builder, instruction)
        return [emit(a, b, flags=_ALLOW_FMA) for a, b in zip(left, right, strict=True)]

    # numba requires this signature to equal the lambda's, so it has no annotations.
    @overload(python_operator, jit_options={"forceinline": True})
    def select_implementation(left, right):  # type: ignore[no-untyped-def]
        if left == right == operand_type:
            return lambda left, right: apply_operator(left, right)
        return None


for _operand_type in (_VECTOR, _TILE):
    _overload_operator(_operand_type, operator.add, "fadd")
    _overload_operator(_operand_type, operator.sub, "fsub")
    _overload_operator(_operand_type, operator.mul, "fmul")
_overload_operator(_TILE, operator.truediv, "fdiv")
