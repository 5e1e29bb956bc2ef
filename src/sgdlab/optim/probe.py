"""Runs a user's optimizer on the toy problem at planning time, to determine how to call it.

The planner prefixes each error message here with the class's name and "which".
"""

import inspect
import re
import warnings
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, get_args

import torch

from sgdlab.optim.bfloat16 import Float32Products
from sgdlab.optim.grids import Hyperparameters
from sgdlab.optim.spec import (
    Fallback,
    OptimizerSpec,
    StepConvention,
    accepts_argument,
    build_optimizer,
    is_class_reference,
    load_optimizer_class,
)
from sgdlab.optim.toy_problem import (
    FILTER_SHAPE,
    MATRIX_SHAPE,
    VECTOR_SHAPE,
    compute_reference_matrix,
    create_initial_weight,
    train_matrix,
    train_weights,
)
from sgdlab.utils.classes import locate_class
from sgdlab.utils.code_digests import USER_OPTIMIZERS_DIRECTORY
from sgdlab.utils.errors import StudyError, raises_exception

_SUBCLASS_ADVICE = (
    f"Write a subclass in {USER_OPTIMIZERS_DIRECTORY}/ that is constructed as Name(params, lr, …) "
    "and does a whole step in step(closure), where closure() computes every parameter's .grad"
)


def locate_optimizer(name: str, path: str, fixed: Hyperparameters) -> OptimizerSpec:
    """Return the unprobed spec `name` of the class at `path`, with the `fixed` hyperparameters."""
    optimizer_class, code = locate_class(path, USER_OPTIMIZERS_DIRECTORY)
    if not issubclass(optimizer_class, torch.optim.Optimizer):
        raise StudyError(f"is not a subclass of torch.optim.Optimizer. {_SUBCLASS_ADVICE}")
    fixed = {key: _add_code_digest(key, value) for key, value in fixed.items()}
    linear = callable(getattr(optimizer_class, "coefficients", None))
    return OptimizerSpec(name=name, path=path, fixed=fixed, code=code, linear=linear)


def _add_code_digest(key: str, value: Any) -> Any:
    """Return the `value` of the argument `key`, with its code's digest if it refers to a class."""
    if not is_class_reference(value):
        return value
    try:
        return value | {"code": locate_class(value["class"], USER_OPTIMIZERS_DIRECTORY)[1]}
    except StudyError as error:
        raise StudyError(f"has the {key} {value['class']}, which {error}") from None


def probe_constructor(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> OptimizerSpec:
    """Return `spec` with its `group_keys`, if `hyperparameters` satisfy its constructor."""
    arguments = spec.fixed | hyperparameters
    parameters = list(inspect.signature(load_optimizer_class(spec)).parameters.values())
    named_parameters = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    missing_names = [
        p.name for p in named_parameters if p.default is p.empty and p.name not in arguments
    ]
    for name in ("model", "optimizer"):
        if name in missing_names:
            raise StudyError(
                f"is constructed from the {name}, not from the parameters. {_SUBCLASS_ADVICE}"
            )
    if not any(p.name == "lr" or p.kind is p.VAR_KEYWORD for p in parameters):
        raise StudyError(f"has no argument lr. {_SUBCLASS_ADVICE}")
    for name in missing_names:
        if name != parameters[0].name:
            example = "{class: torch.optim.SGD}" if "optimizer" in name else "…"
            raise StudyError(f"needs the argument {name}. Write fixed: {{{name}: {example}}}")
    for group_keys in (None, {}, {"use_muon": True}):
        candidate = spec.model_copy(update={"group_keys": group_keys})
        if not raises_exception(
            partial(build_optimizer, candidate, [create_initial_weight()], hyperparameters)
        ):
            return candidate
    return spec


class _UnusableValue:
    """An argument on which every use raises, including a comparison or a truth test."""

    def __eq__(self, _other: object = None) -> bool:
        raise TypeError("the argument was used")

    __bool__ = __eq__


def _reads_argument(spec: OptimizerSpec, hyperparameters: Hyperparameters, name: str) -> bool:
    """Return whether the class accepts the keyword `name`, and uses its value in the toy run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            train_matrix(spec, hyperparameters | {name: _UnusableValue()})
    except Exception as error:  # the user's step may raise anything
        return f"unexpected keyword argument '{name}'" not in str(error)
    return False


def _cap_lr(hyperparameters: Hyperparameters, max_lr: float = 1) -> Hyperparameters:
    """Limit `lr` to `max_lr`. The default keeps the toy problem from diverging."""
    return hyperparameters | {"lr": min(hyperparameters["lr"], max_lr)}


def require_known_hyperparameters(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> None:
    """Raise a StudyError if `spec` ignores one of `hyperparameters` or of its fixed ones.

    A class that accepts any keyword would silently ignore a misspelled name.
    """
    wrapped_specs = [
        OptimizerSpec(name="", path=value["class"])
        for value in spec.fixed.values()
        if is_class_reference(value)
    ]
    hyperparameters = _cap_lr(hyperparameters)
    for name in spec.fixed | hyperparameters:
        is_declared = any(accepts_argument(other, name) for other in (spec, *wrapped_specs))
        is_penalty = name == "weight_decay" and spec.decay_in_loss
        if not (is_declared or is_penalty or _reads_argument(spec, hyperparameters, name)):
            raise StudyError(
                f"{name} is not a hyperparameter of {spec.path}, which would ignore it"
            )


def probe_optimizer(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> OptimizerSpec:
    """Return `spec` with the fields that toy runs at `hyperparameters` determine.

    Raises a StudyError if the class fails, is nondeterministic or contradicts its coefficients.
    """
    hyperparameters = _cap_lr(hyperparameters)
    with warnings.catch_warnings(action="ignore"):
        spec, final_matrix = _detect_step_convention(spec, hyperparameters)
        train = partial(train_matrix, spec, hyperparameters)
        if spec.linear:
            expected_matrix = compute_reference_matrix(spec, hyperparameters)
            if not final_matrix.allclose(expected_matrix, rtol=1e-4, atol=1e-5):
                raise StudyError("has a step that does not follow its own coefficients")
        shapes = MATRIX_SHAPE, VECTOR_SHAPE, FILTER_SHAPE
        accepts_only_matrices = spec.group_keys or raises_exception(
            partial(train_weights, spec, hyperparameters, shapes)
        )
        resumed_matrix = None
        with suppress(Exception):
            resumed_matrix = train(resume_halfway=True)
        with_halved_lr = hyperparameters | {"lr": hyperparameters["lr"] / 2}
        if _are_identical(final_matrix, train_matrix(spec, with_halved_lr)):
            print(f"Note: on a toy problem, halving lr changes no step of {spec.path}.")
        probed_fields = {
            "reads_group_lr": not _are_identical(final_matrix, train(halve_group_lr=True)),
            "resumable": resumed_matrix is not None
            and _are_identical(final_matrix, resumed_matrix),
            "needs_every_gradient": raises_exception(partial(train, add_unused_weight=True)),
            "fallback": spec.fallback or (Fallback() if accepts_only_matrices else None),
            "supports_lr_scale": _supports_lr_scale(spec, hyperparameters),
            "multiplies_bfloat16": _multiplies_bfloat16(spec, hyperparameters),
            **_classify_weight_decay(spec, hyperparameters),
        }
    return spec.model_copy(update=probed_fields)


def _supports_lr_scale(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> bool:
    """Return whether, of two equal parameters, the one with the lower `lr` moves clearly less."""
    hyperparameters = _cap_lr(hyperparameters, 1e-3)
    for scales in ((0.1, 1), (1, 0.1)):
        try:
            weights = train_weights(spec, hyperparameters, [MATRIX_SHAPE] * 2, lr_scales=scales)
        except Exception:  # some classes reject groups, or groups with different learning rates
            return False
        distances = [(weight - create_initial_weight()).norm() for weight in weights]
        if not distances[scales.index(0.1)] < distances[scales.index(1)] / 2:
            return False
    return True


def _multiplies_bfloat16(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> bool:
    with Float32Products() as mode:
        train_matrix(spec, hyperparameters)
    return bool(mode.product_count)


def _classify_weight_decay(
    spec: OptimizerSpec, hyperparameters: Hyperparameters
) -> dict[str, bool]:
    """Return the fields of `spec` that say how its `weight_decay` argument acts, if at all."""
    is_declared = accepts_argument(spec, "weight_decay")
    if not (is_declared or _reads_argument(spec, hyperparameters, "weight_decay")):
        return {"decay_in_loss": True}
    # At a lower learning rate, rounding would hide the decay.
    baseline = hyperparameters | {"lr": max(hyperparameters["lr"], 0.01), "weight_decay": 0.0}
    try:
        without_decay = train_matrix(spec, baseline)
        with_penalty = train_matrix(spec, baseline, l2_penalty=0.5)
        with_argument = train_matrix(spec, baseline | {"weight_decay": 0.5})
    except Exception:  # the user's step may raise anything
        return {}
    difference = (with_argument - with_penalty).norm()
    penalty_effect = (with_penalty - without_decay).norm()
    return {"decoupled_decay": bool(difference > penalty_effect / 10 + 1e-6)}


def _detect_step_convention(
    spec: OptimizerSpec, hyperparameters: Hyperparameters
) -> tuple[OptimizerSpec, torch.Tensor]:
    """Return `spec` with its `step_convention` and `second_order`, and the trained matrix.

    Selects the cheapest convention that gives the same result as the most complete one. A step
    that merely runs proves nothing: without precomputed gradients, SAM equals its base optimizer.
    """
    successes, failures = [], []
    for second_order, convention in product((False, True), get_args(StepConvention)):
        fields = {"step_convention": convention, "second_order": second_order}
        candidate = spec.model_copy(update=fields)
        try:
            matrix = train_matrix(candidate, hyperparameters)
        except Exception as error:  # the user's step may raise anything
            failures.append(f"{type(error).__name__}: {error}")
            continue
        if _are_identical(matrix, create_initial_weight()):
            failures.append("its step does not change the parameters")
        else:
            successes.append((candidate, matrix))
    if not successes:
        # Prefer an error that is not just about passing or omitting the closure.
        reason = min(
            reversed(failures), key=lambda text: bool(re.search("closure|positional", text))
        )
        raise StudyError(f"fails on a toy problem: {reason.rstrip('.')}. {_SUBCLASS_ADVICE}")
    complete_spec, expected_matrix = max(
        successes, key=lambda pair: (pair[0].second_order, pair[0].step_convention == "both")
    )
    if not _are_identical(expected_matrix, train_matrix(complete_spec, hyperparameters)):
        raise StudyError(
            "is nondeterministic: two runs with the same seed produced different parameters. Keep "
            "counters on self, not on the class or in the module, and draw from torch's generator"
        )
    return next(pair for pair in successes if _are_identical(pair[1], expected_matrix))


def _are_identical(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
