"""The structure of `params.yaml`. docs/parameters.md explains each key."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from sgdlab.api.schema import (
    Distinct,
    ImagesEntry,
    Name,
    OptimizerEntry,
    ProblemName,
    StudyOptions,
)
from sgdlab.linreg.grid_search import GridSearchProtocol
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.reproduction.schema import DistributionName
from sgdlab.utils.device import Device
from sgdlab.utils.records import Count, Fraction, NonNegativeInteger, Positive, Record

PROFILES = ("quick", "laptop", "paper")


def _validate_user_problem_name(name: str) -> str:
    if name in BUILT_IN_PROBLEMS:
        raise ValueError("sgdlab uses this name itself; choose another")
    return name


Distributions = Annotated[list[DistributionName], Distinct]
Exponent = Annotated[Count, Field(ge=2)]
Section = dict[str, Any]  # validated after the profile has been merged into it


class KappaRange(Record):
    """The condition numbers 2**first to 2**last."""

    first: Exponent = Field(alias="from")
    last: Exponent = Field(alias="to")

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.last <= self.first:
            raise ValueError("must span at least two values of kappa, to give a slope")
        if self.last > 32:
            raise ValueError(
                "must end at 32 or below: double precision cannot resolve slower rates"
            )
        return self

    @property
    def kappas(self) -> list[int]:
        """The condition numbers, in increasing order."""
        return [2**exponent for exponent in range(self.first, self.last + 1)]


class SharedAxes(Record):
    """A grid of linear regression, of which each optimizer takes the axes that it has."""

    lr: Annotated[list[Positive], Distinct]
    momentum: Annotated[list[Fraction], Distinct]
    xi_share: Annotated[list[Annotated[Positive, Field(le=1)]], Distinct]


class LinregGrids(Record):
    """The section `linreg.grids`."""

    sources: SharedAxes
    wide: SharedAxes


class LinregSection(Record):
    """The section `linreg`: the simulated grid search."""

    distributions: Distributions
    log2_kappa: KappaRange
    protocol: GridSearchProtocol
    grids: LinregGrids


class MinibatchSection(Record):
    """The section `exact.minibatch`."""

    log2_kappa: Annotated[Exponent, Field(le=16)]
    batch_sizes: Annotated[list[Count], Distinct]
    simulated: list[Count]
    trials: Count


class DirectionCounts(Record):
    """The numbers of input directions with high and with low curvature."""

    stiff: Annotated[Count, Field(le=1000)]
    flat: Annotated[Count, Field(le=1000)]


class ExactSection(Record):
    """The section `exact`: the analysis of the expected loss."""

    distributions: Distributions
    log2_kappa: KappaRange
    slope_over: KappaRange
    minibatch: MinibatchSection
    directions: list[DirectionCounts] = []


class Params(StudyOptions):
    """The whole file."""

    profile: Literal["quick", "laptop", "paper"]
    seed: NonNegativeInteger
    device: Device
    images: ImagesEntry
    max_simulated_steps: Positive = 5e12  # per optimizer: about 15 minutes on two cores
    experiments: Annotated[list[str], Distinct] | None = None
    optimizers: Annotated[list[Name], Distinct]
    methods: dict[Name, OptimizerEntry]
    problems: dict[
        Annotated[ProblemName, AfterValidator(_validate_user_problem_name)], Section
    ] = {}
    linreg: LinregSection
    exact: ExactSection
    autoencoder: Section
    resnet: Section
    replay: dict[str, Section] = {}
    quick: dict[str, Section]
    laptop: dict[str, Section]
    paper: dict[str, Section]

    @property
    def problem_sections(self) -> dict[str, Section]:
        """The section of every problem, whether or not it runs."""
        return {name: getattr(self, name) for name in BUILT_IN_PROBLEMS} | self.problems

    @property
    def running_experiments(self) -> list[str]:
        """The names of the experiments that run."""
        return self.experiments or ["linreg", *self.problem_sections]

    def list_variants(self, problem: str) -> list[str]:
        """Return the names of the variants in the unvalidated section of `problem`."""
        variants = self.problem_sections[problem].get("variants")
        return list(variants) if isinstance(variants, dict) else []
