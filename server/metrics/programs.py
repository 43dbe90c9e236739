"""Counters for each program. Programs come and go, so they take their rows from a table of a fixed size."""

import fcntl
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from convserve.server.metrics.shared_counters import CounterBlock, SharedCounter, SharedHistogram

MAX_LABELLED = 100
# The label of all programs that found the table full. No program can have this name.
OTHER = "(other)"
_NAME_BYTES = 128


class ProgramCounters:
    def __init__(self, block: CounterBlock, codes: Sequence[str]) -> None:
        before = block.unused
        self.requests = {code: SharedCounter(block) for code in codes}
        self.duration = SharedHistogram(block)
        self.failed_seconds = SharedCounter(block)
        # In seconds since 1970.
        self.last_request = block.numbers(1)
        # Workers write the rest. Each call of a batch counts the whole batch's times.
        self.runs, self.samples, self.calls = (SharedCounter(block) for _ in range(3))
        self.queue_seconds, self.transfer_seconds, self.compute_seconds = (SharedCounter(block) for _ in range(3))
        self._memory = before[: len(before) - len(block.unused)]

    def count_request(self, code: str, seconds: float) -> None:
        self.requests[code].add(1)
        self.duration.observe(seconds)
        self.last_request[0] = time.time()
        if code != "OK":
            self.failed_seconds.add(seconds)

    def clear(self) -> None:
        self._memory[:] = bytes(len(self._memory))


class ProgramMetrics:
    def __init__(self, block: CounterBlock, codes: Sequence[str]) -> None:
        self._descriptor = block.descriptor
        self._names = [block.take(_NAME_BYTES) for _ in range(MAX_LABELLED)]
        self._counters = [ProgramCounters(block, codes) for _ in range(MAX_LABELLED)]
        self.other = ProgramCounters(block, codes)
        # Raised with each change of the names, so that a process need not read them for each request.
        self._revision = block.numbers(1)
        self._known: tuple[float, dict[str, ProgramCounters]] = 0, {}
        self._thread_lock = threading.Lock()

    def labelled(self) -> dict[str, ProgramCounters]:
        if self._known[0] != (revision := self._revision[0]):
            names = (bytes(name).rstrip(b"\0").decode() for name in self._names)
            self._known = revision, {name: each for name, each in zip(names, self._counters, strict=True) if name}
        return self._known[1]

    def of(self, name: str) -> ProgramCounters:
        return self.labelled().get(name) or self.other

    def add(self, name: str) -> None:
        """Gives a stored program its own counters, if it has none and there is room."""
        if name not in (labelled := self.labelled()) and len(labelled) < MAX_LABELLED:
            with self._changing():
                free = next((at for at, each in enumerate(self._names) if not each[0]), None)
                if free is not None and name not in self.labelled():
                    self._counters[free].clear()
                    self._names[free][:] = name.encode().ljust(_NAME_BYTES, b"\0")

    def remove(self, name: str) -> None:
        with self._changing():
            if counters := self.labelled().get(name):
                self._names[self._counters.index(counters)][:] = bytes(_NAME_BYTES)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._thread_lock:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                self._revision[0] += 1
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)
