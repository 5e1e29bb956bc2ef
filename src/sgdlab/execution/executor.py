"""The executor that returns a task's result from the store, or else computes and stores it."""

import math
import os
import subprocess
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, nullcontext, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import joblib

from sgdlab.core.tasks import Task
from sgdlab.data.prepared import PreparedData
from sgdlab.execution.process_pool import ProcessPool
from sgdlab.execution.progress import ProgressBar
from sgdlab.execution.queues import CorePool, PriorityThreadPool
from sgdlab.execution.store import Store, get_result
from sgdlab.execution.worker import execute_task
from sgdlab.utils.device import NO_GPU_REASON, get_gpu_unavailable_reason, list_usable_gpus
from sgdlab.utils.errors import StudyError

if TYPE_CHECKING:
    from sgdlab.execution.cluster import Cluster

Backend = Literal["cpu", "gpu", "cluster"]
TASKS_PER_GPU = 4
MAX_CLUSTER_TASKS = 200  # each holds two threads and an open file in this process


class TaskCancelled(BaseException):
    """Stops a task whose executor has closed. Handlers for errors in user code do not catch it."""


def get_worker_count(default: int | None = None) -> int:
    """Return SGDLAB_WORKERS, or else `default`, or else the number of usable cores."""
    value = os.environ.get("SGDLAB_WORKERS")
    if value and not (value.isdecimal() and int(value) > 0):
        raise StudyError(f"SGDLAB_WORKERS is {value!r}, but must be a positive integer")
    return int(value or default or joblib.cpu_count())


def find_git_commit(directory: Path) -> str | None:
    """Return the hash of HEAD in `directory`, or None without git, a repository or a commit."""
    with suppress(OSError, subprocess.CalledProcessError):
        command = ["git", "rev-parse", "--verify", "HEAD"]
        process = subprocess.run(command, cwd=directory, capture_output=True, text=True, check=True)
        return process.stdout.strip()
    return None


def _gather_results[Result](futures: Sequence[Future[Result]]) -> list[Result]:
    for future in as_completed(futures):
        future.result()  # raises the first failure without waiting for the other futures
    return [future.result() for future in futures]


class CachingExecutor:
    """A thread-safe executor. A task that several jobs submit is executed once.

    Leaving its context stops all its tasks: those in a thread at the end of their epoch.

    Args:
        store: where results and checkpoints are read and written.
        data_directory: the directory of the prepared data.
        progress: the bar that tracks the executed tasks.
        study_directory: if not None, new entries record the git commit of this directory.
    """

    def __init__(
        self,
        store: Store,
        data_directory: Path = Path(),
        progress: ProgressBar | None = None,
        study_directory: Path | None = None,
    ) -> None:
        self._store, self._data_directory, self._progress = store, data_directory, progress
        self._study_directory = study_directory
        self._commit: str | None = None
        self._lock, self._exit_stack = threading.Lock(), ExitStack()
        self._futures: dict[tuple[str, bool], Future[Any]] = {}  # by key and need for attachment
        self._queues: dict[Backend, PriorityThreadPool] = {}
        self._worker_counts: dict[Backend, int] = {}
        self._cluster: Cluster | None = None
        self._has_reported_gpu_fallback = False
        self._first_error: Exception | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error_info: Any) -> None:
        self._is_closed = True
        with self._lock:
            self._exit_stack.__exit__(*error_info)

    def open_data(self, name: str, job_digest: str) -> PreparedData:
        """Return the data `name`, which the job with the digest `job_digest` must have prepared."""
        data = PreparedData.open(self._data_directory / f"{name}.npz", job_digest)
        # This entry lets a dry run compute cache keys without the data.
        if self._store.get(job_digest) != (entry := {"result": data.checksum}):
            with suppress(StudyError):  # a read-only store still serves its runs
                self._store.put(job_digest, entry)
        return data

    def map(self, tasks: Sequence[Task], data: PreparedData | None = None) -> list[Any]:
        """Return the result of each of `tasks` on `data`, in order."""
        return _gather_results([self._submit_task(task, data) for task in tasks])

    def run_concurrently[Result](self, actions: Sequence[Callable[[], Result]]) -> list[Result]:
        """Call each of `actions` in its own thread, and return their results in order."""
        threads = ThreadPoolExecutor(len(actions) or 1)
        try:
            return _gather_results([threads.submit(action) for action in actions])
        finally:
            threads.shutdown(wait=False)

    def run_in_worker(self, action: Callable[[], Any]) -> Any:
        """Return the result of `action` in a local worker process, ahead of all queued tasks."""
        with self._lock:
            queue = self._get_queue("cpu")
            future = queue.submit(math.inf, partial(self._processes.run, action))
        return future.result()

    def _submit_task(self, task: Task, data: PreparedData | None) -> Future[Any]:
        with self._lock:
            key = task.compute_cache_key(data.checksum if data else None)
            request = key, task.requirements.attachment
            if request in self._futures:
                return self._futures[request]
            if entry := self._store.get(*request):
                future: Future[Any] = Future()
                future.set_result(get_result(entry))
            else:
                queue = self._get_queue(backend := self._select_backend(task))
                if self._progress:
                    self._progress.start(self._worker_counts[backend])
                action = partial(self._compute_result, key, task, data, backend)
                future = queue.submit(self._compute_priority(task), action)
            self._futures[request] = future
            return future

    def _compute_priority(self, task: Task) -> float:
        """Return the estimated seconds of `task` and its longest chain of successors.

        The longest chain starts first, so that it does not run alone at the end.
        """
        kind, seconds = task.duration_estimate
        return (seconds + task.successor_seconds) * self._duration_ratios.get(kind, 1)

    @cached_property
    def _duration_ratios(self) -> dict[str, float]:
        return self._store.get_duration_ratios()

    def _select_backend(self, task: Task) -> Backend:
        if os.environ.get("SGDLAB_DASK"):
            return "cluster"
        if not task.requirements.gpu:
            return "cpu"
        reason = get_gpu_unavailable_reason()
        if reason not in (None, NO_GPU_REASON) and not self._has_reported_gpu_fallback:
            print(f"Training on the CPU, because {reason}")
            self._has_reported_gpu_fallback = True
        return "cpu" if reason else "gpu"

    def _get_queue(self, backend: Backend) -> PriorityThreadPool:
        """Return the queue of `backend`, created on first use, so cache hits start nothing."""
        self._check_cancelled()
        if backend in self._queues:
            return self._queues[backend]
        if self._study_directory and not self._queues:
            self._commit = find_git_commit(self._study_directory)
        if backend == "cluster":
            from sgdlab.execution.cluster import Cluster

            queue = PriorityThreadPool(get_worker_count(MAX_CLUSTER_TASKS))
            self._cluster = self._exit_stack.enter_context(Cluster(os.environ["SGDLAB_DASK"]))
            worker_count = self._cluster.count_threads()
            self._cluster.monitor_thread_count(queue.set_concurrency)
        elif backend == "gpu":
            worker_count = get_worker_count(TASKS_PER_GPU) * len(list_usable_gpus())
            queue = PriorityThreadPool(worker_count)
        else:
            queue = PriorityThreadPool(worker_count := get_worker_count())
            self._cores = CorePool(worker_count)
            self._processes = self._exit_stack.enter_context(ProcessPool(worker_count))
        self._exit_stack.callback(queue.shutdown)
        self._queues[backend], self._worker_counts[backend] = queue, worker_count
        return queue

    def _check_cancelled(self) -> None:
        if self._is_closed:
            raise TaskCancelled

    def _compute_result(
        self, key: str, task: Task, data: PreparedData | None, backend: Backend
    ) -> Any:
        if self._first_error:  # the study is about to fail
            raise self._first_error
        try:
            with (
                self._store.lock_task(key, self._check_cancelled) as checkpoint_path,
                self._progress.track_task(key, task) if self._progress else nullcontext(),
            ):
                # Another process may have finished the task while it held the lock.
                if not (entry := self._store.get(key, task.requirements.attachment)):
                    entry = self._dispatch_task(task, data, checkpoint_path, backend)
                    self._save_entry(key, task, entry := entry | {"commit": self._commit})
        except Exception as error:
            self._first_error = self._first_error or error
            raise
        return get_result(entry)

    def _save_entry(self, key: str, task: Task, entry: dict[str, Any]) -> None:
        estimate = task.duration_estimate
        self._store.put(key, entry)
        self._store.record_duration(estimate, entry["seconds"])
        self._duration_ratios.setdefault(estimate.kind, entry["seconds"] / estimate.seconds)

    def _dispatch_task(
        self, task: Task, data: PreparedData | None, checkpoint_path: Path, backend: Backend
    ) -> Any:
        """Execute `task` on `backend`, and return its store entry."""
        if self._cluster:
            priority = self._compute_priority(task)
            return self._cluster.execute_task(task, data, checkpoint_path, priority)
        action = partial(execute_task, task, task.code_digest, data, checkpoint_path)
        if backend == "gpu":
            return action(self._check_cancelled)
        core_count = 1 if os.environ.get("SGDLAB_WORKERS") else task.requirements.threads
        with self._cores.reserve(core_count):
            self._check_cancelled()
            if task.requirements.compiled:
                return action(self._check_cancelled)
            return self._processes.run(action)
