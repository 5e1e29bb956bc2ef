"""A small quadratic on which a user's optimizer is probed and its signature is measured."""

import io
import math
from collections.abc import Sequence
from typing import Any

import torch

from sgdlab.optim.grids import Hyperparameters
from sgdlab.optim.groups import scale_learning_rates
from sgdlab.optim.spec import (
    OptimizerSpec,
    build_optimizer,
    compute_coefficients,
    set_optimizer_mode,
    step_optimizer,
)
from sgdlab.optim.state import OptimizerStateSerializer
from sgdlab.utils.seeds import seed_globals

Shape = tuple[int, ...]

STEP_COUNT = 12  # many optimizers first refresh an estimate at step 10
MATRIX_SHAPE, VECTOR_SHAPE, FILTER_SHAPE = (4, 6), (4,), (4, 2, 3, 3)


def create_initial_weight(shape: Shape = MATRIX_SHAPE) -> torch.Tensor:
    """Return a fixed tensor of `shape`. Its first entry is 0, so no step is lost to rounding."""
    return torch.arange(0.0, math.prod(shape)).square().sin().reshape(shape).requires_grad_()


def _create_curvature(weight: torch.Tensor) -> torch.Tensor:
    return torch.linspace(0.1, 1, weight.numel()).reshape(weight.shape)


def train_matrix(
    spec: OptimizerSpec, hyperparameters: Hyperparameters, **options: Any
) -> torch.Tensor:
    """Return the result of `train_weights(spec, hyperparameters, …, **options)` for one matrix."""
    return train_weights(spec, hyperparameters, [MATRIX_SHAPE], **options)[0]


def train_weights(
    spec: OptimizerSpec,
    hyperparameters: Hyperparameters,
    shapes: Sequence[Shape],
    *,
    add_unused_weight: bool = False,
    resume_halfway: bool = False,
    halve_group_lr: bool = False,
    lr_scales: Sequence[float] = (),
    l2_penalty: float = 0,
) -> list[torch.Tensor]:
    """Return a weight of each of `shapes`, after `STEP_COUNT` steps of `spec` at `hyperparameters`.

    Args:
        add_unused_weight: also give the optimizer a weight that never has a gradient.
        resume_halfway: serialize the state halfway, and continue with a new optimizer.
        halve_group_lr: halve each group's `lr` after two steps.
        lr_scales: put each weight in a group of its own, with this factor on its learning rate.
        l2_penalty: the coefficient of ‖w‖²/2 that is added to the loss.
    """
    weights = [create_initial_weight(shape) for shape in shapes]
    seed_globals(0)
    parameters = [{"params": [weight]} for weight in weights] if lr_scales else weights
    unused_weights = [create_initial_weight()] if add_unused_weight else []
    optimizer = build_optimizer(spec, [*parameters, *unused_weights], hyperparameters)
    scale_learning_rates(optimizer, dict(zip(weights, lr_scales, strict=False)))
    serializer = OptimizerStateSerializer(optimizer)

    @torch.enable_grad()
    def closure() -> Any:
        seed_globals(step)
        loss = torch.stack(
            [((_create_curvature(w) + l2_penalty) * w**2 / 2 + w).sum() for w in weights]
        ).sum()
        gradients = torch.autograd.grad(loss, weights, create_graph=spec.second_order)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        return loss.detach()

    for step in range(STEP_COUNT):
        if resume_halfway and step == STEP_COUNT // 2:
            torch.save(serializer.dump(), checkpoint := io.BytesIO())
            weights = [weight.detach().clone().requires_grad_() for weight in weights]
            seed_globals(0)
            optimizer = build_optimizer(spec, weights, hyperparameters)
            OptimizerStateSerializer(optimizer).restore(
                *torch.load(io.BytesIO(checkpoint.getvalue()), weights_only=True)
            )
        if halve_group_lr and step == 2:
            for group in optimizer.param_groups:
                if group.get("lr") is not None:
                    group["lr"] = group["lr"] / 2
        seed_globals(step)
        set_optimizer_mode(optimizer, "train")
        step_optimizer(spec, optimizer, closure)
        set_optimizer_mode(optimizer, "eval")
    return [weight.detach() for weight in weights]


def compute_reference_matrix(spec: OptimizerSpec, hyperparameters: Hyperparameters) -> torch.Tensor:
    """Return the `train_matrix(spec, hyperparameters)` that the coefficients of `spec` imply."""
    decay, gain, direct, through = compute_coefficients(spec, hyperparameters)
    weight, buffer = create_initial_weight().detach(), torch.zeros(MATRIX_SHAPE)
    curvature = _create_curvature(weight) + (spec.fixed | hyperparameters).get("weight_decay", 0)
    for _ in range(STEP_COUNT):
        gradient = curvature * weight + 1
        buffer = decay * buffer + gain * gradient
        weight = weight - direct * gradient - through * buffer
    return weight
