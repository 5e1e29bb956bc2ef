"""Real pipelines, killed at random moments. `KILLS=20 pytest -k killed` repeats that more often."""

import os
import random
import re
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import pytest

from sgdlab.pipeline.params_file import dump_yaml, read_yaml
from tests.helpers import wait_until

STAGES = ["tune@autoencoder-hb", "train@resnet-hb", "train@autoencoder-hb"]
DISCARD_OUTPUT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


@pytest.fixture(scope="module")
def long_study(finished_study, tmp_path_factory):
    """A study whose `STAGES` last long enough to be killed midway, after an uninterrupted run."""
    study = finished_study.copy(tmp_path_factory.mktemp("long"))
    study.set_params({"experiments": ["autoencoder", "resnet"], "optimizers": ["hb"]})
    study.set_params({"replay": None, "autoencoder.widths": [500, 250, 30]})
    study.set_params({"quick.autoencoder.epochs": 20, "quick.autoencoder.tuning.epochs": 5})
    study.set_params({"quick.autoencoder.tuning.trials": 4, "quick.autoencoder.train_images": 640})
    study.set_params({"quick.resnet.epochs.decay8": 20})
    study.repro("train")
    return study


def remove_stage_results(study, stage):
    """Leave DVC and the store nothing from which to restore the output of `stage`."""
    lock = read_yaml(study / "dvc.lock")
    (study / lock["stages"].pop(stage)["outs"][0]["path"]).unlink()
    (study / "dvc.lock").write_text(dump_yaml(lock))
    for directory in (".dvc/cache/runs", ".store"):
        shutil.rmtree(study / directory)


def restore_sigint():
    """A process that a script started with `&` inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.mark.parametrize("number", range(int(os.environ.get("KILLS", "3"))))
def test_a_killed_pipeline_resumes_to_identical_bytes(number, long_study, tmp_path):
    study, stage = long_study.copy(tmp_path), STAGES[number % len(STAGES)]
    remove_stage_results(study, stage)
    process = study.start(
        "dvc", "repro", stage, start_new_session=True, preexec_fn=restore_sigint, **DISCARD_OUTPUT
    )
    # Each of these stages writes dozens of checkpoints. Counting them suits any machine's speed.
    rng, checkpoints = random.Random(number), set()
    checkpoint_count = rng.randint(2, 10)

    def has_enough_checkpoints():
        for file in (study / ".store/unfinished").glob("*.epoch"):
            with suppress(FileNotFoundError):
                checkpoints.add((file, file.stat().st_mtime_ns))
        return len(checkpoints) >= checkpoint_count

    wait_until(has_enough_checkpoints)
    time.sleep(rng.uniform(0, 0.05))
    # Ctrl-C, SIGKILL to DVC alone, which orphans its stage, or SIGKILL to the process group.
    match (number + number // len(STAGES)) % 3:
        case 0:
            os.killpg(process.pid, signal.SIGINT)
        case 1:
            process.kill()
        case 2:
            os.killpg(process.pid, signal.SIGKILL)
    assert process.wait(60) != 0
    wait_until(lambda: not study.list_processes(), 20)
    stored_tasks = study.list_stored_tasks()
    # A kill between two runs leaves no checkpoint, but a finished run beside the data's checksum.
    assert study.read_files(".store/unfinished") or len(stored_tasks) > 1
    assert study.repro("train") == {stage}
    assert stored_tasks.items() <= study.list_stored_tasks().items()
    assert study.read_files("runs") == long_study.read_files("runs")
    # Only a run that was killed after it was stored, but before its cleanup, leaves a file.
    assert {file.stem for file in (study / ".store/unfinished").iterdir()} <= stored_tasks.keys()


@pytest.mark.parametrize("shell", ["/bin/sh", "/bin/bash"])
def test_a_stage_that_is_still_importing_exits_with_dvc(shell, study):
    study.environment["SHELL"] = shell
    blocking_code = "import pathlib, time; pathlib.Path('importing').touch(); time.sleep(600)\n"
    study.append("src/sgdlab/pipeline/layout.py", blocking_code)
    process = study.start("dvc", "repro", "plan", **DISCARD_OUTPUT)
    try:
        wait_until((study / "importing").exists)
        process.kill()
        process.wait()
        wait_until(lambda: not study.list_processes(), 20)
    finally:
        study.kill_processes()


def test_a_full_disk_gives_a_clear_error_and_corrupts_nothing(long_study, tmp_path):
    study, command = long_study.copy(tmp_path), "python -m stages.train resnet hb"
    shutil.rmtree(study / ".store")
    output = study.run("bash", "-c", f"ulimit -f 50; {command}", expect_failure=True)
    assert re.search(r"sgdlab: cannot write .*\.store/unfinished/", output)
    assert "Traceback" not in output
    assert study.read_files("runs") == long_study.read_files("runs")
    # The stage exits at once, and may interrupt another run's write. That run cleans up.
    study.run(*command.split())
    assert study.read_files("runs") == long_study.read_files("runs")
    assert not list((study / ".store/unfinished").glob("*.partial"))
