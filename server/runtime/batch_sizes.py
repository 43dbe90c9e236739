"""The batch sizes at which a program is ready for one shape of sample, and how a call is padded or split to them."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from convserve.core.options import DEFAULT_MAX_BATCH
from convserve.server.runtime.executable import Executable
from convserve.server.tasks import RunProgram

# Past this, preparing the call's own size is likely to be quicker than padding or splitting.
_MAX_PADDING_SECONDS, _MAX_PIECES = 1.0, 1000


class Piece(NamedTuple):
    """One run, for some of a call's samples."""

    executable: Executable
    first: int
    samples: int


@dataclass(eq=False)
class ReadyShape:
    # One of its calls.
    task: RunProgram
    # If not, it serves only calls of exactly that shape, as one sample.
    is_separable: bool
    # By size, the least recently built first.
    executables: dict[int, Executable] = field(default_factory=dict)
    # The batch of the latest call, and how many in a row have had it.
    latest_batch: int = 0
    repeats: int = 0
    # By time.monotonic(), to within a minute.
    used_at: float = field(default_factory=time.monotonic)

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.executables.values())

    @property
    def key(self) -> str:
        return self.task.sample_key if self.is_separable else self.task.key

    def samples_of(self, task: RunProgram) -> int:
        return task.batch if self.is_separable else 1

    def task_for(self, size: int) -> RunProgram:
        return self.task.with_batch(size) if self.is_separable else self.task

    def pieces(self, task: RunProgram) -> list[Piece]:
        """Empty if the call should wait for an executable of its own size."""
        samples, first, pieces = self.samples_of(task), 0, list[Piece]()
        if exact := self.executables.get(samples):
            return [Piece(exact, 0, samples)]
        if not best_for(samples, self.executables.values()):
            return []
        while first < samples:
            if len(pieces) == _MAX_PIECES:
                return []
            executable = _fastest_for(samples - first, self.executables.values())
            pieces.append(Piece(executable, first, min(executable.size, samples - first)))
            first += executable.size
        return pieces


def best_for(samples: int, executables: Collection[Executable]) -> Executable | None:
    """The one to run next when that many samples wait. None if each would waste too long on padding."""
    if not executables:
        return None
    best = _fastest_for(samples, executables)
    return best if best.seconds * (1 - samples / best.size) <= _MAX_PADDING_SECONDS else None


def _fastest_for(samples: int, executables: Collection[Executable]) -> Executable:
    """Of the nearest size on either side, the one that gets through more samples in a second."""
    below = max((each for each in executables if each.size <= samples), key=lambda each: each.size, default=None)
    above = min((each for each in executables if each.size >= samples), key=lambda each: each.size, default=None)
    return min(filter(None, (above, below)), key=lambda each: each.seconds / min(each.size, samples))


def standard_sizes(max_batch: int, on_host: bool) -> list[int]:
    """A GPU is far from full at a small batch, so padding costs it less than the host, and it needs fewer sizes."""
    ratio, largest = 2 if on_host else 4, max(max_batch, DEFAULT_MAX_BATCH)
    powers = (ratio**power for power in range(largest.bit_length()))
    return sorted({*(size for size in powers if size < largest), max_batch, largest})


def size_for(batch: int, max_batch: int, on_host: bool) -> int:
    """The standard size that holds a call, or for a larger call a power of four that splits it into few pieces."""
    sizes = standard_sizes(max_batch, on_host)
    return next((size for size in sizes if size >= batch), max(sizes[-1], 1 << (batch.bit_length() - 1) // 2 * 2))
