"""Mutual exclusion between the commands that write a study's `runs/` and output directories."""

import fcntl
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from time import sleep

from sgdlab.pipeline.layout import OUTPUT_DIRECTORIES, RUNS
from sgdlab.utils.files import report_write_errors
from sgdlab.utils.locks import hold_lock

DVC_DIRECTORY = Path(".dvc")
DVC_POLL_SECONDS = 1.0


def exclude_sgdlab_commands(
    on_contention: Callable[[], None] = lambda: None,
) -> AbstractContextManager[None]:
    """Return a lock that excludes other sgdlab commands. It calls `on_contention` if it waits."""
    return hold_lock(RUNS.path / "results.lease", "the study's result files", on_contention)


@contextmanager
def lock_results(on_contention: Callable[[], None]) -> Iterator[None]:
    """Exclude other sgdlab commands and DVC. `on_contention` is called once before waiting."""
    call_once = cache(on_contention)
    with exclude_sgdlab_commands(call_once), _exclude_dvc(call_once):
        yield


@contextmanager
def _exclude_dvc(on_contention: Callable[[], None]) -> Iterator[None]:
    """Register as a writer in DVC's own lock, since DVC deletes and restores outputs itself.

    A DVC command holds the repository's lock between stages, and its paths' locks during one.
    """
    if not (DVC_DIRECTORY.is_dir() and find_spec("dvc")):
        yield
        return
    from dvc.config import Config  # type: ignore[import-untyped]
    from dvc.fs import localfs  # type: ignore[import-untyped]
    from dvc.lock import LockError, make_lock  # type: ignore[import-untyped]
    from dvc.rwlock import rwlock  # type: ignore[import-untyped]

    lock_directory = (DVC_DIRECTORY / "tmp").resolve()
    with report_write_errors(lock_directory):
        lock_directory.mkdir(exist_ok=True)
    hardlink = Config(str(DVC_DIRECTORY))["core"].get("hardlink_lock", False)
    paths = [str(Path.cwd() / name) for name in (RUNS.path, *OUTPUT_DIRECTORIES)]
    with ExitStack() as stack:

        def try_acquire() -> bool:
            try:
                with make_lock(str(lock_directory / "lock"), lock_directory, False, hardlink):
                    stack.enter_context(
                        rwlock(str(lock_directory), localfs, "sgdlab run", [], paths, hardlink)
                    )
            except LockError:
                return False
            return True

        # Without either kind of lock, DVC cannot run here at all.
        if (hardlink or _supports_flock(lock_directory)) and not try_acquire():
            print(
                "Waiting for the study's result files: a DVC command is using them "
                f"(see {DVC_DIRECTORY / 'tmp' / 'rwlock'}).",
                file=sys.stderr,
                flush=True,
            )
            on_contention()
            while not try_acquire():
                sleep(DVC_POLL_SECONDS)
        yield


def _supports_flock(directory: Path) -> bool:
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        return False
    return True
