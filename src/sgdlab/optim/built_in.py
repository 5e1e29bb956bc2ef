"""The registry of built-in optimizers."""

from typing import Any, NamedTuple

from sgdlab.optim.coefficients import CoefficientRule, accelerated_sgd, heavy_ball, nesterov, sgd
from sgdlab.optim.grids import Grid, Hyperparameters
from sgdlab.optim.spec import BuiltInDefinition, OptimizerSpec


class BuiltInOptimizer(NamedTuple):
    """A built-in optimizer's plot style, implementation and default search grid."""

    label: str
    color: str  # from Okabe and Ito's palette, for color-blind readers
    marker: str  # for grayscale print; never a cross, which marks a failed trial
    path: str  # the import path of its PyTorch class
    rule: CoefficientRule | None  # None if it is not a linear optimizer
    grid: Grid  # the tuner's initial grid on a problem that defines none for it
    arguments: Hyperparameters = {}  # constant arguments of the PyTorch class
    # Also tuned, unless the entry sets them. The first value is the initial one, and the second
    # determines the scale.
    additional_grid: Grid = {}
    decoupled_decay: bool = False


_LEARNING_RATES = [0.001, 0.01, 0.1]
# The grid for an optimizer that has no other.
DEFAULT_GRID: Grid = {"lr": [0.0001, *_LEARNING_RATES]}
_MOMENTUM_GRID: Grid = {"lr": _LEARNING_RATES, "momentum": [0.5, 0.9]}
_ACCSGD_GRID: Grid = {"lr": _LEARNING_RATES, "kappa": [100, 1000], "xi": [10]}
_BETAS_GRID: Grid = {"betas": [[0.9, 0.99], [0.5, 0.999]]}
_SGD, _ADAM, _ADAMW = "torch.optim.SGD", "torch.optim.Adam", "torch.optim.AdamW"

BUILT_IN = {
    "sgd": BuiltInOptimizer("SGD", "#000000", "o", _SGD, sgd, {"lr": [*_LEARNING_RATES, 1.0]}),
    "hb": BuiltInOptimizer("heavy ball", "#E69F00", "s", _SGD, heavy_ball, _MOMENTUM_GRID),
    "nag": BuiltInOptimizer(
        "Nesterov", "#56B4E9", "^", _SGD, nesterov, _MOMENTUM_GRID, {"nesterov": True}
    ),
    "asgd": BuiltInOptimizer(
        "ASGD", "#D55E00", "D", "sgdlab.AccSGD", accelerated_sgd, _ACCSGD_GRID
    ),
    "adam": BuiltInOptimizer(
        "Adam", "#009E73", "v", _ADAM, None, DEFAULT_GRID, additional_grid=_BETAS_GRID
    ),
    "adamw": BuiltInOptimizer(
        *("AdamW", "#0072B2", "p", _ADAMW, None, DEFAULT_GRID),
        additional_grid=_BETAS_GRID | {"weight_decay": [0.01, 0.1]},
        decoupled_decay=True,
    ),
}
COEFFICIENT_RULES = {name: entry.rule for name, entry in BUILT_IN.items() if entry.rule}


def create_built_in_spec(name: str, **fixed: Any) -> OptimizerSpec:
    """Return the spec of the built-in optimizer `name`, with the `fixed` hyperparameters.

    The spec holds all that a run needs of the registry, so no cache key depends on this file.
    """
    entry = BUILT_IN[name]
    rule_path = entry.rule and f"{entry.rule.__module__}:{entry.rule.__name__}"
    return OptimizerSpec(
        name=name,
        built_in=BuiltInDefinition(path=entry.path, rule=rule_path, arguments=entry.arguments),
        fixed=fixed,
        linear=bool(rule_path),
        decoupled_decay=entry.decoupled_decay,
    )
