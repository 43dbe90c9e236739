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
from convserve.server.frontend.handlers import Answerer, Context, set_failure, unary
from convserve.server.frontend.transports.exchange import Exchange
from convserve.server.frontend.transports.lanes import Lanes
from convserve.server.limits import fewest_operations
from convserve.server.requests.prepared import layout_of
from convserve.server.requests.reply import Intake
from convserve.server.requests.request import Call
from convserve.server.requests.tracker import Desk, Visit
from convserve.server.requests.worker_client import Answer
from convserve.server.tasks import Ask, Job, Ranking, Tune


class Service:
    def __init__(self, desk: Desk, lanes: Lanes) -> None:
        self._desk = desk
        self._lanes = lanes
        self._version = metadata.version("convserve")

    def handler(self) -> grpc.GenericRpcHandler:
        answerers: dict[tuple[str, str], Answerer] = {
            **{(kind, method): partial(self._with_tensors, kind) for kind, method in TENSOR_METHODS.items()},
            ("free", "Free"): self._free,
            ("renew", "Renew"): self._renew,
            ("tune", "Tune"): self._tune,
            ("info", "Info"): self._info,
            ("attach", "Attach"): self._attach,
        }
        handlers = {method: unary(self._desk, op, method, answer) for (op, method), answer in answerers.items()}
        handlers["Exchange"] = grpc.stream_stream_rpc_method_handler(self._exchange)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    async def _exchange(self, frames: AsyncIterator[bytes], context: Context) -> None:
        stream_id = self._desk.new_request_id(context.invocation_metadata())
        try:
            # Left to the first write, they would be sent twice if that were cancelled, and the stream would never end.
            await context.send_initial_metadata(())
            await Exchange(self._desk, context.write, stream_id, self._desk.access.identify(context)).run(frames)
        except ConvError as error:
            set_failure(context, error, stream_id)

    async def _with_tensors(self, kind: str, visit: Visit, request: Any) -> pb.TensorReply | pb.BackwardReply:
        intake = Intake(self._desk, visit, layout_of(kind, request, streaming=False))
        with closing(Call(intake, timed=True)) as call:
            reply = intake.reply(await call.results())
            return reply.backward if kind == "backward" else reply.tensor

    async def _free(self, visit: Visit, request: pb.FreeRequest) -> pb.FreeReply:
        await self._desk.crew.ask_holders(Ask.FREE, request.ids, visit.caller.identity)
        return pb.FreeReply()

    async def _renew(self, visit: Visit, request: pb.RenewRequest) -> pb.RenewReply:
        unknown = await self._desk.crew.ask_holders(Ask.RENEW, request.ids, visit.caller.identity)
        return pb.RenewReply(unknown_ids=unknown)

    async def _attach(self, visit: Visit, request: pb.AttachRequest) -> pb.AttachReply:
        return self._lanes.attach(visit.caller)

    async def _tune(self, visit: Visit, request: pb.TuneRequest) -> pb.TuneReply:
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
        link, answer = self._desk.crew.pick(), Answer()
        largest = max(spec.nbytes for spec in (*problem.inputs, problem.output))
        link.facts.limits.judge(largest, fewest_operations([problem], policy))
        job = Job(request_id=visit.request_id, deadline=visit.deadline)
        ticket = link.run(pickle.dumps(Tune(problem, policy, request.chosen_only)), job, answer.give)
        try:
            ranking: Ranking = await answer.get()
        finally:
            link.cancel(ticket)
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

    async def _info(self, visit: Visit, request: pb.InfoRequest) -> pb.InfoReply:
        desk, devices = self._desk, list(self._desk.crew.facts.values())
        identity, limits = devices[0].identity, [asdict(each.limits) for each in devices]
        return pb.InfoReply(
            engine=identity.name,
            engine_reason=devices[0].engine_reason,
            device=", ".join(dict.fromkeys(each.identity.device for each in devices)),
            versions={"convserve": self._version, **identity.versions},
            limits={
                **{name: min(each[name] for each in limits) for name in limits[0]},
                **desk.config.limits(),
                "message_bytes": MAX_MESSAGE_BYTES,
            },
            device_memory_bytes=min(each.identity.memory_bytes for each in devices),
            resident_bytes=desk.metrics.resident_bytes(),
            restarts=desk.metrics.restarts(),
            devices=desk.crew.facts,
            serving_devices=sorted(link.facts.device for link in desk.crew.links()),
            identity=visit.caller.identity,
        )
