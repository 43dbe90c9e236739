"""A CPU engine whose streams run late and in any order that their events allow, as a GPU's do."""

import time
from collections import deque
from functools import partial

from convserve.server.engines.base import Traits
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.cpu.provider import NumpyProvider
from convserve.server.engines.engine import Engine


class Event:
    at = None

    def __call__(self):
        self.at = time.perf_counter()


class DeferredStream:
    def __init__(self, device):
        self.device, self.work = device, deque()

    def upload(self, target, source, nbytes):
        self.work.append(partial(CpuDevice.copy_bytes, None, target, source, nbytes))

    download = copy_bytes = upload

    def record_event(self):
        self.work.append(event := Event())
        return event

    def start_after(self, event):
        self.work.append([event])

    def synchronize(self):
        while self.work:
            self.device.step()

    def is_runnable(self):
        return bool(self.work) and not (isinstance(self.work[0], list) and self.work[0][0].at is None)


class Graph:
    def __init__(self, device, work):
        self.replay = lambda: device.work.append(work)

    def close(self):
        self.replay = None


class DeferredDevice(DeferredStream, CpuDevice):
    """Only captured work is deferred, so other kernels first wait for the copies ahead of them."""

    def __init__(self, rng):
        CpuDevice.__init__(self)
        DeferredStream.__init__(self, self)
        self.rng, self.others, self.is_stepping = rng, (DeferredStream(self), DeferredStream(self)), False
        self.defers = False

    def step(self):
        runnable = [each for each in (self, *self.others) if each.is_runnable()]
        if runnable and callable(work := runnable[self.rng.integers(len(runnable))].work.popleft()):
            self.is_stepping = True
            work()
            self.is_stepping = False

    def upload(self, target, source, nbytes):
        self._enqueue(partial(CpuDevice.copy_bytes, None, target, source, nbytes))

    download = copy_bytes = upload

    def fill(self, address, byte, nbytes):
        self._enqueue(partial(CpuDevice.fill, None, address, byte, nbytes))

    def capture_graph(self, work):
        # The executable's own method would replay the graph again.
        actions = work.__self__._actions
        return Graph(self, lambda: [action() for action in actions])

    def transfer_streams(self):
        return self.others

    def has_passed(self, event):
        for _ in range(self.rng.integers(6)):
            self.step()
        return event.at is not None

    def wait_for(self, event):
        while event.at is None:
            self.step()

    def seconds_between(self, start, end):
        self.wait_for(end)
        return end.at - start.at

    def _enqueue(self, work):
        if self.defers and not self.is_stepping:
            self.work.append(work)
        else:
            work()


def deferred_engine(rng):
    """Its device defers copies once `defers` is set, which must be after all programs are built."""
    return Engine(DeferredDevice(rng), [NumpyProvider()], Traits())
