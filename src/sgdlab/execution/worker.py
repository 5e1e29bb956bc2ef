"""Executes one task: in a thread, in a local worker, or as the main module on a Dask worker."""

import json
import os
import pickle
import platform
import sys
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from sgdlab.core.checkpoints import Checkpoint
from sgdlab.core.tasks import Task
from sgdlab.data.prepared import Data, PreparedData
from sgdlab.execution.processes import initialize_worker
from sgdlab.utils.errors import StudyError
from sgdlab.utils.inline_classes import import_inline_classes


class _CancellableCheckpoint(Checkpoint):
    """Calls `check_cancelled` at the end of each epoch, since a thread cannot be killed."""

    def __init__(self, path: Path | None, check_cancelled: Callable[[], None]) -> None:
        super().__init__(path)
        self._check_cancelled = check_cancelled

    def record_epoch(self) -> None:
        self._check_cancelled()
        super().record_epoch()


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of the numerical libraries, without build labels such as +cpu."""
    return {name: version(name).split("+")[0] for name in ("numpy", "scipy", "numba", "torch")}


@cache
def _describe_machine() -> dict[str, Any]:
    from llvmlite.binding import get_host_cpu_name

    system = f"{platform.system()} {platform.machine()}"
    return {"processor": get_host_cpu_name(), "cores": os.cpu_count(), "system": system}


def execute_task(
    task: Task,
    code_digest: str,
    data: Data | PreparedData | None,
    checkpoint_path: Path | None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> dict[str, Any]:
    """Execute `task` on `data`, resuming from `checkpoint_path`, and return its store entry.

    Raises a StudyError unless the task's code has the digest `code_digest`, before and after.
    `check_cancelled` is called at each epoch, and may raise an exception to stop the task.
    """
    task.require_unchanged_code(code_digest)
    checkpoint = _CancellableCheckpoint(checkpoint_path, check_cancelled)
    result = task.execute(data.load() if isinstance(data, PreparedData) else data, checkpoint)
    task.require_unchanged_code(code_digest)
    gpu = result.get("gpu") if isinstance(result, dict) else None
    return {
        # As the store will return it, so that a record does not depend on which tasks were cached.
        "result": json.loads(json.dumps(result)),
        "seconds": round(checkpoint.total_seconds, 4),
        "laps": checkpoint.elapsed_seconds,
        "hardware": gpu or _describe_machine()["processor"],
        "machine": _describe_machine() | {"gpu": gpu},
        "versions": {"python": platform.python_version()} | get_library_versions(),
    }


def execute_cluster_task(parent_pid: int, entry_path: Path) -> None:
    """Execute the task that `Cluster` pickled to the standard input, and write `entry_path`."""
    initialize_worker(parent_pid)
    expected_versions, task, code_digest, checkpoint_name = pickle.load(sys.stdin.buffer)
    data = pickle.load(sys.stdin.buffer)
    import_inline_classes(pickle.load(sys.stdin.buffer))
    for name, actual in get_library_versions().items():
        if actual != (expected := expected_versions[name]):
            sys.exit(f"the worker has {name} {actual}, but the experiment has {expected}")
    try:
        entry = execute_task(task, code_digest, data, entry_path.with_name(checkpoint_name))
    except StudyError as error:
        sys.exit(str(error))
    entry_path.write_text(json.dumps(entry))


if __name__ == "__main__":
    execute_cluster_task(int(sys.argv[1]), Path(sys.argv[2]))
