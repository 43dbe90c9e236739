"""One runtime that the caller's threads take turns at. It has no thread of its own."""

import os
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

from convserve.core.errors import (
    CancelledError,
    ConvError,
    DeadlineExceededError,
    InvalidArgumentError,
    UnavailableError,
)
from convserve.server.common.config import Config
from convserve.server.embedded import interrupts
from convserve.server.embedded.turns import turns
from convserve.server.engines.base import DeviceLostError, EngineError, EngineUnavailableError
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.registry import open_engine
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.queued_task import QueuedTask
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.shared_steps import Steps
from convserve.server.tasks import TaskContext
from convserve.server.tuning.queue import Priority

_Outcome = TypeVar("_Outcome")


class Session:
    def __init__(self, config: Config) -> None:
        """Must have the turn. It leaves the device's context current on this thread."""
        kernels = KernelCache(config.state_dir / "kernels")
        try:
            engine, reason = open_engine(config.engine, config.devices[0], kernels)
        except (EngineUnavailableError, DeviceLostError) as error:
            raise UnavailableError(f"the embedded runtime did not start: {error}") from None
        self.runtime = Runtime(engine, kernels, config, DeviceMetrics(), is_embedded=True)
        self.info = self.runtime.describe(config.devices[0], reason)
        self.process_id, self.is_closed = os.getpid(), False

    def in_turn(self, deadline: float, work: Callable[..., _Outcome], *arguments: Any) -> _Outcome:
        turns.wait_until_free(deadline)
        return turns.take(lambda: self.on_device(work, *arguments))

    def on_device(self, work: Callable[..., _Outcome], *arguments: Any) -> _Outcome:
        """Runs `work` on the device's own stream. Only it may use the runtime, or the methods below."""
        if self.is_closed:
            raise CancelledError("this client is closed")
        device, gpu = self.runtime.engine.device, self.runtime.gpu
        try:
            device.push_context()
            try:
                if gpu:
                    gpu.use_stream(None)
                return interrupts.hold_during(work, *arguments)
            finally:
                device.pop_context()
        except (EngineError, DeviceLostError) as error:
            raise failure(error) from error

    def complete(self, steps: Steps[_Outcome], deadline: float, stream: int | None = None) -> _Outcome:
        """Takes all the steps, and runs the searches that they wait for, after the work on the caller's stream."""
        searches, queue, outcomes = self.runtime.searches, deque[QueuedTask](), list[Any]()
        queue.append(task := QueuedTask(queue, Priority.REQUEST, searches, TaskContext(), steps, outcomes.append))
        has_searched = False
        try:
            while not outcomes:
                interrupts.deliver()
                if time.monotonic() > deadline:
                    raise DeadlineExceededError("the call outlasted its timeout while it tuned")
                if queue:
                    queue.popleft().advance()
                    continue
                if not has_searched and stream is not None:
                    # The caller's kernels would slow the trials down.
                    self.wait_for(stream, "its first call of a kind, which tunes; make one before the capture")
                has_searched = True
                searches.step(Priority.REQUEST)
        except BaseException as error:
            task.cancel()
            # After a timeout, the next call goes on with the search. An interrupt may have ended it.
            if not isinstance(error, DeadlineExceededError):
                searches.close()
            raise
        if has_searched:
            # The caller's own allocator needs the memory that the trials took.
            self.runtime.memory.release_all()
        if isinstance(outcomes[0], ConvError):
            raise outcomes[0]
        return cast(_Outcome, outcomes[0])

    def wait_for(self, stream: int, subject: str) -> None:
        """Makes the device's own stream wait for a caller's. `subject` is what could not be done in a capture."""
        gpu = self.runtime.gpu
        assert gpu
        gpu.use_stream(stream)
        if gpu.is_capturing():
            gpu.use_stream(None)
            raise InvalidArgumentError(f"the stream is being captured into a CUDA graph, which cannot hold {subject}")
        event = gpu.record_event()
        gpu.use_stream(None)
        gpu.start_after(event)

    def hand_back(self, stream: int) -> None:
        """Makes a caller's stream wait for the device's own."""
        gpu = self.runtime.gpu
        assert gpu
        event = gpu.record_event()
        gpu.use_stream(stream)
        gpu.start_after(event)
        gpu.use_stream(None)


def failure(error: EngineError | DeviceLostError) -> ConvError:
    if isinstance(error, DeviceLostError):
        return ConvError(f"{error}, for this work or for earlier work of this process. Only a new process recovers")
    return ConvError(f"the call failed on the device: {error}")
