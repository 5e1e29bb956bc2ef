"""A comparison of SGD, heavy ball, Nesterov, Accelerated SGD and Adam, on any problem."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgdlab import linreg
    from sgdlab.api.compare import compare
    from sgdlab.core.presentation import Picture, Presentation
    from sgdlab.core.problem import Problem
    from sgdlab.data.images import load_images
    from sgdlab.optim.accsgd import AccSGD
    from sgdlab.optim.coefficients import Coefficients
    from sgdlab.optim.linear import LinearOptimizer
    from sgdlab.results.load import load_results

__all__ = [
    "AccSGD",
    "Coefficients",
    "LinearOptimizer",
    "Picture",
    "Presentation",
    "Problem",
    "compare",
    "linreg",
    "load_images",
    "load_results",
]

_MODULES_BY_NAME = {
    "AccSGD": "sgdlab.optim.accsgd",
    "Coefficients": "sgdlab.optim.coefficients",
    "LinearOptimizer": "sgdlab.optim.linear",
    "Picture": "sgdlab.core.presentation",
    "Presentation": "sgdlab.core.presentation",
    "Problem": "sgdlab.core.problem",
    "compare": "sgdlab.api.compare",
    "load_images": "sgdlab.data.images",
    "load_results": "sgdlab.results.load",
}


def __getattr__(name: str) -> Any:
    # Imported on first use: most stages never need torch, which takes seconds to load.
    if name == "linreg":
        return import_module("sgdlab.linreg")
    if name in _MODULES_BY_NAME:
        return getattr(import_module(_MODULES_BY_NAME[name]), name)
    raise AttributeError(f"module 'sgdlab' has no attribute {name!r}")
