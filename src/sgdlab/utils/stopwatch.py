"""The clock that measures the duration of runs."""

import threading
import time


class _Stopwatch(threading.local):
    """A thread-local clock, which is paused while kernels compile or load."""

    _pause_depth = 0
    _pause_start = 0.0
    _paused_seconds = 0.0

    def pause(self) -> None:
        """Stop the clock until the matching `resume`. Pauses may nest."""
        if not self._pause_depth:
            self._pause_start = time.perf_counter()
        self._pause_depth += 1

    def resume(self) -> None:
        """End the innermost pause."""
        self._pause_depth -= 1
        if not self._pause_depth:
            self._paused_seconds += time.perf_counter() - self._pause_start

    def now(self) -> float:
        """Return `time.perf_counter()` minus the seconds of this thread's completed pauses."""
        return time.perf_counter() - self._paused_seconds


stopwatch = _Stopwatch()
