"""Opens an ONNX model, and lists its nodes with their attributes decoded."""

import os
from dataclasses import dataclass
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from convserve.core.errors import InvalidArgumentError

_MIN_OPSET = 7
_MAX_NAME_LENGTH = 60
_STANDARD_DOMAINS = ("", "ai.onnx")


@dataclass(frozen=True)
class OnnxNode:
    proto: onnx.NodeProto
    name: str
    # Prefixed with its domain, unless that is the standard one.
    operator: str
    attributes: dict[str, Any]

    @property
    def printable_name(self) -> str:
        """The end of the node's name, made safe to use in a graph's names."""
        return "".join(each if each.isprintable() else "?" for each in self.name[-_MAX_NAME_LENGTH:])

    def input(self, position: int) -> str:
        """The name of an input, or "" if it is left out."""
        return self.proto.input[position] if position < len(self.proto.input) else ""

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.operator})"


def open_model(source: Any) -> onnx.ModelProto:
    """`source` is a path, with any external weights beside it; or bytes; or a ModelProto."""
    if not isinstance(source, str | os.PathLike | bytes | onnx.ModelProto):
        raise InvalidArgumentError(f"the model is {type(source).__name__}; give the path of an ONNX file")
    shown = "the model" if isinstance(source, bytes | onnx.ModelProto) else os.fspath(source)
    try:
        if isinstance(source, str | os.PathLike):
            source = onnx.load(os.path.expanduser(source), format="protobuf")
        model = onnx.load_from_string(source) if isinstance(source, bytes) else source
    except DecodeError:
        model = onnx.ModelProto()
    except onnx.checker.ValidationError as error:
        raise InvalidArgumentError(f"{shown} keeps its weights in a file that must lie beside it: {error}") from None
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"{shown} cannot be read: {getattr(error, 'strerror', None) or error}") from None
    if not (model.graph.output and opset_of(model)):
        raise InvalidArgumentError(f"{shown} is not an ONNX model, or is cut short; torch.onnx.export writes one")
    if opset_of(model) < _MIN_OPSET:
        raise InvalidArgumentError(f"{shown} has opset {opset_of(model)}; export it with {_MIN_OPSET} or later")
    if any(map(onnx.external_data_helper.uses_external_data, model.graph.initializer)):
        raise InvalidArgumentError("the model keeps its weights in other files; give its path")
    return onnx.inliner.inline_local_functions(model) if model.functions else model


def opset_of(model: onnx.ModelProto) -> int:
    return max((each.version for each in model.opset_import if each.domain in _STANDARD_DOMAINS), default=0)


def needed_nodes(model: onnx.ModelProto) -> list[OnnxNode]:
    """The nodes that an output depends on, in order."""
    needed, nodes = {each.name for each in model.graph.output}, []
    for proto in reversed(model.graph.node):
        if not needed.isdisjoint(proto.output):
            needed.update(filter(None, proto.input))
            operator = proto.op_type if proto.domain in _STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}"
            attributes = {each.name: onnx.helper.get_attribute_value(each) for each in proto.attribute}
            nodes.append(OnnxNode(proto, proto.name or proto.output[0], operator, attributes))
    return nodes[::-1]


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]
