"""Noise-free linear regression, by simulation and by exact analysis."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sgdlab.linreg.expectations import expected_loss, expected_rate

__all__ = ["expected_loss", "expected_rate"]


def __getattr__(name: str) -> Any:
    # A static import would add the module to the cache key of every task in this package.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("sgdlab.linreg.expectations"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
