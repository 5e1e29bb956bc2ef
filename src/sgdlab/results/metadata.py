"""What tables, figures and verdicts need to know about an experiment, besides its runs."""

from typing import Annotated, ClassVar

from pydantic import Field

from sgdlab.core.presentation import Presentation
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.utils.records import Positive, Record

# By distribution or variant, then by optimizer: how a replayed run differs from the authors'.
Departures = dict[str, dict[str, list[str]]]


class LinearMetadata(OptimizerStyles):
    """The metadata of the linear-regression experiment."""

    name: ClassVar[str] = "linreg"
    # By search: the stem of its file in `metrics/`.
    metrics_files: ClassVar = {"sources": "linreg", "wide": "linreg_wide", "exact": "exact"}

    profile: str
    linear_optimizers: list[str]  # those that have coefficients
    distributions: list[str]
    exact_distributions: list[str]
    slope_kappas: list[int]
    focus_kappa: int
    # Kidambi et al.'s slopes by distribution, for the optimizers whose search follows theirs.
    iclr_slopes: dict[str, dict[str, float]] = {}


class VariantMetadata(Record):
    """The batch size, length and schedule of one variant of a problem."""

    batch_size: int
    epochs: int
    averaged_epochs: int = 1  # the last epochs, whose mean is a run's final value
    untuned: list[str] = []  # the optimizers that begin at the variant's `start`
    schedule: str = ""  # "decay", "ladder" or a shape
    schedule_text: str = ""
    anneals: bool = False  # the learning rate falls to zero, step by step
    training_digest: str = ""  # equal for variants with equal training options


class Margins(Record):
    """The equivalence margins: a difference within them counts as none."""

    loss: Annotated[Positive, Field(lt=1)] = 0.02  # relative to the loss
    error: Annotated[Positive, Field(lt=1)] = 0.003  # for a metric that is a fraction of samples


class ComparisonMetadata(OptimizerStyles):
    """The metadata of a comparison of optimizers on one problem."""

    name: str
    profile: str
    seeds: int
    variants: dict[str, VariantMetadata]
    presentation: Presentation
    score: str  # the column that the tuner optimizes
    maximize: list[str] = []  # the metrics, without a split prefix, for which higher is better
    data_source: str = ""  # the `source` argument of a built-in problem
    target: float | None = None  # of the score
    margins: Margins = Margins()
    margin: float | None = None  # in the headline's units; overrides `margins`
    has_averaged_epochs: bool = False  # the entry sets `averaged_epochs`
    figures_problem: ProblemSpec | None = None  # the problem, if it overrides `figures`
    figures_code_digest: str = ""
    # Set by the tables: a user's class draws further figures, and they do not name that class.
    has_user_figures: bool = False

    def is_maximized(self, column: str) -> bool:
        """Return whether higher values of `column` are better."""
        return column.partition("_")[2] in self.maximize

    def get_sign(self, column: str) -> int:
        """Return the factor, +1 or −1, that makes lower values of `column` the better ones."""
        return -1 if self.is_maximized(column) else 1

    def get_variant_title(self, variant: str) -> str:
        """Return the display name of `variant`, which includes its batch size."""
        size = self.variants[variant].batch_size
        return f"batch {size}" if variant == f"batch{size}" else f"{variant} (batch {size})"


class ReplayMetadata(OptimizerStyles):
    """The metadata of the replay of Kumar and Varshney's runs."""

    name: ClassVar[str] = "replay"

    departures: dict[str, Departures]  # by experiment; its keys are the replayed cells
    problems: dict[str, ComparisonMetadata]  # those that were replayed


ExperimentMetadata = ComparisonMetadata | LinearMetadata | ReplayMetadata
