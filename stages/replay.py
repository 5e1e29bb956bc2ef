"""Repeats Kumar and Varshney's runs of an experiment, with their protocol and hyperparameters."""

from stages import run_stage

from sgdlab.api.experiment import run_jobs
from sgdlab.pipeline.executors import open_stage_executor
from sgdlab.pipeline.job_files import read_jobs
from sgdlab.pipeline.layout import RUNS
from sgdlab.utils.files import write_json


def main(experiment: str) -> None:
    """Write the run records of the replay of `experiment`, by optimizer."""
    jobs = read_jobs(RUNS.get_job_file("replay", experiment))
    with open_stage_executor() as executor:
        records = run_jobs(jobs, executor)
    write_json(RUNS.get_replay_file(experiment), records)


if __name__ == "__main__":
    run_stage(main)
