"""Large or unusual inputs are refused early, or handled at a reasonable cost."""

import pytest

from sgdlab.api.schema import OptimizerEntry
from sgdlab.api.timings import record_timings
from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.store import Store
from sgdlab.pipeline.params_file import read_yaml
from sgdlab.pipeline.plan import plan_study
from sgdlab.problems import images
from sgdlab.training import problem_probe
from sgdlab.utils.errors import StudyError
from tests.helpers import get_default_params, plan_jobs


@pytest.mark.parametrize(
    ("key", "limit"),
    [
        ("quick.autoencoder.seeds", 1000),
        ("quick.autoencoder.epochs", 100_000),
        ("quick.autoencoder.tuning.epochs", 100_000),
        ("quick.autoencoder.tuning.confirm", 250),
        ("quick.resnet.threads", 1024),
        ("paper.resnet.epochs.decay8", 100_000),
        ("autoencoder.variants.batch8.trial_epochs", 100_000),
        ("replay.autoencoder.epochs", 100_000),
        ("replay.linreg.seeds", 1000),
    ],
)
def test_a_count_above_its_limit_is_refused(key, limit):
    with pytest.raises(StudyError, match=rf"{key} is 1000000000; .* or equal to {limit}$"):
        plan_jobs({key: 10**9, "optimizers": ["sgd"]})


def test_ten_thousand_epochs_are_allowed():
    jobs = plan_jobs({"quick.autoencoder.epochs": 10_000, "optimizers": ["sgd"]})
    assert jobs["train/autoencoder/sgd"]["variants"]["batch8"]["epochs"] == 10_000


@pytest.mark.parametrize("template", ["[{}]", "{{<<: [{}]}}"], ids=["lists", "merge keys"])
def test_nested_aliases_are_refused(template, tmp_path):
    levels = [f"&a{i + 1} " + template.format(", ".join([f"*a{i}"] * 9)) for i in range(10)]
    for text in (f"[&a0 {{x: 1}}, {', '.join(levels)}]", "&a [*a]"):
        (file := tmp_path / "params.yaml").write_text(text)
        with pytest.raises(StudyError, match="exceeds the limit of 100,000 values"):
            read_yaml(file)
    file.write_text("{a: &a {x: 1}, b: {<<: *a}, c: *a}")
    assert read_yaml(file) == {name: {"x": 1} for name in "abc"}


@pytest.mark.parametrize(
    ("pasted", "expected"),
    [
        ("heavy\u00a0ball", "heavy ball"),
        ("\ufeffβ₁\u202f=\u20090.9\u200b\n", "β₁ = 0.9"),
        ("Ada\u00adBelief\t\u2011\u200e", "AdaBelief -"),
        ("e\u0301 \ufb01xed \uff08\u22121\uff09", "é fixed (-1)"),
    ],
)
def test_a_pasted_label_becomes_plain_text(pasted, expected):
    assert OptimizerEntry(label=pasted).label == expected


def test_an_optimizer_class_on_a_built_in_problem_is_timed_once(user_code_directory, monkeypatch):
    def measure_slow_step(*arguments, measure=problem_probe.measure_step_seconds):
        return 3 + min(measure(*arguments), 0.01)

    monkeypatch.setattr(problem_probe, "measure_step_seconds", measure_slow_step)
    monkeypatch.delattr(images, "read_splits")
    changes = {"experiments": ["autoencoder"], "optimizers": ["sgd", "mine"], "profile": "laptop"}
    changes["methods.mine"] = {"class": "torch.optim.RMSprop", "grids": {"default": {"lr": 0.01}}}
    changes["autoencoder"] = {"widths": [8], "variants": {"batch8": {"batch_size": 8}}}
    plan, store = plan_study(get_default_params(changes)), Store.for_study()
    assert len(plan.timings) == 1
    record_timings(plan.timings, store)
    assert plan_study(get_default_params(changes)).timings == []
    dry_run = DryRunExecutor(store).visit([plan.experiments["autoencoder"].jobs["mine"]])
    remaining_seconds = dry_run.estimate_remaining_seconds(store.get_duration_ratios())
    step_count = 5 * 30 * 10_000 / 8
    assert remaining_seconds == pytest.approx(3 * step_count, rel=0.01)
