"""`sgdlab switches` goes from the autoencoder's replay to its fair study."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

from sgdlab.pipeline.params_file import apply_override
from sgdlab.pipeline.plan import plan_study
from sgdlab.reproduction.switches import SWITCHES, TUNED, build_switch_tables
from tests.helpers import find_changed_keys, get_default_params
from tests.results_support import AUTOENCODER_LEVELS, create_network_results


def test_each_switch_changes_one_setting_and_only_the_tuning_remains():
    changes = {"experiments": ["autoencoder"], "optimizers": ["adam"], "profile": "laptop"}
    params, settings = get_default_params(changes), []
    for switch in SWITCHES:
        for override in switch.overrides:
            apply_override(params, override)
        experiment = plan_study(params).experiments["autoencoder"]
        config = experiment.replay_jobs["adam"].variants["batch8"].config
        settings.append(config.model_dump(exclude={"problem"}) | config.problem.args)
    assert [find_changed_keys(*pair) for pair in pairwise(settings)] == [
        *({"measure"}, {"subset", "last_batch"}, {"shuffle"}, {"initial"}, {"schedule"})
    ]
    assert config == experiment.jobs["adam"].variants["batch8"].config


def test_the_table_shows_which_switch_changes_a_verdict():
    adam_wins = AUTOENCODER_LEVELS | {"batch1": [3, 3.1, 3.1, 2, 1]}
    verdicts, losses = build_switch_tables(
        {
            "before": create_network_results(AUTOENCODER_LEVELS),
            "after": create_network_results(adam_wins),
        }
    )
    frame = verdicts.frame.set_index("switch")
    assert set(frame.loc["before"]) == {"supported"}
    assert list(frame.columns[frame.loc["after"] == "contradicted"]) == ["3a", "3b"]
    assert losses.frame.adam.iloc[1] == pytest.approx(np.sqrt([1, 11, 21]).mean(), rel=1e-3)


def test_the_first_and_last_rows_are_the_studys_runs(study):
    assert (
        len(study.collect_new_runs("sgdlab", "switches", "out")) == 5 * 2 * 2
    )  # optimizers, seeds
    losses = pd.read_csv(study / "out/losses.csv").set_index("switch").hb
    replay_loss = study.read_json("metrics/replay.json")["autoencoder"]["batch8"]["hb"]
    assert losses.iloc[0] == pytest.approx(replay_loss, rel=1e-5)
    fair_loss = study.read_json("metrics/autoencoder.json")["batch8"]["hb"]
    assert losses[TUNED] ** 2 == pytest.approx(fair_loss, rel=1e-2)
    assert losses.nunique() == len(
        SWITCHES
    )  # two rows are equal: digits are always drawn at random
    assert study.read_json("out/provenance.json")["runs_not_in_the_store"] == 0
    output = study.run("sgdlab", "switches", "again", "-S", "~replay", expect_failure=True)
    assert "nothing to switch" in output
