"""The bounded queue, and the thread that owns the device."""

import logging
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from convserve.core.errors import OverloadedError, UnavailableError
from convserve.server.algo_cache import AlgoCache
from convserve.server.config import Config
from convserve.server.engines.base import DeviceLostError, Engine, EngineError, Identity
from convserve.server.engines.registry import open_engine
from convserve.server.memory import DeviceMemory
from convserve.server.metrics import Metrics
from convserve.server.planner import Planner
from convserve.server.runner import Runner
from convserve.server.staging import Region
from convserve.server.tasks import Task
from convserve.server.tensors import ResidentTensors
from convserve.server.tuner import Tuner

# Background tuning waits for this long a pause in the requests.
_IDLE_SECONDS = 0.05
_HOUSEKEEPING_SECONDS = 0.25
_DEFAULT_WORKSPACE_LIMIT = 4 * 2**30

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Device:
    """What the device thread found when it started."""

    identity: Identity
    engine_reason: str
    workspace_limit: int
    tensors: ResidentTensors


class _Ticket:
    """A task on its way. Its future can be cancelled until the task's buffers are first touched."""

    def __init__(self, runner: Runner, task: Task) -> None:
        self.future: Future[Any] = Future()
        self._preparation = runner.prepare(task, time.perf_counter())

    @property
    def abandoned(self) -> bool:
        return self.future.cancelled()

    def resume(self) -> None:
        """Runs the task, or leaves it with the search that it must wait for."""
        if self.abandoned:
            return
        try:
            try:
                next(self._preparation).waiters.append(self)
            except StopIteration as prepared:
                if self.future.set_running_or_notify_cancel():
                    self.future.set_result(prepared.value())
        except DeviceLostError:
            raise
        except Exception as error:
            self.fail(error)

    def fail(self, error: Exception) -> None:
        if self.future.running() or (not self.future.done() and self.future.set_running_or_notify_cancel()):
            self.future.set_exception(error)


class Executor:
    """Any thread may submit. `on_lost` is called from the device thread when that can do no more."""

    def __init__(
        self, config: Config, generation: int, arena: Region, metrics: Metrics, on_lost: Callable[[], None]
    ) -> None:
        self._config = config
        self._metrics = metrics
        self._on_lost = on_lost
        self._queue: queue.SimpleQueue[_Ticket | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._unfinished: set[_Ticket] = set()
        self._refusal: str | None = None
        opened: Future[Device] = Future()
        self._thread = threading.Thread(
            target=self._own_device, args=(generation, arena, opened), name="device", daemon=True
        )
        self._thread.start()
        self.device = opened.result()

    def submit(self, task: Task) -> Future[Any]:
        ticket = _Ticket(self._runner, task)
        with self._lock:
            if self._refusal:
                raise UnavailableError(self._refusal)
            if len(self._unfinished) >= self._config.queue_length:
                raise OverloadedError(f"the server's queue_length of {self._config.queue_length} is reached; try again")
            self._unfinished.add(ticket)
        ticket.future.add_done_callback(lambda _: self._forget(ticket))
        self._queue.put(ticket)
        return ticket.future

    def close(self, timeout: float) -> None:
        self._queue.put(None)
        self._thread.join(timeout)

    def _forget(self, ticket: _Ticket) -> None:
        with self._lock:
            self._unfinished.discard(ticket)

    def _own_device(self, generation: int, arena: Region, opened: Future[Device]) -> None:
        try:
            engine, reason = open_engine(self._config.engine, self._config.device)
            planner, device = self._assemble(engine, reason, generation, arena)
        except Exception as error:
            opened.set_exception(error)
            return
        opened.set_result(device)
        try:
            self._serve(planner, device.tensors)
            self._refuse("the server is stopping")
            planner.close()
            engine.close()
        except Exception as error:
            log.critical("the worker must be replaced: %s", error, exc_info=not isinstance(error, DeviceLostError))
            self._refuse(f"the worker is being replaced: {error}")
            self._on_lost()

    def _assemble(self, engine: Engine, reason: str, generation: int, arena: Region) -> tuple[Planner, Device]:
        config, metrics, capacity = self._config, self._metrics, engine.identity.memory_bytes
        try:
            engine.pin(arena.address, arena.nbytes)
        except EngineError as error:
            log.warning("staging memory cannot be pinned, so transfers will be slower: %s", error)
        workspace_limit, resident_bytes = config.workspace_limit, config.resident_bytes
        if workspace_limit is None:
            # A power of two, so that machines whose memory differs a little share signatures.
            workspace_limit = min(_DEFAULT_WORKSPACE_LIMIT, 1 << (capacity // 4).bit_length() - 1)
        if resident_bytes is None:
            resident_bytes = capacity // (4 if engine.traits.shares_host_memory else 2)
        memory = DeviceMemory(engine, metrics)
        tensors = ResidentTensors(memory, generation, resident_bytes, config.lease_seconds)
        metrics.resident_bytes.set_function(lambda: tensors.held_bytes)
        tuner = Tuner(engine, memory, config.tuning_seconds)
        planner = Planner(engine, tuner, AlgoCache(config.state_dir, config.cache_entries), metrics, workspace_limit)
        self._runner = Runner(engine, memory, planner, tensors)
        return planner, Device(engine.identity, reason, workspace_limit, tensors)

    def _serve(self, planner: Planner, tensors: ResidentTensors) -> None:
        """Takes turns between the requests that have arrived and one step of tuning, so that neither starves."""
        last_request, searching = 0.0, False
        while True:
            patience = 0 if searching else _IDLE_SECONDS if planner.searches else _HOUSEKEEPING_SECONDS
            arrivals = self._arrivals(patience)
            tensors.reclaim()
            for ticket in arrivals:
                if ticket is None:
                    return
                ticket.resume()
                last_request = time.monotonic()
            searching = planner.searches.step(idle=time.monotonic() - last_request >= _IDLE_SECONDS)

    def _arrivals(self, patience: float) -> list[_Ticket | None]:
        with suppress(queue.Empty):
            first = self._queue.get(timeout=patience)
            return [first, *(self._queue.get() for _ in range(self._queue.qsize()))]
        return []

    def _refuse(self, why: str) -> None:
        with self._lock:
            self._refusal = why
            unfinished = list(self._unfinished)
        for ticket in unfinished:
            ticket.fail(UnavailableError(why))
