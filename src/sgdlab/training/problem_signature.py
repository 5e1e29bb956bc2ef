"""Measures how a user's problem behaves, from its untrained model on fixed batches."""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from numbers import Number
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sgdlab.core.problem import Problem
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.data.prepared import Data, Split
from sgdlab.training.evaluation import keep_frozen_modules_in_eval_mode
from sgdlab.training.precision import get_data_conversions
from sgdlab.utils.device import select_device
from sgdlab.utils.errors import StudyError
from sgdlab.utils.global_state import isolate_global_state, set_global_state
from sgdlab.utils.seeds import create_rng, seed_globals
from sgdlab.utils.signatures import (
    FULL_PRECISION,
    JITTER,
    MIN_STEP,
    REPLAN_ADVICE,
    WORKER_TOLERANCE,
    Measurement,
    Projection,
    project_tensors,
)

BATCH_SIZE = 16
CANDIDATE_ROW_COUNT = 4096
# Rounding can move an activation across a ReLU's kink, which changes the gradient abruptly.
GRADIENT_STEP = 1e-2
# A stored tensor with a smaller norm may be pure rounding error, as the mean of centred data is.
MIN_STORED_NORM = 1e-2
TRAINING_LOSS = "training loss"
_MODULE_INTERNALS = ("_parameters", "_buffers", "_modules")


def require_planned_behavior(spec: ProblemSpec, data: Data) -> None:
    """Raise `StudyError` if the problem, on `data`, no longer matches `spec.signature`."""
    if not spec.signature:
        return
    measurement = measure_problem(spec, data, **spec.signature.arguments)
    if components := spec.signature.find_differences(measurement, WORKER_TOLERANCE):
        raise StudyError(
            f"{spec.display_name} does not behave as it did when the study was planned. "
            f"It differs in: {', '.join(components)}. {REPLAN_ADVICE}"
        )


def measure_problem(
    spec: ProblemSpec, data: Data, batch_size: int, jitter_seed: int = 0
) -> Measurement:
    """Return the unrounded signature of the problem `spec`, on `data` in batches of `batch_size`.

    It uses the CPU, unless the loss only runs on a GPU. A nonzero `jitter_seed` adds rounding
    errors to the parameters before the hooks are called.
    """
    measurement = _measure_on_device(spec, data, batch_size, jitter_seed, "cpu")
    if TRAINING_LOSS in measurement.projections or select_device("auto") == "cpu":
        return measurement
    return _measure_on_device(spec, data, batch_size, jitter_seed, "cuda")


def _measure_on_device(
    spec: ProblemSpec, data: Data, batch_size: int, jitter_seed: int, device: str
) -> Measurement:
    with isolate_global_state(), ExitStack() as cleanup:
        seed_globals(0)
        problem = spec.build(0, "signature", data=data)
        model, batches = _build_model_and_batches(problem, data, batch_size, device)
        if "torch._dynamo" in sys.modules:
            cleanup.enter_context(torch.compiler.set_stance("force_eager"))
        set_global_state(FULL_PRECISION)
        recorder = _HookRecorder(problem, model, batches)
        hook = nn.modules.module.register_module_forward_hook(recorder.record_output_dtype)
        cleanup.enter_context(hook)
        if any(map(nn.parameter.is_lazy, model.parameters())):
            recorder.record_evaluation("lazy initialization")
        projections = _project_stored_values(problem, model, data)
        if jitter_seed:
            _add_noise(
                model, create_rng(jitter_seed, "jitter"), lambda weight: JITTER * weight.abs()
            )
        recorder.record_evaluation("")
        recorder.record_training("")
        # A layer that is initialized to zero hides all the layers before it.
        _add_noise(model, create_rng(0, "perturbation"), _get_perturbation_scale)
        recorder.record_evaluation("perturbed ")
        recorder.record_training("perturbed ")
        return Measurement(projections | recorder.get_projections(), device)


def _build_model_and_batches(
    problem: Problem, data: Data, batch_size: int, device: str
) -> tuple[nn.Module, dict[str, tuple[Tensor, ...]]]:
    """Return the model, and two batches of each split in one tuple of tensors."""
    # Copies, since `model` may modify them in place.
    splits = {name: tuple(map(torch.tensor, split)) for name, split in data.splits.items()}
    seed_globals(0)
    model = problem.model(splits).to(device)
    keep_frozen_modules_in_eval_mode(model)
    dtypes = get_data_conversions(model)
    batches = {}
    for name, split in splits.items():
        rows = torch.from_numpy(_select_rows(data.splits[name], 2 * batch_size))
        batches[name] = tuple(part[rows].to(device, dtypes.get(part.dtype)) for part in split)
    return model, batches


def _select_rows(split: Split, row_count: int) -> NDArray[np.int64]:
    """Return rows that span the range of the last array, so that rare labels are included."""
    rng, labels = create_rng(0, "signature rows"), split[-1]
    candidates = rng.choice(len(labels), min(len(labels), CANDIDATE_ROW_COUNT), replace=False)
    if labels[0].size:
        first_values = labels[(candidates, *[0] * (labels.ndim - 1))]
        candidates = candidates[np.argsort(first_values, kind="stable")]
    quantiles = np.linspace(0, len(candidates) - 1, row_count).round().astype(np.int64)
    return rng.permutation(candidates[quantiles])


def _get_perturbation_scale(weight: Tensor) -> float:
    fan_in = weight[0].numel() if weight.ndim else 1
    return 0.3 * max(float(weight.abs().double().square().mean().sqrt()), 0.5 * fan_in**-0.5)


@torch.no_grad()
def _add_noise(
    model: nn.Module, rng: np.random.Generator, get_scale: Callable[[Tensor], Any]
) -> None:
    for weight in model.parameters():
        if weight.requires_grad and weight.numel() and not nn.parameter.is_lazy(weight):
            noise = torch.from_numpy(rng.random(weight.numel(), np.float32)).mul_(2).sub_(1)
            weight.add_(noise.reshape(weight.shape).to(weight) * get_scale(weight))


def _project_stored_values(problem: Problem, model: nn.Module, data: Data) -> dict[str, Projection]:
    """Project the values that the fixed batches may not exercise."""
    names = {id(weight): name for name, weight in model.named_parameters()}
    options: list[tuple[str, Any]] = [("evaluation_batch", problem.evaluation_batch("cpu"))]
    options += data.split_statistics.get("chance", {}).items()
    for group in problem.parameter_groups(model):
        members = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        member_names = sorted(names.get(id(member), "") for member in members)
        for key in group.keys() - {"params"}:
            value = group[key]
            label = f"{member_names} {key} {value if isinstance(value, str) else ''}"
            options.append((label, value if isinstance(value, Number) else 0))
            options += _find_arrays(label, value)
    attributes = list(_find_arrays("problem", vars(problem) | {"seed_labels": None}))
    for name, module in model.named_modules():
        public = {key: value for key, value in vars(module).items() if key not in _MODULE_INTERNALS}
        attributes += _find_arrays(name, public, tensors_only=True)
    stored: dict[str, list[tuple[str, Any]]] = {
        "parameters": [
            (f"{name} {weight.dtype} {weight.requires_grad}", weight)
            for name, weight in model.named_parameters()
        ],
        "buffers": list(model.named_buffers()),
        "array attributes": attributes,
    }
    projections = {"options": project_tensors(options)}
    for component, tensors in stored.items():
        tensors = [pair for pair in tensors if not nn.parameter.is_lazy(pair[1])]
        min_step = max([MIN_STEP, *(_get_epsilon(tensor) for _, tensor in tensors)])
        projections[component] = project_tensors(tensors, MIN_STORED_NORM, min_step)
    return projections


def _find_arrays(
    name: str, value: Any, depth: int = 3, tensors_only: bool = False
) -> Iterator[tuple[str, Any]]:
    """Yield the tensors, arrays and lists of numbers in `value`.

    Scalars and strings are skipped: a path or a core count differs between equivalent machines.
    """
    if isinstance(value, Tensor):
        yield from [(name, value)] * (not value.is_meta)
    elif isinstance(value, np.ndarray):
        yield from [(name, value)] * (value.dtype.kind in "biufc")
    elif isinstance(value, nn.Module):
        yield from _find_arrays(name, value.state_dict(), 1)
    elif isinstance(value, list | tuple) and all(isinstance(x, int | float) for x in value):
        yield from [(name, np.array(value, np.float64))] * (not tensors_only)
    elif depth and isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(key, str | int) and not isinstance(item, str | int | float | None):
                yield from _find_arrays(f"{name}.{key}", item, depth - 1, tensors_only)


def _get_epsilon(value: Any) -> float:
    is_float = isinstance(value, Tensor) and value.is_floating_point()
    return torch.finfo(value.dtype).eps if is_float else 0


class _HookRecorder:
    """Calls a problem's hooks and collects their results by component.

    A call that raises contributes nothing: some losses raise at perturbed parameters.
    """

    def __init__(
        self, problem: Problem, model: nn.Module, batches: dict[str, tuple[Tensor, ...]]
    ) -> None:
        self._problem, self._model, self._batches = problem, model, batches
        self._results: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._epsilon = 0.0  # of the least precise dtype that a module has returned

    def record_output_dtype(self, _module: nn.Module, _inputs: Any, output: Any) -> None:
        self._epsilon = max(self._epsilon, _get_epsilon(output))

    def get_projections(self) -> dict[str, Projection]:
        projections = {}
        for component, results in self._results.items():
            # A result in bfloat16 can be off by a whole unit; a mean of such values, by less.
            min_step = max(MIN_STEP, self._epsilon, *(4 * _get_epsilon(x) for _, x in results))
            if component.endswith("gradient"):
                min_step = max(GRADIENT_STEP, 4 * self._epsilon)
            projections[component] = project_tensors(results, min_step=min_step)
        return projections

    def record_evaluation(self, prefix: str) -> None:
        problem, model = self._problem, self._model.eval()
        hooks: dict[str, Callable[[Any], Any]] = {
            "evaluation loss": lambda batch: problem.loss(model, *batch),
            "metrics": lambda batch: problem.metrics(model, *batch),
            "count_targets": lambda batch: problem.count_targets(*batch),
            "split metrics": lambda batch: problem.compute_split_metrics(model, [batch]),
        }
        for split, tensors in self._batches.items():
            for component, hook in hooks.items():
                seed_globals(1)
                with suppress(Exception):
                    batch = tuple(part[: len(part) // 2].clone() for part in tensors)
                    self._record(prefix + component, split, hook(batch))

    def record_training(self, prefix: str) -> None:
        problem, model = self._problem, self._model.train()
        tensors = self._batches["train"]
        indices = np.arange(len(tensors[0])).reshape(2, -1)
        batches = problem.draw_augmentations(indices, create_rng(0, "augmentation"))
        for step, index_batch in enumerate(batches):
            seed_globals(step)
            with suppress(Exception), torch.enable_grad():
                rows, *draws = torch.from_numpy(index_batch).to(tensors[0].device)
                batch: Any = problem.augment(*(part[rows] for part in tensors), *draws)
                loss = problem.loss(model, *([batch] if isinstance(batch, Tensor) else batch))
                self._record(prefix + TRAINING_LOSS, str(step), loss)
                if loss.isfinite():
                    self._record(
                        f"{prefix}training gradient", str(step), self._compute_flat_gradient(loss)
                    )

    def _compute_flat_gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient as one vector, since a single parameter's may be rounding error."""
        weights = [weight for weight in self._model.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(loss, weights, allow_unused=True)
        return torch.cat([part.to_dense().flatten() for part in gradients if part is not None])

    def _record(self, component: str, label: str, result: Any) -> None:
        if isinstance(result, Mapping):
            for name, value in result.items():
                self._record(f"{component} ({name})", label, value)
        else:
            self._results[component].append((label, torch.as_tensor(result).detach()))
