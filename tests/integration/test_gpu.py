"""The GPU path. Without a GPU, Triton interprets the kernels and graph capture is simulated."""

import copy

import numpy as np
import pytest
import torch

from sgdlab.core.checkpoints import Checkpoint
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.store import Store
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.problems.resnet.backends import is_triton_available
from sgdlab.problems.resnet.flat_parameters import flatten_parameters
from sgdlab.problems.resnet.model import build_preresnet
from sgdlab.training.compute_context import configure_compute_context
from tests.helpers import (
    HYPERPARAMETERS,
    PER_EPOCH_SCHEDULE,
    create_image_data,
    create_small_run,
    create_torch_trainer,
    get_epoch_batches,
    save_data,
    simulate_graph_capture,
    train_run,
)
from tests.kernel_support import compute_relu_margin

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
requires_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


class ReallocatingSGD(torch.optim.Optimizer):
    """Moves each weight to a new address in every step, as many published optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - self.param_groups[0]["lr"] * weight.grad


class TwoCallSGD(torch.optim.Optimizer):
    """Like LBFGS, computes several gradients per step and views them as vectors."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        for _ in range(2):
            closure()
            for weight in self.param_groups[0]["params"]:
                weight.data.view(-1).sub_(self.param_groups[0]["lr"] * weight.grad.view(-1))
            self.zero_grad()


TWO_CALL_SPEC = OptimizerSpec(name="two_call", path=f"{__name__}.TwoCallSGD")
USER_OPTIMIZERS = {
    "user_adamw": (OptimizerSpec(name="user_adamw", path="torch.optim.AdamW"), {"lr": 0.002}),
    "two_call": (TWO_CALL_SPEC, {"lr": 0.01}),
    "reallocating": (
        OptimizerSpec(name="reallocating", path=f"{__name__}.ReallocatingSGD"),
        {"lr": 0.02},
    ),
}


def compute_relative_error(actual, expected):
    return float((actual.cpu() - expected.cpu()).norm() / expected.norm())


def concatenate_weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def compute_pass_results(model, x, dy, bf16=False):
    """Return the output, each gradient and running statistic, and the output in evaluation mode."""
    first_weight = next(model.parameters())
    with torch.autocast(first_weight.device.type, torch.bfloat16, bf16):
        y = model(x.to(first_weight))
        with torch.no_grad():
            eval_y = model.eval()(x.to(first_weight))
    y.backward(dy.to(y))
    statistics = [buffer for buffer in model.buffers() if buffer.ndim]
    return [y.detach(), *(weight.grad for weight in model.parameters()), *statistics, eval_y]


def create_network_and_inputs(depth, *shape):
    torch.manual_seed(0)
    model = build_preresnet(depth, shape[1], 5, np.random.default_rng(0))
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.3 * torch.randn_like(weight)
    return model, torch.randn(shape), torch.randn(shape[0], 5)


def create_fused_copy(model):
    pytest.importorskip("triton")
    from sgdlab.problems.resnet.kernels.gpu_network import FusedResNet

    return FusedResNet(*copy.deepcopy(model)).to(DEVICE)


def create_trainer(run, data, uses_graph):
    trainer = create_torch_trainer(run, data)
    if not uses_graph:
        trainer.graph_runner.capture = None
    elif DEVICE == "cpu":
        simulate_graph_capture(trainer)
    return trainer


@pytest.mark.skipif(DEVICE == "cuda", reason="a GPU rounds products to TF32")
@pytest.mark.parametrize(
    ("depth", "shape", "layout"),
    [
        # Blocks inside a stage, an even width for packed pixels, and several programs.
        (14, (2, 3, 9, 12), torch.channels_last),
        (8, (1, 1, 8, 9), torch.contiguous_format),
    ],
    ids=["even_width", "odd_width"],
)
def test_interpreted_kernels_equal_pytorch(depth, shape, layout):
    model, x, dy = create_network_and_inputs(depth, *shape)
    assert compute_relu_margin(model, x) > 2e-6  # or rounding could change a ReLU's gradient
    actual = compute_pass_results(create_fused_copy(model).to(memory_format=layout), x, dy)
    expected = compute_pass_results(model.double(), x, dy)
    assert max(map(compute_relative_error, actual, expected)) < 1e-4


def test_kernels_recompute_the_same_statistics_as_pytorch():
    def recompute_statistics(uses_kernels):
        run = create_small_run(device=DEVICE, statistics_images=3)
        with configure_compute_context(run.config):
            trainer = create_torch_trainer(run, create_image_data())
            network = torch.nn.Sequential(*trainer.model.network).to(DEVICE)
            trainer.model.network = create_fused_copy(network) if uses_kernels else network
            trainer.evaluate([])
            return torch.cat([buffer for buffer in trainer.model.network.buffers() if buffer.ndim])

    error = compute_relative_error(recompute_statistics(True), recompute_statistics(False))
    assert error < (1e-4 if DEVICE == "cpu" else 1e-2)


@requires_gpu
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("depth", "shape"), [(44, (40, 3, 32, 32)), (14, (7, 1, 27, 21))], ids=["cifar", "odd"]
)
def test_kernels_are_about_as_accurate_as_cudnn(depth, shape, bf16):
    model, x, dy = create_network_and_inputs(depth, *shape)
    cudnn_model = copy.deepcopy(model).cuda().to(memory_format=torch.channels_last)
    results = [
        compute_pass_results(network, x, dy, bf16)
        for network in (create_fused_copy(model), cudnn_model)
    ]
    expected = compute_pass_results(model.double(), x, dy)
    errors = np.array([list(map(compute_relative_error, actual, expected)) for actual in results])
    # Shown by pytest -rP.
    print(f"Triton, cuDNN: mean {errors.mean(1)}, output {errors[:, 0]}, eval {errors[:, -1]}")
    assert errors[0].mean() < 3 * errors[1].mean()
    assert errors[0].max() < 3 * errors[1].max()
    assert errors[0, [0, -1]].max() < (0.05 if bf16 else 0.005)  # the outputs


@pytest.mark.parametrize(
    ("target", "replacement"),
    [
        ("sgdlab.problems.resnet.backends.find_spec", lambda name: None),
        ("shutil.which", lambda name: None),
        ("sysconfig.get_path", lambda name: "nonexistent"),
        ("torch.version.cuda", None),
        ("torch.cuda.get_device_capability", lambda: (7, 5)),
    ],
)
def test_triton_is_unavailable_without_a_prerequisite(target, replacement, monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("sgdlab.problems.resnet.backends.find_spec", lambda name: name)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    monkeypatch.setattr("torch.version.cuda", "13.0")
    monkeypatch.setattr("torch.cuda.get_device_capability", lambda: (8, 0))
    assert is_triton_available()
    monkeypatch.setattr(target, replacement)
    assert not is_triton_available()


@pytest.mark.parametrize("name", [*HYPERPARAMETERS, *USER_OPTIMIZERS])
def test_graph_replay_equals_eager_steps_when_hyperparameters_change(name):
    optimizer_args = USER_OPTIMIZERS.get(name, [name])
    run = create_small_run(*optimizer_args, batch_size=8, device=DEVICE, weight_decay=0.01)
    data, initial = create_image_data(train=24), run.hyperparameters
    changes = {key: initial[key] / 4 for key in initial.keys() & {"lr", "momentum"}}

    def compute_weight_change(uses_graph, changes):
        with configure_compute_context(run.config):
            trainer = create_trainer(run, data, uses_graph)
            initial_weights = concatenate_weights(trainer.model)
            trainer.train(get_epoch_batches(run, data, 1)[0], 0, None)
            trainer.adjust(changes)
            trainer.train(get_epoch_batches(run, data, 2)[0], 3, None)
            return (concatenate_weights(trainer.model) - initial_weights).cpu()

    expected = compute_weight_change(False, changes)
    stale_error = compute_relative_error(compute_weight_change(False, {}), expected)
    assert stale_error > 0.1
    assert compute_relative_error(compute_weight_change(True, changes), expected) < stale_error / 3


@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_graph_replay_follows_a_per_step_learning_rate(name):
    run = create_small_run(name, device=DEVICE, schedule="linear", clip=1)
    data, decay_factors = create_image_data(), np.linspace(1, 0.01, 8)

    def compute_weight_change(uses_graph, factors):
        with configure_compute_context(run.config):
            trainer = create_trainer(run, data, uses_graph)
            initial_weights = concatenate_weights(trainer.model)
            learning_rates = [run.hyperparameters["lr"] * factor for factor in factors]
            trainer.train(get_epoch_batches(run, data, 1)[0], 0, learning_rates)
            return (concatenate_weights(trainer.model) - initial_weights).cpu()

    expected = compute_weight_change(False, decay_factors)
    stale_error = compute_relative_error(compute_weight_change(False, np.ones(8)), expected)
    actual = compute_weight_change(True, decay_factors)
    assert compute_relative_error(actual, expected) < stale_error / 10


@pytest.mark.parametrize("layers", ["kernels", "pytorch"])
@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_flat_parameter_takes_the_same_steps_as_separate_ones(name, layers, monkeypatch):
    if layers == "pytorch":
        monkeypatch.setattr(
            "sgdlab.problems.resnet.problem.select_backend", lambda network, *_: network
        )
    run = create_small_run(name, batch_size=16, device="auto", schedule="linear", weight_decay=0.01)
    data = create_image_data(train=48, channels=3)
    learning_rates = [run.hyperparameters["lr"] * factor for factor in (1, 0.5, 0.2)]

    def compute_state_change(parameter_count):
        with configure_compute_context(run.config):
            trainer = create_torch_trainer(run, data)
            assert len(list(trainer.model.parameters())) == parameter_count
            initial_state = trainer.weights()
            trainer.train(get_epoch_batches(run, data, 1)[0], 0, learning_rates)
            resumed = create_torch_trainer(run, data)
            resumed.restore(trainer.dump())
            resumed.train(get_epoch_batches(run, data, 2)[0], 3, learning_rates)
            return {key: value - initial_state[key] for key, value in resumed.weights().items()}

    flat = compute_state_change(1)
    monkeypatch.setattr(
        "sgdlab.problems.resnet.flat_parameters.flatten_parameters", lambda network: None
    )
    separate = compute_state_change(23)
    assert {key: flat[key].shape for key in flat} == {key: separate[key].shape for key in separate}
    keys = [key for key in separate if key.endswith(("weight", "bias"))]
    actual, expected = (
        torch.cat([change[key].flatten() for key in keys]) for change in (flat, separate)
    )
    assert compute_relative_error(actual, expected) < (1e-3 if DEVICE == "cpu" else 0.1)


@pytest.mark.parametrize(("optimizer", "decay_on"), [("sgd", "matrices"), (TWO_CALL_SPEC, "all")])
def test_parameters_stay_separate_if_their_shapes_may_matter(optimizer, decay_on):
    run = create_small_run(optimizer, {"lr": 0.01}, decay_on=decay_on, device="auto")
    with configure_compute_context(run.config):
        assert len(list(create_torch_trainer(run, create_image_data()).model.parameters())) == 23


def test_triton_kernels_support_a_flat_parameter():
    model, x, dy = create_network_and_inputs(8, 2, 3, 8, 8)

    def compute_gradient(network):
        flatten_parameters(network)
        network(x.to(network.flat_parameter)).backward(dy.to(network.flat_parameter))
        return network.flat_parameter.grad

    actual = compute_gradient(create_fused_copy(model))
    error = compute_relative_error(actual, compute_gradient(model.double()))
    assert error < (1e-4 if DEVICE == "cpu" else 0.1)


def test_checkpoint_does_not_restore_capturable_from_another_device():
    run = create_small_run("adam", device=DEVICE)
    with configure_compute_context(run.config):
        original = create_torch_trainer(run, create_image_data())
        original.adjust({"capturable": DEVICE != "cuda"})
        state, resumed = original.dump(), create_torch_trainer(run, create_image_data())
        resumed.restore(state)
    assert resumed.optimizer.optimizers[0].param_groups[0]["capturable"] == (DEVICE == "cuda")


def get_final_losses(result):
    return {key: value for key, value in result["curve"][-1].items() if key.endswith("loss")}


@requires_gpu
@pytest.mark.parametrize("name", HYPERPARAMETERS)
@pytest.mark.parametrize(
    ("problem", "schedule"), [("resnet", PER_EPOCH_SCHEDULE), ("autoencoder", "cosine")]
)
def test_gpu_agrees_with_cpu(problem, schedule, name):
    cpu_result, gpu_result = (
        train_run(
            create_small_run(
                name, problem=problem, epochs=3, batch_size=16, schedule=schedule, device=device
            ),
            create_image_data(problem, 48),
        )
        for device in ("cpu", "cuda")
    )
    assert gpu_result["device"] == "cuda"
    assert get_final_losses(gpu_result) == pytest.approx(get_final_losses(cpu_result), rel=0.03)


@requires_gpu
def test_concurrent_runs_on_one_gpu_equal_sequential_runs(tmp_path):
    data = create_image_data(train=48)
    options = {"epochs": 3, "batch_size": 16, "schedule": PER_EPOCH_SCHEDULE, "device": "cuda"}
    runs = [
        create_small_run(name, replicate=replicate, **options)
        for replicate, name in enumerate(HYPERPARAMETERS)
    ]
    with CachingExecutor(Store(tmp_path)) as executor:
        results = executor.map(runs, save_data(data, tmp_path))
    for run, result in zip(runs, results, strict=True):
        expected = get_final_losses(train_run(run, data))
        assert get_final_losses(result) == pytest.approx(expected, rel=0.03)


@requires_gpu
@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_run_resumes_on_a_gpu(name, tmp_path, capsys):
    run = create_small_run(name, epochs=3, batch_size=16, device="cuda")
    data, checkpoint = create_image_data(train=48), Checkpoint(tmp_path / "run")
    expected = run.execute(data, checkpoint)  # leaves the checkpoint of epoch 2
    resumed = run.execute(data, checkpoint)
    assert "Discarding" not in capsys.readouterr().out
    assert resumed["curve"][:-1] == expected["curve"][:-1]
    assert get_final_losses(resumed) == pytest.approx(get_final_losses(expected), rel=0.01)
