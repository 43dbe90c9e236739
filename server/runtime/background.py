"""The work that no call waits for: preparing programs, and tuning. On a busy device it gets a share of the time."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from convserve.core.errors import StorageError
from convserve.server.runtime.queued_task import QueuedTask
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.shared_steps import Steps
from convserve.server.tasks import TaskContext
from convserve.server.tuning.queue import Priority

# A load waits for this work, or it brings the batch size that a busy device lacks, so it gets more than tuning.
_WARMING_SHARE = 1 / 3
# A turn empties the device's queue first, so it takes steps for at least this long.
_TURN_SECONDS = 0.001

log = logging.getLogger(__name__)


class BackgroundWork:
    def __init__(self, runtime: Runtime) -> None:
        self._searches, self._upkeep, self._metrics = runtime.searches, runtime.upkeep, runtime.metrics
        self._runtime = runtime
        self._shares = {Priority.WARMING: _WARMING_SHARE, Priority.BACKGROUND: runtime.tuning_share}
        self._tasks = {priority: deque[QueuedTask]() for priority in self._shares}
        self._rested = {priority: -math.inf if share else math.inf for priority, share in self._shares.items()}
        # The priorities at which a piece of the upkeep's work is in progress.
        self._begun: set[Priority] = set()

    def add(
        self, priority: Priority, context: TaskContext, steps: Steps[Any], on_done: Callable[[Any], None]
    ) -> QueuedTask:
        queue = self._tasks[priority]
        queue.append(QueuedTask(queue, priority, self._searches, context, steps, on_done))
        return queue[-1]

    def next_priority(self) -> Priority | None:
        for priority, tasks in self._tasks.items():
            if tasks or self._searches.has(priority) or self._upkeep.has_work(priority):
                is_paused = priority is Priority.BACKGROUND and time.monotonic() < self._runtime.tuning_paused_until
                return None if is_paused else priority
        return None

    def seconds_until_turn(self, priority: Priority, now: float) -> float:
        return max(self._rested[priority] - now, 0.0)

    def take_turn(self, priority: Priority, is_idle: bool, task_seconds: float = 0.0) -> None:
        """A step cannot be interrupted, so on a busy device a long one is followed by a long rest.

        `task_seconds` is how long the last task took. Turns come only between tasks, so after a long one they are long.
        """
        started, tasks, share = time.monotonic(), self._tasks[priority], self._shares[priority]
        turn_seconds = _TURN_SECONDS if is_idle else max(_TURN_SECONDS, task_seconds * share / max(1 - share, share))
        self._metrics.heartbeat.request_id.write("")
        while time.monotonic() - started < turn_seconds:
            if priority not in self._begun and self._upkeep.has_work(priority):
                self._begun.add(priority)
                self.add(
                    priority, TaskContext(), self._upkeep.next_work(priority), lambda _: self._begun.remove(priority)
                )
            if not tasks:
                if not self._searches.step(priority):
                    break
            elif not (queued := tasks.popleft()).is_done:
                queued.advance()
        seconds = time.monotonic() - started
        self._metrics.background_seconds.add(seconds)
        if share and not is_idle:
            self._rested[priority] = started + seconds / share

    def rebuild_programs(self, seconds: float) -> None:
        """For a new worker: prepares the shapes that were in use for that long, and leaves the rest for later."""
        deadline = time.monotonic() + seconds
        try:
            self._upkeep.want_used_shapes()
        except (StorageError, OSError) as error:
            log.warning("the programs cannot be prepared ahead: %s", error)
        while self.next_priority() is Priority.WARMING and time.monotonic() < deadline:
            self.take_turn(Priority.WARMING, is_idle=True)
            self._metrics.heartbeat.idle()
