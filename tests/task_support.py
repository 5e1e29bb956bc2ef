"""Trivial tasks and jobs for the tests of executors."""

import threading
import time
from typing import ClassVar

from sgdlab.core.tasks import Computation, DurationEstimate, ResourceRequirements, Task
from sgdlab.execution.executor import CachingExecutor


class ProcessTask(Task):
    """The base of tasks that run in a worker process."""

    def get_code_modules(self):
        return ("sgdlab.utils.seeds",)  # a digest that does not depend on the current directory

    @property
    def duration_estimate(self):
        return DurationEstimate("test", 60)


class ThreadTask(ProcessTask):
    """The base of tasks that run in a thread of the test's process."""

    thread_count: int = 1

    @property
    def requirements(self):
        return ResourceRequirements(compiled=True, threads=self.thread_count)


class SquareTask(ThreadTask):
    """Logs its executions, and fails if concurrent ones need more than two cores."""

    number: int

    executed_numbers: ClassVar = []
    free_cores: ClassVar = threading.Semaphore(2)

    def execute(self, data, checkpoint):
        self.executed_numbers.append(self.number)
        assert all(self.free_cores.acquire(blocking=False) for _ in range(self.thread_count))
        time.sleep(0.01)
        self.free_cores.release(self.thread_count)
        return [self.number**2]


class SquaresJob(Computation):
    numbers: list[int]

    def train(self, executor, tuning):
        return executor.map([SquareTask(number=number) for number in self.numbers])


def compute_squares(store, *numbers):
    with CachingExecutor(store) as executor:
        return SquaresJob(numbers=numbers).compute(executor)
