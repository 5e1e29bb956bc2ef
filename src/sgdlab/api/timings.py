"""Measures and stores step times, from which the first time estimates are made."""

import os
from collections.abc import Iterable, Iterator

from sgdlab.api.subsampling import create_synthetic_data
from sgdlab.core.tasks import Computation, DurationEstimate, MeasuredDuration
from sgdlab.execution.store import Store
from sgdlab.optim.grids import expand_grid
from sgdlab.training.run import get_duration_kind
from sgdlab.training.user_errors import report_user_errors
from sgdlab.tuning.jobs import ProblemJob, VariantJob


def record_timings(timings: Iterable[MeasuredDuration], store: Store) -> None:
    """Add those of `timings` to `store` for whose kind of run it has no measurement."""
    known_kinds = store.get_duration_ratios()
    for estimate, seconds in timings:
        if estimate.kind not in known_kinds:
            store.record_duration(estimate, seconds)


def measure_missing_timings(
    jobs: Iterable[Computation], store: Store
) -> Iterator[MeasuredDuration]:
    """Time a step of each user's optimizer on a built-in problem in `jobs`, unless `store` has it.

    The estimates of a built-in problem assume a cheap update.
    """
    if os.environ.get("SGDLAB_DASK"):  # the workers' hardware is not this machine's
        return
    known_kinds = set(store.get_duration_ratios())
    for job in jobs:
        for variant in job.variants.values() if isinstance(job, ProblemJob) else ():
            config = variant.config
            is_unmeasured = config.optimizer.path and not (
                config.problem.signature or config.compiled
            )
            if is_unmeasured and (kind := get_duration_kind(config)) not in known_kinds:
                known_kinds.add(kind)
                yield _measure_step_timing(variant)


def _measure_step_timing(job: VariantJob) -> MeasuredDuration:
    """Return one step's share of an epoch, with the measured step replacing the estimated one."""
    from sgdlab.training.problem_probe import measure_step_seconds

    config = job.config
    metadata = config.problem.build().get_metadata()
    assert metadata
    data = create_synthetic_data(config.problem, config.batch_size)
    problem_name = job.data.partition("/")[0]
    subject = f"{problem_name} with {config.optimizer.name} at batch_size {config.batch_size}"
    with report_user_errors(subject):
        measured_seconds = measure_step_seconds(config, expand_grid(job.search.grid)[0], data)
    estimated_seconds = job.epoch_seconds / config.count_steps_per_epoch(metadata.sizes["train"])
    training_seconds = metadata.step_seconds + config.batch_size * metadata.sample_seconds
    evaluation_seconds = max(0, estimated_seconds - training_seconds)
    estimate = DurationEstimate(get_duration_kind(config), estimated_seconds)
    return MeasuredDuration(estimate, measured_seconds + evaluation_seconds)
