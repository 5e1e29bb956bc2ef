"""Directories of the released formats load whole, and convert to today's tables."""

import json
import shutil
import sys

import pandas as pd
import pytest

from sgdlab.pipeline.migration import migrate_directory
from sgdlab.results.legacy import read_legacy_params
from sgdlab.results.load import load_results
from sgdlab.results.tables import collect_problem_results
from sgdlab.results.timings import write_timings_file
from sgdlab.utils.errors import StudyError
from tests.table_support import copy_as_published, extract_released_directory, write_directory


@pytest.fixture(scope="module")
def released_study(tmp_path_factory):
    """A study of format 2 with linreg, the autoencoder, its replay and a user's problem."""
    return extract_released_directory(2, tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="module")
def study_content(released_study):
    return migrate_directory(released_study)


def convert(source, directory):
    content = migrate_directory(source)
    write_timings_file(
        write_directory(directory, *content.experiments.values()), content.timings, True
    )
    return directory


def assert_same_numbers(actual, expected):
    """Compare the number columns of `expected`, which were rounded to six or seven digits."""
    for name, frame in vars(expected).items():
        numbers = frame.dropna(axis="columns", how="all").select_dtypes(["number", "bool"])
        # Format 2 interpolated between evaluations.
        numbers = numbers.drop(columns=["steps_to_target", "seconds_to_target"], errors="ignore")
        if len(numbers):
            other = getattr(actual, name)[numbers.columns]
            pd.testing.assert_frame_equal(other, numbers, check_dtype=False, rtol=1e-5)


def test_a_study_of_format_2_loads_with_its_timings_and_weights(released_study, tmp_path):
    original = load_results(released_study)
    assert original.runs.groupby("problem").size().to_dict() == {"autoencoder": 4, "toy": 4}
    assert original.runs.seconds.notna().all()
    assert original.trials.seconds.notna().all()
    converted = load_results(convert(released_study, tmp_path))
    assert_same_numbers(converted, original)
    for name, frame in vars(original).items():
        assert set(getattr(converted, name)) >= set(frame)
    for results in (original, converted):
        assert list(results.runs.weights.notna()) == list(results.runs.problem == "toy")
    assert converted.runs.versions.str.contains("numpy").all()


def test_a_study_converts_at_full_precision_without_its_code(released_study, study_content):
    assert list(study_content.experiments) == ["linreg", "autoencoder", "toy", "replay"]
    assert study_content.limitations == []
    assert "own_problems.toy" not in sys.modules
    expected = json.loads((released_study / "runs/problems/toy/hb.json").read_text())["small"]
    record = json.loads(json.dumps(study_content.experiments["toy"].records["small", "hb"]))
    for run in record["runs"] + record["tuning"]["trials"]:
        del run["provenance"]
    assert record == expected


def test_an_archive_gives_the_same_results_as_the_study(released_study, study_content, tmp_path):
    content = migrate_directory(copy_as_published(released_study, tmp_path, include_archive=True))
    assert content.limitations == ["the axis labels and note of toy are missing"]
    actual, expected = content.experiments, study_content.experiments
    assert actual["replay"].linreg == expected["replay"].linreg
    assert actual["linreg"].metadata == expected["linreg"].metadata
    pd.testing.assert_frame_equal(
        actual["linreg"].rates, expected["linreg"].rates, check_exact=True
    )
    for key, optima in expected["linreg"].directions.items():
        pd.testing.assert_frame_equal(actual["linreg"].directions[key], optima, check_exact=True)
    assert actual["linreg"].exact["hb"]["maps"] == expected["linreg"].exact["hb"]["maps"] != {}
    problems = collect_problem_results(actual.values())
    for name, results in collect_problem_results(expected.values()).items():
        assert problems[name].metadata == results.metadata
        for cell, record in results.records.items():
            assert problems[name].get_learned_flags(*cell) == results.get_learned_flags(*cell)
            for run, expected_run in zip(
                problems[name].records[cell]["runs"], record["runs"], strict=True
            ):
                assert run.items() >= expected_run.items()
            scores = [trial["score"] for trial in problems[name].records[cell]["tuning"]["trials"]]
            assert scores == [trial["score"] for trial in record["tuning"]["trials"]]


def test_csv_files_alone_give_seven_digits_and_keep_unlearned_seeds(released_study, tmp_path):
    source = copy_as_published(released_study, tmp_path / "source", include_archive=False)
    path = source / "metrics/toy/settings.csv"
    pd.read_csv(path).assign(unlearned_seeds=[1, 0]).to_csv(path, index=False)
    content = migrate_directory(source)
    assert "4 runs of toy are known to seven digits only" in " ".join(content.limitations)
    assert content.experiments["toy"].get_learned_flags("small", "sgd").count(False) == 1
    original, converted = load_results(source), load_results(convert(source, tmp_path / "new"))
    assert list(converted.curves.train_loss) == pytest.approx(list(original.curves.train_loss))
    assert list(converted.ranking["mean"]) == pytest.approx(list(original.ranking["mean"]))


def test_records_of_other_results_are_not_taken_for_those_in_the_csv_files(
    released_study, tmp_path
):
    study = shutil.copytree(released_study, tmp_path / "study")
    path = study / "runs/problems/toy/hb.json"
    shutil.copy(path.with_name("sgd.json"), path)
    content = migrate_directory(study)
    assert "2 runs of toy are known to seven digits only" in " ".join(content.limitations)
    expected = json.loads((study / "metrics/toy.json").read_text())["small"]
    headlines = content.experiments["toy"].get_headlines("validation_loss")
    assert headlines["small"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("changes", [{"epochs": 9}, {"epochs": 2}, {"averaged_epochs": 2}])
def test_parameters_that_changed_after_the_run_are_refused(changes, released_study, tmp_path):
    source = copy_as_published(released_study, tmp_path, include_archive=False)
    params = read_legacy_params(source)
    params["problems"]["toy"] |= changes
    (source / "params.yaml").write_text(json.dumps(params))
    with pytest.raises(StudyError, match=r"cannot convert .* params\.yaml is not the one"):
        migrate_directory(source)


def test_format_1_gains_steps_and_a_ranking(tmp_path):
    study = extract_released_directory(1, tmp_path / "released")
    original, converted = load_results(study), load_results(convert(study, tmp_path / "new"))
    assert original.ranking.empty
    assert_same_numbers(converted, original)
    steps = converted.runs.groupby("variant").steps.max().to_dict()
    assert steps == {"batch1": 8 * 4000, "batch8": 8 * 500}
    expected = original.runs.groupby(["variant", "optimizer"]).train_loss.mean().to_dict()
    means = converted.ranking.set_index(["variant", "optimizer"])["mean"]
    assert means.to_dict() == pytest.approx(expected)
