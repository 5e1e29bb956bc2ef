"""Losses and metrics of ordinary problems, against their values over a whole split."""

import math

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional

from sgdlab.utils.errors import StudyError
from tests import cases
from tests.helpers import create_torch_trainer, get_epoch_batches, train_run
from tests.training_support import create_optimizer_spec, create_run, load_weights


def train_model(problem_class, *args, **options):
    """Return the last row of the curve, the problem, its trained model and its test split."""
    run, data = create_run(problem_class, *args, **options)
    result, problem = train_run(run, data), run.build_problem(data)
    assert not result["diverged"]
    model = problem.model(None).eval()
    model.load_state_dict(load_weights(result))
    return result["curve"][-1], problem, model, list(map(torch.tensor, data.splits["test"]))


class CountedTokens(cases.PaddedTokens):
    def count_targets(self, x, y):
        return (y != cases.IGNORE_INDEX).sum()


class SmallEvaluationBatches(cases.UnlabelledRows):
    def evaluation_batch(self, device):
        return 2


class DividedByMask(cases.UnlabelledRows):
    """A batch with no targets has NaN gradients too."""

    def loss(self, model, x, y):
        losses = functional.cross_entropy(model(x).transpose(1, 2), y, reduction="none")
        mask = y != cases.IGNORE_INDEX
        return (losses * mask).sum() / mask.sum()


class CountedRows(DividedByMask, SmallEvaluationBatches, CountedTokens):
    pass


class RandomTargets(cases.UnlabelledRows):
    def loss(self, model, x, y):
        return super().loss(model, x, y.masked_fill(torch.rand(y.shape) < 0.85, cases.IGNORE_INDEX))

    def evaluation_batch(self, device):
        return 2


class UndefinedRow(cases.Regression):
    """The loss of one row of `split` is NaN at any weights, although its data is finite."""

    def __init__(self, split):
        self.split = split

    def data(self, rng):
        splits = super().data(rng)
        splits[self.split][1][7] = -200
        return splits

    def loss(self, model, x, y):
        return functional.mse_loss(model(x), (y + 100).log())


class ExactAuc(cases.SortedClasses):
    def compute_split_metrics(self, model, batches):
        logits, labels = torch.cat([model(x) for x, _ in batches]), [y for _, y in batches]
        return {"auc_gap": 1 - roc_auc_score(torch.cat(labels), logits)}


@pytest.mark.parametrize(
    ("problem_class", "tolerance"), [(cases.PaddedTokens, 0.02), (CountedTokens, 1e-6)]
)
def test_a_padded_loss_is_the_mean_over_all_targets(problem_class, tolerance):
    row, problem, model, split = train_model(problem_class, epochs=4)
    assert row["test_loss"] == pytest.approx(problem.loss(model, *split).item(), rel=tolerance)


def test_count_targets_weights_the_training_loss():
    options = {"batch_size": 5, "last_batch": "keep", "shuffle": False, "epochs": 1}
    run, data = create_run(CountedTokens, "sgd", {"lr": 1e-30}, **options)
    trainer = create_torch_trainer(run, data)
    expected = trainer.problem.loss(trainer.model, *map(torch.tensor, data.splits["train"]))
    assert train_run(run, data)["curve"][-1]["train_loss"] == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("problem_class", "tolerance"), [(cases.SortedClasses, 0.01), (ExactAuc, 1e-7)]
)
def test_auc_does_not_depend_on_the_order_of_the_rows(problem_class, tolerance):
    row, _, model, (x, y) = train_model(problem_class, metric="auc_gap")
    expected = 1 - roc_auc_score(y, model(x).detach())
    assert row["test_auc_gap"] == pytest.approx(expected, abs=tolerance)


def test_a_nan_side_metric_is_missing_and_training_continues():
    run, data = create_run(cases.RarePositives, epochs=4)
    result = train_run(run, data)
    assert not result["diverged"]
    assert "test_precision" in result["curve"][0]
    assert {key for key in result["curve"][-1] if "_" in key} == {
        f"{split}_loss" for split in data.splits
    }


@pytest.mark.parametrize(
    "problem_class", [cases.UnlabelledRows, DividedByMask, SmallEvaluationBatches, CountedRows]
)
def test_batches_with_no_targets_train_as_in_a_plain_loop(problem_class):
    options = {"batch_size": 2, "epochs": 3}
    row, problem, model, split = train_model(problem_class, **options)
    run, data = create_run(problem_class, **options)
    expected, losses = create_torch_trainer(run, data).model, []
    optimizer = torch.optim.Adam(expected.parameters(), 0.03)
    x, y = map(torch.tensor, data.splits["train"])
    for (rows,) in np.concatenate([get_epoch_batches(run, data, epoch)[0] for epoch in (1, 2, 3)]):
        optimizer.zero_grad()
        losses.append(cases.UnlabelledRows().loss(expected, x[rows], y[rows]))
        losses[-1].backward()
        optimizer.step()
    assert any(loss.isnan() for loss in losses)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=1e-3, atol=1e-3)
    assert row["test_loss"] == pytest.approx(problem.loss(model, *split).item(), rel=0.02)


def test_a_batch_that_draws_no_targets_is_not_a_divergence():
    row, *_ = train_model(RandomTargets, batch_size=2)
    assert row["test_loss"] < 0.05


def test_a_row_with_an_undefined_loss_is_not_mistaken_for_a_batch_with_no_targets():
    assert train_run(*create_run(UndefinedRow, split="train"))["diverged"]
    row, *_ = train_model(UndefinedRow, split="test")
    assert "test_loss" not in row
    assert "validation_loss" in row


class NanGradient(cases.Regression):
    def loss(self, model, x, y):
        return super().loss(model, x, y) + (0 * model[0].bias).abs().sqrt().sum()


class SignDescent(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.grad.sign_()
        super().step()


def test_a_nan_gradient_is_a_divergence_even_if_the_optimizer_hides_it():
    assert train_run(*create_run(NanGradient, create_optimizer_spec(SignDescent)))["diverged"]


class NegativeCount(cases.Regression):
    def count_targets(self, x, y):
        return -1


def test_a_negative_target_count_is_refused():
    with pytest.raises(StudyError, match="count_targets returns -1"):
        train_run(*create_run(NegativeCount))


class SpectralNorm(cases.Regression):
    def __init__(self, parametrized):
        self.parametrized = parametrized

    def model(self, data):
        model = super().model(data)
        (nn.utils.parametrizations if self.parametrized else nn.utils).spectral_norm(model[0])
        model.register_buffer("step_count", torch.tensor(0.0))
        return model

    def loss(self, model, x, y):
        model.step_count += model.training
        return super().loss(model, x, y)


@pytest.mark.parametrize("parametrized", [True, False])
def test_spectral_normalization_is_refreshed_at_the_averaged_weights(parametrized):
    options = {"parametrized": parametrized, "epochs": 6}
    row, problem, model, split = train_model(SpectralNorm, average={"decay": 0.99}, **options)
    assert model.step_count == row["steps"]
    model.train()
    for _ in range(500):
        model(split[0][:1])
    assert row["test_loss"] == pytest.approx(problem.loss(model.eval(), *split).item(), rel=2e-3)
    assert row["train_loss"] == train_model(SpectralNorm, **options)[0]["train_loss"]


def test_spectral_normalization_is_refreshed_at_the_optimizers_average():
    optimizer = create_optimizer_spec(
        "schedulefree.AdamWScheduleFree", fixed={"betas": [0.1, 0.999]}
    )
    row, problem, model, split = train_model(SpectralNorm, optimizer, parametrized=True, epochs=6)
    model.train()
    for _ in range(500):
        model(split[0][:1])
    assert row["test_loss"] == pytest.approx(problem.loss(model.eval(), *split).item(), rel=2e-3)


class Float16Parameters(cases.Bfloat16Parameters):
    def model(self, data):
        return cases.Regression.model(self, data).half()


@pytest.mark.parametrize("problem_class", [cases.Bfloat16Parameters, Float16Parameters])
@pytest.mark.parametrize(("optimizer", "lr"), [("sgd", 1e-3), ("adam", 1e-4)])
def test_small_updates_reach_16_bit_parameters(problem_class, optimizer, lr):
    def get_loss_decrease(problem_class):
        run, data = create_run(
            problem_class, optimizer, {"lr": lr}, epochs=6, average={"last": 0.5}
        )
        first, *_, last = train_run(run, data)["curve"]
        return first["test_loss"] - last["test_loss"]

    expected = get_loss_decrease(cases.Regression)
    assert math.isclose(get_loss_decrease(problem_class), expected, rel_tol=0.03)
