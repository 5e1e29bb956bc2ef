"""The dtypes in which a model's data and parameters are held."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

_DOUBLE_DTYPES = {torch.float32: torch.float64, torch.complex64: torch.complex128}


def get_data_conversions(model: nn.Module) -> dict[torch.dtype, torch.dtype]:
    """Return a map from the data's dtypes to those of `model`: NumPy defaults to float64."""
    if any(parameter.dtype in _DOUBLE_DTYPES.values() for parameter in model.parameters()):
        return _DOUBLE_DTYPES
    return {double: single for single, double in _DOUBLE_DTYPES.items()}


class MasterParameters:
    """Holds the trainable 16-bit parameters of `model` in float32, so small updates survive."""

    def __init__(self, model: nn.Module) -> None:
        self.dtypes: dict[Tensor, torch.dtype] = {
            parameter: parameter.dtype
            for parameter in model.parameters()
            if parameter.requires_grad and parameter.dtype in (torch.bfloat16, torch.float16)
        }
        for parameter in self.dtypes:
            parameter.data = parameter.data.float()

    @contextmanager
    def use_model_precision(self) -> Iterator[None]:
        """Round the parameters to the model's dtypes, for a forward and backward pass; nestable."""
        masters = {parameter: parameter.data for parameter in self.dtypes}
        for parameter, dtype in self.dtypes.items():
            if parameter.dtype is not dtype:
                parameter.data = parameter.data.to(dtype)
        try:
            yield
        finally:
            for parameter, master in masters.items():
                if parameter.dtype is not master.dtype:
                    parameter.data = master
                    if parameter.grad is not None:
                        parameter.grad = parameter.grad.to(master.dtype)
