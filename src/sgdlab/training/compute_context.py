"""The device, thread count and floating-point mode under which PyTorch code runs."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.training.cuda_streams import acquire_cuda_stream
from sgdlab.utils.device import select_device


@contextmanager
def configure_compute_context(config: TrainerConfig) -> Iterator[None]:
    """Apply `config.device` and `config.threads`. Build and use a `TorchTrainer` inside."""
    uses_gpu = select_device(config.device) == "cuda"
    with acquire_cuda_stream() if uses_gpu else _configure_cpu(config.threads):
        # An earlier run's model and data form reference cycles, and would accumulate. Where runs
        # do not overlap they are in a young generation, which is far faster to collect.
        gc.collect(2 if uses_gpu else 1)
        torch.backends.cudnn.benchmark = True
        yield


@contextmanager
def _configure_cpu(thread_count: int) -> Iterator[None]:
    """Fix the thread count, on which rounding depends, and flush slow denormals to zero."""
    previous_thread_count = torch.get_num_threads()
    torch.set_flush_denormal(True)
    torch.set_num_threads(thread_count)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(previous_thread_count)
