"""Collects a graph's inputs, nodes and weights. Each node is checked as it is added, and nothing needs a server."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convserve.client.calls.arrays import as_array
from convserve.core import graph as core
from convserve.core import graph_rules
from convserve.core.dtypes import Array, DType, Shape, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Node, Operator, Resolved
from convserve.core.options import parse_int, parse_ints
from convserve.core.static_values import MAX_STATIC_ELEMENTS

# A larger floating-point constant travels with the weights.
_MAX_INLINE_NUMBERS = 16


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """An input of a graph, or the result of a node."""

    name: str
    # -1 stands for a size that depends on the call.
    shape: Shape
    dtype: str = ""


class NodeList:
    def __init__(self, dtype: Any = "float32") -> None:
        self._dtype = graph_rules.check_dtype(dtype)
        self._inputs: list[core.Input] = []
        self._nodes: list[tuple[Node, list[Array]]] = []
        self._outputs: dict[str, str] = {}
        self._resolved: dict[str, Resolved] = {}
        self._tensors: dict[str, GraphTensor] = {}
        self._inline_constants: dict[tuple[DType, Shape, bytes], GraphTensor] = {}
        # If set, what nodes without a name are named after, in place of their operator.
        self._default_name = ""

    def input(
        self,
        name: str,
        channels: int | None = None,
        spatial_axes: int = 2,
        *,
        shape: Sequence[int] | None = None,
        dtype: Any = None,
    ) -> GraphTensor:
        """Adds an input of N,C,spatial, or of any `shape`, with -1 for a free size. Calls give the inputs in order."""
        if (channels is None) == (shape is None):
            raise InvalidArgumentError(f"input {name!r} needs either channels or shape")
        own = self._dtype if dtype is None else parse_dtype("dtype", dtype)
        if shape is None:
            given = core.Input(name, parse_int("channels", channels), parse_int("spatial_axes", spatial_axes))
            shape = graph_rules.check_input(given, own, self._resolved).shape
        given = core.Input.of(name, parse_sizes("shape", shape), own, self._dtype)
        tensor = self._declare(name, graph_rules.check_input(given, self._dtype, self._resolved))
        self._inputs.append(given)
        return tensor

    def output(self, name: str, x: GraphTensor) -> None:
        """Adds an output. Calls return the outputs in the order in which they were added."""
        graph_rules.check_name(name, self._outputs)
        self._outputs[name] = self._name_of(x)

    def constant(self, array: Any, dtype: Any = None, *, name: str | None = None) -> GraphTensor:
        """By default it has the graph's dtype."""
        return self._constant(array, self._dtype if dtype is None else parse_dtype("dtype", dtype), name=name)

    def _constant(self, given: Any, dtype: DType, is_static: bool = False, name: str | None = None) -> GraphTensor:
        stored = dtype.working if dtype.is_real_float else dtype
        exact = _real_array("a constant", given)
        with np.errstate(all="ignore"):
            array = np.array(exact, stored.numpy, order="C")
        if (np.isfinite(array) != np.isfinite(exact) if dtype.is_real_float else array != exact).any():
            raise InvalidArgumentError(f"a constant has a value that {dtype} cannot hold; cast the tensor first")
        own = None if dtype is self._dtype else dtype
        if array.size > (_MAX_INLINE_NUMBERS if dtype.is_real_float else MAX_STATIC_ELEMENTS) and not is_static:
            return self._append(self._new_node(Operator.CONSTANT, [], name, dtype=own, w_shape=array.shape), [array])
        key = dtype, array.shape, array.tobytes()
        if name or key not in self._inline_constants:
            elements = tuple(map(float if dtype.is_real_float else int, array.flat))
            fields = {"numbers" if dtype.is_real_float else "integers": elements}
            self._inline_constants[key] = self._add(Operator.CONSTANT, [], name, dtype=own, shape=array.shape, **fields)
        return self._inline_constants[key]

    def _static(self, given: Any, dtype: DType = DType.INT64) -> GraphTensor:
        """A tensor as it is, or else numbers as a constant that shape rules can read."""
        return given if isinstance(given, GraphTensor) else self._constant(given, dtype, is_static=True)

    def _like(self, *operands: Any) -> list[GraphTensor]:
        """Numbers and arrays among the operands become constants, with the dtype of the first tensor."""
        dtype = next((DType(each.dtype) for each in operands if isinstance(each, GraphTensor)), self._dtype)
        return [each if isinstance(each, GraphTensor) else self._constant(each, dtype) for each in operands]

    def _fix_shape(self, name: str, shape: Shape, cause: str) -> None:
        """Makes calls fail unless this input has that shape. `cause` appears in their error."""
        position = [each.name for each in self._inputs].index(name)
        self._inputs[position] = core.Input.of(name, shape, self._resolved[name].dtype, self._dtype, cause)

    def _finished(self) -> tuple[core.Graph, list[Array]]:
        """The checked graph and its weights, without the nodes that no output needs."""
        needed, kept = set(self._outputs.values()), []
        for node, weights in reversed(self._nodes):
            if node.name in needed:
                needed.update(node.inputs)
                kept.append((node, weights))
        kept.reverse()
        outputs = tuple(core.Output(*pair) for pair in self._outputs.items())
        graph = core.Graph(self._dtype, tuple(self._inputs), tuple(node for node, _ in kept), outputs)
        graph_rules.check_graph(graph)
        return graph, [array for _, weights in kept for array in weights]

    def _add_weighted(
        self, operator: Operator, x: GraphTensor, w: Any, bias: Any, name: str | None, **fields: Any
    ) -> GraphTensor:
        """The weights take the dtype of x."""
        node = self._new_node(operator, [x], name, **fields)
        dtype = DType(x.dtype) if DType(x.dtype).is_real_float else self._dtype
        given = {"w": w} if bias is None else {"w": w, "bias": bias}
        weights = [_rounded(f"{what} of {node}", array, dtype) for what, array in given.items()]
        own = None if dtype is self._dtype else dtype
        return self._append(replace(node, w_shape=weights[0].shape, bias=bias is not None, dtype=own), weights)

    def _add(self, operator: Operator, inputs: Sequence[GraphTensor], name: str | None, **fields: Any) -> GraphTensor:
        return self._append(self._new_node(operator, inputs, name, **fields), [])

    def _append(self, node: Node, weights: list[Array]) -> GraphTensor:
        resolved = graph_rules.check_node(node, self._dtype, self._resolved)
        if node.bias and weights[1].shape != (needed := node.weights(self._dtype)[1].shape):
            raise InvalidArgumentError(f"bias of {node} has shape {weights[1].shape}; it needs {needed}")
        self._nodes.append((node, weights))
        return self._declare(node.name, resolved)

    def _new_node(self, operator: Operator, inputs: Sequence[GraphTensor], name: str | None, **fields: Any) -> Node:
        if name is None:
            stem = self._default_name if operator is not Operator.CONSTANT else ""
            name = self._unused_name(stem or f"{operator}_{len(self._nodes)}")
        return Node(name, operator, tuple(map(self._name_of, inputs)), **fields)

    def _unused_name(self, stem: str) -> str:
        name = f"{stem}~{len(self._nodes)}" if stem in self._resolved else stem
        while name in self._resolved:
            name += "~"
        return name

    def _declare(self, name: str, resolved: Resolved) -> GraphTensor:
        self._resolved[name], self._tensors[name] = resolved, GraphTensor(name, resolved.shape, resolved.dtype.value)
        return self._tensors[name]

    def _name_of(self, tensor: GraphTensor) -> str:
        if not (isinstance(tensor, GraphTensor) and self._tensors.get(tensor.name) is tensor):
            raise InvalidArgumentError(f"a {type(tensor).__name__} was given where a tensor of this graph is needed")
        return tensor.name

    def _shape_of(self, tensor: GraphTensor) -> Shape:
        return self._resolved[self._name_of(tensor)].shape


def parse_sizes(name: str, given: Any) -> Shape:
    """One integer, or a list of them that may be empty."""
    return () if isinstance(given, list | tuple | range) and not given else parse_ints(name, given)


def _real_array(subject: str, given: Any) -> Array:
    array = as_array(subject, given)
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise InvalidArgumentError(f"{subject} is {array.dtype}; use real numbers")
    return array


def _rounded(subject: str, given: Any, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        rounded = np.array(_real_array(subject, given), dtype.numpy, order="C")
    if not np.isfinite(rounded).all():
        raise InvalidArgumentError(f"{subject} has a value that is not finite in {dtype}")
    return rounded
