import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from sgdlab.utils.classes import load_imported_class
from sgdlab.utils.code_digests import USER_CODE_DIRECTORIES
from sgdlab.utils.device import get_gpu_unavailable_reason, list_usable_gpus

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # the GPU kernels then run on NumPy

torch.set_num_threads(1)  # pytest's workers already use every core

settings.register_profile(
    "quick",
    derandomize=True,
    max_examples=25,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # each run collects garbage, and need not scan the imported modules


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings would report the frozen objects as leaked


@pytest.fixture(autouse=True)
def _clear_user_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("SGDLAB_", "DVC_ROOT"))]:
        monkeypatch.delenv(name)
    for cached_function in (get_gpu_unavailable_reason, list_usable_gpus):
        cached_function.cache_clear()  # a test may simulate other hardware


@pytest.fixture
def user_code_directory(tmp_path, monkeypatch):
    """Make the current directory a study's root, with empty packages for the user's code."""
    for name in USER_CODE_DIRECTORIES:
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def unload_user_modules():
        load_imported_class.cache_clear()
        names = [name for name in sys.modules if Path(name.split(".")[0]) in USER_CODE_DIRECTORIES]
        return {name: sys.modules.pop(name) for name in names}

    original_modules = unload_user_modules()
    yield tmp_path
    unload_user_modules()
    sys.modules.update(original_modules)
