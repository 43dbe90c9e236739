"""`Client`, and the functions `connect`, `embedded` and `output_shape`."""

import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, Unpack
from weakref import WeakValueDictionary

import numpy as np

from convserve.client.calls.arrays import as_array
from convserve.client.calls.remote_tensor import RemoteTensor, check_remote
from convserve.client.common.config import ClientConfig, ConnectKeywords, parse_config
from convserve.client.common.keywords import (
    CallKeywords,
    ConvolutionKeywords,
    GeometryKeywords,
    GradientKeywords,
    Ints,
    LoadKeywords,
    SubmitKeywords,
    TuneKeywords,
    check_keywords,
    parse_timeout,
)
from convserve.client.common.results import Candidate, Info, JobStatus, ProgramInfo, from_message
from convserve.client.gpu.array import GpuArray, on_gpu
from convserve.client.jobs import upload
from convserve.client.jobs.job import Job, find_job, list_jobs
from convserve.client.programs import store
from convserve.client.programs.graph import Graph
from convserve.client.programs.program import Program
from convserve.client.routing.router import TensorRouter
from convserve.client.routing.shortcuts import EmbeddedRouter
from convserve.core import geometry
from convserve.core.dtypes import Array, DType, Shape, TensorSpec, parse_dtype
from convserve.core.errors import InvalidArgumentError, ProgramNotFoundError
from convserve.core.extras import install_command
from convserve.core.messages import DIRECTIONS, DTYPES, GRADIENTS, encode_policy, encode_settings
from convserve.core.options import Layout, parse_bool, parse_choice, parse_int, parse_ints, parse_policy, parse_settings
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb

# For PyTorch's operators, whose arguments can hold a string but not a client.
clients_by_key: "WeakValueDictionary[str, Client]" = WeakValueDictionary()
_numbers = itertools.count()


class Client:
    """Made by `connect`, `local` or `embedded`. Threads may share it, and it keeps working after a fork.

    An operand is any array in host memory or on an NVIDIA GPU, or a `RemoteTensor`. A result is a NumPy array; or if an
    operand is on a GPU, an array of its library there; or with `keep=True` a `RemoteTensor`.
    """

    def __init__(
        self, config: ClientConfig, on_close: Callable[[], object] | None = None, router: TensorRouter | None = None
    ) -> None:
        self._config = config
        self._on_close = on_close
        self._router = router or (TensorRouter if config.embedded is None else EmbeddedRouter)(config)
        self._pool = self._router.pool
        self._key = f"client {next(_numbers)}"
        clients_by_key[self._key] = self

    @property
    def address(self) -> str:
        """The server's address. Several are joined by commas."""
        return ",".join(self._config.addresses)

    def forward(self, x: Any, w: Any, bias: Any = None, **keywords: Unpack[ConvolutionKeywords]) -> Any:
        """activation(conv(x, w) + bias)."""
        check_keywords("forward", keywords, ConvolutionKeywords)
        return self._router.call("forward", {"x": x, "w": w, "bias": bias}, None, keywords)["forward"]

    def dgrad(
        self, dy: Any, w: Any, x_shape: Sequence[int], bias: Any = None, **keywords: Unpack[ConvolutionKeywords]
    ) -> Any:
        """The gradient of x. The keywords describe the forward convolution."""
        check_keywords("dgrad", keywords, ConvolutionKeywords)
        return self._router.call("dgrad", {"dy": dy, "w": w, "bias": bias}, x_shape, keywords)["dgrad"]

    def wgrad(self, dy: Any, x: Any, w_shape: Sequence[int], **keywords: Unpack[GradientKeywords]) -> Any:
        """The gradient of w. The keywords describe the forward convolution."""
        check_keywords("wgrad", keywords, GradientKeywords)
        return self._router.call("wgrad", {"dy": dy, "x": x}, w_shape, keywords)["wgrad"]

    def backward(
        self, dy: Any, x: Any, w: Any, *, wrt: Sequence[str] = ("x", "w", "bias"), **keywords: Unpack[GradientKeywords]
    ) -> tuple[Any, Any, Any]:
        """(dx, dw, db) in one round trip, with None for each that `wrt` leaves out."""
        check_keywords("backward", keywords, GradientKeywords)
        gradients = self._router.call("backward", {"dy": dy, "x": x, "w": w}, wrt, keywords)
        dx, dw, db = map(gradients.get, GRADIENTS)
        return dx, dw, db

    def conv_transpose(
        self, x: Any, w: Any, bias: Any = None, *, output_padding: Ints = 0, **keywords: Unpack[ConvolutionKeywords]
    ) -> Any:
        """Transposed convolution. Channels-first, w is C_in,C_out/groups,spatial, as in PyTorch and ONNX."""
        check_keywords("conv_transpose", keywords, ConvolutionKeywords)
        operands = {"x": x, "w": w, "bias": bias}
        return self._router.call("conv_transpose", operands, output_padding, keywords)["conv_transpose"]

    def softmax(self, x: Any, axis: int = -1, **keywords: Unpack[CallKeywords]) -> Any:
        check_keywords("softmax", keywords, CallKeywords)
        return self._router.call("softmax", {"x": x}, (axis, False), keywords)["softmax"]

    def log_softmax(self, x: Any, axis: int = -1, **keywords: Unpack[CallKeywords]) -> Any:
        check_keywords("log_softmax", keywords, CallKeywords)
        return self._router.call("softmax", {"x": x}, (axis, True), keywords)["softmax"]

    def put(self, tensor: Any, *, restore: bool = False, timeout: float | None = None) -> RemoteTensor:
        """Uploads an array once, for any number of later calls.

        With `restore`, this process keeps a copy, and uploads it again whenever the server has lost it.
        """
        if isinstance(tensor, RemoteTensor):
            raise InvalidArgumentError("tensor is a RemoteTensor, which is on a server already; give an array")
        backup = np.array(as_array("tensor", tensor), order="C") if parse_bool("restore", restore) else None
        operands = {"tensor": tensor if backup is None else backup}
        resident: RemoteTensor = self._router.call("put", operands, None, {"keep": True, "timeout": timeout})["put"]
        resident._backup = backup
        return resident

    def fetch(self, tensor: RemoteTensor, *, out: Any = None, timeout: float | None = None) -> Array:
        """The same as `tensor.numpy()`."""
        check_remote(tensor)
        return self._router.fetch(tensor, out, timeout)

    def free(self, tensor: RemoteTensor) -> None:
        """The same as `tensor.free()`."""
        check_remote(tensor)
        tensor.free()

    def empty(self, shape: Ints, dtype: Any = "float32", *, like: Any = None, timeout: float | None = None) -> Any:
        """An array that a server on this host reads and writes with no copy, or an ordinary array if that fails.

        If `like` is an array on a GPU, the new one has its library and its GPU.
        """
        spec = TensorSpec(parse_dtype("dtype", dtype), parse_ints("shape", shape))
        geometry.check_shape("the array", spec.shape)
        pool, timeout, kind = self._pool, parse_timeout(timeout), on_gpu("like", like)
        shared = pool.with_retries(
            pool.home, lambda home, deadline: home.connection.allocate(spec, kind, deadline), timeout
        )
        if shared is not None:
            return shared
        return (
            GpuArray.empty(kind.library, spec, kind.ordinal).source if kind else np.empty(spec.shape, spec.dtype.numpy)
        )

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
        chosen one alone, sooner, since the others need not be checked. Every server that is up tunes.
        """
        check_keywords("tune", keywords, TuneKeywords)
        direction = parse_choice("op", op, Direction)
        dtype, settings = parse_dtype("dtype", dtype), parse_settings(keywords)
        x_shape, w_shape = parse_ints("x_shape", x_shape), parse_ints("w_shape", w_shape)
        bias = parse_bool("bias", bias)
        geometry.describe(direction, dtype, x_shape, w_shape, settings, bias)
        request = pb.TuneRequest(
            direction=DIRECTIONS.encode(direction),
            x_shape=x_shape,
            w_shape=w_shape,
            convolution=encode_settings(settings),
            policy=encode_policy(parse_policy(keywords)),
            dtype=DTYPES.encode(dtype),
            bias=bias,
            chosen_only=parse_bool("chosen_only", chosen_only),
        )
        reply = self._pool.broadcast("Tune", request, pb.TuneReply, parse_timeout(keywords.get("timeout")))
        return [
            from_message(Candidate, each, notes=tuple(each.notes), rejection=each.rejection or None)
            for each in reply.candidates
        ]

    def load_program(self, graph: Graph, *, name: str, **keywords: Unpack[LoadKeywords]) -> Program:
        """Stores a graph on every server, in place of this identity's own program of that name."""
        check_keywords("load_program", keywords, LoadKeywords)
        return Program(self._router, store.load(self._pool, graph, name, keywords))

    def load_onnx(
        self, model: Any, *, name: str | None = None, dtype: Any = None, **keywords: Unpack[LoadKeywords]
    ) -> Program:
        """`load_program` for an ONNX model, by default under its file's name. `dtype` replaces its float types."""
        check_keywords("load_onnx", keywords, LoadKeywords)
        try:
            from convserve.client.onnx import read_graph
        except ModuleNotFoundError as error:
            raise ImportError(
                f"reading ONNX needs the onnx extra: {install_command('onnx')}", name=error.name
            ) from error
        graph = read_graph(model, dtype)
        if name is not None:
            return self.load_program(graph, name=name, **keywords)
        # Different models often have the same file name, such as model.onnx, so a replacement gets a warning.
        name, before = store.name_of_file(model), self.programs(timeout=keywords.get("timeout"))
        program = self.load_program(graph, name=name, **keywords)
        if notice := store.describe_replacement(before, program.info):
            logging.getLogger("convserve").warning("%s: %s", model, notice)
        return program

    def program(self, name: str, *, version: int | None = None, timeout: float | None = None) -> Program:
        """Finds a program that any client has loaded. With `version`, its calls fail once that version is replaced."""
        found = store.find(self._pool, name, timeout)
        if version is not None and parse_int("version", version) != found.version:
            raise ProgramNotFoundError(f"program {name!r} has version {found.version}, not {version}")
        return Program(self._router, found, is_pinned=version is not None)

    def programs(self, *, timeout: float | None = None) -> list[ProgramInfo]:
        """The programs on the first server that is up, sorted by name."""
        return store.list_all(self._pool, timeout)

    def remove_program(self, name: str, *, timeout: float | None = None) -> bool:
        """Removes a program from every server. Returns whether any had it."""
        return store.remove(self._pool, name, timeout)

    def submit(self, op: str | Program, items: Iterable[Any], *shared: Any, **keywords: Unpack[SubmitKeywords]) -> Job:
        """Uploads a batch job of "forward", "dgrad", "wgrad" or a program. Once uploaded, it survives any restart.

        An item is the call's first array, or a tuple of its positional arguments; a mapping gives the items names.
        `shared` are the remaining arguments, for the items that lack their own.
        """
        check_keywords("submit", keywords, SubmitKeywords)
        return upload.submit(self._pool, op, items, shared, keywords)

    def job(self, job_id: str) -> Job:
        """Finds a job that was submitted earlier, by any client with this identity."""
        if not (isinstance(job_id, str) and job_id.isprintable()):
            raise InvalidArgumentError(f"job_id is {job_id!r}; give a job's id")
        server, _ = find_job(self._pool, pb.GetJobRequest(id=job_id), None)
        return Job(self._pool, server, job_id)

    def jobs(self) -> list[JobStatus]:
        """This identity's jobs on every server, oldest first."""
        return list_jobs(self._pool)

    def info(self, *, timeout: float | None = None) -> Info:
        """Describes the first server that is up."""
        reply = self._pool.unary("Info", pb.InfoRequest(), pb.InfoReply, parse_timeout(timeout))
        limits = {name: int(limit) if limit.is_integer() else limit for name, limit in sorted(reply.limits.items())}
        devices = {"devices": tuple(reply.devices), "serving_devices": tuple(reply.serving_devices)}
        return from_message(Info, reply, versions=dict(sorted(reply.versions.items())), limits=limits, **devices)

    def close(self) -> None:
        """Frees this client's resident tensors, and stops the server if `local` started it."""
        self._pool.close()
        if self._on_close:
            self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled copy, such as a spawned data loader gets, is a new client of the same servers."""
        # The router is pickled too, so that tensors in the same pickle belong to the new client.
        return Client, (self._config, None, self._router)

    def __copy__(self) -> "Client":
        return Client(self._config)

    def __repr__(self) -> str:
        return f"Client({self.address!r})"


def connect(address: str | Sequence[str] | None = None, **keywords: Unpack[ConnectKeywords]) -> Client:
    """A client of the server at "HOST:PORT" or "unix:PATH", or of several: by default CONVSERVE_ADDRESS, else loopback.

    It connects on its first call. `timeout` is for every call that gives none of its own. A call that meets a
    restart or an overload is repeated for up to `retry_seconds`. With a server on this host, tensors go through
    shared memory unless `shared_memory` is False. Otherwise they go over TCP lanes, where the server's port for those
    can be reached and `tcp_lanes` is not False, and else over gRPC.
    """
    return Client(parse_config(address, keywords))


def embedded(*, timeout: float | None = None, **settings: Any) -> Client:
    """A client of a runtime inside this process, on the GPU if one is usable: no server, no socket and no copy.

    The keywords are those of `local`. Work on GPU arrays is enqueued on their library's current stream.
    """
    config = ClientConfig(("embedded",), parse_timeout(timeout), retry_seconds=0, embedded=tuple(settings.items()))
    client = Client(config)
    # This opens the device, so that a bad setting shows here.
    client.info()
    return client


def output_shape(
    x_shape: Sequence[int],
    w_shape: Sequence[int],
    *,
    transposed: bool = False,
    output_padding: Ints = 0,
    **keywords: Unpack[GeometryKeywords],
) -> Shape:
    """The shape that `forward` would return, or `conv_transpose` if `transposed`. Needs no server."""
    check_keywords("output_shape", keywords, GeometryKeywords)
    settings, extra = parse_settings(keywords), parse_ints("output_padding", output_padding)
    dtype = DType.INT8 if Layout.NCHW_VECT_C in (settings.layout, settings.filter_layout) else DType.FLOAT32
    x, w = TensorSpec(dtype, parse_ints("x_shape", x_shape)), TensorSpec(dtype, parse_ints("w_shape", w_shape))
    if transposed:
        return geometry.conv_transpose(x, w, None, extra, settings).result.shape
    if any(extra):
        raise InvalidArgumentError(f"output_padding is {output_padding}; it needs transposed=True")
    return geometry.forward(x, w, None, settings).result.shape
