"""Which candidates are worth what it costs to compile them, or to plan them."""

from convserve.server.engines.base import Candidate

_QUICK_SECONDS, _LONG_SECONDS = 0.3, 1.0
# A vendor's compiled kernel seldom beats a ready one of the same estimate by more than this share.
_LIKELY_GAIN = 0.2
_MIN_GAIN_SECONDS = 1.5e-6
# The estimates of our own kernels, and those of an FFT, are too long by up to this factor plus these seconds.
_OWN_RATIO, _OWN_SECONDS = 2.0, 2e-6
_FFT_RATIO, _FFT_SECONDS = 2.5, 100e-6


def compiles_quickly(candidate: Candidate) -> bool:
    return candidate.compiles and candidate.compile_seconds <= _QUICK_SECONDS


def compiles_for_long(candidate: Candidate) -> bool:
    return candidate.compiles and candidate.compile_seconds > _LONG_SECONDS


def may_repay_compiling(candidate: Candidate, ready_seconds: float) -> bool:
    """For a layer of a program, which is one of many. `ready_seconds` is the best time that needs no compiler."""
    gain = ready_seconds - (1 - _LIKELY_GAIN) * (candidate.estimate or 0)
    return compiles_quickly(candidate) or gain > _MIN_GAIN_SECONDS


def is_losing_own_kernel(candidate: Candidate, best_seconds: float) -> bool:
    """Whether it should lose even on resident tensors, which already have its layout."""
    seconds = (candidate.estimate or 0) - candidate.layout_seconds
    return compiles_quickly(candidate) and seconds > _OWN_RATIO * best_seconds + _OWN_SECONDS


def is_losing_fft(candidate: Candidate, best_seconds: float) -> bool:
    return candidate.plans_slowly and (candidate.estimate or 0) > _FFT_RATIO * best_seconds + _FFT_SECONDS
