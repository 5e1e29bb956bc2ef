"""The planner's checks that depend on how a user's problem trains."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch

from sgdlab.core.problem import Problem
from sgdlab.core.run_config import RunConfig
from sgdlab.data.prepared import Data
from sgdlab.optim.built_in import create_built_in_spec
from sgdlab.training.compute_context import configure_compute_context
from sgdlab.training.problem_probe import create_probe_trainer
from sgdlab.training.torch_trainer import TorchTrainer
from sgdlab.utils.errors import StudyError

# Adam fits this many rows, at a learning rate that grows until it suits the model.
FIT_ROW_COUNT = 128
FIT_LEARNING_RATES = np.geomspace(1e-4, 0.3, 60).reshape(-1, 4)  # [evaluation, step]
# A metric follows a trend if its net change is this fraction of the sum of its absolute changes.
TREND_FRACTION = 0.6


def uses_weight_decay(config: RunConfig, data: Data) -> bool:
    """Return whether any parameter of the model for `data` takes the weight decay of `config`.

    A parameter group with a fixed weight decay does not.
    """
    has_groups = type(config.problem.build()).parameter_groups is not Problem.parameter_groups
    if not has_groups and config.decay_on == "all":
        return True
    with _open_adam_trainer(config, data) as trainer:
        return trainer.optimizer.uses_weight_decay


def require_decreasing_metrics(config: RunConfig, data: Data, metric_names: list[str]) -> None:
    """Raise a StudyError if one of `metric_names` rises while `config` fits a sample of `data`."""
    if not (names := [name for name in metric_names if not re.search("error|loss", name)]):
        return
    history = _fit_sample(config, data)
    for name in names:
        values = [row[name] for row in history if math.isfinite(row.get(name, math.nan))]
        changes = np.diff(values)
        if (changes > 0).sum() > 1 and changes.sum() > TREND_FRACTION * np.abs(changes).sum():
            raise StudyError(
                f"{name} would be minimised, but it rises from {values[0]:.3g} to {values[-1]:.3g} "
                f"as the loss falls. If higher is better, add maximize: [{name}] to the entry; if "
                "lower is better, add maximize: []"
            )


@contextmanager
def _open_adam_trainer(config: RunConfig, data: Data) -> Iterator[TorchTrainer]:
    adam = create_built_in_spec("adam")
    changes = {"optimizer": adam, "weight_decay": 0, "average": None, "kernels": False}
    config = config.model_copy(update=changes).use_local_device()
    with configure_compute_context(config):
        yield create_probe_trainer(config, {"lr": 1}, data)


def _fit_sample(config: RunConfig, data: Data) -> list[dict[str, float]]:
    """Train on a sample of rows, and return their metrics at each new minimum of their loss."""
    with _open_adam_trainer(config, data) as trainer:
        rng = trainer.problem.stream("direction")
        rows = rng.choice(data.sizes["train"], min(data.sizes["train"], FIT_ROW_COUNT), False)

        def evaluate_rows() -> dict[str, float]:
            metrics = trainer.compute_mean_metrics("train", torch.from_numpy(rows))
            with suppress(ValueError, ZeroDivisionError):  # the sample may lack a rare class
                metrics |= trainer.compute_split_metrics("train", torch.from_numpy(rows))
            return metrics

        history = [evaluate_rows()]
        for index, rates in enumerate(FIT_LEARNING_RATES):
            indices = np.stack([rng.permutation(rows)[: config.batch_size] for _ in rates])
            batches = trainer.problem.draw_augmentations(indices, rng)
            if not math.isfinite(trainer.train(batches, index * len(rates), rates.tolist())):
                break
            try:
                metrics = evaluate_rows()
            except (ValueError, RuntimeError):  # the learning rate has become too high
                break
            if metrics["loss"] < history[-1]["loss"]:
                history.append(metrics)
            if len(history) > 3 and 0 < history[-1]["loss"] < history[0]["loss"] / 2:
                break
        return history
