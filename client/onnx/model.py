"""Opens an ONNX model, and lists its nodes with their attributes decoded."""

import graphlib
import heapq
import io
import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from convserve.core.dtypes import DType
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

    @cached_property
    def inputs(self) -> list[str]:
        """The tensors that it reads, also from inside its branches or its loop's body."""
        names = list(self.proto.input)
        for inner in self.attributes.values():
            if isinstance(inner, onnx.GraphProto):
                own = {each.name for each in inner.input} | {each.name for each in inner.initializer}
                own.update(name for node in inner.node for name in node.output)
                used = [
                    *(name for node in inner.node for name in _decoded(node).inputs),
                    *(o.name for o in inner.output),
                ]
                names += [name for name in used if name not in own]
        return list(filter(None, names))

    def text(self, attribute: str, default: str) -> str:
        given: str = self.attributes.get(attribute, b"").decode()
        return given or default

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.operator})"


def open_model(source: Any) -> onnx.ModelProto:
    """`source` is a path or an open file, with any external weights beside it; bytes; or a model in memory."""
    source = getattr(source, "model_proto", source)
    if not (isinstance(source, str | os.PathLike | bytes | onnx.ModelProto) or hasattr(source, "read")):
        advice = "convserve.client.torch.load takes a module" if hasattr(source, "forward") else "give an ONNX file"
        raise InvalidArgumentError(f"the model is {type(source).__name__}; {advice}")
    if isinstance(source, io.TextIOBase):
        raise InvalidArgumentError("the model's file is open as text; open it with the mode 'rb'")
    shown = os.fspath(source) if isinstance(source, str | os.PathLike) else "the model"
    try:
        if isinstance(source, str | os.PathLike):
            source = onnx.load(os.path.expanduser(source), format="protobuf")
        elif hasattr(source, "read"):
            # An exporter leaves the file that it has just written at its end.
            if source.seekable():
                source.seek(0)
            source = onnx.load(source, format="protobuf")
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


def needed_nodes(graph: onnx.GraphProto) -> list[OnnxNode]:
    """The nodes that an output depends on. They keep the file's order, except that each follows its inputs."""
    nodes = list(map(_decoded, graph.node))
    producers = {name: at for at, node in enumerate(nodes) for name in node.proto.output if name}
    needs: dict[int, list[int]] = {}
    wanted = [producers[each.name] for each in graph.output if each.name in producers]
    while wanted:
        if (at := wanted.pop()) not in needs:
            needs[at] = [producers[name] for name in nodes[at].inputs if name in producers]
            wanted += needs[at]
    sorter, ready, ordered = graphlib.TopologicalSorter(needs), list[int](), []
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise InvalidArgumentError(f"the model is malformed: {nodes[error.args[1][0]]} depends on itself") from None
    while sorter.is_active():
        for at in sorter.get_ready():
            heapq.heappush(ready, at)
        ordered.append(nodes[at := heapq.heappop(ready)])
        sorter.done(at)
    return ordered


def _decoded(proto: onnx.NodeProto) -> OnnxNode:
    operator = proto.op_type if proto.domain in _STANDARD_DOMAINS else f"{proto.domain}.{proto.op_type}"
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in proto.attribute}
    return OnnxNode(proto, proto.name or "".join(proto.output[:1]), operator, attributes)


def dtype_of(subject: str, element_type: int) -> DType:
    name = onnx.TensorProto.DataType.Name(element_type)
    dtype = {"FLOAT": "float32", "DOUBLE": "float64"}.get(name, name.lower())
    if dtype not in (known := [each for each in DType if not each.is_complex]):
        raise InvalidArgumentError(f"{subject} is {name}; a program has {', '.join(known)}")
    return DType(dtype)


def declared_shape(value: onnx.ValueInfoProto) -> list[int | None]:
    return [dim.dim_value if dim.dim_value > 0 else None for dim in value.type.tensor_type.shape.dim]
