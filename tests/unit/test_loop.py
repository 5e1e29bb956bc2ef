"""The training loop's step counting, with a trainer that only records its calls."""

import json
import math
from contextlib import suppress
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgdlab.core.checkpoints import Checkpoint
from sgdlab.data.prepared import Data
from sgdlab.training.loop import STEP_LOSS, LoopConfig, run_training_loop
from sgdlab.utils.code_digests import PACKAGE_DIRECTORY, find_code_files
from tests.helpers import create_small_run, get_epoch_batches
from tests.training_support import InterruptingCheckpoint

# With batches of 4, an epoch has 5 full batches and a partial one.
DATA = Data({name: (np.zeros(22),) for name in ("train", "validation", "test")})


class RecordingTrainer:
    """Records (step, batch, learning rate) for each step. A step's loss is `get_loss(step)`."""

    def __init__(self, get_loss=float):
        self.steps, self.evaluations, self._get_loss = [], [], get_loss

    def train(self, batches, first_step, rates):
        steps = range(first_step, first_step + len(batches))
        self.steps += map(list, zip(steps, batches.tolist(), rates, strict=True))
        return sum(map(self._get_loss, steps)) / len(steps)

    def evaluate(self, splits):
        self.evaluations.append((len(self.steps), splits))
        return {f"{split}_loss": 1.0 for split in splits}

    def dump(self):
        return json.dumps(self.steps).encode()

    def restore(self, state):
        self.steps = json.loads(state)


def create_linear_run(last_batch="drop"):
    return create_small_run(
        problem="tests.cases.Regression", schedule="linear", last_batch=last_batch
    )


def run_loop(trainer, *arguments, last_batch="drop", checkpoint=None, **options):
    run, loop = create_linear_run(last_batch), LoopConfig({"lr": 1}, *arguments, **options)
    problem = run.build_problem(DATA)
    return run_training_loop(loop, run.config, problem, DATA, trainer, checkpoint or Checkpoint())


@given(
    total_steps=st.integers(1, 20),
    interval=st.integers(1, 14),
    last_batch=st.sampled_from(["drop", "keep"]),
)
def test_the_evaluation_interval_changes_no_step(total_steps, interval, last_batch):
    trainer, run = RecordingTrainer(), create_linear_run(last_batch)
    curve, diverged, pruned = run_loop(trainer, total_steps, interval, last_batch=last_batch)
    blocks = [block for epoch in range(1, 5) for block in get_epoch_batches(run, DATA, epoch)]
    batches = [batch for block in blocks for batch in block.tolist()]
    assert trainer.steps == [[s, batches[s], 1 - s / total_steps] for s in range(total_steps)]
    evaluated_steps = [*range(0, total_steps, interval), total_steps]
    assert [row["steps"] for row in curve] == [s for s, _ in trainer.evaluations] == evaluated_steps
    expected_losses = [(start + stop - 1) / 2 for start, stop in pairwise(evaluated_steps)]
    assert [row["train_loss"] for row in curve[1:]] == pytest.approx(expected_losses)
    assert not (diverged or pruned)


@pytest.mark.parametrize("interval", [4, 6, 7])
def test_a_run_resumes_in_the_middle_of_an_epoch(interval, tmp_path):
    reference, result = RecordingTrainer(), None
    expected = run_loop(reference, 17, interval, last_batch="keep")
    for _ in range(math.ceil(17 / interval)):
        trainer, checkpoint = RecordingTrainer(), InterruptingCheckpoint(tmp_path / "progress")
        assert result is None
        with suppress(KeyboardInterrupt):
            result = run_loop(trainer, 17, interval, last_batch="keep", checkpoint=checkpoint)
    assert (result, trainer.steps) == (expected, reference.steps)


@pytest.mark.parametrize(
    ("total_steps", "prune_above", "last_step"),
    [(45, -1, 15), (15, -1, 10), (45, 20, 25), (45, 40, 45), (10, -1, 10), (45, None, 45)],
)
def test_a_trial_is_pruned_after_a_third_of_its_steps(total_steps, prune_above, last_step):
    result = run_loop(RecordingTrainer(), total_steps, 5, is_trial=True, prune_above=prune_above)
    assert (result.curve[-1]["steps"], result.curve[-1][STEP_LOSS]) == (last_step, last_step - 3)
    assert (result.pruned, result.diverged) == (last_step < total_steps, False)


def test_a_trial_evaluates_only_the_validation_split_at_its_start_and_end():
    run_loop(trainer := RecordingTrainer(), 15, 5, is_trial=True)
    assert trainer.evaluations == [(0, ["validation"]), (15, ["validation"])]


def test_a_diverged_run_ends_with_its_last_finite_row():
    result = run_loop(RecordingTrainer(lambda step: math.nan if step == 12 else 1), 20, 5)
    assert result.diverged
    assert [row["steps"] for row in result.curve] == [0, 5, 10]


@pytest.mark.parametrize("kernels", [True, False])
def test_a_runs_cache_key_covers_only_the_trainer_that_it_uses(kernels):
    run = create_small_run(problem="autoencoder", kernels=kernels)
    files = find_code_files(*run.get_code_modules())
    names = {file.stem for file in files if file.parent == PACKAGE_DIRECTORY / "training"}
    assert {"run", "loop"} <= names
    assert ("torch_trainer" in names) == ("evaluation" in names) == (not kernels)
    assert not names & {"checks", "problem_probe", "problem_signature", "user_errors"}
