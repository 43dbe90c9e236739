"""What `Runtime.prepare` gives, and `Runtime.run` takes."""

from collections.abc import Sequence
from typing import NamedTuple

from convserve.server.common.errors import DeviceFullError
from convserve.server.faults.guard import FaultGuard
from convserve.server.runtime.executable import Executable
from convserve.server.runtime.planner import Choice
from convserve.server.tasks import Compute, RunProgram, Transfer


class Handle(NamedTuple):
    """A task whose algorithms are chosen and built."""

    task: Compute | Transfer | RunProgram
    # For `Compute`, one for each step, with None for an empty batch. For a program, those that were just looked up.
    choices: Sequence[Choice | None] = ()
    # A program's. It may be evicted, so such a handle must be run before the runtime is used for anything else.
    executable: Executable | None = None

    @property
    def guard(self) -> FaultGuard | None:
        """What a fault is blamed on, if that is the same throughout the task."""
        if self.executable:
            return self.executable.guard
        return self.choices[0].guard if len(self.choices) == 1 and self.choices[0] else None


class BuildOutOfMemoryError(DeviceFullError):
    """A program's algorithms were chosen, but there is no memory to build them."""

    def __init__(self, message: str, handle: Handle) -> None:
        super().__init__(message)
        self.handle = handle
