"""The ResNet's architecture, schedules, augmentation and evaluation."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import update_bn

from sgdlab.core.schedules import PlateauSchedule, apply_plateau_schedule
from sgdlab.data.prepared import Data
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.pipeline.params_file import read_yaml
from sgdlab.problems.resnet.kernels.cpu_network import CompiledResNet
from sgdlab.problems.resnet.model import Block, build_preresnet, find_norm_layers
from sgdlab.training import problem_model
from sgdlab.training.evaluation import recompute_batch_norm_statistics
from sgdlab.training.torch_trainer import TorchTrainer
from sgdlab.utils.errors import StudyError
from tests.helpers import (
    HYPERPARAMETERS,
    PER_EPOCH_SCHEDULE,
    RELEASED_PARAMS,
    create_image_data,
    create_small_run,
    create_torch_optimizer,
    create_torch_trainer,
    get_epoch_batches,
    simulate_graph_capture,
    train_run,
)
from tests.resnet_support import compute_reference_inputs

VARIANTS = read_yaml(RELEASED_PARAMS)["resnet"]["variants"]
SCHEDULES = {name: PlateauSchedule(**variant["schedule"]) for name, variant in VARIANTS.items()}


def get_float_state(model):
    """Return the `state_dict` without batch counters, which the kernels do not update."""
    return {name: tensor for name, tensor in model.state_dict().items() if tensor.ndim}


def test_depth_44_has_the_published_size():
    model = build_preresnet(44, 3, 10, np.random.default_rng(0))
    assert sum(weight.numel() for weight in model.parameters()) == 658_586
    blocks = [layer for layer in model if isinstance(layer, Block)]
    assert [index for index, block in enumerate(blocks) if block.starts_stage] == [0, 7, 14]
    assert blocks[-1].conv2.weight.std().item() == pytest.approx((2 / 576) ** 0.5, rel=0.02)


def test_shortcut_is_the_identity_or_the_subsampled_activation():
    x = torch.randn(2, 16, 7, 7)
    first_block, inner_block = Block(16, 32, True), Block(16, 16, False)
    for block in (first_block, inner_block):
        torch.nn.init.zeros_(block.conv2.weight)
    assert torch.equal(inner_block(x), x)
    assert torch.equal(first_block(x)[:, :16], first_block.norm1(x).relu()[:, :, ::2, ::2])
    assert not first_block(x)[:, 16:].any()


def trace_schedule(variant, initial, metric_values):
    """Return the hyperparameters after each check but the first. Other epochs must be ignored."""
    schedule, history, trace = SCHEDULES[variant], [metric_values[0]], []
    for metric_value in metric_values[1:]:
        previous = apply_plateau_schedule(schedule, initial, history)
        history += [99.0] * (schedule.every - 1)
        assert apply_plateau_schedule(schedule, initial, history) == previous
        history.append(metric_value)
        current = apply_plateau_schedule(schedule, initial, history)
        trace.append(tuple(round(value, 10) for value in current.values()))
    return trace


def test_fixed_schedule():
    initial = {"lr": 0.27, "momentum": 0.97}
    trace = trace_schedule("fixed128", initial, [2, 1, 0.991, 0.98, 1.5, 1.4, 1.4, 1.4, 1.4, 1.4])
    momenta = [0.97, 0.95, 0.95, 0.9, 0.9, 0.8, 0.5]
    assert trace == [(0.27, momentum) for momentum in momenta] + [(0.09, 0.97), (0.09, 0.95)]
    assert trace_schedule("fixed128", initial, [1] * 25)[-6:] == [(0.01, 0.5)] * 6
    assert trace_schedule("fixed128", {"lr": 0.27}, [1] * 6) == [(0.09,), (0.03,), *[(0.01,)] * 3]
    trace = trace_schedule("fixed128", {"lr": 0.027, "momentum": 0.6}, [1] * 3)
    assert trace == [(0.027, 0.5), (0.009, 0.6)]


@pytest.mark.parametrize(
    ("variant", "lr", "metric_values", "expected"),
    [
        ("decay128", 0.27, [0.5, 0.4995, 0.498, 0.6], [0.135, 0.135, 0.0675]),
        ("decay128", 0.27, [1] * 11, [0.27 / 2**n for n in range(1, 9)] + [0.001, 0.001]),
        ("decay8", 0.01, [0.5, 0.494, 0.49, 0, 0], [0.01, 0.002, 0.002, 0.0004]),
        ("decay8", 0.001, [1] * 3, [0.0002, 6.25e-5]),
        ("decay8", 1e-5, [1] * 2, [1e-5]),
    ],
)
def test_decay_schedules(variant, lr, metric_values, expected):
    assert [lr for (lr,) in trace_schedule(variant, {"lr": lr}, metric_values)] == expected


def test_floor_scales_with_the_initial_learning_rate():
    def compute_floor(lr):
        schedule = SCHEDULES["decay128"]
        return apply_plateau_schedule(schedule, {"lr": lr}, [1] * 99, floor_reference_lr=0.27)["lr"]

    assert compute_floor(0.27) == 0.001
    assert compute_floor(0.0027) == pytest.approx(1e-5)


def test_augmentation_equals_torchvision():
    data, rng = create_image_data(channels=3), np.random.default_rng(0)
    images = data.splits["train"][0]
    trainer = create_torch_trainer(create_small_run(padding=4, flip=True), data)
    batch = trainer.problem.draw_augmentations(rng.integers(32, size=(1, 200)), rng)[0]
    assert set(batch[1]) == set(batch[2]) == set(range(9))
    assert set(batch[3]) == {0, 1}
    unflipped_problem = create_small_run(flip=False).build_problem(data)
    assert not unflipped_problem.draw_augmentations(batch[:1], rng)[0, 3].any()
    trainer.model.network = torch.nn.Identity()
    crops, _ = trainer.problem.augment(torch.tensor(images[batch[0]]), 0, *torch.tensor(batch[1:]))
    torch.testing.assert_close(trainer.model(crops), compute_reference_inputs(images, batch, 4))


@pytest.mark.parametrize("uses_graph", [False, True], ids=["eager", "graph"])
@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_trainer_equals_a_standard_pytorch_loop(name, uses_graph):
    data = create_image_data(train=16, channels=3)
    run = create_small_run(name, batch_size=8, weight_decay=0.05, flip=True)
    trainer, initial = create_torch_trainer(run, data), run.hyperparameters
    if uses_graph:
        simulate_graph_capture(trainer)
    model = build_preresnet(8, 3, 3, trainer.problem.stream("weights"))
    optimizer = create_torch_optimizer(name, model.parameters(), initial | {"weight_decay": 0.05})
    images, labels = data.splits["train"]
    for epoch in (1, 2):
        changes = {key: initial[key] / epoch for key in initial.keys() & {"lr", "momentum"}}
        trainer.adjust(changes)
        optimizer.param_groups[0].update(changes)
        (batches,), losses = get_epoch_batches(run, data, epoch), []
        for batch in batches:
            optimizer.zero_grad()
            logits = model(compute_reference_inputs(images, batch, 2))
            loss = cross_entropy(logits, torch.tensor(labels[batch[0]]))
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert trainer.train(batches, 0, None) == pytest.approx(np.mean(losses), rel=1e-4)
    actual = get_float_state(trainer.model.network)
    torch.testing.assert_close(actual, get_float_state(model), atol=2e-4, rtol=1e-3)


def test_every_optimizer_gets_the_same_weights_batches_and_augmentation(monkeypatch):
    def record_epochs(name, replicate):
        calls = []

        def record_call(trainer, batches, *_):
            calls.append((next(trainer.model.parameters()).sum().item(), batches.tobytes()))
            return 0.0

        monkeypatch.setattr(TorchTrainer, "train", record_call)
        train_run(create_small_run(name, replicate=replicate, kernels=False), create_image_data())
        return calls

    expected = record_epochs("sgd", 0)
    (first_weight_sum, first_batches), (_, second_batches) = expected
    assert first_batches != second_batches
    assert all(record_epochs(name, 0) == expected for name in HYPERPARAMETERS)
    for replicate in (1, None):
        weight_sum, batches = record_epochs("sgd", replicate)[0]
        assert weight_sum != first_weight_sum
        assert batches != first_batches


def test_schedule_updates_the_optimizer_and_ignores_the_test_split(monkeypatch):
    groups, original_train = [], TorchTrainer.train

    def record_call(trainer, *args):
        (group,) = trainer.optimizer.optimizers[0].param_groups
        groups.append(dict(group))
        return original_train(trainer, *args)

    monkeypatch.setattr(TorchTrainer, "train", record_call)
    run = create_small_run(epochs=3, schedule=PER_EPOCH_SCHEDULE, kernels=False)
    data = create_image_data()
    curve = train_run(run, data)["curve"]
    assert [group["lr"] for group in groups] == pytest.approx([0.005, 0.005, 0.005 / 3])
    assert [group["momentum"] for group in groups] == [0.8, 0.5, 0.8]
    other_splits = {name: split for name, split in data.splits.items() if name != "test"}
    expected = [{key: value for key, value in row.items() if "test" not in key} for row in curve]
    assert train_run(run, Data(other_splits, data.attributes))["curve"] == expected


@pytest.mark.parametrize("kernels", [True, False], ids=["compiled", "pytorch"])
@pytest.mark.parametrize(("image_count", "shape"), [(1024, (2, 4, 128)), (50, (1, 4, 50))])
def test_statistics_are_recomputed_at_the_current_weights(kernels, image_count, shape, monkeypatch):
    data, recorded_batches = create_image_data(train=300, channels=3), []
    run = create_small_run(batch_size=64, kernels=kernels, flip=True, statistics_images=image_count)
    trainer = create_torch_trainer(run, data)
    trainer.train(get_epoch_batches(run, data, 1)[0][:2], 0, None)
    model = trainer.model.network
    assert isinstance(model, CompiledResNet) == kernels

    def record_call(*args):
        recorded_batches.append(args[-1].numpy())
        recompute_batch_norm_statistics(*args)

    monkeypatch.setattr(problem_model, "recompute_batch_norm_statistics", record_call)
    reference = build_preresnet(8, 3, 3, np.random.default_rng(0))
    reference.load_state_dict(model.state_dict())
    trainer.evaluate([])
    (batches,), images = recorded_batches, data.splits["train"][0]
    assert batches.shape == shape
    update_bn([compute_reference_inputs(images, batch, 2) for batch in batches], reference)
    expected = get_float_state(reference)
    torch.testing.assert_close(get_float_state(model), expected, atol=1e-5, rtol=1e-4)
    assert {norm.momentum for norm in find_norm_layers(model)} == {0.1}
    assert not model.training


class ScaledFirstSGD(torch.optim.SGD):
    """Takes SGD's steps, but first calls the closure at scaled weights."""

    factors = 2, 0.5

    def step(self, closure):
        for factor in self.factors:
            for weight in self.param_groups[0]["params"]:
                weight.data *= factor
            loss = closure()
        super().step()
        return loss


class ScaledSecondSGD(ScaledFirstSGD):
    """Makes its first call, which updates the running statistics, at the unscaled weights."""

    factors = 1, 2, 0.5


@pytest.mark.parametrize(
    ("optimizer_class", "statistics_images"), [(ScaledFirstSGD, 1024), (ScaledSecondSGD, None)]
)
def test_extra_closure_calls_change_no_metric(optimizer_class, statistics_images):
    spec = OptimizerSpec(name="scaled", path=f"{__name__}.{optimizer_class.__name__}")
    runs = [
        create_small_run(optimizer, HYPERPARAMETERS["sgd"], statistics_images=statistics_images)
        for optimizer in (spec, "sgd")
    ]
    actual, expected = (train_run(run, create_image_data())["curve"][-1] for run in runs)
    for column in ("validation_loss", "validation_error", "test_loss", "test_error"):
        assert actual[column] == pytest.approx(expected[column], rel=1e-4)


def test_evaluation_is_independent_of_the_batch_size():
    run, data = create_small_run(), create_image_data()
    trainer = create_torch_trainer(run, data)
    trainer.train(get_epoch_batches(run, data, 1)[0], 0, None)
    expected = trainer.evaluate(["test"])
    for batch_size in (1, 5):
        trainer.problem.evaluation_batch = lambda device, size=batch_size: size
        assert trainer.evaluate(["test"]) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_single_image_does_not_break_batch_normalization(batch_size):
    run, data = create_small_run(batch_size=batch_size), create_image_data(train=9)
    assert not train_run(run, data)["diverged"]
    indices = get_epoch_batches(run, data, 1)[0][:, 0]
    assert len(set(indices.ravel())) == 9 // batch_size * batch_size


def test_diverged_run_stops_early():
    result = train_run(create_small_run("sgd", {"lr": 1e30}, epochs=50), create_image_data())
    assert result["diverged"]
    assert len(result["curve"]) == 1


def test_bf16_is_close_to_but_differs_from_fp32():
    runs = [create_small_run(epochs=1, precision=precision) for precision in ("fp32", "bf16")]
    fp32_loss, bf16_loss = (
        train_run(run, create_image_data())["curve"][-1]["train_loss"] for run in runs
    )
    assert bf16_loss == pytest.approx(fp32_loss, rel=0.05)
    assert bf16_loss != fp32_loss


def test_requesting_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(StudyError, match="finds no GPU"):
        train_run(create_small_run(device="cuda"), create_image_data())
