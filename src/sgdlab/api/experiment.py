"""An experiment's jobs, and the steps by which `compare`, the stages and the commands run them."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from sgdlab.api.subsampling import DataJob
from sgdlab.core.tasks import Computation, Executor
from sgdlab.results.metadata import ComparisonMetadata, LinearMetadata


class ExperimentPlan(NamedTuple):
    """The jobs of one experiment, and the `metadata` with which its results are presented."""

    name: str
    data_jobs: dict[str, DataJob]  # under "study" and "replay"
    jobs: dict[str, Computation | None]  # by optimizer; None if it cannot run the experiment
    metadata: ComparisonMetadata | LinearMetadata
    replay_jobs: dict[str, Computation] = {}  # by optimizer

    def list_computations(self) -> list[Computation]:
        """Return the training jobs of the comparison and of the replay."""
        return [*filter(None, self.jobs.values()), *self.replay_jobs.values()]


def subsample(data_jobs: Mapping[str, DataJob], directory: Path) -> None:
    """Execute each of `data_jobs`, and save its data as `<directory>/<key>.npz`."""
    for key, job in data_jobs.items():
        job.write(directory / f"{key}.npz")


def run_jobs(jobs: Mapping[str, Computation | None], executor: Executor) -> dict[str, Any]:
    """Tune and train `jobs` concurrently on `executor`, and return their records by key."""
    actions = {key: partial(job.compute, executor) for key, job in jobs.items() if job}
    records = executor.run_concurrently(list(actions.values()))
    return dict.fromkeys(jobs) | dict(zip(actions, records, strict=True))
