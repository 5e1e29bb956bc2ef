"""Joins the results of several directories, cell by cell."""

import json
from collections.abc import Callable, Hashable, Mapping
from itertools import chain, product
from pathlib import Path
from typing import Any

from sgdlab.results.linear import LinearResults
from sgdlab.results.metadata import ComparisonMetadata, ReplayMetadata
from sgdlab.results.optimizer_styles import OptimizerStyles
from sgdlab.results.problem import ProblemResults
from sgdlab.results.replay import ReplayResults
from sgdlab.results.tables import ExperimentResults
from sgdlab.results.text import join_words
from sgdlab.utils.errors import StudyError

type ByDirectory[Value] = Mapping[Path, Value]


def merge_experiments(
    sources: ByDirectory[Mapping[str, ExperimentResults]],
) -> dict[str, ExperimentResults]:
    """Return the union of the experiments in `sources`, by name, with the replay last.

    Raises a StudyError if two directories have different results for one cell, or describe one
    experiment or optimizer differently. Of equal results, the first directory's are kept.
    """
    merged: dict[str, ExperimentResults] = {}
    for name, parts in _group_by_key(sources).items():
        by_type: dict[Path, Any] = dict(parts)
        if isinstance(first := next(iter(parts.values())), ProblemResults):
            merged[name] = _merge_problems(by_type, name)
        elif isinstance(first, LinearResults):
            merged[name] = _merge_linear(by_type)
        else:
            merged[name] = _merge_replays(by_type)
    # The page has one legend for all experiments.
    _merge_styles(
        {
            (directory, name): results.metadata
            for directory, experiments in sources.items()
            for name, results in experiments.items()
        }
    )
    return dict(sorted(merged.items(), key=lambda item: item[0] == ReplayMetadata.name))


def _group_by_key[Key, Value](
    mappings: ByDirectory[Mapping[Key, Value]],
) -> dict[Key, dict[Path, Value]]:
    groups: dict[Key, dict[Path, Value]] = {}
    for directory, mapping in mappings.items():
        for key, value in mapping.items():
            groups.setdefault(key, {})[directory] = value
    return groups


def _merge_fields(fields: ByDirectory[Mapping[str, Any]], subject: str) -> dict[str, Any]:
    """Return the union of `fields`. Raises a StudyError if two directories disagree on one."""
    merged = {}
    for name, values in _group_by_key(fields).items():
        (first_directory, merged[name]), *others = values.items()
        for directory, value in others:
            if value != merged[name]:
                raise StudyError(
                    f"cannot join {subject}: {name} is {merged[name]!r} in {first_directory}, "
                    f"and {value!r} in {directory}"
                )
    return merged


def _merge_cells[Key](
    cells: ByDirectory[Mapping[Key, Any]], get_numbers: Callable[[Any], Any], subject: str
) -> dict[Key, Any]:
    """Return the union of `cells`. Two are the same result if `get_numbers` of them are equal."""
    merged = {}
    for key, values in _group_by_key(cells).items():
        (first_directory, merged[key]), *others = values.items()
        for directory, value in others:
            if get_numbers(value) != get_numbers(merged[key]):
                name = " and ".join(key) if isinstance(key, tuple) else key
                raise StudyError(
                    f"{first_directory} and {directory} have different results for {name} in "
                    f"{subject}; a report has one result for each cell"
                )
    return merged


def _merge_styles[Key: Hashable](parts: Mapping[Key, OptimizerStyles]) -> dict[str, Any]:
    """`parts` is by directory, or by directory and experiment."""
    optimizers = list(dict.fromkeys(chain(*(styles.optimizers for styles in parts.values()))))
    for name in optimizers:
        descriptions: dict[Any, Any] = {
            key[0] if isinstance(key, tuple) else key: {
                "its label": styles.get_label(name),
                "having a `class`": name in styles.user_optimizers,
            }
            for key, styles in parts.items()
            if name in styles.optimizers
        }
        _merge_fields(descriptions, f"the optimizer {name}")
    user_optimizers = chain(*(styles.user_optimizers for styles in parts.values()))
    return {
        "optimizers": optimizers,
        "user_optimizers": list(dict.fromkeys(user_optimizers)),
        "labels": dict(chain(*(styles.labels.items() for styles in parts.values()))),
    }


def _merge_profiles(profiles: list[str]) -> str:
    return join_words(list(dict.fromkeys(filter(None, profiles))) or [""])


def _merge_problems(
    parts: ByDirectory[ProblemResults], subject: str, is_replay: bool = False
) -> ProblemResults:
    first, *others = parts.values()
    if not others:
        return first
    metadata = {directory: results.metadata for directory, results in parts.items()}
    _merge_fields({d: _describe_problem(results) for d, results in parts.items()}, subject)
    # `schedule_text` is prose, which releases word differently. The replay's training options
    # depend on the optimizer, and its departures describe those of each cell.
    ignored = {"untuned", "schedule_text", *(["training_digest"] if is_replay else [])}
    variants = {}
    for name, group in _group_by_key({d: m.variants for d, m in metadata.items()}).items():
        fields = {d: v.model_dump(exclude=ignored) for d, v in group.items()}
        _merge_fields(fields, f"the variant {name} of {subject}")
        untuned = list(dict.fromkeys(chain(*(variant.untuned for variant in group.values()))))
        variants[name] = next(iter(group.values())).model_copy(update={"untuned": untuned})
    records = _merge_cells({d: r.records for d, r in parts.items()}, _get_record_numbers, subject)
    styles = _merge_styles(metadata)
    records = {c: records[c] for c in product(variants, styles["optimizers"]) if c in records}
    model = _get_model_template(first).replace("{precision}", _join_precisions(records))
    changes = styles | {
        "variants": variants,
        "profile": _merge_profiles([each.profile for each in metadata.values()]),
        "presentation": first.metadata.presentation.model_copy(update={"model": model}),
        "has_averaged_epochs": any(each.has_averaged_epochs for each in metadata.values()),
        "has_user_figures": any(each.has_user_figures for each in metadata.values()),
    }
    return ProblemResults(first.metadata.model_copy(update=changes), records)


def _describe_problem(results: ProblemResults) -> dict[str, Any]:
    """Return what must be equal for the cells of `results` to be comparable with others."""
    metadata, record = results.metadata, next(iter(results.records.values()))
    names = {"seeds", "score", "maximize", "data_source", "target", "margins", "margin"}
    fields = metadata.model_dump(include=names) | {"model": _get_model_template(results)}
    fields |= metadata.presentation.model_dump(include={"data", "headline"})
    fields |= {f"the size of the {split} split": size for split, size in record["images"].items()}
    return fields | {key: record[key] for key in ["data_sha256"] if key in record}


def _join_precisions(records: Mapping[Any, Any]) -> str:
    return " and ".join(dict.fromkeys(record.get("precision", "") for record in records.values()))


def _get_model_template(results: ProblemResults) -> str:
    """Return the model's description without its precision, which belongs to each variant."""
    model, precisions = results.metadata.presentation.model, _join_precisions(results.records)
    return model.replace(precisions, "{precision}") if precisions else model


def _get_record_numbers(record: dict[str, Any]) -> Any:
    """Return what a cell computed, without cache keys, provenance and samples."""
    trial_keys = ("seed", "epochs", "settings", "score", "steps")
    return (
        [[trial[key] for key in trial_keys] for trial in record["tuning"]["trials"]],
        [[run["settings"], run["diverged"], run["curve"][1:]] for run in record["runs"]],
    )


def _merge_linear(parts: ByDirectory[LinearResults]) -> LinearResults:
    first, subject = next(iter(parts.values())), "linreg"
    metadata = {directory: results.metadata for directory, results in parts.items()}
    fields, cells, iclr_slopes = {}, {}, dict[str, dict[str, float]]()
    for directory, results in parts.items():
        names = {"distributions", "exact_distributions", "slope_kappas", "focus_kappa"}
        fields[directory] = results.metadata.model_dump(include=names)
        if len(rates := results.rates):
            fields[directory]["log2_kappa"] = sorted(set(rates.kappa[rates.search != "exact"]))
        cells[directory] = {
            name: (results.simulated[name], results.exact[name])
            for name in results.metadata.linear_optimizers
        }
        for distribution, slopes in results.metadata.iclr_slopes.items():
            iclr_slopes[distribution] = iclr_slopes.get(distribution, {}) | slopes
    _merge_fields(fields, subject)
    merged = _merge_cells(cells, _get_linear_numbers, subject)
    changes = _merge_styles(metadata) | {
        "profile": _merge_profiles([each.profile for each in metadata.values()]),
        "linear_optimizers": list(merged),
        "iclr_slopes": iclr_slopes,
    }
    return LinearResults(
        first.metadata.model_copy(update=changes),
        {name: simulated for name, (simulated, _) in merged.items()},
        {name: exact for name, (_, exact) in merged.items()},
    )


def _get_linear_numbers(records: tuple[Any, Any]) -> Any:
    simulated, exact = records
    keys = ("grid", "distribution", "kappa", "batch_size", "rate", "simulated_rate")
    return {json.dumps(list(map(row.get, keys))) for row in simulated["cells"] + exact["optima"]}


def _merge_replays(parts: ByDirectory[ReplayResults]) -> ReplayResults:
    subject = "the replay of linreg"
    sizes = {
        directory: {"the number of runs in a cell": len(next(iter(results.linreg.values())))}
        for directory, results in parts.items()
        if results.linreg
    }
    _merge_fields(sizes, subject)
    linreg = _merge_cells({d: results.linreg for d, results in parts.items()}, list, subject)
    networks = {
        name: _merge_problems(group, f"the replay of {name}", is_replay=True)
        for name, group in _group_by_key({d: r.networks for d, r in parts.items()}).items()
    }
    departures: dict[str, Any] = {}
    for results in parts.values():
        for experiment, rows in results.metadata.departures.items():
            merged_rows = departures.setdefault(experiment, {})
            for row, cells in rows.items():
                merged_rows[row] = merged_rows.get(row, {}) | cells
    problems: dict[str, ComparisonMetadata] = {n: each.metadata for n, each in networks.items()}
    styles = _merge_styles({directory: results.metadata for directory, results in parts.items()})
    metadata = ReplayMetadata(**styles, departures=departures, problems=problems)
    return ReplayResults(metadata, linreg, networks)
