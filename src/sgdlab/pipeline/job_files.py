"""Job files, through which `plan` passes its parameters to each later stage.

A file holds one job, null, or a mapping of jobs. Each job has a digest of the stage's code.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sgdlab.core.tasks import Job, load_job
from sgdlab.pipeline.layout import RunsDirectory
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import read_json


class ReportJob(Job):
    """The job of the `report` stage."""

    inactive_problems: list[str]  # defined in params.yaml, but not listed in `experiments`


def serialize_job(job: Job | None, *stages: str) -> dict[str, Any] | None:
    """Return `job` as JSON, with a digest that also covers the scripts of `stages`."""
    modules = [f"stages.{stage}" for stage in stages]
    return job.to_json(*modules) | {"stages": list(stages)} if job else None


def serialize_jobs(jobs: Mapping[str, Job], *stages: str) -> dict[str, Any]:
    """Return `serialize_job` of each of `jobs` for `stages`, under the same keys."""
    return {name: serialize_job(job, *stages) for name, job in jobs.items()}


def read_job(file: Path) -> Any:
    """Return the job in `file`, or None. Raise a StudyError if its stage's code has changed."""
    return _load_current_job(_read_job_file(file))


def read_jobs(file: Path) -> dict[str, Any]:
    """Return the jobs in `file` by name. Raise a StudyError if their stage's code has changed."""
    return {name: _load_current_job(stored) for name, stored in _read_job_file(file).items()}


def read_training_jobs(runs: RunsDirectory) -> list[Any]:
    """Return every job in `runs` that subsamples, tunes, trains or replays."""
    stored_jobs = [read_json(file) for file in sorted(runs.jobs_directory.glob("train/*/*.json"))]
    for stage in ("subsample", "replay"):
        for file in sorted(runs.jobs_directory.glob(f"{stage}/*.json")):
            stored_jobs += read_json(file).values()
    return [load_job(stored) for stored in stored_jobs if stored]


def _read_job_file(file: Path) -> Any:
    if not file.exists():
        raise StudyError(f"the job file {file} does not exist; `dvc repro plan` writes job files")
    return read_json(file)


def _load_current_job(stored: dict[str, Any] | None) -> Any:
    if stored is None:
        return None
    job = load_job(stored)
    if (serialize_job(job, *stored["stages"]) or {})["code"] != stored["code"]:
        raise StudyError("the code has changed since the study was planned; run `dvc repro` again")
    return job
