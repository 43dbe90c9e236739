"""Predicts a candidate's time from a small part of the problem, so that the tuner starts no long, hopeless trial."""

import math
from dataclasses import replace

from convserve.core.problem import Convolution, Direction, Problem, Role

# A trial cannot be interrupted, so one that is longer than this holds up other requests noticeably.
LONG_TRIAL_SECONDS = 0.02
# Estimates and probes are taken to be right within this factor.
FAR_SLOWER = 6.0
# A family of candidates is worth more time if it should halve the best time, and by this much.
_MIN_GAIN_SECONDS = 20e-6
_PROBE_SHARE = 1 / 64
_QUICK_WORST_CASE_SECONDS = 0.2
# Kernels need rows of certain multiples, so a probe's axes are shorter by whole multiples of this.
_ALIGNED_ROWS = 16


def is_hopeless(expected: float, best: float) -> bool:
    return expected > max(LONG_TRIAL_SECONDS, FAR_SLOWER * best)


def may_win_by_far(expected: float, best: float) -> bool:
    return expected < min(best / 2, best - _MIN_GAIN_SECONDS)


def probes_of(problem: Problem, worst_case: float) -> list[tuple[Convolution, float]]:
    """Ever larger parts of the problem, each with how many times longer the whole should take.

    The first is small enough to be quick even in the worst case. There are none if the whole is.
    """
    probes: list[tuple[Convolution, float]] = []
    scale = 1.0
    while worst_case / scale > _QUICK_WORST_CASE_SECONDS and (smaller := probe_of(problem)):
        problem, scale = smaller[0], scale * smaller[1]
        probes.insert(0, (smaller[0], scale))
    return probes


def probe_of(problem: Problem) -> tuple[Convolution, float] | None:
    """A small part of the problem, with the same filter, and how many times longer the whole should take.

    None if no part is much smaller.
    """
    if not isinstance(problem, Convolution):
        return None
    probe = replace(problem, batch=math.ceil(problem.batch * _PROBE_SHARE))
    for axis, rows in enumerate(problem.y_size):
        kept = math.ceil(rows * _PROBE_SHARE * _work(problem) / _work(probe))
        step = problem.stride[axis] * (_ALIGNED_ROWS if axis == problem.rank - 1 else 1)
        cut = max(min((rows - kept) * problem.stride[axis], problem.x_size[axis] - kept), 0) // step * step
        probe = replace(probe, x_size=(*probe.x_size[:axis], probe.x_size[axis] - cut, *probe.x_size[axis + 1 :]))
    scale = _work(problem) / _work(probe)
    return (probe, scale) if scale >= FAR_SLOWER else None


def _work(problem: Convolution) -> int:
    return problem.spec(Role.X if problem.direction is Direction.DGRAD else Role.Y).size
