"""The autoencoder, and its kernel against PyTorch."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sgdlab.kernels.vectors import LANES
from sgdlab.optim.built_in import create_built_in_spec
from sgdlab.optim.coefficients import sgd
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.problems.autoencoder.kernels.network import CompiledAutoencoder
from sgdlab.problems.autoencoder.kernels.trainer import compute_mean_loss
from sgdlab.problems.autoencoder.model import build_autoencoder
from sgdlab.problems.autoencoder.weights import initialize_sparse
from tests.helpers import HYPERPARAMETERS, create_image_data, create_small_run, train_run
from tests.kernel_support import assert_autoencoder_equals_pytorch

create_run = partial(create_small_run, problem="autoencoder")


@pytest.mark.parametrize("name", HYPERPARAMETERS)
@settings(max_examples=15)
@given(
    pixel_count=st.integers(3, 70),
    widths=st.lists(st.sampled_from([1, 3, 4, 15, 31, 32, 33, 64]), min_size=1, max_size=3),
    batch_size=st.sampled_from([1, 2, 3, 4, 5, 8, 11, 33]),
    density=st.sampled_from([0.1, 0.4, 1]),
    decay=st.sampled_from([0, 0.3]),
    scheduled=st.booleans(),
)
def test_kernel_equals_pytorch(name, pixel_count, widths, batch_size, density, decay, scheduled):
    run = create_run(name, widths=widths, batch_size=batch_size, weight_decay=decay)
    assert_autoencoder_equals_pytorch(run, pixel_count, density, scheduled=scheduled)


@pytest.mark.parametrize("widths", [[500, 250, 30], [1000, 500, 250, 30]])
def test_kernel_equals_pytorch_at_published_widths(widths):
    run = create_run("asgd", widths=widths, batch_size=8)
    assert_autoencoder_equals_pytorch(run, 784, 0.2, step_count=4)


@pytest.mark.parametrize("name", ["hb", "nag"])
def test_zero_momentum_is_bitwise_equal_to_sgd(name):
    data, options = create_image_data("autoencoder"), {"schedule": "linear", "weight_decay": 0.1}
    expected = train_run(create_run("sgd", {"lr": 0.05}, **options), data)
    actual = train_run(create_run(name, {"lr": 0.05, "momentum": 0}, **options), data)
    assert actual["curve"] == expected["curve"]


def test_kernel_uses_user_coefficients_and_adam_hyperparameters():
    qhm = OptimizerSpec(name="qhm", path="own_optimizers.qhm.QHM", linear=True)
    qhm_run = create_run(qhm, {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}, batch_size=1)
    assert_autoencoder_equals_pytorch(qhm_run, 50, 0.2, scheduled=True)
    adam = create_built_in_spec("adam", betas=[0.5, 0.9], eps=1e-3)
    assert_autoencoder_equals_pytorch(create_run(adam, {"lr": 0.01}), 50, 0.2)
    adamw_run = create_run("adamw", {"lr": 0.01, "weight_decay": 3})
    assert_autoencoder_equals_pytorch(adamw_run, 50, 0.2, scheduled=True)


@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_micro_batches_equal_pytorch(name):
    run = create_run(name, widths=[33, 4], batch_size=301, weight_decay=0.3)
    assert_autoencoder_equals_pytorch(run, 50, 0.1, step_count=5, scheduled=True)


def test_kernel_sigmoid_is_accurate_for_all_inputs():
    x = np.concatenate([np.linspace(-80, 80, 4001), [-1e30, -200, 200, 1e30]]).astype(np.float32)
    matrices = [np.zeros((len(x) + 1, 1), np.float32), np.stack([0 * x, x])]
    image = np.zeros((1, len(x)), np.uint8)
    network = CompiledAutoencoder(matrices, sgd(1), image)
    expected = torch.tensor(x).double().sigmoid()
    np.testing.assert_allclose(network.reconstruct(image)[0], expected, rtol=4e-7, atol=2e-35)


def test_architecture_and_initialization_match_the_publication():
    matrices = initialize_sparse(784, [500, 250, 30], np.random.default_rng(0))
    layers = [getattr(layer, "out_features", "σ") for layer in build_autoencoder(matrices)]
    assert layers == [500, "σ", 250, "σ", 30, 250, "σ", 500, "σ", 784, "σ"]
    for matrix in matrices:
        assert set(np.count_nonzero(matrix, axis=0)) == {15}
        assert not matrix[-1].any()
        assert matrix[matrix != 0].std() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("batch_size", [1, 7, 32, 1000])
def test_loss_is_independent_of_the_evaluation_batch_size(batch_size):
    images = create_image_data().splits["train"][0]
    matrices = initialize_sparse(64, [9], np.random.default_rng(0))
    pixels = torch.tensor(images).flatten(1) / 255
    expected = ((build_autoencoder(matrices)(pixels) - pixels) ** 2).sum(1).mean().item()
    network = CompiledAutoencoder(matrices, sgd(1), images)
    actual = compute_mean_loss(network.reconstruct, images, batch_size)
    assert actual == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schedule": {"shape": "cosine", "warmup": 0.2}, "weight_decay": 0.05},
        {"schedule": {"every": 1, "watch": "train_loss", "min_fall": 0.9, "divide_by": 3}},
        {"restart_optimizer": True},
    ],
    ids=["constant", "cosine", "plateau", "restarts"],
)
@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_both_backends_give_the_same_curve(name, options):
    data = create_image_data("autoencoder")
    compiled, reference = (
        train_run(create_run(name, epochs=3, kernels=kernels, **options), data)
        for kernels in (True, False)
    )
    assert (compiled["device"], reference["device"]) == ("cpu kernel", "cpu")
    for actual, expected in zip(compiled["curve"], reference["curve"], strict=True):
        assert actual == pytest.approx(expected, rel=1e-4)
    assert compiled["samples"]["originals"] == reference["samples"]["originals"]


@pytest.mark.parametrize(
    "options",
    [{"clip": 1}, {"average": {"decay": 0.9}}, {"decay_on": "matrices"}, {"precision": "bf16"}],
)
def test_unsupported_options_select_pytorch(options):
    assert create_run().config.compiled
    assert not create_run(**options).config.compiled


@pytest.mark.parametrize("kernels", [True, False])
def test_diverged_run_stops_early(kernels):
    run = create_run("sgd", {"lr": 1e39}, epochs=50, kernels=kernels)
    result = train_run(run, create_image_data("autoencoder"))
    assert result["diverged"]
    assert len(result["curve"]) == 1


@pytest.fixture
def network():
    matrices = initialize_sparse(4, [2], np.random.default_rng(0))
    return CompiledAutoencoder(matrices, sgd(1), np.zeros((3, 4), np.uint8))


@pytest.mark.parametrize("index", [-1, 3])
def test_kernel_rejects_an_index_out_of_range(network, index):
    with pytest.raises(IndexError, match="there are 3 images"):
        network.train(np.array([[index]]))


def test_kernel_rejects_a_state_with_another_vector_width(network):
    with pytest.raises(ValueError, match=f"4 SIMD lanes, not {LANES}"):
        network.restore(bytes([4]) + network.dump()[1:])
