"""The figure of a problem's ranking, with confidence intervals."""

from collections.abc import Mapping
from statistics import fmean

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from sgdlab.core.presentation import Picture
from sgdlab.results.comparison import build_ranking_table
from sgdlab.results.problem import ProblemResults
from sgdlab.results.text import DIVERGED, MISSING, format_column_name
from sgdlab.utils.plotting import create_wrapped_panels, escape_figure_text

# A value that exceeds the others by this multiple of their range is left outside the axis.
OUTLIER_FACTOR = 10
RIGHT_ARROW, LEFT_ARROW = r"$\rightarrow$", r"$\leftarrow$"


def select_visible_optimizers(results: ProblemResults, variant: str, column: str) -> list[str]:
    """Return the optimizers of `results` that an axis of `column` in `variant` must show.

    Outliers are omitted, as are those that did not learn and ended worse than all that did.
    """
    sign = results.metadata.get_sign(column)
    final_values = {
        name: [sign * value for value in values]
        for name, values in results.get_final_values_by_optimizer(variant, column).items()
        if values
    }
    means = {name: fmean(values) for name, values in final_values.items()}
    learned_means = [mean for name, mean in means.items() if results.has_learned(variant, name)]
    limit = max(learned_means, default=np.inf)
    return _exclude_outliers({name: final_values[name] for name in means if means[name] <= limit})


def _exclude_outliers(final_values: Mapping[str, list[float]]) -> list[str]:
    """Return the optimizers by ascending mean, up to the first outlier. At least half are kept."""
    order = sorted(final_values, key=lambda name: fmean(final_values[name]))
    for count in range(max(2, (len(order) + 1) // 2), len(order)):
        values = np.concatenate([final_values[name] for name in order[:count]])
        value_range = max(np.ptp(values), abs(values.min()) / OUTLIER_FACTOR)
        if fmean(final_values[order[count]]) > values.max() + OUTLIER_FACTOR * value_range:
            return order[:count]
    return order


def plot_ranking(results: ProblemResults) -> Picture:
    """Return the figure of each variant's ranking in `results`."""
    metadata, presentation = results.metadata, results.metadata.presentation
    ranking = build_ranking_table(results)
    figure, narrow_figure = (_create_figure(results, ranking, count) for count in (2, 1))
    metric = format_column_name(presentation.headline)
    caption = f"{presentation.title}: the final {metric}, best first"
    if metadata.is_maximized(presentation.headline):
        caption += " (higher is better)"
    if metadata.seeds == 1:
        caption += ". One seed gives no interval: add seeds"
    else:
        caption += (
            ", with 95% intervals over seeds. Compared with the best seed by seed, an optimizer is "
            f"equivalent if surely within {results.margin_text}, worse if clearly behind, and "
            "otherwise undecided"
        )
    markers = [line.get_marker() for axes in figure.axes for line in axes.lines]
    if RIGHT_ARROW in markers or LEFT_ARROW in markers:
        caption += ". An arrow stands for a value beyond the axis"
    if ranking.unlearned_seeds.any():
        caption += ". Open: a seed did not learn"
    return Picture("ranking", caption, figure, results.scale_text, narrow_figure)


def _create_figure(results: ProblemResults, ranking: pd.DataFrame, column_count: int) -> Figure:
    metadata, presentation = results.metadata, results.metadata.presentation
    panel_height = 0.85 + 0.25 * len(metadata.optimizers)
    figure, panels = create_wrapped_panels(len(metadata.variants), column_count, panel_height)
    width = figure.get_figwidth()
    if column_count > 1:
        width = 11 if len(panels) > 1 else 8
    # Those widths fit labels of 12 characters.
    label_length = max(12, *(len(metadata.get_label(name)) for name in metadata.optimizers))
    figure.set_figwidth(width + 0.08 * (label_length - 12) * min(column_count, len(panels)))
    figure.set_layout_engine("constrained", wspace=0.08, hspace=0.08)
    for axes, variant in zip(panels, metadata.variants, strict=True):
        _plot_panel(axes, results, variant, ranking[ranking.variant == variant].reset_index())
        title = metadata.get_variant_title(variant)
        if untuned := set(metadata.variants[variant].untuned):
            is_all_untuned = untuned == set(results.list_optimizers(variant))
            title += ", untuned" if is_all_untuned else ", partly untuned"
        axes.set_title(title, fontsize=11)
        axes.set_xlabel(escape_figure_text(presentation.curves[presentation.headline]), fontsize=9)
    return figure


def _plot_panel(axes: Axes, results: ProblemResults, variant: str, rows: pd.DataFrame) -> None:
    """Plot `rows`, the ranking of `variant`. A mean outside the axis is shown as an arrow."""
    metadata, column = results.metadata, results.metadata.presentation.headline
    visible_rows = rows[rows.optimizer.isin(select_visible_optimizers(results, variant, column))]
    visible_values = visible_rows[["mean", "low", "high"]].astype(float).stack().dropna()
    # Autoscale to an invisible line, then freeze the limits.
    axes.plot(visible_values, [0] * len(visible_values), linestyle="")
    left, right = axes.set_xlim(axes.get_xlim())
    arrow, arrow_x = (LEFT_ARROW, 0.03) if metadata.is_maximized(column) else (RIGHT_ARROW, 0.97)
    transform = axes.get_yaxis_transform()  # x in axes coordinates, and y in rows
    for index, row in rows.iterrows():
        style = metadata.get_style(row.optimizer)
        if row["mean"] == MISSING:
            axes.text(1.02, index, MISSING, transform=transform, va="center", size=9)
            continue
        if row["mean"] == DIVERGED or not left <= row["mean"] <= right:
            style["marker"] = arrow
            axes.plot(arrow_x, index, transform=transform, markersize=11, **style)
        else:
            axes.plot([row.low, row.high], [index, index], color=style["color"], linewidth=2)
            fill = "white" if row.unlearned_seeds else None
            axes.plot(row["mean"], index, markersize=6, markerfacecolor=fill, **style)
        standing = "did not learn" if row.unlearned_seeds == metadata.seeds else row.standing
        text = DIVERGED if row["mean"] == DIVERGED else f"{row['mean']:#.4g}  {standing}"
        axes.text(1.02, index, text, transform=transform, va="center", size=9)
    labels = [escape_figure_text(metadata.get_label(name)) for name in rows.optimizer]
    axes.set_yticks(rows.index, labels)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.ticklabel_format(axis="x", useOffset=False)
