"""Synthetic results whose rankings and verdicts are known, for tests of tables and reports."""

import re
from copy import deepcopy
from dataclasses import replace

import numpy as np
from bs4 import BeautifulSoup
from matplotlib.figure import Figure

from sgdlab.core.presentation import Presentation
from sgdlab.linreg.replay import LinearReplayJob
from sgdlab.pipeline.plan import plan_study
from sgdlab.report.summaries import summarize_problem
from sgdlab.reproduction.report import write_report
from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import (
    ComparisonMetadata,
    LinearMetadata,
    ReplayMetadata,
    VariantMetadata,
)
from sgdlab.results.problem import ProblemResults
from sgdlab.results.replay import ReplayResults
from sgdlab.results.tables import build_results
from tests.helpers import get_default_params

OPTIMIZERS = ["sgd", "hb", "nag", "asgd", "adam"]
CURVE_COLUMNS = ["train_loss", "test_loss", "validation_loss", "test_error", "lr"]
KAPPAS = [2**10, 2**11, 2**12]
# Levels for `create_network_results` that support the papers' claims.
AUTOENCODER_LEVELS = {"batch1": [3, 3.1, 3.1, 2, 4], "batch8": [5, 4, 4, 3, 2]}
RESNET_LEVELS = {"fixed128": [5] * 5, "decay128": [5, 4, 4, 3, 3], "decay8": [5, 4, 4, 3, 5]}
# Has characters that are special in CSV, HTML, Markdown, LaTeX and matplotlib's mathtext.
MARKUP_TEXT = "=1+1 <script>alert(1)</script> | [x](y) $\\frac{$ 100% a_b &"


def create_linear_results(nag_slope=1.0, minibatch_gain=60, direction_slope=1.0):
    """Return results with rates of κ^-slope. The defaults support the papers' claims.

    `minibatch_gain` is the speedup of every optimizer over SGD at batch 64. `direction_slope` is
    every optimizer's slope with two stiff directions.
    """
    slopes = {"sgd": 1.0, "hb": 1.0, "nag": nag_slope, "asgd": 0.5}
    distributions = ["gaussian", "discrete"]

    def create_cells(optimizer, kappas=KAPPAS, **fields):
        return [
            {"distribution": distribution, "kappa": kappa, "rate": kappa ** -slopes[optimizer]}
            | {"settings": {"lr": 1}, **fields}
            for distribution in distributions
            for kappa in kappas
        ]

    simulated, exact = {}, {}
    directions = [{"stiff": 2, "flat": 1, "kappa": k, "rate": k**-direction_slope} for k in KAPPAS]
    for name in slopes:
        cells = create_cells(name, grid="sources") + create_cells(name, grid="wide")
        minibatch_rate = (1 if name == "sgd" else minibatch_gain) / 4096
        optima = create_cells(name) + create_cells(name, [4096], batch_size=64, rate=minibatch_rate)
        simulated[name] = {"grids": {}, "cells": cells}
        exact[name] = {"optima": optima, "directions": directions, "maps": []}
    metadata = LinearMetadata(
        profile="quick",
        optimizers=OPTIMIZERS,
        linear_optimizers=list(slopes),
        distributions=distributions,
        exact_distributions=distributions,
        slope_kappas=KAPPAS,
        focus_kappa=4096,
    )
    return LinearResults(metadata, simulated, exact)


def create_network_results(
    levels,
    seeds=3,
    noise=0.001,
    data="toys",
    oscillating=(),
    untrained_loss=1e3,
    seed_step=10,
):
    """Return results, named `resnet`, whose curves are constant over four epochs.

    `levels` is {variant: a level for each of OPTIMIZERS}. A variant's name gives its schedule and
    batch size. Every column of a run is its level + 10 + `seed_step` * (seed - 1) + Gaussian
    `noise`, so seeds differ more than optimizers do and only a paired test separates them. A level
    of None diverges on its last seed. The `oscillating` variants are 50% higher in odd epochs.
    """
    rng = np.random.default_rng(0)

    def create_run(variant, level, seed):
        value = (level or 1) + (10 + seed_step * (seed - 1)) + rng.normal(0, noise)
        factors = [1.5 if variant in oscillating and epoch % 2 else 1 for epoch in range(5)]
        curve = [
            {"epoch": epoch, "steps": 10 * epoch} | dict.fromkeys(CURVE_COLUMNS, value * factor)
            for epoch, factor in enumerate(factors)
        ]
        curve[0]["validation_loss"] = untrained_loss
        diverged = level is None and seed == seeds - 1
        curve = curve[:2] if diverged else curve
        return {"diverged": diverged, "curve": curve, "device": "cpu", "key": ""}

    def create_record(variant, level):
        trial = {"phase": "coarse", "epochs": 4, "settings": {"lr": 0.1}, "score": 1, "steps": 9}
        tuning = {"score": "validation_loss", "chosen": {"lr": 0.1, "mode": data}, "edges": []}
        return {
            "images": {"train": 9, "test": 3},
            "tuning": tuning | {"trials": [trial | {"seed": 0, "key": ""}]},
            "runs": [create_run(variant, level, seed) for seed in range(seeds)],
        }

    records = {
        (variant, optimizer): create_record(variant, level)
        for variant, variant_levels in levels.items()
        for optimizer, level in zip(OPTIMIZERS, variant_levels, strict=True)
    }
    variants = {
        name: VariantMetadata(
            batch_size=int(re.sub(r"\D", "", name)),
            epochs=4,
            averaged_epochs=2,
            schedule={"fixed": "ladder", "decay": "decay"}.get(name[:5], "constant"),
            anneals="fixed" not in name,
            training_digest=name[:5],
        )
        for name in levels
    }
    curves = {column: column for column in CURVE_COLUMNS}
    metadata = ComparisonMetadata(
        name="resnet",
        profile="quick",
        optimizers=OPTIMIZERS,
        seeds=seeds,
        variants=variants,
        presentation=Presentation(title=data, data=data, curves=curves, headline="test_error"),
        score="validation_loss",
        data_source="mnist" if "batch" in next(iter(levels)) else "cifar10",
        has_averaged_epochs=True,
    )
    return ProblemResults(metadata, records)


def create_replay_results(slopes=None, **networks):
    """Return a replay of `networks`, and of linear regression with `slopes` by optimizer.

    Every cell departs from the authors' run in its epochs.
    """
    linreg = {
        ("gaussian", optimizer): [
            {"seed": seed, "kappa": kappa, "steps": kappa ** (slope + seed / 100)}
            for seed in range(3)
            for kappa in KAPPAS
        ]
        for optimizer, slope in (slopes or {}).items()
    }
    cells = {"linreg": linreg} | {name: results.records for name, results in networks.items()}
    departures = {name: {} for name in ("linreg", "autoencoder", "resnet")}
    for experiment, experiment_cells in cells.items():
        for row, optimizer in experiment_cells:
            departures[experiment].setdefault(row, {})[optimizer] = ["epochs"]
    metadata = ReplayMetadata(optimizers=OPTIMIZERS, departures=departures, problems={})
    return ReplayResults(metadata, linreg, networks)


def replace_metadata(results, **changes):
    """Return `results` with `changes` to the fields of its metadata. The records are shared."""
    return replace(results, metadata=results.metadata.model_copy(update=changes))


def list_curve_rows(*records):
    """Return the mutable curve rows of every run in `records`."""
    return [row for record in records for run in record["runs"] for row in run["curve"]]


def collect_experiments(linreg=None, **networks):
    """Return experiments as `write_report` takes them. `networks` are also their own replay."""
    networks = {name: replace_metadata(results, name=name) for name, results in networks.items()}
    replay = create_replay_results(**networks)
    return ({"linreg": linreg} if linreg else {}) | networks | {"replay": replay}


def add_optimizers(results, count):
    """Return `results` with `count` more optimizers, with long names and heavy ball's runs."""
    names = [*OPTIMIZERS, *(f"a_rather_long_name_{index}" for index in range(count))]
    records = {
        (variant, name): deepcopy(results.records[variant, name if name in OPTIMIZERS else "hb"])
        for variant in results.metadata.variants
        for name in names
    }
    return replace(replace_metadata(results, optimizers=names), records=records)


def remove_cells(results, *cells):
    """Return `results` without the records of `cells`, as after joining two directories."""
    records = {cell: record for cell, record in results.records.items() if cell not in cells}
    return replace(results, records=records)


def create_accuracy_results(*accuracies):
    """Return results whose maximized `validation_top1` rises linearly from 0.5 to `accuracies`."""
    column = "validation_top1"
    results = create_network_results(dict.fromkeys(["batch1", "batch8"], accuracies), noise=0)
    for (_, name), record in results.records.items():
        accuracy = accuracies[OPTIMIZERS.index(name)] or 0.5
        record["images"] = {"train": 9, "test": 3, "validation": 4000}
        for row in list_curve_rows(record):
            row[column] = round(0.5 + (accuracy - 0.5) * row["epoch"] / 4, 6)
    variants = {
        name: variant.model_copy(update={"averaged_epochs": 1})
        for name, variant in results.metadata.variants.items()
    }
    presentation = Presentation(title="toys", curves={column: "top1"}, headline=column)
    return replace_metadata(
        results, score=column, maximize=["top1"], presentation=presentation, variants=variants
    )


def create_planned_replay(changes):
    """Return the replay that params.yaml plans after `changes`, with losses 9 and errors 0.09."""
    seeds = {"paper.autoencoder.seeds": 2, "paper.resnet.seeds": 2}
    study = plan_study(get_default_params({"problems": {}} | seeds | changes))
    values = {"train_loss": 9.0, "validation_loss": 9.0, "test_error": 0.09, "lr": 0.1, "extra": 7}

    def create_records(job):
        if isinstance(job, LinearReplayJob):
            return {
                name: [{"seed": s, "kappa": k, "steps": k} for s in (0, 1) for k in (16, 32, 64)]
                for name in job.distributions
            }
        records = {}
        for name, variant in job.variants.items():
            curve = [{"epoch": epoch, **values} for epoch in range(variant.epochs + 1)]
            runs = [{"diverged": False, "curve": curve, "key": ""} for _ in range(variant.seeds)]
            sizes = {"train": 1, "test": 1}
            records[name] = {"images": sizes, "tuning": {"trials": []}, "runs": runs}
        return records

    records = {
        name: {optimizer: create_records(job) for optimizer, job in plan.replay_jobs.items()}
        for name, plan in study.experiments.items()
    }
    return build_results(study.replay, records)


def skip_rendering(monkeypatch):
    """Make every figure be saved as an empty file. Rendering one takes about a second."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


def skip_problem_figures(monkeypatch):
    """Do as `skip_rendering`, and also omit each problem's figures of curves and tuning."""
    skip_rendering(monkeypatch)
    monkeypatch.setattr("sgdlab.report.summaries.plot_problem_results", lambda results: [])


def write_study_report(root, experiments, *names):
    """Write the report of `experiments` with the sections of the problems `names`.

    Return the parsed HTML page.
    """
    write_report(experiments, [summarize_problem(experiments[name], root) for name in names], root)
    return read_page(root)


def read_page(root):
    """Return the parsed HTML page of the report under `root`."""
    return BeautifulSoup((root / "report/index.html").read_text(), "html.parser")
