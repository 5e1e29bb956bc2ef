"""Kumar and Varshney's Tables I to III, replayed."""

from typing import Any

import pandas as pd

from sgdlab.report.export import Table
from sgdlab.report.problem_tables import compute_final_statistics, describe_final_values
from sgdlab.reproduction import published_values
from sgdlab.reproduction.protocols import AUTHORS
from sgdlab.reproduction.published_values import PublishedValues
from sgdlab.results.metadata import Departures
from sgdlab.results.replay import ROOT_LOSS, ReplayResults, list_distinct_departures
from sgdlab.results.text import DIVERGED, join_words

_HEADINGS = {
    "report": "Kumar and Varshney",
    "report_validation_loss": "their validation loss",
    "report_test_error": "their test error",
    "difference_percent": "difference (%)",
}


def _join_published_values(
    rows: dict[tuple[str, str], dict[str, Any]],
    row_column: str,
    departures: Departures,
    published: dict[str, PublishedValues],
) -> pd.DataFrame:
    """Return `rows` as a frame, with the `published` columns for runs without `departures`.

    `rows` is by distribution or variant, which becomes the column `row_column`, and optimizer.
    """
    frame = pd.DataFrame(
        {row_column: row, "optimizer": name} | reproduced
        for (row, name), reproduced in rows.items()
    )
    for column, values in published.items():
        comparable_values = [
            None if departures[row][name] else values.get(row, {}).get(name) for row, name in rows
        ]
        if any(comparable_values):
            frame[column] = pd.Series(comparable_values, dtype=float)
    return frame


def _describe_caveats(results: ReplayResults, experiment: str) -> str:
    """Return the sentences on the absent cells, departures and mixed versions of `experiment`."""
    departures, text = results.get_departures(experiment), ""
    absent_labels = {
        row: [
            results.metadata.get_label(name)
            for name in cells
            if name not in departures.get(row, ())
        ]
        for row, cells in AUTHORS[experiment].items()
    }
    clauses = [f"{join_words(labels)} in {row}" for row, labels in absent_labels.items() if labels]
    if clauses:
        text += f" Not run: {'; '.join(clauses)}."
    if departure_names := list_distinct_departures(departures):
        text += (
            " Their numbers are left out where a run departs from theirs. These do in: "
            f"{', '.join(departure_names)}."
        )
    if network := results.networks.get(experiment):
        text += "".join(f" {warning}" for warning in network.list_version_warnings())
    return text


def _build_linreg_table(results: ReplayResults) -> Table:
    rows = {}
    for cell in results.linreg:
        slopes = results.fit_slopes(*cell)
        rows[cell] = (
            {"slope": DIVERGED, "slope_sd_seeds": None}
            if slopes is None
            else {"slope": slopes.mean(), "slope_sd_seeds": slopes.std()}
        )
    published = {
        "report": published_values.AUTHORS_SLOPE,
        "their_notebook": published_values.NOTEBOOK_SLOPE,
    }
    note = (
        "Mean and standard deviation over seeds. Kumar and Varshney print slopes for gaussian "
        "only, and two of them differ from those that their notebook shows."
    )
    return Table(
        "table1",
        "Table I, replayed: slope of log(1/rate) against log(kappa)",
        note + _describe_caveats(results, "linreg"),
        results.linreg_scale_text,
        _join_published_values(rows, "distribution", results.get_departures("linreg"), published),
        _HEADINGS,
    )


def _build_autoencoder_table(results: ReplayResults) -> Table:
    network, departures = results.networks["autoencoder"], results.get_departures("autoencoder")
    rows = {
        cell: compute_final_statistics(network, cell, ROOT_LOSS, include_epoch_std=False)
        for cell in network.records
    }
    frame = _join_published_values(
        rows, "variant", departures, {"report": published_values.AUTHORS_AUTOENCODER}
    )
    if "report" in frame:
        reproduced = pd.to_numeric(frame[ROOT_LOSS], errors="coerce")
        frame["difference_percent"] = (100 * (reproduced / frame.report - 1)).round(1)
    note = (
        "In Kumar and Varshney's units: the square root of the squared error per image. "
        f"{describe_final_values(network)}"
    )
    title = "Table II, replayed: autoencoder loss"
    note += _describe_caveats(results, "autoencoder")
    return Table("table2", title, note, network.scale_text, frame, _HEADINGS)


def _build_resnet_table(results: ReplayResults) -> Table:
    network, departures = results.networks["resnet"], results.get_departures("resnet")
    rows = {
        cell: compute_final_statistics(network, cell, "validation_loss", include_epoch_std=True)
        | compute_final_statistics(network, cell, "test_error", include_epoch_std=True)
        for cell in network.records
    }
    # Table III omits fixed128, so its values are means over the stored curves' last 40 epochs.
    curves = published_values.load_authors_curves()
    curves = curves.query("variant == 'fixed128' and stored_as != 'adam'")
    final_epochs = curves.groupby("optimizer").tail(40).groupby("optimizer")
    published = {
        f"report_{column}": values | {"fixed128": final_epochs[column].mean().to_dict()}
        for column, values in published_values.AUTHORS_RESNET.items()
    }
    frame = _join_published_values(rows, "variant", departures, published)
    note = (
        f"{describe_final_values(network)} Kumar and Varshney's Adam at batch 128 is a second "
        "run of ASGD, so there is none to replay."
    )
    if not all(departures.get("fixed128", {}).values()):
        note += " For fixed128, their columns are computed from their stored curves."
    title = "Table III, replayed: ResNet loss and error"
    note += _describe_caveats(results, "resnet")
    return Table("table3", title, note, network.scale_text, frame, _HEADINGS)


def build_replay_tables(results: ReplayResults) -> dict[str, Table]:
    """Return the table of each replayed experiment in `results`."""
    builders = {
        "linreg": _build_linreg_table,
        "autoencoder": _build_autoencoder_table,
        "resnet": _build_resnet_table,
    }
    return {
        name: build(results) for name, build in builders.items() if results.get_departures(name)
    }
