"""The section `replay` of `params.yaml`. docs/replay.md explains each key."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from sgdlab.api.schema import Name, SeedCount, Value
from sgdlab.core.schedules import PlateauSchedule
from sgdlab.linreg.distributions import DISTRIBUTIONS
from sgdlab.linreg.replay import ReplayProtocol
from sgdlab.utils.errors import format_choices
from sgdlab.utils.records import Number, Record


def _validate_distribution(name: str) -> str:
    if name not in DISTRIBUTIONS:
        raise ValueError(format_choices(name, DISTRIBUTIONS))
    return name


DistributionName = Annotated[str, AfterValidator(_validate_distribution)]
HyperparametersByOptimizer = dict[Name, dict[str, Value]]


class LinregReplayEntry(Record):
    """The section `replay.linreg`."""

    seeds: SeedCount
    protocol: ReplayProtocol
    settings: dict[DistributionName, HyperparametersByOptimizer]


class ProblemReplayEntry(Record):
    """The section `replay.<problem>`, whose other keys override those of the problem's entry."""

    settings: dict[Name, HyperparametersByOptimizer]
    schedules: dict[Name, PlateauSchedule] | None = None
    divide_by: dict[Name, dict[Name, Annotated[Number, Field(gt=1)]]] = {}
    statistics: Literal["running_at_full_scale", "measured"] = "measured"
