"""Kumar and Varshney's Figures 1 to 7, replayed."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sgdlab.core.presentation import Picture
from sgdlab.data.sources import FOLDER_SOURCE
from sgdlab.report.linear_figures import format_rate_axes
from sgdlab.report.problem_figures import describe_curves, plot_curves
from sgdlab.reproduction.protocols import AUTHORS
from sgdlab.reproduction.published_values import load_authors_curves
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.results.replay import ROOT_LOSS, ReplayResults, list_distinct_departures
from sgdlab.results.text import DIVERGED
from sgdlab.utils.plotting import add_figure_legend, create_panel_grid, set_log_y_scale

# The experiment and the distribution or variant of each of their figures, in order.
FIGURES = [
    ("linreg", "gaussian"),
    ("linreg", "discrete_printed"),
    ("autoencoder", "batch8"),
    ("autoencoder", "batch1"),
    ("resnet", "fixed128"),
    ("resnet", "decay8"),
    ("resnet", "decay128"),
]
AUTHORS_FIGURE_NAME = "authors_resnet"
_EXPERIMENT_TITLES = {
    "linreg": "linear regression",
    "autoencoder": "autoencoder",
    "resnet": "ResNet",
}
_AUTHORS_AXIS_LABELS = {"autoencoder": {ROOT_LOSS: "√ of the squared error per image"}}
_STORED_COLUMNS = ("validation_loss", "test_error")
# These leave the curves comparable, since an epoch does not depend on how many follow it.
_DEPARTURES_WITHOUT_EFFECT = {"epochs", "averaged_epochs"}


def _iterate_figure_names(
    results: ReplayResults, experiment: str
) -> Iterator[tuple[str, str, str]]:
    """Yield the distribution or variant, the file name and the caption of each figure."""
    replayed = [(experiment, row) for row in results.get_departures(experiment)]
    for _, row in dict.fromkeys([*(key for key in FIGURES if key in replayed), *replayed]):
        subject = f"{_EXPERIMENT_TITLES[experiment]}, {row}"
        if (experiment, row) in FIGURES:
            number = FIGURES.index((experiment, row)) + 1
            caption = f"Kumar and Varshney's Figure {number}, replayed: {subject}"
            yield row, f"figure{number}", caption
        else:
            yield row, f"{experiment}_{row}", f"In Kumar and Varshney's protocol: {subject}"


def plot_replay_results(results: ReplayResults, experiment: str) -> Iterator[Picture]:
    """Yield the figures of `experiment` in `results`.

    The authors' ResNet curves are overlaid on matching runs, or else get a separate figure.
    """
    authors_curves, has_overlay = load_authors_curves(), False
    for row, name, caption in _iterate_figure_names(results, experiment):
        departures = results.get_departures(experiment)[row]
        scale_suffix = ""
        if departure_names := list_distinct_departures({row: departures}):
            scale_suffix = f". Departs from their runs in: {', '.join(departure_names)}"
        if experiment == "linreg":
            caption += ". Geometric mean and range over seeds; the legend gives the slopes"
            figure = _plot_rates(results, row)
            yield Picture(name, caption, figure, results.linreg_scale_text + scale_suffix)
            continue
        network = results.networks[experiment]
        axis_labels = _AUTHORS_AXIS_LABELS.get(experiment, network.metadata.presentation.curves)
        figure, panels = plot_curves(network, row, axis_labels)
        caption += f". {describe_curves(network).capitalize()}"
        matching_optimizers = [
            optimizer
            for optimizer, names in departures.items()
            if set(names) <= _DEPARTURES_WITHOUT_EFFECT
        ]
        if experiment == "resnet" and matching_optimizers:
            curves = authors_curves[
                (authors_curves.variant == row)
                & authors_curves.optimizer.isin(matching_optimizers)
                & (authors_curves.epoch <= network.metadata.variants[row].epochs)
            ]
            for axes, column in zip(panels, axis_labels, strict=True):
                if column in _STORED_COLUMNS:
                    _overlay_authors_curves(axes, curves, column)
            caption, has_overlay = f"{caption}. Dotted: their stored runs", True
        yield Picture(name, caption, figure, network.scale_text + scale_suffix)
    if experiment == "resnet" and not has_overlay and network.metadata.data_source != FOLDER_SOURCE:
        yield _plot_authors_curves(authors_curves, network.metadata.presentation.curves)


def _plot_rates(results: ReplayResults, distribution: str) -> Figure:
    figure, grid = create_panel_grid(1, 1, 4)
    axes, metadata, legend = grid[0, 0], results.metadata, {}
    for name in results.get_departures("linreg")[distribution]:
        steps = results.get_steps(distribution, name)
        slopes = results.fit_slopes(distribution, name)
        slope_text = DIVERGED if slopes is None else f"{slopes.mean():.2f}"
        legend[f"{metadata.get_label(name)}: {slope_text}"] = style = metadata.get_style(name)
        axes.plot(np.exp(np.log(steps).mean(skipna=False)), markersize=4, **style)
        low, high = steps.min(skipna=False), steps.max(skipna=False)
        axes.fill_between(steps.columns, low, high, color=style["color"], alpha=0.12, lw=0)
    format_rate_axes(axes, steps.columns, legend, figure.get_figwidth())
    axes.set_ylabel("1/rate (steps for the loss to fall by e)")
    return figure


def _draw_authors_curves(
    axes: Axes, curves: pd.DataFrame, column: str, **style: Any
) -> dict[str, Any]:
    """Draw `column` of `curves` on `axes`, and return the legend's styles."""
    legend, built_in_styles = {}, OptimizerStyles()
    for (name, stored_as), run in curves.groupby(["optimizer", "stored_as"], sort=False):
        is_misnamed = name != stored_as
        line_style = {
            "color": built_in_styles.get_style(name)["color"],
            "linestyle": "--" if is_misnamed else "-",
        } | style
        label = "ASGD, stored as Adam" if is_misnamed else built_in_styles.get_label(name)
        legend[label] = line_style
        axes.plot(run.epoch, run[column], **line_style)
    return legend


def _overlay_authors_curves(axes: Axes, curves: pd.DataFrame, column: str) -> None:
    _draw_authors_curves(axes, curves, column, linestyle=":", linewidth=1.2, zorder=1)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, curves[column].min() / 1.1), max(high, curves[column].max() * 1.1))
    set_log_y_scale(axes)


def _plot_authors_curves(curves: pd.DataFrame, axis_labels: dict[str, str]) -> Picture:
    variants = [row for _, row in FIGURES if row in AUTHORS["resnet"]]
    figure, grid = create_panel_grid(len(_STORED_COLUMNS), len(variants), 3, sharex="col")
    legend: dict[str, Any] = {}
    for panels, column in zip(grid, _STORED_COLUMNS, strict=True):
        for axes, variant in zip(panels, variants, strict=True):
            legend |= _draw_authors_curves(
                axes, curves[curves.variant == variant], column, linewidth=1
            )
            set_log_y_scale(axes)
        panels[0].set_ylabel(axis_labels[column].replace(" (", "\n("))
    for top, bottom, variant in zip(*grid, variants, strict=True):
        top.set_title(f"{variant}: their Figure {FIGURES.index(('resnet', variant)) + 1}")
        bottom.set_xlabel("epoch")
        bottom.xaxis.get_major_locator().set_params(integer=True)
    add_figure_legend(figure, legend)
    caption = "Kumar and Varshney's own runs, from their notebooks. This run does not match them"
    scale = "CIFAR-10, 40,000 training images; depth 44; one run each"
    return Picture(AUTHORS_FIGURE_NAME, caption, figure, scale)
