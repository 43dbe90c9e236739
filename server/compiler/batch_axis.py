"""Proves that a graph keeps the samples of a batch apart, and computes each alike at every batch size.

The graph is resolved at two prime batch sizes. A size, or an element of a static tensor, must then be equal in both or
be one multiple of the batch in both. Only operators that keep that true at every batch size may read such a multiple.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from convserve.core import index_maps
from convserve.core.dtypes import DType, Shape, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Graph, Node, Operator, Resolved
from convserve.core.graph_rules import resolve_call
from convserve.core.operators import Kind, definition_of
from convserve.core.shape_rules import axes_of, reduced_axes

# Above MAX_STATIC_ELEMENTS, so that no tensor with a batch axis is static.
_BATCHES = (1031, 1033)
# Exporters write the end of an open slice as the largest integer of its type.
_OPEN_END = 2**31 - 1
_SIZE_ARITHMETIC = frozenset(
    Operator[name] for name in ("ADD", "SUBTRACT", "MULTIPLY", "DIVIDE", "CAST", "WHERE", "SUM", "PRODUCT")
)


class _BatchAxis(NamedTuple):
    """Position p along the axis belongs to sample p // inner % batch."""

    axis: int
    inner: int = 1


class _MixingError(Exception):
    pass


def why_not_separable(graph: Graph, inputs: Sequence[TensorSpec]) -> str | None:
    """None if the first axis of the inputs and outputs is a batch of independent samples. Its size is ignored."""
    try:
        probes = [
            resolve_call(graph, tuple(TensorSpec(each.dtype, (batch, *each.shape[1:])) for each in inputs))
            for batch in _BATCHES
        ]
    except InvalidArgumentError:
        return "it takes only certain batch sizes"
    tracker = _Tracker(graph, *probes)
    for node in graph.nodes:
        try:
            tracker.add(node)
        except _MixingError:
            return f"{node} may depend on the size of the batch, or on several of its samples"
    for output in graph.outputs:
        if tracker.axes.get(output.source) != _BatchAxis(
            0, math.prod(probes[0][output.source].shape[:1]) // _BATCHES[0]
        ):
            return f"output {output.name!r} does not have the batch first"
    return None


def _require(condition: object) -> None:
    if not condition:
        raise _MixingError


class _Tracker:
    def __init__(self, graph: Graph, first: Mapping[str, Resolved], second: Mapping[str, Resolved]) -> None:
        self._first, self._second = first, second
        self.axes = {each.name: _BatchAxis(0) for each in graph.inputs}
        # The static tensors that hold a multiple of the batch.
        self._sizes: set[str] = set()

    def add(self, node: Node) -> None:
        first, second = self._first[node.name], self._second[node.name]
        _require(len(first.shape) == len(second.shape) and (first.value is None) == (second.value is None))
        varying = [
            axis for axis, sizes in enumerate(zip(first.shape, second.shape, strict=True)) if len(set(sizes)) > 1
        ]
        _require(_is_constant_or_multiple(first.shape, second.shape) and len(varying) <= 1)
        if first.value is not None:
            _require(not varying)
            self._add_static(node)
            return
        found = self._batch_axis(node, varying)
        _require(varying == ([found.axis] if found else []))
        if found:
            self.axes[node.name] = found

    def _add_static(self, node: Node) -> None:
        first, second = self._first[node.name], self._second[node.name]
        if node.operator is not Operator.SHAPE and self._sizes.isdisjoint(node.inputs):
            return
        if node.operator is Operator.EQUAL:
            # Exporters compare sizes with -1, which no batch equals.
            others = [self._first[name].value for name in node.inputs if name not in self._sizes]
            sizes = [self._first[name].value for name in node.inputs if name in self._sizes]
            _require(others and np.all(np.asarray(others[0]) * np.sign(np.asarray(sizes[0])) <= 0))
            return
        if definition_of(node).kind is Kind.INDEX_MAP:
            _require(node.operator is Operator.CONCAT or self._sizes.isdisjoint(node.inputs[1:]))
        else:
            _require(node.operator is Operator.SHAPE or node.operator in _SIZE_ARITHMETIC)
        elements = [np.ravel(np.asarray(each.value)).tolist() for each in (first, second)]
        _require(first.dtype in (DType.INT32, DType.INT64) and _is_constant_or_multiple(*elements))
        if node.operator in _SIZE_ARITHMETIC:
            # A result that is rounded or wraps may be equal at both sizes, and differ at another.
            _require(all(_is_exact(node, probe) for probe in (self._first, self._second)))
        if elements[0] != elements[1]:
            self._sizes.add(node.name)

    def _batch_axis(self, node: Node, varying: list[int]) -> _BatchAxis | None:
        kind, result = definition_of(node).kind, self._first[node.name]
        is_elementwise = kind is not Kind.INDEX_MAP or node.operator is Operator.CONCAT
        data = node.inputs if is_elementwise else node.inputs[:1]
        _require(self._sizes.isdisjoint(data))
        if kind is Kind.POINTWISE or node.operator is Operator.CONCAT:
            found = {self._aligned(name, len(result.shape)) for name in data if name in self.axes}
            _require(len(found) <= 1)
            common = found.pop() if found else None
            _require(not (common and result.work == index_maps.Concat(common.axis)))
            return common
        if kind is Kind.INDEX_MAP:
            return self._through_index_map(node, varying)
        if not (data and (given := self.axes.get(data[0]))):
            return None
        if kind is Kind.REDUCTION:
            _require(given.axis not in reduced_axes(node, self._first[data[0]].shape))
        else:
            _require(given.axis < (len(result.shape) - 1 if node.operator is Operator.DENSE else 1))
        return given

    def _through_index_map(self, node: Node, varying: list[int]) -> _BatchAxis | None:
        result, x, given = self._first[node.name], self._first[node.inputs[0]].shape, self.axes.get(node.inputs[0])
        work, has_sizes = result.work, not self._sizes.isdisjoint(node.inputs)
        if isinstance(work, index_maps.Expand):
            if given:
                return self._aligned(node.inputs[0], len(result.shape))
            # A constant that is repeated for each sample.
            return _BatchAxis(varying[0], result.shape[varying[0]] // _BATCHES[0]) if varying else None
        if given is None:
            _require(not has_sizes)
            return None
        axis = given.axis
        match work:
            case index_maps.Reshape():
                return _reshaped(given, x, result.shape, varying)
            case index_maps.Resize():
                _require(result.shape[axis] == x[axis] and work.scales[axis] in (None, 1))
                return given
        _require(not has_sizes)
        match work:
            case index_maps.Transpose():
                return given._replace(axis=work.axes.index(axis))
            case index_maps.Gather():
                _require(axis != work.axis)
                return given if axis < work.axis else given._replace(axis=axis + len(result.shape) - len(x))
            case index_maps.Pad():
                _require(work.amounts[axis] == (0, 0))
                return given
            case index_maps.Slice():
                for sliced, *bounds in zip(axes_of(node, x), *map(self._elements, node.inputs[1:]), strict=True):
                    _require(sliced != axis or (bounds[0] == 0 and bounds[1] >= _OPEN_END and bounds[2] == 1))
                return given
        raise _MixingError

    def _aligned(self, name: str, rank: int) -> _BatchAxis:
        """Its batch axis, once it is broadcast to that rank."""
        given = self.axes[name]
        return given._replace(axis=given.axis + rank - len(self._first[name].shape))

    def _elements(self, name: str) -> list[int]:
        return list(np.ravel(np.asarray(self._first[name].value)).tolist())


def _is_exact(node: Node, resolved: Mapping[str, Resolved]) -> bool:
    """Whether the node's value is what integers of unlimited size give."""
    result, *operands = (np.asarray(resolved[name].value).astype(object) for name in (node.name, *node.inputs))
    match node.operator:
        case Operator.DIVIDE:
            return bool(np.all(result * operands[1] == operands[0]))
        case Operator.SUM | Operator.PRODUCT:
            exact = (np.sum if node.operator is Operator.SUM else np.prod)(operands[0], node.axes, keepdims=True)
        case Operator.ADD | Operator.SUBTRACT | Operator.MULTIPLY:
            exact = getattr(np, node.operator.value)(*operands)
        case _:
            exact = operands[0] if node.operator is Operator.CAST else result
    return bool(np.all(result == exact))


def _reshaped(given: _BatchAxis, x: Shape, shape: Shape, varying: list[int]) -> _BatchAxis:
    """A reshape keeps the number of elements between two samples."""
    _require(varying and 0 not in shape)
    (axis,) = varying
    inner, rest = divmod(given.inner * math.prod(x[given.axis + 1 :]), math.prod(shape[axis + 1 :]))
    _require(inner and not rest and shape[axis] % (inner * _BATCHES[0]) == 0)
    return _BatchAxis(axis, inner)


def _is_constant_or_multiple(first: Sequence[int], second: Sequence[int]) -> bool:
    pairs = zip(first, second, strict=True)
    return all(one == other or one * _BATCHES[1] == other * _BATCHES[0] for one, other in pairs)
