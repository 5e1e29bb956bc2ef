"""A comparison as a user would write it with Optuna and PyTorch."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from sgdlab.core.schedules import ShapedSchedule
from sgdlab.optim.grids import Hyperparameters
from sgdlab.problems.autoencoder.weights import initialize_sparse
from sgdlab.tuning.jobs import VariantJob


def _suggest_hyperparameters(trial: Any, job: VariantJob) -> Hyperparameters:
    """Return the Optuna `trial`'s values for the hyperparameters in `job`'s grid.

    The learning rate ranges from a tenth of the grid's lowest to ten times its highest.
    """

    def suggest_log_uniform(name: str, low: float, high: float) -> float:
        return float(trial.suggest_float(name, low, high, log=True))

    grid = job.search.grid | job.search.additional_grid
    hyperparameters: Hyperparameters = {
        "lr": suggest_log_uniform("lr", min(grid["lr"]) / 10, max(grid["lr"]) * 10)
    }
    if "momentum" in grid:
        hyperparameters["momentum"] = 1 - suggest_log_uniform("1 - momentum", 0.01, 0.999)
    if "kappa" in grid:
        hyperparameters |= {"kappa": suggest_log_uniform("kappa", 100, 1e5), "xi": grid["xi"][0]}
    if "betas" in grid:
        hyperparameters["betas"] = [
            1 - suggest_log_uniform("1 - beta1", 0.01, 1),
            1 - suggest_log_uniform("1 - beta2", 1e-4, 0.3),
        ]
    if "weight_decay" in grid:
        hyperparameters["weight_decay"] = suggest_log_uniform("weight_decay", 1e-4, 1)
    return hyperparameters


def search_with_tpe(
    job: VariantJob, seed: int, objective: Callable[[Hyperparameters], float]
) -> Hyperparameters:
    """Return the point that minimizes `objective`, found by TPE with `seed` in `job`'s budget."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(
        lambda trial: objective(_suggest_hyperparameters(trial, job)),
        job.search.budget_epochs // job.epochs,
    )
    return _suggest_hyperparameters(optuna.trial.FixedTrial(study.best_params), job)


def initialize_worker() -> None:
    """Import the libraries and configure PyTorch, before the timing starts."""
    import optuna  # noqa: F401
    import pytorch_optimizer  # noqa: F401
    import torch

    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # denormals would slow the baseline down
    torch.optim.SGD([torch.zeros(1, requires_grad=True)]).step()


def _create_optimizer(name: str, parameters: Any, hyperparameters: Hyperparameters) -> Any:
    import torch
    from pytorch_optimizer import AccSGD

    if name == "asgd":
        return AccSGD(parameters, foreach=True, **hyperparameters)
    classes: Any = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    options = {"nesterov": True} if name == "nag" else {}
    return classes.get(name, torch.optim.SGD)(parameters, fused=True, **hyperparameters, **options)


def _train_model(
    job: VariantJob,
    images: Any,
    hyperparameters: Hyperparameters,
    seed: int,
    is_final: bool = False,
) -> float:
    import torch

    from sgdlab.problems.autoencoder.model import build_autoencoder

    widths = job.config.problem.args["widths"]
    batch_size, schedule = job.config.batch_size, job.config.schedule
    assert isinstance(schedule, ShapedSchedule)
    model = build_autoencoder(initialize_sparse(784, widths, np.random.default_rng(seed)))
    pixels = {name: torch.tensor(split).flatten(1) / 255 for name, split in images.items()}
    optimizer = _create_optimizer(job.config.optimizer.name, model.parameters(), hyperparameters)
    total_steps = job.epochs * (len(pixels["train"]) // batch_size)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: schedule.get_factor(step, total_steps)
    )

    def compute_loss(x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.mse_loss(model(x), x, reduction="sum") / len(x)

    for epoch in range(1, job.epochs + 1):
        for batch in torch.randperm(len(pixels["train"])).split(batch_size):
            optimizer.zero_grad()
            compute_loss(pixels["train"][batch]).backward()
            optimizer.step()
            scheduler.step()
        with torch.no_grad():
            split_names = list(pixels) if is_final else ["train"] * (epoch == job.epochs)
            losses = {name: float(compute_loss(pixels[name])) for name in split_names}
    return losses["train"] if math.isfinite(losses["train"]) else math.inf


def compare_with_optuna(job: VariantJob, images: Any) -> list[float]:
    """Tune `job` with Optuna on `images`, and return the final loss of each seed."""
    best = search_with_tpe(
        job, 0, lambda hyperparameters: _train_model(job, images, hyperparameters, 0)
    )
    return [_train_model(job, images, best, 1 + seed, is_final=True) for seed in range(job.seeds)]
