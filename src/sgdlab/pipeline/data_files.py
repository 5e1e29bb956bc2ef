"""The outputs of the `subsample` stage."""

import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

from sgdlab.api.experiment import subsample
from sgdlab.api.subsampling import DataJob
from sgdlab.utils.files import open_atomic

DATA_KEYS = ("study", "replay")


def write_data_files(
    data_jobs: Mapping[str, DataJob], directory: Path, keys: Collection[str] = DATA_KEYS
) -> None:
    """Write `<key>.npz` to `directory` for each of `keys`, with the data of `data_jobs[key]`.

    A key without a job gets an archive without arrays, since DVC requires every declared output.
    """
    subsample({key: job for key, job in data_jobs.items() if key in keys}, directory)
    for key in set(keys) - data_jobs.keys():
        with open_atomic(directory / f"{key}.npz") as file:
            zipfile.ZipFile(file, "w").close()
