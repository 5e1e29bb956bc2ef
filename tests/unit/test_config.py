import json
import math
import re
from types import SimpleNamespace

import pytest

from sgdlab.pipeline.params_file import read_yaml
from sgdlab.utils.errors import StudyError
from tests.helpers import ROOT, find_changed_keys, plan_jobs, plan_variant_jobs

PARAMS_TEXT = (ROOT / "params.yaml").read_text()
GRID = "methods.hb.grids.autoencoder"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sead": 1}, "unknown key sead.*did you mean seed"),
        ({"quick.resnet.dept": 8}, "quick.resnet has the key dept.*did you mean depth"),
        ({"profile": "labtop"}, "profile is 'labtop'; allowed: quick, laptop, paper.*mean laptop"),
        ({"optimizers": ["sgd", "adan"]}, "optimizers lists adan.*did you mean adam"),
        ({"optimizers": ["sgd", "sgd"]}, "must not list sgd twice"),
        ({"optimizers": []}, "optimizers is .*at least one"),
        ({"optimizers": "sgd"}, "optimizers is 'sgd'; must be a valid list"),
        ({"optimizers": ["a; rm -r ."]}, "must be lower-case letters"),
        ({"seed": None}, "seed is missing"),
        ({"seed": True}, "seed is True; must be a number"),
        (
            {"quick.autoencoder.epochs": "ten"},
            "quick.autoencoder.epochs is 'ten'; must be .*integer",
        ),
        ({"quick.autoencoder.epochs": 2.5}, "epochs is 2.5"),
        ({"paper.autoencoder.seeds": 0}, "paper.autoencoder.seeds is 0; .*equal to 1"),
        ({"quick.resnet.source": "cifar"}, "did you mean cifar10"),
        ({"linreg.distributions": ["gausian"]}, "did you mean gaussian"),
        ({f"{GRID}.lr": []}, rf"{GRID}.lr is \[\]; must list at least one"),
        ({GRID: {}}, f"{GRID} has no lr"),
        ({f"{GRID}.lr": [math.nan]}, f"{GRID}.lr.0 is nan; must be finite"),
        ({"resnet.weight_decay": math.nan}, "resnet.weight_decay is nan; .*finite"),
        ({f"{GRID}.lr": [0]}, f"{GRID}.lr lists 0; must be a number above 0"),
        ({f"{GRID}.lr": ["fast"]}, "lists 'fast'; must be a number"),
        ({f"{GRID}.momentum": [1.0]}, f"{GRID} .*momentum is 1.0, but must be .* below 1"),
        ({f"{GRID}.momentum": ["0,9"]}, "momentum is '0,9', but must be a number"),
        ({f"{GRID}.momentum": None}, f"{GRID} .*momentum"),
        ({f"{GRID}.momentom": [0.5]}, "momentom is unknown.*did you mean momentum"),
        ({"methods.hb.grids.resnett": {"lr": 1}}, "key resnett.*did you mean resnet"),
        ({"methods.hb.fixed": {"momentum": 0.5}}, "momentum stands in both"),
        ({"methods.adam.fixed": {"betas": [0.9, 1]}}, "betas is .*below 1"),
        ({"resnet.variants.decay128.start.momentum": 1}, "start.momentum is 1; .*less than 1"),
        ({"resnet.variants.decay128.schedule.rates": [1]}, "either rates and momenta, or"),
        ({"methods.asgd.grids.resnet.xi": [20]}, r"xi is 20, .*at most sqrt\(kappa\) = 10"),
        ({"quick.resnet.depth": 21}, r"quick.resnet.depth is 21; must be 6n \+ 2"),
        ({"quick.autoencoder.train_images": 4001}, "train_images is 4001, .*allowed: 1 to 4000"),
        ({"profile": "paper", "paper.resnet.test_images": 10001}, "is 10001, .*has 10000"),
        ({"quick.resnet.train_images": 100}, "fixed128.batch_size is 128, .*at most 90"),
        ({"quick.resnet.averaged_epochs.decay128": 99}, "averaged_epochs.decay128 is 99, longer"),
        ({"quick.resnet.epochs.decay8": None}, "quick.resnet.epochs.decay8 is missing"),
        ({"quick.resnet.epochs.decay9": 3}, "decay9.*did you mean decay8"),
        ({"linreg.log2_kappa.to": 4}, "linreg.log2_kappa .*at least two values"),
        ({"linreg.log2_kappa.to": 18}, r"is 18; discrete_printed .*at most 2\^32"),
        ({"exact.log2_kappa.to": 60}, "exact.log2_kappa .*32 or below: double precision"),
        ({"linreg.distributions": ["gaussian"], "linreg.log2_kappa.to": 30}, r"at most 5e\+12"),
        ({"exact.slope_over.to": 21}, "within exact.log2_kappa"),
        ({f"{GRID}.lr": list(range(1, 8))}, "has 14 points; .*tuning.trials = 12"),
        ({"linreg.grids.wide.lr": list(range(1, 1000))}, "points; allowed: at most 10000"),
        ({"exact.directions": [{"stiff": 0, "flat": 1}]}, "exact.directions.0.stiff is 0"),
        ({"replay.autoencoder.initial": "pytoch"}, "did you mean pytorch"),
        ({"replay.autoencoder.settings.bacth8": {}}, "key bacth8.*did you mean batch8"),
        ({"replay.resnet.settings.decay8.adan": {"lr": 1}}, "key adan.*did you mean adam"),
        ({"replay.resnet.settings.decay8.hb.momentum": 1}, "settings.decay8.hb .*momentum is 1"),
        ({"replay.resnet.schedules.decay128": None}, "schedules.decay128 is missing"),
        ({"replay.resnet.divide_by.fixed128": {"sgd": 2}}, "whose schedule is no decay"),
        ({"replay.linreg.settings.gaussian.adam": {"lr": 1}}, "has no coefficients"),
        ({"replay.linreg.settings.gaussian.asgd.kappa_ratio": "x"}, "settings.gaussian.asgd has"),
        ({"replay.linreg.protocol.optimum": [1]}, r"optimum is \[1\]; must be two numbers, or"),
        ({"replay.linreg.protocol.samples": 10**9}, "replay.linreg .*at most"),
        ({"experiments": ["resnets"]}, "experiments lists resnets.*did you mean resnet"),
        ({"problems.linear": {}}, "problems.linear is 'linear'; sgdlab uses this name"),
        ({"quick.texts": {}}, "quick has the key texts.*did you mean text"),
        ({"autoencoder.schedule": "cosin"}, "autoencoder.schedule.shape .*did you mean cosine"),
        ({"resnet.variants.decay8.schedule": {"shape": "linear", "warmup": 100}}, "warmup is 100"),
        ({"resnet.variants.decay128.schedule.watch": "test_error"}, "tuned on the test split"),
        ({"resnet.variants.decay128.schedule.watch": "validation_los"}, "mean validation_loss"),
        ({"resnet.score": "test_error"}, "nothing may be tuned on the test split"),
        ({"autoencoder.score": "validation_loss"}, "lacks the split validation"),
        ({"resnet.headline": "test_eror"}, "resnet.headline is test_eror.*mean test_error"),
        ({"resnet.average": {"decay": 0.9, "last": 0.5}}, "resnet.average .*either decay or last"),
        ({"resnet.variants.decay8.averaged_epochs": 99}, "decay8.averaged_epochs is 99, longer"),
        ({"margins.loss": 0}, "margins.loss is 0; .*greater than 0"),
        ({"autoencoder.target": "low"}, "autoencoder.target is 'low'"),
        ({"quick.resnet.clip": 0}, "quick.resnet.clip is 0; .*greater than 0"),
        ({"methods.sgd.fallback": {}}, "sgd trains every weight itself"),
        (
            {"problems.text.variants.batch8": {}, "methods.hb.grids.batch8": {"lr": 1}},
            "grids.batch8 could be meant for autoencoder or text",
        ),
        ({"quick.resnet.source": "folder", "images.folder": "nowhere"}, "nowhere, which is not a"),
    ],
    ids=lambda value: str(value)[:50],
)
def test_an_invalid_value_is_named(changes, message):
    with pytest.raises(StudyError, match=message) as error:
        plan_jobs(changes)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize("profile", ["quick", "laptop", "paper"])
def test_every_profile_plans(profile):
    jobs = plan_variant_jobs({"profile": profile})
    assert jobs["resnet/decay128-hb"]["search"]["grid"] == {"lr": [0.27], "momentum": [0.5]}
    budgets = {
        job["search"]["trials"] for name, job in jobs.items() if name.startswith("autoencoder/")
    }
    assert len(budgets) == 1


def test_tuned_variants_anneal_unless_they_say_otherwise():
    def get_schedule(name, changes):
        return plan_variant_jobs(changes)[name]["config"]["schedule"]

    annealed = {"shape": "linear", "warmup": 0.05, "final": 0}
    assert (
        get_schedule("autoencoder/batch8-sgd", {})
        == get_schedule("resnet/decay8-sgd", {})
        == annealed
    )
    assert (
        get_schedule("autoencoder/batch8-sgd", {"autoencoder.schedule": "constant"})["warmup"] == 0
    )
    assert get_schedule("resnet/decay128-sgd", {"resnet.variants.decay128.schedule": None}) is None
    assert (
        plan_variant_jobs()["replay/autoencoder/sgd"]["variants"]["batch8"]["config"]["schedule"]
        is None
    )


def test_adams_hyperparameters_are_tuned_unless_the_entry_names_them():
    def list_additional_axes(name, changes):
        return list(
            plan_variant_jobs(changes)[f"autoencoder/batch8-{name}"]["search"]["additional_grid"]
        )

    assert (list_additional_axes("adam", {}), list_additional_axes("adamw", {})) == (
        ["betas"],
        ["betas", "weight_decay"],
    )
    assert list_additional_axes("adamw", {"methods.adamw.fixed": {"weight_decay": 0.1}}) == [
        "betas"
    ]
    assert (
        list_additional_axes("adam", {"methods.adam.grids.autoencoder.betas": [[0.9, 0.999]]}) == []
    )


def test_a_missing_gpu_is_reported_before_any_work(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(StudyError, match="device is cuda, but PyTorch finds no GPU"):
        plan_variant_jobs({"device": "cuda"})


@pytest.mark.parametrize(
    "changes", [{"autoencoder.widths": [100_000, 100_000]}, {"quick.resnet.depth": 60_002}]
)
def test_a_network_that_cannot_fit_in_memory_is_refused(changes, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=2**33))
    with pytest.raises(StudyError, match=r"(widths|depth) .*needs at least \d+ GiB.*has 8$"):
        plan_variant_jobs(changes)
    monkeypatch.setenv("SGDLAB_DASK", "the workers may be larger")
    assert "metadata/resnet" in plan_variant_jobs(changes)


def test_the_cap_on_simulated_steps_can_be_raised():
    large = {"linreg.log2_kappa.to": 24, "linreg.distributions": ["gaussian"]}
    with pytest.raises(StudyError, match="raise the top-level key max_simulated_steps"):
        plan_variant_jobs(large)
    assert (
        plan_variant_jobs(large | {"max_simulated_steps": 1e16})["train/linreg/hb"]["grid_search"][
            "kappas"
        ][-1]
        == 2**24
    )


def test_simulating_up_to_2_to_the_16_is_allowed():
    assert (
        plan_variant_jobs({"linreg.log2_kappa.to": 16})["train/linreg/hb"]["grid_search"]["kappas"][
            -1
        ]
        == 2**16
    )


@pytest.mark.parametrize(
    ("changes", "affected"),
    [
        ({f"{GRID}.lr": [0.1, 0.2]}, {f"autoencoder/batch{size}-hb" for size in (1, 8, 64, 512)}),
        ({"methods.hb.grids.resnet.lr": [0.1]}, {"resnet/decay8-hb", "resnet/tuned128-hb"}),
        ({"methods.hb.grids.wide": {"lr": [0.1]}}, {"train/linreg/hb"}),
        (
            {"methods.hb.grids.batch1": {"lr": 1, "momentum": 0}},
            {"autoencoder/batch1-hb"},
        ),
        (
            {"methods.sgd.grids.decay128": {"lr": [1, 2]}},
            {"resnet/decay128-sgd", "metadata/resnet"},
        ),
        (
            {"quick.resnet.averaged_epochs.decay128": 1},
            {"metadata/resnet", "metadata/replay"},
        ),
        ({GRID: {"momentum": [0.9, 0.5], "lr": [0.01, 0.003]}}, set()),
        ({"problems.text.epochs": 9}, set()),
        ({"paper.resnet.depth": 20, "images.size": 16}, set()),
    ],
)
def test_a_change_reaches_only_the_jobs_that_it_affects(changes, affected):
    assert find_changed_keys(plan_variant_jobs(), plan_variant_jobs(changes)) == affected


def test_lr_scale_moves_only_the_untuned_schedules():
    before, after = plan_variant_jobs(), plan_variant_jobs({"methods.adam.lr_scale": 0.01})
    assert find_changed_keys(before, after) == {
        "resnet/decay128-adam",
        "resnet/fixed128-adam",
        "metadata/resnet",
    }
    job = after["resnet/decay128-adam"]
    assert job["search"]["grid"]["lr"] == pytest.approx([0.0027])
    assert job["config"]["floor_reference_lr"] == 0.27


def test_iclrs_slopes_are_shown_only_for_its_protocol():
    def list_shown_optimizers(changes):
        return list(plan_variant_jobs(changes)["metadata/linreg"]["iclr_slopes"]["gaussian"])

    assert {"sgd", "hb", "nag", "asgd"} <= set(list_shown_optimizers({}))
    assert (
        list_shown_optimizers({"linreg.log2_kappa.to": 8})
        == list_shown_optimizers({"linreg.grids.sources.lr": [1]})
        == []
    )
    assert "hb" not in list_shown_optimizers({"methods.hb.grids.sources": {"lr": [0.1]}})


def test_the_images_keys_reach_the_jobs(tmp_path):
    for index in range(200):
        (tmp_path / f"class{index % 2}").mkdir(exist_ok=True)
        (tmp_path / f"class{index % 2}" / f"{index}.png").touch()
    images = {"folder": str(tmp_path), "name": "pets", "size": 16, "flip": False}
    counts = {"quick.resnet.train_images": "all", "quick.resnet.test_images": "all"}
    jobs = plan_variant_jobs({"quick.resnet.source": "folder", "images": images} | counts)
    args = jobs["resnet/decay8-sgd"]["config"]["problem"]["args"]
    assert (args["folder"], args["size"], args["flip"]) == (str(tmp_path), 16, False)
    assert jobs["metadata/resnet"]["presentation"]["data"] == "pets"


def test_an_experiment_that_is_switched_off_has_no_jobs():
    jobs = plan_variant_jobs({"experiments": ["autoencoder"], "quick.resnet.train_images": 10**6})
    assert {name for name in jobs if "autoencoder" not in name} == {"metadata/replay"}
    assert list(jobs["metadata/replay"]["problems"]) == ["autoencoder"]


def test_a_variant_overrides_its_profile_and_that_its_entry_but_the_replay_stays_plain():
    jobs = plan_variant_jobs(
        {
            "autoencoder.clip": 1,
            "autoencoder.schedule": "linear",
            "quick.autoencoder.clip": 2,
            "autoencoder.variants.batch8.clip": 3,
        }
    )
    configs = [jobs[f"autoencoder/batch{size}-hb"]["config"] for size in (1, 8)]
    assert [(c["clip"], c["schedule"]["shape"]) for c in configs] == [(2, "linear"), (3, "linear")]
    assert jobs["replay/autoencoder/hb"] == plan_variant_jobs()["replay/autoencoder/hb"]


@pytest.mark.parametrize(
    "content",
    [
        PARAMS_TEXT.replace("\n", "\r\n").encode(),
        PARAMS_TEXT.encode("utf-8-sig"),
        PARAMS_TEXT.encode("utf-16"),
        PARAMS_TEXT.replace("0.0005", "5e-4").replace("0.0000625", "6.25e-05").encode(),
        PARAMS_TEXT.replace("train_images: 900", "train_images: 9.0e2").encode(),
        PARAMS_TEXT.replace("padding: 4", "padding: 04")
        .replace("trials: 10}", "trials: 010}")
        .encode(),
    ],
    ids=["crlf", "bom", "utf-16", "exponents", "exponent for a count", "leading zeros"],
)
def test_a_file_as_people_save_it_reads_the_same(content, tmp_path):
    assert content != PARAMS_TEXT.encode()
    (tmp_path / "params.yaml").write_bytes(content)
    assert json.dumps(plan_jobs(params=read_yaml(tmp_path / "params.yaml"))) == json.dumps(
        plan_jobs()
    )


def test_numbers_are_numbers_in_fixed_hyperparameters(tmp_path):
    (tmp_path / "x.yaml").write_text("fixed: {a: 1e-5, b: 1e-05, c: 1.0e4, d: [1E3], e: no}")
    fixed = read_yaml(tmp_path / "x.yaml")["fixed"]
    assert fixed == {"a": 1e-5, "b": 1e-5, "c": 10_000, "d": [1000], "e": "no"}


@pytest.mark.parametrize(
    ("text", "message"),
    [("seed: 1\nseed: 2\n", 'duplicate key "seed".*line 2'), ("a:\n\tb: 1\n", "line 2")],
)
def test_broken_yaml_names_its_line(text, message, tmp_path):
    (tmp_path / "params.yaml").write_text(text)
    with pytest.raises(StudyError, match=re.compile(message, re.S)):
        read_yaml(tmp_path / "params.yaml")
