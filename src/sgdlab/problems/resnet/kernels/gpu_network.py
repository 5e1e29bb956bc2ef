"""The ResNet on a GPU, with its stem and blocks computed by the Triton kernels."""

from bisect import bisect_left
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton import cdiv

from sgdlab.problems.resnet.kernels import gpu_kernels
from sgdlab.problems.resnet.model import Block, list_weight_attributes
from sgdlab.problems.resnet.weights import STAGE_WIDTHS

Gradients = dict[Tensor, Tensor]

MAX_SMALL_BATCH_SIZE = 32
# (TILE, num_stages) for each stage's width: at or near the fastest that were timed on an H100.
_LAUNCH_CONFIGS = {
    "forward": {
        "fp32": [(64, 1), (64, 1), (64, 1)],
        "bf16": [(128, 1), (128, 1), (64, 1)],
        "small bf16": [(64, 1), (64, 3), (64, 3)],
    },
    "backward": {
        "fp32": [(128, 1), (128, 1), (64, 1)],
        "bf16": [(256, 1), (128, 2), (128, 2)],
        "small bf16": [(128, 2), (64, 3), (64, 3)],
    },
}


def _configure_kernel(name: str, output: Tensor) -> Any:
    """Return the kernel `name` with a launch grid that covers `output`."""
    image_count, height, width, channels = output.shape
    bf16_key = "bf16" if image_count > MAX_SMALL_BATCH_SIZE else "small bf16"
    configs = _LAUNCH_CONFIGS[name]["fp32" if output.dtype is torch.float32 else bf16_key]
    tile, stage_count = configs[bisect_left(STAGE_WIDTHS, channels)]
    is_packed = name == "forward" and channels == STAGE_WIDTHS[0] and width % 2 == 0
    program_count = cdiv(image_count * height * width, 2 * tile if is_packed else tile)
    options = {"TILE": tile, "num_stages": stage_count} | ({"PACK": 2} if is_packed else {})
    return partial(getattr(gpu_kernels, name)[(program_count,)], **options)


class _FeatureMap(NamedTuple):
    values: Tensor  # [image, row, column, channel]
    sums: Tensor | None  # None in evaluation


def _get_norm_arguments(norm: Any) -> tuple[Any, ...] | None:
    if norm is None:
        return None
    return norm.weight, norm.bias, norm.running_mean, norm.running_var, norm.momentum, norm.eps


def _get_layer_arguments(x: _FeatureMap, norm: Any, conv: nn.Conv2d) -> tuple[Any, ...]:
    return *x, _get_norm_arguments(norm), conv.weight.contiguous(memory_format=torch.channels_last)


def _get_size_arguments(x: _FeatureMap, conv: nn.Conv2d) -> tuple[int, ...]:
    return *x.values.shape, conv.out_channels, conv.stride[0]


def _allocate_output(x: _FeatureMap, conv: nn.Conv2d, channels: int) -> Tensor:
    image_count, height, width, _, _, stride = _get_size_arguments(x, conv)
    return x.values.new_empty(image_count, cdiv(height, stride), cdiv(width, stride), channels)


def _forward_layer(
    x: _FeatureMap,
    norm: Any,
    conv: nn.Conv2d,
    sums: Tensor | None,
    shortcut: Tensor | None = None,
    activated: Tensor | None = None,
) -> _FeatureMap:
    y = _allocate_output(x, conv, conv.out_channels)
    _configure_kernel("forward", y)(
        *_get_layer_arguments(x, norm, conv),
        *(shortcut, activated, y, sums),
        *_get_size_arguments(x, conv),
        0 if shortcut is None else shortcut.shape[3],
    )
    return _FeatureMap(y, sums)


def _backward_layer(
    x: _FeatureMap,
    norm: Any,
    conv: nn.Conv2d,
    dy: Tensor,
    gradients: Gradients,
    d_shortcut: Tensor | None = None,
    d_activated: Tensor | None = None,
) -> Tensor:
    """Add to the layer's `gradients`, and return the gradient of `x` unless `norm` is None."""
    dx = torch.empty_like(x.values)
    pixel_count, channels = x.values.shape[:3].numel(), conv.in_channels
    d_norm = (None, None) if norm is None else (gradients[norm.weight], gradients[norm.bias])
    _configure_kernel("backward", dx)(
        *_get_layer_arguments(x, norm, conv),
        *(dy, d_activated, dx, gradients[conv.weight], *d_norm),
        *_get_size_arguments(x, conv),
    )
    if norm is not None:
        tile = 4096 // channels
        gpu_kernels.backward_norm[(cdiv(pixel_count, tile),)](
            *x, _get_norm_arguments(norm), dx, *d_norm, d_shortcut, dx, pixel_count, channels, tile
        )
    return dx


def _iterate_feature_maps(
    images: Tensor, stem: nn.Conv2d, blocks: list[Block], training: bool
) -> Iterator[_FeatureMap]:
    """Yield each convolution's input, and then the last block's output."""
    shape = 2 * len(blocks) + 1, 2 * gpu_kernels.CHUNK_SIZE.value
    sums = iter(images.new_zeros(shape, dtype=torch.float32)) if training else repeat(None)
    yield (x := _FeatureMap(images, None))
    yield (x := _forward_layer(x, None, stem, next(sums)))
    for block in blocks:
        channels = x.values.shape[3]
        activated = _allocate_output(x, block.conv1, channels) if block.starts_stage else None
        shortcut = x.values if activated is None else activated
        yield (x := _forward_layer(x, block.norm1, block.conv1, next(sums), activated=activated))
        yield (x := _forward_layer(x, block.norm2, block.conv2, next(sums), shortcut=shortcut))


def _allocate_gradients(weights: tuple[Tensor, ...]) -> Gradients:
    """Return a zero gradient for each of `weights`, as views of one tensor to save launches."""
    sizes = [weight.numel() for weight in weights]
    chunks = weights[0].new_zeros(sum(sizes)).split(sizes)
    return {
        weight: chunk.view(len(weight), 3, 3, -1).permute(0, 3, 1, 2) if weight.ndim == 4 else chunk
        for weight, chunk in zip(weights, chunks, strict=True)
    }


class _BackboneFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, stem: Any, blocks: Any, *weights: Tensor) -> Tensor:
        *ctx.feature_maps, output = _iterate_feature_maps(images, stem, blocks, training=True)
        ctx.stem, ctx.blocks, ctx.weights = stem, blocks, weights
        return output.values

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        gradients, dy, maps = _allocate_gradients(ctx.weights), dy.contiguous(), ctx.feature_maps
        for block in reversed(ctx.blocks):
            d_inner = _backward_layer(maps.pop(), block.norm2, block.conv2, dy, gradients)
            branch = {"d_activated" if block.starts_stage else "d_shortcut": dy}
            dy = _backward_layer(maps.pop(), block.norm1, block.conv1, d_inner, gradients, **branch)
        _backward_layer(maps.pop(), None, ctx.stem, dy, gradients)
        return None, None, None, *gradients.values()


class FusedResNet(nn.Sequential):
    """Takes the layers of `build_preresnet`, and keeps their function and `state_dict`."""

    def forward(self, x: Tensor) -> Any:
        """Return the logits of `x`, from PyTorch's layers if it is too large for 32-bit offsets."""
        if x[:, 0].numel() * STAGE_WIDTHS[0] >= 2**31:
            return super().forward(x)
        layers: list[Any] = list(self)
        stem, blocks = layers[0], [layer for layer in layers if isinstance(layer, Block)]
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        x = x.permute(0, 2, 3, 1).contiguous()
        if self.training:
            attributes = list_weight_attributes([stem, *blocks])
            weights = [getattr(module, name) for module, name in attributes]
            x = _BackboneFunction.apply(x, stem, blocks, *weights)
        else:
            x = deque(_iterate_feature_maps(x, stem, blocks, training=False), maxlen=1).pop().values
        x = x.permute(0, 3, 1, 2)
        for layer in layers[1 + len(blocks) :]:
            x = layer(x)
        return x
