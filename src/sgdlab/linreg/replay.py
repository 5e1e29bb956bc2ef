"""Linear regression as the replication report ran it: on fixed samples, without tuning."""

import math
from collections.abc import Callable
from itertools import product
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import ValidationError, WrapValidator

from sgdlab.core.tasks import Computation, DurationEstimate, Executor, ResourceRequirements, Task
from sgdlab.linreg.distributions import Floats, create_distribution
from sgdlab.linreg.hyperparameters import resolve_hyperparameters
from sgdlab.optim.grids import Hyperparameters
from sgdlab.optim.spec import OptimizerSpec, compute_coefficients
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.records import Count, Number, Record
from sgdlab.utils.seeds import create_rng


def _validate_optimum(value: Any, validate: Callable[[Any], Any]) -> Any:
    """Replace pydantic's error for each member of the union with a single one."""
    try:
        return validate(value)
    except ValidationError:
        raise ValueError("must be two numbers, or random") from None


class ReplayProtocol(Record):
    """The options under `replay.linreg.protocol`, which docs/replay.md describes."""

    samples: Count
    gradient: Literal["full_batch", "fresh_sample"]
    bias: bool
    initial: Literal["pytorch", "zero"]
    optimum: Annotated[tuple[Number, Number] | Literal["random"], WrapValidator(_validate_optimum)]
    loss: Literal["squared", "half_squared"]
    precision: Literal["fp32", "fp64"]
    rate_at: Literal["lowest", "last"]


class ReplayTask(Task):
    """Runs `optimizer` at `hyperparameters` on one `distribution`, for each seed and each κ."""

    optimizer: OptimizerSpec
    seed: int
    seeds: int  # the number of replicates
    distribution: str
    kappas: list[int]
    steps_per_kappa: int
    protocol: ReplayProtocol
    hyperparameters: Hyperparameters

    def execute(self, *_: object) -> list[dict[str, Any]]:
        """Return the rows of `measure_replay`."""
        return measure_replay(self)

    @property
    @exclude_from_cache_key
    def total_sample_count(self) -> int:
        """The number of residuals that all runs together evaluate."""
        return self.seeds * self.steps_per_kappa * sum(self.kappas) * self.protocol.samples

    @property
    @exclude_from_cache_key
    def duration_estimate(self) -> DurationEstimate:
        """Linear in `total_sample_count`."""
        return DurationEstimate("linreg replay", 0.1 + self.total_sample_count / 1e9)

    @property
    @exclude_from_cache_key
    def requirements(self) -> ResourceRequirements:
        """The kernel releases the GIL."""
        return ResourceRequirements(compiled=True)


class LinearReplayJob(Computation):
    """Replays one optimizer on each distribution. Its hyperparameters are given, not tuned."""

    distributions: dict[str, ReplayTask]

    @exclude_from_cache_key
    def train(self, executor: Executor, tuning: None) -> dict[str, Any]:
        """Return each distribution's rows from `executor`. `tuning` is unused."""
        rows = executor.map(list(self.distributions.values()))
        return dict(zip(self.distributions, rows, strict=True))


def draw_problem(task: ReplayTask, kappa: int, replicate: int) -> tuple[Floats, Floats, Floats]:
    """Return w*, the initial (w₁, w₂, bias) and the inputs of `task`, for `kappa` and `replicate`.

    The inputs are the fixed samples, followed by one for each step if the gradient is stochastic.
    """
    protocol = task.protocol
    rng = create_rng(task.seed, "replay", task.distribution, kappa, replicate)
    # Drawn even if unused, so that no option of the protocol shifts the later draws.
    random_optimum, initial_weights = rng.standard_normal(2), rng.uniform(-1, 1, 3) / math.sqrt(2)
    optimum = random_optimum if protocol.optimum == "random" else np.array(protocol.optimum)
    initial_weights *= np.array([1, 1, protocol.bias]) * (protocol.initial == "pytorch")
    distribution = create_distribution(task.distribution, kappa)
    fresh_count = task.steps_per_kappa * kappa * (protocol.gradient == "fresh_sample")
    inputs = [distribution.sample(count, rng) for count in (protocol.samples, fresh_count)]
    return optimum, initial_weights, np.concatenate(inputs)


def compute_losses(task: ReplayTask, kappa: int, replicate: int) -> Floats:
    """Return the loss curve of `task` for `kappa` and `replicate`.

    It holds the mean squared error on the fixed samples after 0, 1, 2, … steps.
    """
    from sgdlab.linreg.replay_kernel import run_descent  # imports numba

    protocol = task.protocol
    dtype: Any = np.float32 if protocol.precision == "fp32" else np.float64
    optimum, weights, inputs = (a.astype(dtype) for a in draw_problem(task, kappa, replicate))
    rows = np.column_stack([inputs, (inputs * optimum).sum(axis=1)])
    hyperparameters = resolve_hyperparameters(task.hyperparameters, kappa)
    with np.errstate(over="ignore"):
        coefficients = np.array(compute_coefficients(task.optimizer, hyperparameters), dtype)
    losses = np.empty(task.steps_per_kappa * kappa + 1)
    fixed_rows, fresh_rows = np.split(rows, [protocol.samples])
    loss_scale = 2.0 if protocol.loss == "squared" else 1.0
    run_descent(weights, coefficients, fixed_rows, fresh_rows, protocol.bias, loss_scale, losses)
    return losses


def compute_steps_per_e_fold(losses: Floats, rate_at: str) -> float | None:
    """Return 1/rate, read at the positive value of `losses` that `rate_at` selects.

    Returns None unless the run converged: no loss in its second half exceeds the initial loss.
    """
    if not (losses[len(losses) // 2 :] <= losses[0]).all():
        return None
    positive_steps = np.flatnonzero(losses > 0)
    if not len(positive_steps):
        return None
    step = positive_steps[losses[positive_steps].argmin() if rate_at == "lowest" else -1]
    e_folds = math.log(losses[0] / losses[step])
    return float(step / e_folds) if e_folds > 0 else None


def measure_replay(task: ReplayTask) -> list[dict[str, Any]]:
    """Return a row with the "steps" per e-fold for each "seed" and each "kappa" of `task`."""
    rows = []
    for replicate, kappa in product(range(task.seeds), task.kappas):
        losses = compute_losses(task, kappa, replicate)
        steps = compute_steps_per_e_fold(losses, task.protocol.rate_at)
        rows.append({"seed": replicate, "kappa": kappa, "steps": steps})
    return rows
