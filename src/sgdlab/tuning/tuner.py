"""The ask/tell tuner.

Short trials locate the region of the optimum, full-length trials refine it, and trials with other
seeds confirm the selection. docs/method.md describes each phase.
"""

import math
from collections.abc import Generator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from sgdlab.optim.grids import Grid, Hyperparameters, expand_grid
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.tuning.search_space import SearchSpace
from sgdlab.tuning.trials import Trial, TrialHistory, TrialRequest, TrialResult
from sgdlab.utils.records import Record

CONFIRMATION_SEEDS = (1, 2)
EXPANSION_FACTOR = 5  # of a step beyond the lowest or the highest learning rate
# Scores within this fraction of the best do not show on which side the optimum lies.
TIE_TOLERANCE = 0.02
# The same if the best trial did not learn: its learning rate may be too low or too high.
UNLEARNED_TIE_TOLERANCE = 0.5
# Limits on the steps beyond the evaluated learning rates: without an improvement, and in total.
MAX_UNIMPROVED_EXPANSIONS, MAX_EXPANSIONS = 3, 12
PROBE_DISTANCE = 1.5  # the first step along a log coordinate that has not varied
# Confirmed candidates differ by at least this factor, so that they are unlikely to fail together.
MIN_CONFIRMATION_SEPARATION = 1.15
# Divergence at this learning rate has another cause.
MIN_LEARNING_RATE = 1e-10


class SearchConfig(Record):
    """The initial grid and the budget of a search. A `grid` of one point needs no trials."""

    grid: Grid
    additional_grid: Grid = {}  # also tuned, each starting from its first value
    trials: int = 0  # the number of short trials
    trial_epochs: int = 0  # of a short trial
    refine: int = 0  # the number of full-length trials
    confirm: int = 0  # the number of candidates that are repeated with `CONFIRMATION_SEEDS`
    epochs: int = 0  # of a full-length trial

    @property
    def budget_epochs(self) -> int:
        """The planned total of epochs."""
        full_length_count = self.refine + self.confirm * len(CONFIRMATION_SEEDS)
        return self.trials * self.trial_epochs + full_length_count * self.epochs


class TuningResult(NamedTuple):
    """The outcome of a search, with all its `trials` in the order of their requests."""

    selected: Hyperparameters | None  # None if every candidate diverged
    boundary_names: list[str]  # the hyperparameters in which no trial lies beyond `selected`
    trials: list[Trial]


class _Batch(NamedTuple):
    requests: list[TrialRequest]
    successor_epochs: int


# A part of the search. It yields each batch, receives that batch's results, and returns a value.
type _Phase[Value] = Generator[_Batch, list[TrialResult], Value]


class Tuner:
    """Searches the hyperparameters of `optimizer_spec`, as `search` specifies.

    The requests are a deterministic function of the results so far, and those of one batch can run
    in parallel.

    >>> from sgdlab.optim.built_in import create_built_in_spec
    >>> search = SearchConfig(grid={"lr": [0.01, 0.1, 1.0]}, trials=3, trial_epochs=1, epochs=1)
    >>> tuner = Tuner(search, create_built_in_spec("sgd"))
    >>> while requests := tuner.ask():
    ...     losses = [1 + math.log(r.hyperparameters["lr"] / 0.1) ** 2 for r in requests]
    ...     tuner.tell([TrialResult(loss, learned=True, epochs=1) for loss in losses])
    >>> tuner.get_result().selected
    {'lr': 0.1}
    """

    def __init__(self, search: SearchConfig, optimizer_spec: OptimizerSpec) -> None:
        self._batch: _Batch | None = None
        self._result: TuningResult | None = None
        self._awaits_results = False
        if len(points := expand_grid(search.grid)) == 1:
            self._result = TuningResult(points[0], [], [])
        else:
            self._phases = _SearchStrategy(search, optimizer_spec).run_phases()
            self._advance(None)

    def ask(self) -> list[TrialRequest]:
        """Return the next batch of requests, or an empty list if the search is finished."""
        if self._awaits_results:
            raise RuntimeError("ask() was called again before tell() gave the last batch's results")
        if self._batch is None:
            return []
        self._awaits_results = True
        return list(self._batch.requests)

    def tell(self, results: Sequence[TrialResult]) -> None:
        """Record the `results` of the last `ask`, one for each request and in the same order."""
        if not (self._awaits_results and self._batch):
            raise RuntimeError("tell() was called without pending requests; call ask() first")
        if len(results) != len(self._batch.requests):
            raise ValueError(
                f"tell() got {len(results)} results for {len(self._batch.requests)} requests"
            )
        self._awaits_results = False
        self._advance(list(results))

    @property
    def successor_epochs(self) -> int:
        """An estimate of the epochs that must run in sequence after the current batch.

        It includes the final run. A scheduler can use it to start the longest chains first.
        """
        return self._batch.successor_epochs if self._batch else 0

    def get_result(self) -> TuningResult:
        """Return the result of the finished search."""
        if self._result is None:
            raise RuntimeError(
                "get_result() was called before the search finished; call ask() and tell() until "
                "ask() returns no requests"
            )
        return self._result

    def _advance(self, results: list[TrialResult] | None) -> None:
        try:
            self._batch = next(self._phases) if results is None else self._phases.send(results)
        except StopIteration as stop:
            self._batch, self._result = None, stop.value


def _scale_lr(hyperparameters: Hyperparameters, factor: float) -> Hyperparameters:
    return hyperparameters | {"lr": float(f"{hyperparameters['lr'] * factor:.3g}")}


class _SearchStrategy:
    """The phases of a search, as generators that suspend at each batch of trials."""

    def __init__(self, search: SearchConfig, optimizer_spec: OptimizerSpec) -> None:
        self._search = search
        self._space = SearchSpace(optimizer_spec, search.grid | search.additional_grid)
        self._history = TrialHistory(self._space)

    def run_phases(self) -> _Phase[TuningResult]:
        """Run all phases in order, and return the result."""
        search, trials = self._search, self._history.trials
        initial_values = {name: values[0] for name, values in search.additional_grid.items()}
        grid_points = [point | initial_values for point in expand_grid(search.grid)]
        yield from self._evaluate("coarse", grid_points, search.trial_epochs)
        yield from self._bracket_lr()
        selected = None
        if self._history.rank_trials(search.trial_epochs):
            yield from self._probe_axes()
            short_budget = search.trials * search.trial_epochs
            yield from self._run_bayesian_search("fine", search.trial_epochs, short_budget)
            yield from self._refine_at_full_length()
            selected = yield from self._confirm_candidates()
        evaluated = [trial.hyperparameters for trial in trials]
        boundary_names = self._space.find_boundary_names(selected, evaluated) if selected else []
        return TuningResult(selected, boundary_names, trials)

    def _evaluate(
        self,
        phase: str,
        candidates: list[Hyperparameters],
        epochs: int,
        seeds: Sequence[int] = (0,),
    ) -> _Phase[list[Trial]]:
        """Request a trial for each valid candidate and each seed, and return the new trials.

        The pruning threshold is the best trial's early training loss.
        """
        best = next(iter(self._history.rank_trials(epochs)), None)
        can_prune = best and best.result.learned and phase != "confirm"
        prune_above = best.result.early_loss if best and can_prune else None
        requests = [
            TrialRequest(candidate, epochs, seed, prune_above)
            for candidate in filter(self._space.is_valid, candidates)
            for seed in seeds
        ]
        if not requests:
            return []
        committed_epochs = self._history.consumed_epochs + len(requests) * epochs
        remaining_epochs = max(0, self._search.budget_epochs - committed_epochs)
        results = yield _Batch(requests, remaining_epochs // 2 + self._search.epochs)
        trials = [Trial(phase, *pair) for pair in zip(requests, results, strict=True)]
        self._history.trials += trials
        return trials

    def _bracket_lr(self) -> _Phase[None]:
        """Extend the range of `lr`, regardless of the budget, until it brackets the best trial."""
        epochs = self._search.trial_epochs
        lowest = self._find_extreme_trial(-1).hyperparameters
        lowest = lowest | {"lr": min(lowest["lr"], 10)}
        while not self._history.rank_trials(epochs):
            if (lowest := _scale_lr(lowest, 0.1))["lr"] < MIN_LEARNING_RATE:
                return
            self._space.tunes_lr = True
            yield from self._evaluate("outward", [lowest], epochs)
        for expansion_count in range(MAX_EXPANSIONS if self._space.tunes_lr else 0):
            best, candidates = self._history.rank_trials(epochs)[0], []
            tolerance = TIE_TOLERANCE if best.result.learned else UNLEARNED_TIE_TOLERANCE
            expands_ties = expansion_count < MAX_UNIMPROVED_EXPANSIONS
            for direction in (-1, 1):
                extreme = self._find_extreme_trial(direction)
                is_tied = extreme.objective - best.objective <= tolerance * abs(best.objective)
                is_best = extreme is best and math.isfinite(best.objective)
                is_unstable = direction > 0 and extreme.result.score is None
                if (is_best or (is_tied and expands_ties)) and not is_unstable:
                    factor = EXPANSION_FACTOR**direction
                    candidates.append(_scale_lr(extreme.hyperparameters, factor))
            if not (yield from self._evaluate("outward", candidates, epochs)):
                return

    def _find_extreme_trial(self, direction: int) -> Trial:
        """Return the best trial at the highest (`direction` 1) or lowest (−1) effective step."""

        def get_sort_key(trial: Trial) -> tuple[float, float]:
            log_step = self._space.encode_point(trial.hyperparameters)[0]
            return -direction * round(log_step, 1), trial.objective

        return min(self._history.trials, key=get_sort_key)

    def _probe_axes(self) -> _Phase[None]:
        """Vary each other axis on both sides of the best trial, to give the model data on it."""
        search, space = self._search, self._space
        best = self._history.rank_trials(search.trial_epochs)[0].hyperparameters
        evaluated = [trial.hyperparameters for trial in self._history.trials]
        best_point = space.encode_point(best)
        offsets = np.array(list(map(space.encode_point, evaluated))) - best_point
        # Trials at another step size say little about the other axes here.
        offsets = offsets[np.abs(offsets[:, 0]) < PROBE_DISTANCE / 3]
        probes = [
            space.decode_point(best_point + PROBE_DISTANCE * direction, best)
            for sign in (1, -1)
            for direction in sign * np.eye(len(best_point))[1:]
            if (offsets @ direction).max() < PROBE_DISTANCE / 3
        ]
        candidates = [probe for probe in probes if probe and probe not in evaluated]
        max_count = max(0, search.trials - len(evaluated))
        yield from self._evaluate("fine", candidates[:max_count], search.trial_epochs)

    def _run_bayesian_search(self, phase: str, epochs: int, budget_epochs: int) -> _Phase[None]:
        """Evaluate proposals until the search has consumed `budget_epochs`.

        The epochs that a pruned or diverged trial does not use go to later trials.
        """
        history = self._history
        # The batch size is independent of the number of cores, so that the result is too.
        batch_size = max(2, math.isqrt(max(0, budget_epochs - history.consumed_epochs) // epochs))
        while (remaining_count := (budget_epochs - history.consumed_epochs) // epochs) > 0:
            ranked = history.rank_trials(epochs) or history.rank_trials(self._search.trial_epochs)
            candidates = history.propose_candidates(
                epochs, ranked, min(remaining_count, batch_size)
            )
            if not candidates:
                return
            yield from self._evaluate(phase, candidates, epochs)

    def _refine_at_full_length(self) -> _Phase[None]:
        search = self._search
        budget_epochs = self._history.consumed_epochs + search.refine * search.epochs
        if search.epochs > search.trial_epochs:
            best = self._history.rank_trials(search.trial_epochs)[0].hyperparameters
            if any(axis.name == "weight_decay" for axis in self._space.axes):
                # Keep the total shrinkage over a run constant.
                decay = best["weight_decay"] * search.trial_epochs / search.epochs
                best = best | {"weight_decay": float(f"{decay:.3g}")}
            # A longer run spends more steps near its peak `lr`, and often needs a lower one.
            candidates = [best, _scale_lr(best, 0.5)] if self._space.tunes_lr else [best]
            yield from self._evaluate("refine", candidates[: search.refine], search.epochs)
        yield from self._run_bayesian_search("refine", search.epochs, budget_epochs)

    def _confirm_candidates(self) -> _Phase[Hyperparameters | None]:
        """Return the top candidate with the best mean over seeds, or None if all diverge.

        While the best one fails with any seed, candidates with ever lower `lr` are added.
        """
        search, history = self._search, self._history
        epochs = search.epochs if history.rank_trials(search.epochs) else search.trial_epochs
        candidates = history.select_top_candidates(epochs, MIN_CONFIRMATION_SEPARATION)
        candidates = candidates[: max(1, search.confirm)]
        if search.confirm:
            yield from self._evaluate("confirm", candidates, search.epochs, CONFIRMATION_SEEDS)
        can_learn = history.rank_trials(epochs)[0].result.learned
        lowest = min(candidates, key=lambda candidate: self._space.encode_point(candidate)[0])
        selected = min(candidates, key=self._summarize_seeds)
        for retry_count in count():
            has_diverged, has_failed_to_learn, _ = self._summarize_seeds(selected)
            retries_unlearned = can_learn and retry_count < MAX_UNIMPROVED_EXPANSIONS
            if not (has_diverged or (has_failed_to_learn and retries_unlearned)):
                return selected
            lowest = _scale_lr(lowest, 0.5 if retry_count < 2 else 0.1)
            if lowest["lr"] < MIN_LEARNING_RATE:
                break
            if (yield from self._evaluate("confirm", [lowest], search.epochs, CONFIRMATION_SEEDS)):
                selected = min(selected, lowest, key=self._summarize_seeds)
        return None

    def _summarize_seeds(self, candidate: Hyperparameters) -> tuple[bool, bool, float]:
        """Return a sort key over the full-length trials of `candidate`.

        It holds whether any diverged, whether any failed to learn, and their mean score.
        """
        trials = [
            trial
            for trial in self._history.trials
            if trial.hyperparameters == candidate and trial.request.epochs == self._search.epochs
        ]
        return (
            any(trial.result.score is None for trial in trials),
            not all(trial.result.learned for trial in trials),
            sum(trial.objective for trial in trials) / max(1, len(trials)),
        )
