"""`OptimizerSpec`, and its conversion to coefficients or to a PyTorch optimizer.

The coefficients of a built-in optimizer are computed without importing torch.
"""

import inspect
import math
from collections.abc import Iterable
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from pydantic import Field

from sgdlab.optim.coefficients import CoefficientRule, Coefficients, require, require_non_negative
from sgdlab.optim.grids import Hyperparameters
from sgdlab.utils.classes import load_class
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.records import Positive, Record
from sgdlab.utils.signatures import Signature

CLASS_PATH_PATTERN = r"^\w+([.:]\w+)+$"
# What `step` requires: a closure, precomputed gradients and a closure, or only the gradients.
StepConvention = Literal["closure", "both", "gradient"]


class AdamHyperparameters(NamedTuple):
    """The hyperparameters of Adam and AdamW other than `weight_decay`, with PyTorch's defaults."""

    lr: float
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8


class BuiltInDefinition(Record):
    """The import paths of a built-in optimizer's class and coefficient rule."""

    path: str
    rule: str | None
    arguments: Hyperparameters  # constant arguments of the class


class Fallback(Record):
    """The optimizer for all but the hidden layers' matrices, beside one such as Muon."""

    path: str = Field(default="torch.optim.AdamW", alias="class", pattern=CLASS_PATH_PATTERN)
    fixed: Hyperparameters = {}
    lr_scale: Positive = 0.1


class OptimizerSpec(Record):
    """An optimizer: either `built_in`, or the user's class at the import path `path`."""

    name: str
    built_in: BuiltInDefinition | None = None
    path: str | None = None
    fixed: Hyperparameters = {}
    fallback: Fallback | None = None
    code: str = ""  # the digest of the class's code
    fallback_code: str = ""
    signature: Signature | None = None  # of a user's class, as the planner measured it
    linear: bool = False  # it supplies the four coefficients

    # For a user's class, `sgdlab.optim.probe` determines the remaining fields.
    step_convention: StepConvention = "closure"
    second_order: bool = False  # it differentiates the gradients
    # If not None, it accepts parameters only in groups, and each group needs these entries.
    group_keys: Hyperparameters | None = None
    reads_group_lr: bool = True  # it reads each group's `lr` at every step
    resumable: bool = True  # its whole state can be serialized
    needs_every_gradient: bool = False  # it fails on a parameter whose gradient is None
    decoupled_decay: bool = False  # its `weight_decay` shrinks the weights, and is no L2 term
    decay_in_loss: bool = False  # it has no `weight_decay` argument, so the loss gets an L2 term
    supports_lr_scale: bool = True  # each parameter group can have its own learning rate
    multiplies_bfloat16: bool = False  # its step multiplies bfloat16 matrices


def load_optimizer_class(spec: OptimizerSpec) -> Any:
    """Return the `torch.optim.Optimizer` subclass of `spec`."""
    path = spec.built_in.path if spec.built_in else spec.path
    assert path
    return load_class(path, spec.code)


def load_coefficient_rule(spec: OptimizerSpec) -> CoefficientRule:
    """Return the coefficient rule of the linear optimizer `spec`."""
    rule_path = spec.built_in and spec.built_in.rule
    rule: CoefficientRule = (
        resolve_name(rule_path) if rule_path else load_optimizer_class(spec).coefficients
    )
    return rule


def _get_rule_arguments(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> Hyperparameters:
    """Return the fixed hyperparameters and `hyperparameters`, without `weight_decay`."""
    arguments = spec.fixed | hyperparameters
    return {name: value for name, value in arguments.items() if name != "weight_decay"}


def compute_coefficients(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> Coefficients:
    """Return the coefficients of the linear optimizer `spec` at `hyperparameters`."""
    return Coefficients(*load_coefficient_rule(spec)(**_get_rule_arguments(spec, hyperparameters)))


def has_kernel(spec: OptimizerSpec) -> bool:
    """Return whether a compiled kernel implements the step of `spec`."""
    return (spec.linear or spec.path is None) and not spec.fallback


def get_kernel_rule(
    spec: OptimizerSpec, hyperparameters: Hyperparameters
) -> Coefficients | AdamHyperparameters:
    """Return the validated update rule of `spec` at `hyperparameters`, if it `has_kernel`."""
    if spec.linear:
        return compute_coefficients(spec, hyperparameters)
    adam = AdamHyperparameters(**_get_rule_arguments(spec, hyperparameters))
    _require_valid_adam(adam)
    return adam


@exclude_from_cache_key
def _require_valid_adam(adam: AdamHyperparameters) -> None:
    require_non_negative("lr", adam.lr)
    require(0 < adam.eps < math.inf, "eps", adam.eps, "finite and above 0")
    is_pair = isinstance(adam.betas, list | tuple) and len(adam.betas) == 2
    is_valid = is_pair and all(0 <= beta < 1 for beta in adam.betas)
    require(is_valid, "betas", adam.betas, "two numbers, at least 0 and below 1")


def compute_step_coefficients(
    spec: OptimizerSpec,
    hyperparameters: Hyperparameters,
    learning_rates: list[float],
    decoupled_decay: float = 0,
) -> list[Coefficients]:
    """Return the coefficients of `spec` at `hyperparameters`, for each of `learning_rates`.

    For Adam they describe the first moment, before it is scaled by the second, and `direct` is the
    learning rate times AdamW's `decoupled_decay`.
    """
    arguments = _get_rule_arguments(spec, hyperparameters)
    if not spec.linear:
        beta1 = AdamHyperparameters(**arguments).betas[0]
        return [Coefficients(beta1, 1 - beta1, lr * decoupled_decay, lr) for lr in learning_rates]
    rule = load_coefficient_rule(spec)
    del arguments["lr"]
    return [rule(lr=lr, **arguments) for lr in learning_rates]


def accepts_argument(spec: OptimizerSpec, name: str) -> bool:
    """Return whether the class of `spec`, or a base that gets its keywords, declares `name`."""
    for base in load_optimizer_class(spec).__mro__:
        if "__init__" in vars(base):
            parameters = inspect.signature(base.__init__).parameters
            if name in parameters:
                return True
            if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
                return False
    return False


def is_class_reference(value: Any) -> bool:
    """Return whether `value` is `{class: path}`, the YAML form of, say, SAM's base optimizer."""
    return isinstance(value, dict) and isinstance(value.get("class"), str)


def build_optimizer(
    spec: OptimizerSpec, parameters: Iterable[Any], hyperparameters: Hyperparameters
) -> Any:
    """Return the optimizer of `spec` at `hyperparameters`, over tensors or groups `parameters`."""
    constant_arguments = spec.built_in.arguments if spec.built_in else {}
    arguments = constant_arguments | spec.fixed | hyperparameters
    if not spec.path and arguments.get("momentum") == 0:
        arguments.pop("nesterov", None)  # equal to SGD, but torch rejects this combination
    for name, value in arguments.items():
        if is_class_reference(value):
            arguments[name] = load_class(value["class"], value.get("code", ""))
    if spec.decay_in_loss:
        arguments.pop("weight_decay", None)
    parameters = list(parameters)
    groups = parameters if isinstance(parameters[0], dict) else [{"params": parameters}]
    if spec.group_keys is not None:
        parameters = [spec.group_keys | group for group in groups]
    optimizer_class = load_optimizer_class(spec)
    is_fusable = not {"foreach", "differentiable"} & arguments.keys()
    is_fusable &= not any(weight.is_complex() for group in groups for weight in group["params"])
    is_from_torch = optimizer_class.__module__.startswith("torch.optim")
    if is_from_torch and accepts_argument(spec, "fused") and is_fusable:
        arguments.setdefault("fused", True)
    return optimizer_class(parameters, **arguments)


@exclude_from_cache_key
def validate_hyperparameters(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> None:
    """Raise the exception with which the optimizer `spec` rejects `hyperparameters`, if it does."""
    require_non_negative("weight_decay", (spec.fixed | hyperparameters).get("weight_decay", 0))
    if spec.path:
        import torch

        build_optimizer(spec, [torch.zeros(2, 2, requires_grad=True)], hyperparameters)
    else:
        get_kernel_rule(spec, hyperparameters)


@exclude_from_cache_key
def accepts_hyperparameters(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> bool:
    """Return whether `hyperparameters` are within the ranges of the optimizer `spec`."""
    try:
        validate_hyperparameters(spec, hyperparameters)
    except (ValueError, AssertionError):
        return False
    return True


def step_optimizer(spec: OptimizerSpec, optimizer: Any, closure: Any) -> None:
    """Step `optimizer` in the convention of `spec`. `closure` computes the loss and gradients."""
    if spec.step_convention != "closure":
        closure()
    if spec.step_convention == "gradient":
        optimizer.step()
    else:
        optimizer.step(closure)


def set_optimizer_mode(optimizer: Any, mode: str) -> None:
    """Call the method `mode`, "train" or "eval", if `optimizer` has it.

    Schedule-free optimizers then swap their training weights and their evaluation weights.
    """
    if switch_mode := getattr(optimizer, mode, None):
        switch_mode()
