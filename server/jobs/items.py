"""An item of a job as the request that computes it."""

import copy
from collections.abc import Mapping
from typing import Any, cast

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.messages import DIRECTIONS, JOB_TENSORS, OPERANDS, encode_error
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.programs.store import StoredProgram
from convserve.server.requests import validation
from convserve.server.requests.operands import Source
from convserve.server.requests.prepared import Layout, envelope_of


def spec_of(tensor: pb.JobTensor, name: str = "a tensor") -> TensorSpec:
    return validation.spec_of(name, tensor)


def extents(item: pb.JobItem, start: int = 0) -> tuple[dict[str, tuple[int, int]], int]:
    """The offset and size of each of its tensors, if the first lies at `start`, and where the last ends."""
    found = {}
    for name in filter(item.HasField, JOB_TENSORS):
        found[name] = start, spec_of(getattr(item, name), name).nbytes
        start += found[name][1]
    return found, start


def operands(spec: pb.JobSpec, item: pb.JobItem) -> dict[str, pb.JobItem]:
    """Who has each, the item or the job, in the order of a request's chunks."""
    kind = "a program" if spec.program else DIRECTIONS.require("direction", spec.direction)
    names = OPERANDS.get(kind, ("x",))
    for name in JOB_TENSORS:
        if name not in names and item.HasField(name):
            raise InvalidArgumentError(f"{name} has no meaning for {kind}")
    holders = {name: item if item.HasField(name) else spec.shared for name in names}
    return {name: holder for name, holder in holders.items() if holder.HasField(name)}


def layout_for(
    spec: pb.JobSpec, item: pb.JobItem, shared_ids: Mapping[str, str], program: StoredProgram | None
) -> Layout:
    """`shared_ids` are those of the job's own tensors that are resident."""
    if program:
        if operands(spec, item).get("x") is not item:
            raise InvalidArgumentError("x is missing")
        form = validation.program_form(program, (spec_of(item.x, "x"),), keep=False, as_values=False)
        return Layout(form, dict.fromkeys(form.used, Source(chunked=True)), streaming=True)
    kind, fields = DIRECTIONS.require("direction", spec.direction), dict[str, Any]()
    for name, holder in operands(spec, item).items():
        tensor = getattr(holder, name)
        is_resident = holder is not item and name in shared_ids
        fields[name] = {"id": shared_ids[name]} if is_resident else _chunked(tensor)
    if shape := {"dgrad": "x_shape", "wgrad": "w_shape"}.get(kind):
        fields[shape] = getattr(item, shape) or getattr(spec.shared, shape)
        if not fields[shape]:
            raise InvalidArgumentError(f"{shape} is missing")
    convolution = spec.convolution
    if is_widened(spec, item):
        convolution = copy.deepcopy(convolution)
        convolution.out_dtype = pb.DTYPE_FLOAT32
    return _layout(kind, {**fields, "convolution": convolution, "policy": spec.policy})


def is_widened(spec: pb.JobSpec, item: pb.JobItem) -> bool:
    """A part of a sum may be far larger than the whole, so it is not rounded to 16 bits."""
    dtype = (item if item.HasField("dy") else spec.shared).dy.dtype
    return spec.sum and dtype in (pb.DTYPE_FLOAT16, pb.DTYPE_BFLOAT16) and spec.convolution.out_dtype in (0, dtype)


def layout_for_put(tensor: pb.JobTensor) -> Layout:
    return _layout("put", {"tensor": _chunked(tensor)})


def failure(number: int, item: pb.JobItem, error: ConvError) -> pb.JobResult:
    return pb.JobResult(item=number, name=item.name, error=encode_error(error))


def describe_failure(result: pb.JobResult) -> str:
    return f"{result.name or f'item {result.item}'}: {result.error.message}"


def running_sum(result: TensorSpec) -> TensorSpec:
    return TensorSpec(DType.COMPLEX128 if result.dtype.is_complex else DType.FLOAT64, result.shape)


def _chunked(tensor: pb.JobTensor) -> dict[str, Any]:
    return {"dtype": tensor.dtype, "shape": tensor.shape, "chunked": True}


def _layout(kind: str, fields: Any) -> Layout:
    layout = envelope_of(pb.Request(**{kind: fields}).SerializeToString()).layout
    if isinstance(layout, Exception):
        raise layout
    return cast(Layout, layout)
