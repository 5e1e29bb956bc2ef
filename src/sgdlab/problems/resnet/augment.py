"""Cropping and flipping of whole batches on the device."""

import torch
from torch import Tensor
from torch.nn import functional


def crop_and_flip(images: Tensor, padding: int, *draws: Tensor) -> Tensor:
    """Return crops of the original size from `images`, padded with `padding` black pixels.

    `images` is [image, row, column, channel]. `draws` holds each crop's top, its left, and whether
    it is flipped horizontally.
    """
    top, left, flipped = (draw[:, None, None] for draw in draws)
    indices, rows, columns = (torch.arange(n, device=images.device) for n in images.shape[:3])
    padded = functional.pad(images, (0, 0, *[padding] * 4))
    columns = left + torch.where(flipped == 1, columns.flip(0), columns)
    return padded[indices[:, None, None], top + rows[:, None], columns]
