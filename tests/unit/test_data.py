"""Splits, and the published data sets on small files in their official layout."""

import gzip
import hashlib
import io
import os
import pickle
import struct
import tarfile
import threading
import tracemalloc
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchvision import datasets

import sgdlab
from sgdlab.data import archives, download
from sgdlab.data.images import read_splits
from sgdlab.data.sources import SOURCES, get_download_directory
from sgdlab.data.splits import Selection, SplitCounts, count_duplicates, select_indices
from sgdlab.utils.errors import StudyError
from sgdlab.utils.seeds import create_rng

RNG = np.random.default_rng(0)
FIRST_FILE = "train-images-idx3-ubyte"
SOURCE_BY_NAME = {"MNIST": "mnist", "FashionMNIST": "fashion_mnist"}


@given(train=st.integers(20, 300), test=st.integers(0, 50), seed=st.integers(0, 99))
def test_splits_are_disjoint_complete_and_seeded(train, test, seed):
    splits = select_indices(
        Selection(validation_share=0.1), SplitCounts(train, test), partial(create_rng, seed)
    )
    assert sorted(np.concatenate(list(splits.values()))) == list(range(train + test))
    assert not test or splits["test"].min() == train
    smaller = select_indices(
        Selection(train_images=10), SplitCounts(train, test), partial(create_rng, seed)
    )
    assert len(smaller["train"]) == 10
    assert smaller["test"].tolist() == splits["test"].tolist()
    reseeded = select_indices(
        Selection(train_images=10), SplitCounts(train, test), partial(create_rng, seed + 1)
    )
    assert reseeded["train"].tolist() != smaller["train"].tolist()


@given(
    seed=st.integers(0, 99),
    width=st.integers(0, 5),
    dtype=st.sampled_from(["u1", "f2", "f4", "f8", "c16"]),
)
def test_duplicate_count_equals_a_set_lookup(seed, width, dtype):
    rng = np.random.default_rng(seed)
    test, *others = (
        (rng.integers(-1, 2, (width, count)).astype(dtype).T, rng.integers(2, size=count))
        for count in (30, 10, 5)
    )
    samples = {(x.tobytes(), y) for split in others for x, y in zip(*split, strict=True)}
    expected = sum((x.tobytes(), y) in samples for x, y in zip(*test, strict=True))
    assert count_duplicates(test, *others) == expected


def test_counting_duplicates_needs_less_memory_than_the_data():
    rows = np.random.default_rng(0).random((300_000, 4))
    tracemalloc.start()
    duplicate_count = count_duplicates([rows[-1000:]], [rows[:-400]])
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert duplicate_count == 600
    assert peak_bytes < rows.nbytes / 2


def test_bundled_digits_are_shuffled_with_their_labels():
    splits = sgdlab.load_images("digits", RNG, train_images=1000, test_images=200)
    assert {name: images.shape for name, (images, _) in splits.items()} == {
        "train": (900, 1, 28, 28),
        "validation": (100, 1, 28, 28),
        "test": (200, 1, 28, 28),
    }
    assert (splits["train"][0].min(), splits["train"][0].max()) == (0, 1)
    intensities = [
        [images[labels == n].mean() for n in range(10)] for images, labels in splits.values()
    ]
    assert np.argmin(intensities, axis=1).tolist() == [1, 1, 1]  # the digit 1 has the fewest pixels


def compute_md5(content):
    return hashlib.md5(content).hexdigest()


def create_idx_files():
    files = {}
    for part, count in (("train", 12), ("t10k", 5)):
        pixels = RNG.bytes(count * 784)
        files[f"{part}-images-idx3-ubyte"] = struct.pack(">4I", 2051, count, 28, 28) + pixels
        files[f"{part}-labels-idx1-ubyte"] = struct.pack(">2I", 2049, count) + bytes(
            i % 10 for i in range(count)
        )
    return files


class MirrorHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, body = self.server, self.server.files.get(self.path)
        server.requests.append(self.path)
        if body is None:
            return self.send_error(404)
        if status := server.get_error_status(self.headers):
            return self.send_error(status)
        start = int(self.headers.get("Range", "=0-").split("=")[1][:-1]) * server.supports_ranges
        server.offsets.append(start)
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", str(len(body) - start))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(body) - 1}/{len(body)}")
        self.end_headers()
        with suppress(OSError):
            if server.fault == "altered":
                self.wfile.write(b"<html>".ljust(len(body)))
            else:
                self.wfile.write(
                    body[start : 100 if server.fault else server.get_end_offset(start)]
                )
        return server.closing.wait(30) if server.fault == "stalled" else None

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def mirror(monkeypatch, tmp_path, _clear_user_environment):
    """Every download in this file goes to this loopback server."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), MirrorHandler)
    server.files, server.requests, server.fault = {}, [], None
    server.supports_ranges, server.offsets, server.get_end_offset = True, [], lambda start: None
    server.get_error_status = lambda headers: None
    server.closing, server.url = threading.Event(), f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setenv("SGDLAB_MIRROR", server.url)
    monkeypatch.setenv("SGDLAB_DATA", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.3)
    monkeypatch.setattr(download, "MAX_RETRIES", 1)
    monkeypatch.setattr(download, "STATUS_RETRY", download.STATUS_RETRY.new(backoff_factor=0))
    monkeypatch.setattr("random.uniform", lambda *_: 0)  # the delay before a retry
    yield server
    server.closing.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def mnist(monkeypatch, mirror):
    files = create_idx_files()
    for name, source in SOURCE_BY_NAME.items():
        read = SOURCES[source].read
        read = partial(
            read.func, read.args[0], tuple(compute_md5(files[f]) for f in archives.IDX_FILES)
        )
        monkeypatch.setitem(
            SOURCES, source, SOURCES[source]._replace(read=read, counts=SplitCounts(12, 5))
        )
        mirror.files |= {f"/{name}/raw/{file}.gz": gzip.compress(b) for file, b in files.items()}
    return files


def write_files(directory, files, packed=False):
    directory.mkdir(parents=True)
    for name, content in files.items():
        (directory / (name + ".gz" * packed)).write_bytes(
            gzip.compress(content, 1) if packed else content
        )


def assert_same_as_torchvision(actual, reader, root):
    parts = [reader(root, train=train) for train in (True, False)]
    images = np.concatenate([np.asarray(part.data) for part in parts])
    np.testing.assert_array_equal(actual.images.squeeze(), images)
    assert actual.labels.tolist() == [int(label) for part in parts for label in part.targets]


@pytest.mark.parametrize("name", ["MNIST", "FashionMNIST"])
@pytest.mark.parametrize("packed", [False, True])
def test_local_files_need_no_download(name, packed, mnist, mirror, tmp_path):
    write_files(tmp_path / name / "raw", mnist, packed)
    write_files(tmp_path / "reference" / name / "raw", mnist)
    assert_same_as_torchvision(
        SOURCES[SOURCE_BY_NAME[name]].read(), getattr(datasets, name), tmp_path / "reference"
    )
    assert not mirror.requests


def test_take_first_is_ignored_for_a_source_sorted_by_class(mnist):
    def read_labels(source, count):
        selection = Selection(count, take_first=True)
        return read_splits(source, selection, partial(create_rng, 0), 8)[0]["train"].labels.tolist()

    assert read_labels("mnist", 7) == list(range(7))
    assert set(read_labels("digits", 100)) == set(range(10))


@pytest.mark.parametrize(("name", "source"), SOURCE_BY_NAME.items())
def test_missing_files_are_downloaded_once(source, name, mnist, mirror):
    first, second = (
        read_splits(source, Selection(), partial(create_rng, 0), 8)[0] for _ in range(2)
    )
    np.testing.assert_equal(first, second)
    assert sorted(mirror.requests) == sorted(f"/{name}/raw/{file}.gz" for file in mnist)


def test_torchvision_mirrors_are_tried_in_order(mnist, mirror, monkeypatch):
    monkeypatch.setattr(
        datasets.MNIST, "mirrors", [f"{mirror.url}/gone/", f"{mirror.url}/MNIST/raw/"]
    )
    monkeypatch.delenv("SGDLAB_MIRROR")
    assert len(SOURCES["mnist"].read().labels) == 17
    assert mirror.requests[:2] == [f"/gone/{FIRST_FILE}.gz", f"/MNIST/raw/{FIRST_FILE}.gz"]


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "corrupt", [lambda b: b[:-9], lambda b: b[:99] + b"xx" + b[101:], lambda b: b""]
)
def test_corrupt_file_is_reported_and_kept(corrupt, packed, mnist, tmp_path):
    write_files(tmp_path / "MNIST" / "raw", mnist, packed)
    file = tmp_path / "MNIST" / "raw" / (FIRST_FILE + ".gz" * packed)
    file.write_bytes(corrupt(file.read_bytes()))
    with pytest.raises(StudyError, match=f"{file} is corrupt.*Delete it"):
        SOURCES["mnist"].read()
    file.unlink()
    assert len(SOURCES["mnist"].read().labels) == 17


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refused", "refused"),
        ("absent", "404"),
        ("dropped", "incomplete"),
        ("altered", "wrong checksum"),
        ("stalled", "timed out"),
    ],
)
def test_failed_download_reports_the_cause_and_the_directory(fault, cause, mnist, mirror, tmp_path):
    mirror.fault = fault
    if fault == "absent":
        mirror.files.clear()
    if fault == "refused":
        mirror.shutdown()
        mirror.server_close()
    with pytest.raises(StudyError, match=f"{cause}.*\n.*manually.*{tmp_path}/MNIST/raw"):
        SOURCES["mnist"].read()
    assert not (tmp_path / "MNIST/raw" / f"{FIRST_FILE}.gz").exists()


ARCHIVE = RNG.bytes(6_000_000)


def download_archive(mirror, directory):
    mirror.files["/big"] = ARCHIVE
    download.download_file([f"{mirror.url}/big"], directory / "big", ARCHIVE.__eq__)
    assert (directory / "big").read_bytes() == ARCHIVE
    assert not (directory / "big.partial").exists()


def test_download_resumes_after_every_disconnect(mirror, tmp_path):
    mirror.get_end_offset = lambda start: start + 2**20 + 9
    download_archive(mirror, tmp_path)
    assert sorted(set(mirror.offsets)) == [n * 2**20 for n in range(6)]


def test_incomplete_download_is_kept_for_the_next_run(mirror, tmp_path):
    mirror.get_end_offset = lambda start: len(ARCHIVE) * 99 // 100
    with pytest.raises(StudyError, match="Run again to resume"):
        download_archive(mirror, tmp_path)
    mirror.get_end_offset = lambda start: None
    download_archive(mirror, tmp_path)
    assert mirror.offsets[-1] > 0.9 * len(ARCHIVE)


def test_download_restarts_without_range_support(mirror, tmp_path):
    mirror.supports_ranges = False
    mirror.get_end_offset = lambda start: 2_000_000 if len(mirror.offsets) == 1 else None
    download_archive(mirror, tmp_path)


@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_transient_status_is_retried_with_backoff(status, mirror, tmp_path, monkeypatch):
    statuses, delays = iter([status] * 5), []
    mirror.get_error_status = lambda headers: next(statuses, None)
    monkeypatch.setattr(download, "STATUS_RETRY", download.STATUS_RETRY.new(backoff_factor=1))
    monkeypatch.setattr("time.sleep", delays.append)
    download_archive(mirror, tmp_path)
    assert delays == [2, 4, 8]


def test_a_transient_status_during_a_resume_keeps_the_bytes(mirror, tmp_path):
    statuses = iter([503] * 3)
    mirror.get_end_offset = lambda start: 2**21 if len(mirror.offsets) == 1 else None
    mirror.get_error_status = lambda headers: "Range" in headers and next(statuses, None)
    download_archive(mirror, tmp_path)
    assert not list(statuses)
    assert mirror.offsets[-1] == 2**21


@pytest.mark.parametrize("status", [503, 403])
def test_a_persistent_error_status_keeps_the_bytes_for_the_next_run(status, mirror, tmp_path):
    mirror.get_end_offset = lambda start: 2**21 if len(mirror.offsets) == 1 else None
    mirror.get_error_status = lambda headers: mirror.offsets and status
    with pytest.raises(StudyError, match=str(status)):
        download_archive(mirror, tmp_path)
    mirror.get_error_status = lambda headers: None
    download_archive(mirror, tmp_path)
    assert mirror.offsets[-1] == 2**21


@pytest.mark.parametrize(("umask", "expected_mode"), [(0o002, 0o664), (0o027, 0o640)])
def test_a_downloaded_file_respects_the_umask(umask, expected_mode, mirror, tmp_path):
    previous_umask = os.umask(umask)
    try:
        download_archive(mirror, tmp_path)
    finally:
        os.umask(previous_umask)
    assert (tmp_path / "big").stat().st_mode & 0o777 == expected_mode


@pytest.mark.parametrize("form", ["unpacked", "packed", "downloaded"])
def test_cifar10_equals_torchvision(form, mirror, monkeypatch, tmp_path):
    cifar = datasets.CIFAR10
    files = {
        name: pickle.dumps(
            {"data": RNG.integers(256, size=(3, 3072), dtype=np.uint8), "labels": [i, 9, 0]}
        )
        for i, (name, _) in enumerate(cifar.train_list + cifar.test_list)
    }
    files["batches.meta"] = pickle.dumps({"label_names": list("abcdefghij")})
    for attribute in ("train_list", "test_list"):
        monkeypatch.setattr(
            cifar, attribute, [[n, compute_md5(files[n])] for n, _ in getattr(cifar, attribute)]
        )
    monkeypatch.setitem(cifar.meta, "md5", compute_md5(files["batches.meta"]))
    write_files(tmp_path / "reference" / cifar.base_folder, files)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        archive.add(tmp_path / "reference" / cifar.base_folder, cifar.base_folder)
    if form == "unpacked":
        write_files(tmp_path / cifar.base_folder, files)
    elif form == "packed":
        (tmp_path / cifar.filename).write_bytes(packed.getvalue())
    else:
        mirror.files[f"/{cifar.filename}"] = packed.getvalue()
    assert_same_as_torchvision(SOURCES["cifar10"].read(), cifar, tmp_path / "reference")
    assert len(mirror.requests) == (form == "downloaded")


def test_queued_experiments_use_the_workspace_downloads(monkeypatch, tmp_path):
    monkeypatch.delenv("SGDLAB_DATA")
    monkeypatch.setenv("DVC_ROOT", str(tmp_path))
    assert get_download_directory() == tmp_path / "data" / "raw"
