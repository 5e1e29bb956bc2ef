"""A tiny copy of the real pipeline, run by the real DVC."""

import json
import re
import shlex
import shutil
from statistics import fmean

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML

from sgdlab import load_results
from sgdlab.execution.store import Store
from sgdlab.execution.worker import get_library_versions
from sgdlab.pipeline.layout import OUTPUT_DIRECTORIES
from sgdlab.pipeline.params_file import read_yaml
from tests.helpers import ROOT, read_code_blocks, wait_until
from tests.image_support import create_irregular_directory, write_image
from tests.integration.study import list_executed_stages

PLOT_JOBS = {"plot/linreg", "plot/autoencoder", "fit_slopes", "plot_replay", "report"}


def compute_final_mean(study, experiment, optimizer, variant, column):
    """Return the mean over seeds of `column` at the last epoch, as metrics/ rounds it."""
    runs = study.read_json(f"runs/train/{experiment}/{optimizer}.json")[variant]["runs"]
    return pytest.approx(fmean(run["curve"][-1][column] for run in runs), rel=1e-5)


def find_changed_jobs(study):
    """Plan again, and return the names of the job files that change."""
    initial_files = study.read_files("runs/jobs").items()
    study.run("python", "-m", "stages.plan")
    changed_files = study.read_files("runs/jobs").items() - initial_files
    return {path.relative_to("runs/jobs").with_suffix("").as_posix() for path, _ in changed_files}


def test_the_outputs_have_their_documented_shape(finished_study):
    study, optimizers = finished_study, ["sgd", "hb"]
    assert len(read_yaml(study / "dvc.lock")["stages"]) == 18
    assert study.read_json("metrics/autoencoder.json") == {
        "batch8": {
            name: compute_final_mean(study, "autoencoder", name, "batch8", "train_loss")
            for name in optimizers
        }
    }
    rates = pd.read_csv(study / "metrics/linear/rates.csv").query("batch_size == 1")
    for search, name in {"sources": "linreg", "wide": "linreg_wide", "exact": "exact"}.items():
        slopes = {
            optimizer: np.polyfit(np.log(rows.kappa), -np.log(rows.rate), 1)[0]
            for optimizer, rows in rates[rates.search == search].groupby("optimizer")
        }
        assert list(study.read_json(f"metrics/{name}.json")["gaussian"]) == optimizers
        assert study.read_json(f"metrics/{name}.json") == {"gaussian": pytest.approx(slopes, 1e-4)}
    replay = study.read_json("metrics/replay.json")
    assert {name: {k: list(v) for k, v in rows.items()} for name, rows in replay.items()} == {
        "linreg": {"gaussian": optimizers},
        "autoencoder": {"batch8": optimizers},
        "resnet": {},
    }
    record = study.read_json("runs/train/autoencoder/hb.json")["batch8"]
    assert record["tuning"] == study.read_json("runs/tuning/autoencoder/hb.json")["batch8"]
    for name in ("autoencoder/curves.csv", "replay/autoencoder_curves.csv"):
        header = (study / "plots" / name).read_text().splitlines()[0].split(",")
        assert {"epoch", "steps", "train_loss"} < set(header) & set(record["runs"][0]["curve"][-1])
    assert "replayed" in (study / "report/index.html").read_text()
    assert {path.name for path in (study / "results").iterdir()} == {
        *("index.json", "linreg", "autoencoder", "replay")
    }
    assert not study.read_files(".store/unfinished")


def test_a_second_repro_runs_nothing_despite_stray_files_and_windows_line_endings(study):
    for directory in ("src/sgdlab", "own_optimizers", "images", "plots", "results/linreg"):
        for name in (".DS_Store", "._plan.py", "Thumbs.db", "plan.py~", ".plan.py.swp"):
            (study / directory / name).write_text("stray")
    assert study.run("git", "status", "--short") == ""
    path = study / "params.yaml"
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert study.repro() == set()


def test_sgdlab_run_on_one_worker_writes_the_same_bytes_as_dvc(study, finished_study):
    study.run("git", "reset", "--soft", "HEAD~")  # each run records the commit that computed it
    for directory in (".store", ".dvc", "runs", *OUTPUT_DIRECTORIES):
        shutil.rmtree(study / directory)
    study.environment["SGDLAB_WORKERS"] = "1"
    study.run("sgdlab", "run", "--store-only", "replay")
    assert study.list_stored_tasks()
    assert not study.read_files("runs", *OUTPUT_DIRECTORIES)
    assert "The report is in report/index.html\n" in study.run("sgdlab", "run")
    for directory in ("runs", *OUTPUT_DIRECTORIES):
        assert study.read_files(directory) == finished_study.read_files(directory)


def test_a_code_edit_changes_only_the_jobs_that_import_it(study):
    for name in ("utils/errors.py", "training/loop.py", "report/export.py"):
        study.append(f"src/sgdlab/{name}", '\n# A comment\n"""and a docstring"""\n')
    assert study.repro() == {"plan"}
    study.append("src/sgdlab/problems/autoencoder/figures.py", "EDITED = 1")
    study.append("stages/tune.py", "# only a comment")
    assert find_changed_jobs(study) == {"plot/autoencoder"}
    study.append("src/sgdlab/report/export.py", "EDITED = 1")
    output = study.run("python", "-m", "stages.plot", "autoencoder", expect_failure=True)
    assert "the code has changed since the study was planned" in output
    assert find_changed_jobs(study) == PLOT_JOBS
    study.append("src/sgdlab/problems/autoencoder/kernels/blocks.py", "EDITED = 1")
    changed_jobs = find_changed_jobs(study) - PLOT_JOBS
    assert all("autoencoder" in name for name in changed_jobs)
    assert {"train/autoencoder/hb", "replay/autoencoder"} < changed_jobs


def test_a_changed_grid_reruns_one_optimizer_and_shows_in_the_diffs(study):
    output = study.run("dvc", "exp", "run", "-S", "methods.sgd.grids.autoencoder.lr=1e-5")
    assert list_executed_stages(output) == {
        *("plan", "tune@autoencoder-sgd", "train@autoencoder-sgd", "plot@autoencoder", "report")
    }
    difference = json.loads(study.run("dvc", "metrics", "diff", "--json"))
    assert {file: list(keys) for file, keys in difference.items()} == {
        "metrics/autoencoder.json": ["batch8.sgd"]
    }
    expected = compute_final_mean(study, "autoencoder", "sgd", "batch8", "train_loss")
    assert difference["metrics/autoencoder.json"]["batch8.sgd"]["new"] == expected
    assert not re.search("failed|error|warning", study.run("dvc", "plots", "diff"), re.I)
    page = (study / "dvc_plots/index.html").read_text()
    assert all(text in page for text in ("Autoencoder training loss", "#E69F00", "HEAD"))


def test_a_removed_optimizer_and_experiment_leave_the_outputs(study, finished_study):
    (user_file := study / "plots/linear/mine.png").write_text("mine")
    study.set_params({"optimizers": ["sgd"], "experiments": ["autoencoder"]})
    assert study.repro() == {
        *("plan", "replay@autoencoder", "plot@autoencoder", "fit_slopes", "plot_replay", "report")
    }
    assert study.run("dvc", "status", "--json") == "{}\n"
    expected = finished_study.read_json("metrics/autoencoder.json")["batch8"]["sgd"]
    assert study.read_json("metrics/autoencoder.json") == {"batch8": {"sgd": expected}}
    assert study.read_json("metrics/exact.json") == {}
    assert not (study / "metrics/linreg.json").exists()
    assert [path.name for path in (study / "results/linreg").iterdir()] == [".gitkeep"]
    assert {path.name for path in user_file.parent.iterdir()} == {"mine.png", "rates.csv"}
    tables = study.read_files("metrics", "results").values()
    assert not any(re.search(rb"\bhb\b", content) for content in tables)
    assert not re.search("failed|error|warning", study.run("dvc", "plots", "diff"), re.I)


def test_the_documented_commands_show_the_changed_parameter_and_keep_a_users_file(study):
    (user_file := study / "plots/linear/mine.txt").write_text("mine")
    (block,) = (block for block in read_code_blocks("recipes.md", "sh") if "dvc exp diff" in block)
    log, *outputs = (study.run(*shlex.split(command)) for command in block.splitlines())
    assert not any("autoencoder" in stage for stage in list_executed_stages(log))
    assert user_file.read_text() == "mine"
    slope = f"{study.read_json('metrics/linreg.json')['gaussian']['hb']:.5g}"
    assert re.search(r"linreg.log2_kappa.to +6 +7", outputs[0])
    assert re.search(rf"workspace .* {slope} +7 ", outputs[1])
    for output in outputs:
        assert slope in output
        assert max(map(len, output.splitlines())) <= 125


def test_a_diverging_grid_is_lowered_and_a_diverged_experiment_is_reported(study):
    diverging_grid = {"lr": [1e39, 1e40]}
    study.set_params({"optimizers": ["sgd"], "replay": None})
    study.set_params({f"methods.sgd.grids.{n}": diverging_grid for n in ("autoencoder", "sources")})
    variant = {"batch_size": 8, "start": {"lr": 1e39, "momentum": 0.5}}
    study.set_params({"autoencoder.variants.untuned": variant})
    study.run("sgdlab", "run")
    assert study.read_json("metrics/linreg.json") == {"gaussian": {"sgd": "diverged"}}
    assert study.read_json("metrics/autoencoder.json") == {
        "batch8": {"sgd": compute_final_mean(study, "autoencoder", "sgd", "batch8", "train_loss")},
        "untuned": {"sgd": "diverged"},
    }
    assert "untuned (batch 8): SGD diverged." in (study / "report/index.html").read_text()


def test_an_invalid_value_stops_the_pipeline_with_one_message(study):
    study.set_params({"experiments": ["resnet"], "quick.resnet.depth": 21})
    output = study.run("dvc", "repro", expect_failure=True)
    assert "sgdlab: in params.yaml, quick.resnet.depth is 21; must be 6n + 2" in output
    assert list_executed_stages(output) == {"plan"}
    assert "Traceback" not in output
    assert set(load_results(study.directory).runs.problem) == {"autoencoder"}


def test_the_two_optimizers_of_the_manual(study):
    entries = {}
    for block in read_code_blocks("own-optimizer.md", "yaml")[:2]:
        entries |= YAML(typ="safe").load(block)["methods"]
    source = read_code_blocks("own-optimizer.md", "python")[0]
    assert source in (study / "own_optimizers/qhm.py").read_text()
    study.set_params({f"methods.{name}": entry for name, entry in entries.items()})
    study.set_params({"optimizers": ["sgd", "hb", "radam", "qhm"]})
    assert find_changed_jobs(study) - PLOT_JOBS == {
        f"train/{experiment}/{name}" for experiment in ("linreg", "autoencoder") for name in entries
    }
    study.run("sgdlab", "run", "linreg", "autoencoder")
    for name in entries:
        expected = compute_final_mean(study, "autoencoder", name, "batch8", "train_loss")
        assert study.read_json("metrics/autoencoder.json")["batch8"][name] == expected
    assert list(study.read_json("metrics/linreg.json")["gaussian"]) == ["sgd", "hb", "qhm"]
    record = study.read_json("runs/train/autoencoder/qhm.json")["batch8"]
    assert record["runs"][0]["device"] == "cpu kernel"
    assert set(load_results(study.directory).ranking.optimizer) == {"sgd", "hb", "radam", "qhm"}

    study.append("own_optimizers/qhm.py", "EDITED = 1")
    assert find_changed_jobs(study) == {"train/linreg/qhm", "train/autoencoder/qhm"}


def test_a_users_images_train_both_networks_and_stay_out_of_git(study):
    create_irregular_directory(study / "images")
    for key, value in {"source": "folder", "train_images": "all", "test_images": "all"}.items():
        study.set_params({f"quick.{name}.{key}": value for name in ("autoencoder", "resnet")})
    study.set_params({"experiments": ["autoencoder", "resnet"], "optimizers": ["hb"]})
    study.set_params({"replay": None, "images.size": 8, "images.name": "<b>$pets$</b>"})
    study.run("dvc", "exp", "run", "tune@resnet-hb")
    study.run("sgdlab", "run")
    tracked_files = study.run("git", "log", "--all", "--name-only", "--format=", "--", "images")
    assert set(tracked_files.split()) == {"images/README.md"}
    assert not (study / "plots/autoencoder/reconstructions.png").exists()
    assert "samples" not in (study / "runs/train/autoencoder/hb.json").read_text()
    record = study.read_json("runs/train/resnet/hb.json")["decay8"]
    assert record["images"] == {"train": 17, "test": 5, "validation": 2}
    header = (study / "plots/resnet/curves.csv").read_text().splitlines()[0]
    assert set(record["runs"][0]["curve"][-1]) - {"momentum"} < set(header.split(","))
    assert "&lt;b&gt;$pets$&lt;/b&gt;" in (study / "report/index.html").read_text()
    write_image(study / "images/café noir/photo 3.JPG", (0, 90, 0))
    assert study.repro("tune@resnet-hb") == {"plan", "subsample@resnet", "tune@resnet-hb"}


def test_the_resnet_replays_into_a_directory_without_dvc_or_git(study, finished_study):
    for name in (".git", ".dvc", "runs"):
        shutil.rmtree(study / name)
    command = ["python", "-m", "stages", "run", "replay", "-S", "experiments=[resnet]"]
    runs = study.collect_new_runs(*command, "--out", "out")
    assert len(runs) == 2  # the seeds of heavy ball; nothing is tuned
    error = fmean(row["test_error"] for run in runs for row in run["curve"][-2:])
    assert study.read_json("out/metrics/replay.json") == {
        "linreg": {},
        "autoencoder": {},
        "resnet": {"decay8": {"hb": pytest.approx(error, rel=1e-5)}},
    }
    assert (study / "out/plots/replay/resnet_curves.csv").exists()
    provenance = study.read_json("out/provenance.json")
    assert provenance["data"]["replay_resnet"]["images"]["validation"] == 12
    assert study.read_files(*OUTPUT_DIRECTORIES) == finished_study.read_files(*OUTPUT_DIRECTORIES)


@pytest.fixture
def worker_study(study):
    """A study whose runs are new and use worker processes, with its src/ on the path."""
    study.set_params({"kernels": False, "optimizers": ["hb"], "experiments": ["autoencoder"]})
    study.set_params({"methods.hb.grids.autoencoder": {"lr": 0.01, "momentum": 0.5}})
    study.environment["PYTHONPATH"] = str(study / "src")  # as an editable install does
    return study


def break_workspace_code(study):
    (study / "src/sgdlab/training/loop.py").write_text("raise SystemExit('imported the workspace')")


def apply_experiment(study, name):
    """Apply the DVC experiment `name`, and return the curve of its first run."""
    study.run("git", "checkout", ".")
    study.run("dvc", "exp", "apply", name)
    return study.read_json("runs/train/autoencoder/hb.json")["batch8"]["runs"][0]["curve"]


def test_a_temp_experiment_runs_its_own_copy_of_the_code(worker_study):
    study = worker_study
    process = study.start("dvc", "exp", "run", "--temp", "-n", "mine", "train@autoencoder-hb")
    wait_until(
        lambda: list((study / ".dvc/tmp/exps").glob("*/*/runs/jobs")) or process.poll() is not None
    )
    break_workspace_code(study)
    assert process.wait(600) == 0
    assert apply_experiment(study, "mine")[-1]["epoch"] == 3


def test_a_queued_sweep_on_two_workers_runs_its_own_copies_of_the_code(worker_study):
    study, sweep = worker_study, "quick.autoencoder.epochs=2,4"
    study.run("dvc", "exp", "run", "--queue", "-n", "sweep", "train@autoencoder-hb", "-S", sweep)
    break_workspace_code(study)
    try:
        study.run("dvc", "exp", "run", "--run-all", "--jobs", "2")
    finally:
        # With two workers, DVC can lose the message that tells an idle one to stop.
        study.kill_processes()
    assert [apply_experiment(study, f"sweep-{n}")[-1]["epoch"] for n in (1, 2)] == [2, 4]


def test_make_repro_in_a_zip_download_and_after_a_full_disk(study):
    shutil.rmtree(study / ".git")
    (study / ".dvc/tmp/rwlock").write_text('{"write": {"ru')  # as a full disk leaves it
    for name in ("Makefile", "requirements.txt", "pyproject.toml"):
        shutil.copy(ROOT / name, study.directory)
    (study / ".venv").mkdir()
    (study / ".venv/installed").touch()  # so that make uses this test's environment
    study.environment |= {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_CONFIG_NOSYSTEM": "1"}
    (study / "report/index.html").unlink()
    study.run("make", "repro")
    assert (study / "report/index.html").exists()
    assert study.run("git", "log", "--format=%s") == "Start the study\n"


def test_published_results_are_complete_and_rebuild_the_report(study):
    (published := study / "docs/results/quick").joinpath("plots").mkdir(parents=True)
    (published / "plots/old.png").touch()
    record = study.read_json("runs/train/autoencoder/hb.json")["batch8"]
    store, key = Store(study / ".store"), record["runs"][1]["key"]
    entry = store.get(key)
    entry["machine"]["gpu"], entry["versions"]["torch"] = "a worker's GPU", "1.0"
    store.put(key, entry)
    study.run("sgdlab", "publish")
    files = study.read_files("docs/results/quick")
    for path, content in study.read_files(*OUTPUT_DIRECTORIES).items():
        assert files.pop("docs/results/quick" / path) == content
    other_names = {path.name for path in files}
    assert other_names == {"params.yaml", "provenance.json", "runs.zip", "timings.csv"}
    copy, original = load_results(published), load_results(study.directory)
    assert copy.curves.equals(original.curves)
    assert copy.trials.equals(original.trials)
    assert copy.trials.seconds.notna().all()
    provenance = study.read_json("docs/results/quick/provenance.json")
    assert provenance["commit"] == study.run("git", "rev-parse", "HEAD").strip()
    assert provenance["data"]["autoencoder"]["sha256"] == record["data_sha256"]
    assert provenance["hardware"]["gpu"] == "a worker's GPU"
    assert provenance["versions"]["torch"] == f"1.0; {get_library_versions()['torch']}"
    assert provenance["runs_not_in_the_store"] == 0

    shutil.rmtree(study / ".store")
    study.run("sgdlab", "report", published, "--out", "rebuilt")
    for path, content in study.read_files("metrics", "report").items():
        if not path.is_relative_to("metrics/linreg"):  # it holds only a link to metrics/linear
            assert (study / "rebuilt" / path).read_bytes() == content, path
    shutil.unpack_archive(published / "runs.zip", study / ".store/finished")
    assert "Nothing is left to compute" in study.run("sgdlab", "status")
    study.set_params({"seed": 1})
    assert "out of date" in study.run("sgdlab", "publish", expect_failure=True)
