"""Claims, and the functions that all tests of a claim share."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sgdlab.report.page import NO_VERDICT, ClaimResult, Finding
from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import ComparisonMetadata, LinearMetadata
from sgdlab.results.problem import ProblemResults
from sgdlab.results.replay import ReplayResults
from sgdlab.results.statistics import Estimate
from sgdlab.results.text import DIVERGED

SUPPORTED, CONTRADICTED, INCONCLUSIVE = "supported", "contradicted", "inconclusive"
SUBJECTS = {
    "linreg": "On linear regression",
    "autoencoder": "On the autoencoder",
    "resnet": "On the ResNet",
}

Experiments = dict[str, LinearResults | ProblemResults]


def combine_signs(signs: Iterable[int]) -> str:
    """Return the verdict for `signs`: supported if all are +1, and contradicted if any is −1."""
    distinct_signs = set(signs)
    if -1 in distinct_signs:
        return CONTRADICTED
    return SUPPORTED if distinct_signs == {1} else INCONCLUSIVE


def format_no_verdict(reason: str) -> str:
    """Return the text that replaces a verdict, for `reason`."""
    return f"{NO_VERDICT}: {reason}"


def check_presence(required: Iterable[str], available: Iterable[str]) -> str | None:
    """Return the text that replaces a verdict if a `required` name is not `available`."""
    missing = sorted(set(required) - set(available))
    return format_no_verdict(f"this run lacks {', '.join(missing)}") if missing else None


def select_built_in(
    metadata: LinearMetadata | ComparisonMetadata, names: Iterable[str]
) -> list[str]:
    """Return those of `names` that are not a user's class according to `metadata`."""
    return [name for name in names if name not in metadata.user_optimizers]


def format_estimate(estimate: Estimate | None, format_spec: str) -> str:
    """Return `estimate` as value ± half-width in `format_spec`, or DIVERGED if it is None."""
    if estimate is None:
        return DIVERGED
    text = f"{estimate.value:{format_spec}}"
    if estimate.degrees_of_freedom:
        text += f"\xa0±\xa0{estimate.half_width:{format_spec.lstrip('+')}}"
    return text


class Claim(NamedTuple):
    """A `statement` about an `experiment`, and the `test` that decides it."""

    number: str
    experiment: str
    statement: str
    stated_in: list[str]
    test: Any  # with `evaluate`, and `evaluate_replay` if Kumar and Varshney ran such a case
    caveats: Sequence[str] = ()  # appended to the evidence of the fair finding

    def evaluate(self, experiments: Experiments, replay: ReplayResults | None) -> ClaimResult:
        """Return the claim's findings in the fair `experiments` and in `replay`."""
        fair_finding: Finding = self.test.evaluate(experiments[self.experiment])
        if fair_finding.evidence:
            fair_finding = fair_finding._replace(evidence=[*fair_finding.evidence, *self.caveats])
        if not hasattr(self.test, "evaluate_replay"):
            replay_finding = Finding(format_no_verdict("they ran no such case"))
        elif replay and replay.get_departures(self.experiment):
            replay_finding = self.test.evaluate_replay(replay)
        else:
            replay_finding = Finding(format_no_verdict("this run has no such replay"))
        subject = SUBJECTS[self.experiment]
        return ClaimResult(
            self.number, subject, self.statement, self.stated_in, fair_finding, replay_finding
        )
