"""Builds the report from the results tables and the figures of all experiments."""

from pathlib import Path

from stages import run_stage

from sgdlab.pipeline.job_files import read_job
from sgdlab.pipeline.layout import RUNS
from sgdlab.pipeline.outputs import write_study_report


def main() -> None:
    """Write report/, and print the headline results."""
    job = read_job(RUNS.get_job_file("report"))
    write_study_report(job, RUNS, root=Path())


if __name__ == "__main__":
    run_stage(main)
