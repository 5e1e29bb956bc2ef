"""Seeded subsampling into disjoint training, validation and test sets."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdlab.data.prepared import iterate_row_chunks
from sgdlab.utils.errors import StudyError

TEST_FRACTION = 0.2  # of a source without a test set
RngFactory = Callable[[str], np.random.Generator]  # returns the generator for a label
Indices = NDArray[np.int64]


class SplitCounts(NamedTuple):
    """The sizes of a source's splits, in storage order. The last two may be 0."""

    train: int
    test: int = 0
    validation: int = 0


class Selection(NamedTuple):
    """How many images to take from a source, and how."""

    train_images: int | None = None  # None selects all
    test_images: int | None = None
    validation_share: float = 0
    take_first: bool = False  # the first training images instead of a random sample


def select_indices(
    selection: Selection, counts: SplitCounts, create_rng: RngFactory
) -> dict[str, Indices]:
    """Return the indices of each split that `selection` takes from a source with `counts`."""
    train_indices = create_rng("training images").permutation(counts.train)
    if selection.take_first:
        train_indices.sort()
    if counts.test:
        test_indices = counts.train + create_rng("test images").permutation(counts.test)
    else:
        test_count = max(1, round(counts.train * TEST_FRACTION))
        test_indices, train_indices = np.split(train_indices, [test_count])
    for key, requested_count, available_count in (
        ("train_images", selection.train_images, len(train_indices)),
        ("test_images", selection.test_images, len(test_indices)),
    ):
        if requested_count is not None and not 0 < requested_count <= available_count:
            raise StudyError(
                f"{key} is {requested_count}, but the source has {available_count}; "
                f"allowed: 1 to {available_count}, or all"
            )
    splits = {
        "train": train_indices[: selection.train_images],
        "test": test_indices[: selection.test_images],
    }
    if selection.validation_share and counts.validation:
        splits["validation"] = counts.train + counts.test + np.arange(counts.validation)
    elif selection.validation_share:
        validation_count = max(1, round(len(splits["train"]) * selection.validation_share))
        splits["validation"], splits["train"] = np.split(splits["train"], [validation_count])
    return splits


def _hash_rows(arrays: Sequence[NDArray[Any]]) -> NDArray[np.uint64]:
    """Return a 64-bit hash of each row, equal for the rows that are equal in every array."""
    hashes, rng = np.zeros(len(arrays[0]), np.uint64), np.random.default_rng(0)
    for array in arrays:
        row_bytes, start = array[:1].nbytes, 0
        word_bytes = math.gcd(row_bytes, 8)
        column_keys = rng.integers(2**64, size=row_bytes // word_bytes, dtype=np.uint64)
        for chunk in iterate_row_chunks(array) if row_bytes else ():
            words = np.ascontiguousarray(chunk).reshape(len(chunk), -1).view(f"u{word_bytes}")
            mixed = words + column_keys
            # The finalizer of SplitMix64.
            for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
                mixed ^= mixed >> shift
                mixed *= multiplier
            mixed ^= mixed >> 31
            hashes[start : start + len(chunk)] += np.einsum("ij->i", mixed)
            start += len(chunk)
    return hashes


def count_duplicates(split: Sequence[NDArray[Any]], *other_splits: Sequence[NDArray[Any]]) -> int:
    """Return the number of samples in `split` that also occur in any of `other_splits`."""
    hashes = np.sort(_hash_rows(split))
    is_duplicate = np.zeros(len(hashes), bool)
    for other_hashes in filter(len, map(_hash_rows, other_splits)):
        other_hashes.sort()
        is_duplicate |= other_hashes.take(other_hashes.searchsorted(hashes), mode="clip") == hashes
    return int(is_duplicate.sum())


def group_duplicates(splits: dict[str, Indices], images: NDArray[Any]) -> dict[str, Indices]:
    """Return `splits` with nearly the same sizes, and with equal `images` in the same split.

    Duplicates move to the one with the lowest index in `images`. Moving them to the first one in
    `splits` would favour the first split.
    """
    indices = np.concatenate(list(splits.values()))
    hashes, position_by_hash = _hash_rows([images[indices]]).tolist(), dict[int, int]()
    for position in np.argsort(indices):
        position_by_hash.setdefault(hashes[position], position)
    group_positions = np.array([position_by_hash[image_hash] for image_hash in hashes])
    indices = indices[np.argsort(group_positions, kind="stable")]
    boundaries = np.flatnonzero(np.diff(np.sort(group_positions))) + 1
    if len(boundaries) + 1 < len(splits):
        raise StudyError(
            f"there are {len(boundaries) + 1} distinct images, too few for {len(splits)} splits"
        )
    cuts: list[int] = []
    for original_cut in np.cumsum([len(split) for split in splits.values()])[:-1]:
        remaining_cut_count = len(splits) - 2 - len(cuts)
        candidates = boundaries[: len(boundaries) - remaining_cut_count]
        candidates = candidates[candidates > max(cuts, default=0)]
        cuts.append(candidates[np.abs(candidates - original_cut).argmin()])
    return dict(zip(splits, np.split(indices, cuts), strict=True))
