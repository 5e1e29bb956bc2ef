"""A stored run is reused only if the user's code still behaves the same."""

import os
import shutil
import sqlite3
import sys
from contextlib import closing

import numpy as np
import pytest
import torch

from sgdlab.api.signatures import (
    find_signature_keys,
    resolve_optimizer_signature,
    resolve_problem_signature,
)
from sgdlab.api.subsampling import DataJob
from sgdlab.core.checkpoints import Checkpoint
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.execution.store import Store
from sgdlab.optim.signature import require_unchanged_steps
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.pipeline.plan import plan_study
from sgdlab.training.problem_signature import require_planned_behavior
from sgdlab.utils.classes import load_imported_class
from sgdlab.utils.errors import StudyError
from sgdlab.utils.signatures import project_tensors
from tests.helpers import get_default_params

SOURCE = """
import importlib, os, sqlite3
import numpy as np
import torch
from torch import nn
import sgdlab

def read_input(location):
    return float(os.environ.get("INPUT_" + location, 1))

IMPORTED = read_input("import")

class Mine(sgdlab.Problem):
    def __init__(self):
        self.scale = read_input("init") * IMPORTED

    def data(self, rng):
        self.shift = read_input("attribute")
        x = torch.randn(256, 3) * read_input("data")
        y = (torch.arange(256) >= 253).long()
        return {"train": (x, y), "validation": (x, y), "test": (x, y)}

    def model(self, data):
        model = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Dropout(0.2 * read_input("dropout")))
        model.append(nn.Linear(8, 2)).register_buffer("unused", torch.ones(2))
        model[0].requires_grad_(False).weight.mul_(read_input("frozen"))
        model.unused.mul_(read_input("buffer"))
        nn.init.zeros_(model[3].weight)
        return model

    def loss(self, model, x, y):
        logits = model(x * self.scale * read_input("loss") + self.shift)
        return nn.functional.cross_entropy(logits, y, torch.tensor([1, read_input("rare_class")]))

    def metrics(self, model, x, y):
        return {"size": model(x).abs().mean() * read_input("metrics")}

    def augment(self, x, y):
        return x + 0.3 * read_input("augment") * torch.randn_like(x), y

    def parameter_groups(self, model):
        return [{"params": model[3].parameters(), "weight_decay": 1e-6 * read_input("groups")}]
"""
LOCATIONS = (
    *("import", "init", "attribute", "data", "dropout", "frozen", "buffer", "loss"),
    *("rare_class", "metrics", "augment", "groups"),
)
SPEC = ProblemSpec(path="own_problems.mine.Mine")
ENTRY = {"class": SPEC.path, "variants": {"b": {"batch_size": 64}}, "epochs": 2}


@pytest.fixture
def source_file(user_code_directory):
    (file := user_code_directory / "own_problems/mine.py").write_text(SOURCE)
    return file


def unload_user_modules():
    load_imported_class.cache_clear()
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]


def compute_signature():
    """Return the signature that a new process would plan."""
    unload_user_modules()
    data = DataJob(problem=SPEC, seed=0).prepare()
    return resolve_problem_signature(SPEC, data, [4], Store.for_study())


def plan_problem(optimizers=("sgd",), **entry):
    changes = {"experiments": ["mine"], "problems.mine": ENTRY | entry, "optimizers": optimizers}
    return plan_study(get_default_params(changes)).experiments["mine"]


def create_run(plan, variant="b"):
    return plan.jobs["sgd"].variants[variant].create_run({"lr": 0.1}, 2, replicate=0)


def test_an_input_read_in_any_hook_changes_the_signature(source_file, monkeypatch):
    original = compute_signature()
    for location in LOCATIONS:
        with monkeypatch.context() as patch:
            patch.setenv(f"INPUT_{location}", "1.2")
            assert compute_signature() != original, location
    assert compute_signature() == original


@pytest.mark.parametrize(
    "expression",
    [
        "torch.load('.cache/torch/hub/encoder.pt')",
        "sqlite3.connect('inputs.db').execute('pragma user_version').fetchone()[0]",
        "importlib.import_module('own_problems.constants').VALUE",
    ],
    ids=["checkpoint", "sqlite3", "import_module"],
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_the_way_an_input_is_read_does_not_matter(
    expression, source_file, user_code_directory, monkeypatch
):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    source_file.write_text(SOURCE.replace('read_input("frozen")', expression))
    (user_code_directory / ".cache/torch/hub").mkdir(parents=True)
    signatures = []
    for value in (1, -1, 1):
        torch.save(torch.tensor(value), ".cache/torch/hub/encoder.pt")
        (user_code_directory / "own_problems/constants.py").write_text(f"VALUE = {value}")
        with closing(sqlite3.connect("inputs.db")) as database:
            database.execute(f"pragma user_version = {value}")
        signatures.append(compute_signature())
    assert signatures[0] == signatures[2] != signatures[1]


def test_a_projection_changes_with_a_permutation_or_one_sign():
    values = np.random.default_rng(0).normal(size=(300, 300))
    values[-1, -1] = 1
    flipped = values.copy()
    flipped[-1, -1] *= -1
    original, rounded, *changed = (
        project_tensors([("weight", array)]).values
        for array in (values, values.astype(np.float32), -values, values[::-1], values.T, flipped)
    )
    assert np.abs(rounded - original).max() < 1e-6
    assert all(np.abs(other - original).max() > 1e-3 for other in changed)


def test_rounding_differences_match_a_copied_store(source_file, user_code_directory, monkeypatch):
    """The input moves across a rounding boundary, at which an empty store gives a new signature."""
    signatures = []
    while len(signatures) < 2 or signatures[-1] == signatures[-2]:
        shutil.rmtree(user_code_directory / "remote", ignore_errors=True)
        if signatures:
            (user_code_directory / ".store").rename(user_code_directory / "remote")
        monkeypatch.setenv("INPUT_metrics", str(1 + 1e-5 * len(signatures)))
        signatures.append(compute_signature())
    shutil.copytree(
        user_code_directory / "remote", user_code_directory / ".store", dirs_exist_ok=True
    )
    assert compute_signature() == signatures[-2]


def test_a_read_only_store_gives_the_same_signature(source_file, monkeypatch):
    def refuse_write(*_):
        raise StudyError("cannot write")

    with monkeypatch.context() as patch:
        patch.setattr(Store, "put", refuse_write)
        signature = compute_signature()
    assert compute_signature() == signature


def test_unseeded_augmentation_still_matches(source_file):
    noise = "torch.tensor(np.random.default_rng().normal(size=x.shape)).float()"
    source_file.write_text(SOURCE.replace("torch.randn_like(x)", noise))
    assert compute_signature() == compute_signature()


def test_the_key_follows_behavior_and_not_the_rest_of_the_entry(source_file, monkeypatch):
    key = create_run(plan_problem()).compute_cache_key()
    shutil.rmtree(".store")
    variants = {"a": {"batch_size": 2}} | ENTRY["variants"]
    larger_plan = plan_problem(["adam", "sgd"], variants=variants, seeds=2)
    assert create_run(larger_plan).compute_cache_key() == key
    monkeypatch.setenv("INPUT_frozen", "2")
    assert create_run(plan_problem()).compute_cache_key() != key


def test_an_archive_can_carry_the_signatures_of_its_jobs(source_file, user_code_directory):
    keys = find_signature_keys(plan_problem().list_computations(), Store.for_study())
    assert (
        keys == {file.stem for file in user_code_directory.glob(".store/finished/*.zip")} != set()
    )


def test_a_stale_plan_stops_each_stage(source_file, user_code_directory, monkeypatch):
    plan = plan_problem()
    run, data = create_run(plan), plan.data_jobs["study"].prepare()
    assert not run.execute(data, Checkpoint())["diverged"]
    for location, message in [("attribute", "differs in: .*loss"), ("data", "not return the data")]:
        monkeypatch.setenv(f"INPUT_{location}", "2")
        with pytest.raises(StudyError, match=message):
            plan.data_jobs["study"].write(user_code_directory / "data.npz")
    assert not (user_code_directory / "data.npz").exists()
    require_planned_behavior(run.config.problem, data)  # the prepared data holds those two inputs

    class ChangingCheckpoint(Checkpoint):
        def record_epoch(self):
            super().record_epoch()
            monkeypatch.setenv("INPUT_loss", "2")

    checkpoint = ChangingCheckpoint(user_code_directory / "run.epoch")
    with pytest.raises(StudyError, match=r"Mine does not behave as .*dvc repro -f -s plan"):
        run.execute(data, checkpoint)
    assert len(checkpoint.elapsed_seconds) == 3
    assert not checkpoint.path.exists()
    with pytest.raises(StudyError, match="does not behave as"):
        run.execute(data, checkpoint := Checkpoint())
    assert not checkpoint.elapsed_seconds


def test_an_optimizers_input_changes_its_signature(user_code_directory, monkeypatch):
    (user_code_directory / "own_optimizers/mine.py").write_text(
        "import os, torch\n"
        "class Mine(torch.optim.SGD):\n"
        "    def __init__(self, params, lr, momentum=0.5):\n"
        "        super().__init__(params, lr, momentum, float(os.environ['DAMPENING']))\n"
    )
    store = Store.for_study()
    spec = OptimizerSpec(name="mine", path="own_optimizers.mine.Mine")
    monkeypatch.setenv("DAMPENING", "0.1")
    signature = resolve_optimizer_signature(spec, {"lr": 1, "momentum": 0.9}, store)
    assert resolve_optimizer_signature(spec, {"lr": 2, "momentum": 0.1}, store) == signature
    require_unchanged_steps(spec, signature)
    os.environ["DAMPENING"] = "0.11"
    assert resolve_optimizer_signature(spec, {"lr": 1}, store) != signature
    with pytest.raises(StudyError, match="Mine does not behave as"):
        require_unchanged_steps(spec, signature)
