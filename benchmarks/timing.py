"""Latency in one process, and throughput from many. It must not import PyTorch."""

import multiprocessing
import statistics
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from benchmarks.callers import Call, Caller
from convserve.core.dtypes import Array

_Key = TypeVar("_Key")

_ROUNDS = 4
_TOLERANCE = 2e-3
_PATIENCE_SECONDS = 120

_barrier: Any = None


def check(label: object, y: Array, expected: Array, tolerance: float = _TOLERANCE) -> None:
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise RuntimeError(f"{label} has a relative error of {error:.1e}")


def check_afresh(label: object, call: Call, expected: Array, tolerance: float = _TOLERANCE) -> None:
    """A shared result is the same memory on every call, and would still be right if this one wrote nothing."""
    if (earlier := call()).flags.writeable:
        earlier.fill(np.nan)
    check(label, call(), expected, tolerance)


def median_milliseconds(
    calls: Mapping[_Key, Call], expected: Array, seconds: float, tolerance: float = _TOLERANCE
) -> dict[_Key, float]:
    """In turns, so that a drifting machine favours none. The first turn is the warm-up."""
    times: dict[_Key, list[float]] = {key: [] for key in calls}
    for turn in range(1 + _ROUNDS):
        for key, call in calls.items():
            call()
            spent = [0.0]
            while len(spent) <= 3 or spent[-1] - spent[1] < seconds / _ROUNDS:
                call()
                spent.append(time.perf_counter())
            times[key] += np.diff(spent[1:]).tolist() if turn else []
    for key, call in calls.items():
        check_afresh(key, call, expected, tolerance)
    return {key: 1e3 * statistics.median(each) for key, each in times.items()}


class Load:
    """Client processes, each of which sends its next request when it has the answer to the last."""

    def __init__(self, pool: ProcessPoolExecutor, clients: int) -> None:
        self._pool = pool
        self._clients = clients

    def requests_per_second(
        self, caller: Caller, transport: str, operands: tuple[Array, Array, Array], seconds: float
    ) -> float:
        """The operands are x, w and the expected y."""
        runs = [self._pool.submit(_keep_calling, caller, transport, operands, seconds) for _ in range(self._clients)]
        counts, starts, ends = zip(*(run.result() for run in runs), strict=True)
        return float(sum(counts) / (max(ends) - min(starts)))


@contextmanager
def load(clients: int) -> Iterator[Load]:
    spawning = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(clients, spawning, _join, (spawning.Barrier(clients),)) as pool:
        yield Load(pool, clients)


def _join(barrier: Any) -> None:
    global _barrier
    _barrier = barrier


def _keep_calling(
    caller: Caller, transport: str, operands: tuple[Array, Array, Array], seconds: float
) -> tuple[int, float, float]:
    x, w, expected = operands
    with caller.open(x, w, transport) as call:
        for _ in range(20):
            call()
        _barrier.wait(_PATIENCE_SECONDS)
        count, start = 0, time.monotonic()
        while (end := time.monotonic()) < start + seconds:
            call()
            count += 1
        _barrier.wait(_PATIENCE_SECONDS)
        check_afresh(caller, call, expected)
    return count, start, end
