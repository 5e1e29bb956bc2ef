"""Loads and plans the study in the working directory, and writes its job files."""

import os
import shlex
import shutil
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from sgdlab.api.inputs import link_from_workspace
from sgdlab.api.timings import record_timings
from sgdlab.core.tasks import Computation
from sgdlab.execution.store import Store
from sgdlab.pipeline.job_files import ReportJob, serialize_job, serialize_jobs
from sgdlab.pipeline.layout import KEEP_FILE, RUNS, RunsDirectory
from sgdlab.pipeline.params_file import (
    PARAMS_FILE,
    apply_override,
    find_collection_alias_line,
    read_yaml,
)
from sgdlab.pipeline.plan import StudyPlan, plan_study
from sgdlab.pipeline.workspace import exclude_from_git, list_missing_user_files
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.utils.errors import StudyError, format_choices
from sgdlab.utils.files import read_json, write_json, write_text


class LoadedStudy(NamedTuple):
    """The content of params.yaml after any overrides, and its plan."""

    params: Any
    plan: StudyPlan


def load_study(overrides: Iterable[str] = ()) -> LoadedStudy:
    """Read params.yaml, apply the `-S` arguments `overrides`, and return it with its plan."""
    params = read_yaml(PARAMS_FILE)
    for override in overrides:
        apply_override(params, override)
    _prepare_image_directory(params)
    try:
        plan = plan_study(params)
    except StudyError as error:
        message = f"in {PARAMS_FILE}, {error}"
        if missing_files := shlex.join(map(str, list_missing_user_files())):
            message += (
                f"\nA queued or --temp experiment has only what git tracks: git add {missing_files}"
            )
        raise StudyError(message) from None
    record_timings(plan.timings, Store.for_study())
    return LoadedStudy(params, plan)


def _prepare_image_directory(params: Any) -> None:
    with suppress(KeyError, TypeError):  # plan_study reports a missing or invalid key
        directory = Path(params["images"]["folder"])
        link_from_workspace(directory)
        if "DVC_STAGE" in os.environ:
            exclude_from_git(directory)


def select_computations(plan: StudyPlan, names: Sequence[str]) -> dict[str, list[Computation]]:
    """Return the training jobs of each of `names`: an experiment, or "replay" for all replays.

    If `names` is empty, all are selected. A name without any job raises a StudyError.
    """
    experiments = plan.experiments.values()
    computations = {e.name: list(filter(None, e.jobs.values())) for e in experiments}
    computations["replay"] = [job for e in experiments for job in e.replay_jobs.values()]
    allowed_names = [name for name, jobs in computations.items() if jobs]
    for name in names:
        if name not in allowed_names:
            choices = format_choices(name, allowed_names)
            raise StudyError(f"{name} is not among the `experiments` that run; {choices}")
    return {name: computations[name] for name in names or computations}


def _serialize_job_files(study: LoadedStudy, runs: RunsDirectory) -> dict[Path, Any]:
    """Return the content of each job file in `runs`."""
    plan, get_file = study.plan, runs.get_job_file
    contents: dict[Path, Any] = {}
    for name, experiment in plan.experiments.items():
        contents[get_file("subsample", name)] = serialize_jobs(experiment.data_jobs, "subsample")
        for optimizer, job in experiment.jobs.items():
            contents[get_file("train", name, optimizer)] = serialize_job(job, "tune", "train")
        contents[get_file("replay", name)] = serialize_jobs(experiment.replay_jobs, "replay")
        contents[get_file("plot", name)] = serialize_job(experiment.metadata, "plot")
    linreg = plan.experiments.get("linreg")
    problems = [*BUILT_IN_PROBLEMS, *study.params.get("problems", ())]
    report = ReportJob(inactive_problems=[n for n in problems if n not in plan.experiments])
    return contents | {
        get_file("fit_slopes"): serialize_job(linreg.metadata if linreg else None, "fit_slopes"),
        get_file("plot_replay"): serialize_job(plan.replay, "plot_replay"),
        get_file("report"): serialize_job(report, "report"),
    }


def write_job_files(study: LoadedStudy, runs: RunsDirectory) -> None:
    """Replace the job files in `runs` with those of `study`."""
    contents = _serialize_job_files(study, runs)
    shutil.rmtree(runs.jobs_directory, ignore_errors=True)
    for file, content in contents.items():
        write_json(file, content)
    # This uncached, ignored output makes DVC run `plan` in every new copy of the study, and keeps
    # it from restoring an earlier plan from its run cache.
    write_text(runs.path / "planned", "The job files are in jobs/.\n")


def are_job_files_current(runs: RunsDirectory) -> bool:
    """Return whether planning again would write the same job files to `runs`.

    DVC cannot tell: it sees no installed package, and no file outside the study.
    """
    contents = _serialize_job_files(load_study(), runs)
    return all(file.exists() and read_json(file) == content for file, content in contents.items())


def plan_pipeline() -> None:
    """Write the outputs of the `plan` stage."""
    from sgdlab.results.tables import RESULTS_DIRECTORY, write_index  # imports pandas

    if "DVC_EXP_BASELINE_REV" in os.environ and (line := find_collection_alias_line(PARAMS_FILE)):
        raise StudyError(
            f"line {line} of {PARAMS_FILE} repeats a mapping or list by a YAML alias. "
            "`dvc exp run -S` loses a change to one, or applies it to both keys. Replace the "
            "alias with a copy, or use `dvc repro`."
        )
    study = load_study()
    write_job_files(study, RUNS)
    write_index(Path(), list(study.plan.experiments))
    if "linreg" not in study.plan.experiments:  # DVC requires the dependency of `fit_slopes`
        write_text(Path(RESULTS_DIRECTORY, "linreg", KEEP_FILE), "\n")
