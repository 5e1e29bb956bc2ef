"""The trainer against a plain PyTorch loop, for generated models, groups and schedules."""

import math

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

import sgdlab
from sgdlab.api.subsampling import DataJob
from sgdlab.core.checkpoints import Checkpoint
from tests.cases import ScaledRateSGD
from tests.helpers import (
    HYPERPARAMETERS,
    create_small_run,
    create_torch_optimizer,
    get_epoch_batches,
    train_run,
)
from tests.training_support import (
    InterruptingCheckpoint,
    MinimalSGD,
    create_optimizer_spec,
    load_weights,
)

WIDTH, STEP_COUNT = 4, 12
LAYER_KINDS = [
    *("plain", "sliced", "strided", "transposed", "tied", "frozen", "late", "unused"),
    *("complex", "sparse"),
]
# Users' classes, with their hyperparameters.
USER_CLASSES = {
    "adagrad": (torch.optim.Adagrad, {"lr": 0.05}),
    "rmsprop": (torch.optim.RMSprop, {"lr": 0.003, "momentum": 0.5, "eps": 1e-4}),
    "scaled": (ScaledRateSGD, {"lr": 0.1, "scale": 0.5}),
}
SCHEDULE_FACTORS = {
    "constant": lambda step: 1,
    "linear": lambda step: 1 - step / STEP_COUNT,
    "cosine": lambda step: (1 + math.cos(math.pi * step / STEP_COUNT)) / 2,
}


class Layer(nn.Module):
    def __init__(self, kind, first_weight):
        super().__init__()
        dtype = torch.complex64 if kind == "complex" else torch.float32
        values = torch.randn(WIDTH, 2 * WIDTH, dtype=dtype) / 2
        layouts = {
            "sliced": values[:, :WIDTH],
            "strided": values[:, ::2],
            "transposed": values[:, :WIDTH].contiguous().T,
        }
        weight = nn.Parameter(layouts.get(kind, values[:, :WIDTH].contiguous()), kind != "frozen")
        self.kind, self.weight = kind, first_weight if kind == "tied" else weight

    def forward(self, x, step):
        if self.kind == "unused" or (self.kind == "late" and step % 3 != 2):
            return x
        if self.kind == "sparse":
            rows = torch.arange(len(x)) % 2 + step % 3
            return x + nn.functional.embedding(rows, self.weight, sparse=self.is_sparse)
        return x + (x.to(self.weight.dtype) @ self.weight).real.tanh()


class GeneratedProblem(sgdlab.Problem):
    """`layers` lists each layer's kind, `lr_scale` and `weight_decay`."""

    def __init__(self, layers, is_sparse=True):
        self.layers, self.is_sparse = layers, is_sparse

    def data(self, rng):
        x = rng.normal(size=(32, WIDTH)).astype(np.float32)
        splits = zip(("train", "validation", "test"), np.split(x, [24, 28]), strict=True)
        return {name: (part, np.sin(part)) for name, part in splits}

    def model(self, data):
        first = nn.Linear(WIDTH, WIDTH)
        model = nn.ModuleList([first, *(Layer(kind, first.weight) for kind, *_ in self.layers)])
        model.register_buffer("step", torch.tensor(0))
        for layer in model[1:]:
            layer.is_sparse = self.is_sparse
        return model

    def loss(self, model, x, y):
        x = model[0](x)
        for layer in list(model)[1:]:
            x = layer(x, int(model.step))
        model.step += model.training
        return nn.functional.mse_loss(x, y)

    def parameter_groups(self, model):
        for layer, (kind, lr_scale, weight_decay) in zip(model[1:], self.layers, strict=True):
            if kind != "tied":
                decay = {} if weight_decay is None else {"weight_decay": weight_decay}
                yield {"params": layer.parameters(), "lr_scale": lr_scale, **decay}


def train_plain_loop(run, data, name, initial_state):
    """Return the final state. Sparse gradients are disabled, since few optimizers support them."""
    problem = GeneratedProblem(run.config.problem.args["layers"], is_sparse=False)
    model = problem.model(None)
    model.load_state_dict(initial_state)
    groups = [{"params": model[0].parameters()}, *problem.parameter_groups(model)]
    groups = [{"weight_decay": run.config.weight_decay} | group for group in groups]
    if name in USER_CLASSES:
        optimizer = USER_CLASSES[name][0](groups, **run.hyperparameters)
    else:
        optimizer = create_torch_optimizer(name, groups, run.hyperparameters)
    for group in optimizer.param_groups:
        group["lr"] *= group.get("lr_scale", 1)
    scheduler = LambdaLR(optimizer, SCHEDULE_FACTORS[run.config.schedule.shape])
    x, y = map(torch.tensor, data.splits["train"])
    for epoch in range(1, run.epochs + 1):
        for (rows,) in get_epoch_batches(run, data, epoch)[0]:
            optimizer.zero_grad()
            problem.loss(model, x[rows], y[rows]).backward()
            if run.config.clip:
                nn.utils.clip_grad_norm_(model.parameters(), run.config.clip)
            optimizer.step()
            scheduler.step()
    return model.state_dict()


@pytest.mark.parametrize("name", [*HYPERPARAMETERS, *USER_CLASSES])
def test_the_trainer_matches_a_plain_loop_and_resumes(name, tmp_path_factory):
    spec, hyperparameters = name, None
    if name in USER_CLASSES:
        optimizer_class, hyperparameters = USER_CLASSES[name]
        fixed = {key: value for key, value in hyperparameters.items() if key != "lr"}
        spec = create_optimizer_spec(optimizer_class, fixed=fixed)
    layer = st.tuples(
        st.sampled_from(LAYER_KINDS), st.sampled_from([1, 0.1, 2]), st.sampled_from([None, 0, 0.3])
    )

    @settings(max_examples=10)
    @example([(kind, 1, None) for kind in LAYER_KINDS], "linear", 0.1, None)
    @example([("sliced", 1, None), ("strided", 1, None)], "constant", 0, None)
    @example([("late", 1, None)], "constant", 0, None)
    @given(
        layers=st.lists(layer, min_size=1, max_size=4),
        schedule=st.sampled_from(list(SCHEDULE_FACTORS)),
        weight_decay=st.sampled_from([0, 0.1]),
        clip=st.sampled_from([None, 0.5]),
    )
    def check_run(layers, schedule, weight_decay, clip):
        if name == "scaled":  # its decay is a penalty in the loss, which every step applies in full
            layers, weight_decay = [(kind, scale, None) for kind, scale, _ in layers], 0
        options = {"schedule": schedule, "weight_decay": weight_decay, "clip": clip}
        path = f"{__name__}.GeneratedProblem"
        run = create_small_run(
            spec, hyperparameters, path, layers=layers, keep_weights=True, **options
        )
        data = DataJob(problem=run.config.problem, seed=0).prepare()
        initial_state = load_weights(train_run(run.model_copy(update={"epochs": 0}), data))
        result = train_run(run, data)
        expected = train_plain_loop(run, data, name, initial_state)
        torch.testing.assert_close(load_weights(result), expected, rtol=1e-4, atol=2e-5)
        checkpoint = InterruptingCheckpoint(tmp_path_factory.mktemp("run") / "progress")
        with pytest.raises(KeyboardInterrupt):
            run.execute(data, checkpoint)
        assert run.execute(data, Checkpoint(checkpoint.path))["curve"] == result["curve"]

    check_run()


def test_a_penalty_in_the_loss_decays_complex_parameters():
    options = {"problem": f"{__name__}.GeneratedProblem", "layers": [("complex", 1, None)]}
    options |= {"keep_weights": True, "weight_decay": 0.5}
    runs = [
        create_small_run(spec, {"lr": 0.1}, **options)
        for spec in (create_optimizer_spec(MinimalSGD), "sgd")
    ]
    data = DataJob(problem=runs[0].config.problem, seed=0).prepare()
    torch.testing.assert_close(*(load_weights(train_run(run, data)) for run in runs))
