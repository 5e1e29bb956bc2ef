"""Turns an experiment's run records into results tables, metrics and figures."""

from pathlib import Path

from stages import run_stage

from sgdlab.pipeline.job_files import read_job
from sgdlab.pipeline.layout import RUNS
from sgdlab.pipeline.outputs import plot_experiment
from sgdlab.utils.files import read_json, write_json


def main(experiment: str) -> None:
    """Write the files of `experiment` in results/, metrics/ and plots/."""
    metadata = read_job(RUNS.get_job_file("plot", experiment))
    records = {
        optimizer: read_json(RUNS.get_record_file(experiment, optimizer))
        for optimizer in metadata.optimizers
    }
    section = plot_experiment(metadata, records, root=Path())
    write_json(RUNS.get_section_file(experiment), section)


if __name__ == "__main__":
    run_stage(main)
