"""The planner's checks of a user's problem, and the problem's way into the results."""

import json
import linecache
from pkgutil import resolve_name

import pytest

from sgdlab.api.experiment import run_jobs
from sgdlab.pipeline.plan import plan_study
from sgdlab.training.hook_names import check_hook_names
from sgdlab.training.run import TrainingRun
from sgdlab.training.user_errors import report_user_errors
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import read_json
from tests.cases import Regression
from tests.helpers import ROOT, get_default_params, save_data, train_run

SOURCE = """
import numpy as np
import torch
from matplotlib.figure import Figure
from torch import nn
import sgdlab

class Mine(sgdlab.Problem):
    def __init__(self, width=4):
        self.width = width

    def data(self, rng):
        x, y = torch.randn(16, 3), torch.randn(16, 1)
        return {"train": (x, y), "validation": (x[:5], y[:5]), "test": (x[:6], y[:6])}

    def model(self, data):
        return nn.Sequential(nn.Linear(3, self.width), nn.BatchNorm1d(self.width), nn.Linear(4, 1))

    def loss(self, model, x, y):
        return ((model(x) - y) ** 2).mean()
"""
ENTRY = {"class": "own_problems.mine.Mine", "variants": {"b4": {"batch_size": 4}}, "epochs": 2}


def plan_problem(root, code=SOURCE, **entry):
    """Write `code` as the problem `mine` with further `entry` keys, and return its plan."""
    (root / "own_problems/mine.py").write_text(code)
    changes = {"experiments": ["mine"], "problems.mine": ENTRY | entry, "optimizers": ["sgd", "hb"]}
    return plan_study(get_default_params(changes)).experiments["mine"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            '"validation": (x[:5], y[:5]), ',
            "",
            "score of problems.mine .*lacks the split validation",
        ),
        ('"train": (x, y), ', "", "problems.mine: data lacks the split train"),
        (', "test": (x[:6], y[:6])', "", "data lacks the split test"),
        ('"validation"', '"valid"', "the split 'valid'.*did you mean validation"),
        ("x[:5], y[:5]", "x[:5], y[:4]", "gives validation tensors of unequal length: 5, 4"),
        ("x[:5], y[:5]", "x[:0], y[:0]", "gives validation no samples"),
        ("x[:5], y[:5]", "x[:5],", "gives validation 1 tensors, and train 2"),
        ("x[:5], y[:5]", "x[:2], ['a', 'b']", "a list that is no tensor of numbers"),
        ('return {"train"', 'return x, {"train"', "data returns a tuple"),
        ("return {", "y[12] = np.nan; return {", "loss on train is nan; sample 12 holds NaN"),
        (".mean()", "", r"loss has the shape \[4, 1\]; it must be a scalar"),
        (".mean()", ".mean().item()", "loss returns a float"),
        (".mean()", ".mean().detach()", "the loss has no gradient"),
        (
            "Linear(3,",
            "Linear(2,",
            "fails at own_problems/mine.py:20, in loss: RuntimeError: addmm: mat1",
        ),
        ("return nn.Seq", "nn.Seq", "model returns a NoneType"),
        ("(4, 1))", "(4, 1)).requires_grad_(False)", "no trainable parameter"),
        ("return nn.Seq", "torch.seed(); return nn.Seq", "model is nondeterministic"),
        ("def loss", "def cost", r"Mine has no method loss\("),
        ("sgdlab.Problem", "", "is not a subclass of sgdlab.Problem"),
        ("import torch\n", "import torsh\n", "cannot be imported: ModuleNotFoundError"),
        ("import torch\n", "import torch(\n", "cannot be imported: SyntaxError"),
        ("    def data", "    score = 'validation_accuracy'\n    def data", "lower must be"),
        (
            "    def data",
            "    def param_groups(self, m): ...\n    def data",
            "mean parameter_groups",
        ),
        (
            "    def data",
            "    def samples(s, m, d): return d\n    def data",
            "not JSON-serializable",
        ),
        (
            "    def data",
            "    score = 'validation_error'\n    def data",
            "allowed: train_loss, val",
        ),
    ],
    ids=lambda text: text[:25],
)
def test_an_error_in_the_class_is_named(old, new, message, user_code_directory):
    assert old in SOURCE
    with pytest.raises(StudyError, match=message):
        plan_problem(user_code_directory, SOURCE.replace(old, new))


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"class": None}, "problems.mine.class must be an import path"),
        ({"args": {"widht": 4}}, "problems.mine.args has the key widht.*did you mean width"),
        ({"headline": "test_accuracy"}, "headline is test_accuracy, but lower must be better"),
        ({"epoch": 3}, "problems.mine has the key epoch.*did you mean epochs"),
        ({"epochs": "many"}, "problems.mine.epochs is 'many'"),
        ({"variants": {"b": {"batch_size": 17}}}, "b.batch_size is 17, .*at most 16"),
        ({"variants": {"one": {"batch_size": 1}}}, "hb in one fails at .*more than 1 value"),
        ({"files": ["data/absent.csv"]}, "files lists data/absent.csv, which does not exist"),
        ({"files": ["stray.csv"]}, "stray.csv, whose changes DVC would miss. Move it into data/"),
        ({"files": ["data/raw/x.csv"]}, "whose changes DVC would miss"),
        ({"files": ["data/linked"]}, "whose changes DVC would miss"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_error_in_the_entry_is_named(entry, message, user_code_directory):
    (user_code_directory / "data/raw").mkdir(parents=True)
    (user_code_directory / "data/linked").symlink_to(user_code_directory / "data/raw")
    for name in ("stray.csv", "data/raw/x.csv"):
        (user_code_directory / name).touch()
    with pytest.raises(StudyError, match=message):
        plan_problem(user_code_directory, **entry)


def test_data_from_outside_the_study_still_changes_the_job(user_code_directory, tmp_path_factory):
    file, digests = tmp_path_factory.mktemp("outside") / "y.txt", set()
    for value in "112":
        file.write_text(value)
        code = SOURCE.replace("return {", f"y += np.loadtxt({str(file)!r}).item(); return {{")
        digests.add(plan_problem(user_code_directory, code).data_jobs["study"].digest)
    assert len(digests) == 2


def test_a_listed_file_changes_the_job_even_if_the_untrained_model_ignores_it(user_code_directory):
    (user_code_directory / "data").mkdir()
    digests = set()
    for value in "112":
        (user_code_directory / "data/notes.txt").write_text(value)
        digests.add(plan_problem(user_code_directory, files=["data"]).data_jobs["study"].digest)
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("methods", "suggestion"),
    [
        ("def metric(self): ...  # metric", "metrics"),
        ("def count_target(self): ...", "count_targets"),
        ("def compute_split_metric(self): ...", "compute_split_metrics"),
        ("def count_tokens(self): ...\n    def compute_metrics(self): ...", None),
        ("def metric(self): ...\n    other = property(lambda self: self.metric())", None),
        ("def sample(self): ...\ndef helper(problem): return lambda: problem.sample()", None),
    ],
)
def test_a_misspelled_hook_is_refused_and_a_helper_is_not(methods, suggestion, user_code_directory):
    (user_code_directory / "own_problems/mine.py").write_text(f"{SOURCE}\n    {methods}\n")
    problem_class = resolve_name(ENTRY["class"])
    if suggestion:
        with pytest.raises(StudyError, match=rf"did you mean {suggestion}\?"):
            check_hook_names(problem_class)
    else:
        assert check_hook_names(problem_class) is None


def test_an_error_in_a_notebook_is_named_with_its_source_line(monkeypatch):
    lines = ["def loss(x):\n", "    return x.undefined\n"]
    monkeypatch.setitem(linecache.cache, "<cell 3>", (0, None, lines, "<cell 3>"))
    exec(compile("".join(lines), "<cell 3>", "exec"), namespace := {"__name__": "__main__"})
    message = r"^Mine fails at line 2 \(`return x.undefined`\), in loss: AttributeError"
    with pytest.raises(StudyError, match=message), report_user_errors("Mine"):
        namespace["loss"](0)


def test_an_error_in_a_class_outside_the_study_is_named_with_its_file():
    message = r"^Mine fails at .*tests/cases.py:\d+, in loss: TypeError"
    with pytest.raises(StudyError, match=message), report_user_errors("Mine", Regression):
        Regression().loss(None, 0, 0)


MASKED_SOURCE = SOURCE.replace("(model(x) - y) ** 2)", "(model(x) - y)[~y.isnan()] ** 2)")


@pytest.mark.parametrize("rows", ["[:4]", "[:-1]", "[::2]"])
def test_masked_nan_labels_and_a_nan_side_metric_are_accepted(rows, user_code_directory):
    hook = "\n    def metrics(self, model, x, y): return {'precision': y[:0].mean()}\n"
    code = MASKED_SOURCE.replace("return {", f"y{rows} = np.nan; return {{").replace(
        "[:5]", "[-5:]"
    )
    plan = plan_problem(user_code_directory, code.replace("[:6]", "[-6:]") + hook)
    assert "test_precision" in plan.metadata.presentation.curves


def test_a_nan_feature_is_refused_beside_masked_labels(user_code_directory):
    code = MASKED_SOURCE.replace("return {", "y[:3] = x[12, 1] = np.nan; return {")
    with pytest.raises(StudyError, match="loss on train is nan; sample 12 holds NaN"):
        plan_problem(user_code_directory, code)


class SerialExecutor:
    """Executes every task on `data` in this thread, with no store."""

    def __init__(self, data):
        self._data = data

    def open_data(self, name, job_digest):
        return self._data

    def map(self, tasks, data):
        provenance = {"commit": None, "versions": {}, "hardware": "test"}
        return [train_run(task, data.load()) | {"provenance": provenance} for task in tasks]

    def run_concurrently(self, actions):
        return [action() for action in actions]


def test_further_metrics_samples_and_figures_reach_the_results(user_code_directory):
    from sgdlab.pipeline.outputs import plot_experiment  # imports pandas and matplotlib

    hooks = """
    score = "validation_miss"

    def metrics(self, model, x, y):
        return {"miss": (model(x) - y).abs().mean() - 5}

    def samples(self, model, data):
        return model(data["test"][0]).flatten().tolist()

    def figures(self, results):
        figure = Figure()
        figure.subplots().plot(results.samples()["b4", "hb"])
        yield sgdlab.Picture("outputs", "What it predicts", figure)
    """
    root = user_code_directory
    plan = plan_problem(root, SOURCE + hooks, seeds=1, tuning={"trials": 1})
    records = run_jobs(
        plan.jobs, SerialExecutor(save_data(plan.data_jobs["study"].prepare(), root))
    )
    section = plot_experiment(plan.metadata, records, root)
    assert (root / "plots/mine/outputs.png").exists()
    assert "What it predicts" in json.dumps(section)
    expected = records["hb"]["b4"]["runs"][0]["curve"][-1]["validation_miss"]
    assert -5 < expected < -4
    assert read_json(root / "metrics/mine.json")["b4"]["hb"] == pytest.approx(expected, rel=1e-3)
    header = (root / "metrics/mine/final.csv").read_text().splitlines()[0]
    assert {"train_loss", "validation_miss", "test_miss"} < set(header.split(","))


def test_the_example_transformer_learns_and_is_causal(monkeypatch):
    monkeypatch.chdir(ROOT)
    changes = {"experiments": ["text"], "optimizers": ["adam"], "problems.text.args.layers": 1}
    changes["problems.text.args.characters"] = 30_000
    plan = plan_study(get_default_params(changes)).experiments["text"]
    config = plan.jobs["adam"].variants["batch16"].config
    run = TrainingRun(config=config, hyperparameters={"lr": 0.01}, epochs=2, replicate=0)
    first, _, last = train_run(run, plan.data_jobs["study"].prepare())["curve"]
    # Character frequencies alone give about 3.2 nats, and a non-causal model would approach 0.
    assert 2 < last["test_loss"] < 3 < 4 < first["test_loss"]
