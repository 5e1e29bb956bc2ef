"""Decides whether a user's step can be captured as a CUDA graph, by tracing a few steps.

A graph repeats the device's operations and none of the Python code around them. So the step must
launch the same operations each time, read nothing back, and change nothing on the host. It must
draw no random numbers either, since overlapping runs share the device's generator.
"""

import io
import pickle
import random
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sgdlab.utils.code_digests import USER_CODE_DIRECTORIES, get_top_level_name
from sgdlab.utils.errors import raises_exception
from sgdlab.utils.local_modules import is_local_module

TRACED_STEP_COUNT = 16
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
# These operations check their results on the host, or copy a tensor from it.
_HOST_OPERATIONS = re.compile(
    "linalg_(?!vector_norm)|cholesky|lift_fresh|ctc_loss|packed|assert|histc|quantile"
)
_DEFINITION_TYPES = type, FunctionType, ModuleType
_DESCRIPTOR_TYPES = property, staticmethod, classmethod
_STUDY_PACKAGES = frozenset(map(str, USER_CODE_DIRECTORIES))


class GraphCaptureCheck:
    """Traces the steps of `problem` and `model` on `device`, until it has `passed` or `failed`."""

    def __init__(self, problem: object, model: nn.Module, device: torch.device) -> None:
        self._problem, self._model, self._device = problem, model, device
        self._traces: list[list[str]] = []
        self._initial_state: bytes | None = None
        self.failed = False

    @property
    def passed(self) -> bool:
        """Whether enough steps have been traced, and all of them could be replayed."""
        return not self.failed and len(self._traces) >= TRACED_STEP_COUNT

    def trace_step(self, step: Callable[[], Any]) -> Any:
        """Return `step()`, and set `failed` if a replay of it would give another result."""
        self._initial_state = self._initial_state or self._serialize_host_state()
        generator_states = self._get_generator_states()
        with _OperationTracer(self._device) as tracer:
            result = step()
        self._traces.append(tracer.operations)
        self.failed |= tracer.involves_host or tracer.operations != self._traces[0]
        self.failed |= not self._initial_state or generator_states != self._get_generator_states()
        self.check_state()
        return result

    def check_state(self) -> None:
        """Set `failed` if the host's state has changed. Call it after each evaluation too."""
        if self._initial_state and not self.failed:
            self.failed = self._serialize_host_state() != self._initial_state

    def _get_generator_states(self) -> Any:
        states = [torch.get_rng_state()]
        if self._device.type == "cuda":
            states.append(torch.cuda.get_rng_state())
        torch_states = [state.numpy().tobytes() for state in states]
        return random.getstate(), repr(np.random.get_state()), torch_states

    def _serialize_host_state(self) -> bytes | None:
        """Return a pickle of the user's Python state, or None if a part cannot be pickled."""
        modules = [
            module
            for name, module in list(sys.modules.items())
            if get_top_level_name(name) in _STUDY_PACKAGES
        ]
        parts = self._problem, *self._model.modules()
        packages = {get_top_level_name(type(part).__module__) for part in parts}
        pickler = _StatePickler(buffer := io.BytesIO())
        pickler.user_packages = _STUDY_PACKAGES | packages - {"sgdlab", "torch"}
        state = [self._problem, self._model, modules]
        return None if raises_exception(lambda: pickler.dump(state)) else buffer.getvalue()


class _OperationTracer(TorchDispatchMode):
    """Records each operation with its shapes, and whether any of them involves the host."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.operations: list[str] = []
        self.involves_host, self._device = False, device

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if operation.namespace == "profiler":
            return result
        inputs = tree_leaves([args, kwargs])
        self.operations.append(repr([operation, *(getattr(a, "shape", a) for a in inputs)]))
        tensors = [t for t in (*inputs, *tree_leaves(result)) if isinstance(t, Tensor)]
        if "index" in operation.name():  # it synchronizes only for a mask
            synchronizes = any(t.dtype is torch.bool for t in tensors)
        else:
            synchronizes = bool(_SYNCHRONIZING_TAGS.intersection(operation.tags))
        self.involves_host |= (
            synchronizes
            or bool(_HOST_OPERATIONS.search(operation.name()))
            or any(t.device.type != self._device.type for t in inputs if isinstance(t, Tensor))
            or (operation.name() == "aten::_to_copy" and result.device != args[0].device)
        )
        return result


class _StatePickler(pickle.Pickler):
    """Pickles Python state for comparison. Tensors and libraries' code count by identity only."""

    user_packages: frozenset[str]

    def persistent_id(self, value: Any) -> int | None:
        is_library_code = isinstance(value, _DEFINITION_TYPES) and not self._is_user_code(value)
        is_opaque = is_library_code or isinstance(value, (Tensor, *_DESCRIPTOR_TYPES))
        return id(value) if is_opaque else None

    def reducer_override(self, value: Any) -> Any:
        """Replace a user's class, function or module by its state; pickle would only name it."""
        if not isinstance(value, _DEFINITION_TYPES):
            return NotImplemented
        state = [part for name, part in vars(value).items() if not name.startswith(("__", "_abc"))]
        if isinstance(value, type):
            state += value.__bases__
        if isinstance(value, FunctionType):
            state += [value.__defaults__, value.__kwdefaults__]
            state += [cell.cell_contents for cell in value.__closure__ or ()]
        if _is_inline_code(value):
            state += _iterate_inline_state(value)
        return list, (), None, iter(state)

    def _is_user_code(self, definition: Any) -> bool:
        package = get_top_level_name(_get_module_name(definition))
        return package in self.user_packages or _is_inline_code(definition)


def _get_module_name(definition: Any) -> str:
    is_module = isinstance(definition, ModuleType)
    return (definition.__name__ if is_module else definition.__module__) or ""


def _is_inline_code(definition: Any) -> bool:
    """Return whether `definition` is from a script or notebook, or a local module of theirs."""
    name = _get_module_name(definition)
    return bool(name) and get_top_level_name(name) not in _STUDY_PACKAGES and is_local_module(name)


def _iterate_inline_state(definition: Any) -> Iterator[Any]:
    """Yield the global variables that a function names, or the methods through which a class may.

    A notebook's other variables are unrelated, and a worker has no module that lists them.
    """
    if isinstance(definition, FunctionType):
        names = sorted(set(_iterate_names(definition.__code__)) & definition.__globals__.keys())
        yield from (definition.__globals__[name] for name in names)
    elif isinstance(definition, type):
        for name, member in vars(definition).items():
            if name in ("__call__", "__getattr__", "__getitem__"):
                yield member
            elif isinstance(member, _DESCRIPTOR_TYPES):
                yield member.fget if isinstance(member, property) else member.__func__


def _iterate_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)
