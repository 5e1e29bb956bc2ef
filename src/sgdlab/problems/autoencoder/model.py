"""The autoencoder in PyTorch."""

import torch
from torch import nn

from sgdlab.problems.autoencoder.weights import Matrices


def build_autoencoder(matrices: Matrices) -> nn.Sequential:
    """Return the network with the weights `matrices`. All layers but the code have a sigmoid."""
    model = nn.Sequential()
    for layer_number, matrix in enumerate(matrices, 1):
        layer = nn.Linear(len(matrix) - 1, matrix.shape[1])
        layer.load_state_dict(
            {"weight": torch.tensor(matrix[:-1].T), "bias": torch.tensor(matrix[-1])}
        )
        model.append(layer)
        if layer_number != len(matrices) // 2:
            model.append(nn.Sigmoid())
    return model
