"""The gRPC contract's calls, answered inside the caller's process. Messages come and go serialised."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, suppress
from typing import Any, cast

from convserve.core.chunks import decode_frame
from convserve.core.errors import ConvError
from convserve.core.graph_rules import input_specs
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.embedded.session import Session
from convserve.server.embedded.settings import parse_config
from convserve.server.embedded.tensor_calls import TensorCalls, without_background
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

# Of the services that were dropped without being closed. A finalizer may interrupt any code, so it cannot close them.
_abandoned: list[tuple[Session, TensorCalls]] = []


class Service:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Leaves the device's context current on this thread."""
        self._config = config = parse_config(settings)
        with suppress(IndexError):
            while True:
                _close(*_abandoned.pop())
        self._session = Session(config)
        self._programs = ProgramStore(config)
        self.info = self._session.info
        self.tensor_calls = TensorCalls(self._session, self._programs)
        weakref.finalize(self, _abandoned.append, (self._session, self.tensor_calls)).atexit = False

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
        _close(self._session, self.tensor_calls)

    def _complete(self, task: Any, deadline: float) -> Any:
        with self._session.entered(deadline) as runtime:
            return self._session.complete(runtime.execute(task, (), TaskContext()), deadline)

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
        # With no lease to run out, a timeout would leak the tensors.
        with self._session.entered() as runtime:
            for tensor_id in request.ids:
                runtime.tensors.free(tensor_id)
        return pb.FreeReply()

    def _renew(self, request: pb.RenewRequest, deadline: float) -> pb.RenewReply:
        with self._session.entered(deadline) as runtime:
            return pb.RenewReply(unknown_ids=[each for each in request.ids if not runtime.tensors.renew(each, "")])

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


def _close(session: Session, tensor_calls: TensorCalls) -> None:
    # It may be closed already, or its device lost.
    with suppress(ConvError), session.entered() as runtime:
        session.is_closed = True
        if runtime.gpu:
            runtime.gpu.synchronize_all()
        tensor_calls.close()
        runtime.close()
