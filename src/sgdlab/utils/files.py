"""File listings and atomic writes."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from sgdlab.utils.errors import StudyError

IGNORED_NAMES = ("__pycache__", "__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to a StudyError that names `path`."""
    try:
        yield
    except OSError as error:
        raise StudyError(
            f"cannot write {path}: {error.strerror or error}. "
            "Finished work is kept: fix this and run again."
        ) from None


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary binary file, which replaces `path` if the block succeeds."""
    temporary_path = path.with_name(f"{path.name}.{uuid.uuid4().hex[:8]}.partial")
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary_path.open("wb") as file:
                yield file
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)


def resolve_workspace_path(path: Path | str = "") -> Path:
    """Return `path` in the original workspace.

    DVC runs a queued or --temp experiment in a copy that lacks the git-ignored files.
    """
    return Path(os.environ.get("DVC_ROOT", ""), path)


def is_ignored_name(name: str) -> bool:
    """Return whether `name` is a hidden, backup or system file; .dvcignore lists common ones."""
    return name.startswith(".") or name.endswith("~") or name in IGNORED_NAMES


def list_files(path: Path) -> list[Path]:
    """Return the file `path`, or the files at any depth under it, sorted, except ignored ones."""
    files = [path] if path.is_file() else filter(Path.is_file, path.rglob("*"))
    return sorted(
        file for file in files if not any(map(is_ignored_name, file.relative_to(path).parts))
    )


def write_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, in UTF-8."""
    with open_atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    """Write `value` to `path` atomically, as JSON. NaN and infinity raise a ValueError."""
    write_text(path, json.dumps(value, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> Any:
    """Return the value in the JSON file `path`."""
    return json.loads(path.read_bytes())
