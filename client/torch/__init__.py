"""PyTorch's convolutions, computed by convserve: as functions, inside a model, or with a whole module as a program."""

from convserve.client.torch.conversion import convert
from convserve.client.torch.functional import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from convserve.client.torch.remote_module import load

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "convert", "load"]
