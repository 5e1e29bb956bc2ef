"""Reads a data set or an image directory into the splits that a problem trains on."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sgdlab.data.image_directory import list_images
from sgdlab.data.pixels import read_images
from sgdlab.data.sources import SOURCES, Images
from sgdlab.data.splits import (
    RngFactory,
    Selection,
    count_duplicates,
    group_duplicates,
    select_indices,
)
from sgdlab.utils.errors import StudyError, format_choices

if TYPE_CHECKING:
    from torch import Tensor


def compute_split_sizes(source: str | Path, selection: Selection) -> dict[str, int]:
    """Return the size of each split that `selection` takes from a data set or a directory.

    No image is decoded, so the sizes do not account for duplicates.
    """
    counts = list_images(source).counts if isinstance(source, Path) else SOURCES[source].counts
    indices_by_split = select_indices(selection, counts, lambda _: np.random.default_rng(0))
    return {split: len(indices) for split, indices in indices_by_split.items()}


def read_splits(
    source: str | Path, selection: Selection, create_rng: RngFactory, size: int
) -> tuple[dict[str, Images], int]:
    """Return the splits that `selection` takes from `source`, and its number of classes.

    A string names a data set. A path is a directory, whose images are scaled to `size` pixels.
    """
    if isinstance(source, Path):
        return _read_directory_splits(source, selection, create_rng, size)
    dataset = SOURCES[source]
    selection = selection._replace(take_first=selection.take_first and not dataset.sorted_by_class)
    indices_by_split = select_indices(selection, dataset.counts, create_rng)
    images, labels = dataset.read()
    splits = {
        name: Images(np.ascontiguousarray(images[indices]), labels[indices])
        for name, indices in indices_by_split.items()
    }
    return splits, int(labels.max()) + 1


def _read_directory_splits(
    directory: Path, selection: Selection, create_rng: RngFactory, size: int
) -> tuple[dict[str, Images], int]:
    files, all_labels, counts, class_names, skipped_paths = list_images(directory)
    print(f"{directory}: {len(files):,} images of the classes {_format_list(class_names)}")
    if skipped_paths:
        print(f"Note: skipped, because they are in no class: {_format_list(skipped_paths)}")
    # The files are sorted by class, so the first ones are not a representative sample.
    indices_by_split = select_indices(selection._replace(take_first=False), counts, create_rng)
    file_indices = np.sort(np.concatenate(list(indices_by_split.values())))
    images = read_images([files[index] for index in file_indices], size)
    labels = np.array(all_labels, np.int64)[file_indices]
    rows = {
        name: np.searchsorted(file_indices, indices) for name, indices in indices_by_split.items()
    }
    # A split without a directory is drawn from the training directory.
    drawn_splits = [name for name in rows if name == "train" or not getattr(counts, name)]
    if len(drawn_splits) > 1:
        rows |= group_duplicates({name: rows[name] for name in drawn_splits}, images)
    training_images = images[np.concatenate([rows[name] for name in drawn_splits])]
    for name in (name for name in rows if name not in drawn_splits):
        if count := count_duplicates([images[rows[name]]], [training_images]):
            print(f"Note: {count} of the {len(rows[name])} {name} images are training images too.")
    splits = {name: Images(images[indices], labels[indices]) for name, indices in rows.items()}
    return splits, len(class_names)


def _format_list(items: Sequence[object], max_count: int = 10) -> str:
    text = ", ".join(map(str, items[:max_count]))
    return f"{text} and {len(items) - max_count} more" if len(items) > max_count else text


def load_images(
    source: str | Path,
    rng: np.random.Generator,
    *,
    train_images: int | None = None,
    test_images: int | None = None,
    validation_share: float = 0.1,
    size: int = 32,
) -> dict[str, tuple["Tensor", "Tensor"]]:
    """Return a data set or a directory of class directories in the form of `Problem.data`.

    Each split is (images, labels). Images are float32 [image, channel, row, column] in [0, 1].

    Args:
        source: digits, mnist, fashion_mnist or cifar10, or the path of a directory.
        rng: the generator that samples the splits.
        train_images, test_images: the number of images to sample; by default all.
        validation_share: the fraction of the training images that is held out.
        size: the side length in pixels to which a directory's images are scaled.
    """
    import torch

    if source not in SOURCES and not (source := Path(source)).is_dir():
        raise StudyError(
            f"{source} is neither a directory nor a data set; {format_choices(source, SOURCES)}"
        )
    if not 0 <= validation_share < 1:
        raise StudyError(f"validation_share is {validation_share}; allowed: 0 to below 1")
    selection = Selection(train_images, test_images, validation_share)
    splits, _ = read_splits(source, selection, lambda _: rng, size)
    return {
        name: (torch.tensor(images).permute(0, 3, 1, 2).contiguous() / 255, torch.tensor(labels))
        for name, (images, labels) in splits.items()
    }
