"""The tables in `results/`: writing, reading, loading as DataFrames, and joining."""

import json
import math
import re
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.execution.store import Store
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.results import tables
from sgdlab.results.comparison import build_gain_table, build_ranking_table
from sgdlab.results.load import create_results, load_results
from sgdlab.results.merge import merge_experiments
from sgdlab.results.metadata import LinearMetadata, ReplayMetadata
from sgdlab.results.problem import ProblemResults
from sgdlab.results.timings import export_timings
from sgdlab.results.typed_csv import decode_field, encode_field, read_rows, write_rows
from sgdlab.utils.errors import StudyError
from tests.table_support import (
    HYPERPARAMETERS,
    create_problem_results,
    create_record,
    write_directory,
)

FLOATS = st.floats(allow_nan=False)
TEXTS = st.text() | st.sampled_from(["", "null", "true", "1", "1e5", "NaN", '"a"', "=1+1", " 1"])
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | FLOATS | TEXTS,
    lambda values: st.lists(values, max_size=3) | st.dictionaries(TEXTS, values, max_size=3),
    max_leaves=4,
)
POINTS = st.dictionaries(TEXTS, JSON_VALUES, min_size=1, max_size=3)
PROVENANCES = st.fixed_dictionaries(
    {
        "commit": st.none() | TEXTS,
        "versions": st.dictionaries(st.sampled_from(["numpy", "torch"]), st.none() | TEXTS),
        "hardware": TEXTS,
    }
)


@st.composite
def draw_record(draw):
    """Return a record for two seeds and two epochs, with any values, gaps and divergences."""
    shared = {"settings": POINTS, "key": TEXTS, "provenance": PROVENANCES}
    trial = {"phase": TEXTS, "seed": st.integers(0, 2), "score": st.none() | FLOATS} | shared
    trials = draw(st.lists(st.fixed_dictionaries(trial), max_size=2))
    chosen, runs = draw(st.none() | POINTS), []
    metrics = st.dictionaries(st.sampled_from(["lr", "train_loss", "test_top 5"]), FLOATS)
    for _ in range(2 if chosen else 0):
        curve = [{"epoch": epoch} | draw(metrics) for epoch in range(draw(st.integers(0, 3)))]
        run = draw(st.fixed_dictionaries(shared, optional={"samples": JSON_VALUES, "gpu": TEXTS}))
        runs.append(run | {"diverged": len(curve) < 3, "curve": curve})
    tuning = {
        "score": "train_loss",
        "chosen": chosen,
        "edges": list(chosen or ()),
        "trials": trials,
    }
    return {"images": {"train": 9}, "chance": draw(metrics), "tuning": tuning, "runs": runs}


def serialize(value):
    """Return text that differs where types or bits do: `==` equates 1, 1.0 and True."""
    return json.dumps(value, sort_keys=True)


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def create_linear_results(optimizer="sgd", rate=0.01, **changes):
    fields = {"profile": "quick", "slope_kappas": [16], "focus_kappa": 16} | changes
    metadata = LinearMetadata(
        optimizers=[optimizer, "adam"],
        linear_optimizers=[optimizer],
        distributions=["gaussian"],
        exact_distributions=["gaussian"],
        **fields,
    )
    case = {"distribution": "gaussian", "kappa": 16, "settings": {"lr": 1 / 3}, "rate": rate}
    cells = [case | {"grid": "wide", "converged": 1.0}, case | {"grid": "sources", "rate": None}]
    optimum, rate_map = case | {"batch_size": 1}, {"momentum": [0.0], "lr": [0.1], "rate": [-1e-9]}
    record = {
        "simulated": {"grids": {"sources": {"lr": [1, 0.5]}}, "cells": cells},
        "exact": {
            "optima": [optimum, optimum | {"batch_size": 8, "simulated_rate": None}],
            "directions": [optimum | {"stiff": 2, "flat": 1}],
            "maps": {"gaussian": rate_map},
        },
    }
    return tables.build_results(metadata, {optimizer: record, "adam": None})


def create_replay_results(optimizer="sgd", steps=7.0):
    problem = create_problem_results(optimizers=[optimizer], name="autoencoder").metadata
    # The replay's options differ by optimizer.
    variant = problem.variants["batch8"].model_copy(update={"training_digest": optimizer})
    problem = problem.model_copy(update={"variants": {"batch8": variant}})
    departures = {"linreg": {"gaussian": {optimizer: []}}, "resnet": {}}
    departures["autoencoder"] = {"batch8": {optimizer: ["epochs"]}}
    metadata = ReplayMetadata(
        optimizers=[optimizer], departures=departures, problems={"autoencoder": problem}
    )
    rows = [{"seed": 0, "kappa": 16, "steps": steps}, {"seed": 0, "kappa": 32, "steps": None}]
    records = {
        "linreg": {optimizer: {"gaussian": rows}},
        "autoencoder": {optimizer: {"batch8": create_record(4.0)}},
    }
    return tables.build_results(metadata, records)


def merge(*experiments):
    sources = {f"dir{i}": {each.metadata.name: each} for i, each in enumerate(experiments)}
    return next(iter(merge_experiments(sources).values()))


@given(value=JSON_VALUES)
def test_a_field_keeps_its_type_and_is_no_spreadsheet_formula(value):
    text = encode_field(value)
    assert json.dumps(decode_field(text)) == json.dumps(value)
    assert not (isinstance(value, str) and text.startswith(("=", "+", "-", "@")))


def test_an_absent_key_differs_from_null_and_from_empty_text(tmp_path):
    rows = [{"a": None, "b": ""}, {"b": math.inf}, {"a": "two\r\nlines, κ", "c": "plain"}]
    write_rows(tmp_path / "rows.csv", rows, ["a"])
    assert read_rows(tmp_path / "rows.csv") == rows


@settings(max_examples=40, deadline=None)
@given(records=st.tuples(draw_record(), draw_record()))
def test_the_round_trip_of_a_problem_is_exact(records, tmp_path_factory):
    root = tmp_path_factory.getbasetemp() / "round_trip"
    metadata = create_problem_results().metadata.model_copy(update={"optimizers": ["true", "nan"]})
    cells = [("batch8", "true"), ("batch8", "nan")]
    results = ProblemResults(metadata, dict(zip(cells, records, strict=True)))
    tables.write_tables(root, results)
    restored = tables.read_tables(root, "toy")
    assert (restored.metadata, list(restored.records)) == (metadata, cells)
    assert serialize(list(restored.records.values())) == serialize(records)
    # The order of hyperparameters and of columns shows in the generated files.
    chosen = [record["tuning"]["chosen"] for record in restored.records.values()]
    assert json.dumps(chosen) == json.dumps([record["tuning"]["chosen"] for record in records])
    pd.testing.assert_frame_equal(restored.curves(), results.curves(), check_exact=True)


@pytest.mark.parametrize(
    "create", [create_problem_results, create_linear_results, create_replay_results]
)
def test_what_is_read_back_is_equal_and_writes_the_same_bytes(create, tmp_path):
    results = create()
    first = write_directory(tmp_path / "first", results)
    assert tables.read_all_tables(first) == {results.metadata.name: results}
    second = write_directory(tmp_path / "second", *tables.read_all_tables(first).values())
    for path in filter(lambda path: path.is_file(), first.rglob("*")):
        assert path.read_bytes() == (second / path.relative_to(first)).read_bytes()


def test_the_replay_has_the_root_of_the_autoencoders_loss():
    curves = create_replay_results().networks["autoencoder"].curves()
    assert list(curves.root_train_loss) == [math.sqrt(loss) for loss in (8, 4, 8, 4.04)]


@pytest.mark.parametrize("path", ["own_problems.toy.Toy", BUILT_IN_PROBLEMS["autoencoder"]])
def test_the_tables_name_no_class(path, tmp_path):
    spec = ProblemSpec(path=path, args={"widths": [4]}, code="c0de")
    metadata = create_problem_results(figures_problem=spec, figures_code_digest="c0de").metadata
    records = {name: {"batch8": create_record(1.0)} for name in metadata.optimizers}
    assert tables.export_results(tmp_path, metadata, records).metadata.figures_problem == spec
    content = b"".join(read_files(tmp_path / "results/toy").values())
    assert not re.search(rb"sgdlab|own_problems|c0de", content)
    restored = tables.read_tables(tmp_path, "toy").metadata
    expected = spec.model_copy(update={"code": ""}) if spec.is_built_in else None
    assert (restored.figures_problem, restored.has_user_figures) == (expected, not expected)


def test_a_users_files_are_neither_removed_nor_overwritten(tmp_path):
    directory = write_directory(tmp_path, create_problem_results()) / "results/toy"
    (directory / "notes.csv").write_text("mine")
    tables.write_tables(tmp_path, create_problem_results(optimizers=["adam"]))
    tables.remove_tables(tmp_path, "toy")
    assert read_files(directory) == {"notes.csv": b"mine"}
    for path in (directory / "runs.csv", tmp_path / tables.INDEX_FILE):
        path.write_text("mine")
        with pytest.raises(StudyError, match=f"{path.name} would be overwritten"):
            write_directory(tmp_path, create_problem_results())
        assert path.read_text() == "mine"
        path.unlink()


def test_an_interrupted_write_is_not_read_and_can_be_repeated(tmp_path, monkeypatch):
    def interrupt(path, *_):
        path.write_text("variant,opt")
        raise KeyboardInterrupt

    results = create_problem_results()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tables, "write_rows", interrupt)
        tables.write_tables(tmp_path, results)
    with pytest.raises(StudyError, match="was interrupted"):
        tables.read_tables(tmp_path, "toy")
    assert tables.read_all_tables(write_directory(tmp_path, results)) == {"toy": results}


@pytest.mark.parametrize(
    ("file_name", "pattern", "replacement", "message"),
    [
        ("toy/curves.csv", r"\n.*\n\Z", "\n", "incomplete run of hb in batch8"),
        ("toy/runs.csv", r",znver3.*\n\Z", "", "corrupt: ValueError"),
        ("toy/trials.csv", r"(?s).*", "", "corrupt: ValueError"),
        ("toy/metadata.json", '"format_version": 3', '"format_version": 4', "a newer release"),
        ("toy/metadata.json", '"final"', '"../final"', "'../final' is not a valid name"),
        ("toy/metadata.json", '"name": "toy"', '"name": "other"', "the experiment 'other'"),
        ("index.json", '"toy"', '"../toy"', "'../toy' is not a valid name"),
    ],
)
def test_corrupt_tables_are_refused(file_name, pattern, replacement, message, tmp_path):
    path = write_directory(tmp_path, create_problem_results()) / "results" / file_name
    path.write_text(re.sub(pattern, replacement, path.read_text()))
    with pytest.raises(StudyError, match=message):
        load_results(tmp_path)


def test_only_the_experiments_of_the_index_are_loaded(tmp_path):
    write_directory(tmp_path, create_problem_results(name="removed"), create_problem_results())
    tables.write_index(tmp_path, ["not_yet_run", "toy"])
    assert set(load_results(tmp_path).runs.problem) == {"toy"}
    with pytest.raises(StudyError, match="holds no results"):
        load_results(tmp_path / "results")


def test_dataframes_from_files_and_from_memory_have_typed_hyperparameters(tmp_path):
    results, store = create_problem_results(batch_sizes=(8, 16)), Store.for_study(tmp_path)
    entry = {"result": {}, "seconds": 3.0, "laps": [0.5, 1.5, 3.0], "hardware": "znver3"}
    for key in ("r0", "t0"):
        store.put(key, entry)
    in_memory = create_results([results], store)
    from_store = load_results(write_directory(tmp_path, results))
    export_timings(write_directory(tmp_path / "out", results), {"toy": results}, store)
    from_timings_file = load_results(tmp_path / "out")
    for name, frame in vars(in_memory).items():
        pd.testing.assert_frame_equal(getattr(from_store, name), frame, check_exact=True)
        other = getattr(from_timings_file, name).drop(columns="weights", errors="ignore")
        pd.testing.assert_frame_equal(other, frame[other.columns], check_exact=True)
    for frame in (in_memory.curves, in_memory.runs, in_memory.trials, in_memory.ranking):
        assert frame[list(HYPERPARAMETERS)].iloc[0].to_dict() == HYPERPARAMETERS
    provenance = {"commit": "c0ffee", "versions": "numpy 2.0", "hardware": "znver3"}
    for frame in (in_memory.runs, in_memory.trials):
        assert frame[list(provenance)].drop_duplicates().to_dict("records") == [provenance]
    assert list(in_memory.runs.seconds.fillna(-1)) == [3, -1] * 4
    assert list(in_memory.trials.dropped) == [False, True] * 4
    assert list(in_memory.ranking["mean"]) == pytest.approx([3.015, 4.02, 6.03, 8.04])
    assert list(in_memory.gains.gain_percent) == pytest.approx([25, 25])


def test_joined_results_rank_the_optimizers_that_each_variant_has():
    merged = merge(
        create_problem_results(),
        create_problem_results(batch_sizes=(8, 64), optimizers=("sgd", "adam"), profile="paper"),
        create_problem_results(batch_sizes=(512,), optimizers=("hb",)),
    )
    assert merged.scale_text.startswith("profile quick and paper; toys")
    assert merged.list_warnings() == [
        "batch 64: heavy ball did not run.",
        "batch 512: SGD and Adam did not run.",
    ]
    ranking = build_ranking_table(merged).groupby("variant", sort=False).optimizer.agg(list)
    assert list(ranking) == [["adam", "hb", "sgd"], ["adam", "sgd"], ["hb"]]
    gains = build_gain_table(merged)
    assert list(gains.optimizer) == ["hb", "adam", "adam"]
    assert list(gains.gain_percent) == pytest.approx([25, 50, 50])


def test_a_variant_in_another_precision_joins_and_shows_in_the_scale():
    def create(batch_size, precision):
        results = create_problem_results(batch_sizes=[batch_size])
        presentation = results.metadata.presentation.model_copy(update={"model": precision})
        records = {cell: each | {"precision": precision} for cell, each in results.records.items()}
        metadata = results.metadata.model_copy(update={"presentation": presentation})
        return ProblemResults(metadata, records)

    assert "; fp32 and bf16; " in merge(create(8, "fp32"), create(128, "bf16")).scale_text


def test_equal_results_of_another_commit_join_and_different_ones_do_not():
    first, second = create_problem_results(), create_problem_results()
    run = second.records["batch8", "hb"]["runs"][1]
    run |= {"key": "other", "provenance": None}
    assert merge(first, second) == first
    run["curve"][-1]["train_loss"] = math.nextafter(run["curve"][-1]["train_loss"], 0)
    with pytest.raises(StudyError, match="dir0 and dir1 have different results for batch8 and hb"):
        merge(first, second)


def test_incompatible_metadata_is_refused():
    first, second = create_problem_results(), create_problem_results(optimizers=["adam"])
    variant = second.metadata.variants["batch8"]
    for changes, message in [
        ({"seeds": 3}, "toy: seeds is 2 in dir0, and 3 in dir1"),
        ({"maximize": ["loss"]}, "maximize"),
        (
            {"variants": {"batch8": variant.model_copy(update={"epochs": 9})}},
            "batch8 of toy: epochs",
        ),
        ({"name": "other", "optimizers": ["hb"], "user_optimizers": ["hb"]}, "the optimizer hb"),
    ]:
        with pytest.raises(StudyError, match=message):
            merge(first, replace(second, metadata=second.metadata.model_copy(update=changes)))
    second.records["batch8", "adam"]["data_sha256"] = "other"
    with pytest.raises(StudyError, match="data_sha256"):
        merge(first, second)


def test_linear_regression_and_the_replay_join_by_optimizer():
    linear = merge(create_linear_results(), create_linear_results("hb"), create_linear_results())
    assert linear.metadata.linear_optimizers == list(linear.exact) == ["sgd", "hb"]
    replay = merge(create_replay_results(), create_replay_results("hb"))
    assert replay.get_departures("autoencoder") == {"batch8": {"sgd": ["epochs"], "hb": ["epochs"]}}
    assert list(replay.linreg) == [("gaussian", "sgd"), ("gaussian", "hb")]
    assert replay.networks["autoencoder"].list_optimizers("batch8") == ["sgd", "hb"]
    for first, second, message in [
        (linear, create_linear_results(rate=0.02), "different results for sgd in linreg"),
        (linear, create_linear_results("nag", focus_kappa=32), "focus_kappa"),
        (replay, create_replay_results(steps=8.0), "gaussian and sgd in the replay of linreg"),
    ]:
        with pytest.raises(StudyError, match=message):
            merge(first, second)
