"""Selects the implementation of the ResNet's layers: numba, Triton or PyTorch."""

import os
import shutil
import sysconfig
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from sgdlab.core.trainer_config import TrainerConfig

if TYPE_CHECKING:
    from torch import nn

# The CPU kernel uses one core. PyTorch needs more than this many threads to be as fast.
_MAX_CPU_KERNEL_THREADS = 3


def should_use_cpu_kernel(config: TrainerConfig) -> bool:
    """Return whether the CPU kernel has `config.precision` and beats `config.threads` threads."""
    return config.precision == "fp32" and config.threads <= _MAX_CPU_KERNEL_THREADS


def is_triton_available() -> bool:
    """Return whether Triton is installed and can compile kernels for the current GPU.

    Triton comes with PyTorch's CUDA builds, and compiles its launchers as Python extensions.
    """
    import torch

    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    has_headers = Path(sysconfig.get_path("include"), "Python.h").exists()
    is_supported_gpu = torch.version.cuda and torch.cuda.get_device_capability() >= (8, 0)
    return all((find_spec("triton"), compiler, has_headers, is_supported_gpu))


def select_backend(network: "nn.Sequential", config: TrainerConfig, device: str) -> "nn.Sequential":
    """Return the fastest module for `config` on `device` that shares the layers of `network`."""
    import torch

    if device == "cuda" and is_triton_available():
        from sgdlab.problems.resnet.kernels.gpu_network import FusedResNet

        network = FusedResNet(*network)
    elif device == "cpu" and should_use_cpu_kernel(config):
        from sgdlab.problems.resnet.kernels.cpu_network import CompiledResNet

        return CompiledResNet(*network)
    # Other optimizers, such as LBFGS, may call .view(-1), which fails in this memory format.
    if config.optimizer.path is None:
        network.to(memory_format=torch.channels_last)
    return network
