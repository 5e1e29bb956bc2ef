"""Seeded runs of linear optimizers on two-dimensional linear regression."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from sgdlab.kernels.jit import aligned_zeros
from sgdlab.linreg import simulation_kernel as kernel
from sgdlab.linreg.distributions import Distribution, Floats

# Approximately this many steps are drawn at a time, so memory does not grow with a run's length.
CHUNK_SIZE = 2**17


class LogLosses(NamedTuple):
    """log(f / f(w₀)), indexed by [trial, grid point]. Infinite where the state overflowed."""

    halfway: Floats
    final: Floats
    peak: Floats  # the maximum over the second half

    @property
    def converged(self) -> np.ndarray:
        """For each run, whether no loss in its second half exceeds the initial loss."""
        return (self.peak <= 0) & (self.final <= 0)


def draw_hessians(
    distribution: Distribution,
    rng: np.random.Generator,
    trial_count: int,
    step_count: int,
    batch_size: int,
) -> Iterator[Floats]:
    """Yield chunks [trial, step, 3] of (a₁², a₁a₂, a₂²), averaged over `batch_size` samples.

    Together they hold `step_count` steps of `trial_count` trials, from `distribution` and `rng`.
    """
    steps_per_chunk = max(1, CHUNK_SIZE // trial_count)
    for start in range(0, step_count, steps_per_chunk):
        hessians = np.empty((trial_count, min(steps_per_chunk, step_count - start), 3))
        rows = hessians.reshape(-1, 3)
        kernel.fill_hessians(rows, distribution.patterns, distribution.normal, batch_size, rng)
        yield hessians


def simulate_runs(
    coefficients: Floats,
    distribution: Distribution,
    initial_error: Floats,
    rng: np.random.Generator,
    *,
    trial_count: int,
    step_count: int,
    batch_size: int = 1,
) -> LogLosses:
    """Return the losses of `trial_count` runs of `step_count` steps for each row of `coefficients`.

    Each run starts at w − w* = `initial_error`. In a trial, all rows get the same minibatches of
    `batch_size` samples, drawn from `distribution` with `rng`.
    """
    point_count = len(coefficients)
    panel_count = -(-point_count // kernel.LANE_COUNT)
    panel_size = kernel.FIELD_COUNT * kernel.LANE_COUNT
    panels = aligned_zeros(np.float64, trial_count, panel_count, panel_size)

    def get_field_view(offset: int) -> Floats:
        return panels[:, :, offset : offset + kernel.LANE_COUNT]

    def read_field(offset: int) -> Floats:
        values = get_field_view(offset).reshape(trial_count, -1)[:, :point_count]
        return np.where(np.isnan(values), np.inf, values)

    decay, gain, direct, through = coefficients.T
    columns = {kernel.DECAY: decay, kernel.DIRECT: direct, kernel.THROUGH: through * gain}
    for offset, column in columns.items():
        get_field_view(offset)[:] = np.resize(column, (panel_count, kernel.LANE_COUNT))
    curvature_ratio = distribution.curvature[1] / distribution.curvature[0]
    # The recursion is linear, so the initial error can be scaled to a loss of 1.
    unit_error = initial_error / np.sqrt(initial_error**2 @ [1, curvature_ratio])
    get_field_view(kernel.E1)[:], get_field_view(kernel.E2)[:] = unit_error
    get_field_view(kernel.LOG_PEAK)[:] = -np.inf
    log_losses = []
    for track_peak, length in ((False, step_count // 2), (True, step_count - step_count // 2)):
        for hessians in draw_hessians(distribution, rng, trial_count, length, batch_size):
            kernel.advance_panels(panels, hessians, curvature_ratio, track_peak)
        log_losses.append(read_field(kernel.LOG_LOSS))
    return LogLosses(log_losses[0], log_losses[1], read_field(kernel.LOG_PEAK))
