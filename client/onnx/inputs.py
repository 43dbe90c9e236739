"""Decides a model's dtype, and which sizes of its inputs calls may change."""

from collections.abc import Mapping, Sequence

import onnx

from convserve.client.onnx.constant_folding import ConstantFolder
from convserve.client.onnx.model import OnnxNode, declared_shape
from convserve.core.dtypes import DType, Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN

_LAYERS = frozenset(("Conv", "ConvTranspose", "Gemm", "MatMul"))
# Operators that preprocessing is made of, which leave the axes where they are.
_KEEPING_AXES = frozenset(
    ("Cast", "Identity", "Add", "Sub", "Mul", "Div", "Clip", "Pad", "Gather", "Slice", "Split", "Concat")
)


def own_dtype(nodes: Sequence[OnnxNode], constants: ConstantFolder, inputs: Sequence[DType]) -> DType:
    """That of the first layer's weights, or else of the first floating-point input."""
    weights = (
        constants[name] for node in nodes if node.operator in _LAYERS for name in node.inputs if name in constants
    )
    names = [*(each.dtype.name for each in weights), *inputs]
    return next((DType(name) for name in names if name in list(DType) and DType(name).is_real_float), DType.FLOAT32)


def shape_as_declared(value: onnx.ValueInfoProto) -> Shape:
    if not value.type.tensor_type.HasField("shape"):
        raise InvalidArgumentError(f"input {value.name!r} declares no shape; it needs at least its number of axes")
    return tuple(size or UNKNOWN for size in declared_shape(value))


def free_shape(name: str, declared: Shape, users: Mapping[str, list[OnnxNode]]) -> Shape:
    """Only the channels stay as they are declared."""
    if not 2 <= len(declared) <= 5:
        return declared
    channels = len(declared) - 1 if _is_channels_last(name, len(declared), users) else 1
    return tuple(size if axis == channels else UNKNOWN for axis, size in enumerate(declared))


def _is_channels_last(name: str, rank: int, users: Mapping[str, list[OnnxNode]]) -> bool:
    while users[name] and (node := users[name][0]).operator in _KEEPING_AXES:
        name = node.proto.output[0]
    return any(
        node.operator == "Transpose" and node.attributes.get("perm", [])[:2] == [0, rank - 1] for node in users[name]
    )
