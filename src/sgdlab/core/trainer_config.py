"""The configuration that a trainer receives. docs/parameters.md explains each option."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from sgdlab.core.schedules import Schedule
from sgdlab.optim.spec import OptimizerSpec, has_kernel
from sgdlab.utils.device import Device
from sgdlab.utils.records import Count, Fraction, NonNegative, Positive, Record


class WeightAveraging(Record):
    """An average of the weights: exponential with `decay`, or uniform over the `last` fraction."""

    decay: Annotated[Fraction, Field(gt=0)] | None = None
    last: Annotated[Positive, Field(le=1)] | None = None

    @model_validator(mode="after")
    def _require_one_kind(self) -> Self:
        if (self.decay is None) == (self.last is None):
            raise ValueError("must have either decay or last")
        return self

    def get_update_weight(self, step: int, total_steps: int) -> float:
        """Return the weight of the newest parameters, after zero-based `step` of `total_steps`."""
        if self.decay:
            # Bias-corrected as Adam's moments are, so that the initial parameters never count.
            return (1 - self.decay) / (1 - self.decay ** (step + 1))
        first_averaged_step = total_steps - round(total_steps * (self.last or 0))
        return 1 / max(1, step + 1 - first_averaged_step)


class TrainingOptions(Record):
    """The options that a problem's entry, a profile and a variant may each set."""

    schedule: Schedule = None
    weight_decay: NonNegative = 0
    decay_on: Literal["all", "matrices"] = "all"
    clip: Positive | None = None
    average: WeightAveraging | None = None
    keep_weights: bool = False
    precision: Literal["fp32", "bf16"] = "fp32"
    threads: Count = 1
    shuffle: bool = True
    last_batch: Literal["drop", "keep"] = "drop"
    measure: Literal["during_epoch", "after_epoch"] = "during_epoch"  # the training loss
    restart_optimizer: bool = False
    statistics_images: Count | None = 1024  # None evaluates with BatchNorm's running averages


class TrainerConfig(TrainingOptions):
    """How a problem is trained: the part of a `RunConfig` that the problem's hooks may read."""

    optimizer: OptimizerSpec
    seed: int
    batch_size: int
    device: Device = "cpu"
    kernels: bool = True
    compiled: bool = False  # `Problem.trainer` replaces the PyTorch trainer
    prefers_gpu: bool = False  # if one is available, and then always with the PyTorch trainer
    # A plateau schedule's floor is multiplied by lr / floor_reference_lr.
    floor_reference_lr: float | None = None
    maximize_watch: bool = False  # higher is better for the column that a plateau schedule watches

    @property
    def supports_kernels(self) -> bool:
        """Whether the compiled CPU optimizers implement every option of this configuration."""
        is_supported = (self.precision, self.decay_on) == ("fp32", "all")
        is_supported &= not (self.clip or self.average)
        return is_supported and has_kernel(self.optimizer) and self.device != "cuda"

    def count_steps_per_epoch(self, sample_count: int) -> int:
        """Return the number of batches in one pass over `sample_count` samples."""
        full_batch_count, remainder = divmod(sample_count, self.batch_size)
        return full_batch_count + bool(remainder and self.last_batch == "keep")
