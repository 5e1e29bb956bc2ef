"""The convergence rates and slopes of linear regression at the default parameters."""

import math

import numpy as np
import pytest
from scipy.stats import linregress

from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.store import Store
from sgdlab.linreg.distributions import create_distribution
from sgdlab.linreg.jobs import LinearJob
from sgdlab.linreg.optimum import find_optimum
from sgdlab.optim.built_in import COEFFICIENT_RULES
from sgdlab.results.statistics import fit_slope
from tests.helpers import TINY, plan_jobs

KAPPAS = [2**12, 2**20]


class SerialExecutor:
    def map(self, tasks):
        return [task.execute(None, None) for task in tasks]

    def run_concurrently(self, actions):
        return [action() for action in actions]


@pytest.fixture(scope="module")
def jobs():
    planned = plan_jobs({"experiments": ["linreg"]})
    return {name: LinearJob(**planned[f"train/linreg/{name}"]) for name in COEFFICIENT_RULES}


def compute_optimal_rate(job, name, kappa, batch_size=1):
    distribution = create_distribution(name, kappa)
    return find_optimum(job.optimizer, job.exact.search_grid, distribution, kappa, batch_size)[1]


def compute_exact_record(job, **fields):
    """Return the record of the exact analysis at κ = 2¹², with only the cases in `fields`."""
    cleared = ("distributions", "kappas", "batch_sizes", "slope_kappas", "directions")
    fields = {name: [] for name in cleared} | {"focus_kappa": KAPPAS[0]} | fields
    return job.exact.model_copy(update=fields).compute(SerialExecutor())


@pytest.mark.parametrize("name", COEFFICIENT_RULES)
def test_the_default_slopes(name, jobs):
    job = jobs[name].grid_search
    job = job.model_copy(update={"grids": {"sources": job.grids["sources"]}})
    job = job.model_copy(update={"distributions": ["gaussian", "discrete"]})
    cells = sorted(job.compute(SerialExecutor())["cells"], key=lambda cell: cell["kappa"])
    for distribution in job.distributions:
        rates = [cell["rate"] for cell in cells if cell["distribution"] == distribution]
        fit, reference = (
            fit_slope(job.kappas, rates),
            linregress(np.log(job.kappas), -np.log(rates)),
        )
        assert fit[:2] == pytest.approx((reference.slope, reference.stderr))
        min_slope, max_slope = (0.4, 0.6) if name == "asgd" else (0.75, 1.05)
        assert min_slope < fit.value < max_slope


def test_the_caching_executor_gives_the_serial_record(tmp_path):
    # With one direction of each kind, two sections of the exact analysis share their tasks.
    changes = {"experiments": ["linreg"], "exact.directions": [{"stiff": 1, "flat": 1}]}
    job = LinearJob(**plan_jobs(TINY | changes)["train/linreg/sgd"])
    with CachingExecutor(Store(tmp_path)) as executor:
        assert job.compute(executor) == job.compute(SerialExecutor())


@pytest.mark.parametrize("kappa", [16, 4096])
def test_exact_gradients_give_the_textbook_rates(kappa, jobs):
    for name, effective_kappa in (("hb", kappa**0.5), ("sgd", kappa)):
        expected = -2 * math.log((effective_kappa - 1) / (effective_kappa + 1))
        actual = compute_optimal_rate(jobs[name], "gaussian", kappa, math.inf)
        assert actual == pytest.approx(expected, rel=2e-3)


@pytest.mark.parametrize(
    ("distribution", "slopes", "step_counts"),
    [
        ("gaussian", (1.00, 1.00, 0.65, 0.48), (3105, 2113, 303, 108)),
        ("discrete", (1.00, 0.99, 0.49, 0.49), (1025, 535, 42, 45)),
        ("decoupled", (1.00, 1.00, 0.99, 0.49), (6147, 5155, 3211, 199)),
    ],
)
def test_known_optimal_rates(distribution, slopes, step_counts, jobs):
    for job, expected_slope, expected_steps in zip(jobs.values(), slopes, step_counts, strict=True):
        rates = [compute_optimal_rate(job, distribution, kappa) for kappa in KAPPAS]
        assert fit_slope(KAPPAS, rates).value == pytest.approx(expected_slope, abs=0.02)
        assert 1 / rates[0] == pytest.approx(expected_steps, rel=0.02)


def test_simulation_confirms_the_rate_at_a_large_batch_size(jobs):
    record = compute_exact_record(
        jobs["hb"], distributions=["gaussian"], simulated_batch_sizes=[64]
    )
    (optimum,) = record["optima"]
    assert 1 / optimum["rate"] == pytest.approx(60, rel=0.02)
    assert optimum["simulated_rate"] == pytest.approx(optimum["rate"], rel=0.15)


@pytest.mark.parametrize(
    ("name", "stiff", "flat", "expected_slope", "expected_steps"),
    [
        ("sgd", 2, 1, 1.00, 4143),
        ("hb", 3, 1, 1.00, 4185),
        ("nag", 2, 1, 0.97, 1236),
        ("nag", 3, 1, 0.98, 2250),
        ("asgd", 3, 1, 0.48, 185),
        ("nag", 1, 20, 0.62, None),
        ("nag", 10, 10, 0.99, None),
        ("asgd", 10, 10, 0.46, None),
    ],
)
def test_nesterov_accelerates_only_with_one_stiff_direction(
    name, stiff, flat, expected_slope, expected_steps, jobs
):
    record = compute_exact_record(jobs[name], directions=[(stiff, flat)], slope_kappas=KAPPAS)
    rates = [optimum["rate"] for optimum in record["directions"]]
    assert fit_slope(KAPPAS, rates).value == pytest.approx(expected_slope, abs=0.03)
    assert expected_steps is None or 1 / rates[0] == pytest.approx(expected_steps, rel=0.02)
    # Rare slow runs dominate the expected loss, so the typical run may be somewhat faster.
    assert 0.93 < record["directions"][0]["simulated_rate"] / rates[0] < 1.3
