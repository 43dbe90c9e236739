"""A tensor as an expression of its indexes. An index map only changes those indexes, and so costs no kernel."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from convserve.core.dtypes import Array, DType, Shape, TensorSpec
from convserve.core.expressions import Expr, in_order, literal, where
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.indexes import ZERO, Atom, Index, Table, flattened, lookup, unflattened, variable
from convserve.server.engines.loops.leaves import Access, Guard

# One kernel's limits, which bound the time to compile it and the depth of any recursion.
_MAX_EXPRESSIONS, _MAX_INDEX_TEXT, _MAX_REDUCTIONS = 160, 1500, 4
_MOVES = frozenset(("load", "literal", "within", "where"))


def variables_of(shape: Shape) -> list[Atom]:
    return [variable(f"i{axis}", size) for axis, size in enumerate(shape)]


def point_of(shape: Shape) -> list[Index]:
    return list(map(Index.of, variables_of(shape)))


def row_major(rank: int) -> Shape:
    return tuple(range(rank))


@dataclass(frozen=True)
class Value:
    shape: Shape
    dtype: DType
    # The element at `point_of(shape)`.
    expr: Expr
    # The axes from the outermost in memory to the innermost: where it lies, or what it is computed from.
    order: Shape

    @staticmethod
    def dense(source: int | Table, spec: TensorSpec, order: Shape) -> "Value":
        point = point_of(spec.shape)
        offset = flattened([point[axis] for axis in order], tuple(spec.shape[axis] for axis in order))
        return Value(spec.shape, spec.dtype, leaves.load(Access(source, spec.dtype, offset)), order)

    @staticmethod
    def constant(array: Array, dtype: DType) -> "Value":
        """The array has the working type of `dtype`."""
        order = row_major(array.ndim)
        if len({each.tobytes() for each in array.flat}) <= 1:
            return Value(array.shape, dtype, literal(array.flat[0] if array.size else 0, dtype), order)
        return replace(Value.dense(Table.of(array), TensorSpec(dtype.working, array.shape), order), dtype=dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def spec(self) -> TensorSpec:
        return TensorSpec(self.dtype, self.shape)

    @cached_property
    def expressions(self) -> list[Expr]:
        return in_order([self.expr])

    @cached_property
    def reductions(self) -> list[Expr]:
        return list(filter(leaves.is_reduction, self.expressions))

    @cached_property
    def reduced_for(self) -> frozenset[Atom]:
        """The variables that its reductions' results depend on."""
        free = leaves.free_variables(self.reductions)
        return frozenset[Atom]().union(*(free[each] for each in self.reductions))

    @property
    def is_computed(self) -> bool:
        """Whether it takes arithmetic, which would be repeated in every kernel that reads it."""
        return any(expr.function not in _MOVES for expr in self.expressions)

    @property
    def is_view(self) -> bool:
        expr = self.expr
        return expr.function == "literal" or (
            expr.function == "load" and expr.detail.offset.is_affine and not expr.detail.guards
        )

    @property
    def fits_one_kernel(self) -> bool:
        texts = (len(index.text) for expr in self.expressions for index in leaves.indexes_of(expr))
        if len(self.expressions) > _MAX_EXPRESSIONS or max(texts, default=0) > _MAX_INDEX_TEXT:
            return False
        if not self.reductions:
            return True
        # A group of threads takes each row, so a reduction must neither be repeated nor be followed by far more work.
        rows = math.prod(each.extent for each in self.reduced_for)
        return (
            len(self.reductions) <= _MAX_REDUCTIONS
            and all(rows <= each.detail.results for each in self.reductions)
            and self.size // rows <= 2 * max(each.detail.length for each in self.reductions)
        )

    def buffer_in(self, order: Shape) -> int | None:
        """The buffer that starts with this tensor, dense in that order, if there is one."""
        source = self.expr.detail.source if self.expr.function == "load" else None
        is_dense = isinstance(source, int) and Value.dense(source, self.spec, order).expr is self.expr
        return source if is_dense else None

    def at(self, point: Sequence[Index]) -> Expr:
        pairs = zip(variables_of(self.shape), point, strict=True)
        given = {each: index for each, index in pairs if each.extent > 1 and index != Index.of(each)}
        return leaves.substituted(self.expr, given) if given else self.expr

    def transposed(self, axes: Sequence[int]) -> "Value":
        shape = tuple(self.shape[axis] for axis in axes)
        point = point_of(shape)
        expr = self.at([point[axes.index(axis)] for axis in range(len(axes))])
        return Value(shape, self.dtype, expr, tuple(map(axes.index, self.order)))

    def expanded(self, shape: Shape) -> "Value":
        added = len(shape) - len(self.shape)
        order = (*range(added), *(axis + added for axis in self.order))
        return Value(shape, self.dtype, self.at(point_of(shape)[added:]), order)

    def reshaped(self, shape: Shape) -> "Value":
        point, source = point_of(shape), [ZERO] * len(self.shape)
        # Each new axis takes the place in memory of the old one that it comes from.
        places = dict.fromkeys(range(len(shape)), -1)
        for old, new in _matching_axes(self.shape, shape):
            flat = flattened([point[axis] for axis in new], tuple(shape[axis] for axis in new))
            for axis, index in zip(old, unflattened(flat, tuple(self.shape[axis] for axis in old)), strict=True):
                source[axis] = index
            places |= dict.fromkeys(new, self.order.index(old[-1]))
        return Value(shape, self.dtype, self.at(source), tuple(sorted(places, key=places.__getitem__)))

    def sliced(self, kept: Sequence[range]) -> "Value":
        shape = tuple(map(len, kept))
        point = [index * each.step + each.start for index, each in zip(point_of(shape), kept, strict=True)]
        return Value(shape, self.dtype, self.at(point), self.order)

    def gathered(self, axis: int, positions: Array) -> "Value":
        """`positions` is a list."""
        shape = (*self.shape[:axis], len(positions), *self.shape[axis + 1 :])
        point = point_of(shape)
        point[axis] = index_from(positions, point[axis])
        return Value(shape, self.dtype, self.at(point), self.order)

    def placed(self, shape: Shape, starts: Sequence[int], around: Expr) -> "Value":
        """This tensor within one of that shape, from the point `starts` on. All other elements are `around`."""
        point = [index - start for index, start in zip(point_of(shape), starts, strict=True)]
        guards = list(map(Guard, point, self.shape))
        inside, condition = leaves.guarded(self.at(point), *guards), leaves.within(*guards)
        if condition.function == "literal":
            return Value(shape, self.dtype, inside if condition.detail else around, self.order)
        is_zero_outside = inside.function == "load" and around is literal(0, self.dtype)
        return Value(shape, self.dtype, inside if is_zero_outside else where(condition, inside, around), self.order)


def index_from(positions: Array, index: Index) -> Index:
    """The entry of `positions` at the index, by arithmetic if they rise evenly, as in an upsampling."""
    first = int(positions[0])
    repeats = int(np.argmax(positions != first)) or len(positions)
    step = int(positions[repeats % len(positions)]) - first
    if np.array_equal(positions, first + np.arange(len(positions)) // repeats * step):
        return index // repeats * step + first
    return lookup(Table.of(positions.astype(np.int32 if positions.max() < 2**31 else np.int64)), index)


def joined(parts: Sequence[Value], axis: int) -> Value:
    *starts, total = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    shape = (*parts[0].shape[:axis], total, *parts[0].shape[axis + 1 :])
    expr = literal(0, parts[0].dtype)
    for part, start in zip(parts, starts, strict=True):
        expr = part.placed(shape, [start * (at == axis) for at in range(len(shape))], expr).expr
    return Value(shape, parts[0].dtype, expr, max(parts, key=lambda part: part.size).order)


def _matching_axes(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that have as many elements on both sides. Axes of size 1 are left out."""
    left = [[axis for axis, size in enumerate(shape) if size > 1][::-1] for shape in (old, new)]
    runs = []
    while left[0]:
        run = [left[0].pop()], [left[1].pop()]
        while (had := math.prod(old[axis] for axis in run[0])) != (has := math.prod(new[axis] for axis in run[1])):
            run[had > has].append(left[had > has].pop())
        runs.append(run)
    return runs
