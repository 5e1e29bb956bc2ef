"""The interface of a problem: a model, its data and its loss. docs/own-problem.md is the guide."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray

from sgdlab.core.presentation import FigureResults, Picture, Presentation
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.seeds import create_rng

if TYPE_CHECKING:
    from torch import Tensor, nn

    from sgdlab.core.trainer_config import TrainerConfig
    from sgdlab.data.prepared import Data
    from sgdlab.optim.grids import Hyperparameters

# [step, 1 + draws, sample]: each sample's index, then the random integers of its augmentation.
Batches = NDArray[np.int64]


class ProblemMetadata(NamedTuple):
    """What the planner needs to know about a problem. By default it probes the problem for it."""

    sizes: dict[str, int]  # the sample count of each split
    metrics: tuple[str, ...]  # including "loss"
    step_seconds: float = 1e-3  # an estimate, until runs have been timed
    sample_seconds: float = 0  # added to a step for each of its samples
    step_bytes: int = 0  # a lower bound on a step's memory
    sample_bytes: int = 0  # added to that for each sample


class WeightedMean(float):
    """The mean `total / weight`, which enters a larger mean with its `weight`."""

    weight: float

    def __new__(cls, total: float, weight: float) -> Self:
        mean = super().__new__(cls, total / weight if weight else 0)
        mean.weight = weight
        return mean


class Trainer(Protocol):
    """A model and its optimizer, as the training loop uses them."""

    @property
    def ran_on(self) -> dict[str, str]:
        """The entries of the run's result that name its hardware, such as `device`."""

    def adjust(self, changes: "Hyperparameters", /) -> None:
        """Apply the hyperparameters `changes` to the following steps."""

    def restart_optimizer(self) -> None:
        """Clear the optimizer's state, and restore the run's initial hyperparameters."""

    def train(self, batches: Batches, first_step: int, rates: list[float] | None, /) -> float:
        """Take a step on each of `batches`. Return the mean loss, or NaN after divergence.

        `first_step` is the global index of the first step, and `rates`, unless None, holds each
        step's learning rate. Each step has the weight 1, unless the result is a `WeightedMean`.
        """

    def evaluate(self, splits: list[str], /) -> dict[str, float]:
        """Return each metric on each of `splits`, under the key `<split>_<metric>`."""

    def samples(self) -> Any:
        """Return the result of `Problem.samples` for the current model."""

    def weights(self) -> dict[str, "Tensor"]:
        """Return the evaluated model's state dict, on the CPU."""

    def dump(self) -> bytes | None:
        """Return the state of model and optimizer, or None if it cannot be restored exactly."""

    def restore(self, state: bytes, /) -> None:
        """Load a `state` that `dump` returned."""


class Problem:
    """Subclass it, and define `data`, `model` and `loss`. The entry's `args` go to `__init__`."""

    score = "validation_loss"  # the column that tuning minimizes, unless `maximize` lists it
    entry_defaults: ClassVar[dict[str, Any]] = {}  # for the keys that its entry omits
    # Whether a step may be captured as a CUDA graph. With None, sgdlab traces steps to decide.
    replayable: bool | None = None
    faster_on_gpu = False  # whether PyTorch on a GPU is faster than `trainer` on a CPU
    seed_labels: tuple[Any, ...] = (0,)  # set by sgdlab, for `stream`

    def __init_subclass__(cls) -> None:
        if cls.replayable and "replayable" not in vars(cls):  # a subclass may change the step
            cls.replayable = None

    def data(self, rng: np.random.Generator) -> Mapping[str, Any]:
        """Return the splits train, validation and test, with all randomness drawn from `rng`.

        Each is a tuple of tensors that share their first dimension. This method runs once, and the
        attributes that it sets on `self` are available in every run.
        """
        raise NotImplementedError(f"{type(self).__name__} has no method data(self, rng)")

    def model(self, data: Mapping[str, Any]) -> "nn.Module":
        """Return a new model for the splits `data`. torch is seeded before the call."""
        raise NotImplementedError(f"{type(self).__name__} has no method model(self, data)")

    def loss(self, model: Any, *batch: Any, **_: Any) -> "Tensor":
        """Return the mean loss of `model` on `batch`, as a scalar tensor."""
        raise NotImplementedError(f"{type(self).__name__} has no method loss(self, model, x, y)")

    # Optional hooks.

    def metrics(self, model: Any, *batch: Any, **_: Any) -> Mapping[str, Any]:
        """Return further means of `model` over the evaluation `batch`, by name.

        If they include `loss`, evaluation does not call the method `loss`.
        """
        return {}

    def count_targets(self, *batch: Any, **_: Any) -> "int | float | Tensor":
        """Return the weight of `batch` in a mean, such as its number of unpadded tokens."""
        return len(batch[0])

    def compute_split_metrics(
        self, model: Any, batches: Sequence[tuple["Tensor", ...]]
    ) -> Mapping[str, Any]:
        """Return metrics of `model` that are not means, such as AUC, over a split's `batches`.

        The batches are in stored order. The results replace entries of `metrics` of the same name.
        """
        return {}

    def augment(self, *batch: Any, **_: Any) -> tuple[Any, ...]:
        """Return the training `batch` as `loss` receives it. torch is seeded before the call."""
        return batch

    def parameter_groups(self, model: Any) -> Iterable[dict[str, Any]]:
        """Return disjoint groups of `model`: `params`, with `weight_decay`, `lr_scale` or `hidden`.

        `hidden` says whether an optimizer for hidden layers, such as Muon, trains them.
        """
        return []

    def chance(self, data: Mapping[str, Any]) -> Mapping[str, float]:
        """Return, by column, the chance levels that a run must beat. `data` holds NumPy arrays.

        Without any, a run has learned if its final score is better than the untrained model's.
        """
        return {}

    def evaluation_batch(self, device: str) -> int:
        """Return the batch size for evaluation on `device`, which is "cpu" or "cuda"."""
        return 128

    def samples(self, model: Any, data: Mapping[str, Any]) -> Any:
        """Return a JSON-serializable value for `figures`, from the first seed's trained `model`.

        `data` holds the splits.
        """
        return None

    @exclude_from_cache_key
    def figures(self, results: FigureResults) -> Iterable[Picture]:
        """Return further figures for the report, drawn from `results`."""
        return []

    @exclude_from_cache_key
    def presentation(self) -> Presentation:
        """Return the titles, labels and columns with which the report shows this problem."""
        return Presentation()

    def stream(self, *labels: str | int) -> np.random.Generator:
        """Return a generator for the purpose that `labels` name, equal for every optimizer."""
        return create_rng(*self.seed_labels, *labels)

    # Optional hooks for speed.

    @exclude_from_cache_key
    def get_metadata(self) -> ProblemMetadata | None:
        """Return a built-in problem's metadata. The planner probes any other problem instead."""
        return None

    def draw_augmentations(self, indices: NDArray[np.int64], rng: np.random.Generator) -> Batches:
        """Return the [step, sample] `indices` stacked with random integers from `rng`.

        `augment` receives those integers after the batch's tensors.
        """
        return indices[:, None]

    def accelerate(self, model: Any, config: "TrainerConfig", device: str) -> "nn.Module":
        """Return a model equivalent to `model`, with faster layers for `config` on `device`.

        `kernels: false` skips this call.
        """
        return model  # type: ignore[no-any-return]

    def compiles(self, config: "TrainerConfig") -> bool:
        """Return whether `trainer` supports `config`. On a CPU, such runs execute as threads."""
        return False

    def trainer(
        self, config: "TrainerConfig", hyperparameters: "Hyperparameters", data: "Data"
    ) -> Trainer:
        """Return the trainer that replaces PyTorch's, for `config`, `hyperparameters`, `data`."""
        raise NotImplementedError
