"""`sgdlab ranking`: the rankings as text, with the seconds that no results table holds."""

from collections.abc import Iterator

import pandas as pd

from sgdlab.report.export import format_value
from sgdlab.results.load import Results
from sgdlab.results.text import MIXED_VERSIONS

_COLUMNS = ["optimizer", "mean", "difference", "difference_low", "difference_high", "standing"]


def format_rankings(results: Results) -> Iterator[str]:
    """Yield a heading and a table for each problem and variant of `results`."""
    for (problem, variant), rows in results.ranking.groupby(["problem", "variant"], sort=False):
        runs = results.runs[(results.runs.problem == problem) & (results.runs.variant == variant)]
        heading, table = f"{problem}, {variant}: {rows.metric.iloc[0]}", rows[_COLUMNS]
        if rows.unlearned_seeds.any():
            table = table.assign(unlearned_seeds=rows.unlearned_seeds)
        if runs.target.notna().any():
            heading += f"; target: {runs.target_metric.iloc[0]} {runs.target.max():.4g}"
            steps_per_epoch = (runs.steps / runs.epoch).dropna()
            heading += f", evaluated every {steps_per_epoch.max():.0f} steps"
            table = table.join(_summarize_time_to_target(runs), on="optimizer")
        warning = ""
        if rows.mixed_versions.notna().any():
            table = table.assign(versions=rows.mixed_versions)
            warning = f"\nWarning: {MIXED_VERSIONS}."
        yield f"{heading}\n{table.map(format_value, digits=4).to_string(index=False)}{warning}"


def _summarize_time_to_target(runs: pd.DataFrame) -> pd.DataFrame:
    """Return means only where every seed reached the target, to avoid survivorship bias."""
    steps, seconds = (
        runs.groupby("optimizer")[f"{unit}_to_target"] for unit in ("steps", "seconds")
    )
    return pd.DataFrame(
        {
            "reached": steps.count().astype(str) + " of " + steps.size().astype(str),
            "steps": steps.mean(skipna=False).map("{:.0f}".format, na_action="ignore"),
            "seconds": seconds.mean(skipna=False),
        }
    )
