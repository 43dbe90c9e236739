"""Converts core values to protobuf messages and back."""

from enum import StrEnum
from functools import lru_cache
from typing import Any, Generic, TypeVar

import grpc

from convserve.core.boundaries import Boundary
from convserve.core.dtypes import DType
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.graph import Operator
from convserve.core.options import (
    Activation,
    ConvSettings,
    Layout,
    PaddingMode,
    Policy,
    Precision,
    Tuning,
    flat_padding,
)
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb

SERVICE = "convserve.v1.ConvService"
JOB_SERVICE = "convserve.v1.JobService"
PROGRAM_SERVICE = "convserve.v1.ProgramService"
INFERENCE_SERVICE = "inference.GRPCInferenceService"
REASON_KEY = "convserve-reason"
REQUEST_ID_KEY = "x-request-id"
MAX_MESSAGE_BYTES = 256 * 2**20
LANE_SOCKET_PREFIX = "convserve-lanes-"

# The calls that carry tensors: their field in `Request`, and their unary method.
TENSOR_METHODS = {
    "forward": "Forward",
    "dgrad": "Dgrad",
    "wgrad": "Wgrad",
    "backward": "Backward",
    "conv_transpose": "ConvTranspose",
    "softmax": "Softmax",
    "put": "Put",
    "fetch": "Fetch",
}
# Each call's tensors, in the order of their chunks. The data comes last, so work can begin on its first samples.
OPERANDS = {
    "forward": ("bias", "w", "x"),
    "dgrad": ("bias", "w", "dy"),
    "wgrad": ("x", "dy"),
    "backward": ("w", "x", "dy"),
    "conv_transpose": ("bias", "w", "x"),
    "softmax": ("x",),
    "put": ("tensor",),
    "fetch": ("tensor",),
}
GRADIENTS = ("dx", "dw", "db")
# A JobItem's tensors, in the order of their chunks.
JOB_TENSORS = ("x", "w", "dy", "bias")

_Member = TypeVar("_Member", bound=StrEnum)


class _EnumCodec(Generic[_Member]):
    """Pairs the members of a core enum with the protobuf values of the same names. Zero is None."""

    def __init__(self, kind: type[_Member], prefix: str) -> None:
        self._numbers = {member: getattr(pb, f"{prefix}_{member.name}") for member in kind}
        self._members = {number: member for member, number in self._numbers.items()}

    def encode(self, member: _Member | None) -> Any:
        return 0 if member is None else self._numbers[member]

    def decode(self, name: str, number: int) -> _Member | None:
        return None if number == 0 else self.require(name, number)

    def require(self, name: str, number: int) -> _Member:
        if number not in self._members:
            known = ", ".join(f"{value} ({member})" for member, value in self._numbers.items())
            raise InvalidArgumentError(f"{name} is {number or 'not set'}; use one of {known}")
        return self._members[number]


DTYPES = _EnumCodec(DType, "DTYPE")
DIRECTIONS = _EnumCodec(Direction, "DIRECTION")
OPERATORS = _EnumCodec(Operator, "OPERATOR")
_LAYOUTS = _EnumCodec(Layout, "LAYOUT")
PADDING_MODES = _EnumCodec(PaddingMode, "PADDING_MODE")
_BOUNDARIES = {getattr(pb, f"PADDING_MODE_{each.name}"): each for each in Boundary if each is not Boundary.ZEROS}
_ACTIVATIONS = _EnumCodec(Activation, "ACTIVATION")
_PRECISIONS = _EnumCodec(Precision, "PRECISION")
_TUNINGS = _EnumCodec(Tuning, "TUNING")


@lru_cache(maxsize=256)
def encode_settings(settings: ConvSettings) -> pb.Convolution:
    """Returns a cached, shared message: copy it, as protobuf's constructors do, and never change it."""
    message = pb.Convolution(
        stride=settings.stride,
        dilation=settings.dilation,
        groups=settings.groups,
        layout=_LAYOUTS.encode(settings.layout),
        filter_layout=_LAYOUTS.encode(settings.filter_layout),
        flip=settings.flip,
        activation=_ACTIVATIONS.encode(settings.activation),
        out_dtype=DTYPES.encode(settings.out_dtype),
    )
    padding = flat_padding(settings)
    if isinstance(padding, PaddingMode):
        message.padding_mode = PADDING_MODES.encode(padding)
    else:
        message.padding.extend(padding)
    if settings.padding_mode is not Boundary.ZEROS:
        # An earlier server refuses this value. It would ignore a field of its own, and pad with zeros.
        message.padding_rule = message.padding_mode
        message.padding_mode = getattr(pb, f"PADDING_MODE_{settings.padding_mode.name}")
    return message


def decode_settings(message: pb.Convolution) -> ConvSettings:
    boundary = _BOUNDARIES.get(message.padding_mode)
    if message.padding_rule and not boundary:
        raise InvalidArgumentError("padding_rule is set, but padding_mode names no boundary; put the rule there")
    rule_field = "padding_rule" if boundary else "padding_mode"
    mode = PADDING_MODES.decode(rule_field, getattr(message, rule_field))
    if mode and message.padding:
        raise InvalidArgumentError(f"padding and {rule_field} are both set; give one of them")
    return ConvSettings(
        stride=tuple(message.stride) or (1,),
        padding=mode or tuple(message.padding) or (0,),
        dilation=tuple(message.dilation) or (1,),
        groups=message.groups if message.HasField("groups") else 1,
        layout=_LAYOUTS.decode("layout", message.layout) or Layout.CHANNELS_FIRST,
        filter_layout=_LAYOUTS.decode("filter_layout", message.filter_layout),
        flip=message.flip,
        activation=_ACTIVATIONS.decode("activation", message.activation),
        out_dtype=DTYPES.decode("out_dtype", message.out_dtype),
        padding_mode=boundary or Boundary.ZEROS,
    )


def encode_error(error: ConvError) -> pb.Error:
    return pb.Error(code=grpc.StatusCode[error.code].value[0], reason=error.reason, message=str(error))


def encode_policy(policy: Policy) -> pb.Policy:
    return pb.Policy(
        precision=_PRECISIONS.encode(policy.precision),
        deterministic=policy.deterministic,
        algorithm_id=policy.algo,
        tuning=_TUNINGS.encode(policy.tuning),
        workspace_limit=policy.workspace_limit,
    )


def decode_policy(message: pb.Policy) -> Policy:
    return Policy(
        precision=_PRECISIONS.decode("precision", message.precision) or Precision.FULL,
        deterministic=message.deterministic,
        algo=message.algorithm_id or None,
        tuning=_TUNINGS.decode("tuning", message.tuning) or Tuning.WAIT,
        workspace_limit=message.workspace_limit if message.HasField("workspace_limit") else None,
    )
