"""Trains one optimizer once for each seed, with the hyperparameters that `tune` selected."""

from stages import run_stage

from sgdlab.pipeline.executors import open_stage_executor
from sgdlab.pipeline.job_files import read_job
from sgdlab.pipeline.layout import RUNS
from sgdlab.utils.files import read_json, write_json


def main(experiment: str, optimizer: str) -> None:
    """Write the run record of `optimizer` on `experiment`."""
    job = read_job(RUNS.get_job_file("train", experiment, optimizer))
    tuning = read_json(RUNS.get_tuning_file(experiment, optimizer))
    with open_stage_executor() as executor:
        record = job.train(executor, tuning) if job else None
    write_json(RUNS.get_record_file(experiment, optimizer), record)


if __name__ == "__main__":
    run_stage(main)
