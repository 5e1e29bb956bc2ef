"""Locks between processes and hosts, on any file system, which expire if the holder is killed.

They are leases: the holder refreshes its lock file, and a waiter takes over one that has not
changed for LEASE_SECONDS, or at once if its holder was a process of the same host. `flock` is
missing on some cluster file systems, and on others excludes only the processes of one host.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import SoftFileLease, Timeout

from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import report_write_errors

LEASE_SECONDS = 60.0
QUIET_SECONDS = 2.0  # a shorter wait prints no message
POLL_SECONDS = 0.1


@contextmanager
def hold_lock(
    path: Path,
    resource: str,
    on_contention: Callable[[], None] = lambda: None,
    allow_overlap: bool = False,
    on_poll: Callable[[], None] = lambda: None,
) -> Iterator[None]:
    """Hold the lock file `path`. `resource` names what it protects in the waiting message.

    `on_contention` is called once, if the lock is still taken after QUIET_SECONDS. A holder that
    is suspended for LEASE_SECONDS can lose the lock, which is an error unless `allow_overlap`.
    `on_poll` is then called every QUIET_SECONDS, and may raise an exception to end the wait.
    """
    lease = SoftFileLease(path, lease_duration=LEASE_SECONDS, poll_interval=POLL_SECONDS)

    def try_acquire(timeout: float) -> bool:
        with report_write_errors(path), suppress(Timeout):
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_empty_lock_file(path)
            lease.acquire(timeout)
        return bool(lease.is_locked)

    if not try_acquire(QUIET_SECONDS):
        print(
            f"Waiting for {resource}: another process holds {path}. If that process was killed, "
            f"its lock expires in {LEASE_SECONDS:g} s.",
            file=sys.stderr,
            flush=True,
        )
        on_contention()
        while not try_acquire(QUIET_SECONDS):
            on_poll()
    try:
        yield
    finally:
        lease.release()
    if lease.compromise and not allow_overlap:
        raise StudyError(
            f"this command lost its lock {path}, so another may have written to {resource} at the "
            "same time. Run it again: the finished runs are in the store."
        )


def _remove_empty_lock_file(path: Path) -> None:
    """A kill between creating and writing the file leaves it empty. filelock never expires that."""
    with suppress(FileNotFoundError):
        status = path.stat()
        if not status.st_size and time.time() - status.st_mtime > LEASE_SECONDS:
            path.unlink()
