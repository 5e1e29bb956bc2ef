"""Comparisons of the kernels with PyTorch, which tests also run for other processors."""

import copy

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from sgdlab.data.prepared import Data
from sgdlab.problems.autoencoder.kernels.trainer import AutoencoderTrainer
from sgdlab.problems.autoencoder.weights import initialize_sparse
from sgdlab.problems.resnet.kernels.cpu_network import CompiledResNet
from sgdlab.problems.resnet.model import build_preresnet, find_norm_layers
from sgdlab.training.torch_trainer import TorchTrainer


def assert_autoencoder_equals_pytorch(run, pixel_count, density, step_count=12, scheduled=False):
    """Train both trainers of `run` on images in which a fraction `density` of pixels is nonzero."""
    rng = np.random.default_rng(pixel_count)
    images = rng.integers(256, size=(20, pixel_count), dtype=np.uint8)
    # Runs of zero pixels, as in digits, make the kernel defer the updates of whole blocks.
    images *= np.repeat(rng.random((20, pixel_count)) < density, 6, axis=1)[:, :pixel_count]
    data = Data({"train": (images,)})
    problem = run.build_problem(data)
    matrices = [
        matrix / 2 + rng.normal(0, 0.05, matrix.shape).astype(np.float32)
        for matrix in initialize_sparse(pixel_count, problem.widths, rng)
    ]
    problem._initialize_matrices = lambda _: matrices
    compiled = AutoencoderTrainer(matrices, run.config, run.hyperparameters, data, True)
    reference = TorchTrainer(problem, run.config, run.hyperparameters, data)
    test_images = rng.integers(256, size=(13, pixel_count), dtype=np.uint8)

    def compute_outputs():
        expected = reference.model(torch.tensor(test_images) / 255).detach().numpy()
        return compiled._network.reconstruct(test_images), expected

    actual, initial = compute_outputs()
    np.testing.assert_allclose(actual, initial, atol=2e-6)
    for _ in range(2):
        batches = rng.integers(20, size=(step_count, 1, run.config.batch_size))
        lr = run.hyperparameters["lr"]
        learning_rates = list(lr * rng.uniform(0.1, 1.5, step_count)) if scheduled else None
        loss = reference.train(batches, 0, learning_rates)
        assert compiled.train(batches, 0, learning_rates) == pytest.approx(loss, rel=1e-3)
    actual, expected = compute_outputs()
    max_change = np.abs(expected - initial).max()
    assert max_change > 1e-4
    np.testing.assert_allclose(actual, expected, atol=2e-6 + 1e-3 * max_change)
    if run.config.optimizer.linear:  # Adam amplifies the rounding error of a tiny gradient
        torch.testing.assert_close(compiled.weights(), reference.weights(), atol=2e-5, rtol=1e-4)


def create_resnet_pair(depth, channel_count=3, smooth=False):
    """Return a `CompiledResNet`, and the same network on PyTorch's layers in float64.

    If `smooth`, no ReLU has an input near 0, where rounding errors change the gradient.
    """
    torch.manual_seed(depth)
    model = build_preresnet(depth, channel_count, 5, np.random.default_rng(0))
    for norm in find_norm_layers(model):
        norm.weight.data.uniform_(0.5, 1.5).mul_(torch.randn(norm.num_features).sign())
        norm.bias.data.normal_(0, 0.3)
        if smooth:
            norm.bias.data.sign_().mul_(12)
    return CompiledResNet(*copy.deepcopy(model)), model.double()


def create_inputs(image_count, channel_count=3, height=8, width=8):
    generator = torch.manual_seed(image_count)
    return torch.randn(image_count, channel_count, height, width, generator=generator)


def run_forward_backward(model, x):
    """Return the outputs and running statistics of `model` on `x`, and its gradients, by name."""
    x = x.to(model[0].weight.dtype)
    outputs = model.train()(x)
    cross_entropy(outputs, torch.arange(len(x)) % 5).backward()
    with torch.no_grad():
        eval_outputs = model.eval()(x)
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    statistics = {name: buffer for name, buffer in model.named_buffers() if buffer.ndim}
    return {"outputs": outputs.detach(), "eval_outputs": eval_outputs, **statistics}, gradients


def assert_norms_close(actual, expected, tolerance):
    """Assert that each tensor in `actual` is within a relative `tolerance` of `expected`'s."""
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= tolerance * tensor.norm() + 1e-6, name


@torch.no_grad()
def compute_relu_margin(model, x):
    """Return the smallest absolute input of any ReLU when `model` trains on `x` in float64."""
    model, margins = copy.deepcopy(model).double().train(), []

    def record_margin(norm, inputs):
        margins.append(torch.nn.BatchNorm2d.forward(norm, *inputs).abs().min())

    for norm in find_norm_layers(model):
        norm.register_forward_pre_hook(record_margin)
    model(x.double())
    return min(margins)


def compare_resnet_with_float64(depth, *shape):
    """Assert equal results on inputs of `shape`. Return whether gradients could be compared."""
    compiled, reference = create_resnet_pair(depth, shape[1])
    values, gradients = run_forward_backward(compiled, create_inputs(*shape))
    expected_values, expected_gradients = run_forward_backward(reference, create_inputs(*shape))
    assert compiled._free_workspaces, "PyTorch's layers ran instead of the kernel"
    assert_norms_close(values, expected_values, 5e-5)
    # If rounding changes the sign of a ReLU's input, a gradient gains or loses a whole term.
    if is_comparable := compute_relu_margin(reference, create_inputs(*shape)) > 3e-5:
        assert_norms_close(gradients, expected_gradients, 5e-4)
    return is_comparable
