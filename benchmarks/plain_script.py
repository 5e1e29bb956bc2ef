"""Repeats the runs of a finished study of the text example, as a script without sgdlab would.

It reads each run's hyperparameters from the study's records, and plots nothing.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pytorch_optimizer import AccSGD

from own_problems.text import Text
from sgdlab.api.planning import DEFAULT_SCHEDULE
from sgdlab.pipeline.params_file import read_yaml

ENTRY = read_yaml(Path("params.yaml"))["problems"]["text"]
BATCH_SIZE = ENTRY["variants"]["batch16"]["batch_size"]


def _create_optimizer(name: str, parameters: Any, hyperparameters: dict[str, Any]) -> Any:
    if name == "nag" and hyperparameters["momentum"]:
        return torch.optim.SGD(parameters, nesterov=True, **hyperparameters)
    classes: Any = {"asgd": AccSGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    return classes.get(name, torch.optim.SGD)(parameters, **hyperparameters)


def _train_model(
    problem: Text, data: Any, name: str, hyperparameters: Any, epochs: int, is_final: bool
) -> None:
    model, (x, y) = problem.model(data), data["train"]
    optimizer = _create_optimizer(name, model.parameters(), hyperparameters)
    steps_per_epoch = len(x) // BATCH_SIZE
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: DEFAULT_SCHEDULE.get_factor(step, epochs * steps_per_epoch)
    )
    for epoch in range(epochs + 1):
        model.train()
        for batch in torch.randperm(len(x)).split(BATCH_SIZE)[: steps_per_epoch if epoch else 0]:
            optimizer.zero_grad()
            if not (loss := problem.loss(model, x[batch], y[batch])).isfinite():
                return
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), ENTRY["clip"])
            optimizer.step()
            schedule.step()
        model.eval()
        with torch.no_grad():
            for split in ["validation", "test"] if is_final else ["validation"] * (epoch == epochs):
                chunks = (tensor.split(128) for tensor in data[split])
                for batch_tensors in zip(*chunks, strict=True):
                    problem.loss(model, *batch_tensors)
                    problem.metrics(model, *batch_tensors)


def main() -> None:
    """Repeat the trials and final runs that the study in the current directory recorded."""
    problem = Text(**ENTRY["args"])
    data = problem.data(np.random.default_rng(0))
    for file in Path("runs/train/text").glob("*.json"):
        (record,) = json.loads(file.read_text()).values()
        for trial in record["tuning"]["trials"]:
            _train_model(
                problem, data, file.stem, trial["settings"], trial["epochs"], is_final=False
            )
        for run in record["runs"]:
            _train_model(problem, data, file.stem, run["settings"], ENTRY["epochs"], is_final=True)


if __name__ == "__main__":
    main()
