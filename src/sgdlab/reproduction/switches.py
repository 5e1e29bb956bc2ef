"""An ablation from the autoencoder's replay to its fair study, one change at a time."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sgdlab.report.export import Table
from sgdlab.reproduction.claims import CLAIMS
from sgdlab.results.problem import ProblemResults

NETWORK = "autoencoder"


class Switch(NamedTuple):
    """One step of the ablation: its `title`, and the `overrides` that it adds."""

    title: str
    overrides: tuple[str, ...] = ()  # as `-S` takes them


def _create_removals(*keys: str) -> tuple[str, ...]:
    """Return the overrides that remove `keys` from the replay, so the study's values apply."""
    return tuple(f"~replay.{NETWORK}.{key}" for key in keys)


# The overrides are cumulative. The last step, TUNED, adds tuning and is the fair study itself.
SWITCHES = [
    Switch("the replay"),
    Switch("measured after the epoch", _create_removals("measure")),
    # Where the batch size divides the image count, as at full scale, `last_batch` has no effect.
    Switch("random images", _create_removals("subset", "last_batch")),
    Switch("shuffled", _create_removals("shuffle")),
    Switch("sparse initial weights", _create_removals("initial")),
    Switch("annealed", (f"+replay.{NETWORK}.schedule={{shape: linear, warmup: 0.05}}",)),
]
TUNED = "tuned: the fair study"


def build_switch_tables(studies: dict[str, ProblemResults]) -> list[Table]:
    """Return the tables of verdicts and losses. `studies` has the results after each switch."""
    replay, verdict_rows, loss_rows = next(iter(studies.values())), [], []
    claims = [claim for claim in CLAIMS if claim.experiment == NETWORK]
    for title, results in studies.items():
        verdicts = {
            claim.number: claim.test.evaluate_variant(results, name).verdict
            for claim in claims
            for name, variant in replay.metadata.variants.items()
            if variant.batch_size == claim.test.batch_size
        }
        verdict_rows.append({"switch": title, **verdicts})
        for variant in replay.metadata.variants:
            optimizers = replay.list_optimizers(variant)
            losses = {name: _compute_root_loss(results, variant, name) for name in optimizers}
            loss_rows.append({"switch": title, "variant": variant, **losses})
    note, scale = "Each switch keeps those above it.", replay.scale_text
    statements = "; ".join(f"{claim.number}: {claim.statement}" for claim in claims)
    units = "The square root of the final training loss, as in Table II: the mean over seeds."
    loss_frame = pd.DataFrame(loss_rows).sort_values("variant", kind="stable")
    return [
        Table("verdicts", "Verdicts", f"{note} {statements}.", scale, pd.DataFrame(verdict_rows)),
        Table("losses", "Losses", f"{note} {units}", scale, loss_frame, replay.metadata.labels),
    ]


def _compute_root_loss(results: ProblemResults, variant: str, optimizer: str) -> float | str:
    """Return the mean over seeds of the final training loss's square root, or a placeholder."""
    losses = results.get_final_values(variant, optimizer, "train_loss")
    return float(np.sqrt(losses).mean()) if losses else results.get_placeholder(variant, optimizer)
