"""AccSGD as a standalone optimizer: in a new process, and under `torch.compile`."""

import subprocess
import sys

import pytest
import torch

from sgdlab import AccSGD
from tests.helpers import read_code_blocks


def test_the_documented_example_converges_and_imports_no_large_library_but_torch():
    script = read_code_blocks("accsgd.md", "python")[0] + (
        "import sys\n"
        "assert loss < 0.01, loss\n"
        "large = {'numba', 'scipy', 'pandas', 'matplotlib', 'pydantic', 'dvc', 'torchvision'}\n"
        "assert not large & set(sys.modules), large & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_compiled_step_follows_the_known_trajectory():
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    step = torch.compile(AccSGD([weight], lr=0.1).step, backend="aot_eager")
    for _ in range(4):
        weight.grad = weight.detach().clone()
        step()
    assert weight.item() == pytest.approx(0.622794759014, abs=1e-11)
