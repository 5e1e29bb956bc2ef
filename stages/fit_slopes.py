"""Fits the slope of log(1/rate) on log κ for each optimizer on linear regression, and plots it."""

from pathlib import Path

from stages import run_stage

from sgdlab.pipeline.job_files import read_job
from sgdlab.pipeline.layout import RUNS
from sgdlab.pipeline.outputs import fit_slopes
from sgdlab.utils.files import write_json


def main() -> None:
    """Write metrics/linear/ and plots/linear/ from the tables in results/linreg/."""
    metadata = read_job(RUNS.get_job_file("fit_slopes"))  # None if linreg is not in `experiments`
    section = fit_slopes(metadata, root=Path())
    write_json(RUNS.get_section_file("linear"), section)


if __name__ == "__main__":
    run_stage(main)
