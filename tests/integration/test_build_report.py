"""`sgdlab report`, on directories of each format."""

import json
import shutil

import pandas as pd
import pytest

from sgdlab.pipeline.build_report import build_report
from sgdlab.results.load import load_results
from sgdlab.results.tables import list_experiments, read_tables
from sgdlab.utils.errors import StudyError
from tests.table_support import (
    copy_as_published,
    create_problem_results,
    extract_released_directory,
    write_directory,
)


def read_files(directory):
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def assert_same_csv_values(expected_directory, directory, ignored_tables=()):
    """Compare the columns that both have, in each CSV file of `expected_directory` with rows."""
    paths = [*expected_directory.glob("metrics/*/*.csv"), *expected_directory.glob("plots/*/*.csv")]
    for path in (path for path in paths if path.stem not in ("captions", *ignored_tables)):
        expected = pd.read_csv(path, dtype=str)
        actual = pd.read_csv(directory / path.relative_to(expected_directory), dtype=str)
        pd.testing.assert_frame_equal(actual[expected.columns], expected, obj=str(path))


@pytest.fixture(scope="module")
def released_study(tmp_path_factory):
    return extract_released_directory(2, tmp_path_factory.mktemp("released"))


def test_a_study_of_format_2_is_rebuilt_without_its_code(released_study, tmp_path):
    files = read_files(released_study)
    build_report([released_study], tmp_path)
    assert read_files(released_study) == files
    assert list_experiments(tmp_path) == ["linreg", "autoencoder", "toy", "replay"]
    # That release interpolated the step at which a run reached the target.
    assert_same_csv_values(released_study, tmp_path, ("target", "target_runs"))
    for name in ("linreg", "linreg_wide", "exact", "autoencoder", "toy", "replay"):
        assert (tmp_path / f"metrics/{name}.json").read_bytes() == files[f"metrics/{name}.json"]
    assert (tmp_path / "plots/autoencoder/reconstructions.png").exists()
    runs, expected_runs = load_results(tmp_path).runs, load_results(released_study).runs
    assert list(runs.seconds) == list(expected_runs.seconds)
    assert list(runs.weights.str.startswith(str(tmp_path))) == list(runs.problem == "toy")


def test_a_directory_of_format_1_is_rebuilt_but_not_in_place(tmp_path, capsys):
    study = extract_released_directory(1, tmp_path / "released")
    with pytest.raises(StudyError, match="is a study"):
        build_report([study], study)
    source = copy_as_published(study, tmp_path / "source", include_archive=False)
    files = read_files(source)
    with pytest.raises(StudyError, match=r"would lose results: 40 runs .* seven digits"):
        build_report([source], source)
    assert read_files(source) == files
    build_report([source], tmp_path / "out")
    assert "40 runs of autoencoder are known to seven digits" in capsys.readouterr().err
    assert_same_csv_values(source, tmp_path / "out")


def test_a_replay_alone_gives_a_page(released_study, tmp_path):
    source = copy_as_published(released_study, tmp_path / "source", include_archive=True)
    for name in ("linear", "autoencoder", "toy"):
        shutil.rmtree(source / "metrics" / name)
    (source / "metrics/replay/notes.txt").write_text("mine")
    expected = shutil.copytree(source, tmp_path / "expected")
    for name in ("linear", "autoencoder", "toy"):
        shutil.rmtree(expected / "plots" / name)
    build_report([source], source)
    assert list_experiments(source) == ["replay"]
    assert_same_csv_values(expected, source)
    assert (source / "metrics/replay/notes.txt").read_text() == "mine"
    assert "Table II, replayed" in (source / "report/README.md").read_text()


def test_directories_with_different_variants_and_optimizers_are_joined(tmp_path, capsys):
    cpu = write_directory(tmp_path / "cpu", create_problem_results())
    gpu_results = create_problem_results((8, 64), ("adam", "sgd"), has_user_figures=True)
    gpu, output_directory = write_directory(tmp_path / "gpu", gpu_results), tmp_path / "out"
    versions = {"versions": {"numpy": "2.0; 2.1"}}
    (gpu / "provenance.json").write_text(json.dumps({"commit": "beef"} | versions))
    build_report([cpu, gpu], output_directory)
    assert json.loads((output_directory / "metrics/toy.json").read_text()) == {
        "batch8": {"sgd": 4.02, "hb": 3.015, "adam": 2.01},
        "batch64": {"sgd": 32.16, "adam": 16.08},
    }
    assert "the figures that the class of toy draws are omitted" in capsys.readouterr().err
    provenance = json.loads((output_directory / "provenance.json").read_text())
    assert provenance.items() >= ({"commit": "beef; c0ffee"} | versions).items()
    assert [source["directory"] for source in provenance["sources"]] == ["cpu", "gpu"]
    assert len(read_tables(output_directory, "toy").records) == 5


def test_nothing_is_written_if_the_input_or_the_output_directory_is_refused(tmp_path):
    first = write_directory(tmp_path / "first", create_problem_results())
    changed = create_problem_results()
    changed.records["batch8", "hb"]["runs"][0]["curve"][-1]["train_loss"] = 1.0
    second = write_directory(tmp_path / "second", changed)
    files = read_files(tmp_path)
    for directories, output_directory, message in [
        ([first, second], tmp_path / "out", "different results for batch8 and hb in toy"),
        ([first, tmp_path / "absent"], tmp_path / "out", "absent holds no results"),
        ([first], second, "second is not an empty directory"),
    ]:
        with pytest.raises(StudyError, match=message):
            build_report(directories, output_directory)
    assert read_files(tmp_path) == files
