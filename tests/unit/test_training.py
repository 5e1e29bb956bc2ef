"""The training options, and models with unusual layers, against plain PyTorch loops."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim import lr_scheduler

import sgdlab
from sgdlab.core.checkpoints import Checkpoint
from sgdlab.optim.spec import Fallback
from tests.helpers import (
    HYPERPARAMETERS,
    create_torch_optimizer,
    create_torch_trainer,
    get_epoch_batches,
    train_run,
)
from tests.training_support import (
    InterruptingCheckpoint,
    MinimalSGD,
    create_optimizer_spec,
    create_run,
    load_weights,
)


class Regression(sgdlab.Problem):
    def data(self, rng):
        x = rng.normal(size=(40, 4))  # float64, NumPy's default
        parts = zip(("train", "validation", "test"), np.split(x, [24, 32]), strict=True)
        return {name: (part, part[:, :2] * 3) for name, part in parts}

    def model(self, data):
        return nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.Tanh(), nn.Linear(6, 2))

    def loss(self, model, x, y):
        return mse_loss(model(x), y)


class Grouped(Regression):
    def parameter_groups(self, model):
        return [{"params": model[0].parameters(), "lr_scale": 0.1, "weight_decay": 0.7}]


class MixedLayers(sgdlab.Problem):
    """Integer inputs, dropout, BatchNorm, and weights that are frozen, unused, tied or lazy."""

    def data(self, rng):
        self.vocabulary_size = 9
        x = torch.randint(self.vocabulary_size, (48, 5))
        parts = zip(("train", "validation", "test"), x.tensor_split([32, 40]), strict=True)
        return {name: (part, part[:, 0]) for name, part in parts}

    def model(self, data):
        model = nn.ModuleDict(
            {"embedding": nn.Embedding(self.vocabulary_size, 4), "unused": nn.Linear(2, 2)}
        )
        model["frozen"] = nn.Conv1d(5, 5, 1).requires_grad_(False)
        convolution = nn.Conv1d(5, 3, 3, bias=False)  # BatchNorm would cancel a bias's gradient
        layers = nn.Flatten(), nn.BatchNorm1d(6), nn.Dropout(), nn.LazyLinear(4)
        model["body"] = nn.Sequential(convolution, *layers)
        return model

    def augment(self, x, y):
        return x.roll(int(np.random.randint(2)), 1), y

    def loss(self, model, x, y):
        features = model["body"](model["frozen"](model["embedding"](x)))
        return nn.functional.cross_entropy(features @ model["embedding"].weight.T, y)


class InputGradientLoss(Regression):
    """Its loss differentiates the model with respect to its inputs, in evaluation too."""

    def loss(self, model, x, y):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        return mse_loss(slope[:, :2], y)


class Likelihood(Regression):
    """Raises, where most losses would give NaN."""

    def loss(self, model, x, y):
        output = model(x)
        return -torch.distributions.Normal(output, output.exp()).log_prob(y).mean()


class Faulty(Regression):
    call_count = 0

    def loss(self, model, x, y):
        self.call_count += 1
        if self.call_count > 9:
            raise ValueError("an error that is unrelated to the weights")
        return super().loss(model, x, y)


class Pretrained(Regression):
    def model(self, data):
        encoder = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout()).requires_grad_(False).eval()
        encoder[0].running_mean += 0.125
        return nn.Sequential(encoder, nn.BatchNorm1d(4), nn.Linear(4, 2)).eval()


class TwoCallSGD(torch.optim.SGD):
    """SGD that draws random numbers and calls its closure twice."""

    def step(self, closure):
        closure()
        torch.rand(3)
        return super().step(closure)


class RebindingSGD(torch.optim.Optimizer):
    """SGD that replaces each weight's storage, as many published optimizers do."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    def step(self, closure):
        closure()
        for weight in self.param_groups[0]["params"]:
            weight.data = weight.data - self.param_groups[0]["lr"] * weight.grad


def create_case(problem_class, optimizer="hb", hyperparameters=None, **options):
    """Return a run with batches of 4, and its data."""
    hyperparameters = hyperparameters or HYPERPARAMETERS[optimizer]
    return create_run(problem_class, optimizer, hyperparameters, **{"batch_size": 4} | options)


def run_plain_loop(run, data, create_optimizer, get_factor=lambda step: 1, clip=None, loss=None):
    """Return the model, and its state dict after each step."""
    model, history = create_torch_trainer(run, data).model.train(), []
    optimizer = create_optimizer(model)
    scheduler = lr_scheduler.LambdaLR(optimizer, get_factor)
    x, y = (torch.tensor(array).float() for array in data.splits["train"])
    for epoch in range(1, run.epochs + 1):
        for (batch,) in get_epoch_batches(run, data, epoch)[0]:
            optimizer.zero_grad()
            (loss or Regression().loss)(model, x[batch], y[batch]).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            scheduler.step()
            history.append({name: value.clone() for name, value in model.state_dict().items()})
    return model, history


@pytest.mark.parametrize("name", HYPERPARAMETERS)
@pytest.mark.parametrize("clip", [None, 0.5])
@pytest.mark.parametrize("decay_on", ["all", "matrices"])
def test_schedule_clipping_and_decay_equal_a_plain_loop(name, clip, decay_on):
    schedule = {"shape": "cosine", "warmup": 0.25}
    run, data = create_case(
        Regression, name, schedule=schedule, clip=clip, decay_on=decay_on, weight_decay=2
    )

    def create_optimizer(model):
        groups = [
            {"params": [weight], "weight_decay": 2 * (decay_on == "all" or weight.ndim > 1)}
            for weight in model.parameters()
        ]
        return create_torch_optimizer(name, groups, run.hyperparameters)

    def get_factor(step):
        return (step + 1) / 3 if step < 3 else (1 + math.cos(math.pi * (step - 3) / 9)) / 2

    result, (_, history) = (
        train_run(run, data),
        run_plain_loop(run, data, create_optimizer, get_factor, clip),
    )
    torch.testing.assert_close(load_weights(result), history[-1])
    assert [row["steps"] for row in result["curve"]] == [0, 6, 12]
    assert result["curve"][-1]["lr"] == pytest.approx(run.hyperparameters["lr"] * get_factor(11))


@pytest.mark.parametrize(
    "optimizer", ["sgd", MinimalSGD], ids=["weight_decay argument", "L2 penalty"]
)
def test_parameter_groups_keep_their_lr_scale_under_a_schedule(optimizer):
    optimizer = optimizer if isinstance(optimizer, str) else create_optimizer_spec(optimizer)
    run, data = create_case(Grouped, optimizer, {"lr": 0.05}, schedule="linear", weight_decay=0.2)

    def create_optimizer(model):
        first = {"params": model[0].parameters(), "lr": 0.005, "weight_decay": 0.7}
        return torch.optim.SGD([first, {"params": model[1:].parameters()}], 0.05, weight_decay=0.2)

    _, history = run_plain_loop(run, data, create_optimizer, lambda step: 1 - step / 12)
    torch.testing.assert_close(load_weights(train_run(run, data)), history[-1])


@pytest.mark.parametrize(
    ("average", "coefficients"),
    [({"decay": 0.8}, 0.8 ** np.arange(11, -1, -1)), ({"last": 0.25}, np.arange(12) >= 9)],
)
def test_the_average_is_evaluated_and_kept_but_never_trained(average, coefficients):
    run, data = create_case(Regression, average=average)
    model, history = run_plain_loop(
        run, data, lambda m: torch.optim.SGD(m.parameters(), **run.hyperparameters)
    )
    coefficients = (coefficients / coefficients.sum()).tolist()
    expected = {
        k: sum(s * step[k] for s, step in zip(coefficients, history, strict=True))
        for k in history[0]
    }
    result = train_run(run, data)
    torch.testing.assert_close(load_weights(result), expected)
    model.load_state_dict(expected)
    x, y = (torch.tensor(array).float() for array in data.splits["test"])
    assert result["curve"][-1]["test_loss"] == pytest.approx(mse_loss(model(x), y).item(), rel=1e-5)


def test_muon_takes_the_matrices_and_filters_and_its_fallback_the_rest():
    assert create_optimizer_spec("torch.optim.AdamW").fallback is None
    assert create_optimizer_spec("torch.optim.Muon").fallback == Fallback()
    run, data = create_case(
        MixedLayers, create_optimizer_spec("torch.optim.Muon"), {"lr": 0.02}, weight_decay=0.1
    )
    trainer = create_torch_trainer(run, data)
    muon, adamw = trainer.optimizer.optimizers
    assert [w.shape for w in muon.param_groups[0]["params"]] == [(2, 2), (3, 15), (4, 6)]
    assert (type(adamw), adamw.param_groups[0]["lr"]) == (torch.optim.AdamW, pytest.approx(0.002))
    filters, embedding = trainer.model["body"][0].weight, trainer.model["embedding"].weight
    expected = [filters.detach().flatten(1).clone(), embedding.detach().clone()]
    trainer.train(get_epoch_batches(run, data, 1)[0][:1], 0, None)
    expected[0].grad, expected[1].grad = filters.grad.flatten(1), embedding.grad
    torch.optim.Muon(expected[:1], 0.02, weight_decay=0.1).step()
    torch.optim.AdamW(expected[1:], 0.002, weight_decay=0.1).step()
    torch.testing.assert_close([filters.flatten(1), embedding], expected)


def test_filters_follow_an_optimizer_that_replaces_their_storage():
    fallback = Fallback(**{"class": "torch.optim.SGD", "lr_scale": 1})
    rebound, plain = (
        load_weights(train_run(*create_case(MixedLayers, optimizer, {"lr": 0.1})))
        for optimizer in (create_optimizer_spec(RebindingSGD, fallback=fallback), "sgd")
    )
    torch.testing.assert_close(rebound, plain)


@pytest.mark.parametrize("optimizer", ["adam", MinimalSGD, "torch.optim.Muon", "torch.optim.LBFGS"])
def test_a_model_with_mixed_layers_trains_and_resumes_to_the_same_result(optimizer, tmp_path):
    fixed = {"max_iter": 2} if optimizer == "torch.optim.LBFGS" else {}
    optimizer = optimizer if optimizer == "adam" else create_optimizer_spec(optimizer, fixed=fixed)
    options = {"epochs": 3, "batch_size": 16, "average": {"decay": 0.5}}
    run, data = create_case(MixedLayers, optimizer, {"lr": 0.02}, **options)
    uninterrupted, checkpoint = train_run(run, data), InterruptingCheckpoint(tmp_path / "progress")
    for _ in range(2 * run.config.optimizer.resumable):  # LBFGS writes no checkpoints
        with pytest.raises(KeyboardInterrupt):
            run.execute(data, checkpoint)
    assert run.execute(data, Checkpoint(checkpoint.path))["curve"] == uninterrupted["curve"]
    assert not uninterrupted["diverged"]
    start, end = create_torch_trainer(run, data).model.state_dict(), load_weights(uninterrupted)
    unchanged = {name.partition(".")[0] for name in start if torch.equal(start[name], end[name])}
    assert unchanged == {"frozen", "unused"}


def test_every_optimizer_and_every_call_of_a_closure_sees_the_same_dropout():
    def get_final_row(optimizer, replicate=0):
        return train_run(*create_case(MixedLayers, optimizer, {"lr": 0.1}, replicate=replicate))[
            "curve"
        ][-1]

    assert get_final_row(create_optimizer_spec(TwoCallSGD)) == pytest.approx(
        get_final_row("sgd"), rel=1e-4
    )
    assert get_final_row("sgd", 1) != pytest.approx(get_final_row("sgd"), rel=1e-2)


def test_dropout_differs_from_step_to_step_even_on_the_same_batch():
    run, data = create_case(
        MixedLayers, "sgd", {"lr": 1e-30}, batch_size=32, shuffle=False, epochs=4
    )
    assert len({row["train_loss"] for row in train_run(run, data)["curve"][1:]}) == 4


def test_a_loss_may_differentiate_with_respect_to_its_inputs():
    run, data = create_case(InputGradientLoss, "sgd", measure="after_epoch")
    problem = run.build_problem(data)
    model, _ = run_plain_loop(
        run,
        data,
        lambda m: torch.optim.SGD(m.parameters(), **run.hyperparameters),
        loss=problem.loss,
    )
    expected = problem.loss(model, *(torch.tensor(array).float() for array in data.splits["train"]))
    assert train_run(run, data)["curve"][-1]["train_loss"] == pytest.approx(
        expected.item(), rel=1e-5
    )


@pytest.mark.parametrize("batch_size", [4, 24], ids=["in a step", "in the evaluation"])
def test_a_loss_that_raises_at_very_large_weights_has_diverged(batch_size):
    assert train_run(*create_case(Likelihood, "sgd", {"lr": 1e4}, batch_size=batch_size))[
        "diverged"
    ]
    assert not train_run(*create_case(Likelihood, "sgd", {"lr": 1e-3}, batch_size=batch_size))[
        "diverged"
    ]


def test_any_other_error_is_raised():
    with pytest.raises(ValueError, match="unrelated to the weights"):
        train_run(*create_case(Faulty))


def test_a_module_that_is_frozen_in_evaluation_mode_keeps_its_statistics():
    run, data = create_case(Pretrained)
    weights = load_weights(train_run(run, data))
    assert weights["0.0.running_mean"].tolist() == [0.125] * 4
    expected = (torch.tensor(data.splits["train"][0]).mean(0) - 0.125) / math.sqrt(1 + 1e-5)
    torch.testing.assert_close(weights["1.running_mean"], expected.float())
