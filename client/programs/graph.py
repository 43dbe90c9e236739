"""Builds a program's graph. Each node is checked as it is added, and nothing here needs a server."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, TypedDict, Unpack

import numpy as np

from convserve.client.calls.arrays import as_array
from convserve.client.common.keywords import Ints, WindowKeywords, check_keywords
from convserve.core import graph as core
from convserve.core import graph_rules
from convserve.core.dtypes import Array, Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Node, Operator, Resolved
from convserve.core.options import flat_padding, parse_bool, parse_int, parse_ints, parse_settings


class _NameKeywords(TypedDict, total=False):
    name: str | None


class _ConvKeywords(WindowKeywords, _NameKeywords, total=False):
    groups: int | None
    flip: bool | None


class _PoolKeywords(WindowKeywords, _NameKeywords, total=False):
    ceil_mode: bool | None


@dataclass(frozen=True, eq=False)
class GraphTensor:
    """An input of a graph, or the result of a node."""

    name: str
    # -1 stands for a size that depends on the call.
    shape: Shape


class Graph:
    """Every tensor is N,C and then its spatial axes. Weights are copied, and rounded to the graph's dtype."""

    def __init__(self, dtype: Any = "float32") -> None:
        self._dtype = graph_rules.check_dtype(dtype)
        self._inputs: list[core.Input] = []
        self._nodes: list[tuple[Node, list[Array]]] = []
        self._outputs: dict[str, str] = {}
        self._resolved: dict[str, Resolved] = {}
        self._tensors: dict[str, GraphTensor] = {}

    def input(self, name: str, channels: int, spatial_axes: int = 2) -> GraphTensor:
        """Adds an input. Calls give the inputs in the order in which they were added."""
        given = core.Input(name, parse_int("channels", channels), parse_int("spatial_axes", spatial_axes))
        tensor = self._declare(name, graph_rules.check_input(given, self._resolved))
        self._inputs.append(given)
        return tensor

    def output(self, name: str, x: GraphTensor) -> None:
        """Adds an output. Calls return the outputs in the order in which they were added."""
        graph_rules.check_name(name, self._outputs)
        self._outputs[name] = self._name_of(x)

    def conv(self, x: GraphTensor, w: Any, bias: Any = None, **keywords: Unpack[_ConvKeywords]) -> GraphTensor:
        check_keywords("conv", keywords, _ConvKeywords)
        return self._add_weighted(Operator.CONV, x, w, bias, keywords.get("name"), **_geometry_fields(keywords))

    def conv_transpose(
        self, x: GraphTensor, w: Any, bias: Any = None, *, output_padding: Ints = 0, **keywords: Unpack[_ConvKeywords]
    ) -> GraphTensor:
        """w is C_in,C_out/groups,spatial."""
        check_keywords("conv_transpose", keywords, _ConvKeywords)
        fields = {"output_padding": parse_ints("output_padding", output_padding), **_geometry_fields(keywords)}
        return self._add_weighted(Operator.CONV_TRANSPOSE, x, w, bias, keywords.get("name"), **fields)

    def dense(
        self, x: GraphTensor, w: Any, bias: Any = None, *, groups: int = 1, name: str | None = None
    ) -> GraphTensor:
        """A fully connected layer from N,C to N,K. w is K,C/groups."""
        return self._add_weighted(Operator.DENSE, x, w, bias, name, groups=parse_int("groups", groups))

    def add(self, a: GraphTensor, b: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.ADD, [a, b], name)

    def concat(self, tensors: list[GraphTensor], axis: int = 1, *, name: str | None = None) -> GraphTensor:
        if not isinstance(tensors, list | tuple):
            raise InvalidArgumentError(f"tensors is {type(tensors).__name__}; give a list of the graph's tensors")
        return self._add(Operator.CONCAT, tensors, name, axis=parse_int("axis", axis))

    def max_pool(self, x: GraphTensor, window: Ints, **keywords: Unpack[_PoolKeywords]) -> GraphTensor:
        """The stride defaults to the window."""
        check_keywords("max_pool", keywords, _PoolKeywords)
        return self._add(Operator.MAX_POOL, [x], keywords.get("name"), **_pool_fields(window, keywords))

    def average_pool(
        self, x: GraphTensor, window: Ints, *, count_padding: bool = True, **keywords: Unpack[_PoolKeywords]
    ) -> GraphTensor:
        """The stride defaults to the window. With `count_padding`, the padding counts as zeros."""
        check_keywords("average_pool", keywords, _PoolKeywords)
        fields = {"count_padding": parse_bool("count_padding", count_padding), **_pool_fields(window, keywords)}
        return self._add(Operator.AVERAGE_POOL, [x], keywords.get("name"), **fields)

    def global_max_pool(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.GLOBAL_MAX_POOL, [x], name)

    def global_average_pool(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.GLOBAL_AVERAGE_POOL, [x], name)

    def flatten(self, x: GraphTensor, *, features: int | None = None, name: str | None = None) -> GraphTensor:
        """With `features`, a call is refused unless each sample has that many elements."""
        return self._add(Operator.FLATTEN, [x], name, features=parse_int("features", features or 0))

    def relu(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.RELU, [x], name)

    def leaky_relu(self, x: GraphTensor, slope: float = 0.01, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.LEAKY_RELU, [x], name, slope=_parse_number("slope", slope))

    def clip(
        self, x: GraphTensor, low: float | None = None, high: float | None = None, *, name: str | None = None
    ) -> GraphTensor:
        low = None if low is None or _parse_number("low", low) == -np.inf else float(low)
        high = None if high is None or _parse_number("high", high) == np.inf else float(high)
        return self._add(Operator.CLIP, [x], name, low=low, high=high)

    def sigmoid(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.SIGMOID, [x], name)

    def softmax(self, x: GraphTensor, axis: int = 1, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.SOFTMAX, [x], name, axis=parse_int("axis", axis))

    def _shapes_at(self, sizes: dict[str, Shape]) -> dict[str, Shape]:
        """The shape of every tensor, if each input has the given spatial size."""
        known: dict[str, Resolved] = {}
        for each in self._inputs:
            known[each.name] = graph_rules.check_input(each._replace(fixed_size=sizes[each.name]), known)
        for node, _ in self._nodes:
            known[node.name] = graph_rules.check_node(node, self._dtype, known)
        return {name: resolved.shape for name, resolved in known.items()}

    def _fix_size(self, name: str, size: Shape, cause: str) -> None:
        """Makes calls fail unless this input has that spatial size. `cause` appears in their error."""
        position = [each.name for each in self._inputs].index(name)
        self._inputs[position] = self._inputs[position]._replace(fixed_size=size, fixed_by=cause)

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
        node = self._new_node(operator, [x], name, **fields)
        given = {"w": w} if bias is None else {"w": w, "bias": bias}
        weights = [self._round_weights(f"{what} of {node}", array) for what, array in given.items()]
        node = replace(node, w_shape=weights[0].shape, bias=bias is not None)
        resolved = graph_rules.check_node(node, self._dtype, self._resolved)
        if bias is not None and weights[1].shape != node.weight_shapes[1]:
            raise InvalidArgumentError(f"bias of {node} has shape {weights[1].shape}; it needs {node.weight_shapes[1]}")
        self._nodes.append((node, weights))
        return self._declare(node.name, resolved)

    def _add(self, operator: Operator, inputs: list[GraphTensor], name: str | None, **fields: Any) -> GraphTensor:
        node = self._new_node(operator, inputs, name, **fields)
        tensor = self._declare(node.name, graph_rules.check_node(node, self._dtype, self._resolved))
        self._nodes.append((node, []))
        return tensor

    def _new_node(self, operator: Operator, inputs: list[GraphTensor], name: str | None, **fields: Any) -> Node:
        if name is None:
            name = f"{operator}_{len(self._nodes)}"
            while name in self._resolved:
                name += "_"
        return Node(name, operator, tuple(map(self._name_of, inputs)), **fields)

    def _declare(self, name: str, resolved: Resolved) -> GraphTensor:
        self._resolved[name], self._tensors[name] = resolved, GraphTensor(name, resolved.shape)
        return self._tensors[name]

    def _name_of(self, tensor: GraphTensor) -> str:
        if not (isinstance(tensor, GraphTensor) and self._tensors.get(tensor.name) is tensor):
            raise InvalidArgumentError(f"a {type(tensor).__name__} was given where a tensor of this graph is needed")
        return tensor.name

    def _round_weights(self, subject: str, given: Any) -> Array:
        array = as_array(subject, given)
        if array.dtype.kind not in "fiu" and array.dtype.name != "bfloat16":
            raise InvalidArgumentError(f"{subject} is {array.dtype}; use real numbers")
        with np.errstate(over="ignore"):
            rounded = np.array(array, self._dtype.numpy, order="C")
        if not np.isfinite(rounded).all():
            raise InvalidArgumentError(f"{subject} has a value that is not finite in {self._dtype}")
        return rounded


def _geometry_fields(keywords: Any) -> dict[str, Any]:
    settings = parse_settings(keywords)
    named = {name: getattr(settings, name) for name in ("stride", "dilation", "groups", "flip")}
    return {**named, "padding": flat_padding(settings)}


def _pool_fields(window: Ints, keywords: Any) -> dict[str, Any]:
    window_size, stride = parse_ints("window", window), keywords.get("stride")
    geometry = _geometry_fields({**keywords, "stride": window_size if stride is None else stride})
    return {**geometry, "window": window_size, "ceil_mode": parse_bool("ceil_mode", keywords.get("ceil_mode") or False)}


def _parse_number(name: str, given: Any) -> float:
    if isinstance(given, bool) or not isinstance(given, Real):
        raise InvalidArgumentError(f"{name} is {given!r}; use a number")
    return float(given)
