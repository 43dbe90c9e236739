"""PyTorch on a server: `torch.nn.functional`'s convolutions, with autograd served by dgrad and wgrad, and modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from convserve.client.api import Client
from convserve.client.local_server import default_client
from convserve.client.torch.remote_module import load, to_tensor
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import parse_ints

__all__ = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "load"]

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
        _require_tensors(input=input, weight=weight, bias=bias)
        keywords = _keywords(self._rank, weight, stride, padding, dilation, groups, precision)
        if str(padding).lower() == "same" and max(keywords["stride"]) > 1:
            raise InvalidArgumentError(
                f"padding is 'same' and stride is {stride}; as in PyTorch, 'same' needs stride 1"
            )
        output: Tensor = _Forward.apply(input, weight, bias, client or default_client(), keywords)  # type: ignore[no-untyped-call]
        return output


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
        _require_tensors(input=input, weight=weight, bias=bias)
        padding = _per_axis("padding", padding, self._rank)
        keywords = _keywords(self._rank, weight, stride, padding, dilation, groups, precision)
        extra = _per_axis("output_padding", output_padding, self._rank)
        output: Tensor = _Transposed.apply(input, weight, bias, client or default_client(), keywords, extra)  # type: ignore[no-untyped-call]
        return output


conv1d, conv2d, conv3d = map(_Convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_TransposedConvolution, (1, 2, 3))


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, client: Client, keywords: dict[str, Any]
    ) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.client, ctx.keywords = client, keywords
        return to_tensor(client.forward(x.cpu(), w.cpu(), _on_host(bias), **_with_precision(keywords, x, w)), x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        x, w = ctx.saved_tensors
        wrt = [name for name, needed in zip(("x", "w", "bias"), ctx.needs_input_grad, strict=False) if needed]
        gradients = ctx.client.backward(dy.cpu(), x.cpu(), w.cpu(), wrt=wrt, **_with_precision(ctx.keywords, dy, x, w))
        return (*(None if gradient is None else to_tensor(gradient, x) for gradient in gradients), None, None)


class _Transposed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        client: Client,
        keywords: dict[str, Any],
        extra: Shape,
    ) -> Tensor:
        ctx.save_for_backward(x, w)
        ctx.client, ctx.keywords, ctx.extra = client, keywords, extra
        keywords = _with_precision(keywords, x, w)
        return to_tensor(client.conv_transpose(x.cpu(), w.cpu(), _on_host(bias), output_padding=extra, **keywords), x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _refuse_second_derivatives()
        x, w = ctx.saved_tensors
        keywords, rank = _with_precision(ctx.keywords, grad, x, w), len(ctx.extra)
        # An output padding of a whole stride or more gives the forward convolution's result rows that x lacks.
        extra_rows = [extra // stride for extra, stride in zip(ctx.extra, keywords["stride"], strict=True)]
        dx = dw = db = None
        if ctx.needs_input_grad[0]:
            dx = to_tensor(ctx.client.forward(grad.cpu(), w.cpu().conj(), **keywords), x)
            dx = dx[tuple(map(slice, x.shape))]
        if ctx.needs_input_grad[1]:
            rows = torch.nn.functional.pad(x.cpu(), [side for count in reversed(extra_rows) for side in (0, count)])
            dw = to_tensor(ctx.client.wgrad(rows, grad.cpu(), w.shape, **keywords), x).conj_physical()
        if ctx.needs_input_grad[2]:
            db = grad.sum([axis for axis in range(grad.ndim) if axis != grad.ndim - rank - 1])
        return dx, dw, db, None, None, None


def _refuse_second_derivatives() -> None:
    # PyTorch's once_differentiable would give zeros instead of an error whenever dy itself needs no gradient.
    if torch.is_grad_enabled():
        raise InvalidArgumentError("create_graph is True, but a remote convolution has no second derivatives")


def _require_tensors(**operands: Any) -> None:
    for name, operand in operands.items():
        if not isinstance(operand, Tensor) and not (name == "bias" and operand is None):
            raise InvalidArgumentError(f"{name} is {type(operand).__name__}; give a torch.Tensor")


def _keywords(
    rank: int, weight: Tensor, stride: _Ints, padding: _Ints | str, dilation: _Ints, groups: int, precision: str | None
) -> dict[str, Any]:
    if weight.ndim != rank + 2:
        raise InvalidArgumentError(
            f"weight has shape {tuple(weight.shape)}; a {rank}-D convolution takes {rank + 2} axes"
        )
    return {
        "stride": _per_axis("stride", stride, rank),
        "padding": padding if isinstance(padding, str) else _per_axis("padding", padding, rank),
        "dilation": dilation,
        "groups": groups,
        "precision": precision,
        "deterministic": torch.are_deterministic_algorithms_enabled() or torch.backends.cudnn.deterministic,
    }


def _with_precision(keywords: dict[str, Any], *operands: Tensor) -> dict[str, Any]:
    """With no precision given, NaNs and infinities must end up where PyTorch's sums of products put them."""
    if keywords["precision"] is None and not all(operand.isfinite().all() for operand in operands):
        return keywords | {"precision": "direct"}
    return keywords


def _per_axis(name: str, given: _Ints, rank: int) -> tuple[int, ...]:
    values = parse_ints(name, given)
    if len(values) not in (1, rank):
        raise InvalidArgumentError(f"{name} is {given}; give one value, or {rank}: one per spatial axis")
    return values * (rank // len(values))


def _on_host(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.cpu()
