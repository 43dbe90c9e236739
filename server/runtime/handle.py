"""What `Runtime.prepare` gives, and `Runtime.run` takes."""

from collections.abc import Sequence
from typing import NamedTuple

from convserve.server.faults.guard import FaultGuard
from convserve.server.runtime.batch_sizes import Piece, ReadyShape
from convserve.server.runtime.planner import Choice
from convserve.server.tasks import Compute, RunProgram, Transfer


class Handle(NamedTuple):
    """A task whose algorithms are chosen and built."""

    task: Compute | Transfer | RunProgram
    # For `Compute`, one for each step, with None for an empty batch. For a program, those that were just looked up.
    choices: Sequence[Choice | None] = ()
    # A program's. They may be evicted, so such a handle must be run before the runtime is used for anything else.
    shape: ReadyShape | None = None
    pieces: Sequence[Piece] = ()
    tuning_seconds: float = 0.0

    @property
    def guard(self) -> FaultGuard | None:
        """What a fault is blamed on, if that is the same throughout the task."""
        if self.pieces:
            return self.pieces[0].executable.guard if len(self.pieces) == 1 else None
        return self.choices[0].guard if len(self.choices) == 1 and self.choices[0] else None
