"""Turns the parameters into the jobs of every experiment.

A stage depends on its job and reads no other parameter. So it reruns only when one of its inputs
has changed, and a mistake in any parameter is reported before training starts.
"""

import os
from collections import Counter
from functools import partial
from typing import Any, NamedTuple

from sgdlab.api.comparison_plan import plan_comparison
from sgdlab.api.entries import ResolvedProblem, Sections
from sgdlab.api.experiment import ExperimentPlan
from sgdlab.api.optimizers import OptimizerPlanner, get_style_fields
from sgdlab.api.planning import ProblemPlanner
from sgdlab.api.schema import LINEAR_GRID_NAMES
from sgdlab.api.timings import measure_missing_timings
from sgdlab.api.validation import check_keys, explain_validation_errors
from sgdlab.core.tasks import Computation, MeasuredDuration
from sgdlab.execution.store import Store
from sgdlab.pipeline.linear_plan import check_simulated_steps, plan_linear_experiment
from sgdlab.pipeline.schema import PROFILES, Params
from sgdlab.problems.registry import BUILT_IN_PROBLEMS
from sgdlab.reproduction.planning import ReplayPlanner
from sgdlab.results.metadata import ReplayMetadata
from sgdlab.utils.device import select_device
from sgdlab.utils.errors import StudyError, format_choices
from sgdlab.utils.global_state import isolate_global_state


class StudyPlan(NamedTuple):
    """The running `experiments` by name, and the metadata of their `replay`."""

    experiments: dict[str, ExperimentPlan]
    replay: ReplayMetadata
    timings: list[MeasuredDuration]  # of the steps with which users' code was probed

    def list_computations(self) -> list[Computation]:
        """Return the training jobs of all experiments."""
        return [job for plan in self.experiments.values() for job in plan.list_computations()]


def validate_params(raw_params: Any) -> Params:
    """Return the validated form of `raw_params`, the parsed content of `params.yaml`."""
    with explain_validation_errors():
        params = Params.model_validate(raw_params)
    for name in params.running_experiments:
        if name not in (known_names := ["linreg", *params.problem_sections]):
            raise StudyError(f"experiments lists {name}; {format_choices(name, known_names)}")
    for profile in PROFILES:
        # Sizes of a removed problem are refused, since a misspelt name would look the same.
        check_keys(profile, getattr(params, profile), params.problem_sections)
        for name in BUILT_IN_PROBLEMS:
            _resolve_problem(params, name, profile)
    return params


def plan_study(raw_params: Any, store: Store | None = None) -> StudyPlan:
    """Return the plan for `raw_params`. Signatures come from `store`, by default the study's."""
    params, store = validate_params(raw_params), store or Store.for_study()
    if params.device == "cuda" and not os.environ.get("SGDLAB_DASK"):
        select_device(params.device)
    optimizers = {name: plan_optimizer(params, name, store) for name in params.optimizers}
    style_fields = get_style_fields(optimizers)
    replay = ReplayPlanner(params.replay, optimizers, params.methods)
    experiments, timings = dict[str, ExperimentPlan](), list[MeasuredDuration]()

    def create_planner(name: str, overrides: Sections | None = None) -> ProblemPlanner:
        problem = _resolve_problem(params, name, params.profile, overrides)
        problem.check_epochs(_list_variants_with_sizes(params, name))
        return ProblemPlanner(
            problem, optimizers, params, store, "replay" if overrides else "study"
        )

    for name in params.running_experiments:
        if name == "linreg":
            with isolate_global_state(any(o.spec.path for o in optimizers.values())):
                experiments[name] = replay.add_linear_replay(
                    plan_linear_experiment(params, optimizers),
                    partial(check_simulated_steps, params),
                    params.seed,
                    params.linreg.log2_kappa.kappas,
                    params.linreg.protocol.steps_per_kappa,
                )
        else:
            with isolate_global_state(name in params.problems):
                plan = plan_comparison(planner := create_planner(name))
            experiments[name] = replay.add_problem_replay(plan, partial(create_planner, name))
            timings += planner.timings
    study = StudyPlan(experiments, replay.describe(style_fields), timings)
    timings += measure_missing_timings(study.list_computations(), store)
    return study


def plan_optimizer(params: Params, name: str, store: Store) -> OptimizerPlanner:
    """Return the planner of the entry `name` under `params.methods`, with `store`'s signatures."""
    if name not in params.methods:
        raise StudyError(
            f"optimizers lists {name}, which has no entry under methods; "
            + format_choices(name, params.methods)
        )
    key, grid_names = f"methods.{name}.grids", params.methods[name].grids
    variants = {problem: params.list_variants(problem) for problem in params.problem_sections}
    check_keys(key, grid_names, ["default", *variants, *LINEAR_GRID_NAMES], *variants.values())
    for grid_name in grid_names:
        problems = [problem for problem in variants if grid_name in (problem, *variants[problem])]
        if len(problems) > 1 and params.problems.keys() & problems:
            raise StudyError(
                f"{key}.{grid_name} could be meant for {' or '.join(problems)}; rename a variant"
            )
    return OptimizerPlanner(name, params.methods[name], store)


def _resolve_problem(
    params: Params, name: str, profile: str, overrides: Sections | None = None
) -> ResolvedProblem:
    """Merge the section of the problem `name`, its sizes under `profile`, and `overrides`."""
    section, profile_key = params.problem_sections[name], f"{profile}.{name}"
    if name in params.problems:
        key, default_key, path = f"problems.{name}", f"problems.{name}", section.get("class")
    else:
        key, default_key, path = name, profile_key, BUILT_IN_PROBLEMS[name]
    sections = {key: section, profile_key: getattr(params, profile).get(name, {})}
    overridden_keys = [key for override in (overrides or {}).values() for key in override]
    sections |= overrides or {}
    return ResolvedProblem(name, path, sections, default_key, params.images, overridden_keys)


def _list_variants_with_sizes(params: Params, name: str) -> list[str]:
    """Return the variants that several profiles give epochs for, and so are not misspelt."""
    lengths = (getattr(params, profile).get(name, {}).get("epochs") for profile in PROFILES)
    counts = Counter(
        variant for epochs in lengths if isinstance(epochs, dict) for variant in epochs
    )
    return [variant for variant, count in counts.items() if count > 1]
