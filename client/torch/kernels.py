"""Computes an operator's result with a client, or only its shape for PyTorch's tracers.

The operands `a` and `b` are x and w for "forward", dy and w for "dgrad", and dy and x for "wgrad". All have a batch
axis. `size` is the spatial size of the result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from convserve.client.api import Client, clients_by_key
from convserve.client.calls.channels_last import to_first, to_last
from convserve.client.local_server import default_client
from convserve.core.dtypes import Array, DType
from convserve.core.errors import InvalidArgumentError

# Up to this many taps, FFT gains too little to be worth a wait for the GPU.
_MAX_UNCHECKED_TAPS = 64
# By the number of axes.
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Settings(NamedTuple):
    """What a convolution shares with its derivatives. These are the last arguments of each operator."""

    stride: Sequence[int]
    # All starts, then all ends.
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int
    # The result's memory format. The operands' strides cannot decide it, because a compiler may change them.
    channels_last: bool
    precision: str | None
    client_key: str | None


def compute(op: str, a: Tensor, b: Tensor, bias: Tensor | None, size: Sequence[int], settings: Settings) -> Tensor:
    if not is_taken_by_sdk(a):
        return compute(op, a.cpu(), b.cpu(), None if bias is None else bias.cpu(), size, settings).to(a.device)
    stride, padding, dilation, groups, channels_last, precision, client_key = settings
    client = default_client(a) if client_key is None else _find_client(client_key)
    keywords: dict[str, Any] = {
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        # With no layout, the SDK would follow the first operand's strides.
        "layout": "channels_last" if channels_last else "channels_first",
        "precision": _default_precision(op, a, b, size) if precision is None else precision,
        "deterministic": torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic,
    }
    shape = () if op == "forward" else _result_shape(op, a, b, size, groups)
    if channels_last:
        order = to_last(a.ndim)
        a, shape = a.permute(*order), shape and (shape[0], *size, shape[1])
        if op != "wgrad" and b.is_contiguous() and not b.is_contiguous(memory_format=_CHANNELS_LAST[a.ndim]):
            keywords["filter_layout"] = "channels_first"
        else:
            b = b.permute(*order)
    if op == "forward":
        result = to_tensor(client.forward(a, b, bias, **keywords), a)
    elif op == "dgrad":
        result = to_tensor(client.dgrad(a, b, shape, bias, **keywords), a)
    else:
        result = to_tensor(client.wgrad(a, b, shape, **keywords), a)
    if not channels_last:
        return result.contiguous()
    # Autograd forbids changing a function's result in place if it is a view, which a detached tensor is not.
    return result.contiguous().permute(*to_first(a.ndim)).detach()


def fake(op: str, a: Tensor, b: Tensor, bias: Tensor | None, size: Sequence[int], settings: Settings) -> Tensor:
    return torch.empty(
        _result_shape(op, a, b, size, settings.groups),
        dtype=torch.int32 if a.dtype == torch.int8 else a.dtype,
        device=a.device,
        memory_format=_CHANNELS_LAST[a.ndim] if settings.channels_last else torch.contiguous_format,
    )


def is_taken_by_sdk(tensor: Tensor) -> bool:
    """Others go through the CPU. A tensor on an AMD GPU claims to be on CUDA too."""
    return tensor.is_cpu or (tensor.is_cuda and not torch.version.hip)


def to_tensor(result: Array | Tensor, like: Tensor) -> Tensor:
    """A result of the SDK as a tensor. The SDK returns one already for operands on a GPU."""
    if isinstance(result, Tensor):
        return result
    if result.dtype == DType.BFLOAT16.numpy:
        return torch.from_numpy(result.view("i2")).view(torch.bfloat16).to(like.device)
    return torch.from_numpy(result).to(like.device)


def _result_shape(op: str, a: Tensor, b: Tensor, size: Sequence[int], groups: int) -> tuple[int, ...]:
    if op == "forward":
        return a.shape[0], b.shape[0], *size
    if op == "dgrad":
        return a.shape[0], b.shape[1] * groups, *size
    return a.shape[1], b.shape[1] // groups, *size


def _find_client(key: str) -> Client:
    try:
        return clients_by_key[key]
    except KeyError:
        raise InvalidArgumentError(
            f"{key} no longer exists; keep a reference to a client while a compiled or exported graph uses it"
        ) from None


def _default_precision(op: str, a: Tensor, b: Tensor, size: Sequence[int]) -> str | None:
    """NaNs and infinities must end up where PyTorch's sums of products put them."""
    if a.is_cuda:
        taps = math.prod(size if op == "wgrad" else b.shape[2:])
        if taps <= _MAX_UNCHECKED_TAPS:
            return "direct"
        # A capture cannot look, and must use the algorithm that its warm-up has tuned.
        if torch.cuda.is_current_stream_capturing():
            return None
    return None if a.isfinite().all() & b.isfinite().all() else "direct"
