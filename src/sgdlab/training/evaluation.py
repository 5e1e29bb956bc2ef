"""Evaluates a PyTorch model at given weights, with no effect on its training."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from sgdlab.utils.errors import StudyError


def check_scalar(value: Any, name: str) -> Tensor:
    """Return `value`, the loss or metric `name`, as a tensor with no dimensions."""
    tensor = value if isinstance(value, Tensor) or name == "loss" else torch.as_tensor(value)
    if not isinstance(tensor, Tensor):
        raise StudyError(f"loss returns a {type(value).__name__}; it must return a scalar tensor")
    if tensor.numel() != 1:
        raise StudyError(f"{name} has the shape {list(tensor.shape)}; it must be a scalar")
    return tensor.reshape(()) if tensor.ndim else tensor


def check_metrics(metrics: Any, hook: str) -> dict[str, Tensor]:
    """Return the `metrics` that the problem's method `hook` returned, as detached scalars."""
    if not isinstance(metrics, Mapping):
        raise StudyError(f"{hook} must return a dict, such as {{'error': 0.1}}")
    return {
        name: check_scalar(torch.as_tensor(value, dtype=torch.float64), name).detach()
        for name, value in metrics.items()
    }


@contextmanager
def freeze_weights(weights: list[Tensor], values: list[Tensor] | None = None) -> Iterator[None]:
    """Disable the gradients of `weights`, and set them to `values` if given. Restore both on exit.

    Unlike `no_grad`, this lets a loss differentiate with respect to its inputs.
    """
    original_values = [weight.detach().clone() for weight in weights] if values else []
    flags = [weight.requires_grad for weight in weights]
    for weight in weights:
        weight.requires_grad_(False)
    if values:
        torch._foreach_copy_(weights, values)
    try:
        yield
    finally:
        if values:
            torch._foreach_copy_(weights, original_values)
        for weight, flag in zip(weights, flags, strict=True):
            weight.requires_grad_(flag)


@contextmanager
def preserve_buffers(model: nn.Module, excluded: Container[Tensor] = ()) -> Iterator[None]:
    """Restore the buffers of `model` on exit, except those in `excluded`."""
    saved = {name: b.clone() for name, b in model.named_buffers() if b not in excluded}
    try:
        yield
    finally:
        _assign_buffers(model, saved)


def _assign_buffers(model: nn.Module, values: dict[str, Tensor]) -> None:
    for name, value in values.items():
        if (buffer := model.get_buffer(name)).shape == value.shape:  # a cache may have grown
            buffer.detach().copy_(value)


@contextmanager
def use_averaged_weights(
    model: nn.Module,
    weights: list[Tensor],
    average: list[Tensor] | None,
    forward: Callable[[Tensor], Any],
    batches: Tensor,
) -> Iterator[None]:
    """Freeze `weights`, at `average` if given, and refresh the dependent buffers of `model`.

    The refresh calls `forward` on each of `batches`. A buffer depends on the weights if perturbing
    them changes its value after a training pass, as with the vectors of spectral normalization.
    BatchNorm's statistics are recomputed separately.
    """
    statistics = {buffer for norm in find_batch_norms(model) for buffer in norm.buffers()}
    names = [name for name, buffer in model.named_buffers() if buffer not in statistics]

    def update_buffers(batches: Tensor) -> dict[str, Tensor]:
        with preserve_buffers(model):
            model.train()
            for batch in batches if names else ():
                forward(batch)
            model.eval()
            return {name: model.get_buffer(name).detach().clone() for name in names}

    with freeze_weights(weights, average):
        if names:
            with freeze_weights(weights, [w + 0.01 * w.roll(1) for w in weights]):
                perturbed = update_buffers(batches[:1])
            unperturbed = update_buffers(batches[:1])
            names = [name for name in names if not torch.equal(perturbed[name], unperturbed[name])]
        with preserve_buffers(model, statistics):
            _assign_buffers(model, update_buffers(batches))
            yield


def keep_frozen_modules_in_eval_mode(model: nn.Module) -> None:
    """Disable `train` on each module of `model` that is frozen and in evaluation mode.

    Such a module, as a pretrained encoder, then keeps its BatchNorm statistics and has no dropout.
    """
    for module in model.modules():
        weights = list(module.parameters())
        if weights and not (module.training or any(weight.requires_grad for weight in weights)):
            module.train = lambda mode=True, module=module: module  # type: ignore[method-assign,misc]


def find_batch_norms(model: nn.Module) -> list[_BatchNorm]:
    """Return the BatchNorm layers whose statistics training updates; put `model` in eval mode."""
    model.train()
    norms = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.training]
    model.eval()
    return [norm for norm in norms if norm.track_running_stats]


def recompute_batch_norm_statistics(
    model: nn.Module, forward: Callable[[Tensor], Any], batches: Iterable[Tensor]
) -> None:
    """Set the BatchNorm statistics of `model` to their means over `forward` on each of `batches`.

    Running averages lag the weights by about ten steps, which matters at high learning rates. They
    also include every call of an optimizer's closure, at whichever weights it was made.
    """
    momenta = {norm: norm.momentum for norm in find_batch_norms(model)}
    statistics = {buffer for norm in momenta for buffer in norm.buffers()}
    for norm in momenta:
        norm.reset_running_stats()
    model.train()
    with preserve_buffers(model, statistics):
        for count, batch in enumerate(batches, 1):
            for norm in momenta:
                norm.momentum = 1 / count
            forward(batch)
    model.eval()
    for norm, momentum in momenta.items():
        norm.momentum = momentum
