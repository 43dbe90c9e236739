"""Turns an item of a job into the request that computes it."""

import copy
from collections.abc import Hashable, Mapping
from functools import lru_cache
from typing import Any

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.messages import DIRECTIONS, JOB_TENSORS, OPERANDS, TENSOR_METHODS, encode_error
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.programs.store import StoredProgram
from convserve.server.requests import validation
from convserve.server.requests.operands import OperandSource, Sources
from convserve.server.requests.prepared import PreparedRequest


def spec_of(tensor: pb.JobTensor, name: str = "a tensor") -> TensorSpec:
    return _spec_of(name, tensor.dtype, *tensor.shape)


# A job's items mostly have one shape, and each is asked for it several times.
@lru_cache(maxsize=64)
def _spec_of(name: str, dtype: Any, *shape: int) -> TensorSpec:
    return validation.spec_of(name, pb.JobTensor(dtype=dtype, shape=shape))


def extents(item: pb.JobItem, start: int = 0) -> tuple[dict[str, tuple[int, int]], int]:
    """The offset and size of each of the item's tensors, if the first lies at `start`, and where the last ends."""
    found = {}
    for name in filter(item.HasField, JOB_TENSORS):
        found[name] = start, spec_of(getattr(item, name), name).nbytes
        start += found[name][1]
    return found, start


def signature(item: pb.JobItem) -> Hashable:
    """Equal for items that differ only in their elements, names and notes."""
    return tuple(
        (field.number, value.dtype, *value.shape) if field.message_type else (field.number, *value)
        for field, value in item.ListFields()
        if field.name not in ("name", "note")
    )


def operands(spec: pb.JobSpec, item: pb.JobItem) -> dict[str, pb.JobItem]:
    """For each operand, in the order of a request's chunks, who has it: the item, or the job's shared item."""
    op = "a program" if spec.program else DIRECTIONS.require("direction", spec.direction)
    names = OPERANDS.get(op, ("x",))
    for name in JOB_TENSORS:
        if name not in names and item.HasField(name):
            raise InvalidArgumentError(f"{name} has no meaning for {op}")
    holders = {name: item if item.HasField(name) else spec.shared for name in names}
    return {name: holder for name, holder in holders.items() if holder.HasField(name)}


def prepare_item(
    spec: pb.JobSpec, item: pb.JobItem, shared_ids: Mapping[str, str], program: StoredProgram | None
) -> tuple[PreparedRequest, Sources]:
    """`shared_ids` are the ids of the job's shared tensors that are resident."""
    if program:
        if operands(spec, item).get("x") is not item:
            raise InvalidArgumentError("x is missing")
        sources = {validation.program_input(0): OperandSource(chunked=True)}
        return validation.prepare_program(program, (spec_of(item.x, "x"),), sources, streaming=True), sources
    op, fields = DIRECTIONS.require("direction", spec.direction), dict[str, Any]()
    for name, holder in operands(spec, item).items():
        tensor = getattr(holder, name)
        is_resident = holder is not item and name in shared_ids
        fields[name] = {"id": shared_ids[name]} if is_resident else _chunked(tensor)
    if shape := {"dgrad": "x_shape", "wgrad": "w_shape"}.get(op):
        fields[shape] = getattr(item, shape) or getattr(spec.shared, shape)
        if not fields[shape]:
            raise InvalidArgumentError(f"{shape} is missing")
    convolution = spec.convolution
    if is_widened(spec, item):
        convolution = copy.deepcopy(convolution)
        convolution.out_dtype = pb.DTYPE_FLOAT32
    request = getattr(pb, f"{TENSOR_METHODS[op]}Request")(**fields, convolution=convolution, policy=spec.policy)
    return validation.prepare(op, request, streaming=True)


def is_widened(spec: pb.JobSpec, item: pb.JobItem) -> bool:
    """Whether the result is float32 for 16-bit operands, since a part of a sum may be far larger than the whole."""
    dtype = (item if item.HasField("dy") else spec.shared).dy.dtype
    return spec.sum and dtype in (pb.DTYPE_FLOAT16, pb.DTYPE_BFLOAT16) and spec.convolution.out_dtype in (0, dtype)


def prepare_put(tensor: pb.JobTensor) -> tuple[PreparedRequest, Sources]:
    return validation.prepare("put", pb.PutRequest(tensor=_chunked(tensor)), streaming=True)


def failure(number: int, item: pb.JobItem, error: ConvError) -> pb.JobResult:
    return pb.JobResult(item=number, name=item.name, error=encode_error(error))


def describe_failure(result: pb.JobResult) -> str:
    return f"{result.name or f'item {result.item}'}: {result.error.message}"


def running_sum(result: TensorSpec) -> TensorSpec:
    return TensorSpec(DType.COMPLEX128 if result.dtype.is_complex else DType.FLOAT64, result.shape)


def _chunked(tensor: pb.JobTensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "shape": tensor.shape, "chunked": True}
