"""dvc.yaml as DVC expands it, and the job files that its stages depend on. No stage is run."""

import re
import shlex
import shutil
from itertools import pairwise
from pathlib import Path

import networkx
import pytest
from dvc.repo import Repo

from sgdlab.pipeline.job_files import read_job
from sgdlab.pipeline.layout import RUNS
from sgdlab.pipeline.params_file import apply_override, dump_yaml, read_yaml
from sgdlab.pipeline.planning import are_job_files_current, load_study, write_job_files
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import read_json, write_json
from tests.helpers import ROOT, read_code_blocks

SMALL_STUDY = "optimizers=[sgd,hb]", "experiments=[linreg,autoencoder]"


@pytest.fixture(autouse=True)
def _study_root(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "dvc-site"))
    (root := tmp_path / "study").mkdir()
    monkeypatch.chdir(root)
    for name in ("dvc.yaml", "params.yaml"):
        shutil.copy(ROOT / name, root)
    (root / ".dvc").mkdir()
    (root / ".dvc/config").write_text("[core]\nno_scm = true\n")


def expand_stages(*overrides):
    """Return DVC's stages by name, and its graph, whose edges point to dependencies."""
    params = read_yaml(ROOT / "params.yaml")
    for override in overrides:
        apply_override(params, override)
    Path("params.yaml").write_text(dump_yaml(params))
    with Repo(".") as repository:
        index = repository.index
        graph = networkx.relabel_nodes(index.graph, lambda stage: stage.name)
        return {stage.name: stage for stage in index.stages}, graph


def plan_job_files(*overrides):
    write_job_files(load_study(overrides), RUNS)
    return {
        file.relative_to(RUNS.jobs_directory).with_suffix("").as_posix(): file.read_bytes()
        for file in RUNS.jobs_directory.rglob("*.json")
    }


def test_the_default_pipeline_has_the_stages_of_the_manual():
    stages, graph = expand_stages()
    assert len(stages) == 1 + 3 * 3 + 2 * 3 * 6 + 3
    assert networkx.descendants(graph, "report") == stages.keys() - {"report"}
    assert "tune@resnet-hb" in graph["train@resnet-hb"]
    linreg_stages = {name for name in stages if "@linreg" in name} - {"replay@linreg"}
    assert networkx.descendants(graph, "fit_slopes") == {"plan", *linreg_stages}
    assert networkx.descendants(graph, "plot_replay") == {
        name for name in stages if re.match("plan|subsample|replay", name)
    }
    for name, stage in stages.items():
        script = name.partition("@")[0]
        # With a shell between them, a stage would not notice that DVC was killed.
        assert stage.cmd.split()[:4] == ["exec", "python", "-m", f"stages.{script}"]
        assert (ROOT / "stages" / f"{script}.py").exists()
        assert all(not out.can_push for out in stage.outs if out.def_path.endswith(".npz"))
    for block in read_code_blocks("recipes.md", "sh"):
        for name in re.findall(r"dvc exp run (?:--queue )?([a-z]\S*)", block):
            assert name in stages


def test_only_listed_experiments_have_stages_and_each_stage_has_a_job_file():
    stages, _ = expand_stages("experiments=[autoencoder]", "optimizers=[hb]")
    assert stages.keys() == {
        *("plan", "subsample@autoencoder", "tune@autoencoder-hb", "train@autoencoder-hb"),
        *("plot@autoencoder", "replay@autoencoder", "fit_slopes", "plot_replay", "report"),
    }
    paths = {dep.def_path for stage in stages.values() for dep in stage.deps}
    assert {path for path in paths if path.startswith("runs/jobs/")} == {
        f"runs/jobs/{name}.json" for name in plan_job_files()
    }
    assert read_job(RUNS.get_job_file("fit_slopes")) is None
    assert read_job(RUNS.get_job_file("report")).inactive_problems == ["resnet", "text"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("methods.hb.grids.autoencoder.lr=[0.002,0.02]", {"train/autoencoder/hb"}),
        ("methods.hb.grids.autoencoder={momentum:[0.9,0.5],lr:[0.01,3e-3]}", set()),
        ("methods.hb.grids.resnet.lr=0.5", set()),
        ("replay.autoencoder.settings.batch8.hb.lr=0.3", {"replay/autoencoder", "plot_replay"}),
        ("methods.hb.label=HB", {"plot/linreg", "plot/autoencoder", "fit_slopes", "plot_replay"}),
    ],
)
def test_a_parameter_changes_only_the_jobs_that_use_it(override, expected):
    changed_files = plan_job_files(*SMALL_STUDY, override).items() ^ (
        plan_job_files(*SMALL_STUDY).items()
    )
    assert {name for name, _ in changed_files} == expected


def test_the_overrides_of_every_recipe_are_valid():
    commands = "".join(read_code_blocks("recipes.md", "sh")).replace("\\\n", "").splitlines()
    for command in filter(lambda line: "-S" in line and "--queue" not in line, commands):
        params, words = read_yaml(Path("params.yaml")), shlex.split(command)
        for option, override in pairwise(words):
            if option == "-S":
                apply_override(params, override)
        assert params != read_yaml(Path("params.yaml"))


def test_a_missing_or_outdated_job_file_is_detected():
    expand_stages(*SMALL_STUDY)
    file = RUNS.get_job_file("train", "linreg", "hb")
    with pytest.raises(StudyError, match="`dvc repro plan` writes job files"):
        read_job(file)
    assert not are_job_files_current(RUNS)
    plan_job_files()
    assert are_job_files_current(RUNS)
    write_json(file, read_json(file) | {"code": "the digest of other code"})
    assert not are_job_files_current(RUNS)
    with pytest.raises(StudyError, match="the code has changed since the study was planned"):
        read_job(file)
