"""The convolutions of `torch.nn.functional`, with `client=` to say where they run."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convserve.client.api import Client
from convserve.client.torch.operators import convolve
from convserve.client.torch.plan import get_plan
from convserve.core.errors import InvalidArgumentError

_Ints = int | Sequence[int]


class _Convolution:
    """`torch.nn.functional.conv1d`, `conv2d` or `conv3d`, with `client=` to say where it runs."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: _Ints = 1,
        padding: _Ints | str = 0,
        dilation: _Ints = 1,
        groups: int = 1,
        *,
        client: Client | None = None,
        precision: str | None = None,
    ) -> Tensor:
        if _is_exporting_onnx():
            return _native(f"conv{self._rank}d", input, weight, bias, stride, padding, dilation, groups)
        geometry = stride, padding, dilation, groups
        return _run(self._rank, input, weight, bias, geometry, client, precision)


class _TransposedConvolution:
    """`torch.nn.functional.conv_transpose1d`, `2d` or `3d`, with `client=` to say where it runs."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def __call__(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: _Ints = 1,
        padding: _Ints = 0,
        output_padding: _Ints = 0,
        groups: int = 1,
        dilation: _Ints = 1,
        *,
        client: Client | None = None,
        precision: str | None = None,
    ) -> Tensor:
        if _is_exporting_onnx():
            name = f"conv_transpose{self._rank}d"
            return _native(name, input, weight, bias, stride, padding, output_padding, groups, dilation)
        geometry = stride, padding, dilation, groups, output_padding
        return _run(self._rank, input, weight, bias, geometry, client, precision)


conv1d, conv2d, conv3d = map(_Convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_TransposedConvolution, (1, 2, 3))


def _is_exporting_onnx() -> bool:
    """An ONNX model, such as the one that `load` makes, can hold only PyTorch's own convolutions."""
    return torch.compiler.is_compiling() and torch.onnx.is_in_onnx_export()


def _native(name: str, *arguments: Any) -> Tensor:
    result: Tensor = getattr(torch.nn.functional, name)(*arguments)
    return result


def _run(
    rank: int,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    geometry: tuple[Any, ...],
    client: Client | None,
    precision: str | None,
) -> Tensor:
    if not (isinstance(x, Tensor) and isinstance(w, Tensor) and (bias is None or isinstance(bias, Tensor))):
        for name, operand in (("input", x), ("weight", w), ("bias", bias)):
            if not isinstance(operand, Tensor):
                raise InvalidArgumentError(f"{name} is {type(operand).__name__}; give a torch.Tensor")
    key = None if client is None else client._key
    op, size, settings, extra_rows = get_plan(rank, x.shape, x.stride(), w.shape, w.stride(), precision, key, *geometry)
    device, device_type = x.device, "cuda" if x.is_cuda else "cpu"
    if w.device != device or (bias is not None and bias.device != device):
        w, bias = w.to(device), None if bias is None else bias.to(device)
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x, w, bias = _autocast(x, dtype), _autocast(w, dtype), None if bias is None else _autocast(bias, dtype)
    if op == "dgrad":
        # dgrad conjugates its filter, and a transposed convolution does not.
        w = w.conj()
        if extra_rows:
            x = torch.nn.functional.pad(x, extra_rows)
    if x.ndim == rank + 1:
        return convolve(op, x.unsqueeze(0), w, bias, size, settings).squeeze(0)
    return convolve(op, x, w, bias, size, settings)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    is_eligible = tensor.dtype not in (dtype, torch.float64) and tensor.is_floating_point()
    return tensor.to(dtype=dtype) if is_eligible else tensor
