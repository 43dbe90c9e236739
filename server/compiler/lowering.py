"""A graph at one set of input shapes, as steps over numbered buffers.

A convolution takes in the residual sum and the activation that follow it. The tuner then decides whether one
kernel does all that, or several.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from convserve.core import geometry
from convserve.core.dtypes import Shape, TensorSpec
from convserve.core.graph import Graph, Node, Operator
from convserve.core.graph_rules import Resolved, resolve_call
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Direction, Problem, Softmax, Storage
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View, channels_first


class Instruction(NamedTuple):
    work: Problem | Pooling | Copy
    # Those of a copy are its source, and its addend if it has one.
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
    storage: Storage


class _Pending(NamedTuple):
    """Work that is not yet a step, since the one node that takes its result may still join it."""

    work: Convolution | Copy
    inputs: tuple[int, ...]


def lower(graph: Graph, inputs: tuple[TensorSpec, ...], storage: Storage) -> Lowered:
    """Filters and intermediate tensors all have this storage."""
    return _Lowering(graph, inputs, storage).lowered


class _Lowering:
    def __init__(self, graph: Graph, inputs: tuple[TensorSpec, ...], storage: Storage) -> None:
        self._dtype, self._storage = graph.dtype, storage
        self._resolved = resolve_call(graph, inputs)
        self._uses = Counter(name for node in graph.nodes for name in node.inputs)
        self._uses.update(output.source for output in graph.outputs)
        self._values: dict[str, _Value] = {}
        self._pending: dict[str, _Pending] = {}
        self._converted: dict[tuple[_Value, Storage], _Value] = {}
        self.lowered = lowered = Lowered(len(graph.weights), [spec.nbytes for spec in graph.weights])
        for each, spec in zip(graph.inputs, inputs, strict=True):
            self._values[each.name] = self._new(spec.shape, Storage.CHANNELS_FIRST)
            lowered.inputs.append(self._values[each.name].buffer)
        weights = iter(range(len(graph.weights)))
        for node in graph.nodes:
            self._add(node, self._resolved[node.name], tuple(next(weights) for _ in node.weight_shapes))
            if self._uses[node.name] > 1:
                self._value(node.name)
        for output in graph.outputs:
            value = self._value(output.source, Storage.CHANNELS_FIRST)
            lowered.outputs.append((value.buffer, TensorSpec(graph.dtype, value.shape)))

    def _add(self, node: Node, resolved: Resolved, weights: tuple[int, ...]) -> None:
        (shape, work), storage, first = resolved, self._storage, node.inputs[0]
        if isinstance(work, Convolution):
            problem = replace(work, data_storage=storage, filter_storage=storage)
            self._pending[node.name] = _Pending(problem, (self._value(first).buffer, *weights))
        elif node.operator is Operator.ADD:
            self._pending[node.name] = self._sum(node)
        elif node.curve:
            self._pending[node.name] = self._activation(node)
        elif node.operator is Operator.FLATTEN:
            self._values[node.name] = self._value(first, Storage.CHANNELS_FIRST)._replace(shape=shape)
        elif node.operator is Operator.CONCAT:
            self._values[node.name] = self._concat(node, shape)
        else:
            source, result = self._value(first), self._new(shape, storage)
            stored = replace(work, storage=storage) if isinstance(work, Pooling) else self._softmax(node, source)
            self._emit(Instruction(stored, (source.buffer,), result.buffer))
            self._values[node.name] = result

    def _sum(self, node: Node) -> _Pending:
        for name, other in (node.inputs, node.inputs[::-1]):
            work, inputs = self._pending.get(name, (None, ()))
            is_open = isinstance(work, Convolution) and not (work.residual or work.activation)
            if is_open and isinstance(work, Convolution) and work.direction is Direction.FORWARD:
                del self._pending[name]
                return _Pending(replace(work, residual=True), (*inputs, self._value(other).buffer))
        first, second = map(self._value, node.inputs)
        view = self._view(first)
        return _Pending(Copy(view, view, view), (first.buffer, second.buffer))

    def _activation(self, node: Node) -> _Pending:
        (name,), curve = node.inputs, node.curve
        pending = self._pending.get(name)
        if (
            pending
            and curve
            and not pending.work.activation
            and (curve.suits_a_kernel or isinstance(pending.work, Copy))
        ):
            del self._pending[name]
            return _Pending(replace(pending.work, activation=curve), pending.inputs)
        source = self._value(name)
        return _Pending(Copy(self._view(source), self._view(source), activation=curve), (source.buffer,))

    def _concat(self, node: Node, shape: Shape) -> _Value:
        sources, axis, start = list(map(self._value, node.inputs)), node.axis % len(shape), 0
        result = self._new(shape, self._storage)
        for source in sources:
            part = self._view(result)[[slice(None)] * axis + [slice(start, start := start + source.shape[axis])]]
            self._emit(Instruction(Copy(part, self._view(source)), (source.buffer,), result.buffer))
        return result

    def _softmax(self, node: Node, source: _Value) -> Problem:
        axes = source.storage.shape(0, 1, tuple(range(2, len(source.shape))))
        return geometry.softmax(self._spec(source), axes.index(node.axis % len(axes)), log=False).problem

    def _value(self, name: str, storage: Storage | None = None) -> _Value:
        """Computed by now, and by default in the program's storage."""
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

    def _new(self, shape: Shape, storage: Storage) -> _Value:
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
