"""What the engines' FFT algorithms share.

One NaN or infinity in a signal would fill its whole spectrum. So such values are replaced by zeros before the
transform, their places are marked, and the results that depend on a marked place are set to NaN afterwards.
"""

import math
from functools import lru_cache

from convserve.core.dtypes import Shape
from convserve.core.problem import Convolution, Role


@lru_cache(maxsize=1024)
def fast_length(min_length: int) -> int:
    """The next power of two times a few factors of 3 and 5."""
    odd_parts = (threes * fives for threes in (1, 3, 9, 27) for fives in (1, 5, 25))
    return min(odd << (-(-min_length // odd) - 1).bit_length() for odd in odd_parts)


@lru_cache(maxsize=1024)
def tight_length(min_length: int) -> int:
    """The next length whose only factors are 2, 3, 5 and 7."""
    odd_parts = [1]
    for prime in (3, 5, 7):
        odd_parts = [
            odd * prime**power for odd in odd_parts for power in range(21) if odd * prime**power < 2 * min_length
        ]
    return min(odd << (-(-min_length // odd) - 1).bit_length() for odd in odd_parts)


def signal_size(problem: Convolution, tight: bool = False) -> Shape:
    """The size of the transforms: at least that of the padded x, so that nothing wraps around."""
    return tuple(map(tight_length if tight else fast_length, problem.padded_size))


def planes(problem: Convolution, role: Role) -> int:
    """How many signals an operand has."""
    outer, channels, _ = problem.extents(role)
    return outer * channels


def dependency_shifts(problem: Convolution, source: Role, size: Shape) -> list[int] | None:
    """The shifts that turn marks in an operand's flattened signal into marks on the results that depend on them.

    For each shift in turn, `marks[i] |= marks[i + shift]`. Each doubles the marks' reach along one axis, so there are
    few. None means every result: the operand is multiplied with x or its padding for each of them.
    """
    (other,) = {Role.X, Role.W, Role.Y} - {source, problem.output_role}
    if other is Role.X:
        return None
    counts, steps = (problem.w_size, problem.dilation) if other is Role.W else (problem.y_size, problem.stride)
    sign = 1 if source is Role.X else -1
    shifts = []
    for axis, (count, step) in enumerate(zip(counts, steps, strict=True)):
        reach = 1
        while reach < count:
            gain = min(reach, count - reach)
            shifts.append(sign * gain * step * math.prod(size[axis + 1 :]))
            reach += gain
    return shifts
