"""Recovers linear regression and its replay from a directory of format 1 or 2.

As in `legacy_records`, the CSV files decide, and `runs/` or `runs.zip` adds the lost digits.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from sgdlab.linreg.distributions import create_distribution
from sgdlab.linreg.optimum import compute_candidate_rates
from sgdlab.optim.built_in import create_built_in_spec
from sgdlab.optim.grids import expand_grid
from sgdlab.pipeline.legacy_directory import LegacyDirectory, TextRow, matches_row, parse_number
from sgdlab.results.legacy import parse_hyperparameters
from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import LinearMetadata

RATES_FILE = "metrics/linear/rates.csv"
_NUMBER_COLUMNS = ("rate", "simulated_rate", "converged")
_MAP_AXES = ("momentum", "lr")
_MAP_SAMPLE_STRIDE = 37  # every so many points of a map identify its optimizer

Result = dict[str, Any]


def recover_linear(directory: LegacyDirectory) -> LinearResults:
    """Return the results of linear regression in `directory`."""
    rows = directory.read_csv(RATES_FILE)
    metadata = _build_metadata(directory)
    simulated, exact = {}, {}
    for name in metadata.linear_optimizers:
        reader = _OptimizerReader(directory, metadata, name)
        simulated[name], exact[name] = reader.read_records(
            [r for r in rows if r["optimizer"] == name]
        )
    return LinearResults(metadata, simulated, exact)


def recover_linear_replay(directory: LegacyDirectory) -> dict[tuple[str, str], Any]:
    """Return the records of the linear replay in `directory`, by distribution and optimizer."""
    rows_by_cell = defaultdict(list)
    for row in directory.read_csv("plots/replay/linreg_rates.csv"):
        rows_by_cell[row["distribution"], row["optimizer"]].append(row)
    archived = [entry["result"] for entry in directory.archived_entries.values()]
    records, columns = {}, ("seed", "kappa", "steps")
    for (distribution, optimizer), rows in rows_by_cell.items():
        stored = directory.read_json(f"runs/replay/linreg-{optimizer}.json") or {}
        for candidate in (stored.get(distribution), *archived):
            if (
                isinstance(candidate, list)
                and len(candidate) == len(rows)
                and all(matches_row(*pair, columns) for pair in zip(candidate, rows, strict=True))
            ):
                records[distribution, optimizer] = candidate
                break
        else:
            directory.limitations.append("the replay of linreg is known to seven digits only")
            records[distribution, optimizer] = [
                {key: int(row[key]) for key in ("seed", "kappa")}
                | {"steps": parse_number(row.get("steps"))}
                for row in rows
            ]
    return records


def _build_metadata(directory: LegacyDirectory) -> LinearMetadata:
    params, slopes = directory.params, directory.read_csv("metrics/linear/table1.csv")
    exact_params = params["exact"]
    exponents = range(exact_params["slope_over"]["from"], exact_params["slope_over"]["to"] + 1)
    fields = {
        "optimizers": params["optimizers"],
        "profile": params["profile"],
        "distributions": params["linreg"]["distributions"],
        "exact_distributions": exact_params["distributions"],
        "slope_kappas": [2**exponent for exponent in exponents],
        "focus_kappa": 2 ** exact_params["minibatch"]["log2_kappa"],
    }
    planned = directory.planned_metadata.get("linear", {})
    fields |= {key: planned[key] for key in fields if key in planned}
    linear_optimizers = list(dict.fromkeys(row["optimizer"] for row in slopes))
    optimizers = dict.fromkeys([*fields["optimizers"], *linear_optimizers])
    iclr_slopes: dict[str, dict[str, float]] = {}
    for row in (row for row in slopes if "ICLR" in row):
        iclr_slopes.setdefault(row["distribution"], {})[row["optimizer"]] = float(row["ICLR"])
    return LinearMetadata(
        **fields | directory.get_styles("linear", optimizers),
        linear_optimizers=linear_optimizers,
        iclr_slopes=iclr_slopes,
    )


class _OptimizerReader:
    def __init__(self, directory: LegacyDirectory, metadata: LinearMetadata, name: str) -> None:
        self._directory, self._metadata, self._name = directory, metadata, name
        self._entry = directory.get_optimizer_entry(name)
        self._archived = directory.list_archived_results("distribution", "kappa", "settings")
        self._is_rounded = False

    def read_records(self, rows: Sequence[TextRow]) -> tuple[Result, Result]:
        """Return the optimizer's simulated and exact record, given its `rows` of RATES_FILE."""
        directory, name = self._directory, self._name
        simulated = directory.read_json(f"runs/linreg/{name}.json") or {}
        exact = directory.read_json(f"runs/exact/{name}.json") or {}
        candidates = defaultdict(list)
        for result in (*simulated.get("cells", ()), *exact.get("optima", ()), *self._archived):
            if result.get("stiff", 1) == result.get("flat", 1) == 1:
                candidates[result.get("grid", "exact"), str(result["kappa"])].append(result)
        results = [self._read_result(row, candidates[row["search"], row["kappa"]]) for row in rows]
        cells = [result for result in results if "grid" in result]
        optima = [result for result in results if "grid" not in result]
        if self._is_rounded:
            directory.limitations.append("the rates of linreg are known to seven digits only")
        elif simulated and exact:
            directions = exact.get("directions", [])
            return simulated | {"cells": cells}, exact | {
                "optima": optima,
                "directions": directions,
            }
        names = {*optima[0]["settings"]} - {*self._entry.get("fixed", ())}
        maps = self._find_maps() if names == {*_MAP_AXES} else {}
        grid = directory.params["linreg"]["grids"]["sources"]
        grid = grid | self._entry.get("grids", {}).get("sources", {})
        grids = {"sources": {axis: np.ravel(grid[axis]).tolist() for axis in sorted(_MAP_AXES)}}
        return (
            {"grids": grids if maps else {}, "cells": cells},
            {"optima": optima, "directions": self._find_directions(names), "maps": maps},
        )

    def _read_result(self, row: TextRow, candidates: Sequence[Result]) -> Result:
        columns = ("distribution", "batch_size", *_NUMBER_COLUMNS, "settings")
        for candidate in candidates:
            if matches_row({"batch_size": 1} | candidate, row, columns):
                return {key: value for key, value in candidate.items() if key != "key"}
        self._is_rounded = True
        is_exact = row["search"] == "exact"
        return {
            **({"batch_size": int(row["batch_size"])} if is_exact else {"grid": row["search"]}),
            "distribution": row["distribution"],
            "kappa": int(row["kappa"]),
            "settings": parse_hyperparameters(row["settings"]),
            "rate": None,
            **{column: parse_number(row[column]) for column in _NUMBER_COLUMNS if column in row},
        }

    def _find_directions(self, hyperparameter_names: set[str]) -> list[Result]:
        """Return the optima with more directions from `runs.zip`, which names no optimizer."""
        metadata, optima = self._metadata, []
        for row in self._directory.read_csv("metrics/linear/directions.csv"):
            if row["optimizer"] != self._name:
                continue
            for kappa in sorted({metadata.focus_kappa, *metadata.slope_kappas}):
                if not (optimum := self._find_direction(row, kappa, hyperparameter_names)):
                    self._note_missing("results with more directions")
                    return []
                optima.append({key: value for key, value in optimum.items() if key != "key"})
        return optima

    def _find_direction(self, row: TextRow, kappa: int, names: set[str]) -> Result | None:
        stiff, flat = int(row["stiff"]), int(row["flat"])
        case = {"distribution": "gaussian", "kappa": kappa, "stiff": stiff, "flat": flat}
        candidates = [
            result
            for result in self._archived
            if result.items() >= (case | {"batch_size": 1}).items()
            and {*result["settings"]} == names
        ]
        if kappa == self._metadata.focus_kappa:
            columns = {"steps": "rate", "simulated_steps": "simulated_rate"}
            for result in candidates:
                steps = {c: result.get(key) and 1 / result[key] for c, key in columns.items()}
                if matches_row(steps, row, columns):
                    return result
            return None
        if len(candidates) < 2:
            return next(iter(candidates), None)
        errors = [
            self._measure_error(
                [result["settings"]], [result["rate"] or 0], "gaussian", kappa, stiff, flat
            )
            for result in candidates
        ]
        return candidates[int(np.argmin(errors))] if min(errors) < 1e-6 else None

    def _find_maps(self) -> dict[str, Result]:
        """Return the rate maps from `runs.zip`, which names neither optimizer nor distribution."""
        maps, kappa = {}, self._metadata.focus_kappa
        sample = slice(None, None, _MAP_SAMPLE_STRIDE)
        for distribution in self._metadata.exact_distributions:
            for result in self._directory.list_archived_results(*_MAP_AXES, "rate"):
                points = expand_grid({axis: result[axis] for axis in _MAP_AXES})[sample]
                # A map has four significant digits.
                if self._measure_error(points, result["rate"][sample], distribution, kappa) < 1e-3:
                    maps[distribution] = {key: result[key] for key in (*_MAP_AXES, "rate")}
                    break
            else:
                self._note_missing("stability maps")
                return {}
        return maps

    def _measure_error(
        self,
        points: list[dict[str, Any]],
        rates: Sequence[float],
        distribution: str,
        kappa: int,
        stiff: int = 1,
        flat: int = 1,
    ) -> float:
        """Return how far `rates` are from this optimizer's exact rates at `points`, relatively."""
        if self._name in self._metadata.user_optimizers:  # its class must not be imported
            return np.inf
        spec = create_built_in_spec(self._name, **self._entry.get("fixed", {}))
        inputs = create_distribution(distribution, kappa, stiff, flat)
        expected = compute_candidate_rates(spec, points, inputs)
        return float(np.max(np.abs(rates - expected) / (np.abs(expected) + 1e-12)))

    def _note_missing(self, subject: str) -> None:
        self._directory.limitations.append(f"the {subject} of {self._name} on linreg are missing")
