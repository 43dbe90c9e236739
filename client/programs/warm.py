"""Reads the keyword `warm`."""

from collections.abc import Mapping, Sequence
from typing import Any

from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Graph
from convserve.core.graph_rules import check_warm_shapes
from convserve.core.options import parse_ints


def parse_warm(graph: Graph, given: Any) -> list[list[Shape]]:
    """For each call, the shapes of its inputs in order."""
    if given is None:
        return []
    if not _is_sequence(given) or not all(_is_sequence(each) or isinstance(each, Mapping) for each in given):
        raise InvalidArgumentError(f"warm is {given!r:.200}; give a list of shapes, such as [(1, 3, 224, 224)]")
    calls = [_input_shapes(graph, each) for each in given]
    check_warm_shapes(graph, calls)
    return calls


def _input_shapes(graph: Graph, call: Any) -> list[Shape]:
    names = [each.name for each in graph.inputs]
    if isinstance(call, Mapping):
        if call.keys() != set(names):
            raise InvalidArgumentError(
                f"the program takes {', '.join(names)}, but warm names {', '.join(map(str, call))}"
            )
        call = [call[name] for name in names]
    return [parse_ints("a shape in warm", each) for each in (call if any(map(_is_sequence, call)) else [call])]


def _is_sequence(given: Any) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str | bytes)
