"""Learning-rate schedules. They are functions of the step or of the curve, and have no state."""

import math
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from sgdlab.optim.grids import Hyperparameters
from sgdlab.utils.errors import format_choices
from sgdlab.utils.records import (
    Count,
    Fraction,
    NonNegative,
    NonNegativeInteger,
    Number,
    Positive,
    Record,
)

# Each maps the completed fraction of the steps after the warm-up to a learning-rate factor.
SHAPES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


def _validate_shape(name: str) -> str:
    if name not in SHAPES:
        raise ValueError(format_choices(name, SHAPES))
    return name


class ShapedSchedule(Record):
    """A linear warm-up over the fraction `warmup` of the steps, then a decay to factor `final`."""

    shape: Annotated[str, AfterValidator(_validate_shape)]
    warmup: Fraction = 0
    final: Fraction = 0

    def get_factor(self, step: int, total_steps: int) -> float:
        """Return the learning rate's factor at zero-based `step` of `total_steps`."""
        warmup_steps = round(self.warmup * total_steps)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        factor = SHAPES[self.shape]((step - warmup_steps) / (total_steps - warmup_steps))
        return factor + self.final * (1 - factor)


class PlateauSchedule(Record):
    """Every `every` epochs, lowers the hyperparameters unless `watch` fell by over `min_fall`."""

    every: Count
    watch: str
    min_fall: Fraction
    delay: NonNegativeInteger = 0  # epochs between a check's measurement and its effect
    from_untrained: bool = True  # if false, the first check has no value to compare with
    # Either a sequence of stages...
    rates: Annotated[list[Positive], Field(min_length=1)] | None = None
    momenta: list[Fraction] = []
    stop_at_last_rate: bool = False
    # ...or a geometric decay.
    divide_by: Annotated[Number, Field(gt=1)] | None = None
    floor: NonNegative = 0

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        is_staged = self.rates is not None and self.divide_by is None and not self.floor
        has_stage_options = self.rates or self.momenta or self.stop_at_last_rate
        is_geometric = self.divide_by is not None and not has_stage_options
        if not (is_staged or is_geometric):
            raise ValueError("must have either rates and momenta, or divide_by and floor")
        if any(values != sorted(set(values))[::-1] for values in (self.rates or [], self.momenta)):
            raise ValueError("must list its rates and momenta in decreasing order")
        return self


def _parse_schedule(value: Any) -> Any:
    """Select the schedule's class, so that invalid input gets one class's errors and not both."""
    if value is None or isinstance(value, Record):
        return value
    if isinstance(value, dict) and value.keys() & PlateauSchedule.model_fields:
        return PlateauSchedule.model_validate(value)
    return ShapedSchedule.model_validate({"shape": value} if isinstance(value, str) else value)


Schedule = Annotated[ShapedSchedule | PlateauSchedule | None, BeforeValidator(_parse_schedule)]


def apply_plateau_schedule(
    schedule: PlateauSchedule,
    initial: Hyperparameters,
    history: Sequence[float],
    floor_reference_lr: float | None = None,
    stall_counts: list[int] | None = None,
) -> Hyperparameters:
    """Return the next epoch's `lr`, and its `momentum` if `schedule` changes that of `initial`.

    `history` holds the watched value after 0, 1, 2, … epochs. `floor_reference_lr` is the initial
    learning rate for which `schedule.floor` is stated. `stall_counts` caches the number of stalls
    up to each check, between calls in which `history` only grows.
    """
    first_epoch = 0 if schedule.from_untrained else schedule.every
    counts = [] if stall_counts is None else stall_counts
    checks = range(first_epoch + schedule.every, len(history) - schedule.delay, schedule.every)
    for epoch in checks[len(counts) :]:
        previous, current = history[epoch - schedule.every], history[epoch]
        is_stall = current >= previous * (1 - math.copysign(schedule.min_fall, previous))
        counts.append(sum(counts[-1:]) + is_stall)
    stall_count = sum(counts[-1:])
    if schedule.divide_by:
        scale = initial["lr"] / floor_reference_lr if floor_reference_lr else 1
        floor = min(schedule.floor * scale, initial["lr"])
        return {"lr": max(initial["lr"] * schedule.divide_by**-stall_count, floor)}
    stages = _list_stages(schedule, initial)
    return stages[min(stall_count, len(stages) - 1)]


def _list_stages(schedule: PlateauSchedule, initial: Hyperparameters) -> list[Hyperparameters]:
    """Return the stages, with `rates` scaled to start at `initial` and the lower `momenta`."""
    listed_rates = schedule.rates or []
    rates = [rate * (initial["lr"] / listed_rates[0]) for rate in listed_rates]
    if "momentum" not in initial:
        return [{"lr": rate} for rate in rates]
    momenta = [initial["momentum"], *(m for m in schedule.momenta if m < initial["momentum"])]
    stages = [{"lr": rate, "momentum": momentum} for rate in rates for momentum in momenta]
    return stages[: len(stages) - len(momenta) + 1] if schedule.stop_at_last_rate else stages
