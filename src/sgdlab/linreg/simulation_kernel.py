"""The numba kernels that run many grid points on the same samples, one in each vector lane."""

import math

import numpy as np

from sgdlab.kernels.jit import inlined, kernel, set_flush_denormal
from sgdlab.linreg.distributions import Floats

# A panel is a flat array with one row of LANE_COUNT grid points for each of these fields. Constant
# offsets let LLVM prove that the rows do not overlap.
# The buffer is stored as s / gain, and THROUGH is through · gain, which saves two multiplications.
LANE_COUNT = 16  # with fewer, LLVM unrolls the loop instead of vectorizing it
FIELD_COUNT = 11
(DECAY, DIRECT, THROUGH, E1, E2, S1, S2, PEAK, LOG_SCALE, LOG_PEAK, LOG_LOSS) = range(
    0, FIELD_COUNT * LANE_COUNT, LANE_COUNT
)
# In so few steps between two rescalings, the state cannot leave float64's range.
RESCALE_INTERVAL = 64
DRAW_BLOCK_SIZE = 1024  # samples


@inlined
def _run_steps(panels: Floats, hessians: Floats, curvature_ratio: float, track_peak: bool) -> None:
    for step in range(len(hessians)):
        a11, a12, a22 = hessians[step, 0], hessians[step, 1], hessians[step, 2]
        # Each step depends on the previous one, so panels are interleaved to hide the latency.
        for panel in range(len(panels)):
            for lane in range(LANE_COUNT):
                e1, e2 = panels[panel, E1 + lane], panels[panel, E2 + lane]
                decay = panels[panel, DECAY + lane]
                direct, through = panels[panel, DIRECT + lane], panels[panel, THROUGH + lane]
                g1, g2 = a11 * e1 + a12 * e2, a12 * e1 + a22 * e2
                s1 = decay * panels[panel, S1 + lane] + g1
                s2 = decay * panels[panel, S2 + lane] + g2
                e1 = e1 - direct * g1 - through * s1
                e2 = e2 - direct * g2 - through * s2
                panels[panel, E1 + lane], panels[panel, E2 + lane] = e1, e2
                panels[panel, S1 + lane], panels[panel, S2 + lane] = s1, s2
                if track_peak:
                    loss, peak = e1 * e1 + curvature_ratio * e2 * e2, panels[panel, PEAK + lane]
                    panels[panel, PEAK + lane] = loss if loss > peak else peak


@inlined
def _rescale_panel(panel: Floats, curvature_ratio: float, is_last: bool) -> None:
    """Move an extreme norm into LOG_SCALE. If `is_last`, update LOG_PEAK and LOG_LOSS."""
    for lane in range(LANE_COUNT):
        e1, e2 = panel[E1 + lane], panel[E2 + lane]
        norm = abs(e1) + abs(e2) + abs(panel[S1 + lane]) + abs(panel[S2 + lane])
        is_extreme = norm < 1e-30 or norm > 1e30
        shift = 2 * panel[LOG_SCALE + lane]
        if (is_last or is_extreme) and panel[PEAK + lane]:
            peak = math.log(panel[PEAK + lane]) + shift
            panel[LOG_PEAK + lane], panel[PEAK + lane] = max(panel[LOG_PEAK + lane], peak), 0
        if is_last:
            # A step can reach the optimum exactly; the offset keeps its rate finite.
            panel[LOG_LOSS + lane] = math.log(e1 * e1 + curvature_ratio * e2 * e2 + 1e-300) + shift
        if is_extreme and norm:
            for field in (E1, E2, S1, S2):
                panel[field + lane] /= norm
            panel[LOG_SCALE + lane] += math.log(norm)


@kernel
def advance_panels(
    panels: Floats, hessians: Floats, curvature_ratio: float, track_peak: bool
) -> None:
    """Update `panels[trial]` in place, by one step for each (a₁², a₁a₂, a₂²) in `hessians[trial]`.

    The loss is e₁² + curvature_ratio·e₂². With `track_peak`, LOG_PEAK tracks its maximum.
    """
    was_flushing = set_flush_denormal(True)
    step_count = hessians.shape[1]
    for trial in range(len(panels)):
        for start in range(0, step_count, RESCALE_INTERVAL):
            block = hessians[trial, start : start + RESCALE_INTERVAL]
            if track_peak:
                _run_steps(panels[trial], block, curvature_ratio, True)
            else:
                _run_steps(panels[trial], block, curvature_ratio, False)
            for panel in range(panels.shape[1]):
                _rescale_panel(
                    panels[trial, panel], curvature_ratio, start + RESCALE_INTERVAL >= step_count
                )
    set_flush_denormal(was_flushing)


@kernel
def fill_hessians(
    hessians: Floats, patterns: Floats, normal: bool, batch_size: int, rng: np.random.Generator
) -> None:
    """Fill each row of `hessians` with (a₁², a₁a₂, a₂²), averaged over `batch_size` samples.

    `rng` draws the samples from the `Distribution` with these `patterns` and `normal`.
    """
    hessians[:] = 0
    uniforms, normals = np.zeros(DRAW_BLOCK_SIZE), np.ones(2 * DRAW_BLOCK_SIZE)
    sample_count, sample_weight = len(hessians) * batch_size, 1 / batch_size
    step, filled_count = 0, 0
    for start in range(0, sample_count, DRAW_BLOCK_SIZE):
        # The generator is several times faster in dedicated loops.
        count = min(DRAW_BLOCK_SIZE, sample_count - start)
        for index in range(count if len(patterns) > 1 else 0):
            uniforms[index] = rng.random()
        for index in range(2 * count if normal else 0):
            normals[index] = rng.standard_normal()
        for index in range(count):
            row = int(uniforms[index] * len(patterns))
            a1 = patterns[row, 0] * normals[2 * index]
            a2 = patterns[row, 1] * normals[2 * index + 1]
            hessians[step, 0] += sample_weight * a1 * a1
            hessians[step, 1] += sample_weight * a1 * a2
            hessians[step, 2] += sample_weight * a2 * a2
            filled_count += 1
            if filled_count == batch_size:
                step, filled_count = step + 1, 0
