"""Lowers reductions, softmax and normalisation. Each is one kernel, unless its rows are long enough to be split."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from convserve.core.dtypes import DType, Shape
from convserve.core.expressions import Expr, call, cast, is_nan, literal, where
from convserve.core.graph import Node, Operator
from convserve.core.shape_rules import reduced_axes
from convserve.server.compiler.builder import Builder
from convserve.server.compiler.values import Value, point_of, variables_of
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.indexes import Index, variable
from convserve.server.engines.loops.leaves import Reduction

# The longest row that one group of threads takes, and the chunks of a longer one: where the row lies together in
# memory, and where other rows lie between its elements.
_CONTIGUOUS, _STRIDED = (16384, 8192), (4096, 1024)
_MIN_STRIDED_LENGTH = 64
# A longer expression is stored before the passes of a softmax or a normalisation.
_MAX_REPEATED_EXPRESSIONS = 24

_FUNCTIONS = {
    Operator.SUM: "add",
    Operator.PRODUCT: "multiply",
    Operator.MIN: "minimum",
    Operator.MAX: "maximum",
    Operator.GLOBAL_MAX_POOL: "maximum",
}


class _Chunks(NamedTuple):
    """A tensor whose last two axes are the chunks of its long rows, and the elements of a chunk."""

    x: Value
    # The elements in all of a row's chunks together. The last chunk may be padded.
    length: int
    # What is left to reduce, once each chunk is one element.
    axes: Shape


def lower_reduction(builder: Builder, node: Node, x: Value, dtype: DType) -> Value:
    reducer, x = _Reducer(builder), x if x.size else replace(x, expr=literal(0, x.dtype))
    axes = reduced_axes(node, x.shape)
    match node.operator:
        case Operator.MEAN | Operator.GLOBAL_AVERAGE_POOL:
            result = reducer.mean(x, axes)
        case Operator.ARGMAX | Operator.ARGMIN:
            result = reducer.position(x, axes[0], "maximum" if node.operator is Operator.ARGMAX else "minimum")
        case Operator.SOFTMAX | Operator.LOG_SOFTMAX:
            result = reducer.softmax(x, axes, node.operator is Operator.LOG_SOFTMAX)
        case Operator.NORMALIZE:
            result = reducer.normalised(x, axes, *node.numbers)
        case _:
            result = reducer.reduce(_FUNCTIONS[node.operator], x, axes)
    return replace(result, dtype=dtype, expr=cast(result.expr, dtype) if dtype.is_integer else result.expr)


class _Reducer:
    """Its results keep the reduced axes with size 1, and have the working type."""

    def __init__(self, builder: Builder) -> None:
        self._builder = builder

    def reduce(self, function: str, x: Value, axes: Shape) -> Value:
        shape, dtype = _reduced(x.shape, axes), x.dtype.working
        if not x.size:
            return Value(shape, dtype, leaves.identity(function, dtype), x.order)
        if chunks := self._chunked(x, axes, leaves.identity(function, dtype)):
            partial = self._builder.stored(self._at_once(function, chunks.x, (len(chunks.x.shape) - 1,)))
            return self.reduce(function, partial, chunks.axes).reshaped(shape)
        return self._at_once(function, x, axes)

    def mean(self, x: Value, axes: Shape) -> Value:
        count = math.prod(x.shape[axis] for axis in axes)
        return self._map(lambda total: total / count, self.reduce("add", x, axes))

    def position(self, x: Value, axis: int, function: str) -> Value:
        """The first position of the extreme value. As in NumPy, a NaN counts as one."""
        positions = Value(x.shape, DType.INT64, leaves.position(point_of(x.shape)[axis]), x.order)

        def if_extreme(element: Expr, extreme: Expr, position: Expr) -> Expr:
            return where(call("or", call("equal", element, extreme), is_nan(element)), position, x.shape[axis])

        # Both passes must see the same bits, which they would not if only one of them took x rounded.
        x = self._builder.stored(x) if x.is_computed else x
        found = self._builder.pointwise(if_extreme, DType.INT64, x, self.reduce(function, x, (axis,)), positions)
        return self.reduce("minimum", found, (axis,))

    def softmax(self, x: Value, axes: Shape, is_log: bool) -> Value:
        x = self._for_several_passes(x)
        shifted = self._map(lambda element, peak: element - peak, x, self.reduce("maximum", x, axes))
        if not is_log:
            total = self.reduce("add", self._map(lambda each: call("exp", each), shifted), axes)
            return self._map(lambda each, total: call("exp", each) / total, shifted, total)
        # The sum leaves out the 1 of a peak, beside which a confident row's other terms would round to nothing.
        peaks = self.reduce("add", self._map(lambda each: where(each < 0, 0, each + 1), shifted), axes)
        others = self.reduce("add", self._map(lambda each: where(each < 0, call("exp", each), 0), shifted), axes)
        logarithm = self._map(lambda peaks, others: call("log1p", peaks - 1 + others), peaks, others)
        return self._map(lambda each, logarithm: each - logarithm, shifted, logarithm)

    def normalised(self, x: Value, axes: Shape, epsilon: float) -> Value:
        x = self._for_several_passes(x)
        chunks = self._chunked(x, axes, literal(0, x.dtype))
        if chunks:
            mean, variance = (each.reshaped(_reduced(x.shape, axes)) for each in self._moments(chunks))
        else:
            mean = self.mean(x, axes)
            variance = self.mean(self._map(_squared_difference, x, mean), axes)
        scale = self._map(lambda each: call("divide", 1, call("sqrt", each + epsilon)), variance)
        if chunks:
            mean, scale = self._stored_together(mean, scale)
        return self._map(lambda element, mean, scale: (element - mean) * scale, x, mean, scale)

    def _moments(self, chunks: _Chunks) -> tuple[Value, Value]:
        """The mean and the variance, in one pass over memory: each chunk's own are combined, as by Chan and others."""
        x, last = chunks.x, (len(chunks.x.shape) - 1,)
        *_, chunk, step = point_of(x.shape)
        size, shape = x.shape[-1], _reduced(x.shape, last)
        left = cast(leaves.position(chunk * -size + chunks.length), x.dtype.working)
        counts = Value(shape, x.dtype.working, call("minimum", left, size), x.order)
        is_inside = leaves.within(leaves.Guard(chunk * size + step, chunks.length))
        means = replace(total := self._at_once("add", x, last), expr=total.expr / counts.expr)
        squares = replace(x, expr=where(is_inside, _squared_difference(x.expr, means.expr), 0))
        means, squares = self._stored_together(means, self._at_once("add", squares, last))
        count = chunks.length * math.prod(x.shape[axis] for axis in chunks.axes[:-2])
        mean = self._at_once("add", replace(means, expr=means.expr * counts.expr / count), chunks.axes)
        about_mean = squares.expr + _squared_difference(means.expr, mean.expr) * counts.expr
        return mean, self._at_once("add", replace(means, expr=about_mean / count), chunks.axes)

    def _at_once(self, function: str, x: Value, axes: Shape) -> Value:
        variables, shape = variables_of(x.shape), _reduced(x.shape, axes)
        # A reduction inside this one's loop would be repeated at each step.
        if not x.reduced_for.isdisjoint(variables[axis] for axis in axes):
            x = self._builder.stored(x)

        def build(x: Value) -> Value:
            bound = {
                axis: variable(f"r{axis}", x.shape[axis]) for axis in x.order if axis in axes and x.shape[axis] > 1
            }
            point = [Index.of(bound.get(axis, each)) for axis, each in enumerate(variables)]
            reduction = Reduction(function, tuple(bound.values()), math.prod(shape))
            return Value(shape, x.dtype.working, leaves.reduce(reduction, x.at(point)), x.order)

        return self._builder.fused(build, x)

    def _chunked(self, x: Value, axes: Shape, padding: Expr) -> _Chunks | None:
        """None if the rows are short enough as they are."""
        along, size = _chunking(x, axes)
        if not size:
            return None
        x = self._builder.stored(x) if x.reductions else x
        others = [axis for axis in range(len(x.shape)) if axis not in along]
        outer, length = tuple(x.shape[axis] for axis in others), math.prod(x.shape[axis] for axis in along)
        size = min(size, length)
        count = -(-length // size)
        rows = x.transposed([*others, *along]).reshaped((*outer, length))
        padded = rows.placed((*outer, count * size), [0] * (len(outer) + 1), padding)
        left = (*(at for at, axis in enumerate(others) if axis in axes), len(outer), len(outer) + 1)
        return _Chunks(padded.reshaped((*outer, count, size)), length, left)

    def _for_several_passes(self, x: Value) -> Value:
        """Stores x now if it would be stored between two passes, which would then see different bits."""
        is_small = len(x.expressions) <= _MAX_REPEATED_EXPRESSIONS
        return x if is_small and not x.reductions else self._builder.stored(x)

    def _stored_together(self, *values: Value) -> list[Value]:
        targets = [self._builder.allocate(each.spec, each.order) for each in values]
        self._builder.write(list(zip(targets, values, strict=True)))
        return targets

    def _map(self, formula: Callable[..., Expr], *operands: Value) -> Value:
        return self._builder.pointwise(formula, operands[0].dtype.working, *operands)


def _chunking(x: Value, axes: Shape) -> tuple[list[int], int]:
    """The axes to cut into chunks, and a chunk's size. That is 0 if nothing needs cutting."""
    in_memory = [axis for axis in x.order if x.shape[axis] > 1]
    last_kept = max((at for at, axis in enumerate(in_memory) if axis not in axes), default=0)
    strided = [axis for axis in in_memory[:last_kept] if axis in axes]
    is_strided = math.prod(x.shape[axis] for axis in strided) >= _MIN_STRIDED_LENGTH
    longest, size = _STRIDED if is_strided else _CONTIGUOUS
    along = strided if is_strided else [axis for axis in in_memory if axis in axes]
    return along, size if math.prod(x.shape[axis] for axis in axes) > longest else 0


def _squared_difference(a: Expr, b: Expr) -> Expr:
    return (a - b) * (a - b)


def _reduced(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))
