"""Decodes images with more than 8 bits per channel, some of which Pillow would truncate."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.ExifTags import Base

from sgdlab.utils.errors import StudyError

Pixels = NDArray[np.float32]
# The last letter of a raw mode is its byte order: big-endian, little-endian or native.
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


def decode_high_depth_image(
    image: Any, decode_tiles: Callable[[list[Any]], Pixels]
) -> Pixels | None:
    """Return the pixels of the unloaded Pillow `image`, or None if it has 8 bits per channel.

    `decode_tiles` decodes the same file with another list of tile descriptors.
    """
    tiles, tags = list(image.tile), getattr(image, "tag_v2", {})
    if not tiles:
        return None
    raw_mode, *decoder_arguments = _get_decoder_arguments(tiles[0])
    if max(tags.get(Base.BitsPerSample, [8])) > 8:
        if tags.get(Base.PlanarConfiguration) == 2 and len(image.getbands()) > 1:
            raise ValueError("Pillow decodes a planar TIFF of this bit depth incorrectly")
        if image.tag_v2.prefix == b"MM" and image.use_load_libtiff and image.mode in ("I", "F"):
            raise ValueError("Pillow decodes a compressed big-endian TIFF of this type incorrectly")
    # The last argument is the file's maximum value, by which Pillow would scale the pixels.
    if tiles[0].codec_name == "ppm" and decoder_arguments[-1] > 255:
        image.fp.seek(tiles[0].offset)
        shape = image.height, image.width, len(image.getbands())
        samples = np.frombuffer(image.fp.read(), ">u2", int(np.prod(shape)))
        return samples.reshape(shape).astype(np.float32)
    if image.mode.startswith(("I", "F")):
        pixels, is_inverted = decode_tiles(tiles), tags.get(Base.PhotometricInterpretation) == 0
        return -pixels + 65535 * (image.mode != "F") if is_inverted else pixels
    # In the remaining modes Pillow keeps the high byte. Another raw mode yields the low byte.
    if raw_mode == "LA;16B":
        channels = decode_tiles(_replace_raw_mode(tiles, "RGBA"))
        return _composite_on_white(channels[..., ::2] * 256 + channels[..., 1::2])
    if str(raw_mode)[:-1] in ("RGB;16", "RGBA;16", "RGBX;16"):
        swapped_mode = raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
        pixels = decode_tiles(tiles) * 256 + decode_tiles(_replace_raw_mode(tiles, swapped_mode))
        return _composite_on_white(pixels) if image.mode == "RGBA" else pixels[..., :3]
    return None


def _get_decoder_arguments(tile: Any) -> tuple[Any, ...]:
    return tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)


def _replace_raw_mode(tiles: list[Any], raw_mode: str) -> list[Any]:
    return [tile._replace(args=(raw_mode, *_get_decoder_arguments(tile)[1:])) for tile in tiles]


def _composite_on_white(pixels: Pixels) -> Pixels:
    color, alpha = pixels[..., :-1], pixels[..., -1:] / 65535
    return np.asarray(color * alpha + color.max() * (1 - alpha), np.float32)


def quantize_images(images: dict[Path, Pixels], has_8_bit_images: bool) -> list[NDArray[np.uint8]]:
    """Return `images` in 8 bits, on one scale, which preserves their relative brightness.

    If the data set also `has_8_bit_images`, the scale spans the smallest sufficient bit depth.
    """
    values = np.concatenate([image.ravel() for image in images.values()])
    quantiles = np.quantile(values, [0, 0.001, 0.999, 1], method="nearest")
    low, robust_low, robust_high, high = map(float, quantiles)
    # A few outliers, such as stuck pixels, would map all other pixels to one level.
    if 0 < 4 * (robust_high - robust_low) < high - low:
        low, high = robust_low, robust_high
    if has_8_bit_images or low == high:
        low, high = min(0, low), 1 if high <= 1 else max(255, 2 ** int(high).bit_length() - 1)
    step = (high - low) / 255
    spans = {file: float(image.max()) - float(image.min()) for file, image in images.items()}
    blank_files = [file for file, span in spans.items() if 0 < span < step]
    if len(blank_files) > len(images) / 10:
        raise StudyError(
            f"on one scale, {len(blank_files)} images would be blank: "
            + ", and ".join(
                f"{file} has {images[file].min():g} to {images[file].max():g}"
                for file in (max(spans, key=spans.__getitem__), blank_files[0])
            )
            + ". Convert them to the same units, and replace any value that marks missing data"
        )
    return [
        np.rint((image.astype(float) - low) / step).clip(0, 255).astype(np.uint8)
        for image in images.values()
    ]
