"""The deep autoencoder."""

from sgdlab.problems.autoencoder.problem import Autoencoder

__all__ = ["Autoencoder"]
