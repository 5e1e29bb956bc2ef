"""The base class of problems whose images are selected by `source` in `params.yaml`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass

from sgdlab.core.problem import Problem
from sgdlab.data.images import compute_split_sizes, read_splits
from sgdlab.data.sources import FOLDER_SOURCE, SOURCES, Images
from sgdlab.data.splits import Selection
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.errors import format_choices
from sgdlab.utils.records import Count, Fraction

SYNTHETIC_CLASS_COUNT = 10
validated_dataclass = dataclass(kw_only=True, config=ConfigDict(allow_inf_nan=False))


def _validate_source(name: str) -> str:
    if name not in (allowed_names := [*SOURCES, FOLDER_SOURCE]):
        raise ValueError(format_choices(name, allowed_names))
    return name


def _parse_image_count(value: Any) -> Any:
    """Return None for "all", and any number unchanged for further validation."""
    if value is None or (isinstance(value, str) and value != "all"):
        raise ValueError("must be an integer, or all")
    return None if value == "all" else value


ImageCount = Annotated[Count | None, BeforeValidator(_parse_image_count)]
ImageSize = Annotated[Count, Field(ge=8, le=256)]


@validated_dataclass
class ImageProblem(Problem):
    """A problem on images. Its fields are keys of `params.yaml`; docs/data.md describes them."""

    source: Annotated[str, AfterValidator(_validate_source)]
    train_images: ImageCount = None
    test_images: ImageCount = None
    validation_share: Fraction = 0
    subset: Literal["random", "first"] = "random"
    # For `source: folder`.
    folder: str = ""
    size: ImageSize = 32

    # If nonzero, `data` returns this many random images per split, and reads no source.
    synthetic_row_count = 0

    def data(self, rng: np.random.Generator) -> Mapping[str, Any]:
        """Return the images and labels of each split, and set `classes` to the number of classes.

        `rng` is used only for synthetic images.
        """
        if row_count := self.synthetic_row_count:
            (side, channels), self.classes = self.shape, SYNTHETIC_CLASS_COUNT
            pixels = rng.integers(256, size=(row_count, side, side, channels), dtype=np.uint8)
            return dict.fromkeys(self.sizes(), Images(pixels, np.arange(row_count) % self.classes))
        splits, self.classes = read_splits(self._location, self._selection, self.stream, self.size)
        return splits

    def sizes(self) -> dict[str, int]:
        """Return the number of images in each split, without loading them."""
        return compute_split_sizes(self._location, self._selection)

    @property
    def shape(self) -> tuple[int, int]:
        """An image's side length and channel count. `source: folder` is assumed to be greyscale."""
        return (self.size, 1) if self.source == FOLDER_SOURCE else SOURCES[self.source].shape

    @property
    @exclude_from_cache_key
    def data_title(self) -> str:
        """The display name of the data set, or "" for `source: folder`."""
        return "" if self.source == FOLDER_SOURCE else SOURCES[self.source].title

    @property
    def _location(self) -> str | Path:
        return Path(self.folder) if self.source == FOLDER_SOURCE else self.source

    @property
    def _selection(self) -> Selection:
        take_first = self.subset == "first"
        return Selection(self.train_images, self.test_images, self.validation_share, take_first)
