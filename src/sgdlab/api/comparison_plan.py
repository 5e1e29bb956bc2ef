"""Assembles the jobs and the metadata of one comparison."""

from sgdlab.api.descriptions import describe_comparison
from sgdlab.api.experiment import ExperimentPlan
from sgdlab.api.planning import ProblemPlanner


def plan_comparison(planner: ProblemPlanner) -> ExperimentPlan:
    """Return the jobs that compare `planner`'s optimizers on its problem."""
    return ExperimentPlan(
        name=planner.problem.name,
        data_jobs={"study": planner.create_data_job()},
        jobs={name: planner.create_problem_job(o) for name, o in planner.optimizers.items()},
        metadata=describe_comparison(planner),
    )
