"""The task of one training run: it builds the problem and a trainer, and runs the loop."""

import base64
import io
import math
import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, ClassVar

from sgdlab.core.checkpoints import Checkpoint
from sgdlab.core.problem import Problem, Trainer
from sgdlab.core.run_config import RunConfig
from sgdlab.core.tasks import (
    ATTACHMENT_KEY,
    DurationEstimate,
    MeasuredDuration,
    ResourceRequirements,
    Task,
)
from sgdlab.data.prepared import Data
from sgdlab.optim.grids import Hyperparameters
from sgdlab.training.loop import LoopConfig, run_training_loop
from sgdlab.utils.classes import require_unchanged_class, require_unchanged_kernels
from sgdlab.utils.code_digests import exclude_from_cache_key
from sgdlab.utils.device import select_device
from sgdlab.utils.digests import compute_digest
from sgdlab.utils.errors import StudyError
from sgdlab.utils.global_state import isolate_global_state
from sgdlab.utils.stopwatch import stopwatch

RunResult = dict[str, Any]
_user_code_lock = threading.Lock()
# Digests of the signatures that this process has verified. Their runs are checked at the end only.
_verified_signatures = set[str]()


class TrainingRun(Task):
    """A final run with the seed index `replicate`, or a tuning trial if `replicate` is None.

    No trial shares its random streams with a final run.
    """

    config: RunConfig
    hyperparameters: Hyperparameters
    epochs: int
    replicate: int | None = None
    trial_seed: int = 0
    prune_above: float | None = None  # see `loop.should_prune`
    epoch_seconds: float = 1  # an estimate
    successor_epochs: int = 0  # of the longest chain of runs that wait for this one

    fields_excluded_from_key: ClassVar[Any] = {
        "epoch_seconds": True,
        "successor_epochs": True,
        "config": {"keep_weights": True, "optimizer": {"name"}},
    }

    def execute(self, data: Data | None, checkpoint: Checkpoint) -> RunResult:
        """Train on `data`, resuming from `checkpoint`, and return the curve and how it ended."""
        assert data
        config = self.config
        try:
            uses_gpu = (
                config.compiled and config.prefers_gpu and select_device(config.device) == "cuda"
            )
            if uses_gpu and checkpoint.path:
                # The compiled trainer and the PyTorch trainer cannot read each other's state.
                checkpoint.path = checkpoint.path.with_suffix(".gpu.epoch")
            with _verify_signatures(config, data, checkpoint):
                if config.compiled and not uses_gpu:
                    return self._train_compiled(data, checkpoint)
                return self._train_with_torch(data, checkpoint)
        except Exception as error:
            error.add_note(f"while training {config.optimizer.name} with {self.hyperparameters}")
            raise

    def build_problem(self, data: Data) -> Problem:
        """Return the problem for `data`. Its streams are equal for every optimizer."""
        label = f"trial{self.trial_seed or ''}" if self.replicate is None else self.replicate
        return self.config.problem.build(self.config.seed, label, data=data)

    def count_total_steps(self, data: Data) -> int:
        """Return the number of steps in the whole run on `data`."""
        return self.epochs * self.config.count_steps_per_epoch(data.sizes["train"])

    @property
    def keeps_weights(self) -> bool:
        """Whether the result has the trained weights as its attachment."""
        return self.config.keep_weights and self.replicate is not None

    def _train_compiled(self, data: Data, checkpoint: Checkpoint) -> RunResult:
        with nullcontext() if self.config.problem.is_built_in else _isolate_user_code(self.config):
            problem = self.build_problem(data)
            trainer = problem.trainer(self.config, self.hyperparameters, data)
        return self._train(problem, data, trainer, checkpoint)

    def _train_with_torch(self, data: Data, checkpoint: Checkpoint) -> RunResult:
        from sgdlab.training.compute_context import configure_compute_context

        trainer_class = _import_torch_trainer()
        with configure_compute_context(self.config), isolate_global_state():
            problem, total_steps = self.build_problem(data), self.count_total_steps(data)
            trainer = trainer_class(problem, self.config, self.hyperparameters, data, total_steps)
            return self._train(problem, data, trainer, checkpoint)

    def _train(
        self, problem: Problem, data: Data, trainer: Trainer, checkpoint: Checkpoint
    ) -> RunResult:
        if not self.config.optimizer.resumable:
            checkpoint.path = None
        loop = LoopConfig(
            self.hyperparameters,
            total_steps=self.count_total_steps(data),
            evaluation_interval=self.config.count_steps_per_epoch(data.sizes["train"]),
            is_trial=self.replicate is None,
            prune_above=self.prune_above,
        )
        curve, diverged, pruned = run_training_loop(
            loop, self.config, problem, data, trainer, checkpoint
        )
        result = {"settings": self.hyperparameters, "diverged": diverged, "curve": curve}
        result |= trainer.ran_on
        if loop.is_trial:
            result |= {"dropped": pruned, "chance": data.split_statistics.get("chance", {})}
        if self.replicate == 0 and not diverged and (samples := trainer.samples()) is not None:
            result["samples"] = samples
        if self.keeps_weights:
            import torch

            torch.save(trainer.weights(), buffer := io.BytesIO())
            result[ATTACHMENT_KEY] = base64.b64encode(buffer.getvalue()).decode()
        return result

    @exclude_from_cache_key
    def get_code_modules(self) -> tuple[str, ...]:
        """Return this module, and the PyTorch trainer's if the run may use it."""
        may_use_torch = self.config.prefers_gpu or not self.config.compiled
        return (__name__, "sgdlab.training.torch_trainer") if may_use_torch else (__name__,)

    @exclude_from_cache_key
    def require_unchanged_code(self, code_digest: str) -> None:
        """Check `code_digest`, and that problem, kernels and optimizer have the planned code."""
        super().require_unchanged_code(code_digest)
        config = self.config
        for spec in (config.problem, config.optimizer):
            if spec.path:
                require_unchanged_class(spec.path, spec.code)
        require_unchanged_kernels(config.problem.path, config.kernel_code, config.prefers_gpu)

    @exclude_from_cache_key
    def get_placeholder_result(self) -> RunResult:
        """Return a finished run in which every metric is infinite."""
        return {"diverged": False, "curve": [defaultdict(lambda: math.inf)], "chance": {}}

    @property
    @exclude_from_cache_key
    def duration_estimate(self) -> DurationEstimate:
        """The estimated duration of all epochs."""
        return DurationEstimate(get_duration_kind(self.config), self.epochs * self.epoch_seconds)

    @exclude_from_cache_key
    def get_partial_progress(self, elapsed_seconds: list[float]) -> MeasuredDuration | None:
        """Return the completed epochs' estimate and duration, given their `elapsed_seconds`."""
        # The first entry is the untrained model's evaluation, and may include compilation.
        if (epoch_count := len(elapsed_seconds) - 1) < 1:
            return None
        estimate = self.duration_estimate._replace(seconds=epoch_count * self.epoch_seconds)
        return MeasuredDuration(estimate, elapsed_seconds[-1] - elapsed_seconds[0])

    @property
    @exclude_from_cache_key
    def successor_seconds(self) -> float:
        """The estimated duration of `successor_epochs`."""
        return self.successor_epochs * self.epoch_seconds

    @property
    @exclude_from_cache_key
    def requirements(self) -> ResourceRequirements:
        """The device, threads and files that the run needs."""
        config = self.config
        return ResourceRequirements(
            gpu=config.prefers_gpu,
            compiled=config.compiled,
            threads=config.threads,
            files=tuple(config.problem.files),
            attachment=self.keeps_weights,
        )


@exclude_from_cache_key
def get_duration_kind(config: RunConfig) -> str:
    """Return an identifier that `config` shares with the runs whose steps take about as long."""
    options = config.model_dump(
        include={"batch_size", "compiled", "device", "precision", "threads"}
    )
    optimizer = config.optimizer.path or config.optimizer.linear
    return compute_digest([config.problem.path, config.problem.args, optimizer, options])[:12]


@exclude_from_cache_key
def _import_torch_trainer() -> Any:
    """Return `TorchTrainer`. `get_code_modules` adds it to the keys of the runs that use it."""
    from sgdlab.training.torch_trainer import TorchTrainer

    return TorchTrainer


@contextmanager
def _isolate_user_code(config: RunConfig) -> Iterator[None]:
    """Hold the lock on the global settings and generators, and restore the settings on exit."""
    from sgdlab.training.compute_context import configure_compute_context

    with _user_code_lock, configure_compute_context(config), isolate_global_state():
        yield


@contextmanager
@exclude_from_cache_key
def _verify_signatures(config: RunConfig, data: Data, checkpoint: Checkpoint) -> Iterator[None]:
    """Check the user's code against its planned signatures, before and after the run."""
    digest = compute_digest(config.model_dump(include={"problem", "optimizer"}, mode="json"))
    if digest not in _verified_signatures:
        _require_planned_behavior(config, data)
        _verified_signatures.add(digest)
    yield
    try:
        _require_planned_behavior(config, data)
    except StudyError:
        _verified_signatures.discard(digest)
        if checkpoint.path:  # its last steps may have read the changed input
            checkpoint.path.unlink(missing_ok=True)
        raise


@exclude_from_cache_key
def _require_planned_behavior(config: RunConfig, data: Data) -> None:
    """Raise a StudyError if a signature differs. The run's duration excludes this check."""
    if not (config.problem.signature or config.optimizer.signature):
        return
    from sgdlab.optim.signature import require_unchanged_steps
    from sgdlab.training.problem_signature import require_planned_behavior

    stopwatch.pause()
    try:
        with _isolate_user_code(config):
            require_planned_behavior(config.problem, data)
            if config.optimizer.signature:
                require_unchanged_steps(config.optimizer, config.optimizer.signature)
    finally:
        stopwatch.resume()
