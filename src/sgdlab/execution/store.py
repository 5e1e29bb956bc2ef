"""The run store: the results of finished tasks by cache key, and checkpoints of unfinished ones."""

import base64
import json
import os
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from sgdlab.core.checkpoints import read_archive, read_elapsed_seconds, write_archive
from sgdlab.core.tasks import ATTACHMENT_KEY, DurationEstimate, MeasuredDuration, Task
from sgdlab.execution.weights import verify_weights
from sgdlab.utils.digests import compute_file_digest
from sgdlab.utils.files import open_atomic, resolve_workspace_path
from sgdlab.utils.locks import hold_lock

STORE_DIRECTORY = Path(".store")
DURATION_WINDOW = 100  # the number of recent tasks of a kind that determine its duration ratio


def get_provenance(entry: dict[str, Any]) -> dict[str, Any]:
    """Return the git commit, library versions and hardware that computed the store entry `entry`.

    The commit is None if it is unknown, as in the entries of earlier releases.
    """
    return {
        "commit": entry.get("commit"),
        "versions": entry["versions"],
        "hardware": entry["hardware"],
    }


def get_result(entry: dict[str, Any]) -> Any:
    """Return the result in the store entry `entry`. A training run's gains its "provenance"."""
    result = entry["result"]
    is_training_run = isinstance(result, dict) and "curve" in result
    return result | {"provenance": get_provenance(entry)} if is_training_run else result


class Store:
    """The store in `directory`. Its `finished/` may be merged into that of another machine."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory.absolute()
        self._finished_directory = self.directory / "finished"
        self._unfinished_directory = self.directory / "unfinished"
        self._durations_file = self.directory / "paces.jsonl"

    @classmethod
    def for_study(cls, root: Path | None = None) -> "Store":
        """Return the store at SGDLAB_STORE or .store, relative to `root` or else the workspace."""
        directory = Path(os.environ.get("SGDLAB_STORE") or STORE_DIRECTORY).expanduser()
        return cls(Path(root or resolve_workspace_path(), directory))

    def get(self, key: str, attachment: bool = False) -> Any:
        """Return the entry for `key`, or None if it or a required `attachment` is missing.

        A task's entry has the keys result, seconds, laps, commit, versions, hardware and machine.
        """
        entry = read_archive(self._finished_directory / f"{key}.zip")
        if entry and attachment and not self.find_attachment(key, entry):
            return None
        return entry

    def put(self, key: str, entry: dict[str, Any]) -> None:
        """Write `entry` under `key`. An attachment is moved from its result to a separate file."""
        if isinstance(result := entry["result"], dict) and ATTACHMENT_KEY in result:
            with open_atomic(path := self.get_attachment_path(key)) as file:
                file.write(base64.b64decode(result.pop(ATTACHMENT_KEY)))
            entry = entry | {"attachment_digest": compute_file_digest(path)}
        write_archive(self._finished_directory / f"{key}.zip", entry)

    def get_attachment_path(self, key: str) -> Path:
        """Return the path of the kept weights of `key`, whether or not they exist."""
        return self._finished_directory / f"{key}.pt"

    def find_attachment(self, key: str, entry: dict[str, Any]) -> Path | None:
        """Return the path of the entry's kept weights, or None if they are missing or corrupt."""
        path = self.get_attachment_path(key)
        return path if verify_weights(path, entry.get("attachment_digest")) else None

    def export_entries(self, keys: Iterable[str], path: Path) -> None:
        """Write the entries of `keys`, without attachments, as a ZIP file of `finished/`."""
        with open_atomic(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
            for key in sorted(keys):
                archive.write(self._finished_directory / f"{key}.zip", f"{key}.zip")

    @contextmanager
    def lock_task(self, key: str, on_poll: Callable[[], None] = lambda: None) -> Iterator[Path]:
        """Lock the task `key` against other processes, and yield the path for its checkpoint.

        `on_poll` is as in `hold_lock`. The checkpoint is deleted if the block succeeds.
        """
        lock_file = self._unfinished_directory / f"{key}.lease"
        # Two holders would compute the same result, and each write is atomic.
        with hold_lock(lock_file, f"the run {key}", allow_overlap=True, on_poll=on_poll):
            yield self._unfinished_directory / f"{key}.epoch"
            # The pattern also matches the temporary file of an interrupted write.
            for file in self._unfinished_directory.glob(f"{key}.*"):
                if ".lease" not in file.suffixes:
                    file.unlink(missing_ok=True)

    def get_partial_progress(self, key: str, task: Task) -> MeasuredDuration | None:
        """Return the progress of `task` at its last checkpoint under `key`, or None."""
        checkpoints = map(read_elapsed_seconds, self._unfinished_directory.glob(f"{key}*.epoch"))
        return task.get_partial_progress(max(checkpoints, key=len, default=[]))

    def record_duration(self, estimate: DurationEstimate, seconds: float) -> None:
        """Record that a task with the duration `estimate` took `seconds`."""
        with suppress(OSError):  # only time estimates need it, and the store may be read-only
            self.directory.mkdir(parents=True, exist_ok=True)
            with self._durations_file.open("a") as file:
                file.write(json.dumps([estimate.kind, seconds, estimate.seconds]) + "\n")

    def get_duration_ratios(
        self, partial_progress: Iterable[MeasuredDuration] = ()
    ) -> dict[str, float]:
        """Return measured over estimated seconds by kind, including `partial_progress`."""
        durations = defaultdict(list)
        file = self._durations_file
        for line in file.read_bytes().splitlines() if file.exists() else ():
            with suppress(ValueError):  # a full disk may have truncated the line
                kind, measured, estimated = json.loads(line)
                durations[kind].append((measured, estimated))
        for (kind, estimated), measured in partial_progress:
            durations[kind].append((measured, estimated))
        sums = {kind: np.sum(pairs[-DURATION_WINDOW:], axis=0) for kind, pairs in durations.items()}
        return {kind: float(measured / estimated) for kind, (measured, estimated) in sums.items()}
