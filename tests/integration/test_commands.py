"""`run`, `status`, `ranking` and `load_results` in this process, on a problem that `-S` adds."""

import errno
import os
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from sgdlab import load_results
from sgdlab.api.output_directory import lock_output_directory
from sgdlab.cli import main
from sgdlab.core.checkpoints import read_archive, write_archive
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.process_pool import ProcessPool
from sgdlab.execution.store import Store
from sgdlab.execution.worker import get_library_versions
from sgdlab.pipeline.planning import plan_pipeline
from sgdlab.pipeline.results_lock import lock_results
from sgdlab.pipeline.run import run_study
from sgdlab.pipeline.status import print_status
from sgdlab.tuning.jobs import VariantJob
from sgdlab.utils import locks
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import read_json
from tests.helpers import ROOT, wait_until

TOY_PROBLEM_SOURCE = """
import torch
import sgdlab

class Toy(sgdlab.Problem):
    def data(self, rng):
        x = torch.tensor(rng.normal(size=(48, 3)), dtype=torch.float32)
        y = x.sum(1, keepdim=True)
        return {"train": (x[:32], y[:32]), "validation": (x[32:40], y[32:40]),
                "test": (x[40:], y[40:])}

    def model(self, data):
        return torch.nn.Linear(3, 1)

    def loss(self, model, x, y):
        return torch.nn.functional.mse_loss(model(x), y)

class BrokenFigures(Toy):
    def figures(self, results):
        return 1 / 0
"""
TOY_ENTRY = (
    "{class: own_problems.toy.Toy, epochs: 3, seeds: 1, keep_weights: true, "
    "tuning: {trials: 1, confirm: 0}, variants: {small: {batch_size: 8}}}"
)
OVERRIDES = [
    "experiments=[toy]",
    "optimizers=[sgd,adam]",
    "device=cpu",
    f"+problems.toy={TOY_ENTRY}",
]


def run_toy(*overrides, output_directory=None):
    run_study(["toy"], [*OVERRIDES, *overrides], output_directory)


def list_stored_files():
    return {file: file.stat().st_mtime_ns for file in Path(".store/finished").iterdir()}


def collect_new_runs(*overrides):
    """Return the outcomes that `run_toy` with `overrides` adds to the store."""
    initial_files = list_stored_files()
    run_toy(*overrides)
    new_files = list_stored_files().items() - initial_files.items()
    keys = [file.stem for file, _ in new_files if file.suffix == ".zip"]
    return [Store.for_study().get(key)["result"] for key in keys]


def read_record(optimizer):
    return read_json(Path(f"runs/train/toy/{optimizer}.json"))["small"]


@pytest.fixture(autouse=True)
def _toy_study(user_code_directory, monkeypatch):
    """Without worker processes or rendered figures, which would take most of the time."""
    shutil.copy(ROOT / "params.yaml", user_code_directory)
    Path("own_problems/toy.py").write_text(TOY_PROBLEM_SOURCE)
    Path("images").mkdir()
    monkeypatch.setenv("SGDLAB_WORKERS", "1")
    monkeypatch.setattr(ProcessPool, "run", lambda _, action: action())
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


def test_a_problem_from_the_command_line_has_results_until_a_plan_drops_it(capsys):
    run_toy("problems.toy.seeds=2", "problems.toy.tuning.trials=3")
    assert capsys.readouterr().out.endswith("The tables are in metrics\n")
    results = load_results(".")
    runs = results.runs
    assert list(runs.problem) == ["toy"] * 4
    assert list(runs.steps) == [3 * 32 // 8] * 4
    means = dict(runs.groupby("optimizer").validation_loss.mean())
    assert read_json(Path("metrics/toy.json")) == {"small": pytest.approx(means, rel=1e-5)}
    assert list(results.ranking.optimizer) == sorted(means, key=means.get)
    record = read_record("sgd")
    assert {"lr": runs.lr[0]} == record["tuning"]["chosen"]
    assert get_library_versions().items() <= record["runs"][0]["provenance"]["versions"].items()
    elapsed_seconds = Store.for_study().get(record["runs"][0]["key"])["laps"]
    curve = results.curves.query("optimizer == 'sgd' and seed == 0")
    assert list(curve.seconds) == pytest.approx(elapsed_seconds[1:])
    reached = runs.dropna(subset="steps_to_target")
    assert len(reached) >= 2
    assert reached.eval("0 <= steps_to_target <= steps and seconds_to_target <= seconds").all()
    assert results.trials[["lr", "steps", "seconds"]].notna().all(axis=None)
    main(["ranking"])
    best = results.ranking.optimizer[0]
    pattern = rf"toy, small: validation_loss; target: .*\n.*\n +{best} .* best"
    assert re.search(pattern, capsys.readouterr().out)
    plan_pipeline()
    assert load_results(".").runs.empty


def test_another_seed_or_grid_point_trains_only_new_runs(capsys):
    overrides = ["optimizers=[sgd]", "+methods.sgd.grids.toy={lr:[0.01,0.03]}"]
    overrides += ["problems.toy.tuning.trials=2"]
    run_toy(*overrides)
    overrides += ["problems.toy.seeds=2"]
    print_status([], [*OVERRIDES, *overrides])
    finished_count = len(read_record("sgd")["tuning"]["trials"]) + 1
    assert re.search(rf"toy +{finished_count} +1 .*\n1 to compute", capsys.readouterr().out)
    (run,) = collect_new_runs(*overrides)
    assert [other["curve"] == run["curve"] for other in read_record("sgd")["runs"]] == [False, True]
    print_status([], [*OVERRIDES, *overrides])
    assert "Nothing is left to compute" in capsys.readouterr().out
    overrides += ["methods.sgd.grids.toy.lr=[0.03,0.01,1e-9]", "problems.toy.tuning.trials=3"]
    trials = [run for run in collect_new_runs(*overrides) if "step_loss" in run["curve"][1]]
    assert {run["settings"]["lr"] for run in trials} & {0.01, 0.03, 1e-9} == {1e-9}


def test_final_runs_do_not_wait_for_the_trials_of_another_variant(monkeypatch):
    tune, train, small_variant_trained = VariantJob.tune, VariantJob.train, threading.Event()

    def tune_large_variant_last(job, executor):
        if isinstance(executor, CachingExecutor) and job.config.batch_size == 16:
            assert small_variant_trained.wait(60)
        return tune(job, executor)

    def train_and_notify(job, executor, tuning):
        record = train(job, executor, tuning)
        if isinstance(executor, CachingExecutor):  # not a dry run
            small_variant_trained.set()
        return record

    monkeypatch.setattr(VariantJob, "tune", tune_large_variant_last)
    monkeypatch.setattr(VariantJob, "train", train_and_notify)
    run_toy("optimizers=[sgd]", "+problems.toy.variants.large={batch_size: 16}")
    records = read_json(Path("runs/train/toy/sgd.json"))
    steps = {name: record["runs"][0]["curve"][-1]["steps"] for name, record in records.items()}
    assert steps == {"small": 12, "large": 6}


def test_an_experiment_in_which_every_optimizer_diverges_is_reported(capsys):
    run_toy("optimizers=[sgd]", "+methods.sgd.grids.toy={lr:1e39}")
    assert "Every optimizer diverged" in capsys.readouterr().out
    assert read_json(Path("metrics/toy.json")) == {"small": {"sgd": "diverged"}}


def test_an_unknown_experiment_is_rejected():
    with pytest.raises(StudyError, match=r"replay is not among the `experiments` that run.*: toy"):
        run_study(["replay"], OVERRIDES, None)


def test_a_figure_that_fails_does_not_stop_other_training(capsys):
    overrides = [*OVERRIDES, f"+problems.broken={TOY_ENTRY}", "experiments=[broken,toy]"]
    overrides += ["problems.broken.class=own_problems.toy.BrokenFigures", "problems.toy.seeds=30"]
    with pytest.raises(StudyError, match="ZeroDivisionError"):
        run_study([], overrides, None)
    print_status([], overrides)
    assert "Nothing is left to compute" in capsys.readouterr().out


def test_a_full_run_removes_the_outputs_of_a_problem_that_is_not_listed():
    run_toy()
    Path("plots/toy/mine.png").write_text("mine")
    overrides = [*OVERRIDES, f"+problems.other={TOY_ENTRY}", "experiments=[other]"]
    with pytest.MonkeyPatch.context() as patch:  # the page embeds the figures' files
        patch.setattr("matplotlib.figure.Figure.savefig", lambda _, file, **__: file.write(b"x"))
        run_study([], overrides, None)
    assert list(Path().glob("[mpr]e*/toy*")) == []
    assert list(Path("plots/toy").iterdir()) == [Path("plots/toy/mine.png")]
    assert set(load_results(".").runs.problem) == {"other"}


def test_a_second_command_trains_but_writes_nothing_until_the_first_has_ended(monkeypatch):
    monkeypatch.setattr(locks, "QUIET_SECONDS", 0.01)
    run_toy()
    records = {file: file.read_bytes() for file in Path("runs").rglob("*.json")}
    with ThreadPoolExecutor() as threads, lock_results(lambda: None):
        future = threads.submit(run_toy, "problems.toy.epochs=1")
        wait_until(lambda: len(list(Path(".store/finished").glob("*.pt"))) == 4 or future.done())
        assert {file: file.read_bytes() for file in records} == records
    future.result()
    assert list(load_results(".").runs.epoch) == [1, 1]


def test_an_interrupted_command_resumes_and_its_output_is_portable(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("sgdlab.pipeline.publish.export_run_details", interrupt)
        run_toy(output_directory=Path("out"))
    stored_files = list_stored_files()
    Path("out/notes.txt").write_text("mine")
    run_toy(output_directory=Path("out"))
    assert list_stored_files() == stored_files
    assert Path("out/notes.txt").read_text() == "mine"
    with pytest.raises(StudyError, match="results of a command with other arguments"):
        run_toy("problems.toy.epochs=1", output_directory=Path("out"))
    files = [file for file in Path("out").rglob("*") if file.is_file()]
    assert not [file for file in files if bytes(tmp_path) in file.read_bytes()]

    shutil.move("out", "moved")
    paths = [Path(path) for path in load_results("moved").runs.weights]
    assert [path.parent for path in paths] == [tmp_path / "moved/weights"] * 2
    assert torch.load(paths[0])["weight"].shape == (1, 3)
    paths[0].write_bytes(b"corrupt")
    stored_weights = tmp_path / ".store/finished" / paths[0].name
    assert load_results("moved").runs.weights[0] == str(stored_weights)
    shutil.rmtree(".store")
    assert list(load_results("moved").runs.weights.isna()) == [True, False]


def test_an_output_directory_is_never_a_users_or_another_commands():
    directory = Path("out")
    with lock_output_directory(directory, "failed before its first result"):
        pass
    with lock_output_directory(directory, "first"):
        (directory / "losses.csv").write_text("first")
        with pytest.raises(StudyError, match="other arguments"):
            lock_output_directory(directory, "second").__enter__()
    for path in (Path("own_problems"), Path("params.yaml")):
        with pytest.raises(StudyError, match="is not an empty directory"):
            lock_output_directory(path, "first").__enter__()
    assert not list(Path("own_problems").glob(".*"))


@pytest.mark.parametrize("has_digest", [True, False])
def test_corrupt_weights_are_never_returned_and_are_retrained(has_digest, capsys):
    run_toy()
    truncated, altered = files = [Path(path) for path in load_results(".").runs.weights]
    contents = [file.read_bytes() for file in files]
    if not has_digest:
        for entry_file in (file.with_suffix(".zip") for file in files):
            entry = read_archive(entry_file)
            del entry["attachment_digest"]
            write_archive(entry_file, entry)
        assert list(load_results(".").runs.weights) == list(map(str, files))
    expected = [torch.load(file) for file in files]
    truncated.write_bytes(contents[0][:-100])
    altered.write_bytes(contents[1].replace(expected[1]["weight"].numpy().tobytes(), bytes(12)))
    assert load_results(".").runs.weights.isna().all()
    assert f"Ignoring the corrupt weights {truncated}" in capsys.readouterr().err
    run_toy()
    torch.testing.assert_close([torch.load(p) for p in load_results(".").runs.weights], expected)


def test_a_read_only_store_serves_its_runs(monkeypatch, capsys):
    run_toy()
    Path(".store/paces.jsonl").unlink()

    def deny_writes(function, is_write=lambda *_, **__: True):
        def guarded(path, *args, **kwargs):
            if is_write(*args, **kwargs) and ".store" in path.absolute().parts:
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return function(path, *args, **kwargs)

        return guarded

    monkeypatch.setattr(
        Path, "open", deny_writes(Path.open, lambda mode="r", *_, **__: "r" not in mode)
    )
    for name in ("mkdir", "unlink"):
        monkeypatch.setattr(Path, name, deny_writes(getattr(Path, name)))
    print_status(["toy"], OVERRIDES)
    assert "Nothing is left to compute" in capsys.readouterr().out
    run_toy()
    assert load_results(".").runs[["seconds", "weights"]].notna().all(axis=None)
    os.truncate(Path(load_results(".").runs.weights[0]).with_suffix(".zip"), 10)
    print_status(["toy"], OVERRIDES)
    assert "1 to compute" in capsys.readouterr().out
    with pytest.raises(StudyError, match=r"cannot write .*Read-only file system"):
        run_toy()
