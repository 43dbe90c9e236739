"""Latency in one process, and throughput from many. It must not import PyTorch."""

import itertools
import multiprocessing
import statistics
import time
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np

from benchmarks.callers import Call, Caller
from convserve.core.dtypes import Array

_Key = TypeVar("_Key")

_ROUNDS = 4
_TOLERANCE = 2e-3
_PATIENCE_SECONDS = 120

# By the number of clients.
_barriers: dict[int, Any] = {}


def check(label: object, y: Array, expected: Array, tolerance: float = _TOLERANCE) -> None:
    error = np.linalg.norm(y - expected) / np.linalg.norm(expected)
    if not error <= tolerance:
        raise RuntimeError(f"{label} has a relative error of {error:.1e}")


def check_afresh(label: object, call: Call, expected: Array, tolerance: float = _TOLERANCE) -> None:
    """A shared result is the same memory on every call, and would still be right if this one wrote nothing."""
    if (earlier := call()).flags.writeable:
        earlier.fill(np.nan if earlier.dtype.kind == "f" else 0)
    check(label, call(), expected, tolerance)


def latencies(
    calls: Mapping[_Key, Call], expected: Array, seconds: float, tolerance: float = _TOLERANCE, pause: float = 0.0
) -> dict[_Key, list[float]]:
    """Milliseconds, taken in turns, so that a drifting machine favours none. The first turn is the warm-up."""
    times: dict[_Key, list[float]] = {key: [] for key in calls}
    for turn in range(1 + _ROUNDS):
        for key, call in calls.items():
            call()
            spent, until = list[float](), time.perf_counter() + seconds / _ROUNDS
            while len(spent) < 3 or time.perf_counter() < until:
                if pause:
                    time.sleep(pause)
                started = time.perf_counter()
                call()
                spent.append(1e3 * (time.perf_counter() - started))
            times[key] += spent if turn else []
    for key, call in calls.items():
        check_afresh(key, call, expected, tolerance)
    return times


def median_milliseconds(
    calls: Mapping[_Key, Call], expected: Array, seconds: float, tolerance: float = _TOLERANCE
) -> dict[_Key, float]:
    return {key: statistics.median(each) for key, each in latencies(calls, expected, seconds, tolerance).items()}


class Throughput(NamedTuple):
    requests_per_second: float
    milliseconds: list[float]
    # When each of those calls ended, by time.monotonic().
    ends: list[float]


class Load:
    """Client processes, each of which sends its next request when it has the answer to the last."""

    def __init__(self, pool: ProcessPoolExecutor, clients: int, tolerance: float) -> None:
        self._tolerance = tolerance
        self._pool = pool
        self._clients = clients

    def run(self, caller: Caller, transport: str, operands: tuple[Array, Array, Array], seconds: float) -> Throughput:
        """The operands are x, w and the expected y."""
        arguments = caller, transport, operands, seconds, self._clients, self._tolerance
        runs = [self._pool.submit(_run_client, *arguments) for _ in range(self._clients)]
        moments = [run.result() for run in runs]
        milliseconds = [1e3 * (end - start) for each in moments for start, end in itertools.pairwise(each)]
        elapsed = max(each[-1] for each in moments) - min(each[0] for each in moments)
        return Throughput(len(milliseconds) / elapsed, milliseconds, [end for each in moments for end in each[1:]])


@contextmanager
def loads(counts: Collection[int], tolerance: float = _TOLERANCE) -> Iterator[dict[int, Load]]:
    """For each number of clients. They share their processes, so only one may run at a time."""
    spawning = multiprocessing.get_context("spawn")
    barriers = {count: spawning.Barrier(count) for count in counts}
    with ProcessPoolExecutor(max(counts), spawning, _join, (barriers,)) as pool:
        yield {count: Load(pool, count, tolerance) for count in counts}


def _join(barriers: dict[int, Any]) -> None:
    _barriers.update(barriers)


def _run_client(caller: Caller, *arguments: Any) -> list[float]:
    try:
        return _keep_calling(caller, *arguments)
    except Exception as error:
        # tritonclient's errors cannot be unpickled.
        raise RuntimeError(f"{caller} failed: {error}") from error


def _keep_calling(
    caller: Caller, transport: str, operands: tuple[Array, Array, Array], seconds: float, clients: int, tolerance: float
) -> list[float]:
    """Returns the moment of the start, and of each answer."""
    x, w, expected = operands
    with caller.open(x, w, transport) as call:
        for _ in range(20):
            call()
        _barriers[clients].wait(_PATIENCE_SECONDS)
        moments = [time.monotonic()]
        while moments[-1] < moments[0] + seconds:
            call()
            moments.append(time.monotonic())
        _barriers[clients].wait(_PATIENCE_SECONDS)
        check_afresh(caller, call, expected, tolerance)
    return moments
