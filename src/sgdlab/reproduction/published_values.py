"""The values that the two papers publish. Each is shown only with a run that matches theirs.

"The authors" are Kumar and Varshney, Comparison of Modern Variants of Stochastic Gradient Descent.
"ICLR" is Kidambi, Netrapalli, Jain and Kakade (2018), arXiv:1803.05591.

authors-resnet-curves.csv holds the per-epoch values that Kumar and Varshney stored in their
notebooks (`skymatte/Convex-Optimization` on GitHub, commit 07f2605), under their own names.
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pandas as pd

PublishedValues = dict[str, dict[str, float]]


def _create_rows(**rows: tuple[float, ...]) -> PublishedValues:
    names = ("sgd", "hb", "nag", "asgd", "adam")
    return {key: dict(zip(names, row, strict=False)) for key, row in rows.items()}


ICLR_SLOPE = _create_rows(
    gaussian=(0.8745, 0.8769, 0.9494, 0.5127), discrete=(0.9302, 0.8522, 0.98, 0.548)
)
AUTHORS_SLOPE = _create_rows(gaussian=(0.95978, 0.93446, 0.95946, 0.51848))
NOTEBOOK_SLOPE = _create_rows(gaussian=(0.95978, 0.93446, 1.01867, 0.50709))
# The square root of the squared error per image.
AUTHORS_AUTOENCODER = _create_rows(
    batch1=(3.28540, 3.20536, 3.30243, 3.00185, 3.67435),
    batch8=(4.34133, 4.35470, 4.22998, 3.39756, 3.05110),
)
# Table III's "Adam" at batch 128 is a second run of ASGD, and is left out.
AUTHORS_RESNET = {
    "validation_loss": _create_rows(
        decay128=(0.40805, 0.36592, 0.36007, 0.3509),
        decay8=(0.52085, 0.39928, 0.42158, 0.37443, 0.49724),
    ),
    "test_error": _create_rows(
        decay128=(0.09779, 0.08501, 0.08652, 0.08216),
        decay8=(0.16665, 0.12905, 0.13450, 0.12043, 0.15937),
    ),
}


def load_authors_curves() -> "pd.DataFrame":
    """Return the authors' ResNet curves, with the `optimizer` that ran and its name `stored_as`."""
    import pandas as pd  # deferred: the planner imports this module for its constants

    curves = pd.read_csv(Path(__file__).with_name("authors-resnet-curves.csv"))
    is_misnamed = (curves.optimizer == "adam") & (curves.variant != "decay8")
    return curves.assign(
        stored_as=curves.optimizer, optimizer=curves.optimizer.mask(is_misnamed, "asgd")
    )
