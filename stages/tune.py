"""Searches one optimizer's hyperparameters on each variant of an experiment."""

from stages import run_stage

from sgdlab.pipeline.executors import open_stage_executor
from sgdlab.pipeline.job_files import read_job
from sgdlab.pipeline.layout import RUNS
from sgdlab.utils.files import write_json


def main(experiment: str, optimizer: str) -> None:
    """Write the tuning record of `optimizer` on `experiment`."""
    job = read_job(RUNS.get_job_file("train", experiment, optimizer))
    with open_stage_executor() as executor:
        tuning = job.tune(executor) if job else None  # linreg has no job without coefficients
    write_json(RUNS.get_tuning_file(experiment, optimizer), tuning)


if __name__ == "__main__":
    run_stage(main)
