"""Enforces fixed input sizes on a server that predates them, by adding nodes that fail at any other size."""

from dataclasses import replace

from convserve.core.axis_rules import MAX_STEP
from convserve.core.graph import UNKNOWN, Graph, Input, Node, Operator, shape_text
from convserve.core.graph_messages import encode_graph
from convserve.protos.v1 import convserve_pb2 as pb


def encode_with_size_checks(graph: Graph) -> pb.Graph:
    """A server that knows fixed sizes drops the added nodes."""
    checks = [node for at, each in enumerate(graph.inputs) if each.fixed_size for node in _size_check(at, each)]
    message = encode_graph(replace(graph, nodes=(*graph.nodes, *checks)))
    message.fallback_nodes = len(checks)
    return message


def _size_check(position: int, given: Input) -> tuple[Node, Node]:
    """A pooling that spans the fixed size fails on a smaller input, and leaves several pixels of a larger one.

    The flatten then accepts only one pixel. The server's error names the failing node, so the names carry the advice.
    """
    advice = f"input {position} must be {shape_text(given.shape)}; resize it, or export the model at its size"
    pool = Node(
        f"{advice} (too small)",
        Operator.MAX_POOL,
        (given.name,),
        window=tuple(2 if size > 1 else 1 for size in given.fixed_size),
        dilation=tuple(max(size - 1, 1) for size in given.fixed_size),
        stride=tuple(MAX_STEP if size == UNKNOWN else 1 for size in given.fixed_size),
    )
    return pool, Node(f"{advice} (too large)", Operator.FLATTEN, (pool.name,), features=given.channels)
