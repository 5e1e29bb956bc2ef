"""Validates params.yaml, and writes the job file of every other stage."""

from pathlib import Path

from stages import run_stage

from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import list_files

DEPENDENCIES = ("params.yaml", "own_optimizers", "own_problems", "src/sgdlab", "stages")


def _read_modification_times() -> set[tuple[Path, int]]:
    return {(f, f.stat().st_mtime_ns) for name in DEPENDENCIES for f in list_files(Path(name))}


def main() -> None:
    """Plan the study, and fail if a dependency is edited meanwhile."""
    # DVC hashes a stage's dependencies after it has run, and would record such an edit as planned.
    initial_times = _read_modification_times()
    from sgdlab.pipeline.planning import plan_pipeline  # reads the code, so it comes second

    plan_pipeline()
    for file, _ in sorted(initial_times - _read_modification_times()):
        raise StudyError(f"{file} has changed while the study was planned; run it again")


if __name__ == "__main__":
    run_stage(main)
