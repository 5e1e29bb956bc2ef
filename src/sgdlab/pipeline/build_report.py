"""`sgdlab report`: builds the tables, figures and page from results, without training."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from sgdlab.api.output_directory import MARKER_FILE, lock_output_directory
from sgdlab.execution.store import Store
from sgdlab.pipeline.migration import DirectoryContent, migrate_directory
from sgdlab.pipeline.publish import PROVENANCE_FILE, describe_data, summarize_values
from sgdlab.report.summaries import summarize_linear, summarize_problem
from sgdlab.reproduction.report import write_report
from sgdlab.reproduction.summary import summarize_replay
from sgdlab.results import tables
from sgdlab.results.legacy import is_legacy_directory
from sgdlab.results.linear import LinearResults
from sgdlab.results.load import create_no_results_error
from sgdlab.results.merge import merge_experiments
from sgdlab.results.metadata import ReplayMetadata
from sgdlab.results.problem import ProblemResults, get_library_versions
from sgdlab.results.tables import ExperimentResults, collect_problem_results
from sgdlab.results.timings import (
    CELL_COLUMNS,
    TIMINGS_FILE,
    collect_timings,
    read_timings_file,
    write_timings_file,
)
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import read_json, write_json
from sgdlab.utils.locks import hold_lock

Experiments = Mapping[str, ExperimentResults]


def build_report(directories: Sequence[Path], output_directory: Path) -> None:
    """Join the results in `directories`, of any release, and write them to `output_directory`.

    `output_directory` must be new, empty, written by this same command, or the only one of
    `directories`. Nothing is written if the directories cannot be read or joined.
    """
    roots = {path.expanduser().resolve(): path.expanduser() for path in directories}
    output_directory = output_directory.expanduser()
    if list(roots) == [output_directory.resolve()]:
        _rebuild_in_place(output_directory)
        return
    contents = {root: _read_directory(root) for root in roots.values()}
    experiments = merge_experiments({root: each.experiments for root, each in contents.items()})
    provenance = _merge_provenance(contents)
    with lock_output_directory(output_directory, ["report", sorted(map(str, roots))]):
        for name in set(tables.list_experiments(output_directory)) - experiments.keys():
            tables.remove_tables(output_directory, name)
        _write_tables(output_directory, experiments)
        write_timings_file(output_directory, _merge_timings(contents), include_weights=True)
        write_json(output_directory / PROVENANCE_FILE, provenance)
        _write_outputs(output_directory)
    for root, content in contents.items():
        for limitation in content.limitations:
            print(f"Warning: in {root}, {limitation}.", file=sys.stderr)


def _rebuild_in_place(root: Path) -> None:
    """Add the tables if `root` lacks them. Its timings, provenance and a user's files stay."""
    if (root / "dvc.yaml").exists() or (root / "runs" / "jobs").exists():
        raise StudyError(
            f"{root} is a study, whose outputs belong to `dvc repro` and `sgdlab run`; "
            "name another directory for --out"
        )
    content = _read_directory(root)
    if content.limitations:
        raise StudyError(
            f"rebuilding {root} in place would lose results: {'; '.join(content.limitations)}. "
            "Name another directory for --out."
        )
    with hold_lock(root / f"{MARKER_FILE}.lease", f"the output directory {root}"):
        if not tables.list_experiments(root):
            _write_tables(root, content.experiments)
        _write_outputs(root)


def _read_directory(root: Path) -> DirectoryContent:
    if experiments := tables.read_all_tables(root):
        problems = collect_problem_results(experiments.values())
        if (root / TIMINGS_FILE).exists():
            timings = read_timings_file(root)
        else:
            timings = collect_timings(problems, Store.for_study(root))
        content = DirectoryContent(experiments, timings, [])
    elif not (is_legacy_directory(root) and (content := migrate_directory(root)).experiments):
        raise create_no_results_error(root)
    limitations = [
        f"the figures that the class of {name} draws are omitted, since that code is not run"
        for name, results in collect_problem_results(content.experiments.values()).items()
        if results.metadata.has_user_figures
    ]
    return content._replace(limitations=list(dict.fromkeys(content.limitations + limitations)))


def _write_tables(root: Path, experiments: Experiments) -> None:
    for results in experiments.values():
        tables.write_tables(root, results)
    # Last: until there is an index, a directory of a released format is read as one.
    tables.write_index(root, [name for name in experiments if name != ReplayMetadata.name])


def _write_outputs(root: Path) -> None:
    """Write `metrics/`, `plots/` and `report/` from the tables in `root`."""
    experiments = tables.read_all_tables(root)
    sections = [_summarize(results, root) for results in experiments.values()]
    write_report(experiments, list(filter(None, sections)), root)


def _summarize(results: ExperimentResults, root: Path) -> Any:
    if isinstance(results, ProblemResults):
        return summarize_problem(results, root)
    if isinstance(results, LinearResults):
        return summarize_linear(results, root)
    return summarize_replay(results, root)


def _merge_timings(contents: Mapping[Path, DirectoryContent]) -> pd.DataFrame:
    """Return each cell's timings from the first directory that has its results."""
    frames, seen_cells = [], set[tuple[str, ...]]()
    for content in contents.values():
        problems = collect_problem_results(content.experiments.values())
        cells = {(name, *cell) for name, results in problems.items() for cell in results.records}
        rows = content.timings[CELL_COLUMNS].itertuples(index=False, name=None)
        new_cells = cells - seen_cells
        frames.append(content.timings.loc[[cell in new_cells for cell in rows]])
        seen_cells |= cells
    return pd.concat([frame for frame in frames if len(frame)] or frames[:1], ignore_index=True)


def _merge_provenance(contents: Mapping[Path, DirectoryContent]) -> dict[str, Any]:
    """Return the provenance of one directory, or a summary of several and each under `sources`."""
    sources = [_read_provenance(root, content.experiments) for root, content in contents.items()]
    if len(sources) == 1:
        return sources[0]

    def merge(rows: list[dict[str, Any]]) -> dict[str, Any]:
        # A value that is already a summary counts as its parts.
        return summarize_values(
            {name: part}
            for row in rows
            for name, value in row.items()
            for part in (value.split("; ") if isinstance(value, str) else [value])
        )

    return {
        **merge([{"commit": source.get("commit")} for source in sources]),
        **{key: merge([each.get(key, {}) for each in sources]) for key in ("versions", "hardware")},
        "data": {name: data for each in sources for name, data in each.get("data", {}).items()},
        "sources": [
            {"directory": root.resolve().name} | source
            for root, source in zip(contents, sources, strict=True)
        ],
    }


def _read_provenance(root: Path, experiments: Experiments) -> dict[str, Any]:
    """Return the PROVENANCE_FILE of `root`, or without one what its final runs say."""
    if (path := root / PROVENANCE_FILE).exists():
        try:
            return dict(read_json(path))
        except (ValueError, TypeError) as error:
            raise StudyError(f"{path} is corrupt: {error}") from None
    problems = collect_problem_results(experiments.values())
    records = [record for results in problems.values() for record in results.records.values()]
    runs = [run for record in records for run in record["runs"] if run.get("provenance")]
    return {
        "commit": None,
        **summarize_values({"commit": run["provenance"]["commit"]} for run in runs),
        "versions": summarize_values(map(get_library_versions, runs)),
        "hardware": summarize_values({"processor": run["provenance"]["hardware"]} for run in runs),
        "data": {name: describe_data(results) for name, results in problems.items()},
    }
