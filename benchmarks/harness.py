"""Times sgdlab's implementation and its baselines alternately, on the same cores."""

import resource
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import active_children, get_context
from typing import Any, NamedTuple

from sgdlab.execution.process_pool import shut_down_idle_workers

# Initializes and warms up a contender, and returns the callable to time.
PrepareFunction = Callable[[], Callable[[], Any]]


class Case(NamedTuple):
    """One comparison of `ours` with the fastest of `baselines`, over several `rounds`."""

    name: str
    ours: PrepareFunction
    baselines: dict[str, PrepareFunction]  # the fastest of these is the baseline
    target: float  # the least acceptable ratio of the baseline's time to ours
    unit_count: float  # processed by one call
    unit: str
    rounds: int = 5
    # Further configurations of ours and their targets, by row name. They share the same rounds.
    variants: dict[str, tuple[PrepareFunction, float]] = {}


class MeasuredSeconds(float):
    """A duration that the timed callable has measured or extrapolated itself."""


_prepared: dict[str, Callable[[], Any]] = {}


def _prepare_contenders(contenders: dict[str, PrepareFunction]) -> None:
    _prepared.clear()
    _prepared.update({name: prepare() for name, prepare in contenders.items()})


def _time_contender(name: str) -> float:
    start = time.perf_counter()
    result = _prepared[name]()
    return float(result) if isinstance(result, MeasuredSeconds) else time.perf_counter() - start


def _get_peak_megabytes() -> int:
    """Stop all child processes, and return the largest peak memory among them and this one."""
    # RUSAGE_CHILDREN covers only children that have exited.
    shut_down_idle_workers()
    _prepared.clear()  # garbage collection shuts down a contender's own process pools
    for child in active_children():
        child.join(60)
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    units_per_megabyte = 2**20 if sys.platform == "darwin" else 2**10
    return max(usage.ru_maxrss for usage in usages) // units_per_megabyte


def measure_cases(cases: Iterable[Case]) -> Iterator[dict[str, Any]]:
    """Yield a result row for each of `cases`, and for each of its variants.

    Ours and the baselines each have one process, whose peak memory covers the cases so far.
    """
    spawn = get_context("spawn")
    with (
        ProcessPoolExecutor(1, spawn) as our_process,
        ProcessPoolExecutor(1, spawn) as baseline_process,
    ):
        for case in cases:
            our_contenders = {case.name: (case.ours, case.target)} | case.variants
            prepare_functions = {name: prepare for name, (prepare, _) in our_contenders.items()}
            our_process.submit(_prepare_contenders, prepare_functions).result()
            baseline_process.submit(_prepare_contenders, case.baselines).result()
            processes = dict.fromkeys(our_contenders, our_process)
            processes |= dict.fromkeys(case.baselines, baseline_process)
            durations: dict[str, list[float]] = {name: [] for name in processes}
            for _ in range(case.rounds):
                for name, process in processes.items():
                    durations[name].append(process.submit(_time_contender, name).result())
            medians = {name: statistics.median(values) for name, values in durations.items()}
            fastest_baseline = min(case.baselines, key=medians.__getitem__)
            speeds = {name: float(f"{case.unit_count / t:.4g}") for name, t in medians.items()}
            peaks = {
                "ours": our_process.submit(_get_peak_megabytes).result(),
                "baselines": baseline_process.submit(_get_peak_megabytes).result(),
            }
            for name, (_, target) in our_contenders.items():
                ratios = [
                    baseline_seconds / our_seconds
                    for baseline_seconds, our_seconds in zip(
                        durations[fastest_baseline], durations[name], strict=True
                    )
                ]
                yield {
                    "name": name,
                    "baseline": fastest_baseline,
                    "ratio": round(medians[fastest_baseline] / medians[name], 2),
                    "target": target,
                    "ratio_range": [round(min(ratios), 2), round(max(ratios), 2)],
                    "unit": f"{case.unit}/s",
                    "speed": {"ours": speeds[name]} | {b: speeds[b] for b in case.baselines},
                    "peak_megabytes": peaks,
                }
