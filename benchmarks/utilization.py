"""Worker utilization during `sgdlab run` of the default study."""

import json
import os
import pickle
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import chdir
from functools import cache
from multiprocessing import get_context
from pathlib import Path
from pkgutil import resolve_name
from typing import Any
from unittest.mock import patch

from joblib import cpu_count

from benchmarks.pipeline import time_module
from sgdlab.execution.store import Store
from sgdlab.pipeline.scaffold import create_study

DASK_WORKER_COUNT = 32


def _create_row(
    name: str, busy_seconds: float, wall_seconds: float, worker_count: int, target: float
) -> dict[str, Any]:
    return {
        "name": name,
        "baseline": "all of them busy",
        "ratio": round(busy_seconds / (wall_seconds * worker_count), 2),
        "target": target,
        "seconds": {"wall": round(wall_seconds, 1), "worked": round(busy_seconds, 1)},
    }


def _get_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@cache
def _start_cluster(temporary_directory: str) -> Any:
    from distributed import LocalCluster

    loopback: dict[str, Any] = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    return LocalCluster(
        n_workers=DASK_WORKER_COUNT,
        threads_per_worker=1,
        processes=False,
        local_directory=temporary_directory,
        **loopback,
    )


def _get_scheduler_address(temporary_directory: str) -> str:
    return str(_start_cluster(temporary_directory).scheduler_address)


@cache
def _compute_checksum(data: bytes) -> str | None:
    loaded_data = pickle.loads(data)
    return None if loaded_data is None else str(loaded_data.compute_checksum())


def _simulate_task(
    store_directory: Path, _source: bytes, request: bytes, data: bytes, *_unused: Any
) -> tuple[bool, Any]:
    """Sleep for the stored duration of the task in `request`, and return its store entry."""
    _, task, *_ = pickle.loads(request)
    entry = Store(store_directory).get(task.compute_cache_key(_compute_checksum(data)))
    time.sleep(entry["seconds"])
    return True, entry


def _run_on_simulated_cluster(study: Path, address: str) -> tuple[float, float]:
    from sgdlab.pipeline.run import fill_store

    def run_attempt(*arguments: Any) -> Any:
        # `Cluster` copies this function and the globals that it uses by value. That fails for a
        # partial and for `functools.cache`, so `_simulate_task` is looked up by name.
        return resolve_name("benchmarks.utilization:_simulate_task")(study / ".store", *arguments)

    with (
        chdir(study),
        patch.dict(os.environ, SGDLAB_DASK=address, SGDLAB_STORE="second store"),
        patch("sgdlab.execution.dask_worker.run_attempt", run_attempt),
    ):
        start = time.perf_counter()
        fill_store([], [])
        wall_seconds = time.perf_counter() - start
    durations = (study / "second store" / "paces.jsonl").read_text().splitlines()
    return sum(json.loads(line)[1] for line in durations), wall_seconds


def measure_on_dask(study: Path) -> dict[str, Any]:
    """Return the row for workers that replay the durations of the finished `study`."""
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        ProcessPoolExecutor(1, get_context("spawn")) as cluster_process,
    ):
        slept_seconds, wall_seconds = _run_on_simulated_cluster(
            study, cluster_process.submit(_get_scheduler_address, temporary_directory).result()
        )
    return _create_row(
        f"sgdlab run on {DASK_WORKER_COUNT} sleeping Dask workers",
        slept_seconds,
        wall_seconds,
        DASK_WORKER_COUNT,
        target=0.8,
    )


def measure_utilization() -> Iterator[dict[str, Any]]:
    """Yield the rows for this machine's cores and for a simulated cluster."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        create_study(study := Path(temporary_directory))
        initial_cpu_seconds = _get_cpu_seconds()
        wall_seconds, core_count = time_module(study, "stages", "run"), cpu_count()
        busy_seconds = _get_cpu_seconds() - initial_cpu_seconds
        yield _create_row(
            f"sgdlab run on {core_count} cores", busy_seconds, wall_seconds, core_count, target=0.9
        )
        yield measure_on_dask(study)
