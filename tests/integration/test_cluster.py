"""A real Dask scheduler and two worker processes, on loopback."""

import importlib
import io
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import psutil
import pytest
from distributed import Client

from sgdlab.core.checkpoints import read_archive, read_elapsed_seconds
from sgdlab.execution import cluster, dask_worker
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.store import Store
from sgdlab.pipeline.scaffold import create_study
from sgdlab.utils.errors import StudyError
from sgdlab.utils.inline_classes import open_inline_registry, register_inline_class
from tests.helpers import TINY, wait_until
from tests.integration.study import TABLE_PROBLEM_SOURCE, Study, add_table_problem
from tests.task_support import SquareTask

LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class LoopbackCluster(NamedTuple):
    address: str
    workers: list[subprocess.Popen]


@pytest.fixture(scope="module")
def start_workers(tmp_path_factory):
    """Yield a function that restores two workers, on which an installed sgdlab is unusable."""
    directory = tmp_path_factory.mktemp("cluster")
    (directory / "sgdlab").mkdir()
    (directory / "sgdlab/__init__.py").write_text("raise SystemExit('not the submitted code')")
    scheduler_file, workers = directory / "scheduler.json", []
    environment = os.environ | {"PYTHONPATH": str(directory)}

    def start_process(*arguments):
        command = [sys.executable, "-m", "dask", *arguments, "--scheduler-file", scheduler_file]
        options = {"cwd": directory, "env": environment, "stderr": subprocess.DEVNULL}
        return subprocess.Popen([*command, *LOOPBACK], **options)

    def start_missing_workers(count=2):
        workers[:] = [worker for worker in workers if worker.poll() is None]
        options = ["--nthreads", "1", "--no-nanny", "--local-directory", directory / "scratch"]
        workers.extend([start_process("worker", *options) for _ in range(count - len(workers))])
        wait_until(
            lambda: scheduler_file.exists() and scheduler_file.read_text().strip().endswith("}")
        )
        address = json.loads(scheduler_file.read_text())["address"]
        with Client(address) as client:
            wait_until(lambda: set(client.run(os.getpid).values()) == {w.pid for w in workers})
        return LoopbackCluster(address, list(workers))

    scheduler = start_process("scheduler", "--port", "0")
    yield start_missing_workers
    for process in (scheduler, *workers):
        kill_process(process)


@pytest.fixture
def dask_cluster(start_workers, monkeypatch):
    loopback_cluster = start_workers()
    monkeypatch.setenv("SGDLAB_DASK", loopback_cluster.address)
    return loopback_cluster


def kill_process(process):
    process.kill()
    process.wait()


def find_task_process(workers):
    """Return one of `workers` with its child process that executes a task, or None.

    A worker also has other, short-lived children, such as `ip link`.
    """
    for worker in workers:
        for child in psutil.Process(worker.pid).children():
            with suppress(psutil.NoSuchProcess):
                if "sgdlab.execution.worker" in child.cmdline():
                    return worker, child
    return None


def read_records(study, directory):
    """Return the run records in `directory`, without the commits in their provenance."""
    files = study.read_files(directory)
    assert files
    return {path: re.sub(rb'"commit": .*', b"", content) for path, content in files.items()}


def test_results_equal_local_ones_although_a_worker_is_killed(dask_cluster, study):
    study.environment["SGDLAB_DASK"] = dask_cluster.address
    assert study.repro() == set()
    expected = read_records(study, "runs/train")
    shutil.rmtree(study / ".store")
    process = study.start("dvc", "repro", "--force", "--single-item", "train@autoencoder-hb")
    worker, task_process = wait_until(lambda: find_task_process(dask_cluster.workers))
    kill_process(worker)
    assert process.wait(300) == 0
    assert not task_process.is_running() or task_process.status() == "zombie"
    assert read_records(study, "runs/train") == expected
    commit = study.run("git", "rev-parse", "HEAD")
    assert f'"commit": "{commit.strip()}"' in (study / "runs/train/autoencoder/hb.json").read_text()


def test_user_problem_is_sent_with_the_files_that_its_model_reads(dask_cluster, tmp_path):
    create_study((study := Study(tmp_path / "study")).directory)
    study.set_params(TINY | {"experiments": []})
    input_size = 'np.loadtxt("data/table.csv").shape[1] - 1'
    source = TABLE_PROBLEM_SOURCE.replace("nn.Linear(3, 8)", f"nn.Linear({input_size}, 8)")
    (study / "own_problems/table.py").write_text(source)
    add_table_problem(study, keep_weights=True, seeds=1, tuning={"trials": 1})
    command = "sgdlab", "run", "table", "--store-only"
    expected = sorted(study.collect_new_runs(*command), key=str)
    shutil.rmtree(study / ".store")
    study.environment["SGDLAB_DASK"] = dask_cluster.address
    assert sorted(study.collect_new_runs(*command), key=str) == expected
    assert len(expected) == 2
    assert len(list((study / ".store/finished").glob("*.pt"))) == 2


@pytest.mark.parametrize("kill_count", [1, 2])
def test_task_inherits_pythonpath_and_is_restarted_once(kill_count, monkeypatch, tmp_path):
    (tmp_path / "site_module.py").write_text(f"LOG = {str(tmp_path / 'log')!r}")
    with zipfile.ZipFile(source := io.BytesIO(), "w") as archive:
        archive.writestr("sgdlab/__init__.py", "")
        archive.writestr(
            "sgdlab/execution/worker.py",
            "import json, os, sys, site_module\n"
            "with open(site_module.LOG, 'a') as log: log.write('.')\n"
            f"if os.path.getsize(site_module.LOG) <= {kill_count}: os.kill(os.getpid(), 9)\n"
            "with open(sys.argv[2], 'w') as file: json.dump(list(os.environ), file)",
        )
    (directory := tmp_path / "attempt").mkdir()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "65536")
    succeeded, result = dask_worker.run_task_process(source.getvalue(), b"", directory)
    if kill_count == 1:
        assert succeeded
        assert "PATH" in result and "MALLOC_TRIM_THRESHOLD_" not in result
    else:
        assert result == "its process was killed twice (signal 9); is it out of memory?"


TASKS_SOURCE = """
import os, time
from sgdlab.core.tasks import DurationEstimate, Task
from sgdlab.utils.inline_classes import load_inline_class

class BaseTask(Task):
    @property
    def duration_estimate(self):
        return DurationEstimate("test", 1)

class InlineTask(BaseTask):
    path: str

    def execute(self, data, checkpoint):
        return load_inline_class(self.path).value

class CounterTask(BaseTask):
    # Each process adds one epoch, and blocks until it is killed unless that was the last.
    epochs: int

    def execute(self, data, checkpoint):
        checkpoint.path = checkpoint.path.with_suffix(".gpu.epoch")
        worker_pids = [*(checkpoint.resume() or []), os.getppid()]
        if len(worker_pids) < self.epochs:
            checkpoint.record_epoch()
            checkpoint.save(worker_pids, bytes(1_000_000))
            time.sleep(600)
        return worker_pids
"""


@pytest.fixture
def task_module(user_code_directory):
    (user_code_directory / "own_problems/tasks.py").write_text(TASKS_SOURCE)
    return importlib.import_module("own_problems.tasks")


def test_inline_classes_are_sent_to_the_workers(dask_cluster, task_module, tmp_path):
    with open_inline_registry(), CachingExecutor(Store(tmp_path / "store")) as executor:
        for value in (1, 2):
            definition = type("Inline", (), {"value": value, "__module__": "__main__"})
            task = task_module.InlineTask(path=register_inline_class(definition))
            assert executor.map([task]) == [value]


def test_worker_with_other_library_versions_fails(dask_cluster, task_module, monkeypatch, tmp_path):
    versions = cluster.get_library_versions() | {"torch": "1.0"}
    monkeypatch.setattr(cluster, "get_library_versions", lambda: versions)
    with (
        pytest.raises(StudyError, match=r"but the experiment has 1\.0"),
        CachingExecutor(Store(tmp_path / "store")) as executor,
    ):
        executor.map([task_module.CounterTask(epochs=1)])


def test_run_resumes_on_other_workers_and_reports_when_there_are_none(
    dask_cluster, start_workers, task_module, monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr(cluster, "CHECKPOINT_POLL_SECONDS", 0.05)
    monkeypatch.setattr(cluster, "MAX_LOST_WORKERS", 1)  # losses after progress must not count
    task, worker_pids = task_module.CounterTask(epochs=3), []
    worker_by_pid = {worker.pid: worker for worker in dask_cluster.workers}
    checkpoint = tmp_path / "store/unfinished" / f"{task.compute_cache_key()}.gpu.epoch"
    with ThreadPoolExecutor() as threads, CachingExecutor(Store(tmp_path / "store")) as executor:
        future = threads.submit(executor.map, [task])
        for epoch in (1, 2):
            wait_until(lambda n=epoch: len(read_elapsed_seconds(checkpoint)) == n or future.done())
            assert not future.done(), future.result()
            worker_pids = read_archive(checkpoint)[0]
            kill_process(worker_by_pid[worker_pids[-1]])
        wait_until(lambda: "Waiting for workers" in capsys.readouterr().err)
        (replacement,) = start_workers(1).workers
        assert future.result(120) == [[*worker_pids, replacement.pid]]
    assert sorted(worker_pids) == sorted(worker_by_pid)
    assert not list(checkpoint.parent.iterdir())


def test_unreachable_scheduler_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(cluster, "CONNECT_TIMEOUT_SECONDS", 0.3)
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        monkeypatch.setenv("SGDLAB_DASK", f"tcp://127.0.0.1:{unused_socket.getsockname()[1]}")
        with pytest.raises(StudyError, match="SGDLAB_DASK: cannot connect to"):
            CachingExecutor(Store(tmp_path)).map([SquareTask(number=1)])
