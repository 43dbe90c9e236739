"""Builds the protobuf reply to a request that has run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from convserve.core.messages import DTYPES
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.requests.operands import numbers_in
from convserve.server.requests.prepared import PreparedRequest
from convserve.server.tasks import Result

# The embedded runtime builds replies too, and starts sooner without the front end's modules.
if TYPE_CHECKING:
    from convserve.server.requests.request import TensorRequest

_STATS = [field.name for field in pb.Stats.DESCRIPTOR.fields if field.name in Result._fields]


class Origin(NamedTuple):
    request_id: str
    device: int
    lease_seconds: float


def build_reply(request: "TensorRequest", results: Sequence[Any], with_stats: bool = True) -> pb.Reply:
    """`results` are what `TensorRequest.run` returned."""
    origin = Origin(request.info.request_id, request.worker.info.device, request.app.config.lease_seconds)
    return reply_to(request.prepared, results, origin, with_stats, request.outgoing)


def reply_to(
    prepared: PreparedRequest,
    results: Sequence[Any],
    origin: Origin,
    with_stats: bool,
    outgoing: Sequence[memoryview] = (),
) -> pb.Reply:
    (request_id, device, lease_seconds), whole = origin, pb.Reply()
    for position, ((field, spec), fields) in enumerate(zip(prepared.results.items(), results, strict=True)):
        if prepared.is_program:
            reply = whole.program.outputs.add()
        else:
            reply = getattr(whole.backward, field) if field else whole.tensor
        result = Result(*fields)
        # A program's statistics come with its first output.
        if with_stats and not (prepared.is_program and position):
            stats = {name: getattr(result, name) for name in _STATS}
            reply.stats.CopyFrom(pb.Stats(**stats, request_id=request_id, device=device))
        tensor = reply.result
        tensor.dtype = DTYPES.encode(spec.dtype)
        tensor.shape.extend(spec.shape)
        if result.tensor_id:
            tensor.id = result.tensor_id
            tensor.lease_seconds = lease_seconds
            tensor.device = device
        elif prepared.options.as_values:
            tensor.values.extend(numbers_in(outgoing[position], spec).astype(np.float64).tolist())
        elif prepared.options.streaming:
            tensor.chunked = True
        else:
            tensor.data = bytes(outgoing[position])
    return whole


def serialised_reply(request: "TensorRequest", results: Sequence[Any], with_stats: bool) -> bytes:
    """For a request on a stream, whose results follow the reply."""
    prepared = request.prepared
    if with_stats or prepared.options.keep or prepared.options.as_values:
        return build_reply(request, results, with_stats).SerializeToString()
    if prepared.constant_reply is None:
        prepared.constant_reply = build_reply(request, results, with_stats).SerializeToString()
    return prepared.constant_reply
