"""Schedules tasks by priority, and reserves CPU cores for them."""

import heapq
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count
from typing import Any


class PriorityThreadPool:
    """Up to `thread_count` threads, which call the queued action with the highest priority."""

    def __init__(self, thread_count: int) -> None:
        self._threads, self._condition = ThreadPoolExecutor(thread_count), threading.Condition()
        self._heap: list[tuple[float, int, Future[Any], Callable[[], Any]]] = []
        self._sequence_numbers = count()  # break ties in the order of submission
        self._max_running, self._running_count = thread_count, 0

    def set_concurrency(self, max_running: int) -> None:
        """Start an action only while fewer than `max_running` are running."""
        with self._condition:
            self._max_running = max_running
            self._condition.notify_all()

    def submit(self, priority: float, action: Callable[[], Any]) -> Future[Any]:
        """Queue `action` with `priority`, and return the future of its result."""
        future: Future[Any] = Future()
        with self._condition:
            self._threads.submit(self._run_next)
            heapq.heappush(self._heap, (-priority, next(self._sequence_numbers), future, action))
        return future

    def shutdown(self) -> None:
        """Fail the queued actions with a CancelledError, without waiting for the running ones."""
        with self._condition:
            self._threads.shutdown(wait=False, cancel_futures=True)
            while self._heap:
                self._heap.pop()[2].set_exception(CancelledError())
            self._condition.notify_all()

    def _run_next(self) -> None:
        with self._condition:
            self._condition.wait_for(
                lambda: self._running_count < self._max_running or not self._heap
            )
            if not self._heap:  # after a shutdown
                return
            *_, future, action = heapq.heappop(self._heap)
            self._running_count += 1
        try:
            future.set_result(action())
        except BaseException as error:
            future.set_exception(error)
        with self._condition:
            self._running_count -= 1
            self._condition.notify()


class CorePool:
    """A semaphore over `core_count` cores, of which a task may reserve several."""

    def __init__(self, core_count: int) -> None:
        self._core_count = core_count
        self._free_cores = threading.Semaphore(core_count)
        self._reservation_lock = threading.Lock()  # two partial reservations would deadlock

    @contextmanager
    def reserve(self, requested_count: int) -> Iterator[None]:
        """Wait for `requested_count` cores, or for all if there are fewer, and hold them."""
        reserved_count = min(requested_count, self._core_count)
        with self._reservation_lock:
            for _ in range(reserved_count):
                self._free_cores.acquire()
        try:
            yield
        finally:
            self._free_cores.release(reserved_count)
