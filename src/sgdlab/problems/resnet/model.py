"""The pre-activation ResNet for small images (He, Zhang, Ren and Sun, 2016)."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from sgdlab.problems.resnet.weights import (
    STAGE_WIDTHS,
    compute_pixel_statistics,
    initialize_weights,
    list_block_sizes,
)


def _create_convolution(in_channels: int, out_channels: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)


class NormReLU(nn.BatchNorm2d):
    """Batch normalization followed by a ReLU."""

    def forward(self, x: Tensor) -> Tensor:
        """Return relu(norm(x))."""
        return super().forward(x).relu_()


class Block(nn.Module):
    """A residual block from `in_channels` to `out_channels`, with stride 2 if they differ.

    If it `starts_stage`, its shortcut branches off after the first activation.
    """

    def __init__(self, in_channels: int, out_channels: int, starts_stage: bool) -> None:
        super().__init__()
        self.starts_stage = starts_stage
        self.added_channels = out_channels - in_channels
        self.norm1 = NormReLU(in_channels)
        self.conv1 = _create_convolution(in_channels, out_channels, 2 if self.added_channels else 1)
        self.norm2 = NormReLU(out_channels)
        self.conv2 = _create_convolution(out_channels, out_channels)

    def forward(self, x: Tensor) -> Tensor:
        """Return the residual branch of `x` plus its shortcut, subsampled and padded to match."""
        activated = self.norm1(x)
        shortcut = activated if self.starts_stage else x
        if self.added_channels:
            shortcut = functional.pad(
                shortcut[:, :, ::2, ::2], (0, 0, 0, 0, 0, self.added_channels)
            )
        residual: Tensor = self.conv2(self.norm2(self.conv1(activated)))
        return residual.add_(shortcut)


class Classifier(nn.Module):
    """Applies `network` to images normalized by the statistics of `train_images`."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, network: nn.Sequential, train_images: Tensor) -> None:
        super().__init__()
        self.network = network
        mean, deviation = map(torch.tensor, compute_pixel_statistics(train_images.numpy()))
        self.register_buffer("mean", mean)
        self.register_buffer("deviation", deviation)

    def forward(self, images: Tensor) -> Tensor:
        """Return the logits of `images`, which are uint8 [image, row, column, channel]."""
        logits: Tensor = self.network(((images - self.mean) / self.deviation).permute(0, 3, 1, 2))
        return logits


def build_preresnet(
    depth: int, channel_count: int, class_count: int, rng: np.random.Generator, initial: str = "he"
) -> nn.Sequential:
    """Return a network of `depth` = 6n + 2 layers from `channel_count` channels to `class_count`.

    `rng` and `initial` are passed to `initialize_weights`.
    """
    model = nn.Sequential(
        _create_convolution(channel_count, STAGE_WIDTHS[0]),
        *(Block(*size) for size in list_block_sizes(depth)),
        NormReLU(STAGE_WIDTHS[-1]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(STAGE_WIDTHS[-1], class_count),
    )
    load_flat_weights(model, initialize_weights(depth, channel_count, class_count, rng, initial))
    return model


def list_weight_attributes(layers: Iterable[nn.Module]) -> list[tuple[nn.Module, str]]:
    """Return (module, attribute name) of each weight and bias in `layers`, in parameter order.

    Unlike `parameters()`, it also finds the views that `flatten_parameters` assigns.
    """
    return [
        (module, name)
        for layer in layers
        for module in layer.modules()
        for name in ("weight", "bias")
        if getattr(module, name, None) is not None
    ]


def unflatten_like(flat: Tensor, weights: Iterable[Tensor]) -> list[Tensor]:
    """Return consecutive views of `flat` in the shapes of `weights`."""
    shapes = [weight.shape for weight in weights]
    pairs = zip(flat.split([shape.numel() for shape in shapes]), shapes, strict=True)
    return [chunk if len(shape) == 1 else chunk.view(shape) for chunk, shape in pairs]


@torch.no_grad()
def load_flat_weights(model: nn.Module, flat: NDArray[np.float32]) -> None:
    """Copy `flat`, the concatenation of all parameters, into `model`."""
    weights: list[Tensor] = list(model.parameters())
    torch._foreach_copy_(weights, unflatten_like(torch.from_numpy(flat), weights))


def find_norm_layers(model: nn.Module) -> list[NormReLU]:
    """Return the normalization layers of `model`, in order."""
    return [layer for layer in model.modules() if isinstance(layer, NormReLU)]


def get_running_statistics(norms: list[NormReLU]) -> list[Any]:
    """Return the running mean and the running variance of each of `norms`, in one list."""
    return [buffer for norm in norms for buffer in (norm.running_mean, norm.running_var)]


def get_statistics_views(norms: list[NormReLU], table: NDArray[np.float32]) -> list[Tensor]:
    """Return views of `table` that match `get_running_statistics(norms)`.

    `table` is [norm, mean or variance, channel].
    """
    pairs = zip(norms, torch.from_numpy(table), strict=True)
    return [row[: norm.num_features] for norm, rows in pairs for row in rows]
