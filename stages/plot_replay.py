"""Turns the replay's run records into results tables, and figures beside the authors' values."""

from pathlib import Path

from stages import run_stage

from sgdlab.pipeline.job_files import read_job
from sgdlab.pipeline.layout import RUNS
from sgdlab.pipeline.outputs import list_replayed_experiments, plot_replay
from sgdlab.utils.files import read_json, write_json


def main() -> None:
    """Write the files of the replay in results/, metrics/ and plots/."""
    metadata = read_job(RUNS.get_job_file("plot_replay"))
    records = {
        experiment: read_json(RUNS.get_replay_file(experiment))
        for experiment in list_replayed_experiments(metadata)
    }
    section = plot_replay(metadata, records, root=Path())
    write_json(RUNS.get_section_file("replay"), section)


if __name__ == "__main__":
    run_stage(main)
