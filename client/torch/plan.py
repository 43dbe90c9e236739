"""Turns the arguments of PyTorch's convolutions into an operator's. `torch.compile` traces this code."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from convserve.client.api import output_shape
from convserve.client.calls.arrays import is_channels_last
from convserve.client.torch.kernels import Settings
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import Precision, parse_choice, parse_int, parse_ints


class Plan(NamedTuple):
    op: str
    size: Shape
    settings: Settings
    # The zeros to append to the input, as `torch.nn.functional.pad` takes them. Mostly empty.
    extra_rows: Shape = ()


def get_plan(*arguments: Any) -> Plan:
    """Takes the arguments of `_plan`. Calls repeat, and planning one takes longer than a small convolution does."""
    if torch.compiler.is_compiling():
        return _plan(*arguments)
    try:
        return _cached_plan(*arguments)
    except TypeError:  # Lists, arrays and symbolic sizes cannot be hashed.
        hashable = [tuple(each) if isinstance(each, list) else each for each in arguments]
    try:
        return _cached_plan(*hashable)
    except TypeError:
        return _plan(*arguments)


def _plan(
    rank: int,
    x_shape: Shape,
    x_strides: Shape,
    w_shape: Shape,
    w_strides: Shape,
    precision: str | None,
    client_key: str | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
    *output_padding: Any,
) -> Plan:
    """Only a transposed convolution gives `output_padding`."""
    if len(w_shape) != rank + 2:
        raise InvalidArgumentError(f"weight has shape {tuple(w_shape)}; a {rank}-D convolution takes {rank + 2} axes")
    strides = _per_axis("stride", stride, rank)
    dilation = _per_axis("dilation", 1 if dilation is None else dilation, rank)
    groups = parse_int("groups", 1 if groups is None else groups)
    extra = _per_axis("output_padding", output_padding[0], rank) if output_padding else ()
    padding = padding.lower() if isinstance(padding, str) and not extra else _per_axis("padding", padding, rank)
    if padding == "same" and max(strides) > 1:
        raise InvalidArgumentError(f"padding is 'same' and stride is {stride}; as in PyTorch, 'same' needs stride 1")
    # The SDK's checks cannot be traced. A traced call meets them when it runs.
    if not torch.compiler.is_compiling() and all(isinstance(each, int) for each in (*x_shape, *w_shape)):
        keywords: dict[str, Any] = {"stride": strides, "padding": padding, "dilation": dilation, "groups": groups}
        output_shape(x_shape, w_shape, transposed=bool(extra), output_padding=extra or 0, **keywords)
        if precision is not None:
            parse_choice("precision", precision, Precision)

    in_size, reach = x_shape[-rank:], [dilation[axis] * (w_shape[2 + axis] - 1) for axis in range(rank)]
    sides = _padding_by_rule(padding, in_size, reach, strides) if isinstance(padding, str) else padding * 2
    if len(x_shape) == rank + 1:
        x_shape, x_strides = (1, *x_shape), (0, *x_strides)
    channels_last = False
    if rank > 1 and (is_channels_last(x_shape, x_strides) or is_channels_last(w_shape, w_strides)):
        channels_last = True
    settings = Settings(strides, sides, dilation, groups, channels_last, precision, client_key)
    growth = [sides[axis] + sides[rank + axis] - reach[axis] - 1 for axis in range(rank)]
    if not extra:
        size = [(in_size[axis] + growth[axis]) // strides[axis] + 1 for axis in range(rank)]
        return Plan("forward", tuple(size), settings)
    size = [(in_size[axis] - 1) * strides[axis] - growth[axis] + extra[axis] for axis in range(rank)]
    # An output padding of a whole stride or more gives the forward convolution's result rows that the input lacks.
    rows = [side for axis in reversed(range(rank)) for side in (0, extra[axis] // strides[axis])]
    return Plan("dgrad", tuple(size), settings, tuple(rows) if any(rows) else ())


_cached_plan = lru_cache(maxsize=1024, typed=True)(_plan)


def _per_axis(name: str, given: Any, rank: int) -> Shape:
    values = parse_ints(name, given)
    if len(values) not in (1, rank):
        raise InvalidArgumentError(f"{name} is {given}; give one value, or {rank}: one per spatial axis")
    return values * (rank // len(values))


def _padding_by_rule(rule: str, in_size: Shape, reach: Sequence[int], strides: Shape) -> Shape:
    """All starts, then all ends. The SDK's rules "full" and "same_lower" are accepted besides PyTorch's."""
    if rule == "valid":
        return (0,) * (2 * len(reach))
    if rule == "full":
        return (*reach, *reach)
    if rule == "same_lower":
        reach = [max(reach[axis] - (in_size[axis] - 1) % strides[axis], 0) for axis in range(len(reach))]
    elif rule != "same":
        raise InvalidArgumentError(f"padding is {rule!r}; use 'same', 'valid' or integers")
    less, more = [each // 2 for each in reach], [each - each // 2 for each in reach]
    return (*less, *more) if rule == "same" else (*more, *less)
