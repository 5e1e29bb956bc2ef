"""Checks the names of the curve columns that an entry refers to."""

import re

from sgdlab.core.problem import ProblemMetadata
from sgdlab.core.run_config import RunConfig
from sgdlab.utils.errors import StudyError, format_choices


def resolve_maximized_metrics(key: str, names: list[str], metadata: ProblemMetadata) -> list[str]:
    """Return the metrics of `metadata` that `names`, under `key`, lists as metrics or columns."""
    known_metrics = [metric for metric in metadata.metrics if metric != "loss"]
    metrics_by_column = {f"{split}_{m}": m for split in metadata.sizes for m in known_metrics}
    metrics = [n if n in known_metrics else metrics_by_column.get(n, n) for n in names]
    for metric in metrics:
        if not known_metrics:
            raise StudyError(f"{key} lists {metric}; the problem has no metric but the loss")
        if metric not in known_metrics:
            raise StudyError(f"{key} lists {metric}; {format_choices(metric, known_metrics)}")
    return sorted(set(metrics))


def require_direction(subject: str, column: str, maximize: list[str]) -> None:
    """Refuse `column` as `subject` if its name says higher is better but `maximize` lacks it."""
    metric = column.partition("_")[2]
    if metric not in maximize and re.search(r"_(acc|accuracy|auc|f1|r2)$", column):
        raise StudyError(
            f"{subject} is {column}, but lower must be better unless the entry has "
            f"maximize: [{metric}]"
        )


def require_column(subject: str, column: str, metadata: ProblemMetadata, config: RunConfig) -> None:
    """Refuse `column` as `subject` unless a problem with `metadata` records it under `config`."""
    splits = metadata.sizes
    evaluated_splits = [s for s in splits if s != "train" or config.measure == "after_epoch"]
    columns = ["train_loss", *(f"{s}_{m}" for s in evaluated_splits for m in metadata.metrics)]
    if column.startswith("validation_") and "validation" not in splits:
        raise StudyError(
            f"{subject} is {column}, but its data lacks the split validation; it has: "
            f"{', '.join(splits)}"
        )
    if column not in columns:
        raise StudyError(f"{subject} is {column}; {format_choices(column, dict.fromkeys(columns))}")


def require_tuning_column(
    subject: str, column: str, metadata: ProblemMetadata, config: RunConfig, maximize: list[str]
) -> None:
    """As `require_column` and `require_direction`, and refuse a `column` of the test split."""
    if column.startswith("test_"):
        raise StudyError(f"{subject} is {column}, but nothing may be tuned on the test split")
    require_direction(subject, column, maximize)
    require_column(subject, column, metadata, config)
