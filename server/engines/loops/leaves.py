"""The expressions that a kernel adds to the pointwise functions: loads, positions and reductions."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from convserve.core.dtypes import DType
from convserve.core.expressions import Expr, in_order, literal
from convserve.server.engines.loops.indexes import Atom, Index, Table


class Guard(NamedTuple):
    """Holds where the index is from 0 up to the extent."""

    position: Index
    extent: int


class Access(NamedTuple):
    """One element. Where a guard fails, a load gives 0 and a store does nothing."""

    # The number of a buffer, or a table.
    source: int | Table
    dtype: DType
    offset: Index
    guards: tuple[Guard, ...] = ()

    @property
    def indexes(self) -> list[Index]:
        return [self.offset, *(guard.position for guard in self.guards)]

    def substituted(self, given: Mapping[Atom, Index]) -> "Access":
        return self._replace(offset=self.offset.substituted(given), guards=_substituted_guards(self.guards, given))


class Reduction(NamedTuple):
    """Combines its operand over all values of some variables, which mean nothing outside it."""

    # add, multiply, minimum or maximum.
    function: str
    # The innermost in memory is last.
    variables: tuple[Atom, ...]
    # How many results the tensor has that it was made for. A kernel that computes more repeats work.
    results: int

    @property
    def length(self) -> int:
        return math.prod(each.extent for each in self.variables)


def identity(function: str, dtype: DType) -> Expr:
    if function in ("add", "multiply"):
        return literal(function == "multiply", dtype)
    largest = math.inf if dtype.is_real_float else 2**63 - 1
    return literal(largest if function == "minimum" else -largest - 1, dtype)


def load(access: Access) -> Expr:
    if any(map(_never_holds, access.guards)):
        return literal(0, access.dtype)
    return Expr("load", access.dtype.working, detail=access._replace(guards=needed_guards(access.guards)))


def position(index: Index) -> Expr:
    return Expr("position", DType.INT64, detail=index)


def within(*guards: Guard) -> Expr:
    if any(map(_never_holds, guards)) or not needed_guards(guards):
        return literal(not needed_guards(guards), DType.BOOL)
    return Expr("within", DType.BOOL, detail=needed_guards(guards))


def reduce(reduction: Reduction, operand: Expr) -> Expr:
    return Expr("reduce", operand.dtype, (operand,), reduction) if reduction.variables else operand


def substituted(root: Expr, given: Mapping[Atom, Index]) -> Expr:
    def change(expr: Expr) -> Expr:
        if expr.function == "load":
            return load(expr.detail.substituted(given))
        if expr.function == "position":
            return position(expr.detail.substituted(given))
        if expr.function == "within":
            return within(*_substituted_guards(expr.detail, given))
        if expr.function == "reduce":
            outside = {atom: index for atom, index in given.items() if atom not in expr.detail.variables}
            return reduce(expr.detail, substituted(expr.operands[0], outside))
        return expr

    return _rewritten(root, change, is_reduction)


def with_accesses(root: Expr, change: Callable[[Access], Access]) -> Expr:
    return _rewritten(root, lambda expr: load(change(expr.detail)) if expr.function == "load" else expr)


def guarded(root: Expr, *guards: Guard) -> Expr:
    """Equal to `root` where the guards hold. Elsewhere it has any value, and touches no memory."""
    return with_accesses(root, lambda access: access._replace(guards=(*access.guards, *guards)))


def is_reduction(expr: Expr) -> bool:
    return expr.function == "reduce"


def indexes_of(expr: Expr) -> list[Index]:
    """Those of the expression itself, without its operands'."""
    if expr.function == "load":
        return list(expr.detail.indexes)
    if expr.function == "within":
        return [guard.position for guard in expr.detail]
    return [expr.detail] if expr.function == "position" else []


def free_variables(roots: Iterable[Expr]) -> dict[Expr, frozenset[Atom]]:
    """For every expression under the roots, the variables that its value depends on."""
    found: dict[Expr, frozenset[Atom]] = {}
    for expr in in_order(roots):
        own = (index.variables for index in indexes_of(expr))
        used = frozenset[Atom]().union(*own, *(found[operand] for operand in expr.operands))
        found[expr] = used.difference(expr.detail.variables) if is_reduction(expr) else used
    return found


def _rewritten(root: Expr, change: Callable[[Expr], Expr], is_leaf: Callable[[Expr], bool] = lambda _: False) -> Expr:
    changed: dict[Expr, Expr] = {}
    for expr in in_order([root], is_leaf):
        if is_leaf(expr) or not expr.operands:
            changed[expr] = change(expr)
            continue
        operands = tuple(changed[operand] for operand in expr.operands)
        if expr.function == "where" and operands[0].function == "literal":
            changed[expr] = operands[1 if operands[0].detail else 2]
        else:
            changed[expr] = Expr(expr.function, expr.dtype, operands, expr.detail)
    return changed[root]


def _substituted_guards(guards: Iterable[Guard], given: Mapping[Atom, Index]) -> tuple[Guard, ...]:
    return tuple(Guard(guard.position.substituted(given), guard.extent) for guard in guards)


def needed_guards(guards: Iterable[Guard]) -> tuple[Guard, ...]:
    return tuple(dict.fromkeys(each for each in guards if each.position.low < 0 or each.position.high >= each.extent))


def _never_holds(guard: Guard) -> bool:
    return guard.position.high < 0 or guard.position.low >= guard.extent
