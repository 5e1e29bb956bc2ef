"""`sgdlab status`: counts the finished and the pending runs, and estimates the remaining time."""

from collections.abc import Sequence

from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.executor import get_worker_count
from sgdlab.execution.progress import format_duration
from sgdlab.execution.store import Store
from sgdlab.pipeline.planning import load_study, select_computations


def print_status(experiments: Sequence[str], overrides: Sequence[str]) -> None:
    """Print a row for each of `experiments`, or for all, with the `-S` arguments `overrides`."""
    plan, store = load_study(overrides).plan, Store.for_study()
    dry_runs = {
        name: DryRunExecutor(store).visit(jobs)
        for name, jobs in select_computations(plan, experiments).items()
    }
    # Planning cannot record its measurements in a read-only store.
    recorded_kinds = store.get_duration_ratios()
    measurements = [m for m in plan.timings if m.estimate.kind not in recorded_kinds]
    measurements += [part for dry_run in dry_runs.values() for part in dry_run.partial_progress]
    ratios, workers = store.get_duration_ratios(measurements), get_worker_count()

    print(f"{'runs':14}{'finished':>10}{'to compute':>12}{'about':>10}")
    for name, dry_run in dry_runs.items():
        finished, pending = dry_run.finished.task_count, dry_run.pending.task_count
        seconds = dry_run.estimate_remaining_seconds(ratios)
        remaining = format_duration(seconds / min(workers, pending)) if pending else ""
        if finished or pending:
            print(f"{name:14}{finished:10}{pending:12}{remaining:>10}".rstrip())
    if not (pending := sum(dry_run.pending.task_count for dry_run in dry_runs.values())):
        print("Nothing is left to compute. `dvc repro` builds the results from the finished runs.")
        return
    seconds = sum(dry_run.estimate_remaining_seconds(ratios) for dry_run in dry_runs.values())
    workers = min(workers, pending)
    print(f"{pending} to compute: about {format_duration(seconds / workers)}, {workers} at a time.")
    if any(
        estimate and kind not in ratios
        for dry_run in dry_runs.values()
        for kind, estimate in dry_run.pending.seconds_by_kind.items()
    ):
        print("Some kinds of run have not been timed on this machine, so that is a rough estimate.")
