"""Turns a graph, at one set of input shapes, into instructions over numbered buffers."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

from convserve.core import geometry
from convserve.core.dtypes import Shape, TensorSpec
from convserve.core.graph import Graph, Node
from convserve.core.graph_rules import resolve_call
from convserve.core.operators import Kind, definition_of
from convserve.core.pooling import Pooling
from convserve.core.problem import ActivationFunction, Convolution, Problem, Softmax, StorageOrder
from convserve.server.compiler import fusion
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View, channels_first


class Instruction(NamedTuple):
    work: Problem | Pooling | Copy
    # A copy's inputs are its source, and its addend if it has one.
    inputs: tuple[int, ...]
    output: int


@dataclass
class Lowered:
    """The first buffers are the graph's weights, in their order. Inputs and outputs are channels-first."""

    weight_count: int
    sizes: list[int]
    instructions: list[Instruction] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[tuple[int, TensorSpec]] = field(default_factory=list)

    @property
    def problems(self) -> list[Problem]:
        return list(
            dict.fromkeys(
                instruction.work
                for instruction in self.instructions
                if isinstance(instruction.work, Convolution | Softmax)
            )
        )


class _Value(NamedTuple):
    buffer: int
    shape: Shape
    storage: StorageOrder


class _Pending(NamedTuple):
    """Work that is not yet an instruction, since the one node that takes its result may still be fused into it."""

    work: fusion.Fusible
    inputs: tuple[int, ...]


def lower(graph: Graph, inputs: tuple[TensorSpec, ...], storage: StorageOrder) -> Lowered:
    """Filters and intermediate tensors all get the layout `storage`."""
    return _Lowering(graph, inputs, storage).lowered


class _Lowering:
    def __init__(self, graph: Graph, inputs: tuple[TensorSpec, ...], storage: StorageOrder) -> None:
        self._dtype, self._storage = graph.dtype, storage
        self._resolved = resolve_call(graph, inputs)
        self._uses = Counter(name for node in graph.nodes for name in node.inputs)
        self._uses.update(output.source for output in graph.outputs)
        self._values: dict[str, _Value] = {}
        self._pending: dict[str, _Pending] = {}
        self._converted: dict[tuple[_Value, StorageOrder], _Value] = {}
        self.lowered = lowered = Lowered(len(graph.weights), [spec.nbytes for spec in graph.weights])
        for each, spec in zip(graph.inputs, inputs, strict=True):
            self._values[each.name] = self._new(spec.shape, StorageOrder.CHANNELS_FIRST)
            lowered.inputs.append(self._values[each.name].buffer)
        self._weights = iter(range(len(graph.weights)))
        rules: dict[Kind, Callable[[Node], _Pending | _Value]] = {
            Kind.CONVOLUTION: self._convolution,
            Kind.ADD: self._add,
            Kind.ACTIVATION: self._activation,
            Kind.RESHAPE: self._reshape,
            Kind.CONCAT: self._concat,
            Kind.POOLING: self._pooling,
            Kind.SOFTMAX: self._softmax,
        }
        for node in graph.nodes:
            result = rules[definition_of(node).kind](node)
            if isinstance(result, _Pending):
                self._pending[node.name] = result
            else:
                self._values[node.name] = result
            # Nothing may be fused into a result that several nodes take.
            if self._uses[node.name] > 1:
                self._value(node.name)
        for output in graph.outputs:
            value = self._value(output.source, StorageOrder.CHANNELS_FIRST)
            lowered.outputs.append((value.buffer, TensorSpec(graph.dtype, value.shape)))

    def _convolution(self, node: Node) -> _Pending:
        work = cast(Convolution, self._resolved[node.name].work)
        problem = replace(work, data_storage=self._storage, filter_storage=self._storage)
        weights = [next(self._weights) for _ in node.weight_shapes]
        return _Pending(problem, (self._value(node.inputs[0]).buffer, *weights))

    def _add(self, node: Node) -> _Pending:
        for name, other in (node.inputs, node.inputs[::-1]):
            if name in self._pending and (fused := fusion.with_residual(self._pending[name].work)):
                return _Pending(fused, (*self._pending.pop(name).inputs, self._value(other).buffer))
        first, second = map(self._value, node.inputs)
        view = self._view(first)
        return _Pending(Copy(view, view, view), (first.buffer, second.buffer))

    def _activation(self, node: Node) -> _Pending:
        (name,) = node.inputs
        activation = cast(Callable[[Node], ActivationFunction], definition_of(node).function)(node)
        if name in self._pending and (fused := fusion.with_activation(self._pending[name].work, activation)):
            return _Pending(fused, self._pending.pop(name).inputs)
        source = self._value(name)
        return _Pending(Copy(self._view(source), self._view(source), activation=activation), (source.buffer,))

    def _reshape(self, node: Node) -> _Value:
        return self._value(node.inputs[0], StorageOrder.CHANNELS_FIRST)._replace(shape=self._resolved[node.name].shape)

    def _concat(self, node: Node) -> _Value:
        sources, shape = list(map(self._value, node.inputs)), self._resolved[node.name].shape
        result, axis, start = self._new(shape, self._storage), node.axis % len(shape), 0
        for source in sources:
            stop = start + source.shape[axis]
            part = self._view(result)[[slice(None)] * axis + [slice(start, stop)]]
            self._emit(Instruction(Copy(part, self._view(source)), (source.buffer,), result.buffer))
            start = stop
        return result

    def _pooling(self, node: Node) -> _Value:
        work = replace(cast(Pooling, self._resolved[node.name].work), storage=self._storage)
        return self._compute(node, work, (self._value(node.inputs[0]).buffer,))

    def _softmax(self, node: Node) -> _Value:
        source = self._value(node.inputs[0])
        # The graph's axes, in the order in which they are stored.
        axes = source.storage.shape(0, 1, tuple(range(2, len(source.shape))))
        work = geometry.softmax(self._spec(source), axes.index(node.axis % len(axes)), log=False).problem
        return self._compute(node, work, (source.buffer,))

    def _compute(self, node: Node, work: Problem | Pooling, inputs: tuple[int, ...]) -> _Value:
        result = self._new(self._resolved[node.name].shape, self._storage)
        self._emit(Instruction(work, inputs, result.buffer))
        return result

    def _value(self, name: str, storage: StorageOrder | None = None) -> _Value:
        """Emits the named result if it is pending, and returns it in `storage`, by default the program's."""
        if pending := self._pending.pop(name, None):
            self._values[name] = self._new(self._resolved[name].shape, self._storage)
            self._emit(Instruction(pending.work, pending.inputs, self._values[name].buffer))
        value, storage = self._values[name], storage or self._storage
        if self._view(value).lies_like(self._view(same := value._replace(storage=storage))):
            return same
        if (value, storage) not in self._converted:
            result = self._converted[value, storage] = self._new(value.shape, storage)
            self._emit(Instruction(Copy(self._view(result), self._view(value)), (value.buffer,), result.buffer))
        return self._converted[value, storage]

    def _new(self, shape: Shape, storage: StorageOrder) -> _Value:
        self.lowered.sizes.append(TensorSpec(self._dtype, shape).nbytes)
        return _Value(len(self.lowered.sizes) - 1, shape, storage)

    def _emit(self, instruction: Instruction) -> None:
        # An empty batch leaves nothing to do.
        if self.lowered.sizes[instruction.inputs[0]]:
            self.lowered.instructions.append(instruction)

    def _spec(self, value: _Value) -> TensorSpec:
        return TensorSpec(self._dtype, value.storage.shape(value.shape[0], value.shape[1], value.shape[2:]))

    def _view(self, value: _Value) -> View:
        return channels_first(View.dense(self._spec(value)), value.storage)
