"""Selects the signature under which a user's problem or optimizer is planned."""

import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.core.tasks import Job
from sgdlab.data.prepared import Data
from sgdlab.execution.store import Store
from sgdlab.linreg.jobs import LinearJob
from sgdlab.optim.grids import Hyperparameters
from sgdlab.optim.spec import OptimizerSpec
from sgdlab.tuning.jobs import ProblemJob
from sgdlab.utils.digests import compute_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.signatures import PLANNER_TOLERANCE, Measurement, Signature, create_signature

JITTER_SEEDS = (1, 2)


def get_signature_key(spec: ProblemSpec | OptimizerSpec) -> str:
    """Return the store key of the signatures that have been seen for the class of `spec`."""
    return compute_digest(["signatures", spec.path, spec.code])


def find_signature_keys(jobs: Iterable[Job | None], store: Store) -> set[str]:
    """Return the keys in `store` that another machine needs to recognize the runs of `jobs`."""
    specs: list[ProblemSpec | OptimizerSpec] = []
    for job in jobs:
        if isinstance(job, LinearJob):
            specs.append(job.grid_search.optimizer)
        for variant in job.variants.values() if isinstance(job, ProblemJob) else ():
            specs += [variant.config.problem, variant.config.optimizer]
    return set(filter(store.get, set(map(get_signature_key, specs))))


def resolve_problem_signature(
    spec: ProblemSpec, data: Data, batch_sizes: list[int], store: Store
) -> Signature:
    """Return the signature of the problem `spec` on `data`, reusing a matching one in `store`.

    The variants' `batch_sizes` matter only if the loss fails at the default batch size.
    """
    from sgdlab.training.problem_signature import BATCH_SIZE, TRAINING_LOSS, measure_problem

    for batch_size in (BATCH_SIZE, min(batch_sizes)):
        measurement = measure_problem(spec, data, batch_size)
        if TRAINING_LOSS in measurement.projections:
            break
    measure = partial(measure_problem, spec, data, batch_size)
    return _resolve_signature(store, spec, {"batch_size": batch_size}, measurement, measure)


def resolve_optimizer_signature(
    spec: OptimizerSpec, example: Hyperparameters, store: Store
) -> Signature:
    """Return the signature of the optimizer `spec`, reusing a matching one in `store`.

    It is measured at the class's defaults, so that the grid does not matter, or else at `example`.
    """
    from sgdlab.optim.signature import LEARNING_RATES, measure_optimizer

    for hyperparameters in ({}, {name: value for name, value in example.items() if name != "lr"}):
        measurement = measure_optimizer(spec, hyperparameters)
        if f"steps at lr {LEARNING_RATES[0]}" in measurement.projections:
            break
    measure = partial(measure_optimizer, spec, hyperparameters)
    return _resolve_signature(store, spec, {"settings": hyperparameters}, measurement, measure)


def _resolve_signature(
    store: Store,
    spec: ProblemSpec | OptimizerSpec,
    arguments: dict[str, Any],
    measurement: Measurement,
    measure_with_jitter: Callable[[int], Measurement],
) -> Signature:
    """Return the first stored signature that `measurement` matches, or else store a new one."""
    entry = store.get(key := get_signature_key(spec))
    records = json.loads(entry["result"]) if entry else []
    for signature in map(Signature.model_validate, records):
        differences = signature.find_differences(measurement, PLANNER_TOLERANCE)
        if signature.arguments == arguments and not differences:
            return signature
    signature = create_signature(measurement, [*map(measure_with_jitter, JITTER_SEEDS)], arguments)
    with suppress(StudyError):  # in a read-only store; the next plan computes the same signature
        store.put(key, {"result": json.dumps([*records, signature.model_dump(mode="json")])})
    return signature
