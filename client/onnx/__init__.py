"""Reads an ONNX model as a graph. This package needs the `onnx` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from convserve.client.onnx.fixed_sizes import fix_sizes
from convserve.client.onnx.importer import Importer
from convserve.client.onnx.model import needed_nodes, open_model
from convserve.client.onnx.operators import UnsupportedError, convert, describe_unsupported
from convserve.client.programs.graph import Graph
from convserve.core.errors import InvalidArgumentError

# What a damaged model can raise, since its attributes and tensors may have any type and length.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError)


def read_graph(source: Any, dtype: Any) -> Graph:
    """With a `dtype` of None, the graph has the model's own."""
    model = open_model(source)
    with _reporting_malformed():
        nodes = needed_nodes(model)
        importer = Importer(model, nodes, dtype)
    for position, node in enumerate(nodes):
        try:
            convert(importer, node)
        except UnsupportedError:
            raise InvalidArgumentError(describe_unsupported(nodes[position:])) from None
        except _MALFORMED as error:
            text = str(error) if isinstance(error, InvalidArgumentError) else f"it is malformed: {error!r}"
            raise InvalidArgumentError(text if "node '" in text else f"{node}: {text}") from error
    for output in model.graph.output:
        importer.graph.output(output.name, importer.tensor(output.name))
    with _reporting_malformed():
        fix_sizes(model, nodes, importer)
    return importer.graph


@contextmanager
def _reporting_malformed() -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError:
        raise
    except _MALFORMED as error:
        raise InvalidArgumentError(f"the model is malformed: {error!r}") from error
