"""One-channel filtering with filters of every size, in three directions: device time against CuPy's FFT and ndimage."""

import re
import statistics
import time
from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch

from benchmarks import report, servers, timing
from convserve.client import Client, Stats, connect
from convserve.core.dtypes import Array, Shape

_DIRECTIONS = ("forward", "dgrad", "wgrad")
_RUNS = 7
# ndimage's time grows with the taps, and past this it is many times the FFT's.
_MAX_NDIMAGE_TAPS = 1000
_HIDING_CYCLES = 4_000_000
_TOLERANCES = {"float16": 2e-3, "float32": 1e-4, "complex64": 1e-4, "float64": 1e-12}
_HEADINGS = (
    "case",
    "taps",
    "convserve",
    "with NaNs",
    "fftconvolve",
    "ndimage",
    "against the better",
    "first call, s",
    "algorithm",
)


class _Case(NamedTuple):
    size: Shape
    # Along every axis.
    taps: int
    dtype: str = "float32"
    # Otherwise the filter is random.
    is_gaussian: bool = False

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.size))} by {self.taps} {self.dtype}{' Gaussian' * self.is_gaussian}"


_CASES = (
    *(_Case((2**24,), taps) for taps in (3, 63, 512, 4095, 65535)),
    _Case((50_000,), 501),
    *(_Case((4096, 4096), taps) for taps in (3, 7, 15, 23, 64, 255)),
    *(_Case((500, 700), taps) for taps in (23, 301)),
    *(_Case((256, 256, 256), taps) for taps in (3, 7, 9, 31, 101)),
    _Case((64, 512, 512), 33),
    _Case((60, 70, 80), 9),
    *(_Case((2000, 3000), 45, dtype) for dtype in ("float64", "complex64")),
    *(_Case((4096, 4096), taps, is_gaussian=True) for taps in (15, 63)),
    _Case((256, 256, 256), 7, is_gaussian=True),
)


def main(arguments: list[str]) -> None:
    parser = report.options("filters", __doc__)
    parser.add_argument("--only", type=report.regex, default="", help="cases that match, such as 'wgrad.* by 31 '")
    parser.add_argument("--state-dir", help="to keep the tuning; first calls are those of an empty one")
    given, rows = parser.parse_args(arguments), []
    report.require_gpu()
    with servers.convserve(engine="cudnn", state_dir=given.state_dir) as server, connect(server.address) as client:
        for case in _CASES:
            for direction in _DIRECTIONS[: 1 if case.is_gaussian else None]:
                if re.search(given.only, name := f"{direction} {case}"):
                    rows.append([name, case.taps ** len(case.size), *_measure(client, case, direction)])
        machine = report.machine(
            client.info().device, [*dict(client.info().versions).items(), ("cupy", _cupy_version())]
        )
    report.print_table(f"Median microseconds on the device. {machine}", _HEADINGS, rows)
    report.save(given.json, {"machine": machine, "rows": rows})


def _measure(client: Client, case: _Case, direction: str) -> list[Any]:
    """Both sides transform the filter on every call."""
    random = np.random.default_rng(0)
    first = _random(random, case.size, case.dtype)
    second = _random(random, case.size if direction == "wgrad" else (case.taps,) * len(case.size), case.dtype)
    if case.is_gaussian:
        second = reduce(np.multiply.outer, [_gaussian(case.taps)] * first.ndim).astype(case.dtype)
    reports: list[Stats] = []

    def ours() -> Array:
        shape = (1, 1, *((case.taps,) * first.ndim if direction == "wgrad" else case.size))
        operands = (first[None, None], second[None, None], *([] if direction == "forward" else [shape]))
        result: Array = getattr(client, direction)(
            *operands, padding=[_padding(direction, case.taps)] * first.ndim, on_stats=reports.append
        )
        return result.squeeze((0, 1))

    def our_microseconds() -> float:
        for _ in range(_RUNS):
            ours()
        return 1e6 * statistics.median(each.compute_seconds for each in reports[-_RUNS:])

    started = time.perf_counter()
    result = ours()
    first_call = time.perf_counter() - started
    wide = np.result_type(first, np.float64)
    expected = _by_cupy(direction, case.taps, first.astype(wide), second.astype(wide))().get()
    timing.check(f"{direction} {case}", result, expected, _TOLERANCES[case.dtype])
    mine, theirs = our_microseconds(), _microseconds(_by_cupy(direction, case.taps, first, second))
    direct = None
    if direction != "wgrad" and (second.size <= _MAX_NDIMAGE_TAPS or case.is_gaussian):
        by_ndimage = _in_passes(first, case.taps) if case.is_gaussian else _by_ndimage(direction, first, second)
        timing.check(f"ndimage's {direction} {case}", by_ndimage().get(), expected, _TOLERANCES[case.dtype])
        direct = _microseconds(by_ndimage)
    first.flat[random.integers(first.size, size=100)] = np.nan
    ratio = min(theirs, direct or theirs) / mine
    return [mine, our_microseconds(), theirs, direct or "", ratio, first_call, reports[0].algorithm]


def _padding(direction: str, taps: int) -> tuple[int, int]:
    """What centres a filter of even size as fftconvolve's "same" does."""
    less, more = (taps - 1) // 2, taps // 2
    return (less, more) if direction == "dgrad" else (more, less)


def _random(random: np.random.Generator, shape: Shape, dtype: str) -> Array:
    values: Array = random.standard_normal(shape, np.float32).astype(dtype)
    return values + 1j * random.standard_normal(shape, np.float32) if dtype == "complex64" else values


def _by_cupy(direction: str, taps: int, first: Array, second: Array) -> Callable[[], Any]:
    """Flipping, conjugating and padding the operands is not timed."""
    import cupy
    from cupyx.scipy.signal import fftconvolve

    if direction == "wgrad":
        operands, mode = (np.pad(second.conj(), _padding(direction, taps)), np.flip(first)), "valid"
    else:
        operands, mode = (first, np.flip(second) if direction == "forward" else second.conj()), "same"
    return partial(fftconvolve, *(cupy.asarray(np.ascontiguousarray(each)) for each in operands), mode)


def _by_ndimage(direction: str, first: Array, second: Array) -> Callable[[], Any]:
    import cupy
    from cupyx.scipy.ndimage import correlate

    weights = second if direction == "forward" else np.flip(second)
    return partial(correlate, cupy.asarray(first), cupy.asarray(np.ascontiguousarray(weights)), mode="constant")


def _gaussian(taps: int) -> Array:
    """It ends at three standard deviations."""
    return np.exp(-(np.linspace(-3, 3, taps) ** 2) / 2)


def _in_passes(first: Array, taps: int) -> Callable[[], Any]:
    """ndimage is told that the filter is separable, and convserve is not."""
    import cupy
    from cupyx.scipy.ndimage import correlate1d

    x, line = cupy.asarray(first), cupy.asarray(_gaussian(taps), first.dtype)
    return lambda: reduce(lambda y, axis: correlate1d(y, line, axis, mode="constant"), range(x.ndim), x)


def _microseconds(call: Callable[[], Any]) -> float:
    """PyTorch and CuPy share the default stream."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(1 + _RUNS):
        # As on our side, the device is busy while the kernels are launched, so Python's time does not count.
        torch.cuda._sleep(_HIDING_CYCLES)
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(1e3 * start.elapsed_time(end))
    return float(statistics.median(times[1:]))


def _cupy_version() -> str:
    import cupy

    return str(cupy.__version__)
