"""The autoencoder's training and evaluation, compiled by numba."""
