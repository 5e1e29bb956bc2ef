"""The layout, axis limits and files of figures."""

from itertools import chain

import pytest

from sgdlab.pipeline.migration import migrate_directory
from sgdlab.report.batch_figure import plot_gains
from sgdlab.report.figure_files import save_picture
from sgdlab.report.linear_figures import plot_linear_results
from sgdlab.report.problem_figures import plot_curves, plot_problem_results
from sgdlab.report.ranking_figure import LEFT_ARROW, plot_ranking, select_visible_optimizers
from sgdlab.report.summaries import summarize_linear
from sgdlab.reproduction.figures import AUTHORS_FIGURE_NAME, plot_replay_results
from tests.results_support import (
    add_optimizers,
    create_accuracy_results,
    create_linear_results,
    create_network_results,
    create_planned_replay,
    skip_rendering,
)
from tests.table_support import extract_released_directory

PAPER = {"profile": "paper"}


def test_legends_are_inside_the_figure_and_overlap_no_axes(tmp_path, monkeypatch):
    skip_rendering(monkeypatch)
    linreg = migrate_directory(extract_released_directory(2, tmp_path)).experiments["linreg"]
    results = add_optimizers(create_network_results({"batch8": [5, 4, 4, 3, 2]}), 7)
    pictures = [
        next(plot_problem_results(results)),
        *plot_linear_results(linreg),
        plot_gains([summarize_linear(linreg, tmp_path / "output")["gains"]], linreg.metadata),
    ]
    assert [picture.name for picture in pictures] == [
        *("curves_batch8", "rates_gaussian", "directions", "minibatch", "stability", "batch_sizes")
    ]
    legend_count = 0
    for figure in filter(None, chain(*((each.figure, each.narrow) for each in pictures))):
        figure.draw_without_rendering()
        assert not figure.get_suptitle()
        for legend in filter(None, [*figure.legends, *(axes.get_legend() for axes in figure.axes)]):
            box = legend.get_window_extent()
            assert not any(box.overlaps(axes.bbox) for axes in figure.axes)
            assert figure.bbox.count_contains(box.padded(-1).corners()) == 4
            legend_count += 1
    assert legend_count == 8


def test_linear_results_without_directions_or_maps_omit_those_figures():
    results = create_linear_results()
    for record in results.exact.values():
        record["directions"] = []
    names = [picture.name for picture in plot_linear_results(results)]
    assert names == ["rates_gaussian", "rates_discrete", "minibatch"]


def test_a_figure_is_saved_in_three_formats_with_the_same_bytes_each_time(tmp_path):
    results = create_network_results({"batch8": [5, 4, 4, 3, 2]})
    directories = tmp_path / "first", tmp_path / "second"
    for directory in directories:
        block = save_picture(plot_ranking(results), directory, tmp_path)
    assert block["caption"].endswith("9 training and 3 test samples; ; 3 seeds.")
    for suffix, magic_bytes in {"png": b"\x89PNG", "pdf": b"%PDF", "svg": b"<?xml"}.items():
        first, second = ((path / f"ranking.{suffix}").read_bytes() for path in directories)
        assert first == second
        assert first.startswith(magic_bytes)
        assert b"Type3" not in first


@pytest.mark.parametrize(("level", "untrained_loss"), [(5e4, 1e6), (200, 100), (None, 100)])
def test_an_outlier_or_a_failed_run_does_not_set_the_axis_limits(level, untrained_loss):
    results = create_network_results({"decay8": [5, 4, level, 3, 2]}, untrained_loss=untrained_loss)
    visible_optimizers = select_visible_optimizers(results, "decay8", "test_error")
    assert visible_optimizers == ["adam", "asgd", "hb", "sgd"]
    assert plot_ranking(results).figure.axes[0].get_xlim()[1] < 45
    figure, (axes,) = plot_curves(results, "decay8", {"test_error": "error"})
    assert axes.get_ylim()[1] < 30
    assert figure.legends[0].texts[2].get_text().startswith("Nesterov (")


def test_the_axes_of_a_maximized_metric_show_the_highest_values():
    results = create_accuracy_results(0.88, 0.9, 0.89, 0.1, 0.87)
    visible_optimizers = select_visible_optimizers(results, "batch8", "validation_top1")
    assert visible_optimizers == ["hb", "nag", "sgd", "adam"]
    picture = plot_ranking(results)
    assert "higher is better" in picture.caption
    assert picture.figure.axes[0].get_xlim()[0] > 0.8
    assert picture.figure.axes[0].lines[-1].get_marker() == LEFT_ARROW
    assert next(plot_problem_results(results)).figure.axes[0].get_ylim()[1] > 0.9


@pytest.mark.parametrize(
    ("changes", "dotted_line_counts"),
    [
        ({}, [5, 5, 5]),
        ({"paper.resnet.epochs.decay8": 5, "optimizers": ["asgd"]}, [2, 1, 2]),
        ({"paper.resnet.train_images": 4000}, [0, 0, 0]),
    ],
)
def test_the_authors_curves_are_overlaid_only_on_matching_runs(changes, dotted_line_counts):
    results = create_planned_replay(PAPER | {"experiments": ["resnet"]} | changes)
    figures = {picture.name: picture.figure for picture in plot_replay_results(results, "resnet")}
    names = ["figure5", "figure6", "figure7"]
    assert list(figures) == (names if any(dotted_line_counts) else [*names, AUTHORS_FIGURE_NAME])
    line_styles = [[line.get_linestyle() for line in figures[name].axes[1].lines] for name in names]
    assert [styles.count(":") for styles in line_styles] == dotted_line_counts
