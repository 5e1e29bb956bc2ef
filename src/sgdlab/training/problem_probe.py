"""Builds, evaluates and briefly trains a user's problem, so that planning reveals its errors."""

import gc
import json
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from sgdlab.core.problem import ProblemMetadata
from sgdlab.core.run_config import RunConfig
from sgdlab.data.prepared import Data, Split, iterate_row_chunks
from sgdlab.optim.grids import Hyperparameters
from sgdlab.training.compute_context import configure_compute_context
from sgdlab.training.torch_trainer import TorchTrainer
from sgdlab.utils.errors import StudyError, raises_exception
from sgdlab.utils.global_state import isolate_global_state
from sgdlab.utils.stopwatch import stopwatch

TIMED_STEP_COUNT = 3
MAX_PROBE_BATCHES = 64  # evaluated in the search for a batch with targets
MAX_EXAMPLE_ROWS = 16  # of each array, whose NaN is checked for its effect on the loss


class ProbeResult(NamedTuple):
    """A problem's `metadata`, and the `parameter_count` of its model."""

    metadata: ProblemMetadata
    parameter_count: int


def create_probe_trainer(
    config: RunConfig, hyperparameters: Hyperparameters, data: Data
) -> TorchTrainer:
    """Return a trainer for `config`, `hyperparameters` and `data`, with streams that no run has."""
    problem = config.problem.build(config.seed, "probe", data=data)
    return TorchTrainer(problem, config, hyperparameters, data)


def probe_problem(config: RunConfig, hyperparameters: Hyperparameters, data: Data) -> ProbeResult:
    """Build a trainer for `config` and `hyperparameters`, and evaluate a batch of each split.

    Return what that shows of the problem on `data`. Raise a StudyError if the model is
    nondeterministic, a loss is not finite, or the samples are not JSON-serializable.
    """
    config = config.use_local_device()
    with configure_compute_context(config):
        with isolate_global_state():
            trainer = create_probe_trainer(config, hyperparameters, data)
            first_parameters = list(trainer.model.parameters())
        del trainer
        gc.collect(1)  # frees its copy of the data
        with isolate_global_state():
            trainer = create_probe_trainer(config, hyperparameters, data)
            parameters = list(trainer.model.parameters())
            if not all(map(torch.equal, parameters, first_parameters)):
                raise StudyError(
                    "model is nondeterministic: two calls with the same seed returned different "
                    "parameters, so optimizers would start from different points. Draw them from "
                    "torch, which is seeded, or from self.stream(...)"
                )
            metrics: dict[str, float] = {}
            for name, split in data.splits.items():
                metrics |= _probe_split(trainer, name, split, config.batch_size)
            smallest_split = min(data.sizes.keys() - {"train"}, key=lambda n: (data.sizes[n], n))
            metrics |= trainer.compute_split_metrics(smallest_split)
            samples = trainer.samples()
    if raises_exception(lambda: json.dumps(samples, allow_nan=False)):
        raise StudyError(
            "samples returns a value that is not JSON-serializable; use .tolist() on tensors"
        )
    parameter_count = sum(parameter.numel() for parameter in parameters)
    return ProbeResult(ProblemMetadata(data.sizes, tuple(metrics)), parameter_count)


def measure_step_seconds(config: RunConfig, hyperparameters: Hyperparameters, data: Data) -> float:
    """Return the shortest of a few steps of `config` at `hyperparameters`, on random `data`."""
    config, row_count = config.use_local_device(), data.sizes["train"]
    with configure_compute_context(config), isolate_global_state():
        trainer = create_probe_trainer(config, hyperparameters, data)
        problem, rng = trainer.problem, np.random.default_rng(0)
        indices = rng.choice(row_count, (1, min(config.batch_size, row_count)), replace=False)
        batches = problem.draw_augmentations(indices, problem.stream("augmentation"))
        durations = []
        for step in range(TIMED_STEP_COUNT):
            start = stopwatch.now()
            trainer.train(batches, step, None)
            durations.append(stopwatch.now() - start)
    return min(durations)


def _probe_split(
    trainer: TorchTrainer, name: str, split: Split, batch_size: int
) -> dict[str, float]:
    """Return the metrics of a batch with targets, and refuse rows that make its loss non-finite.

    Such rows would be mistaken for divergence. A NaN that the loss masks is harmless.
    """

    def evaluate_rows(rows: Any) -> dict[str, float]:
        return trainer.compute_mean_metrics(name, torch.from_numpy(rows))

    def create_error(loss: float, rows: list[int]) -> StudyError:
        hint = f"; sample {rows[0]} holds NaN or infinity" if rows else ""
        return StudyError(f"the untrained model's loss on {name} is {loss}{hint}")

    is_non_finite, example_rows = _find_non_finite_rows(split)
    # With one more row, it must still be a single evaluation batch.
    max_size = max(1, trainer.problem.evaluation_batch(trainer.device.type) - 1)
    row_count = len(is_non_finite)
    rng = np.random.default_rng(0)
    candidates = rng.choice(row_count, min(row_count, MAX_PROBE_BATCHES * max_size), replace=False)
    first_batch = candidates[~is_non_finite[candidates]][: min(max(2, batch_size), max_size)]
    candidates = candidates[np.argsort(is_non_finite[candidates], kind="stable")]
    further_batches = np.array_split(candidates, math.ceil(len(candidates) / max_size))
    for rows in filter(len, [first_batch, *further_batches]):
        if not math.isnan((metrics := evaluate_rows(rows))["loss"]):
            break
    if not math.isfinite(metrics["loss"]):
        raise create_error(metrics["loss"], example_rows)
    for row in example_rows:
        if not math.isfinite(loss := evaluate_rows(np.append(rows, row))["loss"]):
            raise create_error(loss, [row])
    return metrics


def _find_non_finite_rows(split: Split) -> tuple[NDArray[np.bool_], list[int]]:
    """Return a mask of the rows with NaN or infinity, and the first such rows of some columns."""
    mask, example_rows = np.zeros(len(split[0]), bool), set[int]()
    for array in (array for array in split if array.dtype.kind in "fc"):
        start, first_rows = 0, np.full(array[0].size, len(array))
        for chunk in iterate_row_chunks(array):
            if not (is_finite := np.isfinite(chunk)).all():
                flags = ~is_finite.reshape(len(chunk), -1)
                mask[start : start + len(chunk)] |= flags.any(1)
                np.minimum(first_rows, start + flags.argmax(0), out=first_rows, where=flags.any(0))
            start += len(chunk)
        example_rows.update(
            np.unique(first_rows[first_rows < len(array)])[:MAX_EXAMPLE_ROWS].tolist()
        )
    return mask, sorted(example_rows)
