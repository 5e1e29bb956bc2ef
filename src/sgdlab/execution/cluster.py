"""Runs tasks on a Dask cluster.

A task is sent with the experiment's code, and runs on that copy in a new process. So workers need
no shared file system, and experiments with different code can share them.
"""

import io
import pickle
import sys
import threading
import time
import uuid
import zipfile
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import cloudpickle

from sgdlab.core.tasks import Task
from sgdlab.data.prepared import PreparedData
from sgdlab.execution.worker import get_library_versions
from sgdlab.utils.code_digests import (
    PACKAGE_DIRECTORY,
    USER_CODE_DIRECTORIES,
    USER_OPTIMIZERS_DIRECTORY,
)
from sgdlab.utils.errors import StudyError, raises_exception
from sgdlab.utils.files import list_files, open_atomic
from sgdlab.utils.inline_classes import export_inline_classes

try:
    from distributed import Client, KilledWorker

    from sgdlab.execution import dask_worker
except ImportError:
    raise StudyError("SGDLAB_DASK is set, but Dask is missing: pip install distributed") from None

CONNECT_TIMEOUT_SECONDS = 15
CHECKPOINT_POLL_SECONDS = 1.0
MAX_TRANSFER_FRACTION = 0.05  # of the time, for fetching one task's checkpoints
MAX_LOST_WORKERS = 4  # consecutively, for one task, without a new checkpoint
NO_WORKERS_MESSAGE_SECONDS = 300


def _create_source_archive(input_files: tuple[str, ...]) -> bytes:
    """Return a ZIP archive of sgdlab, the user's code, and the `input_files` inside the study."""
    package_files = PACKAGE_DIRECTORY.rglob("*.py")
    files = {file.relative_to(PACKAGE_DIRECTORY.parent): file for file in package_files}
    files |= {file: file for path in USER_CODE_DIRECTORIES for file in path.rglob("*.py")}
    for path in (USER_OPTIMIZERS_DIRECTORY, *map(Path, input_files)):
        if not (path.is_absolute() or ".." in path.parts):
            files |= {file: file for file in list_files(path)}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name.as_posix()), files[name].read_bytes())
    return buffer.getvalue()


def _copy_by_value(function: Callable[..., Any]) -> Any:
    """Dask would pickle a function of an importable module by name; workers lack the module."""
    cloudpickle.register_pickle_by_value(module := sys.modules[function.__module__])
    try:
        copy = pickle.loads(cloudpickle.dumps(function))
    finally:
        cloudpickle.unregister_pickle_by_value(module)
    for value in (copy, *copy.__globals__.values()):
        if getattr(value, "__module__", None) == function.__module__:
            value.__module__ = "__main__"  # or the scheduler would try to import it
    return copy


class Cluster:
    """A connection to the Dask scheduler at `address`."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._remote_run_attempt = _copy_by_value(dask_worker.run_attempt)
        self._remote_read_checkpoints = _copy_by_value(dask_worker.read_checkpoints)
        self._next_message_time = 0.0
        try:
            self._client = Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise StudyError(f"SGDLAB_DASK: cannot connect to {address}: {error}") from None
        self._shared_futures: dict[Hashable, Any] = {}
        self._thread_counts: dict[str, int] = {}  # by worker
        self._task_counts: Counter[str | None] = Counter()  # in flight, by worker
        self._lock, self._closed = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self._client.close()

    def count_threads(self) -> int:
        """Return the total number of threads of the workers that are connected now."""
        self._thread_counts = self._client.nthreads()
        return sum(self._thread_counts.values())

    def monitor_thread_count(self, set_concurrency: Callable[[int], None]) -> None:
        """Call `set_concurrency` with the cluster's thread count, now and then every second.

        Dask would assign surplus tasks to workers at once, where their priorities are lost.
        """

        def update() -> None:
            set_concurrency(max(1, self.count_threads()))
            self._report_missing_workers()

        def poll_scheduler() -> None:
            while not self._closed.wait(1):
                raises_exception(update)  # the tasks report a lost scheduler

        update()
        threading.Thread(target=poll_scheduler, daemon=True).start()

    def _report_missing_workers(self) -> None:
        with self._lock:
            is_waiting = not self._thread_counts and self._task_counts.total() > 0
        if not is_waiting:
            self._next_message_time = 0.0
        elif time.monotonic() >= self._next_message_time:
            self._next_message_time = time.monotonic() + NO_WORKERS_MESSAGE_SECONDS
            print(
                f"Waiting for workers: the Dask scheduler at {self._address} has none.",
                file=sys.stderr,
                flush=True,
            )

    def execute_task(
        self, task: Task, data: PreparedData | None, checkpoint: Path, priority: float
    ) -> Any:
        """Execute `task` on `data` with Dask's `priority`, and return its store entry.

        Its checkpoints are copied to and from the path `checkpoint`.
        """
        input_files = task.requirements.files
        source = self._upload_once(input_files, lambda: _create_source_archive(input_files))
        inputs = self._upload_once(
            (data and data.path, frozenset(export_inline_classes())),
            lambda: (
                pickle.dumps(data and data.load()) + pickle.dumps(export_inline_classes(embed=True))
            ),
        )
        request = pickle.dumps((get_library_versions(), task, task.code_digest, checkpoint.name))
        lost_worker_count = 0
        while lost_worker_count < MAX_LOST_WORKERS:
            reply, has_advanced = self._run_attempt((source, request, inputs), checkpoint, priority)
            if reply:
                succeeded, entry_or_error = reply
                if not succeeded:
                    raise StudyError(f"a task failed on a Dask worker: {entry_or_error}")
                return entry_or_error
            lost_worker_count = 0 if has_advanced else lost_worker_count + 1
        raise StudyError(
            f"a task lost {MAX_LOST_WORKERS} Dask workers in a row without a new checkpoint; "
            "are they out of memory, or is their lifetime shorter than an epoch?"
        )

    def _run_attempt(
        self, arguments: tuple[Any, ...], checkpoint: Path, priority: float
    ) -> tuple[tuple[bool, Any] | None, bool]:
        """Return the reply, or None if the worker was lost, and whether a checkpoint advanced."""
        attempt_id, done = f"sgdlab-attempt-{uuid.uuid4().hex}", threading.Event()
        # A task may add a suffix of its own to the checkpoint's name.
        pattern = f"{checkpoint.stem}*{checkpoint.suffix}"
        initial_checkpoints = {
            file.name: file.read_bytes() for file in checkpoint.parent.glob(pattern)
        }
        mtimes: dict[str, int] = {}
        has_advanced, interval = False, CHECKPOINT_POLL_SECONDS
        with self._reserve_worker() as worker:
            options = {"workers": worker, "allow_other_workers": bool(worker), "priority": priority}
            future = self._client.submit(
                self._remote_run_attempt,
                *arguments,
                attempt_id,
                initial_checkpoints,
                pure=False,
                **options,
            )
            future.add_done_callback(lambda _: done.set())
            while not (done.wait(interval) or self._closed.is_set()):
                start = time.monotonic()
                for name, (mtime, content) in self._fetch_checkpoints(attempt_id, mtimes).items():
                    with open_atomic(checkpoint.with_name(name)) as file:
                        file.write(content)
                    mtimes[name] = mtime
                    has_advanced |= content != initial_checkpoints.get(name)
                transfer_seconds = time.monotonic() - start
                interval = max(CHECKPOINT_POLL_SECONDS, transfer_seconds / MAX_TRANSFER_FRACTION)
            with suppress(KilledWorker):
                return future.result(), has_advanced
        return None, has_advanced

    def _fetch_checkpoints(
        self, attempt_id: str, known_mtimes: dict[str, int]
    ) -> dict[str, tuple[int, bytes]]:
        """Return nothing if the worker cannot be reached: the task's future reports its loss."""
        with suppress(OSError):
            if (worker := self._client.get_metadata(attempt_id, None)) in self._thread_counts:
                replies = self._client.run(
                    self._remote_read_checkpoints,
                    attempt_id,
                    known_mtimes,
                    workers=[worker],
                    on_error="ignore",
                )
                return dict(replies.get(worker, {}))
        return {}

    @contextmanager
    def _reserve_worker(self) -> Iterator[str | None]:
        """Yield the worker with the most idle threads, or None if there is no worker.

        Dask itself prefers the workers that already hold the data, even while others are idle.
        """
        with self._lock:
            idle_counts = {
                worker: count - self._task_counts[worker]
                for worker, count in self._thread_counts.items()
            }
            selected = max(idle_counts, key=idle_counts.__getitem__, default=None)
            self._task_counts[selected] += 1
        try:
            yield selected
        finally:
            with self._lock:
                self._task_counts[selected] -= 1

    def _upload_once(self, key: Hashable, serialize: Callable[[], bytes]) -> Any:
        """Return a future of the bytes from `serialize`, which is called once for each `key`."""
        with self._lock:
            if key not in self._shared_futures:
                # Unlike scattered data, a task's result is recomputed if its worker dies.
                self._shared_futures[key] = self._client.submit(bytes, serialize(), pure=False)
            return self._shared_futures[key]
