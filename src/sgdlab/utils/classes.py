"""Imports problem and optimizer classes by path, and verifies that their code is as planned."""

import sys
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from sgdlab.utils.code_digests import (
    UNTRACKED_LIBRARIES,
    USER_CODE_DIRECTORIES,
    USER_OPTIMIZERS_DIRECTORY,
    compute_code_digest,
    compute_package_digest,
    find_code_files,
    get_top_level_name,
    is_package_file,
    summarize_file,
)
from sgdlab.utils.digests import compute_digest, compute_file_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import list_files
from sgdlab.utils.global_state import import_in_isolation
from sgdlab.utils.inline_classes import is_inline, load_inline_class

_STUDY_PACKAGES = frozenset(["sgdlab", *map(str, USER_CODE_DIRECTORIES)])
_NON_DATA_SUFFIXES = (".py", ".md", ".log")


def locate_class(path: str, home: Path) -> tuple[Any, str]:
    """Return the class at the import path `path`, and the digest of its code.

    Raises a StudyError that suggests the directory `home` if DVC would miss a change to that code.
    """
    try:
        value = _import_class(path)
    except Exception as error:  # the user's module may raise anything
        raise StudyError(f"cannot be imported: {type(error).__name__}: {error}") from None
    if not isinstance(value, type):
        raise StudyError("is not a class")
    for file in sorted(find_code_files(path.replace(":", "."))):
        if not (is_package_file(file) or any(map(file.is_relative_to, USER_CODE_DIRECTORIES))):
            raise StudyError(f"uses {file}, whose changes DVC would miss: move it to {home}/")
    return value, compute_class_digest(path)


def load_class(path: str, code: str) -> Any:
    """Return the class at `path`, provided that its digest is `code` or that `code` is empty."""
    return load_inline_class(path) if is_inline(path) else load_imported_class(path, code)


@cache
def load_imported_class(path: str, code: str) -> Any:
    """Return `load_class(path, code)` for a class that is not inline, checked once per process."""
    require_unchanged_class(path, code)
    return _import_class(path)


def require_unchanged_class(path: str, code: str) -> None:
    """Raise a StudyError if the digest of the class at `path` differs from a nonempty `code`."""
    if code and compute_class_digest(path) != code:
        raise _create_changed_code_error(path)


def require_unchanged_kernels(path: str, kernel_code: str, include_gpu: bool) -> None:
    """Raise a StudyError if `compute_kernel_digest` differs from a nonempty `kernel_code`."""
    if kernel_code and compute_kernel_digest(path, include_gpu) != kernel_code:
        raise _create_changed_code_error(path)


def find_class_files(path: str, include_presentation: bool = False) -> set[Path]:
    """Return the files of sgdlab and of the study that the class at `path` consists of.

    They exclude sgdlab's kernels, and all non-numerical code unless `include_presentation`.
    """
    module = path.replace(":", ".")
    if get_top_level_name(module) not in _STUDY_PACKAGES:
        return set()
    return find_code_files(module, numerical_only=not include_presentation, include_kernels=False)


def compute_class_digest(path: str) -> str:
    """Return a digest of the class at `path`: of its files, its data and the packages it uses."""
    if is_inline(path):
        return compute_digest(path)
    files, top_level_name = find_class_files(path), get_top_level_name(path.replace(":", "."))
    if top_level_name == "sgdlab":
        module = _import_class(path).__module__  # `path` may be a re-export, as sgdlab.AccSGD is
        return compute_code_digest(files | find_class_files(module))
    is_user_optimizer = top_level_name == str(USER_OPTIMIZERS_DIRECTORY)
    # An optimizer may open any of these files, at any step.
    data_digests = {
        file.as_posix(): compute_file_digest(file)
        for file in (list_files(USER_OPTIMIZERS_DIRECTORY) if is_user_optimizer else [])
        if file.suffix not in _NON_DATA_SUFFIXES
    }
    package_digests = list(map(compute_package_digest, sorted(_find_packages(path, files))))
    return compute_digest([compute_code_digest(files), data_digests, package_digests])


def compute_kernel_digest(path: str, include_gpu: bool) -> str:
    """Return a digest of sgdlab's kernels that the class at `path` uses.

    The `gpu_*` modules count only if `include_gpu`.
    """
    modules = [path.replace(":", "."), *(base.__module__ for base in _import_class(path).__mro__)]
    modules = [name for name in modules if get_top_level_name(name) in _STUDY_PACKAGES]
    files = find_code_files(*modules) - find_code_files(*modules, include_kernels=False)
    return compute_code_digest(f for f in files if include_gpu or not f.name.startswith("gpu_"))


def _find_packages(path: str, files: set[Path]) -> set[str]:
    """Return the installed packages that the class at `path` and its `files` derive from or use."""
    ignored_names = {"", *_STUDY_PACKAGES, *UNTRACKED_LIBRARIES, *sys.stdlib_module_names}
    base_modules = {base.__module__ for base in _import_class(path).__mro__}
    packages = set(map(get_top_level_name, [path.replace(":", "."), *base_modules])) - ignored_names
    sources = [file for file in files if not is_package_file(file)]
    for module in base_modules:
        file_name = getattr(sys.modules.get(module), "__file__", None) or ""
        if get_top_level_name(module) in packages and file_name.endswith(".py"):
            sources.append(Path(file_name))
    imports = (name for file in sources for name in summarize_file(file).imports)
    packages |= set(map(get_top_level_name, imports)) - ignored_names
    if any(name.startswith("torch.optim.") for name in base_modules - {"torch.optim.optimizer"}):
        packages.add("torch.optim")
    return packages


def _import_class(path: str) -> Any:
    if is_inline(path):
        return load_inline_class(path)
    if get_top_level_name(path.replace(":", ".")) != "sgdlab":
        import_in_isolation(path)
    try:
        return resolve_name(path)
    except AttributeError:  # the dotted form raises this for a module whose import fails
        return resolve_name(path if ":" in path else ":".join(path.rsplit(".", 1)))


def _create_changed_code_error(path: str) -> StudyError:
    return StudyError(
        f"the code of {path} is not the code that the experiment was planned with. "
        "Install the same version everywhere, then run `dvc repro -f -s plan`. Files in "
        f"{USER_OPTIMIZERS_DIRECTORY}/ count too, so write logs elsewhere."
    )
