"""The files of a results directory of format 1 or 2, as `migration` needs them."""

import csv
import io
import json
import math
import zipfile
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from sgdlab.execution.store import Store
from sgdlab.results import legacy
from sgdlab.results.text import DIVERGED, PRUNED, format_hyperparameters
from sgdlab.results.timings import TIMINGS_FILE, read_timings_file
from sgdlab.utils.files import read_json

TextRow = dict[str, str]  # of a CSV file, without its empty fields
_LIBRARIES = ("python", "numpy", "scipy", "numba", "torch")


class LegacyDirectory:
    """A study or published run at `root`. It reads data only, and imports no class that it names.

    `limitations` collects a phrase for each thing that a conversion could not recover.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.params = legacy.read_legacy_params(root)
        self.planned_metadata = legacy.read_legacy_metadata(root)
        self.provenance: dict[str, Any] = self.read_json("provenance.json") or {}
        self.limitations: list[str] = []

    def read_json(self, relative_path: str) -> Any:
        """Return the content of the JSON file at `relative_path`, or None if it is absent."""
        path = self.root / relative_path
        return read_json(path) if path.is_file() else None

    def read_csv(self, relative_path: str) -> list[TextRow]:
        """Return the rows of the CSV file at `relative_path`, or [] if it is absent."""
        if not (path := self.root / relative_path).is_file():
            return []
        with path.open(encoding="utf-8", newline="") as file:
            return [{k: text for k, text in row.items() if text} for row in csv.DictReader(file)]

    @cached_property
    def timings(self) -> pd.DataFrame:
        """The seconds and kept weights of its runs."""
        if (self.root / TIMINGS_FILE).exists():
            return read_timings_file(self.root)
        return legacy.collect_legacy_timings(self.root)

    @cached_property
    def archived_entries(self) -> dict[str, Any]:
        """The store entries in `runs.zip`, by cache key."""
        if not (path := self.root / "runs.zip").is_file():
            return {}
        entries = {}
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                with zipfile.ZipFile(io.BytesIO(archive.read(name))) as entry:
                    entries[name.removesuffix(".zip")] = json.loads(entry.read("record"))
        return entries

    def list_archived_results(self, *required_keys: str) -> list[dict[str, Any]]:
        """Return the results in `runs.zip` that have `required_keys`, each with its `key`."""
        return [
            result | {"key": key}
            for key, entry in self.archived_entries.items()
            if isinstance(result := entry["result"], dict) and result.keys() >= {*required_keys}
        ]

    def get_entry(self, key: str | None) -> dict[str, Any]:
        """Return the entry with `key` from `runs.zip` or the study's store, or else {}."""
        entry = key and (self.archived_entries.get(key) or Store.for_study(self.root).get(key))
        return entry or {}

    def get_provenance(self, run: Mapping[str, Any]) -> dict[str, Any]:
        """Return the commit, library versions and hardware of a final run or trial, where known."""
        entry = self.get_entry(run.get("key"))
        shared_versions = {
            name: version
            for name, version in self.provenance.get("versions", {}).items()
            if name in _LIBRARIES and ";" not in str(version)
        }
        return {
            "commit": self.provenance.get("commit"),
            "versions": entry.get("versions") or run.get("versions") or shared_versions,
            "hardware": entry.get("hardware"),
        }

    def get_styles(self, section: str, optimizers: Iterable[str]) -> dict[str, Any]:
        """Return the fields of `OptimizerStyles` for `optimizers` in the summary job `section`."""
        optimizers, planned = list(optimizers), self.planned_metadata.get(section, {})
        entries = {name: self.get_optimizer_entry(name) for name in optimizers}
        user_optimizers = [name for name, entry in entries.items() if entry.get("class")]
        labels = {name: entry["label"] for name, entry in entries.items() if entry.get("label")}
        if planned.get("optimizers") == optimizers:
            user_optimizers, labels = planned["own_classes"], planned["labels"]
        return {"optimizers": optimizers, "user_optimizers": user_optimizers, "labels": labels}

    def get_optimizer_entry(self, name: str) -> dict[str, Any]:
        """Return the entry of the optimizer `name` under `methods`, or {} if there is none."""
        return self.params.get("methods", {}).get(name) or {}


def parse_number(text: str | None) -> float | None:
    """Return the number in the CSV field `text`, or None if it is empty or a placeholder."""
    return None if text in (None, DIVERGED, PRUNED) else float(str(text))


def matches_row(values: Mapping[str, Any], row: TextRow, columns: Iterable[str]) -> bool:
    """Return whether a release would have written `columns` of `values` as they are in `row`."""
    return all(_format_field(column, values.get(column)) == row.get(column) for column in columns)


def _format_field(column: str, value: Any) -> str | None:
    if column == "settings":
        return format_hyperparameters(value)
    if value is None:
        return None
    return f"{value:.7g}" if isinstance(value, float) else str(value)


def are_headlines_close(first: Any, second: Any) -> bool:
    """Return whether two nested dicts of headlines agree, but for the rounding of their inputs."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(
            are_headlines_close(value, second[key]) for key, value in first.items()
        )
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-6)
    return bool(first == second)
