"""The results of a comparison on one problem: its runs, and the final values that they give."""

from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from sgdlab.results.metadata import ComparisonMetadata
from sgdlab.results.text import (
    DIVERGED,
    MISSING,
    MIXED_VERSIONS,
    format_column_name,
    join_words,
    round_headline,
)

Cell = tuple[str, str]  # a variant and an optimizer


@dataclass(frozen=True)
class ProblemResults:
    """The run record of each cell. Joined results and the replay may lack some combinations."""

    metadata: ComparisonMetadata
    records: dict[Cell, Any]

    @property
    def scale_text(self) -> str:
        """The profile, data, model and number of seeds, for captions."""
        metadata, record = self.metadata, next(iter(self.records.values()))
        presentation, sizes = metadata.presentation, record["images"]
        overlap = ""
        if repeat_count := record.get("repeated"):
            overlap = f" ({repeat_count:,} of these are training {presentation.unit} too)"
        seeds = f"{metadata.seeds} seed{'s' if metadata.seeds > 1 else ''}"
        profile = f"profile {metadata.profile}; " if metadata.profile else ""
        return (
            f"{profile}{presentation.data}, {sizes['train']:,} training and "
            f"{sizes['test']:,} test {presentation.unit}{overlap}; {presentation.model}; {seeds}"
        )

    def samples(self) -> dict[Cell, Any]:
        """Return what `Problem.samples` returned for the first seed, by variant and optimizer."""
        return {
            cell: run["samples"]
            for cell, record in self.records.items()
            for run in record["runs"][:1]
            if "samples" in run
        }

    def curves(self, *columns: str) -> pd.DataFrame:
        """Return a row for each epoch of each final run, with every recorded column.

        `columns` come first, and are present even if no run finished an epoch.
        """
        rows = [
            {"variant": variant, "optimizer": optimizer, "seed": seed, **row}
            for (variant, optimizer), record in self.records.items()
            for seed, run in enumerate(record["runs"])
            for row in run["curve"][1:]
        ]
        names = ["variant", "optimizer", "seed", "epoch", *columns, *chain(*rows)]
        return pd.DataFrame(rows, columns=list(dict.fromkeys(names)))

    def list_optimizers(self, variant: str) -> list[str]:
        """Return the optimizers that have a record for `variant`."""
        return [optimizer for name, optimizer in self.records if name == variant]

    def list_untuned_optimizers(self, variant: str) -> list[str]:
        """Return the optimizers that ran on `variant` at fixed hyperparameters, with no trials."""
        return [
            optimizer
            for optimizer in self.list_optimizers(variant)
            if not self.records[variant, optimizer]["tuning"]["trials"]
        ]

    def has_diverged(self, variant: str, optimizer: str) -> bool:
        """Return whether every trial of the cell diverged, or any of its final runs."""
        runs = self.records[variant, optimizer]["runs"]
        return not runs or any(run["diverged"] for run in runs)

    def get_placeholder(self, variant: str, optimizer: str) -> str:
        """Return the text that replaces a final value of None in the cell."""
        return DIVERGED if self.has_diverged(variant, optimizer) else MISSING

    def get_epoch_values(self, variant: str, optimizer: str, column: str) -> np.ndarray | None:
        """Return `column` by [seed, epoch], from epoch 1 on, with NaN where a row lacks it.

        Return None if any seed diverged: the others would have survivorship bias.
        """
        if self.has_diverged(variant, optimizer):
            return None
        runs = self.records[variant, optimizer]["runs"]
        return np.array([[row.get(column, np.nan) for row in run["curve"][1:]] for run in runs])

    def get_final_window(self, variant: str, optimizer: str, column: str) -> np.ndarray | None:
        """Return `column` by [seed, epoch] for the variant's last `averaged_epochs`.

        Return None if a seed diverged, or lacks `column` in all of those epochs.
        """
        if (values := self.get_epoch_values(variant, optimizer, column)) is None:
            return None
        values = values[:, -self.metadata.variants[variant].averaged_epochs :]
        return None if np.isnan(values).all(axis=1).any() else values

    def get_final_values(self, variant: str, optimizer: str, column: str) -> list[float] | None:
        """Return each seed's mean of `column` over the final window, or None without a window."""
        window = self.get_final_window(variant, optimizer, column)
        return None if window is None else list(np.nanmean(window, axis=1))

    def get_final_values_by_optimizer(
        self, variant: str, column: str
    ) -> dict[str, list[float] | None]:
        """Return `get_final_values` of `column` for each optimizer of `variant`."""
        optimizers = self.list_optimizers(variant)
        return {name: self.get_final_values(variant, name, column) for name in optimizers}

    def get_final_mean(self, variant: str, optimizer: str, column: str) -> float | None:
        """Return the mean over seeds of the final values of `column`, or None without them."""
        values = self.get_final_values(variant, optimizer, column)
        return None if values is None else float(np.mean(values))

    def get_headlines(self, column: str) -> dict[str, dict[str, float | str]]:
        """Return the rounded final means of `column`, by variant and optimizer."""
        headlines: dict[str, dict[str, float | str]] = {}
        for variant, optimizer in self.records:
            mean = self.get_final_mean(variant, optimizer, column)
            placeholder = self.get_placeholder(variant, optimizer)
            headlines.setdefault(variant, {})[optimizer] = round_headline(mean, placeholder)
        return headlines

    def get_test_column(self, column: str) -> str | None:
        """Return the test split's counterpart of a training `column`, if it has final values."""
        split, _, metric = column.partition("_")
        test_column = f"test_{metric}"
        is_recorded = any(self.get_final_values(*cell, test_column) for cell in self.records)
        return test_column if split == "train" and is_recorded else None

    def select_test_headline(self) -> "ProblemResults | None":
        """Return these results ranked on the test split, if the headline is a training column."""
        presentation = self.metadata.presentation
        if not (column := self.get_test_column(presentation.headline)):
            return None
        changes = {"presentation": presentation.model_copy(update={"headline": column})}
        return replace(self, metadata=self.metadata.model_copy(update=changes))

    def get_margin(self, column: str, level: float) -> float:
        """Return the equivalence margin of `column`, for values near `level`."""
        metadata, margins = self.metadata, self.metadata.margins
        if metadata.margin and column == metadata.presentation.headline:
            return metadata.margin
        return margins.error if self.get_resolution(column) else margins.loss * abs(level)

    @property
    def margin_text(self) -> str:
        """The headline's equivalence margin, as an absolute number or a percentage."""
        absolute = self.get_margin(self.metadata.presentation.headline, 0)
        return f"{absolute:g}" if absolute else f"{self.metadata.margins.loss * 100:g}%"

    def get_resolution(self, column: str) -> float:
        """Return 1/samples if `column` is a fraction of samples, as an error rate is, else 0."""
        curves = [self.get_epoch_values(*cell, column) for cell in self.records]
        values = np.concatenate([[], *(curve.ravel() for curve in curves if curve is not None)])
        values = values[~np.isnan(values)]
        sample_count = next(iter(self.records.values()))["images"].get(column.partition("_")[0], 1)
        counts = values * sample_count
        is_integral = np.allclose(counts, np.rint(counts), rtol=1e-6, atol=0)
        return 1 / sample_count if is_integral and ((values >= 0) & (values <= 1)).all() else 0

    def get_learned_flags(self, variant: str, optimizer: str) -> list[bool]:
        """Return, for each seed that did not diverge, whether it ends better than chance."""
        record = self.records[variant, optimizer]
        chance = record.get("chance") or {}
        # A run has "learned" if it was converted from files that lack the chance levels.
        return [
            run["learned"] if "learned" in run else self._beats_chance(variant, run, chance)
            for run in record["runs"]
            if not run["diverged"]
        ]

    def _beats_chance(self, variant: str, run: dict[str, Any], chance: dict[str, float]) -> bool:
        """If `run` has no column of `chance`, the untrained model's score is the only level."""
        metadata = self.metadata
        untrained_row, *trained_rows = run["curve"]
        rows = trained_rows[-metadata.variants[variant].averaged_epochs :]
        recorded_columns = set(chain(*rows))
        levels = {column: level for column, level in chance.items() if column in recorded_columns}
        if not levels and metadata.score in untrained_row:
            levels = {metadata.score: untrained_row[metadata.score]}
        return all(
            metadata.get_sign(column) * (np.mean([r[column] for r in rows if column in r]) - level)
            < 0
            for column, level in levels.items()
        )

    def has_learned(self, variant: str, optimizer: str) -> bool:
        """Return whether every seed of the cell ends better than chance."""
        return self.get_learned_flags(variant, optimizer).count(True) == self.metadata.seeds

    def find_mixed_versions(self, variant: str) -> dict[str, dict[str, list[str]]]:
        """Return {library: {version: optimizers}} for each library with several in `variant`."""
        libraries: dict[str, dict[str, list[str]]] = {}
        for optimizer in self.list_optimizers(variant):
            for run in self.records[variant, optimizer]["runs"]:
                for library, version in get_library_versions(run).items():
                    optimizers = libraries.setdefault(library, {}).setdefault(version, [])
                    if optimizer not in optimizers:
                        optimizers.append(optimizer)
        libraries.pop("python", None)  # the interpreter changes no arithmetic
        return {library: versions for library, versions in libraries.items() if len(versions) > 1}

    def list_version_warnings(self) -> list[str]:
        """Return a warning for each set of variants with the same mix of library versions."""
        metadata = self.metadata
        titles_by_description: dict[str, list[str]] = {}
        for variant in metadata.variants:
            if description := "; ".join(
                f"{library} {version} for {join_words(map(metadata.get_label, optimizers))}"
                for library, versions in self.find_mixed_versions(variant).items()
                for version, optimizers in versions.items()
            ):
                title = metadata.get_variant_title(variant)
                titles_by_description.setdefault(description, []).append(title)
        return [
            f"{join_words(titles)}: {MIXED_VERSIONS} ({description})."
            for description, titles in titles_by_description.items()
        ]

    def list_warnings(self) -> list[str]:
        """Return sentences on absent, diverged and unlearned runs, missing values and versions."""
        if all(self.has_diverged(*cell) for cell in self.records):
            return ["Every optimizer diverged, so there is nothing to compare."]
        warnings = [
            f"{self.metadata.get_variant_title(variant)}: {warning}."
            for variant in self.metadata.variants
            for warning in self._list_variant_warnings(variant)
        ]
        return warnings + self.list_version_warnings()

    def _list_variant_warnings(self, variant: str) -> list[str]:
        metadata, headline = self.metadata, self.metadata.presentation.headline
        diverged, unlearned, missing = [], [], []
        for optimizer in self.list_optimizers(variant):
            label = metadata.get_label(optimizer)
            if self.has_diverged(variant, optimizer):
                diverged.append(label)
            elif not self.get_final_values(variant, optimizer, headline):
                missing.append(label)
            if failure_count := self.get_learned_flags(variant, optimizer).count(False):
                unlearned.append(f"{label} ({failure_count} of {metadata.seeds} seeds)")
        warnings = []
        if absent := [n for n in metadata.optimizers if (variant, n) not in self.records]:
            warnings.append(f"{join_words(map(metadata.get_label, absent))} did not run")
        if diverged:
            warnings.append(f"{join_words(diverged)} {DIVERGED}")
        if unlearned:
            warnings.append(f"{join_words(unlearned)} did not learn")
        if missing:
            warnings.append(
                f"the final {format_column_name(headline)} of {join_words(missing)} is {MISSING}, "
                "since it was not finite on some seed"
            )
        return warnings


def get_library_versions(run: dict[str, Any]) -> dict[str, str]:
    """Return the known versions of Python and the libraries that computed a final run or trial."""
    versions = (run.get("provenance") or {}).get("versions") or {}
    return {library: version for library, version in versions.items() if version}
