"""Turns a method's arguments into a request and its payload. Nothing here does any I/O."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convserve.client.arrays import as_array, bytes_of, check_out, chunks_of, landing_for
from convserve.client.keywords import parse_timeout
from convserve.client.resident import RemoteTensor, require_remote
from convserve.client.results import Stats, from_message
from convserve.core import geometry
from convserve.core.dtypes import Array, DType, TensorSpec, parse_dtype
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.messages import DTYPES, GRADIENTS, encode_policy, encode_settings
from convserve.core.options import (
    POLICY_KEYWORDS,
    Settings,
    parse_bool,
    parse_int,
    parse_ints,
    parse_policy,
    parse_settings,
)
from convserve.protos.v1 import convserve_pb2 as pb

Keywords = Mapping[str, Any]

_WRT = ("x", "w", "bias")


class _Operand:
    def __init__(self, name: str, given: Any) -> None:
        self.name = name
        # Holding a RemoteTensor keeps it resident until the call ends.
        self.source: RemoteTensor | Array
        if isinstance(given, RemoteTensor):
            self.source, self.spec = given, TensorSpec(parse_dtype(name, given.dtype), given.shape)
        else:
            self.source, self.spec = as_array(name, given)


@dataclass
class _Result:
    op: str
    spec: TensorSpec
    out: Array | None
    # The array that holds it, or is about to.
    landing: Array | None = None
    reply: Any = None

    def deliver(self, relayed: Array | None) -> None:
        """From shared memory. None means that the server wrote to `out` itself."""
        self.landing = np.empty(self.spec.shape, self.spec.dtype.numpy) if self.out is None else self.out
        if relayed is not None:
            np.copyto(self.landing, relayed)


class Call:
    """One call that carries tensors: what to send, and what to make of the reply."""

    def __init__(
        self,
        kind: str,
        request: pb.Request,
        operands: Sequence[_Operand],
        results: Sequence[_Result],
        keywords: Keywords,
    ) -> None:
        self.kind = kind
        self.request = request
        self.timeout = parse_timeout(keywords.get("timeout"))
        self._operands = operands
        self._results = results
        self._keep = parse_bool("keep", keywords.get("keep") or False)
        self._on_stats = keywords.get("on_stats")
        if not (self._on_stats is None or callable(self._on_stats)):
            raise InvalidArgumentError(f"on_stats is {self._on_stats!r}; give a function that takes a Stats")
        outs = [result for result in results if result.out is not None]
        for result in outs:
            if self._keep:
                raise InvalidArgumentError("out and keep are both given; a kept result stays on the server")
            check_out("out", result.out, result.spec)
        # The results that come back, and the arrays that go out, in the order of their chunks.
        self.downloads = () if self._keep else results
        self.arrays: list[Array] = []
        self.array_specs: list[TensorSpec] = []
        arguments = getattr(request, kind)
        for operand in reversed(operands):
            tensor = getattr(arguments, operand.name)
            if isinstance(operand.source, RemoteTensor):
                tensor.id = operand.source.id
            else:
                _describe(tensor, operand.spec)
                tensor.chunked = True
                self.arrays.append(operand.source)
                self.array_specs.append(operand.spec)
        if self._keep and kind != "put":
            arguments.delivery.keep = True
        self.overwrites_operand = any(np.may_share_memory(each.out, array) for each in outs for array in self.arrays)
        request.early_chunks = not self.overwrites_operand
        request.omit_times = self._on_stats is None

    @property
    def upload_bytes(self) -> int:
        return sum([array.nbytes for array in self.arrays])

    def head(self, deadline: float | None) -> bytes:
        if deadline is not None:
            self.request.timeout_seconds = max(deadline - time.monotonic(), 1e-9)
        return self.request.SerializeToString()

    def chunks(self) -> Iterator[memoryview]:
        return (chunk for array in self.arrays for chunk in chunks_of(array))

    def landings(self) -> list[memoryview]:
        """The buffers that chunks must fill."""
        buffers = []
        for result in self.downloads:
            result.landing = landing_for(result.out, result.spec)
            buffers.append(bytes_of(result.landing))
        return buffers

    def receive(self, reply: pb.Reply) -> None:
        for result in self._results:
            result.reply = getattr(reply.backward, result.op) if self.kind == "backward" else reply.tensor
            tensor = result.reply.result
            if (tensor.dtype, tuple(tensor.shape)) != (DTYPES.encode(result.spec.dtype), result.spec.shape):
                raise ConvError(f"the server's result is not {result.spec.dtype} of shape {result.spec.shape}")

    def finish(self, adopt: Callable[[pb.Tensor, TensorSpec], RemoteTensor]) -> dict[str, Any]:
        """Each result, by its `Stats.op`."""
        values: dict[str, Any] = {}
        for result in self._results:
            if self._keep:
                values[result.op] = adopt(result.reply.result, result.spec)
            elif result.out is None:
                values[result.op] = result.landing
            else:
                if result.landing is not None and not np.may_share_memory(result.landing, result.out):
                    result.out[...] = result.landing
                values[result.op] = result.out
        if self._on_stats:
            for result in self._results:
                self._on_stats(from_message(Stats, result.reply.stats, op=result.op))
        return values


def forward(x: Any, w: Any, bias: Any, keywords: Keywords) -> Call:
    (operands, specs), settings = _with_bias("x", x, w, bias), parse_settings(keywords)
    operation = geometry.forward(*specs, settings)
    if specs[2] and specs[2].dtype is DType.INT32:
        _check_headroom(operands[2].source, operation.problem)
    return _convolution("forward", pb.Request(), operands, operation, settings, keywords)


def dgrad(dy: Any, w: Any, x_shape: Any, bias: Any, keywords: Keywords) -> Call:
    operands, specs = _with_bias("dy", dy, w, bias)
    shape, settings = parse_ints("x_shape", x_shape), parse_settings(keywords)
    operation = geometry.dgrad(*specs, shape, settings)
    return _convolution("dgrad", pb.Request(dgrad={"x_shape": shape}), operands, operation, settings, keywords)


def wgrad(dy: Any, x: Any, w_shape: Any, keywords: Keywords) -> Call:
    operands = [_Operand("dy", dy), _Operand("x", x)]
    shape, settings = parse_ints("w_shape", w_shape), parse_settings(keywords)
    operation = geometry.wgrad(operands[0].spec, operands[1].spec, shape, settings)
    return _convolution("wgrad", pb.Request(wgrad={"w_shape": shape}), operands, operation, settings, keywords)


def conv_transpose(x: Any, w: Any, bias: Any, output_padding: Any, keywords: Keywords) -> Call:
    operands, specs = _with_bias("x", x, w, bias)
    extra, settings = parse_ints("output_padding", output_padding), parse_settings(keywords)
    operation = geometry.conv_transpose(*specs, extra, settings)
    request = pb.Request(conv_transpose={"output_padding": extra})
    return _convolution("conv_transpose", request, operands, operation, settings, keywords)


def backward(dy: Any, x: Any, w: Any, wrt: Any, keywords: Keywords) -> Call:
    wanted = [wrt] if isinstance(wrt, str) else list(wrt) if isinstance(wrt, Sequence | set | frozenset) else []
    if not wanted or not all(name in _WRT for name in wanted):
        raise InvalidArgumentError(f"wrt is {wrt!r}; name one or more of 'x', 'w' and 'bias'")
    pins, outs = _per_gradient("algo", keywords, wanted), _per_gradient("out", keywords, wanted)
    settings = parse_settings(keywords)
    operands = _Operand("dy", dy), _Operand("x", x), _Operand("w", w)
    operations = geometry.backward(operands[0].spec, operands[1].spec, operands[2].spec, settings)
    request = pb.BackwardRequest(
        convolution=encode_settings(settings), policy=encode_policy(parse_policy({**keywords, "algo": None}))
    )
    results = []
    for name, field, operation in zip(_WRT, GRADIENTS, operations, strict=True):
        if name in wanted:
            getattr(request, field).algorithm_id = parse_policy({"algo": pins.get(name)}).algo or ""
            results.append(_Result(field, operation.result, outs.get(name)))
    # An operand that no wanted gradient needs travels as its shape alone.
    for operand in operands:
        _describe(getattr(request, operand.name), operand.spec)
    needed = (True, "w" in wanted, "x" in wanted)
    return Call(
        "backward",
        pb.Request(backward=request),
        [each for each, sent in zip(operands, needed, strict=True) if sent],
        results,
        keywords,
    )


def softmax(x: Any, axis: Any, log: bool, keywords: Keywords) -> Call:
    operand = _Operand("x", x)
    request = pb.SoftmaxRequest(axis=parse_int("axis", axis), log=log, policy=encode_policy(parse_policy(keywords)))
    result = _Result("softmax", geometry.softmax(operand.spec, request.axis, log).result, keywords.get("out"))
    return Call("softmax", pb.Request(softmax=request), [operand], [result], keywords)


def put(tensor: Any, timeout: Any) -> Call:
    if isinstance(tensor, RemoteTensor):
        raise InvalidArgumentError("tensor is a RemoteTensor, which is on a server already; give an array")
    operand = _Operand("tensor", tensor)
    return Call(
        "put",
        pb.Request(),
        [operand],
        [_Result("put", operand.spec, None)],
        {"keep": True, "timeout": timeout},
    )


def fetch(tensor: RemoteTensor, out: Any, timeout: Any) -> Call:
    require_remote(tensor)
    result = _Result("fetch", _Operand("tensor", tensor).spec, out)
    return Call("fetch", pb.Request(fetch={"id": tensor.id}), [], [result], {"timeout": timeout})


def _check_headroom(bias: RemoteTensor | Array, problem: Any) -> None:
    room = 2**31 - 1 - problem.reduction_length * 2**14
    if not isinstance(bias, RemoteTensor) and (largest := max(int(bias.max()), -int(bias.min()))) > room:
        raise InvalidArgumentError(
            f"bias reaches {largest}, which can overflow int32; with this filter, stay within {room}"
        )


def _with_bias(
    name: str, data: Any, w: Any, bias: Any
) -> tuple[list[_Operand], tuple[TensorSpec, TensorSpec, TensorSpec | None]]:
    operands = [_Operand(name, data), _Operand("w", w), *([] if bias is None else [_Operand("bias", bias)])]
    return operands, (operands[0].spec, operands[1].spec, None if bias is None else operands[2].spec)


def _convolution(
    kind: str,
    request: pb.Request,
    operands: list[_Operand],
    operation: geometry.Operation,
    settings: Settings,
    keywords: Keywords,
) -> Call:
    arguments = getattr(request, kind)
    arguments.convolution.CopyFrom(encode_settings(settings))
    if not POLICY_KEYWORDS.isdisjoint(keywords):
        arguments.policy.CopyFrom(encode_policy(parse_policy(keywords)))
    return Call(kind, request, operands, [_Result(kind, operation.result, keywords.get("out"))], keywords)


def _per_gradient(name: str, keywords: Keywords, wanted: list[str]) -> Mapping[str, Any]:
    given = keywords.get(name)
    if isinstance(given, list | tuple) and len(given) == len(_WRT):
        given = {key: value for key, value in zip(_WRT, given, strict=True) if value is not None}
    if given is None or (isinstance(given, Mapping) and all(key in wanted for key in given)):
        return given or {}
    raise InvalidArgumentError(
        f"backward() takes {name} per gradient: a mapping with keys among {wanted}, or three values for x, w and bias"
    )


def _describe(tensor: pb.Tensor, spec: TensorSpec) -> None:
    tensor.dtype = DTYPES.encode(spec.dtype)
    if not tensor.shape:
        tensor.shape.extend(spec.shape)
