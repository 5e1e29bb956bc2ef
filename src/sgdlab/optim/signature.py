"""Measures how a user's optimizer behaves, from its final weights on the toy problem."""

import warnings
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from sgdlab.optim.grids import Hyperparameters
from sgdlab.optim.spec import OptimizerSpec, load_optimizer_class
from sgdlab.optim.toy_problem import create_initial_weight, train_matrix
from sgdlab.utils.errors import StudyError
from sgdlab.utils.global_state import isolate_global_state, set_global_state
from sgdlab.utils.seeds import create_rng
from sgdlab.utils.signatures import (
    FULL_PRECISION,
    JITTER,
    MIN_STEP,
    REPLAN_ADVICE,
    WORKER_TOLERANCE,
    Measurement,
    Signature,
    project_tensors,
)

LEARNING_RATES = (0.01, 0.3)
MIN_DISTANCE = 0.1  # added to a distance, so that the weights' rounding error stays negligible
BFLOAT16_STEP = 0.3  # per unit of learning rate


def require_unchanged_steps(spec: OptimizerSpec, signature: Signature) -> None:
    """Raise a StudyError if the optimizer `spec` no longer matches `signature`."""
    load_optimizer_class(spec)  # raises a more specific error if its code has changed
    measurement = measure_optimizer(spec, signature.arguments["settings"])
    if components := signature.find_differences(measurement, WORKER_TOLERANCE):
        raise StudyError(
            f"{spec.path} does not behave as it did when the study was planned. It differs in: "
            f"{', '.join(components)}. {REPLAN_ADVICE}"
        )


def measure_optimizer(
    spec: OptimizerSpec, hyperparameters: Hyperparameters, jitter_seed: int = 0
) -> Measurement:
    """Return the toy results of `spec` at `hyperparameters`, and those of its fallback.

    Each runs at each of `LEARNING_RATES`, and runs that raise are omitted. A nonzero `jitter_seed`
    adds rounding errors to the weights and gradients at each step.
    """
    runs = {"steps": (spec, hyperparameters)}
    if fallback := spec.fallback:
        fallback_spec = OptimizerSpec(
            name=spec.name, path=fallback.path, fixed=fallback.fixed, code=spec.fallback_code
        )
        runs["fallback steps"] = fallback_spec, {}
    projections = {}
    for name, (run_spec, run_hyperparameters) in runs.items():
        for lr in LEARNING_RATES:
            with suppress(Exception):
                matrix = _train_isolated(run_spec, run_hyperparameters | {"lr": lr}, jitter_seed)
                min_step = BFLOAT16_STEP * lr if run_spec.multiplies_bfloat16 else MIN_STEP
                # The distance is stable even where rounding selects the direction, as in SOAP.
                distance = (matrix - create_initial_weight()).norm() + MIN_DISTANCE
                for component, value in ((name, matrix), (f"length of {name}", distance)):
                    projection = project_tensors([(name, value)], min_step=min_step)
                    projections[f"{component} at lr {lr}"] = projection
    return Measurement(projections)


def _train_isolated(
    spec: OptimizerSpec, hyperparameters: Hyperparameters, jitter_seed: int
) -> torch.Tensor:
    with isolate_global_state(), warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        set_global_state(FULL_PRECISION)
        if jitter_seed:
            hook = partial(_add_jitter, create_rng(jitter_seed, "jitter"))
            stack.enter_context(register_optimizer_step_pre_hook(hook))
        return train_matrix(spec, hyperparameters)


def _add_jitter(rng: np.random.Generator, optimizer: torch.optim.Optimizer, *_: Any) -> None:
    for weight in (weight for group in optimizer.param_groups for weight in group["params"]):
        for tensor in [weight] if weight.grad is None else [weight, weight.grad]:
            factors = 1 + JITTER * rng.uniform(-1, 1, tuple(tensor.shape))
            tensor.data.mul_(torch.tensor(factors).to(tensor))
