"""When a checkpoint is written, and which time it counts."""

import resource
from types import SimpleNamespace

import pytest
from numba.core.compiler_lock import global_compiler_lock

import sgdlab.kernels.jit  # noqa: F401  # makes numba pause the stopwatch
from sgdlab.core.checkpoints import Checkpoint
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import write_text
from sgdlab.utils.stopwatch import stopwatch


@pytest.fixture
def clock(monkeypatch):
    """A clock that advances only when a test adds to its `seconds`."""
    clock = SimpleNamespace(seconds=0.0, perf_counter=lambda: clock.seconds)
    monkeypatch.setattr("sgdlab.utils.stopwatch.time", clock)
    monkeypatch.setattr(stopwatch, "_paused_seconds", 0.0)
    return clock


def test_a_write_to_a_full_disk_keeps_the_previous_file(tmp_path):
    path, limits = tmp_path / "result.json", resource.getrlimit(resource.RLIMIT_FSIZE)
    write_text(path, "finished")
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(StudyError, match=f"cannot write {path}: File too large"):
            write_text(path, "x" * 5000)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [
        (path.name, "finished")
    ]


def test_a_large_state_is_not_written_after_every_short_epoch(clock, tmp_path):
    checkpoint, saved_epochs = Checkpoint(tmp_path / "run.epoch"), []
    for epoch in range(1, 6):
        clock.seconds += 0.06
        checkpoint.save(epoch, bytes(4_000_000))
        saved_epochs.append(Checkpoint(checkpoint.path).resume())
    assert saved_epochs == [None, 2, 2, 4, 4]


def test_a_runs_duration_excludes_compilation(clock):
    checkpoint = Checkpoint()
    with global_compiler_lock:
        with global_compiler_lock:
            clock.seconds += 100
        clock.seconds += 100
    clock.seconds += 3
    assert checkpoint.total_seconds == 3


def test_the_rows_written_to_checkpoints_are_linear_in_the_epochs(clock, monkeypatch, tmp_path):
    saved_lengths = []

    def count_rows(path, record, state):
        saved_lengths.append(len(record[0]))
        return 100 * len(record[0])  # bytes of JSON

    monkeypatch.setattr("sgdlab.core.checkpoints.write_archive", count_rows)
    checkpoint, curve = Checkpoint(tmp_path / "run.epoch"), []
    for epoch in range(10_000):
        clock.seconds += 0.001
        curve.append({"epoch": epoch})
        checkpoint.save(curve)
    assert saved_lengths[:100] == list(range(1, 101))
    assert sum(saved_lengths) < 10 * 10_000  # saving after each epoch writes 5,000 * 10,000
    assert saved_lengths[-1] > 8_000
