"""The estimate of the remaining time, and the progress bar on each kind of output."""

import io

import pytest

from sgdlab.core.checkpoints import Checkpoint
from sgdlab.core.tasks import Computation, DurationEstimate
from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.progress import ProgressBar
from sgdlab.execution.store import Store
from sgdlab.utils import progress_bars
from tests.helpers import create_small_run
from tests.task_support import SquaresJob, compute_squares


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("SGDLAB_WORKERS", "2")
    return Store(tmp_path)


def compute_with_progress(store, job, list_jobs, is_stage=False):
    """Compute `job`, and return the bar's status before it closes."""
    with (
        ProgressBar(store, list_jobs, is_stage) as progress,
        CachingExecutor(store, progress=progress) as executor,
    ):
        job.compute(executor)
        return progress.get_status()


def test_progress_covers_all_jobs_and_uses_measured_durations(store):
    compute_squares(store, 1)
    store.record_duration(DurationEstimate("test", 60), 360)  # ratio 2, with two instant tasks
    jobs = [SquaresJob(numbers=[1, 2]), None, SquaresJob(numbers=[2, 3, 4])]
    dry_run = DryRunExecutor(store).visit(jobs)
    assert (dry_run.finished.task_count, dry_run.pending.task_count) == (1, 3)
    status = compute_with_progress(store, jobs[0], lambda: jobs)
    assert status == ("Study: 2 of 4 runs", 0.5, "about 2 min left")


def test_only_stages_of_one_dvc_command_share_their_counts(store, monkeypatch):
    monkeypatch.setenv("DVC_STAGE", "train")
    jobs = [SquaresJob(numbers=[number]) for number in range(4)]
    compute_with_progress(store, jobs[0], lambda: jobs, is_stage=True)
    status = compute_with_progress(store, jobs[1], lambda: pytest.fail("dry run"), is_stage=True)
    assert status[0] == "Study: 2 of 4 runs"
    assert compute_with_progress(store, jobs[2], lambda: [jobs[2]])[0] == "Study: 1 of 1 runs"


def write_interrupted_checkpoint(store, run):
    """Write the checkpoint of `run` after 6 epochs of 5 minutes, and return its path."""
    with pytest.raises(KeyboardInterrupt), store.lock_task(run.compute_cache_key()) as path:
        checkpoint = Checkpoint(path)
        checkpoint.elapsed_seconds = [500 + 300 * epoch for epoch in range(7)]
        checkpoint.save([])
        raise KeyboardInterrupt
    return path


def test_remaining_time_accounts_for_checkpoints(store):
    write_interrupted_checkpoint(store, run := create_small_run(epochs=10))

    class TwoSeedsJob(Computation):
        def train(self, executor, tuning):
            executor.map([run, run.model_copy(update={"replicate": 1})])

    dry_run = DryRunExecutor(store).visit([TwoSeedsJob()])
    ratios = store.get_duration_ratios(dry_run.partial_progress)
    assert dry_run.estimate_remaining_seconds(ratios) == pytest.approx((4 + 10) * 300)
    with ProgressBar(store, lambda: [TwoSeedsJob()]) as progress:
        progress.start(1)
        with progress.track_task(run.compute_cache_key(), run):
            expected = ("Study: 0 of 2 runs", pytest.approx(0.3), "about 70 min left")
            assert progress.get_status() == expected


def test_estimate_does_not_delete_a_corrupt_checkpoint(store):
    path = write_interrupted_checkpoint(store, run := create_small_run(epochs=10))
    path.write_bytes(truncated := path.read_bytes()[:-30])
    assert store.get_partial_progress(run.compute_cache_key(), run) is None
    assert path.read_bytes() == truncated


def test_log_gets_one_final_line_and_none_for_cached_results(store, capsys):
    job = SquaresJob(numbers=[1, 2])
    for expected in ("Study: 2 of 2 runs |##########| 100%\n", ""):
        compute_with_progress(store, job, lambda: [job])
        assert capsys.readouterr() == ("", expected)


def test_log_gets_a_line_per_interval(monkeypatch, capsys):
    monkeypatch.setattr(progress_bars.time, "monotonic", lambda: seconds)
    seconds = 0
    with progress_bars.create_progress_bar(total=100, bar_format="{n}") as bar:
        for seconds in range(1, 101):
            bar.n = seconds
            bar.refresh()
    assert capsys.readouterr().err == "30\n60\n90\n100\n"


class TerminalStream(io.StringIO):
    def isatty(self):
        return True


class NotebookStream(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(
    ("name", "stream_class"), [("sys.stderr", TerminalStream), ("sys.stdout", NotebookStream)]
)
def test_interactive_output_is_redrawn_on_one_line(name, stream_class, store, monkeypatch):
    monkeypatch.setattr(name, stream := stream_class())
    job = SquaresJob(numbers=[1, 2])
    compute_with_progress(store, job, lambda: [job])
    _, first, *_, last = stream.getvalue().split("\r")
    assert first.startswith("Study: 0 of 2 runs |") and first.endswith("| 0%, about 1 min left")
    assert last.startswith("Study: 2 of 2 runs |") and last.rstrip().endswith("| 100%")
    assert stream.getvalue().count("\n") == 1
