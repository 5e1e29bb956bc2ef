"""The functions that a Dask worker calls. They are sent by value, and import no sgdlab code."""

import hashlib
import io
import json
import os
import shutil
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from distributed import get_client, get_worker


def run_attempt(
    source: bytes, task: bytes, data: bytes, attempt_id: str, checkpoints: dict[str, bytes]
) -> tuple[bool, Any] | None:
    """Run the task on a copy of `source`. Return (True, result) or (False, error output).

    `checkpoints` maps file names to contents. If Dask repeats this call because a worker was lost,
    they are out of date: return None, so that the client submits the latest ones.
    """
    client, worker = get_client(), get_worker()
    if client.get_metadata(attempt_id, None):
        return None
    client.set_metadata(attempt_id, worker.address)
    directory = Path(worker.local_directory, attempt_id)
    directory.mkdir()
    try:
        for name, content in checkpoints.items():
            (directory / name).write_bytes(content)
        return run_task_process(source, task + data, directory)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def run_task_process(source: bytes, stdin: bytes, directory: Path) -> tuple[bool, Any]:
    """Run the worker module of the archive `source` on `stdin`, and return as `run_attempt` does.

    The process writes its checkpoints and result in `directory`. If killed, it is restarted once.
    """
    root = directory.with_name("sgdlab-" + hashlib.sha256(source).hexdigest()[:24])
    if not root.exists():
        zipfile.ZipFile(io.BytesIO(source)).extractall(directory / "source")
        with suppress(OSError):  # another thread has extracted the same archive
            (directory / "source").rename(root)
    entry_path = directory / "entry.json"
    for _ in range(2):
        process = subprocess.run(
            [sys.executable, "-m", "sgdlab.execution.worker", str(os.getpid()), str(entry_path)],
            input=stdin,
            cwd=root,
            env=_create_environment(root),
            capture_output=True,
        )
        if not process.returncode:
            return True, json.loads(entry_path.read_bytes())
        if process.returncode > 0:
            return False, process.stderr.decode(errors="replace")
    return (
        False,
        f"its process was killed twice (signal {-process.returncode}); is it out of memory?",
    )


def read_checkpoints(
    attempt_id: str, known_mtimes: dict[str, int], dask_worker: Any
) -> dict[str, tuple[int, bytes]]:
    """Return the modification time and content of each checkpoint that has changed, by name."""
    checkpoints = {}
    for file in Path(dask_worker.local_directory, attempt_id).glob("*.epoch"):
        if (mtime := file.stat().st_mtime_ns) != known_mtimes.get(file.name):
            checkpoints[file.name] = mtime, file.read_bytes()
    return checkpoints


def _create_environment(root: Path) -> dict[str, str]:
    inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    paths = os.pathsep.join(str(Path(path).absolute()) for path in (str(root), *inherited))
    # Dask's nanny sets this, which makes malloc return every freed tensor to the system.
    environment = os.environ | {"PYTHONPATH": paths}
    environment.pop("MALLOC_TRIM_THRESHOLD_", None)
    return environment
