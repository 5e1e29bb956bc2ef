"""Digests of objects in memory, including classes and functions that have no source file."""

import dis
import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
import torch
from joblib.hashing import NumpyHasher

from sgdlab.utils.code_digests import (
    UNTRACKED_LIBRARIES,
    compute_code_digest,
    compute_package_digest,
    find_code_files,
    get_top_level_name,
)
from sgdlab.utils.digests import compute_digest
from sgdlab.utils.local_modules import is_local_module, is_local_path
from sgdlab.utils.syntax_trees import PRESENTATION_METHODS

# These describe where or when a definition was executed, or are caches that Python fills later.
_IGNORED_ATTRIBUTES = frozenset(
    [
        *("__annotate_func__", "__annotations__", "__annotations_cache__", "__builtins__"),
        *("__cached__", "__dict__", "__doc__", "__file__", "__firstlineno__", "__loader__"),
        *("__module__", "__path__", "__slotnames__", "__spec__", "__weakref__", "_abc_impl"),
        *("__pydantic_core_schema__", "__pydantic_serializer__", "__pydantic_validator__"),
    ]
)


def compute_value_digest(value: Any) -> tuple[str, set[str]]:
    """Return the digest of `value`, and the names of the local modules that it refers to.

    The digest covers the bytecode of local classes and functions, the global variables that they
    read, and the code of the packages that they use. It is equal in every process.
    """
    hasher = _Hasher()
    pickle_digest = hasher.hash(value)
    local_modules = set(filter(is_local_module, hasher.module_names))
    modules = sorted(hasher.module_names - local_modules | hasher.imported_names)
    packages = set(map(get_top_level_name, modules)) - sys.stdlib_module_names
    packages -= {"", "sgdlab", *UNTRACKED_LIBRARIES}
    sgdlab_modules = (name for name in modules if name.startswith("sgdlab."))
    files = find_code_files(*sgdlab_modules, include_kernels=False)
    package_digests = list(map(_compute_current_package_digest, sorted(packages)))
    digest = compute_digest([pickle_digest, compute_code_digest(files), package_digests])
    return digest, local_modules & sys.modules.keys()


def _compute_current_package_digest(name: str) -> str:
    """A local package may be edited while a notebook runs, so its digest is not cached."""
    spec = find_spec(name)
    paths = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
    is_local = any(map(is_local_path, filter(None, paths)))
    return compute_package_digest.__wrapped__(name) if is_local else compute_package_digest(name)


class _Hasher(NumpyHasher):
    """Hashes a pickle stream that is never loaded, so a reduction only has to be distinctive."""

    dispatch_table = cloudpickle.Pickler.dispatch_table

    def __init__(self) -> None:
        super().__init__(hash_name="sha256")
        self.module_names = set[str]()  # of the objects hashed
        self.imported_names = set[str]()  # by import statements inside local functions

    def save(self, value: Any) -> None:
        # The base class sorts a set, but leaves a frozenset in its process-dependent order.
        super().save(set(value) if type(value) is frozenset else value)

    def reducer_override(self, value: Any) -> Any:
        # As state, the description is pickled after `value` is memoized, which ends cycles.
        description = self._describe_value(value)
        return NotImplemented if description is None else (dict, (), [description])

    def _describe_value(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):  # its pickle contains a memory address
            elements = value.detach().cpu().to_dense().clone(memory_format=torch.contiguous_format)
            content = elements.flatten().view(torch.uint8).numpy()
            return str(value.dtype), list(value.shape), value.requires_grad, content
        if isinstance(value, CodeType):
            return _describe_code(value)
        if hasattr(type(value), "cache_clear") and is_local_module(value.__module__):
            return [value.__wrapped__]
        if not isinstance(value, ModuleType | FunctionType | type) or value is dict:
            return None  # `dict` is the callable of every reduction
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        self.module_names.add(module or "__main__")
        if isinstance(value, ModuleType):
            return _get_attributes(value) if is_local_module(module) else module
        if not (is_local_module(module) or "<locals>" in value.__qualname__):
            return module, value.__qualname__
        if isinstance(value, type):
            return value.__name__, list(value.__bases__), _get_attributes(value)
        variables = {}
        for instruction in _iterate_instructions(value.__code__) if is_local_module(module) else ():
            name = instruction.argval
            if instruction.opname == "IMPORT_NAME":
                self.imported_names.add(name)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in value.__globals__:
                variables[name] = value.__globals__[name]
        defaults = value.__defaults__, value.__kwdefaults__
        return value.__code__, defaults, value.__closure__, variables, vars(value)


def _get_attributes(owner: type | ModuleType) -> dict[str, Any]:
    ignored_names = _IGNORED_ATTRIBUTES.union(PRESENTATION_METHODS)
    attributes = {name: value for name, value in vars(owner).items() if name not in ignored_names}
    if isinstance(owner, type) and issubclass(owner, torch.optim.Optimizer):
        # The first instantiation assigns a wrapper of the defined or inherited `step` to the class.
        step: Any = owner.step
        attributes["step"] = step.__wrapped__ if hasattr(step, "hooked") else step
    return attributes


def _describe_code(code: CodeType) -> list[Any]:
    """Return the operations of `code`, without docstrings, line numbers and padding."""
    bytecode: Any = dis.Bytecode(code)
    instructions = [i for i in bytecode if i.opname not in ("NOP", "PUSH_NULL", "EXTENDED_ARG")]
    get_index = partial(bisect_left, [instruction.offset for instruction in instructions])
    signature = code.co_varnames, code.co_argcount, code.co_kwonlyargcount, code.co_freevars
    handlers = [[*map(get_index, entry[:3])] for entry in bytecode.exception_entries]
    description: list[Any] = [repr([signature, handlers])]
    for instruction in instructions:
        argument = instruction.argval
        if instruction.opname == "STORE_NAME" and argument in _IGNORED_ATTRIBUTES:
            description.pop()  # a class body's line number or docstring
        elif instruction.opcode in dis.hasjrel:
            description.append([instruction.opname, get_index(argument)])
        elif isinstance(argument, CodeType | frozenset):
            description.append([instruction.opname, argument])
        else:
            description.append(f"{instruction.opname} {argument!r}")
    return description


def _iterate_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Yield the instructions of `code`, and those of the functions and classes nested in it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_instructions(constant)
