"""Each optimizer's gain against the batch size, with a panel for each experiment."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from sgdlab.core.presentation import Picture
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.utils.plotting import (
    add_figure_legend,
    create_wrapped_panels,
    escape_figure_text,
    set_log_y_scale,
)

BATCH_FIGURE_NAME = "batch_sizes"
# As a fraction of the gains' range. Wider intervals are clipped, so that they compress no gain.
AXIS_PADDING = 0.35
LOWEST_GAIN = -100  # in percent; lower gains are clipped for the same reason

GainPanels = list[dict[str, Any]]  # with the keys "title", "label", "scale", "exact" and "rows"


def plot_gains(panels: GainPanels, styles: OptimizerStyles) -> Picture:
    """Return the figure of `panels`, drawn with `styles`."""
    reference_label = styles.get_label(styles.reference)
    caption = f"Gain over {reference_label} against the batch size; higher is better."
    measured_rows = [row for panel in panels if not panel["exact"] for row in panel["rows"]]
    if any(row["low"] is not None or row["unbounded"] for row in measured_rows):
        caption += " Bars: 95% intervals, compared seed by seed and cut off at the frame."
    if any(row["gain_percent"] is not None and not row["both_learned"] for row in measured_rows):
        caption += " Open and dotted: a seed of either optimizer did not learn."
    caption += "".join(f" {panel['title'].splitlines()[0]}: {panel['scale']}." for panel in panels)
    figure = _create_figure(panels, styles, column_count=3, height=3.3)
    narrow_figure = _create_figure(panels, styles, column_count=1, height=2.9)
    return Picture(BATCH_FIGURE_NAME, caption, figure, narrow=narrow_figure)


def _create_figure(
    panels: GainPanels, styles: OptimizerStyles, column_count: int, height: float
) -> Figure:
    figure, all_axes = create_wrapped_panels(len(panels), column_count, height)
    if column_count > 1:
        figure.set_figwidth(max(7.5, min(12, 5.2 * len(panels))))
    for axes, panel in zip(all_axes, panels, strict=True):
        rows = pd.DataFrame(panel["rows"])
        (_plot_exact_gains if panel["exact"] else _plot_measured_gains)(axes, rows, styles)
        ticks = sorted(set(rows.batch_size))[:: 3 if panel["exact"] else 1]
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, map(str, ticks))
        axes.set(xlabel="batch size (samples a step)", ylabel=escape_figure_text(panel["label"]))
        axes.set_title(escape_figure_text(panel["title"]), fontsize=10)
    plotted_optimizers = {
        row["optimizer"]
        for panel in panels
        for row in panel["rows"]
        if panel["exact"] or row["gain_percent"] is not None
    }
    names = [name for name in styles.optimizers if name in plotted_optimizers]
    add_figure_legend(figure, {styles.get_label(name): styles.get_style(name) for name in names})
    return figure


def _plot_exact_gains(axes: Axes, rows: pd.DataFrame, styles: OptimizerStyles) -> None:
    for name, group in rows.groupby("optimizer", sort=False):
        axes.plot(group.batch_size, group.gain, markersize=4, **styles.get_style(str(name)))
    axes.axhline(1, color="black", linewidth=1)
    set_log_y_scale(axes)


def _plot_measured_gains(axes: Axes, rows: pd.DataFrame, styles: OptimizerStyles) -> None:
    rows = rows.astype(dict.fromkeys(("gain_percent", "low", "high"), float))
    names = list(rows.optimizer.unique())
    size_ratio = rows.batch_size.max() / rows.batch_size.min()
    for name, offset in zip(names, np.arange(len(names)) - (len(names) - 1) / 2, strict=True):
        group, style = rows[rows.optimizer == name], styles.get_style(name)
        # Optimizers are 1/60 of the logarithmic axis apart, so that their intervals do not overlap.
        sizes = group.batch_size * size_ratio ** (offset / 60)
        axes.plot(sizes, group.gain_percent, ":", markersize=6, markerfacecolor="white", **style)
        axes.plot(sizes, group.gain_percent.where(group.both_learned), markersize=6, **style)
        axes.vlines(sizes, group.low, group.high, color=style["color"], linewidth=1.2)
        for size in sizes[group.unbounded]:
            axes.axvline(size, color=style["color"], linewidth=1.2)
    axes.axhline(0, color="black", linewidth=1)
    visible_gains = rows.gain_percent[rows.gain_percent > LOWEST_GAIN]
    visible_gains = [0, *(visible_gains if len(visible_gains) else rows.gain_percent.dropna())]
    if padding := AXIS_PADDING * np.ptp(visible_gains):
        bottom, top = axes.get_ylim()
        axes.set_ylim(
            max(bottom, min(visible_gains) - padding), min(top, max(visible_gains) + padding)
        )
