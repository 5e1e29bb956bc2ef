"""A first `dvc repro`, timed as a subprocess, with no kernel compiled and no run stored."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgdlab.pipeline.params_file import dump_yaml, read_yaml
from sgdlab.pipeline.scaffold import create_study
from sgdlab.pipeline.upgrade import upgrade_study

ROOT = Path(__file__).parents[1]
FIRST_RELEASE = "7d24c9a"


def time_module(study: Path, module: str, *arguments: str) -> float:
    """Return the seconds of `python -m module arguments` in `study`, with an empty kernel cache."""
    with tempfile.TemporaryDirectory() as cache_directory:
        overrides = {"NUMBA_CACHE_DIR": cache_directory, "PYTHONDONTWRITEBYTECODE": ""}
        command, environment = [sys.executable, "-m", module, *arguments], os.environ | overrides
        start = time.perf_counter()
        subprocess.run(command, cwd=study, env=environment, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start


def _create_row(
    name: str, our_seconds: float, baseline: str, baseline_seconds: float, target: float
) -> dict[str, Any]:
    return {
        "name": name,
        "baseline": baseline,
        "ratio": round(baseline_seconds / our_seconds, 2),
        "target": target,
        "seconds": {"ours": round(our_seconds), baseline: round(baseline_seconds)},
    }


def compare_with_first_release() -> Iterator[dict[str, Any]]:
    """Yield the row for the first release's parameters, under its code and under ours."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        old, new = Path(temporary_directory, "old"), Path(temporary_directory, "new")
        subprocess.run(["git", "clone", "--quiet", ROOT, old], check=True)
        subprocess.run(["git", "checkout", "--quiet", FIRST_RELEASE], cwd=old, check=True)
        create_study(new)
        (new / "params.yaml").write_bytes((old / "params.yaml").read_bytes())
        list(upgrade_study(new))
        our_seconds, baseline_seconds = (
            time_module(study, "dvc", "repro", "--quiet") for study in (new, old)
        )
    yield _create_row(
        "dvc repro of release 0.1.0's params.yaml",
        our_seconds,
        "release 0.1.0",
        baseline_seconds,
        target=2,
    )


def compare_with_plain_script() -> Iterator[dict[str, Any]]:
    """Yield the row for the text example, against a script that repeats its runs."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        create_study(study := Path(temporary_directory))
        params = read_yaml(study / "params.yaml") | {"experiments": ["text"]}
        (study / "params.yaml").write_text(dump_yaml(params))
        our_seconds = time_module(study, "dvc", "repro", "--quiet")
        script = Path(__file__).with_name("plain_script.py")
        (study / script.name).write_bytes(script.read_bytes())
        baseline_seconds = time_module(study, script.stem)
    yield _create_row(
        "dvc repro of the text example", our_seconds, "a plain script", baseline_seconds, target=1
    )
