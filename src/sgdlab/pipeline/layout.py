"""The paths of a study's intermediate files and outputs. `dvc.yaml` declares the same paths."""

from dataclasses import dataclass
from pathlib import Path

# Relative to the study's root, or to the directory of `sgdlab run --out`.
OUTPUT_DIRECTORIES = ("results", "metrics", "plots", "report")
# DVC warns of an empty directory, and git does not track one.
KEEP_FILE = ".gitkeep"


@dataclass(frozen=True)
class RunsDirectory:
    """The directory `path`, in which the stages exchange their intermediate files."""

    path: Path

    @property
    def jobs_directory(self) -> Path:
        """The directory of all job files."""
        return self.path / "jobs"

    @property
    def data_directory(self) -> Path:
        """The directory of all subsampled data, from which an executor opens it."""
        return self.path / "data"

    def get_job_file(self, stage: str, *names: str) -> Path:
        """Return the job file of `stage`, for the experiment and the optimizer in `names`."""
        return self.jobs_directory / f"{'/'.join([stage, *names])}.json"

    def get_data_directory(self, experiment: str) -> Path:
        """Return the directory of the subsampled data of `experiment`."""
        return self.data_directory / experiment

    def get_tuning_file(self, experiment: str, optimizer: str) -> Path:
        """Return the file of the tuning record of `optimizer` on `experiment`."""
        return self.path / "tuning" / experiment / f"{optimizer}.json"

    def get_record_file(self, experiment: str, optimizer: str) -> Path:
        """Return the file of the run record of `optimizer` on `experiment`."""
        return self.path / "train" / experiment / f"{optimizer}.json"

    def get_replay_file(self, experiment: str) -> Path:
        """Return the file of all optimizers' run records in the replay of `experiment`."""
        return self.path / "replay" / f"{experiment}.json"

    def get_section_file(self, name: str) -> Path:
        """Return the file that lists the tables and figures of the report's section `name`."""
        return self.path / "sections" / f"{name}.json"


RUNS = RunsDirectory(Path("runs"))
