"""Decides what the device does next: a request's task, a batch job's task, or one step of tuning."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from typing import Any

from convserve.core.errors import ConvError, DeadlineExceededError
from convserve.server.common import logs
from convserve.server.engines.base import DeviceLostError, EngineError
from convserve.server.memory.task_buffers import Operand
from convserve.server.runtime.job_throttle import JobThrottle
from convserve.server.runtime.replay import Replay, ReplaySlot
from convserve.server.runtime.runtime import Runtime
from convserve.server.tasks import Task, TaskContext
from convserve.server.tuning.queue import Priority, Search, SearchQueue

# Background tuning waits for this long a pause in the requests.
_IDLE_SECONDS = 0.05
_HOUSEKEEPING_SECONDS = 0.25
# Replays run back to back for up to this long, before the worker reads its sockets again.
_REPLAY_TURN_SECONDS = 0.002

log = logging.getLogger(__name__)


class QueuedTask:
    """`on_done` is called once: with the task's outcome, a ConvError, or None if the task was cancelled."""

    def __init__(
        self,
        queue: deque["QueuedTask"],
        searches: SearchQueue,
        context: TaskContext,
        execution: Generator[Search, None, Any],
        on_done: Callable[[Any], None],
        slot: ReplaySlot | None,
    ) -> None:
        self.context = context
        self.slot = slot
        self.owner = context.owner
        self.is_job = context.is_job
        self.is_cancelled = False
        self._queue = queue
        self._searches = searches
        self._awaited: Search | None = None
        self._execution = execution
        self.on_done = on_done

    def resume(self) -> None:
        self._awaited = None
        self._queue.append(self)

    def cancel(self) -> None:
        self.is_cancelled = True
        if self._awaited:
            self._searches.remove_waiter(self._awaited, self)
            self._awaited = None
        self.on_done(None)

    def advance(self) -> None:
        """Runs the task, or parks it with the search that it must wait for."""
        try:
            if time.monotonic() > self.context.deadline:
                raise DeadlineExceededError("the request outlasted its timeout before the device was free for it")
            # Once the task has begun, it is not replayed.
            self.slot = None
            self._awaited = next(self._execution)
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
        self.on_done(outcome)


class Scheduler:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._searches = runtime.searches
        self._heartbeat = runtime.heartbeat
        self._requests: deque[QueuedTask] = deque()
        self._job_tasks: deque[QueuedTask] = deque()
        self._throttle = JobThrottle()
        # On the host, a launch does the work, and so would hold up the previous reply.
        self._overlaps = not runtime.engine.device.shares_host_memory
        self._tasks_before_tuning = 0
        self._last_task_ended = 0.0
        # Whether a search should take its next step without delay.
        self._is_tuning = False

    def submit(
        self,
        task: Task,
        operands: Sequence[Operand],
        context: TaskContext,
        on_done: Callable[[Any], None],
        slot: ReplaySlot | None = None,
    ) -> QueuedTask:
        if context.is_job and not self._job_tasks:
            self._throttle.note_waiting(time.monotonic())
        queue = self._job_tasks if context.is_job else self._requests
        execution = self.runtime.execute(task, operands, context, slot)
        queued = QueuedTask(queue, self._searches, context, execution, on_done, slot)
        queue.append(queued)
        return queued

    def complete(self, task: Task, operands: Sequence[Operand] = ()) -> Any:
        """Runs the task to its end, for a caller with nothing else to do meanwhile."""
        outcomes: list[Any] = []
        self.submit(task, operands, TaskContext(submitted=time.monotonic()), outcomes.append)
        while not outcomes:
            self.run_next()
        if isinstance(outcomes[0], ConvError):
            raise outcomes[0]
        return outcomes[0]

    @property
    def max_wait_seconds(self) -> float:
        """How long the caller may wait for new tasks before it calls `run_next` again."""
        if self._requests or self._is_tuning:
            return 0
        if self._job_tasks or self._searches.priority() is Priority.JOB:
            return min(self._throttle.seconds_until_turn(time.monotonic()), _HOUSEKEEPING_SECONDS)
        return _IDLE_SECONDS if self._searches else _HOUSEKEEPING_SECONDS

    def run_next(self) -> None:
        """Runs one task, or one step of tuning. The requests that have arrived and tuning take turns."""
        now, priority = time.monotonic(), self._searches.priority()
        if self._is_job_turn(now, priority):
            if self._job_tasks:
                self._advance(self._job_tasks)
            else:
                self._tune(Priority.JOB)
            self._throttle.note_turn(now, time.monotonic())
            self._is_tuning = self._searches.priority() is Priority.REQUEST
        elif self._requests and (self._tasks_before_tuning or priority is not Priority.REQUEST):
            waiting = len(self._requests)
            self._replay(now)
            if len(self._requests) == waiting:
                self._advance(self._requests)
            self._tasks_before_tuning = max(self._tasks_before_tuning - waiting + len(self._requests), 0)
            self._throttle.last_request = self._last_task_ended
            self._is_tuning = self._searches.priority() is Priority.REQUEST
        else:
            is_busy = self._requests or self._job_tasks or priority is Priority.JOB
            is_idle = not is_busy and now - self._last_task_ended >= _IDLE_SECONDS
            self._is_tuning = self._tune(Priority.BACKGROUND if is_idle else Priority.REQUEST)
            self._tasks_before_tuning = len(self._requests)
        self._heartbeat.idle()

    def _is_job_turn(self, now: float, priority: Priority) -> bool:
        if not (self._job_tasks or priority is Priority.JOB):
            return False
        has_requests = self._requests or priority is Priority.REQUEST
        return self._throttle.is_starving(now) if has_requests else not self._throttle.seconds_until_turn(now)

    def _replay(self, now: float) -> None:
        """Runs the first requests, if they have replays. Each is launched before the last one's reply is sent."""
        requests, replays, device = self._requests, self.runtime.replays, self.runtime.engine.device
        started, running = now, None
        while requests and now - started < _REPLAY_TURN_SECONDS:
            queued = requests[0]
            if not queued.slot or queued.is_cancelled or now > queued.context.deadline:
                break
            # A fault must show before another problem takes the blame.
            if running and not (self._overlaps and queued.slot.replay and queued.slot.replay.guard is running[1].guard):
                self._finish(*running)
                running = None
            if not (replay := replays.find(queued.slot)):
                break
            self._heartbeat.request_id.write(queued.context.request_id)
            replay.guard.begin(replay.result.algorithm_id)
            try:
                replay.launch()
            except DeviceLostError:
                raise
            except Exception:
                # The ordinary run that follows reports the cause.
                device.synchronize()
                replays.drop(queued.slot)
                break
            requests.popleft()
            event = device.record_event() if requests else None
            if running:
                self._finish(*running)
            running = queued, replay, event, now
            now = time.monotonic()
        if running:
            self._finish(*running)

    def _finish(self, queued: QueuedTask, replay: Replay, event: Any, launched_at: float) -> None:
        device = self.runtime.engine.device
        try:
            if event is None:
                device.synchronize()
            else:
                device.wait_for(event)
        except EngineError as error:
            queued.on_done(ConvError(f"the request failed in the server: {error!r}"))
        else:
            queued.on_done([replay.result])
            self.runtime.replays.count(replay, max(launched_at - queued.context.submitted, 0.0))
        self._last_task_ended = time.monotonic()

    def _advance(self, queue: deque[QueuedTask]) -> None:
        queued = queue.popleft()
        if not queued.is_cancelled:
            self._heartbeat.request_id.write(queued.context.request_id)
            queued.advance()
            self._last_task_ended = time.monotonic()

    def _tune(self, lowest: Priority) -> bool:
        self._heartbeat.request_id.write("")
        return self._searches.step(lowest)
