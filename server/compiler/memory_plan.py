"""Lays a program's buffers out in one block, so that each reuses the space of those that are no longer needed."""

import bisect

from convserve.server.common.alignment import aligned
from convserve.server.compiler.instructions import Lowered


def plan_memory(lowered: Lowered) -> tuple[dict[int, int], int]:
    """Returns the offset of each buffer but the weights, and the size of the block."""
    uses = [(at, buffer) for at, instruction in enumerate(lowered.instructions) for buffer in instruction.buffers]
    last_use = {buffer: at for at, buffer in uses}
    last_use |= {buffer: len(lowered.instructions) for buffer, _ in lowered.outputs}
    births = [*((-1, buffer) for buffer in lowered.inputs), *uses]
    offsets: dict[int, int] = {}
    # The start, end and last use of each live buffer, sorted by start.
    live: list[tuple[int, int, int]] = []
    total = 0
    for moment, buffer in births:
        if buffer not in offsets and buffer >= lowered.weight_count:
            live, size, start = [each for each in live if each[2] >= moment], aligned(lowered.sizes[buffer]), 0
            for other_start, other_end, _ in live:
                if start + size <= other_start:
                    break
                start = max(start, other_end)
            bisect.insort(live, (start, start + size, last_use.get(buffer, moment)))
            offsets[buffer], total = start, max(total, start + size)
    return offsets, total
