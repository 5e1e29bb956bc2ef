"""Local worker processes: their reuse, their failures, and their effects on the caller."""

import importlib
import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import psutil
import pytest

from sgdlab.execution.process_pool import ProcessPool
from sgdlab.utils.errors import StudyError
from sgdlab.utils.inline_classes import (
    load_inline_class,
    open_inline_registry,
    register_inline_class,
)
from tests.helpers import ROOT, wait_until


def run_in_new_pool(action):
    with ProcessPool(1) as pool:
        return pool.run(action)


def test_killed_worker_is_retried_once(tmp_path):
    def log_and_die(log, kill_count):
        with log.open("a") as file:
            file.write(".")
        if len(log.read_text()) <= kill_count:
            os.kill(os.getpid(), signal.SIGKILL)
        return "finished"

    assert run_in_new_pool(partial(log_and_die, tmp_path / "once", 1)) == "finished"
    with pytest.raises(StudyError, match=r"^a worker was killed twice[^\n]*$"):
        run_in_new_pool(partial(log_and_die, tmp_path / "always", 9))
    assert (tmp_path / "always").read_text() == ".."


def test_reused_worker_gets_the_current_environment_and_inline_classes(monkeypatch):
    monkeypatch.setenv("TEST_REMOVED", "1")
    worker_pid = run_in_new_pool(os.getpid)
    monkeypatch.delenv("TEST_REMOVED")
    monkeypatch.setenv("TEST_ADDED", "2")
    with open_inline_registry():
        path = register_inline_class(type("Inline", (), {"value": 3, "__module__": "__main__"}))
        values = run_in_new_pool(
            lambda: (
                os.getpid(),
                os.environ.get("TEST_REMOVED"),
                os.environ["TEST_ADDED"],
                load_inline_class(path).value,
            )
        )
    assert values == (worker_pid, None, "2", 3)


def test_workers_are_replaced_if_their_imports_may_be_outdated(tmp_path, monkeypatch):
    def read_value():
        return importlib.import_module("local_module").VALUE

    monkeypatch.setattr(sys, "path", ["", *sys.path])
    for value, name in enumerate("ab"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        Path("local_module.py").write_text(f"VALUE = {value}")
        assert run_in_new_pool(read_value) == value
    Path("local_module.py").write_text("VALUE = 'edited'")
    try:
        assert read_value() == run_in_new_pool(read_value) == "edited"
    finally:
        del sys.modules["local_module"]


SCRIPT_WITHOUT_MAIN_GUARD = """
import gc, multiprocessing, os, signal, sys, time, warnings
from functools import partial
from pathlib import Path
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.progress import ProgressBar
from sgdlab.execution.store import Store
from tests.task_support import SquaresJob

def get_process_state():
    start_method = multiprocessing.get_start_method(allow_none=True)
    handler = signal.getsignal(signal.SIGINT)
    return gc.get_threshold(), start_method, handler, list(warnings.filters), dict(os.environ)

def interrupt_parent():
    Path(sys.argv[1], "pid").write_text(str(os.getpid()))
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)

signal.signal(signal.SIGINT, signal.default_int_handler)
store, job = Store(Path(sys.argv[1])), SquaresJob(numbers=[3])
initial_state = get_process_state()
try:
    with CachingExecutor(store) as executor:
        executor.run_concurrently([partial(executor.run_in_worker, interrupt_parent)] * 3)
except KeyboardInterrupt:
    print("interrupted")
with ProgressBar(store, lambda: [job]) as bar, CachingExecutor(store, progress=bar) as executor:
    print(job.compute(executor), executor.run_in_worker(partial(abs, -1)))
assert get_process_state() == initial_state
"""


def test_script_continues_after_an_interrupt_and_keeps_its_process_state(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    (directory := tmp_path / "empty").mkdir()
    (store_directory := tmp_path / "store").mkdir()
    import_paths = os.pathsep.join([str(ROOT / "src"), str(ROOT)])
    process = subprocess.run(
        [sys.executable, script, store_directory],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": import_paths, "SGDLAB_WORKERS": "1"},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert process.stderr == "Study: 1 of 1 runs |##########| 100%\n"
    assert process.stdout == "interrupted\n[[9]] 1\n"
    assert not list(directory.iterdir())
    wait_until(lambda: not psutil.pid_exists(int((store_directory / "pid").read_text())))
