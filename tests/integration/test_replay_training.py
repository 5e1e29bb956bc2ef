"""The authors' protocol, for the two networks, against plain PyTorch loops."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss

from sgdlab.problems.autoencoder.model import build_autoencoder
from sgdlab.problems.autoencoder.weights import initialize_uniform
from sgdlab.problems.resnet.model import build_preresnet
from sgdlab.training.torch_trainer import TorchTrainer
from tests.helpers import (
    HYPERPARAMETERS,
    PER_EPOCH_SCHEDULE,
    create_image_data,
    create_small_run,
    create_torch_optimizer,
    get_epoch_batches,
    simulate_graph_capture,
    train_run,
)
from tests.resnet_support import compute_reference_inputs


@pytest.mark.parametrize("kernels", [True, False], ids=["kernel", "torch"])
@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_the_autoencoder_equals_a_plain_loop(name, kernels):
    protocol = {"initial": "pytorch", "shuffle": False, "last_batch": "keep"}
    run = create_small_run(
        name, None, "autoencoder", 3, measure="during_epoch", kernels=kernels, **protocol
    )
    data = create_image_data("autoencoder", 14, size=7)
    model = build_autoencoder(
        initialize_uniform(49, [12, 5], run.build_problem(data).stream("weights"))
    )
    optimizer = create_torch_optimizer(
        name, model.parameters(), run.hyperparameters | {"weight_decay": 0}
    )
    for row in train_run(run, data)["curve"][1:]:
        losses = []
        for pixels in (torch.tensor(data.splits["train"][0]).flatten(1) / 255).split(4):
            optimizer.zero_grad()
            loss = mse_loss(model(pixels), pixels, reduction="sum") / len(pixels)
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert row["train_loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "replayed"])
@pytest.mark.parametrize("name", HYPERPARAMETERS)
def test_the_resnet_equals_a_plain_loop(name, graphs, monkeypatch):
    if graphs:
        restart = TorchTrainer.restart_optimizer

        def restart_with_graphs(trainer):
            restart(trainer)
            simulate_graph_capture(trainer)

        monkeypatch.setattr(TorchTrainer, "restart_optimizer", restart_with_graphs)
    protocol = {"initial": "pytorch", "last_batch": "keep", "restart_optimizer": True}
    protocol |= {"statistics_images": None, "schedule": PER_EPOCH_SCHEDULE, "kernels": not graphs}
    run = create_small_run(name, epochs=3, batch_size=8, **protocol)
    # On smaller images some gradients are exactly 0, where Adam magnifies the kernel's rounding.
    data = create_image_data(train=21, size=12, channels=3)
    images, labels = data.splits["train"]
    model = build_preresnet(8, 3, 3, run.build_problem(data).stream("weights"), initial="pytorch")
    mean, deviation = images.mean((0, 1, 2)), images.std((0, 1, 2))
    test_inputs = torch.tensor((data.splits["test"][0] - mean) / deviation).permute(0, 3, 1, 2)
    for row in train_run(run, data)["curve"][1:]:
        hyperparameters = {key: row.get(key, value) for key, value in run.hyperparameters.items()}
        optimizer = create_torch_optimizer(name, model.train().parameters(), hyperparameters)
        losses = []
        for group in get_epoch_batches(run, data, row["epoch"]):
            for batch in group:
                optimizer.zero_grad()
                logits = model(compute_reference_inputs(images, batch, 2))
                loss = cross_entropy(logits, torch.tensor(labels[batch[0]]))
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
        assert len(losses) == 3
        assert row["train_loss"] == pytest.approx(np.mean(losses), rel=1e-3)
        loss = cross_entropy(
            model.eval()(test_inputs.float()), torch.tensor(data.splits["test"][1])
        )
        assert row["test_loss"] == pytest.approx(loss.item(), rel=1e-3)
