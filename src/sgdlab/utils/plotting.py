"""Panels, legends and axes that all figures share."""

import math
import re
from collections.abc import Iterable
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

COLUMN_WIDTH_INCHES = 4.7


def _create_figure(
    size: tuple[float, float], row_count: int, column_count: int, **sharing: Any
) -> tuple[Figure, Any]:
    figure = Figure(figsize=size, layout="constrained")
    grid = figure.subplots(row_count, column_count, squeeze=False, **sharing)
    for axes in grid.flat:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def create_panel_grid(
    row_count: int, column_count: int, height: float = 3.5, **sharing: Any
) -> tuple[Figure, Any]:
    """Return a figure and its [row, column] array of axes, each `height` inches high.

    `row_count` and `column_count` give its shape, and `sharing` is passed to `Figure.subplots`.
    """
    size = max(9.5, 3.9 * column_count), 0.4 + height * row_count
    return _create_figure(size, row_count, column_count, **sharing)


def create_wrapped_panels(
    panel_count: int, column_count: int, height: float
) -> tuple[Figure, list[Axes]]:
    """Return a figure with `panel_count` axes of `height` inches, at most `column_count` a row."""
    row_count, column_count = math.ceil(panel_count / column_count), min(panel_count, column_count)
    size = COLUMN_WIDTH_INCHES * column_count, 0.4 + height * row_count
    figure, grid = _create_figure(size, row_count, column_count)
    for unused_axes in grid.flat[panel_count:]:
        unused_axes.remove()
    return figure, list(grid.flat[:panel_count])


def escape_figure_text(text: str) -> str:
    """Return `text` with `$` escaped, and spaces for the control characters that SVG forbids."""
    return re.sub(r"[\x00-\x09\x0b-\x1f]", " ", text).replace("$", r"\$")


def _create_legend_entries(styles: dict[str, dict[str, Any]]) -> tuple[list[Line2D], list[str]]:
    lines = [Line2D([], [], markersize=5, **style) for style in styles.values()]
    return lines, list(map(escape_figure_text, styles))


def _count_legend_columns(texts: Iterable[str], width_inches: float) -> int:
    """Return as many columns as fit in `width_inches`, in rows of equal length."""
    lengths = list(map(len, texts))
    max_column_count = max(1, int(width_inches / (0.55 + 0.075 * max(lengths))))
    return math.ceil(len(lengths) / math.ceil(len(lengths) / max_column_count))


def add_figure_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    """Add one legend above all panels of `figure`. `styles` maps each text to its line style."""
    column_count = _count_legend_columns(styles, figure.get_figwidth())
    figure.set_figheight(figure.get_figheight() + 0.22 * ((len(styles) - 1) // column_count))
    figure.legend(
        *_create_legend_entries(styles),
        loc="outside upper center",
        ncols=column_count,
        frameon=False,
    )


def add_axes_legend(axes: Axes, styles: dict[str, dict[str, Any]], width_inches: float) -> None:
    """Add a legend of `styles` below `axes`, which is `width_inches` wide."""
    column_count = _count_legend_columns(styles, 1.15 * width_inches)
    axes.legend(
        *_create_legend_entries(styles),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=4,
        ncols=column_count,
        fontsize=8.5,
        frameon=False,
    )


def set_log_y_scale(axes: Axes) -> None:
    """Give `axes` a log scale with plain numbers, and enough ticks even for a short range."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    if high < 8 * low:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8)))
    elif high < 300 * low:
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.yaxis.set_minor_formatter(NullFormatter())
