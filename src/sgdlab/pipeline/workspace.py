"""Workarounds for git and DVC: untracked images, missing files, a corrupt lock, non-ASCII paths."""

import fcntl
import os
import subprocess
import sys
from pathlib import Path

from sgdlab.utils.code_digests import USER_CODE_DIRECTORIES
from sgdlab.utils.digests import compute_digest
from sgdlab.utils.errors import raises_exception
from sgdlab.utils.files import list_files, read_json, report_write_errors, resolve_workspace_path

_IGNORE_ALL_RULES = b"\n# Otherwise `dvc exp run` would commit these images.\n*\n!/.gitignore\n"


def exclude_from_git(directory: Path) -> None:
    """Make git ignore the files in `directory`, if that is inside the study.

    `dvc exp run` adds to git every dependency that git does not ignore.
    """
    # An experiment's copy of the study may refer to the workspace's directory by its absolute path.
    root = (resolve_workspace_path() if directory.is_absolute() else Path()).resolve()
    if not directory.is_dir() or root not in directory.resolve().parents:
        return
    command = ["git", "--literal-pathspecs", "ls-files", "--others", "--exclude-standard", "-z"]
    process = subprocess.run([*command, "--", directory.resolve()], cwd=root, capture_output=True)
    untracked_names = {Path(os.fsdecode(path)).name for path in process.stdout.split(b"\0")}
    if untracked_names - {"", ".gitignore"}:
        with report_write_errors(path := directory / ".gitignore"), path.open("ab") as file:
            file.write(_IGNORE_ALL_RULES)
        print(f"Wrote {path}, so that git ignores the images.")


def list_missing_user_files() -> list[Path]:
    """Return the workspace's user code files that a queued or --temp experiment's copy lacks."""
    root = resolve_workspace_path()
    files = (file for name in USER_CODE_DIRECTORIES for file in list_files(root / name))
    return [path for file in files if not (path := file.relative_to(root)).exists()]


def prepare_dvc_workspace(root: Path = Path()) -> None:
    """Repair what would keep DVC from running in the study `root`."""
    if (root / ".dvc").is_dir():
        _remove_truncated_lock(root / ".dvc" / "tmp" / "rwlock")
        _move_non_ascii_cache(root.resolve())


def _remove_truncated_lock(lock_file: Path) -> None:
    """DVC rewrites `lock_file` in place, and refuses to start once a full disk has truncated it."""
    if lock_file.exists() and raises_exception(lambda: read_json(lock_file)):
        with lock_file.with_suffix(".lock").open("a") as guard:
            fcntl.flock(guard, fcntl.LOCK_EX)  # as DVC does while it writes
            if raises_exception(lambda: read_json(lock_file)):
                lock_file.unlink()
                print(f"Removed {lock_file}, which was truncated.")


def _move_non_ascii_cache(root: Path) -> None:
    """A queued or --temp experiment fails or hangs if the path of DVC's cache is not ASCII."""
    data_home = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share")
    if str(root).isascii() or not str(data_home).isascii() or (root / ".dvc" / "cache").exists():
        return
    command = [sys.executable, "-m", "dvc", "cache", "dir"]
    if not subprocess.run(command, cwd=root, capture_output=True).stdout.isascii():
        cache = data_home / "sgdlab" / f"dvc-cache-{compute_digest(str(root))[:8]}"
        subprocess.run([*command, "--local", cache], cwd=root, check=True)
        print(f"DVC's queue cannot handle this study's path, so DVC's cache will be {cache}")
