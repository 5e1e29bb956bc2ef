"""The two papers' protocols, which decide whether a run is comparable with a published value.

No run is configured from this file: `params.yaml` says what runs. `AUTHORS` is from Kumar and
Varshney's notebooks, `skymatte/Convex-Optimization` on GitHub at commit 07f2605.
"""

from typing import Any

RunProperties = dict[str, Any]

_KAPPAS = [2**power for power in range(4, 13)]
_TENTHS = [tenth / 10 for tenth in range(11)]

ICLR_LINREG: RunProperties = {
    "kappas": _KAPPAS,
    "steps_per_kappa": 5,
    "tuning_trials": 100,
    "converged_share": 1,
    "grid": {"lr": _TENTHS[1:], "momentum": _TENTHS[:-1], "xi_share": _TENTHS[1:]},
}


def _create_cells(
    shared: RunProperties, **hyperparameters: RunProperties
) -> dict[str, RunProperties]:
    """Return each optimizer's run: the `shared` properties, and its `hyperparameters`."""
    return {name: shared | {"settings": values} for name, values in hyperparameters.items()}


def _create_momentum_point(lr: float, momentum: float) -> RunProperties:
    return {"lr": lr, "momentum": momentum}


def _create_asgd_point(lr: float, kappa: float, xi: float) -> RunProperties:
    return {"lr": lr, "kappa": kappa, "xi": xi}


_LINREG = {
    "kappas": _KAPPAS,
    "steps_per_kappa": 5,
    "samples": 1000,
    "gradient": "full_batch",
    "bias": True,
    "initial": "pytorch",
    "optimum": (0.5, 2),
    "loss": "squared",
    "precision": "fp32",
    "rate_at": "lowest",
}


def _describe_autoencoder_run(batch_size: int) -> RunProperties:
    """It omits "last_batch": both batch sizes divide the image count, so no batch is partial."""
    return {
        "source": "mnist",
        "train_images": 10_000,
        "epochs": 30,
        "widths": [500, 250, 30],
        "batch_size": batch_size,
        "subset": "first",
        "shuffle": False,
        "initial": "pytorch",
        "measure": "during_epoch",
        "precision": "fp32",
        "weight_decay": 0,
        "restart_optimizer": False,
        "schedule": None,
    }


def _describe_resnet_run(
    batch_size: int, epochs: int, averaged_epochs: int, **schedule: Any
) -> RunProperties:
    return {
        "source": "cifar10",
        "train_images": 40_000,
        "validation_images": 10_000,
        "test_images": 10_000,
        "depth": 44,
        "epochs": epochs,
        "averaged_epochs": averaged_epochs,
        "batch_size": batch_size,
        "precision": "fp32",
        "weight_decay": 0.0005,
        "padding": 4,
        "last_batch": "keep",
        "initial": "pytorch",
        "restart_optimizer": True,
        "shuffle": True,
        "measure": "during_epoch",
        "statistics": "running",
        "schedule": schedule | {"delay": 1, "from_untrained": False},
    }


def _describe_batch128_runs(momentum: float, **schedule: Any) -> dict[str, RunProperties]:
    """There is no Adam: both functions of that name in Resnet128.ipynb construct AccSGD."""
    return _create_cells(
        _describe_resnet_run(128, 120, 40, every=4, **schedule),
        sgd={"lr": 0.27},
        hb=_create_momentum_point(0.27, momentum),
        nag=_create_momentum_point(0.27, momentum),
        asgd=_create_asgd_point(0.27, 1000, 10),
    )


def _describe_batch8_run(divide_by: float) -> RunProperties:
    rule = {"every": 3, "watch": "validation_error", "min_fall": 0.01}
    return _describe_resnet_run(8, 20, 4, **rule, divide_by=divide_by, floor=6.25e-5)


# By experiment, distribution or variant, and optimizer.
AUTHORS: dict[str, dict[str, dict[str, RunProperties]]] = {
    "linreg": {
        "gaussian": _create_cells(
            _LINREG,
            sgd={"lr": 0.84},
            hb=_create_momentum_point(1, 0.6),
            nag=_create_momentum_point(0.6, 0.7),
            asgd={"lr": 0.6, "kappa_ratio": 3, "xi_share": round((1 / 2) ** 0.5, 8)},
        ),
        "discrete_printed": _create_cells(
            _LINREG,
            sgd={"lr": 0.01},
            hb=_create_momentum_point(0.01, 0.5),
            nag=_create_momentum_point(0.01, 0.5),
            asgd={"lr": 0.1, "kappa_ratio": 2, "xi_share": round((1 / 3) ** 0.5, 8)},
        ),
    },
    "autoencoder": {
        "batch1": _create_cells(
            _describe_autoencoder_run(1),
            sgd={"lr": 0.007},
            hb=_create_momentum_point(0.008, 0.5),
            nag=_create_momentum_point(0.008, 0.5),
            asgd=_create_asgd_point(0.01, 100, 2.5),
            adam={"lr": 0.0001},
        ),
        "batch8": _create_cells(
            _describe_autoencoder_run(8),
            sgd={"lr": 0.2},
            hb=_create_momentum_point(0.1, 0.5),
            nag=_create_momentum_point(0.1, 0.5),
            asgd=_create_asgd_point(0.1, 100, 2.5),
            adam={"lr": 0.001},
        ),
    },
    "resnet": {
        "fixed128": _describe_batch128_runs(
            0.97,
            watch="train_loss",
            min_fall=0.01,
            rates=[0.27, 0.09, 0.03, 0.01],
            momenta=[0.97, 0.95, 0.9, 0.8, 0.5],
            stop_at_last_rate=True,
        ),
        "decay128": _describe_batch128_runs(
            0.5, watch="validation_error", min_fall=0.002, divide_by=2, floor=0.001
        ),
        "decay8": _create_cells(
            _describe_batch8_run(divide_by=5),
            sgd={"lr": 0.01},
            hb=_create_momentum_point(0.01, 0.8),
            nag=_create_momentum_point(0.033, 0.8),
            asgd=_create_asgd_point(0.01, 1000, 5),
        )
        | _create_cells(_describe_batch8_run(divide_by=10), adam={"lr": 0.001}),
    },
}


def find_departures(actual: RunProperties, expected: RunProperties) -> list[str]:
    """Return the names of the properties in which `actual` differs from `expected`."""
    return [name for name, value in expected.items() if actual[name] != value]


def find_departures_from_authors(
    experiment: str, row: str, optimizer: str, actual: RunProperties
) -> list[str]:
    """Return the properties in which `actual` differs from the authors' run.

    That run is of `optimizer` on `row`, a distribution or variant of `experiment`.
    """
    expected = AUTHORS[experiment].get(row, {}).get(optimizer)
    return find_departures(actual, expected) if expected else ["not run by the authors"]
