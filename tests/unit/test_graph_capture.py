"""Which steps are captured as CUDA graphs, and which GPU a run gets. Simulated on the CPU."""

import itertools
import random
import sys
import types
from collections import defaultdict
from contextlib import ExitStack, nullcontext
from functools import partial

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import sgdlab
from sgdlab.data.prepared import Data
from sgdlab.training import cuda_streams
from sgdlab.training.graph_capture import TRACED_STEP_COUNT, GraphCaptureCheck
from tests.helpers import create_small_run, create_torch_trainer, simulate_graph_capture


class Toy(sgdlab.Problem):
    transform = None

    def model(self, data):
        return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2))

    def loss(self, model, x, y):
        return functional.cross_entropy(model(self.transform(x)), y)


def count_in_attribute(problem, x):
    problem.calls = getattr(problem, "calls", 0) + 1
    return x * (1 if problem.calls < 1000 else 2)


def count_in_module(_, x):
    sys.modules["own_problems.toy"].calls += 1
    return x


def create_counting_closure():
    calls = []
    return lambda _, x: calls.append(1) or x


def draw_from_stored_generator(problem, x):
    problem.rng = getattr(problem, "rng", None) or np.random.default_rng(0)
    return x * (1 if problem.rng.random() < 0.9999 else 2)


def advance_stored_iterator(problem, x):
    problem.steps = getattr(problem, "steps", None) or (n for n in itertools.count())
    return x * (1 if next(problem.steps) < 1000 else 2)


class Counter:
    count = 0


def count_in_class(_, x, counter=Counter):
    counter.count += 1
    return x


def count_in_default(_, x, calls=[]):  # noqa: B006
    calls.append(1)
    return x


UNSAFE_TRANSFORMS = {
    "class": count_in_class,
    "default": count_in_default,
    "item": lambda _, x: x / x.abs().max().item(),
    "branch": lambda _, x: x if x.sum() < 1e9 else -x,
    "mask": lambda _, x: x + x[x > -1e9].mean(),
    "host tensor": lambda _, x: x * torch.tensor([1.0, 2, 3]),
    "dropout": lambda _, x: functional.dropout(x),
    "random": lambda _, x: x * (1 if random.random() < 0.9999 else 2),
    "numpy": lambda _, x: x * (1 if np.random.rand() < 0.9999 else 2),
    "unseeded": lambda _, x: x * np.random.default_rng().random(),
    "inverse": lambda _, x: x @ torch.linalg.inv(torch.eye(3)),
    "counter": count_in_attribute,
    "global": count_in_module,
    "closure": create_counting_closure(),
    "generator": draw_from_stored_generator,
    "iterator": advance_stored_iterator,
}


def create_checked_trainer(transform, monkeypatch):
    """Return a trainer whose loss applies `transform`, and a function that trains one epoch."""
    monkeypatch.setattr(Toy, "transform", transform)
    monkeypatch.setitem(
        sys.modules, "own_problems.toy", module := types.ModuleType("own_problems.toy")
    )
    module.calls, rng = 0, np.random.default_rng(0)
    data = Data({"train": (rng.normal(size=(40, 3)), rng.integers(2, size=40))})
    trainer = create_torch_trainer(create_small_run(problem=f"{__name__}.Toy", clip=1), data)
    simulate_graph_capture(trainer)
    trainer.graph_runner.capture_check = GraphCaptureCheck(
        trainer.problem, trainer.model, trainer.device
    )
    return trainer, partial(
        trainer.train, rng.integers(40, size=(TRACED_STEP_COUNT + 3, 1, 4)), 0, None
    )


@pytest.mark.parametrize("transform", ["none", *UNSAFE_TRANSFORMS])
def test_only_a_step_with_no_host_state_or_synchronization_is_replayed(transform, monkeypatch):
    trainer, train_epoch = create_checked_trainer(
        UNSAFE_TRANSFORMS.get(transform, lambda _, x: x.tanh()), monkeypatch
    )
    assert np.isfinite(train_epoch())
    assert (trainer.graph_runner._replay is not None) == (transform == "none")


NOTEBOOK = """
import torch

call_count, scale = 0, 2
unrelated = (n for n in range(3))  # cannot be pickled

def increment():
    global call_count
    call_count += 1

class Scaler:
    def __call__(self, x):
        {in_call}
        return self.apply(x)

    @staticmethod
    def apply(x):
        {in_static_method}
        return torch.tanh(x) * scale

scaler = Scaler()

def transform(problem, x):
    {in_function}
    return scaler(x)
"""


@pytest.mark.parametrize("location", ["nowhere", "in_function", "in_call", "in_static_method"])
@pytest.mark.parametrize("is_in_worker", [False, True])
def test_a_notebooks_global_counter_prevents_the_replay(location, is_in_worker, monkeypatch):
    statements = defaultdict(lambda: "pass", {location: "increment()"})
    exec(NOTEBOOK.format_map(statements), namespace := {"__name__": "__main__"})
    transform = namespace["transform"]
    if is_in_worker:
        transform = cloudpickle.loads(cloudpickle.dumps(transform))
    trainer, train_epoch = create_checked_trainer(transform, monkeypatch)
    train_epoch()
    assert (trainer.graph_runner._replay is not None) == (location == "nowhere")


def test_a_change_between_epochs_ends_the_replay(monkeypatch):
    trainer, train_epoch = create_checked_trainer(
        lambda problem, x: x * problem.factor, monkeypatch
    )
    for factor, replayed in ((1, True), (1, True), (2, False)):
        trainer.problem.factor = factor
        train_epoch()
        trainer.evaluate(["train"])
        assert bool(trainer.graph_runner.capture) == replayed


def test_a_step_that_cannot_be_captured_runs_eagerly(monkeypatch):
    def fail_to_capture(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    (trainer, train_epoch), (_, train_reference_epoch) = (
        create_checked_trainer(lambda _, x: x, monkeypatch) for _ in range(2)
    )
    trainer.graph_runner.capture = fail_to_capture
    assert train_epoch() == train_reference_epoch()
    assert trainer.graph_runner.capture is None


def test_runs_spread_over_the_usable_gpus(monkeypatch):
    selected_gpus = []
    monkeypatch.setattr(cuda_streams, "list_usable_gpus", lambda: [0, 2, 3])
    monkeypatch.setattr(cuda_streams, "_launch_lock", nullcontext())
    monkeypatch.setattr(cuda_streams, "_idle_streams", defaultdict(list))
    monkeypatch.setattr(
        torch.cuda, "device", lambda index: nullcontext(selected_gpus.append(index))
    )
    monkeypatch.setattr(torch.cuda, "Stream", lambda: selected_gpus[-1])
    monkeypatch.setattr(
        torch.cuda, "stream", lambda stream: nullcontext(selected_gpus.append(stream))
    )
    with ExitStack() as runs:
        for _ in range(4):
            runs.enter_context(cuda_streams.acquire_cuda_stream())
        for _ in range(2):  # the second gets the GPU that the first has released
            with cuda_streams.acquire_cuda_stream():
                pass
    assert selected_gpus[::2] == selected_gpus[1::2] == [0, 2, 3, 0, 2, 2]
