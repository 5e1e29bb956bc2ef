"""The progress bar of a whole study, weighted by the estimated duration of its tasks."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import asdict
from typing import Any, Self

import psutil

from sgdlab.core.tasks import Task
from sgdlab.execution.dry_run import DryRunExecutor, Workload
from sgdlab.execution.store import Store
from sgdlab.utils.files import read_json, write_json
from sgdlab.utils.progress_bars import create_progress_bar

BAR_FORMAT = "{desc} |{bar}| {percentage:.0f}%{postfix}"
REFRESH_SECONDS = 1.0


def format_duration(seconds: float) -> str:
    """Return `seconds` rounded to 5 s, to a minute or to 0.1 h, with the unit."""
    if seconds < 55:
        return f"{max(5, 5 * round(seconds / 5))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


class ProgressBar:
    """Shows the progress of the jobs that `list_jobs` returns, once a task is not in `store`.

    A DVC stage, which executes only some of the jobs, sets `is_stage`. It then saves its task
    counts for the next stage of the same command, which needs no dry run.
    """

    def __init__(
        self, store: Store, list_jobs: Callable[[], Iterable[Any]], is_stage: bool = False
    ) -> None:
        self._store, self._list_jobs = store, list_jobs
        self._counts_file = store.directory / "progress.json"
        self._command_id = None
        if is_stage and "DVC_STAGE" in os.environ:
            self._command_id = f"{os.getppid()} at {psutil.Process(os.getppid()).create_time()}"
        self._running: dict[int, tuple[str, Task, float]] = {}  # key, task and start, by thread
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._refresh_thread = threading.Thread(target=self._refresh_periodically, daemon=True)
        self._finished, self._pending = Workload(), Workload()
        self._worker_count = 1
        self._bar: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._closed.set()
        if self._bar is None:
            return
        if self._refresh_thread.is_alive():
            self._refresh_thread.join()
        if not error_type and self._command_id:
            counts = [asdict(self._finished), asdict(self._pending)]
            write_json(self._counts_file, {"command": self._command_id, "counts": counts})
        elif not error_type:
            self._pending = Workload()  # a search may end before its budget is spent
        self._refresh()
        self._bar.close()

    def start(self, worker_count: int) -> None:
        """Show the bar if it is not shown yet, and assume at least `worker_count` workers."""
        self._worker_count = max(self._worker_count, worker_count)
        if self._bar is None and not self._closed.is_set():
            self._finished, self._pending = self._count_tasks()
            description, fraction, postfix = self.get_status()
            self._bar = create_progress_bar(
                desc=description, total=1, initial=fraction, postfix=postfix, bar_format=BAR_FORMAT
            )
            self._refresh_thread.start()

    @contextmanager
    def track_task(self, key: str, task: Task) -> Iterator[None]:
        """Count `task`, whose cache key is `key`, as running, and as finished after the block."""
        with self._lock:
            self._running[threading.get_ident()] = key, task, time.monotonic()
        yield
        with self._lock:
            del self._running[threading.get_ident()]
            self._finished.add(task.duration_estimate)
            self._pending.remove(task.duration_estimate)

    def get_status(self) -> tuple[str, float, str]:
        """Return the text before the bar, the completed fraction, and the text after the bar."""
        with self._lock:
            running = list(self._running.values())
            finished, pending = deepcopy((self._finished, self._pending))
        task_count = finished.task_count + pending.task_count
        description = f"Study: {finished.task_count} of {task_count} runs"
        if not pending.task_count:
            return description, 1, ""
        partial_progress = [self._store.get_partial_progress(key, task) for key, task, _ in running]
        ratios = self._store.get_duration_ratios(filter(None, partial_progress))
        running_seconds = 0.0
        for (_, task, start_time), progress in zip(running, partial_progress, strict=True):
            kind, estimated_seconds = task.duration_estimate
            ratio = ratios.get(kind, 1)
            saved_seconds = progress.estimate.seconds * ratio if progress else 0
            # The clock omits the time before a resume, and the checkpoint omits the current epoch.
            elapsed_seconds = max(time.monotonic() - start_time, saved_seconds)
            running_seconds += min(elapsed_seconds, estimated_seconds * ratio)
        finished_seconds = finished.estimate_seconds(ratios)
        pending_seconds = pending.estimate_seconds(ratios)
        total_seconds = (finished_seconds + pending_seconds) or 1
        fraction = min(0.99, (finished_seconds + running_seconds) / total_seconds)
        busy_worker_count = min(self._worker_count, pending.task_count)
        remaining_seconds = (pending_seconds - running_seconds) / busy_worker_count
        return description, fraction, f"about {format_duration(remaining_seconds)} left"

    def _count_tasks(self) -> tuple[Workload, Workload]:
        """Return the finished and the pending tasks."""
        if self._command_id and self._counts_file.exists():
            saved = read_json(self._counts_file)
            if saved["command"] == self._command_id:
                return Workload(**saved["counts"][0]), Workload(**saved["counts"][1])
        dry_run = DryRunExecutor(self._store).visit(self._list_jobs())
        return dry_run.finished, dry_run.pending

    def _refresh_periodically(self) -> None:
        while not self._closed.wait(REFRESH_SECONDS):
            self._refresh()

    def _refresh(self) -> None:
        self._bar.desc, self._bar.n, self._bar.postfix = self.get_status()
        self._bar.refresh()
