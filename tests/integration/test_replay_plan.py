"""The replay's plan with a user's optimizer, whose validation runs training steps."""

from tests.helpers import plan_jobs


def test_a_users_class_is_replayed_only_under_its_own_name_and_with_hyperparameters():
    qhm = {"class": "own_optimizers.qhm.QHM", "grids": {"default": {"lr": 0.1}}}
    changes = {"profile": "paper", "problems": {}, "experiments": ["linreg", "resnet"]}
    changes |= {"optimizers": ["sgd", "qhm"], "methods.qhm": qhm, "methods.sgd": qhm}
    jobs = plan_jobs(changes | {"replay.resnet.settings.decay8.qhm": {"lr": 0.1}})
    assert [name for name in jobs if name.startswith("replay/")] == ["replay/resnet/qhm"]
    assert jobs["metadata/replay"]["departures"]["resnet"] == {
        "decay8": {"qhm": ["not run by the authors"]}
    }
    assert jobs["replay/resnet/qhm"]["variants"]["decay8"]["config"]["statistics_images"]
