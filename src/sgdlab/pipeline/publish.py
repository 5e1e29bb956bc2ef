"""Copies a finished study's results, with their provenance, to `docs/results/<profile>/`."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from sgdlab.api.signatures import find_signature_keys
from sgdlab.core.tasks import Job
from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.executor import find_git_commit
from sgdlab.execution.store import Store
from sgdlab.pipeline.job_files import read_training_jobs
from sgdlab.pipeline.layout import OUTPUT_DIRECTORIES, RUNS
from sgdlab.pipeline.params_file import PARAMS_FILE, read_yaml
from sgdlab.pipeline.planning import are_job_files_current
from sgdlab.pipeline.results_lock import exclude_sgdlab_commands
from sgdlab.pipeline.scaffold import run_git
from sgdlab.results.problem import ProblemResults
from sgdlab.results.tables import collect_problem_results, read_all_tables
from sgdlab.results.timings import export_timings
from sgdlab.utils.code_digests import PACKAGE_DIRECTORY, USER_CODE_DIRECTORIES, compute_code_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import write_json

ARCHIVE_FILE = "runs.zip"
PROVENANCE_FILE = "provenance.json"


def publish_results(parent_directory: Path) -> Path:
    """Publish the study in the working directory, and return `parent_directory/<profile>`.

    That directory's earlier results are replaced.
    """
    with exclude_sgdlab_commands():
        _require_up_to_date()
        output_directory: Path = parent_directory / read_yaml(PARAMS_FILE)["profile"]
        _copy_results(output_directory)
        export_run_details(output_directory, read_training_jobs(RUNS))
        return output_directory


def export_run_details(
    output_directory: Path, jobs: Iterable[Job | None], include_weights: bool = False
) -> None:
    """Write the provenance, store entries and timings of the `jobs` behind `output_directory`.

    With `include_weights`, kept weights are copied too.
    """
    problem_results = collect_problem_results(read_all_tables(output_directory).values())
    write_provenance(output_directory, problem_results, jobs)
    export_timings(output_directory, problem_results, Store.for_study(), include_weights)


def write_provenance(
    output_directory: Path,
    problem_results: Mapping[str, ProblemResults],
    jobs: Iterable[Job | None],
) -> None:
    """Write PROVENANCE_FILE and ARCHIVE_FILE for `jobs`, and the data of `problem_results`.

    Without git or a repository there is no commit, and only the digest identifies the code.
    """
    store, planned_jobs = Store.for_study(), [job for job in jobs if job]
    dry_run = DryRunExecutor(store).visit(planned_jobs)
    code_paths = ["src/sgdlab", "stages", *map(str, USER_CODE_DIRECTORIES), "dvc.yaml"]
    commit = find_git_commit(Path())
    status = run_git(".", "status", "--short", *code_paths) if commit else ""
    entries = dry_run.entries.values()
    provenance = {
        "commit": commit,
        "uncommitted_code": re.findall(r"\S+$", status, re.MULTILINE),
        "computing_code": compute_code_digest(
            PACKAGE_DIRECTORY.rglob("*.py"), numerical_only=False
        ),
        # From the runs themselves: another machine or environment may have computed them.
        "versions": summarize_values(entry["versions"] for entry in entries),
        "hardware": summarize_values(entry["machine"] for entry in entries),
        "runs_not_in_the_store": dry_run.pending.task_count,
        "data": {name: describe_data(results) for name, results in problem_results.items()},
    }
    write_json(output_directory / PROVENANCE_FILE, provenance)
    keys = {*dry_run.entries, *dry_run.data_job_digests, *find_signature_keys(planned_jobs, store)}
    store.export_entries(keys, output_directory / ARCHIVE_FILE)


def summarize_values(rows: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Return each key of `rows` with its one value, or with its values joined by "; "."""
    summary = {}
    for name, column in pd.DataFrame(list(rows), dtype=object).items():
        values = set(column.dropna())
        joined = "; ".join(sorted(map(str, values)))
        summary[str(name)] = joined if len(values) > 1 else min(values, default=None)
    return summary


def describe_data(results: ProblemResults) -> dict[str, Any]:
    """Return the name, split sizes and checksum of the data of `results`."""
    record, name = next(iter(results.records.values())), results.metadata.presentation.data
    return {"name": name, "images": record["images"], "sha256": record.get("data_sha256")}


def _require_up_to_date() -> None:
    status = subprocess.run(
        [sys.executable, "-m", "dvc", "status", "--json"], capture_output=True, text=True
    )
    if status.returncode:
        raise StudyError(f"this is not the root of a study: {status.stderr.strip()}")
    if stale_stages := json.loads(status.stdout):
        stage = next(iter(stale_stages))
        raise StudyError(f"the stage {stage} is out of date; run `dvc repro` first")
    if not are_job_files_current(RUNS):
        raise StudyError(
            "an installed package or a file outside the study has changed; run "
            "`dvc repro -f -s plan && dvc repro` first"
        )


def _copy_results(output_directory: Path) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    # Everything is copied before anything is replaced. Other files in the directory stay.
    with tempfile.TemporaryDirectory(dir=output_directory) as staging:
        for name in OUTPUT_DIRECTORIES:
            shutil.copytree(name, Path(staging, name))
        for name in OUTPUT_DIRECTORIES:
            shutil.rmtree(output_directory / name, ignore_errors=True)
            Path(staging, name).rename(output_directory / name)
    shutil.copyfile(PARAMS_FILE, output_directory / PARAMS_FILE)
