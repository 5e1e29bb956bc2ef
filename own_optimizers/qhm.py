"""Quasi-hyperbolic momentum (Ma and Yarats, 2019), as an example to copy."""

from sgdlab import Coefficients, LinearOptimizer


class QHM(LinearOptimizer):
    """Steps along a weighted mean of the gradient and its moving average:

    s ← m·s + (1 − m)·g
    w ← w − δ·((1 − ν)·g + ν·s)
    """

    @staticmethod
    def coefficients(lr: float, momentum: float = 0.999, nu: float = 0.7) -> Coefficients:
        """Return the coefficients for the learning rate `lr` (δ), `momentum` (m) and `nu` (ν)."""
        if not (lr >= 0 and 0 <= momentum < 1 and 0 <= nu <= 1):
            raise ValueError("QHM needs lr >= 0, 0 <= momentum < 1 and 0 <= nu <= 1")
        return Coefficients(
            decay=momentum, gain=1 - momentum, direct=lr * (1 - nu), through=lr * nu
        )
