"""Writes the replay's headline metrics, tables, curves and figures."""

from pathlib import Path

from sgdlab.core.presentation import Picture
from sgdlab.report.export import Table, write_csv
from sgdlab.report.sections import Section, SectionWriter
from sgdlab.report.summary_text import define_linear_terms, define_variant_terms
from sgdlab.reproduction.figures import plot_replay_results
from sgdlab.reproduction.tables import build_replay_tables
from sgdlab.results.replay import ReplayResults
from sgdlab.utils.files import write_json


def summarize_replay(results: ReplayResults, root: Path) -> Section | None:
    """Write the files of `results` under `root`, and return its section if it has runs."""
    writer = SectionWriter(root, "replay", results.metadata)
    write_json(root / "metrics" / "replay.json", results.get_headlines())
    write_json(writer.metrics_directory / "departures.json", results.metadata.departures)
    write_csv(writer.plots_directory / "linreg_rates.csv", results.get_rates())
    for name, network in results.networks.items():
        path = writer.plots_directory / f"{name}_curves.csv"
        write_csv(path, network.curves().assign(scale=network.scale_text))
    if not (tables := build_replay_tables(results)):
        return None
    terms = define_linear_terms(results.get_departures("linreg")) if results.linreg else {}
    for network in results.networks.values():
        variant_terms = define_variant_terms(network).items()
        terms |= {
            f"{network.metadata.presentation.title}, {term}": definition
            for term, definition in variant_terms
        }
    blocks: list[Table | Picture] = []
    for experiment, table in tables.items():
        blocks += [table, *plot_replay_results(results, experiment)]
    return writer.save("The replay of Kumar and Varshney's runs", terms, blocks)
