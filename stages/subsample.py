"""Draws an experiment's training, validation and test samples, and those of its replay."""

from stages import run_stage

from sgdlab.pipeline.data_files import write_data_files
from sgdlab.pipeline.job_files import read_jobs
from sgdlab.pipeline.layout import RUNS


def main(experiment: str) -> None:
    """Write the data of `experiment`."""
    data_jobs = read_jobs(RUNS.get_job_file("subsample", experiment))
    write_data_files(data_jobs, RUNS.get_data_directory(experiment))


if __name__ == "__main__":
    run_stage(main)
