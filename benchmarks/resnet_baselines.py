"""The ResNet workloads, and PyTorch loops that execute them, evaluation included."""

import pickle
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from itertools import islice
from multiprocessing import get_context
from typing import Any, Literal, NamedTuple

import numpy as np
from joblib import cpu_count

from benchmarks.harness import MeasuredSeconds
from sgdlab.data.prepared import Data, Split
from sgdlab.utils.device import Device

HYPERPARAMETERS: dict[str, dict[str, Any]] = {
    "SGD": {"lr": 0.01, "momentum": 0.9},
    "AdamW": {"lr": 0.001},
}
WEIGHT_DECAY = 5e-4


class Workload(NamedTuple):
    """The network, data size and optimizer of one case."""

    depth: int
    batch_size: int
    image_size: int = 32
    optimizer: str = "SGD"  # a class name in torch.optim
    precision: Literal["fp32", "bf16"] = "fp32"
    device: Device = "cpu"

    @property
    def name(self) -> str:
        """The name of the case."""
        details = [f"{self.image_size} pixels"] * (self.image_size != 32)
        details += [self.optimizer] * (self.optimizer != "SGD")
        parts = f"batch {self.batch_size}", *details, self.precision, self.device
        return f"PreResNet-{self.depth}, {', '.join(parts)}"

    @property
    def image_count(self) -> int:
        """The number of training images, for which the standard loop takes a few seconds."""
        if self.device != "cpu":
            return 400 * self.batch_size
        images = 768 * 44 // self.depth * 32**2 // self.image_size**2
        return max(2, min(100, images // self.batch_size)) * self.batch_size

    @property
    def run_count(self) -> int:
        """The number of concurrent runs."""
        return int(cpu_count()) if self.device == "cpu" else 3

    def create_data(self) -> Data:
        """Return random images in CIFAR-10's proportions. Speed does not depend on content."""
        rng, shape = np.random.default_rng(0), (self.image_size, self.image_size, 3)
        counts = {
            "train": self.image_count,
            "validation": self.image_count // 9,
            "test": self.image_count * 2 // 9,
        }
        splits: dict[str, Split] = {
            name: (rng.integers(256, size=(n, *shape), dtype=np.uint8), rng.integers(10, size=n))
            for name, n in counts.items()
        }
        return Data(splits, pickle.dumps({"classes": 10}))


class Optimizations(NamedTuple):
    """Optimizations in addition to channels-last, a fused optimizer and a process for each core."""

    bf16: bool
    compiled: bool

    @property
    def name(self) -> str:
        """The name of the baseline."""
        extras = ["bf16"] * self.bf16 + ["torch.compile"] * self.compiled
        return ", ".join(["channels-last", "a process a core", *extras])


class _ImageDataset:
    """Converts and transforms each image, as torchvision's CIFAR10 does."""

    def __init__(self, split: Split, transform: Callable[[Any], Any]) -> None:
        self.split, self.transform = split, transform

    def __len__(self) -> int:
        return len(self.split[1])

    def __getitem__(self, index: int) -> tuple[Any, int]:
        from PIL import Image

        return self.transform(Image.fromarray(self.split[0][index])), self.split[1][index]


@cache
def _create_runner(workload: Workload, optimizations: Optimizations | None) -> Callable[..., None]:
    import torch
    from torch.nn.functional import cross_entropy
    from torchvision import transforms

    from sgdlab.problems.resnet.model import build_preresnet

    uses_gpu = workload.device == "cuda"
    torch.set_num_threads(1 if optimizations else cpu_count())
    torch.backends.cudnn.benchmark = True
    base_transforms = [transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.25] * 3)]
    training_transforms = [
        transforms.RandomCrop(workload.image_size, padding=4),
        transforms.RandomHorizontalFlip(),
        *base_transforms,
    ]
    loaders: dict[str, Any] = {
        name: torch.utils.data.DataLoader(
            _ImageDataset(
                split,
                transforms.Compose(training_transforms if name == "train" else base_transforms),
            ),  # type: ignore[arg-type]
            batch_size=workload.batch_size if name == "train" else 128,
            shuffle=name == "train",
            # On a CPU, loader processes would compete with training for the cores.
            num_workers=min(4, cpu_count()) if uses_gpu else 0,
            multiprocessing_context="fork" if uses_gpu else None,
            persistent_workers=uses_gpu,
            pin_memory=uses_gpu,
        )
        for name, split in workload.create_data().splits.items()
    }

    layout = torch.channels_last if optimizations else torch.contiguous_format

    def compute_loss(model: Any, images: Any, labels: Any) -> Any:
        with torch.autocast("cpu", enabled=bool(optimizations and optimizations.bf16)):
            logits = model(images.to(workload.device, memory_format=layout))
            return cross_entropy(logits, labels.to(workload.device))

    compute_training_loss = (
        torch.compile(compute_loss, dynamic=False)
        if optimizations and optimizations.compiled
        else compute_loss
    )

    def run(steps: int | None = None) -> None:
        model: Any = build_preresnet(workload.depth, 3, 10, np.random.default_rng(0))
        model.to(workload.device, memory_format=layout)
        options = {"fused": True} if optimizations else {}
        hyperparameters = HYPERPARAMETERS[workload.optimizer] | options
        optimizer = getattr(torch.optim, workload.optimizer)(
            model.parameters(), weight_decay=WEIGHT_DECAY, **hyperparameters
        )

        @torch.no_grad()
        def evaluate() -> None:
            model.eval()
            for images, labels in (*loaders["validation"], *loaders["test"]):
                compute_loss(model, images, labels).item()
            model.train()

        evaluate()
        for images, labels in islice(loaders["train"], steps):
            optimizer.zero_grad()
            compute_training_loss(model, images, labels).backward()
            optimizer.step()
        evaluate()

    return run


def _execute_run(
    workload: Workload, optimizations: Optimizations | None = None, steps: int | None = None
) -> None:
    _create_runner(workload, optimizations)(steps)


def prepare_standard_loop(workload: Workload) -> Callable[[], Any]:
    """Return a callable that times the standard DataLoader loop on `workload`."""

    def run_stage() -> MeasuredSeconds:
        # The runs are sequential, so the total is extrapolated from one.
        start = time.perf_counter()
        _execute_run(workload)
        return MeasuredSeconds((time.perf_counter() - start) * workload.run_count)

    _create_runner.cache_clear()
    _execute_run(workload, steps=2 if workload.device == "cpu" else 20)
    return run_stage


def prepare_tuned_loop(workload: Workload, optimizations: Optimizations) -> Callable[[], Any]:
    """Return a callable that runs `workload` with `optimizations`. Compilation is not timed."""
    workers = [ProcessPoolExecutor(1, get_context("spawn")) for _ in range(workload.run_count)]

    def run_stage(steps: int | None = None) -> None:
        futures = [w.submit(_execute_run, workload, optimizations, steps) for w in workers]
        for future in futures:
            future.result()

    run_stage(steps=2)
    return run_stage
