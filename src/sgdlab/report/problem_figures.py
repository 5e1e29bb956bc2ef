"""The figures of any problem."""

import math
import textwrap
from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sgdlab.core.presentation import Picture
from sgdlab.report.ranking_figure import select_visible_optimizers
from sgdlab.results.problem import ProblemResults
from sgdlab.results.text import DIVERGED
from sgdlab.utils.plotting import (
    add_figure_legend,
    create_panel_grid,
    escape_figure_text,
    set_log_y_scale,
)

# A log axis is clipped at this ratio, so that a diverging run does not compress the others.
MAX_AXIS_RATIO = 300
TITLE_WIDTH = 25  # characters that fit above a panel of the tuning figure
FAILURE_MARKER = "x"  # of a trial that diverged or was pruned


def plot_problem_results(results: ProblemResults) -> Iterator[Picture]:
    """Yield the figures of the curves and of the tuning in `results`."""
    yield from _plot_all_curves(results)
    yield from _plot_tuning(results)


def plot_curves(
    results: ProblemResults, variant: str, axis_labels: dict[str, str]
) -> tuple[Figure, Any]:
    """Return a figure of `variant` in `results` and its axes, one per column in `axis_labels`."""
    metadata, curves = results.metadata, results.curves(*axis_labels)
    curves = curves[curves.variant == variant].astype(dict.fromkeys(axis_labels, float))
    optimizers = results.list_optimizers(variant)
    figure, grid = create_panel_grid(1, len(axis_labels))
    marker_interval = max(1, metadata.variants[variant].epochs // 8)
    for axes, (column, axis_label) in zip(grid[0], axis_labels.items(), strict=True):
        for index, optimizer in enumerate(optimizers):
            by_epoch = curves[curves.optimizer == optimizer].groupby("epoch")[column]
            style = metadata.get_style(optimizer)
            markevery = index % marker_interval, marker_interval  # staggered, to avoid overlap
            axes.plot(by_epoch.mean(), markevery=markevery, markersize=4, linewidth=1.3, **style)
            low, high = by_epoch.min(), by_epoch.max()
            epochs = low.index.to_numpy(float)
            axes.fill_between(epochs, low, high, color=style["color"], alpha=0.15, lw=0)
        is_metric = column != "lr"
        visible_optimizers = _list_visible_optimizers(results, variant, column) if is_metric else []
        values = curves[curves.optimizer.isin(visible_optimizers or optimizers)][column].to_numpy()
        _fit_y_axis(axes, values, metadata.is_maximized(column), clip=is_metric)
        axes.set(xlabel="epoch", ylabel=escape_figure_text(axis_label))
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    first_column = next(iter(axis_labels))
    legend = {
        _get_legend_text(results, variant, name, first_column): metadata.get_style(name)
        for name in optimizers
    }
    add_figure_legend(figure, legend)
    return figure, grid[0]


def _list_visible_optimizers(results: ProblemResults, variant: str, column: str) -> list[str]:
    """Return `select_visible_optimizers`, and those whose final `column` is missing."""
    final_values = results.get_final_values_by_optimizer(variant, column)
    missing = [
        name
        for name, values in final_values.items()
        if not (values or results.has_diverged(variant, name))
    ]
    return select_visible_optimizers(results, variant, column) + missing


def describe_curves(results: ProblemResults) -> str:
    """Return the caption's description of the seeds in each curve of `results`."""
    return "mean and range over seeds" if results.metadata.seeds > 1 else "one seed"


def _get_legend_text(results: ProblemResults, variant: str, optimizer: str, column: str) -> str:
    """Return the label of `optimizer`, with a note if it failed or is an outlier in `column`."""
    label, seed_count = results.metadata.get_label(optimizer), results.metadata.seeds
    if results.has_diverged(variant, optimizer):
        return f"{label} ({DIVERGED})"
    if unlearned_count := results.get_learned_flags(variant, optimizer).count(False):
        fraction = f"{unlearned_count} of {seed_count} " if unlearned_count < seed_count else ""
        return f"{label} ({fraction}did not learn)"
    is_visible = optimizer in _list_visible_optimizers(results, variant, column)
    return label if is_visible else f"{label} (far behind)"


def _plot_all_curves(results: ProblemResults) -> Iterator[Picture]:
    metadata = results.metadata
    for name, variant in metadata.variants.items():
        figure, _ = plot_curves(results, name, metadata.presentation.curves)
        title = f"{metadata.presentation.title}, {metadata.get_variant_title(name)}"
        caption = f"{title}: {describe_curves(results)}"
        if variant.untuned:
            caption += f". Untuned: {', '.join(map(metadata.get_label, variant.untuned))}"
        yield Picture(f"curves_{name}", caption, figure)


def _fit_y_axis(axes: Axes, values: np.ndarray, is_maximized: bool, clip: bool = True) -> None:
    """Set the y scale and limits of `axes` for `values`. Only the worst values are clipped.

    The scale is logarithmic for a positive, minimized metric, and `clip` limits its range.
    """
    values = values[~np.isnan(values)]
    positive_values = values[values > 0]
    if is_maximized and (values >= 0).all():
        return  # the worst value is at least 0, so the default linear axis has no outlier
    if (values < 0).any():  # as a log likelihood may be; the axis stays linear
        sign = -1 if is_maximized else 1
        low, upper_quartile, high = np.quantile(sign * values, [0, 0.75, 1])
        limit = upper_quartile + 3 * (upper_quartile - low)
        if limit < high and low < upper_quartile:
            axes.set_ylim(*sorted([sign * (low - (limit - low) / 20), sign * limit]))
    elif len(positive_values):
        low, high = positive_values.min(), positive_values.max()
        axes.set_ylim(low / 1.1, 1.1 * (min(high, MAX_AXIS_RATIO * low) if clip else high))
        set_log_y_scale(axes)


def _plot_tuning(results: ProblemResults) -> Iterator[Picture]:
    """Yield the figure of all trials, with a panel for each cell, unless nothing was tuned."""
    tunings = {cell: record["tuning"] for cell, record in results.records.items()}
    variants = list(dict.fromkeys(cell[0] for cell, tuning in tunings.items() if tuning["trials"]))
    if not variants:
        return
    metadata, presentation = results.metadata, results.metadata.presentation
    is_maximized = metadata.is_maximized(metadata.score)
    score_label = escape_figure_text(presentation.curves[metadata.score].replace(" (", "\n("))
    column_count = min(6, len(metadata.optimizers))
    row_count = len(variants) * math.ceil(len(metadata.optimizers) / column_count)
    figure, grid = create_panel_grid(row_count, column_count, 2.5, sharey="row")
    figure.set_figwidth(max(9.5, 2.2 * column_count))
    for variant_grid, variant in zip(np.split(grid, len(variants)), variants, strict=True):
        optimizers, epochs = results.list_optimizers(variant), metadata.variants[variant].epochs
        scores = []
        for axes, optimizer in zip(variant_grid.flat, optimizers, strict=False):
            tuning = tunings[variant, optimizer]
            scores += [trial["score"] for trial in tuning["trials"]]
            _plot_trials(axes, tuning, epochs, metadata.get_style(optimizer), is_maximized)
            title = f"{metadata.get_label(optimizer)}, {variant}"
            if edges := ", ".join(tuning["edges"]):
                title += "\n" + textwrap.fill(f"on the edge: {edges}", TITLE_WIDTH)
            if not tuning["trials"]:
                title += "\nuntuned"
            axes.set_title(escape_figure_text(title), fontsize=10)
        for unused_axes in variant_grid.flat[len(optimizers) :]:
            unused_axes.remove()
        for axes in variant_grid.flat[: len(optimizers) : column_count]:  # the first of each row
            _fit_y_axis(axes, np.array(scores, float), is_maximized)
            axes.set_ylabel(score_label)
    caption = (
        f"{presentation.title}: every trial of the search. Open: a short trial. Filled: full "
        "length. Cross: diverged or dropped. Line: the chosen step size"
    )
    yield Picture("tuning", caption, figure)


def _plot_trials(
    axes: Axes, tuning: dict[str, Any], epochs: int, style: dict[str, Any], is_maximized: bool
) -> None:
    """Plot each trial's score against its learning rate. Trials of `epochs` epochs are filled."""
    failure_y = 0.03 if is_maximized else 0.97  # in axes coordinates, next to the worst scores
    marker_size = 9 if style["marker"] == "*" else 6  # a smaller open star looks filled
    for trial in tuning["trials"]:
        lr = trial["settings"]["lr"]
        if trial["score"] is None:
            transform = axes.get_xaxis_transform()
            axes.plot(lr, failure_y, FAILURE_MARKER, color=style["color"], transform=transform)
        else:
            fill = "full" if trial["epochs"] == epochs else "none"
            axes.plot(lr, trial["score"], fillstyle=fill, markersize=marker_size, **style)
    if tuning["chosen"]:
        axes.axvline(tuning["chosen"]["lr"], color=style["color"], linewidth=0.8)
    axes.set(xscale="log", xlabel="step size δ")
    axes.tick_params(axis="x", which="minor", labelbottom=False)
    low, high = axes.get_xlim()
    if high < 100 * low:  # so that two powers of ten are labelled
        axes.set_xlim(10 ** np.floor(np.log10(low)), 10 ** np.ceil(np.log10(high)))
