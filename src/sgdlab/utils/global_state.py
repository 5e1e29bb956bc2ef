"""Confines the process-wide settings of PyTorch and NumPy to the user's code that changes them.

A module's top level runs once per process, so its changes are recorded and then applied in each
scope that imports it.
"""

import builtins
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec, resolve_name
from operator import attrgetter
from typing import Any

import numpy as np

from sgdlab.utils.seeds import seed_globals

GlobalState = dict[str, Any]  # JSON values, by the setting's name
USER_PACKAGES = ("own_optimizers", "own_problems")
# Attributes of `torch.backends`. Assigning to one may overwrite later ones, so the order matters.
_BACKEND_ATTRIBUTES = (
    *("cudnn.enabled", "cudnn.benchmark", "cudnn.deterministic", "cudnn.allow_tf32"),
    *("mkldnn.enabled", "mkldnn.deterministic", "opt_einsum.enabled"),
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    *("fp32_precision", "cudnn.fp32_precision", "cuda.matmul.fp32_precision"),
    *("cudnn.conv.fp32_precision", "cudnn.rnn.fp32_precision"),
    *(f"mkldnn.{operation}.fp32_precision" for operation in ("matmul", "conv", "rnn")),
)


class _Scopes(threading.local):
    def __init__(self) -> None:
        # For each open scope: the state at its start, and the modules imported in it.
        self.stack: list[tuple[GlobalState, set[str]]] = []


_scopes = _Scopes()
_changes_by_module: dict[str, GlobalState] = {}
_import_lock, _hook_lock = threading.RLock(), threading.Lock()
_original_imports: list[Any] = []  # one entry per open scope, in any thread


@cache
def _get_accessors() -> dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Return each setting's getter and setter, in the order in which they are applied."""
    import torch

    def get_dtype_name(getter: Callable[..., Any], *arguments: str) -> str:
        return str(getter(*arguments)).removeprefix("torch.")

    def set_autocast_dtype(device: str, name: str) -> None:
        torch.set_autocast_dtype(device, getattr(torch, name))

    accessors: dict[str, Any] = {
        "numpy_errors": (np.geterr, lambda modes: np.seterr(**modes)),
        "default_dtype": (
            partial(get_dtype_name, torch.get_default_dtype),
            lambda name: torch.set_default_dtype(getattr(torch, name)),
        ),
        "default_device": (
            lambda: torch.get_default_device().type,
            lambda name: torch.set_default_device(None if name == "cpu" else name),
        ),
        "grad_enabled": (torch.is_grad_enabled, torch.set_grad_enabled),
        "anomaly_detection": (
            lambda: [torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()],
            lambda flags: torch.set_anomaly_enabled(*flags),
        ),
        "deterministic": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
        "thread_count": (torch.get_num_threads, torch.set_num_threads),
        # PyTorch has no getter for this flag, which applies to Python's arithmetic too.
        "flush_denormal": (lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal),
        "matmul_precision": (
            torch.get_float32_matmul_precision,
            torch.set_float32_matmul_precision,
        ),
    }
    for device in ("cpu", "cuda"):
        accessors[f"autocast.{device}"] = (
            partial(torch.is_autocast_enabled, device),
            partial(torch.set_autocast_enabled, device),
        )
        accessors[f"autocast_dtype.{device}"] = (
            partial(get_dtype_name, torch.get_autocast_dtype, device),
            partial(set_autocast_dtype, device),
        )
    for kernel in ("flash", "mem_efficient", "math", "cudnn"):
        names = f"{kernel}_sdp_enabled", f"enable_{kernel}_sdp"
        accessors[f"attention.{kernel}"] = attrgetter(*names)(torch.backends.cuda)
    for path in _BACKEND_ATTRIBUTES:
        parent_path, _, name = f"backends.{path}".rpartition(".")
        parent = attrgetter(parent_path)(torch)
        accessors[path] = partial(getattr, parent, name), partial(setattr, parent, name)
    return accessors


def _read_setting(getter: Callable[[], Any]) -> Any:
    try:
        return getter()
    except RuntimeError:  # PyTorch's legacy TF32 getters raise once `fp32_precision` disagrees
        return None


def get_global_state() -> GlobalState:
    """Return the current value of every setting. Imports torch."""
    return {name: _read_setting(getter) for name, (getter, _) in _get_accessors().items()}


def get_global_state_changes(before: GlobalState) -> GlobalState:
    """Return the settings whose current values differ from those in `before`."""
    return {name: value for name, value in get_global_state().items() if value != before[name]}


def set_global_state(state: GlobalState) -> None:
    """Apply the settings in `state`, and leave the others unchanged."""
    for name, (getter, setter) in _get_accessors().items() if state else ():
        if state.get(name) is not None and _read_setting(getter) != state[name]:
            setter(state[name])


def is_isolated() -> bool:
    """Return whether this thread is inside `isolate_global_state`."""
    return bool(_scopes.stack)


@contextmanager
def isolate_global_state(enabled: bool = True) -> Iterator[None]:
    """Restore every setting on exit. Imports torch, unless `enabled` is false."""
    if not enabled:
        yield
        return
    _scopes.stack.append((get_global_state(), set()))
    with _hook_lock:
        _original_imports.append(_original_imports[0] if _original_imports else builtins.__import__)
        builtins.__import__ = partial(_run_import_statement, _original_imports[0])
    try:
        yield
    finally:
        with _hook_lock:
            original_import = _original_imports.pop()
            if not _original_imports:
                builtins.__import__ = original_import
        set_global_state(_scopes.stack.pop()[0])


@contextmanager
def suspend_global_state() -> Iterator[None]:
    """Undo this thread's changes while other threads run, and apply them again on exit."""
    state = get_global_state() if _scopes.stack else {}
    set_global_state(_scopes.stack[0][0] if _scopes.stack else {})
    try:
        yield
    finally:
        set_global_state(state)


def import_with_global_state(path: str) -> None:
    """Import each module on the dotted `path`, and apply its changes once in the current scope."""
    imported_names, parts = _scopes.stack[-1][1], path.replace(":", ".").split(".")
    for length in range(1, len(parts) + 1):
        name = ".".join(parts[:length])
        if name in sys.modules:
            if name not in imported_names:
                set_global_state(_changes_by_module.get(name, {}))
        elif _is_importable(name):
            before = get_global_state()
            import_module(name)
            _changes_by_module[name] = get_global_state_changes(before)
        else:
            return
        imported_names.add(name)


def import_in_isolation(path: str) -> None:
    """Import each module on the dotted `path`, and record its changes without keeping them."""
    dotted_path = path.replace(":", ".")
    with _import_lock:
        name = dotted_path
        while name and name not in sys.modules:
            missing_name, name = name, name.rpartition(".")[0]
        if name == dotted_path or not _is_importable(missing_name):
            return
        with isolate_global_state():
            # As in a run. Otherwise a module that selects the process's default goes unrecorded.
            set_global_state({"thread_count": 1, "cudnn.benchmark": True})
            seed_globals(0)  # random constants of a module are equal in every process
            import_with_global_state(path)


def _is_importable(name: str) -> bool:
    """Return whether `name`, whose parent has been imported, is a module."""
    parent, _, child = name.rpartition(".")
    package = sys.modules.get(parent)
    if parent and (not hasattr(package, "__path__") or hasattr(package, child)):
        return False
    return bool(find_spec(name))


def _run_import_statement(
    original_import: Any,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    """Replace `__import__`, so that a cached module has the same effect on the user's code."""
    importer = str(globals.get("__name__")) if isinstance(globals, dict) else ""
    if importer.partition(".")[0] in USER_PACKAGES and _scopes.stack:
        module = resolve_name("." * level + name, globals.get("__package__"))
        for path in [f"{module}.{member}" for member in fromlist or ()] or [module]:
            import_with_global_state(path)
    return original_import(name, globals, locals, fromlist, level)
