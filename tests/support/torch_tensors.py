"""What the tests of the PyTorch adapter share."""

import torch


def with_gradients(convolve, *operands):
    operands = [each.detach().requires_grad_() for each in operands]
    y = convolve(*operands)
    return y, *torch.autograd.grad(y, operands, y.detach().cos())


def channels_last(tensor):
    return tensor.contiguous(memory_format=torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d)
