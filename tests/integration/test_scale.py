"""Peak memory and checkpoint size. `make bench ONLY=scale` measures time."""

import tracemalloc
from itertools import accumulate

import pytest
from torch import nn
from torch.profiler import profile

from sgdlab import Problem
from sgdlab.core.checkpoints import Checkpoint
from tests.helpers import create_image_data, create_small_run, train_run

IMAGE_COUNT, IMAGE_SIZE = 256, 16
SCALED_SIZES = {"images": (10 * IMAGE_COUNT, 2), "epochs": (IMAGE_COUNT, 20)}  # images, epochs


def measure_bytes(run, data, checkpoint_path):
    """Return the peak bytes of NumPy and Python, those of torch, and the checkpoint's size."""
    with profile(profile_memory=True) as profiler:
        tracemalloc.start()
        try:
            run.execute(data, Checkpoint(checkpoint_path))
            python_bytes = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    events = profiler.profiler.kineto_results.events()
    allocations = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    torch_bytes = max(accumulate((size for _, size in allocations), initial=0))
    return python_bytes, torch_bytes, checkpoint_path.stat().st_size


def find_exceeded_limits(data_format, dimensions, directory, **options):
    """Return each (dimension, resource) that scaling by 10 grows by more than the added images."""

    def measure_run(image_count, epochs):
        run = create_small_run(epochs=epochs, batch_size=128, statistics_images=16, **options)
        data = create_image_data(data_format, image_count, IMAGE_SIZE)
        return measure_bytes(run, data, directory / f"{image_count}-{epochs}")

    # Imports and compilation must not count towards the baseline.
    train_run(create_small_run(epochs=1, **options), create_image_data(data_format))
    baseline, exceeded = measure_run(IMAGE_COUNT, 2), set()
    for dimension in dimensions:
        image_count, epochs = SCALED_SIZES[dimension]
        # Two bytes per pixel. A floating-point copy of the images would take four.
        allowance = (image_count - IMAGE_COUNT) * IMAGE_SIZE**2 * 2
        limits = 1.5 * baseline[0] + allowance, 1.01 * baseline[1] + allowance, 1.2 * baseline[2]
        rows = zip(
            ("python", "torch", "disk"), measure_run(image_count, epochs), limits, strict=True
        )
        exceeded |= {(dimension, resource) for resource, size, limit in rows if size > limit}
    return exceeded


@pytest.mark.parametrize("problem", ["autoencoder", "resnet"])
def test_memory_grows_only_by_the_added_images(problem, tmp_path):
    assert not find_exceeded_limits(problem, SCALED_SIZES, tmp_path, problem=problem)


class LinearProblem(Problem):
    def model(self, data):
        return nn.Linear(data["train"][0][0].numel(), 3)

    def loss(self, model, images, labels):
        return nn.functional.cross_entropy(model(images.flatten(1) / 255), labels)


class CopyingProblem(LinearProblem):
    def model(self, data):
        self.float_images = data["train"][0].float()
        return super().model(data)


class LeakingProblem(LinearProblem):
    def loss(self, model, images, labels):
        self.batches = [*getattr(self, "batches", []), images.float()]
        return super().loss(model, images, labels)


@pytest.mark.parametrize(
    ("problem_class", "dimension"), [(CopyingProblem, "images"), (LeakingProblem, "epochs")]
)
def test_measurement_detects_retained_tensors(problem_class, dimension, tmp_path):
    for tested_class in (LinearProblem, problem_class):
        name = tested_class.__name__
        options = {"problem": f"{__name__}.{name}"}
        exceeded = find_exceeded_limits("resnet", [dimension], tmp_path / name, **options)
        assert ((dimension, "torch") in exceeded) == (tested_class is problem_class)
