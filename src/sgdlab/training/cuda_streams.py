"""Overlaps runs on a GPU, which one small network would leave mostly idle.

Processes would use a GPU one at a time, so each run is a thread with a CUDA stream. The threads
share one lock, and release it only while they wait for the GPU. So no thread disturbs another's
graph capture.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from sgdlab.utils.device import list_usable_gpus
from sgdlab.utils.global_state import suspend_global_state

_launch_lock = threading.Lock()
# By GPU. Reused, because cached memory belongs to a stream, and PyTorch has a pool of only 32.
_idle_streams: dict[int, list[torch.cuda.Stream]] = defaultdict(list)
_run_counts: Counter[int] = Counter()  # by GPU


@contextmanager
def acquire_cuda_stream() -> Iterator[None]:
    """Take the lock, and select an idle stream on the GPU that has the fewest runs."""
    with (
        _launch_lock,
        torch.cuda.device(index := min(list_usable_gpus(), key=_run_counts.__getitem__)),
    ):
        idle_streams = _idle_streams[index]
        stream = idle_streams.pop() if idle_streams else torch.cuda.Stream()
        _run_counts[index] += 1
        try:
            with torch.cuda.stream(stream), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            _run_counts[index] -= 1
            idle_streams.append(stream)


def release_lock_and_synchronize() -> None:
    """Wait until the current stream is idle, while other runs launch their kernels."""
    event = torch.cuda.Event(blocking=True)
    event.record()
    with suspend_global_state():
        _launch_lock.release()
        try:
            event.synchronize()
        finally:
            _launch_lock.acquire()
