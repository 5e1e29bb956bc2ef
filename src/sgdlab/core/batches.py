"""Selects the samples of each batch. Every optimizer gets the same batches."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from sgdlab.core.problem import Batches, Problem
from sgdlab.core.trainer_config import TrainerConfig
from sgdlab.utils.seeds import create_rng

# Independent of the training batch size, so that a batch's variance is close to the data's.
STATISTICS_BATCH_SIZE = 128


def draw_epoch_indices(
    config: TrainerConfig, sample_count: int, rng: np.random.Generator
) -> list[NDArray[np.int64]]:
    """Return [step, sample] arrays: the full batches, then a partial one if `config` keeps it.

    `rng` shuffles the `sample_count` samples. By default the remainder is dropped: a last batch of
    one sample would take a full step on a far noisier gradient, just before the evaluation.
    """
    order = rng.permutation(sample_count) if config.shuffle else np.arange(sample_count)
    full, remainder = np.split(order, [sample_count - sample_count % config.batch_size])
    blocks = [full.reshape(-1, config.batch_size)]
    if config.last_batch == "keep":
        blocks.append(remainder[None])
    return [block for block in blocks if block.size]


def draw_epoch_batches(
    problem: Problem, config: TrainerConfig, sample_count: int, epoch: int
) -> list[Batches]:
    """Return `draw_epoch_indices` for one-based `epoch`, with the augmentations of `problem`."""
    rng = problem.stream("augmentation", epoch)
    blocks = draw_epoch_indices(config, sample_count, problem.stream("order", epoch))
    return [problem.draw_augmentations(indices, rng) for indices in blocks]


def iterate_batches(
    problem: Problem, config: TrainerConfig, sample_count: int, steps: range, interval: int
) -> Iterator[Batches]:
    """Yield the batches of `steps`, over as many epochs of `sample_count` samples as they take.

    Consecutive batches come in blocks, which a trainer processes in one call. A block ends at each
    multiple of `interval`, at the end of an epoch, and before a partial batch.
    """
    steps_per_epoch, step = config.count_steps_per_epoch(sample_count), steps.start
    while step < steps.stop:
        completed_epochs = step // steps_per_epoch
        block_start = completed_epochs * steps_per_epoch
        for block in draw_epoch_batches(problem, config, sample_count, completed_epochs + 1):
            block_end = min(block_start + len(block), steps.stop)
            while step < block_end:
                next_step = min(step - step % interval + interval, block_end)
                yield block[step - block_start : next_step - block_start]
                step = next_step
            block_start += len(block)


def get_evaluation_batches(seed: int, row_count: int, batch_size: int) -> list[NDArray[np.int64]]:
    """Return `row_count` rows in random batches of `batch_size`, equal for every run of `seed`.

    The mean over batches of adjacent rows is biased wherever the rows are sorted, as by length.
    """
    order = create_rng(seed, "evaluation order").permutation(row_count)
    return [np.sort(rows) for rows in np.split(order, range(batch_size, row_count, batch_size))]


def draw_statistics_batches(problem: Problem, sample_count: int, requested_count: int) -> Batches:
    """Return up to `requested_count` of `sample_count` samples, for BatchNorm's statistics.

    `problem` draws their augmentations. They are equal at every evaluation, for every optimizer.
    """
    rng = problem.stream("statistics")
    indices = rng.permutation(sample_count)[:requested_count]
    batch_size = min(STATISTICS_BATCH_SIZE, len(indices))
    indices = indices[: len(indices) - len(indices) % batch_size]
    return problem.draw_augmentations(indices.reshape(-1, batch_size), rng)
