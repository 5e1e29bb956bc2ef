"""Studies that the released commits 7d24c9a and d5658d6 created."""

import re
import shutil

import pytest
import torch

from sgdlab import load_results
from sgdlab.cli import main
from sgdlab.pipeline.params_file import apply_override, read_yaml
from sgdlab.pipeline.plan import plan_study
from sgdlab.pipeline.scaffold import USER_FILES, initialize_repository, list_template_files
from sgdlab.pipeline.upgrade import upgrade_study
from sgdlab.utils.errors import StudyError
from tests.helpers import RELEASED_PARAMS, ROOT, TINY_RELEASED
from tests.integration.study import extract_released_study

TABLES = ("curves", "runs", "trials", "ranking", "gains")
STAGE_NAMES = list(read_yaml(ROOT / "dvc.yaml")["stages"])


def assert_equal_results(actual, expected):
    for name in TABLES:
        assert getattr(actual, name).equals(getattr(expected, name)), name


def add_stages(study, text):
    pipeline = (study / "dvc.yaml").read_text()
    (study / "dvc.yaml").write_text(pipeline.replace("stages:\n", f"stages:\n{text}"))


def test_a_study_of_7d24c9a_loads_keeps_the_users_files_and_runs(tmp_path, finished_study):
    study = extract_released_study("7d24c9a", tmp_path)
    results = load_results(study.directory)
    first_trial = results.trials.iloc[0][["problem", "variant", "optimizer", "lr", "score"]]
    assert list(first_trial) == ["autoencoder", "batch1", "sgd", 0.001, 31.18621]
    assert set(results.trials.query("optimizer == 'asgd'").xi) == {10}
    assert (len(results.curves), len(results.runs), len(results.ranking)) == (320, 40, 0)
    assert results.curves.query("optimizer == 'hb'")[["lr", "momentum"]].notna().all(axis=None)
    assert results.runs.seconds.isna().all()
    with pytest.raises(StudyError, match="holds no results"):
        load_results(study / "src")

    study.set_params(TINY_RELEASED)
    user_edits = {
        "params.yaml": "# my note",
        ".dvc/config": '[remote "mine"]\n    url = ../backup\n',
        ".gitignore": "/thesis/\n",
        "own_optimizers/qhm.py": "# my QHM\n",
        "stages/mine.py": "print('mine')\n",
    }
    for name, text in user_edits.items():
        study.append(name, text)
    study.append("src/sgdlab/common/seeds.py")
    add_stages(study, "  mine: {cmd: python -m stages.mine}\n")
    params = (study / "params.yaml").read_bytes()
    initialize_repository(study.directory)
    assert "run `sgdlab upgrade` first" in study.run("sgdlab", "status", expect_failure=True)

    output = study.run("sgdlab", "upgrade")
    assert re.findall(r"edited (\S+)\. ", output) == ["dvc.yaml", "src/sgdlab/common/seeds.py"]
    assert (study / "src/sgdlab/common/seeds.py.yours").read_text().endswith("# edited\n")
    assert (study / "params.yaml").read_bytes().startswith(params)
    assert all(text in (study / name).read_text() for name, text in user_edits.items())
    assert list(read_yaml(study / "dvc.yaml")["stages"]) == [*STAGE_NAMES, "mine"]
    assert not (study / "src/sgdlab/autoencoder").exists()
    assert not (study / "stages/train_resnet.py").exists()
    for name, template in list_template_files().items():
        if name not in (*USER_FILES, ".gitignore", "dvc.yaml"):
            lines = set((study / name).read_text().splitlines())
            assert lines == set(template.read_text().splitlines())
    assert study.run("sgdlab", "upgrade") == "The study is up to date.\n"
    assert_equal_results(load_results(study.directory), results)
    study.commit()
    assert "data/README.md" in study.run("git", "ls-files")

    shutil.copytree(finished_study / ".store", study / ".store")
    assert study.repro("mine", "subsample@linreg") == {"mine", "plan", "subsample@linreg"}
    study.run("sgdlab", "run")
    assert study.read_json("metrics/replay.json") == {"linreg": {}, "autoencoder": {}, "resnet": {}}
    for name in ("metrics/linreg.json", "metrics/exact.json", "metrics/autoencoder.json"):
        assert study.read_json(name) == finished_study.read_json(name)
    assert set(load_results(study.directory).ranking.problem) == {"autoencoder", "resnet"}


def test_a_study_of_d5658d6_loads_with_timings_and_weights_and_runs(tmp_path, finished_study):
    study = extract_released_study("d5658d6", tmp_path)
    results = load_results(study.directory)
    assert (len(results.curves), len(results.runs), len(results.ranking)) == (3 * 8, 8, 4)
    assert results.runs.seconds.notna().all()
    assert results.trials.seconds.notna().all()
    weights = [torch.load(path) for path in results.runs.query("problem == 'toy'").weights]
    assert [state["weight"].shape for state in weights] == [(1, 3)] * 4
    metrics = {path: study.read_json(path) for path in (study / "metrics").glob("*.json")}

    add_stages(study, "  plot: {cmd: echo mine}\n")
    messages = list(upgrade_study(study.directory))
    assert "The pipeline has a stage plot, so yours is now plot_yours." in messages
    assert list(read_yaml(study / "dvc.yaml")["stages"]) == [*STAGE_NAMES, "plot_yours"]
    assert not (study / "stages/job.py").exists()
    assert_equal_results(load_results(study.directory), results)

    initialize_repository(study.directory)
    shutil.copytree(finished_study / ".store", study / ".store", dirs_exist_ok=True)
    assert {"plot_yours", "train@autoencoder-hb"} < study.repro(
        "plot_yours", "train@autoencoder-hb"
    )
    study.environment["SGDLAB_WORKERS"] = "1"
    study.run("sgdlab", "run")
    assert metrics.pop(study / "metrics/resnet.json") == {}  # of an experiment that is not listed
    assert set((study / "metrics").glob("*.json")) == metrics.keys()
    for path in (study / f"metrics/{name}.json" for name in ("linreg", "exact", "toy")):
        for row, expected in metrics[path].items():
            assert study.read_json(path)[row] == pytest.approx(expected, rel=1e-3)
    runs = load_results(study.directory).runs
    assert runs.seconds.notna().all()
    new_weights = [torch.load(path) for path in runs.query("problem == 'toy'").weights]
    torch.testing.assert_close(new_weights, weights)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_upgraded_parameters_plan_the_same_study(newline, tmp_path):
    content = RELEASED_PARAMS.read_text().rstrip().replace("\n", newline).encode("utf-8-sig")
    (file := tmp_path / "params.yaml").write_bytes(content)
    messages = list(upgrade_study(tmp_path))
    assert messages == ["Added to params.yaml: experiments, problems, kernels."]
    assert file.read_bytes().startswith(content + newline.encode())
    expected = plan_study(read_yaml(RELEASED_PARAMS)).experiments
    assert plan_study(read_yaml(file)).experiments == expected


def test_upgrade_prints_the_keys_that_it_cannot_append(tmp_path):
    (file := tmp_path / "params.yaml").write_text(
        content := "{optimizers: [sgd], problems: {a: 1}}"
    )
    (message,) = upgrade_study(tmp_path)
    assert "\nexperiments: [linreg, autoencoder, resnet, a]" in message
    assert file.read_text() == content


def test_upgrade_does_not_change_other_directories(tmp_path):
    (tmp_path / "dvc.yaml").write_text("stages: {}")
    (tmp_path / "params.yaml").write_text("lr: 1")
    with pytest.raises(SystemExit, match="is not the root of a study"):
        main(["upgrade", str(tmp_path)])
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize(
    ("overrides", "experiment", "optimizer"),
    [
        ("methods.asgd.grids.autoencoder.xi=3", "autoencoder", "asgd"),
        ("optimizers=[sgd,asgd] ~resnet.variants.fixed128", "resnet", "sgd"),
        (
            "quick.autoencoder.source=mnist quick.autoencoder.train_images=10000 "
            "quick.autoencoder.epochs=30 quick.autoencoder.seeds=1 "
            "methods.sgd.grids.autoencoder.lr=0.01",
            "autoencoder",
            "sgd",
        ),
        ("+autoencoder.variants.batch64={batch_size:64}", "autoencoder", "hb"),
        ("+methods.adam.lr_scale=0.01", "resnet", "adam"),
        ("~resnet.variants.decay128.start", "resnet", "sgd"),
        ("linreg.log2_kappa.to=16 linreg.distributions=[gaussian]", "linreg", "hb"),
        (
            "profile=paper autoencoder.widths=[1000,500,250,30] paper.autoencoder.train_images=all",
            "autoencoder",
            "hb",
        ),
        ("profile=laptop laptop.resnet.precision=bf16", "resnet", "nag"),
    ],
)
def test_the_recipes_of_7d24c9a_change_their_jobs(overrides, experiment, optimizer):
    params = read_yaml(RELEASED_PARAMS) | {"experiments": [experiment]}
    initial_job = plan_study(params).experiments[experiment].jobs[optimizer]
    for override in overrides.split():
        apply_override(params, override)
    assert plan_study(params).experiments[experiment].jobs[optimizer] not in (initial_job, None)
