"""Finds the images in a directory, and infers their classes and splits from its layout."""

import os
import re
import unicodedata
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from sgdlab.data.pixels import filter_image_files
from sgdlab.data.splits import SplitCounts
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import is_ignored_name

_SPLIT_PATTERNS = {
    "train": "train(ing|val)?",
    "test": "test(ing)?",
    "validation": "val(id(ation|ate)?)?|dev|eval(uation)?",
}
# Images next to class directories count as unlabelled if they are below this fraction of all.
_MAX_UNLABELLED_FRACTION = 0.1


class ImageListing(NamedTuple):
    """The image files of a directory, with their labels and splits."""

    files: list[Path]  # the training images, then the test images, then the validation images
    labels: list[int]
    counts: SplitCounts
    class_names: list[str]
    skipped_paths: list[Path]  # directories and images that belong to no class


class _Directory(NamedTuple):
    path: Path
    direct_images: list[Path]
    children: dict[str, "_Directory"]  # the subdirectories that contain images, at any depth
    imageless_children: list[Path]  # those that contain only other files

    def list_all_images(self) -> list[Path]:
        nested = [file for child in self.children.values() for file in child.list_all_images()]
        return sorted(self.direct_images + nested, key=lambda file: _normalize(file.as_posix()))


def _normalize(name: str) -> str:
    # macOS and Linux encode accents differently; order and labels must not depend on that.
    return unicodedata.normalize("NFC", name)


def _scan_directory(path: Path) -> _Directory:
    entries = [entry for entry in os.scandir(path) if not is_ignored_name(entry.name)]
    children, imageless_children = {}, []
    for entry in sorted(filter(os.DirEntry.is_dir, entries), key=lambda e: _normalize(e.name)):
        if entry.is_symlink():
            raise StudyError(
                f"{entry.path} is a symbolic link to a directory, so DVC would not detect changes "
                "to its images. Copy them, or set images.folder to their directory."
            )
        if (child := _scan_directory(Path(entry))).direct_images or child.children:
            children[_normalize(entry.name)] = child
        elif any(child.path.iterdir()):
            imageless_children.append(child.path)
    direct_images = filter_image_files([Path(entry) for entry in entries if not entry.is_dir()])
    return _Directory(path, direct_images, children, imageless_children)


def _parse_split_name(name: str) -> str | None:
    """Return the split in a name such as training_set, seg_test, val2017 or TrainData."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)]
    matches = [
        split
        for split, pattern in _SPLIT_PATTERNS.items()
        if any(re.fullmatch(f"({pattern})(set|data|images)?", word) for word in words)
    ]
    return matches[0] if len(matches) == 1 else None


def _skip_wrapper_levels(directory: _Directory, split: str | None = None) -> _Directory:
    """Skip the level that unpacking an archive adds, as in training_set/training_set/cat/."""
    if len(directory.children) == 1:
        ((name, child),) = directory.children.items()
        max_unlabelled_count = _MAX_UNLABELLED_FRACTION * len(child.list_all_images())
        if len(child.direct_images) < max_unlabelled_count and _parse_split_name(name) == split:
            merged = child._replace(
                direct_images=directory.direct_images + child.direct_images,
                imageless_children=directory.imageless_children + child.imageless_children,
            )
            return _skip_wrapper_levels(merged, split)
    return directory


def _require_class_directories(root: _Directory) -> None:
    """Raise a StudyError unless the children of `root` can only be classes."""
    for first, second in combinations(root.children.values(), 2):
        shared_names = sorted(first.children.keys() & second.children.keys())
        if shared_names and len(first.children | second.children) > 1:
            raise StudyError(
                f"{first.path} and {second.path} both contain a directory {shared_names[0]}, so "
                "they may be splits or classes. Arrange the images as train/<class>/… and "
                "test/<class>/…; test/ is optional, and everything under a <class> has that class"
            )
    min_dataset_size = (1 - _MAX_UNLABELLED_FRACTION) * len(root.list_all_images())
    for child in root.children.values():
        has_splits = len(set(map(_parse_split_name, child.children)) - {None}) > 1
        has_classes = len(child.children.keys() & root.children.keys()) > 1
        has_most_images = (
            len(child.children) > 1
            and len(child.list_all_images()) > min_dataset_size
            and not child.direct_images
        )
        if len(root.children) > 1 and (has_splits or has_classes or has_most_images):
            raise StudyError(
                f"{child.path} looks like a whole data set, not like a class. Use it as the image "
                f"directory, or move it. If it is a class, move all classes into {root.path}/train"
            )


def _find_split_directories(root: _Directory) -> dict[str, _Directory]:
    """Return the directory of each split, or {} if the children of `root` are classes.

    A class may be called "train" too.
    """
    split_by_name = {name: split for name in root.children if (split := _parse_split_name(name))}
    has_nested_train = any(
        split == "train" and not root.children[name].direct_images
        for name, split in split_by_name.items()
    )
    has_only_splits = len(split_by_name) == len(root.children)
    if not (
        has_nested_train
        or (has_only_splits and len(set(split_by_name.values())) > 1)
        or {"train", "test"} <= {name.lower() for name in split_by_name}
    ):
        _require_class_directories(root)
        return {}
    splits, is_ambiguous = {}, False
    for split in _SPLIT_PATTERNS:
        if names := [name for name in split_by_name if split_by_name[name] == split]:
            candidates = [name for name in names if name.lower() == split] or names
            is_ambiguous |= len(candidates) > 1
            splits[split] = root.children[candidates[0]]
    if is_ambiguous or "train" not in splits or (len(splits) == 1 and len(root.children) > 1):
        raise StudyError(
            f"{root.path} contains {', '.join(root.children)}, and it is not clear which are "
            "splits. Arrange the images as train/<class>/… and, optionally, test/<class>/…"
        )
    if "test" not in splits and "validation" in splits:
        splits["test"] = splits.pop("validation")  # the only images that the user holds out
    return splits


def list_images(path: Path) -> ImageListing:
    """Return the images in the directory `path`. Raise a StudyError if its layout is ambiguous."""
    if not path.is_dir():
        raise StudyError(f"images.folder is {path}, which is not a directory")
    root = _skip_wrapper_levels(_scan_directory(path))
    split_roots = _find_split_directories(root)
    splits = {
        name: _skip_wrapper_levels(directory, _parse_split_name(directory.path.name))
        for name, directory in split_roots.items()
    } or {"train": root}
    if not (class_names := list(splits["train"].children)):
        raise StudyError(
            f"{splits['train'].path} contains no class directory with images. "
            "Expected <class>/…, or train/<class>/… and test/<class>/…"
        )
    files, labels, skipped_paths, counts = [], [], [], dict[str, int]()
    if split_roots:
        unused = [child for child in root.children.values() if child not in split_roots.values()]
        skipped_paths += root.direct_images + root.imageless_children + [c.path for c in unused]
    for name, split in splits.items():
        if (unknown := sorted(split.children.keys() - class_names)) or not split.children:
            raise StudyError(
                f"{split.path} has "
                + (f"the class {unknown[0]}, which train/ lacks" if unknown else "no classes")
                + f". If its images have no labels, move it out of {path}"
            )
        for class_name, class_directory in split.children.items():
            files += (images := class_directory.list_all_images())
            labels += [class_names.index(class_name)] * len(images)
        counts[name] = len(files) - sum(counts.values())
        skipped_paths += split.direct_images + split.imageless_children
    return ImageListing(files, labels, SplitCounts(**counts), class_names, sorted(skipped_paths))
