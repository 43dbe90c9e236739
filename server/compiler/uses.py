"""Who reads each tensor's elements, and so which tensors must be stored, and in which layout."""

from collections import defaultdict
from collections.abc import Mapping

from convserve.core.dtypes import Shape
from convserve.core.graph import Graph, Node, Operator, Resolved
from convserve.core.operators import Kind, definition_of
from convserve.core.problem import Convolution, StorageOrder
from convserve.server.compiler.values import row_major


class Uses:
    def __init__(self, graph: Graph, resolved: Mapping[str, Resolved], storage: StorageOrder) -> None:
        self._resolved, self._storage = resolved, storage
        self.readers: dict[str, list[Node]] = defaultdict(list)
        self.outputs = {output.source for output in graph.outputs}
        # The layout of each tensor that a layer or the caller needs dense.
        self.orders = {name: row_major(len(resolved[name].shape)) for name in self.outputs}
        # For each tensor, the stored one whose kernel computes it.
        self._computed_in: dict[str, str] = {}
        # The nodes whose elements an output depends on, in order.
        self.nodes: list[Node] = []
        for node in reversed(graph.nodes):
            if node.name in self.outputs or self.readers[node.name]:
                self._add(node)
        self.nodes.reverse()

    def kind(self, node: Node) -> Kind:
        """A convolution that only scales and shifts each channel, such as a lone batch norm, counts as pointwise."""
        resolved = self._resolved[node.name]
        if resolved.value is not None or 0 in resolved.shape:
            return Kind.SOURCE
        if isinstance(work := resolved.work, Convolution) and work.filters == work.channels == work.groups:
            is_single_tap = set(work.w_size + work.stride) == {1} and not any(map(any, work.padding))
            if is_single_tap and work.x_size == work.y_size:
                return Kind.POINTWISE
        return definition_of(node).kind

    def read_by(self, node: Node) -> tuple[str, ...]:
        """The inputs whose elements the node reads on the device."""
        kind = self.kind(node)
        if kind is Kind.SOURCE:
            return ()
        return node.inputs[:1] if kind is Kind.INDEX_MAP and node.operator is not Operator.CONCAT else node.inputs

    def order_for(self, layer: Node) -> Shape:
        """The layout of a convolution's or a pooling's operand and result."""
        rank = len(self._resolved[layer.name].shape)
        is_moved = layer.operator is not Operator.DENSE and self._storage is StorageOrder.CHANNELS_LAST
        return (0, *range(2, rank), 1) if is_moved else row_major(rank)

    def is_stored(self, name: str) -> bool:
        """Whether it is needed dense, or by more than one kernel."""
        return self._computed_in[name] == name

    def only_reader(self, name: str) -> Node | None:
        return self.readers[name][0] if len(self.readers[name]) == 1 and name not in self.outputs else None

    def _add(self, node: Node) -> None:
        kernels = {self._computed_in[reader.name] for reader in self.readers[node.name]}
        self._computed_in[node.name] = node.name if node.name in self.orders or len(kernels) > 1 else kernels.pop()
        self.nodes.append(node)
        for name in self.read_by(node):
            self.readers[name].append(node)
            if self.kind(node) in (Kind.CONVOLUTION, Kind.POOLING):
                self.orders[name] = self.order_for(node)
