"""The four-coefficient recursion as a PyTorch optimizer."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from sgdlab.optim.coefficients import CoefficientRule, Coefficients, require_non_negative

_LOW_PRECISION_DTYPES = (torch.float16, torch.bfloat16)


class LinearOptimizer(torch.optim.Optimizer):
    """Base class of optimizers with this recursion on a buffer s that is initialized to zero:

        s ← decay·s + gain·g
        w ← w − direct·g − through·s

    A subclass supplies the static method `coefficients(lr, ...)`. Its arguments become the
    optimizer's hyperparameters, and it raises ValueError for values that are out of range.

    Args:
        params: the parameters or parameter groups to optimize.
        lr, **hyperparameters: the arguments of `coefficients`.
        weight_decay: adds `weight_decay · w` to g. It does not modify `.grad`.
        maximize: maximize the objective instead of minimizing it.
        foreach: True updates a whole group in four `foreach` calls, and False one tensor at a
            time, which needs less memory. The default selects the fastest supported path.
    """

    coefficients: ClassVar[CoefficientRule]

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        *,
        weight_decay: float = 0.0,
        maximize: bool = False,
        foreach: bool | None = None,
        **hyperparameters: Any,
    ) -> None:
        bound_arguments = inspect.signature(type(self).coefficients).bind(lr=lr, **hyperparameters)
        bound_arguments.apply_defaults()
        options = {"weight_decay": weight_decay, "maximize": maximize, "foreach": foreach}
        super().__init__(params, {**bound_arguments.arguments, **options})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Validate the hyperparameters of `param_group`, and add it."""
        self._compute_coefficients({**self.defaults, **param_group})
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load `state_dict`, copying each buffer at its full precision."""
        super().load_state_dict(state_dict)
        # The base class rounds a buffer to its parameter's dtype, and may alias the caller's.
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for weight, index in zip(group["params"], saved_group["params"], strict=True):
                if state := state_dict["state"].get(index):
                    self.state[weight]["buffer"] = _create_buffer(weight).copy_(state["buffer"])

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update each parameter that has a gradient. Return the loss of `closure`, if given."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        # Validate all groups before the first weight changes.
        updates = [
            (group, self._compute_coefficients(group), self._collect_tensors(group))
            for group in self.param_groups
        ]
        for group, coefficients, (weights, gradients, buffers) in updates:
            if group["foreach"] is False:
                for weight, gradient, buffer in zip(weights, gradients, buffers, strict=True):
                    _update_foreach([weight], [gradient], [buffer], coefficients, group)
            elif group["foreach"] is None and _is_fusable(weights, gradients, buffers):
                _update_fused(weights, gradients, buffers, coefficients, group)
            elif weights:
                _update_foreach(weights, gradients, buffers, coefficients, group)
        return loss

    def _compute_coefficients(self, group: dict[str, Any]) -> Coefficients:
        require_non_negative("weight_decay", group["weight_decay"])
        rule = type(self).coefficients
        hyperparameters = {name: group[name] for name in inspect.signature(rule).parameters}
        return Coefficients(*map(float, rule(**hyperparameters)))

    def _collect_tensors(
        self, group: dict[str, Any]
    ) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
        weights, gradients, buffers = [], [], []
        for weight in group["params"]:
            gradient = weight.grad
            if gradient is None:
                continue
            if gradient.layout is not torch.strided:
                raise RuntimeError(
                    f"{type(self).__name__} does not support sparse gradients; no weight was "
                    "changed. Build the layer with sparse=False."
                )
            state = self.state[weight]
            if not state:
                state["buffer"] = _create_buffer(weight)
            weights.append(weight)
            gradients.append(gradient)
            buffers.append(state["buffer"])
        return weights, gradients, buffers


def _create_buffer(weight: Tensor) -> Tensor:
    # In bfloat16, 0.999 · s rounds back to s: the buffer would never decay.
    return torch.zeros_like(
        weight, dtype=torch.float32 if weight.dtype in _LOW_PRECISION_DTYPES else None
    )


def _update_foreach(
    weights: list[Tensor],
    gradients: list[Tensor],
    buffers: list[Tensor],
    coefficients: Coefficients,
    group: dict[str, Any],
) -> None:
    decay, gain, direct, through = coefficients
    sign = -1 if group["maximize"] else 1
    if group["weight_decay"]:
        gradients = list(torch._foreach_add(gradients, weights, alpha=sign * group["weight_decay"]))
    torch._foreach_mul_(buffers, decay)
    torch._foreach_add_(buffers, gradients, alpha=sign * gain)
    torch._foreach_add_(weights, gradients, alpha=-sign * direct)
    torch._foreach_add_(weights, buffers, alpha=-through)


def _is_fusable(weights: list[Tensor], gradients: list[Tensor], buffers: list[Tensor]) -> bool:
    """Return whether torch's fused CPU kernel applies. It requires equal dtypes and strides."""
    if torch.compiler.is_compiling() or not hasattr(torch, "_fused_sgd_"):  # a private call
        return False
    return bool(weights) and all(
        type(weight) in (torch.nn.Parameter, Tensor)
        and weight.is_cpu
        and weight.dtype in (torch.float32, torch.float64)
        and weight.dtype is gradient.dtype is buffer.dtype
        and weight.stride() == gradient.stride() == buffer.stride()
        for weight, gradient, buffer in zip(weights, gradients, buffers, strict=True)
    )


def _update_fused(
    weights: list[Tensor],
    gradients: list[Tensor],
    buffers: list[Tensor],
    coefficients: Coefficients,
    group: dict[str, Any],
) -> None:
    """Apply the recursion as a step of damped heavy ball, followed by a step of plain SGD."""
    decay, gain, direct, through = coefficients
    # The second step's weight decay shrinks the first step's update by this factor.
    shrink_factor = 1 - direct * group["weight_decay"]
    if decay == 0 or shrink_factor < 0.5:
        _update_foreach(weights, gradients, buffers, coefficients, group)
        return
    step_sgd = partial(
        torch._fused_sgd_,
        weights,
        gradients,
        weight_decay=group["weight_decay"],
        maximize=group["maximize"],
        nesterov=False,
        is_first_step=False,
    )
    step_sgd(buffers, momentum=decay, dampening=1 - gain, lr=through / shrink_factor)
    step_sgd([], momentum=0.0, dampening=0.0, lr=direct)
