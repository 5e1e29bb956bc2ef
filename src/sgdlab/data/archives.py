"""Reads MNIST, Fashion-MNIST and CIFAR-10 in torchvision's layout, and from its mirrors.

torchvision's readers do not verify unpacked files and need a writable directory, so the bytes are
verified and parsed here.
"""

import gzip
import hashlib
import io
import os
import pickle
import tarfile
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torchvision import datasets

from sgdlab.data.download import download_file
from sgdlab.data.prepared import Split
from sgdlab.utils.errors import StudyError

IDX_FILES = (
    "train-images-idx3-ubyte",
    "t10k-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-labels-idx1-ubyte",
)


def _compute_md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


def _read_verified_files(
    root: Path,
    checksums: dict[str, str],
    archive_name: str,
    unpack: Callable[[bytes], list[bytes]],
    urls: list[str],
) -> list[bytes]:
    """Return the contents of the files in `checksums`, which maps paths under `root` to MD5s.

    If any is missing, `unpack` the archive instead, after downloading it from `urls` if necessary.
    """

    def unpack_verified(packed: bytes) -> list[bytes]:
        try:
            contents = unpack(packed)
        except (OSError, EOFError, KeyError, zlib.error, tarfile.TarError):
            return []
        return contents if list(map(_compute_md5, contents)) == list(checksums.values()) else []

    if all((root / name).exists() for name in checksums):
        contents = [(root / name).read_bytes() for name in checksums]
        for (name, md5), content in zip(checksums.items(), contents, strict=True):
            if _compute_md5(content) != md5:
                raise _create_checksum_error(root / name)
        return contents
    if not (archive := root / archive_name).exists():
        if mirror := os.environ.get("SGDLAB_MIRROR"):
            urls = [f"{mirror.rstrip('/')}/{archive_name}"]
        download_file(urls, archive, lambda packed: bool(unpack_verified(packed)))
    if not (contents := unpack_verified(archive.read_bytes())):
        raise _create_checksum_error(archive)
    return contents


def _create_checksum_error(file: Path) -> StudyError:
    return StudyError(
        f"{file} is corrupt: its checksum differs from the published one. Delete it to have it "
        "downloaded again, or replace it with an intact copy."
    )


def read_idx(root: Path, name: str, checksums: tuple[str, ...]) -> Split:
    """Return the images and labels of MNIST or FashionMNIST (`name`), the training set first.

    `root` is the download directory, and `checksums` has the MD5 of each of IDX_FILES.
    """
    contents = [
        _read_verified_files(
            root,
            {f"{name}/raw/{file}": md5},
            f"{name}/raw/{file}.gz",
            lambda packed: [gzip.decompress(packed)],
            [f"{mirror}{file}.gz" for mirror in getattr(datasets, name).mirrors],
        )[0]
        for file, md5 in zip(IDX_FILES, checksums, strict=True)
    ]
    images = np.concatenate([np.frombuffer(part, np.uint8, offset=16) for part in contents[:2]])
    labels = np.concatenate([np.frombuffer(part, np.uint8, offset=8) for part in contents[2:]])
    return images.reshape(-1, 28, 28, 1), labels.astype(np.int64)


def read_cifar10(root: Path) -> Split:
    """Return the images and labels of CIFAR-10 in the directory `root`, the training set first."""
    cifar = datasets.CIFAR10
    checksums = {
        f"{cifar.base_folder}/{name}": md5 for name, md5 in cifar.train_list + cifar.test_list
    }

    def unpack(packed: bytes) -> list[bytes]:
        with tarfile.open(fileobj=io.BytesIO(gzip.decompress(packed))) as archive:
            return [(archive.extractfile(name) or io.BytesIO()).read() for name in checksums]

    contents = _read_verified_files(root, checksums, cifar.filename, unpack, [cifar.url])
    # Unpickling is safe here only because the checksums matched.
    batches = [pickle.loads(content, encoding="latin1") for content in contents]
    images = np.concatenate([batch["data"] for batch in batches]).reshape(-1, 3, 32, 32)
    labels = np.concatenate([batch["labels"] for batch in batches]).astype(np.int64)
    return images.transpose(0, 2, 3, 1), labels
