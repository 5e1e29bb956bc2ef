"""The label, colour and marker of each optimizer in tables and figures."""

from typing import Any

from sgdlab.core.tasks import Job
from sgdlab.optim.built_in import BUILT_IN

_RECTANGLE = ((-1, -0.5), (1, -0.5), (1, 0.5), (-1, 0.5), (-1, -0.5))
_EXTRA_STYLES: list[tuple[str, Any]] = [
    *(("#CC79A7", _RECTANGLE), ("#999999", "*"), ("#882255", "<")),
    *(("#999933", ">"), ("#7B3FE4", "h"), ("#8C510A", "d")),
]
_BUILT_IN_STYLES = {name: (entry.color, entry.marker) for name, entry in BUILT_IN.items()}


class OptimizerStyles(Job):
    """The optimizers of an experiment, in order. It is a `Job` only to be stored as a job file."""

    optimizers: list[str] = []
    user_optimizers: list[str] = []  # those with a `class`, even under a built-in name
    labels: dict[str, str] = {}  # those that the entries set

    def get_label(self, optimizer: str) -> str:
        """Return the display name of `optimizer`."""
        is_built_in = optimizer in BUILT_IN and optimizer not in self.user_optimizers
        default = BUILT_IN[optimizer].label if is_built_in else optimizer
        return self.labels.get(optimizer) or default

    def get_style(self, optimizer: str) -> dict[str, Any]:
        """Return the matplotlib `color` and `marker` of `optimizer`.

        The first twelve optimizers share neither. Further ones get new combinations of both.
        """
        if style := _BUILT_IN_STYLES.get(optimizer):
            return {"color": style[0], "marker": style[1]}
        unused = [style for name, style in _BUILT_IN_STYLES.items() if name not in self.optimizers]
        styles = _EXTRA_STYLES + unused
        other_names = [name for name in self.optimizers if name not in BUILT_IN]
        cycle, index = divmod(other_names.index(optimizer), len(styles))
        return {"color": styles[index][0], "marker": styles[(index + cycle) % len(styles)][1]}

    @property
    def reference(self) -> str:
        """The optimizer over which gains are measured."""
        return select_reference(self.optimizers)


def select_reference(optimizers: list[str]) -> str:
    """Return the baseline among `optimizers`: SGD if it is present, and otherwise the first."""
    return "sgd" if "sgd" in optimizers else optimizers[0]
