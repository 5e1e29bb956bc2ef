"""The buffers of the compiled ResNet, and the calls to its kernels."""

from collections.abc import Hashable
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from sgdlab.kernels.jit import aligned_zeros, round_up
from sgdlab.kernels.vectors import CACHE_LINE_FLOATS
from sgdlab.problems.resnet.kernels import passes
from sgdlab.problems.resnet.kernels.elementwise import MAX_CHANNELS, NORM_SIZE
from sgdlab.problems.resnet.kernels.winograd import PATCH_SIZE, PLANE_COUNT, TAP_COUNT
from sgdlab.problems.resnet.weights import STAGE_WIDTHS, list_block_sizes

Floats = NDArray[np.float32]


def create_initial_statistics(depth: int) -> Floats:
    """Return [norm, mean or variance, channel] of an untrained network of `depth` layers."""
    return np.tile(np.array([[0], [1]], np.float32), (depth - 1, 1, MAX_CHANNELS))


class Backbone:
    """A ResNet of `depth` layers without its final linear layer.

    The caller writes a batch to `inputs`, which has the `shape` [image, row, column, channel].
    Without `supports_backward`, only the inputs of three layers are stored at a time.
    """

    def __init__(self, depth: int, shape: tuple[int, ...], supports_backward: bool) -> None:
        if shape[-1] >= STAGE_WIDTHS[0]:  # the kernel identifies the first layer by its channels
            raise ValueError(f"the images have {shape[-1]} channels; the kernel takes at most 15")
        self.inputs = aligned_zeros(np.float32, *shape)
        self._buffers: dict[Hashable, Floats] = {}
        self._layers = layers = _create_layers(depth, *shape[1:])
        self.weight_count = int(layers[-1]["filter_offset"])
        sizes = len(self.inputs) * layers["height"] * layers["width"] * layers["channels"]
        layers[0]["x"] = self.inputs.ctypes.data
        for index in range(1, len(layers)):
            layer, size = layers[index], sizes[index]
            layer["norm"] = self._allocate_buffer(("norm", index), NORM_SIZE)
            if supports_backward:
                layer["x"] = self._allocate_buffer(index, size)
                for name in ("d_normalized", "d_shortcut"):
                    layer[name] = self._allocate_buffer((name, layer["channels"]), size)
            else:
                layer["x"] = self._allocate_buffer(index % 3, sizes.max())
        image_size = max(
            (round_up(layer["height"], PATCH_SIZE) + 2)
            * (round_up(layer["width"], PATCH_SIZE) + 2)
            * next_layer["channels"]
            for layer, next_layer in pairwise(layers)
        )
        patch_planes_size, filter_planes_size = (
            PLANE_COUNT * (row_count * MAX_CHANNELS + CACHE_LINE_FLOATS)
            for row_count in (passes.PATCHES_PER_CHUNK, MAX_CHANNELS)
        )
        scratch_sizes = [image_size] * 3 + [patch_planes_size] * 3 + [filter_planes_size] * 2
        scratch_sizes.append(TAP_COUNT * MAX_CHANNELS)
        addresses = map(self._allocate_buffer, passes.Scratch._fields, scratch_sizes)
        self._scratch = passes.Scratch(*addresses)

    def forward(
        self, image_count: int, weights: Floats, statistics: Floats, training: bool
    ) -> Floats:
        """Return the pooled features of the first `image_count` inputs, given the flat `weights`.

        If `training`, `statistics` receives the batch's statistics. Otherwise it is read.
        """
        features = np.empty((image_count, MAX_CHANNELS), np.float32)
        passes.forward(self._layers, self._scratch, weights, statistics, training, features)
        return features

    def backward(self, weights: Floats, feature_gradients: Floats, gradients: Floats) -> None:
        """Write the gradient of `weights` to `gradients`.

        `feature_gradients` is the gradient of the result of the last training `forward`.
        """
        pixel_count = int(self._layers[-1]["height"] * self._layers[-1]["width"])
        pixel_gradients = np.divide(feature_gradients, pixel_count, dtype=np.float32, order="C")
        passes.backward(self._layers, self._scratch, weights, pixel_gradients, gradients)

    def _allocate_buffer(self, key: Hashable, size: int) -> int:
        """Return the address of the buffer `key`, allocated with `size` floats on first use."""
        if key not in self._buffers:
            # Buffers at the same offset within a page would compete for the same cache sets.
            offset = len(self._buffers) * 5 % 64 * CACHE_LINE_FLOATS
            self._buffers[key] = aligned_zeros(np.float32, offset + size)[offset:]
        return int(self._buffers[key].ctypes.data)


def _create_layers(depth: int, height: int, width: int, channel_count: int) -> NDArray[np.void]:
    """Return a record of LAYER_DTYPE for each layer, with the addresses left at 0."""
    specs = [(channel_count, STAGE_WIDTHS[0], False, False)]
    for in_channels, out_channels, starts_stage in list_block_sizes(depth):
        specs.append((in_channels, out_channels, starts_stage, False))
        specs.append((out_channels, out_channels, False, True))
    specs.append((MAX_CHANNELS, 0, False, False))
    layers, filter_offset = np.zeros(len(specs), passes.LAYER_DTYPE), 0
    for layer, spec in zip(layers, specs, strict=True):
        in_channels, out_channels, starts_stage, ends_block = spec
        stride = 2 if starts_stage and out_channels > in_channels else 1
        layer["height"], layer["width"], layer["channels"] = height, width, in_channels
        layer["padded_channels"] = max(in_channels, STAGE_WIDTHS[0])
        layer["stride"], layer["filter_offset"] = stride, filter_offset
        layer["starts_stage"], layer["ends_block"] = starts_stage, ends_block
        layer["is_pooling"] = not out_channels
        height, width = -(-height // stride), -(-width // stride)
        # The filters are followed by the next norm's weights and biases.
        filter_offset += (TAP_COUNT * in_channels + 2) * out_channels
    return layers
