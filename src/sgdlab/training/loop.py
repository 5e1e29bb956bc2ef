"""The training loop, which every problem and every trainer goes through."""

import math
from typing import NamedTuple

from sgdlab.core.batches import iterate_batches
from sgdlab.core.checkpoints import Checkpoint
from sgdlab.core.problem import Problem, Trainer, WeightedMean
from sgdlab.core.run_config import RunConfig
from sgdlab.core.schedules import PlateauSchedule, ShapedSchedule, apply_plateau_schedule
from sgdlab.data.prepared import Data
from sgdlab.optim.grids import Hyperparameters
from sgdlab.utils.errors import StudyError

# One row for the untrained model, then one for each evaluation interval.
Curve = list[dict[str, float]]
# A column that only trials have: the mean loss of the interval's steps, which needs no evaluation.
STEP_LOSS = "step_loss"


class LoopConfig(NamedTuple):
    """The arguments of `run_training_loop` that differ between the runs of one `RunConfig`."""

    hyperparameters: Hyperparameters
    total_steps: int
    evaluation_interval: int  # in steps; it also times pruning, checkpoints and plateau checks
    is_trial: bool = False
    prune_above: float | None = None  # a threshold for `STEP_LOSS`


class LoopResult(NamedTuple):
    """A run's `curve`, and the reason why it ends before `total_steps`, if it does."""

    curve: Curve
    diverged: bool = False
    pruned: bool = False


def run_training_loop(
    loop: LoopConfig,
    config: RunConfig,
    problem: Problem,
    data: Data,
    trainer: Trainer,
    checkpoint: Checkpoint,
) -> LoopResult:
    """Train `trainer` on the `data` of `problem` as `loop` and `config` say, from `checkpoint` on.

    A run has diverged once its parameters, or its losses on all evaluated splits, are not finite.
    """
    hyperparameters, total_steps, interval = loop[:3]
    schedule, sample_count = config.schedule, data.sizes["train"]
    steps_per_epoch = config.count_steps_per_epoch(sample_count)

    curve: Curve = checkpoint.resume(trainer.restore) or []
    if not curve:
        metrics = _evaluate(loop, config, data, trainer, step=0)
        curve.append({"epoch": 0, **(metrics or {}), "steps": 0})
        checkpoint.record_epoch()

    step, plateau_history = int(curve[-1]["steps"]), _PlateauHistory([], [])
    scheduled, loss_sum, weight_sum = {"lr": hyperparameters["lr"]}, 0.0, 0.0
    for batches in iterate_batches(
        problem, config, sample_count, range(step, total_steps), interval
    ):
        # Set the hyperparameters for these steps.
        if config.restart_optimizer and step % steps_per_epoch == 0:
            trainer.restart_optimizer()
        rates = None
        if isinstance(schedule, ShapedSchedule):
            steps = range(step, step + len(batches))
            rates = [hyperparameters["lr"] * schedule.get_factor(s, total_steps) for s in steps]
            scheduled = {"lr": rates[-1]}
        elif isinstance(schedule, PlateauSchedule) and step % interval == 0:
            scheduled = plateau_history.apply_schedule(schedule, config, hyperparameters, curve)
            trainer.adjust(scheduled)

        # Train.
        loss = trainer.train(batches, step, rates)
        weight = loss.weight if isinstance(loss, WeightedMean) else len(batches)
        loss_sum, weight_sum = loss_sum + loss * weight, weight_sum + weight
        step += len(batches)
        if step % interval and step < total_steps:
            continue

        # Evaluate, and add a row to the curve.
        mean_loss = loss_sum / weight_sum if weight_sum else math.nan
        loss_sum = weight_sum = 0.0
        is_finite = all(map(math.isfinite, [mean_loss, *scheduled.values()]))
        if not is_finite or (metrics := _evaluate(loop, config, data, trainer, step)) is None:
            return LoopResult(curve, diverged=True)
        row = {"epoch": step // steps_per_epoch, **scheduled}
        if loop.is_trial:
            row[STEP_LOSS] = mean_loss
        if config.measure == "during_epoch":
            row["train_loss"] = mean_loss
        curve.append(row | metrics | {"steps": step})
        checkpoint.record_epoch()

        # Prune, or save a checkpoint.
        if should_prune(loop, step, mean_loss):
            return LoopResult(curve, pruned=True)
        if step < total_steps and checkpoint.path and (state := trainer.dump()):
            checkpoint.save(curve, state)
    return LoopResult(curve)


def should_prune(loop: LoopConfig, step: int, mean_loss: float) -> bool:
    """Return whether `mean_loss` at `step` exceeds `loop.prune_above`.

    Pruning starts after a third of the run and two evaluations, and spares a finished run.
    """
    first_step = max(2 * loop.evaluation_interval, loop.total_steps / 3)
    if loop.prune_above is None or not first_step <= step < loop.total_steps:
        return False
    return mean_loss > loop.prune_above


def _evaluate(
    loop: LoopConfig, config: RunConfig, data: Data, trainer: Trainer, step: int
) -> dict[str, float] | None:
    """Return the finite metrics at `step`, or None if no evaluated split has a finite loss."""
    if not (splits := _select_splits(loop, config, data, step)):
        return {}
    metrics = trainer.evaluate(splits)
    finite_metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
    if any(f"{split}_loss" in finite_metrics for split in splits):
        return finite_metrics
    # With BatchNorm's initial running averages, an untrained model may overflow.
    if step == 0 and config.statistics_images:
        raise StudyError(
            f"the untrained model of {config.problem.display_name} has no finite loss: {metrics}"
        )
    return None


def _select_splits(loop: LoopConfig, config: RunConfig, data: Data, step: int) -> list[str]:
    """Return the splits to evaluate at `step`.

    A trial never sees the test split. It needs only its final score, its initial score where the
    problem has no chance level, and the values that a plateau schedule watches.
    """
    has_chance_level = bool(data.split_statistics.get("chance"))
    needs_score = step == loop.total_steps or (step == 0 and not has_chance_level)
    if loop.is_trial and not (needs_score or isinstance(config.schedule, PlateauSchedule)):
        return []
    is_skipped = {"train": config.measure == "during_epoch", "test": loop.is_trial}
    return [name for name in data.splits if not is_skipped.get(name)]


class _PlateauHistory(NamedTuple):
    """Caches what a plateau schedule derives from the curve, so that a check's cost is constant."""

    values: list[float]
    stall_counts: list[int]

    def apply_schedule(
        self, schedule: PlateauSchedule, config: RunConfig, initial: Hyperparameters, curve: Curve
    ) -> Hyperparameters:
        sign = -1 if config.maximize_watch else 1
        # The untrained model may have no training loss.
        new_rows = curve[len(self.values) :]
        self.values.extend(sign * row.get(schedule.watch, math.nan) for row in new_rows)
        return apply_plateau_schedule(
            schedule, initial, self.values, config.floor_reference_lr, self.stall_counts
        )
