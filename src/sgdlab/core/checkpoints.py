"""Checksummed archives on disk, and the checkpoints of a run, which are such archives."""

import io
import json
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import open_atomic
from sgdlab.utils.stopwatch import stopwatch

RestoreState = Callable[[bytes], None]
# A state above LARGE_STATE_BYTES is saved at no more than this rate, to bound the overhead.
LARGE_STATE_BYTES, STATE_BYTES_PER_SECOND = 2e6, 4e7
# The same for the record, which grows with each epoch and is far slower to encode. The interval
# between checkpoints grows with it, so their total cost is linear in the number of epochs.
LARGE_RECORD_BYTES, RECORD_BYTES_PER_SECOND = 1e4, 5e5


def write_archive(path: Path, record: Any, state: bytes = b"") -> int:
    """Write `record` as JSON and `state` to the ZIP file `path`. Return the length of the JSON."""
    encoded = json.dumps(record)
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr("record", encoded, zipfile.ZIP_DEFLATED)
        archive.writestr("state", state)
    return len(encoded)


def read_archive(path: Path, restore: RestoreState = lambda state: None) -> Any:
    """Pass the state in `path` to `restore` and return the record, or None if there is no file.

    A corrupt file is deleted and counts as missing. Any other failure raises an exception, so that
    no run continues from a partially restored state.
    """
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            record, state = json.loads(archive.read("record")), archive.read("state")
    except MemoryError:
        raise
    except Exception as error:  # a corrupt header raises many exception types
        print(f"Discarding the corrupt file {path}: {error}")
        with suppress(OSError):  # the store may be read-only
            path.unlink()
        return None
    try:
        restore(state)
    except Exception as error:
        raise StudyError(
            f"cannot resume from {path}: {type(error).__name__}: {error}\n"
            "The file is kept. Run again, or delete it to restart that run."
        ) from None
    return record


def read_elapsed_seconds(path: Path) -> list[float]:
    """Return the `elapsed_seconds` of the checkpoint `path`, or [] if it is missing or corrupt.

    The file is left unchanged: only its run may delete it.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            _, elapsed_seconds = json.loads(archive.read("record"))
    except Exception:
        return []
    return list(elapsed_seconds)


class Checkpoint:
    """Saves and restores a run's progress, and times the run across interruptions.

    If `path` is None, nothing is written.
    """

    def __init__(self, path: Path | None = None) -> None:
        self.path = path
        self.elapsed_seconds: list[float] = []  # cumulative, at the end of each epoch
        self._start_time = self._save_time = stopwatch.now()
        self._record_bytes = 0  # of the last checkpoint written

    @property
    def total_seconds(self) -> float:
        """The duration of the run so far, including the part before it resumed."""
        return stopwatch.now() - self._start_time

    def record_epoch(self) -> None:
        """Append `total_seconds` to `elapsed_seconds`."""
        self.elapsed_seconds.append(round(self.total_seconds, 4))

    def save(self, record: Any, state: bytes = b"") -> None:
        """Write the JSON-serializable `record` and `state`, unless that exceeds a rate limit."""
        interval = stopwatch.now() - self._save_time
        state_limit = max(LARGE_STATE_BYTES, interval * STATE_BYTES_PER_SECOND)
        record_limit = max(LARGE_RECORD_BYTES, interval * RECORD_BYTES_PER_SECOND)
        if self.path and len(state) <= state_limit and self._record_bytes <= record_limit:
            self._record_bytes = write_archive(self.path, [record, self.elapsed_seconds], state)
            self._save_time = stopwatch.now()

    def resume(self, restore: RestoreState = lambda state: None) -> Any:
        """Pass the saved state to `restore` and return the saved record, or None if there is none.

        Timing starts here, so that it excludes imports and setup.
        """
        saved = self.path and read_archive(self.path, restore)
        record, self.elapsed_seconds = saved or (None, [])
        self._start_time = stopwatch.now() - max(self.elapsed_seconds, default=0)
        return record
