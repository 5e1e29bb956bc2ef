"""`sgdlab switches`: an ablation from the autoencoder's replay to its fair study."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from sgdlab.api.experiment import run_jobs, subsample
from sgdlab.api.output_directory import lock_output_directory
from sgdlab.core.tasks import Computation
from sgdlab.pipeline.executors import open_executor
from sgdlab.pipeline.params_file import PARAMS_FILE, dump_yaml
from sgdlab.pipeline.plan import StudyPlan
from sgdlab.pipeline.planning import load_study
from sgdlab.pipeline.publish import write_provenance
from sgdlab.pipeline.run import create_temporary_runs
from sgdlab.report.export import format_value
from sgdlab.reproduction.switches import NETWORK, SWITCHES, TUNED, build_switch_tables
from sgdlab.results.metadata import ComparisonMetadata
from sgdlab.results.tables import build_results
from sgdlab.tuning.jobs import ProblemJob
from sgdlab.utils.errors import StudyError
from sgdlab.utils.files import write_text


def run_switches(overrides: Sequence[str], output_directory: Path) -> None:
    """Train after each switch, with the `-S` arguments `overrides`, and write the tables."""
    overrides = [*overrides, f"+experiments=[{NETWORK}]"]
    params, fair_plan = load_study(overrides)
    if not (replay_metadata := fair_plan.replay.problems.get(NETWORK)):
        raise StudyError(
            f"{PARAMS_FILE} has no replay of the {NETWORK}, so there is nothing to switch"
        )
    plans = dict(_plan_switches(overrides))  # before any training, so that errors come first
    with lock_output_directory(output_directory, ["switches", dump_yaml(params)]):
        results, all_jobs = {}, list[Computation]()
        for title, plan in plans.items():
            jobs = plan.experiments[NETWORK].replay_jobs
            records = {NETWORK: _train(plan, "replay", jobs)}
            results[title] = build_results(plan.replay, records).networks[NETWORK]
            all_jobs += jobs.values()
        metadata, jobs = _select_variants(fair_plan, list(replay_metadata.variants))
        results[TUNED] = build_results(metadata, _train(fair_plan, "study", jobs))
        all_jobs += jobs.values()

        for table in build_switch_tables(results):
            table.save(output_directory, replay_metadata)
            print(
                f"\n{table.note}\n{table.frame.map(format_value, digits=4).to_string(index=False)}"
            )
        write_text(output_directory / PARAMS_FILE, dump_yaml(params))
        write_provenance(output_directory, results, all_jobs)


def _plan_switches(overrides: Sequence[str]) -> Iterator[tuple[str, StudyPlan]]:
    """Yield each switch's title, and the plan with that switch and all earlier ones."""
    for switch in SWITCHES:
        overrides = [*overrides, *switch.overrides]
        yield switch.title, load_study(overrides).plan


def _select_variants(
    plan: StudyPlan, names: list[str]
) -> tuple[ComparisonMetadata, dict[str, Computation]]:
    """Return the fair study's metadata and jobs, restricted to the variants `names`."""
    experiment = plan.experiments[NETWORK]
    metadata = experiment.metadata
    assert isinstance(metadata, ComparisonMetadata)
    jobs: dict[str, Computation] = {
        optimizer: ProblemJob(variants={name: job.variants[name] for name in names})
        for optimizer, job in experiment.jobs.items()
        if isinstance(job, ProblemJob)
    }
    variants = {name: metadata.variants[name] for name in names}
    return metadata.model_copy(update={"variants": variants}), jobs


def _train(plan: StudyPlan, data_key: str, jobs: Mapping[str, Computation]) -> dict[str, Any]:
    """Return the run records of `jobs`, on the data that `plan` has under `data_key`."""
    data_job = plan.experiments[NETWORK].data_jobs[data_key]
    with create_temporary_runs() as runs:
        subsample({data_key: data_job}, runs.get_data_directory(NETWORK))
        with open_executor(runs, lambda: list(jobs.values())) as executor:
            return run_jobs(jobs, executor)
