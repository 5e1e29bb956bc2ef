"""The authors' protocol, against plain PyTorch loops and against what they published."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import mse_loss

from sgdlab.core.batches import draw_epoch_indices
from sgdlab.core.schedules import PlateauSchedule, apply_plateau_schedule
from sgdlab.linreg.hyperparameters import resolve_hyperparameters
from sgdlab.linreg.replay import (
    ReplayTask,
    compute_losses,
    compute_steps_per_e_fold,
    draw_problem,
    measure_replay,
)
from sgdlab.problems.autoencoder.model import build_autoencoder
from sgdlab.problems.autoencoder.weights import initialize_uniform
from sgdlab.problems.resnet.model import build_preresnet
from sgdlab.reproduction.published_values import AUTHORS_RESNET, AUTHORS_SLOPE, load_authors_curves
from sgdlab.results.replay import ReplayResults
from tests.helpers import (
    create_small_run,
    create_torch_optimizer,
    get_default_params,
    plan_jobs,
)

JOBS = plan_jobs()
SCHEDULES = {
    k: PlateauSchedule(**v)
    for k, v in get_default_params()["replay"]["resnet"]["schedules"].items()
}
LINEAR_OPTIMIZERS = ["sgd", "hb", "nag", "asgd"]


def create_task(name, distribution, **protocol):
    task = JOBS[f"replay/linreg/{name}"]["distributions"][distribution]
    return ReplayTask(**task | {"protocol": task["protocol"] | protocol})


def compute_torch_losses(task, kappa, replicate):
    protocol = task.protocol
    dtype = torch.float32 if protocol.precision == "fp32" else torch.float64
    optimum, start, inputs = (
        torch.tensor(array, dtype=dtype) for array in draw_problem(task, kappa, replicate)
    )
    labels = inputs @ optimum[:, None]
    model = torch.nn.Linear(2, 1, protocol.bias, dtype=dtype)
    torch.nn.utils.vector_to_parameters(start[: 2 + protocol.bias], model.parameters())
    hyperparameters = resolve_hyperparameters(task.hyperparameters, kappa)
    optimizer, losses = (
        create_torch_optimizer(task.optimizer.name, model.parameters(), hyperparameters),
        [],
    )
    for step in range(5 * kappa):
        fixed = slice(protocol.samples)
        losses.append(mse_loss(model(inputs[fixed]), labels[fixed]).item())
        rows = fixed if protocol.gradient == "full_batch" else [protocol.samples + step]
        optimizer.zero_grad()
        loss = mse_loss(model(inputs[rows]), labels[rows])
        (loss if protocol.loss == "squared" else loss / 2).backward()
        optimizer.step()
    return np.array([*losses, mse_loss(model(inputs[fixed]), labels[fixed]).item()])


@given(
    name=st.sampled_from(LINEAR_OPTIMIZERS),
    distribution=st.sampled_from(["gaussian", "discrete_printed"]),
    switches=st.fixed_dictionaries(
        {
            "samples": st.integers(5, 200),
            "gradient": st.sampled_from(["full_batch", "fresh_sample"]),
            "bias": st.booleans(),
            "initial": st.sampled_from(["pytorch", "zero"]),
            "optimum": st.sampled_from([(0.5, 2), "random"]),
            "loss": st.sampled_from(["squared", "half_squared"]),
        }
    ),
)
def test_linear_regression_equals_pytorch(name, distribution, switches):
    task = create_task(name, distribution, precision="fp64", **switches)
    np.testing.assert_allclose(
        compute_losses(task, 16, 0), compute_torch_losses(task, 16, 0), rtol=1e-6, atol=1e-20
    )


@pytest.mark.parametrize("name", LINEAR_OPTIMIZERS)
def test_float32_stalls_where_pytorch_does(name):
    """The step of the lowest loss depends on rounding, so the mean of several runs is compared."""
    task = create_task(name, "gaussian")
    actual, expected = (
        np.mean([compute_steps_per_e_fold(losses(task, 128, n), "lowest") for n in range(8)])
        for losses in (compute_losses, compute_torch_losses)
    )
    assert actual == pytest.approx(expected, rel=0.1)


def test_each_switch_of_the_problem_changes_only_its_own_part():
    def draw_with(**switches):
        task = create_task("sgd", "gaussian", **switches)
        return draw_problem(task, 16, 0)

    optimum, start, inputs = draw_with()
    assert optimum.tolist() == [0.5, 2]
    assert 0 < np.abs(start).min() < np.abs(start).max() < 0.5**0.5
    assert inputs.var(axis=0) == pytest.approx([1, 1 / 16], rel=0.15)
    assert draw_with(bias=False)[1].tolist() == [*start[:2], 0]
    assert not draw_with(initial="zero")[1].any()
    assert draw_with(optimum="random")[0].tolist() != [0.5, 2]
    assert np.array_equal(draw_with(gradient="fresh_sample", optimum="random")[2][:-80], inputs)


def test_the_rate_is_read_at_the_lowest_or_the_last_loss_above_zero():
    losses = np.exp([0.0, -2, -8, -6, -np.inf])
    assert compute_steps_per_e_fold(losses, "lowest") == pytest.approx(2 / 8)
    assert compute_steps_per_e_fold(losses, "last") == pytest.approx(3 / 6)
    for ending in (2, np.inf, np.nan):
        assert compute_steps_per_e_fold(np.array([1, 0.1, 0.5, ending]), "lowest") is None
    assert compute_steps_per_e_fold(np.ones(4), "lowest") is None


def replay_linear_regression(name, distribution, **switches):
    record = measure_replay(create_task(name, distribution, **switches))
    return ReplayResults(None, {(distribution, name): record}, {})


@pytest.mark.parametrize("name", LINEAR_OPTIMIZERS)
def test_table_one_is_reproduced(name):
    slope = replay_linear_regression(name, "gaussian").get_headlines()["linreg"]["gaussian"][name]
    assert slope == pytest.approx(AUTHORS_SLOPE["gaussian"][name], abs=0.08)


@pytest.mark.parametrize(
    ("name", "expected"), {"sgd": 130, "hb": 73, "nag": 74, "asgd": 17}.items()
)
def test_figure_two_is_flat_because_of_the_bias(name, expected):
    def compute_curve(**switches):
        steps = replay_linear_regression(name, "discrete_printed", **switches).get_steps(
            "discrete_printed", name
        )
        return np.exp(np.log(steps).mean())

    flat, unbiased = compute_curve(), compute_curve(bias=False)
    assert flat[4096] == pytest.approx(expected, rel=0.15)
    assert flat[4096] < 1.5 * flat[256]
    assert unbiased[1024] > 3 * unbiased[256] > 4 * flat[256]


def test_pytorchs_initial_weights():
    actual = build_autoencoder(initialize_uniform(784, [500, 250, 30], np.random.default_rng(0)))
    resnet = build_preresnet(8, 3, 200, np.random.default_rng(0), initial="pytorch")
    torch.manual_seed(0)
    for layer in (*actual.modules(), *resnet.modules()):
        if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d):
            initial_parameters = [weight.detach().clone() for weight in layer.parameters()]
            layer.reset_parameters()
            for actual_parameter, expected_parameter in zip(
                initial_parameters, layer.parameters(), strict=True
            ):
                assert actual_parameter.abs().max().item() == pytest.approx(
                    expected_parameter.abs().max().item(), rel=0.1
                )
                assert actual_parameter.std().item() == pytest.approx(
                    expected_parameter.std().item(), rel=0.25
                )


@given(images=st.integers(1, 60), batch_size=st.integers(1, 20), shuffle=st.booleans())
def test_a_kept_last_batch_uses_every_image_once(images, batch_size, shuffle):
    run = create_small_run(batch_size=batch_size, shuffle=shuffle, last_batch="keep")
    groups = draw_epoch_indices(run.config, images, np.random.default_rng(0))
    batches = [batch.tolist() for group in groups for batch in group]
    assert len(batches) == run.config.count_steps_per_epoch(images)
    order = [index for batch in batches for index in batch]
    assert (sorted(order) if shuffle else order) == list(range(images))
    assert [len(batch) for batch in batches[:-1]] == [batch_size] * ((images - 1) // batch_size)


@given(
    variant=st.sampled_from(list(SCHEDULES)),
    has_momentum=st.booleans(),
    ratios=st.lists(st.sampled_from([1.2, 1, 0.999, 0.9]), min_size=100, max_size=100),
)
def test_the_schedules_follow_the_authors_rule(variant, has_momentum, ratios):
    schedule, history = SCHEDULES[variant], np.cumprod([1, *ratios]).tolist()
    start = {"lr": 0.27} | ({"momentum": 0.97} if has_momentum else {})
    lr, momentum, previous_value = 0.27, 0.97, None
    for epoch in range(101):
        if epoch % schedule.every == 1 and epoch > 1:
            if previous_value and 1 - history[epoch - 1] / previous_value < schedule.min_fall:
                if schedule.divide_by:
                    lr = max(lr / schedule.divide_by, schedule.floor)
                elif lr > 0.01 and has_momentum and momentum > 0.5:
                    momentum = max(m for m in schedule.momenta if m < momentum)
                elif lr > 0.01:
                    lr, momentum = max(r for r in schedule.rates if r < lr), 0.97
            previous_value = history[epoch - 1]
        current = start | apply_plateau_schedule(schedule, start, history[: epoch + 1])
        assert (current["lr"], current.get("momentum", momentum)) == pytest.approx((lr, momentum))


@pytest.mark.parametrize(
    ("name", "decay_epochs"), {"sgd": [22, 30], "hb": [26], "nag": [26], "asgd": [14, 30]}.items()
)
def test_on_the_load_authors_curves_the_learning_rate_decays_where_their_training_loss_drops(
    name, decay_epochs
):
    run = load_authors_curves().query("variant == 'decay128' and stored_as == @name").head(31)
    history = [np.nan, *run.validation_error]
    rates = [
        apply_plateau_schedule(SCHEDULES["decay128"], {"lr": 0.27}, history[:e])["lr"]
        for e in run.epoch
    ]
    is_drop = (run.train_loss.pct_change() < -0.15) & (run.epoch > 5)
    assert (
        list(run.epoch[np.diff(rates, prepend=0.27) < 0])
        == list(run.epoch[is_drop])
        == decay_epochs
    )


def test_the_stored_curves_give_table_three():
    curves = load_authors_curves()
    for column, published in AUTHORS_RESNET.items():
        for variant, last in (("decay128", 40), ("decay8", 4)):
            runs = curves[curves.variant == variant].groupby("stored_as").tail(last)
            means = runs.groupby("stored_as")[column].mean()
            assert dict(means[list(published[variant])]) == pytest.approx(
                published[variant], abs=2e-4
            )
    assert set(curves[curves.optimizer == "adam"].variant) == {"decay8"}
