"""Runs jobs without executing their tasks, to find out which results the store lacks."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from sgdlab.core.tasks import Computation, DurationEstimate, MeasuredDuration, Task
from sgdlab.data.prepared import PreparedData
from sgdlab.execution.store import Store, get_result


@dataclass
class Workload:
    """A number of tasks, and the sum of their estimated seconds by kind."""

    task_count: int = 0
    seconds_by_kind: dict[str, float] = field(default_factory=dict)

    def add(self, estimate: DurationEstimate) -> None:
        """Add a task with the duration `estimate`."""
        kind, seconds = estimate
        self.task_count += 1
        self.seconds_by_kind[kind] = self.seconds_by_kind.get(kind, 0) + seconds

    def remove(self, estimate: DurationEstimate) -> None:
        """Remove a task with the duration `estimate`. The totals do not fall below zero."""
        kind, seconds = estimate
        self.task_count = max(0, self.task_count - 1)
        self.seconds_by_kind[kind] = max(0, self.seconds_by_kind.get(kind, 0) - seconds)

    def estimate_seconds(self, ratios: dict[str, float]) -> float:
        """Return the total duration, given the `ratios` of `Store.get_duration_ratios`."""
        return sum(seconds * ratios.get(kind, 1) for kind, seconds in self.seconds_by_kind.items())


class DryRunExecutor:
    """An executor that counts tasks, and returns placeholders for results that `store` lacks.

    So a hyperparameter search that has not run yet counts with its whole budget.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._visited_keys = store, set[str]()
        self.entries: dict[str, Any] = {}  # of the finished tasks, by cache key
        self.data_job_digests = set[str]()  # the keys of the entries that hold the data's checksums
        self.finished, self.pending = Workload(), Workload()
        self.partial_progress: list[MeasuredDuration] = []  # of the pending tasks

    def visit(self, jobs: Iterable[Any]) -> Self:
        """Count the tasks of each `Computation` in `jobs`, and return this executor."""
        for job in jobs:
            if isinstance(job, Computation):
                job.compute(self)
        return self

    def estimate_remaining_seconds(self, ratios: dict[str, float]) -> float:
        """Return the duration of the pending work on one worker, given the duration `ratios`."""
        estimates = (progress.estimate for progress in self.partial_progress)
        completed_seconds = sum(seconds * ratios.get(kind, 1) for kind, seconds in estimates)
        return self.pending.estimate_seconds(ratios) - completed_seconds

    def open_data(self, name: str, job_digest: str) -> PreparedData:
        """Return a stub of the data `name`, with the checksum stored under `job_digest`."""
        if entry := self._store.get(job_digest):
            self.data_job_digests.add(job_digest)
        return PreparedData(Path(name), entry["result"] if entry else job_digest, {})

    def map(self, tasks: Sequence[Task], data: PreparedData | None = None) -> list[Any]:
        """Count `tasks`, and return the stored result on `data` or a placeholder for each."""
        results = []
        for task in tasks:
            key = task.compute_cache_key(data.checksum if data else None)
            entry = self._store.get(key, task.requirements.attachment)
            if key not in self._visited_keys:
                self._visited_keys.add(key)
                (self.finished if entry else self.pending).add(task.duration_estimate)
                if entry:
                    self.entries[key] = entry
                elif progress := self._store.get_partial_progress(key, task):
                    self.partial_progress.append(progress)
            results.append(get_result(entry) if entry else task.get_placeholder_result())
        return results

    def run_concurrently[Result](self, actions: Sequence[Callable[[], Result]]) -> list[Result]:
        """Call `actions` in sequence, and return their results."""
        return [action() for action in actions]
