"""Whole reports of irregular results: missing values, divergence, sparse cells and markup."""

import csv
import html
import json
import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from sgdlab.execution.store import Store
from sgdlab.pipeline.ranking import format_rankings
from sgdlab.report.export import escape_latex
from sgdlab.report.problem_figures import plot_curves
from sgdlab.reproduction.claims import CLAIMS
from sgdlab.reproduction.report import write_report
from sgdlab.reproduction.summary import summarize_replay
from sgdlab.results.load import create_results
from sgdlab.utils.files import read_json
from tests.results_support import (
    MARKUP_TEXT,
    OPTIMIZERS,
    collect_experiments,
    create_network_results,
    create_planned_replay,
    list_curve_rows,
    read_page,
    remove_cells,
    replace_metadata,
    skip_problem_figures,
    skip_rendering,
    write_study_report,
)

ADAM_BEST_LEVELS = [5, 4, 4, 3, 2]


@pytest.fixture
def _skip_rendering(monkeypatch):
    skip_rendering(monkeypatch)


def render_only_svg(monkeypatch):
    """Make PNG and PDF files empty. The page embeds only SVG, and test_figures.py has the rest."""
    savefig = Figure.savefig

    def save_svg(figure, file, **options):
        if options["format"] == "svg":
            savefig(figure, file, **options)

    monkeypatch.setattr(Figure, "savefig", save_svg)


def write_problem_report(root, results):
    """Write the report of `results` as a user's problem `toy`, and return the parsed page."""
    return write_study_report(root, {"toy": replace_metadata(results, name="toy")}, "toy")


def list_legend_texts(results, variant, column):
    figure, _ = plot_curves(results, variant, {column: column})
    return [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.usefixtures("_skip_rendering")
def test_a_missing_metric_is_not_reported_as_divergence(tmp_path, capsys):
    results = create_network_results(dict.fromkeys(["batch1", "batch8"], ADAM_BEST_LEVELS), noise=0)
    for row in results.records["batch8", "adam"]["runs"][1]["curve"]:
        del row["test_error"]  # the headline, on one seed
    for row in list_curve_rows(results.records["batch8", "sgd"]):
        if row["epoch"] < 4:
            del row["validation_loss"], row["test_error"]
    for row in list_curve_rows(*results.records.values()):
        del row["test_loss"]

    page = str(write_problem_report(tmp_path, results))
    metrics = json.loads((tmp_path / "metrics/toy.json").read_text())
    assert metrics["batch8"] == {"sgd": 15, "hb": 14, "nag": 14, "asgd": 13, "adam": "missing"}
    for text in (page, capsys.readouterr().out):
        assert "batch 8: the final test error of Adam is missing" in text
        assert ">diverged<" not in text
        assert "Adam diverged" not in text
    assert "ASGD is best, of those with a final test error, at batch 8" in page
    assert set(pd.read_csv(tmp_path / "metrics/toy/final.csv").test_loss) == {"missing"}
    assert list_legend_texts(results, "batch8", "test_error")[-1] == "Adam"

    frames = create_results([results], Store(tmp_path / "store"))
    assert not frames.ranking.diverged.any()
    assert frames.ranking.iloc[-1].standing == "missing"
    assert np.isnan(frames.ranking.iloc[-1]["mean"])
    assert frames.runs.test_error.isna().sum() == 1
    assert "missing" in list(format_rankings(frames))[1]
    (claim,) = (claim for claim in CLAIMS if claim.number == "4b")
    assert claim.test.evaluate(results).verdict == "no verdict: a run has no final test error"


@pytest.mark.usefixtures("_skip_rendering")
def test_a_headline_that_is_never_finite_is_still_summarized(tmp_path):
    results = create_network_results({"batch1": [5] * 5, "batch8": [5] * 5})
    for row in list_curve_rows(*results.records.values()):
        del row["test_error"]
    assert "no optimizer has a final test error" in write_problem_report(tmp_path, results).text


def test_a_problem_whose_every_run_diverged_is_still_summarized(tmp_path, monkeypatch):
    render_only_svg(monkeypatch)
    results = create_network_results({"decay8": [None] * 5}, seeds=2)
    for record in results.records.values():
        record["runs"][0] |= {"curve": [], "diverged": True}
    write_study_report(tmp_path, collect_experiments(resnet=results), "resnet")
    metrics = read_json(tmp_path / "metrics/resnet.json")
    assert metrics == {"decay8": dict.fromkeys(OPTIMIZERS, "diverged")}
    markdown = (tmp_path / "report/README.md").read_text()
    assert "Every optimizer diverged" in markdown
    assert re.search(r"4b.*no verdict: .* did not learn", markdown)


@pytest.mark.parametrize("sgd_level", [None, -10])
def test_a_reference_that_diverged_or_ends_at_zero_gives_no_gain_figure(
    sgd_level, tmp_path, monkeypatch
):
    skip_problem_figures(monkeypatch)
    results = create_network_results(dict.fromkeys(["batch1", "batch8"], (sgd_level, 1, 1, 1, 1)))
    write_study_report(tmp_path, collect_experiments(autoencoder=results), "autoencoder")
    assert not list(tmp_path.glob("report/batch_sizes*"))


def test_mixed_library_versions_are_reported(tmp_path, capsys, monkeypatch):
    skip_problem_figures(monkeypatch)
    results = create_network_results({"batch8": ADAM_BEST_LEVELS})
    for name in ("sgd", "hb", "adam"):  # the other records have no provenance
        for run in results.records["batch8", name]["runs"]:
            versions = {"numpy": "2.3", "torch": "2.9"}
            run["provenance"] = {"commit": None, "versions": versions, "hardware": ""}
    assert results.list_warnings() == []
    results.records["batch8", "adam"]["runs"][2]["provenance"]["versions"]["torch"] = "2.10"
    expected = (
        "batch 8: the runs were computed with different library versions (torch 2.9 for SGD, "
        "heavy ball and Adam; torch 2.10 for Adam)."
    )
    assert expected in write_problem_report(tmp_path, results).text
    assert expected in capsys.readouterr().out
    (output,) = format_rankings(create_results([results], Store(tmp_path / "store")))
    assert "evaluated every 10 steps" in output
    assert output.splitlines()[2].endswith("torch 2.9, torch 2.10")
    assert output.endswith("different library versions.")


@pytest.mark.usefixtures("_skip_rendering")
def test_sparse_cells_are_omitted_from_tables_and_figures(tmp_path, capsys):
    levels = dict.fromkeys(["batch1", "batch8", "batch64"], ADAM_BEST_LEVELS)
    absent_cells = [("batch1", "adam"), ("batch8", "nag"), ("batch64", "sgd"), ("batch64", "hb")]
    results = remove_cells(create_network_results(levels, noise=0, seed_step=0.01), *absent_cells)
    page = write_study_report(tmp_path, collect_experiments(autoencoder=results), "autoencoder")
    metrics = read_json(tmp_path / "metrics/autoencoder.json")
    assert metrics["batch64"] == {"nag": 14, "asgd": 13, "adam": 12}
    for name in ("ranking", "final", "settings", "target", "trials"):
        frame = pd.read_csv(tmp_path / f"metrics/autoencoder/{name}.csv")
        assert set(zip(frame.variant, frame.optimizer, strict=True)) == results.records.keys()
    gains = pd.read_csv(tmp_path / "metrics/autoencoder/gain.csv")
    assert list(gains.optimizer) == ["hb", "nag", "asgd", "hb", "asgd", "adam"]
    assert list_legend_texts(results, "batch64", "test_error") == ["Nesterov", "ASGD", "Adam"]
    assert "no verdict: this run lacks nag" in page.select_one(".claims").text
    assert [warning.text for warning in page.select(".warning")] == [
        "batch 1: Adam did not run.",
        "batch 8: Nesterov did not run.",
        "batch 64: SGD and heavy ball did not run.",
    ]
    assert "of the 3 that ran, at batch 64" in page.text
    assert not re.search(r"\bnan\b|missing|diverged", capsys.readouterr().out, re.IGNORECASE)


def test_a_users_text_is_escaped_in_every_format(tmp_path, monkeypatch):
    render_only_svg(monkeypatch)
    results = create_network_results({"decay8": [5, 1, 4, None, 5]}, data=MARKUP_TEXT)
    label = f"label {MARKUP_TEXT}"
    results = replace_metadata(results, labels={"hb": label, "nag": "_x"})
    page = write_problem_report(tmp_path, results)

    assert f"{MARKUP_TEXT}: {label} is best" in page.p.text
    assert page.select(".numbers td")[1].text == label
    assert "_x" in list_legend_texts(results, "decay8", "test_error")  # matplotlib hides "_*"
    source = (tmp_path / "report/index.html").read_text()
    assert "<script" not in source
    assert MARKUP_TEXT in html.unescape(source)
    assert source.count("data:image/svg") == 4
    urls = re.findall(r'(?:src|srcset|href)="(.{0,5})', source)
    assert all(url.startswith(("data:", "#")) for url in urls)

    markdown = (tmp_path / "report/README.md").read_text()
    assert r"\<script\>alert(1)\</script\> \| \[x\](y) \$\\frac{\$" in markdown
    assert (tmp_path / "report" / re.search(r"!\[.*\]\((.*)\)", markdown)[1]).exists()

    assert escape_latex("$\\frac{$ 100% a_b &") == r"\$\textbackslash{}frac\{\$ 100\% a\_b \&"
    assert escape_latex(MARKUP_TEXT) in (tmp_path / "metrics/toy/final.tex").read_text()

    cells = [
        cell
        for path in tmp_path.rglob("*.csv")
        for row in csv.reader(path.read_text().splitlines())
        for cell in row
    ]
    assert any(MARKUP_TEXT in cell for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    assert "decay8,hb,1," in (tmp_path / "metrics/toy/ranking.csv").read_text()
    assert "<" not in (tmp_path / "plots/toy/curves.csv").read_text()


@pytest.mark.usefixtures("_skip_rendering")
def test_a_replay_alone_gives_its_files_and_a_page(tmp_path):
    results = create_planned_replay({"optimizers": ["sgd", "adam"]})
    results.networks["autoencoder"].records["batch1", "sgd"]["runs"][0]["diverged"] = True
    results.linreg["gaussian", "sgd"][0]["steps"] = None
    for record in results.networks["resnet"].records.values():
        record["runs"] = [{"diverged": True, "curve": [{"epoch": 0}], "key": ""}]
    write_report({"replay": results}, [summarize_replay(results, tmp_path)], tmp_path)

    assert read_json(tmp_path / "metrics/replay.json") == {
        "linreg": {"gaussian": {"sgd": "diverged"}, "discrete_printed": {"sgd": 1}},
        "autoencoder": {"batch1": {"sgd": "diverged", "adam": 3}, "batch8": {"sgd": 3, "adam": 3}},
        "resnet": {
            "fixed128": {"sgd": "diverged"},
            "decay128": {"sgd": "diverged"},
            "decay8": {"sgd": "diverged", "adam": "diverged"},
        },
    }
    row = pd.read_csv(tmp_path / "plots/replay/autoencoder_curves.csv").iloc[0]
    assert (row.extra, row.train_loss, row.root_train_loss) == (7, 9, 3)
    figure_names = list(pd.read_csv(tmp_path / "plots/replay/captions.csv").figure)
    assert figure_names == [*(f"figure{number}" for number in range(1, 8)), "authors_resnet"]
    page = read_page(tmp_path)
    assert page.select_one("details[open] summary").text.startswith("The replay of Kumar")
    assert [heading.text.partition(",")[0] for heading in page("h4")] == [
        *("Table I", "Table II", "Table III")
    ]
    assert len(page("figure")) == 8
    assert not page.select(".claims, .answer")
    assert "profile" not in page.title.text
