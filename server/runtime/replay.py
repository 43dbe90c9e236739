"""Replays a call that repeats on the same buffers, with no planning: where it can, as one graph on the device."""

import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple

from convserve.server.engines.base import EngineError
from convserve.server.engines.device import CapturedGraph, Device
from convserve.server.faults.guard import FaultGuard
from convserve.server.memory.pool import MemoryPool
from convserve.server.memory.resident import ResidentTensors
from convserve.server.memory.task_buffers import Recording
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.handle import Handle
from convserve.server.runtime.program_runner import ProgramRunner
from convserve.server.tasks import Result

# The call is then planned, timed and recorded again, which also keeps its plan recent in the caches.
_REPLAYS_PER_RECORDING = 1000
# Recording costs several calls' time, so after a replay that had fewer uses than this, the next waits for as many runs.
_REPLAYS_TO_PAY_OFF = 20
_MAX_REPLAYS = 1024

log = logging.getLogger(__name__)


class Replay(NamedTuple):
    launch: Callable[[], None]
    handle: Handle
    guard: FaultGuard
    # The recorded run's, whose times stand for those of the replays.
    result: Result
    recording: Recording
    graph: CapturedGraph | None


class ReplaySlot:
    """Stands for one task, with one owner and one list of operands. Its holder must `drop` it before those go."""

    __slots__ = ("replay", "replays", "runs_to_wait")

    def __init__(self) -> None:
        self.replay: Replay | None = None
        self.replays = 0
        # A call is recorded once it has been seen to repeat.
        self.runs_to_wait = 1


class Replays:
    def __init__(
        self,
        device: Device,
        memory: MemoryPool,
        tensors: ResidentTensors,
        metrics: DeviceMetrics,
        revision: Callable[[], int],
        programs: ProgramRunner,
    ) -> None:
        """`revision` changes whenever device memory is freed, a plan is closed, or a choice of algorithm may change."""
        self._device = device
        self._memory = memory
        self._tensors = tensors
        self._metrics = metrics
        self._revision = revision
        self._programs = programs
        self._slots: set[ReplaySlot] = set()

    def find(self, slot: ReplaySlot) -> Replay | None:
        """The slot's replay, if all that it uses is unchanged. This renews the leases of its resident operands."""
        replay = slot.replay
        if replay and slot.replays < _REPLAYS_PER_RECORDING and self._is_current(replay.recording):
            slot.replays += 1
            return replay
        return None

    def count(self, replay: Replay, queue_seconds: float) -> None:
        metrics, result = self._metrics, replay.result
        metrics.replays.add(1)
        if replay.handle.pieces:
            self._programs.count_call(replay.handle, result, queue_seconds)
        else:
            replay.guard.succeeded()
            metrics.cache_hits.add(bool(result.algorithm_id))
            metrics.operations.add(replay.guard.operations)
        metrics.queue.observe(queue_seconds)
        metrics.transfer.observe(result.transfer_seconds)
        metrics.compute.observe(result.compute_seconds)

    def start_run(self, slot: ReplaySlot, handle: Handle) -> Recording | None:
        """Notes a run that is not a replay. If it should be recorded, returns what `keep` then takes."""
        if slot.replay:
            was_worthwhile = slot.replays >= _REPLAYS_TO_PAY_OFF
            self.drop(slot)
            slot.runs_to_wait = 0 if was_worthwhile else _REPLAYS_TO_PAY_OFF
        if slot.runs_to_wait:
            slot.runs_to_wait -= 1
            return None
        return Recording(self._revision()) if handle.guard and len(self._slots) < _MAX_REPLAYS else None

    def keep(self, slot: ReplaySlot, handle: Handle, result: Result, recording: Recording) -> None:
        """Takes the recording of a run that has succeeded, unless that run changed what it used, such as a layout."""
        if not (handle.guard and self._is_current(recording)):
            slot.runs_to_wait = _REPLAYS_TO_PAY_OFF
            return
        launch, graph = _one_after_another(recording.actions), None
        # A program is a graph already, and one graph cannot be captured into another.
        if not handle.pieces:
            try:
                graph = self._device.capture_graph(launch)
            except EngineError as error:
                log.debug("a call is replayed step by step, since it cannot be captured: %s", error)
        slot.replay, slot.replays = (
            Replay(graph.replay if graph else launch, handle, handle.guard, result, recording, graph),
            0,
        )
        self._slots.add(slot)

    def drop(self, slot: ReplaySlot) -> None:
        replay, slot.replay = slot.replay, None
        self._slots.discard(slot)
        if replay and replay.graph:
            replay.graph.close()

    def drop_all(self) -> None:
        for slot in list(self._slots):
            self.drop(slot)

    def _is_current(self, recording: Recording) -> bool:
        # Between tasks, a block of the pool is idle unless it now holds a resident tensor or a transformed filter.
        if recording.revision != self._revision() or not recording.scratch <= self._memory.idle_addresses:
            return False
        for tensor_id, tensor, its_revision in recording.tensors:
            if tensor.revision != its_revision or not self._tensors.renew(tensor_id, tensor.owner):
                return False
        return True


def _one_after_another(actions: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def launch() -> None:
        for action in actions:
            action()

    return launch
