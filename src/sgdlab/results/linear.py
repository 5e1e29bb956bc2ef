"""The results of the linear-regression experiment, and the slopes that are fitted to them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from sgdlab.results.metadata import LinearMetadata
from sgdlab.results.statistics import Estimate, fit_slope
from sgdlab.results.text import format_hyperparameters, round_headline

# The ways in which hyperparameters are chosen on linear regression, with their display names.
SEARCHES = {"sources": "the papers' grid", "wide": "the wide grid", "exact": "the exact optimum"}


def _fit_complete_rates(rates: pd.Series) -> Estimate | None:
    """Return None unless every κ has a rate: a fit to the rest would have survivorship bias."""
    return None if rates.isna().any() else fit_slope(list(rates.index), list(rates))


@dataclass(frozen=True)
class LinearResults:
    """The convergence rates of each optimizer, simulated on grids and exact at its optimum."""

    metadata: LinearMetadata
    simulated: dict[str, Any]  # by optimizer: its "grids" and "cells"
    exact: dict[str, Any]  # by optimizer: its "optima", "directions" and "maps"

    @property
    def scale_text(self) -> str:
        """The profile and data, for captions."""
        return f"profile {self.metadata.profile}; synthetic data"

    @cached_property
    def rates(self) -> pd.DataFrame:
        """A row for each search, distribution, optimizer, κ and batch size."""
        rows = [
            {"batch_size": 1, **cell, "optimizer": optimizer, "search": cell.get("grid", "exact")}
            | {"settings": format_hyperparameters(cell["settings"])}
            for optimizer in self.metadata.linear_optimizers
            for cell in self.simulated[optimizer]["cells"] + self.exact[optimizer]["optima"]
        ]
        keys = ["search", "distribution", "optimizer", "kappa", "batch_size"]
        columns = [*keys, "rate", "simulated_rate", "converged", "settings"]
        frame = pd.DataFrame(rows, columns=columns)
        return frame.astype({"rate": float, "simulated_rate": float}).sort_values(keys)

    def get_distributions(self, search: str) -> list[str]:
        """Return the distributions on which `search`, a key of SEARCHES, was run."""
        metadata = self.metadata
        return metadata.exact_distributions if search == "exact" else metadata.distributions

    def _select_rates(self, search: str, distribution: str, optimizer: str) -> pd.DataFrame:
        rates = self.rates
        return rates[
            (rates.search == search)
            & (rates.distribution == distribution)
            & (rates.optimizer == optimizer)
        ]

    def get_rates_by_kappa(self, search: str, distribution: str, optimizer: str) -> pd.DataFrame:
        """Return the matching rows of `rates` at batch size 1, indexed by κ."""
        rows = self._select_rates(search, distribution, optimizer)
        return rows[rows.batch_size == 1].set_index("kappa")

    def get_rates_by_batch_size(self, distribution: str, optimizer: str) -> pd.DataFrame:
        """Return the matching exact rows of `rates` at `focus_kappa`, indexed by batch size."""
        rows = self._select_rates("exact", distribution, optimizer)
        return rows[rows.kappa == self.metadata.focus_kappa].set_index("batch_size")

    def compute_gain(self, distribution: str, optimizer: str) -> pd.Series:
        """Return the rate of `optimizer` over the reference's, by batch size where both exist."""
        rates, reference_rates = (
            self.get_rates_by_batch_size(distribution, name).rate
            for name in (optimizer, self.metadata.reference)
        )
        return (rates / reference_rates).replace([np.inf, -np.inf], np.nan).dropna()

    def fit_slope(self, search: str, distribution: str, optimizer: str) -> Estimate | None:
        """Return the slope of log(1/rate) on log κ, or None if some κ has no rate."""
        rates = self.get_rates_by_kappa(search, distribution, optimizer).rate
        if search == "exact":
            rates = rates[self.metadata.slope_kappas]
        return _fit_complete_rates(rates)

    @cached_property
    def directions(self) -> dict[tuple[int, int, str], pd.DataFrame]:
        """The optima on Gaussian inputs: by (stiff, flat, optimizer), then by κ."""
        rows = [
            {**optimum, "optimizer": optimizer}
            for optimizer in self.metadata.linear_optimizers
            for optimum in self.exact[optimizer].get("directions", [])
        ]
        keys = ["stiff", "flat", "optimizer"]
        frame = pd.DataFrame(rows, columns=[*keys, "kappa", "rate", "simulated_rate"])
        frame = frame.astype({"rate": float, "simulated_rate": float})
        frame = frame.sort_values(["flat", "stiff"], kind="stable")
        return {key: group.set_index("kappa") for key, group in frame.groupby(keys, sort=False)}

    def fit_direction_slope(self, stiff: int, flat: int, optimizer: str) -> Estimate | None:
        """Return the exact slope with `stiff` and `flat` directions, or None without all rates."""
        rates = self.directions[stiff, flat, optimizer].rate
        return _fit_complete_rates(rates[self.metadata.slope_kappas])

    def get_headlines(self, search: str) -> dict[str, dict[str, float | str]]:
        """Return the rounded slopes of `search`, by distribution and optimizer."""
        return {
            distribution: {
                name: round_headline(
                    fit.value if (fit := self.fit_slope(search, distribution, name)) else None
                )
                for name in self.metadata.linear_optimizers
            }
            for distribution in self.get_distributions(search)
        }
