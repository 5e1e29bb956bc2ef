"""The replay's jobs: those of the study, with the authors' protocol and hyperparameters."""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from sgdlab.api.descriptions import describe_comparison
from sgdlab.api.entries import Sections
from sgdlab.api.experiment import ExperimentPlan
from sgdlab.api.grids import validate_grid
from sgdlab.api.optimizers import OptimizerPlanner
from sgdlab.api.planning import ProblemPlanner
from sgdlab.api.validation import check_keys, explain_validation_errors
from sgdlab.core.run_config import RunConfig
from sgdlab.core.tasks import Computation
from sgdlab.data.sources import SOURCES
from sgdlab.linreg.distributions import DISTRIBUTIONS
from sgdlab.linreg.replay import LinearReplayJob, ReplayTask
from sgdlab.optim.built_in import BUILT_IN, create_built_in_spec
from sgdlab.optim.grids import Grid, Hyperparameters, sort_grid
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.reproduction.protocols import AUTHORS, find_departures_from_authors
from sgdlab.reproduction.schema import (
    HyperparametersByOptimizer,
    LinregReplayEntry,
    ProblemReplayEntry,
)
from sgdlab.results.metadata import ComparisonMetadata, Departures, LinearMetadata, ReplayMetadata
from sgdlab.tuning.jobs import ProblemJob, VariantJob
from sgdlab.tuning.tuner import SearchConfig
from sgdlab.utils.errors import StudyError
from sgdlab.utils.global_state import isolate_global_state

# With fewer steps per epoch than about the authors' 313, running averages lag behind the weights.
MIN_STEPS_FOR_RUNNING_AVERAGES = 300
# The authors' runs had none of the options that a study may add to its training.
_PLAIN_TRAINING = dict.fromkeys(["schedule", "clip", "average"]) | {
    "decay_on": "all",
    "keep_weights": False,
}


class ReplayCell(NamedTuple):
    """One optimizer on one `row`, which is a distribution or a variant."""

    row: str
    optimizer: OptimizerSpec
    hyperparameters: Hyperparameters
    key: str  # in params.yaml

    def create_grid(self, kappa: int | None = None) -> Grid:
        """Return the cell's one-point grid, validated at the condition number `kappa` if given."""
        grid = {name: [value] for name, value in self.hyperparameters.items()}
        with isolate_global_state(bool(self.optimizer.path)):
            return validate_grid(self.optimizer, self.key, grid, kappa)


class ReplayPlanner:
    """Adds replay jobs to experiments, and collects how they depart from the authors' runs."""

    def __init__(
        self,
        sections: Mapping[str, dict[str, Any]],
        optimizers: Mapping[str, OptimizerPlanner],
        entry_names: Collection[str],
    ) -> None:
        """Plan the `sections` under `replay` for `optimizers`. They may name any `entry_names`."""
        check_keys("replay", sections, AUTHORS)
        self._sections, self._optimizers = sections, optimizers
        self._known_names = [*entry_names, *BUILT_IN]
        self._departures: dict[str, Departures] = {name: {} for name in AUTHORS}
        self._comparisons: dict[str, ComparisonMetadata] = {}

    def describe(self, style_fields: dict[str, Any]) -> ReplayMetadata:
        """Return the metadata of all replays so far, with the optimizers' `style_fields`."""
        problems = {name: self._comparisons[name] for name in AUTHORS if name in self._comparisons}
        return ReplayMetadata(**style_fields, departures=self._departures, problems=problems)

    def add_linear_replay(
        self,
        plan: ExperimentPlan,
        check_steps: Callable[[str, float], None],
        seed: int,
        kappas: list[int],
        steps_per_kappa: int,
    ) -> ExperimentPlan:
        """Return `plan` with its replay at the study's `seed`, `kappas` and `steps_per_kappa`.

        `check_steps` is called with a key and a number of simulated steps, to refuse too many.
        """
        if not (section := self._sections.get(plan.name)):
            return plan
        with explain_validation_errors(lambda field: f"replay.linreg.{field}"):
            entry = LinregReplayEntry.model_validate(section)
        assert isinstance(plan.metadata, LinearMetadata)
        tasks: dict[str, dict[str, ReplayTask]] = {}
        for cell in self._iterate_cells(plan.name, entry.settings, plan.metadata.distributions):
            if not cell.optimizer.linear:
                raise StudyError(f"{cell.key} is given, but that optimizer has no coefficients")
            task = ReplayTask(
                optimizer=cell.optimizer,
                seed=seed,
                seeds=entry.seeds,
                distribution=cell.row,
                kappas=kappas,
                steps_per_kappa=steps_per_kappa,
                protocol=entry.protocol,
                hyperparameters=cell.hyperparameters,
            )
            check_steps("replay.linreg", task.total_sample_count * len(entry.settings))
            cell.create_grid(kappas[0])
            tasks.setdefault(cell.optimizer.name, {})[cell.row] = task
            self._record_departures(plan.name, cell, task.model_dump() | task.protocol.model_dump())
        jobs = {name: LinearReplayJob(distributions=by_row) for name, by_row in tasks.items()}
        return plan._replace(replay_jobs=dict[str, Computation](jobs))

    def add_problem_replay(
        self, plan: ExperimentPlan, create_planner: Callable[[Sections], ProblemPlanner]
    ) -> ExperimentPlan:
        """Return `plan` with its replay. `create_planner` plans its problem under overrides."""
        if not (section := self._sections.get(plan.name)):
            return plan
        key, entry_keys = f"replay.{plan.name}", section.keys() & ProblemReplayEntry.model_fields
        with explain_validation_errors(lambda field: f"{key}.{field}"):
            entry = ProblemReplayEntry(**{field: section[field] for field in entry_keys})
        overrides = {field: value for field, value in section.items() if field not in entry_keys}
        planner = create_planner({key: _PLAIN_TRAINING | overrides})
        self._check_divisors(key, entry)
        jobs: dict[str, dict[str, VariantJob]] = {}
        configs: dict[str, RunConfig] = {}
        for cell in self._iterate_cells(plan.name, entry.settings, planner.entry.variants):
            configs[cell.row] = config = _create_config(planner, key, entry, cell)
            search = SearchConfig(grid=sort_grid(cell.create_grid()))
            job = planner.create_variant_job(cell.row, config, search)
            jobs.setdefault(cell.optimizer.name, {})[cell.row] = job
            self._record_departures(plan.name, cell, _describe_run(planner, cell.row, config))
        if not jobs:
            return plan
        self._comparisons[plan.name] = describe_comparison(planner, configs)
        return plan._replace(
            data_jobs=plan.data_jobs | {"replay": planner.create_data_job()},
            replay_jobs={name: ProblemJob(variants=by_row) for name, by_row in jobs.items()},
        )

    def _iterate_cells(
        self, experiment: str, values: dict[str, HyperparametersByOptimizer], rows: Collection[str]
    ) -> Iterator[ReplayCell]:
        """Yield the study's `rows` and optimizers for which `values` has hyperparameters."""
        key = f"replay.{experiment}.settings"
        check_keys(
            key, values, rows, DISTRIBUTIONS if experiment == "linreg" else AUTHORS[experiment]
        )
        for row, by_optimizer in values.items():
            check_keys(f"{key}.{row}", by_optimizer, self._known_names)
        for row in rows:
            for name, optimizer in self._optimizers.items():
                # A user's class under a built-in name must not get that optimizer's values.
                if name in values.get(row, {}) and not (name in BUILT_IN and optimizer.spec.path):
                    # The authors' runs did not have the entry's `fixed` values.
                    spec = optimizer.spec if optimizer.spec.path else create_built_in_spec(name)
                    yield ReplayCell(row, spec, values[row][name], f"{key}.{row}.{name}")

    def _check_divisors(self, key: str, entry: ProblemReplayEntry) -> None:
        schedules = entry.schedules or {}
        check_keys(f"{key}.divide_by", entry.divide_by, schedules)
        for variant, divisors in entry.divide_by.items():
            check_keys(f"{key}.divide_by.{variant}", divisors, self._known_names)
            if not schedules[variant].divide_by:
                raise StudyError(f"{key}.divide_by has {variant}, whose schedule is no decay")

    def _record_departures(self, experiment: str, cell: ReplayCell, run: dict[str, Any]) -> None:
        name, run = cell.optimizer.name, run | {"settings": cell.hyperparameters}
        departures = find_departures_from_authors(experiment, cell.row, name, run)
        self._departures[experiment].setdefault(cell.row, {})[name] = departures


def _create_config(
    planner: ProblemPlanner, key: str, entry: ProblemReplayEntry, cell: ReplayCell
) -> RunConfig:
    overrides: dict[str, Any] = {"floor_reference_lr": None}
    if entry.schedules is not None:
        if not (schedule := entry.schedules.get(cell.row)):
            raise StudyError(f"{key}.schedules.{cell.row} is missing")
        divisor = entry.divide_by.get(cell.row, {}).get(cell.optimizer.name, schedule.divide_by)
        overrides["schedule"] = schedule.model_copy(update={"divide_by": divisor})
    sizes = planner.metadata.sizes
    if (
        entry.statistics == "running_at_full_scale"
        and planner.spec.args["source"] == "cifar10"
        and sizes["train"] + sizes.get("validation", 0) == SOURCES["cifar10"].counts.train
        and sizes["train"] / planner.entry.variants[cell.row].batch_size
        >= MIN_STEPS_FOR_RUNNING_AVERAGES
        and not cell.optimizer.path  # it may call the closure twice, or evaluate other weights
    ):
        overrides["statistics_images"] = None
    config = planner.create_config(cell.optimizer, cell.row, **overrides)
    planner.check_config(cell.row, config)
    return config


def _describe_run(planner: ProblemPlanner, variant: str, config: RunConfig) -> dict[str, Any]:
    """Return the properties in which a run is compared with the authors' run."""
    return {
        **config.model_dump(),
        **vars(planner.problem.instance),
        **{f"{split}_images": count for split, count in planner.metadata.sizes.items()},
        "epochs": planner.problem.get_epochs(variant),
        "averaged_epochs": planner.problem.get_epochs(variant, "averaged_epochs"),
        "schedule": config.schedule and config.schedule.model_dump(exclude_defaults=True),
        "statistics": "measured" if config.statistics_images else "running",
    }
