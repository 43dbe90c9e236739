"""The gRPC handlers. They take and give bytes, and parse for themselves."""

import pickle
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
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
    REASON_KEY,
    SERVICE,
    TENSOR_METHODS,
    decode_policy,
    decode_settings,
)
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.calls import Call
from convserve.server.frontend.desk import Desk, parse
from convserve.server.frontend.exchange import Exchange
from convserve.server.frontend.intake import Intake
from convserve.server.frontend.lanes import Lanes
from convserve.server.frontend.layouts import Layout
from convserve.server.frontend.link import Answer
from convserve.server.tasks import Ask, Ranking, Tune

_Context = grpc.aio.ServicerContext[bytes, bytes]

# gRPC fails a call whose metadata, which holds the message, passes 8 KiB.
_MAX_ERROR_CHARACTERS = 1500


class Service:
    def __init__(self, desk: Desk, lanes: Lanes, generation: int) -> None:
        self._desk = desk
        self._lanes = lanes
        self._generation = generation
        self._versions = {"convserve": metadata.version("convserve"), **desk.facts.identity.versions}

    def handler(self) -> grpc.GenericRpcHandler:
        unary: dict[tuple[str, str], Callable[[Any], Awaitable[Any]]] = {
            **{(kind, method): partial(self._with_tensors, kind) for kind, method in TENSOR_METHODS.items()},
            ("free", "Free"): self._free,
            ("renew", "Renew"): self._renew,
            ("tune", "Tune"): self._tune,
            ("info", "Info"): self._info,
            ("attach", "Attach"): self._attach,
        }
        handlers = {method: self._unary(op, method, answer) for (op, method), answer in unary.items()}
        handlers["Exchange"] = grpc.stream_stream_rpc_method_handler(self._exchange)
        return grpc.method_handlers_generic_handler(SERVICE, handlers)

    def _unary(
        self, op: str, method: str, answer: Callable[[Any], Awaitable[Any]]
    ) -> "grpc.RpcMethodHandler[Any, Any]":
        request_type = getattr(pb, f"{method}Request")

        async def handle(data: bytes, context: _Context) -> bytes:
            try:
                with self._desk.attending(op, context.time_remaining):
                    reply: bytes = (await answer(parse(request_type, data))).SerializeToString()
                    return reply
            except ConvError as error:
                _set_failure(context, error)
                return b""

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _exchange(self, frames: AsyncIterator[bytes], context: _Context) -> None:
        try:
            await Exchange(self._desk, context.write).run(frames)
        except ConvError as error:
            _set_failure(context, error)

    async def _with_tensors(self, kind: str, request: Any) -> pb.TensorReply | pb.BackwardReply:
        intake = Intake(self._desk, Layout(kind, request, streaming=False))
        with closing(Call(self._desk.link, intake, timed=True)) as call:
            reply = intake.reply(await call.results())
            return reply.backward if kind == "backward" else reply.tensor

    async def _free(self, request: pb.FreeRequest) -> pb.FreeReply:
        await self._desk.link.ask(Ask.FREE, list(request.ids))
        return pb.FreeReply()

    async def _renew(self, request: pb.RenewRequest) -> pb.RenewReply:
        return pb.RenewReply(unknown_ids=await self._desk.link.ask(Ask.RENEW, list(request.ids)))

    async def _attach(self, request: pb.AttachRequest) -> pb.AttachReply:
        return self._lanes.attach()

    async def _tune(self, request: pb.TuneRequest) -> pb.TuneReply:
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
        link, answer = self._desk.link, Answer()
        ticket = link.run(pickle.dumps(Tune(problem, policy, request.chosen_only)), answer.give)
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

    async def _info(self, request: pb.InfoRequest) -> pb.InfoReply:
        desk = self._desk
        config, facts, identity = desk.config, desk.facts, desk.facts.identity
        return pb.InfoReply(
            engine=identity.name,
            engine_reason=facts.engine_reason,
            device=identity.device,
            versions=self._versions,
            limits={
                "workspace_limit": facts.workspace_limit,
                "resident_bytes": facts.resident_budget,
                "inflight_bytes": desk.staging.limit,
                "shared_bytes": desk.shared_limit,
                "message_bytes": MAX_MESSAGE_BYTES,
                "queue_length": config.queue_length,
                "cache_entries": config.cache_entries,
                "tuning_seconds": config.tuning_seconds,
                "lease_seconds": config.lease_seconds,
            },
            device_memory_bytes=identity.memory_bytes,
            resident_bytes=int(desk.metrics.resident_bytes.total()),
            restarts=self._generation,
        )


def _set_failure(context: _Context, error: ConvError) -> None:
    context.set_code(grpc.StatusCode[error.code])
    context.set_details(str(error)[:_MAX_ERROR_CHARACTERS])
    context.set_trailing_metadata(((REASON_KEY, error.reason),))
