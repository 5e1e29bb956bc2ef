"""Gives import paths to the classes that `compare` receives from a notebook or a script.

Such an inline class has the path `sgdlab_inline.c<digest>.<name>`, where the digest covers its
code. Workers receive it pickled by value.
"""

import io
import pickle
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FunctionType
from typing import Any

import cloudpickle

from sgdlab.utils.local_modules import is_local_module

INLINE_PACKAGE = "sgdlab_inline"
_objects: dict[str, Any] = {}  # by path: registered in this process, or loaded from a pickle
_pickles: dict[str, Path | bytes] = {}
_instances: dict[str, Any] = {}
_directories: list[Path] = []


def is_inline(path: str) -> bool:
    """Return whether the import path `path` names an inline class."""
    return path.startswith(f"{INLINE_PACKAGE}.")


def get_display_name(path: str) -> str:
    """Return the name of the class at the import path `path` in error messages."""
    return path.rpartition(".")[2] if is_inline(path) else path


@contextmanager
def open_inline_registry() -> Iterator[Path]:
    """Yield a temporary directory. On exit, delete it and unregister every inline class."""
    with TemporaryDirectory(prefix="sgdlab-") as directory:
        _directories.append(Path(directory))
        try:
            yield Path(directory)
        finally:
            _directories.pop()
            for table in () if _directories else (_objects, _pickles, _instances):
                table.clear()


def register_inline_class(definition: Any, instance: Any = None, context: Any = None) -> str:
    """Return a path for the class or function `definition`, valid until the registry closes.

    The path also identifies the attributes of `instance`, and the value `context`.
    """
    from sgdlab.utils.value_digests import compute_value_digest

    attributes = None if instance is None else vars(instance)
    digest, local_modules = compute_value_digest([definition, attributes, context])
    name = definition.__name__ if definition.__name__.isidentifier() else "function"
    path = f"{INLINE_PACKAGE}.c{digest}.{name}"
    # A file: a class may refer to large global variables, and every task carries the registry.
    file = _directories[0] / f"{digest}.pickle"
    with ExitStack() as cleanup:
        # By value, since a worker would import the file as it is now, not as the caller did.
        for module_name in local_modules - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[module_name])
            cleanup.callback(cloudpickle.unregister_pickle_by_value, sys.modules[module_name])
        _ValuePickler(cleanup.enter_context(file.open("wb"))).dump(definition)
    _objects[path], _pickles[path], _instances[path] = definition, file, instance
    return path


def load_inline_class(path: str) -> Any:
    """Return the class or function that was registered as `path`, here or by the caller."""
    if path not in _objects:
        source = _pickles[path]
        _objects[path] = pickle.loads(source.read_bytes() if isinstance(source, Path) else source)
    return _objects[path]


def copy_inline_instance(path: str) -> Any:
    """Return a deep copy of the instance that this process registered with the class `path`.

    Unlike with `deepcopy`, a closure among its attributes then refers to the copy.
    """
    return pickle.loads(pickle_with_inline_classes(_instances[path]))


def pickle_with_inline_classes(value: Any) -> bytes:
    """Return a pickle of `value` that refers to its local classes and functions by inline path.

    Loading a class that was pickled by value would overwrite the methods of the caller's class.
    """
    _ReferencePickler(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()


def export_inline_classes(embed: bool = False) -> dict[str, Path | bytes]:
    """Return the registry for `import_inline_classes`; with `embed`, for another machine."""
    return {
        path: source.read_bytes() if embed and isinstance(source, Path) else source
        for path, source in list(_pickles.items())
    }


def import_inline_classes(pickles: Mapping[str, Path | bytes]) -> None:
    """Make the classes in `pickles`, from `export_inline_classes`, available in this worker."""
    if not _directories:  # a thread of the registering process has them already
        for path in _objects.keys() - pickles.keys():
            del _objects[path]
        _pickles.clear()
        _pickles.update(pickles)


class _ValuePickler(cloudpickle.Pickler):
    """Also pickles a local function under `functools.cache` by value."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "cache_clear") and is_local_module(value.__module__):
            return _create_cached_function, (value.__wrapped__, value.cache_parameters())
        return super().reducer_override(value)


class _ReferencePickler(_ValuePickler):
    def reducer_override(self, value: Any) -> Any:
        is_function = isinstance(value, FunctionType) and not value.__closure__
        if (is_function or isinstance(value, type)) and is_local_module(value.__module__):
            return load_inline_class, (register_inline_class(value),)
        return super().reducer_override(value)


def _create_cached_function(function: Any, cache_parameters: dict[str, Any]) -> Any:
    return lru_cache(**cache_parameters)(function)
