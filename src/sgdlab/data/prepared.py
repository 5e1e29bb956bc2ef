"""A problem's data, in memory and in the file from which the training stages read it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import open_atomic

Split = tuple[NDArray[Any], ...]  # the arrays share their first dimension
CHUNK_BYTES = 2**18


def iterate_row_chunks(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Yield consecutive views of about `CHUNK_BYTES`, so that temporary copies stay small."""
    row_count = max(1, CHUNK_BYTES // max(1, array[:1].nbytes))
    for start in range(0, len(array), row_count):
        yield array[start : start + row_count]


@dataclass(frozen=True)
class Data:
    """The splits that `Problem.data` returned, and the side effects of that call."""

    splits: dict[str, Split]  # train, test and optionally validation
    attributes: bytes = b""  # the problem's instance attributes after the call, pickled
    split_statistics: dict[str, Any] = field(default_factory=dict)  # chance levels and duplicates
    global_state: dict[str, Any] = field(default_factory=dict)  # the settings that the call changed

    @property
    def sizes(self) -> dict[str, int]:
        """The number of samples in each split."""
        return {name: len(split[0]) for name, split in self.splits.items()}

    def compute_checksum(self) -> str:
        """Return the SHA-256 digest of the names, shapes, dtypes and values of the arrays."""
        digest = hashlib.sha256()
        for name, array in self._get_named_arrays().items():
            digest.update(repr((name, array.shape, array.dtype.str)).encode())
            for chunk in iterate_row_chunks(array):
                digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()

    def save(self, path: Path, job_digest: str) -> None:
        """Write the .npz file `path`. `job_digest` identifies the job that created the data."""
        label = [job_digest, self.compute_checksum(), self.sizes, self.split_statistics]
        entries: dict[str, Any] = {
            "attributes": np.frombuffer(self.attributes, np.uint8),
            "label": json.dumps(label),
            "global_state": json.dumps(self.global_state),
        }
        with open_atomic(path) as file:
            np.savez(file, allow_pickle=False, **entries, **self._get_named_arrays())

    def _get_named_arrays(self) -> dict[str, NDArray[Any]]:
        return {
            f"{name}.{index}": array
            for name, split in self.splits.items()
            for index, array in enumerate(split)
        }


class PreparedData(NamedTuple):
    """A reference to saved `Data`, with its metadata. Only workers load the arrays."""

    path: Path
    checksum: str
    sizes: dict[str, int]
    split_statistics: dict[str, Any] = {}

    @classmethod
    def open(cls, path: Path, job_digest: str) -> "PreparedData":
        """Read the metadata in `path`. Raise a StudyError unless it was saved with `job_digest`."""
        with np.load(path) as arrays:
            saved_digest, *metadata = json.loads(str(arrays["label"]))
        if saved_digest != job_digest:
            raise StudyError(f"{path} was prepared for other parameters or code; run `dvc repro`")
        return cls(path.absolute(), *metadata)

    def load(self) -> Data:
        """Return the data. Each process caches the last two files."""
        return _load_data(self.path, self.path.stat().st_mtime_ns, self.checksum)


@lru_cache(maxsize=2)
def _load_data(path: Path, _mtime_ns: int, expected_checksum: str) -> Data:
    with np.load(path) as arrays:
        _, checksum, sizes, split_statistics = json.loads(str(arrays["label"]))
        if checksum != expected_checksum:
            raise StudyError(f"{path} has changed while the study ran; run it again")
        splits = {
            name: tuple(arrays[key] for key in arrays if key.startswith(f"{name}."))
            for name in sizes
        }
        global_state = json.loads(str(arrays["global_state"]))
        return Data(splits, arrays["attributes"].tobytes(), split_statistics, global_state)
