"""The operators' rule for `torch.vmap`: its axis is folded into an axis of one larger convolution."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from convserve.client.torch.kernels import Settings

# For each operator, the axis of a, of b and of the result that is divided among the groups.
_GROUPED_AXES = {"forward": (1, 0, 1), "dgrad": (1, 0, 1), "wgrad": (1, 1, 0)}
# For each operator, the axis that a shares with the result alone, and the same for b: (the operand's, the result's).
_FREE_AXES = {"forward": ((0, 0), (0, 1)), "dgrad": ((0, 0), (1, 1)), "wgrad": ((1, 0), (1, 1))}


def convolve_batched(
    convolve: Callable[..., Tensor],
    count: int,
    mapped_axes: Sequence[int | None],
    op: str,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    size: Sequence[int],
    settings: Settings,
) -> Tensor:
    """`count` results along a new first axis. An operand that they all share has None for its mapped axis."""
    a_mapped, b_mapped, bias_mapped = mapped_axes[:3]
    grouped, groups = _GROUPED_AXES[op], settings.groups
    if a_mapped is not None and b_mapped is not None:
        a, b = _fold(a, a_mapped, grouped[0], 1), _fold(b, b_mapped, grouped[1], 1)
        result = convolve(op, a, b, None, size, settings._replace(groups=groups * count))
        result = _unfold(result, count, grouped[2], 1)
    elif a_mapped is None and b_mapped is None:
        result = convolve(op, a, b, None, size, settings).unsqueeze(0)
    else:
        axis, result_axis = _FREE_AXES[op][a_mapped is None]
        if a_mapped is not None:
            a = _fold(a, a_mapped, axis, groups if axis == grouped[0] else 1)
        elif b_mapped is not None:
            b = _fold(b, b_mapped, axis, groups if axis == grouped[1] else 1)
        result = convolve(op, a, b, None, size, settings)
        result = _unfold(result, count, result_axis, groups if result_axis == grouped[2] else 1)
    if bias is None:
        return result
    bias = bias.unsqueeze(0) if bias_mapped is None else bias.movedim(bias_mapped, 0)
    return result + bias.reshape(bias.shape[0], 1, result.shape[2], *[1] * len(size))


def _fold(tensor: Tensor, mapped_axis: int, axis: int, parts: int) -> Tensor:
    """Merges the mapped axis into each of `parts` equal parts of another axis."""
    tensor = tensor.movedim(mapped_axis, 0)
    split = torch.unflatten(tensor, axis + 1, (parts, tensor.shape[axis + 1] // parts))
    return split.movedim(0, axis + 1).flatten(axis, axis + 2)


def _unfold(tensor: Tensor, count: int, axis: int, parts: int) -> Tensor:
    split = torch.unflatten(tensor, axis, (parts, count, tensor.shape[axis] // (parts * count)))
    return split.movedim(axis + 1, 0).flatten(axis + 1, axis + 2)
