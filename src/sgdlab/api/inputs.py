"""The files that a problem's entry lists, and whether DVC detects changes to them."""

import os
from pathlib import Path

from sgdlab.data.sources import DOWNLOAD_DIRECTORY
from sgdlab.utils.code_digests import USER_PROBLEMS_DIRECTORY
from sgdlab.utils.digests import compute_digest, compute_file_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import list_files, resolve_workspace_path

# `plan` depends on this directory, except for the downloads in it. git ignores it.
USER_DATA_DIRECTORY = Path("data")


def compute_inputs_digest(key: str, names: list[str], images_directory: str | None) -> str:
    """Return a digest of the files and directories `names`, which `key` lists.

    In a study, which has an `images_directory`, they must be where DVC detects changes.
    """
    digests: dict[str, str] = {}
    for name in names:
        path = Path(name)
        if path.is_relative_to(USER_DATA_DIRECTORY):
            link_from_workspace(path)
        if not path.exists():
            raise StudyError(f"{key} lists {name}, which does not exist")
        if images_directory and not _is_dvc_dependency(path, Path(images_directory)):
            raise StudyError(
                f"{key} lists {name}, whose changes DVC would miss. Move it into "
                f"{USER_DATA_DIRECTORY}/, outside {DOWNLOAD_DIRECTORY}/; a single file may be "
                "a link there"
            )
        digests |= {file.as_posix(): compute_file_digest(file) for file in list_files(path)}
    return compute_digest(digests)


def compute_directory_stamp(directory: Path) -> str:
    """Return a digest of the names and sizes of the files in `directory`.

    That is far cheaper than reading images. DVC and the data's checksum detect other changes.
    """
    files = list_files(directory)
    return compute_digest([(str(f.relative_to(directory)), f.stat().st_size) for f in files])


def link_from_workspace(path: Path) -> None:
    """Link the git-ignored files at `path` into a queued or --temp experiment, which lacks them."""
    original = resolve_workspace_path(path)
    if _normalize_path(path).is_relative_to(Path.cwd()) and original.resolve() != path.resolve():
        for file in list_files(original):
            if not (link := path / file.relative_to(original)).exists():
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(file)


def _normalize_path(path: str | Path) -> Path:
    return Path(os.path.normpath(Path(path).absolute()))


def _is_dvc_dependency(path: Path, images_directory: Path) -> bool:
    path = _normalize_path(path)
    roots = USER_DATA_DIRECTORY, USER_PROBLEMS_DIRECTORY, images_directory
    for root in map(_normalize_path, roots):
        if path.is_relative_to(root) and not path.is_relative_to(
            _normalize_path(DOWNLOAD_DIRECTORY)
        ):
            # DVC does not follow a link to a directory.
            ancestors = [p for p in (path, *path.parents) if p != root and p.is_relative_to(root)]
            return not any(p.is_symlink() and p.is_dir() for p in (*ancestors, *path.rglob("*")))
    return False
