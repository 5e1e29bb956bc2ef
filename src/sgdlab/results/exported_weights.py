"""Kept weights of results outside a study, which `timings.csv` names by cache key and digest."""

import re
import shutil
from pathlib import Path

import pandas as pd

from sgdlab.execution.store import Store
from sgdlab.execution.weights import verify_weights
from sgdlab.utils.digests import compute_file_digest
from sgdlab.utils.files import open_atomic, report_write_errors

WEIGHTS_DIRECTORY = "weights"
WEIGHTS_COLUMNS = ["weights_key", "weights_digest"]


def identify_weights(paths: pd.Series) -> pd.DataFrame:
    """Return WEIGHTS_COLUMNS for the weight files `paths`. Missing paths stay missing."""
    files = {path: Path(path) for path in paths.dropna().unique()}
    keys = paths.map({path: file.stem for path, file in files.items()})
    digests = paths.map({path: compute_file_digest(file) for path, file in files.items()})
    return pd.DataFrame(dict(zip(WEIGHTS_COLUMNS, (keys, digests), strict=True)))


def copy_weights(paths: pd.Series, root: Path) -> None:
    """Copy the files `paths` into `root`, and delete earlier copies that are not among them."""
    directory = root / WEIGHTS_DIRECTORY
    sources = {Path(path).name: Path(path) for path in paths.dropna().unique()}
    for name, source in sources.items():
        with source.open("rb") as reader, open_atomic(directory / name) as writer:
            shutil.copyfileobj(reader, writer)
    for file in directory.glob("*.pt"):
        if re.fullmatch("[0-9a-f]{24}", file.stem) and file.name not in sources:
            with report_write_errors(file):
                file.unlink()


def locate_weights(timings: pd.DataFrame, root: Path) -> pd.Series:
    """Return the intact file of each row of `timings`, or NaN.

    It is in `root`, or in the store of an enclosing study or of the current one.
    """
    stores = [*map(Store.for_study, root.resolve().parents), Store.for_study()]
    identifiers = timings.reindex(columns=WEIGHTS_COLUMNS)
    paths = {}
    for key, digest in identifiers.dropna().drop_duplicates().itertuples(index=False):
        candidates = [root / WEIGHTS_DIRECTORY / f"{key}.pt"]
        candidates += [store.get_attachment_path(key) for store in stores]
        if file := next((path for path in candidates if verify_weights(path, digest)), None):
            paths[key] = str(file.absolute())
    return identifiers.weights_key.map(paths)
