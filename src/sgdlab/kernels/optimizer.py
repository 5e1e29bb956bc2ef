"""The optimizer state of a compiled network, and the base class of compiled trainers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.kernels.jit import aligned_zeros, round_up
from sgdlab.kernels.updates import ADAM, BUFFERED, STATELESS, Update, update_weights
from sgdlab.kernels.vectors import CACHE_LINE_FLOATS, PAGE_FLOATS, TILE_SIZE
from sgdlab.optim.coefficients import Coefficients
from sgdlab.optim.grids import Hyperparameters
from sgdlab.optim.spec import AdamHyperparameters, compute_step_coefficients, get_kernel_rule

_BUFFER_COUNTS = {STATELESS: 0, BUFFERED: 1, ADAM: 2}


class FlatOptimizer:
    """Holds a copy of the flat `weights` and their optimizer state in one array, `state`.

    `rule` selects the update and its default coefficients. `weight_decay` is added to the gradient.
    """

    def __init__(
        self,
        weights: NDArray[np.float32],
        rule: Coefficients | AdamHyperparameters,
        weight_decay: float = 0,
    ) -> None:
        # Arrays that are a whole number of pages apart would compete for the same cache sets.
        state_offset = round_up(len(weights), PAGE_FLOATS) + 21 * CACHE_LINE_FLOATS
        fields: tuple[float, ...]
        if isinstance(rule, AdamHyperparameters):
            beta1, beta2 = rule.betas
            kind, fields = ADAM, (beta1, 1 - beta1, 0, rule.lr, beta2, 1, rule.eps)
        else:
            needs_buffer = rule.decay and rule.gain and rule.through
            kind, fields = BUFFERED if needs_buffer else STATELESS, (*rule, 0, 1, 0)
        self.update = Update(kind, state_offset, *map(float, (*fields, weight_decay)))
        self.state = aligned_zeros(np.float32, 1 + _BUFFER_COUNTS[kind], state_offset)
        self.weights = self.state[0, : len(weights)]
        self.weights[:] = weights
        self.gradient = aligned_zeros(np.float32, round_up(len(weights), TILE_SIZE))
        self.step_count = 0

    def tabulate_coefficients(
        self, step_count: int, coefficients: Sequence[Coefficients]
    ) -> NDArray[np.float64]:
        """Return a [step_count, 4] array of `coefficients`, given per step or once for all steps.

        If `coefficients` is empty, those of the constructor's `rule` are used.
        """
        table = np.empty((step_count, 4))
        table[:] = coefficients or self.update[2:6]
        return table

    def step(self, coefficients: NDArray[np.float64]) -> None:
        """Update the weights with `self.gradient` and the four `coefficients`."""
        self.step_count += 1
        update_weights(self.state, self.gradient, self.update, coefficients, self.step_count)

    def has_finite_weights(self) -> bool:
        """Return whether no weight is infinite or NaN."""
        return bool(np.isfinite(self.weights).all())

    def reset_state(self) -> None:
        """Set the optimizer's buffers and step count to zero, and keep the weights."""
        self.state[1:], self.step_count = 0, 0

    def dump(self) -> bytes:
        """Return the step count, weights and buffers, serialized."""
        return b"".join([self.step_count.to_bytes(8), self.state.data])

    def restore(self, serialized: bytes) -> None:
        """Load `serialized`, a result of `dump`."""
        self.state[:] = np.frombuffer(serialized[8:], np.float32).reshape(self.state.shape)
        self.step_count = int.from_bytes(serialized[:8])


class CompiledTrainer:
    """The base of compiled `Trainer`s. It tracks the `hyperparameters` of `config.optimizer`.

    A subclass creates `optimizer` from `rule` and `weight_decay`.
    """

    optimizer: FlatOptimizer

    def __init__(self, config: TrainerConfig, hyperparameters: Hyperparameters) -> None:
        self.ran_on = {"device": "cpu kernel"}
        self._optimizer_spec = spec = config.optimizer
        self._initial_hyperparameters = self._hyperparameters = hyperparameters
        self.rule = get_kernel_rule(spec, hyperparameters)
        decay: float = (spec.fixed | hyperparameters).get("weight_decay", config.weight_decay)
        self._decoupled_decay: float = decay if spec.built_in and spec.decoupled_decay else 0
        self.weight_decay: float = decay - self._decoupled_decay

    def adjust(self, changes: Hyperparameters) -> None:
        """Override the hyperparameters in `changes` for all later steps."""
        self._hyperparameters = self._hyperparameters | changes

    def restart_optimizer(self) -> None:
        """Reset the optimizer's state, and restore the initial hyperparameters."""
        self._hyperparameters = self._initial_hyperparameters
        self.optimizer.reset_state()

    def compute_coefficients(self, learning_rates: list[float] | None) -> list[Coefficients]:
        """Return the coefficients for each of `learning_rates`, or for the current `lr` if None."""
        return compute_step_coefficients(
            self._optimizer_spec,
            self._hyperparameters,
            learning_rates or [self._hyperparameters["lr"]],
            self._decoupled_decay,
        )
