"""Writes results/, metrics/, plots/ and report/: the stages after training.

Each function takes the directory `root` that holds those four. The tables in results/ are written
first, and everything else is computed from them. A returned section lists an experiment's tables
and figures for the report, or is None if there are none.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from sgdlab.pipeline.job_files import ReportJob
from sgdlab.pipeline.layout import KEEP_FILE, RunsDirectory
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.report.generated_files import list_data_files, remove_generated_files
from sgdlab.report.page import print_headlines
from sgdlab.report.sections import Section
from sgdlab.report.summaries import summarize_linear, summarize_problem
from sgdlab.reproduction.report import write_report
from sgdlab.reproduction.summary import summarize_replay
from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import ComparisonMetadata, LinearMetadata, ReplayMetadata
from sgdlab.results.tables import (
    RESULTS_DIRECTORY,
    export_results,
    read_all_tables,
    read_tables,
    remove_tables,
)
from sgdlab.utils.files import read_json, report_write_errors, write_json, write_text

# DVC requires every output that the matrix of `plot` declares, also for linreg.
_LINREG_NOTES = (Path("metrics/linreg/README.md"), Path("plots/linreg/README.md"))


def plot_experiment(
    metadata: ComparisonMetadata | LinearMetadata, records: Mapping[str, Any], root: Path
) -> Section | None:
    """Write the outputs of the experiment with `metadata`, from each optimizer's run record.

    For linreg those are only its tables and metrics/linreg.json: `fit_slopes` writes the others.
    """
    if isinstance(metadata, ComparisonMetadata):
        return summarize_problem(export_results(root, metadata, records), root)
    results = export_results(root, metadata, records)
    (root / RESULTS_DIRECTORY / metadata.name / KEEP_FILE).unlink(missing_ok=True)
    write_json(root / "metrics" / "linreg.json", results.get_headlines("sources"))
    for path in _LINREG_NOTES:
        write_text(root / path, "Linear regression's files are in [../linear](../linear).\n")
    return None


def fit_slopes(metadata: LinearMetadata | None, root: Path) -> Section | None:
    """Write linear regression's slopes, tables and figures, from results/linreg/.

    `metadata` is None if linreg does not run. Placeholders then replace all of its outputs.
    """
    if metadata:
        results = read_tables(root, metadata.name)
        assert isinstance(results, LinearResults)
        return summarize_linear(results, root)
    for path in _LINREG_NOTES:
        (root / path).unlink(missing_ok=True)
    for name in ("linreg", "linear"):
        _remove_outputs(root, name)
    for directory in (root / RESULTS_DIRECTORY / "linreg", root / "metrics" / "linear"):
        write_text(directory / KEEP_FILE, "\n")
    for name in ("linreg_wide", "exact"):
        write_json(root / "metrics" / f"{name}.json", {})
    _write_empty_plot_data(root, "linear")
    return None


def list_replayed_experiments(metadata: ReplayMetadata) -> list[str]:
    """Return the names of the experiments that have a run in the replay with `metadata`."""
    return [name for name, cells in metadata.departures.items() if cells]


def plot_replay(metadata: ReplayMetadata, records: Mapping[str, Any], root: Path) -> Section | None:
    """Write the replay's outputs, from its run `records` by experiment and then by optimizer."""
    return summarize_replay(export_results(root, metadata, records), root)


def write_study_report(job: ReportJob, runs: RunsDirectory, root: Path) -> None:
    """Write report/ from the sections in `runs`, and print the headline results.

    The outputs of `job.inactive_problems` are removed first, since no stage updates them.
    """
    for name in job.inactive_problems:
        _remove_outputs(root, name)
        if name in BUILT_IN_PROBLEMS:
            _write_empty_plot_data(root, name)
    experiments = read_all_tables(root)
    write_report(experiments, _read_sections(experiments, runs), root)


def print_section_headlines(names: Iterable[str], runs: RunsDirectory) -> None:
    """Print the headline results of the experiments `names`, from their sections in `runs`."""
    print_headlines(_read_sections(names, runs))


def _read_sections(names: Iterable[str], runs: RunsDirectory) -> list[Section]:
    files = (runs.get_section_file("linear" if name == "linreg" else name) for name in names)
    return list(filter(None, map(read_json, files)))


def _remove_outputs(root: Path, name: str) -> None:
    """Remove the generated files of the experiment `name`, and directories that become empty."""
    metrics, plots = root / "metrics" / name, root / "plots" / name
    remove_tables(root, name)
    with report_write_errors(root):
        metrics.with_suffix(".json").unlink(missing_ok=True)
        if metrics.is_dir() or plots.is_dir():
            for directory in (metrics, plots):
                directory.mkdir(parents=True, exist_ok=True)
            remove_generated_files(metrics, plots)
    for directory in (root / RESULTS_DIRECTORY / name, metrics, plots):
        with suppress(OSError):  # it is absent, or holds a user's files
            directory.rmdir()


def _write_empty_plot_data(root: Path, name: str) -> None:
    """`dvc plots` reports a missing data file as an error, but skips one without rows."""
    for path in list_data_files(root / "plots" / name):
        write_text(path, "optimizer\n")
