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
from convserve.server.tasks import Result

_RUNS_BEFORE_RECORDING = 2
# The call is then planned, timed and recorded again, which also keeps its plan recent in the caches.
_REPLAYS_PER_RECORDING = 1000
# A replay holds its device buffers. Beside a call with larger ones, planning costs little.
_MAX_BYTES_EACH, _MAX_BYTES, _MAX_REPLAYS = 16 * 2**20, 256 * 2**20, 1024

log = logging.getLogger(__name__)


class Replay(NamedTuple):
    launch: Callable[[], None]
    guard: FaultGuard
    # The recorded run's, whose times stand for those of the replays.
    result: Result
    recording: Recording
    graph: CapturedGraph | None
    revision: int


class ReplaySlot:
    """Stands for one task, with one owner and one list of operands. Its holder must `drop` it before those go."""

    __slots__ = ("replay", "runs")

    def __init__(self) -> None:
        self.replay: Replay | None = None
        # Since the slot was made, filled or emptied.
        self.runs = 0


class Replays:
    def __init__(
        self,
        device: Device,
        memory: MemoryPool,
        tensors: ResidentTensors,
        metrics: DeviceMetrics,
        revision: Callable[[], int],
    ) -> None:
        """`revision` changes whenever device memory is freed, a plan is closed, or a choice of algorithm may change."""
        self._device = device
        self._memory = memory
        self._tensors = tensors
        self._metrics = metrics
        self._revision = revision
        self._slots: set[ReplaySlot] = set()
        self._nbytes = 0

    def find(self, slot: ReplaySlot) -> Replay | None:
        """The slot's replay, if all that it uses is unchanged. This renews the leases of its resident operands."""
        replay = slot.replay
        if replay and slot.runs < _REPLAYS_PER_RECORDING and self._is_current(replay.recording, replay.revision):
            slot.runs += 1
            return replay
        return None

    def count(self, replay: Replay, queue_seconds: float) -> None:
        metrics, result = self._metrics, replay.result
        replay.guard.succeeded()
        metrics.replays.add(1)
        if result.algorithm_id:
            metrics.cache_hits.add(1)
        metrics.operations.add(replay.guard.operations)
        metrics.queue.observe(queue_seconds)
        metrics.transfer.observe(result.transfer_seconds)
        metrics.compute.observe(result.compute_seconds)

    def start_run(self, slot: ReplaySlot, handle: Handle) -> tuple[Recording, int] | None:
        """Notes a run that is not a replay. If it should be recorded, returns what `keep` then takes."""
        has_expired = slot.runs >= _REPLAYS_PER_RECORDING and slot.replay is not None
        if slot.replay:
            self.drop(slot)
        slot.runs += 1
        if (slot.runs != _RUNS_BEFORE_RECORDING and not has_expired) or handle.guard is None:
            slot.runs %= _REPLAYS_PER_RECORDING
            return None
        return Recording(), self._revision()

    def keep(self, slot: ReplaySlot, handle: Handle, result: Result, recording: Recording, revision: int) -> None:
        """Takes over the recording of a run that has succeeded."""
        guard, nbytes = handle.guard, recording.nbytes
        has_room = nbytes <= min(_MAX_BYTES_EACH, _MAX_BYTES - self._nbytes) and len(self._slots) < _MAX_REPLAYS
        if not (guard and has_room and self._is_current(recording, revision)):
            # A run that changed what it used, such as its filter's layout, will not do so again.
            slot.runs = _RUNS_BEFORE_RECORDING if not has_room else 0
            self._release(recording)
            return
        launch, graph = _one_after_another(recording.actions), None
        # A program is a graph already, and one graph cannot be captured into another.
        if handle.executable is None:
            try:
                graph = self._device.capture_graph(launch)
            except EngineError as error:
                log.debug("a call is replayed step by step, since it cannot be captured: %s", error)
        slot.replay = Replay(graph.replay if graph else launch, guard, result, recording, graph, revision)
        slot.runs = 0
        self._slots.add(slot)
        self._nbytes += nbytes

    def drop(self, slot: ReplaySlot) -> None:
        replay, slot.replay, slot.runs = slot.replay, None, 0
        if replay:
            self._slots.remove(slot)
            self._nbytes -= replay.recording.nbytes
            if replay.graph:
                replay.graph.close()
            self._release(replay.recording)

    def drop_all(self) -> None:
        for slot in list(self._slots):
            self.drop(slot)

    def _is_current(self, recording: Recording, revision: int) -> bool:
        if revision != self._revision():
            return False
        for tensor_id, tensor, its_revision in recording.tensors:
            if tensor.revision != its_revision or not self._tensors.renew(tensor_id, tensor.owner):
                return False
        return True

    def _release(self, recording: Recording) -> None:
        for block in reversed(recording.blocks):
            self._memory.release(block)


def _one_after_another(actions: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def launch() -> None:
        for action in actions:
            action()

    return launch
