"""Graphs to protobuf messages and back."""

from dataclasses import fields
from typing import Any

from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Graph, Input, Node, Output
from convserve.core.messages import DTYPES, OPERATORS, PADDING_MODES
from convserve.core.options import PaddingMode
from convserve.protos.v1 import convserve_pb2 as pb

_DEFAULTS = {field.name: field.default for field in fields(Node)}


def encode_graph(graph: Graph) -> pb.Graph:
    return pb.Graph(
        dtype=DTYPES.encode(graph.dtype),
        inputs=map(_encode_input, graph.inputs),
        nodes=map(_encode_node, graph.nodes),
        outputs=(each._asdict() for each in graph.outputs),
    )


def decode_graph(message: pb.Graph) -> Graph:
    """The caller must still check the graph."""
    if (count := len(message.nodes) - message.fallback_nodes) < 0:
        raise InvalidArgumentError(f"fallback_nodes is {message.fallback_nodes}, of only {len(message.nodes)} nodes")
    return Graph(
        DTYPES.require("the graph's dtype", message.dtype),
        tuple(map(_decode_input, message.inputs)),
        tuple(map(_decode_node, message.nodes[:count])),
        tuple(Output(each.name, each.source) for each in message.outputs),
    )


def _encode_input(given: Input) -> pb.GraphInput:
    named = given._asdict()
    return pb.GraphInput(shape=named.pop("sizes"), dtype=DTYPES.encode(named.pop("dtype")), **named)


def _decode_input(message: pb.GraphInput) -> Input:
    with_channels = message.channels, message.spatial_axes, tuple(message.fixed_size)
    dtype = DTYPES.decode(f"the dtype of input {message.name!r:.300}", message.dtype)
    return Input(message.name, *with_channels, message.fixed_by, dtype, tuple(message.shape))


def _encode_node(node: Node) -> pb.Node:
    given: dict[str, Any] = {name: value for name, value in vars(node).items() if value != _DEFAULTS[name]}
    if isinstance(node.padding, PaddingMode):
        given["padding_mode"] = PADDING_MODES.encode(given.pop("padding"))
    return pb.Node(**given | {"operator": OPERATORS.encode(node.operator), "dtype": DTYPES.encode(node.dtype)})


def _decode_node(message: pb.Node) -> Node:
    given: dict[str, Any] = {"name": "", "inputs": ()}
    given |= {field.name: tuple(value) if field.is_repeated else value for field, value in message.ListFields()}
    subject = f"node {message.name!r:.300}"
    # A field from a later contract would change what the node computes.
    size = message.ByteSize()
    message.DiscardUnknownFields()
    if message.ByteSize() != size:
        raise InvalidArgumentError(f"{subject} has a field that this version of convserve does not know")
    given["operator"] = OPERATORS.require(f"the operator of {subject}", message.operator)
    given["dtype"] = DTYPES.decode(f"the dtype of {subject}", message.dtype)
    if mode := given.pop("padding_mode", 0):
        if "padding" in given:
            raise InvalidArgumentError(f"{subject} sets both padding and padding_mode; give one of them")
        given["padding"] = PADDING_MODES.require(f"the padding_mode of {subject}", mode)
    return Node(**given)
