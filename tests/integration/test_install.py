"""The package, installed outside the checkout."""

import shutil
import subprocess
import sys
from statistics import fmean

import pytest
from ruamel.yaml import YAML

from sgdlab.cli import main
from sgdlab.pipeline.scaffold import MANIFEST_FILE, TEMPLATE_PATHS, initialize_repository
from tests.helpers import ROOT, read_code_blocks
from tests.integration.study import Study

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE_OPTIONS = ["--no-deps", "--no-build-isolation", "--no-index"]


def create_study_from_install(kind, directory):
    """Install sgdlab from a wheel or a git URL under `directory`, and run `sgdlab init` there."""
    source, site = directory / "source", directory / "site"
    for name in (*TEMPLATE_PATHS, "pyproject.toml", "README.md"):
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    shutil.copytree(ROOT / "src", source / "src", ignore=shutil.ignore_patterns("__pycache__"))
    initialize_repository(source)
    requirement = f"git+{source.as_uri()}"
    if kind == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE_OPTIONS, "-w", directory, source], check=True)
        (requirement,) = directory.glob("*.whl")
    install_command = [*PIP, "install", *OFFLINE_OPTIONS, "--no-compile", "--target", site]
    subprocess.run([*install_command, requirement], check=True)
    shutil.rmtree(source)
    shell = Study(directory)
    shell.environment["PYTHONPATH"] = str(site)
    assert str(site) in shell.run("python", "-c", "import sgdlab; print(sgdlab.__file__)")
    shell.run(site / "bin" / "sgdlab", "init", "my-study")
    return Study(directory / "my-study")


def test_a_wheel_and_a_git_url_create_the_same_working_study(tmp_path):
    studies = [create_study_from_install(kind, tmp_path / kind) for kind in ("wheel", "git")]
    for study in studies:
        names = study.run("git", "ls-files").splitlines()
        assert {*TEMPLATE_PATHS, "stages/templates/curves.json"} - set(names) == {"stages"}
        names.remove(MANIFEST_FILE)
        assert all((study / name).read_bytes() == (ROOT / name).read_bytes() for name in names)

    study = studies[0]
    (study / "own_problems/pendulum.py").write_text(read_code_blocks("own-problem.md", "python")[0])
    entry = YAML(typ="safe").load(read_code_blocks("own-problem.md", "yaml")[0])
    entry = entry["problems"]["pendulum"] | {"epochs": 2, "seeds": 2, "tuning": {"trials": 2}}
    study.set_params({"problems.pendulum": entry, "optimizers": ["hb"], "device": "cpu"})
    study.environment["SGDLAB_WORKERS"] = "1"
    study.run("sgdlab", "run", "-S", "experiments=[pendulum]")
    for variant, record in study.read_json("runs/train/pendulum/hb.json").items():
        expected = fmean(run["curve"][-1]["validation_loss"] for run in record["runs"])
        row = study.read_json("metrics/pendulum.json")[variant]
        assert row == {"hb": pytest.approx(expected, rel=1e-5)}
    assert "Which optimizer trains best?" in (study / "report/index.html").read_text()


def test_init_refuses_a_directory_that_is_not_empty(tmp_path):
    (user_file := tmp_path / "thesis.tex").write_text("mine")
    for target in (tmp_path, user_file):
        with pytest.raises(SystemExit, match="is not an empty directory"):
            main(["init", str(target)])
    assert list(tmp_path.iterdir()) == [user_file]
    assert user_file.read_text() == "mine"
