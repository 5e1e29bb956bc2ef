"""The replay's plan, and the conditions under which a table shows a published value."""

import pytest

from sgdlab.pipeline.params_file import read_yaml
from sgdlab.pipeline.plan import plan_study
from sgdlab.reproduction.tables import build_replay_tables
from tests.helpers import RELEASED_PARAMS, find_changed_keys, get_default_params, plan_jobs
from tests.results_support import create_planned_replay

PAPER = {"profile": "paper", "problems": {}}


def plan_departures(changes):
    """Return the departures of every replayed cell, after `changes` to the paper profile."""
    metadata = plan_study(get_default_params(PAPER | changes)).replay
    return {
        (experiment, row, optimizer): departures
        for experiment, rows in metadata.departures.items()
        for row, optimizers in rows.items()
        for optimizer, departures in optimizers.items()
    }


def test_the_paper_profile_has_no_departure_from_the_authors_runs():
    departures = plan_departures({})
    assert not any(departures.values())
    rows = [row for _, row, _ in departures]
    assert {row: rows.count(row) for row in rows} == {
        **{"gaussian": 4, "discrete_printed": 4, "batch1": 5, "batch8": 5},
        **{"fixed128": 4, "decay128": 4, "decay8": 5},
    }


@pytest.mark.parametrize(
    ("key", "value", "departure", "cell_count"),
    [
        ("replay.linreg.protocol.bias", False, "bias", 8),
        ("linreg.log2_kappa.to", 10, "kappas", 8),
        ("replay.linreg.settings.gaussian.hb.lr", 0.9, "settings", 1),
        ("paper.autoencoder.source", "fashion_mnist", "source", 10),
        ("paper.autoencoder.epochs", 29, "epochs", 10),
        ("autoencoder.variants.batch1.batch_size", 160, "batch_size", 5),
        ("autoencoder.widths", [100, 10], "widths", 10),
        ("autoencoder.weight_decay", 0.1, "weight_decay", 10),
        ("replay.autoencoder.shuffle", True, "shuffle", 10),
        ("replay.autoencoder.subset", "random", "subset", 10),
        ("replay.autoencoder.initial", "sparse", "initial", 10),
        ("replay.autoencoder.settings.batch8.adam.eps", 0.1, "settings", 1),
        ("replay.resnet.restart_optimizer", False, "restart_optimizer", 13),
        ("replay.resnet.statistics", "measured", "statistics", 13),
        ("replay.resnet.schedules.decay8.delay", 0, "schedule", 5),
        ("replay.resnet.divide_by", {}, "schedule", 1),
        ("paper.resnet.depth", 20, "depth", 13),
    ],
)
def test_a_changed_key_is_a_departure_in_only_the_affected_cells(key, value, departure, cell_count):
    (experiment,) = {"linreg", "autoencoder", "resnet"} & set(key.split("."))
    departures = plan_departures({"experiments": [experiment], key: value})
    assert list(filter(None, departures.values())) == [[departure]] * cell_count


def test_the_replay_and_the_fair_study_have_independent_jobs():
    changes = {"experiments": ["autoencoder"], "problems": {}}
    default_jobs = plan_jobs(changes)
    jobs = plan_jobs(changes | {"replay.autoencoder.settings.batch8.hb.lr": 0.2})
    assert find_changed_keys(default_jobs, jobs) == {"replay/autoencoder/hb", "metadata/replay"}
    jobs = plan_jobs(changes | {"methods.adam.fixed": {"eps": 0.1}})
    assert find_changed_keys(default_jobs, jobs) == {"train/autoencoder/adam"}


def test_only_the_full_scale_replay_uses_running_averages():
    def list_running_variants(changes):
        changes = {"experiments": ["resnet"], "optimizers": ["hb"], "problems": {}} | changes
        plan = plan_study(get_default_params(changes)).experiments["resnet"]
        assert all(job.config.statistics_images for job in plan.jobs["hb"].variants.values())
        variants = plan.replay_jobs["hb"].variants
        return [name for name, job in variants.items() if not job.config.statistics_images]

    assert list_running_variants(PAPER) == ["fixed128", "decay128", "decay8"]
    assert list_running_variants({}) == list_running_variants({"profile": "laptop"}) == []
    large_batch = {"resnet.variants.decay128.batch_size": 4096}
    assert list_running_variants(PAPER | large_batch) == ["fixed128", "decay8"]


def test_the_released_parameters_plan_no_replay():
    released_jobs = plan_jobs(params=read_yaml(RELEASED_PARAMS))
    current_jobs = plan_jobs({"problems": {}})
    assert released_jobs.keys() < current_jobs.keys()
    assert not any(name.startswith("replay/") for name in released_jobs)
    name = "train/linreg/hb"
    assert released_jobs[name]["grid_search"] == current_jobs[name]["grid_search"]
    config = released_jobs["train/resnet/hb"]["variants"]["decay8"]["config"]
    assert config["schedule"]["divide_by"] == 5


def test_published_values_are_shown_only_for_runs_without_a_departure():
    results = create_planned_replay(PAPER | {"replay.autoencoder.settings.batch1.hb.lr": 0.5})
    linreg, autoencoder, resnet = build_replay_tables(results).values()
    assert list(linreg.frame.report.dropna()) == [0.95978, 0.93446, 0.95946, 0.51848]
    assert list(autoencoder.frame.root_train_loss) == [3] * 10
    assert list(autoencoder.frame.report.isna()) == [False, True, *[False] * 8]
    assert autoencoder.frame.difference_percent[0] == -8.7
    assert autoencoder.note.endswith("These do in: settings.")
    errors = resnet.frame.set_index(["variant", "optimizer"]).report_test_error
    assert list(errors["fixed128"]) == pytest.approx([0.090, 0.200, 0.209, 0.080], abs=6e-4)
    expected_errors = {"sgd": 0.09779, "hb": 0.08501, "nag": 0.08652, "asgd": 0.08216}
    assert dict(errors["decay128"]) == expected_errors
    assert errors["decay8", "adam"] == 0.15937
    assert "For fixed128, their columns" in resnet.note


def test_the_quick_profile_shows_no_published_value_of_a_network():
    tables = build_replay_tables(create_planned_replay({"experiments": ["autoencoder", "resnet"]}))
    assert list(tables) == ["autoencoder", "resnet"]
    for table in tables.values():
        assert not any("report" in column for column in table.frame)
        assert "source" in table.note


def test_a_table_names_the_cells_that_were_not_run():
    removals = {"replay.resnet.settings.decay128.hb": None, "replay.resnet.settings.fixed128": None}
    tables = build_replay_tables(create_planned_replay(PAPER | removals))
    assert "Not run" not in tables["autoencoder"].note
    assert tables["resnet"].note.endswith(
        "Not run: SGD, heavy ball, Nesterov and ASGD in fixed128; heavy ball in decay128."
    )
    assert "For fixed128" not in tables["resnet"].note


def test_a_study_without_a_replay_has_no_replay_tables():
    results = create_planned_replay({"experiments": ["autoencoder"], "replay": None})
    assert build_replay_tables(results) == {}
