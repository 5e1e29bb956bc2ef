"""The results of all problems as pandas DataFrames: `Results` and `load_results`."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from sgdlab.execution.store import Store
from sgdlab.results import legacy
from sgdlab.results.comparison import (
    GAIN_COLUMNS,
    RANKING_COLUMNS,
    build_gain_table,
    build_ranking_table,
)
from sgdlab.results.metadata import LinearMetadata, ReplayMetadata
from sgdlab.results.problem import ProblemResults, get_library_versions
from sgdlab.results.tables import INDEX_FILE, collect_problem_results, list_experiments, read_tables
from sgdlab.results.targets import CROSSING_COLUMNS, build_crossing_table, get_target
from sgdlab.results.text import DIVERGED, PRUNED, get_trial_outcome
from sgdlab.results.timings import CELL_COLUMNS, TIMINGS_FILE, collect_timings, read_timings_file
from sgdlab.utils.errors import StudyError

RUN_COLUMNS = [*CELL_COLUMNS, "seed"]
_PROVENANCE_COLUMNS = ["hardware", "commit", "versions"]
_SCHEDULED_COLUMNS = ["lr", "momentum"]

Frames = Mapping[str, pd.DataFrame]  # the tables of one problem, by name


@dataclass(frozen=True)
class Results:
    """Tables that start with problem, variant and optimizer. docs/results-api.md has the rest."""

    curves: pd.DataFrame  # a row for each epoch of each final run
    runs: pd.DataFrame  # a row for each final run, at its last epoch
    trials: pd.DataFrame  # a row for each tuning trial
    ranking: pd.DataFrame  # a row for each variant and optimizer, best first
    gains: pd.DataFrame  # a row for each batch size and optimizer but the reference


def load_results(directory: str | Path = ".") -> Results:
    """Return the results in `directory`: a study, or the output of any command or release."""
    root = Path(directory).expanduser()
    has_timings_file = (root / TIMINGS_FILE).exists()
    if names := list_experiments(root):
        names = [name for name in names if name not in (LinearMetadata.name, ReplayMetadata.name)]
        problems = collect_problem_results(read_tables(root, name) for name in names)
        if not has_timings_file:
            return create_results(problems.values(), Store.for_study(root))
        frames = {name: _build_frames(results) for name, results in problems.items()}
    elif legacy.is_legacy_directory(root):
        names = legacy.list_legacy_problems(root)
        frames = {name: legacy.read_legacy_frames(root, name) for name in names}
    else:
        raise create_no_results_error(root)
    timings = read_timings_file(root) if has_timings_file else legacy.collect_legacy_timings(root)
    return _assemble_results(frames, timings)


def create_results(problem_results: Iterable[ProblemResults], store: Store) -> Results:
    """Return the DataFrames of `problem_results`, with the seconds and weights in `store`."""
    problems = collect_problem_results(problem_results)
    frames = {name: _build_frames(results) for name, results in problems.items()}
    return _assemble_results(frames, collect_timings(problems, store))


def create_no_results_error(root: Path) -> StudyError:
    """Return the error for a directory `root` that holds results of no format."""
    return StudyError(
        f"{root} holds no results: it has neither tables that {INDEX_FILE} lists, nor the "
        "params.yaml and metrics/ of an earlier release"
    )


def _build_frames(results: ProblemResults) -> Frames:
    """Return the tables that `legacy.read_legacy_frames` reads, and the runs' provenance."""
    cells, runs, trials = [], [], []
    for (variant, optimizer), record in results.records.items():
        index = {"variant": variant, "optimizer": optimizer}
        cells.append(index | {"settings": record["tuning"]["chosen"]})
        runs += [index | {"seed": i} | _get_provenance(run) for i, run in enumerate(record["runs"])]
        trials += [
            index
            | {key: trial[key] for key in ("phase", "seed", "epochs", "settings", "steps")}
            | {"score": get_trial_outcome(trial)}
            | _get_provenance(trial)
            for trial in record["tuning"]["trials"]
        ]
    ranking = build_ranking_table(results)
    ranking["mixed_versions"] = [text or np.nan for text in ranking.mixed_versions]
    number_columns = ["low", "high", "difference", "difference_low", "difference_high"]
    return {
        "cells": pd.DataFrame(cells),
        "provenance": pd.DataFrame(runs),
        "curves": results.curves(*results.metadata.presentation.curves),
        "crossings": build_crossing_table(results, get_target(results)).astype({"target": float}),
        "trials": pd.DataFrame(trials, columns=None if trials else ["phase", "seed", "epochs"]),
        "ranking": ranking.astype(dict.fromkeys(number_columns, float)),
        "gains": build_gain_table(results),
    }


def _get_provenance(run: dict[str, Any]) -> dict[str, Any]:
    """Return _PROVENANCE_COLUMNS of a final run or trial, as text."""
    versions = ", ".join(f"{name} {version}" for name, version in get_library_versions(run).items())
    values = (run.get("provenance") or {}) | {"versions": versions}
    return {column: values.get(column) or np.nan for column in _PROVENANCE_COLUMNS}


def _assemble_results(frames_by_problem: Mapping[str, Frames], timings: pd.DataFrame) -> Results:
    def concatenate(table_name: str, *columns: str) -> pd.DataFrame:
        frames = [
            frames[table_name].assign(problem=problem)
            for problem, frames in frames_by_problem.items()
            if table_name in frames
        ]
        names = [*CELL_COLUMNS, *columns, *(name for frame in frames for name in frame)]
        frames = [frame for frame in frames if len(frame)]  # an empty one has no column types
        table = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()
        table = table.reindex(columns=list(dict.fromkeys(names)))
        return table.astype(dict.fromkeys(CELL_COLUMNS, str))

    selected = concatenate("cells", "settings")[[*CELL_COLUMNS, "settings"]]
    curves = concatenate("curves", "seed", "epoch", "steps")
    curves = _join(curves, timings.drop(columns="trial"), [*RUN_COLUMNS, "epoch"])

    # A schedule's last learning rate is not a hyperparameter of the run.
    runs = curves.drop_duplicates(RUN_COLUMNS, keep="last")
    runs = runs.drop(columns=_SCHEDULED_COLUMNS, errors="ignore")
    crossings = concatenate("crossings", *CROSSING_COLUMNS)
    runs = _join(runs, _compute_time_to_target(crossings, timings), RUN_COLUMNS)
    provenance = concatenate("provenance", "seed", *_PROVENANCE_COLUMNS)
    runs = _join(runs, provenance.rename(columns={"hardware": "recorded_hardware"}), RUN_COLUMNS)
    # Formats 1 and 2 name the hardware in their timings only.
    recorded_hardware = runs.pop("recorded_hardware")
    runs["hardware"] = list(recorded_hardware.astype(object).fillna(runs.hardware))

    trials = concatenate("trials", "settings", "score", "steps")
    trials.insert(len(CELL_COLUMNS), "trial", trials.groupby(CELL_COLUMNS).cumcount())
    trials = _join(trials, timings[[*CELL_COLUMNS, "trial", "seconds"]], [*CELL_COLUMNS, "trial"])
    trials = trials.reindex(columns=list(dict.fromkeys([*trials, *_PROVENANCE_COLUMNS])))
    trials = _split_diverged(trials.assign(dropped=trials.score == PRUNED), "score")

    ranking = _split_diverged(concatenate("ranking", *RANKING_COLUMNS), "mean")
    curves = curves.drop(columns=["hardware", "weights"])
    return Results(
        curves=_expand_hyperparameters(_join(curves, selected, CELL_COLUMNS)),
        runs=_expand_hyperparameters(_join(runs, selected, CELL_COLUMNS)),
        trials=_expand_hyperparameters(trials),
        ranking=_expand_hyperparameters(_join(ranking, selected, CELL_COLUMNS)),
        gains=concatenate("gains", *GAIN_COLUMNS),
    )


def _compute_time_to_target(crossings: pd.DataFrame, timings: pd.DataFrame) -> pd.DataFrame:
    """Return each run's target, and its steps and seconds when it reached that."""
    timings_by_run = dict(list(timings.dropna(subset="seed").groupby(RUN_COLUMNS)))
    seconds = [
        np.interp(epochs, rows.epoch, rows.seconds)
        if (rows := timings_by_run.get(tuple(run))) is not None
        else np.nan
        for *run, epochs in crossings[[*RUN_COLUMNS, "epochs"]].itertuples(index=False)
    ]
    return crossings[[*RUN_COLUMNS, "target_metric", "target"]].assign(
        steps_to_target=crossings.steps, seconds_to_target=pd.Series(seconds, dtype=float)
    )


def _join(left: pd.DataFrame, right: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return left.merge(right.dropna(subset=keys).astype(left.dtypes[keys]), how="left", on=keys)


def _split_diverged(frame: pd.DataFrame, column: str) -> pd.DataFrame:
    """Return `frame` with a numeric `column`, and a flag where that column said DIVERGED."""
    diverged = frame[column].astype(str) == DIVERGED
    return frame.assign(**{column: pd.to_numeric(frame[column], "coerce")}, diverged=diverged)


def _expand_hyperparameters(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with a column for each key of the dicts in `settings`, in place of that."""
    rows = [value if isinstance(value, dict) else {} for value in frame.settings]
    frame = frame.drop(columns="settings")
    for name, values in pd.DataFrame(rows, index=frame.index).items():
        if name in _SCHEDULED_COLUMNS and name in frame:  # that epoch's, where a schedule set it
            frame[name] = frame[name].fillna(values)
        else:
            frame[f"{name}_setting" if name in frame else name] = values
    return frame
