"""Recovers a problem's metadata from a directory of format 1 or 2, by the rules of those releases.

Planning its `params.yaml` again would import a user's classes, read data, and apply today's
defaults. The last plan's job files come first where they exist, since they include `-S` overrides.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from sgdlab.api.descriptions import describe_variant
from sgdlab.core.presentation import Presentation
from sgdlab.core.problem_spec import ProblemSpec
from sgdlab.core.trainer_config import TrainingOptions
from sgdlab.pipeline.legacy_directory import LegacyDirectory
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.results.legacy import LEGACY_PROBLEMS
from sgdlab.results.metadata import ComparisonMetadata, VariantMetadata
from sgdlab.results.problem import Cell

_SCALE_PATTERN = re.compile(
    r"profile (?P<profile>\w+); (?P<data>.*), (?P<train>[\d,]+) training and (?P<test>[\d,]+) test "
    r"(?P<unit>.*?)(?: \((?P<repeated>[\d,]+) of these are training .* too\))?; (?P<model>.*); "
    r"(?P<seeds>\d+) seeds?",
    re.DOTALL,
)
_FORMAT_2_SCHEDULE = {"shape": "linear", "warmup": 0.05}  # unless a variant has one, or a `start`
_REPLAY_OPTIONS = {"schedule": None, "clip": None, "average": None, "decay_on": "all"}
_PRESENTATION_ARGUMENTS = ["source", "widths", "depth"]  # of the built-in problems
_STANDARD_FIGURES = ("ranking", "tuning", "curves_")


class LegacyProblem:
    """The problem `name` in `directory`, or its replay, with a result for each of `cells`.

    `scale_text` is the `scale` column of its tables.
    """

    def __init__(
        self,
        directory: LegacyDirectory,
        name: str,
        cells: Sequence[Cell],
        scale_text: str,
        *,
        is_replay: bool = False,
        is_format_1: bool = False,
    ) -> None:
        self.directory, self.name, self.cells = directory, name, cells
        self.is_replay, self.is_format_1 = is_replay, is_format_1
        if not (scale := _SCALE_PATTERN.fullmatch(scale_text)):
            raise ValueError(f"{name} has the unknown scale {scale_text!r}")
        self._scale, params = scale, directory.params
        section = params[name] if name in LEGACY_PROBLEMS else params["problems"].get(name, {})
        self._overlay = _REPLAY_OPTIONS | params["replay"].get(name, {}) if is_replay else {}
        defaults = {"measure": "after_epoch"} if name == "autoencoder" else {}
        self._entry: dict[str, Any] = defaults
        for layer in (section, params[scale["profile"]].get(name, {}), self._overlay):
            self._entry |= (layer.get("args") or {} if name in LEGACY_PROBLEMS else {}) | layer
        planned = directory.planned_metadata
        planned = planned.get("replay", {}).get("problems", {}) if is_replay else planned
        self._planned = planned.get(name, {})
        if not all(variant in self._planned.get("variants", ()) for variant, _ in cells):
            self._planned = {}

    @property
    def timings_name(self) -> str:
        """Its name in `timings.csv` and `provenance.json`."""
        return f"replay_{self.name}" if self.is_replay else self.name

    def get_data_fields(self) -> dict[str, Any]:
        """Return the keys that describe the data in a run record, as far as they are known."""
        sizes = {split: int(self._scale[split].replace(",", "")) for split in ("train", "test")}
        record = {
            "images": sizes,
            "repeated": int((self._scale["repeated"] or "0").replace(",", "")),
        }
        if data := self.directory.provenance.get("data", {}).get(self.timings_name):
            record |= {"images": data["images"], "data_sha256": data["sha256"]}
        return record

    def get_replay_hyperparameters(self, variant: str, optimizer: str) -> dict[str, Any]:
        """Return what `params.yaml` sets for the replay of `optimizer` in `variant`."""
        return dict(sorted(self._overlay["settings"][variant][optimizer].items()))

    def get_training_options(self, variant: str) -> TrainingOptions:
        """Return the options with which `variant` was trained."""
        options = self._read_planned_options(variant) or self._merge_options(variant)
        return TrainingOptions.model_validate(
            {key: value for key, value in options.items() if key in TrainingOptions.model_fields}
        )

    def _read_planned_options(self, variant: str) -> dict[str, Any] | None:
        optimizer = next(optimizer for name, optimizer in self.cells if name == variant)
        job_file = self.directory.read_json(f"runs/jobs/{self.get_file_name(variant, optimizer)}")
        if not (self._planned and job_file):
            return None
        job = job_file["job"]
        return dict((job["variants"][variant] if "variants" in job else job)["setup"])

    def _merge_options(self, variant: str) -> dict[str, Any]:
        variant_entry = self._entry["variants"][variant]
        options: dict[str, Any] = self._entry | variant_entry | self._overlay
        if self._overlay.get("schedules"):
            options["schedule"] = self._overlay["schedules"][variant]
        if not (self.is_format_1 or variant_entry.get("start")):
            options.setdefault("schedule", _FORMAT_2_SCHEDULE)
        return options

    def get_file_name(self, variant: str, optimizer: str) -> str:
        """Return the cell's record file relative to `runs/`, and its job file to `runs/jobs/`."""
        if self.is_replay:
            return f"replay/{self.name}-{optimizer}.json"
        if self.name in LEGACY_PROBLEMS:
            return f"{self.name}/{variant}-{optimizer}.json"
        return f"problems/{self.name}/{optimizer}.json"

    def build_metadata(self, cells_without_trials: Sequence[Cell]) -> ComparisonMetadata:
        """Return the metadata. Of `cells_without_trials`, those with a `start` are untuned."""
        directory, planned, entry = self.directory, self._planned, self._entry
        spec, score, presentation = None, "", Presentation()
        if self.name in LEGACY_PROBLEMS:
            args = {key: entry[key] for key in _PRESENTATION_ARGUMENTS if key in entry}
            spec = ProblemSpec(path=BUILT_IN_PROBLEMS[self.name], args=args)
            problem = spec.build()
            score, presentation = problem.score, problem.presentation()
        score = self._read_field("target_runs", "target_metric") or entry.get("score") or score
        headline = self._read_field("ranking", "metric") or entry.get("headline")
        headline = headline or presentation.headline or score
        variants = {
            variant: self._build_variant(variant, cells_without_trials)
            for variant in dict.fromkeys(variant for variant, _ in self.cells)
        }
        if planned and not spec:
            presentation = Presentation.model_validate(planned["shown"])
        elif not spec:
            presentation = self._infer_presentation(variants)
        score = score or planned.get("score") or headline
        curves = presentation.curves | {
            column: presentation.curves.get(column, column.replace("_", " "))
            for column in (score, headline)
        }
        fields = {key: self._scale[key] for key in ("data", "model", "unit")}
        values = planned or entry
        return ComparisonMetadata(
            **directory.get_styles(
                "replay" if self.is_replay else self.name, self._list_optimizers()
            ),
            name=self.name,
            profile=self._scale["profile"],
            seeds=int(self._scale["seeds"]),
            variants=variants,
            presentation=presentation.model_copy(
                update=fields | {"curves": curves, "headline": headline}
            ),
            score=score,
            maximize=[
                re.sub("^(train|validation|test)_", "", name) for name in values.get("maximize", ())
            ],
            data_source=values.get("source", "") if spec else "",
            target=values.get("target"),
            margins=(planned or directory.params).get("margins", {}),
            margin=values.get("margin"),
            has_averaged_epochs=planned.get("averaged", entry.get("averaged_epochs") is not None),
            figures_problem=spec if self.name == "autoencoder" and not self.is_replay else None,
            has_user_figures=not spec and self._has_user_figures(),
        )

    def _list_optimizers(self) -> list[str]:
        optimizers = [optimizer for _, optimizer in self.cells]
        if self.is_replay:  # it lists those that it has no settings for too
            optimizers = [*(self._planned or self.directory.params)["optimizers"], *optimizers]
        return list(dict.fromkeys(optimizers))

    def _build_variant(self, variant: str, cells_without_trials: Sequence[Cell]) -> VariantMetadata:
        if self._planned:
            fields = self._planned["variants"][variant]
        else:
            variant_entry = self._entry["variants"][variant]
            untuned = [optimizer for name, optimizer in cells_without_trials if name == variant]
            fields = {
                "batch_size": variant_entry["batch_size"],
                "epochs": self._get_epoch_count(variant, "epochs"),
                "averaged_epochs": self._get_epoch_count(variant, "averaged_epochs"),
                "untuned": untuned if variant_entry.get("start") else [],
            }
        names = ("batch_size", "epochs", "averaged_epochs", "untuned")
        return describe_variant(self.get_training_options(variant), **{n: fields[n] for n in names})

    def _get_epoch_count(self, variant: str, key: str) -> int:
        shared = self._entry.get(key) or 1
        count: Any = shared.get(variant) if isinstance(shared, dict) else shared
        variant_count = self._entry["variants"][variant].get(key)
        # The replay prefers the entry's count.
        return int((count or variant_count) if self.is_replay else (variant_count or count))

    def _read_field(self, table: str, column: str) -> str | None:
        rows = [] if self.is_replay else self.directory.read_csv(f"metrics/{self.name}/{table}.csv")
        return rows[0].get(column) if rows else None

    def _read_captions(self) -> dict[str, str]:
        rows = self.directory.read_csv(f"plots/{self.name}/captions.csv")
        return {row["figure"]: row.get("caption", "") for row in rows}

    def _has_user_figures(self) -> bool:
        return any(not name.startswith(_STANDARD_FIGURES) for name in self._read_captions())

    def _infer_presentation(self, variants: Mapping[str, VariantMetadata]) -> Presentation:
        """Return that of a user's problem, from its files. Its axis labels and note are lost."""
        table, columns = "final", []
        for path in sorted((self.directory.root / "metrics" / self.name).glob("*.csv")):
            header = path.read_text(encoding="utf-8", errors="replace").partition("\n")[0]
            if path.with_suffix(".tex").exists() and "_sd_seeds," in header:
                table, columns = path.stem, re.findall(r"([^,]+)_sd_seeds,", header)
        if any(variant.schedule in ("decay", "ladder") for variant in variants.values()):
            columns.append("lr")
        title, separator, _ = self._read_captions().get("ranking", "").partition(": the final")
        self.directory.limitations.append(f"the axis labels and note of {self.name} are missing")
        return Presentation(
            title=title if separator else self.name,
            curves={column: column.replace("_", " ") for column in columns},
            table=table,
        )
