"""Writes a study's report, with the papers' claims where the study tests them."""

from collections.abc import Mapping
from pathlib import Path

from sgdlab.data.sources import SOURCES
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.report.page import FrontMatter, print_headlines, write_page
from sgdlab.report.sections import Section
from sgdlab.reproduction import text
from sgdlab.reproduction.answer import MOMENTUM_OPTIMIZERS, create_answer
from sgdlab.reproduction.claims import CLAIMS
from sgdlab.reproduction.network_verdicts import AUTOENCODER, RESNET
from sgdlab.reproduction.verdicts import SUBJECTS, Experiments
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.results.problem import ProblemResults
from sgdlab.results.replay import ReplayResults
from sgdlab.results.tables import ExperimentResults
from sgdlab.results.text import join_words


def write_report(
    experiments: Mapping[str, ExperimentResults], sections: list[Section], root: Path
) -> None:
    """Write `root`/report from `experiments` and their `sections`, and print the headlines."""
    # A user's problems come first, and the replay last.
    sort_keys = dict.fromkeys(["linear", *BUILT_IN_PROBLEMS], 1) | {"replay": 2}
    sections = sorted(sections, key=lambda section: sort_keys.get(section["name"], 0))
    write_page(create_front_matter(experiments), sections, _merge_styles(experiments), root)
    print_headlines(sections)
    print(f"\nThe report is in {root / 'report' / 'index.html'}")


def create_front_matter(experiments: Mapping[str, ExperimentResults]) -> FrontMatter:
    """Return the title, answer and claims for `experiments`, which may include the replay.

    A claim with no verdict is shown only if the study is that of the papers, on their data.
    """
    replay: ReplayResults | None = None
    fair_experiments: Experiments = {}
    for name, results in experiments.items():
        if isinstance(results, ReplayResults):
            replay = results
        else:
            fair_experiments[name] = results
    paper_experiments = {name: fair_experiments[name] for name in SUBJECTS if name in experiments}
    answer = [] if _is_user_study(fair_experiments) else create_answer(paper_experiments)
    missing_data = _find_missing_data(paper_experiments)
    claims = [
        claim.evaluate(paper_experiments, replay)
        for claim in CLAIMS
        if claim.experiment in paper_experiments
    ]
    shown_claims = [
        claim
        for name, subject in SUBJECTS.items()
        for claim in claims
        if claim.subject == subject and (claim.has_verdict or (answer and name not in missing_data))
    ]
    profiles = dict.fromkeys(results.metadata.profile for results in fair_experiments.values())
    profiles.pop("", None)
    profile = join_words(profiles) if profiles else ""
    front_matter = FrontMatter(profile, claims=claims, shown_claims=shown_claims)

    paragraphs = []
    if shown_claims or "linreg" in paper_experiments or not fair_experiments:
        paragraphs.append(text.PAPERS)
    if any(isinstance(results, ProblemResults) for results in fair_experiments.values()):
        paragraphs.append(front_matter.introduction)
    front_matter = front_matter._replace(introduction=" ".join(paragraphs))
    about_claims = text.ABOUT_CLAIMS
    if answer:
        front_matter = front_matter._replace(title=text.TITLE, answer=answer)
        about_claims += "".join(
            f" {SUBJECTS[name]} the claims need {data}, which this run does not use."
            for name, data in missing_data.items()
        )
    if not shown_claims:
        return front_matter
    return front_matter._replace(
        about_claims=about_claims, rules=text.RULES, deviations=text.DEVIATIONS
    )


def _find_missing_data(experiments: Experiments) -> dict[str, str]:
    """Return the papers' data set for each network in `experiments` that ran on other data."""
    return {
        network.experiment: network.data
        for network in (AUTOENCODER, RESNET)
        if isinstance(results := experiments.get(network.experiment), ProblemResults)
        and results.metadata.data_source not in network.sources
    }


def _is_user_study(experiments: Experiments) -> bool:
    """Return whether `experiments` has a user's code or images, or lacks SGD or momentum."""
    for name, results in experiments.items():
        metadata = results.metadata
        if isinstance(results, ProblemResults) and not (
            name in BUILT_IN_PROBLEMS and results.metadata.data_source in SOURCES
        ):
            return True
        if metadata.user_optimizers or not {"sgd", *MOMENTUM_OPTIMIZERS} <= {*metadata.optimizers}:
            return True
    return False


def _merge_styles(experiments: Mapping[str, ExperimentResults]) -> OptimizerStyles:
    """Return styles for the optimizers of all `experiments`, which may be of several studies."""
    all_styles = [results.metadata for results in experiments.values()]
    return OptimizerStyles(
        optimizers=list(dict.fromkeys(name for s in all_styles for name in s.optimizers)),
        user_optimizers=list(dict.fromkeys(name for s in all_styles for name in s.user_optimizers)),
        labels={name: label for s in reversed(all_styles) for name, label in s.labels.items()},
    )
