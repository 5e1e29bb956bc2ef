"""An output directory, owned by the command that first writes to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sgdlab.utils.digests import compute_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import write_text
from sgdlab.utils.locks import hold_lock

# Holds the digest of the command. The names of the lock file and of temporary files extend it.
MARKER_FILE = ".sgdlab-output"


@contextmanager
def lock_output_directory(directory: Path, command: Any) -> Iterator[None]:
    """Lock `directory`, which must be new, empty, or written by an equal `command`.

    `command` is JSON-serializable and holds all arguments and parameters.
    """
    marker_text = compute_digest(command) + "\n"
    _check_ownership(directory, marker_text)
    with hold_lock(directory / f"{MARKER_FILE}.lease", f"the output directory {directory}"):
        _check_ownership(directory, marker_text)  # the previous holder may have written to it
        write_text(directory / MARKER_FILE, marker_text)
        yield


def _check_ownership(directory: Path, marker_text: str) -> None:
    if not directory.exists():
        return
    if directory.is_dir() and all(p.name.startswith(MARKER_FILE) for p in directory.iterdir()):
        return
    if not (directory / MARKER_FILE).is_file():
        raise StudyError(f"{directory} is not an empty directory; nothing was changed")
    if (directory / MARKER_FILE).read_bytes() != marker_text.encode():
        raise StudyError(
            f"{directory} holds the results of a command with other arguments or parameters; "
            "nothing was changed. Name another directory, or delete this one: the finished runs "
            "are in the store."
        )
