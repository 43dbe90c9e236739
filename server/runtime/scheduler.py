"""The device, with all that works on it, and the queue of its tasks. One thread uses it."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any

from convserve.core.errors import ConvError, DeadlineExceededError
from convserve.server.algo_cache import AlgoCache
from convserve.server.common import logs
from convserve.server.common.config import Config
from convserve.server.engines.base import DeviceLostError
from convserve.server.engines.engine import Engine
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.faults.guard import FaultGuards
from convserve.server.limits import DeviceLimits
from convserve.server.memory.pool import MemoryPool
from convserve.server.memory.resident import ResidentTensors
from convserve.server.memory.task_buffers import Location
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.batch_throttle import BatchThrottle
from convserve.server.runtime.op_runner import Runner
from convserve.server.runtime.planner import Planner
from convserve.server.runtime.preload import preload
from convserve.server.runtime.program_cache import ProgramCache
from convserve.server.tasks import Task, TaskContext
from convserve.server.tuning.queue import Priority, Search, SearchQueue
from convserve.server.tuning.tuner import Tuner

# Background tuning waits for this long a pause in the requests.
_IDLE_SECONDS = 0.05
_HOUSEKEEPING_SECONDS = 0.25
_SHELF_SECONDS = 1.0

log = logging.getLogger(__name__)


class Ticket:
    """A task on its way. `on_done` is called once: with its outcome, a ConvError, or None if it was cancelled."""

    def __init__(
        self,
        queue: deque["Ticket"],
        searches: SearchQueue,
        context: TaskContext,
        steps: Generator[Search, None, Any],
        on_done: Callable[[Any], None],
    ) -> None:
        self._queue, self._searches = queue, searches
        self.context, self.is_batch, self.owner = context, context.is_batch, context.owner
        self._awaited: Search | None = None
        self._steps = steps
        self._on_done = on_done
        self.abandoned = False

    def resume(self) -> None:
        self._awaited = None
        self._queue.append(self)

    def cancel(self) -> None:
        self.abandoned = True
        if self._awaited:
            self._searches.remove_waiter(self._awaited, self)
            self._awaited = None
        self._on_done(None)

    def advance(self) -> None:
        """Runs the task, or leaves it with the search that it must wait for."""
        try:
            if time.monotonic() > self.context.deadline:
                raise DeadlineExceededError("the request outlasted its timeout before the device was free for it")
            self._awaited = next(self._steps)
            self._searches.add_waiter(self._awaited, self)
            return
        except StopIteration as end:
            outcome = end.value
        except DeviceLostError:
            raise
        except ConvError as error:
            outcome = error
        except Exception as error:
            log.exception("a task failed", extra=logs.fields(request_id=self.context.request_id))
            outcome = ConvError(f"the request failed in the server: {error!r}")
        self._on_done(outcome)


class Executor:
    def __init__(
        self,
        engine: Engine,
        kernels: KernelCache,
        config: Config,
        metrics: DeviceMetrics,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        self.engine, self._heartbeat = engine, metrics.heartbeat
        self.limits = limits = DeviceLimits.of(config, engine.info.memory_bytes, engine.device.shares_host_memory)
        self.guards = guards = FaultGuards(engine, config.state_dir, limits.request_operations, metrics.heartbeat)
        self._memory = memory = MemoryPool(engine.device, metrics)
        self.tensors = ResidentTensors(memory, limits.resident_bytes, config.lease_seconds, metrics)
        tuner = Tuner(engine, memory, guards, config.tuning_seconds, clock)
        cache = AlgoCache(config.state_dir, config.cache_entries, metrics)
        self._planner = Planner(engine, kernels, tuner, cache, guards, metrics, limits.workspace_limit)
        self._programs = ProgramCache(engine.device, memory, metrics, config.program_shapes, limits.resident_bytes // 2)
        self._runner = Runner(engine, memory, self._planner, self.tensors, self._programs, guards, metrics)
        self._queue: deque[Ticket] = deque()
        self._batch: deque[Ticket] = deque()
        self._throttle = BatchThrottle()
        # How many tasks go ahead of the next step of tuning.
        self._turns = 0
        self._last_task = 0.0
        self._searching = False
        self._release_seconds, self._released = config.release_seconds, 0.0
        self._shelf_seen = 0.0

    def preload(self, most: int, seconds: float) -> int:
        count = preload(self.engine.device, self._memory, self._planner, most, seconds)
        self._heartbeat.idle()
        return count

    def submit(
        self, task: Task, context: TaskContext, locations: Sequence[Location], on_done: Callable[[Any], None]
    ) -> Ticket:
        if context.is_batch and not self._batch:
            self._throttle.note_waiting(time.monotonic())
        queue = self._batch if context.is_batch else self._queue
        ticket = Ticket(
            queue, self._planner.searches, context, self._runner.carry_out(task, context, locations), on_done
        )
        ticket.resume()
        return ticket

    def complete(self, task: Task, locations: Sequence[Location] = ()) -> Any:
        """Works until the task is done, for a caller that has nothing else to attend to."""
        outcomes: list[Any] = []
        self.submit(task, TaskContext(submitted=time.monotonic()), locations, outcomes.append)
        while not outcomes:
            self.work()
        if isinstance(outcomes[0], ConvError):
            raise outcomes[0]
        return outcomes[0]

    @property
    def patience(self) -> float:
        """How long the caller may wait for requests before it calls `work` again."""
        if self._queue or self._searching:
            return 0
        if self._batch or self._planner.searches.priority() is Priority.BATCH:
            return min(self._throttle.wait(time.monotonic()), _HOUSEKEEPING_SECONDS)
        return _IDLE_SECONDS if self._planner.searches else _HOUSEKEEPING_SECONDS

    def work(self) -> None:
        """One task, or one step of tuning. The requests that have arrived and tuning take turns, so neither starves."""
        searches, now = self._planner.searches, time.monotonic()
        priority = searches.priority()
        if self._is_batch_turn(now, priority):
            self._advance(self._batch) if self._batch else self._search(Priority.BATCH)
            self._throttle.note_turn(now, time.monotonic())
            self._searching = searches.priority() is Priority.REQUEST
        elif self._queue and (self._turns or priority is not Priority.REQUEST):
            self._turns = max(self._turns - 1, 0)
            self._advance(self._queue)
            self._searching, self._throttle.last_request = searches.priority() is Priority.REQUEST, self._last_task
        else:
            busy = self._queue or self._batch or priority is Priority.BATCH
            idle = not busy and now - self._last_task >= _IDLE_SECONDS
            self._searching = self._search(Priority.BACKGROUND if idle else Priority.REQUEST)
            self._turns = len(self._queue)
        self._heartbeat.idle()

    def housekeeping(self, moment: float) -> None:
        """Between tasks, once their replies have left. Leases that ended by `moment` are freed."""
        self._runner.timer.read_all()
        self.tensors.expire(moment)
        if moment - self._shelf_seen >= _SHELF_SECONDS:
            self._shelf_seen = moment
            self._programs.drop_removed()
        if moment - self._released >= self._release_seconds:
            self._released = moment
            self._memory.release_unneeded()

    def close(self) -> None:
        self._planner.close()
        self._programs.drop_all()
        self.tensors.expire(math.inf)
        self._memory.release_all()
        self.engine.close()

    def _is_batch_turn(self, now: float, priority: Priority) -> bool:
        if not (self._batch or priority is Priority.BATCH):
            return False
        is_wanted = self._queue or priority is Priority.REQUEST
        return self._throttle.is_starving(now) if is_wanted else not self._throttle.wait(now)

    def _advance(self, queue: deque[Ticket]) -> None:
        ticket = queue.popleft()
        if not ticket.abandoned:
            self._heartbeat.request_id.write(ticket.context.request_id)
            ticket.advance()
            self._last_task = time.monotonic()

    def _search(self, least: Priority) -> bool:
        self._heartbeat.request_id.write("")
        return self._planner.searches.step(least)
