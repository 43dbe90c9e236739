"""The gRPC handlers. They take and give bytes, and parse for themselves."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import closing
from functools import partial
from importlib import metadata
from typing import Any

import grpc

from convserve.core import geometry
from convserve.core.errors import ConvError, InvalidArgumentError, TensorNotFoundError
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
from convserve.server.calls import Call, Desk, parse
from convserve.server.config import Config
from convserve.server.exchange import Exchange
from convserve.server.tasks import Ranking, Tune

_Context = grpc.aio.ServicerContext[bytes, bytes]

# gRPC fails a call whose metadata, which holds the message, passes 8 KiB.
_MAX_ERROR_CHARACTERS = 1500


class Service:
    def __init__(self, desk: Desk, config: Config, generation: int, engine_reason: str) -> None:
        self._desk = desk
        self._device = desk.executor.device
        self._config = config
        self._generation = generation
        self._engine_reason = engine_reason
        self._versions = {"convserve": metadata.version("convserve"), **self._device.identity.versions}

    def handler(self) -> grpc.GenericRpcHandler:
        unary: dict[tuple[str, str], Callable[[Any], Awaitable[Any]]] = {
            **{(kind, method): partial(self._with_tensors, kind) for kind, method in TENSOR_METHODS.items()},
            ("free", "Free"): self._free,
            ("renew", "Renew"): self._renew,
            ("tune", "Tune"): self._tune,
            ("info", "Info"): self._info,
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

    async def _with_tensors(self, kind: str, request: Any) -> Any:
        with closing(Call(self._desk, kind, request, streaming=False)) as call:
            reply, _ = await call.reply()
            return reply

    async def _free(self, request: pb.FreeRequest) -> pb.FreeReply:
        for tensor_id in request.ids:
            self._device.tensors.free(tensor_id)
        return pb.FreeReply()

    async def _renew(self, request: pb.RenewRequest) -> pb.RenewReply:
        reply = pb.RenewReply()
        for tensor_id in request.ids:
            try:
                self._device.tensors.use(tensor_id)
            except TensorNotFoundError:
                reply.unknown_ids.append(tensor_id)
        return reply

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
        ranking: Ranking = await asyncio.wrap_future(
            self._desk.executor.submit(Tune(problem, policy, request.chosen_only))
        )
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
            )
            for trial in ranking.trials
        )
        return pb.TuneReply(candidates=candidates, cache_hit=ranking.cache_hit)

    async def _info(self, request: pb.InfoRequest) -> pb.InfoReply:
        device, config = self._device, self._config
        return pb.InfoReply(
            engine=device.identity.name,
            engine_reason=self._engine_reason,
            device=device.identity.device,
            versions=self._versions,
            limits={
                "workspace_limit": device.workspace_limit,
                "resident_bytes": device.tensors.budget,
                "inflight_bytes": self._desk.staging.limit,
                "message_bytes": MAX_MESSAGE_BYTES,
                "queue_length": config.queue_length,
                "cache_entries": config.cache_entries,
                "tuning_seconds": config.tuning_seconds,
                "lease_seconds": config.lease_seconds,
            },
            device_memory_bytes=device.identity.memory_bytes,
            resident_bytes=device.tensors.held_bytes,
            restarts=self._generation,
        )


def _set_failure(context: _Context, error: ConvError) -> None:
    context.set_code(grpc.StatusCode[error.code])
    context.set_details(str(error)[:_MAX_ERROR_CHARACTERS])
    context.set_trailing_metadata(((REASON_KEY, error.reason),))
