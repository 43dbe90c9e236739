"""Softmax in blocks of whole rows."""

import itertools
from collections.abc import Sequence

import numpy as np

from convserve.core.dtypes import Array
from convserve.core.problem import Softmax
from convserve.server.common.alignment import ALIGNMENT
from convserve.server.engines.cpu.arrays import Buffers, allocate_arrays, dense_array, total_bytes, working_dtype

_BLOCK_BYTES = 4 * 2**20


def rows_per_block(problem: Softmax, workspace_limit: int) -> int:
    row_bytes = 3 * problem.length * working_dtype(problem.dtype).itemsize + 24
    room = min(workspace_limit - 6 * ALIGNMENT, _BLOCK_BYTES)
    return max(min(room // row_bytes, problem.outer * problem.inner), 1)


class SoftmaxPlan:
    def __init__(self, problem: Softmax, rows: int) -> None:
        self._problem = problem
        self._inner = min(rows, problem.inner)
        self._outer = rows // self._inner
        self.workspace_bytes = total_bytes(self._buffers(self._outer, self._inner))

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        problem = self._problem
        x, y = dense_array(inputs[0], problem.output), dense_array(output, problem.output)
        starts = itertools.product(range(0, problem.outer, self._outer), range(0, problem.inner, self._inner))
        with np.errstate(all="ignore"):
            for outer, inner in starts:
                window = np.s_[outer : outer + self._outer, :, inner : inner + self._inner]
                block = x[window]
                self._normalise(block, y[window], allocate_arrays(workspace, self._buffers(*block.shape[::2])))

    def _normalise(self, x: Array, y: Array, scratch: dict[str, Array]) -> None:
        shifted, powers, peaks, scalar, total, ties = scratch.values()
        np.copyto(shifted, x)
        shifted -= np.max(shifted, axis=1, keepdims=True, out=scalar)
        np.exp(shifted, out=powers)
        if not self._problem.log:
            np.sum(powers, axis=1, dtype=np.float64, keepdims=True, out=total)
            np.multiply(powers, np.reciprocal(total, out=scalar), out=y, casting="unsafe")
            return
        # The maximum's term, exp(0) = 1, stays out of the sum, or a log-probability near zero would lose its digits.
        powers -= np.floor(powers, out=peaks)
        np.sum(peaks, axis=1, dtype=np.float64, keepdims=True, initial=-1, out=ties)
        np.sum(powers, axis=1, dtype=np.float64, keepdims=True, out=total)
        total += ties
        np.subtract(shifted, np.log1p(total, out=scalar), out=y, casting="unsafe")

    def close(self) -> None:
        pass

    def _buffers(self, outer: int, inner: int) -> Buffers:
        dtype = working_dtype(self._problem.dtype)
        rows = ((outer, self._problem.length, inner), dtype)
        scalars, sums = ((outer, 1, inner), dtype), ((outer, 1, inner), np.dtype(np.float64))
        return {"shifted": rows, "powers": rows, "peaks": rows, "scalar": scalars, "total": sums, "ties": sums}
