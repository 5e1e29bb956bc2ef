"""An edit to sgdlab changes the cache keys of exactly the runs whose numbers it can change."""

import ast
import json
import os
import shutil
import subprocess
import sys

import pytest

from sgdlab.utils.code_digests import PACKAGE_DIRECTORY
from tests.helpers import get_default_params

# Prints the keys of each job's tasks, under three configurations.
SCRIPT = """
import json, sys
from sgdlab.execution.dry_run import DryRunExecutor
from sgdlab.execution.store import Store
from sgdlab.pipeline.plan import plan_study

class KeyRecorder(DryRunExecutor):
    def map(self, tasks, data=None):
        self.keys += [task.compute_cache_key("data") for task in tasks]
        return super().map(tasks, data)

params, keys = json.load(sys.stdin), {}
configurations = {"cpu": {"device": "cpu"}, "auto": {}, "plain": {"kernels": False}}
for label, changes in configurations.items():
    for name, plan in plan_study(params | changes).experiments.items():
        for part, jobs in (("fair", plan.jobs), ("replay", plan.replay_jobs)):
            recorder = KeyRecorder(Store.for_study())
            recorder.keys = keys.setdefault(f"{name} {part} {label}", [])
            recorder.visit(list(jobs.values()))
print(json.dumps(keys))
"""
PARAMS = get_default_params(
    {"optimizers": ["sgd"], "linreg.log2_kappa.to": 5}
    | {f"quick.{name}.tuning": {"trials": 3, "confirm": 0} for name in ("autoencoder", "resnet")}
)


def compute_keys(source_directory):
    process = subprocess.run(
        [sys.executable, "-c", SCRIPT],
        input=json.dumps(PARAMS),
        cwd=source_directory,
        env=os.environ | {"PYTHONPATH": str(source_directory)},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


@pytest.fixture(scope="module")
def original_keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("original")
    shutil.copytree(PACKAGE_DIRECTORY, directory / "sgdlab")
    keys = compute_keys(directory)
    assert len(keys) == 18
    assert all(keys.values())
    return keys


@pytest.fixture
def package(tmp_path):
    return shutil.copytree(PACKAGE_DIRECTORY, tmp_path / "sgdlab")


def append_code(file):
    file.write_text(file.read_text() + "\nEDITED = 1\n")


def edit_messages_and_estimates(file):
    """Change every message and every function that is excluded from keys. Return their count."""
    tree, edit_count = ast.parse(file.read_text()), 0
    for node in ast.walk(tree):
        call = getattr(node, "exc", None) if isinstance(node, ast.Raise) else None
        if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("print", "add_note")):
            call = node
        if isinstance(call, ast.Call) and call.args:
            call.args[0] = ast.parse('f"{len(__name__)} edits"', mode="eval").body
            edit_count += 1
        if isinstance(node, ast.FunctionDef) and node.name in ("get_metadata", "duration_estimate"):
            node.body.insert(0, ast.parse("edited = 1").body[0])
            edit_count += 1
    file.write_text(ast.unparse(tree))
    return edit_count


def test_messages_estimates_and_progress_code_change_no_key(package, original_keys):
    assert sum(map(edit_messages_and_estimates, package.rglob("*.py"))) > 200
    for directory in ("execution", "tuning", "results", "report", "api", "pipeline"):
        for file in (package / directory).glob("*.py"):
            append_code(file)
    for name in ("__init__.py", "utils/errors.py", "core/checkpoints.py", "data/download.py"):
        append_code(package / name)
    assert compute_keys(package.parent) == original_keys


@pytest.mark.parametrize(
    ("name", "experiments", "parts", "configurations"),
    [
        ("problems/autoencoder/kernels/blocks.py", "autoencoder", "fair replay", "cpu auto"),
        ("problems/resnet/kernels/winograd.py", "resnet", "fair replay", "cpu auto"),
        ("problems/resnet/kernels/gpu_kernels.py", "resnet", "fair replay", "auto"),
        ("kernels/updates.py", "autoencoder resnet", "fair replay", "cpu auto"),
        ("linreg/replay_kernel.py", "linreg", "replay", "cpu auto plain"),
        ("training/loop.py", "autoencoder resnet", "fair replay", "cpu auto plain"),
    ],
)
def test_numerical_code_changes_the_keys_of_the_runs_that_use_it(
    name, experiments, parts, configurations, package, original_keys
):
    append_code(package / name)
    keys = compute_keys(package.parent)
    expected_groups = {
        f"{experiment} {part} {configuration}"
        for experiment in experiments.split()
        for part in parts.split()
        for configuration in configurations.split()
    }
    assert {group for group in keys if keys[group] != original_keys[group]} == expected_groups
    assert all(set(keys[group]).isdisjoint(original_keys[group]) for group in expected_groups)
