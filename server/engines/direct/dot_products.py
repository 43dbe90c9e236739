"""A small 1x1 layer as a loop kernel, on channels-last tensors.

The kernel's buffers are the problem's inputs and then its output.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

from convserve.core.dtypes import TensorSpec
from convserve.core.expressions import Expr
from convserve.core.formulas import activate
from convserve.core.problem import Convolution, Direction, Role, StorageOrder
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.indexes import Index, flattened, variable
from convserve.server.engines.loops.kernel import Kernel, Store
from convserve.server.engines.loops.leaves import Access, Guard, Reduction

# Past this, reading the filter once for each pixel costs more than a matrix product's launch.
_MAX_DOT_PRODUCTS = 2**23
_FEW_FILTERS = 2


def is_suited(problem: Convolution) -> bool:
    """A 1x1 layer on a few pixels, as in squeeze-and-excitation and in a classifier, or with very few filters."""
    is_dense = (
        problem.groups == 1 and set(problem.w_size + problem.stride) == {1} and not any(map(any, problem.padding))
    )
    is_small = problem.operations <= 2 * _MAX_DOT_PRODUCTS or problem.filters <= _FEW_FILTERS
    is_last = problem.data_storage is StorageOrder.CHANNELS_LAST
    return problem.direction is Direction.FORWARD and is_last and is_dense and is_small and problem.channels > 1


@lru_cache(maxsize=256)
def kernel(problem: Convolution) -> Kernel:
    """A group of threads sums the channels of each result."""
    loops = [variable(f"i{axis}", size) for axis, size in enumerate(problem.output.shape)]
    (n, *pixel, k), c = map(Index.of, loops), variable("c", problem.channels)
    x = leaves.load(_element(problem, 0, Role.X, n, pixel, Index.of(c)))
    w = leaves.load(Access(1, problem.dtype, k * problem.channels + Index.of(c)))
    total = leaves.reduce(Reduction("add", (c,), math.prod(problem.output.shape)), x * w)
    store = _with_epilogue(problem, total, n, pixel, k)
    return Kernel(_buffers(problem), tuple(loop for loop in loops if loop.extent > 1), (store,))


def _with_epilogue(problem: Convolution, total: Expr, n: Index, pixel: Sequence[Index], k: Index) -> Store:
    for buffer, role in enumerate(problem.input_roles[2:], 2):
        addend = Access(buffer, problem.dtype, k) if role is Role.BIAS else _element(problem, buffer, role, n, pixel, k)
        total += leaves.load(addend)
    target = _element(problem, len(problem.inputs), Role.Y, n, pixel, k)
    return Store(target, activate(problem.activation, total) if problem.activation else total)


def _element(problem: Convolution, buffer: int, role: Role, n: Index, pixel: Sequence[Index], c: Index) -> Access:
    shape = problem.spec(role).shape
    guards = leaves.needed_guards(map(Guard, pixel, shape[1:-1]))
    return Access(buffer, problem.dtype, flattened([n, *pixel, c], shape), guards)


def _buffers(problem: Convolution) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(spec.dtype, (spec.size,)) for spec in (*problem.inputs, problem.output))
