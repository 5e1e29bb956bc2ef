"""Writes one experiment's headline metrics, tables and figures."""

import json
import math
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from sgdlab.core.presentation import Picture
from sgdlab.report import problem_tables, summary_text
from sgdlab.report.export import write_csv
from sgdlab.report.linear_figures import plot_linear_results
from sgdlab.report.linear_tables import build_linear_tables
from sgdlab.report.problem_figures import plot_problem_results
from sgdlab.report.ranking_figure import plot_ranking
from sgdlab.report.sections import Section, SectionWriter
from sgdlab.results import comparison, targets
from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import ComparisonMetadata, LinearMetadata
from sgdlab.results.problem import ProblemResults
from sgdlab.results.text import format_column_name
from sgdlab.utils.files import write_json
from sgdlab.utils.global_state import isolate_global_state


def _write_plot_data(
    path: Path, frame: pd.DataFrame, metadata: LinearMetadata | ComparisonMetadata, data_name: str
) -> None:
    """Write `frame` for `dvc plots`, whose template takes colors and the legend from the rows."""
    colors = frame.optimizer.map(lambda name: metadata.get_style(name)["color"])
    scale = f"profile {metadata.profile}; {data_name}" if metadata.profile else data_name
    # DVC inserts the rows into a <script> element without escaping them.
    write_csv(path, frame.assign(colour=colors, scale=scale.replace("<", "‹")))


def summarize_linear(results: LinearResults, root: Path) -> Section:
    """Write the metrics, tables and figures of `results` under `root`, and return the section."""
    metadata, rates = results.metadata, results.rates
    writer = SectionWriter(root, "linear", metadata)
    for search, stem in metadata.metrics_files.items():
        write_json(root / "metrics" / f"{stem}.json", results.get_headlines(search))
    write_csv(writer.metrics_directory / "rates.csv", rates.assign(scale=results.scale_text))
    rates = rates[rates.batch_size == 1].dropna(subset="rate")
    plot_data = rates[["search", "distribution", "optimizer", "kappa"]].assign(steps=1 / rates.rate)
    _write_plot_data(writer.plots_directory / "rates.csv", plot_data, metadata, "synthetic data")
    slope_table, *other_tables = build_linear_tables(results)
    return writer.save(
        "Linear regression",
        summary_text.define_linear_terms(metadata.distributions + metadata.exact_distributions),
        chain([slope_table], plot_linear_results(results), other_tables),
        answer=summary_text.create_linear_answer(results),
        headline={
            "what": "slope of log(1/rate) on log κ",
            "values": results.get_headlines("exact"),
        },
        gains=_create_exact_gain_panel(results),
    )


def _create_exact_gain_panel(results: LinearResults) -> dict[str, Any] | None:
    """Return linear regression's panel for `plot_gains`, or None if it has no gain."""
    metadata, distribution = results.metadata, results.metadata.exact_distributions[0]
    rows = [
        {"optimizer": name, "batch_size": size, "gain": gain}
        for name in metadata.linear_optimizers
        for size, gain in results.compute_gain(distribution, name).items()
        if name != metadata.reference
    ]
    if not rows:
        return None
    return {
        "title": f"Linear regression\n{distribution} inputs, κ = {metadata.focus_kappa:,}",
        "label": f"speed of convergence ÷ {metadata.get_label(metadata.reference)}'s",
        "scale": f"exact, at the optimum, in two dimensions; κ is {summary_text.KAPPA_DEFINITION}",
        "exact": True,
        "rows": rows,
    }


def _create_measured_gain_panel(results: ProblemResults) -> dict[str, Any] | None:
    """Return a problem's panel for `plot_gains`, or None if it has no gain."""
    frame = comparison.build_gain_table(results)
    if frame.gain_percent.isna().all():
        return None
    metadata, presentation = results.metadata, results.metadata.presentation
    side = "above" if metadata.is_maximized(presentation.headline) else "below"
    reference_label = metadata.get_label(metadata.reference)
    frame = frame.assign(unbounded=frame.high == math.inf)  # JSON has no infinity
    return {
        "title": "\n".join(dict.fromkeys([presentation.title, presentation.data])),
        "label": f"{format_column_name(presentation.headline)} {side} {reference_label}'s (%)",
        "scale": results.scale_text,
        "exact": False,
        "rows": json.loads(frame.to_json(orient="records")),
    }


def _plot_custom_figures(results: ProblemResults) -> list[Picture]:
    """Return what the problem's `figures` method yields, if the problem overrides it."""
    if not (spec := results.metadata.figures_problem):
        return []
    with isolate_global_state(not spec.is_built_in):
        return list(spec.build().figures(results))


def summarize_problem(results: ProblemResults, root: Path) -> Section:
    """Write the metrics, tables and figures of `results` under `root`, and return the section."""
    metadata, presentation = results.metadata, results.metadata.presentation
    writer, scale = SectionWriter(root, metadata.name, metadata), results.scale_text
    headline_values = results.get_headlines(presentation.headline)
    write_json(root / "metrics" / f"{metadata.name}.json", headline_values)
    write_csv(writer.metrics_directory / "trials.csv", problem_tables.build_trial_frame(results))
    crossings = targets.build_crossing_table(results, targets.get_target(results))
    write_csv(writer.metrics_directory / "target_runs.csv", crossings.assign(scale=scale))
    curves = results.curves(*presentation.curves)
    _write_plot_data(writer.plots_directory / "curves.csv", curves, metadata, presentation.data)
    pictures = (
        picture._replace(scale=picture.scale or scale)
        for picture in chain(plot_problem_results(results), _plot_custom_figures(results))
    )
    ranking_table, *other_tables = problem_tables.build_problem_tables(results)
    return writer.save(
        presentation.title,
        summary_text.define_variant_terms(results),
        chain([ranking_table], pictures, other_tables),
        ranking=plot_ranking(results),
        answer=summary_text.create_problem_answer(results),
        headline={
            "what": presentation.curves[presentation.headline],
            "values": headline_values,
            "maximized": metadata.is_maximized(presentation.headline),
            "warnings": results.list_warnings(),
        },
        gains=_create_measured_gain_panel(results),
    )
