"""Runs the named groups of benchmarks, or all, and updates results.json."""

import argparse
import os
import platform
import statistics
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks import (
    accsgd,
    autoencoder,
    harness,
    linreg,
    pipeline,
    resnet,
    scale,
    tuning,
    utilization,
)
from sgdlab.utils.device import get_gpu_unavailable_reason
from sgdlab.utils.files import read_json, write_json

RESULTS_FILE = Path(__file__).with_name("results.json")


def _measure_autoencoder() -> Iterator[dict[str, Any]]:
    results = list(harness.measure_cases(autoencoder.create_cases()))
    yield from results
    for batch_size, target in autoencoder.TARGETS.items():
        prefix = f"autoencoder, batch {batch_size}, "
        ratios = [result["ratio"] for result in results if result["name"].startswith(prefix)]
        yield {
            "name": prefix + "geometric mean",
            "baseline": "the fastest for each optimizer",
            "ratio": round(statistics.geometric_mean(ratios), 2),
            "target": target,
        }


def _measure_in_separate_processes(cases: Iterable[harness.Case]) -> Iterator[dict[str, Any]]:
    """Measure each of `cases` in new processes, so that its peak memory excludes the others."""
    return (row for case in cases for row in harness.measure_cases([case]))


def _measure_with_avx2() -> Iterator[dict[str, Any]]:
    with patch.dict(os.environ, resnet.AVX2_ENVIRONMENT):
        yield from harness.measure_cases(resnet.create_avx2_cases())


GROUPS: dict[str, Callable[[], Iterable[dict[str, Any]]]] = {
    "linreg": lambda: harness.measure_cases(linreg.create_cases()),
    "autoencoder": _measure_autoencoder,
    "sizes": lambda: harness.measure_cases(autoencoder.create_size_cases()),
    "resnet": lambda: _measure_in_separate_processes(resnet.create_cases()),
    "resnet_tuned": lambda: _measure_in_separate_processes(resnet.create_tuned_cases()),
    "resnet_sizes": lambda: harness.measure_cases(resnet.create_size_cases()),
    "avx2": _measure_with_avx2,
    "gpu": lambda: harness.measure_cases(resnet.create_gpu_cases()),
    "accsgd": lambda: harness.measure_cases(accsgd.create_cases()),
    "tuner": tuning.measure_quality,
    "optuna": lambda: harness.measure_cases(tuning.create_cases()),
    "scale": lambda: _measure_in_separate_processes(scale.create_cases()),
    "pipeline": pipeline.compare_with_first_release,
    "own_problem": pipeline.compare_with_plain_script,
    "busy": utilization.measure_utilization,
}


def main() -> None:
    """Run the groups that the command line names."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"any of {', '.join(GROUPS)}")
    unavailable_by_group = {
        "gpu": get_gpu_unavailable_reason(),
        "avx2": platform.machine() != "x86_64",
    }
    available_groups = [group for group in GROUPS if not unavailable_by_group.get(group)]
    selected_groups = parser.parse_args().groups or available_groups
    if unknown_groups := set(selected_groups) - set(available_groups):
        allowed = ", ".join(available_groups)
        parser.error(f"cannot run the group {min(unknown_groups)}; allowed here: {allowed}")
    os.environ["TQDM_DISABLE"] = "1"
    results = read_json(RESULTS_FILE) if RESULTS_FILE.exists() else []
    for group in selected_groups:
        results = [result for result in results if result["group"] != group]
        for result in GROUPS[group]():
            miss_marker = "  MISSED" if result["ratio"] < result["target"] else ""
            print(
                f"{result['name']:66} {result['ratio']:9.3f}× (target {result['target']:g}) "
                f"{result['baseline']}{miss_marker}",
                flush=True,
            )
            results.append({**result, "group": group})
            # Written after every row, so that an interrupted run keeps what it has measured.
            write_json(
                RESULTS_FILE, sorted(results, key=lambda row: list(GROUPS).index(row["group"]))
            )


if __name__ == "__main__":
    main()
