"""What a kernel means: its expressions in NumPy, at many points at once."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from convserve.core.dtypes import Array, DType
from convserve.core.expressions import Expr, compute
from convserve.server.engines.loops.indexes import Atom, Form, Index, Table
from convserve.server.engines.loops.kernel import Kernel
from convserve.server.engines.loops.leaves import Access, Guard


class Evaluation(ABC):
    """`points` has the values of the outer loops' variables, as arrays that broadcast against each other.

    Every other variable takes all its values, along a further axis of its own.
    """

    def __init__(self, kernel: Kernel, points: Mapping[Atom, Array]) -> None:
        self._kernel = kernel
        others = dict.fromkeys([*kernel.inner_loops, *(v for each in kernel.reductions for v in each.detail.variables)])
        self._axes = {each: axis for axis, each in enumerate(others, -len(others))}
        self.variables = {each: values.reshape(values.shape + (1,) * len(others)) for each, values in points.items()}
        for each, axis in self._axes.items():
            self.variables[each] = np.arange(each.extent).reshape((-1,) + (1,) * (-1 - axis))

    @abstractmethod
    def read(self, buffer: int, offset: Index, is_guarded: bool) -> Array:
        """The buffer's elements at the offsets. If the load is guarded, some may lie outside it."""

    def adjust(self, expr: Expr, value: Any) -> Any:
        """A hook for changing each expression's value."""
        return value

    def stored_values(self) -> list[Array]:
        values: dict[Expr, Any] = {}
        with np.errstate(all="ignore"):
            for expr in self._kernel.expressions:
                values[expr] = self.adjust(expr, self._value(expr, [values[each] for each in expr.operands]))
        return [np.asarray(values[store.value]) for store in self._kernel.stores]

    def index(self, index: Index) -> Array:
        terms = sorted((self._atom(atom) * factor for atom, factor in index.terms.items()), key=np.size)
        return np.asarray(sum(terms, np.int64(index.constant)))

    def holds(self, guards: Iterable[Guard]) -> Any:
        result: Any = np.True_
        for guard in guards:
            positions = self.index(guard.position)
            result = result & (positions >= 0) & (positions < guard.extent)
        return result

    def _atom(self, atom: Atom) -> Array:
        if atom.form is Form.VARIABLE:
            return self.variables[atom]
        operand = self.index(atom.operand)
        if atom.table:
            return np.asarray(atom.table.elements.take(operand, mode="clip"), np.int64)
        return operand // atom.divisor if atom.form is Form.QUOTIENT else operand % atom.divisor

    def _value(self, expr: Expr, operands: list[Any]) -> Any:
        match expr.function:
            case "load":
                return self._load(expr.detail)
            case "position":
                return self.index(expr.detail)
            case "within":
                return self.holds(expr.detail)
            case "reduce":
                return self._reduce(expr, operands[0])
        return compute(expr, operands)

    def _load(self, access: Access) -> Array:
        if isinstance(access.source, Table):
            elements = access.source.elements.take(self.index(access.offset), mode="clip")
        else:
            elements = self.read(access.source, access.offset, bool(access.guards))
        widened = np.asarray(elements).astype(access.dtype.working.numpy, copy=False)
        return np.where(self.holds(access.guards), widened, widened.dtype.type(0)) if access.guards else widened

    def _reduce(self, expr: Expr, operand: Array) -> Any:
        variables = expr.detail.variables
        shape = np.broadcast_shapes(np.shape(operand), *(self.variables[each].shape for each in variables))
        # NumPy adds along an outer axis one term after another, and so would drift in float32.
        wide = np.float64 if expr.dtype is DType.FLOAT32 and expr.detail.function == "add" else None
        axes, combine = tuple(self._axes[each] for each in variables), getattr(np, expr.detail.function)
        return combine.reduce(np.broadcast_to(operand, shape), axes, wide, keepdims=True).astype(expr.dtype.numpy)
