"""Enqueues a prepared task straight on a caller's stream, with the caller's memory for operands and workspace.

It uses nothing else of the runtime's but plans, so calls on different streams do not wait for each other.
"""

import threading
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from operator import itemgetter
from typing import cast

from convserve.server.embedded import interrupts
from convserve.server.embedded.session import failure
from convserve.server.embedded.turns import turns
from convserve.server.engines.base import DeviceLostError, EngineError
from convserve.server.engines.device import CapturedGraph, SharedDevice
from convserve.server.runtime.planner import Choice, Planner
from convserve.server.tasks import Compute

# A graph costs the host less than its kernels' launches do, and the device a little more. Past this, the host has time.
_MAX_SECONDS_FOR_A_GRAPH = 50e-6
# A caching allocator gives a loop the same few addresses each time.
_MAX_GRAPHS, _MAX_COUNTED = 32, 256


class Launch:
    def __init__(
        self, gpu: SharedDevice, planner: Planner, task: Compute, choices: Sequence[Choice], places: Sequence[int]
    ) -> None:
        """`places` gives, for each of the task's operands, its position among a call's addresses."""
        self._gpu, self._planner, self._revision = gpu, planner, planner.revision
        plans = [
            planner.plan(step.operation.conversion or choice.problem, choice.trial)
            for step, choice in zip(task.steps, choices, strict=True)
        ]
        self.workspace_bytes = max(plan.workspace_bytes for plan in plans)
        self._steps = [
            (plan.run, itemgetter(*(places[index] for index in (*step.inputs, cast(int, step.output)))))
            for plan, step in zip(plans, task.steps, strict=True)
        ]
        self._wants_graphs = sum(choice.trial.seconds or 0 for choice in choices) <= _MAX_SECONDS_FOR_A_GRAPH
        self._graphs: dict[tuple[int, ...], CapturedGraph] = {}
        self._runs: Counter[tuple[int, ...]] = Counter()
        self._runs_for_a_graph = 3

    @property
    def is_current(self) -> bool:
        return self._revision == self._planner.revision

    def __call__(self, addresses: tuple[int, ...], stream: int) -> bool:
        """The last address is the workspace's. Returns False, having done nothing, if its plans are out of date."""
        return turns.take(self._run, addresses, stream)

    def close(self) -> None:
        self._revision = -1
        while self._graphs:
            self._graphs.popitem()[1].close()

    def _run(self, addresses: tuple[int, ...], stream: int) -> bool:
        gpu = self._gpu
        if self._revision != self._planner.revision:
            return False
        try:
            gpu.push_context()
            try:
                gpu.use_stream(stream)
                # A graph can be neither launched nor recorded in the caller's own capture.
                if not self._wants_graphs or gpu.is_capturing():
                    self._enqueue(addresses)
                elif graph := self._graphs.get(addresses):
                    graph.replay()
                else:
                    self._enqueue(addresses)
                    self._count(addresses)
            finally:
                gpu.pop_context()
        except (EngineError, DeviceLostError) as error:
            raise failure(error) from error
        return True

    def _enqueue(self, addresses: tuple[int, ...]) -> None:
        for run, operands_of in self._steps:
            *inputs, output = operands_of(addresses)
            run(inputs, output, addresses[-1])

    def _count(self, addresses: tuple[int, ...]) -> None:
        if len(self._runs) >= _MAX_COUNTED:
            self._runs.clear()
        self._runs[addresses] += 1
        if self._runs[addresses] < self._runs_for_a_graph:
            return
        del self._runs[addresses]
        if _has_other_threads():
            return
        if len(self._graphs) >= _MAX_GRAPHS:
            self._graphs.pop(next(iter(self._graphs))).close()
            # Otherwise a loop over more addresses than there are graphs would record for ever.
            self._runs_for_a_graph += 1
        self._gpu.use_stream(None)
        with suppress(EngineError):
            if graph := interrupts.hold_during(self._gpu.capture_graph, partial(self._enqueue, addresses)):
                self._graphs[addresses] = graph
        self._wants_graphs = addresses in self._graphs


def _has_other_threads() -> bool:
    """During any capture, CUDA fails a wait for the whole device, such as another thread's torch.cuda.synchronize()."""
    this = threading.get_ident()
    return any(each.ident != this and not each.name.startswith("convserve-") for each in threading.enumerate())
