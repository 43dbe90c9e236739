"""The gRPC handlers of convolutions and resident tensors."""

import pickle
from collections.abc import AsyncIterator
from contextlib import closing
from functools import partial
from typing import Any

import grpc

from convserve.core.errors import ConvError
from convserve.core.messages import (
    MAX_MESSAGE_BYTES,
    SERVICE,
    TENSOR_METHODS,
)
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.handlers import Context, Handler, set_failure, unary
from convserve.server.frontend.transports.exchange import Exchange
from convserve.server.frontend.transports.lanes import Lanes
from convserve.server.ipc.worker_protocol import WorkerOp
from convserve.server.requests.app import AppContext
from convserve.server.requests.descriptions import describe_devices, describe_ranking, own_version
from convserve.server.requests.reply import build_reply
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import prepare, tune_task
from convserve.server.requests.worker_client import PendingOutcome
from convserve.server.tasks import TaskContext


class ConvService:
    def __init__(self, app: AppContext, lanes: Lanes) -> None:
        self._app = app
        self._lanes = lanes
        # Read now, since an upgrade may replace the files while the server runs.
        own_version()

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[tuple[str, str], Handler] = {
            **{(op, method): partial(self._with_tensors, op) for op, method in TENSOR_METHODS.items()},
            ("free", "Free"): self._free,
            ("renew", "Renew"): self._renew,
            ("tune", "Tune"): self._tune,
            ("info", "Info"): self._info,
            ("attach", "Attach"): self._attach,
        }
        handlers = {method: unary(self._app, op, method, answer) for (op, method), answer in methods.items()}
        handlers["Exchange"] = grpc.stream_stream_rpc_method_handler(self._exchange)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def _exchange(self, frames: AsyncIterator[bytes], context: Context) -> None:
        stream_id = self._app.tracker.new_request_id(context.invocation_metadata())
        try:
            # If the first write sent the metadata and were cancelled, it would be sent twice and the stream would never
            # end.
            await context.send_initial_metadata(())
            await Exchange(self._app, context.write, stream_id, self._app.auth.identify(context)).run(frames)
        except ConvError as error:
            set_failure(context, error, stream_id)

    async def _with_tensors(self, op: str, info: RequestInfo, message: Any) -> pb.TensorReply | pb.BackwardReply:
        prepared, sources = prepare(op, message, streaming=False)
        with closing(TensorRequest(self._app, info, prepared, sources, wants_stats=True)) as request:
            reply = build_reply(request, await request.run())
            return reply.backward if op == "backward" else reply.tensor

    async def _free(self, info: RequestInfo, request: pb.FreeRequest) -> pb.FreeReply:
        await self._app.workers.call_holders(WorkerOp.FREE, request.ids, info.caller.identity)
        return pb.FreeReply()

    async def _renew(self, info: RequestInfo, request: pb.RenewRequest) -> pb.RenewReply:
        unknown = await self._app.workers.call_holders(WorkerOp.RENEW, request.ids, info.caller.identity)
        return pb.RenewReply(unknown_ids=unknown)

    async def _attach(self, info: RequestInfo, request: pb.AttachRequest) -> pb.AttachReply:
        return self._lanes.attach(info.caller)

    async def _tune(self, info: RequestInfo, request: pb.TuneRequest) -> pb.TuneReply:
        task = tune_task(request)
        worker, pending = self._app.workers.pick(), PendingOutcome()
        worker.info.limits.check_problem(task.problem, task.policy)
        context = TaskContext(request_id=info.request_id, deadline=info.deadline)
        call_id = worker.run(pickle.dumps(task), [], context, pending.set)
        try:
            return describe_ranking(await pending.get())
        finally:
            worker.cancel(call_id)

    async def _info(self, info: RequestInfo, request: pb.InfoRequest) -> pb.InfoReply:
        app = self._app
        reply = describe_devices(list(app.workers.infos.values()))
        reply.limits.update({**app.config.limits(), "message_bytes": MAX_MESSAGE_BYTES})
        reply.resident_bytes, reply.restarts = app.metrics.resident_bytes(), app.metrics.restarts()
        reply.serving_devices.extend(sorted(worker.info.device for worker in app.workers.available()))
        reply.identity = info.caller.identity
        return reply
