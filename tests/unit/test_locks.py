"""Locks: between hosts, on a file system without flock, and against DVC."""

import errno
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
from dvc.fs import localfs
from dvc.lock import make_lock
from dvc.rwlock import rwlock

from sgdlab.data.download import download_file
from sgdlab.execution.store import Store
from sgdlab.pipeline import results_lock
from sgdlab.pipeline.results_lock import lock_results
from sgdlab.pipeline.workspace import prepare_dvc_workspace
from sgdlab.utils import locks
from sgdlab.utils.errors import StudyError


@pytest.fixture(autouse=True)
def _short_timeouts(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(locks, "QUIET_SECONDS", 0.01)
    monkeypatch.setattr(locks, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(results_lock, "DVC_POLL_SECONDS", 0.01)
    monkeypatch.setattr("dvc.lock.DEFAULT_TIMEOUT", 0.01)


@pytest.fixture
def _without_flock(monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", raise_enosys)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.3)


def write_stale_lock(path):
    """Write the file that a holder on another host leaves when it is killed."""
    with locks.hold_lock(path, "the test's resource"):
        content = path.read_text()
    assert socket.gethostname() in content
    path.write_text(content.replace(socket.gethostname(), "another-host"))


@pytest.mark.usefixtures("_without_flock")
@pytest.mark.parametrize("is_empty", [False, True])
def test_a_run_killed_on_another_host_is_reported_and_taken_over(is_empty, tmp_path, capsys):
    write_stale_lock(lock_file := tmp_path / "unfinished/key.lease")
    if is_empty:
        lock_file.write_text("")
    with Store(tmp_path).lock_task("key"):
        assert str(os.getpid()) in lock_file.read_text()
    assert f"another process holds {lock_file}" in capsys.readouterr().err
    assert not list(lock_file.parent.iterdir())


@pytest.mark.usefixtures("_without_flock")
def test_a_download_killed_on_another_host_is_reported_and_taken_over(tmp_path, capsys):
    write_stale_lock(lock_file := tmp_path / ".archive.lease")
    (tmp_path / "archive").touch()
    download_file([], tmp_path / "archive", bool)
    assert "Waiting for the download of archive" in capsys.readouterr().err
    assert not lock_file.exists()


@pytest.mark.usefixtures("_without_flock")
def test_a_study_works_where_dvc_cannot_lock(tmp_path):
    (tmp_path / ".dvc/tmp").mkdir(parents=True)
    (tmp_path / ".dvc/tmp/rwlock").write_text("{}")
    prepare_dvc_workspace()
    with lock_results(lambda: pytest.fail("nothing holds the lock")):
        assert (tmp_path / "runs/results.lease").exists()


def test_a_command_that_lost_its_lock_fails(tmp_path):
    with pytest.raises(StudyError, match="lost its lock"), lock_results(lambda: None):
        (tmp_path / "runs/results.lease").unlink()


def enter_results_lock(on_contention):
    with lock_results(on_contention):
        return "acquired"


@pytest.mark.parametrize("holder", ["sgdlab run", "DVC in a stage", "DVC between stages"])
def test_a_command_waits_for_the_holder_of_the_results(holder, tmp_path, capsys):
    (directory := tmp_path / ".dvc/tmp").mkdir(parents=True)
    stage_outputs = [str(tmp_path / "runs/train/toy/sgd.json")]
    held_lock = {
        "sgdlab run": lambda: lock_results(lambda: None),
        "DVC in a stage": lambda: rwlock(str(directory), localfs, "dvc", [], stage_outputs, False),
        "DVC between stages": lambda: make_lock(str(directory / "lock")),
    }[holder]()
    contended = Event()
    with ThreadPoolExecutor() as threads, held_lock:
        future = threads.submit(enter_results_lock, contended.set)
        assert contended.wait(60)
        assert not future.done()
    assert future.result() == "acquired"
    assert "Waiting for the study's result files" in capsys.readouterr().err


def test_dvc_rejects_a_stage_while_a_command_holds_the_results_lock(tmp_path):
    (tmp_path / "dvc.yaml").write_text(
        "stages: {plan: {cmd: echo dvc > runs/jobs, outs: [runs/jobs]}}"
    )
    (tmp_path / ".dvc").mkdir()
    (tmp_path / ".dvc/config").write_text(
        "[core]\nno_scm = true\nanalytics = false\ncheck_update = false\n"
    )
    environment = os.environ | {"DVC_SITE_CACHE_DIR": str(tmp_path / "site")}
    with lock_results(lambda: None):
        (tmp_path / "runs/jobs").write_text("sgdlab")
        command = [sys.executable, "-m", "dvc", "repro"]
        process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert "is busy" in process.stderr and "sgdlab run" in process.stderr
    assert (tmp_path / "runs/jobs").read_text() == "sgdlab"
