"""The gRPC contract's calls, answered inside the caller's process. Messages come and go serialised."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any, cast

from convserve.core.chunks import decode_frame
from convserve.core.errors import ConvError
from convserve.core.graph_rules import input_specs
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.embedded.session import Session
from convserve.server.embedded.settings import parse_config
from convserve.server.embedded.tensor_calls import TensorCalls, without_background
from convserve.server.embedded.turns import turns
from convserve.server.programs.store import ProgramStore, storage_errors
from convserve.server.requests.descriptions import (
    describe_devices,
    describe_program,
    describe_ranking,
    describe_with_graph,
)
from convserve.server.requests.program_loading import begin_upload, warm_shapes
from convserve.server.requests.validation import tune_task
from convserve.server.tasks import Ranking, TaskContext, WarmProgram

_LIMITS = ("cache_entries", "tuning_seconds", "program_bytes", "program_shapes")


class Service:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Leaves the device's context current on this thread."""
        self._config = config = parse_config(settings)
        self._session = turns.take(Session, config)
        self._programs = ProgramStore(config)
        self.info = self._session.info
        self.tensor_calls = TensorCalls(self._session, self._programs)
        self._close = partial(_release, self._session, _close, self._session, self.tensor_calls)
        weakref.finalize(self, turns.defer, self._close).atexit = False

    def unary(self, method: str, request: bytes, deadline: float) -> bytes:
        message = getattr(pb, f"{method}Request").FromString(request)
        return cast(bytes, _METHODS[method](self, message, deadline).SerializeToString())

    def put_program(self, frames: Iterator[bytes], deadline: float) -> bytes:
        first, programs = next(frames), self._programs
        with storage_errors(), closing(begin_upload(programs, [self.info], "", first)) as upload:
            for frame in frames:
                upload.write(cast(Any, decode_frame(frame))[2])
            loaded = upload.finish()
            for shapes in warm_shapes(pb.ProgramFrame.FromString(first).request):
                call = without_background(loaded.task(input_specs(loaded.header.graph, shapes)))
                self._complete(WarmProgram(call, str(programs.path_of(call.name)), for_batching=False), deadline)
            return describe_with_graph(upload.commit()).SerializeToString()

    def close(self) -> None:
        turns.take_or_defer(self._close)

    def _complete(self, task: Any, deadline: float) -> Any:
        session = self._session
        return session.in_turn(deadline, session.complete, session.runtime.execute(task, (), TaskContext()), deadline)

    def _info(self, request: pb.InfoRequest, deadline: float) -> pb.InfoReply:
        reply = describe_devices([self.info])
        reply.limits.update({name: getattr(self._config, name) for name in _LIMITS})
        reply.resident_bytes = int(self._session.runtime.metrics.resident_bytes.total())
        reply.serving_devices.append(self.info.device)
        return reply

    def _tune(self, request: pb.TuneRequest, deadline: float) -> pb.TuneReply:
        task = tune_task(request)
        self.info.limits.check_problem(task.problem, task.policy)
        return describe_ranking(cast(Ranking, self._complete(task, deadline)))

    def _free(self, request: pb.FreeRequest, deadline: float) -> pb.FreeReply:
        for tensor_id in request.ids:
            turns.take_or_defer(partial(_release, self._session, self._session.runtime.tensors.free, tensor_id))
        return pb.FreeReply()

    def _renew(self, request: pb.RenewRequest, deadline: float) -> pb.RenewReply:
        renew = self._session.runtime.tensors.renew
        unknown = self._session.in_turn(deadline, lambda: [each for each in request.ids if not renew(each, "")])
        return pb.RenewReply(unknown_ids=unknown)

    def _get_program(self, request: pb.GetProgramRequest, deadline: float) -> pb.Program:
        return describe_with_graph(self._programs.get(request.name))

    def _list_programs(self, request: pb.ListProgramsRequest, deadline: float) -> pb.ListProgramsReply:
        return pb.ListProgramsReply(programs=map(describe_program, self._programs.all()))

    def _remove_program(self, request: pb.RemoveProgramRequest, deadline: float) -> pb.RemoveProgramReply:
        with storage_errors():
            return pb.RemoveProgramReply(removed=self._programs.remove("", request.name))


_METHODS: dict[str, Callable[[Service, Any, float], Any]] = {
    "Info": Service._info,
    "Tune": Service._tune,
    "Free": Service._free,
    "Renew": Service._renew,
    "GetProgram": Service._get_program,
    "ListPrograms": Service._list_programs,
    "RemoveProgram": Service._remove_program,
}


def _release(session: Session, work: Callable[..., None], *arguments: Any) -> None:
    # What a forked child inherits is its parent's to release. The session may also be closed, or its device lost.
    if session.process_id == os.getpid():
        with suppress(ConvError):
            session.on_device(work, *arguments)


def _close(session: Session, tensor_calls: TensorCalls) -> None:
    session.is_closed = True
    if session.runtime.gpu:
        session.runtime.gpu.synchronize_all()
    tensor_calls.close()
    session.runtime.close()
