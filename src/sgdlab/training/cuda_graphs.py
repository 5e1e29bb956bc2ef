"""Replays a training step as a CUDA graph, since a small network's step is bound by launches."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sgdlab.training.graph_capture import GraphCaptureCheck

Action = Callable[[], Any]

# A stream's next graph reuses the memory pool of its last.
_last_graphs: dict[torch.cuda.Stream, torch.cuda.CUDAGraph] = {}


def capture_cuda_graph(action: Action) -> Action:
    """Capture `action` without running it, and return a function that replays it.

    Each replay overwrites and returns the tensors that `action` returned.
    """
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    last_graph = _last_graphs.get(stream)
    # Not `torch.cuda.graph`, which would first wait for all other runs.
    pool = last_graph.pool() if last_graph else None
    graph.capture_begin(pool, capture_error_mode="thread_local")
    gc.disable()  # freeing an earlier run's graph would invalidate this capture
    try:
        results = action()
    finally:
        try:
            graph.capture_end()
        finally:
            gc.enable()
    _last_graphs[stream] = graph

    def replay() -> Any:
        graph.replay()
        return results

    return replay


class GraphRunner:
    """Calls a function of a batch that reads `weights`; through a CUDA graph if `enabled`."""

    def __init__(self, weights: list[Tensor], enabled: bool) -> None:
        self.capture_check: GraphCaptureCheck | None = None  # must pass before a capture
        self.capture = capture_cuda_graph if enabled else None
        self._weights, self._addresses = weights, [weight.data_ptr() for weight in weights]
        self.reset()

    def reset(self) -> None:
        """Discard the captured graph."""
        self._static_batch: Tensor | None = None
        self._replay: Action | None = None

    def disable_if_weights_moved(self) -> None:
        """Stop using graphs if an optimizer has replaced the storage of a weight."""
        if self.capture and [weight.data_ptr() for weight in self._weights] != self._addresses:
            self.capture = None

    def call(self, function: Callable[[Tensor], Any], batch: Tensor) -> Any:
        """Return `function(batch)`. The first call is eager, so that it can allocate its state."""
        if not self.capture:
            return function(batch)
        if self._static_batch is None:
            self._static_batch = batch.clone()
            return function(batch)
        if batch.shape != self._static_batch.shape:  # an epoch's partial batch
            return function(batch)
        static_batch = self._static_batch.copy_(batch)
        if self.capture_check and not self.capture_check.passed:
            if not self.capture_check.failed:
                return self.capture_check.trace_step(lambda: function(static_batch))
            self.capture = None
            return function(static_batch)
        try:
            self._replay = self._replay or self.capture(lambda: function(static_batch))
        except RuntimeError:  # the step synchronizes in a way that tracing does not show
            if not self.capture_check:
                raise
            self.capture = None
            return function(static_batch)
        return self._replay()
