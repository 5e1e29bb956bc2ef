"""Executes the examples of docs/contributing.md unchanged."""

import pytest

from sgdlab.core import schedules
from sgdlab.linreg import distributions, expected_rate
from sgdlab.report import problem_figures
from sgdlab.report.figure_files import save_picture
from sgdlab.reproduction import claims
from sgdlab.reproduction.verdicts import SUPPORTED
from tests.helpers import (
    create_image_data,
    create_small_run,
    plan_jobs,
    read_code_blocks,
    train_run,
)
from tests.results_support import AUTOENCODER_LEVELS, create_network_results

SCHEDULE, DISTRIBUTION, CLAIM, FIGURE = read_code_blocks("contributing.md", "python")


def execute_example(source, module, **overrides):
    """Execute `source` in a copy of the globals of `module` with `overrides`. Return that copy."""
    exec(source, namespace := vars(module) | overrides)
    return namespace


def test_the_schedule_example_sets_the_learning_rate(monkeypatch):
    shapes = execute_example(SCHEDULE, schedules, SHAPES={})["SHAPES"]
    monkeypatch.setattr(schedules, "SHAPES", shapes)
    run = create_small_run("sgd", {"lr": 1}, "autoencoder", 5, schedule="plateau_then_linear")
    curve = train_run(run, create_image_data("autoencoder"))["curve"]
    assert [row["lr"] for row in curve[1:]] == pytest.approx([1, 1, 1, 1, 0.125])


def test_the_distribution_example_is_planned_and_analyzed(monkeypatch):
    namespace = execute_example(DISTRIBUTION, distributions, DISTRIBUTIONS={})
    monkeypatch.setitem(distributions.DISTRIBUTIONS, "rare", namespace["DISTRIBUTIONS"]["rare"])
    assert distributions.create_distribution("rare", 64).condition_number == pytest.approx(64)
    jobs = plan_jobs({"experiments": ["linreg"], "exact.distributions": ["rare"]})
    assert jobs["train/linreg/hb"]["exact"]["distributions"] == ["rare"]
    assert 64 * expected_rate("sgd", {"lr": 0.01}, "rare", 64) == pytest.approx(0.02, abs=5e-4)


def test_the_claim_example_gets_a_verdict():
    (claim,) = execute_example(CLAIM, claims, CLAIMS=[])["CLAIMS"]
    experiments = {"autoencoder": create_network_results({"batch8": [5, 4, 3, 3, 2]})}
    assert claim.evaluate(experiments, None).fair.verdict == SUPPORTED


def test_the_figure_example_is_saved(tmp_path):
    plot_gap = execute_example(FIGURE, problem_figures)["plot_generalization_gap"]
    (picture,) = plot_gap(create_network_results(AUTOENCODER_LEVELS))
    save_picture(picture, tmp_path, tmp_path)
    assert (tmp_path / "gap.png").read_bytes().startswith(b"\x89PNG")
