"""Figures of linear regression."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import QuadMesh
from matplotlib.colors import LogNorm

from sgdlab.core.presentation import Picture
from sgdlab.optim.grids import expand_grid
from sgdlab.report.linear_tables import build_direction_table
from sgdlab.results.linear import SEARCHES, LinearResults
from sgdlab.results.metadata import LinearMetadata
from sgdlab.results.optimizer_styles import select_reference
from sgdlab.results.text import DIVERGED
from sgdlab.utils.plotting import (
    add_axes_legend,
    add_figure_legend,
    create_panel_grid,
    escape_figure_text,
    set_log_y_scale,
)


def plot_linear_results(results: LinearResults) -> Iterator[Picture]:
    """Yield the figures for which `results` has data."""
    metadata = results.metadata
    if not metadata.linear_optimizers:
        return
    for distribution in dict.fromkeys(metadata.distributions + metadata.exact_distributions):
        yield _plot_rates(results, distribution)
    if results.directions:
        yield _plot_directions(results)
    yield _plot_minibatch_gains(results)
    names_with_maps = [name for name in metadata.linear_optimizers if results.exact[name]["maps"]]
    if names_with_maps:
        yield _plot_stability_maps(results, names_with_maps)


def format_rate_axes(
    axes: Axes, kappas: pd.Index, legend: dict[str, Any], width_inches: float
) -> None:
    """Add reference lines over `kappas`, and `legend`, to `axes` of `width_inches`."""
    kappa_limits = kappas[[0, -1]].to_numpy(float)
    for text, power, linestyle in (("κ", 1, "--"), ("√κ", 0.5, ":")):
        legend = legend | {text: {"linestyle": linestyle, "color": "grey", "linewidth": 1}}
        axes.plot(kappa_limits, kappa_limits**power, **legend[text])
    axes.set_xscale("log", base=2)
    axes.set(yscale="log", xlabel="condition number κ")
    add_axes_legend(axes, legend, width_inches)


def _get_legend_styles(metadata: LinearMetadata) -> dict[str, Any]:
    return {
        metadata.get_label(name): metadata.get_style(name) for name in metadata.linear_optimizers
    }


def _plot_rates(results: LinearResults, distribution: str) -> Picture:
    metadata = results.metadata
    searches = [search for search in SEARCHES if distribution in results.get_distributions(search)]
    figure, grid = create_panel_grid(1, len(searches), 3.6 + 0.1 * len(metadata.linear_optimizers))
    for axes, search in zip(grid[0], searches, strict=True):
        legend = {}
        for name in metadata.linear_optimizers:
            rates = results.get_rates_by_kappa(search, distribution, name).rate
            fit = results.fit_slope(search, distribution, name)
            slope_text = f"{fit.value:.2f}" if fit else DIVERGED
            legend[f"{metadata.get_label(name)}: {slope_text}"] = style = metadata.get_style(name)
            axes.plot(1 / rates, markersize=4, **style)
        format_rate_axes(axes, rates.index, legend, 0.85 * figure.get_figwidth() / len(searches))
        axes.set_title(f"tuned on {SEARCHES[search]}")
        if search == "exact":
            axes.set_title("expected loss, at the optimum")
            axes.axvspan(*np.take(metadata.slope_kappas, [0, -1]), color="grey", alpha=0.08)
    grid[0, 0].set_ylabel("1/rate (steps for the loss to fall by e)")
    caption = (
        f"Linear regression, {distribution}, with one stiff and one flat direction: "
        "how each method slows down as κ grows. The legends give the slopes"
    )
    return Picture(f"rates_{distribution}", caption, figure, results.scale_text)


def _plot_directions(results: LinearResults) -> Picture:
    metadata = results.metadata
    frame = build_direction_table(results).frame.replace(DIVERGED, np.nan)
    frame = frame.astype(dict.fromkeys(("slope", "steps", "simulated_steps"), float))
    figure, ((left, right),) = create_panel_grid(1, 2, 4)
    has_fewest_flat = frame.flat == frame.flat.min()
    for name in metadata.linear_optimizers:
        style = metadata.get_style(name)
        is_optimizer = frame.optimizer == name
        line, others = frame[is_optimizer & has_fewest_flat], frame[is_optimizer & ~has_fewest_flat]
        left.plot(line.stiff, line.slope, markersize=5, **style)
        left.plot(others.stiff, others.slope, linestyle="", fillstyle="none", markersize=9, **style)
        right.plot(line.stiff, line.steps, color=style["color"])
        right.plot(line.stiff, line.simulated_steps, linestyle="", markersize=6, **style)
    for slope, linestyle in ((1, "--"), (0.5, ":")):
        left.axhline(slope, linestyle=linestyle, color="grey", linewidth=1, zorder=0)
    for axes in (left, right):
        axes.set(xscale="log", xlabel="stiff directions")
        axes.set_xticks(frame.stiff.unique(), map(str, frame.stiff.unique()))
        axes.set_xticks([], minor=True)
    add_figure_legend(figure, _get_legend_styles(metadata))
    left.set(ylabel="slope of log(1/rate) on log κ", title="exact; 1 is like κ, and 0.5 like √κ")
    right.set(
        ylabel=f"1/rate at κ = {metadata.focus_kappa}", title="lines: exact; markers: simulated"
    )
    set_log_y_scale(right)
    caption = (
        "Linear regression on Gaussian inputs at batch 1, against the number of stiff directions, "
        f"with each method at its optimum. Filled markers: {frame.flat.min()} flat"
    )
    other_rows = frame[~has_fewest_flat].itertuples()
    if shapes := dict.fromkeys(f"{row.stiff} + {row.flat}" for row in other_rows):
        caption += f". Open markers, stiff + flat: {' and '.join(shapes)}"
    return Picture("directions", caption, figure, results.scale_text)


def _plot_minibatch_gains(results: LinearResults) -> Picture:
    metadata = results.metadata
    reference = select_reference(metadata.linear_optimizers)
    figure, grid = create_panel_grid(1, len(metadata.exact_distributions), sharey=True)
    for axes, distribution in zip(grid[0], metadata.exact_distributions, strict=True):
        reference_rates = results.get_rates_by_batch_size(distribution, reference).rate
        for name in metadata.linear_optimizers:
            rows = results.get_rates_by_batch_size(distribution, name)
            style = metadata.get_style(name)
            axes.plot(rows.rate / reference_rates, color=style["color"])
            axes.plot(rows.simulated_rate / reference_rates, linestyle="", markersize=6, **style)
        axes.set_xscale("log", base=2)
        axes.set(xlabel="batch size (samples a step)", title=distribution)
    set_log_y_scale(grid[0, 0])
    reference_label = metadata.get_label(reference)
    grid[0, 0].set_ylabel(escape_figure_text(f"best rate ÷ {reference_label}'s best rate"))
    add_figure_legend(figure, _get_legend_styles(metadata))
    caption = (
        f"Gain over {reference_label} at κ = {metadata.focus_kappa}, with one stiff direction. "
        "Lines: exact, of the expected loss. Markers: simulated, of the typical run"
    )
    return Picture("minibatch", caption, figure, results.scale_text)


def _plot_stability_maps(results: LinearResults, names: list[str]) -> Picture:
    metadata = results.metadata
    figure, grid = create_panel_grid(
        len(names), len(metadata.exact_distributions), 3.2, sharex=True, sharey=True
    )
    norm = LogNorm(0.01 / metadata.focus_kappa, 2 / metadata.focus_kappa**0.5, clip=True)
    for row, name in zip(grid, names, strict=True):
        for axes, distribution in zip(row, metadata.exact_distributions, strict=True):
            mesh = _plot_stability_map(axes, results, name, distribution, norm)
        row[0].set_ylabel("1 − momentum")
    for axes in grid[-1]:
        axes.set_xlabel("step size δ")
    grid[0, 0].invert_yaxis()
    figure.colorbar(mesh, ax=grid, label="expected rate (per step)", extend="min")
    caption = (
        f"The expected rate over step size and momentum, at κ = {metadata.focus_kappa} and "
        "batch 1. Past the black boundary: diverges. Dots: the papers' grid. Star: the best"
    )
    return Picture("stability", caption, figure, results.scale_text)


def _plot_stability_map(
    axes: Axes, results: LinearResults, name: str, distribution: str, norm: LogNorm
) -> QuadMesh:
    """Plot the expected rate of the optimizer `name`, and return the mesh for the color bar."""
    rate_map = results.exact[name]["maps"][distribution]
    x, y = rate_map["lr"], 1 - np.array(rate_map["momentum"])
    rate = np.reshape(rate_map["rate"], (len(y), len(x)))
    stable_rate = np.ma.masked_less_equal(rate, 0)
    mesh = axes.pcolormesh(x, y, stable_rate, norm=norm, cmap="viridis", rasterized=True)
    if 0 < stable_rate.count() < rate.size:
        axes.contour(x, y, rate, [0], colors="black", linewidths=1)
    grid_points = expand_grid(results.simulated[name]["grids"]["sources"])
    grid_x = [point["lr"] for point in grid_points]
    grid_y = [1 - point["momentum"] for point in grid_points]
    axes.scatter(grid_x, grid_y, s=9, color="white", edgecolors="black", linewidths=0.5)
    for optimum in results.exact[name]["optima"]:
        case = optimum["distribution"], optimum["kappa"], optimum["batch_size"]
        if case == (distribution, results.metadata.focus_kappa, 1):
            best = optimum["settings"]["lr"], 1 - optimum["settings"]["momentum"]
            axes.scatter(*best, s=170, marker="*", color="white", edgecolors="black", zorder=3)
    axes.set(
        xscale="log",
        yscale="log",
        title=escape_figure_text(f"{results.metadata.get_label(name)}, {distribution}"),
    )
    axes.grid(False)
    return mesh
