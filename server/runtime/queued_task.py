"""A task from its arrival at the scheduler until its outcome."""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from convserve.core.errors import ConvError, DeadlineExceededError
from convserve.server.common import logs
from convserve.server.engines.base import DeviceLostError
from convserve.server.memory.task_buffers import Operand
from convserve.server.runtime.replay import ReplaySlot
from convserve.server.runtime.shared_steps import Steps
from convserve.server.tasks import RunProgram, TaskContext
from convserve.server.tuning.queue import Priority, Search, SearchQueue

log = logging.getLogger(__name__)


class QueuedTask:
    """`on_done` is called once: with the task's outcome, a ConvError, or None if the task was cancelled."""

    # A program's call that may join a batch, and its operands.
    call: RunProgram | None = None
    operands: Sequence[Operand] = ()
    slot: ReplaySlot | None = None
    # Set while the device works on its operands. It waits for that, and finishes the task.
    wait_for_device: Callable[[], object] | None = None
    has_begun = is_done = False
    _awaited: Search | None = None

    def __init__(
        self,
        queue: deque["QueuedTask"],
        priority: Priority,
        searches: SearchQueue,
        context: TaskContext,
        execution: Steps[Any],
        on_done: Callable[[Any], None],
    ) -> None:
        self.context = context
        self.priority = priority
        self.owner = context.owner
        self._queue = queue
        self._searches = searches
        self._execution = execution
        self._on_done = on_done

    def resume(self) -> None:
        self._awaited = None
        self._queue.append(self)

    def cancel(self) -> None:
        """When this returns, the device no longer touches the task's operands."""
        if self.wait_for_device:
            self.wait_for_device()
        if self._awaited:
            self._searches.remove_waiter(self._awaited, self)
            self._awaited = None
        self.finish(None)

    def finish(self, outcome: Any) -> None:
        if not self.is_done:
            self.is_done, self.wait_for_device = True, None
            self._execution.close()
            self._on_done(outcome)

    def advance(self, until: float = 0.0) -> None:
        """Runs the task, or steps of its preparation until that time, or parks it with a search that it waits for."""
        try:
            if time.monotonic() > self.context.deadline:
                raise DeadlineExceededError("the request outlasted its timeout before the device was free for it")
            # Once the task has begun, it is neither replayed nor batched.
            self.slot = self.call = None
            self.has_begun = True
            while not (awaited := next(self._execution)) and time.monotonic() < until:
                pass
            self._awaited = awaited
            if self._awaited:
                self._searches.add_waiter(self._awaited, self)
            else:
                self._queue.append(self)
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
        self.finish(outcome)
