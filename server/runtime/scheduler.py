"""Decides what the device does next: a request's task, a batch of calls, a batch job's task, or background work."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from convserve.core.errors import ConvError
from convserve.server.engines.base import DeviceLostError, EngineError
from convserve.server.memory.task_buffers import HostOperand, Operand
from convserve.server.runtime.background import BackgroundWork
from convserve.server.runtime.job_throttle import JobThrottle
from convserve.server.runtime.queued_task import QueuedTask
from convserve.server.runtime.replay import Replay, ReplaySlot
from convserve.server.runtime.runtime import Runtime
from convserve.server.tasks import RunProgram, Task, TaskContext, WarmProgram
from convserve.server.tuning.queue import Priority

# After this long with no task, background work has the whole device.
_IDLE_SECONDS = 0.05
_HOUSEKEEPING_SECONDS = 0.25
# Replays run back to back for up to this long, before the worker reads its sockets again.
_REPLAY_TURN_SECONDS = 0.002
_MAX_TURN_SECONDS = 1.0


class Scheduler:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.background = BackgroundWork(runtime)
        self._searches = runtime.searches
        self._heartbeat = runtime.heartbeat
        self._batcher = runtime.batcher
        self._requests: deque[QueuedTask] = deque()
        self._job_tasks: deque[QueuedTask] = deque()
        self._throttle = JobThrottle()
        # On the host, a launch does the work, and so would hold up the previous reply.
        self._overlaps = not runtime.engine.device.shares_host_memory
        self._tasks_before_tuning = 0
        self._last_task_ended = self._last_task_seconds = self._served_seconds = 0.0

    def submit(
        self,
        task: Task,
        operands: Sequence[Operand],
        context: TaskContext,
        on_done: Callable[[Any], None],
        slot: ReplaySlot | None = None,
    ) -> QueuedTask:
        execution = self.runtime.execute(task, operands, context, slot)
        if isinstance(task, WarmProgram):
            return self.background.add(Priority.WARMING, context, execution, on_done)
        if context.is_job and not self._job_tasks:
            self._throttle.note_waiting(time.monotonic())
        queue, priority = (self._job_tasks, Priority.JOB) if context.is_job else (self._requests, Priority.REQUEST)
        queued = QueuedTask(queue, priority, self._searches, context, execution, on_done)
        queued.slot = slot
        if isinstance(task, RunProgram) and _may_join_a_batch(task, operands):
            queued.call, queued.operands = task, operands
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
        now, priority = time.monotonic(), self._searches.priority()
        if self._requests or self._batcher.is_busy or priority is Priority.REQUEST:
            return 0
        seconds = _HOUSEKEEPING_SECONDS
        if has_jobs := self._job_tasks or priority is Priority.JOB:
            seconds = min(self._throttle.seconds_until_turn(now), seconds)
        if kind := self.background.next_priority():
            until_idle = seconds if has_jobs else self._last_task_ended + _IDLE_SECONDS - now
            seconds = max(min(seconds, until_idle, self.background.seconds_until_turn(kind, now)), 0)
        return seconds

    def run_next(self) -> None:
        """Runs one task, or one step of other work. The requests that have arrived and their tuning take turns."""
        batcher, requests = self._batcher, self._requests
        if batcher.is_busy:
            batcher.finish_ended()
            self._throttle.last_request = self._last_task_ended = time.monotonic()
        now, priority = time.monotonic(), self._searches.priority()
        if (kind := self.background.next_priority()) and self._is_background_turn(kind, now, priority):
            batcher.finish_all()
            self.background.take_turn(kind, self._is_idle(now, priority), self._last_task_seconds)
            self._last_task_seconds = 0.0
        elif self._is_job_turn(now, priority):
            batcher.finish_all()
            if self._job_tasks:
                self._advance(self._job_tasks)
            else:
                self._tune(Priority.JOB)
            self._throttle.note_turn(now, time.monotonic())
        elif requests and (self._tasks_before_tuning or priority is not Priority.REQUEST):
            waiting = len(requests)
            if requests[0].is_done:
                requests.popleft()
            elif batcher.launch(requests, now):
                # On the host, the launch has done the work.
                self._last_task_ended = time.monotonic()
                self._note_served(now)
            else:
                batcher.finish_all()
                if self._replay(now):
                    self._note_served(now)
                else:
                    self._advance(requests)
            self._tasks_before_tuning = max(self._tasks_before_tuning - max(waiting - len(requests), 1), 0)
            self._throttle.last_request = self._last_task_ended
        elif priority is Priority.REQUEST:
            batcher.finish_all()
            self._tune(Priority.REQUEST)
            self._tasks_before_tuning = len(requests)
        # While a batch runs, a heartbeat would hide a hang.
        if not batcher.is_busy:
            self._heartbeat.idle()

    def _is_background_turn(self, kind: Priority, now: float, priority: Priority) -> bool:
        if kind is Priority.BACKGROUND and priority is Priority.REQUEST:
            return False
        return not self.background.seconds_until_turn(kind, now) or self._is_idle(now, priority)

    def _is_idle(self, now: float, priority: Priority) -> bool:
        is_needed = self._requests or self._job_tasks or priority is not Priority.BACKGROUND
        return not is_needed and now - self._last_task_ended >= _IDLE_SECONDS

    def _is_job_turn(self, now: float, priority: Priority) -> bool:
        if not (self._job_tasks or priority is Priority.JOB):
            return False
        has_requests = self._requests or priority is Priority.REQUEST
        return self._throttle.is_starving(now) if has_requests else not self._throttle.seconds_until_turn(now)

    def _replay(self, now: float) -> bool:
        """Runs the first requests, if they have replays. Each is launched before the last one's reply is sent."""
        requests, replays, device = self._requests, self.runtime.replays, self.runtime.engine.device
        started, running, first = now, None, requests[0]
        while requests and now - started < _REPLAY_TURN_SECONDS:
            queued = requests[0]
            if not queued.slot or queued.is_done or now > queued.context.deadline:
                break
            if queued is not first and len(requests) > 1 and self._batcher.shape_for(queued):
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
        return first.is_done

    def _finish(self, queued: QueuedTask, replay: Replay, event: Any, launched_at: float) -> None:
        device = self.runtime.engine.device
        try:
            if event is None:
                device.synchronize()
            else:
                device.wait_for(event)
        except EngineError as error:
            queued.finish(ConvError(f"the request failed in the server: {error!r}"))
        else:
            queued.finish([replay.result])
            self.runtime.replays.count(replay, max(launched_at - queued.context.submitted, 0.0))
        self._last_task_ended = time.monotonic()

    def _advance(self, queue: deque[QueuedTask]) -> None:
        queued = queue.popleft()
        if not queued.is_done:
            self._heartbeat.request_id.write(queued.context.request_id)
            started = time.monotonic()
            # Building a program gets as long as the tasks that ran while it stood in the queue.
            queued.advance(started + self._served_seconds if queued.has_begun else 0)
            self._last_task_ended = time.monotonic()
            if queued.is_done:
                self._note_served(started)
            else:
                self._served_seconds = 0.0

    def _note_served(self, started: float) -> None:
        self._last_task_seconds = min(self._last_task_ended - started, _MAX_TURN_SECONDS)
        self._served_seconds = min(self._served_seconds + self._last_task_seconds, _MAX_TURN_SECONDS)

    def _tune(self, priority: Priority) -> None:
        self._heartbeat.request_id.write("")
        self._searches.step(priority)


def _may_join_a_batch(task: RunProgram, operands: Sequence[Operand]) -> bool:
    return task.max_batch > 1 and not task.keep and all(type(each) is HostOperand for each in operands)
