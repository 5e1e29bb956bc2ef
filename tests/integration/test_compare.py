"""`sgdlab.compare`, called from a test, a script and a Jupyter kernel."""

import os
import random
import subprocess
import sys
import threading
from dataclasses import dataclass
from functools import cache, partial

import nbclient
import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import sgdlab
from sgdlab.api.experiment import run_jobs, subsample
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.store import Store
from sgdlab.pipeline.plan import plan_study
from sgdlab.problems.autoencoder import Autoencoder
from tests.helpers import ROOT, get_default_params, read_code_blocks

TARGET_SCALE = 1.0
INPUTS = torch.linspace(-1, 1, 32).reshape(16, 2)
FIXED_RATE = {"grids": {"default": {"lr": 0.1}}}
FULL_BATCH = {"batch_size": 16, "epochs": 3, "seeds": 2, "schedule": "constant", "device": "cpu"}


class Regression(sgdlab.Problem):
    def __init__(self, shift=0.5):
        self.shift, self.history = shift, []

    def data(self, rng):
        self.history.append("prepared")
        split = INPUTS, TARGET_SCALE * INPUTS.sum(1, keepdim=True) + self.shift
        return {"train": split, "validation": split, "test": split}

    def model(self, data):
        model = nn.Linear(2, 1)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        return model

    def loss(self, model, x, y):
        return nn.functional.mse_loss(model(x), y)


@cache
def load_inputs():
    return INPUTS[:, 0]


@dataclass(frozen=True)
class Centered(sgdlab.Problem):
    """Its closure must see the attribute that `data` sets."""

    def __post_init__(self):
        vars(self).update(mean=0, center=lambda y: y - self.mean)

    def data(self, rng):
        vars(self)["mean"] = 3
        return dict.fromkeys(["train", "validation", "test"], (INPUTS, torch.full([16, 1], 3.0)))

    model = Regression.model

    def loss(self, model, x, y):
        return (model(x) - self.center(y)).square().mean() + load_inputs().abs().max()


class SignDescent(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure):
        with torch.enable_grad():
            closure()
        for group in self.param_groups:
            for parameter in group["params"]:
                parameter -= group["lr"] * parameter.grad.sign()


class Failing(Regression):
    def loss(self, model, x, y):
        return model(x[:, :1])


class Unpicklable(Regression):
    lock = threading.Lock()


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SGDLAB_STORE", str(tmp_path / "store"))
    return tmp_path / "store"


def list_entries(store):
    return {file.name: file.stat().st_mtime_ns for file in store.glob("finished/*.zip")}


def compute_reference_loss(problem, create_optimizer):
    x, y = problem.data(None)["train"]
    model = problem.model(None)
    optimizer = create_optimizer(model.parameters(), lr=0.1)
    for _ in range(FULL_BATCH["epochs"]):
        optimizer.zero_grad()
        optimizer.step(lambda: problem.loss(model, x, y).backward())
    return problem.loss(model, x, y).item()


def test_each_kind_of_optimizer_matches_a_plain_loop_and_leaves_the_caller_unchanged(tmp_path):
    optimizers = {
        "plain": {"class": "sgd"} | FIXED_RATE,
        "sign": {"class": SignDescent} | FIXED_RATE,
        "rmsprop": {"class": "torch.optim.RMSprop", "fixed": {"alpha": 0.5}} | FIXED_RATE,
    }
    references = {
        "plain": torch.optim.SGD,
        "sign": SignDescent,
        "rmsprop": partial(torch.optim.RMSprop, alpha=0.5),
    }
    problem, loss_method = Regression(), Regression.loss
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    with torch.no_grad():
        results = sgdlab.compare(problem, optimizers, **FULL_BATCH)
        assert not torch.is_grad_enabled()
    assert random.getstate() == states[0]
    assert np.random.get_state()[1].tolist() == states[1]
    assert torch.get_rng_state().tolist() == states[2]
    assert (problem.history, Regression.loss) == ([], loss_method)
    assert list(tmp_path.iterdir()) == [tmp_path / "store"]
    expected = {
        name: compute_reference_loss(problem, create) for name, create in references.items()
    }
    assert list(results.ranking.optimizer) == sorted(expected, key=expected.get)
    assert list(results.ranking["mean"]) == pytest.approx(sorted(expected.values()), rel=1e-5)
    assert set(results.runs.problem) == {"regression"}
    assert len(results.runs.seconds.dropna()) == 6


def test_stored_runs_are_reused_until_an_input_changes(store, monkeypatch):
    def compare(problem, **keys):
        results = sgdlab.compare(problem, [partial(SignDescent, lr=0.1)], **FULL_BATCH | keys)
        return results.ranking["mean"].item()

    def compute_expected(problem):
        return pytest.approx(compute_reference_loss(problem, SignDescent), rel=1e-5)

    loss, entries = compare(Regression()), list_entries(store)
    assert (compare(Regression()), list_entries(store)) == (loss, entries)
    compare(Regression(), seeds=3)
    assert len(list_entries(store).items() - entries.items()) == 1
    assert compare(Regression(shift=1)) == compute_expected(Regression(shift=1)) != loss
    monkeypatch.setitem(globals(), "TARGET_SCALE", 2.0)
    assert compare(Regression()) == compute_expected(Regression()) != loss


def test_a_frozen_dataclass_with_a_closure_and_a_cached_function():
    results = sgdlab.compare(Centered(), {"sgd": {"fixed": {"lr": 0.1}}}, **FULL_BATCH)
    assert list(results.runs.test_loss) == [1, 1]


def test_an_output_directory_has_the_same_tables_and_a_page(tmp_path):
    keys = FULL_BATCH | {"batch_size": (4, 16), "tuning": {"trials": 2, "confirm": 0}}
    keys |= {"keep_weights": True, "output_directory": tmp_path / "out"}
    results = sgdlab.compare(Regression(), ["sgd", torch.optim.Adagrad], name="line", **keys)
    loaded = sgdlab.load_results(tmp_path / "out")
    assert set(results.ranking.variant) == {"batch4", "batch16"}
    for table in ("ranking", "curves", "trials", "gains"):
        pd.testing.assert_frame_equal(getattr(results, table), getattr(loaded, table))
    assert torch.load(loaded.runs.weights[0])["weight"].shape == (1, 2)
    assert "adagrad" in (tmp_path / "out/report/index.html").read_text()
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/mine.txt").touch()
    with pytest.raises(ValueError, match="nothing was changed"):
        sgdlab.compare(Regression(), ["sgd"], **keys | {"output_directory": "notes"})


def test_a_built_in_problem_shares_its_runs_with_the_pipeline(store, tmp_path):
    args = {"source": "digits", "train_images": 32, "test_images": 8, "widths": [12, 5]}
    keys = {"variants": {"batch8": {"batch_size": 8}}, "epochs": 2, "seeds": 2}
    changes = {"experiments": ["autoencoder"], "optimizers": ["sgd"], "methods.sgd": FIXED_RATE}
    changes |= {"autoencoder": args | keys, "quick.autoencoder": {}, "replay": None}
    plan = plan_study(get_default_params(changes)).experiments["autoencoder"]
    subsample(plan.data_jobs, tmp_path / "autoencoder")
    with CachingExecutor(Store(store), tmp_path) as executor:
        runs = run_jobs(plan.jobs, executor)["sgd"]["batch8"]["runs"]
    entries = list_entries(store)
    results = sgdlab.compare(Autoencoder(**args), {"sgd": FIXED_RATE}, **keys)
    assert list_entries(store) == entries
    assert list(results.runs.train_loss) == [run["curve"][-1]["train_loss"] for run in runs]


@pytest.mark.parametrize(
    ("problem", "optimizers", "keys", "message"),
    [
        (Regression, ["sgd"], {}, r"must be an instance of sgdlab.Problem, such as Regression\(\)"),
        (Regression(), "sgd", {}, "optimizers is 'sgd'; must be a list or a dict"),
        (Regression(), ["adan"], {}, "did you mean adam"),
        (Regression(), ["sgd", torch.optim.SGD], {}, "two named sgd"),
        (Regression(), {"My SGD": "sgd"}, {}, "optimizers.My SGD .*lower-case letters"),
        (Regression(), {"a": nn.Linear}, {}, "not a subclass of torch.optim.Optimizer"),
        (Regression(), {"a": torch.optim.SGD([torch.ones(1)])}, {}, "optimizers.a is a SGD object"),
        (Regression(), {"a": "missing.Optimizer"}, {}, "cannot import missing.Optimizer"),
        (Regression(), {"sgd": {"grids": {"b8": {"lr": 1}}}}, {}, "grids has the key b8"),
        (Regression(), ["sgd"], {"epoch": 3}, "has the key epoch.*did you mean epochs"),
        (Regression(), ["sgd"], {"shift": 3}, "has the key shift"),
        (Regression(), ["sgd"], {"args": {"shift": 3}}, "takes no args"),
        (Regression(), ["sgd"], {"batch_size": None}, "either batch_size or variants"),
        (Regression(), ["sgd"], {"batch_size": -1}, "batch_size is -1"),
        (Regression(), ["sgd"], {"batch_size": 17}, "batch_size is 17, .*at most 16"),
        (Regression(), ["sgd"], {"device": "gpu"}, "device is 'gpu'; allowed"),
        (Failing(), ["sgd"], {}, r"test_compare.py:\d+, in loss: RuntimeError: .*mat1"),
        (Unpicklable(), ["sgd"], {}, "Unpicklable cannot be sent to worker processes.*lock"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_invalid_argument_is_named(problem, optimizers, keys, message):
    with pytest.raises(ValueError, match=message):
        sgdlab.compare(problem, optimizers, **FULL_BATCH | keys)


def test_the_readmes_example_runs_in_jupyter_and_a_script_reuses_its_runs(store, tmp_path):
    (example,) = [b for b in read_code_blocks("../README.md", "python") if "sgdlab.compare(" in b]
    assert len([line for line in example.splitlines() if line.strip()]) <= 10
    # The same call with a smaller budget.
    prelude = (
        "import functools, sgdlab\n"
        "sgdlab.compare = functools.partial(sgdlab.compare, seeds=2, "
        "tuning={'trials': 3, 'confirm': 0})\n"
    )
    show_ranking = "print(results.ranking[['optimizer', 'mean']].to_csv(index=False), end='')"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    cells = list(map(nbformat.v4.new_code_cell, [prelude, example, show_ranking]))
    nbclient.NotebookClient(nbformat.v4.new_notebook(cells=cells)).execute(env=environment)
    ranking_text, entries = cells[-1].outputs[0].text, list_entries(store)
    losses = dict(line.split(",") for line in ranking_text.splitlines()[1:])
    assert losses.keys() == {"sgd", "adam", "radam"}
    # Chance is ln 10 = 2.3, and logistic regression on these digits reaches about 0.4.
    assert list(map(float, losses.values())) == pytest.approx([0.4] * 3, abs=0.2)

    (script := tmp_path / "script.py").write_text("\n".join([prelude, example, show_ranking]))
    output = subprocess.check_output([sys.executable, script], env=environment, text=True)
    assert output.endswith(ranking_text)
    assert list_entries(store) == entries
