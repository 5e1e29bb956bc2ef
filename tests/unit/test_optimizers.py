"""Each optimizer against its equations and torch.optim."""

import copy
import io
import math

import numpy as np
import pytest
import pytorch_optimizer
import torch
from hypothesis import given
from hypothesis import strategies as st

from own_optimizers.qhm import QHM
from sgdlab import AccSGD
from sgdlab.optim.built_in import COEFFICIENT_RULES, create_built_in_spec
from sgdlab.optim.spec import build_optimizer

INITIAL_WEIGHTS = np.array([1.0, -2.0, 0.5])
CURVATURE = np.array([1.0, 0.3, 0.05])
LEARNING_RATES = st.lists(st.floats(0, 0.2), min_size=2, max_size=40)
for_each_foreach_mode = pytest.mark.parametrize("foreach", [None, True, False])


def compute_gradient(w, step):
    return CURVATURE * w + math.sin(step)


def run_optimizer(create_optimizer, learning_rates):
    weight = torch.tensor(INITIAL_WEIGHTS, requires_grad=True)
    optimizer = create_optimizer([weight])
    for step, lr in enumerate(learning_rates):
        optimizer.param_groups[0]["lr"] = lr
        weight.grad = torch.tensor(compute_gradient(weight.detach().numpy(), step))
        optimizer.step()
    return weight.detach().numpy()


def run_coefficient_rule(name, learning_rates, **hyperparameters):
    w, s = INITIAL_WEIGHTS, 0
    for step, lr in enumerate(learning_rates):
        decay, gain, direct, through = COEFFICIENT_RULES[name](lr, **hyperparameters)
        g = compute_gradient(w, step)
        s = decay * s + gain * g
        w = w - direct * g - through * s
    return w


def run_reference_asgd(learning_rates, kappa=1000, xi=10, c=0.7, weight_decay=0, sign=1):
    beta = c**2 * xi / kappa
    zeta = c / (c + beta)
    w = average = INITIAL_WEIGHTS
    for step, lr in enumerate(learning_rates):
        g = sign * compute_gradient(w, step) + weight_decay * w
        average = (1 - beta) * average + beta * (w - kappa * lr / c * g)
        w = zeta * (w - lr * g) + (1 - zeta) * average
    return w


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("name", ["sgd", "hb", "nag"])
@given(learning_rates=LEARNING_RATES, momentum=st.floats(0, 0.99))
def test_coefficients_match_torch_sgd_and_the_equations(name, learning_rates, momentum):
    hyperparameters = {} if name == "sgd" else {"momentum": momentum}
    m = hyperparameters.get("momentum", 0)
    w, v = INITIAL_WEIGHTS, 0
    for step, lr in enumerate(learning_rates):
        g = compute_gradient(w, step)
        v = m * v + g
        w = w - lr * (g + m * v if name == "nag" else v)
    nesterov = name == "nag" and m > 0
    assert_close(run_coefficient_rule(name, learning_rates, **hyperparameters), w)
    assert_close(
        run_optimizer(lambda p: torch.optim.SGD(p, momentum=m, nesterov=nesterov), learning_rates),
        w,
    )
    assert_close(
        run_optimizer(
            lambda p: build_optimizer(create_built_in_spec(name), p, {"lr": 1, **hyperparameters}),
            learning_rates,
        ),
        w,
    )


@given(learning_rates=LEARNING_RATES)
def test_adam_matches_its_equations(learning_rates):
    w, m, v = INITIAL_WEIGHTS, 0, 0
    for t, lr in enumerate(learning_rates, 1):
        g = compute_gradient(w, t - 1)
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        w = w - lr * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    assert_close(
        run_optimizer(
            lambda p: build_optimizer(create_built_in_spec("adam"), p, {"lr": 1}), learning_rates
        ),
        w,
    )


def test_nesterov_tracks_the_look_ahead_point():
    lr, m, w, v = 0.1, 0.9, INITIAL_WEIGHTS, 0
    for step in range(30):
        v = m * v + compute_gradient(w - lr * m * v, step)
        w = w - lr * v
    assert_close(run_coefficient_rule("nag", [lr] * 30, momentum=m), w - lr * m * v)


@for_each_foreach_mode
@given(
    learning_rates=LEARNING_RATES,
    kappa=st.floats(1, 1e4),
    xi_share=st.floats(0.01, 1),
    c=st.floats(0.1, 1),
    weight_decay=st.sampled_from([0, 5e-4, 0.3, 5]),
    maximize=st.booleans(),
)
def test_accsgd_matches_its_equations(
    foreach, learning_rates, kappa, xi_share, c, weight_decay, maximize
):
    xi = xi_share * math.sqrt(kappa)
    options = {"maximize": maximize, "foreach": foreach}
    actual = run_optimizer(
        lambda p: AccSGD(p, 1, kappa, xi, c, weight_decay, **options), learning_rates
    )
    assert_close(
        actual,
        run_reference_asgd(learning_rates, kappa, xi, c, weight_decay, -1 if maximize else 1),
    )


def test_accsgd_matches_its_coefficients_and_another_implementation():
    learning_rates = np.linspace(0.1, 0.01, 200).tolist()
    assert_close(
        run_optimizer(AccSGD, learning_rates), run_coefficient_rule("asgd", learning_rates)
    )
    assert_close(
        run_optimizer(AccSGD, learning_rates),
        run_optimizer(pytorch_optimizer.AccSGD, learning_rates),
    )


def test_known_trajectory_through_a_closure():
    w = torch.ones((), dtype=torch.float64, requires_grad=True)
    optimizer = AccSGD([w], lr=0.1)

    def closure():
        optimizer.zero_grad()
        loss = w**2 / 2
        loss.backward()
        return loss

    for expected in (0.895829195631, 0.798388430934, 0.707454679099, 0.622794759014):
        before = w.item()
        assert optimizer.step(closure).item() == pytest.approx(before**2 / 2)
        assert w.item() == pytest.approx(expected, abs=1e-12)


def test_qhm_example_matches_its_equations():
    w, s = INITIAL_WEIGHTS, 0
    for step in range(20):
        g = compute_gradient(w, step)
        s = 0.9 * s + 0.1 * g
        w = w - 0.1 * (0.3 * g + 0.7 * s)
    assert_close(run_optimizer(lambda p: QHM(p, lr=0.1, momentum=0.9), [0.1] * 20), w)


@pytest.mark.parametrize(
    "arguments",
    [
        {"lr": -1},
        {"lr": math.nan},
        {"kappa": 0.5},
        {"kappa": math.inf},
        {"xi": 0},
        {"xi": 32},
        {"xi": math.nan},
        {"small_const": 0},
        {"weight_decay": -1},
        {"weight_decay": math.inf},
    ],
    ids=str,
)
def test_an_invalid_argument_is_named_in_the_constructor_and_in_a_group(arguments):
    weight = torch.zeros(1, requires_grad=True)
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))} is"):
        AccSGD([weight], **arguments)
    with pytest.raises(ValueError, match=f"^{next(iter(arguments))} is"):
        AccSGD([{"params": [weight], **arguments}])


def test_groups_have_separate_hyperparameters():
    first, second = (torch.tensor(INITIAL_WEIGHTS, requires_grad=True) for _ in range(2))
    optimizer = AccSGD([{"params": [first]}, {"params": [second], "lr": 0.02, "xi": 3}], lr=0.1)
    for step in range(10):
        for weight in (first, second):
            weight.grad = torch.tensor(compute_gradient(weight.detach().numpy(), step))
        optimizer.step()
    assert_close(first.detach(), run_reference_asgd([0.1] * 10))
    assert_close(second.detach(), run_reference_asgd([0.02] * 10, xi=3))


@for_each_foreach_mode
def test_a_step_does_not_modify_the_gradients(foreach):
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.full((3,), 2.0)
    AccSGD([weight], 0.1, weight_decay=0.5, maximize=True, foreach=foreach).step()
    assert weight.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("layout", ["transposed gradient", "strided weight", "complex"])
def test_unusual_tensors_take_the_same_step(layout):
    results = []
    for foreach in (None, False):
        torch.manual_seed(0)
        dtype = torch.complex64 if layout == "complex" else torch.float32
        weight = torch.randn(6, 12, dtype=dtype)[:, ::2]
        weight = (weight if layout == "strided weight" else weight.contiguous()).requires_grad_()
        weight.grad = torch.randn(6, 6, dtype=dtype).T
        optimizer = AccSGD([weight], 0.1, foreach=foreach)
        for _ in range(3):
            optimizer.step()
        results.append(weight)
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("is_serialized", [False, True])
def test_a_resumed_state_dict_stays_on_the_trajectory(dtype, is_serialized):
    def run_steps(optimizer, weight):
        for _ in range(5):
            weight.grad = weight.detach().cos()
            optimizer.step()

    weight = torch.linspace(-1, 1, 50, dtype=dtype, requires_grad=True)
    optimizer = AccSGD([weight], 0.1, kappa=50, xi=3)
    run_steps(optimizer, weight)
    resumed_weight, state = copy.deepcopy(weight), optimizer.state_dict()
    if is_serialized:
        torch.save(state, file := io.BytesIO())
        state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed = AccSGD([resumed_weight])
    resumed.load_state_dict(state)
    run_steps(optimizer, weight)
    run_steps(resumed, resumed_weight)
    assert torch.equal(weight, resumed_weight)
    assert torch.equal(optimizer.state[weight]["buffer"], resumed.state[resumed_weight]["buffer"])


def test_a_parameter_can_get_its_first_gradient_late():
    early_weight, late_weight = (
        torch.tensor(INITIAL_WEIGHTS, requires_grad=True) for _ in range(2)
    )
    optimizer = AccSGD([early_weight, late_weight], 0.1)
    for step in range(-2, 6):
        early_weight.grad = torch.ones_like(early_weight)
        if step >= 0:
            late_weight.grad = torch.tensor(compute_gradient(late_weight.detach().numpy(), step))
        optimizer.step()
    assert_close(late_weight.detach(), run_reference_asgd([0.1] * 6))


def test_a_scheduler_can_set_the_learning_rate_to_zero_and_restore_it():
    factors = [1, 0.5, 0, 0, 0.5, 1, 1]
    weight = torch.tensor(INITIAL_WEIGHTS, requires_grad=True)
    optimizer = AccSGD([weight], 0.1)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    for step in range(6):
        weight.grad = torch.tensor(compute_gradient(weight.detach().numpy(), step))
        optimizer.step()
        scheduler.step()
    assert_close(weight.detach(), run_reference_asgd([0.1 * factor for factor in factors[:6]]))


@pytest.mark.parametrize("overflow_at", [0, 2])
def test_a_step_skipped_by_grad_scaler_does_not_change_the_state(overflow_at):
    weight = torch.tensor(INITIAL_WEIGHTS, dtype=torch.float32, requires_grad=True)
    optimizer, scaler = AccSGD([weight], 0.1), torch.amp.GradScaler("cpu")
    steps = [0, 1, 2, 3]
    steps.insert(overflow_at, None)
    for step in steps:
        optimizer.zero_grad()
        offset = math.inf if step is None else math.sin(step)
        scaler.scale((torch.tensor(CURVATURE) * weight**2 / 2 + offset * weight).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
    np.testing.assert_allclose(weight.detach(), run_reference_asgd([0.1] * 4), rtol=1e-5)


@for_each_foreach_mode
def test_bf16_weights_do_not_drift_and_their_buffer_decays(foreach):
    weight = torch.linspace(-3, 3, 101, dtype=torch.bfloat16, requires_grad=True)
    initial_weight, optimizer = (
        weight.detach().clone(),
        AccSGD([weight], 0.1, 10_000, foreach=foreach),
    )

    def apply_gradient(value, step_count):
        weight.grad = torch.full_like(weight, value)
        for _ in range(step_count):
            optimizer.step()
        return optimizer.state[weight]["buffer"][0].item()

    apply_gradient(0, 300)
    assert torch.equal(weight, initial_weight)
    initial_buffer = apply_gradient(1, 1)
    assert apply_gradient(0, 300) == pytest.approx(
        initial_buffer * COEFFICIENT_RULES["asgd"](0.1, 10_000).decay ** 300, rel=1e-3
    )


def test_sparse_gradients_fail_clearly_before_any_change():
    dense, embedding = torch.ones(2, requires_grad=True), torch.nn.Embedding(3, 2, sparse=True)
    optimizer = AccSGD([{"params": [dense]}, {"params": embedding.parameters()}], 0.1)
    (dense * embedding(torch.tensor(1))).sum().backward()
    with pytest.raises(RuntimeError, match="AccSGD does not support sparse gradients"):
        optimizer.step()
    assert dense.tolist() == [1, 1]


def test_a_step_needs_no_private_kernel(monkeypatch):
    monkeypatch.delattr(torch, "_fused_sgd_")
    weight = torch.ones(1, dtype=torch.float64, requires_grad=True)
    optimizer = AccSGD([weight], lr=0.1)
    for _ in range(4):
        weight.grad = weight.detach().clone()
        optimizer.step()
    assert weight.item() == pytest.approx(0.622794759014, abs=1e-11)


@pytest.mark.parametrize(
    ("name", "arguments"), [("OneCycleLR", (0.1, 10)), ("CyclicLR", (0.01, 0.1, 2))]
)
def test_cyclic_schedulers_work_as_the_manual_says(name, arguments):
    weight = torch.ones(1, requires_grad=True)
    optimizer, learning_rates = AccSGD([weight]), []
    scheduler = getattr(torch.optim.lr_scheduler, name)(optimizer, *arguments, cycle_momentum=False)
    for _ in range(4):
        weight.grad = weight.detach().clone()
        optimizer.step()
        scheduler.step()
        learning_rates.append(optimizer.param_groups[0]["lr"])
    assert max(learning_rates) == pytest.approx(0.1)
    assert weight.item() < 0.9
