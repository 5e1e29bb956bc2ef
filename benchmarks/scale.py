"""How time and peak memory scale with the size of the workload."""

import pickle
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks import linreg
from benchmarks.harness import Case, MeasuredSeconds, PrepareFunction
from sgdlab.core.checkpoints import Checkpoint
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.core.run_config import RunConfig
from sgdlab.data.prepared import Data
from sgdlab.optim.built_in import create_built_in_spec
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.training.run import TrainingRun

PROBLEM_ARGUMENTS: dict[str, dict[str, Any]] = {
    "autoencoder": {"widths": [500, 250, 30]},
    "resnet": {"depth": 8},
}
# Linear scaling gives a ratio of 1. The target is lower, to allow for timing noise.
TARGET_RATIO = 0.8


def prepare_training(network: str, image_count: int, epochs: int) -> Callable[[], Any]:
    """Return a callable that trains `network` on `image_count` random images for `epochs`."""
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(image_count, 28, 28, 1), dtype=np.uint8)
    attributes = pickle.dumps({"classes": 10})
    split = (pixels,) if network == "autoencoder" else (pixels, np.arange(image_count) % 10)
    problem = ProblemSpec(
        path=BUILT_IN_PROBLEMS[network], args={"source": "digits", **PROBLEM_ARGUMENTS[network]}
    )
    defaults = problem.build().entry_defaults
    config = RunConfig(
        problem=problem,
        optimizer=create_built_in_spec("hb"),
        seed=0,
        batch_size=8,
        compiled=True,
        **defaults,
    )
    run = TrainingRun(
        config=config, hyperparameters={"lr": 0.001, "momentum": 0.9}, epochs=epochs, replicate=1
    )
    run.execute(Data({"train": tuple(part[:8] for part in split)}, attributes), Checkpoint())
    return partial(run.execute, Data({"train": split}, attributes), Checkpoint())


def prepare_per_unit(prepare: PrepareFunction, unit_count: int) -> Callable[[], MeasuredSeconds]:
    """Return a callable that times what `prepare` returns, divided by `unit_count`."""
    run_once = prepare()

    def measure_seconds() -> MeasuredSeconds:
        start = time.perf_counter()
        run_once()
        return MeasuredSeconds((time.perf_counter() - start) / unit_count)

    return measure_seconds


def create_cases() -> Iterator[Case]:
    """Yield cases that compare a large workload with a fraction of it."""

    def create_case(name: str, small: PrepareFunction, large: PrepareFunction, factor: int) -> Case:
        baseline = {f"1/{factor} of the work": small}
        return Case(
            name,
            partial(prepare_per_unit, large, factor),
            baseline,
            TARGET_RATIO,
            unit_count=1,
            unit="small workloads",
            rounds=3,
        )

    small, large = (partial(linreg.prepare_kernel, 2**power, 10) for power in (12, 16))
    yield create_case("linear regression at kappa 65,536", small, large, 16)
    for network, image_count in (("autoencoder", 4000), ("resnet", 500)):
        base = partial(prepare_training, network, image_count, 1)
        more_images = partial(prepare_training, network, 10 * image_count, 1)
        more_epochs = partial(prepare_training, network, image_count, 10)
        yield create_case(f"{network} on {10 * image_count:,} images", base, more_images, 10)
        yield create_case(f"{network} for 10 epochs", base, more_epochs, 10)
