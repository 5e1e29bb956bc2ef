"""Distinguishes a user's scripts, notebooks and source files from installed packages."""

import site
import sys
import sysconfig
from functools import cache
from pathlib import Path

from sgdlab.utils.code_digests import get_top_level_name


@cache
def _list_library_directories() -> list[Path]:
    paths = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [Path(path).resolve() for path in paths]


def is_local_module(name: str | None) -> bool:
    """Return whether the module `name` is a script, a notebook or an uninstalled source file."""
    if name == "__main__" or name not in sys.modules:
        return True
    attributes = vars(sys.modules[name])
    file = attributes.get("__file__") or ""
    # A directory without `__init__.py` has no file.
    paths = [file] * file.endswith(".py") if file else list(attributes.get("__path__", ()))
    return get_top_level_name(name) != "sgdlab" and any(map(is_local_path, paths))


def is_local_path(path: str) -> bool:
    """Return whether `path` is outside the standard library and the installed packages."""
    return not any(map(Path(path).resolve().is_relative_to, _list_library_directories()))
