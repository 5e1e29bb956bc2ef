"""The results of the replay of Kumar and Varshney's runs."""

import math
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from sgdlab.results.metadata import Departures, ReplayMetadata
from sgdlab.results.problem import ProblemResults
from sgdlab.results.statistics import fit_slope
from sgdlab.results.text import round_headline

# The autoencoder's loss in the units of the authors' report.
ROOT_LOSS = "root_train_loss"
HEADLINE_COLUMNS = {"autoencoder": ROOT_LOSS, "resnet": "test_error"}


def list_distinct_departures(departures: Departures) -> list[str]:
    """Return each name in `departures` once, in order of first occurrence."""
    names = (name for row in departures.values() for cell in row.values() for name in cell)
    return list(dict.fromkeys(names))


def add_root_loss(results: ProblemResults) -> ProblemResults:
    """Return a copy of `results` with ROOT_LOSS in each trained epoch that has a training loss."""

    def extend_curve(run: dict[str, Any]) -> dict[str, Any]:
        rows = [
            row | {ROOT_LOSS: math.sqrt(row["train_loss"])} if "train_loss" in row else row
            for row in run["curve"][1:]
        ]
        return run | {"curve": run["curve"][:1] + rows}

    records = {
        cell: record | {"runs": list(map(extend_curve, record["runs"]))}
        for cell, record in results.records.items()
    }
    return replace(results, records=records)


@dataclass(frozen=True)
class ReplayResults:
    """The replayed runs of linear regression and of each network."""

    metadata: ReplayMetadata
    linreg: dict[tuple[str, str], Any]  # by distribution and optimizer: a row for each seed and κ
    networks: dict[str, ProblemResults]  # those that were replayed

    def get_departures(self, experiment: str) -> Departures:
        """Return how each replayed cell of `experiment` differs from the authors' run."""
        return self.metadata.departures[experiment]

    def get_rates(self) -> pd.DataFrame:
        """Return 1/rate, as `steps`, for each distribution, optimizer, seed and κ."""
        rows = [
            {"distribution": distribution, "optimizer": optimizer, **row}
            for (distribution, optimizer), record in self.linreg.items()
            for row in record
        ]
        columns = ["distribution", "optimizer", "seed", "kappa", "steps"]
        return pd.DataFrame(rows, columns=columns).astype({"steps": float})

    def get_steps(self, distribution: str, optimizer: str) -> pd.DataFrame:
        """Return the cell's 1/rate by [seed, κ], with NaN where a run did not converge."""
        rows = pd.DataFrame(self.linreg[distribution, optimizer]).astype({"steps": float})
        return rows.pivot(index="seed", columns="kappa", values="steps")

    def fit_slopes(self, distribution: str, optimizer: str) -> pd.Series | None:
        """Return the cell's slope for each seed, or None unless every run converged."""
        steps = self.get_steps(distribution, optimizer)
        if steps.isna().any(axis=None):  # the others would have survivorship bias
            return None
        return steps.apply(lambda row: fit_slope(list(row.index), list(1 / row)).value, axis=1)

    @property
    def linreg_scale_text(self) -> str:
        """The data and number of seeds of linear regression, for captions."""
        seed_count = len(self.get_steps(*next(iter(self.linreg))))
        return f"synthetic data; {seed_count} seed{'s' * (seed_count > 1)}"

    def get_headlines(self) -> dict[str, Any]:
        """Return the rounded mean slopes and final values, by experiment, row and optimizer."""
        linreg: dict[str, Any] = {}
        for distribution, optimizer in self.linreg:
            slopes = self.fit_slopes(distribution, optimizer)
            mean = None if slopes is None else slopes.mean()
            linreg.setdefault(distribution, {})[optimizer] = round_headline(mean)
        return {"linreg": linreg} | {
            name: self.networks[name].get_headlines(column) if name in self.networks else {}
            for name, column in HEADLINE_COLUMNS.items()
        }
