"""Writes an experiment's tables and figures, and lists them for the page."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from sgdlab.core.presentation import Picture
from sgdlab.report.export import Table, write_captions
from sgdlab.report.figure_files import save_picture
from sgdlab.report.generated_files import is_generated_table, remove_generated_files, require_absent
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.utils.files import report_write_errors

Section = dict[str, Any]  # an experiment's part of the page, as JSON


class SectionWriter:
    """Writes `metrics/<name>/` and `plots/<name>/`."""

    def __init__(self, root: Path, name: str, styles: OptimizerStyles) -> None:
        """Remove the generated files of `name` under `root`. Tables use the labels of `styles`."""
        self.metrics_directory = root / "metrics" / name
        self.plots_directory = root / "plots" / name
        self._root, self._name, self._styles = root, name, styles
        for directory in (self.metrics_directory, self.plots_directory):
            with report_write_errors(directory):
                directory.mkdir(parents=True, exist_ok=True)
        with report_write_errors(root):
            remove_generated_files(self.metrics_directory, self.plots_directory)

    def save(
        self,
        title: str,
        terms: dict[str, str],
        blocks: Iterable[Table | Picture],
        ranking: Picture | None = None,
        answer: tuple[str, str] | None = None,
        headline: dict[str, Any] | None = None,
        gains: dict[str, Any] | None = None,
    ) -> Section:
        """Write `ranking` and `blocks`, and return the section with the heading `title`.

        `terms` defines the names that it uses, and `answer` is its sentence at the top of the page.
        `headline` is printed when the study ends. `gains` is its panel for `plot_gains`.
        """
        ranking_block = self._save_block(ranking) if ranking else None
        saved_blocks = list(map(self._save_block, blocks))
        figures = [
            block for block in (ranking_block, *saved_blocks) if block and "caption" in block
        ]
        write_captions(self.plots_directory, figures)
        return {
            "name": self._name,
            "title": title,
            "terms": terms,
            "ranking": ranking_block,
            "blocks": saved_blocks,
            "answer": answer,
            "headline": headline,
            "gains": gains,
        }

    def _save_block(self, block: Table | Picture) -> dict[str, Any]:
        if isinstance(block, Picture):
            return save_picture(block, self.plots_directory, self._root)
        if not is_generated_table(path := self.metrics_directory / f"{block.name}.csv"):
            require_absent(path, path.with_suffix(".tex"))
        return block.save(self.metrics_directory, self._styles)
