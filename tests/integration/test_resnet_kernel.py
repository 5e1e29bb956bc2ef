"""The compiled ResNet against PyTorch's layers."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import cross_entropy

from sgdlab.api.subsampling import DataJob
from sgdlab.core.checkpoints import Checkpoint
from sgdlab.data.prepared import Data
from sgdlab.kernels.vectors import LANES
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.problems.resnet import ResNet
from sgdlab.problems.resnet.kernels.cpu_network import CompiledResNet
from sgdlab.problems.resnet.model import Block
from tests.helpers import (
    ARGUMENTS,
    HYPERPARAMETERS,
    PER_EPOCH_SCHEDULE,
    ROOT,
    create_image_data,
    create_small_run,
    create_torch_trainer,
    train_run,
)
from tests.kernel_support import (
    assert_norms_close,
    compare_resnet_with_float64,
    create_inputs,
    create_resnet_pair,
    run_forward_backward,
)

EIGHT_LANE_SCRIPT = """
from sgdlab.kernels.vectors import LANES
from tests.helpers import HYPERPARAMETERS, create_small_run
from tests.kernel_support import assert_autoencoder_equals_pytorch, compare_resnet_with_float64

assert LANES == 8
for name in HYPERPARAMETERS:
    run = create_small_run(name, problem="autoencoder", batch_size=5)
    assert_autoencoder_equals_pytorch(run, 50, 0.3)
assert any([compare_resnet_with_float64(14, count, 3, 9, 13) for count in (1, 2, 5)])
"""


def test_outputs_gradients_and_statistics_equal_float64():
    compared_gradients = []

    @given(
        depth=st.sampled_from([8, 14, 20]),
        image_count=st.sampled_from([1, 2, 3, 9]),
        channel_count=st.sampled_from([1, 3]),
        height=st.integers(8, 19),
        width=st.integers(5, 19),
    )
    def check_example(depth, image_count, channel_count, height, width):
        shape = image_count, channel_count, height, width
        compared_gradients.append(compare_resnet_with_float64(depth, *shape))

    check_example()
    assert sum(compared_gradients) >= 8


@pytest.mark.parametrize(
    ("depth", "shape"), [(44, (4, 3, 32, 32)), (8, (1, 3, 96, 96)), (8, (130, 1, 9, 9))]
)
def test_large_sizes_equal_float64(depth, shape):
    (values, gradients), (expected_values, expected_gradients) = (
        run_forward_backward(model, create_inputs(*shape))
        for model in create_resnet_pair(depth, shape[1], smooth=True)
    )
    assert_norms_close(values, expected_values, 1e-4)
    actual, expected = (
        torch.cat([tensor.flatten() for tensor in tensors.values()])
        for tensors in (gradients, expected_gradients)
    )
    assert (actual - expected).norm() < 1e-3 * expected.norm()


def test_large_mean_causes_no_cancellation_in_the_variance():
    values = []
    for model in create_resnet_pair(8):
        block = next(layer for layer in model if isinstance(layer, Block))
        block.norm1.bias.data.fill_(300)  # the shortcut passes it to the next block
        block.conv1.weight.data.zero_()
        values.append(run_forward_backward(model, create_inputs(8))[0])
    assert_norms_close(*values, 1e-3)


@pytest.mark.skipif(LANES == 8, reason="the other tests already use 8 lanes")
def test_both_kernels_equal_pytorch_with_eight_lanes():
    environment = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    subprocess.run([sys.executable, "-c", EIGHT_LANE_SCRIPT], cwd=ROOT, env=environment, check=True)


def call_twice(model, x):
    return (model(x) * model(x.flip(3))).sum()


def use_input_gradient(model, x):
    (gradient,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x)
    return model(x.detach() + gradient).square().sum()


def use_running_statistics(model, x):
    return model.eval()(x).square().sum()


def freeze_one_norm(model, x):
    model[1].norm2.eval()
    return model(x).square().sum()


def call_copies(model, x):
    outputs = model(x)
    for model_copy in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        model_copy(2 * x + 1)
    return outputs.square().sum()


@pytest.mark.parametrize(
    "compute_loss",
    [call_twice, use_input_gradient, use_running_statistics, freeze_one_norm, call_copies],
)
def test_unusual_losses_get_correct_gradients(compute_loss):
    gradients = []
    for model in create_resnet_pair(8):
        for image_count in (3, 3, 2):
            compute_loss(model, create_inputs(image_count).to(model[0].weight.dtype)).backward()
        gradients.append({name: weight.grad for name, weight in model.named_parameters()})
    assert_norms_close(*gradients, 1e-3)


def test_steps_reuse_workspaces_and_nan_does_not_affect_later_steps():
    model, _ = create_resnet_pair(8)
    expected_values, expected_gradients = run_forward_backward(model, create_inputs(3))
    model.zero_grad()
    assert run_forward_backward(model, create_inputs(3) * torch.nan)[0]["outputs"].isnan().all()
    model.zero_grad()
    values, gradients = run_forward_backward(model, create_inputs(3))
    assert torch.equal(values["outputs"], expected_values["outputs"])
    torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=0)
    assert [len(workspaces) for workspaces in model._free_workspaces.values()] == [1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"schedule": {"shape": "cosine", "warmup": 0.2}, "weight_decay": 0.05, "flip": True},
        {"schedule": PER_EPOCH_SCHEDULE, "initial": "pytorch", "statistics_images": None},
        {"restart_optimizer": True, "last_batch": "keep", "measure": "after_epoch"},
    ],
    ids=["cosine", "plateau", "restarts"],
)
@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_both_backends_give_the_same_curve(name, options):
    data = create_image_data(train=14, size=9, channels=3)
    compiled, reference = (
        train_run(create_small_run(name, batch_size=6, kernels=kernels, **options), data)
        for kernels in (True, False)
    )
    assert (compiled["device"], reference["device"]) == ("cpu kernel", "cpu")
    for actual, expected in zip(compiled["curve"], reference["curve"], strict=True):
        assert actual == pytest.approx(expected, rel=1e-3)


def test_trainer_exports_the_state_dict_of_the_pytorch_model():
    run = create_small_run(batch_size=8, kernels=False)
    data = create_image_data(train=300, channels=3)
    problem = run.build_problem(data)
    batches = problem.draw_augmentations(np.arange(16).reshape(2, 8), problem.stream())
    compiled = problem.trainer(run.config, run.hyperparameters, data)
    reference = create_torch_trainer(run, data)
    for trainer in (compiled, reference):
        trainer.train(batches, 0, None)
        trainer.evaluate([])
    actual, expected = (
        {name: tensor for name, tensor in trainer.weights().items() if tensor.ndim}
        for trainer in (compiled, reference)
    )
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)
    assert compiled.weights().keys() == reference.weights().keys()
    with pytest.raises(ValueError, match="9 images is larger than the 8"):
        compiled.train(problem.draw_augmentations(np.arange(9)[None], problem.stream()), 0, None)


def test_heavy_ball_test_error_on_digits_uses_recomputed_statistics():
    """Running averages lag at ten steps per epoch, and would give an error above 20%."""
    arguments = {"source": "digits", "train_images": 1500, "test_images": 500, "padding": 1}
    options = {"epochs": 6, "batch_size": 128, "statistics_images": 256}
    run = create_small_run("hb", {"lr": 0.27, "momentum": 0.5}, **arguments, **options)
    data = DataJob(problem=run.config.problem, seed=0).prepare()
    splits_12x12 = {
        name: (images[:, 2:-2:2, 2:-2:2], labels) for name, (images, labels) in data.splits.items()
    }
    curve = train_run(run, Data(splits_12x12, data.attributes))["curve"]
    assert np.mean([row["test_error"] for row in curve[-4:]]) == pytest.approx(0.09, abs=0.03)


@pytest.mark.parametrize("statistics_images", [4, None])
def test_very_deep_network_is_finite_before_its_first_step(statistics_images):
    run = create_small_run(depth=1202, epochs=0, statistics_images=statistics_images)
    assert not train_run(run, create_image_data(train=4))["diverged"]


@pytest.mark.parametrize(
    ("options", "has_compiled_layers"),
    [
        ({"clip": 1}, True),
        (
            {
                "optimizer": OptimizerSpec(name="user", path="torch.optim.AdamW"),
                "hyperparameters": {"lr": 0.1},
            },
            True,
        ),
        ({"precision": "bf16"}, False),
        ({"threads": 4}, False),
    ],
)
def test_pytorch_trainer_uses_compiled_layers_where_supported(options, has_compiled_layers):
    run = create_small_run(**options)
    assert not run.config.compiled
    network = create_torch_trainer(run, create_image_data()).model.network
    assert isinstance(network, CompiledResNet) == has_compiled_layers


class ForwardHookResNet(ResNet):
    def loss(self, model, images, labels):
        outputs = []
        with model.network[1].register_forward_hook(lambda *args: outputs.append(args[-1])):
            return super().loss(model, images, labels) + sum(x.square().mean() for x in outputs)


class MaxPoolResNet(ResNet):
    def parameter_groups(self, model):
        model.network[-3] = torch.nn.AdaptiveMaxPool2d(1)
        return []


class LabelSmoothingResNet(ResNet):
    leaves_layers_alone = True

    def loss(self, model, images, labels):
        return cross_entropy(model(images), labels, label_smoothing=0.3)


class InvertedImageResNet(ResNet):
    def augment(self, images, labels, *draws):
        return 255 - images, labels


@pytest.mark.parametrize(
    ("subclass", "has_compiled_layers"),
    [
        (ForwardHookResNet, False),
        (MaxPoolResNet, False),
        (LabelSmoothingResNet, True),
        (InvertedImageResNet, True),
    ],
)
def test_subclass_uses_the_kernel_only_if_results_are_unchanged(subclass, has_compiled_layers):
    path, data = f"{__name__}.{subclass.__name__}", create_image_data(train=8)
    runs = [
        create_small_run(problem=path, kernels=kernels, **ARGUMENTS["resnet"])
        for kernels in (True, False)
    ]
    network = create_torch_trainer(runs[0], data).model.network
    assert isinstance(network, CompiledResNet) == has_compiled_layers
    actual, expected, base_class_row = (
        train_run(run, data)["curve"][-1] for run in (*runs, create_small_run())
    )
    assert actual == pytest.approx(expected, rel=1e-3)
    assert actual != pytest.approx(base_class_row, rel=1e-3)
    assert (ResNet.replayable, subclass.replayable) == (True, None)


def test_kernel_rejects_too_many_input_channels():
    with pytest.raises(ValueError, match="16 channels"):
        train_run(create_small_run(), create_image_data(channels=16))


def test_only_the_resnet_prefers_a_gpu_to_its_compiled_trainer(monkeypatch, tmp_path):
    assert not create_small_run(problem="autoencoder", device="auto").requirements.gpu
    run, checkpoint = create_small_run(device="auto"), Checkpoint(tmp_path / "run.epoch")
    assert run.requirements.gpu
    monkeypatch.setattr("sgdlab.training.problem_model.select_device", lambda _: "cpu")
    # The first run leaves a checkpoint, which the PyTorch trainer of the second must not load.
    for device, expected in (("cpu", "cpu kernel"), ("cuda", "cpu")):
        monkeypatch.setattr("sgdlab.training.run.select_device", lambda _, device=device: device)
        assert run.execute(create_image_data(), checkpoint)["device"] == expected
