"""The `Trainer` for any PyTorch model and optimizer."""

import io
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from sgdlab.core.problem import Batches, Problem
from sgdlab.core.run_config import RunConfig
from sgdlab.core.schedules import ShapedSchedule
from sgdlab.data.prepared import Data
from sgdlab.optim.accsgd import AccSGD  # noqa: F401  # loaded by name; the cache key must cover it
from sgdlab.optim.grids import Hyperparameters
from sgdlab.optim.groups import CompositeOptimizer
from sgdlab.optim.spec import accepts_argument
from sgdlab.training.averaging import BatchAverage, BatchResult
from sgdlab.training.cuda_graphs import GraphRunner
from sgdlab.training.evaluation import find_batch_norms, freeze_weights, use_averaged_weights
from sgdlab.training.graph_capture import GraphCaptureCheck
from sgdlab.training.problem_model import ProblemModel
from sgdlab.utils.errors import StudyError, raises_exception
from sgdlab.utils.seeds import seed_globals

# In steps. Each check waits for the GPU, which lets other runs launch their kernels.
DIVERGENCE_CHECK_INTERVAL = 50
# Weights or gradients with this norm count as diverged. Its fourth power overflows float32.
MAX_NORM = 1e10
# The training passes that refresh buffers at averaged weights, and their maximum batch size.
REFRESH_BATCH_COUNT, REFRESH_BATCH_SIZE = 64, 32


class TorchTrainer(ProblemModel):
    """Trains the model of `problem` on `data`, with `config.optimizer` at `hyperparameters`.

    `total_steps` is the run's length, which determines the window of `config.average`.
    """

    def __init__(
        self,
        problem: Problem,
        config: RunConfig,
        hyperparameters: Hyperparameters,
        data: Data,
        total_steps: int = 1,
    ) -> None:
        super().__init__(problem, config, data)
        spec = config.optimizer
        if self._masters.dtypes and spec.second_order:
            raise StudyError(
                f"{spec.path} differentiates its gradients, which needs float32 parameters; "
                "build the model in float32, and set precision: bf16"
            )
        self._total_steps = total_steps
        self._base_seed = self._derive_seed("steps")  # step s has the seed `_base_seed + s`
        self._is_built_in_problem = config.problem.is_built_in
        self._loss_average = BatchAverage(self._recompute_loss)
        self._initial_state = deepcopy(self.model.state_dict())
        self._weights: list[Any] = [w for w in self.model.parameters() if w.requires_grad]
        self._average = [w.detach().clone() for w in self._weights] if config.average else None

        may_capture = self.device.type == "cuda" and config.kernels
        may_capture &= problem.replayable is not False
        may_capture &= not self._masters.dtypes  # their storage is replaced in every step
        self.graph_runner = GraphRunner(self._weights, may_capture)
        if may_capture and problem.replayable is None:
            self.graph_runner.capture_check = GraphCaptureCheck(problem, self.model, self.device)
        # A user's optimizer may do anything in its step, and a graph fixes the learning rate.
        self._is_update_in_graph = not (spec.path or isinstance(config.schedule, ShapedSchedule))
        if may_capture and self._is_update_in_graph and accepts_argument(spec, "capturable"):
            hyperparameters = hyperparameters | {"capturable": True}
        self._hyperparameters = hyperparameters
        self.restart_optimizer()

    def restart_optimizer(self) -> None:
        """Build a new optimizer with the run's initial hyperparameters."""
        config = self._config
        self.optimizer = CompositeOptimizer(
            config.optimizer,
            self.model,
            list(self.problem.parameter_groups(self.model)),
            self._hyperparameters,
            config.weight_decay,
            config.decay_on,
            self._layers,
        )
        self.graph_runner.reset()

    @property
    def ran_on(self) -> dict[str, str]:
        """The device, for the run's result, which another machine may publish."""
        if self.device.type == "cpu":
            return {"device": "cpu"}
        gpu = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
        return {"device": "cuda", "gpu": gpu}

    def adjust(self, changes: Hyperparameters) -> None:
        """Apply the hyperparameters `changes` to the following steps."""
        if self.optimizer.update_hyperparameters(changes) and self._is_update_in_graph:
            self.graph_runner.reset()

    def train(self, batches: Batches, first_step: int, rates: list[float] | None) -> float:
        """Take a step on each of `batches`, from the global `first_step` on, at `rates` if given.

        Return the mean loss, or NaN after divergence.
        """
        self.model.train()
        self.optimizer.set_mode("train")
        if self.graph_runner.capture_check:
            self.graph_runner.capture_check.check_state()
        self._loss_average.reset()
        shape = len(batches), 1 + self._counts_targets  # each step's loss, and its target count
        records = torch.empty(shape, dtype=torch.float64, device=self.device)
        device_batches = torch.from_numpy(batches).to(self.device)
        first_seed = self._base_seed + first_step
        for start in range(0, len(batches), DIVERGENCE_CHECK_INTERVAL):
            stop = start + DIVERGENCE_CHECK_INTERVAL
            for index, batch in enumerate(device_batches[start:stop], start):
                if rates:
                    self.adjust({"lr": rates[index]})
                try:
                    records[index] = self._take_step(batch, first_step + index)
                except Exception as error:
                    forward = partial(self._compute_seeded_loss, batch, first_step + index)
                    if self._is_overflow(error) or self._fails_from_divergence(forward):
                        return math.nan
                    raise
            self._synchronize()
            self._loss_average.add_results(
                BatchResult(
                    device_batches[index],
                    first_seed + index,
                    count[0] if count else 1,
                    {"loss": loss},
                )
                for index, (loss, *count) in enumerate(records[start:stop].tolist(), start)
            )
            if not self._loss_average.is_finite:
                break
        self.optimizer.set_mode("eval")
        self.model.eval()
        is_finite = torch.stack([weight.isfinite().all() for weight in self._weights]).all()
        return self._loss_average.get_means()["loss"] if is_finite else math.nan

    def _take_step(self, batch: Tensor, step: int) -> Tensor:
        """Update the weights on `batch`, and return the record of `_compute_gradients`."""
        spec, seed = self._config.optimizer, self._base_seed + step
        records, buffers = list[Tensor](), dict[str, Tensor]()

        def closure() -> Tensor:
            if len(records) == 1:  # only a step's first call may update running averages
                buffers.update({name: b.clone() for name, b in self.model.named_buffers()})
            seed_globals(seed)  # so that every call in a step draws the same dropout masks
            self.graph_runner.disable_if_weights_moved()
            record, objective, gradients = self.graph_runner.call(self._compute_gradients, batch)
            for weight, gradient in zip(self._weights, gradients, strict=True):
                if gradient is None and spec.needs_every_gradient:
                    gradient = torch.zeros_like(weight)
                needs_detach = gradient is not None and not spec.second_order
                weight.grad = gradient.detach() if needs_detach else gradient
            records.append(record.clone())
            return objective.clone()  # type: ignore[no-any-return]

        if self._is_update_in_graph:
            seed_globals(seed)
            records.append(self.graph_runner.call(self._take_built_in_step, batch))
        else:
            self.optimizer.step(closure)
            for name, value in buffers.items():
                self.model.get_buffer(name).data.copy_(value)
        if self._average and self._config.average:
            with torch.no_grad():
                update_weight = self._config.average.get_update_weight(step, self._total_steps)
                torch._foreach_lerp_(self._average, self._weights, update_weight)
        return records[0]

    def _take_built_in_step(self, batch: Tensor) -> Tensor:
        record, *_ = self._compute_gradients(batch)
        self.optimizer.disable_unsafe_fusion()
        self.optimizer.optimizers[0].step()
        return record

    @torch.enable_grad()
    def _compute_gradients(self, batch: Tensor) -> tuple[Tensor, Tensor, list[Any]]:
        """Return the step's record, the objective that is differentiated, and each new `.grad`.

        The record is the loss, followed by the number of targets if the problem counts them.
        """
        for weight in self._weights:
            weight.grad = None
        tensors = self._augment_batch(batch)
        count = self._count_targets(tensors) if self._counts_targets else None
        with self._masters.use_model_precision() if self._masters.dtypes else nullcontext():
            loss, objective = self._backpropagate(tensors)
        for weight in self._weights:
            if weight.grad is not None and weight.grad.is_sparse:  # few optimizers accept them
                weight.grad = weight.grad.to_dense()
        gradients = [weight.grad.detach() for weight in self._weights if weight.grad is not None]
        # A batch with no targets may give 0/0. Any other NaN loss ends the run, in `train`.
        if not self._is_built_in_problem and (self.graph_runner.capture or math.isnan(loss)):
            is_undefined = loss.isnan()
            for tensor in (*gradients, objective := objective.clone()):
                tensor.masked_fill_(tensor.isnan() & is_undefined, 0)
        if self._config.clip:
            nn.utils.clip_grad_norm_(self._weights, self._config.clip)
        if self._config.optimizer.path and gradients:  # its step may hide NaN, as `sign` does
            norm = torch.stack(torch._foreach_norm(gradients)).sum()
            loss = loss.where(norm < math.inf, math.inf)
        record = loss if count is None else torch.stack([loss.double(), count.to(loss.device)])
        return record, objective, [weight.grad for weight in self._weights]

    def _backpropagate(self, tensors: list[Tensor]) -> tuple[Tensor, Tensor]:
        """Set each weight's `.grad`. Return the loss, and the objective with its L2 penalties."""
        is_second_order = self._config.optimizer.second_order
        with _enable_second_derivatives() if is_second_order else nullcontext():
            objective = loss = self._compute_loss(tensors)
        if not loss.requires_grad:
            raise StudyError(
                "the loss has no gradient: it is detached, or uses no trainable parameter"
            )
        if penalties := self.optimizer.penalties:
            squares = [factor * (weight * weight.conj()).real.sum() for factor, weight in penalties]
            objective = loss + torch.stack(squares).sum() / 2
        if is_second_order:
            gradients = torch.autograd.grad(
                objective, self._weights, create_graph=True, allow_unused=True
            )
            for weight, gradient in zip(self._weights, gradients, strict=True):
                # A copy, since autograd may need the original and the optimizer may modify `.grad`.
                weight.grad = gradient if gradient is None else gradient.clone().contiguous()
        else:
            objective.backward()
        return loss.detach(), objective.detach()

    def _compute_seeded_loss(self, batch: Tensor, step: int) -> Tensor:
        seed_globals(self._base_seed + step)
        return self._compute_training_loss(batch)

    def _is_overflow(self, error: Exception) -> bool:
        """Return whether `error` is numerical: a factorization raises where SGD would give NaN."""
        gradients = [weight.grad for weight in self._weights if weight.grad is not None]
        exceeds_max_norm = not nn.utils.get_total_norm([*self._weights, *gradients]) < MAX_NORM
        is_numerical = isinstance(error, OverflowError | torch.linalg.LinAlgError)  # type: ignore[attr-defined]
        is_overflow = exceeds_max_norm or is_numerical or "overflow" in str(error)
        return is_overflow and not isinstance(error, StudyError)

    def _fails_from_divergence(self, forward: Callable[[], Any]) -> bool:
        """Return whether `forward` raises at the current weights, and not at the initial ones.

        Some losses raise where others give NaN, as those with `torch.distributions` do.
        """
        if not raises_exception(forward):
            return False
        self.model.load_state_dict(self._initial_state)
        has_diverged = not raises_exception(forward)
        for weight in self._weights:
            weight.detach().fill_(math.nan)  # so that they are not exported as trained weights
        return has_diverged

    @contextmanager
    def _use_evaluated_weights(self) -> Iterator[None]:
        """Freeze the weights, at their average if the run or its optimizer keeps one."""
        context = freeze_weights(self._weights)
        if self._average or any(hasattr(each, "eval") for each in self.optimizer.optimizers):
            batch_size = min(self._config.batch_size, REFRESH_BATCH_SIZE)
            batches = self._draw_batches("buffers", REFRESH_BATCH_COUNT, batch_size)

            def forward(batch: Tensor) -> None:
                self._compute_seeded_loss(batch, int(batch[0, 0]))

            context = use_averaged_weights(
                self.model, self._weights, self._average, forward, batches
            )
        with context:
            yield

    def evaluate(self, splits: list[str]) -> dict[str, float]:
        """Return each metric on each of `splits`, under the key `<split>_<metric>`."""
        with self._use_evaluated_weights():
            try:
                return self._evaluate_splits(splits)
            except Exception:
                if self._fails_from_divergence(partial(self._evaluate_splits, splits)):
                    return {"loss": math.nan}
                raise

    def _evaluate_splits(self, splits: list[str]) -> dict[str, float]:
        if self._config.statistics_images and find_batch_norms(self.model):
            self._recompute_statistics(self._config.statistics_images)
        results: dict[str, float] = {}
        for split in splits:
            metrics = self.compute_mean_metrics(split) | self.compute_split_metrics(split)
            results |= {f"{split}_{name}": value for name, value in metrics.items()}
        return results

    def samples(self) -> Any:
        """Return the result of `Problem.samples` for the evaluated weights."""
        with self._use_evaluated_weights(), self._masters.use_model_precision():
            seed_globals(self._derive_seed("samples"))
            return self.problem.samples(self.model, self._splits)

    def weights(self) -> dict[str, Tensor]:
        """Return a copy of the evaluated model's state dict, on the CPU."""
        with self._use_evaluated_weights(), self._masters.use_model_precision():
            return {name: t.to("cpu", copy=True) for name, t in self.model.state_dict().items()}

    def dump(self) -> bytes | None:
        """Return the state of model and optimizer, or None if it cannot be restored exactly."""
        optimizer_states = [serializer.dump() for serializer in self.optimizer.serializers]
        buffer = io.BytesIO()

        def save() -> None:
            torch.save([self.model.state_dict(), optimizer_states, self._average], buffer)
            if not self._is_built_in_problem or self._config.optimizer.path:
                _load_state(buffer.getvalue())  # `weights_only` may refuse a user's objects

        return None if None in optimizer_states or raises_exception(save) else buffer.getvalue()

    def restore(self, state: bytes) -> None:
        """Load a `state` that `dump` returned."""
        model_state, optimizer_states, average = _load_state(state)
        for serializer, saved in zip(self.optimizer.serializers, optimizer_states, strict=True):
            serializer.restore(*saved)
        self.model.load_state_dict(model_state)
        self._average = average and [tensor.to(self.device) for tensor in average]


@contextmanager
def _enable_second_derivatives() -> Iterator[None]:
    """Disable fused attention and cuDNN's recurrent layers, which have no second derivative."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        yield


def _load_state(state: bytes) -> Any:
    return torch.load(io.BytesIO(state), "cpu", weights_only=True)
