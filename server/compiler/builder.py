"""Gives values their buffers, and emits the kernels that compute them."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from convserve.core.dtypes import DType, Shape, TensorSpec
from convserve.core.expressions import Expr
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution
from convserve.core.shape_rules import broadcast
from convserve.server.compiler.instructions import Instruction, Lowered
from convserve.server.compiler.values import Value, variables_of
from convserve.server.engines.loops import leaves
from convserve.server.engines.loops.kernel import Kernel, Store, with_merged_loops
from convserve.server.engines.loops.leaves import Access

# A computed tensor is stored before it is repeated this often.
MAX_REPEATS = 8


class Builder:
    def __init__(self, weights: Sequence[TensorSpec]) -> None:
        self.lowered = Lowered(len(weights), [spec.nbytes for spec in weights])
        self._specs = list(weights)
        self._copies: dict[tuple[Expr, TensorSpec, Shape], Value] = {}

    def weight(self, number: int) -> Value:
        return Value.dense(number, self._specs[number], tuple(range(len(self._specs[number].shape))))

    def allocate(self, spec: TensorSpec, order: Shape) -> Value:
        self._specs.append(spec)
        self.lowered.sizes.append(spec.nbytes)
        return Value.dense(len(self._specs) - 1, spec, order)

    def emit(self, work: Convolution | Pooling, inputs: Sequence[int], spec: TensorSpec, order: Shape) -> Value:
        result = self.allocate(spec, order)
        self.lowered.instructions.append(Instruction(work, (*inputs, len(self._specs) - 1)))
        return result

    def write(self, pairs: Sequence[tuple[Value, Value]]) -> None:
        """Emits one kernel that stores the second of each pair to the first, a view. All have one shape."""
        target, source = pairs[0]
        numbers: dict[int, int] = {}

        def renumbered(access: Access) -> Access:
            if not isinstance(access.source, int):
                return access
            return access._replace(source=numbers.setdefault(access.source, len(numbers)))

        values = [leaves.with_accesses(value.expr, renumbered) for _, value in pairs]
        stores = tuple(map(Store, (renumbered(view.expr.detail) for view, _ in pairs), values))
        # Reading in order matters more to a reduction, and writing in order to anything else.
        variables, order = variables_of(target.shape), source.order if source.reductions else target.order
        loops = tuple(variables[axis] for axis in order if target.shape[axis] > 1)
        buffers = tuple(TensorSpec(self._specs[each].dtype, (self._specs[each].size,)) for each in numbers)
        kernel = Kernel(buffers, loops, stores)
        self.lowered.instructions.append(
            Instruction(kernel if kernel.reductions else with_merged_loops(kernel), tuple(numbers))
        )

    def dense(self, value: Value, order: Shape, also: Value | None = None) -> Value:
        """The value in a buffer of its own, in that order. If that takes a kernel, it writes the view `also` too."""
        if value.buffer_in(order) is not None:
            return replace(value, order=order)
        key = value.expr, value.spec, order
        if key not in self._copies:
            self._copies[key] = copy = self.allocate(value.spec, order)
            if value.size:
                self.write([(each, value) for each in (copy, also) if each])
        return self._copies[key]

    def has_copy(self, value: Value, order: Shape) -> bool:
        return (value.expr, value.spec, order) in self._copies

    def buffer(self, value: Value, order: Shape) -> int:
        number: int = self.dense(value, order).expr.detail.source
        return number

    def stored(self, value: Value) -> Value:
        return value if value.is_view else self.dense(value, value.order)

    def fused(self, build: Callable[..., Value], *operands: Value) -> Value:
        """Builds a value from the operands. As long as it is too much for one kernel, another of them is stored."""
        given = list(operands)
        result = build(*given)
        # Results of reductions go first, and then the longest expressions.
        for at in sorted(range(len(given)), key=lambda at: _urgency(given[at])):
            if not (result.fits_one_kernel or given[at].is_view):
                given[at] = self.stored(given[at])
                result = build(*given)
        return result

    def before_repeating(self, value: Value, size: int) -> Value:
        """The value, ready to be spread over that many elements."""
        is_wasteful = value.size * MAX_REPEATS <= size and value.is_computed and not value.reductions
        return self.stored(value) if is_wasteful else value

    def pointwise(self, formula: Callable[..., Expr], dtype: DType, *operands: Value) -> Value:
        shape = broadcast([each.shape for each in operands])

        def build(*given: Value) -> Value:
            spread = [each.expanded(shape) for each in given]
            largest = max(range(len(given)), key=lambda at: (given[at].size, given[at].expr.function != "literal"))
            return Value(shape, dtype, formula(*(each.expr for each in spread)), spread[largest].order)

        return self.fused(build, *(self.before_repeating(each, TensorSpec(dtype, shape).size) for each in operands))


def _urgency(value: Value) -> tuple[int, ...]:
    return (0, value.size) if value.reductions else (1, -len(value.expressions))
