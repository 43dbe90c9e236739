"""How a loop kernel's points are shared among a GPU's threads."""

import math
from dataclasses import replace
from typing import NamedTuple

from convserve.server.engines.loops.indexes import Atom, Index, variable
from convserve.server.engines.loops.kernel import Kernel, count_of

_MAX_ACCESS_BYTES, _MAX_LANES = 16, 8
_POINTWISE_BLOCK, _REDUCING_BLOCK = 128, 256
# Threads share a row until each has at most this many steps. Along an outer axis, sharing makes accesses narrower.
_ROW_STEPS, _COLUMN_STEPS = 4, 16
# They share it further while the GPU has fewer threads than this.
_ENOUGH_THREADS = 2**16
# With this many rows, a block takes at least four vectors of each pixel, so that it uses all that it fetches.
_MIN_WIDE_COLUMN_ROWS, _WIDE_COLUMN_PARTS = 256, _REDUCING_BLOCK // 4
_MIN_READ_ALONG = 8


class Schedule(NamedTuple):
    """A row is one point of the outer loops. `parts` threads share its reductions and its inner loops."""

    # The kernel, with its loops as the threads go through them.
    kernel: Kernel
    # How many neighbouring elements a thread takes at once.
    lanes: int
    # Whether those lie along the innermost outer loop, so that a thread has that many rows. Else they lie in one row.
    lanes_are_rows: bool
    # The rows, or the groups of `lanes` rows.
    rows: int
    parts: int
    block: int

    @property
    def blocks(self) -> int:
        return -(-self.rows * self.parts // self.block)


def schedule_of(kernel: Kernel) -> Schedule:
    kernel = _with_even_rows(kernel)
    lanes_are_rows = not (kernel.reductions and _reduces_neighbours(kernel))
    nests = [kernel.inner_loops, *(each.detail.variables for each in kernel.reductions)]
    innermost: list[Atom] = [nest[-1] for nest in ([kernel.outer_loops] if lanes_are_rows else nests) if nest]
    widest = _MAX_ACCESS_BYTES // min(access.dtype.itemsize for access in kernel.accesses)
    lanes = math.gcd(widest, _MAX_LANES, *(loop.extent for loop in innermost)) if innermost else 1
    rows = count_of(kernel.outer_loops) // (lanes if lanes_are_rows else 1)
    if not kernel.reductions:
        return Schedule(kernel, lanes, True, rows, 1, _POINTWISE_BLOCK)
    steps, parts = kernel.row_length // (1 if lanes_are_rows else lanes), 1
    max_steps = _COLUMN_STEPS if lanes_are_rows else _ROW_STEPS
    most = _WIDE_COLUMN_PARTS if lanes_are_rows and rows >= _MIN_WIDE_COLUMN_ROWS else _REDUCING_BLOCK
    while parts < min(most, steps) and (steps > parts * max_steps or rows * parts < _ENOUGH_THREADS):
        parts *= 2
    return Schedule(kernel, lanes, lanes_are_rows, rows, parts, _REDUCING_BLOCK)


def _with_even_rows(kernel: Kernel) -> Kernel:
    """Joins an odd innermost loop, such as three colours, with the next, so that a thread stores whole vectors."""
    if kernel.reductions or len(kernel.loops) < 2 or kernel.loops[-1].extent % 2 == 0 or kernel.loops[-2].extent % 2:
        return kernel
    *others, outer, inner = kernel.loops
    steps = {(target.offset.terms.get(outer), target.offset.terms.get(inner)) for target, _ in kernel.stores}
    if steps != {(inner.extent, 1)}:
        return kernel
    both = Index.of(joined := variable(inner.name, outer.extent * inner.extent))
    stores = tuple(
        each.substituted({outer: both // inner.extent, inner: both % inner.extent}) for each in kernel.stores
    )
    return replace(kernel, loops=(*others, joined), stores=stores)


def read_along(kernel: Kernel) -> Atom | None:
    """For a kernel that transposes, the loop along which neighbouring threads should go, so that they read neighbours.

    Each thread still writes whole vectors.
    """
    if kernel.reductions or not kernel.loops:
        return None
    # For each loop, the bytes of the buffers that are contiguous along it.
    nbytes = dict.fromkeys(reversed(kernel.loops), 0)
    for source, _, offset, _ in kernel.accesses[: -len(kernel.stores)]:
        for loop in kernel.loops:
            if isinstance(source, int) and offset.terms.get(loop) == 1:
                nbytes[loop] += kernel.buffers[source].nbytes
    best = max(nbytes, key=nbytes.__getitem__)
    is_better = nbytes[best] > 2 * nbytes[kernel.loops[-1]] and best.extent >= _MIN_READ_ALONG
    return best if is_better and kernel.loops[-1].extent % _MIN_READ_ALONG == 0 else None


def _reduces_neighbours(kernel: Kernel) -> bool:
    """Whether what the first reduction combines lies side by side in memory."""
    along = kernel.reductions[0].detail.variables[-1]
    steps = [access.offset.terms.get(along, 0) for access in kernel.accesses]
    return not kernel.outer_loops or max(map(abs, steps)) <= 1
