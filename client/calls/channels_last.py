"""Restates a channels-first call whose arrays lie channels-last on the GPU, so that none needs transposing."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from convserve.client.calls.arrays import is_channels_last
from convserve.client.calls.prepare import Keywords
from convserve.client.gpu.array import GpuArray
from convserve.core.options import parse_ints

_CONVOLUTIONS = ("forward", "dgrad", "wgrad", "conv_transpose", "backward")
# A pin names an algorithm for the stated layout, and a kept result has no strides.
_KEYWORDS_THAT_PREVENT_IT = ("layout", "filter_layout", "algo", "keep")


class Restated(NamedTuple):
    operands: dict[str, Any]
    argument: Any
    keywords: Keywords

    def moves(self, result: str) -> bool:
        """Whether that result is now channels-last."""
        return result != "db" and not (result == "dw" and self.keywords.get("filter_layout"))


def restate(
    op: str, operands: Mapping[str, Any], argument: Any, keywords: Keywords, outs: Sequence[Any]
) -> Restated | None:
    """Takes a valid call."""
    first = next(iter(operands.values()))
    if not (isinstance(first, GpuArray) and is_channels_last(first.shape, first.strides) and op in _CONVOLUTIONS):
        return None
    if not all(each is None or isinstance(each, GpuArray) for each in (operands.get("x"), *outs)):
        return None
    w = operands.get("w")
    has_batch_axis = len(first.shape) == len(parse_ints("w_shape", argument) if w is None else w.shape)
    if not has_batch_axis or any(map(keywords.get, _KEYWORDS_THAT_PREVENT_IT)):
        return None
    axes = to_last(len(first.shape))
    moved = {
        name: each.permuted(axes) for name, each in operands.items() if name != "bias" and isinstance(each, GpuArray)
    }
    if w is not None and not ("w" in moved and (moved["w"].is_dense or not w.is_dense)):
        # The plan transposes a filter along with its other work on it, so a copy here would be one too many.
        moved.pop("w", None)
        keywords = {**keywords, "filter_layout": "channels_first"}
    if op in ("dgrad", "wgrad"):
        argument = tuple(parse_ints("shape", argument)[axis] for axis in axes)
    return Restated({**operands, **moved}, argument, {**keywords, "layout": "channels_last"})


def to_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))
