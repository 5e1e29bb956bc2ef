"""A problem's model and data on their device, and the calls of its hooks."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sgdlab.core.batches import draw_statistics_batches, get_evaluation_batches
from sgdlab.core.problem import Problem
from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.data.prepared import Data
from sgdlab.optim.layers import Layers, find_layers
from sgdlab.training.averaging import BatchAverage, BatchResult
from sgdlab.training.cuda_streams import release_lock_and_synchronize
from sgdlab.training.evaluation import (
    check_metrics,
    check_scalar,
    keep_frozen_modules_in_eval_mode,
    preserve_buffers,
    recompute_batch_norm_statistics,
)
from sgdlab.training.precision import MasterParameters, get_data_conversions
from sgdlab.utils.device import select_device
from sgdlab.utils.errors import StudyError
from sgdlab.utils.seeds import seed_globals


class ProblemModel:
    """Builds the model of `problem` for `config`, and computes its losses and metrics on `data`."""

    def __init__(self, problem: Problem, config: TrainerConfig, data: Data) -> None:
        self.problem, self._config = problem, config
        self.device = torch.device(select_device(config.device))
        self._counts_targets = type(problem).count_targets is not Problem.count_targets
        self._load_model_and_data(data)
        self._masters = MasterParameters(self.model)

    def _load_model_and_data(self, data: Data) -> None:
        problem, config = self.problem, self._config
        # Copies, since the next run receives the same arrays.
        splits = {name: tuple(map(torch.tensor, split)) for name, split in data.splits.items()}
        seed_globals(self._derive_seed("model"))
        model = problem.model(splits)
        if not isinstance(model, nn.Module):
            raise StudyError(f"model returns a {type(model).__name__}; it must be an nn.Module")
        keep_frozen_modules_in_eval_mode(model)
        parameters = dict(model.named_parameters())
        if config.kernels:
            model = problem.accelerate(model, config, self.device.type)
        self.model = model.to(self.device).eval()
        dtypes = get_data_conversions(model)
        self._splits = {
            name: tuple(tensor.to(self.device, dtypes.get(tensor.dtype)) for tensor in split)
            for name, split in splits.items()
        }
        self._initialize_lazy_parameters(model)
        self._layers = self._find_layers(parameters, splits) if config.optimizer.fallback else None

    def _initialize_lazy_parameters(self, model: nn.Module) -> None:
        if any(map(nn.parameter.is_lazy, model.parameters())):
            self.problem.loss(model, *(tensor[:2] for tensor in self._splits["train"]))

    def _find_layers(self, parameters: dict[str, Any], splits: Mapping[str, Any]) -> Layers:
        """Trace a second model, without `accelerate`, whose kernels would hide the layers."""
        model = self.problem.model(splits).to(self.device)
        self._initialize_lazy_parameters(model.eval())
        (batch,) = self._draw_batches("layers", 1, self._config.batch_size)
        with self._autocast():
            model.train()
            return find_layers(parameters, model, self.problem.loss, self._augment_batch(batch))

    def _draw_batches(self, purpose: str, batch_count: int, batch_size: int) -> Tensor:
        rng = self.problem.stream(purpose)
        indices = rng.integers(len(self._splits["train"][0]), size=(batch_count, batch_size))
        return torch.from_numpy(self.problem.draw_augmentations(indices, rng)).to(self.device)

    def _augment_batch(self, batch: Tensor) -> list[Tensor]:
        indices, *draws = batch
        tensors: Any = self.problem.augment(*(t[indices] for t in self._splits["train"]), *draws)
        return [tensors] if isinstance(tensors, Tensor) else list(tensors)

    def _count_targets(self, tensors: list[Tensor]) -> Tensor:
        return check_scalar(self.problem.count_targets(*tensors), "count_targets").detach().double()

    def _compute_loss(self, tensors: list[Tensor]) -> Tensor:
        with self._autocast():
            return check_scalar(self.problem.loss(self.model, *tensors), "loss")

    def _compute_training_loss(self, batch: Tensor) -> Tensor:
        with self._masters.use_model_precision():
            return self._compute_loss(self._augment_batch(batch))

    def _recompute_loss(self, batch: Tensor, seed: int) -> float:
        """Return the training loss of `batch`, with no effect on the model."""
        seed_globals(seed)
        with preserve_buffers(self.model):
            return float(self._compute_training_loss(batch).detach())

    def compute_mean_metrics(self, split: str, rows: Tensor | None = None) -> dict[str, float]:
        """Return the mean of each metric over `split`, or over its `rows`; NaN if undefined."""
        batch_size = self.problem.evaluation_batch(self.device.type)
        if rows is None:
            row_count = len(self._splits[split][0])
            row_batches = get_evaluation_batches(self._config.seed, row_count, batch_size)
            rows = torch.from_numpy(np.concatenate(row_batches))
        first_seed = self._derive_seed("evaluation", split)
        batches = dict(enumerate(rows.to(self.device).split(batch_size), first_seed))
        evaluate_batch = partial(self._evaluate_batch, split)
        average = BatchAverage(lambda batch, seed: float(evaluate_batch(batch, seed)[1]["loss"]))
        with self._masters.use_model_precision():
            results = {seed: evaluate_batch(batch, seed) for seed, batch in batches.items()}
            self._synchronize()
            for seed, (count, metrics) in results.items():
                values = {name: float(value) for name, value in metrics.items()}
                average.add_results([BatchResult(batches[seed], seed, float(count), values)])
        means = average.get_means().items()
        return {name: float(mean) if mean.weight else math.nan for name, mean in means}

    def _evaluate_batch(
        self, split: str, rows: Tensor, seed: int
    ) -> tuple[Tensor | int, dict[str, Tensor]]:
        """Return the weight of `rows` in a mean, and their loss and metrics."""

        def copy_rows() -> list[Tensor]:  # the user's code may modify them in place
            return [tensor[rows] for tensor in self._splits[split]]

        seed_globals(seed)
        tensors = copy_rows()
        count = self._count_targets(tensors) if self._counts_targets else len(rows)
        with self._autocast():
            metrics = check_metrics(self.problem.metrics(self.model, *tensors), "metrics")
        if "loss" not in metrics:
            loss = self._compute_loss(copy_rows() if metrics else tensors)
            metrics = {"loss": loss.detach(), **metrics}
        return count, metrics

    def compute_split_metrics(self, split: str, rows: Tensor | None = None) -> dict[str, float]:
        """Return the result of `Problem.compute_split_metrics` for `split`, or for its `rows`."""
        if type(self.problem).compute_split_metrics is Problem.compute_split_metrics:
            return {}
        seed_globals(self._derive_seed("evaluation", split))
        batch_size = self.problem.evaluation_batch(self.device.type)
        tensors = [t.clone() if rows is None else t[rows] for t in self._splits[split]]
        batches = list(zip(*(tensor.split(batch_size) for tensor in tensors), strict=True))
        with self._masters.use_model_precision(), self._autocast():
            metrics = self.problem.compute_split_metrics(self.model, batches)
        scalars = check_metrics(metrics, "compute_split_metrics")
        return {name: float(value) for name, value in scalars.items()}

    def _recompute_statistics(self, requested_count: int) -> None:
        sample_count = len(self._splits["train"][0])
        batches = draw_statistics_batches(self.problem, sample_count, requested_count)
        device_batches = torch.from_numpy(batches).to(self.device)
        seed_globals(self._derive_seed("statistics", "globals"))
        recompute_batch_norm_statistics(self.model, self._compute_training_loss, device_batches)

    def _derive_seed(self, *labels: str) -> int:
        return int(self.problem.stream(*labels).integers(2**62))

    def _autocast(self) -> AbstractContextManager[object]:
        # No cache: a CUDA graph must not reuse casts of weights that have changed since.
        enabled = self._config.precision == "bf16"
        return torch.autocast(self.device.type, torch.bfloat16, enabled, cache_enabled=False)

    def _synchronize(self) -> None:
        """Wait for the GPU before a result is read back, while other runs launch their kernels."""
        if self.device.type == "cuda":
            release_lock_and_synchronize()
