"""The client."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import numpy as np

from convserve.client.calls import Call
from convserve.client.connection import Connection
from convserve.client.keywords import (
    CallKeywords,
    ConvolutionKeywords,
    GeometryKeywords,
    GradientKeywords,
    Ints,
    TuneKeywords,
    parse_timeout,
    refuse_unknown,
)
from convserve.client.resident import Leases, RemoteTensor, require_remote
from convserve.client.results import Candidate, Info, from_message
from convserve.core import geometry
from convserve.core.dtypes import Array, DType, Shape, TensorSpec, parse_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.messages import (
    DIRECTIONS,
    DTYPES,
    GRADIENTS,
    encode_policy,
    encode_settings,
)
from convserve.core.options import Layout, parse_bool, parse_choice, parse_ints, parse_policy, parse_settings
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:50051"


class Client:
    """Made by `connect` or `local`. Threads may share it, and it keeps working after a fork.

    An operand is any array in host memory, or a `RemoteTensor`. A result is a NumPy array, or with
    `keep=True` a `RemoteTensor`.
    """

    def __init__(
        self, address: str, timeout: float | None, shared_memory: bool, on_close: Callable[[], object] = lambda: None
    ) -> None:
        self._timeout = timeout
        self._shared_memory = shared_memory
        self._on_close = on_close
        self._connection = Connection(address, shared_memory)
        self._leases = Leases(self._connection)

    @property
    def address(self) -> str:
        return self._connection.address

    def forward(self, x: Any, w: Any, bias: Any = None, **keywords: Unpack[ConvolutionKeywords]) -> Any:
        """activation(conv(x, w) + bias)."""
        refuse_unknown("forward", keywords, ConvolutionKeywords)
        return self._run(Call("forward", {"x": x, "w": w, "bias": bias}, None, keywords))["forward"]

    def dgrad(
        self,
        dy: Any,
        w: Any,
        x_shape: Sequence[int],
        bias: Any = None,
        **keywords: Unpack[ConvolutionKeywords],
    ) -> Any:
        """The gradient of x. The keywords describe the forward convolution."""
        refuse_unknown("dgrad", keywords, ConvolutionKeywords)
        return self._run(Call("dgrad", {"dy": dy, "w": w, "bias": bias}, x_shape, keywords))["dgrad"]

    def wgrad(self, dy: Any, x: Any, w_shape: Sequence[int], **keywords: Unpack[GradientKeywords]) -> Any:
        """The gradient of w. The keywords describe the forward convolution."""
        refuse_unknown("wgrad", keywords, GradientKeywords)
        return self._run(Call("wgrad", {"dy": dy, "x": x}, w_shape, keywords))["wgrad"]

    def backward(
        self,
        dy: Any,
        x: Any,
        w: Any,
        *,
        wrt: Sequence[str] = ("x", "w", "bias"),
        **keywords: Unpack[GradientKeywords],
    ) -> tuple[Any, Any, Any]:
        """(dx, dw, db) in one round trip, with None for each that `wrt` leaves out."""
        refuse_unknown("backward", keywords, GradientKeywords)
        dx, dw, db = map(self._run(Call("backward", {"dy": dy, "x": x, "w": w}, wrt, keywords)).get, GRADIENTS)
        return dx, dw, db

    def conv_transpose(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        output_padding: Ints = 0,
        **keywords: Unpack[ConvolutionKeywords],
    ) -> Any:
        """Transposed convolution. Channels-first, w is C_in,C_out/groups,spatial, as in PyTorch and ONNX."""
        refuse_unknown("conv_transpose", keywords, ConvolutionKeywords)
        call = Call("conv_transpose", {"x": x, "w": w, "bias": bias}, output_padding, keywords)
        return self._run(call)["conv_transpose"]

    def softmax(self, x: Any, axis: int = -1, **keywords: Unpack[CallKeywords]) -> Any:
        refuse_unknown("softmax", keywords, CallKeywords)
        return self._run(Call("softmax", {"x": x}, (axis, False), keywords))["softmax"]

    def log_softmax(self, x: Any, axis: int = -1, **keywords: Unpack[CallKeywords]) -> Any:
        refuse_unknown("log_softmax", keywords, CallKeywords)
        return self._run(Call("softmax", {"x": x}, (axis, True), keywords))["softmax"]

    def put(self, tensor: Any, *, timeout: float | None = None) -> RemoteTensor:
        """Uploads an array once, for any number of later calls."""
        if isinstance(tensor, RemoteTensor):
            raise InvalidArgumentError("tensor is a RemoteTensor, which is on a server already; give an array")
        call = Call("put", {"tensor": tensor}, None, {"keep": True, "timeout": timeout})
        resident: RemoteTensor = self._run(call)["put"]
        return resident

    def fetch(self, tensor: RemoteTensor, *, out: Array | None = None, timeout: float | None = None) -> Array:
        """The same as `tensor.numpy()`."""
        return self._fetch(tensor, out, timeout)

    def free(self, tensor: RemoteTensor) -> None:
        """The same as `tensor.free()`."""
        require_remote(tensor)
        tensor.free()

    def empty(self, shape: Ints, dtype: Any = "float32", *, timeout: float | None = None) -> Array:
        """An array that a server on this host reads and writes with no copy; an ordinary one if that cannot be."""
        spec = TensorSpec(parse_dtype("dtype", dtype), parse_ints("shape", shape))
        geometry.check_shape("the array", spec.shape)
        shared = self._connection.empty(spec, parse_timeout(timeout) or self._timeout)
        return np.empty(spec.shape, spec.dtype.numpy) if shared is None else shared

    def tune(
        self,
        op: str,
        x_shape: Sequence[int],
        w_shape: Sequence[int],
        *,
        dtype: Any = "float32",
        bias: bool = False,
        chosen_only: bool = False,
        **keywords: Unpack[TuneKeywords],
    ) -> list[Candidate]:
        """Tunes "forward", "dgrad" or "wgrad" for the forward convolution's shapes.

        Returns the usable candidates, fastest first, and then the rejected ones. `chosen_only` returns the
        chosen one alone, sooner, since the others need not be checked.
        """
        refuse_unknown("tune", keywords, TuneKeywords)
        direction, element, settings = (
            parse_choice("op", op, Direction),
            parse_dtype("dtype", dtype),
            parse_settings(keywords),
        )
        shapes, bias = (
            (parse_ints("x_shape", x_shape), parse_ints("w_shape", w_shape)),
            parse_bool("bias", bias),
        )
        geometry.describe(direction, element, *shapes, settings, bias)
        request = pb.TuneRequest(
            direction=DIRECTIONS.encode(direction),
            x_shape=shapes[0],
            w_shape=shapes[1],
            convolution=encode_settings(settings),
            policy=encode_policy(parse_policy(keywords)),
            dtype=DTYPES.encode(element),
            bias=bias,
            chosen_only=parse_bool("chosen_only", chosen_only),
        )
        reply = self._connection.unary(
            "Tune", request, pb.TuneReply, parse_timeout(keywords.get("timeout")) or self._timeout
        )
        return [
            from_message(Candidate, each, notes=tuple(each.notes), rejection=each.rejection or None)
            for each in reply.candidates
        ]

    def info(self, *, timeout: float | None = None) -> Info:
        reply = self._connection.unary("Info", pb.InfoRequest(), pb.InfoReply, parse_timeout(timeout) or self._timeout)
        limits = {name: int(limit) if limit.is_integer() else limit for name, limit in sorted(reply.limits.items())}
        return from_message(Info, reply, versions=dict(sorted(reply.versions.items())), limits=limits)

    def close(self) -> None:
        """Frees this client's resident tensors, and stops the server if `local` started it."""
        self._leases.close()
        self._connection.close()
        self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a spawned data loader gets, is another client of the same server."""
        return Client, (self.address, self._timeout, self._shared_memory)

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def _run(self, call: Call) -> dict[str, Any]:
        self._connection.run(call, call.timeout or self._timeout)
        return call.finish(self._adopt)

    def _adopt(self, message: pb.Tensor, spec: TensorSpec) -> RemoteTensor:
        tensor = RemoteTensor(message.id, spec, self._leases, self._fetch)
        self._leases.hold(tensor, message.lease_seconds)
        return tensor

    def _fetch(self, tensor: RemoteTensor, out: Any, timeout: Any) -> Array:
        require_remote(tensor)
        array: Array = self._run(Call("fetch", {"tensor": tensor}, None, {"out": out, "timeout": timeout}))["fetch"]
        return array


def connect(address: str | None = None, *, timeout: float | None = None, shared_memory: bool = True) -> Client:
    """A client of the server at "HOST:PORT" or "unix:PATH": by default CONVSERVE_ADDRESS, else loopback.

    It connects on its first call. `timeout` is for every call that gives none of its own. With a server on
    this host, tensors go through shared memory unless `shared_memory` is False.
    """
    if address is None:
        address = os.environ.get("CONVSERVE_ADDRESS") or DEFAULT_ADDRESS
    if not isinstance(address, str) or ":" not in address or address.startswith(("http://", "https://", "grpc://")):
        raise InvalidArgumentError(f"address is {address!r}; write HOST:PORT, such as {DEFAULT_ADDRESS}, or unix:PATH")
    return Client(address, parse_timeout(timeout), parse_bool("shared_memory", shared_memory))


def output_shape(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    *,
    transposed: bool = False,
    output_padding: Ints = 0,
    **keywords: Unpack[GeometryKeywords],
) -> Shape:
    """The shape that `forward` would return, or `conv_transpose` if `transposed`. Needs no server."""
    refuse_unknown("output_shape", keywords, GeometryKeywords)
    settings, extra = parse_settings(keywords), parse_ints("output_padding", output_padding)
    dtype = DType.INT8 if Layout.NCHW_VECT_C in (settings.layout, settings.filter_layout) else DType.FLOAT32
    x, w = (
        TensorSpec(dtype, parse_ints("x_shape", x_shape)),
        TensorSpec(dtype, parse_ints("w_shape", w_shape)),
    )
    if transposed:
        return geometry.conv_transpose(x, w, None, extra, settings).result.shape
    if any(extra):
        raise InvalidArgumentError(f"output_padding is {output_padding}; it needs transposed=True")
    return geometry.forward(x, w, None, settings).result.shape
