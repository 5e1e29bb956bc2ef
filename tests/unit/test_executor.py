"""The executor's scheduling, cancellation and code checks, in this process."""

import re
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import ClassVar

import pytest

from sgdlab.core.tasks import DurationEstimate
from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.executor import CachingExecutor, TaskCancelled
from sgdlab.execution.queues import PriorityThreadPool
from sgdlab.execution.store import Store
from sgdlab.execution.worker import execute_task
from sgdlab.pipeline.plan import plan_study
from sgdlab.utils.classes import compute_class_digest
from sgdlab.utils.device import select_device
from sgdlab.utils.errors import StudyError
from tests.helpers import (
    ARGUMENTS,
    create_image_data,
    create_small_run,
    get_default_params,
    wait_until,
)
from tests.task_support import SquareTask, ThreadTask, compute_squares


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    SquareTask.executed_numbers.clear()
    return Store(tmp_path)


def test_task_is_executed_once_across_jobs_and_executors(store, monkeypatch):
    monkeypatch.setenv("SGDLAB_WORKERS", "1")
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda _: compute_squares(store, 1, 2, 2, 3), range(2)))
    assert results == [[[1], [4], [4], [9]]] * 2
    assert compute_squares(store, 4, 3) == [[16], [9]]
    assert sorted(SquareTask.executed_numbers) == [1, 2, 3, 4]


def test_multithreaded_tasks_reserve_their_cores(store):
    with CachingExecutor(store) as executor:
        results = executor.map([SquareTask(number=n, thread_count=1 + n % 2) for n in range(8)])
    assert results == [[n**2] for n in range(8)]


def test_invalid_worker_count_is_reported(store, monkeypatch):
    monkeypatch.setenv("SGDLAB_WORKERS", "many")
    with pytest.raises(StudyError, match="SGDLAB_WORKERS is 'many'"):
        compute_squares(store, 1)


class ChainedTask(SquareTask):
    chain_seconds: float = 0

    @property
    def duration_estimate(self):
        return DurationEstimate(f"kind {self.number % 2}", self.number)

    @property
    def successor_seconds(self):
        return self.chain_seconds


def test_longest_chain_by_measured_duration_starts_first(store, monkeypatch):
    monkeypatch.setenv("SGDLAB_WORKERS", "1")
    store.record_duration(DurationEstimate("kind 1", 1), 10)
    tasks = [ChainedTask(number=n, chain_seconds=50 * (n == 2)) for n in (4, 2, 20, 3)]
    with CachingExecutor(store) as executor:
        queue = executor._get_queue("cpu")
        queue.submit(99, lambda: wait_until(lambda: len(executor._futures) == 4))
        assert executor.map(tasks) == [[16], [4], [400], [9]]
    assert SquareTask.executed_numbers == [2, 3, 20, 4]


def test_queue_follows_its_concurrency_limit_and_cancels_on_shutdown():
    queue, started, release = PriorityThreadPool(9), [], threading.Event()
    queue.set_concurrency(0)
    futures = [queue.submit(n, lambda n=n: (started.append(n), release.wait())) for n in range(5)]
    for limit, expected in ((1, {4}), (3, {4, 3, 2})):
        queue.set_concurrency(limit)
        wait_until(lambda limit=limit: len(started) >= limit)
        assert set(started) == expected
    queue.shutdown()
    release.set()
    error_types = [type(future.exception(60)) for future in futures]
    assert error_types == [CancelledError] * 2 + [type(None)] * 3


def test_trials_count_the_epochs_of_their_successors(store):
    batches = []

    class RecordingExecutor(DryRunExecutor):
        def map(self, tasks, data=None):
            batches.append({(r.epochs, r.successor_seconds / r.epoch_seconds) for r in tasks})
            return super().map(tasks, data)

    plan = plan_study(get_default_params({"experiments": ["autoencoder"], "optimizers": ["hb"]}))
    RecordingExecutor(store).visit([plan.experiments["autoencoder"].jobs["hb"].variants["batch8"]])
    pairs = (map(round, pair) for (pair,) in filter(None, batches))
    epochs, successor_epochs = zip(*pairs, strict=True)
    assert (epochs[0], successor_epochs[0]) == (2, 32)
    assert list(successor_epochs) == sorted(successor_epochs, reverse=True)
    assert successor_epochs[-2:] == (6, 0)


class EndlessTask(ThreadTask):
    started: ClassVar = threading.Event()

    def execute(self, data, checkpoint):
        checkpoint.save("progress")
        self.started.set()
        wait_until(checkpoint.record_epoch)


def test_interrupt_stops_running_queued_and_blocked_tasks(store, monkeypatch):
    monkeypatch.setattr("sgdlab.utils.locks.QUIET_SECONDS", 0.01)
    tasks = [EndlessTask(), SquareTask(number=1), SquareTask(number=2)]
    keys = [task.compute_cache_key() for task in tasks]
    with ThreadPoolExecutor() as threads, store.lock_task(keys[1]):
        with pytest.raises(KeyboardInterrupt), CachingExecutor(store) as executor:
            futures = []
            for task in tasks:
                futures.append(threads.submit(executor.map, [task]))
                wait_until(lambda: len(executor._futures) == len(futures))
            wait_until(lambda: executor._queues["cpu"]._running_count == 2)
            assert EndlessTask.started.wait(60)
            raise KeyboardInterrupt
        error_types = [type(future.exception(60)) for future in futures]
    assert error_types == [TaskCancelled, TaskCancelled, CancelledError]
    assert [file.name for file in store.directory.glob("*/*")] == [f"{keys[0]}.epoch"]
    assert compute_squares(store, 1, 2) == [[1], [4]]


def test_task_with_another_code_digest_is_rejected():
    with pytest.raises(StudyError, match="the code has changed while the study ran"):
        execute_task(SquareTask(number=2), "the digest before an edit", None, None)


def test_code_change_during_a_task_is_rejected(user_code_directory):
    file = user_code_directory / "own_problems/editing.py"
    file.write_text(
        "from sgdlab.problems.resnet import ResNet\n"
        "class SelfEditing(ResNet):\n"
        "    def samples(self, *_):\n"
        "        with open(__file__, 'a') as file: file.write('EDITED = 1')\n"
    )
    path = "own_problems.editing.SelfEditing"
    run = create_small_run(problem=path, epochs=1, kernels=False, **ARGUMENTS["resnet"])
    spec = run.config.problem.model_copy(update={"code": compute_class_digest(path)})
    run = run.model_copy(update={"config": run.config.model_copy(update={"problem": spec})})
    with pytest.raises(StudyError, match="not the code that the experiment was planned with"):
        execute_task(run, run.code_digest, create_image_data(train=4), None)
    assert "EDITED = 1" in file.read_text().splitlines()


def test_unusable_gpu_falls_back_to_the_cpu_with_one_message(store, monkeypatch, capsys):
    def raise_kernel_error(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")

    def return_backend(_executor, _task, _data, _checkpoint_path, backend):
        return {"result": backend, "seconds": 1}

    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.ones", raise_kernel_error)
    monkeypatch.setattr(CachingExecutor, "_dispatch_task", return_backend)
    with CachingExecutor(store) as executor:
        runs = [create_small_run(device="auto", seed=seed) for seed in (0, 1)]
        assert executor.map(runs) == ["cpu"] * 2
    (line,) = capsys.readouterr().out.splitlines()
    assert re.fullmatch("Training on the CPU, because .* no kernel image is available", line)
    assert select_device("auto") == "cpu"
    with pytest.raises(StudyError, match=r"device is cuda, but .* cannot compute on this GPU"):
        select_device("cuda")
