"""Selects between the CPU and a GPU."""

import shutil
import sys
import warnings
from functools import cache, partial
from pathlib import Path
from typing import Literal

from sgdlab.utils.errors import StudyError, raises_exception

Device = Literal["auto", "cpu", "cuda"]
# The device files of NVIDIA's driver, AMD's (which PyTorch also calls cuda) and WSL's.
DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
NO_GPU_REASON = "PyTorch finds no GPU here"


def has_gpu_driver() -> bool:
    """Return whether a GPU driver is installed, without importing torch."""
    return bool(shutil.which("nvidia-smi")) or any(Path(file).exists() for file in DRIVER_FILES)


@cache
def get_gpu_unavailable_reason() -> str | None:
    """Return why runs cannot use a GPU on this machine, or None if they can."""
    if "torch" not in sys.modules and not has_gpu_driver():
        return NO_GPU_REASON  # saves the seconds that importing torch takes
    import torch

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if not torch.cuda.is_available():
            return NO_GPU_REASON + (f": {_get_first_line(caught[0].message)}" if caught else "")
        try:
            _run_test_kernel(0)
        except Exception as error:
            reason = _get_first_line(error)
            return f"PyTorch {torch.__version__} cannot compute on this GPU: {reason}"
    return None


@cache
def list_usable_gpus() -> list[int]:
    """Return the indices of the visible GPUs that can run a kernel."""
    import torch

    indices = range(torch.cuda.device_count())
    return [index for index in indices if not raises_exception(partial(_run_test_kernel, index))]


def _run_test_kernel(gpu_index: int) -> None:
    """A GPU that is too old for this PyTorch build is reported as available, but fails here."""
    import torch

    torch.ones(1, device=f"cuda:{gpu_index}").add(1).item()


def _get_first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0]


def select_device(requested: Device) -> Literal["cpu", "cuda"]:
    """Return the device for `requested`. Raise a StudyError if it is cuda and no GPU works."""
    if requested == "cpu":
        return "cpu"
    if (reason := get_gpu_unavailable_reason()) and requested == "cuda":
        raise StudyError(f"device is cuda, but {reason}; allowed: auto, cpu")
    return "cpu" if reason else "cuda"
