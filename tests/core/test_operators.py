from dataclasses import fields

import pytest

from convserve.client import Graph, InvalidArgumentError
from convserve.core.graph import Node, Operator
from convserve.core.operators import DEFINITIONS, Kind


def test_every_operator_is_defined_with_fields_that_a_node_has():
    assert set(DEFINITIONS) == set(Operator)
    for definition in DEFINITIONS.values():
        assert set(definition.fields) <= {field.name for field in fields(Node)}
        assert definition.kind is Kind.POINTWISE or not (definition.formula or definition.activation)


def test_operator_with_no_definition_is_refused(monkeypatch):
    monkeypatch.delitem(DEFINITIONS, Operator.SIGMOID)
    graph = Graph("float32")
    x = graph.input("x", channels=3, spatial_axes=2)
    with pytest.raises(InvalidArgumentError, match=r"sigmoid.*does not know"):
        graph.sigmoid(x)
