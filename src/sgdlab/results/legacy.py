"""Reads results directories of formats 1 (release 0.1.0) and 2, which have no `results/`.

Their files under `metrics/` and `plots/` hold seven significant digits, and hyperparameters as
text with six. The file names and keys here are those of the releases, and must not change.
"""

import ast
import re
from pathlib import Path
from typing import Any

import pandas as pd
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from sgdlab.execution.store import Store
from sgdlab.results.text import DIVERGED
from sgdlab.results.timings import CellKeys, look_up_timings, read_data_frame
from sgdlab.utils.digests import compute_file_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import read_json

LEGACY_PROBLEMS = ("autoencoder", "resnet")  # the built-in ones
_FRAME_FILES = {
    "cells": "metrics/{}/settings.csv",
    "curves": "plots/{}/curves.csv",
    "crossings": "metrics/{}/target_runs.csv",
    "trials": "metrics/{}/trials.csv",
    "ranking": "metrics/{}/ranking.csv",
    "gains": "metrics/{}/gain.csv",
}


def is_legacy_directory(root: Path) -> bool:
    """Return whether `root` has the files that every directory of format 1 or 2 has."""
    return (root / "params.yaml").exists() and (root / "metrics").is_dir()


def read_legacy_params(root: Path) -> dict[str, Any]:
    """Return the content of `root/params.yaml`, unvalidated."""
    try:
        params = YAML(typ="safe").load(root / "params.yaml")
    except (OSError, YAMLError) as error:
        raise StudyError(f"cannot read {root / 'params.yaml'}: {error}") from None
    if not isinstance(params, dict):
        raise StudyError(f"{root / 'params.yaml'} must hold a mapping")
    return params


def read_legacy_metadata(root: Path) -> dict[str, dict[str, Any]]:
    """Return the fields of each summary job in the last plan of the study `root`, by name."""
    jobs = {path.stem: read_json(path) for path in sorted(root.glob("runs/jobs/sections/*.json"))}
    return {name: job.get("job", {}) for name, job in jobs.items() if job}


def list_legacy_problems(root: Path) -> list[str]:
    """Return the problems of the parameters and of the last plan, which has any that `-S` added.

    A removed problem's files stay on disk, so `metrics/` cannot tell.
    """
    planned = [name for name, fields in read_legacy_metadata(root).items() if "variants" in fields]
    user_problems = read_legacy_params(root).get("problems") or ()
    return list(dict.fromkeys([*LEGACY_PROBLEMS, *user_problems, *planned]))


def read_legacy_frames(root: Path, problem: str) -> dict[str, pd.DataFrame]:
    """Return those tables of `problem` that `root` has, with a dict in each `settings` field."""
    frames = {}
    for name, pattern in _FRAME_FILES.items():
        if (path := root / pattern.format(problem)).exists():
            frame = read_data_frame(path).drop(columns=["colour", "scale"], errors="ignore")
            if "settings" in frame:
                frame["settings"] = [parse_hyperparameters(text) for text in frame.settings]
            frames[name] = frame
    return frames


def collect_legacy_timings(root: Path) -> pd.DataFrame:
    """Return the timings and kept weights of the study `root` from its store."""
    cell_keys: list[CellKeys] = []
    for section in filter(None, map(read_json, sorted(root.glob("runs/sections/*.json")))):
        for problem, run_file in section.get("runs", {}).items():
            # git may have replaced the results that these runs gave.
            path = root / run_file["file"]
            if path.exists() and compute_file_digest(path) == run_file["digest"]:
                cell_keys += [(problem, *keys) for keys in run_file["keys"]]
    return look_up_timings(cell_keys, Store.for_study(root))


def parse_hyperparameters(text: str) -> dict[str, Any] | None:
    """Return the hyperparameters that `format_hyperparameters` turned into `text`."""
    if text == DIVERGED:
        return None
    pairs = (part.partition(" ") for part in re.split(r", (?=[A-Za-z_]\w* )", text))
    return {name: _parse_value(value) for name, _, value in pairs}


def _parse_value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text
