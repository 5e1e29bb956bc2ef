"""From the sections `linreg` and `exact` to the jobs of linear regression."""

import inspect
from collections.abc import Mapping

from sgdlab.api.experiment import ExperimentPlan
from sgdlab.api.grids import validate_grid
from sgdlab.api.optimizers import OptimizerPlanner, get_style_fields
from sgdlab.api.schema import LINEAR_GRID_NAMES
from sgdlab.core.tasks import Computation
from sgdlab.linreg.distributions import create_distribution
from sgdlab.linreg.exact_analysis import MAX_STEPS_PER_KAPPA, ExactJob
from sgdlab.linreg.grid_search import SAMPLE_COST, GridSearchJob
from sgdlab.linreg.jobs import LinearJob
from sgdlab.optim.grids import Grid, count_grid_points
from sgdlab.optim.spec import load_coefficient_rule
from sgdlab.pipeline.schema import Params
from sgdlab.reproduction.protocols import ICLR_LINREG, find_departures
from sgdlab.reproduction.published_values import ICLR_SLOPE
from sgdlab.results.metadata import LinearMetadata
from sgdlab.utils.errors import StudyError


def plan_linear_experiment(
    params: Params, optimizers: Mapping[str, OptimizerPlanner]
) -> ExperimentPlan:
    """Return the jobs that `params` asks for, for those of `optimizers` that have coefficients."""
    _check_kappas(params)
    jobs: dict[str, Computation | None] = dict.fromkeys(optimizers)
    for name, optimizer in optimizers.items():
        if optimizer.spec.linear:
            grid_search = _create_grid_search_job(params, optimizer)
            exact = _create_exact_job(params, grid_search)
            jobs[name] = LinearJob(grid_search=grid_search, exact=exact)
    metadata = LinearMetadata(
        profile=params.profile,
        **get_style_fields(optimizers),
        linear_optimizers=[name for name, job in jobs.items() if job],
        distributions=params.linreg.distributions,
        exact_distributions=params.exact.distributions,
        slope_kappas=params.exact.slope_over.kappas,
        focus_kappa=2**params.exact.minibatch.log2_kappa,
        iclr_slopes={
            distribution: {n: s for n, s in slopes.items() if _follows_iclr_protocol(params, n)}
            for distribution, slopes in ICLR_SLOPE.items()
        },
    )
    return ExperimentPlan("linreg", {}, jobs, metadata)


def check_simulated_steps(params: Params, subject: str, step_count: float) -> None:
    """Raise a StudyError that names `subject` if `step_count` exceeds the limit in `params`."""
    if step_count > params.max_simulated_steps:
        raise StudyError(
            f"{subject} asks for {step_count:.1e} simulated steps an optimizer; allowed: at most "
            f"{params.max_simulated_steps:.0e}. Lower the largest kappa, the trials or the sizes. "
            "With a cluster, or days to spare, raise the top-level key max_simulated_steps."
        )


def get_linear_grid(params: Params, optimizer: OptimizerPlanner, grid_name: str) -> Grid:
    """Return the axes of `params`' grid `grid_name` that `optimizer` has, then its entry's axes."""
    shared_axes = getattr(params.linreg.grids, grid_name).model_dump()
    entry_grids, fixed = optimizer.entry.grids, optimizer.spec.fixed
    entry_axes = entry_grids.get(grid_name, {})
    argument_names = inspect.signature(load_coefficient_rule(optimizer.spec)).parameters.keys()
    axes = entry_grids.get("default", {}) | shared_axes
    grid = {name: axis for name, axis in axes.items() if name in argument_names}
    if {"kappa", "xi"} <= argument_names and "xi" not in {**entry_axes, **fixed}:
        grid = {name: axis for name, axis in grid.items() if name not in ("kappa", "xi")}
        grid["xi_share"] = shared_axes["xi_share"]
    grid = {name: axis for name, axis in grid.items() if name not in fixed} | entry_axes
    key = f"{optimizer.key if entry_axes else 'linreg'}.grids.{grid_name}"
    return validate_grid(optimizer.spec, key, grid, params.linreg.log2_kappa.kappas[0])


def _follows_iclr_protocol(params: Params, name: str) -> bool:
    if name not in params.optimizers:
        return False
    linreg, entry = params.linreg, params.methods[name]
    protocol = {"kappas": linreg.log2_kappa.kappas, "grid": linreg.grids.sources.model_dump()}
    is_customized = entry.path or entry.fixed or entry.grids.keys() & {"sources", "default"}
    return not (
        is_customized or find_departures(protocol | linreg.protocol.model_dump(), ICLR_LINREG)
    )


def _check_kappas(params: Params) -> None:
    exact = params.exact
    for key, section in (("linreg", params.linreg), ("exact", exact)):
        for name in section.distributions:
            try:
                create_distribution(name, section.log2_kappa.kappas[-1])
            except ValueError as error:
                raise StudyError(
                    f"{key}.log2_kappa.to is {section.log2_kappa.last}; {error}"
                ) from None
    if not set(exact.slope_over.kappas) <= set(exact.log2_kappa.kappas):
        raise StudyError(
            f"exact.slope_over is {exact.slope_over.first} to {exact.slope_over.last}; allowed: "
            f"within exact.log2_kappa, {exact.log2_kappa.first} to {exact.log2_kappa.last}"
        )
    draws_per_step = {
        "minibatch": sum(exact.minibatch.simulated) * len(exact.distributions),
        "directions": sum(counts.stiff + counts.flat for counts in exact.directions),
    }
    for name, draw_count in draws_per_step.items():
        steps = MAX_STEPS_PER_KAPPA[name] * 2**exact.minibatch.log2_kappa * exact.minibatch.trials
        check_simulated_steps(params, f"exact.{name}", steps * draw_count * SAMPLE_COST)


def _create_grid_search_job(params: Params, optimizer: OptimizerPlanner) -> GridSearchJob:
    linreg = params.linreg
    grids = {name: get_linear_grid(params, optimizer, name) for name in LINEAR_GRID_NAMES}
    kappas, protocol = linreg.log2_kappa.kappas, linreg.protocol
    step_count = sum(protocol.estimate_steps(grid, sum(kappas)) for grid in grids.values())
    subject = f"linreg, with log2_kappa.to = {linreg.log2_kappa.last},"
    check_simulated_steps(params, subject, step_count * len(linreg.distributions))
    if protocol.tuning_trials * max(map(count_grid_points, grids.values())) > 5e6:
        raise StudyError(
            f"linreg.protocol.tuning_trials is {protocol.tuning_trials}; allowed: at most 5e6 "
            "trials times grid points, which all run at once"
        )
    return GridSearchJob(
        optimizer=optimizer.spec,
        seed=params.seed,
        distributions=linreg.distributions,
        kappas=kappas,
        grids=grids,
        protocol=protocol,
    )


def _create_exact_job(params: Params, grid_search: GridSearchJob) -> ExactJob:
    exact, search_grid = params.exact, dict(grid_search.grids["sources"])
    if "xi_share" in search_grid and "kappa" not in grid_search.optimizer.fixed:
        search_grid.setdefault("kappa", [1])
    return ExactJob(
        optimizer=grid_search.optimizer,
        seed=params.seed,
        distributions=exact.distributions,
        kappas=exact.log2_kappa.kappas,
        search_grid=search_grid,
        focus_kappa=2**exact.minibatch.log2_kappa,
        batch_sizes=exact.minibatch.batch_sizes,
        simulated_batch_sizes=exact.minibatch.simulated,
        simulated_trials=exact.minibatch.trials,
        slope_kappas=exact.slope_over.kappas,
        directions=list(dict.fromkeys((d.stiff, d.flat) for d in exact.directions)),
    )
