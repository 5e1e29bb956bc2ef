"""`sgdlab init`: creates a study, which is a working copy of the pipeline and of this package."""

import shutil
import subprocess
from pathlib import Path

from sgdlab.pipeline.workspace import prepare_dvc_workspace
from sgdlab.utils.code_digests import PACKAGE_DIRECTORY
from sgdlab.utils.digests import compute_file_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import list_files, write_json

# Once created, these belong to the user, and an upgrade does not replace them.
USER_FILES = (
    ".dvc/config",
    "data/README.md",
    "images/README.md",
    "own_optimizers/__init__.py",
    "own_optimizers/qhm.py",
    "own_problems/__init__.py",
    "own_problems/text.py",
    "params.yaml",
)
# An upgrade merges these line by line.
PATTERN_FILES = (".dvc/.gitignore", ".dvcignore", ".gitattributes", ".gitignore")
# pyproject.toml puts the same paths into the wheel.
TEMPLATE_PATHS = (*USER_FILES, *PATTERN_FILES, "dvc.yaml", "stages")
# Holds the digest of each file as it was created, by which an upgrade detects the user's edits.
MANIFEST_FILE = ".sgdlab.json"


def list_template_files() -> dict[str, Path]:
    """Return the source of each file of a new study, by its relative path in the study.

    They include this package's code, which the user may edit in the study.
    """
    # In a wheel, or else in the checkout of an editable install.
    bundle = PACKAGE_DIRECTORY / "_pipeline"
    root = bundle if bundle.is_dir() else PACKAGE_DIRECTORY.parents[1]
    files = {f.relative_to(root): f for name in TEMPLATE_PATHS for f in list_files(root / name)}
    for file in list_files(PACKAGE_DIRECTORY):
        if not file.is_relative_to(bundle):
            files["src" / file.relative_to(PACKAGE_DIRECTORY.parent)] = file
    return {path.as_posix(): file for path, file in files.items()}


def write_manifest(directory: Path, files: dict[str, Path]) -> None:
    """Write the digests of `files`, as `list_template_files` returns them, to `directory`."""
    digests = {name: compute_file_digest(files[name]) for name in sorted(files)}
    write_json(directory / MANIFEST_FILE, digests)


def run_git(directory: Path | str, *arguments: str, check: bool = True) -> str:
    """Return the output of git with `arguments` in `directory`. With `check`, a failure raises."""
    process = subprocess.run(["git", *arguments], cwd=directory, capture_output=True, text=True)
    if check and process.returncode:
        command = " ".join(arguments)
        raise StudyError(f"git {command} failed in {directory}: {process.stderr.strip()}")
    return process.stdout.strip()


def initialize_repository(directory: Path | str) -> None:
    """Make `directory` a git repository with an author and a commit, as `dvc exp run` requires."""
    run_git(directory, "init")
    for key, default in (("user.name", "sgdlab"), ("user.email", "sgdlab@localhost")):
        if not run_git(directory, "config", key, check=False):
            run_git(directory, "config", key, default)
            print(f"git has no {key}, so this repository uses {default}.")
    run_git(directory, "add", "--all")
    run_git(directory, "commit", "--message", "Start the study")


def require_empty_directory(path: Path) -> None:
    """Raise a StudyError if `path` exists and is not an empty directory."""
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise StudyError(f"{path} is not an empty directory; nothing was changed")


def create_study(directory: Path) -> None:
    """Create and commit a study in `directory`, which must be new or empty."""
    require_empty_directory(directory)
    if not shutil.which("git"):
        raise StudyError("git is not installed, and DVC needs it")
    for name, source in (files := list_template_files()).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, directory / name)
    write_manifest(directory, files)
    initialize_repository(directory)
    prepare_dvc_workspace(directory)
