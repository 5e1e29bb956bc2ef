"""tqdm progress bars that suit a terminal, a notebook or a log file."""

import sys
import time
from typing import Any

from tqdm.std import TqdmDefaultWriteLock, tqdm

LOG_INTERVAL_SECONDS = 30.0


class _Bar(tqdm):
    # By default tqdm leaves a monitor thread running, and creates a multiprocessing lock, after
    # which the caller's `multiprocessing.set_start_method` would fail.
    monitor_interval = 0
    _lock = TqdmDefaultWriteLock.th_lock


class _LogBar(_Bar):
    """Prints a line every LOG_INTERVAL_SECONDS and when it closes, with no carriage returns."""

    disable: bool

    def __init__(self, *arguments: Any, **options: Any) -> None:
        self._print_time = time.monotonic()
        super().__init__(*arguments, file=sys.stderr, leave=False, ascii=True, **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> bool:
        if msg is None and time.monotonic() >= self._print_time + LOG_INTERVAL_SECONDS:
            self._print_time = time.monotonic()
            print(self, file=sys.stderr, flush=True)
        return False

    def close(self) -> None:
        if not self.disable:
            print(self, file=sys.stderr, flush=True)
        super().close()


def is_notebook() -> bool:
    """Return whether the standard output goes to a Jupyter cell."""
    return type(sys.stdout).__module__.startswith("ipykernel")


def create_progress_bar(*arguments: Any, **options: Any) -> Any:
    """Return `tqdm(*arguments, **options)`, configured for where the output goes."""
    if is_notebook():  # which shows stderr as an error
        return _Bar(*arguments, file=sys.stdout, ncols=80, **options)
    if sys.stderr.isatty():
        return _Bar(*arguments, dynamic_ncols=True, **options)
    return _LogBar(*arguments, **options)
