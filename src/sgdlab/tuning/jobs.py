"""The jobs that tune one optimizer on a problem, and then train it once for each seed."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from sgdlab.core.run_config import RunConfig
from sgdlab.core.tasks import Computation, Executor
from sgdlab.data.prepared import PreparedData
from sgdlab.optim.grids import Hyperparameters
from sgdlab.training.loop import STEP_LOSS
from sgdlab.training.run import RunResult, TrainingRun
from sgdlab.tuning.trials import TrialRequest, TrialResult
from sgdlab.tuning.tuner import SearchConfig, Tuner


class VariantJob(Computation):
    """One optimizer on one variant of a problem."""

    data: str  # the name of the prepared data
    data_job_digest: str  # the digest of the job that prepares it
    config: RunConfig
    search: SearchConfig
    score: str  # the column of the curve whose last value a trial is judged by
    maximize: list[str] = []  # the metrics for which higher is better
    epoch_seconds: float  # an estimate
    epochs: int
    seeds: int

    def tune(self, executor: Executor) -> dict[str, Any]:
        """Run the tuner's trials on `executor`. Return them with the selected hyperparameters."""
        data = executor.open_data(self.data, self.data_job_digest)
        tuner, run_results = Tuner(self.search, self.config.optimizer), list[RunResult]()
        while requests := tuner.ask():
            runs = [self.create_trial_run(request, tuner.successor_epochs) for request in requests]
            batch_results = self._execute_runs(executor, runs, data)
            tuner.tell(list(map(self.score_trial, requests, batch_results)))
            run_results += batch_results
        selected, boundary_names, trials = tuner.get_result()
        records = [
            {
                "phase": phase,
                "seed": request.seed,
                "epochs": request.epochs,
                "settings": request.hyperparameters,
                "score": result.score and self._get_sign(self.score) * result.score,
                "dropped": run_result.get("dropped", False),
                "steps": run_result["curve"][-1]["steps"] if run_result["curve"] else 0,
                "key": run_result["key"],
                "provenance": run_result.get("provenance"),
            }
            for (phase, request, result), run_result in zip(trials, run_results, strict=True)
        ]
        return {"score": self.score, "chosen": selected, "edges": boundary_names, "trials": records}

    def train(self, executor: Executor, tuning: dict[str, Any]) -> dict[str, Any]:
        """Return the run record: `tuning`, and a run per seed unless every trial diverged."""
        data, selected = executor.open_data(self.data, self.data_job_digest), tuning["chosen"]
        seeds = range(self.seeds if selected else 0)
        runs = [self.create_run(selected, self.epochs, replicate=seed) for seed in seeds]
        return {
            "precision": self.config.precision,
            "images": data.sizes,
            "data_sha256": data.checksum,
            **data.split_statistics,
            "tuning": tuning,
            "runs": self._execute_runs(executor, runs, data),
        }

    def create_run(
        self, hyperparameters: Hyperparameters, epochs: int, **fields: Any
    ) -> TrainingRun:
        """Return the task that trains at `hyperparameters` for `epochs`, with further `fields`."""
        fields |= {"config": self.config, "epoch_seconds": self.epoch_seconds}
        return TrainingRun(hyperparameters=hyperparameters, epochs=epochs, **fields)

    def create_trial_run(self, request: TrialRequest, successor_epochs: int = 0) -> TrainingRun:
        """Return the task for `request`, on which about `successor_epochs` of other runs wait."""
        return self.create_run(
            request.hyperparameters,
            request.epochs,
            trial_seed=request.seed,
            prune_above=request.prune_above,
            successor_epochs=successor_epochs,
        )

    def score_trial(self, request: TrialRequest, run_result: RunResult) -> TrialResult:
        """Return the tuner's view of `request`'s `run_result`, in which lower is always better."""
        curve = run_result["curve"]
        if run_result["diverged"] or run_result.get("dropped"):
            return TrialResult(None, False, max(1, len(curve) - 1 + run_result["diverged"]))
        # Against a later loss, the noise at a good but high learning rate could get it pruned.
        early_loss = curve[min(max(1, request.epochs // 10), 3, len(curve) - 1)][STEP_LOSS]
        # A trial never sees the test split, so its chance levels apply to the validation split.
        levels = {c.replace("test_", "validation_", 1): v for c, v in run_result["chance"].items()}
        levels = levels or {self.score: curve[0].get(self.score, math.nan)}
        has_learned = not any(
            self._get_sign(column) * (curve[-1].get(column, math.nan) - level) >= 0
            for column, level in levels.items()
        )
        score = curve[-1][self.score]
        if math.isfinite(score):  # a dry run's placeholder stays the worst score
            score *= self._get_sign(self.score)
        finite_early_loss = early_loss if math.isfinite(early_loss) else None
        return TrialResult(score, has_learned, request.epochs, finite_early_loss)

    def _get_sign(self, column: str) -> int:
        """Return −1 if `column` is maximised, and 1 otherwise."""
        return -1 if column.partition("_")[2] in self.maximize else 1

    def _execute_runs(
        self, executor: Executor, runs: list[TrainingRun], data: PreparedData
    ) -> list[RunResult]:
        """Return the results of `runs`, with their keys. One with no final score has diverged."""
        run_results = []
        for run, run_result in zip(runs, executor.map(runs, data), strict=True):
            if not (run_result["diverged"] or run_result.get("dropped")):
                try:
                    run_result["curve"][-1][self.score]  # a placeholder's row is a defaultdict
                except KeyError:
                    run_result = run_result | {"diverged": True, "curve": run_result["curve"][:-1]}
            run_results.append(run_result | {"key": run.compute_cache_key(data.checksum)})
        return run_results


class ProblemJob(Computation):
    """One optimizer on all variants of a problem, concurrently. Its records are by variant."""

    variants: dict[str, VariantJob]

    def tune(self, executor: Executor) -> dict[str, Any]:
        """Tune each variant on `executor`, and return the tuning records."""
        return self._map_variants(executor, lambda name: self.variants[name].tune(executor))

    def train(self, executor: Executor, tuning: dict[str, Any]) -> dict[str, Any]:
        """Train each variant on `executor` at what `tuning` selected; return the run records."""
        return self._map_variants(executor, lambda n: self.variants[n].train(executor, tuning[n]))

    def tune_and_train(self, executor: Executor) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the tuning and run records. No variant's final runs wait for another's trials."""
        records = self._map_variants(executor, lambda name: self.variants[name].compute(executor))
        return {name: record["tuning"] for name, record in records.items()}, records

    def _map_variants(self, executor: Executor, action: Callable[[str], Any]) -> dict[str, Any]:
        records = executor.run_concurrently([partial(action, name) for name in self.variants])
        return dict(zip(self.variants, records, strict=True))
