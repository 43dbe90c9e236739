"""The gRPC handlers that register, describe and remove programs, and the unary call that runs one."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from weakref import WeakKeyDictionary

import grpc

from convserve.core.dtypes import DType
from convserve.core.errors import InvalidArgumentError, NoAlgorithmError, TooLargeError
from convserve.core.graph import Graph, Resolved, check_program_name
from convserve.core.graph_messages import decode_graph, encode_graph
from convserve.core.graph_rules import check_graph, check_warm_shapes
from convserve.core.messages import DTYPES, PROGRAM_SERVICE, decode_policy, encode_policy
from convserve.core.options import Tuning, parse_max_batch
from convserve.core.problem import Convolution
from convserve.core.units import format_bytes
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.disk_streams import DiskThreads, next_frame, receive_chunks
from convserve.server.frontend.handlers import Context, Handler, handling, unary
from convserve.server.programs.store import ProgramUpload, StoredProgram, storage_errors
from convserve.server.programs.used_shapes import CallShape
from convserve.server.requests.app import AppContext
from convserve.server.requests.reply import build_reply
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import ProgramCall, parse
from convserve.server.requests.warming import warm, warm_tasks

_THREADS = 2
_MAX_REQUEST = 4 * 2**20

_descriptions: WeakKeyDictionary[StoredProgram, pb.Program] = WeakKeyDictionary()


class ProgramService:
    def __init__(self, app: AppContext) -> None:
        self._app = app
        self._disk = DiskThreads("programs", _THREADS, storage_errors)

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[tuple[str, str], Handler] = {
            ("get_program", "GetProgram"): self._get,
            ("list_programs", "ListPrograms"): self._list,
            ("remove_program", "RemoveProgram"): self._remove,
            ("run_program", "RunProgram"): self._run,
        }
        handlers = {method: unary(self._app, op, method, answer) for (op, method), answer in methods.items()}
        handlers["PutProgram"] = grpc.stream_unary_rpc_method_handler(self._put)
        return grpc.method_handlers_generic_handler(PROGRAM_SERVICE, handlers)

    async def _get(self, info: RequestInfo, request: pb.GetProgramRequest) -> pb.Program:
        return _with_graph(self._app.programs.get(request.name))

    async def _list(self, info: RequestInfo, request: pb.ListProgramsRequest) -> pb.ListProgramsReply:
        return await self._disk.run(lambda: pb.ListProgramsReply(programs=map(describe, self._app.programs.all())))

    async def _remove(self, info: RequestInfo, request: pb.RemoveProgramRequest) -> pb.RemoveProgramReply:
        removed = await self._disk.run(self._app.programs.remove, info.caller.identity, request.name)
        self._app.metrics.programs.remove(request.name)
        return pb.RemoveProgramReply(removed=removed)

    async def _run(self, info: RequestInfo, message: pb.RunProgramRequest) -> pb.RunProgramReply:
        call = ProgramCall(message, streaming=False).prepare(self._app, info)
        with closing(TensorRequest(self._app, info, *call, wants_stats=True)) as request:
            return build_reply(request, await request.run()).program

    async def _put(self, frames: AsyncIterator[bytes], context: Context) -> bytes:
        with handling(self._app, "put_program", context) as info:
            self._app.tracker.admit(info)
            frames = aiter(frames)
            first = await next_frame(self._app, info, frames) or b""
            upload = await self._disk.open(partial(self._begin, info.caller.identity, first))
            try:
                await receive_chunks(self._app, info, frames, partial(self._disk.run, upload.write))
                finished = await self._disk.run(upload.finish)
                named = _warm_shapes(parse(pb.ProgramFrame, first).request)
                await warm(self._app, info, await self._disk.run(warm_tasks, self._app, finished, named), named)
                self._app.auth.confirm(info.caller)
                return await self._disk.run(self._commit, upload, named)
            finally:
                await asyncio.shield(self._disk.run(upload.close))
        return b""

    def _begin(self, owner: str, first_frame: bytes) -> ProgramUpload:
        if len(first_frame) > _MAX_REQUEST:
            raise TooLargeError(f"a graph may take {format_bytes(_MAX_REQUEST)}, without its weights")
        frame = parse(pb.ProgramFrame, first_frame)
        if not frame.HasField("request"):
            raise InvalidArgumentError("the first frame must have the request")
        name, policy = check_program_name(frame.request.name), decode_policy(frame.request.policy)
        if not frame.request.policy.tuning:
            policy = replace(policy, tuning=Tuning.BACKGROUND)
        if policy.algo:
            raise InvalidArgumentError("policy.algorithm_id is set; a program has many algorithms, and takes no pin")
        graph = decode_graph(frame.request.graph)
        self._require_support(graph, check_graph(graph))
        check_warm_shapes(graph, _warm_shapes(frame.request))
        max_batch = parse_max_batch(frame.request.max_batch or None)
        return ProgramUpload(self._app.programs, owner, name, graph, policy, max_batch)

    def _commit(self, upload: ProgramUpload, named: list[CallShape]) -> bytes:
        stored = upload.commit()
        self._app.metrics.programs.add(stored.header.name)
        if named:
            self._app.programs.shapes.set_named(stored.header.name, named)
        return _with_graph(stored).SerializeToString()

    def _require_support(self, graph: Graph, known: Mapping[str, Resolved]) -> None:
        for worker in list(self._app.workers.infos.values()):
            for node in () if worker.computes_float64 else graph.nodes:
                if known[node.name].dtype is DType.FLOAT64 and isinstance(known[node.name].work, Convolution):
                    raise NoAlgorithmError(
                        f"the {worker.engine.name} engine lacks {node}: it does not compute in float64. Use float32"
                    )
            if graph.weight_bytes > worker.limits.resident_bytes:
                raise TooLargeError(
                    f"the program's weights take {format_bytes(graph.weight_bytes)}, and the server's resident_bytes "
                    f"limit is {format_bytes(worker.limits.resident_bytes)}"
                )


def _warm_shapes(request: pb.PutProgramRequest) -> list[CallShape]:
    return [tuple(tuple(each.shape) for each in call.inputs) for call in request.warm]


def describe(stored: StoredProgram) -> pb.Program:
    """The message is shared, and must not be changed."""
    return _descriptions.get(stored) or _descriptions.setdefault(stored, _describe(stored))


def _describe(stored: StoredProgram) -> pb.Program:
    header, graph, known = stored.header, stored.header.graph, check_graph(stored.header.graph)
    return pb.Program(
        **{name: getattr(header, name) for name in ("name", "version", "digest", "owner", "created", "max_batch")},
        dtype=DTYPES.encode(graph.dtype),
        inputs=(_tensor(each.name, known[each.name]) for each in graph.inputs),
        outputs=(_tensor(each.name, known[each.source]) for each in graph.outputs),
        weight_bytes=graph.weight_bytes,
        policy=encode_policy(header.policy),
    )


def _tensor(name: str, resolved: Resolved) -> pb.ProgramTensor:
    return pb.ProgramTensor(name=name, shape=resolved.shape, dtype=DTYPES.encode(resolved.dtype))


def _with_graph(stored: StoredProgram) -> pb.Program:
    whole = pb.Program(graph=encode_graph(stored.header.graph))
    whole.MergeFrom(describe(stored))
    return whole
