"""Small inputs, small runs, and the parameters of a tiny study."""

import json
import pickle
import re
import time
from functools import cache
from pathlib import Path

import numpy as np
import torch

from sgdlab import AccSGD
from sgdlab.core.batches import draw_epoch_batches
from sgdlab.core.checkpoints import Checkpoint
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.core.run_config import RunConfig
from sgdlab.core.schedules import PlateauSchedule
from sgdlab.data.prepared import Data, PreparedData
from sgdlab.optim.built_in import create_built_in_spec
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.training.run import TrainingRun
from sgdlab.training.torch_trainer import TorchTrainer

ROOT = Path(__file__).parents[1]
RELEASED_PARAMS = ROOT / "tests" / "released" / "params.yaml"  # of commit 7d24c9a
HYPERPARAMETERS = {
    "sgd": {"lr": 0.02},
    "hb": {"lr": 0.005, "momentum": 0.8},
    "nag": {"lr": 0.005, "momentum": 0.8},
    "asgd": {"lr": 0.01, "kappa": 100, "xi": 5},
    "adam": {"lr": 0.002},
    # With no L2 term some gradients are 0, and a smaller eps would amplify their rounding errors.
    "adamw": {"lr": 0.002, "betas": [0.8, 0.99], "eps": 1e-5},
}
# Changes the hyperparameters after every epoch.
PER_EPOCH_SCHEDULE = PlateauSchedule(
    every=1, watch="validation_loss", min_fall=0.99, rates=[0.27, 0.09], momenta=[0.9, 0.8, 0.5]
)
ARGUMENTS = {
    "autoencoder": {"source": "digits", "widths": [12, 5]},
    "resnet": {"source": "folder", "depth": 8, "padding": 2, "flip": False},
}

TINY = {
    "optimizers": ["sgd", "hb"],
    "device": "cpu",
    "problems": {},
    "linreg.distributions": ["gaussian"],
    "linreg.log2_kappa.to": 6,
    "exact.distributions": ["gaussian"],
    "exact.log2_kappa.to": 6,
    "exact.slope_over": {"from": 4, "to": 6},
    "exact.minibatch": {"log2_kappa": 5, "batch_sizes": [1, 8], "simulated": [], "trials": 2},
    "exact.directions": [{"stiff": 2, "flat": 1}],
    "replay.linreg.seeds": 2,
    "replay.resnet.settings.decay8.sgd": None,
    "autoencoder": {"widths": [24, 6], "variants": {"batch8": {"batch_size": 8}}},
    "resnet.variants.fixed128": None,
    "resnet.variants.decay128": None,
    "resnet.variants.tuned128": None,
    "resnet.variants.decay8.schedule": {"every": 1, "watch": "validation_error", "min_fall": 0.01}
    | {"divide_by": 5},
    "resnet.variants.decay8.averaged_epochs": 2,
    "methods.sgd.grids.autoencoder": {"lr": [0.01, 0.03, 0.1]},
    "methods.hb.grids.autoencoder": {"lr": [0.003, 0.01], "momentum": [0.5, 0.9]},
    "methods.sgd.grids.resnet": {"lr": [0.01, 0.03]},
    "methods.hb.grids.resnet": {"lr": 0.01, "momentum": 0.5},
    "quick.autoencoder.train_images": 160,
    "quick.autoencoder.test_images": 40,
    "quick.autoencoder.epochs": 3,
    "quick.autoencoder.seeds": 2,
    "quick.autoencoder.tuning": {"trials": 7, "epochs": 1, "refine": 1, "confirm": 1},
    "quick.resnet.train_images": 60,
    "quick.resnet.test_images": 20,
    "quick.resnet.statistics_images": 1024,
    "quick.resnet.seeds": 2,
    "quick.resnet.epochs.decay8": 3,
    "quick.resnet.tuning": {"trials": 2, "epochs": 1, "confirm": 0},
}
# The same study, from the released parameters.
TINY_RELEASED = {k: v for k, v in TINY.items() if not re.search("replay|.dir|problems|tuned", k)}


def apply_changes(params, changes):
    """Set the dotted keys of `changes` in `params`, and return it. None deletes a key."""
    for dotted_key, value in changes.items():
        *parent_keys, last_key = dotted_key.split(".")
        section = params
        for key in parent_keys:
            section = section[key]
        if value is None:
            del section[last_key]
        else:
            section[last_key] = json.loads(json.dumps(value))  # a copy, so YAML needs no anchors
    return params


@cache
def _read_default_params():
    from sgdlab.pipeline.params_file import read_yaml

    return json.dumps(read_yaml(ROOT / "params.yaml"))


def get_default_params(changes=None):
    return apply_changes(json.loads(_read_default_params()), changes or {})


def plan_jobs(changes=None, params=None):
    """Return the study's jobs as JSON values, under names such as `train/resnet/sgd`."""
    from sgdlab.pipeline.plan import plan_study

    study = plan_study(params or get_default_params(changes))
    jobs = {"metadata/replay": study.replay}
    for name, plan in study.experiments.items():
        jobs[f"metadata/{name}"] = plan.metadata
        groups = {"subsample": plan.data_jobs, "train": plan.jobs, "replay": plan.replay_jobs}
        for stage, group in groups.items():
            jobs |= {f"{stage}/{name}/{key}": job for key, job in group.items()}
    return {name: job and job.model_dump(mode="json") for name, job in jobs.items()}


def plan_variant_jobs(changes=None):
    """As `plan_jobs`, with each training variant under `<problem>/<variant>-<optimizer>`."""
    jobs = plan_jobs(changes)
    for name in [name for name, job in jobs.items() if re.match("train/(?!linreg)", name)]:
        _, problem, optimizer = name.split("/")
        variants = jobs.pop(name)["variants"]
        jobs |= {f"{problem}/{variant}-{optimizer}": job for variant, job in variants.items()}
    return jobs


def plan_optimizer(name, changes=None):
    from sgdlab.execution.store import Store
    from sgdlab.pipeline import plan

    params = plan.validate_params(get_default_params(changes))
    return plan.plan_optimizer(params, name, Store.for_study())


def find_changed_keys(before, after):
    return {key for key in before.keys() | after.keys() if before.get(key) != after.get(key)}


def create_image_data(problem="resnet", train=32, size=8, channels=1):
    """Return random images in the format of the built-in `problem`."""
    rng, has_labels = np.random.default_rng(0), problem == "resnet"
    counts = {"train": train, "test": 11} | ({"validation": 7} if has_labels else {})
    splits = {
        name: (
            rng.integers(256, size=(count, size, size, channels), dtype=np.uint8),
            rng.integers(3, size=count),
        )[: 1 + has_labels]
        for name, count in counts.items()
    }
    return Data(splits, pickle.dumps({"classes": 3}))


def save_data(data, directory):
    data.save(directory / "data.npz", "digest")
    return PreparedData.open(directory / "data.npz", "digest")


def create_small_run(
    optimizer="hb", hyperparameters=None, problem="resnet", epochs=2, replicate=0, **options
):
    """`problem` is a built-in name or an import path. `options` are its args and config fields."""
    if isinstance(optimizer, str):
        hyperparameters = hyperparameters or HYPERPARAMETERS[optimizer]
        optimizer = create_built_in_spec(optimizer)
    args = {key: options.pop(key) for key in list(options) if key not in RunConfig.model_fields}
    path = BUILT_IN_PROBLEMS.get(problem, problem)
    spec = ProblemSpec(path=path, args=ARGUMENTS.get(problem, {}) | args)
    instance = spec.build()
    options = {"seed": 0, "batch_size": 4} | instance.entry_defaults | options
    config = RunConfig(problem=spec, optimizer=optimizer, **options).select_backend(instance)
    return TrainingRun(
        config=config, hyperparameters=hyperparameters, epochs=epochs, replicate=replicate
    )


def train_run(run, data):
    return run.execute(data, Checkpoint())


def create_torch_trainer(run, data):
    problem, total_steps = run.build_problem(data), run.count_total_steps(data)
    return TorchTrainer(problem, run.config, run.hyperparameters, data, total_steps)


def get_epoch_batches(run, data, epoch):
    """Return the groups of batches that the loop trains on in `epoch`."""
    return draw_epoch_batches(run.build_problem(data), run.config, data.sizes["train"], epoch)


def create_torch_optimizer(name, parameters, hyperparameters):
    classes = {"asgd": AccSGD, "adam": torch.optim.Adam, "adamw": torch.optim.AdamW}
    arguments = hyperparameters | ({"nesterov": True} if name == "nag" else {})
    return classes.get(name, torch.optim.SGD)(parameters, **arguments)


def simulate_graph_capture(trainer):
    """Make a replay keep the hyperparameters and addresses of its capture, as a CUDA graph does."""
    (group,) = trainer.optimizer.optimizers[0].param_groups

    def capture(action):
        captured_group, addresses = dict(group), [p.data_ptr() for p in group["params"]]

        def replay():
            assert [p.data_ptr() for p in group["params"]] == addresses
            current_group = dict(group)
            group.update(captured_group)
            results = action()
            group.update(current_group)
            return results

        return replay

    trainer.graph_runner.capture = capture


def wait_until(condition, seconds=120):
    """Call `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.005)
    return value


def read_code_blocks(page, language):
    """Return the `language` code blocks of `page`, relative to docs/."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)
