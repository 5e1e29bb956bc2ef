"""The ask/tell tuner on synthetic objectives."""

import doctest
import math
from functools import partial
from itertools import cycle

import numpy as np
import pytest

from sgdlab.optim.built_in import BUILT_IN, create_built_in_spec
from sgdlab.optim.coefficients import accelerated_sgd
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.tuning import tuner as tuner_module
from sgdlab.tuning.search_space import SearchSpace
from sgdlab.tuning.trials import TrialRequest, TrialResult
from sgdlab.tuning.tuner import SearchConfig, Tuner

LR_GRID = {"lr": [0.01, 0.03, 0.1]}
MOMENTUM_GRID = {"lr": [0.003, 0.01], "momentum": [0.5, 0.9]}
SHORT_EPOCHS, FULL_EPOCHS = 3, 9
CHANCE_LOSS = 53.0  # as on the autoencoder
MIN_LOSS = 4


def create_tuner(optimizer, grid, **options):
    defaults = {"trials": 12, "refine": 10, "confirm": 2}
    search = SearchConfig(
        grid=grid, trial_epochs=SHORT_EPOCHS, epochs=FULL_EPOCHS, **defaults | options
    )
    return Tuner(
        search, create_built_in_spec(optimizer) if isinstance(optimizer, str) else optimizer
    )


def create_result(request, score):
    return TrialResult(score, score is not None and score < CHANCE_LOSS, request.epochs)


def run_search(optimizer, grid, objective, **options):
    """`objective` maps a request to its score, or to None if the trial diverges."""
    tuner = create_tuner(optimizer, grid, **options)
    while requests := tuner.ask():
        tuner.tell([create_result(request, objective(request)) for request in requests])
    return tuner.get_result()


def compute_loss(request, best_step=0.1, best_momentum=0.9, unstable_loss=CHANCE_LOSS):
    """Model measured losses: a short run is stable at twice the step size of a full-length one."""
    momentum = request.hyperparameters.get("momentum", 0)
    step = request.hyperparameters["lr"] / (1 - momentum) / best_step
    step /= 2 if request.epochs < FULL_EPOCHS else 1
    if step > 3:
        return unstable_loss
    has_momentum = "momentum" in request.hyperparameters
    horizon_error = math.log((1 - momentum) / (1 - best_momentum)) if has_momentum else 0
    loss = MIN_LOSS * (0.9 * step**-0.3 + 0.1 * step**2.7) * (1 + 0.03 * horizon_error**2)
    return min(180, loss)


def compute_regret(result, objective):
    return objective(TrialRequest(result.selected, FULL_EPOCHS)) / MIN_LOSS - 1


def test_the_docstring_example_runs():
    assert doctest.testmod(tuner_module) == (0, 5)


def test_ask_and_tell_must_alternate_with_matching_counts():
    tuner = create_tuner("sgd", LR_GRID)
    with pytest.raises(RuntimeError, match=r"call ask\(\) first"):
        tuner.tell([])
    requests = tuner.ask()
    results = [create_result(request, compute_loss(request)) for request in requests]
    with pytest.raises(RuntimeError, match=r"ask\(\) was called again before tell\(\)"):
        tuner.ask()
    with pytest.raises(ValueError, match="got 2 results for 3 requests"):
        tuner.tell(results[:2])
    with pytest.raises(RuntimeError, match="before the search finished"):
        tuner.get_result()
    tuner.tell(results)  # the errors did not change its state
    with pytest.raises(RuntimeError, match=r"call ask\(\) first"):
        tuner.tell(results)
    while requests := tuner.ask():
        tuner.tell([create_result(request, compute_loss(request)) for request in requests])
    assert tuner.ask() == []
    assert tuner.get_result() == run_search("sgd", LR_GRID, compute_loss)


def test_successor_epochs_are_half_the_remaining_budget_and_the_final_run():
    tuner, remaining_epochs = (
        create_tuner("hb", MOMENTUM_GRID),
        12 * SHORT_EPOCHS + 14 * FULL_EPOCHS,
    )
    while requests := tuner.ask():
        remaining_epochs -= sum(request.epochs for request in requests)
        assert tuner.successor_epochs == remaining_epochs // 2 + FULL_EPOCHS
        tuner.tell([create_result(request, compute_loss(request)) for request in requests])
    assert (remaining_epochs, tuner.successor_epochs) == (0, 0)


@pytest.mark.parametrize(("optimizer", "grid"), [("sgd", LR_GRID), ("hb", MOMENTUM_GRID)])
def test_the_full_length_optimum_is_found_even_far_outside_the_grid(optimizer, grid):
    regrets = []
    best_steps = 10 ** np.random.default_rng(0).uniform(-3.5, 1.5, 18)
    for arguments in zip(best_steps, cycle([0.7, 0.9, 0.97]), cycle([CHANCE_LOSS, None])):
        options = dict(zip(("best_step", "best_momentum", "unstable_loss"), arguments, strict=True))
        objective = partial(compute_loss, **options)
        result = run_search(optimizer, grid, objective)
        regrets.append(compute_regret(result, objective))
        assert "lr" not in result.boundary_names
        assert len({str(trial.request) for trial in result.trials}) == len(result.trials)
    assert np.mean(regrets) < 0.005
    assert max(regrets) < 0.05


@pytest.mark.parametrize("optimizer", ["hb", "nag"])
def test_the_search_is_deterministic_and_consumes_exactly_its_budget(optimizer):
    first, second = (run_search(optimizer, MOMENTUM_GRID, compute_loss) for _ in range(2))
    assert first == second
    expected_epochs = 12 * SHORT_EPOCHS + (10 + 4) * FULL_EPOCHS
    assert sum(trial.result.epochs for trial in first.trials) == expected_epochs
    assert [t.request.seed for t in first.trials if t.phase == "confirm"] == [1, 2, 1, 2]


def test_a_change_of_momentum_keeps_the_effective_step_size():
    space = SearchSpace(create_built_in_spec("hb"), MOMENTUM_GRID)
    initial = {"lr": 0.01, "momentum": 0.9}
    moved = space.decode_point(space.encode_point(initial) - [0, math.log(10)], initial)
    assert moved == {"lr": 0.001, "momentum": 0.99}


def test_the_effective_step_size_is_the_steady_state_update():
    grid = {"lr": [0.01, 0.1], "kappa": [100, 1000], "xi": [10]}
    space = SearchSpace(create_built_in_spec("asgd"), grid)
    initial = {"lr": 0.01, "kappa": 1000, "xi": 10}
    decay, gain, direct, through = accelerated_sgd(**initial)
    buffer = 0
    for _ in range(5000):
        buffer = decay * buffer + gain
    assert math.exp(space.encode_point(initial)[0]) == pytest.approx(direct + through * buffer)
    assert space.compute_step_ratio(initial) == pytest.approx(4.53, abs=0.005)
    # There, xi would exceed sqrt(kappa).
    assert space.decode_point(space.encode_point(initial) - [0, 3], initial) is None


def test_very_high_and_zero_momentum_are_reachable():
    def compute_asgd_loss(request):
        lr, kappa, _ = request.hyperparameters.values()
        return MIN_LOSS + math.log(lr / 0.02) ** 2 + 0.1 * math.log(kappa / 2e5) ** 2

    grid = {"lr": [0.003, 0.02], "kappa": [100, 3000], "xi": [10]}
    assert run_search("asgd", grid, compute_asgd_loss).selected["kappa"] > 1e5
    result = run_search("hb", MOMENTUM_GRID, partial(compute_loss, best_momentum=0.995))
    assert result.selected["momentum"] > 0.99
    result = run_search("hb", MOMENTUM_GRID, partial(compute_loss, best_momentum=-5))
    assert (result.selected["momentum"], result.boundary_names) == (0, [])


def test_adamw_is_tuned_in_both_betas_and_its_weight_decay():
    def compute_adamw_loss(request):
        lr, (beta1, beta2), decay = request.hyperparameters.values()
        errors = np.log([lr / 0.005, (1 - beta1) / 0.3, (1 - beta2) / 0.001, decay / 0.1])
        return MIN_LOSS + errors**2 @ [1, 0.1, 0.1, 0.1]

    options = {"trials": 15, "refine": 14, "additional_grid": BUILT_IN["adamw"].additional_grid}
    result = run_search("adamw", {"lr": [0.001, 0.003]}, compute_adamw_loss, **options)
    assert compute_regret(result, compute_adamw_loss) < 0.02


@pytest.mark.parametrize("failed_score", [CHANCE_LOSS, None])
@pytest.mark.parametrize("max_stable_lr", [0.07, 0.03])
def test_a_candidate_that_fails_with_another_seed_is_not_selected(failed_score, max_stable_lr):
    def objective(request):
        has_failed = request.seed == 2 and request.hyperparameters["lr"] > max_stable_lr
        return failed_score if has_failed else compute_loss(request)

    assert run_search("sgd", LR_GRID, objective, confirm=0).selected["lr"] > 0.07
    assert max_stable_lr / 3 < run_search("sgd", LR_GRID, objective).selected["lr"] <= max_stable_lr


def test_nothing_is_selected_if_every_learning_rate_diverges():
    def diverge_at_full_length(request):
        return None if request.epochs == FULL_EPOCHS else compute_loss(request)

    assert run_search("sgd", LR_GRID, lambda request: None).selected is None
    assert run_search("sgd", LR_GRID, diverge_at_full_length).selected is None


@pytest.mark.parametrize("learning_rates", [[30, 100], [1e29, 1e30], [50]])
def test_a_grid_whose_points_all_diverge_is_extended_regardless_of_the_budget(learning_rates):
    objective = partial(compute_loss, unstable_loss=None)
    grid = {"lr": learning_rates, "momentum": [0.5, 0.9]}
    result = run_search("hb", grid, objective, trials=4, refine=0, confirm=0)
    assert objective(TrialRequest(result.selected, SHORT_EPOCHS)) < 8


def test_a_learning_rate_that_diverges_only_at_full_length_is_lowered():
    def objective(request):
        has_diverged = request.epochs == FULL_EPOCHS and request.hyperparameters["lr"] > 2e-5
        return None if has_diverged else compute_loss(request)

    assert 1e-6 < run_search("sgd", LR_GRID, objective, refine=0).selected["lr"] <= 2e-5


def test_a_boundary_is_reported_and_invalid_hyperparameters_are_never_requested(monkeypatch):
    monkeypatch.setattr(SearchSpace, "is_valid", lambda self, candidate: candidate["lr"] <= 0.5)
    objective = partial(compute_loss, best_step=100)
    result = run_search("sgd", LR_GRID, objective, trials=4, refine=0, confirm=0)
    assert (result.selected, result.boundary_names) == ({"lr": 0.5}, ["lr"])


def test_integer_and_categorical_hyperparameters_keep_their_types():
    def objective(request):
        _, history_size, line_search = request.hyperparameters.values()
        return 2 + math.log(history_size / 4) ** 2 - (line_search is not None)

    grid = {"lr": [0.01], "history_size": [2, 8], "line_search_fn": [None, "strong_wolfe"]}
    result = run_search(OptimizerSpec(name="lbfgs", path="torch.optim.LBFGS"), grid, objective)
    assert result.selected == {"lr": 0.01, "history_size": 4, "line_search_fn": "strong_wolfe"}
    assert all(isinstance(trial.hyperparameters["history_size"], int) for trial in result.trials)


def test_a_grid_of_one_point_needs_no_trials():
    tuner = create_tuner("adam", {"lr": [0.5]}, additional_grid=BUILT_IN["adam"].additional_grid)
    assert tuner.ask() == []
    assert tuner.get_result() == ({"lr": 0.5}, [], [])


def test_the_epochs_that_a_pruned_trial_saves_go_to_other_trials():
    def evaluate(request):
        if compute_loss(request) > 4.1 and request.prune_above:
            return TrialResult(None, learned=False, epochs=1)
        return TrialResult(compute_loss(request), True, request.epochs, early_loss=20)

    tuner = create_tuner("hb", MOMENTUM_GRID, trials=20, refine=0, confirm=0)
    while requests := tuner.ask():
        tuner.tell(list(map(evaluate, requests)))
    trials = tuner.get_result().trials
    assert {trial.request.prune_above for trial in trials} == {None, 20}
    assert len(trials) > 20
    assert 19 * SHORT_EPOCHS < sum(trial.result.epochs for trial in trials) <= 20 * SHORT_EPOCHS
