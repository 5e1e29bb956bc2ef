"""Numerical signatures: a few rounded numbers that identify how a user's code behaves.

A component of a signature is a random projection of many tensors. It is rounded to a step well
above its rounding error, so two machines usually compute equal signatures. Where they do not,
`Signature.find_differences` compares within that step.
"""

import math
from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from sgdlab.utils.records import Record
from sgdlab.utils.seeds import create_rng

MIN_STEP = 1e-4
PROJECTION_COUNT = 2
CHUNK_SIZE = 2**14
# A step is at least this multiple of the largest difference between repeated measurements.
NOISE_FACTOR = 10
# In steps. A worker may have a different processor than the planner, so its tolerance is wider.
PLANNER_TOLERANCE, WORKER_TOLERANCE = 0.75, 1.5
JITTER = 2**-22  # relative; two units in the last place of a float32
FULL_PRECISION = {"matmul_precision": "highest", "cudnn.allow_tf32": False, "thread_count": 1}
REPLAN_ADVICE = (
    "A file, environment variable or package that it reads differs from the planner's, or it uses "
    "an unseeded random generator or the order of a set. Give every process the same inputs, then "
    "run `sgdlab run`, or `dvc repro -f -s plan && dvc repro`."
)


class Projection(NamedTuple):
    """The `values` of a component, and the smallest step `min_step` that they are rounded to."""

    values: NDArray[np.float64]
    min_step: float = MIN_STEP


class Measurement(NamedTuple):
    """A signature before rounding."""

    projections: dict[str, Projection]  # by component
    device: str = "cpu"


class Signature(Record):
    """A rounded `Measurement`, with what is needed to repeat it."""

    # By component: the step, and each projection as a multiple of it.
    components: dict[str, tuple[float, list[int]]]
    arguments: dict[str, Any] = {}  # with which the measurement is repeated
    device: str = "cpu"

    def find_differences(self, measurement: Measurement, tolerance: float) -> list[str]:
        """Return the components in which `measurement` differs by over `tolerance` steps.

        A component that only one side has counts as different.
        """

        def is_close(name: str) -> bool:
            if name not in self.components or name not in measurement.projections:
                return False
            step, multiples = self.components[name]
            errors = np.abs(measurement.projections[name].values / step - multiples)
            return bool(errors.max() <= tolerance)

        # Dropout and augmentation draw other random numbers on another kind of device.
        names = sorted({*self.components, *measurement.projections})
        is_same_device = self.device == measurement.device
        return [n for n in names if (is_same_device or "training" not in n) and not is_close(n)]


def create_signature(
    measurement: Measurement, repetitions: list[Measurement], arguments: dict[str, Any]
) -> Signature:
    """Return the signature of `measurement`, which was taken with `arguments`.

    `repetitions` had rounding errors added, and their differences determine the steps.
    """
    components = {}
    for name, (values, min_step) in measurement.projections.items():
        others = [run.projections[name].values for run in repetitions if name in run.projections]
        noise = max((float(np.abs(other - values).max()) for other in others), default=0)
        step = float(f"1e{math.ceil(math.log10(max(min_step, NOISE_FACTOR * noise)) - 1e-9)}")
        components[name] = step, [round(value / step) for value in values.tolist()]
    return Signature(components=components, arguments=arguments, device=measurement.device)


def project_tensors(
    named_tensors: Iterable[tuple[str, Any]], min_norm: float = 1e-12, min_step: float = MIN_STEP
) -> Projection:
    """Return a sum over `named_tensors`, in which relative changes to each count about equally.

    It depends on their names and shapes, but not on their order. Changes to a tensor with a norm
    below `min_norm` count relative to `min_norm`. `min_step` is passed on to the result.
    """
    total = np.zeros(PROJECTION_COUNT)
    for name, tensor in named_tensors:
        rng, values = create_rng(0, name, str(tuple(np.shape(tensor)))), _flatten_values(tensor)
        offset, norm_weight = rng.uniform(0.5, 1.5, (2, PROJECTION_COUNT)) * [[1], [0.5]]
        products, square_sum = np.zeros(PROJECTION_COUNT), 0.0
        for start in range(0, len(values), CHUNK_SIZE):
            chunk = values[start : start + CHUNK_SIZE].astype(np.float64)
            # Masks hold infinities, and a batch with no targets has a NaN loss.
            chunk = np.nan_to_num(chunk, nan=0.3, posinf=0.5, neginf=-0.7).clip(-1e100, 1e100)
            scales = rng.uniform(0.5, 1.5, PROJECTION_COUNT)
            shift = rng.integers(CHUNK_SIZE)
            products += scales * (_get_directions()[:, shift : shift + len(chunk)] @ chunk)
            square_sum += float(np.dot(chunk, chunk))
        norm = math.sqrt(square_sum) + min_norm
        signs = rng.choice([-1, 1], PROJECTION_COUNT)
        total += signs * (offset + products / norm + norm_weight * math.log(norm))
    return Projection(total, min_step)


@cache
def _get_directions() -> NDArray[np.float64]:
    """Return random weights whose magnitudes are at least 0.5, so that no element is ignored."""
    values = create_rng(0, "directions").uniform(-1, 1, (PROJECTION_COUNT, 2 * CHUNK_SIZE))
    return values + np.copysign(0.5, values)


def _flatten_values(tensor: Any) -> NDArray[Any]:
    if hasattr(tensor, "detach"):
        tensor = tensor.detach().cpu()
        if str(tensor.layout) != "torch.strided":
            entries = tensor.to_sparse().coalesce()
            return np.concatenate([*map(_flatten_values, (entries.indices(), entries.values()))])
        if tensor.is_quantized:
            tensor = tensor.dequantize()
        if tensor.is_floating_point() and tensor.element_size() < 4:
            tensor = tensor.float()
        tensor = tensor.numpy(force=True)
    values = np.asarray(tensor).reshape(-1)
    return np.concatenate([values.real, values.imag]) if values.dtype.kind == "c" else values
