"""Which compiled kernels are worth their cost for a layer of a program, which is one of many."""

from convserve.server.engines.base import Candidate

_QUICK_SECONDS, _LONG_SECONDS = 0.3, 1.0
# A vendor's compiled kernel seldom beats a ready one of the same estimate by more than this share.
_LIKELY_GAIN = 0.2
_MIN_GAIN_SECONDS = 1.5e-6


def compiles_quickly(candidate: Candidate) -> bool:
    return candidate.compiles and candidate.compile_seconds <= _QUICK_SECONDS


def compiles_for_long(candidate: Candidate) -> bool:
    return candidate.compiles and candidate.compile_seconds > _LONG_SECONDS


def may_repay_compiling(candidate: Candidate, ready_seconds: float) -> bool:
    """`ready_seconds` is the time of the best candidate that needs no compiler."""
    gain = ready_seconds - (1 - _LIKELY_GAIN) * (candidate.estimate or 0)
    return compiles_quickly(candidate) or gain > _MIN_GAIN_SECONDS
