"""The pre-activation ResNet."""

from sgdlab.problems.resnet.problem import ResNet

__all__ = ["ResNet"]
