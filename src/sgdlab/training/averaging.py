"""Means over batches, some of which may have no targets."""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from sgdlab.core.problem import WeightedMean
from sgdlab.utils.errors import StudyError

# A loss that draws its targets at random may draw none for a concatenated batch too.
CONCATENATION_ATTEMPTS = 8


class BatchResult(NamedTuple):
    """The `metrics` of one `batch`, and its `weight` in their means."""

    batch: Tensor  # its last dimension runs over the samples
    seed: int  # of the global generators, when its loss was computed
    weight: float
    metrics: dict[str, float]  # including "loss"


class BatchAverage:
    """Accumulates weighted means of batches' metrics, without the batches that have no targets.

    Such a batch has the weight 0, or else a loss of 0/0. That NaN differs from one that comes from
    the model or the data: it disappears when a batch with targets is appended.
    """

    def __init__(self, compute_loss: Callable[[Tensor, int], float]) -> None:
        """`compute_loss` takes a batch and a seed, and leaves the model unchanged."""
        self._compute_loss = compute_loss
        self._reference: Tensor | None = None  # a batch that has targets
        self.reset()

    def reset(self) -> None:
        """Discard all results."""
        self._sums: dict[str, tuple[float, float]] = {}  # of weighted values, and of weights
        self._undecided: list[BatchResult] = []

    def add_results(self, results: Iterable[BatchResult]) -> None:
        """Add `results`, and decide for each NaN loss whether its batch has no targets."""
        for result in results:
            if not 0 <= result.weight < math.inf:
                raise StudyError(f"count_targets returns {result.weight}; it must be at least 0")
            if result.weight and math.isnan(result.metrics["loss"]):
                self._undecided.append(result)
            else:
                self._reference = result.batch if result.weight else self._reference
                self._accumulate(result)
        while self._undecided and self._reference is not None:
            result = self._undecided.pop()
            self._accumulate(result._replace(weight=0) if self._has_no_targets(result) else result)
            if not self.is_finite:
                self._undecided.clear()

    @property
    def is_finite(self) -> bool:
        """Whether the loss is finite so far."""
        return math.isfinite(self._sums.get("loss", (0, 0))[0])

    def get_means(self) -> dict[str, WeightedMean]:
        """Return each metric's mean. Its weight is 0 if no batch had targets."""
        while self._undecided:
            self._accumulate(self._undecided.pop())
        return {name: WeightedMean(*sums) for name, sums in self._sums.items()}

    def _accumulate(self, result: BatchResult) -> None:
        for name, value in result.metrics.items():
            total, weight = self._sums.get(name, (0, 0))
            term = value * result.weight if result.weight else 0
            self._sums[name] = total + term, weight + result.weight

    def _has_no_targets(self, result: BatchResult) -> bool:
        assert self._reference is not None
        concatenated = torch.cat([result.batch, self._reference], -1)
        seeds = range(result.seed, result.seed + CONCATENATION_ATTEMPTS)
        try:
            return math.isnan(self._compute_loss(result.batch, result.seed)) and any(
                math.isfinite(self._compute_loss(concatenated, seed)) for seed in seeds
            )
        except Exception:  # a user's loss may raise at weights that have diverged
            return False
