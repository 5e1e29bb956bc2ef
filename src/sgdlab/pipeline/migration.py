"""Converts a results directory of format 1 (release 0.1.0) or 2 to today's results."""

import csv
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from sgdlab.pipeline.legacy_directory import LegacyDirectory, are_headlines_close
from sgdlab.pipeline.legacy_linear import RATES_FILE, recover_linear, recover_linear_replay
from sgdlab.pipeline.legacy_metadata import LegacyProblem
from sgdlab.pipeline.legacy_records import flag_unlearned_replays, recover_problem
from sgdlab.results.legacy import list_legacy_problems
from sgdlab.results.metadata import LinearMetadata, ReplayMetadata
from sgdlab.results.problem import ProblemResults
from sgdlab.results.replay import ReplayResults, add_root_loss
from sgdlab.results.tables import ExperimentResults, require_valid_names
from sgdlab.utils.errors import StudyError

_REPLAY_TABLES = {"autoencoder": "table2", "resnet": "table3"}
_CONTENT_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    csv.Error,
    zipfile.BadZipFile,
)


class DirectoryContent(NamedTuple):
    """What a results directory of any format holds."""

    experiments: dict[str, ExperimentResults]
    timings: pd.DataFrame
    limitations: list[str]  # a phrase for each thing that a rebuilt report will lack


def migrate_directory(root: Path) -> DirectoryContent:
    """Return the content of the directory `root` of format 1 or 2. Nothing is written."""
    try:
        directory = LegacyDirectory(root)
        experiments = _recover_experiments(directory)
        return DirectoryContent(experiments, directory.timings, directory.limitations)
    except (OSError, *_CONTENT_ERRORS) as error:
        raise StudyError(
            f"cannot convert the results in {root}: {type(error).__name__}: {error}. Its files "
            "are corrupt, or its params.yaml is not the one that they were computed with."
        ) from None


def _recover_experiments(directory: LegacyDirectory) -> dict[str, ExperimentResults]:
    experiments: dict[str, ExperimentResults] = {}
    running = directory.params.get("experiments") or ()
    names = [LinearMetadata.name, *list_legacy_problems(directory.root)]
    for name in dict.fromkeys([*filter(names.__contains__, running), *names]):
        if name == LinearMetadata.name:
            if (directory.root / RATES_FILE).exists():
                experiments[name] = linear = recover_linear(directory)
                for search, stem in linear.metadata.metrics_files.items():
                    _require_headlines(directory, stem, linear.get_headlines(search))
        elif rows := directory.read_csv(f"metrics/{name}/settings.csv"):
            cell_rows = {(row["variant"], row["optimizer"]): row for row in rows}
            is_format_1 = "search_steps" not in rows[0]
            problem = LegacyProblem(
                directory, name, list(cell_rows), rows[0]["scale"], is_format_1=is_format_1
            )
            experiments[name] = results = recover_problem(problem, cell_rows)
            headlines = results.get_headlines(results.metadata.presentation.headline)
            _require_headlines(directory, name, headlines)
    if departures := directory.read_json("metrics/replay/departures.json"):
        experiments[ReplayMetadata.name] = replay = _recover_replay(directory, departures)
        _require_headlines(directory, ReplayMetadata.name, replay.get_headlines())
        for name, network in replay.networks.items():
            if isinstance(study := experiments.get(name), ProblemResults):
                flag_unlearned_replays(network, study)
    for experiment in experiments.values():
        require_valid_names(experiment)
    return experiments


def _recover_replay(directory: LegacyDirectory, departures: dict[str, Any]) -> ReplayResults:
    networks: dict[str, ProblemResults] = {}
    optimizers = directory.planned_metadata.get("replay", directory.params)["optimizers"]
    for name, table in _REPLAY_TABLES.items():
        if cells := [(row, each) for row, names in departures[name].items() for each in names]:
            scale_text = directory.read_csv(f"metrics/replay/{table}.csv")[0]["scale"]
            problem = LegacyProblem(directory, name, cells, scale_text, is_replay=True)
            results = recover_problem(problem, {})
            networks[name] = add_root_loss(results) if name == "autoencoder" else results
    replayed = (name for rows in departures.values() for row in rows.values() for name in row)
    metadata = ReplayMetadata(
        **directory.get_styles("replay", dict.fromkeys([*optimizers, *replayed])),
        departures=departures,
        problems={name: network.metadata for name, network in networks.items()},
    )
    return ReplayResults(metadata, recover_linear_replay(directory), networks)


def _require_headlines(directory: LegacyDirectory, stem: str, headlines: dict[str, Any]) -> None:
    """Raise ValueError unless the recovered `headlines` are those that the release wrote."""
    expected = directory.read_json(f"metrics/{stem}.json")
    if expected is not None and not are_headlines_close(headlines, expected):
        raise ValueError(f"its runs do not give the numbers in metrics/{stem}.json")
