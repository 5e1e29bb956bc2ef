"""`sgdlab run`: executes the stages of dvc.yaml concurrently in one process, without DVC."""

import tempfile
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sgdlab.api.experiment import run_jobs
from sgdlab.api.output_directory import lock_output_directory
from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.store import Store
from sgdlab.pipeline.data_files import write_data_files
from sgdlab.pipeline.executors import open_executor
from sgdlab.pipeline.job_files import read_job, read_jobs
from sgdlab.pipeline.layout import RUNS, RunsDirectory
from sgdlab.pipeline.params_file import PARAMS_FILE, dump_yaml
from sgdlab.pipeline.plan import StudyPlan
from sgdlab.pipeline.planning import LoadedStudy, load_study, select_computations, write_job_files
from sgdlab.pipeline.results_lock import lock_results
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import read_json, write_json, write_text


def run_study(
    experiments: Sequence[str], overrides: Sequence[str], output_directory: Path | None
) -> None:
    """Train and plot `experiments`, with the `-S` arguments `overrides`.

    `experiments` may include "replay". If it is empty, all run and the report is written too.
    If `output_directory` is None, the outputs replace the study's.
    """
    # Deferred, since they import pandas and matplotlib, which `fill_store` does not need.
    from sgdlab.pipeline import outputs
    from sgdlab.results.tables import write_index

    study = load_study(overrides)
    computations = select_computations(study.plan, experiments)
    root = output_directory or Path()
    with ExitStack() as stack:
        if output_directory:
            command = ["run", sorted(set(experiments)), dump_yaml(study.params)]
            stack.enter_context(lock_output_directory(output_directory, command))
            runs = stack.enter_context(create_temporary_runs())
        else:
            # While another command holds the lock, this one trains into the store.
            stack.enter_context(lock_results(partial(_train_pending, study, experiments)))
            runs = RUNS
        write_job_files(study, runs)
        write_index(root, list(study.plan.experiments))
        _execute_stages(study.plan, list(computations), runs, root)
        if experiments:
            outputs.print_section_headlines(list(computations), runs)
            print(f"\nThe tables are in {root / 'metrics'}")
        else:
            if "linreg" not in computations:
                write_json(runs.get_section_file("linear"), outputs.fit_slopes(None, root))
            outputs.write_study_report(read_job(runs.get_job_file("report")), runs, root)
        if output_directory:
            from sgdlab.pipeline.publish import export_run_details

            write_text(output_directory / PARAMS_FILE, dump_yaml(study.params))
            jobs = [job for group in computations.values() for job in group]
            export_run_details(output_directory, jobs, include_weights=True)


def fill_store(experiments: Sequence[str], overrides: Sequence[str]) -> None:
    """Compute the pending runs as `run_study` would, and write nothing but the store."""
    _train_pending(load_study(overrides), experiments)


@contextmanager
def create_temporary_runs() -> Iterator[RunsDirectory]:
    """Yield an empty directory for intermediate files, and delete it afterwards."""
    with tempfile.TemporaryDirectory() as path:
        yield RunsDirectory(Path(path))


def _train_pending(study: LoadedStudy, experiments: Sequence[str]) -> None:
    store = Store.for_study()
    pending_names = [
        name
        for name, jobs in select_computations(study.plan, experiments).items()
        if DryRunExecutor(store).visit(jobs).pending.task_count
    ]
    if pending_names:
        with create_temporary_runs() as runs:
            write_job_files(study, runs)
            _execute_stages(study.plan, pending_names, runs, root=None)


def _execute_stages(
    plan: StudyPlan, names: list[str], runs: RunsDirectory, root: Path | None
) -> None:
    """Execute the stages of `names`, from `subsample` to the plots, which go under `root`.

    If `root` is None, nothing is plotted.
    """
    computations = select_computations(plan, [])
    jobs = [job for name in names for job in computations[name]]
    with open_executor(runs, lambda: jobs) as executor:
        runner = _StageRunner(plan, runs, root, executor)
        for experiment in plan.experiments:
            keys = ["study"] * (experiment in names) + ["replay"] * ("replay" in names)
            runner.subsample(experiment, keys)
        executor.run_concurrently(
            [
                runner.replay_and_plot if name == "replay" else partial(runner.train_and_plot, name)
                for name in names
            ]
        )
    if runner.plot_errors:
        raise StudyError(runner.plot_errors[0])


class _StageRunner:
    """Does what the scripts in stages/ do, on one executor.

    It reads the same job files and records as they do, so that both write the same bytes.
    """

    def __init__(
        self, plan: StudyPlan, runs: RunsDirectory, root: Path | None, executor: CachingExecutor
    ) -> None:
        self._plan, self._runs, self._root, self._executor = plan, runs, root, executor
        self.plot_errors: list[str] = []  # collected, so that other experiments finish training

    def subsample(self, experiment: str, keys: list[str]) -> None:
        data_jobs = read_jobs(self._runs.get_job_file("subsample", experiment))
        write_data_files(data_jobs, self._runs.get_data_directory(experiment), keys)

    def train_and_plot(self, experiment: str) -> None:
        optimizers = list(self._plan.experiments[experiment].jobs)
        self._executor.run_concurrently(
            [partial(self._tune_and_train, experiment, name) for name in optimizers]
        )
        if self._root is None:
            return
        from sgdlab.pipeline import outputs  # imports pandas and matplotlib

        metadata = read_job(self._runs.get_job_file("plot", experiment))
        records = {n: read_json(self._runs.get_record_file(experiment, n)) for n in optimizers}
        plot = partial(outputs.plot_experiment, metadata, records, self._root)
        if self._write_section(experiment, plot) and experiment == "linreg":
            self._write_section("linear", partial(outputs.fit_slopes, metadata, self._root))

    def replay_and_plot(self) -> None:
        self._executor.run_concurrently(
            [partial(self._replay, experiment) for experiment in self._plan.experiments]
        )
        if self._root is None:
            return
        from sgdlab.pipeline import outputs  # imports pandas and matplotlib

        metadata = read_job(self._runs.get_job_file("plot_replay"))
        experiments = outputs.list_replayed_experiments(metadata)
        records = {name: read_json(self._runs.get_replay_file(name)) for name in experiments}
        self._write_section("replay", partial(outputs.plot_replay, metadata, records, self._root))

    def _tune_and_train(self, experiment: str, optimizer: str) -> None:
        job = read_job(self._runs.get_job_file("train", experiment, optimizer))
        tuning, record = job.tune_and_train(self._executor) if job else (None, None)
        write_json(self._runs.get_tuning_file(experiment, optimizer), tuning)
        write_json(self._runs.get_record_file(experiment, optimizer), record)

    def _replay(self, experiment: str) -> None:
        jobs = read_jobs(self._runs.get_job_file("replay", experiment))
        write_json(self._runs.get_replay_file(experiment), run_jobs(jobs, self._executor))

    def _write_section(self, name: str, plot: Callable[[], Any]) -> bool:
        """Call `plot` in a worker process, and store its section. Return whether it succeeded."""
        section, error = self._executor.run_in_worker(partial(_capture_error, plot))
        if error:
            self.plot_errors.append(error)
        else:
            write_json(self._runs.get_section_file(name), section)
        return not error


def _capture_error(function: Callable[[], Any]) -> tuple[Any, str | None]:
    """Return the result of `function` and its error as text, since an exception may not pickle."""
    try:
        return function(), None
    except Exception as error:
        return None, str(error) if isinstance(error, StudyError) else traceback.format_exc()
