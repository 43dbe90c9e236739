"""An algorithm for problems that are nearly all padding, which it never writes out.

The other algorithms stage at least one whole window of the padded x, which is huge with a large stride and dilation.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from convserve.core.problem import Convolution, Direction, Role
from convserve.server.engines.cpu.algorithms import CALL_COST, ELEMENT_COST
from convserve.server.engines.cpu.arrays import activate, allocate_arrays, total_bytes
from convserve.server.engines.cpu.blocked import in_block_order

# The algorithm is offered if one window outgrows x by this factor, and has this many elements.
_MIN_FACTOR = 8
_MIN_ELEMENTS = 2**16
_SUBSCRIPTS = {
    Direction.FORWARD: "gcnXYZ,gkc->gknXYZ",
    Direction.DGRAD: "gknXYZ,gkc->gcnXYZ",
    Direction.WGRAD: "gknXYZ,gcnXYZ->gkc",
}


def is_applicable(problem: Convolution) -> bool:
    return math.prod(problem.span) >= max(_MIN_FACTOR * math.prod(problem.x_size), _MIN_ELEMENTS)


def cost(problem: Convolution) -> float:
    axes = [_tap_overlaps(problem, axis) for axis in range(problem.rank)]
    pixels = math.prod(sum(y.stop - y.start for _, _, y in axis) for axis in axes)
    products = pixels * problem.batch * problem.filters * problem.group_channels
    return (products + problem.output.size) * ELEMENT_COST + (1 + math.prod(map(len, axes))) * 4 * CALL_COST


class ClippedPlan:
    """Multiplies each tap with the part of x that it meets, and sums in float64."""

    def __init__(self, problem: Convolution) -> None:
        self._problem = problem
        buffer = ((problem.output.size,), np.dtype(np.float64))
        self._buffers = {"total": buffer, "term": buffer}
        self._axes = [_tap_overlaps(problem, axis) for axis in range(problem.rank)]
        self._subscripts = _SUBSCRIPTS[problem.direction].replace("XYZ", "XYZ"[: problem.rank])
        self.workspace_bytes = total_bytes(self._buffers)

    @np.errstate(all="ignore")
    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        problem = self._problem
        scratch = allocate_arrays(workspace, self._buffers)
        given = {role: in_block_order(problem, role, at) for role, at in zip(problem.input_roles, inputs, strict=True)}
        result = in_block_order(problem, problem.output_role, output)
        total, term = (scratch[name].reshape(result.shape) for name in ("total", "term"))
        total.fill(0)
        for overlap in itertools.product(*self._axes):
            places = zip((Role.W, Role.X, Role.Y), zip(*overlap, strict=True), strict=True)
            windows = {role: (..., *place) for role, place in places}
            first, second = (given[role][windows[role]] for role in problem.input_roles[:2])
            window = windows[problem.output_role]
            np.einsum(self._subscripts, first, second, out=term[window], dtype=np.float64, casting="unsafe")
            total[window] += term[window]
        if problem.bias:
            total += given[Role.BIAS].astype(np.float64)
        if problem.activation:
            activate(total, problem.activation)
        np.copyto(result, total, casting="unsafe")

    def close(self) -> None:
        pass


def _tap_overlaps(problem: Convolution, axis: int) -> list[tuple[int, slice, slice]]:
    """Each tap that meets x along this axis, with the positions of x and of y where it does."""
    stride = problem.stride[axis]
    overlaps = []
    for tap in range(problem.w_size[axis]):
        offset = tap * problem.dilation[axis] - problem.padding[axis][0]
        start = max(-(offset // stride), 0)
        stop = min((problem.x_size[axis] - 1 - offset) // stride + 1, problem.y_size[axis])
        if start < stop:
            x = slice(start * stride + offset, (stop - 1) * stride + offset + 1, stride)
            overlaps.append((tap, x, slice(start, stop)))
    return overlaps
