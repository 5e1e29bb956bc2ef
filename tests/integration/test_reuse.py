"""A user's problem under the real DVC: its outputs, and the reuse of its stored runs."""

import json
import re
import shutil

import pytest

from sgdlab import load_results
from sgdlab.core.checkpoints import read_archive
from sgdlab.pipeline.scaffold import create_study
from tests.helpers import wait_until
from tests.integration.study import (
    Study,
    add_table_problem,
    list_executed_stages,
    write_table_rows,
)


def count_table_runs(study):
    record = study.read_json("runs/train/table/hb.json")["small"]
    return len(record["tuning"]["trials"]) + len(record["runs"])


@pytest.fixture(scope="module")
def finished_table_study(tmp_path_factory):
    """A study whose only experiment has ever been `table`, after `dvc exp run` and a commit."""
    study = Study(tmp_path_factory.mktemp("table") / "study")
    create_study(study.directory)
    add_table_problem(study)
    study.set_params({"optimizers": ["hb"], "device": "cpu"})
    study.environment["SGDLAB_WORKERS"] = "1"
    study.output = study.run("dvc", "exp", "run", "-S", "experiments=[table]")
    study.commit()
    return study


@pytest.fixture
def study(finished_table_study, tmp_path):
    copy = finished_table_study.copy(tmp_path)
    copy.environment["SGDLAB_WORKERS"] = "1"
    return copy


def test_a_study_of_one_problem_has_only_its_outputs_and_keeps_its_input_out_of_git(
    finished_table_study, study
):
    output = finished_table_study.output
    assert len(list_executed_stages(output)) == 9
    assert re.search(r"table: validation loss.*\n +hb\nsmall .*\n\nThe report is in", output)
    assert "is empty" not in output
    assert "../plots/table/curves_small.png" in (study / "report/README.md").read_text()
    assert "Claims" not in (study / "report/index.html").read_text()
    assert set(load_results(study.directory).curves.problem) == {"table"}
    assert "table.csv" not in study.run("git", "log", "--all", "--name-only")
    assert not re.search("failed|error|warning", study.run("dvc", "plots", "diff"), re.I)
    assert study.repro() == set()


def test_dvc_trains_nothing_that_another_machine_has_stored(study, tmp_path):
    study.set_params({"problems.table.seeds": 3})
    remote = study.copy(tmp_path / "remote")
    for directory in (".git", ".dvc"):
        shutil.rmtree(remote / directory)
    assert len(remote.collect_new_runs("sgdlab", "run", "--store-only")) == 1
    shutil.copytree(remote / ".store/finished", study / ".store/finished", dirs_exist_ok=True)
    assert study.collect_new_runs("dvc", "repro", "train@table-hb") == []
    assert len(study.read_json("runs/train/table/hb.json")["small"]["runs"]) == 3


def test_a_changed_input_file_retrains_its_problem(study):
    write_table_rows(study, seed=1)
    initial_tasks = study.list_stored_tasks()
    assert study.repro("train") == {"plan", "subsample@table", "tune@table-hb", "train@table-hb"}
    new_tasks = study.list_stored_tasks().items() - initial_tasks.items()
    assert len(new_tasks) == count_table_runs(study) + 2  # the data's checksum, and the signature
    assert list(json.loads(study.run("dvc", "status", "--json"))) == ["plot@table"]


def test_a_killed_queued_experiment_resumes(study):
    # The second seed blocks in its third epoch for as long as the file `hold` exists.
    blocking_method = f"""
    def draw_augmentations(self, indices, rng):
        import os, time
        self.epoch = getattr(self, "epoch", 0) + 1
        with open({str(study / "epochs")!r}, "a") as log:
            print(self.seed_labels[1], file=log)
        blocks = (self.seed_labels[1], self.epoch) == (1, 3)
        while blocks and os.path.exists({str(study / "hold")!r}):
            time.sleep(0.1)
        return super().draw_augmentations(indices, rng)
    """
    study.append("own_problems/table.py", blocking_method)
    study.set_params({"problems.table.epochs": 4, "problems.table.tuning.trials": 1})
    (study / "hold").touch()
    (study / "epochs").touch()
    queue_command = "dvc", "exp", "run", "--queue", "train@table-hb", "-n"

    def read_seeds_by_epoch():
        return [line for line in (study / "epochs").read_text().split() if line.isdecimal()]

    def read_curves():
        runs = study.read_json("runs/train/table/hb.json")["small"]["runs"]
        return [run["curve"] for run in runs]

    try:
        study.run(*queue_command, "killed")
        study.run("dvc", "queue", "start")
        wait_until(lambda: len(read_seeds_by_epoch()) == 4 + 3, 600)
        study.run("dvc", "queue", "kill", "--force", "killed")
        wait_until(lambda: "Running" not in study.run("dvc", "queue", "status"))
        (checkpoint,) = (study / ".store/unfinished").glob("*.epoch")
        assert read_archive(checkpoint)[0][-1]["epoch"] == 2
        (study / "hold").unlink()
        # `--run-all` does not wait for an experiment that an idle worker takes as it lists them.
        study.kill_processes()
        study.run(*queue_command, "resumed")
        study.run("dvc", "exp", "run", "--run-all")
    finally:
        study.kill_processes()
    assert read_seeds_by_epoch() == ["0"] * 4 + ["1"] * 5  # only the interrupted epoch is repeated
    study.run("dvc", "exp", "apply", "resumed")
    resumed_curves = read_curves()
    shutil.rmtree(study / ".store")
    study.run("python", "-m", "stages.train", "table", "hb")
    assert resumed_curves == read_curves()
