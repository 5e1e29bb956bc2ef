"""Small problems whose models, losses and data are ordinary, but are edge cases for a trainer."""

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import sgdlab

IGNORE_INDEX = -100


def create_splits(sample_split):
    rng = np.random.default_rng(1)
    return {name: sample_split(rng) for name in ("train", "validation", "test")}


class Regression(sgdlab.Problem):
    """The control for its subclasses."""

    def data(self, rng):
        def sample_split(rng):
            x = rng.normal(size=(512, 8)).astype(np.float32)
            return x, np.sin(x[:, :1]) + x[:, 1:2] * x[:, 2:3]

        return create_splits(sample_split)

    def model(self, data):
        return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))

    def loss(self, model, x, y):
        return functional.mse_loss(model(x), y)


class StridedParameter(Regression):
    """The first weight is a non-contiguous slice unless `contiguous` is true."""

    def __init__(self, contiguous=False):
        self.contiguous = contiguous

    def model(self, data):
        model = super().model(data)
        weight = (0.3 * torch.randn(32, 16))[:, :8]
        model[0].weight = nn.Parameter(weight.contiguous() if self.contiguous else weight)
        return model


class SkippedBranch(Regression):
    """One layer receives its first gradient after the first step, as with stochastic depth."""

    def model(self, data):
        return nn.ModuleList([super().model(data), nn.Linear(8, 1)])

    def loss(self, model, x, y):
        output = model[0](x)
        if x[0, 0] > 1:
            output = output + model[1](x)
        return functional.mse_loss(output, y)


class FixedDecayGroups(Regression):
    """Every parameter has a fixed weight decay, so a tuned value has no effect."""

    def parameter_groups(self, model):
        return [
            {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
            {"params": [p for p in model.parameters() if p.ndim < 2], "weight_decay": 0.0},
        ]


class OverlappingGroups(Regression):
    """One parameter is in two groups, as a tied embedding often is."""

    def parameter_groups(self, model):
        return [{"params": [model[0].weight], "weight_decay": decay} for decay in (0.0, 0.1)]


class ScaledHead(Regression):
    def parameter_groups(self, model):
        return [{"params": model[2].parameters(), "lr_scale": 0.01}]


class Bfloat16Parameters(Regression):
    """Small updates round to zero in bfloat16."""

    def model(self, data):
        return super().model(data).bfloat16()

    def loss(self, model, x, y):
        return functional.mse_loss(model(x.to(model[0].weight.dtype)).float(), y)


class PaddedTokens(sgdlab.Problem):
    """A token-averaged loss on rows stored by length: 3 noisy targets, then 32 clean ones."""

    def data(self, rng):
        def sample_rows(rng, length, noise):
            x = rng.integers(16, size=(256, 32))
            y = np.where(rng.random(x.shape) < noise, rng.integers(16, size=x.shape), 15 - x)
            y[:, length:] = IGNORE_INDEX
            return x, y

        def sample_split(rng):
            parts = zip(sample_rows(rng, 3, 0.7), sample_rows(rng, 32, 0.1), strict=True)
            return tuple(np.concatenate(part) for part in parts)

        return create_splits(sample_split)

    def model(self, data):
        return nn.Sequential(nn.Embedding(16, 16), nn.Linear(16, 16))

    def loss(self, model, x, y):
        return functional.cross_entropy(model(x).flatten(0, 1), y.flatten())


class UnlabelledRows(PaddedTokens):
    """A tenth of the rows have no target, so some batches of 2 have a NaN loss."""

    def data(self, rng):
        def sample_split(rng):
            x = rng.integers(16, size=(256, 8))
            return x, np.where(rng.random((256, 1)) < 0.1, IGNORE_INDEX, 15 - x)

        return create_splits(sample_split)


class SortedClasses(sgdlab.Problem):
    """A binary table sorted by class, with the metric that `metric` names."""

    def __init__(self, metric):
        self.metric = metric

    def data(self, rng):
        def sample_split(rng):
            y = (np.arange(640) >= 448).astype(np.float32)
            return (rng.normal(size=(640, 8)) + 0.5 * y[:, None]).astype(np.float32), y

        return create_splits(sample_split)

    def model(self, data):
        return nn.Sequential(nn.Linear(8, 1), nn.Flatten(0))

    def loss(self, model, x, y):
        return functional.binary_cross_entropy_with_logits(model(x), y)

    def metrics(self, model, x, y):
        logits = model(x)
        ordered_pairs = logits[y == 1][:, None] > logits[y == 0]
        values = {
            "auc_gap": 1 - ordered_pairs.sum() / max(1, ordered_pairs.numel()),
            "top1": ((logits > 0) == y).float().mean(),
        }
        return {self.metric: values[self.metric]}


class RarePositives(SortedClasses):
    """`precision` becomes NaN once the model predicts no positive in an evaluation batch."""

    def __init__(self):
        super().__init__("precision")

    def data(self, rng):
        def sample_split(rng):
            y = (rng.random(1024) < 0.03).astype(np.float32)
            return rng.normal(size=(1024, 8)) + 0.7 * y[:, None], y

        return create_splits(sample_split)

    def metrics(self, model, x, y):
        return {"precision": y[model(x) > 0].mean()}


class ScaledRateSGD(torch.optim.SGD):
    """Its constructor changes `lr`, as optimizers with layer-wise rates do."""

    def __init__(self, params, lr, scale):
        super().__init__(params, lr * scale)
