"""The tables of linear regression."""

from typing import Any

import pandas as pd

from sgdlab.report.export import Table
from sgdlab.results.linear import SEARCHES, LinearResults
from sgdlab.results.text import DIVERGED


def build_slope_table(results: LinearResults) -> Table:
    """Return the slope of each optimizer in `results`, by distribution and search."""
    metadata, rows = results.metadata, []
    for distribution in dict.fromkeys(metadata.distributions + metadata.exact_distributions):
        for optimizer in metadata.linear_optimizers:
            row: dict[str, Any] = {"distribution": distribution, "optimizer": optimizer}
            for search in SEARCHES:
                if distribution in results.get_distributions(search):
                    fit = results.fit_slope(search, distribution, optimizer)
                    row[search] = fit.value if fit else DIVERGED
                    row[f"{search}_se"] = fit and fit.standard_error
            if "sources" in row:
                row["ICLR"] = metadata.iclr_slopes.get(distribution, {}).get(optimizer)
            rows.append(row)
    columns = ["distribution", "optimizer", "sources", "sources_se", "wide", "wide_se", "exact"]
    return Table(
        "table1",
        "Slope of log(1/rate) against log(kappa), with one stiff and one flat direction",
        "Tuned on the 10 by 10 grid of the two papers, on a wider grid, and at the exact optimum; "
        "se is the fit's standard error. A slope of 1 is no acceleration, and 0.5 is full "
        "acceleration. A slope of Kidambi et al. stands only beside a search that follows theirs.",
        results.scale_text,
        pd.DataFrame(rows, columns=[*columns, "ICLR"]),
        {"sources": "papers' grid", "sources_se": "its se", "ICLR": "Kidambi et al."},
    )


def build_direction_table(results: LinearResults) -> Table:
    """Return the slopes and step counts in `results` for inputs of more than two dimensions."""
    kappa, rows = results.metadata.focus_kappa, []
    for key, optima in results.directions.items():
        fit, optimum = results.fit_direction_slope(*key), optima.loc[kappa]
        slope = fit.value if fit else DIVERGED
        rows.append([*key, slope, 1 / optimum.rate, 1 / optimum.simulated_rate])
    columns = ["stiff", "flat", "optimizer", "slope", "steps", "simulated_steps"]
    return Table(
        "directions",
        "Gaussian inputs with more directions",
        "Stiff directions have variance 1, and flat ones 1/kappa. The slope is exact, at the "
        f"optimum. Steps are 1/rate at kappa = {kappa}: exact, of the expected "
        "loss, and simulated, of the typical run.",
        results.scale_text,
        pd.DataFrame(rows, columns=columns),
    )


def build_linear_tables(results: LinearResults) -> list[Table]:
    """Return the tables for which `results` has data."""
    tables = [build_slope_table(results)]
    if results.directions:
        tables.append(build_direction_table(results))
    return tables
