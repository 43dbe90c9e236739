"""Reads an ONNX model as a graph. This package needs the `onnx` extra."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx

from convserve.client.onnx.constant_folding import ConstantFolder
from convserve.client.onnx.declared_sizes import Need
from convserve.client.onnx.fixed_sizes import find_derived_windows
from convserve.client.onnx.importer import Importer
from convserve.client.onnx.model import OnnxNode, needed_nodes, open_model, opset_of
from convserve.client.onnx.operators import CONVERTERS, UnsupportedError, describe, refuse_unsupported
from convserve.client.programs.graph import Graph
from convserve.core.errors import InvalidArgumentError

# What a damaged model can raise, since its attributes and tensors may have any type and length.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ZeroDivisionError)


def read_graph(source: Any, dtype: Any) -> Graph:
    """With a `dtype` of None, the graph has the model's own."""
    model = open_model(source)
    with _reporting_errors():
        constants = ConstantFolder(opset_of(model))
        nodes = _variable_nodes(model.graph, constants, {each.name for each in model.graph.input})
        importer = Importer(model, nodes, constants, dtype)
        _convert(importer, nodes)
        for output in model.graph.output:
            name = output.name
            while name in importer.graph._outputs:
                name += "~"
            importer.graph.output(name, importer.tensor(output.name))
        find_derived_windows(model, importer)
        importer.fix_required_sizes()
    return importer.graph


def _variable_nodes(graph: onnx.GraphProto, constants: ConstantFolder, data: set[str]) -> list[OnnxNode]:
    """Folds the constant nodes, and returns the others."""
    constants.add_initializers(graph.initializer)
    nodes, variable = needed_nodes(graph), []
    refuse_unsupported(nodes, data - constants.keys())
    for node in nodes:
        with _reporting_errors(node):
            if not constants.fold(node):
                variable.append(node)
    return variable


def _convert(importer: Importer, nodes: list[OnnxNode]) -> None:
    for node in nodes:
        with _reporting_errors(node):
            # A node may have been converted along with an earlier one.
            if importer.has_result(node.proto.output[0]) or importer.constants.fold(node):
                continue
            importer.begin(node)
            if node.operator == "If":
                _convert_branch(importer, node)
            elif node.operator not in CONVERTERS:
                raise UnsupportedError({describe(node): node})
            elif results := CONVERTERS[node.operator](importer, node):
                importer.set_results(node, results if isinstance(results, list) else [results])


def _convert_branch(importer: Importer, node: OnnxNode) -> None:
    """Exporters write an If for a test of a size, as in squeeze(). Only the branch that is taken is kept."""
    condition = importer.tensor(node.input(0))
    known = importer.sizes.declared(condition)
    if known.value is None or np.any(known.unknown):
        raise UnsupportedError({describe(node): node})
    if node.input(0) not in importer.constants:
        importer.require(node, "condition", Need.BATCH | Need.SIZE)
    branch = node.attributes["then_branch" if known.value.item() else "else_branch"]
    nodes = _variable_nodes(branch, importer.constants, importer.data)
    importer.add_nodes(nodes)
    _convert(importer, nodes)
    importer.set_results(node, [importer.tensor(each.name, meets_data=False) for each in branch.output])


@contextmanager
def _reporting_errors(node: OnnxNode | None = None) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise InvalidArgumentError(f"{node}: {error}" if node and "node '" not in str(error) else str(error)) from None
    except _MALFORMED as error:
        raise InvalidArgumentError(f"{f'{node}: it' if node else 'the model'} is malformed: {error!r}") from error
