"""The tuner's trials as training runs on the autoencoder."""

from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.store import Store
from sgdlab.tuning.jobs import VariantJob
from sgdlab.tuning.tuner import SearchConfig
from tests.helpers import create_image_data, create_small_run, save_data, train_run


def test_a_pruned_trial_stops_after_a_third_of_its_epochs_with_the_same_curve():
    run = create_small_run("sgd", problem="autoencoder", epochs=9, replicate=None)
    data = create_image_data("autoencoder")
    complete = train_run(run, data)
    losses = [row["step_loss"] for row in complete["curve"][1:]]
    assert train_run(run.model_copy(update={"prune_above": losses[1]}), data) == complete
    pruned = train_run(run.model_copy(update={"prune_above": min(losses) / 2}), data)
    assert (pruned["dropped"], pruned["diverged"]) == (True, False)
    assert pruned["curve"] == complete["curve"][:4]


def test_trials_never_evaluate_the_test_split_or_use_a_final_seed(tmp_path):
    data = create_image_data("autoencoder")
    save_data(data, tmp_path)
    grid = {"lr": [0.01, 0.03, 0.1]}
    job = VariantJob(
        data="data",
        data_job_digest="digest",
        config=create_small_run("sgd", problem="autoencoder").config,
        search=SearchConfig(grid=grid, trials=4, trial_epochs=1, refine=1, confirm=1, epochs=3),
        score="train_loss",
        epoch_seconds=1,
        epochs=3,
        seeds=2,
    )
    with CachingExecutor(store := Store(tmp_path / "store"), tmp_path) as executor:
        record = job.compute(executor)
    trials = record["tuning"]["trials"]
    trial_curves = [store.get(trial["key"])["result"]["curve"] for trial in trials]
    assert [trial["steps"] for trial in trials][-4:] == [8, 24, 24, 24]
    assert not any("test_loss" in row for curve in trial_curves for row in curve)
    final_rows = [run["curve"][-1] for run in record["runs"]]
    for replicate, row in enumerate(final_rows):
        run = create_small_run("sgd", record["tuning"]["chosen"], "autoencoder", 3, replicate)
        assert row["test_loss"] == train_run(run, data)["curve"][-1]["test_loss"]
    full_length_rows = [*(curve[-1] for curve in trial_curves[-3:]), *final_rows]
    assert len({row["train_loss"] for row in full_length_rows}) == 5
