"""Converts nested run records to the rows of the results tables, and back without loss.

docs/results-api.md documents the columns. A key that is not named here becomes a column as it is.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import ComparisonMetadata, LinearMetadata
from sgdlab.results.problem import Cell, ProblemResults
from sgdlab.results.typed_csv import Row

Tables = dict[str, Any]  # by file name: the rows of a CSV file, or the content of a JSON file

_CELL_COLUMNS = ("variant", "optimizer")
_VERSION_PREFIX = "version_"
# From a key of the records to its column.
_RUN_NAMES = {"settings": "hyperparameters"}
_RECORD_NAMES = {"images": "split_sizes"}
_TUNING_NAMES = {"chosen": "hyperparameters", "edges": "on_the_edge", "score": "tuning_score"}
# One number for each grid point. No figure uses them, and they would be most of the tables' size.
_OMITTED_GRID_KEYS = ("tuning_log_loss", "tuning_converged")


def _rename_keys(row: Row, names: Mapping[str, str], omitted_keys: Iterable[str] = ()) -> Row:
    return {names.get(key, key): value for key, value in row.items() if key not in omitted_keys}


def _restore_keys(row: Row, names: Mapping[str, str], omitted_keys: Iterable[str] = ()) -> Row:
    return _rename_keys(row, {column: key for key, column in names.items()}, omitted_keys)


def _flatten_run(run: dict[str, Any]) -> Row:
    """Return the row of a final run or trial."""
    row = _rename_keys(run, _RUN_NAMES, ("curve", "samples", "provenance"))
    if provenance := run.get("provenance"):
        row |= {"commit": provenance["commit"], "hardware": provenance["hardware"]}
        row |= {_VERSION_PREFIX + name: v for name, v in (provenance["versions"] or {}).items()}
    return row


def _nest_run(row: Row, index_columns: Iterable[str]) -> dict[str, Any]:
    """Invert `_flatten_run`, and drop `index_columns`."""
    version_columns = [column for column in row if column.startswith(_VERSION_PREFIX)]
    run = _restore_keys(row, _RUN_NAMES, (*index_columns, "commit", "hardware", *version_columns))
    if "commit" in row:
        versions = {column.removeprefix(_VERSION_PREFIX): row[column] for column in version_columns}
        run["provenance"] = {
            "commit": row["commit"],
            "versions": versions,
            "hardware": row["hardware"],
        }
    return run


def flatten_problem(results: ProblemResults) -> Tables:
    """Return the tables of `results`."""
    cells, runs, curves, trials, samples = [], [], [], [], []
    for cell, record in results.records.items():
        index: Row = dict(zip(_CELL_COLUMNS, cell, strict=True))
        tuning = _rename_keys(record["tuning"], _TUNING_NAMES, ["trials"])
        cells.append(index | tuning | _rename_keys(record, _RECORD_NAMES, ("tuning", "runs")))
        trials += [index | _flatten_run(trial) for trial in record["tuning"]["trials"]]
        for seed, run in enumerate(record["runs"]):
            run_index = index | {"seed": seed}
            runs.append(run_index | _flatten_run(run))
            curves += [run_index | row for row in run["curve"]]
            if "samples" in run:
                samples.append(run_index | {"samples": run["samples"]})
    return {
        "cells.csv": cells,
        "runs.csv": runs,
        "curves.csv": curves,
        "trials.csv": trials,
        "samples.json": samples,
    }


def nest_problem(metadata: ComparisonMetadata, tables: Tables) -> ProblemResults:
    """Return the results with `metadata` from which `flatten_problem` made `tables`."""
    records: dict[Cell, Any] = {}
    for row in tables["cells.csv"]:
        tuning = {key: row[column] for key, column in _TUNING_NAMES.items() if column in row}
        record = _restore_keys(row, _RECORD_NAMES, (*_CELL_COLUMNS, *_TUNING_NAMES.values()))
        record |= {"tuning": tuning | {"trials": []}, "runs": []}
        records[row["variant"], row["optimizer"]] = record

    def get_record(row: Row) -> Any:
        return records[row["variant"], row["optimizer"]]

    run_columns = (*_CELL_COLUMNS, "seed")
    for row in tables["trials.csv"]:
        get_record(row)["tuning"]["trials"].append(_nest_run(row, _CELL_COLUMNS))
    for row in tables["runs.csv"]:
        get_record(row)["runs"].append(_nest_run(row, run_columns) | {"curve": []})
    for row in tables["curves.csv"]:
        get_record(row)["runs"][row["seed"]]["curve"].append(_rename_keys(row, {}, run_columns))
    for row in tables["samples.json"]:
        get_record(row)["runs"][row["seed"]]["samples"] = row["samples"]
    return ProblemResults(metadata, records)


def flatten_linear(results: LinearResults) -> Tables:
    """Return the tables of `results`, without the score of each grid point."""
    optimizers = results.metadata.linear_optimizers

    def flatten_rows(records: dict[str, Any], key: str) -> list[Row]:
        return [
            {"optimizer": optimizer} | _rename_keys(row, _RUN_NAMES, _OMITTED_GRID_KEYS)
            for optimizer in optimizers
            for row in records[optimizer].get(key, [])
        ]

    return {
        "grid_search.csv": flatten_rows(results.simulated, "cells"),
        "optima.csv": flatten_rows(results.exact, "optima"),
        "directions.csv": flatten_rows(results.exact, "directions"),
        "grids.json": {name: results.simulated[name]["grids"] for name in optimizers},
        "rate_maps.json": {name: results.exact[name]["maps"] for name in optimizers},
    }


def nest_linear(metadata: LinearMetadata, tables: Tables) -> LinearResults:
    """Return the results with `metadata` from which `flatten_linear` made `tables`."""

    def select_rows(file_name: str, optimizer: str) -> list[Row]:
        rows = (row for row in tables[file_name] if row["optimizer"] == optimizer)
        return [_restore_keys(row, _RUN_NAMES, ["optimizer"]) for row in rows]

    simulated, exact = {}, {}
    for name in metadata.linear_optimizers:
        simulated[name] = {
            "grids": tables["grids.json"][name],
            "cells": select_rows("grid_search.csv", name),
        }
        exact[name] = {
            "optima": select_rows("optima.csv", name),
            "directions": select_rows("directions.csv", name),
            "maps": tables["rate_maps.json"][name],
        }
    return LinearResults(metadata, simulated, exact)


def flatten_linear_replay(records: dict[tuple[str, str], Any]) -> list[Row]:
    """Return a row for each seed and κ of `records`, which are by distribution and optimizer."""
    return [
        {"distribution": distribution, "optimizer": optimizer} | row
        for (distribution, optimizer), rows in records.items()
        for row in rows
    ]


def nest_linear_replay(rows: Iterable[Row]) -> dict[tuple[str, str], Any]:
    """Return the records from which `flatten_linear_replay` made `rows`."""
    records: dict[tuple[str, str], Any] = {}
    for row in rows:
        values = _rename_keys(row, {}, ("distribution", "optimizer"))
        records.setdefault((row["distribution"], row["optimizer"]), []).append(values)
    return records
