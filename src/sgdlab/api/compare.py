"""`sgdlab.compare`: one comparison, from a script or a notebook."""

import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from platformdirs import user_cache_path

from sgdlab.api.arguments import convert_optimizers, convert_problem, convert_value, derive_name
from sgdlab.api.comparison_plan import plan_comparison
from sgdlab.api.entries import ResolvedProblem
from sgdlab.api.experiment import run_jobs, subsample
from sgdlab.api.optimizers import OptimizerPlanner
from sgdlab.api.output_directory import lock_output_directory
from sgdlab.api.planning import ProblemPlanner
from sgdlab.api.schema import Name, OptimizerEntry, ProblemName, StudyOptions
from sgdlab.api.timings import measure_missing_timings, record_timings
from sgdlab.api.validation import check_keys, explain_validation_errors
from sgdlab.core.problem import Problem
from sgdlab.execution.executor import CachingExecutor
from sgdlab.execution.progress import ProgressBar
from sgdlab.execution.store import Store
from sgdlab.results.load import Results, create_results
from sgdlab.results.metadata import ComparisonMetadata
from sgdlab.results.tables import build_results, export_results, write_index
from sgdlab.results.timings import export_timings
from sgdlab.utils.errors import StudyError
from sgdlab.utils.global_state import isolate_global_state, set_global_state
from sgdlab.utils.inline_classes import open_inline_registry

_OPTION_NAMES = ("seed", "device", "kernels", "margins")


class _Arguments(StudyOptions):
    name: ProblemName
    optimizers: dict[Name, OptimizerEntry]


def compare(
    problem: Problem,
    optimizers: Mapping[str, Any] | Sequence[Any],
    *,
    batch_size: int | Sequence[int] | None = None,
    name: str | None = None,
    output_directory: str | Path | None = None,
    store: str | Path | None = None,
    **keys: Any,
) -> Results:
    """Tune each optimizer on `problem` with the same budget, then train it on several seeds.

    Runs use all cores, and are stored, so that a later call trains only what is new.

    Args:
        problem: An instance of `Problem`. Its class may be defined in a script or a notebook.
        optimizers: A list, or a dict by name. Each is the name of a built-in optimizer, a
            `torch.optim.Optimizer` subclass, or an entry as under `methods` in `params.yaml`.
        batch_size: One size, or a list that gives one variant each. Alternatively, pass `variants`.
        name: The problem's name in the results. The default derives from its class.
        output_directory: Where to write tables, figures and a report. If None, none is written.
        store: The directory of stored runs. The default is `SGDLAB_STORE`, or else `sgdlab/store`
            in the user's cache directory.
        **keys: `epochs`, and any other key of a problem's entry, such as `seeds`, `tuning` or
            `schedule`; also `seed`, `device`, `kernels` and `margins`.

    Returns:
        The tables `ranking`, `runs`, `curves`, `trials` and `gains`, as `load_results` does.

    Raises:
        ValueError: If an argument is invalid, or the problem or an optimizer fails when probed.
    """
    store = store or os.environ.get("SGDLAB_STORE") or user_cache_path("sgdlab") / "store"
    run_store = Store(Path(store).expanduser().absolute())
    with ExitStack() as cleanup:
        data_directory = cleanup.enter_context(open_inline_registry())
        cleanup.enter_context(_preserve_caller_state())
        keys = _add_variants(convert_value(keys), convert_value(batch_size))
        planner = _create_planner(problem, optimizers, name, keys, run_store)
        plan = plan_comparison(planner)
        jobs = plan.list_computations()
        record_timings([*planner.timings, *measure_missing_timings(jobs, run_store)], run_store)
        root = Path(output_directory).expanduser() if output_directory else None
        if root:
            cleanup.enter_context(lock_output_directory(root, ["compare", plan.name]))

        subsample(plan.data_jobs, data_directory / plan.name)
        with (
            ProgressBar(run_store, lambda: jobs) as progress,
            CachingExecutor(run_store, data_directory, progress) as executor,
        ):
            records = run_jobs(plan.jobs, executor)

        assert isinstance(plan.metadata, ComparisonMetadata)
        if root:
            _write_output(root, plan.metadata, records, run_store)
        return create_results([build_results(plan.metadata, records)], run_store)


def _add_variants(keys: dict[str, Any], batch_size: Any) -> dict[str, Any]:
    if (batch_size is None) != ("variants" in keys):
        raise StudyError("compare takes either batch_size or variants")
    sizes = batch_size if isinstance(batch_size, list) else [batch_size]
    names = (f"batch{size}" if str(size).isdecimal() else "batch" for size in sizes)
    return {"variants": {n: {"batch_size": s} for n, s in zip(names, sizes, strict=True)}} | keys


def _create_planner(
    problem: Problem, optimizers: Any, name: str | None, keys: dict[str, Any], store: Store
) -> ProblemPlanner:
    for key in keys.keys() & {"class", "args"}:
        raise StudyError(f"compare takes no {key}; pass an instance of the problem")
    path, args = convert_problem(problem)
    entries = convert_optimizers(optimizers)
    with explain_validation_errors():
        arguments = _Arguments.model_validate(
            {
                "name": name or derive_name(type(problem)),
                "optimizers": {key: entry for key, (_, entry) in entries.items()},
                **{key: keys[key] for key in _OPTION_NAMES if key in keys},
            }
        )
    section = {key: value for key, value in keys.items() if key not in _OPTION_NAMES}
    sections = {"compare": section | {"args": args}}
    resolved = ResolvedProblem(arguments.name, path, sections, default_key="")
    resolved.check_epochs()
    planners = {}
    for key, entry in arguments.optimizers.items():
        grid_names = ["default", arguments.name, *resolved.entry.variants]
        check_keys(f"optimizers.{key}.grids", entry.grids, grid_names)
        planners[key] = OptimizerPlanner(key, entry, store, f"optimizers.{key}", entries[key][0])
    return ProblemPlanner(resolved, planners, arguments, store)


def _write_output(
    root: Path, metadata: ComparisonMetadata, records: dict[str, Any], store: Store
) -> None:
    from sgdlab.report.page import write_comparison_page
    from sgdlab.report.summaries import summarize_problem

    write_index(root, [metadata.name])
    results = export_results(root, metadata, records)
    write_comparison_page(results, summarize_problem(results, root), root)
    export_timings(root, {metadata.name: results}, store, include_weights=True)


@contextmanager
def _preserve_caller_state() -> Iterator[None]:
    """Restore the global random generators and PyTorch settings, which planning changes."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices), isolate_global_state():
            set_global_state({"grad_enabled": True, "default_device": "cpu"})
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
