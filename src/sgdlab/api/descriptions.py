"""Describes a planned comparison for its tables and figures."""

from collections.abc import Mapping

from sgdlab.api.columns import require_column, require_direction
from sgdlab.api.optimizers import get_style_fields
from sgdlab.api.planning import ProblemPlanner
from sgdlab.core.presentation import Presentation
from sgdlab.core.problem import Problem
from sgdlab.core.run_config import RunConfig
from sgdlab.core.schedules import PlateauSchedule, ShapedSchedule
from sgdlab.core.trainer_config import TrainingOptions
from sgdlab.data.sources import FOLDER_SOURCE
from sgdlab.results.metadata import ComparisonMetadata, VariantMetadata
from sgdlab.utils.classes import find_class_files
from sgdlab.utils.code_digests import compute_code_digest
from sgdlab.utils.digests import compute_digest

_OPTIONS_WITHOUT_EFFECT = {"threads", "keep_weights"}


def describe_comparison(
    planner: ProblemPlanner, replay_configs: Mapping[str, RunConfig] | None = None
) -> ComparisonMetadata:
    """Return the metadata of `planner`'s comparison, or of the variants in `replay_configs`."""
    problem, entry, spec = planner.problem, planner.entry, planner.spec
    variants = {
        name: describe_variant(
            config,
            batch_size=config.batch_size,
            epochs=problem.get_epochs(name),
            averaged_epochs=problem.get_epochs(name, "averaged_epochs"),
            untuned=[
                optimizer.name
                for optimizer in planner.optimizers.values()
                if optimizer.uses_starting_point(name, entry.variants[name]) and not replay_configs
            ],
        )
        for name, config in (replay_configs or planner.create_variant_configs()).items()
    }
    has_figures = not replay_configs and problem.problem_class.figures is not Problem.figures
    figure_files = find_class_files(spec.path, include_presentation=True) if has_figures else ()
    return ComparisonMetadata(
        name=problem.name,
        profile=planner.options.profile,
        **get_style_fields(planner.optimizers),
        seeds=entry.seeds,
        variants=variants,
        presentation=_complete_presentation(planner),
        score=planner.score,
        maximize=planner.maximize,
        data_source=spec.args.get("source", "") if problem.is_built_in else "",
        target=entry.target,
        margins=planner.options.margins,
        margin=entry.margin,
        has_averaged_epochs=entry.averaged_epochs is not None,
        figures_problem=spec if has_figures else None,
        figures_code_digest=compute_code_digest(figure_files, numerical_only=False),
    )


def describe_variant(
    options: TrainingOptions,
    *,
    batch_size: int,
    epochs: int,
    averaged_epochs: int,
    untuned: list[str],
) -> VariantMetadata:
    """Return the metadata of a variant with the training `options` and the given sizes.

    `untuned` lists the optimizers that run at the variant's `start`.
    """
    # Without defaults, so that a release that adds an option changes no digest.
    names = TrainingOptions.model_fields.keys() - _OPTIONS_WITHOUT_EFFECT
    values = options.model_dump(mode="json", include=names, exclude_defaults=True)
    return VariantMetadata(
        batch_size=batch_size,
        epochs=epochs,
        averaged_epochs=averaged_epochs,
        untuned=untuned,
        schedule=_get_schedule_kind(options.schedule),
        schedule_text=_describe_schedule(options.schedule),
        anneals=_anneals_to_zero(options.schedule),
        training_digest=compute_digest(values),
    )


def _complete_presentation(planner: ProblemPlanner) -> Presentation:
    """Return the problem's presentation with its empty fields filled and its columns checked."""
    problem, metadata = planner.problem, planner.metadata
    presentation = problem.instance.presentation()
    configs = list(planner.create_variant_configs().values())
    headline = planner.entry.headline or presentation.headline or planner.score
    require_direction(problem.get_key("headline"), headline, planner.maximize)
    default_columns = ["train_loss", headline, "test_" + headline.partition("_")[2]]
    default_columns += [f"test_{metric}" for metric in metadata.metrics if metric != "loss"]
    default_columns += ["lr"] * any(isinstance(c.schedule, PlateauSchedule) for c in configs)
    curves = dict(presentation.curves)
    for column in [*(() if curves else default_columns), planner.score, headline]:
        curves.setdefault(column, column.replace("_", " "))
    for config in configs:
        require_column(problem.get_key("headline"), headline, metadata, config)
        for column in curves.keys() - {"lr"}:
            subject = f"a curve in the presentation of {problem.key}"
            require_column(subject, column, metadata, config)
    images = planner.options.images if planner.spec.args.get("source") == FOLDER_SOURCE else None
    precision = " and ".join(dict.fromkeys(config.precision for config in configs))
    size_text = f"{planner.parameter_count:,} weights" if planner.parameter_count else ""
    fields = {
        "title": presentation.title or problem.name,
        "data": presentation.data or (images.name if images else problem.name),
        "model": presentation.model.replace("{precision}", precision) or size_text,
        "curves": curves,
        "headline": headline,
    }
    return presentation.model_copy(update=fields)


def _get_schedule_kind(schedule: PlateauSchedule | ShapedSchedule | None) -> str:
    if isinstance(schedule, PlateauSchedule):
        return "decay" if schedule.divide_by else "ladder"
    return schedule.shape if schedule else "constant"


def _describe_schedule(schedule: PlateauSchedule | ShapedSchedule | None) -> str:
    if isinstance(schedule, PlateauSchedule):
        subject = "the step size" if schedule.divide_by else "momentum, and then the step size,"
        return f"{subject} is cut when the {schedule.watch.replace('_', ' ')} stalls"
    if not schedule or schedule.shape == "constant":
        decay = "stays constant"
    else:
        decay = (
            "anneals to zero" if _anneals_to_zero(schedule) else f"falls to {schedule.final:.0%}"
        )
    return f"the step size {'warms up and ' * bool(schedule and schedule.warmup)}{decay}"


def _anneals_to_zero(schedule: PlateauSchedule | ShapedSchedule | None) -> bool:
    return isinstance(schedule, ShapedSchedule) and schedule.get_factor(999_999, 1_000_000) < 1e-3
