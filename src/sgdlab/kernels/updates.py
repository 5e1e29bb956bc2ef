"""Compiled optimizer updates. A weight's optimizer state is stored at fixed offsets after it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdlab.kernels.jit import inlined, kernel, set_flush_denormal
from sgdlab.kernels.vectors import (
    TILE_SIZE,
    Pointer,
    Tile,
    add_offset,
    fill_tile,
    load_tile,
    prefetch_tile,
    sqrt,
    store_tile,
    to_pointer,
)

# The values of `Update.kind`. STATELESS keeps no buffer, BUFFERED one and ADAM two. ACCUMULATE
# changes no weight: it adds the gradient to the array at `state_offset`.
STATELESS, BUFFERED, ADAM, ACCUMULATE = range(4)


class Update(NamedTuple):
    """The parameters of one optimizer step.

    `decay`, `gain`, `direct` and `through` are those of `Coefficients`. For ADAM, `direct` is the
    fraction of the weight that AdamW subtracts, and the step is divided by
    sqrt(second moment) * bias_correction + eps.
    """

    kind: int
    state_offset: int  # from a weight to its first buffer, and from there to its second, in floats
    decay: float
    gain: float
    direct: float
    through: float
    beta2: float
    bias_correction: float
    eps: float
    weight_decay: float


@inlined
def get_step_update(base: Update, coefficients: NDArray[np.float64], step: int) -> Update:
    """Return `base` with the four `coefficients` and the bias correction of `step` (from 1)."""
    decay, gain = coefficients[0], coefficients[1]
    direct, through = coefficients[2], coefficients[3]
    bias_correction = 1.0
    if base.kind == ADAM:
        through /= 1 - decay**step
        bias_correction = 1 / math.sqrt(1 - base.beta2**step)
    kind, state_offset, _, _, _, _, beta2, _, eps, weight_decay = base
    return Update(
        kind, state_offset, decay, gain, direct, through, beta2, bias_correction, eps, weight_decay
    )


@inlined
def update_tile(weights: Pointer, gradient: Tile, update: Update, prefetch_distance: int) -> None:
    """Apply `update` with `gradient` to the tile at `weights` and to its optimizer state.

    The tiles `prefetch_distance` floats further on are prefetched.
    """
    first_state = add_offset(weights, update.state_offset)
    if update.kind == ACCUMULATE:
        prefetch_tile(add_offset(first_state, prefetch_distance))
        store_tile(first_state, load_tile(first_state) + gradient)
        return
    prefetch_tile(add_offset(weights, prefetch_distance))
    if update.weight_decay:
        gradient = gradient + fill_tile(update.weight_decay) * load_tile(weights)
    if update.kind == STATELESS:
        store_tile(
            weights,
            load_tile(weights) - fill_tile(update.direct + update.through * update.gain) * gradient,
        )
        return
    prefetch_tile(add_offset(first_state, prefetch_distance))
    buffer = fill_tile(update.decay) * load_tile(first_state) + fill_tile(update.gain) * gradient
    store_tile(first_state, buffer)
    delta = fill_tile(update.through) * buffer
    if update.kind == BUFFERED:
        store_tile(weights, load_tile(weights) - (fill_tile(update.direct) * gradient + delta))
        return
    second_state = add_offset(first_state, update.state_offset)
    prefetch_tile(add_offset(second_state, prefetch_distance))
    mean_square = load_tile(second_state)
    mean_square = mean_square + fill_tile(1 - update.beta2) * (gradient * gradient - mean_square)
    store_tile(second_state, mean_square)
    delta = delta / (sqrt(mean_square) * fill_tile(update.bias_correction) + fill_tile(update.eps))
    store_tile(
        weights, load_tile(weights) - (fill_tile(update.direct) * load_tile(weights) + delta)
    )


@kernel
def update_weights(
    state: NDArray[np.float32],
    gradient: NDArray[np.float32],
    base: Update,
    coefficients: NDArray[np.float64],
    step: int,
) -> None:
    """Update all weights in `state` with `gradient`, whose length is a multiple of TILE_SIZE.

    `base`, `coefficients` and `step` are passed to `get_step_update`.
    """
    was_flushing, update = set_flush_denormal(True), get_step_update(base, coefficients, step)
    weights, gradients = to_pointer(state.ctypes.data), to_pointer(gradient.ctypes.data)
    for offset in range(0, len(gradient), TILE_SIZE):
        update_tile(
            add_offset(weights, offset),
            load_tile(add_offset(gradients, offset)),
            update,
            8 * TILE_SIZE,
        )
    set_flush_denormal(was_flushing)
