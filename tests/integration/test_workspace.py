"""Files that git or DVC would leak, miss or fail on."""

import shutil

from sgdlab.pipeline.scaffold import create_study
from tests.helpers import TINY
from tests.image_support import create_irregular_directory
from tests.integration.study import Study


def test_images_in_any_directory_stay_out_of_git_and_reach_a_temp_experiment(study):
    create_irregular_directory(study / "my [pets]")
    sizes = {"source": "folder", "train_images": "all", "test_images": "all"}
    study.set_params({f"quick.autoencoder.{key}": value for key, value in sizes.items()})
    study.set_params({"images.folder": "my [pets]", "images.size": 8, "replay": None})
    study.run("dvc", "exp", "run", "plan")
    study.commit()
    assert "Reading" in study.run("dvc", "exp", "run", "--temp", "subsample@autoencoder")
    tracked_files = study.run("git", "log", "--all", "--name-only", "--format=", "--", "my*")
    assert set(tracked_files.splitlines()) == {"my [pets]/.gitignore"}


def test_a_temp_experiment_runs_under_a_non_ascii_path_and_names_an_untracked_file(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "share"))
    study = Study(tmp_path / "étude")
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", study.environment["DVC_SITE_CACHE_DIR"])
    create_study(study.directory)
    shutil.copy(study / "own_optimizers/qhm.py", study / "own_optimizers/new.py")
    study.set_params(TINY)
    study.set_params({"optimizers": ["new"], "methods.new": {"class": "own_optimizers.new.QHM"}})
    output = study.run("dvc", "exp", "run", "--temp", "plan", expect_failure=True)
    assert "only what git tracks: git add own_optimizers/new.py\n" in output


def test_a_plan_is_never_restored_from_the_run_cache_or_recorded_after_an_edit(study):
    study.set_params({"seed": 1})
    study.repro("plan")
    study.set_params({"seed": 0})
    assert study.repro("plan") == {"plan"}
    editing_code = "with open('stages/tune.py', 'a') as file: file.write('EDITED = 1')\n"
    study.append("src/sgdlab/pipeline/plan.py", editing_code)
    output = study.run("dvc", "repro", expect_failure=True)
    assert "stages/tune.py has changed while the study was planned" in output
