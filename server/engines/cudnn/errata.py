"""The cuDNN engines that are never offered, because the tuner's check may miss their fault or not survive it.

All but the last are engines that PyTorch 2.14.1 excludes. An engine's index can change with cuDNN's version.
"""

from collections.abc import Callable
from typing import NamedTuple

from convserve.core.problem import Convolution, Direction


class Platform(NamedTuple):
    # 90 for sm_90.
    architecture: int
    cudnn: tuple[int, ...]
    # Empty if cuBLAS is not installed.
    cublas: tuple[int, ...]


class _Erratum(NamedTuple):
    engines: dict[Direction, int]
    applies: Callable[[Platform, Convolution], bool]


_ERRATA = (
    # Wrong numbers.
    _Erratum({Direction.DGRAD: 23}, lambda _, problem: problem.rank == 3),
    # Illegal memory accesses.
    _Erratum(
        {Direction.FORWARD: 58, Direction.DGRAD: 63, Direction.WGRAD: 63},
        lambda on, _: on.architecture == 120 and on.cudnn >= (9, 23) and on.cublas < (13, 6, 1),
    ),
    # Not deterministic, though it has no note that says so.
    _Erratum({Direction.FORWARD: 5}, lambda on, _: on.architecture == 86 and (9, 23, 1) <= on.cudnn < (9, 24)),
    # On a layer that is not depthwise, it takes up to a minute to compile, and then loses by far.
    _Erratum({Direction.FORWARD: 80}, lambda _, problem: problem.group_channels > 1 and not problem.has_epilogue),
)


def banned_engines(platform: Platform, problem: Convolution) -> set[int]:
    return {
        erratum.engines[problem.direction]
        for erratum in _ERRATA
        if problem.direction in erratum.engines and erratum.applies(platform, problem)
    }
