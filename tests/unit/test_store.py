"""The run store: its file format, corrupt files and provenance."""

import json
import platform
import subprocess
import zipfile

import numpy as np
import pytest
from llvmlite.binding import get_host_cpu_name

from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.executor import CachingExecutor, find_git_commit
from sgdlab.execution.store import Store
from sgdlab.utils.errors import StudyError
from tests.helpers import create_image_data, create_small_run, save_data
from tests.task_support import SquareTask, ThreadTask, compute_squares


class CurveTask(ThreadTask):
    seed: int = 0

    def execute(self, data, checkpoint):
        return {"curve": []}


def test_entries_and_durations_of_earlier_releases_are_read(tmp_path):
    task, versions = CurveTask(), {"python": "3.12.1", "torch": "2.9.0"}
    entry = {"result": {"curve": [1]}, "seconds": 2, "laps": [2], "hardware": "znver3"}
    (tmp_path / "finished").mkdir()
    with zipfile.ZipFile(tmp_path / f"finished/{task.compute_cache_key()}.zip", "w") as archive:
        archive.writestr("record", json.dumps(entry | {"versions": versions}))
        archive.writestr("state", b"")
    (tmp_path / "paces.jsonl").write_text('["a", 6, 2]\n["a", 4, 2]\n["truncated", 1')
    store, provenance = Store(tmp_path), {"commit": None, "versions": versions}
    expected = [{"curve": [1], "provenance": provenance | {"hardware": "znver3"}}]
    assert CachingExecutor(store).map([task]) == DryRunExecutor(store).map([task]) == expected
    assert store.get_duration_ratios() == {"a": 2.5}


def test_result_keeps_the_provenance_of_its_first_execution(tmp_path, monkeypatch):
    def run_git(*arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.com"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=tmp_path, text=True)

    def create_commit():
        run_git("commit", "--allow-empty", "--no-gpg-sign", "-m", "Test")
        return run_git("rev-parse", "HEAD").strip()

    def get_provenances(count, study_directory=tmp_path):
        with CachingExecutor(Store(tmp_path), study_directory=study_directory) as executor:
            results = executor.map([CurveTask(seed=seed) for seed in range(count)])
        return [result["provenance"] for result in results]

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    assert find_git_commit(tmp_path) is None
    run_git("init", "--quiet")
    assert find_git_commit(tmp_path) is None
    first_commit = create_commit()
    (provenance,) = get_provenances(1)
    assert provenance["hardware"] == get_host_cpu_name()
    expected_versions = {"numpy": np.__version__, "python": platform.python_version()}
    assert expected_versions.items() < provenance["versions"].items()
    second_commit = create_commit()
    get_provenances(2)
    get_provenances(3, study_directory=None)
    monkeypatch.setenv("PATH", "")
    commits = [provenance["commit"] for provenance in get_provenances(4)]
    assert commits == [first_commit, second_commit, None, None]


def test_corrupt_entry_is_recomputed(tmp_path, capsys):
    SquareTask.executed_numbers.clear()
    compute_squares(store := Store(tmp_path), 5)
    (file,) = (tmp_path / "finished").iterdir()
    file.write_bytes(file.read_bytes()[:-30])
    assert compute_squares(store, 5) == [[25]]
    assert SquareTask.executed_numbers == [5, 5]
    assert f"Discarding the corrupt file {file}" in capsys.readouterr().out


def test_run_is_repeated_when_its_weights_are_first_requested(tmp_path):
    store, data = Store(tmp_path), save_data(create_image_data("autoencoder"), tmp_path)
    run, run_with_weights = (
        create_small_run(problem="autoencoder", keep_weights=keep) for keep in (False, True)
    )
    file = store.get_attachment_path(run.compute_cache_key(data.checksum))
    with CachingExecutor(store) as executor:
        results = executor.map([run], data)
        assert not file.exists()
        assert executor.map([run_with_weights], data) == results
        assert file.exists()


def test_data_of_another_job_is_rejected(tmp_path):
    save_data(create_image_data(), tmp_path)
    with pytest.raises(StudyError, match="prepared for other parameters"):
        CachingExecutor(Store(tmp_path), tmp_path).open_data("data", "another digest")
