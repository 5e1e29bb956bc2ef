"""From an entry under `methods` to a checked OptimizerSpec and its grids."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

from sgdlab.api.grids import prefix_errors, validate_grid
from sgdlab.api.schema import LINEAR_GRID_NAMES, OptimizerEntry, StartingPoint, VariantEntry
from sgdlab.api.signatures import resolve_optimizer_signature
from sgdlab.execution.store import Store
from sgdlab.optim.built_in import BUILT_IN, DEFAULT_GRID, create_built_in_spec
from sgdlab.optim.decay import get_decay_grid
from sgdlab.optim.grids import Grid, count_grid_points, sort_grid
from sgdlab.optim.spec import Fallback, OptimizerSpec
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.utils.errors import StudyError
from sgdlab.utils.global_state import isolate_global_state
from sgdlab.utils.inline_classes import get_display_name


class OptimizerPlanner:
    """One optimizer of a comparison: its `entry`, its `spec`, and the grids to start from."""

    def __init__(
        self, name: str, entry: OptimizerEntry, store: Store, key: str = "", built_in_name: str = ""
    ) -> None:
        """Check the `entry` of the optimizer `name`, and look up a class's signature in `store`.

        `key` names the entry in errors. An entry with no class is the optimizer `built_in_name`,
        by default `name`.
        """
        self.name, self.entry, self.key = name, entry, key or f"methods.{name}"
        built_in_name = built_in_name or name
        if entry.path:
            with isolate_global_state():
                self.spec = self._probe_class(entry.path, store)
        elif built_in_name not in BUILT_IN:
            raise StudyError(f"{self.key}.class is missing; only {', '.join(BUILT_IN)} need none")
        elif entry.fallback:
            raise StudyError(f"{self.key}.fallback is given, but {name} trains every weight itself")
        else:
            self.spec = create_built_in_spec(built_in_name, **entry.fixed)

    def get_grid(self, variant: str, problem: str, trial_count: int) -> tuple[str, Grid]:
        """Return the key and the checked initial grid for `variant` of `problem`.

        If the entry has none, return a default grid of at most `trial_count` points.
        """
        for grid_name in (variant, problem, "default"):
            if grid_name in self.entry.grids:
                key = f"{self.key}.grids.{grid_name}"
                return key, validate_grid(self.spec, key, self.entry.grids[grid_name])
        default_grid = DEFAULT_GRID if self.spec.path else BUILT_IN[self.spec.name].grid
        grid = {name: axis for name, axis in default_grid.items() if name not in self.spec.fixed}
        while count_grid_points(grid) > max(1, trial_count):
            longest = max(reversed(grid), key=lambda name: len(grid[name]))
            grid[longest] = grid[longest][1:] if len(grid[longest]) % 2 else grid[longest][:-1]
        key = f"the default grid of {self.key}"
        return key, validate_grid(self.spec, key, grid)

    def get_additional_grid(self, grid: Grid, weight_decay: float) -> Grid:
        """Return the hyperparameters to tune besides those in `grid`, unless the entry fixes them.

        These are a built-in optimizer's, and the problem's `weight_decay` if it is positive.
        """
        axes = {} if self.spec.path else BUILT_IN[self.spec.name].additional_grid
        if weight_decay:
            axes = axes | {"weight_decay": get_decay_grid(self.spec, weight_decay)}
        return {k: v for k, v in axes.items() if k not in grid and k not in self.spec.fixed}

    def uses_starting_point(self, variant: str, variant_entry: VariantEntry) -> bool:
        """Return whether it runs `variant` untuned, at the `start` of `variant_entry`.

        A `start` suits the built-in linear optimizers. Others opt in with `lr_scale`.
        """
        is_suited = self.entry.lr_scale or (self.spec.linear and not self.spec.path)
        return bool(variant_entry.start and is_suited) and variant not in self.entry.grids

    def get_starting_grid(self, start: StartingPoint, key: str, grid: Grid) -> Grid:
        """Return the one-point grid for `start`, under `key`, with the constants of `grid`."""
        point = {name: axis for name, axis in grid.items() if len(axis) == 1}
        point["lr"] = [start.lr * (self.entry.lr_scale or 1)]
        if "momentum" in grid:
            point["momentum"] = [start.momentum]
        return validate_grid(self.spec, key, point)

    def _probe_class(self, path: str, store: Store) -> OptimizerSpec:
        from sgdlab.optim.probe import locate_optimizer, probe_constructor, probe_optimizer

        if path in ("torch.optim.ASGD", "torch.optim.asgd.ASGD"):
            print("Note: torch.optim.ASGD is Averaged SGD. Accelerated SGD is sgdlab.AccSGD.")
        grids = {k: v for k, v in self.entry.grids.items() if k not in LINEAR_GRID_NAMES}
        grid_name, grid = next(iter(grids.items()), ("default", DEFAULT_GRID))
        first_point = {name: axis[0] for name, axis in grid.items()}
        prefix = f"{self.key}.class is {get_display_name(path)}, which"
        with prefix_errors(prefix):
            spec = probe_constructor(
                locate_optimizer(self.name, path, self.entry.fixed), first_point
            )
        grid = sort_grid(validate_grid(spec, f"{self.key}.grids.{grid_name}", grid))
        # The highest values of all but lr, since a 0 may disable the behaviour to be detected.
        point = {name: axis[0 if name == "lr" else -1] for name, axis in grid.items()}
        with prefix_errors(prefix):
            spec = probe_optimizer(spec.model_copy(update={"fallback": self.entry.fallback}), point)
        if spec.fallback:
            spec = self._probe_fallback(spec, spec.fallback, point["lr"])
        signature = resolve_optimizer_signature(spec, first_point, store)
        return spec.model_copy(update={"signature": signature})

    def _probe_fallback(self, spec: OptimizerSpec, fallback: Fallback, lr: float) -> OptimizerSpec:
        from sgdlab.optim.probe import locate_optimizer, probe_optimizer

        if "lr" in fallback.fixed:
            raise StudyError(f"{self.key}.fallback.fixed has lr; give lr_scale beside it instead")
        with prefix_errors(f"{self.key}.fallback.class is {fallback.path}, which"):
            fallback_spec = locate_optimizer(self.name, fallback.path, fallback.fixed)
            fallback_spec = probe_optimizer(fallback_spec, {"lr": lr})
            if fallback_spec.fallback:
                raise StudyError("takes only matrices")
            if fallback_spec.step_convention == "both" or fallback_spec.second_order:
                raise StudyError("needs more than the gradient")
        if spec.second_order:
            raise StudyError(f"{self.key} differentiates its gradients, so it can have no fallback")
        combined_fields = {
            "fallback_code": fallback_spec.code,
            "resumable": spec.resumable and fallback_spec.resumable,
            "needs_every_gradient": spec.needs_every_gradient or fallback_spec.needs_every_gradient,
        }
        return spec.model_copy(update=combined_fields)


def get_style_fields(optimizers: Mapping[str, OptimizerPlanner]) -> dict[str, Any]:
    """Return the fields of OptimizerStyles for `optimizers`, whose labels must differ."""
    fields: dict[str, Any] = {
        "optimizers": list(optimizers),
        "user_optimizers": [n for n, o in optimizers.items() if o.spec.path or o.spec.name != n],
        "labels": {name: o.entry.label for name, o in optimizers.items() if o.entry.label},
    }
    styles = OptimizerStyles(**fields)
    for first, second in combinations(optimizers.values(), 2):
        if (label := styles.get_label(first.name)) == styles.get_label(second.name):
            raise StudyError(
                f"{first.key} and {second.key} would both be shown as {label}; give one of them "
                "another label"
            )
    return fields
