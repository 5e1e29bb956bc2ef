"""Serializes an optimizer's whole state, including what its `state_dict` omits or alters."""

import io
from typing import Any

import cloudpickle
import torch

_STATE_DICT_ATTRIBUTES = ("state", "param_groups")


class OptimizerStateSerializer:
    """Saves and restores the state of `optimizer`.

    Create it before the first step: it detects changed attributes by their initial values.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._initial_pickles = self._pickle_attributes()

    def dump(self) -> list[Any] | None:
        """Return the arguments of `restore`, or None if the state cannot be restored exactly."""
        changed_attributes, attributes = {}, vars(self._optimizer)
        for name, pickled in self._pickle_attributes().items():
            if pickled is None or pickled != self._initial_pickles.get(name):
                # A copy of any other object would break the references to the original.
                if name not in attributes or not _is_plain_data(attributes[name]):
                    return None
                changed_attributes[name] = attributes[name]
        return [self._optimizer.state_dict(), changed_attributes]

    def restore(self, state_dict: dict[str, Any], attributes: dict[str, Any]) -> None:
        """Load the `state_dict` and the changed `attributes` that `dump` returned."""
        optimizer = self._optimizer
        saved_groups = state_dict.get("param_groups", ())
        for saved_group, group in zip(saved_groups, optimizer.param_groups, strict=False):
            if "capturable" in group:  # it depends on the device, which `auto` may have changed
                saved_group["capturable"] = group["capturable"]
        optimizer.load_state_dict(state_dict)
        # PyTorch's implementation casts each tensor to its parameter's dtype, and corrupts strings.
        if type(optimizer).load_state_dict is torch.optim.Optimizer.load_state_dict:
            for index, weight in enumerate(self._list_weights()):
                if weight.is_cpu and index in state_dict["state"]:
                    optimizer.state[weight].update(state_dict["state"][index])
        vars(optimizer).update(attributes)

    def _list_weights(self) -> list[torch.Tensor]:
        return [weight for group in self._optimizer.param_groups for weight in group["params"]]

    def _pickle_attributes(self) -> dict[str, bytes | None]:
        """Return the pickle of each attribute outside `state_dict`, and of those on the weights."""
        optimizer, weights = self._optimizer, self._list_weights()
        containers = [optimizer, optimizer.state, optimizer.param_groups, *optimizer.param_groups]
        excluded_ids = set(map(id, [*containers, *weights]))
        attributes = {k: v for k, v in vars(optimizer).items() if k not in _STATE_DICT_ATTRIBUTES}
        attributes["<attributes of the weights>"] = [vars(weight) for weight in weights]
        return {name: _try_pickle(value, excluded_ids) for name, value in attributes.items()}


def _try_pickle(value: Any, excluded_ids: set[int]) -> bytes | None:
    """Return the pickle of `value` without the objects in `excluded_ids`, or None on failure."""

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, component: Any) -> Any:
            if id(component) in excluded_ids:
                return "excluded"
            # An optimizer's `__getstate__` would omit its attributes.
            return [vars(component)] if isinstance(component, torch.optim.Optimizer) else None

    try:
        Pickler(buffer := io.BytesIO()).dump(value)
    except Exception:  # a user's object may raise anything
        return None
    return buffer.getvalue()


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain_data, value.items() if isinstance(value, dict) else value))
    return value is None or type(value) in (bool, int, float, str)
