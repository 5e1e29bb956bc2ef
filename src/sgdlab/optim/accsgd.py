"""Accelerated SGD."""

from torch.optim.optimizer import ParamsT

from sgdlab.optim.coefficients import (
    DEFAULT_KAPPA,
    DEFAULT_SMALL_CONST,
    DEFAULT_XI,
    accelerated_sgd,
)
from sgdlab.optim.linear import LinearOptimizer


class AccSGD(LinearOptimizer):
    """Accelerated SGD (Kidambi, Netrapalli, Jain and Kakade, 2018; arXiv:1803.05591).

    `torch.optim.ASGD` is *Averaged* SGD, an unrelated optimizer.

    With β = c²ξ/κ, ζ = c/(c + β), and w̄ starting at w:

        w̄ ← (1 − β)·w̄ + β·(w − (κδ/c)·g)
        w ← ζ·(w − δ·g) + (1 − ζ)·w̄

    Args:
        params: the parameters or parameter groups to optimize.
        lr: the short step δ.
        kappa: the ratio κ ≥ 1 of the long step to the short one.
        xi: the statistical advantage, 0 < ξ ≤ √κ.
        small_const: the constant c, 0 < c ≤ 1.
        weight_decay, maximize, foreach: see `LinearOptimizer`.
    """

    coefficients = staticmethod(accelerated_sgd)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        kappa: float = DEFAULT_KAPPA,
        xi: float = DEFAULT_XI,
        small_const: float = DEFAULT_SMALL_CONST,
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            kappa=kappa,
            xi=xi,
            small_const=small_const,
            weight_decay=weight_decay,
            maximize=maximize,
            foreach=foreach,
        )
