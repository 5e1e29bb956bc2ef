"""The tuner's quality and speed, against a longer search and Optuna's TPE."""

import math
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

from benchmarks.harness import Case
from benchmarks.pipeline import ROOT
from benchmarks.tuning_baselines import compare_with_optuna, initialize_worker, search_with_tpe
from sgdlab.api.subsampling import DataJob
from sgdlab.execution.executor import CachingExecutor, get_worker_count
from sgdlab.execution.store import Store
from sgdlab.optim.grids import Hyperparameters
from sgdlab.pipeline.params_file import apply_override, read_yaml
from sgdlab.pipeline.plan import plan_study
from sgdlab.tuning.jobs import ProblemJob, VariantJob
from sgdlab.tuning.trials import TrialRequest

SEARCH_SEEDS, LONG_SEARCH_SEED, NEW_SEED_COUNT = (1, 2, 3), 4, 8
_BUDGET = "trials: 15, refine: 14, confirm: 3"  # the `paper` profile's, for the autoencoder
_AUTOENCODER = [
    *(f"~autoencoder.variants.batch{size}" for size in (1, 64, 512)),
    "quick.autoencoder.test_images=100",
]
_NARROW = [
    *_AUTOENCODER,
    "quick.autoencoder.train_images=1600",
    "quick.autoencoder.epochs=15",
    f"quick.autoencoder.tuning={{{_BUDGET}, epochs: 5}}",
]
# The last word of each key is the problem's name.
QUALITY_OVERRIDES = {
    "narrow autoencoder": [*_NARROW, "autoencoder.widths=[95, 47, 15]"],
    # It learns late, and collapses at a learning rate that differs twofold between seeds.
    "shallow autoencoder": [*_NARROW, "autoencoder.widths=[63, 31]"],
    "transformer on text": [
        "problems.text.args={characters: 12000, context: 8, width: 16, layers: 1}",
        "problems.text.variants.batch16.batch_size=32",
        "problems.text.epochs=3",
        f"problems.text.tuning={{{_BUDGET}, epochs: 1}}",
    ],
}
# At the default widths, since a narrow network would favour the kernel.
SPEED_OVERRIDES = [
    *_AUTOENCODER,
    "quick.autoencoder.train_images=1024",
    "quick.autoencoder.epochs=6",
    "quick.autoencoder.seeds=5",
    f"quick.autoencoder.tuning={{{_BUDGET}, epochs: 2}}",
]


def _plan_jobs(problem: str, overrides: list[str]) -> tuple[DataJob, list[VariantJob]]:
    params = read_yaml(ROOT / "params.yaml")
    for override in (f"experiments=[{problem}]", "device=cpu", *overrides):
        apply_override(params, override)
    plan = plan_study(params).experiments[problem]
    jobs = [job for job in plan.jobs.values() if isinstance(job, ProblemJob)]
    return plan.data_jobs["study"], [next(iter(job.variants.values())) for job in jobs]


@contextmanager
def _create_executor(data_directory: Path) -> Iterator[CachingExecutor]:
    with (
        tempfile.TemporaryDirectory() as store,
        CachingExecutor(Store(Path(store)), data_directory) as executor,
    ):
        yield executor


def _reseed_job(job: VariantJob, seed: int, budget_factor: int = 1) -> VariantJob:
    """Return `job` with the same data, and initial weights and batches drawn from `seed`.

    Its budget is multiplied by `budget_factor`, and the increase goes to full-length trials.
    """
    search = job.search
    refine = search.refine + (budget_factor - 1) * search.budget_epochs // search.epochs
    overrides = {
        "config": job.config.model_copy(update={"seed": seed}),
        "search": search.model_copy(update={"refine": refine}),
    }
    return job.model_copy(update=overrides)


def _score_searches(job: VariantJob, executor: CachingExecutor) -> dict[str, list[float]]:
    """Return the score of each search's selection, on seeds that no search has seen."""
    data = executor.open_data(job.data, job.data_job_digest)

    def search_with_tuner(seed: int, budget_factor: int = 1) -> Any:
        return _reseed_job(job, seed, budget_factor).tune(executor)["chosen"]

    def search_with_optuna(seed: int) -> Hyperparameters:
        def compute_score(hyperparameters: Hyperparameters) -> float:
            request = TrialRequest(hyperparameters, job.epochs)
            (run_result,) = executor.map([_reseed_job(job, seed).create_trial_run(request)], data)
            return job.score_trial(request, run_result).score or math.inf

        return search_with_tpe(job, seed, compute_score)

    def score_on_new_seeds(search: Callable[[], Hyperparameters]) -> float:
        hyperparameters = search()
        runs = [
            job.create_trial_run(TrialRequest(hyperparameters, job.epochs, 1 + seed))
            for seed in range(NEW_SEED_COUNT)
        ]
        final_scores = [
            math.inf if result["diverged"] else result["curve"][-1][job.score]
            for result in executor.map(runs, data)
        ]
        return float(f"{statistics.fmean(final_scores):.4g}")

    searches: dict[str, list[Callable[[], Any]]] = {
        "ours": [partial(search_with_tuner, seed) for seed in SEARCH_SEEDS],
        "ten times the budget": [partial(search_with_tuner, LONG_SEARCH_SEED, 10)],
        "Optuna's TPE": [partial(search_with_optuna, seed) for seed in SEARCH_SEEDS],
    }
    return {
        name: executor.run_concurrently([partial(score_on_new_seeds, search) for search in repeats])
        for name, repeats in searches.items()
    }


def measure_quality() -> Iterator[dict[str, Any]]:
    """Yield rows in which a ratio above 1 means that our worst or mean score is lower."""
    for title, overrides in QUALITY_OVERRIDES.items():
        data_job, jobs = _plan_jobs(problem := title.split()[-1], overrides)
        with tempfile.TemporaryDirectory() as directory:
            data_job.write(Path(directory, problem, "study.npz"))
            with _create_executor(Path(directory)) as executor:
                scores_by_job = executor.run_concurrently(
                    [partial(_score_searches, job, executor) for job in jobs]
                )
        for job, scores in zip(jobs, scores_by_job, strict=True):
            for baseline, aggregate, target in (
                ("ten times the budget", max, 0.98),
                ("Optuna's TPE", statistics.fmean, 1),
            ):
                yield {
                    "name": f"tuning {job.config.optimizer.name} on the {title}",
                    "baseline": baseline,
                    "ratio": round(aggregate(scores[baseline]) / aggregate(scores["ours"]), 3),
                    "target": target,
                    "scores": {"ours": scores["ours"], baseline: scores[baseline]},
                }


def _prepare_sgdlab() -> Callable[[], Any]:
    data_job, jobs = _plan_jobs("autoencoder", SPEED_OVERRIDES)
    directory = tempfile.TemporaryDirectory()

    def run_comparison(jobs: list[VariantJob]) -> None:
        with _create_executor(Path(directory.name)) as executor:
            executor.run_concurrently([partial(job.compute, executor) for job in jobs])

    data_job.write(Path(directory.name, "autoencoder", "study.npz"))
    run_comparison(jobs[:1])  # compiles the kernels
    return partial(run_comparison, jobs)


def _prepare_optuna() -> Callable[[], Any]:
    data_job, jobs = _plan_jobs("autoencoder", SPEED_OVERRIDES)
    images = {name: split[0] for name, split in data_job.prepare().splits.items()}
    workers = ProcessPoolExecutor(get_worker_count(), get_context("spawn"), initialize_worker)
    list(workers.map(abs, range(get_worker_count())))  # starts the workers before the timing
    return lambda: list(workers.map(partial(compare_with_optuna, images=images), jobs[::-1]))


def create_cases() -> Iterator[Case]:
    """Yield the case of a whole comparison against Optuna."""
    baseline = {"Optuna with fused PyTorch, a process a core": _prepare_optuna}
    name = "tuning and training six optimizers on the autoencoder"
    yield Case(
        name, _prepare_sgdlab, dict(baseline), target=4, unit_count=1, unit="comparisons", rounds=2
    )
