"""Where each operand of a request has its elements: in the message, in chunks, or in a resident tensor."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from convserve.core.dtypes import Array, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.messages import DTYPES, OPERANDS
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.tasks import spec_of_id


class SourceKind(Enum):
    # In the request's own message.
    INLINE = auto()
    # In the frames that follow the request, or in a span of shared memory.
    CHUNKED = auto()
    RESIDENT = auto()


class OperandSource(NamedTuple):
    data: bytes | memoryview = b""
    values: Array | None = None
    tensor_id: str = ""
    chunked: bool = False

    @property
    def kind(self) -> SourceKind:
        if self.chunked:
            return SourceKind.CHUNKED
        return SourceKind.RESIDENT if self.tensor_id else SourceKind.INLINE


# By the operand's name, in the order of their chunks.
Sources = Mapping[str, OperandSource]


def take_sources(op: str, request: Any) -> Sources:
    """Takes the elements and ids out of the request, and leaves each tensor only its dtype and shape."""
    return {name: take_source(name, getattr(request, name)) for name in OPERANDS[op] if request.HasField(name)}


def check_inline(name: str, source: OperandSource, spec: TensorSpec) -> None:
    values = source.values
    if values is None:
        if len(source.data) != spec.nbytes:
            raise InvalidArgumentError(
                f"{name}.data has {len(source.data)} bytes, but {spec.dtype} of shape {spec.shape} takes {spec.nbytes}"
            )
        return
    count = spec.nbytes // spec.dtype.real.itemsize
    if len(values) != count:
        raise InvalidArgumentError(
            f"{name}.values has {len(values)} numbers, but {spec.dtype} of shape {spec.shape} takes {count}"
        )
    if spec.dtype.is_integer:
        bounds = np.iinfo(spec.dtype.numpy)
        if not np.array_equal(values, values.round().clip(bounds.min, bounds.max)):
            raise InvalidArgumentError(f"{name}.values must be integers from {bounds.min} to {bounds.max}")


def write_inline(source: OperandSource, spec: TensorSpec, view: memoryview) -> None:
    if source.values is None:
        view[:] = source.data
    else:
        with np.errstate(over="ignore"):
            numbers_in(view, spec)[:] = source.values


def numbers_in(view: memoryview, spec: TensorSpec) -> Array:
    return np.frombuffer(view, spec.dtype.real.numpy)


def take_source(name: str, message: pb.Tensor) -> OperandSource:
    # Each read of a bytes field copies it.
    data, has_values, tensor_id, chunked = message.data, bool(message.values), message.id, message.chunked
    if bool(data) + has_values + bool(tensor_id) + chunked > 1:
        raise InvalidArgumentError(f"{name} sets more than one of data, values, id and chunked")
    if chunked:
        message.chunked = False
        return OperandSource(chunked=True)
    if tensor_id:
        _describe_resident(name, message, spec_of_id(tensor_id))
        return OperandSource(tensor_id=tensor_id)
    source = OperandSource(data, np.array(message.values) if has_values else None)
    message.ClearField("data")
    message.ClearField("values")
    return source


def _describe_resident(name: str, message: pb.Tensor, spec: TensorSpec) -> None:
    shape = tuple(message.shape)
    if shape not in ((), spec.shape) or DTYPES.decode(f"{name}.dtype", message.dtype) not in (None, spec.dtype):
        raise InvalidArgumentError(
            f"{name} gives another dtype or shape than its resident tensor's: {spec.dtype}, {spec.shape}"
        )
    message.id, message.dtype = "", DTYPES.encode(spec.dtype)
    if not shape:
        message.shape.extend(spec.shape)
