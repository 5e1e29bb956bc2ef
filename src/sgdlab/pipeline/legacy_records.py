"""Recovers a problem's run records from a directory of format 1 or 2.

Its CSV files say which results it shows, to seven digits. Each run and trial is then replaced by
the one at full precision that rounds to it, from `runs/` or `runs.zip`. Matching is by content,
because those cache keys cannot be computed again and `runs/` may hold other results.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from sgdlab.pipeline.legacy_directory import TextRow, matches_row, parse_number
from sgdlab.pipeline.legacy_metadata import LegacyProblem
from sgdlab.results.legacy import parse_hyperparameters
from sgdlab.results.metadata import ComparisonMetadata
from sgdlab.results.problem import Cell, ProblemResults
from sgdlab.results.replay import ROOT_LOSS
from sgdlab.results.text import PRUNED, get_trial_outcome

_NON_CURVE_COLUMNS = ("variant", "optimizer", "seed", "colour", "scale", ROOT_LOSS)
_DATA_KEYS = ("images", "data_sha256", "chance", "repeated")

Run = dict[str, Any]


def recover_problem(problem: LegacyProblem, cell_rows: dict[Cell, TextRow]) -> ProblemResults:
    """Return the results of `problem`. `cell_rows` is its `settings.csv`; the replay has none."""
    cells_without_trials = [cell for cell, row in cell_rows.items() if row["trials"] == "0"]
    reader = _RecordReader(problem, problem.build_metadata(cells_without_trials))
    records = {cell: reader.read_record(cell, cell_rows.get(cell, {})) for cell in problem.cells}
    results = ProblemResults(
        reader.metadata, {cell: reader.data_fields | record for cell, record in records.items()}
    )
    for cell, row in cell_rows.items():
        if sum(run["diverged"] for run in records[cell]["runs"]) != int(row["diverged_seeds"]):
            raise ValueError(f"the curves of {problem.name} have other epochs than params.yaml")
        if "unlearned_seeds" in row:
            _flag_unlearned_runs(results, cell, int(row["unlearned_seeds"]))
    if reader.rounded_count:
        problem.directory.limitations.append(
            f"{reader.rounded_count} runs of {problem.timings_name} are known to seven digits "
            "only, without their samples or untrained loss"
        )
    return results


def flag_unlearned_replays(replay: ProblemResults, study: ProblemResults) -> None:
    """If `replay` has no chance levels, judge its runs by those of `study`, on similar data.

    `runs.zip` has the levels only in trials, and the replay has none.
    """
    chance = next(iter(study.records.values())).get("chance")
    if not chance or study.metadata.data_source != replay.metadata.data_source:
        return
    for cell, record in replay.records.items():
        judged = ProblemResults(replay.metadata, {cell: {"chance": chance} | record})
        if (flags := judged.get_learned_flags(*cell)) != replay.get_learned_flags(*cell):
            runs = (run for run in record["runs"] if not run["diverged"])
            for run, has_learned in zip(runs, flags, strict=True):
                run["learned"] = has_learned


def _flag_unlearned_runs(results: ProblemResults, cell: Cell, unlearned_count: int) -> None:
    """If the chance levels are lost, flag as many of the worst runs as the release counted."""
    if results.get_learned_flags(*cell).count(False) == unlearned_count:
        return
    score, sign = results.metadata.score, results.metadata.get_sign(results.metadata.score)
    runs = [run for run in results.records[cell]["runs"] if not run["diverged"]]
    for rank, run in enumerate(sorted(runs, key=lambda run: -sign * run["curve"][-1][score])):
        run["learned"] = rank >= unlearned_count


class _RecordReader:
    def __init__(self, problem: LegacyProblem, metadata: ComparisonMetadata) -> None:
        self.metadata, self.data_fields = metadata, problem.get_data_fields()
        self.rounded_count = 0
        self._problem, self._directory = problem, problem.directory
        name, directory = problem.name, problem.directory
        curves_file = f"replay/{name}_curves" if problem.is_replay else f"{name}/curves"
        self._curve_rows, self._trial_rows = defaultdict(list), defaultdict(list)
        for row in directory.read_csv(f"plots/{curves_file}.csv"):
            values = {key: text for key, text in row.items() if key not in _NON_CURVE_COLUMNS}
            self._curve_rows[row["variant"], row["optimizer"], int(row["seed"])].append(values)
        for row in [] if problem.is_replay else directory.read_csv(f"metrics/{name}/trials.csv"):
            self._trial_rows[row["variant"], row["optimizer"]].append(row)
        outcomes = directory.list_archived_results("curve")
        self._archived_runs = [run for run in outcomes if "dropped" not in run]
        self._archived_trials = [self._convert_trial(run) for run in outcomes if "dropped" in run]
        timings = directory.timings[directory.timings.problem == problem.timings_name]
        self._seconds = {}  # by variant, optimizer, and ("trial", index) or ("seed", seed)
        for column in ("trial", "seed"):
            for row in timings.dropna(subset=column).to_dict("records"):
                self._seconds[row["variant"], row["optimizer"], column, row[column]] = row[
                    "seconds"
                ]

    def _convert_trial(self, outcome: Run) -> Run:
        last_row = outcome["curve"][-1] if outcome["curve"] else {"steps": 0}
        has_score = not (outcome["diverged"] or outcome["dropped"])
        return {key: outcome[key] for key in ("settings", "dropped", "chance", "key")} | {
            "score": last_row.get(self.metadata.score) if has_score else None,
            "steps": last_row["steps"],
        }

    def read_record(self, cell: Cell, cell_row: TextRow) -> dict[str, Any]:
        """Return the run record of `cell`, and add what it says about the data to `data_fields`."""
        stored = self._directory.read_json(f"runs/{self._problem.get_file_name(*cell)}") or {}
        stored = stored if "tuning" in stored else stored.get(cell[0], {})
        candidates = stored.get("tuning", {}).get("trials", []) + self._archived_trials
        trials = [
            self._read_trial(cell, index, row, candidates)
            for index, row in enumerate(self._trial_rows[cell])
        ]
        candidates = stored.get("runs", []) + self._archived_runs
        is_trained = not cell_row or parse_hyperparameters(cell_row["settings"])
        seeds = range(self.metadata.seeds if is_trained else 0)
        runs = [self._read_run(cell, seed, cell_row, candidates) for seed in seeds]
        curves = [run["curve"][1:] for run in stored.get("runs", ())]
        if len(curves) == len(runs) and all(
            self._matches_curve(curve, self._curve_rows[*cell, seed])
            for seed, curve in enumerate(curves)
        ):
            self.data_fields |= {key: stored[key] for key in _DATA_KEYS if key in stored}
        tuning = {
            "score": self.metadata.score,
            "chosen": runs[0]["settings"] if runs else None,
            "edges": cell_row["on_the_edge"].split(", ") if "on_the_edge" in cell_row else [],
            "trials": trials,
        }
        precision = self._problem.get_training_options(cell[0]).precision
        return {"precision": precision, "tuning": tuning, "runs": runs}

    def _read_trial(self, cell: Cell, index: int, row: TextRow, candidates: Sequence[Run]) -> Run:
        epochs, score = int(row["epochs"]), parse_number(row["score"])
        trial = {
            "phase": row["phase"],
            "seed": int(row.get("seed", 0)),
            "epochs": epochs,
            "settings": parse_hyperparameters(row["settings"]),
            "score": score,
            "dropped": row["score"] == PRUNED,
            # Format 1 does not say when a trial diverged.
            "steps": int(row.get("steps") or self._count_steps(cell, epochs * (score is not None))),
        }
        columns = [name for name in ("score", "steps", "seed", "epochs", "settings") if name in row]
        matches = [
            candidate
            for candidate in candidates
            if matches_row(
                candidate | {"score": get_trial_outcome(candidate)},
                row,
                filter(candidate.__contains__, columns),
            )
        ]
        matches = self._filter_by_seconds(matches, (*cell, "trial", index))
        # Trials without a score look alike across optimizers and problems.
        if matches and (score is not None or len({m.get("key") for m in matches}) == 1):
            trial |= {k: matches[0][k] for k in ("settings", "score", "key") if k in matches[0]}
            if score is not None and "chance" in matches[0]:
                self.data_fields.setdefault("chance", matches[0]["chance"])
        return trial | {"provenance": self._directory.get_provenance(trial)}

    def _read_run(self, cell: Cell, seed: int, cell_row: TextRow, candidates: Sequence[Run]) -> Run:
        rows, epochs = self._curve_rows[*cell, seed], self.metadata.variants[cell[0]].epochs
        if len(rows) > epochs:
            raise ValueError(f"the curves of {self.metadata.name} are longer than in params.yaml")
        matches = [
            candidate
            for candidate in candidates
            if self._matches_curve(candidate["curve"][1:], rows)
            and matches_row(candidate, cell_row, cell_row.keys() & {"settings"})
        ]
        matches = self._filter_by_seconds(matches, (*cell, "seed", seed))
        if matches and (rows or len(matches) == 1):
            run = dict(matches[0])
        else:
            self.rounded_count += bool(rows)
            run = self._parse_run(cell, cell_row, rows)
        provenance = self._directory.get_provenance(run)
        run.pop("versions", None)
        curve = [
            row | {"steps": row.get("steps", self._count_steps(cell, row["epoch"]))}
            for row in run["curve"]
        ]
        return run | {"diverged": len(rows) < epochs, "curve": curve, "provenance": provenance}

    def _parse_run(self, cell: Cell, cell_row: TextRow, rows: Sequence[TextRow]) -> Run:
        curve = [
            {
                k: int(float(text)) if k in ("epoch", "steps") else float(text)
                for k, text in r.items()
            }
            for r in rows
        ]
        return {
            "settings": parse_hyperparameters(cell_row["settings"])
            if cell_row
            else self._problem.get_replay_hyperparameters(*cell),
            "curve": [{"epoch": 0}, *curve],
            "device": cell_row.get("ran_on", ""),
        }

    @staticmethod
    def _matches_curve(curve: Sequence[Run], rows: Sequence[TextRow]) -> bool:
        return len(curve) == len(rows) and all(map(matches_row, curve, rows, rows))

    def _filter_by_seconds(self, matches: list[Run], timing_key: tuple[Any, ...]) -> list[Run]:
        """Return those of `matches` whose duration is the one in the timings, if there are any."""
        if len(matches) < 2 or (seconds := self._seconds.get(timing_key)) is None:
            return matches

        def has_duration(match: Run) -> bool:
            entry = self._directory.get_entry(match.get("key"))
            durations = [entry["seconds"], *entry["laps"][-1:]] if entry else []
            return bool(np.isclose(durations, seconds, rtol=1e-6, atol=0).any())

        return list(filter(has_duration, matches)) or matches

    def _count_steps(self, cell: Cell, epochs: int) -> int:
        """Format 1 recorded no steps, and dropped each epoch's last partial batch."""
        batch_size = self.metadata.variants[cell[0]].batch_size
        return epochs * int(self.data_fields["images"]["train"] // batch_size)
