"""The simulation kernels and the exact analysis against PyTorch and against each other."""

import json
import math
import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from own_optimizers.qhm import QHM
from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.store import Store
from sgdlab.linreg import expected_loss, expected_rate
from sgdlab.linreg.directions_check import DirectionsCheckTask
from sgdlab.linreg.distributions import DISTRIBUTIONS, create_distribution
from sgdlab.linreg.exact_analysis import ExactJob
from sgdlab.linreg.gaussian_kernel import simulate_gaussian_losses
from sgdlab.linreg.grid_search import GridSearchJob
from sgdlab.linreg.grid_tasks import GridSelectionTask, RateMeasurementTask, select_best_point
from sgdlab.linreg.jobs import LinearJob
from sgdlab.linreg.minibatch_check import MinibatchCheckTask
from sgdlab.linreg.optimum import OptimumTask, RateMapTask
from sgdlab.linreg.replay import ReplayTask
from sgdlab.linreg.simulation import LogLosses, draw_hessians, simulate_runs
from sgdlab.optim.built_in import COEFFICIENT_RULES, create_built_in_spec
from sgdlab.utils.code_digests import find_code_files
from tests.helpers import create_torch_optimizer

INITIAL_ERROR = np.array([0.7, -1.3])
HYPERPARAMETERS = {
    "sgd": {"lr": 0.2},
    "hb": {"lr": 0.05, "momentum": 0.7},
    "nag": {"lr": 0.05, "momentum": 0.8},
    "asgd": {"lr": 0.1, "kappa": 16, "xi": 3},
}
COEFFICIENTS = {name: rule(**HYPERPARAMETERS[name]) for name, rule in COEFFICIENT_RULES.items()}


def compute_loss(distribution, error):
    return error**2 @ distribution.curvature / 2


def draw_reference_inputs(name, kappa, rng, shape):
    """Sample the distribution `name` as docs/linear-regression.md defines it."""
    if name == "gaussian":
        return rng.normal(size=(*shape, 2)) * [1, kappa**-0.5]
    flat_scales = {
        "discrete": (2 / kappa) ** 0.5,
        "discrete_printed": 2 / kappa,
        "decoupled": kappa**-0.5,
    }
    inputs = np.diag([1, flat_scales[name]])[rng.integers(2, size=shape)]
    return inputs * rng.normal(0, 2**0.5, (*shape, 1)) if name == "decoupled" else inputs


def redraw_hessians(distribution, seed, trial_count, step_count, batch_size=1):
    """Return the samples that `simulate_runs` draws with `seed`, as [step, trial, 2, 2]."""
    rng = np.random.default_rng(seed)
    chunks = [
        chunk
        for length in (step_count // 2, step_count - step_count // 2)
        for chunk in draw_hessians(distribution, rng, trial_count, length, batch_size)
    ]
    return np.concatenate(chunks, axis=1)[..., [[0, 1], [1, 2]]].swapaxes(0, 1)


def simulate_sgd(learning_rates, distribution, seed=0, **sizes):
    coefficients = np.array([COEFFICIENT_RULES["sgd"](lr) for lr in learning_rates])
    rng = np.random.default_rng(seed)
    return simulate_runs(coefficients, distribution, INITIAL_ERROR, rng, **sizes)


@settings(max_examples=12)
@given(
    name=st.sampled_from(list(DISTRIBUTIONS)),
    kappa=st.sampled_from([4, 16, 100]),
    step_count=st.integers(2, 200),
    batch_size=st.sampled_from([1, 3]),
    copy_count=st.integers(1, 9),
)
def test_the_kernel_matches_the_torch_optimizers(name, kappa, step_count, batch_size, copy_count):
    distribution, rng = create_distribution(name, kappa), np.random.default_rng(step_count)
    coefficients = np.array([*COEFFICIENTS.values()] * copy_count)
    sizes = {"trial_count": 3, "step_count": step_count, "batch_size": batch_size}
    actual = np.array(simulate_runs(coefficients, distribution, INITIAL_ERROR, rng, **sizes))
    initial_loss = compute_loss(distribution, INITIAL_ERROR)
    for column, optimizer_name in enumerate(COEFFICIENTS, 4 * copy_count - 4):
        error, losses = torch.tensor(np.tile(INITIAL_ERROR, (3, 1))), []
        optimizer = create_torch_optimizer(optimizer_name, [error], HYPERPARAMETERS[optimizer_name])
        for hessian in torch.tensor(redraw_hessians(distribution, step_count, **sizes)):
            error.grad = torch.einsum("tij,tj->ti", hessian, error)
            optimizer.step()
            losses.append(np.log(compute_loss(distribution, error.numpy()) / initial_loss))
        half = step_count // 2
        expected = losses[half - 1], losses[-1], np.max(losses[half:], axis=0)
        np.testing.assert_allclose(actual[..., column], expected, rtol=1e-7, atol=1e-7)


def test_losses_beyond_the_range_of_float64_are_exact():
    distribution, learning_rates = create_distribution("discrete", 4), np.array([0.9, 5])
    log_losses = simulate_sgd(learning_rates, distribution, 1, trial_count=1, step_count=20_000)
    # On this distribution, each step of SGD multiplies one coordinate by a constant.
    diagonals = redraw_hessians(distribution, 1, 1, 20_000)[:, 0].diagonal(axis1=1, axis2=2)
    log_factors = 2 * np.log(np.abs(1 - learning_rates[:, None, None] * diagonals)).sum(axis=1)
    initial_terms = distribution.curvature * INITIAL_ERROR**2
    log_fractions = np.log(initial_terms / initial_terms.sum())
    expected = np.logaddexp.reduce(log_factors + log_fractions, axis=1)
    assert expected[0] < -10_000 < 10_000 < expected[1]
    np.testing.assert_allclose(log_losses.final[0], expected, rtol=1e-9)
    assert log_losses.converged.tolist() == [[True, False]]


def test_a_run_that_overflows_has_not_converged():
    distribution = create_distribution("gaussian", 16)
    log_losses = simulate_sgd([1e200], distribution, trial_count=2, step_count=200)
    assert not log_losses.converged.any()
    assert select_best_point(log_losses, 0.5) is None


def test_a_point_with_too_few_converged_trials_is_not_selected():
    final = np.array([[-90.0, -5], [-90, -5], [1, -5]])
    log_losses = LogLosses(final, final, final)
    assert select_best_point(log_losses, 1) == 1
    assert select_best_point(log_losses, 0.6) == 0


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_the_sampler_has_the_moments_of_the_analysis(name):
    distribution, count = create_distribution(name, 8), 400_000
    squares = redraw_hessians(distribution, 0, 1, count)[:, 0].diagonal(axis1=1, axis2=2)
    np.testing.assert_allclose(squares.mean(axis=0), distribution.curvature, rtol=0.015)
    np.testing.assert_allclose(squares.T @ squares / count, distribution.fourth_moments, rtol=0.04)


def test_memory_does_not_grow_with_the_step_count():
    def measure_peak_bytes(step_count):
        distribution = create_distribution("gaussian", 2**16)
        tracemalloc.start()
        try:
            simulate_sgd([0.5], distribution, trial_count=10, step_count=step_count)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    simulate_sgd([0.5], create_distribution("gaussian", 4), trial_count=1, step_count=2)  # compiles
    assert measure_peak_bytes(5 * 2**16) < 1.1 * measure_peak_bytes(5 * 2**14)


@pytest.mark.parametrize(
    ("arguments", "rate"),
    [
        (("sgd", {"lr": 0.5}, "gaussian", 64), 0.0154963092),
        (("hb", {"lr": 0.1, "momentum": 0.8}, "gaussian", 256), 0.00393110047),
        (("hb", {"lr": 0.5, "momentum": 0.9}, "gaussian", 256, 8), 0.0291648354),
        (("nag", {"lr": 0.6, "momentum": 0.97}, "discrete", 4096), 0.0120555188),
        (("nag", {"lr": 1, "momentum": 0.9}, "discrete", 4096), -0.129144346),
        (("nag", {"lr": 0.1, "momentum": 0.9}, "gaussian", 256, 1, 2, 1), 0.00602967572),
    ],
)
def test_known_expected_rates(arguments, rate):
    assert expected_rate(*arguments) == pytest.approx(rate, rel=1e-6)


@pytest.mark.parametrize(
    ("distribution_name", "batch_size"), [*((name, 1) for name in DISTRIBUTIONS), ("decoupled", 4)]
)
def test_expected_loss_is_the_mean_of_torch_runs(distribution_name, batch_size):
    rng, trial_count, kappa = np.random.default_rng(0), 40_000, 8
    distribution = create_distribution(distribution_name, kappa)
    batches = draw_reference_inputs(distribution_name, kappa, rng, (8, trial_count, batch_size))
    for name, hyperparameters in HYPERPARAMETERS.items():
        error = torch.tensor(np.tile(INITIAL_ERROR, (trial_count, 1)))
        optimizer = create_torch_optimizer(name, [error], hyperparameters)
        for step, inputs in enumerate(torch.tensor(batches), 1):
            error.grad = ((inputs * error[:, None]).sum(-1, keepdim=True) * inputs).mean(1)
            optimizer.step()
            losses = compute_loss(distribution, error.numpy())
            expected = expected_loss(
                name, hyperparameters, distribution_name, kappa, step, batch_size, INITIAL_ERROR
            )
            tolerance = 4.5 * losses.std() / trial_count**0.5
            assert abs(losses.mean() - expected) < tolerance < 0.15 * expected


def test_the_rate_is_the_asymptotic_decay_of_the_expected_loss():
    arguments = "asgd", HYPERPARAMETERS["asgd"], "decoupled", 64
    e_folds = math.log(expected_loss(*arguments, 3000) / expected_loss(*arguments, 4000))
    assert e_folds / 1000 == pytest.approx(expected_rate(*arguments), rel=1e-6)


def test_a_class_with_coefficients_has_an_exact_rate():
    heavy_ball_rate = expected_rate("hb", {"lr": 0.1, "momentum": 0.8}, "gaussian", 256)
    hyperparameters = {"lr": 0.5, "momentum": 0.8, "nu": 1}
    assert expected_rate(QHM, hyperparameters, "gaussian", 256) == pytest.approx(heavy_ball_rate)


@given(
    name=st.sampled_from(list(COEFFICIENTS)),
    stiff=st.integers(1, 4),
    flat=st.integers(1, 4),
    batch_size=st.sampled_from([1, 5]),
)
def test_the_reduced_map_matches_the_full_covariance_recursion(name, stiff, flat, batch_size):
    decay, gain, direct, through = COEFFICIENTS[name]
    dimension, step_size = stiff + flat, direct + through * gain
    hessian, eye = np.diag([1] * stiff + [1 / 8] * flat), np.eye(dimension)
    initial_error = np.random.default_rng(dimension).normal(size=dimension)
    mean_step = np.block(
        [[eye - step_size * hessian, -through * decay * eye], [gain * hessian, decay * eye]]
    )
    response = np.vstack([-step_size * eye, gain * eye])
    moments = np.outer(*[np.append(initial_error, np.zeros(dimension))] * 2)
    for _ in range(30):
        error_moments = moments[:dimension, :dimension]
        # Isserlis' theorem.
        noise = hessian @ error_moments @ hessian + hessian * np.trace(hessian @ error_moments)
        moments = mean_step @ moments @ mean_step.T + response @ noise @ response.T / batch_size
    actual = expected_loss(
        name, HYPERPARAMETERS[name], "gaussian", 8, 30, batch_size, initial_error, stiff, flat
    )
    expected = np.trace(hessian @ moments[:dimension, :dimension]) / 2
    assert actual == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("name", COEFFICIENTS)
def test_expected_loss_is_the_mean_of_runs_in_more_dimensions(name):
    distribution, rng = create_distribution("gaussian", 8, 3, 4), np.random.default_rng(0)
    initial_errors = np.tile(np.repeat(INITIAL_ERROR, [3, 4]), (40_000, 1))
    rows = simulate_gaussian_losses(COEFFICIENTS[name], distribution, initial_errors, rng, 8)
    for step_count, losses in zip((4, 8), rows, strict=True):
        expected = expected_loss(
            name, HYPERPARAMETERS[name], "gaussian", 8, step_count, 1, INITIAL_ERROR, 3, 4
        )
        assert abs(losses.mean() - expected) < 4.5 * losses.std() / 200 < 0.1 * expected


def test_the_rate_is_precise_at_the_largest_kappa():
    rate = expected_rate("sgd", {"lr": 0.25}, "gaussian", 2**32)
    assert rate == pytest.approx(0.5 / 2**32, rel=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("adam", {"lr": 1}, "gaussian", 4), "allowed: sgd, hb, nag, asgd"),
        (("sgd", {"lr": 1}, "gausian", 4), "did you mean gaussian"),
        (("sgd", {"lr": 1}, "gaussian", 2**40), r"2\^32"),
        (("sgd", {"lr": 1}, "discrete_printed", 2**20), r"condition number 2\^38"),
        (("sgd", {"lr": 1}, "gaussian", 4, 0), "batch_size is 0"),
        (("sgd", {"lr": 1}, "gaussian", 4, 1, 0), "stiff is 0"),
        (("sgd", {"lr": 1}, "gaussian", 4, 1, 1, 2.5), "flat is 2.5"),
        (("sgd", {"lr": 1}, "discrete", 4, 1, 2), "stiff is 2, .*but gaussian"),
        (("hb", {"lr": 1, "momentum": 1}, "gaussian", 4), "momentum is 1"),
    ],
)
def test_an_invalid_argument_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        expected_rate(*arguments)


@pytest.mark.parametrize("rows", [[[1, 0.5], [0, 0.1]], [[2, 0.5], [1, -1]]])
def test_a_distribution_with_correlated_inputs_is_rejected(rows, monkeypatch):
    monkeypatch.setitem(DISTRIBUTIONS, "custom", (lambda kappa: rows, False))
    with pytest.raises(ValueError, match="only for a diagonal Hessian"):
        expected_loss("sgd", {"lr": 0.1}, "custom", 16, 10)
    mirrored_rows = rows + [[x, -y] for x, y in rows]
    monkeypatch.setitem(DISTRIBUTIONS, "custom", (lambda kappa: mirrored_rows, False))
    inputs = np.array(mirrored_rows)
    errors_after_step = 1 - 0.1 * inputs * inputs.sum(1, keepdims=True)
    expected = np.mean((errors_after_step @ inputs.T) ** 2) / 2
    assert expected_loss("sgd", {"lr": 0.1}, "custom", 16, 1) == pytest.approx(expected)


class RecordingExecutor:
    """Executes tasks in this thread, and records them."""

    def __init__(self):
        self.tasks = []

    def map(self, tasks):
        self.tasks += tasks
        return [task.execute(None, None) for task in tasks]

    def run_concurrently(self, actions):
        return [action() for action in actions]


def create_linear_job(learning_rates=(0.05, 0.2)):
    grid = {"lr": list(learning_rates), "momentum": [0.5]}
    shared = {"optimizer": create_built_in_spec("hb"), "seed": 0, "distributions": ["gaussian"]}
    protocol = {"steps_per_kappa": 5, "converged_share": 0.9}
    protocol |= {"tuning_trials": 10, "measured_trials": 10}
    grid_search = GridSearchJob(**shared, kappas=[16, 32], grids={"only": grid}, protocol=protocol)
    exact = ExactJob(
        **shared,
        kappas=[16, 32],
        search_grid=grid,
        focus_kappa=16,
        batch_sizes=[1],
        simulated_batch_sizes=[4],
        simulated_trials=5,
        slope_kappas=[32],
        directions=[(2, 1)],
    )
    return LinearJob(grid_search=grid_search, exact=exact)


def test_train_measures_what_tune_selected_and_a_dry_run_counts_both(tmp_path):
    job = create_linear_job()
    tune_executor, train_executor = RecordingExecutor(), RecordingExecutor()
    tuning = json.loads(json.dumps(job.tune(tune_executor)))
    assert set(map(type, tune_executor.tasks)) == {GridSelectionTask, OptimumTask}
    tuning["grid_search"][0]["settings"] = edited = {"lr": 1e-3, "momentum": 0}
    record = job.train(train_executor, tuning)
    expected_classes = {RateMeasurementTask, MinibatchCheckTask, DirectionsCheckTask, RateMapTask}
    assert set(map(type, train_executor.tasks)) == expected_classes
    edited_cell, tuned_cell = record["simulated"]["cells"]
    assert (edited_cell["settings"], edited_cell["converged"]) == (edited, 1)
    assert edited_cell["rate"] < 2 * edited["lr"] < tuned_cell["rate"]
    assert tuned_cell["settings"] == {"lr": 0.2, "momentum": 0.5}
    optima = record["exact"]["optima"] + record["exact"]["directions"]
    simulated = [(o["kappa"], o["batch_size"], o["stiff"]) for o in optima if "simulated_rate" in o]
    assert simulated == [(16, 4, 1), (16, 1, 2)]
    dry_run = DryRunExecutor(Store(tmp_path)).visit([job])
    assert dry_run.pending.task_count == len(tune_executor.tasks + train_executor.tasks)


def test_a_cell_in_which_no_point_converges_is_not_measured():
    executor = RecordingExecutor()
    cells = create_linear_job([50]).grid_search.compute(executor)["cells"]
    assert set(map(type, executor.tasks)) == {GridSelectionTask}
    assert {(cell["settings"], cell["rate"], cell["converged"]) for cell in cells} == {(None,) * 3}


@pytest.mark.parametrize(
    ("task_class", "expected_kernels"),
    [
        (GridSelectionTask, {"simulation_kernel"}),
        (RateMeasurementTask, {"simulation_kernel"}),
        (MinibatchCheckTask, {"simulation_kernel"}),
        (DirectionsCheckTask, {"gaussian_kernel"}),
        (ReplayTask, {"replay_kernel"}),
        (OptimumTask, set()),
        (RateMapTask, set()),
    ],
)
def test_a_cache_key_covers_only_the_kernel_that_the_task_uses(task_class, expected_kernels):
    modules = task_class.model_construct().get_code_modules()
    names = {file.stem for file in find_code_files(*modules)}
    assert {name for name in names if name.endswith("_kernel")} == expected_kernels
    assert not names & {"built_in", "grid_search", "exact_analysis"}
