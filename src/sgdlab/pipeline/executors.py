"""The executor with which stages and commands train: on the study's store, with a progress bar."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.progress import ProgressBar
from sgdlab.execution.store import Store
from sgdlab.pipeline.job_files import read_training_jobs
from sgdlab.pipeline.layout import RUNS, RunsDirectory


@contextmanager
def open_executor(
    runs: RunsDirectory, list_jobs: Callable[[], Sequence[Any]], is_stage: bool = False
) -> Iterator[CachingExecutor]:
    """Yield an executor for the data in `runs`. Its progress covers the jobs of `list_jobs()`.

    `is_stage` says that other processes execute most of those jobs, as under DVC.
    """
    store = Store.for_study()
    with (
        ProgressBar(store, list_jobs, is_stage) as progress,
        CachingExecutor(store, runs.data_directory, progress, study_directory=Path()) as executor,
    ):
        yield executor


def open_stage_executor() -> AbstractContextManager[CachingExecutor]:
    """Return `open_executor` for a DVC stage, whose progress covers the jobs of all stages."""
    return open_executor(RUNS, partial(read_training_jobs, RUNS), is_stage=True)
