"""The keywords of the SDK's calls. None always stands for the default."""

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, TypedDict

from convserve.client.common.results import Candidate, JobStatus, Stats
from convserve.core.errors import InvalidArgumentError

Ints = int | Sequence[int]


class WindowKeywords(TypedDict, total=False):
    stride: Ints | None
    padding: Ints | Sequence[Sequence[int]] | str | None
    dilation: Ints | None


class GeometryKeywords(WindowKeywords, total=False):
    padding_mode: str | None
    groups: int | None
    layout: str | None
    filter_layout: str | None
    flip: bool | None


class _TuningKeywords(TypedDict, total=False):
    precision: str | None
    deterministic: bool | None
    workspace_limit: int | None
    timeout: float | None


class CallKeywords(_TuningKeywords, total=False):
    tuning: str | None
    keep: bool | None
    on_stats: Callable[[Stats], object] | None
    # For `backward`, each of these two is a mapping from "x", "w" and "bias", or a sequence in that order.
    algo: Candidate | str | Mapping[str, Any] | Sequence[Any] | None
    out: Any


class GradientKeywords(GeometryKeywords, CallKeywords, total=False):
    out_dtype: Any


class ConvolutionKeywords(GradientKeywords, total=False):
    activation: str | None


class TuneKeywords(GeometryKeywords, _TuningKeywords, total=False):
    out_dtype: Any
    activation: str | None


class LoadKeywords(_TuningKeywords, total=False):
    tuning: str | None
    max_batch: int | None
    # For each call to prepare, its input's shape; with several inputs, their shapes in order or by name.
    warm: Sequence[Any] | None


class ProgramKeywords(TypedDict, total=False):
    keep: bool | None
    # An array, or with several outputs a sequence of them.
    out: Any
    on_stats: Callable[[Stats], object] | None
    timeout: float | None


class DaskKeywords(TuneKeywords, total=False):
    tuning: str | None
    chunks: Any
    # The arguments of `connect`, for each Dask worker.
    servers: str | Sequence[str] | None
    connect: Mapping[str, Any] | None


class SubmitKeywords(TuneKeywords, total=False):
    tuning: str | None
    algo: Candidate | str | None
    # Shared arguments, for the items that lack their own.
    x: Any
    w: Any
    bias: Any
    x_shape: Sequence[int] | None
    w_shape: Sequence[int] | None
    sum: bool | None
    key: str | None
    label: str | None
    on_progress: Callable[[JobStatus], object] | None


def check_keywords(method: str, given: Mapping[str, Any], accepted: Any) -> None:
    if not accepted.__optional_keys__.issuperset(given):
        unknown = given.keys() - accepted.__optional_keys__
        raise InvalidArgumentError(
            f"{method}() has no keyword {min(unknown)!r}; it takes {', '.join(sorted(accepted.__optional_keys__))}"
        )


def parse_timeout(given: Any) -> float | None:
    if given is None or given == math.inf:
        return None
    if isinstance(given, bool) or not isinstance(given, Real) or not float(given) > 0:
        raise InvalidArgumentError(f"timeout is {given!r}; use a number of seconds above 0, or None")
    # gRPC treats a deadline that overflows its clock as already passed.
    return min(float(given), 1e8, threading.TIMEOUT_MAX)
