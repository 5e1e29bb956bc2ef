"""Local worker processes, which successive executors reuse, since importing torch takes seconds.

loky starts them without importing the caller's main module, so a script needs no main guard.
"""

import os
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from inspect import getattr_static
from pathlib import Path
from typing import Any, NamedTuple, Self

from joblib.externals.loky import BrokenProcessPool, ProcessPoolExecutor
from joblib.externals.loky.backend import get_context
from joblib.externals.loky.process_executor import TerminatedWorkerError

from sgdlab.execution.processes import initialize_worker
from sgdlab.utils.errors import StudyError
from sgdlab.utils.inline_classes import export_inline_classes, import_inline_classes

IDLE_TIMEOUT_SECONDS = 300
MAX_ATTEMPTS = 2


class _WorkerConfig(NamedTuple):
    """What cannot change during the life of a worker, because its imports depend on it."""

    worker_count: int
    directory: Path
    import_paths: list[str]


class _Workers(NamedTuple):
    # Not loky's reusable executor, which is a singleton that the caller's joblib uses too.
    executor: Any
    config: _WorkerConfig
    start_time: float


_idle_workers: list[_Workers] = []
_applied_environment: dict[str, str] = {}  # in a worker: the caller's variables, as last received


def _initialize_process(parent_pid: int, config: _WorkerConfig) -> None:
    initialize_worker(parent_pid)
    os.chdir(config.directory)
    sys.path[:] = config.import_paths
    _applied_environment.update(os.environ)


def _run_action(action: Callable[[], Any], environment: dict[str, str], inline_classes: Any) -> Any:
    # Only the differences, to keep the variables that the worker's own imports have set.
    for name in _applied_environment.keys() - environment.keys():
        os.environ.pop(name, None)
    os.environ.update(environment.items() - _applied_environment.items())
    _applied_environment.clear()
    _applied_environment.update(environment)
    import_inline_classes(inline_classes)
    return action()


def _has_modified_module(since: float) -> bool:
    """Return whether the file of any module that this process has imported is newer."""
    for module in list(sys.modules.values()):
        with suppress(OSError, TypeError):
            if since < Path(getattr_static(module, "__file__", None)).stat().st_mtime:
                return True
    return False


def _acquire_workers(config: _WorkerConfig) -> _Workers:
    """Return idle workers with `config` and no outdated modules, or else new ones."""
    with suppress(IndexError):
        while True:
            workers = _idle_workers.pop()
            if workers.config == config and not _has_modified_module(workers.start_time):
                return workers
            workers.executor.shutdown(kill_workers=True)
    executor = ProcessPoolExecutor(
        config.worker_count,
        timeout=IDLE_TIMEOUT_SECONDS,
        context=get_context("loky"),
        initializer=_initialize_process,
        initargs=(os.getpid(), config),
    )
    return _Workers(executor, config, time.time())


def shut_down_idle_workers() -> None:
    """Stop the workers that finished pools have kept, and wait for them to exit."""
    while _idle_workers:
        _idle_workers.pop().executor.shutdown()


class ProcessPool:
    """Calls functions in `worker_count` processes, which start on first use.

    They have the caller's current directory, `sys.path`, environment and inline classes.
    """

    def __init__(self, worker_count: int) -> None:
        import_paths = [str(Path(path).absolute()) for path in sys.path]
        self._config = _WorkerConfig(worker_count, Path.cwd(), import_paths)
        self._environment = dict(os.environ)
        self._workers: _Workers | None = None
        self._lock, self._is_closed = threading.Lock(), False

    def __enter__(self) -> Self:
        # loky replaces a worker whose memory has grown, as happens when it first imports torch.
        warnings.filterwarnings("ignore", "A worker stopped while some jobs")
        self._warning_filter = warnings.filters[0]
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """Kill the workers after an exception. Otherwise keep them for the next pool."""
        with self._lock:
            workers, self._workers, self._is_closed = self._workers, None, True
        if workers and error_type:
            workers.executor.shutdown(kill_workers=True)
        elif workers:
            _idle_workers.append(workers)
        with suppress(ValueError):
            warnings.filters.remove(self._warning_filter)  # type: ignore[attr-defined]

    def run(self, action: Callable[[], Any]) -> Any:
        """Return the result of `action` in a worker, retrying once if any worker is killed."""
        for _ in range(MAX_ATTEMPTS):
            with suppress(TerminatedWorkerError):
                return self._submit(action).result()
        raise StudyError(
            "a worker was killed twice, most likely for lack of memory. Finished work is kept: "
            "run again, with fewer SGDLAB_WORKERS or a smaller model"
        )

    def _submit(self, action: Callable[[], Any]) -> Future[Any]:
        arguments = action, self._environment, export_inline_classes()
        with self._lock:
            while not self._is_closed:
                self._workers = self._workers or _acquire_workers(self._config)
                try:
                    return self._workers.executor.submit(_run_action, *arguments)  # type: ignore[no-any-return]
                except BrokenProcessPool:  # loky stops all workers when one of them is killed
                    self._workers = None
        raise RuntimeError("the process pool is closed")
