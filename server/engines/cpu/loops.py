"""Runs a loop kernel in NumPy, a block at a time."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from convserve.core.dtypes import Array, DType, TensorSpec
from convserve.server.engines.cpu.arrays import dense_array
from convserve.server.engines.loops.evaluation import Evaluation
from convserve.server.engines.loops.indexes import Atom, Index
from convserve.server.engines.loops.kernel import Kernel
from convserve.server.engines.loops.leaves import Access

# A block's temporaries should stay in the cache.
_BLOCK_ELEMENTS = 2**16
# An outer loop that is innermost in memory keeps this many steps in a block, so that NumPy has rows to work on.
_MIN_ROW = 32


class NumpyLauncher:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def run(self, addresses: Sequence[int]) -> None:
        kernel = self._kernel
        # A client's bool may be any byte.
        specs = (TensorSpec(DType.UINT8, each.shape) if each.dtype is DType.BOOL else each for each in kernel.buffers)
        arrays = [dense_array(address, spec) for address, spec in zip(addresses, specs, strict=True)]
        for points in _blocks(kernel):
            block = _Block(kernel, points, arrays)
            with np.errstate(all="ignore"):
                for store, values in zip(kernel.stores, block.stored_values(), strict=True):
                    block.write(store.target, values)

    def close(self) -> None:
        pass


class _Block(Evaluation):
    def __init__(self, kernel: Kernel, points: dict[Atom, Array], arrays: Sequence[Array]) -> None:
        super().__init__(kernel, points)
        self._arrays = arrays

    def read(self, buffer: int, offset: Index, is_guarded: bool) -> Array:
        if offset.is_affine and not is_guarded:
            return self._view(buffer, offset)
        return np.asarray(self._arrays[buffer].take(self.index(offset), mode="clip"))

    def write(self, target: Access, values: Array) -> None:
        assert isinstance(target.source, int)
        if target.offset.is_affine and not target.guards:
            view = self._view(target.source, target.offset)
            np.copyto(view, values, casting="unsafe")
            return
        offsets, values, wanted = np.broadcast_arrays(self.index(target.offset), values, self.holds(target.guards))
        self._arrays[target.source][offsets[wanted]] = values[wanted]

    def _view(self, buffer: int, offset: Index) -> Array:
        array, first = self._arrays[buffer], offset.constant
        rank = max((self.variables[atom].ndim for atom in offset.terms), default=0)
        shape, strides = [1] * rank, [0] * rank
        for atom, step in offset.terms.items():
            values = self.variables[atom]
            first += step * int(values.flat[0])
            shape[-values.ndim], strides[-values.ndim] = values.size, step * array.itemsize
        return np.lib.stride_tricks.as_strided(array[first:], shape, strides)


def _blocks(kernel: Kernel) -> Iterator[dict[Atom, Array]]:
    """Each block's values of the outer loops. The first axis of each array is the variable's own."""
    loops, steps = kernel.outer_loops, []
    room = max(_BLOCK_ELEMENTS // kernel.row_length, _MIN_ROW)
    for loop in reversed(loops):
        steps.append(min(loop.extent, max(room, 1)))
        room //= loop.extent
    along = [
        [
            np.arange(start, min(start + step, loop.extent)).reshape((-1,) + (1,) * (len(loops) - 1 - axis))
            for start in range(0, loop.extent, step)
        ]
        for axis, (loop, step) in enumerate(zip(loops, reversed(steps), strict=True))
    ]
    return (dict(zip(loops, block, strict=True)) for block in itertools.product(*along))
