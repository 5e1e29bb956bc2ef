"""Process-wide setup for stages and their worker processes. A library caller gets none of it."""

import atexit
import gc
import os
import signal
import threading
import time


def exit_with_parent(parent_pid: int) -> None:
    """Exit this process when the process `parent_pid` ends, even by SIGKILL."""

    def poll_parent() -> None:
        while os.getppid() == parent_pid:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=poll_parent, daemon=True).start()


def reduce_gc_overhead() -> None:
    """Keep the garbage collector from repeatedly scanning the objects that torch imports."""
    gc.set_threshold(200_000)
    atexit.register(_skip_final_collection)


def _skip_final_collection() -> None:
    gc.freeze()
    # Triton's bindings would report every frozen object as leaked.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)


def initialize_worker(parent_pid: int) -> None:
    """Set up a worker process of the process `parent_pid`."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    exit_with_parent(parent_pid)
    reduce_gc_overhead()
