"""Optimizers, checkpoints and runs that several test modules use."""

import base64
import io

import torch

from sgdlab.api.subsampling import DataJob
from sgdlab.core.checkpoints import Checkpoint
from sgdlab.core.tasks import ATTACHMENT_KEY
from sgdlab.optim.probe import probe_optimizer
from sgdlab.optim.spec import OptimizerSpec
from tests.helpers import create_small_run


class MinimalSGD(torch.optim.Optimizer):
    """SGD that has no weight decay and no closure, and fails on a missing gradient."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad


class InterruptingCheckpoint(Checkpoint):
    """Interrupts the run after each save."""

    def save(self, record, state=b""):
        super().save(record, state)
        raise KeyboardInterrupt


def get_import_path(class_or_path):
    if isinstance(class_or_path, str):
        return class_or_path
    return f"{class_or_path.__module__}.{class_or_path.__name__}"


def create_optimizer_spec(class_or_path, **fields):
    """Return the probed spec of a user's optimizer, with further `fields`."""
    spec = OptimizerSpec(name="own", path=get_import_path(class_or_path), **fields)
    return probe_optimizer(spec, {"lr": 0.01})


def create_run(problem_class, optimizer="adam", hyperparameters=None, **options):
    """Return a run of `problem_class` that keeps its weights, and the run's data."""
    options = {"batch_size": 32, "keep_weights": True} | options
    path = get_import_path(problem_class)
    run = create_small_run(optimizer, hyperparameters or {"lr": 0.03}, path, **options)
    return run, DataJob(problem=run.config.problem, seed=0).prepare()


def load_weights(result):
    """Return the state dict that is attached to a run's `result`."""
    return torch.load(io.BytesIO(base64.b64decode(result[ATTACHMENT_KEY])))
