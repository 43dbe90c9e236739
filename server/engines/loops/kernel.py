"""A kernel: stores of expressions, at every point of a nest of loops."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.expressions import Expr, in_order
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.indexes import Atom, Index, Table, variable
from convserve.server.engines.loops.leaves import Access
from convserve.server.engines.strided_copy import Copier, Copy
from convserve.server.engines.views import View

_MAX_COPY_AXES = 8


class Store(NamedTuple):
    target: Access
    value: Expr

    def substituted(self, given: Mapping[Atom, Index]) -> "Store":
        return Store(self.target.substituted(given), leaves.substituted(self.value, given))


@dataclass(frozen=True)
class Kernel:
    """No point may read what another stores. Every buffer starts at an aligned address."""

    # Flat, and in the order of a launch's addresses.
    buffers: tuple[TensorSpec, ...]
    # The innermost is last.
    loops: tuple[Atom, ...]
    stores: tuple[Store, ...]

    @cached_property
    def expressions(self) -> list[Expr]:
        return in_order(store.value for store in self.stores)

    @cached_property
    def reductions(self) -> list[Expr]:
        return list(filter(leaves.is_reduction, self.expressions))

    @cached_property
    def accesses(self) -> list[Access]:
        """The loads, and then the stores."""
        loads = (expr.detail for expr in self.expressions if expr.function == "load")
        return [*loads, *(store.target for store in self.stores)]

    @cached_property
    def targets(self) -> list[int]:
        """The buffers that it stores to."""
        return sorted({source for (source, *_), _ in self.stores if isinstance(source, int)})

    @cached_property
    def indexes(self) -> list[Index]:
        """Every index in the kernel, also those inside others."""
        found = [index for expr in self.expressions for index in leaves.indexes_of(expr)]
        found += [index for store in self.stores for index in store.target.indexes]
        for index in found:
            found += [atom.operand for atom in index.terms if atom.operand.terms]
        return found

    @cached_property
    def tables(self) -> list[Table]:
        sources = [*(each.source for each in self.accesses), *(a.table for index in self.indexes for a in index.terms)]
        return list(dict.fromkeys(each for each in sources if isinstance(each, Table)))

    @cached_property
    def outer_loops(self) -> tuple[Atom, ...]:
        """The loops that the reductions' results depend on, or all if there are no reductions."""
        if not self.reductions:
            return self.loops
        free = leaves.free_variables(self.reductions)
        return tuple(loop for loop in self.loops if any(loop in free[each] for each in self.reductions))

    @cached_property
    def inner_loops(self) -> tuple[Atom, ...]:
        return tuple(loop for loop in self.loops if loop not in self.outer_loops)

    @cached_property
    def row_length(self) -> int:
        """The most steps of any loop nest within one point of the outer loops."""
        return max([count_of(self.inner_loops), *(each.detail.length for each in self.reductions)])

    @property
    def operations(self) -> int:
        return count_of(self.outer_loops) * self.row_length * len(self.expressions)

    def as_copy(self) -> Copy | None:
        """The kernel as a strided copy, if it is one. Each view's slot is its buffer."""
        (target, value), *others = self.stores
        if others or target.dtype is DType.BOOL or value.function != "load" or len(self.loops) > _MAX_COPY_AXES:
            return None
        views = []
        for source, dtype, offset, guards in (target, value.detail):
            if guards or isinstance(source, Table) or dtype is not target.dtype or not offset.is_affine:
                return None
            strides = tuple(offset.terms.get(loop, 0) * dtype.itemsize for loop in self.loops)
            shape = tuple(loop.extent for loop in self.loops)
            views.append(View(dtype, shape, strides, source, offset.constant * dtype.itemsize))
        return Copy(views[0], views[1])


class Launcher(Protocol):
    """A kernel that is ready to run on a device."""

    def run(self, addresses: Sequence[int]) -> None:
        """Enqueues the work on the kernel's buffers."""

    def close(self) -> None: ...


class CopyLauncher:
    """Runs a kernel that is a strided copy, by a device's own way of copying."""

    def __init__(self, copy: Copy, copier: Copier) -> None:
        self._views, self._copier = (copy.target, copy.source), copier

    def run(self, addresses: Sequence[int]) -> None:
        target, source = (addresses[view.slot] + view.offset for view in self._views)
        self._copier(target, source, target)

    def close(self) -> None:
        pass


def count_of(loops: Sequence[Atom]) -> int:
    return math.prod(loop.extent for loop in loops)


def with_merged_loops(kernel: Kernel) -> Kernel:
    """Joins neighbouring loops that every index steps through as one. That allows wider vectors."""
    loops, joined = list(kernel.loops), {}
    for at in range(len(loops) - 1, 0, -1):
        outer, inner = kernel.loops[at - 1 : at + 1]
        if all(each.terms.get(outer, 0) == each.terms.get(inner, 0) * inner.extent for each in kernel.indexes):
            joined[outer] = Index()
            loops[at - 1 : at + 1] = [variable(loops[at].name, outer.extent * loops[at].extent)]
    given = joined | {old: Index.of(new) for new in loops for old in kernel.loops if old.name == new.name}
    return Kernel(kernel.buffers, tuple(loops), tuple(store.substituted(given) for store in kernel.stores))
