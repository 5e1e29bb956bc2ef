"""The ResNet's layer sizes and initial weights, shared by the kernels and PyTorch."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

STAGE_WIDTHS = (16, 32, 64)


class BlockSize(NamedTuple):
    """The channel counts of a residual block, and whether it is the first of its stage."""

    in_channels: int
    out_channels: int
    starts_stage: bool


def list_block_sizes(depth: int) -> list[BlockSize]:
    """Return the residual blocks of a network of `depth` layers, which must be 6n + 2."""
    blocks_per_stage, remainder = divmod(depth - 2, 6)
    if remainder or blocks_per_stage < 1:
        raise ValueError(f"depth is {depth}, but must be 6n + 2")
    widths = [STAGE_WIDTHS[0], *np.repeat(STAGE_WIDTHS, blocks_per_stage).tolist()]
    return [BlockSize(*pair, i % blocks_per_stage == 0) for i, pair in enumerate(pairwise(widths))]


def initialize_weights(
    depth: int, channel_count: int, class_count: int, rng: np.random.Generator, initial: str = "he"
) -> NDArray[np.float32]:
    """Return the parameters of `build_preresnet` with these arguments, concatenated in order.

    They are drawn from `rng` on the CPU, so all devices start from the same weights. `initial` is
    "he" for He's normal distribution, or "pytorch" for PyTorch's uniform default.
    """

    def draw_matrix(fan_in: int, fan_out: int) -> NDArray[np.float64]:
        if initial == "pytorch":
            return rng.uniform(-1, 1, fan_in * fan_out) / math.sqrt(fan_in)
        return rng.normal(0, math.sqrt(2 / fan_in), fan_in * fan_out)

    def iterate_parameters() -> Iterator[NDArray[np.float64]]:
        yield draw_matrix(9 * channel_count, STAGE_WIDTHS[0])
        for in_channels, out_channels, _ in list_block_sizes(depth):
            for width in (in_channels, out_channels):
                yield from (np.ones(width), np.zeros(width), draw_matrix(9 * width, out_channels))
        width = STAGE_WIDTHS[-1]
        yield from (np.ones(width), np.zeros(width), draw_matrix(width, class_count))
        biases = rng.uniform(-1, 1, class_count) if initial == "pytorch" else np.zeros(class_count)
        yield biases / math.sqrt(width)

    return np.concatenate(list(iterate_parameters()), dtype=np.float32)


def compute_pixel_statistics(images: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return [mean or standard deviation, channel] of `images`, with 1 for a deviation of 0.

    They come from histograms, which is exact and needs no floating-point copy of the images.
    """
    pixel_values, statistics = np.arange(256), []
    for channel in np.moveaxis(images, 3, 0):
        chunks = np.array_split(channel, channel.size // 2**20 + 1)
        counts = sum(np.bincount(chunk.ravel(), minlength=256) for chunk in chunks)
        mean = np.average(pixel_values, weights=counts)
        variance = np.average((pixel_values - mean) ** 2, weights=counts)
        statistics.append([mean, math.sqrt(variance) or 1])
    return np.array(statistics, np.float32).T.copy()
