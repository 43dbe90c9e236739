"""Small forward convolutions as loop kernels, on channels-last tensors.

A kernel's buffers are the problem's inputs and then its output.
"""

import itertools
import math
from collections.abc import Sequence
from functools import lru_cache

from convserve.core.dtypes import Shape, TensorSpec
from convserve.core.expressions import Expr, call, literal
from convserve.core.formulas import activate
from convserve.core.problem import Convolution, Direction, Role, StorageOrder
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.indexes import Index, flattened, variable
from convserve.server.engines.loops.kernel import Kernel, Store
from convserve.server.engines.loops.leaves import Access, Guard, Reduction

# Every product is written out, so this bounds the size of the code.
_MAX_UNROLLED_TERMS = 49
# Past this, reading the filter once for each pixel costs more than a matrix product's launch.
_MAX_DOT_PRODUCTS = 2**23
_FEW_FILTERS = 2


def is_plain(problem: Convolution) -> bool:
    return (
        problem.direction is Direction.FORWARD
        and problem.dtype.is_real_float
        and problem.out_dtype is problem.dtype
        and problem.data_storage is problem.filter_storage is StorageOrder.CHANNELS_LAST
        and not problem.flip
    )


def can_unroll(problem: Convolution) -> bool:
    """A depthwise layer, or one with very few channels, whose neighbouring filters make a vector."""
    is_regular = problem.groups == 1 or problem.group_channels == problem.group_filters == 1
    return is_plain(problem) and is_regular and problem.reduction_length <= _MAX_UNROLLED_TERMS and problem.filters > 1


def can_dot(problem: Convolution) -> bool:
    """A 1x1 layer on a few pixels, as in squeeze-and-excitation and in a classifier, or with very few filters."""
    is_dense = (
        problem.groups == 1 and set(problem.w_size + problem.stride) == {1} and not any(map(any, problem.padding))
    )
    is_small = problem.operations <= 2 * _MAX_DOT_PRODUCTS or problem.filters <= _FEW_FILTERS
    return is_plain(problem) and is_dense and is_small and problem.channels > 1


@lru_cache(maxsize=256)
def unrolled(problem: Convolution, tile: tuple[int, int], max_vector: int) -> Kernel:
    """Each point computes a tile of the last two axes, whose results share their loads. The filter is taps,C,K."""
    sizes: Shape = ((1,) * problem.rank + tile)[-problem.rank :]
    batch, channel = variable("n", problem.batch), variable("k", problem.filters)
    tiles = [
        variable(f"t{axis}", -(-size // step))
        for axis, (size, step) in enumerate(zip(problem.y_size, sizes, strict=True))
    ]
    n, k, stores = Index.of(batch), Index.of(channel), []
    for within in itertools.product(*map(range, sizes)):
        pixel = [Index.of(each) * size + at for each, size, at in zip(tiles, sizes, within, strict=True)]
        total = literal(0, problem.dtype)
        for term, (*tap, c) in enumerate(itertools.product(*map(range, (*problem.w_size, problem.group_channels)))):
            axes = zip(pixel, problem.stride, tap, problem.dilation, problem.padding, strict=True)
            source = [at * stride + (step * dilation - before) for at, stride, step, dilation, (before, _) in axes]
            x = _element(problem, 0, Role.X, n, source, k if problem.groups > 1 else Index(constant=c))
            w = Access(1, problem.dtype, k + term * problem.filters)
            total = call("multiply_add", leaves.load(x), leaves.load(w), total)
        stores.append(_with_epilogue(problem, total, n, pixel, k))
    loops = tuple(loop for loop in (batch, *tiles, channel) if loop.extent > 1)
    return Kernel(_buffers(problem), loops, tuple(stores), max_vector)


def dot_products(problem: Convolution) -> Kernel:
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
