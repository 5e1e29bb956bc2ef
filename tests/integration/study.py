"""A driver for studies on disk, and a small problem to add to them."""

import json
import os
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil

from sgdlab.execution.store import Store
from sgdlab.pipeline.params_file import dump_yaml, read_yaml
from tests.helpers import ROOT, apply_changes, wait_until

RELEASED_ARCHIVES = {"7d24c9a": "study.tar.xz", "d5658d6": "study-d5658d6.tar.xz"}
TABLE_PROBLEM_SOURCE = """
import numpy as np
from torch import nn
import sgdlab

class Table(sgdlab.Problem):
    def data(self, rng):
        rows = rng.permutation(np.loadtxt("data/table.csv"))
        parts = zip(("train", "validation", "test"), np.split(rows, [40, 50]))
        return {name: (part[:, :3], part[:, 3:]) for name, part in parts}

    def model(self, data):
        return nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.1), nn.Tanh(), nn.Linear(8, 1))

    def loss(self, model, x, y):
        return nn.functional.mse_loss(model(x), y)
"""


class Study:
    """Runs commands in the study `directory`, as a user would."""

    def __init__(self, directory):
        self.directory = directory
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("SGDLAB_", "DVC_"))}
        self.environment = inherited | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "DVC_SITE_CACHE_DIR": str(directory.parent / "dvc-site"),
            "SHELL": "/bin/sh",  # DVC's default, whatever shell the developer uses
            "PYTHONDONTWRITEBYTECODE": "",  # otherwise each stage would compile the package again
        }

    def __truediv__(self, name):
        return self.directory / name

    def copy(self, parent):
        """Return a copy of this study in the directory `parent`."""
        return Study(shutil.copytree(self.directory, parent / self.directory.name))

    def set_params(self, changes):
        """Apply `changes`, as `apply_changes` takes them, to params.yaml."""
        path = self / "params.yaml"
        path.write_text(dump_yaml(apply_changes(read_yaml(path), changes)))

    def start(self, *command, **options):
        """Start `command` with the Popen arguments `options`, and return its process."""
        return subprocess.Popen(command, cwd=self.directory, env=self.environment, **options)

    def run(self, *command, expect_failure=False):
        """Run `command`, check its exit status, and return its standard output and error."""
        # Not a pipe, which DVC's queue workers would hold open after the command has ended.
        with tempfile.TemporaryFile("w+") as log:
            process = self.start(*command, stdout=log, stderr=subprocess.STDOUT)
            process.wait(900)
            log.seek(0)
            output = log.read()
        assert bool(process.returncode) == expect_failure, output
        return output

    def repro(self, *arguments):
        """Run `dvc repro` with `arguments`, and return the names of the stages that ran."""
        return list_executed_stages(self.run("dvc", "repro", *arguments))

    def list_stored_tasks(self):
        """Return the modification time of each entry of the store, by cache key."""
        files = (self / ".store/finished").glob("*.zip")
        return {file.stem: file.stat().st_mtime_ns for file in files}

    def collect_new_runs(self, *command):
        """Run `command`, by default `dvc repro`, and return the results that it computed."""
        initial_tasks = self.list_stored_tasks().items()
        self.run(*command or ("dvc", "repro"))
        store, new_tasks = Store(self / ".store"), self.list_stored_tasks().items() - initial_tasks
        results = [store.get(key)["result"] for key, _ in new_tasks]
        return [result for result in results if not isinstance(result, str)]  # no data checksums

    def append(self, name, text="\n# edited\n"):
        """Append `text` to the file `name`."""
        with (self / name).open("a") as file:
            file.write(text)

    def commit(self):
        """Commit all changes."""
        self.run("git", "add", "--all")
        self.run("git", "commit", "--message", "Test")

    def read_json(self, name):
        """Return the content of the JSON file `name`."""
        return json.loads((self / name).read_text())

    def read_files(self, *directories):
        """Return the bytes of each file under `directories`, by relative path."""
        return {
            file.relative_to(self.directory): file.read_bytes()
            for directory in directories
            for file in (self / directory).rglob("*")
            if file.is_file() and file.suffix != ".partial"
        }

    def list_processes(self):
        """Return the running processes whose working directory is this study."""
        return [
            process
            for process in psutil.process_iter(["cwd", "status"])
            if process.info["cwd"] == str(self.directory) and process.info["status"] != "zombie"
        ]

    def kill_processes(self):
        """Kill `list_processes()`, and wait until they have ended."""
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: not self.list_processes())


def list_executed_stages(output):
    """Return the names of the stages that ran, given the `output` of a DVC command."""
    return set(re.findall(r"Running stage '(.*?)'", output))


def extract_released_study(commit, parent):
    """Return a study that the code of `commit` created, extracted into the directory `parent`."""
    directory = parent / "study"
    with tarfile.open(ROOT / "tests" / "released" / RELEASED_ARCHIVES[commit]) as archive:
        archive.extractall(directory if commit == "7d24c9a" else parent, filter="data")
    return Study(directory)


def write_table_rows(study, seed):
    """Write the input file of `TABLE_PROBLEM_SOURCE`, with rows drawn from `seed`."""
    x = np.random.default_rng(seed).normal(size=(60, 3))
    np.savetxt(study / "data/table.csv", np.column_stack([x, x.sum(1)]))


def add_table_problem(study, **changes):
    """Add the experiment `table` to `study`, with `changes` to its entry.

    An existing own_problems/table.py is kept.
    """
    if not (module := study / "own_problems/table.py").exists():
        module.write_text(TABLE_PROBLEM_SOURCE)
    write_table_rows(study, seed=0)
    entry = {
        "class": "own_problems.table.Table",
        "files": ["data/table.csv"],
        "variants": {"small": {"batch_size": 8}},
        "epochs": 3,
        "seeds": 2,
        "tuning": {"trials": 3, "confirm": 0},
    }
    experiments = [*read_yaml(study / "params.yaml")["experiments"], "table"]
    study.set_params({"problems.table": entry | changes, "experiments": experiments})
