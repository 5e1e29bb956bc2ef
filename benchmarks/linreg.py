"""One cell of the grid search: every grid point and trial at one κ, on one core."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from benchmarks.harness import Case, MeasuredSeconds
from sgdlab.linreg.distributions import create_distribution
from sgdlab.linreg.simulation import simulate_runs
from sgdlab.optim.coefficients import heavy_ball

TRIAL_COUNT = 100


def _create_grid(axis_length: int) -> np.ndarray:
    return np.array(
        list(product(np.linspace(0.1, 1, axis_length), np.linspace(0, 0.9, axis_length)))
    )


def prepare_kernel(kappa: int, axis_length: int) -> Callable[[], Any]:
    """Return a callable that simulates a square grid of `axis_length` at `kappa`."""
    coefficients = np.array([heavy_ball(*point) for point in _create_grid(axis_length)])
    distribution, rng = create_distribution("gaussian", kappa), np.random.default_rng(0)
    run = partial(
        simulate_runs,
        coefficients,
        distribution,
        np.ones(2),
        rng,
        trial_count=TRIAL_COUNT,
        step_count=5 * kappa,
    )
    run()
    return run


def prepare_numpy(kappa: int, axis_length: int) -> Callable[[], Any]:
    """Return the equivalent of `prepare_kernel(kappa, axis_length)` in NumPy.

    It updates its arrays in place, implements only heavy ball, and has no underflow guard.
    """
    lr, momentum = _create_grid(axis_length).T[:, :, None]
    rng, steps = np.random.default_rng(0), 5 * kappa

    @np.errstate(all="ignore")
    def run() -> None:
        e1, e2 = np.ones((2, len(lr), TRIAL_COUNT))
        s1, s2, peak, residual, buffer_product = np.zeros((5, len(lr), TRIAL_COUNT))
        for step in range(steps):
            a1, a2 = rng.standard_normal((2, TRIAL_COUNT)) * [[1], [kappa**-0.5]]
            np.multiply(e1, a1, out=residual)
            residual += np.multiply(e2, a2, out=buffer_product)
            for error, buffer, a in ((e1, s1, a1), (e2, s2, a2)):
                buffer *= momentum
                buffer += np.multiply(residual, a, out=buffer_product)
                error -= np.multiply(lr, buffer, out=buffer_product)
            if step >= steps // 2:
                loss = np.square(e2, out=residual)
                loss *= 1 / kappa
                loss += np.square(e1, out=buffer_product)
                np.maximum(peak, loss, out=peak)

    return run


def prepare_torch_loop(kappa: int, axis_length: int) -> Callable[[], Any]:
    """Return the equivalent of `prepare_kernel(kappa, axis_length)` with `torch.optim.SGD`.

    Its duration is extrapolated from 2,000 steps, since the whole grid would take hours.
    """
    import torch

    torch.set_num_threads(1)
    parameter = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([parameter], lr=0.1, momentum=0.5)
    inputs = torch.randn(2000, 2) * torch.tensor([1, kappa**-0.5])

    def run() -> MeasuredSeconds:
        start = time.perf_counter()
        for a in inputs:
            optimizer.zero_grad()
            ((parameter @ a) ** 2 / 2).backward()
            optimizer.step()
        step_seconds = (time.perf_counter() - start) / len(inputs)
        return MeasuredSeconds(step_seconds * 5 * kappa * TRIAL_COUNT * axis_length**2)

    return run


def create_cases() -> Iterator[Case]:
    """Yield cases against NumPy at three sizes, and one against a PyTorch loop."""
    for kappa, axis_length, baseline_name, prepare_baseline in (
        (4096, 10, "NumPy, vectorised", prepare_numpy),
        (64, 10, "NumPy, vectorised", prepare_numpy),
        (512, 19, "NumPy, vectorised", prepare_numpy),
        (4096, 10, "torch.optim, per step", prepare_torch_loop),
    ):
        suffix = ", against a torch loop" if prepare_baseline is prepare_torch_loop else ""
        yield Case(
            f"linear regression, kappa {kappa}, {axis_length}x{axis_length} grid{suffix}",
            partial(prepare_kernel, kappa, axis_length),
            {baseline_name: partial(prepare_baseline, kappa, axis_length)},
            target=8,
            unit_count=5 * kappa * TRIAL_COUNT * axis_length**2,
            unit="steps",
        )
