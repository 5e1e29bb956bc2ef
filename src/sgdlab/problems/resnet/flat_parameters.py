"""Stores all of a network's weights in one parameter.

While the learning rate changes, the optimizer's step stays outside the CUDA graph, and Python takes
longer to iterate over 131 tensors than a GPU takes for a small batch. An elementwise optimizer
takes the same steps on one tensor.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from sgdlab.problems.resnet.model import list_weight_attributes

FLAT_PARAMETER_NAME = "flat_parameter"


def _concatenate_weights(weights: Iterable[Tensor]) -> Tensor:
    """Return `weights` as one vector, with filters in channels-last order."""
    return torch.cat(
        [(weight.movedim(1, -1) if weight.ndim > 1 else weight).flatten() for weight in weights]
    )


def _split_weights(flat: Tensor, shapes: list[torch.Size]) -> list[Tensor]:
    """Return views of `flat`, a result of `_concatenate_weights`, in the original `shapes`."""
    pairs = zip(flat.split([shape.numel() for shape in shapes]), shapes, strict=True)
    return [
        chunk.view(shape[0], *shape[2:], shape[1]).movedim(-1, 1) if len(shape) > 1 else chunk
        for chunk, shape in pairs
    ]


def flatten_parameters(network: nn.Module) -> None:
    """Replace the parameters of `network` by one, and keep the keys of its `state_dict`.

    Each forward pass assigns new views to the layers, so its backward pass must precede the next.
    """
    shapes = {name: weight.shape for name, weight in network.named_parameters()}
    flat = _concatenate_weights(network.parameters()).detach()
    attributes = list_weight_attributes([network])
    for module, name in attributes:
        delattr(module, name)
    network.register_parameter(FLAT_PARAMETER_NAME, nn.Parameter(flat))

    def assign_views(*_: Any) -> None:
        views = _split_weights(getattr(network, FLAT_PARAMETER_NAME), [*shapes.values()])
        for (module, name), view in zip(attributes, views, strict=True):
            setattr(module, name, view)

    def split_state(_network: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        views = _split_weights(state.pop(prefix + FLAT_PARAMETER_NAME), [*shapes.values()])
        state.update(zip((prefix + name for name in shapes), views, strict=True))

    def concatenate_state(_network: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
        weights = (state.pop(prefix + name) for name in shapes)
        state[prefix + FLAT_PARAMETER_NAME] = _concatenate_weights(weights)

    network.register_forward_pre_hook(assign_views)
    network.register_state_dict_post_hook(split_state)
    network.register_load_state_dict_pre_hook(concatenate_state)
