"""A problem trains under the global settings that it makes, and no other problem does."""

import builtins

import numpy as np
import pytest
import torch

from sgdlab.api.subsampling import DataJob
from sgdlab.utils.global_state import get_global_state, isolate_global_state, suspend_global_state
from tests.helpers import create_small_run, plan_jobs, save_data, train_run

SOURCE = """
import numpy as np
import torch
import sgdlab
# import

class Mine(sgdlab.Problem):
    def __init__(self):
        pass  # init

    def data(self, rng):
        pass  # data
        return dict.fromkeys(("train", "validation", "test"), (rng.normal(size=(8, 2)),))

    def model(self, data):
        pass  # model
        return torch.nn.Linear(2, 1)

    def loss(self, model, x):
        pass  # loss
        return model(x).square().mean()

    def samples(self, model, data):
        return [str(torch.ones(1).dtype), torch.get_num_threads(), np.geterr()["over"]]
"""
CHANGES = (
    "torch.set_default_dtype(torch.float64); torch.set_num_threads(3); np.seterr(over='raise')"
)
CHANGED, DEFAULT = ["torch.float64", 3, "raise"], ["torch.float32", 1, "warn"]


def write_problem(root, name, location="import", statement=""):
    source = SOURCE.replace(f"pass  # {location}", statement or "pass")
    source = source.replace(f"# {location}", statement)
    (root / f"own_problems/{name}.py").write_text(source)


def get_training_state(root, name):
    run = create_small_run("sgd", problem=f"own_problems.{name}.Mine", epochs=1, device="cpu")
    data = save_data(DataJob(problem=run.config.problem, seed=0).prepare(), root).load()
    return train_run(run, data)["samples"]


@pytest.mark.parametrize("location", ["import", "init", "data", "model", "loss"])
def test_settings_apply_only_to_the_problem_that_makes_them(
    location, user_code_directory, monkeypatch
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)  # as every run leaves it
    write_problem(user_code_directory, "changing", location, CHANGES)
    write_problem(user_code_directory, "plain")
    before = get_global_state()
    states = [
        get_training_state(user_code_directory, name) for name in ("changing", "plain", "changing")
    ]
    assert states == [CHANGED, DEFAULT, CHANGED]
    assert get_global_state() == before


def test_a_shared_module_applies_to_each_problem_that_imports_it(user_code_directory):
    (user_code_directory / "own_problems/common.py").write_text(
        f"import torch, numpy as np; {CHANGES}"
    )
    write_problem(user_code_directory, "first", "import", "from . import common")
    write_problem(user_code_directory, "second", "import", "import own_problems.common")
    write_problem(user_code_directory, "lazy", "model", "from own_problems.common import np")
    write_problem(user_code_directory, "plain")
    states = [
        get_training_state(user_code_directory, name)
        for name in ("first", "second", "lazy", "plain")
    ]
    assert states == [CHANGED, CHANGED, CHANGED, DEFAULT]


def test_a_problems_jobs_do_not_depend_on_the_code_planned_before_it(user_code_directory):
    write_problem(user_code_directory, "changing", "import", CHANGES)
    write_problem(user_code_directory, "plain")
    (user_code_directory / "own_optimizers/mine.py").write_text(
        f"import torch, numpy as np; {CHANGES}\n"
        "class Mine(torch.optim.SGD):\n"
        "    def __init__(self, params, lr):\n"
        "        super().__init__(params, lr); torch.set_default_dtype(torch.float64)\n"
    )
    entry = {"variants": {"b": {"batch_size": 4}}, "epochs": 1}
    names = ["changing", "plain"]
    changes = {"problems": {name: entry | {"class": f"own_problems.{name}.Mine"} for name in names}}
    changes["methods.mine"] = {"class": "own_optimizers.mine.Mine"}
    before = get_global_state()
    alone, together = (
        plan_jobs(changes | {"experiments": experiments, "optimizers": optimizers})
        for experiments, optimizers in ((["plain"], ["sgd"]), (names, ["mine", "sgd"]))
    )
    assert together["train/plain/sgd"] == alone["train/plain/sgd"]
    assert get_global_state() == before


@pytest.mark.parametrize(
    "statement",
    [
        "torch.set_default_device('meta')",
        "torch.set_float32_matmul_precision('high')",
        "torch.set_float32_matmul_precision('medium')",
        "torch.backends.cuda.matmul.allow_tf32 = True",
        "torch.backends.cudnn.allow_tf32 = False",
        "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.backends.fp32_precision = 'tf32'",
        "torch.backends.cudnn.deterministic = True",
        "torch.backends.cuda.enable_flash_sdp(False)",
        "torch.set_deterministic_debug_mode('error')",
        "torch.set_grad_enabled(False)",
        "torch.autograd.set_detect_anomaly(True)",
        "torch.set_autocast_enabled('cpu', True)",
        "torch.set_flush_denormal(True)",
        "np.seterr(all='raise')",
    ],
)
def test_each_setting_is_suspended_and_restored(statement):
    before, original_import = get_global_state(), builtins.__import__
    with isolate_global_state():
        exec(statement, {"torch": torch, "np": np})
        changed = get_global_state()
        with suspend_global_state():
            assert get_global_state() == before
        assert get_global_state() == changed != before
    assert get_global_state() == before
    assert builtins.__import__ is original_import
