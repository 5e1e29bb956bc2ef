"""The numba decorators of all CPU kernels, and their disk cache."""

import inspect
import math
import platform
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import caching, cgutils, event, types
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

from sgdlab.utils.code_digests import compute_code_digest, find_code_files
from sgdlab.utils.stopwatch import stopwatch

# Allow fused multiply-add only: full fastmath assumes that no NaN occurs, but runs do diverge.
_JIT_OPTIONS: dict[str, Any] = {"fastmath": {"contract"}, "error_model": "numpy"}
_CACHE_LINE_BYTES = 64
_FLUSH_DENORMAL_BITS = 0x8040  # flush-to-zero and denormals-are-zero, in x86's MXCSR


class _CompilationListener(event.Listener):
    """Excludes compilation time from the measured duration of a run."""

    def on_start(self, _event: object) -> None:
        stopwatch.pause()

    def on_end(self, _event: object) -> None:
        stopwatch.resume()


event.register("numba:compiler_lock", _CompilationListener())


def round_up(count: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `count`."""
    return -(-count // multiple) * multiple


def aligned_zeros(dtype: DTypeLike, *shape: int) -> NDArray[Any]:
    """Return zeros of `dtype` and `shape` that start on a cache line.

    Loading a vector that spans two cache lines costs twice as much.
    """
    size = math.prod(shape)
    buffer = np.zeros(size + _CACHE_LINE_BYTES, dtype)
    start = -buffer.ctypes.data % _CACHE_LINE_BYTES // buffer.itemsize
    return buffer[start : start + size].reshape(shape)


def helper[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` compiled for calls from other compiled functions only."""
    decorate = numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_JIT_OPTIONS)
    return cast(Function, decorate(function))


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` as a `helper` that is inlined into each caller."""
    decorate = numba.njit(
        forceinline=True, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_JIT_OPTIONS
    )
    return cast(Function, decorate(function))


class _DigestLocatorMixin:
    """Identifies a cache entry by the kernel's name alone, which contains a digest of its code.

    numba's defaults are the file's bytes and the kernel's line number, which a comment changes.
    """

    def get_source_stamp(self) -> str:
        return ""

    def get_disambiguator(self) -> str:
        return "0"


class _SharedDirectoryMixin(_DigestLocatorMixin):
    """Uses one directory for all checkouts, so that a queued experiment recompiles nothing."""

    @classmethod
    def get_suitable_cache_subpath(cls, _file: str) -> str:
        return "sgdlab"


class _UserProvidedLocator(_SharedDirectoryMixin, caching.UserProvidedCacheLocator): ...


class _UserWideLocator(_SharedDirectoryMixin, caching.UserWideCacheLocator): ...


class _InTreeLocator(_DigestLocatorMixin, caching.InTreeCacheLocator): ...


class _KernelCache(caching.FunctionCache):
    class _impl_class(caching.CompileResultCacheImpl):  # numba requires this name
        _locator_classes = (_UserProvidedLocator, _UserWideLocator, _InTreeLocator)


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Return `function` compiled for calls from Python. It releases the GIL and is cached on disk.

    It is recompiled when the code of its module, or of a module that this imports, changes.
    """
    # numba does not track the files of a kernel's helpers and constants. It names the cache entry
    # after the function, so the digest of all those files is appended to that name.
    files = {Path(inspect.getfile(function)), *find_code_files(function.__module__)}
    function.__qualname__ += "_" + compute_code_digest(files, numerical_only=False)
    compiled = numba.njit(nogil=True, **_JIT_OPTIONS)(function)
    with suppress(RuntimeError):  # no cache directory is writable
        compiled._cache = _KernelCache(function)
    return cast(Function, compiled)


@intrinsic
def set_flush_denormal(_context: Any, enabled: Any) -> Any:
    """Set whether this thread flushes denormals to zero to `enabled`; return the previous state.

    Decaying buffers become denormal, which costs x86 processors up to a hundred cycles per number.
    """

    def generate_code(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        if platform.machine() not in ("x86_64", "AMD64"):
            return args[0]
        int32 = ir.IntType(32)
        register_copy = cgutils.alloca_once(builder, int32)
        function_type = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])

        def call_intrinsic(name: str) -> None:
            function = cgutils.get_or_insert_function(builder.module, function_type, name)
            builder.call(function, [builder.bitcast(register_copy, cgutils.voidptr_t)])

        call_intrinsic("llvm.x86.sse.stmxcsr")
        previous = builder.load(register_copy)
        flush_bits = builder.select(args[0], int32(_FLUSH_DENORMAL_BITS), int32(0))
        other_bits = builder.and_(previous, int32(~_FLUSH_DENORMAL_BITS))
        builder.store(builder.or_(other_bits, flush_bits), register_copy)
        call_intrinsic("llvm.x86.sse.ldmxcsr")
        previous_flush_bits = builder.and_(previous, int32(_FLUSH_DENORMAL_BITS))
        return builder.icmp_unsigned("!=", previous_flush_bits, int32(0))

    return types.boolean(types.boolean), generate_code
