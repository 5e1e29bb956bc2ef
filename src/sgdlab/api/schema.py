"""The entries that describe a problem and an optimizer. docs/parameters.md explains each key."""

import math
import re
import unicodedata
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter

from sgdlab.core.trainer_config import TrainingOptions
from sgdlab.optim.spec import CLASS_PATH_PATTERN, Fallback
from sgdlab.problems.images import ImageSize
from sgdlab.results.metadata import Margins
from sgdlab.utils.device import Device
from sgdlab.utils.records import Count, Fraction, NonNegativeInteger, Number, Positive, Record

LINEAR_GRID_NAMES = ("sources", "wide")
# These name other results or grids.
RESERVED_NAMES = {
    "linreg",
    "linreg_wide",
    "linear",
    "exact",
    "report",
    "default",
    "sources",
    "wide",
}


def _validate_name(name: str) -> str:
    # Names become parts of stage names, paths and commands. A dash joins them in stage names.
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name):
        raise ValueError("must be lower-case letters, digits and _, starting with a letter")
    return name


def _validate_problem_name(name: str) -> str:
    if name in RESERVED_NAMES or name.partition("_")[0] == "replay":
        raise ValueError("sgdlab uses this name itself; choose another")
    return name


def _normalize_label(label: str) -> str:
    label = "".join(map(_normalize_character, unicodedata.normalize("NFC", label)))
    label = re.sub(" +", " ", label).strip()
    if not (0 < len(label) <= 40 and label.isprintable()):
        raise ValueError("must be plain text of 1 to 40 characters, such as β₁ = 0.9")
    return label


def _normalize_character(character: str) -> str:
    """Replace typographic variants in pasted text, which LaTeX or the figures' font may lack."""
    category = unicodedata.category(character)
    if category.startswith("Z") or character == "\t":
        return " "
    # Zero-width spaces, soft hyphens, byte order marks, direction marks and variation selectors.
    if category == "Cf" or "\ufe00" <= character <= "\ufe0f":
        return ""
    if character in "\u2010\u2011\u2012\u2212":  # hyphens, the figure dash and the minus sign
        return "-"
    is_ligature_or_full_width = (
        "\ufb00" <= character <= "\ufb06" or "\uff01" <= character <= "\uff5e"
    )
    return unicodedata.normalize("NFKC", character) if is_ligature_or_full_width else character


def _validate_distinct(values: list[Any]) -> list[Any]:
    if not values:
        raise ValueError("must list at least one value")
    for index, value in enumerate(values):
        if value in values[:index]:
            raise ValueError(f"must not list {value} twice")
    return values


def _validate_json_value(value: Any) -> Any:
    """A user's value must survive a round trip through the job's JSON file."""
    if isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            _validate_json_value(item)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError("must be finite")
    elif not isinstance(value, str | int | float | None):
        raise ValueError("must be a number, text, true, false, null or a list of those")
    return value


def _validate_epochs(value: Any) -> Any:
    expected_type = dict[str, EpochCount] if isinstance(value, dict) else EpochCount
    return TypeAdapter(expected_type).validate_python(value)


EpochCount = Annotated[Count, Field(le=100_000)]
SeedCount = Annotated[Count, Field(le=1000)]
ThreadCount = Annotated[Count, Field(le=1024)]
Distinct = AfterValidator(_validate_distinct)
Name = Annotated[str, AfterValidator(_validate_name)]
ProblemName = Annotated[Name, AfterValidator(_validate_problem_name)]
Value = Annotated[Any, AfterValidator(_validate_json_value)]
Axis = Annotated[
    list[Value], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Distinct
]
EpochsByVariant = Annotated[int | dict[str, int], PlainValidator(_validate_epochs)]


class OptimizerEntry(Record):
    """An entry under `methods`."""

    label: Annotated[str, AfterValidator(_normalize_label)] | None = None
    path: str | None = Field(None, alias="class", pattern=CLASS_PATH_PATTERN)
    fixed: dict[str, Value] = {}
    lr_scale: Positive | None = None
    fallback: Fallback | None = None
    grids: dict[str, dict[str, Axis]] = {}


class StartingPoint(Record):
    """The hyperparameters at which a variant runs the built-in linear optimizers, untuned."""

    lr: Positive
    momentum: Fraction


class VariantEntry(TrainingOptions):
    """An entry under a problem's `variants`."""

    batch_size: Count
    start: StartingPoint | None = None
    threads: ThreadCount = 1
    averaged_epochs: EpochCount | None = None  # the replay uses the problem's instead
    trial_epochs: EpochCount | None = None  # overrides `tuning.epochs`


class TuningBudget(Record):
    """A problem's `tuning`: the budget of each optimizer's search."""

    trials: Annotated[Count, Field(le=1000)] = 12
    epochs: EpochCount = 0  # default: a third of the variant's
    refine: Annotated[NonNegativeInteger, Field(le=1000)] | None = None  # default: 4 × `confirm`
    confirm: Annotated[NonNegativeInteger, Field(le=250)] = 2


class ProblemEntry(TrainingOptions):
    """A problem's entry, after the profile has been merged into it."""

    path: str = Field(alias="class", pattern=CLASS_PATH_PATTERN)
    args: dict[str, Value] = {}
    files: list[str] = []
    variants: Annotated[dict[Name, VariantEntry], Field(min_length=1)]
    epochs: EpochsByVariant
    averaged_epochs: EpochsByVariant | None = None
    seeds: SeedCount = 5
    threads: ThreadCount = 1
    tuning: TuningBudget = TuningBudget()
    score: str | None = None
    headline: str | None = None
    maximize: list[str] = []
    target: Number | None = None
    margin: Positive | None = None


class ImagesEntry(Record):
    """The user's images, for `source: folder`."""

    folder: Annotated[str, Field(min_length=1)]
    name: str
    size: ImageSize
    flip: bool


class StudyOptions(Record):
    """The top-level keys that apply to every problem."""

    profile: str = ""
    seed: NonNegativeInteger = 0
    device: Device = "auto"
    kernels: bool = True
    margins: Margins = Margins()
    images: ImagesEntry | None = None
