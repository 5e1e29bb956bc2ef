"""Verdicts and tables, from synthetic run records for which the correct values are known."""

import numpy as np
import pytest
from scipy import stats

from sgdlab.problems.autoencoder import Autoencoder
from sgdlab.problems.resnet import ResNet
from sgdlab.report import problem_tables as tables
from sgdlab.reproduction.claims import CLAIMS
from sgdlab.reproduction.verdicts import CONTRADICTED, INCONCLUSIVE, SUPPORTED
from sgdlab.results.metadata import Margins, VariantMetadata
from sgdlab.results.statistics import estimate_paired_difference
from tests.helpers import create_image_data
from tests.results_support import (
    AUTOENCODER_LEVELS,
    KAPPAS,
    OPTIMIZERS,
    RESNET_LEVELS,
    create_linear_results,
    create_network_results,
    create_replay_results,
    list_curve_rows,
    remove_cells,
    replace_metadata,
)

CLAIMS_BY_NUMBER = {claim.number: claim for claim in CLAIMS}


def evaluate_claim(number, results):
    """Return the result of a claim about a network. `results` are also their own replay."""
    claim = CLAIMS_BY_NUMBER[number]
    experiments = {claim.experiment: results}
    return claim.evaluate(experiments, create_replay_results(**experiments))


def collect_verdicts(**experiments):
    """Return the verdict of each claim about `experiments` but 4e, which has its own tests."""
    verdicts = {}
    for claim in CLAIMS:
        if (results := experiments.get(claim.experiment)) and claim.number != "4e":
            if claim.number == "4a":  # only the replay has two schedules
                verdicts["4a"] = evaluate_claim("4a", results).replay.verdict
            else:
                verdicts[claim.number] = claim.evaluate(experiments, None).fair.verdict
    return verdicts


def collect_unsupported(**experiments):
    """Return those of `collect_verdicts` that are not "supported"."""
    verdicts = collect_verdicts(**experiments)
    return {number: verdict for number, verdict in verdicts.items() if verdict != SUPPORTED}


def create_autoencoder_results(level_changes=None, **options):
    return create_network_results(AUTOENCODER_LEVELS | (level_changes or {}), **options)


def create_resnet_results(oscillating=("fixed128",), **options):
    return create_network_results(RESNET_LEVELS, oscillating=oscillating, **options)


def create_error_results(errors, seeds=2):
    """Return results with `errors` on every seed, for 20 test images of ten classes."""
    results = create_network_results({"decay8": [1] * 5}, seeds=seeds)
    chance = ResNet(source="digits", depth=8).chance({"test": (None, np.arange(20) % 10)})
    for record, error in zip(results.records.values(), errors, strict=True):
        record |= {"images": {"train": 9, "test": 20}, "chance": chance}
        for row in list_curve_rows(record):
            row["test_error"] = error
    return results


def test_results_that_agree_with_the_papers_support_every_claim():
    verdicts = collect_verdicts(
        linreg=create_linear_results(),
        autoencoder=create_autoencoder_results(),
        resnet=create_resnet_results(),
    )
    assert list(verdicts.values()) == [SUPPORTED] * 18


@pytest.mark.parametrize(
    ("name", "results", "expected_numbers"),
    [
        ("linreg", create_linear_results(nag_slope=0.5), ["1c", "2b"]),
        ("linreg", create_linear_results(direction_slope=0.5), ["1e"]),
        ("linreg", create_linear_results(minibatch_gain=2), ["2a", "2b"]),
        (
            "autoencoder",
            create_autoencoder_results({"batch1": [3, 2.5, 3.1, 2, 1]}),
            ["2d", "3a", "3b"],
        ),
    ],
)
def test_results_that_disagree_contradict_only_the_affected_claims(name, results, expected_numbers):
    assert collect_unsupported(**{name: results}) == dict.fromkeys(expected_numbers, CONTRADICTED)


def test_the_replay_and_the_fair_study_are_evaluated_separately():
    experiments = {
        "linreg": create_linear_results(nag_slope=0.5),
        "autoencoder": create_network_results({"batch8": [5, 4, 4, 1, 2]}),
    }
    slopes = {"nag": 1, "asgd": 0.9}
    replay = create_replay_results(slopes, autoencoder=create_autoencoder_results())
    claims = {
        claim.number: claim.evaluate(experiments, replay)
        for claim in CLAIMS
        if claim.experiment in experiments
    }
    verdicts = {number: (c.replay.verdict, c.fair.verdict) for number, c in claims.items()}
    assert verdicts["1c"] == verdicts["3c"] == (SUPPORTED, CONTRADICTED)
    assert verdicts["1d"] == (CONTRADICTED, SUPPORTED)
    assert verdicts["1a"][0] == "no verdict: the replay lacks sgd on gaussian"
    assert verdicts["2a"][0] == "no verdict: they ran no such case"
    assert verdicts["3a"] == (SUPPORTED, "no verdict: no variant is tuned and annealed at batch 1")
    assert claims["3c"].replay.scale.endswith("departs from their runs in: epochs")


def test_a_claim_names_the_variant_that_was_not_replayed():
    resnet = create_network_results({"decay8": RESNET_LEVELS["decay8"]})
    verdict = evaluate_claim("4d", resnet).replay.verdict
    assert verdict == "no verdict: not run at batch 128 with a decay schedule"


@pytest.mark.parametrize(
    ("gap", "noise", "equivalence_verdict", "not_lower_verdict"),
    [
        (0, 0.001, SUPPORTED, SUPPORTED),
        (-0.2, 0.001, SUPPORTED, SUPPORTED),  # significant, but within 2% of 13
        (0, 0.3, INCONCLUSIVE, INCONCLUSIVE),
        (-0.3, 0.001, CONTRADICTED, CONTRADICTED),
        (0.3, 0.001, CONTRADICTED, SUPPORTED),
    ],
)
def test_equality_is_decided_by_the_margin(gap, noise, equivalence_verdict, not_lower_verdict):
    autoencoder = create_network_results({"batch1": [3, 3 + gap, 3 + gap, 2, 4]}, noise=noise)
    resnet = create_network_results({"decay128": [5, 4, 4, 3 + gap, 3]}, noise=noise)
    assert evaluate_claim("4d", resnet).fair.verdict == equivalence_verdict
    assert evaluate_claim("2d", autoencoder).fair.verdict == not_lower_verdict


@pytest.mark.parametrize(
    ("speedup", "verdict", "steps", "difference"),
    [
        (3, SUPPORTED, "0 to 10", "-32 to -8"),
        (1.3, INCONCLUSIVE, "10 to 20", "-22 to +2"),  # one evaluation sooner may be one step
        (1.1, INCONCLUSIVE, "20 to 30", "-12 to +12"),
        (0.2, CONTRADICTED, "not reached on 3 of 3 seeds", "+8 to +∞"),
    ],
)
def test_speed_is_decided_by_the_steps_to_the_target(speedup, verdict, steps, difference):
    resnet = replace_metadata(create_network_results({"decay128": [1] * 5}), target=1)
    for (_, name), record in resnet.records.items():
        for row in list_curve_rows(record):
            row["validation_loss"] = 2 ** (2.5 - row["epoch"] * (speedup if name == "asgd" else 1))
    finding = CLAIMS_BY_NUMBER["4e"].test.evaluate(resnet)
    assert finding.verdict == verdict
    assert f"of 1: ASGD {steps}, SGD 20 to 30," in finding.evidence[0]
    assert finding.evidence[1] == f"ASGD − SGD: {difference}"


def test_runs_that_never_reach_the_target_have_no_step_count():
    resnet = replace_metadata(create_network_results({"decay128": [5, 4, 4, 3, 3]}), target=1)
    finding = CLAIMS_BY_NUMBER["4e"].test.evaluate(resnet)
    assert finding.verdict == INCONCLUSIVE
    assert finding.evidence[0].count("not reached on 3 of 3 seeds") == 4
    assert finding.evidence[1] == "ASGD − SGD: unknown"


def test_an_oscillating_decay_schedule_contradicts_smoothness():
    resnet = create_resnet_results(oscillating=("decay128",))
    assert evaluate_claim("4a", resnet).replay.verdict == CONTRADICTED


def test_smoothness_compares_the_same_epochs_of_runs_of_unequal_length():
    resnet = create_resnet_results(oscillating=("fixed128", "decay128"), noise=0)
    for name in OPTIMIZERS:
        for run in resnet.records["decay128", name]["runs"]:
            run["curve"] += [run["curve"][-1]] * 8
    longer_variant = VariantMetadata(batch_size=128, epochs=12, schedule="decay")
    resnet.metadata.variants["decay128"] = longer_variant
    finding = evaluate_claim("4a", resnet).replay
    assert "between epochs 2 and 4" in finding.evidence[0]
    assert finding.evidence[1].startswith("heavy ball, decayed − heavy ball, fixed: +0.000")
    assert "batch 128, 4 epochs" in finding.scale


def test_a_tie_or_a_difference_within_the_noise_is_inconclusive():
    tied = create_autoencoder_results({"batch8": [5, 4, 4, 4, 2]})
    assert collect_unsupported(autoencoder=tied) == {"3d": INCONCLUSIVE}
    noisy = create_network_results({"batch8": [50, 50, 50, 50, 49.9]}, noise=0.5)
    assert evaluate_claim("3c", noisy).fair.verdict == INCONCLUSIVE


def test_one_seed_gives_no_verdict():
    resnet = create_resnet_results(seeds=1)
    verdicts = collect_verdicts(autoencoder=create_autoencoder_results(seeds=1), resnet=resnet)
    verdicts["4e"] = evaluate_claim("4e", resnet).fair.verdict
    assert set(verdicts.values()) == {"no verdict: one seed"}


def test_a_variant_is_selected_by_its_properties_and_not_by_its_name():
    autoencoder, resnet = create_autoencoder_results(), create_resnet_results()
    variants = autoencoder.metadata.variants
    variants["batch1"] = VariantMetadata(batch_size=160, epochs=4, anneals=True)
    reason = "no verdict: no variant is tuned and annealed at batch 1"
    assert collect_unsupported(autoencoder=autoencoder) == dict.fromkeys(["2d", "3a", "3b"], reason)
    variants = resnet.metadata.variants
    variants["decay128"] = VariantMetadata(batch_size=128, epochs=4, schedule="constant")
    reason = "no verdict: no variant is tuned and annealed at batch 128"
    assert collect_unsupported(resnet=resnet) == dict.fromkeys(["2e", "4c", "4d"], reason) | {
        "4a": "no verdict: it needs a decay and a ladder at batch 128"
    }
    assert evaluate_claim("4e", resnet).fair.verdict == reason


def test_other_data_or_an_untuned_optimizer_gives_no_verdict():
    results = replace_metadata(create_autoencoder_results(), data_source="fashion_mnist")
    verdicts = collect_verdicts(autoencoder=results)
    assert list(verdicts.values()) == ["no verdict: it needs MNIST"] * 6
    results = create_autoencoder_results()
    results.records["batch8", "adam"]["tuning"]["trials"] = []
    reason = "no verdict: Adam ran at fixed hyperparameters"
    assert collect_unsupported(autoencoder=results) == {"3c": reason, "3d": reason}


def test_a_users_class_under_a_built_in_name_gives_no_verdict():
    resnet = replace_metadata(create_resnet_results(), user_optimizers=["adam"])
    linreg = replace_metadata(create_linear_results(), user_optimizers=["hb"])
    assert collect_unsupported(linreg=linreg, resnet=resnet) == {
        **dict.fromkeys(["1b", "2a"], "no verdict: this run lacks hb"),
        **dict.fromkeys(["4b", "4d"], "no verdict: this run lacks adam"),
    }


def test_an_absent_cell_affects_only_the_claims_that_need_it():
    results = remove_cells(create_autoencoder_results(), ("batch1", "adam"))
    reason = "no verdict: this run lacks adam"
    assert collect_unsupported(autoencoder=results) == {"3a": reason, "3b": reason}
    assert evaluate_claim("3a", results).replay.verdict == reason


def test_small_condition_numbers_and_batch_sizes_give_no_verdict():
    results = replace_metadata(create_linear_results(), slope_kappas=KAPPAS[1:])
    reason = "no verdict: a slope needs three values of κ from 1,024 up"
    assert collect_unsupported(linreg=results) == {f"1{letter}": reason for letter in "abcde"}
    results = replace_metadata(create_linear_results(), focus_kappa=32)
    reason = "no verdict: it needs a κ of 1,024 or more"
    assert collect_unsupported(linreg=results) == {"2a": reason, "2b": reason}
    results = create_linear_results(minibatch_gain=2)
    for cell in (cell for record in results.exact.values() for cell in record["optima"]):
        cell["batch_size"] = min(2, cell.get("batch_size", 1))
    reason = "no verdict: it needs batch 1, and one of 64 or more"
    assert collect_unsupported(linreg=results) == {"2a": reason, "2b": reason}


def test_records_without_directions_give_no_verdict_on_them():
    results = create_linear_results()
    for record in results.exact.values():
        del record["directions"]
    reason = "no verdict: exact.directions has no such case"
    assert collect_unsupported(linreg=results) == {"1e": reason}


def test_runs_at_chance_level_are_flagged_and_give_no_verdict():
    results = create_error_results([0.85, 0.85, 0.85, 0.95, 0.85])
    reason = "no verdict: ASGD, SGD, heavy ball, Nesterov, Adam did not learn"
    assert evaluate_claim("4b", results).fair.verdict == reason
    assert list(tables.build_hyperparameter_table(results).frame.unlearned_seeds) == [2] * 5
    assert "decay8 (batch 8): SGD (2 of 2 seeds), heavy ball" in tables.build_ranking(results).note
    verdicts = collect_verdicts(autoencoder=create_autoencoder_results(untrained_loss=1))
    assert [verdict.endswith("did not learn") for verdict in verdicts.values()] == [True] * 6
    only_asgd_learned = create_error_results([0.9, 0.9, 0.9, 0.1, 0.9])
    assert evaluate_claim("4b", only_asgd_learned).fair.verdict == SUPPORTED


def test_the_autoencoders_chance_level_is_the_loss_of_the_mean_image():
    (images,) = create_image_data("autoencoder", channels=3).splits["train"]
    pixels = images.reshape(len(images), -1) / 255
    mean_image_loss = ((pixels - pixels.mean(0)) ** 2).sum(1).mean()
    chance = Autoencoder(source="digits", widths=[4]).chance({"train": (images,)})
    assert chance == {"train_loss": pytest.approx(0.98 * mean_image_loss)}


@pytest.mark.parametrize(("error", "verdict"), [(0.15, INCONCLUSIVE), (0.2, CONTRADICTED)])
def test_an_interval_is_never_narrower_than_one_test_image(error, verdict):
    results = create_error_results([0.1, 0.1, 0.1, error, 0.1], seeds=9)
    finding = CLAIMS_BY_NUMBER["4b"].test.evaluate(results)
    assert (finding.verdict, finding.evidence[1][-5:]) == (verdict, "0.050")
    assert tables.build_ranking(results).frame.iloc[0].high == pytest.approx(0.15)
    assert results.get_resolution("validation_loss") == 0


def test_the_scale_text_counts_test_samples_that_are_also_training_samples():
    results = create_autoencoder_results()
    results.records["batch1", "sgd"]["repeated"] = 2
    assert "3 test samples (2 of these are training samples too)" in results.scale_text


def test_an_optimizer_that_diverged_on_one_seed_is_never_best():
    results = create_autoencoder_results({"batch1": [3, 3.1, 3.1, None, 4]})
    assert evaluate_claim("3a", results).fair.verdict == CONTRADICTED
    assert results.get_headlines("train_loss")["batch1"]["asgd"] == "diverged"


def test_the_paired_interval_equals_scipys():
    first, second = np.random.default_rng(0).normal(size=(2, 5))
    expected = tuple(stats.ttest_rel(first, second).confidence_interval())
    assert estimate_paired_difference(first, second).interval == pytest.approx(expected)


def test_the_final_table_separates_the_deviations_over_seeds_and_over_epochs():
    results = create_network_results({"decay8": [2] * 5}, seeds=2, noise=0, oscillating=["decay8"])
    row = tables.build_final_table(results).frame.iloc[0]
    # The last two epochs are (3, 2) for one seed and (18, 12) for the other.
    assert row.test_error == pytest.approx(8.75)
    assert row.test_error_sd_seeds == pytest.approx(12.5 / 2**0.5)
    assert row.test_error_sd_epochs == pytest.approx(3.5 / 2**0.5)


def test_the_ranking_is_best_first_with_paired_intervals():
    results = create_network_results({"decay8": [5, None, 4, 3, 4.5]})
    frame = tables.build_ranking(results).frame
    assert list(frame.optimizer) == ["asgd", "nag", "adam", "sgd", "hb"]
    assert list(frame["rank"]) == [1, 2, 3, 4, 5]
    assert list(frame.standing) == ["best", "worse", "worse", "worse", "diverged"]
    assert frame["mean"][4] == "diverged"
    best, sgd = (results.get_final_values("decay8", name, "test_error") for name in ("asgd", "sgd"))
    row = frame.iloc[3]
    assert (row.low, row.high) == pytest.approx(stats.ttest_1samp(sgd, 0).confidence_interval())
    # Holm's correction gives each of the six pairs one of these confidence levels.
    intervals = [stats.ttest_rel(sgd, best).confidence_interval(1 - 0.05 / m) for m in range(1, 7)]
    assert (row.difference_low, row.difference_high) in map(pytest.approx, intervals)


def test_the_margin_is_relative_for_a_loss_and_absolute_for_an_error_or_if_configured():
    def get_second_standing(results, **changes):
        return tables.build_ranking(replace_metadata(results, **changes)).frame.standing[1]

    losses = create_network_results({"decay8": [3, 3.2, 9, 9, 9]})
    assert get_second_standing(losses) == "equivalent"
    assert get_second_standing(losses, margins=Margins(loss=0.01)) == "worse"
    assert get_second_standing(losses, margin=0.1) == "worse"
    errors = create_error_results([0.1, 0.1, 0.5, 0.5, 0.5], seeds=9)
    assert get_second_standing(errors) == "undecided"
    assert get_second_standing(errors, margins=Margins(error=0.06)) == "equivalent"


def test_the_gain_table_has_the_variants_that_differ_only_in_batch_size():
    levels = {"batch64": [10, 5, 1, None, 15], "batch1": [10] * 5, "decay8": [1] * 5}
    frame = tables.build_gains(create_network_results(levels, seed_step=0.01)).frame
    assert list(frame.batch_size) == [1] * 4 + [64] * 4
    expected = [0] * 4 + [25, 45, np.nan, -25]  # the seeds add 10 on average
    np.testing.assert_allclose(frame.gain_percent, expected, atol=0.02)
    assert frame.dropna().eval("0 < high - low < 0.4").all()


@pytest.mark.parametrize("sgd_level", [None, -10])
def test_there_is_no_gain_over_a_reference_that_diverged_or_ends_at_zero(sgd_level):
    results = create_network_results(dict.fromkeys(["batch1", "batch8"], (sgd_level, 1, 1, 1, 1)))
    frame = tables.build_gains(results).frame
    assert frame.gain_percent.isna().all()
    assert list(frame.both_learned) == [sgd_level is not None] * 8


def test_the_default_target_is_the_exact_median_of_the_runs_that_learned():
    levels = {"decay8": [100.1, 100.2, 100.3, 100.4, 100.5]}
    results = create_network_results(levels, noise=0, untrained_loss=105)
    assert set(tables.build_target_table(results).frame.target) == {100.3}


def test_all_variants_share_one_target():
    levels = {"decay8": [1, 2, 3, 40, None], "decay128": [10, 20, 30, 50, 60]}
    results = create_network_results(levels, seeds=1, noise=0, untrained_loss=100)
    assert set(tables.build_target_table(results).frame.target) == {20}
    frame = tables.build_target_table(replace_metadata(results, target=10)).frame
    assert list(frame.steps) == [10, 10, 10, *["not reached"] * 2, 10, *["not reached"] * 4]
    assert list(frame.loc[0, ["low", "high"]]) == [0, 10]
