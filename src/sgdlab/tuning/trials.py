"""The completed trials of one search, and the candidates that a Gaussian process proposes next."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sgdlab.optim.grids import Hyperparameters
from sgdlab.tuning.gaussian_process import (
    GaussianProcess,
    Inputs,
    concatenate_inputs,
    transform_scores,
)
from sgdlab.tuning.search_space import SearchSpace

# Hyperparameters within this factor differ by less than a run's noise, so only one is evaluated.
MIN_SEPARATION = 1.08
# The acquisition is maximized over this many Gaussian perturbations of the best three trials,
# each with one of these standard deviations.
CANDIDATE_COUNT = 300
PERTURBATION_SCALES = (0.1, 0.25, 0.6)


class TrialRequest(NamedTuple):
    """A request to train at `hyperparameters` for `epochs`, with the trial seed `seed`."""

    hyperparameters: Hyperparameters
    epochs: int
    seed: int = 0
    prune_above: float | None = None  # the training loss above which the trial may be pruned


class TrialResult(NamedTuple):
    """The result of a `TrialRequest`."""

    score: float | None  # lower is better; None if the trial diverged or was pruned
    learned: bool  # it ended better than the chance level
    epochs: int  # that it consumed
    early_loss: float | None = None  # the training loss in one of its first epochs


class Trial(NamedTuple):
    """A `request` with its `result`, and the `phase` of the search that made it."""

    phase: str
    request: TrialRequest
    result: TrialResult

    @property
    def hyperparameters(self) -> Hyperparameters:
        """The requested hyperparameters."""
        return self.request.hyperparameters

    @property
    def objective(self) -> float:
        """The score, or infinity if the trial diverged or was pruned."""
        return math.inf if self.result.score is None else self.result.score


class TrialHistory:
    """The `trials` of a search in `space`, in the order of their requests."""

    def __init__(self, space: SearchSpace) -> None:
        self.space, self.trials = space, list[Trial]()
        # The score is about half as sensitive to any other coordinate as to the step size.
        self._coordinate_scales = np.array([1, *[2] * len(space.axes)])

    @property
    def consumed_epochs(self) -> int:
        """The total epochs of all trials."""
        return sum(trial.result.epochs for trial in self.trials)

    def filter_trials(self, epochs: int) -> list[Trial]:
        """Return the trials that were requested with `epochs` and with seed 0."""
        return [t for t in self.trials if t.request.epochs == epochs and not t.request.seed]

    def rank_trials(self, epochs: int) -> list[Trial]:
        """Return those of `filter_trials(epochs)` that have a score, best first."""
        scored_trials = (t for t in self.filter_trials(epochs) if t.result.score is not None)
        return sorted(scored_trials, key=lambda trial: trial.objective)

    def propose_candidates(
        self, epochs: int, ranked_trials: list[Trial], count: int
    ) -> list[Hyperparameters]:
        """Return up to `count` new candidates for `epochs`, near the first of `ranked_trials`.

        Each maximizes the expected improvement, given the candidates before it.
        """
        model, proposals = self._fit_model(), list[Hyperparameters]()
        evaluated = [trial.hyperparameters for trial in self.filter_trials(epochs)]
        parents = [trial.hyperparameters for trial in ranked_trials[:3]]
        rng, parent_inputs = np.random.default_rng(len(self.trials)), self._encode(parents, epochs)
        parent_indices = rng.integers(len(parents), size=CANDIDATE_COUNT)
        offsets = rng.normal(size=(CANDIDATE_COUNT, len(self._coordinate_scales)))
        offsets *= self._coordinate_scales
        offsets[:, 0] *= self.space.tunes_lr
        offsets *= rng.choice(PERTURBATION_SCALES, (CANDIDATE_COUNT, 1))
        candidates = Inputs(
            self.space.clip_points(parent_inputs.points[parent_indices] + offsets),
            parent_inputs.categories[parent_indices],
        )
        for _ in range(count):
            existing = self._encode(evaluated + proposals, epochs)
            improvements = model.compute_expected_improvement(candidates, existing)
            order = np.argsort(-improvements, kind="stable")
            order = order[self._are_separated(candidates, existing, MIN_SEPARATION)[order]]
            decoded = (
                self.space.decode_point(candidates.points[index], parents[parent_indices[index]])
                for index in order
            )
            if not (proposal := next(self._filter_new(decoded, existing, epochs), None)):
                break
            proposals.append(proposal)
            model.add_pending(self._encode([proposal], epochs))
        return proposals

    def select_top_candidates(self, epochs: int, min_separation: float) -> list[Hyperparameters]:
        """Return the hyperparameters of the scored trials of `epochs`, best first.

        They are ordered by the posterior mean, which is less noisy than a single score. One that is
        within the factor `min_separation` of a better one is omitted.
        """
        candidates = [trial.hyperparameters for trial in self.rank_trials(epochs)]
        inputs, indices = self._encode(candidates, epochs), list[int]()
        for index in np.argsort(self._fit_model().predict(inputs)[0], kind="stable"):
            selected = Inputs(inputs.points[indices], inputs.categories[indices])
            if self._are_separated(inputs, selected, min_separation)[index]:
                indices.append(int(index))
        return [candidates[index] for index in indices]

    def _filter_new(
        self, candidates: Iterator[Hyperparameters | None], existing: Inputs, epochs: int
    ) -> Iterator[Hyperparameters]:
        """Skip invalid `candidates`, and those that rounding has moved next to `existing` ones."""
        for candidate in filter(None, candidates):
            if self._are_separated(self._encode([candidate], epochs), existing, MIN_SEPARATION)[0]:
                yield candidate

    def _are_separated(self, inputs: Inputs, others: Inputs, factor: float) -> np.ndarray:
        """Return, for each of `inputs`, whether it differs by `factor` from all `others`."""
        offsets = (inputs.points[:, None] - others.points) / self._coordinate_scales
        has_other_category = (inputs.categories[:, None] != others.categories).any(2)
        return np.asarray((has_other_category | (np.abs(offsets).max(2) > math.log(factor))).all(1))

    def _encode(self, candidates: list[Hyperparameters], epochs: int) -> Inputs:
        points = list(map(self.space.encode_point, candidates))
        categories = [[epochs, *self.space.encode_categories(each)] for each in candidates]
        return Inputs(np.array(points), np.array(categories))

    def _fit_model(self) -> GaussianProcess:
        """Fit short and full-length trials jointly. The latter often favor a lower `lr`."""
        lengths = sorted({trial.request.epochs for trial in self.trials})
        trials_by_epochs = {epochs: self.filter_trials(epochs) for epochs in lengths}
        inputs = [
            self._encode([trial.hyperparameters for trial in trials], epochs)
            for epochs, trials in trials_by_epochs.items()
            if trials
        ]
        values = [
            transform_scores(np.array([trial.objective for trial in trials]))
            for trials in trials_by_epochs.values()
        ]
        return GaussianProcess(concatenate_inputs(inputs), np.concatenate(values))
