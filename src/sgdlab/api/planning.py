"""From a problem's entry and the optimizers to checked jobs."""

import math
import os
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import psutil

from sgdlab.api.columns import require_tuning_column, resolve_maximized_metrics
from sgdlab.api.entries import ResolvedProblem
from sgdlab.api.inputs import compute_directory_stamp
from sgdlab.api.optimizers import OptimizerPlanner
from sgdlab.api.schema import StudyOptions
from sgdlab.api.signatures import resolve_problem_signature
from sgdlab.api.subsampling import DataJob
from sgdlab.core.problem import Problem, ProblemMetadata
from sgdlab.core.run_config import RunConfig
from sgdlab.core.schedules import PlateauSchedule, ShapedSchedule
from sgdlab.core.tasks import DurationEstimate, MeasuredDuration
from sgdlab.core.trainer_config import TrainingOptions
from sgdlab.data.prepared import Data
from sgdlab.data.sources import FOLDER_SOURCE
from sgdlab.execution.store import Store
from sgdlab.optim.grids import Grid, count_grid_points, expand_grid, sort_grid
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.training.hook_names import check_hook_names
from sgdlab.training.run import get_duration_kind
from sgdlab.training.user_errors import report_user_errors
from sgdlab.tuning.jobs import ProblemJob, VariantJob
from sgdlab.tuning.tuner import SearchConfig
from sgdlab.utils.classes import compute_kernel_digest
from sgdlab.utils.device import select_device
from sgdlab.utils.errors import StudyError
from sgdlab.utils.global_state import isolate_global_state

# For a variant with no schedule and no `start`. At a constant learning rate, noise would decide
# the final parameters.
DEFAULT_SCHEDULE = ShapedSchedule(shape="linear", warmup=0.05)


class ProblemPlanner:
    """Checks one problem against the optimizers, before any training, and creates its jobs."""

    def __init__(
        self,
        problem: ResolvedProblem,
        optimizers: Mapping[str, OptimizerPlanner],
        options: StudyOptions,
        store: Store,
        data_key: str = "study",
    ) -> None:
        """Plan `problem` for `optimizers` under `options`. Its data is saved as `data_key`.

        A user's problem is probed for a few steps, and its signature is looked up in `store`.
        """
        self.problem, self.optimizers, self.options = problem, optimizers, options
        self.entry, self._data_name = problem.entry, f"{problem.name}/{data_key}"
        self.spec = problem.create_spec_with_inputs()
        self.score = self.entry.score or problem.instance.score
        self.maximize: list[str] = []
        self.parameter_count = 0  # known only for a probed problem
        self.timings: list[MeasuredDuration] = []  # of the probe's steps
        self._data_stamp = ""
        self._variants_without_decay = set[str]()  # in which no parameter takes the weight decay
        self._kernel_digests: dict[bool, str] = {}
        self.metadata = self._get_declared_metadata() if problem.is_built_in else self._probe(store)
        self.maximize = self._resolve_maximize(self.metadata)
        for variant, config in self.create_variant_configs().items():
            self.check_config(variant, config)

    def create_data_job(self) -> DataJob:
        """Return the job that prepares the problem's data."""
        return DataJob(problem=self.spec, seed=self.options.seed, stamp=self._data_stamp)

    def create_problem_job(self, optimizer: OptimizerPlanner) -> ProblemJob:
        """Return the job that tunes and trains `optimizer` on every variant."""
        jobs = {}
        for variant in self.entry.variants:
            config = self.create_config(optimizer.spec, variant)
            search = self._create_search(optimizer, variant, config)
            jobs[variant] = self.create_variant_job(variant, config, search)
        return ProblemJob(variants=jobs)

    def create_variant_job(
        self, variant: str, config: RunConfig, search: SearchConfig
    ) -> VariantJob:
        """Return the job that runs `search` and then the final runs of `variant` under `config`."""
        sizes, metadata = self.metadata.sizes, self.metadata
        evaluated_count = sum(sizes.values()) - sizes["train"] * (config.measure == "during_epoch")
        seconds = config.count_steps_per_epoch(sizes["train"]) * metadata.step_seconds
        seconds += (sizes["train"] + evaluated_count / 3) * metadata.sample_seconds
        return VariantJob(
            data=self._data_name,
            data_job_digest=self.create_data_job().digest,
            config=config,
            search=search,
            score=self.score,
            maximize=self.maximize,
            epoch_seconds=float(f"{seconds:.2g}"),
            epochs=self.problem.get_epochs(variant),
            seeds=self.entry.seeds,
        )

    def create_config(self, optimizer: OptimizerSpec, variant: str, **overrides: Any) -> RunConfig:
        """Return the configuration of `optimizer`'s runs on `variant`, with `overrides` applied."""
        variant_entry, instance = self.entry.variants[variant], self.problem.instance
        variant_keys = variant_entry.model_fields_set
        fields = {key: getattr(self.entry, key) for key in TrainingOptions.model_fields}
        for key in fields.keys() & variant_keys - self.problem.inherited_keys:
            fields[key] = getattr(variant_entry, key)
        if not variant_entry.start and "schedule" not in variant_keys | self.entry.model_fields_set:
            fields["schedule"] = DEFAULT_SCHEDULE
        if isinstance(schedule := fields["schedule"], PlateauSchedule):
            fields["maximize_watch"] = schedule.watch.partition("_")[2] in self.maximize
        fields["floor_reference_lr"] = variant_entry.start.lr if variant_entry.start else None
        config = RunConfig(
            problem=self.spec,
            optimizer=optimizer,
            seed=self.options.seed,
            batch_size=variant_entry.batch_size,
            device=self.options.device,
            # A kernel's gradient cannot be differentiated again.
            kernels=self.options.kernels and not optimizer.second_order,
            **fields | overrides,
        ).select_backend(instance)
        is_accelerated = config.kernels and type(instance).accelerate is not Problem.accelerate
        if config.compiled or is_accelerated:
            return config.model_copy(update={"kernel_code": self._get_kernel_digest(config)})
        return config

    def create_variant_configs(self) -> dict[str, RunConfig]:
        """Return the configuration of each variant, for the first optimizer."""
        optimizer = next(iter(self.optimizers.values())).spec
        return {variant: self.create_config(optimizer, variant) for variant in self.entry.variants}

    def check_config(self, variant: str, config: RunConfig) -> None:
        """Raise a StudyError if `variant` cannot run, or cannot be tuned, under `config`."""
        key, sample_count = self.problem.get_variant_key(variant), self.metadata.sizes["train"]
        if not config.count_steps_per_epoch(sample_count):
            raise StudyError(
                f"{key}.batch_size is {config.batch_size}, but there are {sample_count} samples to "
                f"train on; allowed: at most {sample_count}"
            )
        _require_memory(key, self.metadata, config)
        columns = {f"the score of {self.problem.key}": self.score}
        if isinstance(config.schedule, PlateauSchedule):
            columns[f"the schedule's watch in {key}"] = config.schedule.watch
        for subject, column in columns.items():
            require_tuning_column(subject, column, self.metadata, config, self.maximize)

    def _get_kernel_digest(self, config: RunConfig) -> str:
        if (prefers_gpu := config.prefers_gpu) not in self._kernel_digests:
            self._kernel_digests[prefers_gpu] = compute_kernel_digest(self.spec.path, prefers_gpu)
        return self._kernel_digests[prefers_gpu]

    def _get_grid(self, optimizer: OptimizerPlanner, variant: str) -> tuple[str, Grid]:
        variant_entry = self.entry.variants[variant]
        with isolate_global_state(
            bool(optimizer.spec.path)
        ):  # checking a grid builds the optimizer
            key, grid = optimizer.get_grid(variant, self.problem.name, self.entry.tuning.trials)
            if variant_entry.start and optimizer.uses_starting_point(variant, variant_entry):
                key = f"{optimizer.key} at {self.problem.get_variant_key(variant)}.start"
                grid = optimizer.get_starting_grid(variant_entry.start, key, grid)
        if variant in self._variants_without_decay:
            grid = {name: axis for name, axis in grid.items() if name != "weight_decay"}
        return key, sort_grid(grid)

    def _create_search(
        self, optimizer: OptimizerPlanner, variant: str, config: RunConfig
    ) -> SearchConfig:
        (key, grid), budget = self._get_grid(optimizer, variant), self.entry.tuning
        if (point_count := count_grid_points(grid)) == 1:
            return SearchConfig(grid=grid)
        if point_count > budget.trials:
            raise StudyError(
                f"{key} has {point_count} points; allowed: at most the budget that every optimizer "
                f"gets, {self.problem.get_key('tuning')}.trials = {budget.trials}"
            )
        epochs = self.problem.get_epochs(variant)
        trial_epochs = self.entry.variants[variant].trial_epochs or budget.epochs
        additional_grid = optimizer.get_additional_grid(grid, config.weight_decay)
        if variant in self._variants_without_decay:
            additional_grid.pop("weight_decay", None)
        return SearchConfig(
            grid=grid,
            additional_grid=additional_grid,
            trials=budget.trials,
            trial_epochs=min(trial_epochs or math.ceil(epochs / 3), epochs),
            refine=4 * budget.confirm if budget.refine is None else budget.refine,
            confirm=budget.confirm,
            epochs=epochs,
        )

    def _resolve_maximize(self, metadata: ProblemMetadata) -> list[str]:
        key = self.problem.get_key("maximize")
        return resolve_maximized_metrics(key, self.entry.maximize, metadata)

    def _get_declared_metadata(self) -> ProblemMetadata:
        try:
            metadata = self.problem.instance.get_metadata()
        except StudyError as error:
            field, _, message = str(error).partition(" ")
            key = self.problem.get_key(field) if field in self.spec.args else field
            raise StudyError(f"{key} {message}") from None
        assert metadata
        if self.spec.args.get("source") == FOLDER_SOURCE:
            self._data_stamp = compute_directory_stamp(Path(self.spec.args["folder"]))
        return metadata

    def _report_errors(self, detail: str = "") -> AbstractContextManager[None]:
        return report_user_errors(self.problem.key + detail, self.spec)

    def _probe(self, store: Store) -> ProblemMetadata:
        """Run the user's code, so that a mistake is reported before hours depend on it."""
        from sgdlab.training.problem_probe import probe_problem

        with self._report_errors():
            check_hook_names(self.problem.problem_class)
            data = self.create_data_job().prepare()
        self._data_stamp = (
            data.compute_checksum()
        )  # so that data from outside the study is tracked too
        configs = self.create_variant_configs()
        variant, config = next(iter(configs.items()))
        _, grid = self._get_grid(next(iter(self.optimizers.values())), variant)
        with self._report_errors():
            metadata, self.parameter_count = probe_problem(config, expand_grid(grid)[0], data)
        self.timings = list(self._time_steps(data, metadata))
        self._probe_training(configs, data, metadata)
        batch_sizes = [config.batch_size for config in configs.values()]
        with self._report_errors():
            signature = resolve_problem_signature(self.spec, data, batch_sizes, store)
        self.spec = self.spec.model_copy(update={"signature": signature})
        return metadata

    def _time_steps(self, data: Data, metadata: ProblemMetadata) -> Iterable[MeasuredDuration]:
        """Take a few steps with each variant and each class of optimizer."""
        from sgdlab.training.problem_probe import measure_step_seconds

        for optimizer in {o.spec.path: o for o in self.optimizers.values()}.values():
            for variant in self.entry.variants:
                config = self.create_config(optimizer.spec, variant)
                _, grid = self._get_grid(optimizer, variant)
                with self._report_errors(f" with {optimizer.name} in {variant}"):
                    seconds = measure_step_seconds(config, expand_grid(grid)[0], data)
                if not config.compiled:
                    estimate = DurationEstimate(get_duration_kind(config), metadata.step_seconds)
                    yield MeasuredDuration(estimate, seconds)

    def _probe_training(
        self, configs: dict[str, RunConfig], data: Data, metadata: ProblemMetadata
    ) -> None:
        """Find the variants that use no weight decay, and refuse a metric's wrong direction."""
        from sgdlab.training.checks import require_decreasing_metrics, uses_weight_decay

        columns = [self.score, self.entry.headline or self.problem.instance.presentation().headline]
        schedules = (config.schedule for config in configs.values())
        columns += [s.watch for s in schedules if isinstance(s, PlateauSchedule)]
        metrics = {column.partition("_")[2] for column in columns}.intersection(metadata.metrics)
        metrics -= {"loss", *self._resolve_maximize(metadata)}
        for variant, config in configs.items():
            with self._report_errors(), isolate_global_state():
                if not uses_weight_decay(config, data):
                    self._variants_without_decay.add(variant)
        is_check_disabled = "maximize" in self.entry.model_fields_set and not self.entry.maximize
        if metrics and not is_check_disabled:
            with self._report_errors(), isolate_global_state():
                require_decreasing_metrics(next(iter(configs.values())), data, sorted(metrics))


def _require_memory(key: str, metadata: ProblemMetadata, config: RunConfig) -> None:
    required_bytes = metadata.step_bytes + config.batch_size * metadata.sample_bytes
    total_bytes = psutil.virtual_memory().total
    if required_bytes <= total_bytes or os.environ.get("SGDLAB_DASK"):
        return
    # A GPU holds the batch, but the parameters are created on the host.
    if metadata.step_bytes > total_bytes or select_device(config.device) == "cpu":
        sizes = ", ".join(f"{k} {v}" for k, v in config.problem.args.items() if k != "source")
        raise StudyError(
            f"{key}, with batch_size {config.batch_size} and {sizes}, needs at least "
            f"{required_bytes / 2**30:,.0f} GiB a run; this machine has {total_bytes / 2**30:,.0f}"
        )
