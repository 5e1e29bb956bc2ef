"""The compiled ResNet as a PyTorch module, for use with any optimizer."""

import weakref
from collections import defaultdict
from functools import cached_property
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from sgdlab.problems.resnet.kernels.network import Backbone, create_initial_statistics
from sgdlab.problems.resnet.model import (
    find_norm_layers,
    get_running_statistics,
    get_statistics_views,
    list_weight_attributes,
    unflatten_like,
)
from sgdlab.problems.resnet.weights import STAGE_WIDTHS


class _Workspace:
    """A `Backbone` with a private copy of the weights and statistics, for one forward pass."""

    def __init__(
        self, norms: list[Any], weights: list[Tensor], shape: Any, supports_backward: bool
    ) -> None:
        depth = len(norms) + 1
        self.backbone, self._norms = Backbone(depth, shape, supports_backward), norms
        self._flat_weights = np.empty(self.backbone.weight_count, np.float32)
        self._weight_views = unflatten_like(torch.from_numpy(self._flat_weights), weights)
        self._statistics = create_initial_statistics(depth)
        self._statistics_views = get_statistics_views(norms, self._statistics)

    @torch.no_grad()
    def forward(self, x: Tensor, weights: Any, training: bool) -> Tensor:
        """Return the pooled features of `x`, and update the running statistics if `training`."""
        torch.from_numpy(self.backbone.inputs)[: len(x)] = x.permute(0, 2, 3, 1)
        torch._foreach_copy_(self._weight_views, weights)
        running = get_running_statistics(self._norms)
        if not training:
            torch._foreach_copy_(self._statistics_views, running)
        features = self.backbone.forward(len(x), self._flat_weights, self._statistics, training)
        if training:
            torch._foreach_lerp_(running, self._statistics_views, self._norms[0].momentum)
        return torch.from_numpy(features)

    def backward(self, feature_gradients: Tensor) -> list[Tensor]:
        """Return the gradient of each weight, given that of the last result of `forward`."""
        gradients = torch.empty(len(self._flat_weights))
        self.backbone.backward(self._flat_weights, feature_gradients.numpy(), gradients.numpy())
        return unflatten_like(gradients, self._weight_views)


class _BackboneFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, free_workspaces: list[_Workspace], *weights: Tensor) -> Tensor:
        # A loss may call the model again before the backward pass, so `ctx` holds the workspace.
        ctx.workspace = free_workspaces.pop()
        weakref.finalize(ctx, free_workspaces.append, ctx.workspace)
        features: Tensor = ctx.workspace.forward(x, weights, True)
        return features

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, feature_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.workspace.backward(feature_gradients.detach())


class CompiledResNet(nn.Sequential):
    """Takes the layers of `build_preresnet`, and keeps their function and `state_dict`."""

    def forward(self, x: Tensor) -> Any:
        """Return the logits of `x`, from PyTorch's layers if the kernel cannot compute them."""
        weights = [getattr(module, name) for module, name in self._weight_attributes]
        needs_backward = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
        if not self._can_use_kernel(x, needs_backward):
            return super().forward(x)
        shape = len(x), *x.shape[2:], x.shape[1]
        workspaces = self._free_workspaces[shape[1:], needs_backward]
        if not workspaces or len(workspaces[-1].backbone.inputs) < len(x):
            workspaces[-1:] = [_Workspace(self._norms, weights, shape, needs_backward)]
        if needs_backward:
            return self[-1](_BackboneFunction.apply(x, workspaces, *weights))
        return self[-1](workspaces[-1].forward(x, weights, self.training))

    def _can_use_kernel(self, x: Tensor, needs_backward: bool) -> bool:
        # The kernel computes no gradient of `x`, and none through running statistics.
        modes = {(norm.training, norm.momentum) for norm in self._norms}
        return (
            modes == {(self.training, self._norms[0].momentum or 0)}
            and (self.training or not needs_backward)
            and not (x.requires_grad or torch.is_autocast_enabled("cpu"))
            and (x.dtype, x.device.type, x.ndim) == (torch.float32, "cpu", 4)
            and x.shape[1] == cast(nn.Conv2d, self[0]).in_channels < STAGE_WIDTHS[0]
            and x.numel() > 0
        )

    @cached_property
    def _free_workspaces(self) -> dict[Any, list[_Workspace]]:
        """The workspaces that no backward pass needs, by (image shape, supports_backward)."""
        return defaultdict(list)

    @cached_property
    def _norms(self) -> list[Any]:
        return find_norm_layers(self)

    @cached_property
    def _weight_attributes(self) -> list[tuple[Any, str]]:
        """The attributes of the backbone's weights. Traversing the modules in each step is slow."""
        return list_weight_attributes(list(self)[:-1])

    def __getstate__(self) -> dict[str, Any]:
        """Omit the workspaces, which hold raw addresses of this instance's buffers."""
        state = super().__getstate__()
        return {name: value for name, value in state.items() if name != "_free_workspaces"}
