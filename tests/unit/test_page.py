"""The sentences and the structure of the report's page. No figure is rendered."""

import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sgdlab.optim.built_in import BUILT_IN
from sgdlab.report.page import write_comparison_page
from sgdlab.report.summaries import summarize_problem
from sgdlab.report.summary_text import (
    create_linear_answer,
    create_problem_answer,
    define_variant_terms,
    describe_best_optimizers,
)
from sgdlab.reproduction.report import create_front_matter, write_report
from sgdlab.results.metadata import ComparisonMetadata, VariantMetadata
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.results.problem import ProblemResults
from sgdlab.utils.errors import StudyError
from tests.helpers import find_changed_keys, plan_jobs
from tests.results_support import (
    AUTOENCODER_LEVELS,
    RESNET_LEVELS,
    add_optimizers,
    collect_experiments,
    create_linear_results,
    create_network_results,
    list_curve_rows,
    read_page,
    remove_cells,
    replace_metadata,
    skip_problem_figures,
    write_study_report,
)

ADAM_BEST_LEVELS = [5, 4, 4, 3, 2]


@pytest.fixture(autouse=True)
def _skip_figures(monkeypatch):
    skip_problem_figures(monkeypatch)


def get_answer(linreg=None, **networks):
    """Return the sentences at the top of the page."""
    front_matter = create_front_matter(({"linreg": linreg} if linreg else {}) | networks)
    return [" ".join(sentence).strip() for sentence in front_matter.answer]


def create_momentum_results(*momentum_levels, **options):
    """Return the autoencoder at batch 1, 8, 64, …, with a pair (hb, nag) of levels for each.

    SGD's mean is 10 + 10, so a level that is lower by 1 is a gain of 5%.
    """
    levels = {f"batch{8**n}": [10, hb, nag, 3, 1] for n, (hb, nag) in enumerate(momentum_levels)}
    results = create_network_results(levels, seed_step=0.01, **options)
    return replace_metadata(results, name="autoencoder")


def test_the_answer_is_three_sentences_with_the_measured_values():
    autoencoder = create_momentum_results((10, 10), (8, 7), (6, 4))
    assert get_answer(create_linear_results(), autoencoder=autoencoder) == [
        "On linear regression, heavy ball momentum needs minibatches: it is 1.0× as fast as SGD at "
        "batch 1 and 60× at batch 64; at batch 1 Accelerated SGD (ASGD) is 64× as fast, and "
        "Nesterov's momentum is 1.0× as fast, or 1.0× once a second direction has high curvature.",
        "On the autoencoder (9 images of toys), by test error, momentum helps from batch 8 up: "
        "heavy ball's gain over SGD is 0.0% (95% interval 0.0% to 0.0%) at batch 1 and 20% at "
        "batch 64, and Nesterov's is 0.0% (95% interval 0.0% to 0.0%) at batch 1 and 30% at "
        "batch 64.",
        "Of all 5 optimizers, Adam is best at batch 1, 8 and 64 on the autoencoder, by test error.",
    ]


@pytest.mark.parametrize(
    ("momentum_levels", "expected"),
    [
        ([(8, 8), (8, 8)], "momentum helps at every batch size tried"),
        ([(10, 12), (12, 10)], "momentum shows no clear gain"),
        ([(9.9, 9.9), (9.9, 9.9)], "momentum shows no clear gain beyond the margin"),
        ([(8, 8), (10, 10)], "momentum clearly helps only at batch 1"),
        (
            [(10, 8), (8, 8)],
            "heavy ball clearly helps only at batch 8, and Nesterov helps at every",
        ),
    ],
)
def test_the_answer_names_the_batch_sizes_at_which_momentum_helps(momentum_levels, expected):
    assert expected in get_answer(autoencoder=create_momentum_results(*momentum_levels))[0]


def test_noise_one_seed_or_runs_that_did_not_learn_show_no_gain():
    noisy = create_momentum_results((9, 9), (9, 9), noise=2)
    assert "no clear gain" in get_answer(autoencoder=noisy)[0]
    (sentence,) = get_answer(autoencoder=create_momentum_results((8, 8), (8, 8), seeds=1))
    assert "Adam ends lowest on the one seed" in sentence
    (sentence,) = get_answer(autoencoder=create_momentum_results((8, 8), (8, 8), untrained_loss=0))
    assert "no optimizer learned at batch 1 and 8" in sentence
    assert "gains little" in get_answer(create_linear_results(minibatch_gain=2))[0]


def test_the_answer_omits_batch_sizes_without_a_valid_comparison():
    results = create_momentum_results((10, 10), (8, 8), (8, 8))
    results.records["batch64", "sgd"]["runs"][0]["curve"][0]["validation_loss"] = 0
    assert "momentum helps at batch 8:" in get_answer(autoencoder=results)[0]
    results.records["batch8", "hb"]["tuning"]["trials"] = []
    assert "heavy ball shows no clear gain at batch 1, and" in get_answer(autoencoder=results)[0]
    results = create_momentum_results((10, 10), (8, None))
    assert "and Nesterov shows no clear gain at batch 1:" in get_answer(autoencoder=results)[0]
    assert results.list_warnings() == ["batch 8: Nesterov diverged."]
    one_batch_size = replace_metadata(create_linear_results(), focus_kappa=2048)
    assert get_answer(one_batch_size)[0].startswith("Linear regression: at batch 1")


def test_only_equivalent_optimizers_share_first_rank():
    levels = {"batch1": [90, 90, 90, 1, 1], "batch8": [90, 90, 90, 50, 1]}
    assert describe_best_optimizers(create_network_results(levels)) == (
        "ASGD and Adam share the lead at batch 1, and Adam is best at batch 8"
    )
    noisy = create_network_results(levels | {"batch8": [1, 1, None, 1, 1]}, noise=1)
    assert describe_best_optimizers(noisy) == (
        "there are too few seeds to decide between ASGD and Adam at batch 1, and there are too "
        "few seeds to decide at batch 8"
    )
    assert describe_best_optimizers(replace_metadata(noisy, margin=2)) == (
        "ASGD or Adam is best at batch 1, and no optimizer is clearly ahead at batch 8"
    )


@pytest.mark.parametrize("seed", range(3))
def test_two_seeds_are_too_few_for_twelve_distinct_optimizers(seed):
    results = add_optimizers(create_network_results({"batch8": ADAM_BEST_LEVELS}, seeds=2), 7)
    rng = np.random.default_rng(seed)
    for record, error in zip(results.records.values(), np.linspace(0.12, 0.52, 12), strict=True):
        for run in record["runs"]:
            noise = rng.normal(0, 0.005)
            run["curve"] = [row | {"test_error": error + noise} for row in run["curve"]]
    assert describe_best_optimizers(results) == "there are too few seeds to decide at batch 8"


def test_an_untuned_variant_is_not_ranked_if_there_is_a_tuned_one():
    results = create_network_results({"decay8": ADAM_BEST_LEVELS, "fixed128": [1, 4, 4, 3, 2]})
    variants = results.metadata.variants
    variants["fixed128"] = VariantMetadata(batch_size=128, epochs=4, untuned=["sgd"])
    assert describe_best_optimizers(results) == "Adam is best at batch 8"


def test_momentum_helps_only_if_the_whole_interval_exceeds_the_margin():
    text = get_answer(autoencoder=create_momentum_results((9.6, 10.2), (8, 8), noise=0.03))[0]
    assert "momentum clearly helps only at batch 8:" in text
    pattern = r"is (\S+)% \(95% interval (\S+)% to (\S+)%\) at batch 1 "
    (gain, low, high), negative_gain = re.findall(pattern, text)
    assert 0 < float(low) < 2 < float(high)
    assert float(gain) == pytest.approx(2, abs=0.3)
    assert negative_gain[0].startswith("−")


def test_a_sentence_about_the_training_loss_says_if_the_test_loss_disagrees():
    results = create_momentum_results((8, 8), (8, 8))
    presentation = results.metadata.presentation.model_copy(update={"headline": "train_loss"})
    results = replace_metadata(results, presentation=presentation)
    momentum, best = get_answer(autoencoder=results)
    assert "by training loss, momentum helps at every batch size tried" in momentum
    assert "test loss" not in momentum + best + create_problem_answer(results).rest

    for row in list_curve_rows(results.records["batch1", "sgd"], results.records["batch8", "sgd"]):
        row["test_loss"] -= 9.5
    momentum, best = get_answer(autoencoder=results)
    assert momentum.endswith("; by test loss, momentum shows no clear gain.")
    assert best.endswith("by training loss; by test loss, SGD is best at batch 1 and 8.")
    lead, rest = create_problem_answer(results)
    assert lead == "toys: by training loss, Adam is best at batch 1 and 8."
    assert rest.endswith(". By test loss, SGD is best at batch 1 and 8.")
    claim = create_front_matter({"autoencoder": results}).claims[0]
    assert (claim.number, claim.fair.verdict) == ("2c", "supported")
    assert claim.fair.evidence[-1].startswith("contradicted by test loss: heavy ball 18, SGD 10.5")


def test_the_sentences_cover_only_the_cells_that_exist():
    results = create_momentum_results((8, 8), (8, 8), (8, 8))
    sparse = remove_cells(results, ("batch1", "adam"), ("batch64", "sgd"), ("batch64", "adam"))
    assert " ".join(create_problem_answer(remove_cells(sparse, ("batch8", "adam")))).startswith(
        "toys: ASGD is best, of the 4 that ran, at batch 1 and 8, and ASGD is best, of the 3 that "
        "ran, at batch 64. The lowest test error is 13.00, by ASGD"
    )
    momentum, best = get_answer(autoencoder=sparse)
    assert "is 10% at batch 1 and 10% at batch 8, and" in momentum
    assert "ASGD is best, of the 4 that ran, at batch 1, Adam is best at batch 8, and" in best
    assert list(define_variant_terms(sparse)) == ["batch 1, batch 8, batch 64"]
    without_reference = remove_cells(results, *(c for c in results.records if c[1] == "sgd"))
    assert "SGD" not in create_problem_answer(without_reference).rest


def test_momentum_is_not_said_to_help_at_a_batch_size_at_which_it_did_not_run():
    results = create_momentum_results((8, 8), (8, 8), (8, 8))
    sparse = remove_cells(results, ("batch1", "hb"), ("batch8", "hb"))
    assert "heavy ball helps at batch 64" in get_answer(autoencoder=sparse)[0]


def test_linear_regression_without_the_reference_optimizer_has_no_answer():
    results = replace_metadata(create_linear_results(), linear_optimizers=["hb", "nag"])
    assert create_linear_answer(results) is None


def test_the_page_has_the_answer_first_and_the_details_last(tmp_path):
    autoencoder = create_network_results({"batch8": ADAM_BEST_LEVELS, "batch64": [5] * 5})
    page = write_study_report(tmp_path, collect_experiments(autoencoder=autoencoder), "autoencoder")
    tags = [element.name for element in page.body.find_all(recursive=False)]
    assert tags[:4] == ["h1", "p", "p", "figure"]
    assert page.title.text.endswith("(quick profile)")
    assert "against the batch size" in page.figcaption.text
    assert [heading.text for heading in page("h2")] == ["Rankings", "Claims", "Details"]
    assert not page.select("details[open]")
    assert "no variant is tuned and annealed at batch 1" in page.select_one(".claims").text
    assert not re.search("[Tt]he (report|sources)", page.body.text)
    assert "Kumar and Varshney" in page.body.text
    assert "](../report/batch_sizes.png)" in (tmp_path / "report/README.md").read_text()


def test_a_page_without_a_replay_has_only_the_fair_verdicts(tmp_path):
    experiments = collect_experiments(
        create_linear_results(), autoencoder=create_network_results(AUTOENCODER_LEVELS)
    )
    del experiments["replay"]
    write_report(experiments, [], tmp_path)
    claims = pd.read_csv(tmp_path / "report/claims.csv")
    assert list(claims.verdict) == ["supported"] * 13
    assert set(claims.replay_verdict) == {
        "no verdict: this run has no such replay",
        "no verdict: they ran no such case",
    }
    page = read_page(tmp_path)
    assert len(page.select(".claims .supported")) == 13
    assert [link["href"] for link in page.select("nav a")] == ["#claims", "#details"]


def test_no_published_value_is_shown_with_runs_of_the_fair_protocol(tmp_path):
    experiments = collect_experiments(
        create_linear_results(),
        autoencoder=create_network_results(AUTOENCODER_LEVELS),
        resnet=create_network_results({"decay8": RESNET_LEVELS["decay8"]}),
    )
    write_study_report(tmp_path, experiments, "resnet")
    markdown = (tmp_path / "report/README.md").read_text()
    published_values = r"3\.285|3\.051|0\.1666|0\.167|0\.0978|0\.098|0\.082|0\.9598|0\.8745"
    assert not re.search(published_values, markdown)
    assert "a second run of ASGD" in markdown


def test_a_users_study_starts_with_its_ranking_and_shows_only_claims_with_a_verdict(tmp_path):
    results = create_network_results({"batch8": ADAM_BEST_LEVELS})
    experiments = collect_experiments(autoencoder=replace_metadata(results, data_source="folder"))
    page = write_study_report(tmp_path, experiments, "autoencoder")
    assert page.p.text == (
        "toys: Adam is best at batch 8. The lowest test error is 12.00, by Adam, where SGD "
        "ends at 15.00."
    )
    assert "best first" in page.figcaption.text
    assert not re.search("verdict|Kumar|Kidambi", page.body.text)
    results = replace_metadata(results, user_optimizers=["custom"])
    front_matter = create_front_matter(collect_experiments(autoencoder=results))
    assert not front_matter.answer
    assert [claim.number for claim in front_matter.shown_claims] == ["2c", "3c", "3d"]


def test_a_page_with_an_empty_profile_names_no_profile(tmp_path):
    levels = {"batch1": ADAM_BEST_LEVELS, "batch8": ADAM_BEST_LEVELS}
    results = replace_metadata(create_network_results(levels), name="toy", profile="")
    section = summarize_problem(results, tmp_path)
    write_comparison_page(results, section, tmp_path)
    assert read_page(tmp_path).title.text == "Which optimizer trains best?"
    assert set(pd.read_csv(tmp_path / "plots/toy/curves.csv").scale) == {"toys"}
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert [path for path, content in files.items() if b"profile" in content] == []
    write_report({"toy": results}, [section], tmp_path)  # as `sgdlab report` does
    assert {path: path.read_bytes() for path in files} == files


def test_claims_about_other_data_are_omitted_from_the_page_but_not_from_the_file():
    experiments = collect_experiments(
        autoencoder=create_network_results(AUTOENCODER_LEVELS),
        resnet=replace_metadata(create_network_results(RESNET_LEVELS), data_source="digits"),
    )
    front_matter = create_front_matter(experiments)
    assert {claim.subject for claim in front_matter.shown_claims} == {"On the autoencoder"}
    assert len(front_matter.claims) == 12
    assert "the claims need CIFAR-10" in front_matter.about_claims


def test_every_variant_is_defined():
    jobs = plan_jobs({"experiments": ["resnet"], "problems": {}, "replay": None})
    metadata = ComparisonMetadata(**jobs["metadata/resnet"])
    records = {
        (name, optimizer): {"tuning": {"trials": [] if optimizer in variant.untuned else [{}]}}
        for name, variant in metadata.variants.items()
        for optimizer in metadata.optimizers
    }
    untuned = "but fixed ones for SGD, heavy ball, Nesterov and ASGD"
    assert define_variant_terms(ProblemResults(metadata, records)) == {
        "fixed128 (batch 128)": f"6 epochs at tuned hyperparameters, {untuned}; momentum, and then "
        "the step size, is cut when the validation loss stalls",
        "decay128 (batch 128)": f"6 epochs at tuned hyperparameters, {untuned}; "
        "the step size is cut "
        "when the validation error stalls",
        "decay8 (batch 8), tuned128 (batch 128)": "5 epochs at tuned hyperparameters; "
        "the step size warms "
        "up and anneals to zero",
    }


def test_a_label_changes_only_metadata_and_must_be_distinct_plain_text():
    changes = {"experiments": ["autoencoder"], "problems": {}}
    jobs = plan_jobs(changes | {"methods.hb.label": "Polyak"})
    changed_names = find_changed_keys(plan_jobs(changes), jobs)
    assert changed_names == {"metadata/autoencoder", "metadata/replay"}
    with pytest.raises(StudyError, match=r"methods\.hb and methods\.nag would both be shown as"):
        plan_jobs(changes | {"methods.hb.label": "Nesterov"})
    with pytest.raises(StudyError, match="must be plain text"):
        plan_jobs(changes | {"methods.hb.label": "$\beta$"})


@given(st.sets(st.sampled_from(list(BUILT_IN))), st.integers(1, 30))
def test_styles_are_distinct_and_the_first_twelve_share_no_color_or_marker(built_in, user_count):
    names = [*sorted(built_in), *(f"custom{index}" for index in range(user_count))]
    styles = [tuple(OptimizerStyles(optimizers=names).get_style(name).values()) for name in names]
    assert len(set(styles)) == len(names)
    colors, markers = zip(*styles[:12], strict=True)
    assert len(set(colors)) == len(set(markers)) == len(names[:12])
    assert not {marker for _, marker in styles} & set("xX+P")  # a cross marks a failed trial
