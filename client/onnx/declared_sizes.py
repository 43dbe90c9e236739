"""Follows the sizes that a file declares through the graph, which itself leaves the batch and the spatial sizes free.

An exporter writes a fixed size as a plain number, which may be wrong at any other size. Converters ask here which axes
such a number could have come from.
"""

from collections.abc import Mapping
from enum import Flag, auto

from convserve.client.programs.graph import Graph, GraphTensor
from convserve.core import graph_rules
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Resolved

# A batch size that no network has by chance. Each further input gets a larger one.
_UNUSUAL_BATCH = 509


class Need(Flag):
    """Which of the declared sizes something depends on."""

    NONE = 0
    BATCH = auto()
    SIZE = auto()


class DeclaredSizes:
    def __init__(self, graph: Graph, shapes: Mapping[str, Shape]) -> None:
        """`shapes` has each input's, as declared."""
        self._graph, self._count = graph, 0
        self._declared: dict[str, Resolved] = {}
        # The same with another batch, which shows the axes that depend on the batch.
        self._rebatched: dict[str, Resolved] = {}
        for number, (name, shape) in enumerate(shapes.items(), _UNUSUAL_BATCH):
            free, batch = graph._resolved[name], number + (shape[:1] == (number,))
            self._declared[name] = free._replace(shape=shape)
            self._rebatched[name] = free._replace(shape=(batch, *shape[1:]) if free.shape[:1] == (UNKNOWN,) else shape)

    def declared(self, x: GraphTensor) -> Resolved:
        self.catch_up()
        return self._declared[x.name]

    def rebatched(self, x: GraphTensor) -> Resolved:
        self.catch_up()
        return self._rebatched[x.name]

    def needs(self, x: GraphTensor) -> list[Need]:
        """For each axis, the declared sizes that it is known from. NONE if it is constant, or free in the file too."""
        return list(map(_need, x.shape, self.declared(x).shape, self._rebatched[x.name].shape))

    def needs_of_elements(self, x: GraphTensor) -> Need:
        """The declared sizes that a static tensor is computed from."""
        self.catch_up()
        found = Need.NONE
        for each in zip(
            *(_elements(known[x.name]) for known in (self._graph._resolved, self._declared, self._rebatched)),
            strict=False,
        ):
            found |= _need(*each)
        return found

    def starts_with_batch_of(self, target: GraphTensor, x: GraphTensor) -> bool:
        self.catch_up()
        batch = self._rebatched[x.name].shape[:1]
        return batch >= (_UNUSUAL_BATCH,) and tuple(_elements(self._rebatched[target.name])[:1]) == batch

    def catch_up(self) -> None:
        """Resolves the nodes that the graph has gained."""
        for node, _ in self._graph._nodes[self._count :]:
            try:
                self._declared[node.name] = graph_rules.check_node(node, self._graph._dtype, self._declared)
            except InvalidArgumentError as error:
                raise InvalidArgumentError(f"at the input size that the model declares, {error}") from None
            try:
                self._rebatched[node.name] = graph_rules.check_node(node, self._graph._dtype, self._rebatched)
            except InvalidArgumentError:
                self._rebatched[node.name] = self._graph._resolved[node.name]
            self._count += 1


def _elements(static: Resolved) -> list[int]:
    if static.value is None:
        return []
    unknown = [False] * static.value.size if static.unknown is None else static.unknown.flat
    return [
        UNKNOWN if is_unknown else each for each, is_unknown in zip(static.value.ravel().tolist(), unknown, strict=True)
    ]


def _need(free: int, declared: int, rebatched: int) -> Need:
    if free != UNKNOWN or declared == UNKNOWN:
        return Need.NONE
    if rebatched == declared:
        return Need.SIZE
    # An axis that is larger than the batch may also have pixels in it.
    return Need.BATCH if _UNUSUAL_BATCH <= rebatched < 2 * _UNUSUAL_BATCH else Need.BATCH | Need.SIZE
