"""Plans that probe optimizer classes, and the effect of every key of params.yaml."""

import math
import re
from functools import cache

import pytest

from sgdlab.utils.errors import StudyError
from tests.helpers import ROOT, find_changed_keys, get_default_params, plan_jobs, plan_variant_jobs

PARAMS_TEXT = (ROOT / "params.yaml").read_text()


def iterate_leaves(section, prefix=""):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from iterate_leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def list_other_values(value):
    if isinstance(value, dict):
        return [{key: item + 1 for key, item in value.items()}]
    if isinstance(value, list):
        return [value[:-1], value[::-1], *([item] for item in list_other_values(value[0]))]
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, str):
        documented_values = re.findall(
            rf": {value} # (\w+)$", PARAMS_TEXT, re.M
        )  # of a switch of the replay
        common_values = [
            500,
            "cpu",
            "bf16",
            "mnist",
            "laptop",
            "validation_loss",
            "validation_error",
        ]
        return documented_values + common_values
    return [value + 1, value - 1, value + 6, value / 2, 1]


@pytest.mark.parametrize("profile", ["quick", "paper"])
def test_every_key_reaches_some_job(profile):
    """Stages see nothing but their jobs, so a key that reached none would be silently ignored."""
    params = get_default_params({"profile": profile, "methods.muon": None})
    ignored_sections = {"quick", "laptop", "paper", "images", "problems"} - {profile}

    @cache
    def plan_baseline(optimizer, experiment):
        return plan_jobs(
            {"profile": profile, "optimizers": [optimizer], "experiments": [experiment]}
        )

    def changes_a_job(key, value):
        name = next((part for part in key.split(".") if part in params["methods"]), "hb")
        name = "asgd" if key.endswith("xi_share") else name
        experiment = next((e for e in ("autoencoder", "resnet") if e in key.split(".")), "resnet")
        experiment = "linreg" if re.search("linreg|exact", key) else experiment
        changes = {"profile": profile, "optimizers": [name], "experiments": [experiment]}
        try:
            changed_jobs = plan_jobs(changes | {key: value})
            return bool(find_changed_keys(plan_baseline(name, experiment), changed_jobs))
        except StudyError:
            return False

    # Only the full scale has running averages to switch off.
    full_scale = {"resnet": {"statistics": params["replay"]["resnet"].pop("statistics")}}
    tested_keys = params if profile == "quick" else {profile: params[profile], "replay": full_scale}
    for key, value in iterate_leaves(tested_keys):
        if key.split(".")[0] not in ignored_sections:
            candidates = [*list_other_values(value), "fashion_mnist", "cifar10"]
            assert any(changes_a_job(key, other) for other in candidates), key


def test_the_entry_for_muon_is_ready():
    assert plan_variant_jobs({"optimizers": ["muon"], "experiments": ["autoencoder"]})[
        "autoencoder/batch8-muon"
    ]["config"]["optimizer"]["fallback"]


def test_no_optimizer_starts_at_a_learning_rate_that_was_chosen_for_another():
    grid = {"lr": [0.001, 0.003, 0.01]}
    lion = {"class": "pytorch_optimizer.Lion", "grids": {"default": grid}}
    qhm = {"class": "own_optimizers.qhm.QHM", "grids": {"default": grid}}
    names = ["asgd", "adam", "lion", "qhm", "sgd"]
    jobs = plan_variant_jobs(
        {"optimizers": names, "methods.lion": lion, "methods.qhm": qhm, "methods.sgd": lion}
        | {"experiments": ["resnet"]}
    )
    for variant in ("fixed128", "decay128"):
        assert jobs["metadata/resnet"]["variants"][variant]["untuned"] == ["asgd"]
        for name in names[1:]:
            search = jobs[f"resnet/{variant}-{name}"]["search"]
            assert search == jobs[f"resnet/decay8-{name}"]["search"] | {"epochs": 6}
            assert search["grid"]["lr"][:3] == grid["lr"]


@pytest.mark.parametrize("trials", [1, 2, 5, 12])
def test_an_optimizer_without_a_grid_gets_a_default_that_fits_the_budget(trials):
    names = ["sgd", "hb", "asgd", "adam", "adamw"]
    methods = {name: {} for name in names} | {"adamw": {"class": "torch.optim.AdamW"}}
    changes = {"methods": methods, "optimizers": names, "experiments": ["autoencoder"]}
    jobs = plan_variant_jobs(changes | {"quick.autoencoder.tuning.trials": trials})
    for name in names:
        grid = jobs[f"autoencoder/batch8-{name}"]["search"]["grid"]
        assert min(trials, 2) <= math.prod(map(len, grid.values())) <= trials
        assert len(grid["lr"]) >= min(trials, 2)
