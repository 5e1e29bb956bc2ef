"""Users' optimizers of every kind, planned and train_run in this process."""

import importlib
import re
import shutil
import sys
import warnings
from contextlib import suppress
from pkgutil import resolve_name

import pytest
import torch
from pytorch_optimizer import Lookahead

from sgdlab.api.subsampling import DataJob
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.utils.code_digests import compute_package_digest
from sgdlab.utils.errors import StudyError
from tests.helpers import (
    ROOT,
    create_image_data,
    create_small_run,
    create_torch_trainer,
    get_epoch_batches,
    plan_jobs,
    plan_optimizer,
    read_code_blocks,
    train_run,
)
from tests.training_support import InterruptingCheckpoint

OPTIMIZER_SOURCE = """
import torch
from sgdlab import Coefficients

class Minimal(torch.optim.Optimizer):
    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                weight -= group["lr"] * weight.grad

class TwoGradients(Minimal):
    def step(self, closure):
        assert self.param_groups[0]["params"][0].grad is not None
        closure()
        super().step()

class AttributeCounter(Minimal):
    def step(self):
        self.count = getattr(self, "count", 0) + 1
        for _ in range(self.count):
            super().step()

class LateState(Minimal):
    step_count = 0

    def step(self):
        super().step()
        self.step_count += 1
        if self.step_count % 15 == 0:
            self.update_state(self.param_groups[0]["params"][0].data)

    def update_state(self, weight):
        weight.mul_(0.9)

class LateTensor(LateState):
    def step(self):
        super().step()
        self.param_groups[0]["params"][0].data.add_(getattr(self, "anchor", 0), alpha=0.01)

    def update_state(self, weight):
        self.anchor = weight.clone()

class LateObject(LateState):
    def update_state(self, weight):
        self.state["history"] = __import__("collections").deque([1])

class Float64State(Minimal):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            total = self.state[weight].setdefault("total", torch.zeros_like(weight).double())
            weight.grad = (total.add_(weight.grad) * 1e7 % 1).float()
        super().step()

class Factorizing(Minimal):
    def step(self):
        super().step()
        for weight in self.param_groups[0]["params"]:
            if not weight.grad.isfinite().all():
                raise torch.linalg.LinAlgError("the matrix has entries that are not finite")

class Asserting(Minimal):
    def step(self):
        super().step()
        assert all(weight.abs().max() < 1e12 for weight in self.param_groups[0]["params"])

class CachedLr(Minimal):
    def __init__(self, params, lr):
        super().__init__(params, lr)
        self.lr = lr

    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.data -= self.lr * weight.grad

class ClassCounter(Minimal):
    step_count = 0

    def step(self):
        ClassCounter.step_count += 1
        self.param_groups[0]["params"][0].grad *= min(1, ClassCounter.step_count / 200)
        super().step()

class NoLrArgument(Minimal):
    def __init__(self, params, learning_rate=0.1):
        super().__init__(params, learning_rate)

class WrongCoefficients(Minimal):
    @staticmethod
    def coefficients(lr):
        return Coefficients(0, 0, 2 * lr, 0)

class NoOp(Minimal):
    def step(self):
        pass
"""


@pytest.fixture(autouse=True)
def optimizer_directory(user_code_directory):
    (user_code_directory / "own_optimizers" / "samples.py").write_text(OPTIMIZER_SOURCE)
    return user_code_directory / "own_optimizers"


def plan_spec(path, grid=None, **entry):
    entry |= {"class": path, "grids": {"default": grid or {"lr": 0.01}}}
    return plan_optimizer("mine", {"methods.mine": entry}).spec


def train_final_row(problem, spec, hyperparameters=None, **options):
    run = create_small_run(spec, hyperparameters or {"lr": 0.01}, problem, **options)
    result = train_run(run, create_image_data(problem, 8))
    assert not result["diverged"]
    return result["curve"][-1]


def test_an_optimizer_without_weight_decay_or_a_closure_gets_the_same_objective():
    minimal = plan_spec("own_optimizers.samples.Minimal")
    assert minimal.step_convention == "gradient"
    expected = train_final_row("resnet", "sgd", weight_decay=0.5)
    assert train_final_row("resnet", minimal, weight_decay=0.5) == pytest.approx(expected, rel=1e-3)
    assert train_final_row("resnet", minimal) != pytest.approx(expected, rel=1e-3)


def test_an_entrys_weight_decay_overrides_the_studys():
    spec = plan_spec("torch.optim.SGD", fixed={"weight_decay": 0.0})
    expected = train_final_row("resnet", "sgd")
    assert train_final_row("resnet", spec, weight_decay=0.5) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("path", "fixed", "step_convention"),
    [
        ("torch.optim.LBFGS", {"max_iter": 2, "history_size": 3}, "closure"),
        ("own_optimizers.samples.TwoGradients", {}, "both"),
        ("torch.optim.RMSprop", {"eps": 1e-5}, "closure"),
    ],
)
def test_closures_work_in_both_experiments(path, fixed, step_convention):
    spec = plan_spec(path, fixed=fixed)
    assert spec.step_convention == step_convention
    for problem in ("autoencoder", "resnet"):
        options = {"batch_size": 8} | ({"padding": 0} if problem == "resnet" else {})
        first_row, last_row = (train_final_row(problem, spec, epochs=n, **options) for n in (1, 6))
        assert last_row["train_loss"] < first_row["train_loss"]


def test_a_schedule_acts_on_an_optimizer_that_caches_its_learning_rate():
    cached_lr, options = (
        plan_spec("own_optimizers.samples.CachedLr"),
        {"schedule": "linear", "kernels": False},
    )
    expected = train_final_row("autoencoder", "sgd", {"lr": 0.5}, **options)
    assert train_final_row("autoencoder", cached_lr, {"lr": 0.5}, **options) == pytest.approx(
        expected
    )
    assert train_final_row("autoencoder", cached_lr, {"lr": 0.5}) != pytest.approx(
        expected, rel=1e-3
    )
    assert plan_spec("own_optimizers.samples.Minimal").reads_group_lr


def count_interruptions(run, data, path):
    """Resume `run` until it ends with the uninterrupted result, and count its checkpoints."""
    for count in range(run.epochs):
        with suppress(KeyboardInterrupt):
            assert run.execute(data, InterruptingCheckpoint(path)) == train_run(run, data)
            return count
    return None


@pytest.mark.parametrize(
    ("name", "checkpoint_count"),
    [
        ("AttributeCounter", 4),
        ("LateState", 4),
        ("Float64State", 4),
        ("LateTensor", 1),
        ("LateObject", 1),
    ],
)
def test_state_that_a_state_dict_would_lose_gives_the_uninterrupted_result(
    name, checkpoint_count, tmp_path
):
    run = create_small_run(
        plan_spec(f"own_optimizers.samples.{name}"), {"lr": 1e-4}, "autoencoder", 5
    )
    assert (
        count_interruptions(run, create_image_data("autoencoder"), tmp_path / "progress")
        == checkpoint_count
    )


@pytest.mark.parametrize("lr", [1e30, 1e39])
@pytest.mark.parametrize("name", ["Factorizing", "Asserting"])
def test_a_step_that_raises_on_overflow_has_diverged(name, lr):
    spec = plan_spec(f"own_optimizers.samples.{name}", {"lr": [lr, 0.01]})
    assert train_run(create_small_run(spec, {"lr": lr}), create_image_data())["diverged"]


SAM_ARGUMENTS = {"base_optimizer": {"class": "torch.optim.SGD"}}
DOCUMENTED_ROWS = re.findall(
    r"^\| `(\w+(?:\.optim)?)` \| (.*?) \| (.*?) \|$",
    (ROOT / "docs/own-optimizer.md").read_text(),
    re.M,
)
SUPPORTED_PATHS, UNSUPPORTED_PATHS = (
    [
        f"{row[0]}.{name}"
        for row in DOCUMENTED_ROWS
        for name in re.findall(r"`([A-Z]\w+)`", row[column])
    ]
    for column in (1, 2)
)


@pytest.fixture(scope="module")
def bundled_problems():
    sizes = {"characters": 300, "context": 8, "width": 8, "layers": 1}
    text = create_small_run(problem="own_problems.text.Text", **sizes).config.problem
    return [
        ("autoencoder", create_image_data("autoencoder", 8), {}),
        ("resnet", create_image_data(train=8), {"weight_decay": 5e-4}),
        (text.path, DataJob(problem=text, seed=0).prepare(), sizes | {"batch_size": 12}),
    ]


@pytest.mark.parametrize("path", SUPPORTED_PATHS)
def test_each_documented_class_trains_on_every_bundled_problem(path, bundled_problems, monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.delitem(sys.modules, "own_problems", raising=False)
    fixed = {"SAM": SAM_ARGUMENTS, "LBFGS": {"max_iter": 2}}  # its default of 20 is slow
    spec = plan_spec(path, fixed=fixed.get(path.rpartition(".")[2], {}))
    for problem, data, options in bundled_problems:
        run = create_small_run(
            spec, {"lr": 0.01}, problem, kernels=not spec.second_order, **options
        )
        result = train_run(run, data)
        first, *_, last = result["curve"]
        assert not result["diverged"]
        assert last["test_loss"] != first["test_loss"]


@pytest.mark.parametrize("path", UNSUPPORTED_PATHS)
def test_each_class_documented_as_unsupported_is_rejected_with_advice(path):
    with pytest.raises(StudyError, match="Write a subclass in own_optimizers/"):
        plan_spec(path)


def test_sam_gets_its_gradient_although_its_grid_starts_at_rho_zero():
    assert (
        plan_spec(
            "pytorch_optimizer.SAM", {"lr": 0.1, "rho": [0, 0.1]}, fixed=SAM_ARGUMENTS
        ).step_convention
        == "both"
    )


def test_the_manuals_wrapper_works(optimizer_directory):
    (optimizer_directory / "lookahead.py").write_text(
        read_code_blocks("own-optimizer.md", "python")[1]
    )
    run = create_small_run(
        plan_spec("own_optimizers.lookahead.LookaheadAdam"), {"lr": 0.01}, kernels=False
    )
    data = create_image_data()
    trainer, reference = create_torch_trainer(run, data), create_torch_trainer(run, data)
    (batches,) = get_epoch_batches(run, data, 1)
    trainer.train(batches, 0, None)
    optimizer = Lookahead(torch.optim.Adam(reference.model.train().parameters(), 0.01))
    for step, batch in enumerate(torch.from_numpy(batches)):
        optimizer.zero_grad()
        reference._compute_seeded_loss(batch, step).backward()
        optimizer.step()
    torch.testing.assert_close(*(list(each.model.parameters()) for each in (trainer, reference)))


@pytest.mark.parametrize(
    ("name", "fixed"), [("SAM", SAM_ARGUMENTS), ("AdaHessian", {}), ("SophiaH", {})]
)
def test_sam_and_second_order_optimizers_match_their_reference_loop(name, fixed):
    entry = {"class": f"pytorch_optimizer.{name}", "fixed": fixed}
    planned = plan_jobs({"experiments": ["resnet"], "optimizers": ["mine"], "methods.mine": entry})
    config = planned["train/resnet/mine"]["variants"]["decay8"]["config"]
    spec, data = OptimizerSpec(**config["optimizer"]), create_image_data(train=8)
    assert config["kernels"] == (name == "SAM")
    run = create_small_run(spec, {"lr": 0.01}, kernels=False)
    trainer, reference = create_torch_trainer(run, data), create_torch_trainer(run, data)
    (batches,) = get_epoch_batches(run, data, 1)
    trainer.train(batches, 0, None)
    arguments = {"base_optimizer": torch.optim.SGD} if fixed else {"weight_decay": 0}
    optimizer = resolve_name(entry["class"])(
        reference.model.train().parameters(), lr=0.01, **arguments
    )
    for step, batch in enumerate(torch.from_numpy(batches)):
        optimizer.zero_grad()
        with warnings.catch_warnings(action="ignore"):
            reference._compute_seeded_loss(batch, step).backward(create_graph=not fixed)
        optimizer.step(
            (fixed and (lambda b=batch: reference._compute_training_loss(b).backward())) or None
        )
    torch.testing.assert_close(*(list(each.model.parameters()) for each in (trainer, reference)))
    assert not torch.equal(
        *(next(e.model.parameters()) for e in (trainer, create_torch_trainer(run, data)))
    )


@pytest.mark.parametrize(
    ("path", "grid", "message"),
    [
        (
            "own_optimizers.missing.X",
            None,
            "methods.mine.class is own_optimizers.missing.X.*cannot be imported",
        ),
        ("torch.optim.Adamm", None, "cannot be imported.*Adamm"),
        ("torch.nn.Linear", None, "not a subclass of torch.optim.Optimizer"),
        ("torch.optim.AdamW", {"lr": 1, "wd": 1}, "methods.mine.grids.default .*'wd'"),
        ("torch.optim.AdamW", {"lr": 1, "eps": [1, -1]}, "Invalid epsilon value: -1"),
        ("torch.optim.SGD", {"lr": 1, "momentum": 1}, "momentum is 1"),
        (
            "pytorch_optimizer.Lion",
            {"lr": 1, "weight_decy": 1},
            "weight_decy is not a hyperparameter",
        ),
        (
            "torch.optim.SGD",
            {name: list(range(1, 401)) for name in ("lr", "dampening", "weight_decay")},
            "has 64000000 points; allowed: at most 10000",
        ),
        ("pytorch_optimizer.SAM", None, "Write fixed: {base_optimizer: {class: torch.optim.SGD}}"),
        ("own_optimizers.samples.ClassCounter", None, "is nondeterministic.*Keep counters on self"),
        ("own_optimizers.samples.NoLrArgument", None, "has no argument lr. Write a subclass"),
        ("own_optimizers.samples.WrongCoefficients", None, "does not follow its own coefficients"),
        ("own_optimizers.samples.NoOp", None, "does not change the parameters"),
    ],
)
def test_an_unusable_optimizer_is_rejected_before_training(path, grid, message):
    with pytest.raises(StudyError, match=message):
        plan_spec(path, grid)


def test_the_code_digest_follows_helpers_and_ignores_other_files(optimizer_directory):
    (optimizer_directory / "samples.py").write_text(
        OPTIMIZER_SOURCE + "\ndef import_later():\n    from . import helper\n"
    )
    digests = []
    for name, text in (("helper.py", "a = 1"), ("unrelated.py", "b = 1"), ("helper.py", "a = 2")):
        (optimizer_directory / name).write_text(text)
        digests.append(plan_spec("own_optimizers.samples.Minimal").code)
    assert digests[0] == digests[1] != digests[2]


def test_the_code_digest_follows_data_files_and_ignores_temporary_files(optimizer_directory):
    digests = []
    for name, text in (("a.json", "1"), (".DS_Store", ""), ("samples.py~", ""), ("a.json", "2")):
        (optimizer_directory / name).write_text(text)
        digests.append(plan_spec("own_optimizers.samples.Minimal").code)
    assert digests[0] == digests[1] == digests[2] != digests[3]


@pytest.mark.parametrize("path", ["cluster_module.Fast", "own_optimizers.thin.Thin"])
def test_a_package_on_the_path_works_and_its_upgrade_is_detected(
    path, optimizer_directory, tmp_path_factory, monkeypatch
):
    package = tmp_path_factory.mktemp("modules") / "cluster_module"
    package.mkdir()
    monkeypatch.syspath_prepend(package.parent)
    for name in ("cluster_module", "cluster_module.base"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    (package / "__init__.py").write_text("from .base import Minimal\nclass Fast(Minimal): pass")
    (package / "base.py").write_text(
        OPTIMIZER_SOURCE + "\ndef import_later(): import cluster_helper"
    )
    (optimizer_directory / "thin.py").write_text(
        "from cluster_module import Fast\nclass Thin(Fast): pass"
    )
    digests = set()
    for name in ("base.py", "base.py", "rates.json", "../cluster_helper.py"):
        with (package / name).open("a") as file:
            file.write("\n1")
        importlib.invalidate_caches()
        compute_package_digest.cache_clear()  # as in a new process
        digests.add(plan_spec(path).code)
    assert len(digests) == 4


def test_code_that_dvc_would_not_watch_is_rejected(optimizer_directory):
    shutil.copy(optimizer_directory / "samples.py", "untracked.py")
    with pytest.raises(StudyError, match=r"untracked\.py, whose changes DVC would miss"):
        plan_spec("untracked.Minimal")


def test_code_that_changed_since_the_plan_does_not_run(user_code_directory):
    planned = plan_spec("own_optimizers.samples.Minimal").model_copy(update={"code": "0" * 16})
    with pytest.raises(StudyError, match="not the code that the experiment was planned with"):
        train_final_row("autoencoder", planned)
