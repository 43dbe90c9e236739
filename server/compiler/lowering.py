"""Turns a graph, at one set of input shapes, into instructions over numbered buffers.

A node's result stays an expression until a layer, an output or several kernels need it, so that a whole chain of
pointwise operators, index maps and reductions becomes one kernel.
"""

import itertools
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from typing import cast

from convserve.core import expressions
from convserve.core.dtypes import TensorSpec
from convserve.core.graph import Graph, Node, Operator
from convserve.core.graph_rules import resolve_call
from convserve.core.index_maps import Transpose
from convserve.core.operators import Kind, definition_of, formula_of
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, StorageOrder
from convserve.core.shape_rules import static_elements
from convserve.server.compiler.builder import MAX_REPEATS, Builder
from convserve.server.compiler.concatenation import Concatenations
from convserve.server.compiler.fusion import Layer, per_channel
from convserve.server.compiler.index_maps import lower_index_map
from convserve.server.compiler.instructions import Lowered
from convserve.server.compiler.reductions import lower_reduction
from convserve.server.compiler.uses import Uses
from convserve.server.compiler.values import Value, point_of, row_major
from convserve.server.engines.loops import leaves


def lower(graph: Graph, inputs: tuple[TensorSpec, ...], storage: StorageOrder) -> Generator[None, None, Lowered]:
    """Filters, and the operands of convolutions and poolings, all get the layout `storage`.

    It yields after each node, so that its thread can serve requests meanwhile.
    """
    lowering = _Lowering(graph, inputs, storage)
    yield from lowering.run()
    return lowering.lowered


class _Lowering:
    def __init__(self, graph: Graph, inputs: tuple[TensorSpec, ...], storage: StorageOrder) -> None:
        self._storage = storage
        self._resolved = resolve_call(graph, inputs)
        self._uses = Uses(graph, self._resolved, storage)
        self._builder = builder = Builder(graph.weights)
        self._concatenations = Concatenations(builder, self._uses, self._resolved)
        numbers = itertools.count()
        self._weights = {node.name: [next(numbers) for _ in node.weights(graph.dtype)] for node in graph.nodes}
        self._values: dict[str, Value | Layer] = {}
        self.lowered = lowered = builder.lowered
        for each, spec in zip(graph.inputs, inputs, strict=True):
            self._values[each.name] = builder.allocate(spec, row_major(len(spec.shape)))
            lowered.inputs.append(len(lowered.sizes) - 1)
        self._outputs = graph.outputs

    def run(self) -> Iterator[None]:
        builder, lowered = self._builder, self.lowered
        rules: dict[Kind, Callable[[Node], Value | Layer]] = {
            Kind.SOURCE: self._source,
            Kind.CONVOLUTION: self._convolution,
            Kind.POOLING: self._pooling,
            Kind.POINTWISE: self._pointwise,
            Kind.INDEX_MAP: self._index_map,
            Kind.REDUCTION: self._reduction,
        }
        for node in self._uses.nodes:
            self._values[node.name] = result = rules[self._uses.kind(node)](node)
            if not (isinstance(result, Layer) and self._uses.only_reader(node.name)):
                self._values[node.name] = self._finished(node.name)
            yield
        for output in self._outputs:
            value = self._value(output.source)
            lowered.outputs.append((builder.buffer(value, row_major(len(value.shape))), value.spec))

    def _finished(self, name: str) -> Value:
        """Stores a result that must be stored: dense if that is needed, and in its concatenation if it has one."""
        builder, value, order = self._builder, self._value(name), self._uses.orders.get(name)
        if not (self._uses.is_stored(name) and value.size):
            return value
        if order is not None and value.buffer_in(order) is None:
            is_copied = builder.has_copy(value, order)
            return builder.dense(value, order, None if is_copied else self._concatenations.take_place(name, value))
        if not value.is_computed:
            return value
        if place := self._concatenations.take_place(name, value):
            builder.write([(place, value)])
            return place
        return builder.stored(value)

    def _value(self, name: str, has_kernel_after: bool = False) -> Value:
        if isinstance(found := self._values[name], Layer):
            found = self._values[name] = found.emit(self._builder, has_kernel_after)
        return found

    def _source(self, node: Node) -> Value:
        shape, dtype, _, elements, _ = self._resolved[node.name]
        if 0 in shape:
            return Value(shape, dtype, expressions.literal(0, dtype), row_major(len(shape)))
        if elements is not None:
            return Value.constant(elements, dtype)
        if node.operator is Operator.CONSTANT:
            return replace(self._builder.weight(*self._weights[node.name]), dtype=dtype)
        start, _, step = (static_elements(name, self._resolved[name])[0] for name in node.inputs)
        steps = expressions.cast(leaves.position(*point_of(shape)), dtype.working)
        return Value(shape, dtype, steps * step + start, (0,))

    def _convolution(self, node: Node) -> Layer:
        resolved, order = self._resolved[node.name], self._uses.order_for(node)
        work = cast(Convolution, resolved.work)
        is_rows = node.operator is Operator.DENSE and max(work.x_size) > 1
        storage = StorageOrder.CHANNELS_LAST if is_rows else self._storage
        problem = replace(work, data_storage=storage, filter_storage=storage)
        inputs = self._builder.buffer(self._value(node.inputs[0]), order), *self._weights[node.name]
        return Layer(problem, inputs, resolved.spec, order, _channel_axis(node, len(order)), row_major(len(order)))

    def _pooling(self, node: Node) -> Value:
        resolved, order = self._resolved[node.name], self._uses.order_for(node)
        work = replace(cast(Pooling, resolved.work), storage=self._storage)
        return self._builder.emit(
            work, [self._builder.buffer(self._value(node.inputs[0]), order)], resolved.spec, order
        )

    def _pointwise(self, node: Node) -> Value | Layer:
        if layer := self._as_epilogue(node):
            return layer
        dtype, operands = self._resolved[node.name].dtype, [self._value(name, True) for name in node.inputs]
        if not node.w_shape:
            return self._builder.pointwise(lambda *given: formula_of(node, dtype, given), dtype, *operands)
        rank = len(operands[0].shape)
        weights = (
            per_channel(self._builder.weight(at), rank, _channel_axis(node, rank)) for at in self._weights[node.name]
        )
        return self._builder.pointwise(_scaled_and_shifted, dtype, *operands, *weights)

    def _as_epilogue(self, node: Node) -> Layer | None:
        activation = definition_of(node).activation
        if activation and isinstance(layer := self._values[node.inputs[0]], Layer):
            return layer.with_activation(activation(node), self._has_kernel_after(node))
        if node.operator is Operator.ADD and len({self._resolved[name].shape for name in node.inputs}) == 1:
            for name, other in (node.inputs, node.inputs[::-1]):
                if isinstance(layer := self._values[name], Layer) and layer.takes_residual:
                    return layer.with_residual(self._value(other))
        return None

    def _has_kernel_after(self, node: Node) -> bool:
        """Whether a generated kernel must read the node's result, and could compute it there at no extra cost."""
        size, readers = self._resolved[node.name].spec.size, self._uses.readers[node.name]
        return not self._uses.is_stored(node.name) and any(
            (self._uses.kind(reader) is not Kind.INDEX_MAP or reader.operator is Operator.CONCAT)
            and self._resolved[reader.name].spec.size < MAX_REPEATS * size
            for reader in readers
        )

    def _index_map(self, node: Node) -> Value | Layer:
        resolved = self._resolved[node.name]
        if node.operator is Operator.CONCAT:
            return self._concatenations.lower(node, lambda name: self._value(name, True))
        if isinstance(resolved.work, Transpose) and isinstance(layer := self._values[node.inputs[0]], Layer):
            return layer.transposed(resolved.work.axes)
        return lower_index_map(self._builder, node, resolved, self._value(node.inputs[0]))

    def _reduction(self, node: Node) -> Value:
        return lower_reduction(self._builder, node, self._value(node.inputs[0], True), self._resolved[node.name].dtype)


def _channel_axis(layer: Node, rank: int) -> int:
    return rank - 1 if layer.operator is Operator.DENSE else 1


def _scaled_and_shifted(x: expressions.Expr, scale: expressions.Expr, *shift: expressions.Expr) -> expressions.Expr:
    return expressions.call("multiply_add", x, scale, *shift) if shift else x * scale
