"""The autoencoder's initial weights, shared by the kernel and PyTorch."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

SPARSE_FAN_IN = 15

# Each matrix is [inputs + 1, outputs]; its last row holds the biases.
Matrices = list[NDArray[np.float32]]


def _iterate_layer_sizes(
    pixel_count: int, encoder_widths: Sequence[int]
) -> Iterator[tuple[int, int]]:
    return pairwise([pixel_count, *encoder_widths, *reversed(encoder_widths[:-1]), pixel_count])


def initialize_uniform(
    pixel_count: int, encoder_widths: Sequence[int], rng: np.random.Generator
) -> Matrices:
    """Return matrices for `pixel_count` inputs and `encoder_widths`, drawn from `rng`.

    As in `nn.Linear`, weights and biases are uniform within ±1/√fan_in.
    """
    return [
        (rng.uniform(-1, 1, (fan_in + 1, fan_out)) / fan_in**0.5).astype(np.float32)
        for fan_in, fan_out in _iterate_layer_sizes(pixel_count, encoder_widths)
    ]


def initialize_sparse(
    pixel_count: int, encoder_widths: Sequence[int], rng: np.random.Generator
) -> Matrices:
    """Return matrices for `pixel_count` inputs and `encoder_widths`, drawn from `rng`.

    As in Martens (2010), each unit gets 15 incoming weights from N(0, 1), and the rest are zero.
    """
    matrices = []
    for fan_in, fan_out in _iterate_layer_sizes(pixel_count, encoder_widths):
        nonzero_count = min(SPARSE_FAN_IN, fan_in)
        rows = rng.random((fan_out, fan_in)).argpartition(nonzero_count - 1)[:, :nonzero_count]
        rows.sort()  # argpartition's order depends on the processor
        matrix = np.zeros((fan_in + 1, fan_out), np.float32)
        matrix[rows, np.arange(fan_out)[:, None]] = rng.standard_normal((fan_out, nonzero_count))
        matrices.append(matrix)
    return matrices
