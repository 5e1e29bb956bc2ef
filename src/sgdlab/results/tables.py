"""Writes and reads `results/`, the versioned tables from which everything else is computed.

The files name no Python class and hold no durations, so they outlive refactorings and are equal
byte for byte whenever the runs are. docs/results-api.md documents the format.
"""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, product
from pathlib import Path
from typing import Any, overload

from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.results import table_rows
from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import (
    ComparisonMetadata,
    ExperimentMetadata,
    LinearMetadata,
    ReplayMetadata,
)
from sgdlab.results.problem import ProblemResults
from sgdlab.results.replay import ReplayResults, add_root_loss
from sgdlab.results.typed_csv import read_rows, write_rows
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import read_json, report_write_errors, write_json, write_text

FORMAT_VERSION = 3
RESULTS_DIRECTORY = "results"
INDEX_FILE = f"{RESULTS_DIRECTORY}/index.json"
METADATA_FILE = "metadata.json"

ExperimentResults = ProblemResults | LinearResults | ReplayResults
Records = Mapping[str, Any]

# By the `kind` in METADATA_FILE: the other files, with the leading columns of each CSV file.
_FILES: dict[str, dict[str, tuple[str, ...]]] = {
    "problem": {
        "cells.csv": ("variant", "optimizer", "hyperparameters", "on_the_edge", "tuning_score"),
        "runs.csv": (
            "variant",
            "optimizer",
            "seed",
            "hyperparameters",
            "diverged",
            "device",
            "key",
        ),
        "curves.csv": ("variant", "optimizer", "seed", "epoch"),
        "trials.csv": (
            *("variant", "optimizer", "phase", "seed", "epochs", "hyperparameters"),
            *("score", "dropped", "steps", "key"),
        ),
        "samples.json": (),
    },
    "linreg": {
        "grid_search.csv": ("optimizer", "grid", "distribution", "kappa"),
        "optima.csv": ("optimizer", "distribution", "kappa", "batch_size"),
        "directions.csv": ("optimizer", "distribution", "kappa", "batch_size"),
        "grids.json": (),
        "rate_maps.json": (),
    },
    "replay": {"linreg.csv": ("distribution", "optimizer", "seed", "kappa", "steps")},
}


@overload
def build_results(metadata: ComparisonMetadata, records: Records) -> ProblemResults: ...
@overload
def build_results(metadata: LinearMetadata, records: Records) -> LinearResults: ...
@overload
def build_results(metadata: ReplayMetadata, records: Records) -> ReplayResults: ...
def build_results(metadata: ExperimentMetadata, records: Records) -> ExperimentResults:
    """Return the results of the experiment with `metadata`, in memory.

    `records` holds each optimizer's record. For the replay it is by experiment, then by optimizer.
    """
    if isinstance(metadata, ComparisonMetadata):
        cells = product(metadata.variants, metadata.optimizers)
        return ProblemResults(metadata, {cell: records[cell[1]][cell[0]] for cell in cells})
    if isinstance(metadata, LinearMetadata):
        simulated, exact = (
            {optimizer: records[optimizer][key] for optimizer in metadata.linear_optimizers}
            for key in ("simulated", "exact")
        )
        return LinearResults(metadata, simulated, exact)

    def select_cells(experiment: str) -> dict[tuple[str, str], Any]:
        return {
            (row, optimizer): records[experiment][optimizer][row]
            for row, optimizers in metadata.departures[experiment].items()
            for optimizer in optimizers
        }

    networks = {
        name: ProblemResults(problem, select_cells(name))
        for name, problem in metadata.problems.items()
    }
    if "autoencoder" in networks:
        networks["autoencoder"] = add_root_loss(networks["autoencoder"])
    return ReplayResults(metadata, select_cells("linreg"), networks)


@overload
def export_results(
    root: Path, metadata: ComparisonMetadata, records: Records
) -> ProblemResults: ...
@overload
def export_results(root: Path, metadata: LinearMetadata, records: Records) -> LinearResults: ...
@overload
def export_results(root: Path, metadata: ReplayMetadata, records: Records) -> ReplayResults: ...
def export_results(root: Path, metadata: ExperimentMetadata, records: Records) -> ExperimentResults:
    """Write the tables of `build_results(metadata, records)` under `root`, and read them back.

    The result keeps `metadata.figures_problem`, which the tables omit if it is a user's class.
    """
    write_tables(root, build_results(metadata, records))
    results = read_tables(root, metadata.name)
    if isinstance(results, ProblemResults) and isinstance(metadata, ComparisonMetadata):
        changes = {"figures_problem": metadata.figures_problem}
        return replace(results, metadata=results.metadata.model_copy(update=changes))
    return results


def write_tables(root: Path, results: ExperimentResults) -> None:
    """Replace the tables in `root/results/<experiment>/` by those of `results`."""
    _write_directory(root / RESULTS_DIRECTORY / results.metadata.name, results)


def read_tables(root: Path, name: str) -> ExperimentResults:
    """Return the results in `root/results/<name>/`. Raises a StudyError if they are corrupt."""
    return _read_directory(root / RESULTS_DIRECTORY / name)


def remove_tables(root: Path, name: str) -> None:
    """Delete the tables in `root/results/<name>/`, if there are any. Other files stay."""
    _remove_directory(root / RESULTS_DIRECTORY / name)


def write_index(root: Path, experiment_names: Iterable[str]) -> None:
    """Record which experiments belong to `root`: a removed one's tables stay on disk."""
    if (path := root / INDEX_FILE).exists() and not _read_header(path):
        raise _create_overwrite_error(path)
    write_json(path, {"format_version": FORMAT_VERSION, "experiments": list(experiment_names)})


def list_experiments(root: Path) -> list[str]:
    """Return the experiments in the index of `root` that have tables, and then the replay."""
    if not (index := _read_header(path := root / INDEX_FILE)):
        return []
    with _report_damage(path):
        _require_known_version(index, path)
        _require_file_names(names := [*index["experiments"], ReplayMetadata.name])
    return [name for name in names if (root / RESULTS_DIRECTORY / name / METADATA_FILE).exists()]


def read_all_tables(root: Path) -> dict[str, ExperimentResults]:
    """Return the results of each of `list_experiments(root)`, by name."""
    return {name: read_tables(root, name) for name in list_experiments(root)}


def collect_problem_results(experiments: Iterable[ExperimentResults]) -> dict[str, ProblemResults]:
    """Return the problems in `experiments` by name, and replayed ones as `replay_<name>`."""
    problems = {}
    for results in experiments:
        if isinstance(results, ProblemResults):
            problems[results.metadata.name] = results
        elif isinstance(results, ReplayResults):
            problems |= {f"replay_{name}": network for name, network in results.networks.items()}
    return problems


def _write_directory(directory: Path, results: ExperimentResults) -> None:
    networks: dict[str, ProblemResults] = {}
    if isinstance(results, ProblemResults):
        kind, tables = "problem", table_rows.flatten_problem(results)
        fields = _dump_comparison_metadata(results.metadata)
    elif isinstance(results, LinearResults):
        kind, tables = "linreg", table_rows.flatten_linear(results)
        fields = results.metadata.model_dump(mode="json")
    else:
        kind, tables = "replay", {"linreg.csv": table_rows.flatten_linear_replay(results.linreg)}
        networks = results.networks
        fields = results.metadata.model_dump(mode="json") | {"problems": list(networks)}
    _remove_directory(directory)
    for name in (METADATA_FILE, *tables):
        if (directory / name).exists():
            raise _create_overwrite_error(directory / name)
    # After an interrupt, this marks the files as generated, and keeps them from being read.
    header = {"format_version": FORMAT_VERSION, "kind": kind}
    write_json(directory / METADATA_FILE, header | {"incomplete": True})
    for name, content in tables.items():
        if name.endswith(".json"):
            write_text(directory / name, json.dumps(content, separators=(",", ":")) + "\n")
        else:
            # The trained epochs set the order of the columns: epoch 0 lacks some of them.
            columns = chain(_FILES[kind][name], *(row for row in content if row.get("epoch")))
            write_rows(directory / name, content, columns)
    for name, network in networks.items():
        _write_directory(directory / name, network)
    write_json(directory / METADATA_FILE, header | fields)


def _read_directory(directory: Path) -> ExperimentResults:
    with _report_damage(directory):
        fields = read_json(directory / METADATA_FILE)
        _require_known_version(fields, directory)
        if fields.get("incomplete"):
            raise StudyError(f"writing {directory} was interrupted; run that command again")
        kind, _ = fields.pop("kind"), fields.pop("format_version")
        tables = {
            name: (read_json if name.endswith(".json") else read_rows)(directory / name)
            for name in _FILES[kind]
        }
        results: ExperimentResults
        if kind == "problem":
            results = table_rows.nest_problem(_load_comparison_metadata(fields), tables)
            _require_complete_runs(results)
        elif kind == "linreg":
            results = table_rows.nest_linear(LinearMetadata.model_validate(fields), tables)
        else:
            results = _read_replay(directory, fields, tables["linreg.csv"])
        if results.metadata.name != directory.name:
            raise ValueError(f"they belong to the experiment {results.metadata.name!r}")
        require_valid_names(results)
        return results


def _read_replay(directory: Path, fields: dict[str, Any], rows: list[Any]) -> ReplayResults:
    _require_file_names(fields["problems"])
    networks = collect_problem_results(_read_directory(directory / n) for n in fields["problems"])
    problems = {name: network.metadata for name, network in networks.items()}
    metadata = ReplayMetadata.model_validate(fields | {"problems": problems})
    return ReplayResults(metadata, table_rows.nest_linear_replay(rows), networks)


def _remove_directory(directory: Path) -> None:
    if not (header := _read_header(directory / METADATA_FILE)):
        return
    if header.get("kind") == "replay":
        for name in BUILT_IN_PROBLEMS:
            _remove_directory(directory / name)
    with report_write_errors(directory):
        for name in (*_FILES.get(header.get("kind", ""), ()), METADATA_FILE):
            (directory / name).unlink(missing_ok=True)


def _read_header(path: Path) -> dict[str, Any] | None:
    """Return the content of the JSON file `path`, or None unless sgdlab generated it."""
    try:
        content = read_json(path)
    except (OSError, ValueError):
        return None
    return content if isinstance(content, dict) and "format_version" in content else None


def _dump_comparison_metadata(metadata: ComparisonMetadata) -> dict[str, Any]:
    """Return its fields, with a built-in problem's name in place of an import path."""
    fields = metadata.model_dump(mode="json", exclude={"figures_problem", "figures_code_digest"})
    names = {path: name for name, path in BUILT_IN_PROBLEMS.items()}
    fields["built_in_figures"] = None
    if (spec := metadata.figures_problem) and spec.path in names:
        fields["built_in_figures"] = {"problem": names[spec.path], "args": spec.args}
    elif spec:
        fields["has_user_figures"] = True
    return fields


def _load_comparison_metadata(fields: dict[str, Any]) -> ComparisonMetadata:
    spec = None
    if figures := fields.pop("built_in_figures"):
        spec = ProblemSpec(path=BUILT_IN_PROBLEMS[figures["problem"]], args=figures["args"])
    return ComparisonMetadata.model_validate(fields | {"figures_problem": spec})


def require_valid_names(results: ExperimentResults) -> None:
    """Raise ValueError if a name in `results` that becomes part of a file name could not be one."""
    metadata = results.metadata
    if isinstance(metadata, ComparisonMetadata):
        _require_file_names([metadata.name, metadata.presentation.table, *metadata.variants])
    elif isinstance(metadata, LinearMetadata):
        _require_file_names([*metadata.distributions, *metadata.exact_distributions])
    else:
        _require_file_names([*metadata.problems, *chain(*metadata.departures.values())])


def _require_file_names(names: Iterable[str]) -> None:
    for name in names:
        if not re.fullmatch(r"[^/\\]+", name) or name.startswith("."):
            raise ValueError(f"{name!r} is not a valid name")


def _require_complete_runs(results: ProblemResults) -> None:
    """Raise ValueError if rows are missing, as they are in a truncated file."""
    metadata = results.metadata
    for variant in metadata.variants.keys() - {variant for variant, _ in results.records}:
        raise ValueError(f"cells.csv has no row for {variant}")
    for (variant, optimizer), record in results.records.items():
        if len(record["runs"]) != (metadata.seeds if record["tuning"]["chosen"] else 0):
            raise ValueError(f"runs.csv has {len(record['runs'])} runs of {optimizer} in {variant}")
        for run in record["runs"]:
            if not run["diverged"] and len(run["curve"]) != metadata.variants[variant].epochs + 1:
                raise ValueError(f"curves.csv has an incomplete run of {optimizer} in {variant}")


def _require_known_version(header: dict[str, Any], path: Path) -> None:
    if (version := header["format_version"]) != FORMAT_VERSION:
        raise StudyError(
            f"{path} has format_version {version}, and this release of sgdlab reads "
            f"{FORMAT_VERSION}; install a newer release"
        )


@contextmanager
def _report_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, csv.Error) as error:
        raise StudyError(
            f"the results tables in {path} are corrupt: {type(error).__name__}: {error}"
        ) from None


def _create_overwrite_error(path: Path) -> StudyError:
    return StudyError(
        f"{path} would be overwritten, and it is corrupt or not generated by sgdlab. "
        "Move or delete it, and run again."
    )
