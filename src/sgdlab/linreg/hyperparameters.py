"""Grid points of linear regression, in which Accelerated SGD's hyperparameters scale with κ."""

import math

from sgdlab.optim.grids import Hyperparameters


def resolve_hyperparameters(point: Hyperparameters, kappa: float) -> Hyperparameters:
    """Return the optimizer's hyperparameters for the grid `point`, on the problem with κ = `kappa`.

    `kappa_ratio`, the long-step ratio divided by κ, becomes `kappa`. `xi_share`, which is ξ divided
    by the square root of the long-step ratio, becomes `xi`. The long-step ratio then defaults to κ.
    """
    hyperparameters = dict(point)
    if "kappa_ratio" in hyperparameters:
        hyperparameters["kappa"] = hyperparameters.pop("kappa_ratio") * kappa
    if "xi_share" in hyperparameters:
        hyperparameters = {"kappa": kappa, **hyperparameters}
        max_xi = math.sqrt(hyperparameters["kappa"])
        hyperparameters["xi"] = hyperparameters.pop("xi_share") * max_xi
    return hyperparameters
