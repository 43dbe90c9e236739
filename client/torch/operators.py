"""The operators `convserve::forward`, `dgrad` and `wgrad`, and their derivatives, which are made of the same three."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad

from convserve.client.api import clients_by_key
from convserve.client.torch.batching import convolve_batched
from convserve.client.torch.kernels import Settings, compute, fake

_SCHEMA = (
    "(Tensor a, Tensor b, Tensor? bias, SymInt[] size, SymInt[] stride, SymInt[] padding, SymInt[] dilation, "
    "SymInt groups, bool channels_last, str? precision, str? client_key) -> Tensor"
)
_PLAIN_TYPES = (Tensor, torch.nn.Parameter)

_library = torch.library.Library("convserve", "DEF")


def convolve(op: str, a: Tensor, b: Tensor, bias: Tensor | None, size: Sequence[int], settings: Settings) -> Tensor:
    """Calls an operator. Where it can, it skips PyTorch's dispatcher, which takes longer than a small convolution."""
    if torch.compiler.is_compiling() or not _is_plain_call(a, b, bias):
        result: Tensor = _OPERATORS[op](a, b, bias, size, *settings)
        return result
    return _call_directly(op, a, b, bias, size, settings)


def _call_directly(
    op: str, a: Tensor, b: Tensor, bias: Tensor | None, size: Sequence[int], settings: Settings
) -> Tensor:
    needs_gradient = a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    # torch.jit.trace can record a function, but not an operator with symbolic sizes.
    if (needs_gradient and torch.is_grad_enabled()) or forward_ad._current_level >= 0 or torch._C._is_tracing():
        return _record(a, b, bias, op, size, settings, compute)
    return compute(op, a, b, bias, size, settings)


def _is_plain_call(a: Tensor, b: Tensor, bias: Tensor | None) -> bool:
    """Whether the operands are ordinary tensors with data, and no transform or mode is watching."""
    if (
        torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.overrides.has_torch_function_variadic(a, b, bias)
    ):
        return False
    try:
        for each in (a, b) if bias is None else (a, b, bias):
            if type(each) not in _PLAIN_TYPES or each.is_meta or each.is_neg() or not each.data_ptr():
                return False
    except RuntimeError:  # A tensor that a transform has wrapped has no storage.
        return False
    return True


class Convolution(torch.autograd.Function):
    """Records an operator for autograd. `run` computes its result."""

    @staticmethod
    def forward(
        ctx: Any,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        op: str,
        size: Sequence[int],
        settings: Settings,
        run: Callable[..., Tensor],
    ) -> Tensor:
        ctx.save_for_backward(a, b)
        ctx.save_for_forward(a, b)
        ctx.set_materialize_grads(False)
        # Holding the client keeps its key valid until the backward pass.
        ctx.call = op, size, settings, settings.client_key and clients_by_key.get(settings.client_key)
        return run(op, a, b, bias, size, settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        da = db = dbias = None
        if grad is not None:
            (a, b), (op, _, settings, _), needed = ctx.saved_tensors, ctx.call, ctx.needs_input_grad
            if op == "forward":
                for_a, for_b = ("dgrad", grad, b), ("wgrad", grad, a)
            elif op == "dgrad":
                for_a, for_b = ("forward", grad, b), ("wgrad", a, grad)
            else:
                for_a, for_b = ("forward", b, grad), ("dgrad", a, grad)
            if needed[0]:
                da = convolve(*for_a, None, a.shape[2:], settings)
            if needed[1]:
                db = convolve(*for_b, None, b.shape[2:], settings)
            if needed[2]:
                dbias = grad.sum((0, *range(2, grad.ndim)))
        return da, db, dbias, None, None, None, None

    @staticmethod
    def jvp(ctx: Any, da: Tensor | None, db: Tensor | None, dbias: Tensor | None, *unused: None) -> Tensor:
        op, size, settings, _ = ctx.call
        # PyTorch turns forward mode off here, which would lose the tangents of an enclosing jvp.
        with forward_ad._set_fwd_grad_enabled(True):
            a, b = (forward_ad.unpack_dual(each, level=0).primal for each in ctx.saved_tensors)
            if db is None:
                return convolve(op, torch.zeros_like(a) if da is None else da, b, dbias, size, settings)
            tangent = convolve(op, a, db, dbias, size, settings)
            return tangent if da is None else tangent + convolve(op, da, b, None, size, settings)


# `Function.apply` would hand the call to torch.func, which has dealt with it already when an operator's kernel runs.
_record: Callable[..., Tensor] = super(torch.autograd.Function, Convolution).apply


def _autograd_kernel(op: str, a: Tensor, b: Tensor, bias: Tensor | None, size: Sequence[int], *rest: Any) -> Tensor:
    """Records one level of differentiation, as the kernels of PyTorch's own operators do.

    One made by `torch.library.register_autograd` fails under `torch.func.grad`, and silently drops tangents.
    """
    if _is_plain_call(a, b, bias):
        return _call_directly(op, a, b, bias, size, Settings(*rest))
    backward_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def run(*unused: Any) -> Any:
        # A function's `forward` runs with both modes off, but the enclosing levels need them.
        with (
            torch.set_grad_enabled(backward_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return _OPERATORS[op](a, b, bias, size, *rest)

    with enable_single_level_autograd_function():
        return _record(a, b, bias, op, size, Settings(*rest), run)


def _register(op: str) -> Any:
    def kernel(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda a, b, bias, size, *rest: function(op, a, b, bias, size, Settings(*rest))

    def vmap_rule(info: Any, axes: Sequence[int | None], *arguments: Any) -> tuple[Tensor, int]:
        a, b, bias, size, *rest = arguments
        return convolve_batched(convolve, info.batch_size, axes, op, a, b, bias, size, Settings(*rest)), 0

    _library.define(op + _SCHEMA, tags=[torch.Tag.pt2_compliant_tag])
    _library.impl(op, kernel(compute), "CompositeExplicitAutograd")
    _library.impl(op, partial(_autograd_kernel, op), "Autograd")
    torch.library.register_fake(f"convserve::{op}", kernel(fake), lib=_library)
    torch.library.register_vmap(f"convserve::{op}", vmap_rule, lib=_library)
    return getattr(torch.ops.convserve, op).default


_OPERATORS = {op: _register(op) for op in ("forward", "dgrad", "wgrad")}
