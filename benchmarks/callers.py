"""How a client calls each server: NumPy array in, NumPy array out, with the filter on the server.

Load generators import this, so it must not import PyTorch.
"""

import math
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import grpc
import numpy as np
from google.protobuf.wrappers_pb2 import BytesValue

from convserve.client import Client, Stats, connect
from convserve.core.dtypes import Array

# For the peers, which have only gRPC over TCP, the first two are the same.
TCP, GRPC, SHARED, IN_PLACE = "TCP", "gRPC", "shared memory", "shared arrays"
_LANE_SECONDS = 20
PLAIN_METHOD = "/plain.Conv/Forward"
NO_LIMITS = (("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0))

Call = Callable[[], Array]


class Caller(Protocol):
    def open(self, x: Array, w: Array, transport: str) -> AbstractContextManager[Call]: ...


@dataclass(frozen=True)
class Convserve:
    address: str
    ca_file: Path | None = None

    def connect(self, transport: str) -> Client:
        is_local, has_lanes = transport in (SHARED, IN_PLACE), transport != GRPC
        return connect(self.address, shared_memory=is_local, tcp_lanes=has_lanes, ca_file=self.ca_file)

    @contextmanager
    def open(self, x: Array, w: Array, transport: str) -> Iterator[Call]:
        with self.connect(transport) as client:
            weights, out = client.put(w), None
            if transport == IN_PLACE:
                given, (x, out) = x, (client.empty(x.shape, x.dtype) for _ in range(2))
                x[...] = given
            yield _once_on(transport, partial(client.forward, x, weights, padding=1, precision="fast", out=out))


@dataclass(frozen=True)
class ConvserveProgram:
    address: str
    name: str

    @contextmanager
    def open(self, x: Array, w: Array, transport: str) -> Iterator[Call]:
        with Convserve(self.address).connect(transport) as client:
            yield _once_on(transport, partial(client.program(self.name), x))


def _once_on(transport: str, call: Callable[..., Array]) -> Call:
    """Repeats the call until it takes the transport, since a TCP lane opens in the background."""
    wanted, stats = {TCP: "tcp", GRPC: "grpc"}.get(transport, "shared_memory"), list[Stats]()
    call(on_stats=stats.append)
    deadline = time.monotonic() + _LANE_SECONDS
    while stats[-1].transport != wanted:
        if time.monotonic() > deadline:
            raise RuntimeError(f"calls take {stats[-1].transport}, not {wanted}")
        call(on_stats=stats.append)
    return call


@dataclass(frozen=True)
class Plain:
    address: str

    @contextmanager
    def open(self, x: Array, w: Array, transport: str) -> Iterator[Call]:
        with grpc.insecure_channel(self.address, NO_LIMITS) as channel:
            method = channel.unary_unary(PLAIN_METHOD, BytesValue.SerializeToString, BytesValue.FromString)
            shape = (("shape", " ".join(map(str, x.shape))),)
            yield lambda: np.frombuffer(method(BytesValue(value=x.tobytes()), metadata=shape).value, x.dtype).reshape(
                x.shape
            )


@dataclass(frozen=True)
class Triton:
    address: str
    model: str
    # By default that of x. It is never larger.
    y_shape: tuple[int, ...] | None = None

    @contextmanager
    def open(self, x: Array, w: Array, transport: str) -> Iterator[Call]:
        import tritonclient.grpc as triton
        from tritonclient.utils import np_to_triton_dtype, shared_memory

        source = triton.InferInput("x", list(x.shape), np_to_triton_dtype(x.dtype))
        target = triton.InferRequestedOutput("y")
        with triton.InferenceServerClient(self.address) as client:
            if transport in (TCP, GRPC):
                yield lambda: client.infer(self.model, [source.set_data_from_numpy(x)], outputs=[target]).as_numpy("y")
                return
            name = f"convserve-benchmark-{os.getpid()}-{self.model}-{secrets.token_hex(4)}"
            region = shared_memory.create_shared_memory_region(name, f"/{name}", 2 * x.nbytes)
            try:
                client.register_system_shared_memory(name, f"/{name}", 2 * x.nbytes)
                source.set_shared_memory(name, x.nbytes)
                target.set_shared_memory(name, x.nbytes, offset=x.nbytes)
                shared_x, shared_y = shared_memory.get_contents_as_numpy(region, x.dtype, (2, *x.shape))
                shared_x[...] = x
                shared_y = shared_y.ravel()[: math.prod(self.y_shape or x.shape)].reshape(self.y_shape or x.shape)

                def call() -> Array:
                    if transport == SHARED:
                        shared_x[...] = x
                    client.infer(self.model, [source], outputs=[target])
                    y: Array = shared_y.copy() if transport == SHARED else shared_y
                    return y

                yield call
                # Triton may count the region as in use for a moment after its last reply.
                with suppress(triton.InferenceServerException):
                    client.unregister_system_shared_memory(name)
            finally:
                shared_x = shared_y = None
                shared_memory.destroy_shared_memory_region(region)
