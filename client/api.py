"""The client."""

import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, Unpack

import numpy as np

from convserve.client import job_upload
from convserve.client.calls.arrays import as_array
from convserve.client.calls.call import TensorCall
from convserve.client.calls.remote_tensor import Lease, RemoteTensor, check_remote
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
from convserve.client.jobs.job import Job, status_of
from convserve.client.programs import program as programs
from convserve.client.programs.graph import Graph
from convserve.client.programs.program import Program
from convserve.client.routing.router import Dispatcher
from convserve.client.routing.server_pool import Fleet
from convserve.core import geometry
from convserve.core.dtypes import Array, DType, Shape, TensorSpec, parse_dtype
from convserve.core.errors import InvalidArgumentError, ProgramNotFoundError
from convserve.core.extras import install_command
from convserve.core.messages import (
    DIRECTIONS,
    DTYPES,
    GRADIENTS,
    JOB_SERVICE,
    encode_policy,
    encode_settings,
)
from convserve.core.options import Layout, parse_bool, parse_choice, parse_int, parse_ints, parse_policy, parse_settings
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb


class Client:
    """Made by `connect` or `local`. Threads may share it, and it keeps working after a fork.

    An operand is any array in host memory, or a `RemoteTensor`. A result is a NumPy array, or with
    `keep=True` a `RemoteTensor`.
    """

    def __init__(self, settings: ClientConfig, on_close: Callable[[], object] = lambda: None) -> None:
        self._settings = settings
        self._on_close = on_close
        self._fleet = Fleet(settings)
        self._dispatcher = Dispatcher(self._fleet)

    @property
    def address(self) -> str:
        """Those of several servers are joined by commas."""
        return ",".join(self._settings.addresses)

    def forward(self, x: Any, w: Any, bias: Any = None, **keywords: Unpack[ConvolutionKeywords]) -> Any:
        """activation(conv(x, w) + bias)."""
        check_keywords("forward", keywords, ConvolutionKeywords)
        return self._run(TensorCall("forward", {"x": x, "w": w, "bias": bias}, None, keywords))["forward"]

    def dgrad(
        self,
        dy: Any,
        w: Any,
        x_shape: Sequence[int],
        bias: Any = None,
        **keywords: Unpack[ConvolutionKeywords],
    ) -> Any:
        """The gradient of x. The keywords describe the forward convolution."""
        check_keywords("dgrad", keywords, ConvolutionKeywords)
        return self._run(TensorCall("dgrad", {"dy": dy, "w": w, "bias": bias}, x_shape, keywords))["dgrad"]

    def wgrad(self, dy: Any, x: Any, w_shape: Sequence[int], **keywords: Unpack[GradientKeywords]) -> Any:
        """The gradient of w. The keywords describe the forward convolution."""
        check_keywords("wgrad", keywords, GradientKeywords)
        return self._run(TensorCall("wgrad", {"dy": dy, "x": x}, w_shape, keywords))["wgrad"]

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
        check_keywords("backward", keywords, GradientKeywords)
        dx, dw, db = map(self._run(TensorCall("backward", {"dy": dy, "x": x, "w": w}, wrt, keywords)).get, GRADIENTS)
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
        check_keywords("conv_transpose", keywords, ConvolutionKeywords)
        call = TensorCall("conv_transpose", {"x": x, "w": w, "bias": bias}, output_padding, keywords)
        return self._run(call)["conv_transpose"]

    def softmax(self, x: Any, axis: int = -1, **keywords: Unpack[CallKeywords]) -> Any:
        check_keywords("softmax", keywords, CallKeywords)
        return self._run(TensorCall("softmax", {"x": x}, (axis, False), keywords))["softmax"]

    def log_softmax(self, x: Any, axis: int = -1, **keywords: Unpack[CallKeywords]) -> Any:
        check_keywords("log_softmax", keywords, CallKeywords)
        return self._run(TensorCall("softmax", {"x": x}, (axis, True), keywords))["softmax"]

    def put(self, tensor: Any, *, restore: bool = False, timeout: float | None = None) -> RemoteTensor:
        """Uploads an array once, for any number of later calls.

        With `restore`, this process keeps a copy, and uploads it again whenever the server has lost it.
        """
        if isinstance(tensor, RemoteTensor):
            raise InvalidArgumentError("tensor is a RemoteTensor, which is on a server already; give an array")
        copy = np.array(as_array("tensor", tensor), order="C") if parse_bool("restore", restore) else None
        call = TensorCall("put", {"tensor": tensor if copy is None else copy}, None, {"keep": True, "timeout": timeout})
        resident: RemoteTensor = self._run(call)["put"]
        resident._copy = copy
        return resident

    def fetch(self, tensor: RemoteTensor, *, out: Array | None = None, timeout: float | None = None) -> Array:
        """The same as `tensor.numpy()`."""
        check_remote(tensor)
        addresses = self._settings.addresses
        if len(addresses) > 1 and tensor._lease.address not in addresses and tensor._client is not self:
            return tensor.numpy(out=out, timeout=timeout)
        array: Array = self._run(TensorCall("fetch", {"tensor": tensor}, None, {"out": out, "timeout": timeout}))[
            "fetch"
        ]
        return array

    def free(self, tensor: RemoteTensor) -> None:
        """The same as `tensor.free()`."""
        check_remote(tensor)
        tensor.free()

    def empty(self, shape: Ints, dtype: Any = "float32", *, timeout: float | None = None) -> Array:
        """An array that a server on this host reads and writes with no copy; an ordinary one if that cannot be."""
        spec = TensorSpec(parse_dtype("dtype", dtype), parse_ints("shape", shape))
        geometry.check_shape("the array", spec.shape)
        shared = self._fleet.persist(
            self._fleet.home,
            lambda server, deadline: server.connection.allocate(spec, deadline),
            parse_timeout(timeout),
        )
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
        chosen one alone, sooner, since the others need not be checked. Every server that is up tunes.
        """
        check_keywords("tune", keywords, TuneKeywords)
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
        reply = self._fleet.ask_all("Tune", request, pb.TuneReply, parse_timeout(keywords.get("timeout")))
        return [
            from_message(Candidate, each, notes=tuple(each.notes), rejection=each.rejection or None)
            for each in reply.candidates
        ]

    def load_program(self, graph: Graph, *, name: str, **keywords: Unpack[LoadKeywords]) -> Program:
        """Stores a graph on every server, in place of this identity's own program of that name."""
        check_keywords("load_program", keywords, LoadKeywords)
        return Program(self, programs.load(self._fleet, graph, name, keywords))

    def load_onnx(
        self, model: Any, *, name: str | None = None, dtype: Any = None, **keywords: Unpack[LoadKeywords]
    ) -> Program:
        """The same for an ONNX file, which by default gives the name. `dtype` casts its weights, inputs and outputs."""
        check_keywords("load_onnx", keywords, LoadKeywords)
        try:
            from convserve.client.onnx.operators import read_graph
        except ModuleNotFoundError as error:
            raise ImportError(
                f"reading ONNX needs the onnx extra: {install_command('onnx')}", name=error.name
            ) from error
        graph = read_graph(model, dtype)
        if name is not None:
            return self.load_program(graph, name=name, **keywords)
        # Files of different models often have one name, such as model.onnx.
        name, before = programs.name_of_file(model), self.programs(timeout=keywords.get("timeout"))
        program = self.load_program(graph, name=name, **keywords)
        if notice := programs.describe_replacement(before, program.info):
            logging.getLogger("convserve").warning("%s: %s", model, notice)
        return program

    def program(self, name: str, *, version: int | None = None, timeout: float | None = None) -> Program:
        """One that any client has loaded. With `version`, its calls fail once another version has replaced that."""
        found = programs.find(self._fleet, name, timeout)
        if version is not None and parse_int("version", version) != found.version:
            raise ProgramNotFoundError(f"program {name!r} has version {found.version}, not {version}")
        return Program(self, found, is_pinned=version is not None)

    def programs(self, *, timeout: float | None = None) -> list[ProgramInfo]:
        """Of the first server that is up, by name."""
        return programs.list_all(self._fleet, timeout)

    def remove_program(self, name: str, *, timeout: float | None = None) -> bool:
        """From every server. Returns whether any had it."""
        return programs.remove(self._fleet, name, timeout)

    def submit(self, op: str | Program, items: Iterable[Any], *shared: Any, **keywords: Unpack[SubmitKeywords]) -> Job:
        """Uploads a batch job of "forward", "dgrad", "wgrad" or a program. Once this returns, it survives any restart.

        An item is the call's first array, or a tuple of its positional arguments; a mapping gives the items names.
        `shared` are the remaining arguments, for the items that lack their own.
        """
        check_keywords("submit", keywords, SubmitKeywords)
        report = keywords.get("on_progress") or (lambda status: None)
        server, job = job_upload.submit(self._fleet, op, items, shared, keywords, lambda job: report(status_of(job)))
        return Job(self._fleet, server, job.id)

    def job(self, job_id: str) -> Job:
        """One that was submitted earlier, by any client with this identity."""
        if not (isinstance(job_id, str) and job_id.isprintable()):
            raise InvalidArgumentError(f"job_id is {job_id!r}; give a job's id")
        return Job(self._fleet, job_upload.find(self._fleet, pb.GetJobRequest(id=job_id), None)[0], job_id)

    def jobs(self) -> list[JobStatus]:
        """This identity's, on every server, the oldest first."""
        found: dict[str, JobStatus] = {}
        for server in self._fleet.servers:
            request: pb.ListJobsRequest | None = pb.ListJobsRequest()
            while request:
                page = self._fleet.ask_one(server, f"/{JOB_SERVICE}/ListJobs", request, pb.ListJobsReply, None)
                found |= {job.id: status_of(job) for job in page.jobs}
                request = pb.ListJobsRequest(page_token=page.next_page_token) if page.next_page_token else None
        return sorted(found.values(), key=lambda status: status.created)

    def info(self, *, timeout: float | None = None) -> Info:
        """Of the first server that is up."""
        reply = self._fleet.ask("Info", pb.InfoRequest(), pb.InfoReply, parse_timeout(timeout))
        limits = {name: int(limit) if limit.is_integer() else limit for name, limit in sorted(reply.limits.items())}
        devices = {"devices": tuple(reply.devices), "serving_devices": tuple(reply.serving_devices)}
        return from_message(Info, reply, versions=dict(sorted(reply.versions.items())), limits=limits, **devices)

    def close(self) -> None:
        """Frees this client's resident tensors, and stops the server if `local` started it."""
        self._fleet.close()
        self._on_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, such as a spawned data loader gets, is another client of the same server."""
        return Client, (self._settings,)

    def __repr__(self) -> str:
        return f"Client({self.address!r})"

    def _run(self, call: TensorCall) -> dict[str, Any]:
        return self._dispatcher.run(call, self)

    def _release(self, lease: Lease) -> None:
        self._dispatcher.holder(lease).leases.free([lease.id])


def connect(address: str | Sequence[str] | None = None, **keywords: Unpack[ConnectKeywords]) -> Client:
    """A client of the server at "HOST:PORT" or "unix:PATH", or of several: by default CONVSERVE_ADDRESS, else loopback.

    It connects on its first call. `timeout` is for every call that gives none of its own. A call that meets a
    restart or an overload is repeated for up to `retry_seconds`. With a server on this host, tensors go through
    shared memory unless `shared_memory` is False.
    """
    return Client(parse_config(address, keywords))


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
    x, w = (
        TensorSpec(dtype, parse_ints("x_shape", x_shape)),
        TensorSpec(dtype, parse_ints("w_shape", w_shape)),
    )
    if transposed:
        return geometry.conv_transpose(x, w, None, extra, settings).result.shape
    if any(extra):
        raise InvalidArgumentError(f"output_padding is {output_padding}; it needs transposed=True")
    return geometry.forward(x, w, None, settings).result.shape
