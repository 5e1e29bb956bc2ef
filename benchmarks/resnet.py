"""The ResNet's cases: one run for each core, or three on a GPU, evaluation included."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.harness import Case, PrepareFunction
from benchmarks.resnet_baselines import (
    HYPERPARAMETERS,
    WEIGHT_DECAY,
    Optimizations,
    Workload,
    prepare_standard_loop,
    prepare_tuned_loop,
)
from sgdlab.api.planning import DEFAULT_SCHEDULE
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.core.run_config import RunConfig
from sgdlab.core.schedules import Schedule
from sgdlab.data.prepared import PreparedData
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.store import Store
from sgdlab.optim.built_in import create_built_in_spec
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.training.run import TrainingRun

# Restricts numba, PyTorch, oneDNN and MKL to AVX2.
AVX2_ENVIRONMENT = {
    "NUMBA_CPU_NAME": "haswell",
    "NUMBA_CPU_FEATURES": "+avx2,+fma",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}


def prepare_sgdlab(workload: Workload, schedule: Schedule = None) -> Callable[[], Any]:
    """Return a callable that executes the runs of `workload` under `schedule`."""
    spec = ProblemSpec(
        path=BUILT_IN_PROBLEMS["resnet"], args={"source": "cifar10", "depth": workload.depth}
    )
    user_optimizer = OptimizerSpec(name="own", path=f"torch.optim.{workload.optimizer}")
    config = RunConfig(
        problem=spec,
        optimizer=create_built_in_spec("hb") if workload.optimizer == "SGD" else user_optimizer,
        seed=0,
        batch_size=workload.batch_size,
        device=workload.device,
        precision=workload.precision,
        schedule=schedule,
        weight_decay=WEIGHT_DECAY,
        statistics_images=None,  # the same work as the standard loop's
    ).select_backend(spec.build())
    hyperparameters = HYPERPARAMETERS[workload.optimizer]
    runs = [
        TrainingRun(config=config, hyperparameters=hyperparameters, epochs=1, replicate=i)
        for i in range(workload.run_count)
    ]
    temporary_directory = tempfile.TemporaryDirectory()
    workload.create_data().save(file := Path(temporary_directory.name, "data.npz"), "")

    def run_stage() -> None:
        with (
            tempfile.TemporaryDirectory(dir=temporary_directory.name) as store_directory,
            CachingExecutor(Store(Path(store_directory))) as executor,
        ):
            results = executor.map(runs, PreparedData.open(file, ""))
        if any(result["diverged"] for result in results):
            raise RuntimeError(f"{workload.name} diverged, so its timing covers too few steps")

    run_stage()
    return run_stage


def prepare_without_triton(workload: Workload) -> Callable[[], Any]:
    """Return `prepare_sgdlab(workload)`, with the Triton kernels disabled."""
    disable_triton = patch("sgdlab.problems.resnet.backends.is_triton_available", lambda: False)
    return disable_triton(disable_triton(prepare_sgdlab)(workload))


def _create_case(workload: Workload, target: float, name_suffix: str = "") -> Case:
    baseline_name = "DataLoader, torchvision transforms, eager fp32"
    return Case(
        workload.name + name_suffix,
        partial(prepare_sgdlab, workload),
        {baseline_name: partial(prepare_standard_loop, workload)},
        target,
        workload.image_count * workload.run_count,
        "training images",
    )


def create_cases() -> Iterator[Case]:
    """Yield the cases against the standard PyTorch loop."""
    yield _create_case(Workload(44, 8), 4)
    yield _create_case(Workload(44, 128), 3)


def create_tuned_cases() -> Iterator[Case]:
    """Yield the cases against optimized PyTorch loops."""
    import torch

    features = torch.cpu.get_capabilities()
    bf16 = any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    distinct_optimizations = dict.fromkeys(
        [Optimizations(bf16, False), Optimizations(False, True), Optimizations(bf16, True)]
    )
    for workload in (Workload(44, 8), Workload(44, 128)):
        baselines: dict[str, PrepareFunction] = {
            optimizations.name: partial(prepare_tuned_loop, workload, optimizations)
            for optimizations in distinct_optimizations
        }
        yield _create_case(workload, 1.5, ", against tuned PyTorch")._replace(
            baselines=baselines, rounds=3
        )


def create_size_cases() -> Iterator[Case]:
    """Return cases at other depths, batch sizes and image sizes."""
    workloads = [
        Workload(8, 8, 28),
        Workload(8, 128, 28),
        Workload(110, 64),
        Workload(44, 1),
        Workload(8, 1),
        Workload(44, 512),
        Workload(20, 16, 96),
        Workload(32, 50, 45),
        Workload(44, 8, 32, "AdamW"),
        Workload(44, 128, 32, "AdamW"),
        Workload(8, 8, 28, "AdamW"),
    ]
    return (_create_case(workload, 2)._replace(rounds=3) for workload in workloads)


def create_avx2_cases() -> Iterator[Case]:
    """Return the cases to run under `AVX2_ENVIRONMENT`."""
    return (_create_case(Workload(44, size), 2, ", AVX2")._replace(rounds=3) for size in (8, 128))


def create_gpu_cases() -> Iterator[Case]:
    """Yield the cases that need a GPU."""
    for batch_size, target, no_triton_target in ((8, 15, 6), (128, 5, 1)):
        fp32 = Workload(44, batch_size, device="cuda")
        bf16 = fp32._replace(precision="bf16")
        variants: dict[str, tuple[PrepareFunction, float]] = {
            f"{fp32.name}, annealed": (partial(prepare_sgdlab, fp32, DEFAULT_SCHEDULE), 2),
            bf16.name: (partial(prepare_sgdlab, bf16), target),
            f"{bf16.name}, without Triton": (
                partial(prepare_without_triton, bf16),
                no_triton_target,
            ),
        }
        yield _create_case(fp32, target)._replace(rounds=3, variants=variants)
