"""Validates a request message, stages its tensors, and makes its task and its reply."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convserve.core import geometry
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.errors import InvalidArgumentError, TooLargeError
from convserve.core.geometry import Operation
from convserve.core.messages import DTYPES, GRADIENTS, MAX_MESSAGE_BYTES, decode_policy, decode_settings
from convserve.core.options import Policy
from convserve.core.units import format_bytes
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.staging import HostBuffer, Staging
from convserve.server.tasks import Compute, Place, Result, Step, Transfer
from convserve.server.tensors import ResidentTensors

# Leaves room in a reply for what is not a tensor's elements.
_MAX_INLINE_BYTES = MAX_MESSAGE_BYTES - 2**16
_NO_POLICY = Policy()


@dataclass(eq=False)
class _Operand:
    name: str
    spec: TensorSpec
    # None is a tensor of ones that the server makes itself.
    message: pb.Tensor | None
    data: bytes = b""


@dataclass(frozen=True)
class _Wanted:
    """One result: its field in a BackwardReply, if any, and how it comes about. No operation is a transfer."""

    spec: TensorSpec
    operands: Sequence[_Operand]
    operation: Operation | None = None
    policy: Policy = _NO_POLICY
    field: str = ""


class Intake:
    """One call that carries tensors. Once it is made, the caller must release `buffers`."""

    def __init__(self, kind: str, request: Any, streaming: bool, staging: Staging, tensors: ResidentTensors) -> None:
        self._tensors = tensors
        self._streaming = streaming
        self._operands: list[_Operand] = []
        self._keep, self._as_values = _delivery(kind, request)
        self._wanted = self._read(kind, request)
        self._check_room()
        used = [operand for wanted in self._wanted for operand in wanted.operands]
        for operand in used:
            _require_elements(operand)
        staged = [each for each in self._operands if _is_chunked(each) or (each in used and not _id(each))]
        results = [] if self._keep else [wanted.spec for wanted in self._wanted]
        self.buffers = staging.acquire([spec.nbytes for spec in (*(each.spec for each in staged), *results)])

        places = dict(zip(staged, self.buffers, strict=False))
        for operand, buffer in places.items():
            _fill(buffer, operand)
        # What the chunks that follow must fill, in order.
        self.incoming = [buffer.view for operand, buffer in places.items() if _is_chunked(operand)]
        self._outputs: Sequence[HostBuffer | None] = self.buffers[len(staged) :] or [None] * len(self._wanted)
        self.task = self._task(places)

    def reply(self, results: Sequence[Result]) -> tuple[pb.TensorReply | pb.BackwardReply, list[memoryview]]:
        """The reply, and the bytes that must follow it in chunks."""
        backward, outgoing = pb.BackwardReply(), []
        for wanted, output, result in zip(self._wanted, self._outputs, results, strict=True):
            reply = getattr(backward, wanted.field) if wanted.field else pb.TensorReply()
            reply.stats.CopyFrom(_stats(result))
            tensor = reply.result
            tensor.dtype = DTYPES.encode(wanted.spec.dtype)
            tensor.shape.extend(wanted.spec.shape)
            if output is None:
                tensor.id, tensor.lease_seconds = result.tensor_id, self._tensors.lease_seconds
            elif self._as_values:
                tensor.values.extend(_numbers(output, wanted.spec).astype(np.float64).tolist())
            elif self._streaming:
                tensor.chunked = True
                outgoing.append(output.view)
            else:
                tensor.data = bytes(output.view)
        return (backward if wanted.field else reply), outgoing

    def _read(self, kind: str, request: Any) -> list[_Wanted]:
        if kind in ("put", "fetch"):
            tensor = self._operand("tensor", request if kind == "put" else pb.PutRequest(tensor={"id": request.id}))
            if bool(_id(tensor)) == (kind == "put"):
                raise InvalidArgumentError("Put takes a tensor's elements, and Fetch the id of a resident tensor")
            return [_Wanted(tensor.spec, [tensor])]
        policy = decode_policy(request.policy)
        if kind == "backward":
            return self._read_backward(request, policy)
        if kind == "softmax":
            x = self._operand("x", request)
            operation = geometry.softmax(x.spec, request.axis if request.HasField("axis") else -1, request.log)
            return [_Wanted(operation.result, [x], operation, policy)]

        settings = decode_settings(request.convolution)
        first = self._operand("dy" if kind in ("dgrad", "wgrad") else "x", request)
        second = self._operand("x" if kind == "wgrad" else "w", request)
        bias = self._operand("bias", request) if kind != "wgrad" and request.HasField("bias") else None
        specs = (first.spec, second.spec, bias.spec if bias else None)
        if kind == "forward":
            operation = geometry.forward(*specs, settings)
        elif kind == "dgrad":
            operation = geometry.dgrad(*specs, tuple(request.x_shape), settings)
        elif kind == "wgrad":
            operation = geometry.wgrad(first.spec, second.spec, tuple(request.w_shape), settings)
        else:
            operation = geometry.conv_transpose(*specs, tuple(request.output_padding) or (0,), settings)
        return [_Wanted(operation.result, tuple(self._operands), operation, policy)]

    def _read_backward(self, request: pb.BackwardRequest, policy: Policy) -> list[_Wanted]:
        if policy.algo:
            raise InvalidArgumentError("policy.algorithm_id is set; Backward takes its pins in dx, dw and db")
        dy, x, w = (self._operand(name, request) for name in ("dy", "x", "w"))
        operations = geometry.backward(dy.spec, x.spec, w.spec, decode_settings(request.convolution))
        ones = _Operand("ones", operations[-1].problem.inputs[1], None)
        self._operands.append(ones)
        wanted = [
            _Wanted(operation.result, (dy, other), operation, replace(policy, algo=pin or None), field)
            for field, operation, other in zip(GRADIENTS, operations, (w, x, ones), strict=True)
            for pin in [getattr(request, field).algorithm_id]
            if request.HasField(field)
        ]
        if not wanted:
            raise InvalidArgumentError("no gradient is asked for; set at least one of dx, dw and db")
        return wanted

    def _operand(self, name: str, request: Any) -> _Operand:
        if not request.HasField(name):
            raise InvalidArgumentError(f"{name} is missing")
        message: pb.Tensor = getattr(request, name)
        # Each read of a bytes field copies it.
        data, shape = message.data, tuple(message.shape)
        if sum(map(bool, (data, message.values, message.id, message.chunked))) > 1:
            raise InvalidArgumentError(f"{name} sets more than one of data, values, id and chunked")
        if message.chunked and not self._streaming:
            raise InvalidArgumentError(f"{name} is chunked, which only Exchange allows")
        if message.id:
            spec = self._tensors.use(message.id).spec
            if shape not in ((), spec.shape) or DTYPES.decode(f"{name}.dtype", message.dtype) not in (
                None,
                spec.dtype,
            ):
                raise InvalidArgumentError(
                    f"{name} gives another dtype or shape than its resident tensor's: {spec.dtype}, {spec.shape}"
                )
        else:
            geometry.check_shape(name, shape)
            spec = TensorSpec(DTYPES.require(f"{name}.dtype", message.dtype), shape)
        self._operands.append(_Operand(name, spec, message, data))
        return self._operands[-1]

    def _check_room(self) -> None:
        specs = [wanted.spec for wanted in self._wanted]
        if self._keep:
            # Checked again when the tensor is made. Here it spares the upload and the tuning.
            if (largest := max(specs, key=lambda spec: spec.nbytes)).nbytes > self._tensors.budget:
                self._tensors.require_room(largest)
        elif self._as_values or not self._streaming:
            inline = sum(
                spec.nbytes * 8 // spec.dtype.real.itemsize if self._as_values else spec.nbytes for spec in specs
            )
            if inline > _MAX_INLINE_BYTES:
                raise TooLargeError(
                    f"the reply would take {format_bytes(inline)}, and one message holds "
                    f"{format_bytes(MAX_MESSAGE_BYTES)}; receive it in chunks, on Exchange"
                )

    def _task(self, places: dict[_Operand, HostBuffer]) -> Compute | Transfer:
        steps = []
        for wanted, output in zip(self._wanted, self._outputs, strict=True):
            inputs: tuple[Place, ...] = tuple(_id(operand) or places[operand] for operand in wanted.operands)
            if wanted.operation is None:
                return Transfer(wanted.spec, inputs[0], output)
            steps.append(Step(wanted.operation, wanted.policy, inputs, output))
        return Compute(tuple(steps))


def _delivery(kind: str, request: Any) -> tuple[bool, bool]:
    """Whether to keep the results, and whether to return them as values."""
    if kind in ("put", "fetch"):
        return kind == "put", kind == "fetch" and request.as_values
    if request.delivery.keep and request.delivery.as_values:
        raise InvalidArgumentError("delivery sets both keep and as_values; give one of them")
    return request.delivery.keep, request.delivery.as_values


def _id(operand: _Operand) -> str:
    return operand.message.id if operand.message is not None else ""


def _is_chunked(operand: _Operand) -> bool:
    return operand.message is not None and operand.message.chunked


def _require_elements(operand: _Operand) -> None:
    message, spec = operand.message, operand.spec
    if message is None or message.id or message.chunked:
        return
    described = f"{spec.dtype} of shape {spec.shape}"
    if not message.values:
        if len(operand.data) != spec.nbytes:
            raise InvalidArgumentError(
                f"{operand.name}.data has {len(operand.data)} bytes, but {described} takes {spec.nbytes}"
            )
        return
    count = spec.nbytes // spec.dtype.real.itemsize
    if len(message.values) != count:
        raise InvalidArgumentError(
            f"{operand.name}.values has {len(message.values)} numbers, but {described} takes {count}"
        )
    if spec.dtype.is_integer:
        values, bounds = np.array(message.values), np.iinfo(spec.dtype.numpy)
        if not np.array_equal(values, values.round().clip(bounds.min, bounds.max)):
            raise InvalidArgumentError(f"{operand.name}.values must be integers from {bounds.min} to {bounds.max}")


def _fill(buffer: HostBuffer, operand: _Operand) -> None:
    if operand.message is None:
        np.frombuffer(buffer.view, operand.spec.dtype.numpy).fill(1)
    elif operand.message.values:
        with np.errstate(over="ignore"):
            _numbers(buffer, operand.spec)[:] = np.array(operand.message.values)
    elif not operand.message.chunked:
        buffer.view[:] = operand.data


def _numbers(buffer: HostBuffer, spec: TensorSpec) -> Array:
    return np.frombuffer(buffer.view, spec.dtype.real.numpy)


def _stats(result: Result) -> pb.Stats:
    return pb.Stats(**{field.name: getattr(result, field.name) for field in pb.Stats.DESCRIPTOR.fields})
