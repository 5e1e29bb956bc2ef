"""Products of bfloat16 matrices, as in Muon's step, on a CPU that has no fast kernel for them."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_PRODUCT_NAMES = {"matmul", "__matmul__", "mm", "bmm", "addmm", "addmm_", "baddbmm", "baddbmm_"}


@cache
def has_bfloat16_kernels() -> bool:
    """Return whether PyTorch multiplies bfloat16 matrices with a vectorized kernel on this CPU."""
    return bool(
        torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def _is_cpu_bfloat16(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.bfloat16 and value.is_cpu


class Float32Products(TorchFunctionMode):
    """Computes CPU bfloat16 matrix products in float32 and rounds them, like bfloat16 hardware."""

    product_count = 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name not in _PRODUCT_NAMES or not args or not all(map(_is_cpu_bfloat16, args)):
            return function(*args, **kwargs)
        self.product_count += 1
        output = args[0] if name in ("addmm_", "baddbmm_") else kwargs.pop("out", None)
        product = function(*(operand.float() for operand in args), **kwargs)
        return (
            product.bfloat16() if output is None else output.resize_(product.shape).copy_(product)
        )
