"""What lies beyond the ends of x: the padding modes, as positions and as copies."""

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from convserve.core.dtypes import Array


class Boundary(StrEnum):
    ZEROS = "zeros"
    # c b | a b c | b a
    REFLECT = "reflect"
    # a a | a b c | c c
    REPLICATE = "replicate"
    # b c | a b c | a b
    CIRCULAR = "circular"
    # b a | a b c | c b
    SYMMETRIC = "symmetric"


class Repetition(NamedTuple):
    """Along a padded axis, the elements at `target` repeat those at `source`."""

    target: slice
    source: slice


def source_positions(boundary: Boundary, size: int, positions: Array) -> Array:
    """For positions along an axis, which may lie any distance outside it, the ones that they repeat."""
    if boundary is Boundary.REPLICATE or size == 1:
        return np.clip(positions, 0, size - 1)
    if boundary is Boundary.CIRCULAR:
        return positions % size
    repeats_end = boundary is Boundary.SYMMETRIC
    period = 2 * (size - 1 + repeats_end)
    mirrored: Array = np.minimum(positions % period, period - repeats_end - positions % period)
    return mirrored


def repetitions(boundary: Boundary, size: int, before: int, after: int) -> Iterator[Repetition]:
    """The copies that fill the padding of an axis, in order. Each doubles what is filled, so there are few.

    No source repeats an element, so the adjoint is the same copies as additions, backwards.
    """
    if boundary is Boundary.REPLICATE or size == 1:
        boundary, period = Boundary.CIRCULAR, 1
    else:
        period = size
    for edge, width, outwards in ((before, before, -1), (before + size - 1, after, 1)):
        filled = period
        while width:
            count = min(width, filled - (boundary is Boundary.REFLECT))
            if boundary is Boundary.CIRCULAR:
                source = _slice(edge - outwards * (filled - 1), count, outwards)
            else:
                source = _slice(edge - outwards * (boundary is Boundary.REFLECT), count, -outwards)
            target = _slice(edge + outwards, count, outwards)
            yield Repetition(target, source) if outwards > 0 else Repetition(_reversed(target), _reversed(source))
            edge, filled, width = edge + outwards * count, filled + count, width - count


def _slice(first: int, count: int, step: int) -> slice:
    stop = first + count * step
    return slice(first, stop if stop >= 0 else None, step)


def _reversed(part: slice) -> slice:
    positions = range(part.start, -1 if part.stop is None else part.stop, part.step)
    return _slice(positions[-1], len(positions), -part.step)
