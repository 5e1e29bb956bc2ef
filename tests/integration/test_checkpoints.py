"""Resuming a run within one process. test_faults.py kills real pipelines."""

import io

import pytest
import torch

from sgdlab.core.checkpoints import Checkpoint
from sgdlab.utils.errors import StudyError
from tests.helpers import HYPERPARAMETERS, create_image_data, create_small_run, train_run
from tests.training_support import InterruptingCheckpoint

PLATEAU = {"every": 1, "watch": "train_loss", "min_fall": 0.99, "rates": [3, 1], "momenta": [0.5]}
FOR_EACH_NETWORK = pytest.mark.parametrize("problem", ["autoencoder", "resnet"])


@FOR_EACH_NETWORK
@pytest.mark.parametrize("name", HYPERPARAMETERS)
@pytest.mark.parametrize("schedule", [PLATEAU, "cosine"], ids=["plateau", "cosine"])
@pytest.mark.parametrize("clip", [None, 9], ids=["compiled", "pytorch"])
def test_a_run_interrupted_after_every_epoch_ends_identically(
    problem, name, schedule, clip, tmp_path
):
    run = create_small_run(name, None, problem, 3, schedule=schedule, clip=clip)
    data = create_image_data(problem, 8)
    checkpoint = InterruptingCheckpoint(tmp_path / "progress")
    for epoch in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            run.execute(data, checkpoint)
        assert checkpoint.resume()[-1]["epoch"] == epoch
    assert run.execute(data, checkpoint) == train_run(run, data)
    assert len(checkpoint.elapsed_seconds) == 4
    assert checkpoint.elapsed_seconds == sorted(checkpoint.elapsed_seconds)


@FOR_EACH_NETWORK
@pytest.mark.parametrize(
    "corrupt", [lambda b: b[: len(b) // 2], lambda b: b[:2000] + b"xyz" + b[2003:], lambda b: b""]
)
def test_a_corrupt_checkpoint_is_discarded_with_a_message(problem, corrupt, tmp_path, capsys):
    run, data, path = (
        create_small_run(problem=problem),
        create_image_data(problem, 12),
        tmp_path / "progress",
    )
    expected = run.execute(data, Checkpoint(path))
    path.write_bytes(corrupt(path.read_bytes()))
    assert run.execute(data, Checkpoint(path)) == expected
    assert f"Discarding the corrupt file {path}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "failing_function", ["torch.load", "torch.nn.Module.load_state_dict", "zipfile.ZipFile.read"]
)
def test_an_intact_checkpoint_is_kept_after_a_failure_to_load_it(
    failing_function, tmp_path, monkeypatch
):
    def fail(*_, **__):
        raise MemoryError

    run, data, path = (
        create_small_run(kernels=False),
        create_image_data(train=12),
        tmp_path / "progress",
    )
    expected, content = run.execute(data, Checkpoint(path)), path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises((StudyError, MemoryError)):
        patch.setattr(failing_function, fail)
        run.execute(data, Checkpoint(path))
    assert path.read_bytes() == content
    assert run.execute(data, Checkpoint(path)) == expected


def test_loading_a_checkpoint_runs_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save(Payload(), state := io.BytesIO())
    checkpoint = Checkpoint(tmp_path / "progress")
    checkpoint.save([{"epoch": 0}], state.getvalue())
    with pytest.raises(StudyError, match=r"cannot resume from .*UnpicklingError"):
        create_small_run(epochs=1, kernels=False).execute(create_image_data(), checkpoint)
    assert not (tmp_path / "ran").exists()
