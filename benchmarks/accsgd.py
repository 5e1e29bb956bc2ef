"""`AccSGD.step` on the parameters of PreResNet-44, on one core."""

from collections.abc import Callable, Iterator
from functools import partial
from pkgutil import resolve_name
from typing import Any

import numpy as np

from benchmarks.harness import Case

STEP_COUNT = 100


def prepare_steps(path: str, **options: Any) -> Callable[[], Any]:
    """Return a callable that steps the optimizer at the import path `path`, with `options`."""
    import torch

    from sgdlab.problems.resnet.model import build_preresnet

    torch.set_num_threads(1)
    parameters = list(build_preresnet(44, 3, 10, np.random.default_rng(0)).parameters())
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter) / 100
    optimizer = resolve_name(path)(parameters, lr=1e-3, **options)
    optimizer.step()
    return lambda: [optimizer.step() for _ in range(STEP_COUNT)]


def create_cases() -> Iterator[Case]:
    """Yield the cases without and with weight decay."""
    for decay in (0.0, 5e-4):
        prepare_baseline = partial(prepare_steps, "pytorch_optimizer.AccSGD", weight_decay=decay)
        yield Case(
            f"AccSGD.step, weight decay {decay:g}",
            partial(prepare_steps, "sgdlab.AccSGD", weight_decay=decay),
            {
                f"pytorch-optimizer, foreach={foreach}": partial(prepare_baseline, foreach=foreach)
                for foreach in (False, True)
            },
            target=2,
            unit_count=STEP_COUNT,
            unit="steps",
            rounds=9,
        )
