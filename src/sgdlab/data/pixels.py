"""Decodes image files into square arrays of 8-bit pixels."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from sgdlab.data.depth import decode_high_depth_image, quantize_images
from sgdlab.utils.errors import StudyError
from sgdlab.utils.progress_bars import create_progress_bar

# Pillow identifies these formats, but cannot decode them as images.
_STUB_FORMATS = {"BUFR", "GRIB", "HDF5", "MPEG", "WMF"}
# Images that need a plug-in or a converter. They are reported, whereas other files are skipped.
_UNSUPPORTED_SUFFIXES = {
    *(".heic", ".heif", ".jxl", ".exr", ".dcm"),
    *(".arw", ".cr2", ".cr3", ".dng", ".nef", ".orf", ".raf", ".rw2"),
}
_METADATA_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")  # of `Image.info`
MAX_DECODED_PIXELS = 2**28  # a JPEG is downscaled by up to 8 times per side while it is decoded


@cache
def _get_formats_by_suffix() -> dict[str, str]:
    registered = Image.registered_extensions().items()
    readable_formats = Image.OPEN.keys() - _STUB_FORMATS
    return {suffix: name for suffix, name in registered if name in readable_formats}


@cache
def _list_readable_formats() -> list[str]:
    names = set(_get_formats_by_suffix().values())
    return [name for name in Image.ID if name in names]


@contextmanager
def _open_image(file: Path) -> Iterator[Any]:
    # Pillow's limit applies to the size before downscaling, which a phone's photo can exceed.
    previous_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
    formats = _list_readable_formats()
    try:
        # Given a path, Pillow memory-maps an uncompressed TIFF, and corrupts a rotated one.
        with file.open("rb") as stream, Image.open(stream, formats=formats) as image:
            yield image
    finally:
        Image.MAX_IMAGE_PIXELS = previous_limit


def _is_image(file: Path) -> bool:
    if file.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        return True
    with suppress(Exception), _open_image(file):  # each format's reader raises other types
        return True
    return False


def filter_image_files(files: list[Path]) -> list[Path]:
    """Return those of `files` that are images by their suffix, or else by their content.

    A file with the stem of an image, such as a camera's raw file beside its JPEG, is skipped.
    """
    images = [file for file in files if file.suffix.lower() in _get_formats_by_suffix()]
    stems = {file.stem for file in images}
    return images + [file for file in files if file.stem not in stems and _is_image(file)]


def _apply_orientation(image: Any) -> Any:
    image.load()
    with suppress(SyntaxError):  # unreadable metadata means the default orientation
        image.getexif().get(ExifTags.Base.Orientation)
    # Pillow has now cached the tags. It would serialize them again, and fail on a malformed one.
    for key in _METADATA_KEYS:
        image.info.pop(key, None)
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _read_image(file: Path, size: int) -> NDArray[Any]:
    """Return uint8 RGB, or float32 in the file's units if it has more than 8 bits per channel."""

    def decode_tiles(tiles: list[Any]) -> NDArray[Any]:
        with _open_image(file) as reopened:
            reopened.tile = tiles
            return np.asarray(_apply_orientation(reopened), np.float32)

    with _open_image(file) as image:
        image.draft(None, (2 * size, 2 * size))
        if image.width * image.height > MAX_DECODED_PIXELS:
            raise ValueError(f"it has more than {MAX_DECODED_PIXELS:,} pixels; scale it down")
        if (values := decode_high_depth_image(image, decode_tiles)) is None:
            if (image := _apply_orientation(image)).has_transparency_data:
                background = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(background, image.convert("RGBA"))
            return np.asarray(ImageOps.fit(image.convert("RGB"), (size, size)))
    if not np.isfinite(values).all():
        raise ValueError("it has pixels that are NaN or infinite")
    planes = np.moveaxis(np.atleast_3d(values), 2, 0)
    scaled = [np.asarray(ImageOps.fit(Image.fromarray(plane), (size, size))) for plane in planes]
    # Bicubic scaling overshoots at edges, which would widen the data set's range.
    return np.dstack(scaled).clip(values.min(), values.max())


def read_images(files: list[Path], size: int) -> NDArray[np.uint8]:
    """Return the central square of each of `files`, as [image, `size`, `size`, channel].

    There is one channel if every image is grayscale, and otherwise three.
    """
    images, failures = np.empty((len(files), size, size, 3), np.uint8), []
    high_depth_images: dict[int, NDArray[np.float32]] = {}
    for index, file in enumerate(create_progress_bar(files, "Reading", unit="image")):
        try:
            pixels = _read_image(file, size)
        except UnidentifiedImageError:
            failures.append(f"cannot read the image {file}: empty, or in an unsupported format")
        except Exception as error:  # each decoder raises other types
            failures.append(f"cannot read the image {file}: {error}")
        else:
            (images if pixels.dtype == np.uint8 else high_depth_images)[index] = pixels
    if failures:
        raise StudyError("\n".join([*sorted(failures), "Repair, convert or remove these files."]))
    if high_depth_images:
        quantized = quantize_images(
            {files[index]: image for index, image in high_depth_images.items()},
            has_8_bit_images=len(high_depth_images) < len(files),
        )
        for index, pixels in zip(high_depth_images, quantized, strict=True):
            images[index] = pixels
    return images[..., :1] if (images == images[..., :1]).all() else images
