"""Parameter groups, hidden layers, weight decay and metric directions, as the planner sees them."""

import pytest
import torch
from torch import nn

from sgdlab.api.subsampling import DataJob
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.store import Store
from sgdlab.optim import groups
from sgdlab.optim.bfloat16 import Float32Products
from sgdlab.pipeline.plan import plan_study
from sgdlab.utils.errors import StudyError
from tests import cases
from tests.helpers import (
    ROOT,
    create_image_data,
    create_small_run,
    create_torch_trainer,
    get_default_params,
    get_epoch_batches,
    save_data,
    train_run,
)
from tests.training_support import create_optimizer_spec, create_run, load_weights

SPLIT_METRIC_PROBLEM = """
class Area(SortedClasses):
    def compute_split_metrics(self, model, batches):
        x, y = map(torch.cat, zip(*batches))
        return {"area": (model(x[y == 1])[:, None] > model(x[y == 0])).float().mean()}
"""


@pytest.fixture
def plan_case(user_code_directory):
    """Return a function that plans a class of tests/cases.py, and returns each optimizer's job."""
    (user_code_directory / "own_problems/cases.py").write_text(
        (ROOT / "tests/cases.py").read_text()
    )

    def plan_jobs(class_name, methods, **entry):
        entry = {"variants": {"b": {"batch_size": 32}}, "epochs": 3, "seeds": 1} | entry
        changes = {f"methods.{name}": method for name, method in methods.items() if method}
        changes["problems.case"] = {"class": f"own_problems.cases.{class_name}"} | entry
        params = get_default_params(
            changes | {"experiments": ["case"], "optimizers": list(methods)}
        )
        jobs = plan_study(params).experiments["case"].jobs
        return {name: jobs[name].variants["b"] for name in methods}

    return plan_jobs


def compute_record(job, directory):
    data = save_data(DataJob(problem=job.config.problem, seed=0).prepare(), directory)
    with CachingExecutor(Store(directory / "store")) as executor:
        executor.open_data = lambda *_: data
        executor.map = lambda runs, data: [train_run(run, data.load()) for run in runs]
        return job.compute(executor)


def test_overlapping_groups_are_rejected(plan_case):
    with pytest.raises(StudyError, match=r"puts 0\.weight in more than one group"):
        plan_case("OverlappingGroups", {"sgd": None})


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"params": [torch.zeros(1)]}, "lists a Tensor that is not one of model.parameters"),
        ({"params": [], "lr_scale": -1}, "lr_scale is -1"),
        ({"params": [], "lr": 1}, "has the key lr; allowed: params, weight_decay, lr_scale"),
        ({"lr_scale": 1}, "have the key params"),
    ],
)
def test_an_invalid_group_is_rejected(group, message, monkeypatch):
    monkeypatch.setattr(cases.ScaledHead, "parameter_groups", lambda *_: [group])
    with pytest.raises(StudyError, match=message):
        create_torch_trainer(*create_run(cases.ScaledHead))


def test_lr_scale_is_rejected_for_an_optimizer_that_would_ignore_it(plan_case):
    prodigy = {"class": "pytorch_optimizer.Prodigy", "grids": {"default": {"lr": 1}}}
    with pytest.raises(StudyError, match="Prodigy does not give each group its own learning rate"):
        plan_case("ScaledHead", {"prodigy": prodigy})
    assert plan_case("Regression", {"prodigy": prodigy})["prodigy"].search.grid == {"lr": [1]}


@pytest.mark.parametrize(
    ("path", "is_decoupled"),
    [
        *((f"torch.optim.{name}", False) for name in ("SGD", "Adam", "RMSprop", "Adagrad")),
        *((f"torch.optim.{name}", True) for name in ("AdamW", "Muon", "Adafactor")),
        *((f"pytorch_optimizer.{name}", True) for name in ("Lion", "SOAP", "Lamb")),
        ("schedulefree.AdamWScheduleFree", True),
    ],
)
def test_the_probe_finds_the_kind_of_weight_decay_and_support_for_groups(path, is_decoupled):
    spec = create_optimizer_spec(path)
    assert (spec.decoupled_decay, spec.supports_lr_scale) == (is_decoupled, True)


def test_every_optimizer_tunes_the_problems_weight_decay_from_its_own_scale(plan_case, tmp_path):
    methods = dict.fromkeys(["sgd", "adam", "adamw", "muon"])
    methods["rprop"] = {"class": "torch.optim.Rprop"}
    methods["fixed"] = {"class": "torch.optim.AdamW", "fixed": {"weight_decay": 0.3}}
    jobs = plan_case("Regression", methods, weight_decay=5e-4, tuning={"trials": 8, "confirm": 0})
    initial_decays = {
        name: job.search.additional_grid.get("weight_decay", [None])[0]
        for name, job in jobs.items()
    }
    l2_decays = dict.fromkeys(["sgd", "adam", "rprop"], 5e-4)
    assert initial_decays == l2_decays | {"adamw": 0.05, "muon": 0.05, "fixed": None}
    trials = compute_record(jobs["rprop"], tmp_path)["tuning"]["trials"]
    assert len({trial["settings"]["weight_decay"] for trial in trials}) > 1


def test_a_weight_decay_that_no_parameter_uses_is_not_searched(plan_case):
    listed = {"class": "torch.optim.Adam", "grids": {"default": {"lr": 1, "weight_decay": [1, 2]}}}
    methods = {"adamw": None, "listed": listed}
    for class_name, is_searched in (("FixedDecayGroups", False), ("ScaledHead", True)):
        for job in plan_case(class_name, methods).values():
            assert ("weight_decay" in job.search.grid | job.search.additional_grid) == is_searched


@pytest.mark.parametrize("key", ["score", "headline"])
def test_a_metric_that_rises_as_the_loss_falls_must_be_listed(key, plan_case):
    with pytest.raises(StudyError, match=r"top1 would be minimi[sz]ed.*maximize: \[top1\]"):
        plan_case("SortedClasses", {"sgd": None}, metric="top1", **{key: "validation_top1"})
    jobs = plan_case("SortedClasses", {"sgd": None}, metric="auc_gap", score="validation_auc_gap")
    assert jobs["sgd"].maximize == []


def test_maximize_lists_known_metrics(plan_case):
    with pytest.raises(StudyError, match=r"maximize lists top; allowed: top1"):
        plan_case("SortedClasses", {"sgd": None}, metric="top1", maximize=["top"])


@pytest.mark.parametrize("name", ["top1", "validation_top1"])
def test_a_listed_score_is_maximized(name, plan_case, tmp_path):
    entry = {"metric": "top1", "score": "validation_top1", "maximize": [name]}
    job = plan_case("SortedClasses", {"sgd": None}, tuning={"confirm": 1}, **entry)["sgd"]
    record = compute_record(job, tmp_path)
    scores = [trial["score"] for trial in record["tuning"]["trials"] if trial["score"]]
    assert min(scores) < 0.7
    assert record["runs"][0]["curve"][-1]["validation_top1"] == pytest.approx(max(scores), abs=0.02)


def test_a_split_metric_can_be_the_score(plan_case, user_code_directory, tmp_path):
    with (user_code_directory / "own_problems/cases.py").open("a") as file:
        file.write(SPLIT_METRIC_PROBLEM)
    entry = {"metric": "top1", "score": "validation_area"}
    with pytest.raises(StudyError, match=r"area would be minimi[sz]ed"):
        plan_case("Area", {"sgd": None}, **entry)
    job = plan_case("Area", {"sgd": None}, maximize=["area"], tuning={"confirm": 0}, **entry)["sgd"]
    # The classes are normal, and √2 standard deviations apart: the best AUC is Φ(1).
    last_row = compute_record(job, tmp_path)["runs"][0]["curve"][-1]
    assert last_row["test_area"] == pytest.approx(0.841, abs=0.04)


def test_a_plateau_schedule_follows_a_maximized_metric(plan_case, tmp_path):
    schedule = {"every": 1, "watch": "validation_top1", "min_fall": 0.01, "divide_by": 10}
    entry = {"metric": "top1", "maximize": ["top1"], "schedule": schedule, "epochs": 2}
    job = plan_case("SortedClasses", {"sgd": {"grids": {"default": {"lr": 0.5}}}}, **entry)["sgd"]
    untrained, first, second = compute_record(job, tmp_path)["runs"][0]["curve"]
    assert first["validation_top1"] > 1.1 * untrained["validation_top1"]
    assert second["lr"] == 0.5


def test_a_run_that_ends_with_a_nan_score_has_diverged(plan_case, tmp_path):
    entry = {"score": "validation_precision", "maximize": ["precision"]}
    job = plan_case("RarePositives", {"sgd": {"grids": {"default": {"lr": 1}}}}, **entry)["sgd"]
    assert compute_record(job, tmp_path)["runs"][0]["diverged"]


class Experts(cases.Regression):
    """Its layers are registered in another order than that in which they are applied."""

    def __init__(self, hidden=None):
        self.hidden = hidden

    def model(self, data):
        model = nn.ModuleDict({name: nn.Linear(32, 1) for name in ("head", "second_head")})
        model["input"], model["middle"] = nn.Linear(8, 32), nn.Linear(32, 32)
        model.stack = nn.Parameter(torch.randn(4, 32, 32) / 8)
        model.offsets = nn.Parameter(torch.randn(1, 32))
        return model

    def loss(self, model, x, y):
        features = model["middle"](model["input"](x).relu() + model.offsets)
        features = torch.einsum("bi,eij->bj", features, model.stack).relu()
        output = model["head"](features) + model["second_head"](features)
        return nn.functional.mse_loss(output, y) + 1e-4 * model.stack.square().sum()

    def parameter_groups(self, model):
        parameters = dict(model.named_parameters())
        return [{"params": parameters[n], "hidden": h} for n, h in (self.hidden or {}).items()]


def get_hidden_names(trainer):
    hidden = set(trainer.optimizer._main_weights)
    return {name for name, parameter in trainer.model.named_parameters() if parameter in hidden}


@pytest.fixture(scope="module")
def muon():
    return create_optimizer_spec("torch.optim.Muon")


def test_muon_trains_the_hidden_layers_only(muon):
    assert get_hidden_names(create_torch_trainer(*create_run(Experts, muon))) == {
        "middle.weight",
        "stack",
    }
    assert get_hidden_names(create_torch_trainer(*create_run(cases.Regression, muon))) == {
        "0.weight"
    }
    trainer = create_torch_trainer(
        *create_run(Experts, muon, hidden={"input.weight": True, "stack": False})
    )
    assert get_hidden_names(trainer) == {"input.weight", "middle.weight"}
    with pytest.raises(StudyError, match=r"no hidden layer for torch\.optim\.Muon"):
        create_torch_trainer(*create_run(cases.SortedClasses, muon, metric="top1"))


def test_muon_excludes_the_first_and_last_layers_of_the_bundled_problems(muon):
    resnet = create_torch_trainer(create_small_run(muon, {"lr": 0.01}), create_image_data())
    expected = {f"network.{block}.conv{index}.weight" for block in (1, 2, 3) for index in (1, 2)}
    assert get_hidden_names(resnet) == expected
    sizes = {"characters": 300, "context": 8, "width": 8, "layers": 1}
    run = create_small_run(muon, {"lr": 0.01}, "own_problems.text.Text", **sizes)
    text = create_torch_trainer(run, DataJob(problem=run.config.problem, seed=0).prepare())
    names = "self_attn.in_proj_weight", "self_attn.out_proj.weight", "linear1.weight"
    assert get_hidden_names(text) == {f"blocks.0.{name}" for name in (*names, "linear2.weight")}


def test_muon_orthogonalizes_each_matrix_of_a_stack(muon):
    run, data = create_run(Experts, muon)
    trainer = create_torch_trainer(run, data)
    expected = [matrix.clone() for matrix in trainer.model.stack.detach()]
    trainer.train(get_epoch_batches(run, data, 1)[0][:1], 0, None)
    for matrix, gradient in zip(expected, trainer.model.stack.grad, strict=True):
        matrix.grad = gradient
    torch.optim.Muon(expected, 0.03, weight_decay=0).step()
    torch.testing.assert_close(trainer.model.stack, torch.stack(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize("path", ["torch.optim.Muon", "pytorch_optimizer.Muon"])
def test_bfloat16_products_in_float32_give_the_same_steps(path, monkeypatch):
    run, data = create_run(
        Experts,
        create_optimizer_spec(path, group_keys={"use_muon": True} if "pytorch" in path else None),
        epochs=1,
    )
    assert run.config.optimizer.multiplies_bfloat16
    results = []
    for has_kernels in (True, False):
        monkeypatch.setattr(groups, "has_bfloat16_kernels", lambda value=has_kernels: value)
        results.append(load_weights(train_run(run, data)))
    torch.testing.assert_close(*results, atol=0.02, rtol=0)


def test_a_product_in_float32_is_rounded_as_in_bfloat16():
    left, right = torch.randn(2, 16, 16, generator=torch.Generator().manual_seed(0)).bfloat16()

    def compute_products():
        return [
            left @ right,
            torch.addmm(left, left, right, beta=0.5, alpha=2),
            left.clone().addmm_(left, right),
            torch.matmul(left, right, out=torch.empty_like(left)),
        ]

    with Float32Products() as mode:
        products = compute_products()
    assert mode.product_count == 4
    torch.testing.assert_close(products, compute_products(), atol=0.07, rtol=0.01)
