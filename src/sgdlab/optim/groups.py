"""An optimizer over a model's parameter groups, with a fallback if it is for hidden layers only."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from sgdlab.optim.bfloat16 import Float32Products, has_bfloat16_kernels
from sgdlab.optim.grids import Hyperparameters, is_number
from sgdlab.optim.layers import Layers
from sgdlab.optim.spec import (
    OptimizerSpec,
    accepts_argument,
    build_optimizer,
    set_optimizer_mode,
    step_optimizer,
)
from sgdlab.optim.state import OptimizerStateSerializer
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.errors import StudyError, format_choices

ParameterGroup = dict[str, Any]
# For each trainable weight, the entries of its group other than "params".
OptionsByWeight = dict[Tensor, dict[str, Any]]
_GROUP_KEYS = ("params", "weight_decay", "lr_scale", "hidden")


class _MatrixViews:
    """The matrices in a parameter: each one of a stack, or a convolution's filters as rows."""

    def __init__(self, parameter: Tensor, is_stack: bool) -> None:
        parameter.data = parameter.data.contiguous()
        self._parameter = parameter
        self._shape = (-1, *parameter.shape[-2:]) if is_stack else (1, len(parameter), -1)
        self._slices = parameter.detach().view(self._shape).unbind()
        self.matrices = [matrix.detach().requires_grad_() for matrix in self._slices]

    def assign_gradients(self) -> None:
        """Set each matrix's gradient to its slice of the parameter's."""
        gradient = self._parameter.grad
        for index, matrix in enumerate(self.matrices):
            matrix.grad = None if gradient is None else gradient.reshape(self._shape)[index]

    def write_back(self) -> None:
        """Copy into the parameter each matrix whose `.data` the optimizer has replaced."""
        for matrix, target in zip(self.matrices, self._slices, strict=True):
            if matrix.data_ptr() != target.data_ptr():
                matrix.data = target.copy_(matrix.data)


class CompositeOptimizer:
    """The optimizer `spec` and its fallback, if any, over the trainable parameters of `model`.

    Args:
        groups: the result of `Problem.parameter_groups`.
        hyperparameters: the run's initial values, in addition to `spec.fixed`.
        weight_decay: the problem's value, which applies unless a hyperparameter overrides it.
        decay_on: "matrices" exempts parameters of fewer than two dimensions from weight decay.
        layers: the model's hidden layers. Required if `spec` has a fallback.
    """

    def __init__(
        self,
        spec: OptimizerSpec,
        model: nn.Module,
        groups: list[ParameterGroup],
        hyperparameters: Hyperparameters,
        weight_decay: float = 0,
        decay_on: str = "all",
        layers: Layers | None = None,
    ) -> None:
        # L2 terms (coefficient, weight) to add to the loss, for an optimizer without weight decay.
        self.penalties: list[tuple[float, Tensor]] = []
        self.serializers: list[OptimizerStateSerializer] = []
        self._views: dict[Tensor, _MatrixViews] = {}
        self._components: list[tuple[OptimizerSpec, Any]] = []
        # For each optimizer, its groups' initial learning rates as multiples of the run's.
        self._lr_ratios: list[list[float | None]] = []
        hyperparameters = spec.fixed | hyperparameters
        self._initial_lr = self._lr = hyperparameters["lr"]
        self._weight_decay = hyperparameters.get("weight_decay", weight_decay)
        self._emulates_bfloat16 = spec.multiplies_bfloat16 and not has_bfloat16_kernels()
        main_weights = _get_options_by_weight(model, groups, decay_on)
        fallback_weights: OptionsByWeight = {}
        self.uses_weight_decay = any(
            "weight_decay" not in options for options in main_weights.values()
        )
        if spec.fallback:
            assert layers
            main_weights, fallback_weights = _split_hidden_weights(main_weights, layers)
            if not main_weights:
                raise StudyError(
                    f"the model has no hidden layer for {spec.path} to train, since embeddings "
                    "and output layers go to its fallback. Remove it from `optimizers`, or return "
                    "a group with hidden: True from parameter_groups"
                )
            self._views = {
                weight: _MatrixViews(weight, weight in layers.stacks)
                for weight in main_weights
                if weight.ndim > 2
            }
        self._main_weights = list(main_weights)
        self._add_optimizer(spec, main_weights, hyperparameters)
        if (fallback := spec.fallback) and fallback_weights:
            self._add_optimizer(
                OptimizerSpec(name=spec.name, path=fallback.path, code=spec.fallback_code),
                fallback_weights,
                fallback.fixed | {"lr": hyperparameters["lr"] * fallback.lr_scale},
            )

    @property
    def optimizers(self) -> list[Any]:
        """The main PyTorch optimizer, followed by the fallback if there is one."""
        return [optimizer for _, optimizer in self._components]

    def update_hyperparameters(self, changes: Hyperparameters) -> bool:
        """Apply `changes` to the parameter groups, and return whether any group changed.

        A new `lr` multiplies each group's initial one by its ratio to the run's, as in `LambdaLR`.
        """
        has_changed, self._lr = False, changes.get("lr", self._lr)
        for (spec, optimizer), ratios in zip(self._components, self._lr_ratios, strict=True):
            for group, ratio in zip(optimizer.param_groups, ratios, strict=False):
                updates = {k: v for k, v in changes.items() if k in group and k != "lr"}
                # Where `step` applies the schedule, a group's `lr` might apply it a second time.
                if "lr" in changes and ratio is not None and spec.reads_group_lr:
                    updates["lr"] = self._lr * ratio
                has_changed |= any(group[key] != value for key, value in updates.items())
                group.update(updates)
        return has_changed

    def step(self, closure: Callable[[], Any]) -> None:
        """Update all parameters. `closure` computes the gradients and returns the loss."""

        def compute_view_gradients() -> Any:
            self._write_back_views()
            loss = closure()
            for views in self._views.values():
                views.assign_gradients()
            self.disable_unsafe_fusion()
            return loss

        spec, optimizer = self._components[0]
        # If the optimizer caches its initial `lr`, the schedule rescales its step instead.
        rescales_step = not spec.reads_group_lr and self._lr != self._initial_lr
        old_values = {w: w.detach().clone() for w in self._main_weights} if rescales_step else {}
        with Float32Products() if self._emulates_bfloat16 else nullcontext():
            step_optimizer(spec, optimizer, compute_view_gradients)
        self._write_back_views()
        for weight, old_value in old_values.items():
            weight.data.lerp_(old_value, 1 - self._lr / self._initial_lr)
        for fallback in self.optimizers[1:]:
            fallback.step()

    def disable_unsafe_fusion(self) -> None:
        """Permanently disable PyTorch's fused kernel for each group with unsupported gradients."""
        for _, optimizer in self._components:
            for group in optimizer.param_groups:
                if group.get("fused") and not _is_fusable(group):
                    group["fused"] = None

    def set_mode(self, mode: str) -> None:
        """Switch schedule-free optimizers to `mode`, which is "train" or "eval"."""
        for optimizer in self.optimizers:
            set_optimizer_mode(optimizer, mode)
        self._write_back_views()

    def _write_back_views(self) -> None:
        for views in self._views.values():
            views.write_back()

    def _add_optimizer(
        self, spec: OptimizerSpec, weights: OptionsByWeight, hyperparameters: Hyperparameters
    ) -> None:
        """Build `spec` over `weights`, with one group for each distinct set of options."""
        has_argument = "weight_decay" in hyperparameters or accepts_argument(spec, "weight_decay")
        if applies_decay := has_argument and not spec.decay_in_loss:
            hyperparameters = {"weight_decay": self._weight_decay} | hyperparameters
        # The key is (lr_scale, weight_decay), where None stands for the optimizer's default.
        tensors_by_options: dict[tuple[float, float | None], list[Tensor]] = {}
        for weight, options in weights.items():
            decay = options.get("weight_decay")
            if not applies_decay and (penalty := options.get("weight_decay", self._weight_decay)):
                self.penalties.append((penalty, weight))
            if not applies_decay or decay == hyperparameters["weight_decay"]:
                decay = None
            tensors = self._views[weight].matrices if weight in self._views else [weight]
            tensors_by_options.setdefault((options.get("lr_scale", 1), decay), []).extend(tensors)
        lr_scales = {
            tensor: scale
            for (scale, _), tensors in tensors_by_options.items()
            for tensor in tensors
        }
        if set(lr_scales.values()) != {1} and not spec.supports_lr_scale:
            raise StudyError(
                f"parameter_groups has an lr_scale, but {spec.path} does not give each group its "
                "own learning rate. Remove lr_scale, or remove this optimizer from `optimizers`"
            )
        groups = [
            {"params": tensors} | ({} if decay is None else {"weight_decay": decay})
            for (_, decay), tensors in tensors_by_options.items()
        ]
        # Many optimizers accept only a plain list of tensors.
        parameters = list(lr_scales) if list(tensors_by_options) == [(1, None)] else groups
        optimizer = build_optimizer(spec, parameters, hyperparameters)
        scale_learning_rates(optimizer, lr_scales)
        group_lrs = [group.get("lr") for group in optimizer.param_groups]
        self._lr_ratios.append(
            [lr if lr is None else float(lr) / self._initial_lr for lr in group_lrs]
        )
        self._components.append((spec, optimizer))
        self.serializers.append(OptimizerStateSerializer(optimizer))


def scale_learning_rates(optimizer: Any, scales: dict[Tensor, float]) -> None:
    """Multiply each group's `lr` in `optimizer` by the value in `scales` of its parameters."""
    for group in optimizer.param_groups:
        for scale in {scales.get(parameter, 1) for parameter in group["params"]} - {1}:
            group["lr"] = group["lr"] * scale


def _is_fusable(group: ParameterGroup) -> bool:
    """Return whether PyTorch's fused kernels support the gradients of `group`.

    They ignore strides, and SGD's creates either all momentum buffers in one step or none.
    """
    for parameter in group["params"]:
        if (gradient := parameter.grad) is None:
            if group.get("momentum"):
                return False
        elif parameter.stride() != gradient.stride() and not (
            parameter.is_contiguous() and gradient.is_contiguous()
        ):
            return False
    return True


def _split_hidden_weights(
    weights: OptionsByWeight, layers: Layers
) -> tuple[OptionsByWeight, OptionsByWeight]:
    """Return the matrices of hidden layers among `weights`, and the other weights."""
    hidden_weights = {
        weight: options
        for weight, options in weights.items()
        if weight.ndim >= 2 and options.get("hidden", weight in layers.hidden)
    }
    return hidden_weights, {w: options for w, options in weights.items() if w not in hidden_weights}


def _get_options_by_weight(
    model: nn.Module, groups: list[ParameterGroup], decay_on: str
) -> OptionsByWeight:
    names: dict[Tensor, str] = {weight: name for name, weight in model.named_parameters()}
    options_by_weight: OptionsByWeight = {weight: {} for weight in names if weight.requires_grad}
    if not options_by_weight:
        raise StudyError("the model has no trainable parameter")
    grouped_weights = set[Tensor]()
    for group in groups:
        _require_valid_group(group)
        group_options = {key: value for key, value in group.items() if key != "params"}
        weights = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        for weight in dict.fromkeys(weights):
            if weight not in names:
                raise StudyError(
                    f"parameter_groups lists a {type(weight).__name__} that is not one of "
                    "model.parameters()"
                )
            if weight in grouped_weights:
                raise StudyError(
                    f"parameter_groups puts {names[weight]} in more than one group; "
                    "list each parameter once, even if it is tied"
                )
            grouped_weights.add(weight)
            options_by_weight.get(weight, {}).update(group_options)
    for weight, options in options_by_weight.items():
        if decay_on == "matrices" and weight.ndim < 2:
            options.setdefault("weight_decay", 0.0)
    return options_by_weight


@exclude_from_cache_key
def _require_valid_group(group: ParameterGroup) -> None:
    if not (isinstance(group, dict) and "params" in group):
        raise StudyError("parameter_groups must return dicts that each have the key params")
    for key, value in group.items():
        if key not in _GROUP_KEYS:
            raise StudyError(
                f"a parameter group has the key {key}; {format_choices(key, _GROUP_KEYS)}"
            )
        if key in ("weight_decay", "lr_scale") and not (is_number(value) and 0 <= value < math.inf):
            raise StudyError(
                f"a parameter group's {key} is {value!r}; must be a number, at least 0"
            )
