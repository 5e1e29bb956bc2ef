"""Summaries of maximized metrics, and the handling of a user's files. No figure is rendered."""

import shutil

import pandas as pd
import pytest
from matplotlib.figure import Figure

from sgdlab import Picture
from sgdlab.report import problem_tables as tables
from sgdlab.report.export import Table
from sgdlab.report.generated_files import remove_generated_files
from sgdlab.report.page import FrontMatter, print_headlines, write_page
from sgdlab.report.ranking_figure import select_visible_optimizers
from sgdlab.report.sections import SectionWriter
from sgdlab.report.summaries import summarize_problem
from sgdlab.report.summary_text import create_problem_answer
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.utils.errors import StudyError
from tests.results_support import (
    create_accuracy_results,
    create_network_results,
    replace_metadata,
    skip_problem_figures,
)


def test_a_maximized_metric_is_ranked_highest_first():
    results = create_accuracy_results(0.6, 0.9, 0.899, 0.4, None)
    table = tables.build_ranking(results)
    ranking = table.frame.query("variant == 'batch8'")
    assert list(ranking.optimizer) == ["hb", "nag", "sgd", "asgd", "adam"]
    assert list(ranking.standing) == ["best", "equivalent", "worse", "worse", "diverged"]
    assert list(ranking.difference[:4]) == pytest.approx([0, -0.001, -0.3, -0.5])
    assert list(ranking.unlearned_seeds) == [0, 0, 0, 3, 2]
    assert "within 0.003. Worse: it does not, and lies below 0" in table.note
    assert " ".join(create_problem_answer(results)) == (
        "toys: heavy ball and Nesterov share the lead at batch 1 and 8. The highest validation "
        "top1 is 0.9000, by heavy ball at batch 1, where SGD ends at 0.6000."
    )
    gains = tables.build_gains(results).frame
    assert list(gains.gain_percent[:3]) == pytest.approx([50, 49.83, -33.33], abs=0.01)
    assert gains[:3].eval("low < gain_percent < high").all()
    results.records["batch8", "sgd"]["chance"] = {"validation_top1": 0.7}
    results.records["batch8", "hb"]["chance"] = {"validation_top1": 0.7, "train_loss": 1e3}
    assert [results.has_learned("batch8", name) for name in ("sgd", "hb")] == [False, True]


def test_a_maximized_score_rises_to_its_target():
    results = replace_metadata(create_accuracy_results(0.6, 0.9, 0.8, 0.4, None), target=0.7)
    table = tables.build_target_table(results)
    assert list(table.frame.steps[:3]) == ["not reached", 20, 30]
    assert list(table.frame.loc[1, ["low", "high"]]) == [10, 20]
    assert "rises to the target" in table.note


def test_the_headlines_and_the_gain_figure_say_that_higher_is_better(tmp_path, capsys, monkeypatch):
    skip_problem_figures(monkeypatch)
    section = summarize_problem(create_accuracy_results(0.6, 0.9, 0.8, 0.7, 0.7), tmp_path)
    print_headlines([section])
    assert "top1; higher is better" in capsys.readouterr().out
    assert section["gains"]["label"] == "validation top1 above SGD's (%)"


def test_the_target_interval_of_a_one_epoch_run_covers_the_whole_epoch():
    results = replace_metadata(create_network_results({"decay8": [1] * 5}), target=100)
    for run in (run for record in results.records.values() for run in record["runs"]):
        del run["curve"][2:]
    row = tables.build_target_table(results).frame.iloc[0]
    assert (row.steps, row.low, row.high, row.epochs) == (10, 0, 10, 1)


def test_a_slow_optimizer_is_not_an_outlier():
    results = create_network_results({"decay8": [3.9, 2, 2, 2, 2]}, seeds=1)
    assert len(select_visible_optimizers(results, "decay8", "test_error")) == 5


def save_section(root, name):
    """Write a section of `toy` with an empty figure and a table, both called `name`."""
    frame = pd.DataFrame({"variant": ["a"], "optimizer": ["sgd"]})
    blocks = [Picture(name, "", Figure((1, 1))), Table(name, "", "", "", frame)]
    SectionWriter(root, "toy", OptimizerStyles()).save("", {}, blocks)


def list_files(root):
    return {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}


def test_stale_files_are_removed_and_a_users_files_are_kept(tmp_path):
    save_section(tmp_path, "old")
    copies = {
        "plots/toy/copy.png": "plots/toy/old.png",
        "plots/toy/backup/old.pdf": "plots/toy/old.pdf",
        "metrics/toy/copy.csv": "metrics/toy/old.csv",
        "metrics/toy/copy.tex": "metrics/toy/old.tex",
    }
    (tmp_path / "plots/toy/backup").mkdir()
    for target, source in copies.items():
        shutil.copy(tmp_path / source, tmp_path / target)
    (tmp_path / "metrics/toy/table1.csv").write_text("x,y\n")
    (tmp_path / "plots/toy/captions.csv").unlink()  # as after `git checkout`, nothing lists them
    save_section(tmp_path, "new")
    assert list_files(tmp_path) == {
        *copies,
        *("metrics/toy/table1.csv", "metrics/toy/new.csv", "metrics/toy/new.tex"),
        *(f"plots/toy/{name}" for name in ("captions.csv", "new.png", "new.svg", "new.pdf")),
    }


@pytest.mark.parametrize("name", ["plots/toy/new.png", "metrics/toy/new.csv"])
def test_a_users_file_is_not_overwritten(name, tmp_path):
    (path := tmp_path / name).parent.mkdir(parents=True)
    path.write_text("user content")
    with pytest.raises(StudyError, match=f"{name} would be overwritten"):
        save_section(tmp_path, "new")
    assert path.read_text() == "user content"


def test_a_figure_name_that_is_not_a_file_stem_is_rejected(tmp_path):
    with pytest.raises(StudyError, match="a figure is named 'a/b'"):
        save_section(tmp_path, "a/b")
    assert list_files(tmp_path) == set()


@pytest.mark.parametrize("has_captions", [True, False])
def test_unsigned_files_of_an_earlier_release_are_removed(has_captions, tmp_path):
    files = {
        "plots/toy/curves.csv": "variant,optimizer\nbatch8,sgd\n",
        "metrics/toy/gain.csv": "variant,optimizer,scale\n",
        **{f"plots/toy/{name}": "" for name in ("curves_batch8.png", "ranking_narrow.svg")},
        **dict.fromkeys(["metrics/toy/gain.tex", "plots/toy/curves_user.png"], ""),
    }
    if has_captions:
        files["plots/toy/captions.csv"] = "figure,caption\nranking,\ncurves_batch8,\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    remove_generated_files(tmp_path / "metrics/toy", tmp_path / "plots/toy")
    assert list_files(tmp_path) == {"plots/toy/curves_user.png"}


def test_the_page_removes_a_stale_gain_figure_and_keeps_a_users_file(tmp_path):
    (tmp_path / "report").mkdir()
    for name in ("batch_sizes.png", "batch_sizes_notes.md"):
        (tmp_path / "report" / name).touch()
    write_page(FrontMatter("quick"), [], OptimizerStyles(), tmp_path)
    assert [path.name for path in tmp_path.glob("report/batch*")] == ["batch_sizes_notes.md"]
