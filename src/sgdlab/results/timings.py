"""The duration of each run. Durations vary, so they stay in the store and out of the tables."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from sgdlab.execution.store import Store
from sgdlab.results.exported_weights import (
    WEIGHTS_COLUMNS,
    copy_weights,
    identify_weights,
    locate_weights,
)
from sgdlab.results.problem import ProblemResults
from sgdlab.utils.files import write_text

TIMINGS_FILE = "timings.csv"
CELL_COLUMNS = ["problem", "variant", "optimizer"]
TIMING_COLUMNS = [*CELL_COLUMNS, "trial", "seed", "epoch", "seconds", "hardware"]

# The problem, variant and optimizer, then the cache keys of the trials and of the final runs.
CellKeys = tuple[str, str, str, list[str | None], list[str | None]]


def collect_timings(problem_results: Mapping[str, ProblemResults], store: Store) -> pd.DataFrame:
    """Return `look_up_timings` for every run of `problem_results`, which are by name."""
    cell_keys: list[CellKeys] = [
        (
            name,
            *cell,
            [trial.get("key") for trial in record["tuning"]["trials"]],
            [run.get("key") for run in record["runs"]],
        )
        for name, results in problem_results.items()
        for cell, record in results.records.items()
    ]
    return look_up_timings(cell_keys, store)


def look_up_timings(cell_keys: list[CellKeys], store: Store) -> pd.DataFrame:
    """Return TIMING_COLUMNS and the path of kept `weights`, for those of `cell_keys` in `store`.

    A trial has one row. A final run has one for each epoch, with the seconds up to its end.
    """
    rows = [
        [*cell, *row]
        for *cell, trial_keys, run_keys in cell_keys
        for row in _iterate_rows(trial_keys, run_keys, store)
    ]
    return pd.DataFrame(rows, columns=[*TIMING_COLUMNS, "weights"])


def _iterate_rows(
    trial_keys: list[str | None], run_keys: list[str | None], store: Store
) -> Iterator[list[Any]]:
    for trial_index, key in enumerate(trial_keys):
        if key and (entry := store.get(key)):
            yield [trial_index, None, None, entry["seconds"], entry["hardware"], None]
    for seed, key in enumerate(run_keys):
        if key and (entry := store.get(key)):
            weights = str(file.absolute()) if (file := store.find_attachment(key, entry)) else None
            for epoch, seconds in enumerate(entry["laps"]):
                yield [None, seed, epoch, seconds, entry["hardware"], weights]


def export_timings(
    output_directory: Path,
    problem_results: Mapping[str, ProblemResults],
    store: Store,
    include_weights: bool = False,
) -> None:
    """Call `write_timings_file` with the timings that `store` has of `problem_results`."""
    write_timings_file(output_directory, collect_timings(problem_results, store), include_weights)


def write_timings_file(root: Path, timings: pd.DataFrame, include_weights: bool = False) -> None:
    """Write `timings` to TIMINGS_FILE in `root`, and copy kept weights if `include_weights`."""
    if include_weights:
        copy_weights(timings.weights, root)
    table = timings[TIMING_COLUMNS].join(identify_weights(timings.weights))
    write_text(
        root / TIMINGS_FILE, table.to_csv(index=False, float_format="%.7g", lineterminator="\n")
    )


def read_timings_file(root: Path) -> pd.DataFrame:
    """Return the columns of `look_up_timings` from the TIMINGS_FILE in `root`."""
    table = read_data_frame(root / TIMINGS_FILE)
    return table.reindex(columns=TIMING_COLUMNS).assign(weights=locate_weights(table, root))


def read_data_frame(path: Path) -> pd.DataFrame:
    """Return the CSV file `path`. Names stay text: an optimizer may be called none, nan or true."""
    text_columns = dict.fromkeys([*CELL_COLUMNS, *WEIGHTS_COLUMNS], str)
    return pd.read_csv(path, dtype=text_columns, keep_default_na=False, na_values=[""])
