"""The gRPC handlers of convolutions and resident tensors."""

import pickle
from collections.abc import AsyncIterator
from contextlib import closing
from dataclasses import asdict
from functools import partial
from importlib import metadata
from typing import Any

import grpc

from convserve.core import geometry
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.messages import (
    DIRECTIONS,
    DTYPES,
    MAX_MESSAGE_BYTES,
    SERVICE,
    TENSOR_METHODS,
    decode_policy,
    decode_settings,
)
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.handlers import Context, Handler, set_failure, unary
from convserve.server.frontend.transports.exchange import Exchange
from convserve.server.frontend.transports.lanes import Lanes
from convserve.server.ipc.worker_protocol import WorkerOp
from convserve.server.limits import min_operations
from convserve.server.requests.app import AppContext
from convserve.server.requests.reply import build_reply
from convserve.server.requests.request import TensorRequest
from convserve.server.requests.tracker import RequestInfo
from convserve.server.requests.validation import prepare
from convserve.server.requests.worker_client import PendingOutcome
from convserve.server.tasks import Ranking, TaskContext, Tune


class ConvService:
    def __init__(self, app: AppContext, lanes: Lanes) -> None:
        self._app = app
        self._lanes = lanes
        self._version = metadata.version("convserve")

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
        problem = geometry.describe(
            DIRECTIONS.require("direction", request.direction),
            DTYPES.require("dtype", request.dtype),
            tuple(request.x_shape),
            tuple(request.w_shape),
            decode_settings(request.convolution),
            request.bias,
        )
        policy = decode_policy(request.policy)
        if policy.algo:
            raise InvalidArgumentError("policy.algorithm_id is set; Tune ranks every algorithm, and takes no pin")
        worker, pending = self._app.workers.pick(), PendingOutcome()
        largest = max(spec.nbytes for spec in (*problem.inputs, problem.output))
        worker.info.limits.check(largest, min_operations([problem], policy))
        context = TaskContext(request_id=info.request_id, deadline=info.deadline)
        call_id = worker.run(pickle.dumps(Tune(problem, policy, request.chosen_only)), [], context, pending.set)
        try:
            ranking: Ranking = await pending.get()
        finally:
            worker.cancel(call_id)
        candidates = (
            pb.Candidate(
                algorithm_id=trial.algorithm_id,
                algorithm=trial.name,
                seconds=trial.seconds,
                workspace_bytes=trial.workspace_bytes,
                error=trial.error,
                notes=trial.notes,
                rejection=trial.rejection,
                chosen=trial.algorithm_id == ranking.chosen_id,
                resident_seconds=trial.resident_seconds,
                chosen_for_resident=trial.algorithm_id == ranking.resident_id,
            )
            for trial in ranking.trials
        )
        return pb.TuneReply(candidates=candidates, cache_hit=ranking.cache_hit)

    async def _info(self, info: RequestInfo, request: pb.InfoRequest) -> pb.InfoReply:
        app, devices = self._app, list(self._app.workers.infos.values())
        engine, limits = devices[0].engine, [asdict(each.limits) for each in devices]
        return pb.InfoReply(
            engine=engine.name,
            engine_reason=devices[0].engine_reason,
            device=", ".join(dict.fromkeys(each.engine.device for each in devices)),
            versions={"convserve": self._version, **engine.versions},
            limits={
                **{name: min(each[name] for each in limits) for name in limits[0]},
                **app.config.limits(),
                "message_bytes": MAX_MESSAGE_BYTES,
            },
            device_memory_bytes=min(each.engine.memory_bytes for each in devices),
            resident_bytes=app.metrics.resident_bytes(),
            restarts=app.metrics.restarts(),
            devices=app.workers.infos,
            serving_devices=sorted(worker.info.device for worker in app.workers.available()),
            identity=info.caller.identity,
        )
