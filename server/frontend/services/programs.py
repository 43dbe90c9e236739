"""The gRPC handlers that register, describe and remove programs, and the unary call that runs one."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import closing
from functools import partial

import grpc

from convserve.core.messages import PROGRAM_SERVICE
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.disk_streams import DiskThreads, next_frame, receive_chunks
from convserve.server.frontend.handlers import Context, Handler, handling, unary
from convserve.server.programs.store import ProgramUpload, storage_errors
from convserve.server.programs.used_shapes import CallShape
from convserve.server.requests.app import AppContext
from convserve.server.requests.descriptions import describe_program, describe_with_graph
from convserve.server.requests.program_loading import begin_upload, warm_shapes
from convserve.server.requests.reply import build_reply
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import ProgramCall, parse
from convserve.server.requests.warming import warm, warm_tasks

_THREADS = 2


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
        return describe_with_graph(self._app.programs.get(request.name))

    async def _list(self, info: RequestInfo, request: pb.ListProgramsRequest) -> pb.ListProgramsReply:
        return await self._disk.run(
            lambda: pb.ListProgramsReply(programs=map(describe_program, self._app.programs.all()))
        )

    async def _remove(self, info: RequestInfo, request: pb.RemoveProgramRequest) -> pb.RemoveProgramReply:
        removed = await self._disk.run(self._app.programs.remove, info.caller.identity, request.name)
        self._app.metrics.programs.remove(request.name)
        return pb.RemoveProgramReply(removed=removed)

    async def _run(self, info: RequestInfo, message: pb.RunProgramRequest) -> pb.RunProgramReply:
        call = ProgramCall(message, streaming=False).prepare(self._app.programs, partial(self._app.attribute, info))
        with closing(TensorRequest(self._app, info, *call, wants_stats=True)) as request:
            return build_reply(request, await request.run()).program

    async def _put(self, frames: AsyncIterator[bytes], context: Context) -> bytes:
        with handling(self._app, "put_program", context) as info:
            self._app.tracker.admit(info)
            frames = aiter(frames)
            first = await next_frame(self._app, info, frames) or b""
            workers, owner = list(self._app.workers.infos.values()), info.caller.identity
            upload = await self._disk.open(partial(begin_upload, self._app.programs, workers, owner, first))
            try:
                await receive_chunks(self._app, info, frames, partial(self._disk.run, upload.write))
                finished = await self._disk.run(upload.finish)
                named = warm_shapes(parse(pb.ProgramFrame, first).request)
                await warm(self._app, info, await self._disk.run(warm_tasks, self._app, finished, named), named)
                self._app.auth.confirm(info.caller)
                return await self._disk.run(self._commit, upload, named)
            finally:
                await asyncio.shield(self._disk.run(upload.close))
        return b""

    def _commit(self, upload: ProgramUpload, named: list[CallShape]) -> bytes:
        stored = upload.commit()
        self._app.metrics.programs.add(stored.header.name)
        if named:
            self._app.programs.shapes.set_named(stored.header.name, named)
        return describe_with_graph(stored).SerializeToString()
