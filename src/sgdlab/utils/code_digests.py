"""Digests of modules together with the modules that they import.

By default they cover numerical code only, as a cache key does. With `numerical_only=False` they
cover all but comments, docstrings and layout, as the digest in a stage's job file does.
"""

from collections.abc import Iterable
from functools import cache
from importlib.util import find_spec, resolve_name
from pathlib import Path

from sgdlab.utils.digests import compute_digest, compute_file_digest
from sgdlab.utils.files import list_files
from sgdlab.utils.syntax_trees import SourceSummary, is_numerical, summarize_source

PACKAGE_DIRECTORY = Path(__file__).parents[1]
# Relative to the study's root. A directory with the name of a parameter would take that
# parameter's column in `dvc exp show`.
USER_OPTIMIZERS_DIRECTORY, USER_PROBLEMS_DIRECTORY = Path("own_optimizers"), Path("own_problems")
USER_CODE_DIRECTORIES = (USER_OPTIMIZERS_DIRECTORY, USER_PROBLEMS_DIRECTORY)
# A run records the versions of these libraries, but serves machines that have other versions.
UNTRACKED_LIBRARIES = frozenset(
    ["matplotlib", "numba", "numpy", "pandas", "PIL", "scipy", "torch", "torchvision"]
)
# Unlike binaries, these files are equal in every build of a release.
_TEXT_SUFFIXES = (".py", ".json", ".yaml", ".yml", ".toml", ".cfg", ".ini", ".csv", ".txt")
_sources_by_query: dict[tuple[object, ...], dict[Path, bytes]] = {}


def exclude_from_cache_key[Function](function: Function) -> Function:
    """Mark `function` as unable to change a result, and return it unchanged.

    Cache keys ignore its source and the modules that only it imports.
    """
    return function


def get_top_level_name(module: str) -> str:
    """Return the first component of the dotted name `module`."""
    return module.partition(".")[0]


@cache  # every run checks dozens of files, and comparing paths is slow
def is_package_file(file: Path) -> bool:
    """Return whether `file` is part of sgdlab."""
    return file.is_relative_to(PACKAGE_DIRECTORY)


def summarize_file(file: Path, numerical_only: bool = True) -> SourceSummary:
    """Return the digest and imports of `file`, or of its numerical code if `numerical_only`."""
    if not numerical_only:
        return summarize_source(file.read_bytes(), "all")
    return summarize_source(file.read_bytes(), "package" if is_package_file(file) else "user")


def compute_code_digest(files: Iterable[Path], numerical_only: bool = True) -> str:
    """Return a digest of the code in `files`, independent of their names and order."""
    return compute_digest(sorted(summarize_file(file, numerical_only).digest for file in files))


def find_code_files(
    *modules: str, numerical_only: bool = True, include_kernels: bool = True
) -> set[Path]:
    """Return the files of sgdlab and of the study that `modules` consist of or import.

    Imports inside functions count too. Without `include_kernels`, sgdlab's `kernels` packages are
    not entered.
    """
    if any(get_top_level_name(module) != "sgdlab" for module in modules):
        return _follow_imports(modules, numerical_only, include_kernels)
    # Every run calls this, and following the imports takes far longer than reading the files.
    query = modules, numerical_only, include_kernels
    sources = _sources_by_query.get(query)
    if not (sources and all(f.exists() and f.read_bytes() == s for f, s in sources.items())):
        sources = {file: file.read_bytes() for file in _follow_imports(*query)}
        _sources_by_query[query] = sources
    return set(sources)


@cache
def compute_module_digest(*modules: str, numerical_only: bool = True) -> str:
    """Return the digest of `modules` and their imports, as of this process's first call."""
    files = find_code_files(*modules, numerical_only=numerical_only)
    return compute_code_digest(files, numerical_only)


@cache
def compute_package_digest(name: str) -> str:
    """Return the digest of the installed package `name`, as of this process's first call.

    It covers code and configuration files. All missing packages have the same digest.
    """
    spec = find_spec(name)
    directories = map(Path, (spec and spec.submodule_search_locations) or ())
    files = [f for path in directories for f in list_files(path) if f.suffix in _TEXT_SUFFIXES]
    files += [Path(spec.origin)] if spec and spec.origin and spec.has_location else []
    return compute_digest(sorted(map(compute_file_digest, files)))


def _follow_imports(
    modules: tuple[str, ...], numerical_only: bool, include_kernels: bool
) -> set[Path]:
    files, pending_names, visited_names = set[Path](), list(modules), {""}
    while pending_names:
        if (name := pending_names.pop()) in visited_names:
            continue
        visited_names.add(name)
        is_kernel = get_top_level_name(name) == "sgdlab" and "kernels" in name.split(".")
        if (is_kernel and not include_kernels) or (numerical_only and not is_numerical(name)):
            continue
        pending_names.append(name.rpartition(".")[0])
        for file, package in _list_candidate_files(name):
            if file.is_file():
                files.add(file)
                imports = summarize_file(file, numerical_only).imports
                pending_names += (resolve_name(imported, package) for imported in imports)
                break
    return files


@cache
def _list_candidate_files(module: str) -> tuple[tuple[Path, str], ...]:
    """Return the files that may define `module`, each with the base of its relative imports."""
    root = PACKAGE_DIRECTORY.parent if get_top_level_name(module) == "sgdlab" else Path()
    path = root.joinpath(*module.split("."))
    return (path / "__init__.py", module), (path.with_suffix(".py"), module.rpartition(".")[0])
