"""The report: one self-contained HTML page, and the same page in Markdown."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from sgdlab.report.batch_figure import BATCH_FIGURE_NAME, plot_gains
from sgdlab.report.export import escape_markdown, format_value, write_csv
from sgdlab.report.figure_files import save_picture
from sgdlab.report.generated_files import list_figure_files
from sgdlab.report.sections import Section
from sgdlab.report.summary_text import Sentence
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.results.problem import ProblemResults
from sgdlab.utils.files import write_text

NO_VERDICT = "no verdict"


class Finding(NamedTuple):
    """A `verdict` on a claim, with the `scale` of the runs and the `evidence` for it."""

    verdict: str
    scale: str = ""
    evidence: Sequence[str] = ()

    @property
    def outcome(self) -> str:
        """The verdict without its reason."""
        return self.verdict.partition(": ")[0]

    @property
    def reason(self) -> str:
        """The reason why there is no verdict, if there is none."""
        return self.verdict.partition(": ")[2]


class ClaimResult(NamedTuple):
    """A claim with its findings under the fair protocol and in the replay."""

    number: str
    subject: str
    statement: str
    sources: list[str]
    fair: Finding
    replay: Finding

    @property
    def has_verdict(self) -> bool:
        """Whether either finding is a verdict."""
        return {self.fair.outcome, self.replay.outcome} != {NO_VERDICT}

    def to_csv_row(self) -> list[str]:
        """Return the values for `CLAIM_COLUMNS`."""
        row = [self.number, f"{self.subject} {self.statement}", "; ".join(self.sources)]
        for finding in (self.fair, self.replay):
            row += ["; ".join(finding.evidence), finding.verdict, finding.scale]
        return row


CLAIM_COLUMNS = [
    *("number", "statement", "sources", "evidence", "verdict", "scale"),
    *("replay_evidence", "replay_verdict", "replay_scale"),
]


class FrontMatter(NamedTuple):
    """The page's texts outside the sections. The defaults are those of a user's study."""

    profile: str
    title: str = "Which optimizer trains best?"
    answer: Sequence[Sentence] = ()
    introduction: str = (
        "Each optimizer that is tuned has the same number of training steps for its search. All "
        "then train on the same seeds: from the same weights, on the same batches."
    )
    claims: Sequence[ClaimResult] = ()  # written to claims.csv
    shown_claims: Sequence[ClaimResult] = ()  # those of `claims` that are on the page
    about_claims: str = ""
    rules: Sequence[str] = ()  # by which verdicts are reached
    deviations: Sequence[tuple[str, str, str]] = ()  # (subject, published, implemented)


def write_page(
    front_matter: FrontMatter, sections: list[Section], styles: OptimizerStyles, root: Path
) -> None:
    """Write `root`/report from `front_matter` and `sections`, with the optimizers' `styles`."""
    directory = root / "report"
    claim_rows = [claim.to_csv_row() for claim in front_matter.claims]
    write_csv(directory / "claims.csv", pd.DataFrame(claim_rows, columns=CLAIM_COLUMNS))
    for stale_file in list_figure_files(directory, BATCH_FIGURE_NAME):
        stale_file.unlink(missing_ok=True)
    panels = [section["gains"] for section in sections if section["gains"]]
    gain_figure = save_picture(plot_gains(panels, styles), directory, root) if panels else None
    is_user_study = not front_matter.answer
    # In a user's study the replay has no heading of its own, and is one of the details.
    replay = None if is_user_study else next((s for s in sections if s["name"] == "replay"), None)
    context = {
        "front_matter": front_matter,
        "is_user_study": is_user_study,
        "answer": front_matter.answer or [s["answer"] for s in sections if s["answer"]],
        "gain_figure": gain_figure,
        "ranked": [section for section in sections if section["ranking"]],
        "replay": replay,
        "details": [section for section in sections if section is not replay],
        "encode_file": lambda path: base64.b64encode((root / path).read_bytes()).decode(),
    }
    _render_template(directory / "index.html", context, autoescape=True)
    _render_template(directory / "README.md", context, finalize=escape_markdown)


def _render_template(path: Path, context: dict[str, Any], **escaping_options: Any) -> None:
    """Write `path` from the Jinja template of the same name."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        **escaping_options,
    )
    write_text(path, environment.get_template(f"{path.name}.jinja").render(context))


def write_comparison_page(results: ProblemResults, section: Section, root: Path) -> None:
    """Write `root`/report for one problem, from its `results` and its `section`."""
    write_page(FrontMatter(results.metadata.profile), [section], results.metadata, root)


def print_headlines(sections: list[Section]) -> None:
    """Print the headline values and the warnings of each of `sections`."""
    for section in sections:
        if (headline := section["headline"]) and any(headline["values"].values()):
            frame = pd.DataFrame(headline["values"]).T.map(lambda value: format_value(value, 4))
            direction = "higher" if headline.get("maximized") else "lower"
            print(f"\n{section['title']}: {headline['what']}; {direction} is better")
            print(frame.to_string())
            for warning in headline.get("warnings", ()):
                print(warning)
