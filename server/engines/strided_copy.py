"""Describes a strided copy, and merges its axes into as few as possible."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from convserve.core.problem import ActivationFunction
from convserve.server.engines.views import View


@dataclass(frozen=True)
class Copy:
    """target = activation(addend - source if negate else addend + source), each part optional.

    All views have one shape, and their dtypes are real. The addend has the target's dtype. The source is
    converted to it: to the nearest value, or for a camera's dtype as `truncated` does. A view may be the target itself,
    but may not otherwise share an element with it.
    """

    target: View
    source: View
    addend: View | None = None
    negate: bool = False
    activation: ActivationFunction | None = None
    # For float32, in place of the three above. The target gets the bits that TF32 keeps. These many bytes from it go
    # the same bits again, and what TF32 keeps of the rest; both are 0 for a NaN or an infinity.
    tf32_offsets: tuple[int, int] | None = None


# Takes the addresses of the first elements of a copy's target, source and addend: each an aligned address plus
# the view's offset.
Copier = Callable[[int, int, int], None]


class Axis(NamedTuple):
    """One axis of a copy: its size, and each view's stride in elements."""

    size: int
    target: int
    source: int
    addend: int


def merged_axes(copy: Copy) -> list[Axis]:
    """The copy's axes from the target's innermost outwards, with neighbours merged where every view allows it."""
    views = (copy.target, copy.source, copy.addend or copy.target)
    strides = ([stride // view.dtype.itemsize for stride in view.strides] for view in views)
    axes = (Axis(*axis) for axis in zip(copy.target.shape, *strides, strict=True) if axis[0] > 1)
    merged: list[Axis] = []
    for axis in sorted(axes, key=lambda axis: abs(axis.target)):
        if merged and axis[1:] == tuple(stride * merged[-1].size for stride in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return merged or [Axis(1, 0, 0, 0)]
