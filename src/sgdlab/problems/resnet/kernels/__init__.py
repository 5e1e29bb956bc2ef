"""Compiled layers for the ResNet: numba on a CPU, and Triton on a GPU."""
