"""Coverage-guided fuzzing of the frame codec and all that lies behind it: `make fuzz`.

One input is the bytes of a lane. They go through the real framing, codec, front end and CPU engine, in this process.
"""

import asyncio
import pickle
import socket
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

import atheris
from google.protobuf.message import DecodeError

with atheris.instrument_imports(include=["convserve"], exclude=["convserve.protos"], enable_loader_override=False):
    from convserve.core.chunks import decode_frame
    from convserve.core.errors import InvalidArgumentError
    from convserve.core.framing import Inbox, framed
    from convserve.protos.v1 import convserve_pb2 as pb
    from convserve.server.frontend.transports import exchange
    from convserve.server.requests.app import AppContext, InheritedState
    from convserve.server.requests.auth import Caller
    from convserve.server.worker.direct import DirectSettings

from convserve.core.options import Policy
from convserve.server.common.config import Config
from convserve.server.common.credentials import CredentialFiles
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.registry import open_engine
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.supervisor_protocol import Connect
from convserve.server.metrics.registry import ServerMetrics
from convserve.server.metrics.request_log import RequestLog
from convserve.server.programs.store import ProgramUpload
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.tasks import WorkerInfo
from convserve.server.worker.loop import SupervisorChannel, WorkerLoop
from tests.fuzz.conversations import SMALL_LIMITS, check_answers, conversations, small_graph


async def open_app(folder, lease_seconds=1):
    config = Config(state_dir=folder, cache_entries=100, lease_seconds=lease_seconds, **SMALL_LIMITS).fitted_to_host()
    metrics, arena, (engine, reason) = ServerMetrics(0, [0]), Arena(2**22), open_engine("cpu", 0)
    runtime = Runtime(engine, KernelCache(), config, metrics.devices[0])
    info = WorkerInfo(0, engine.info, reason, runtime.limits, runtime.tensors.worker_id)
    (control, theirs), (front, back) = socket.socketpair(), socket.socketpair()
    socket.send_fds(control, [framed(pickle.dumps(Connect(0, info)))], [back.fileno()])
    loop = WorkerLoop(
        DirectSettings(Scheduler(runtime), RequestLog(metrics), 0, 9), arena.region, SupervisorChannel(theirs)
    )
    threading.Thread(target=lambda: (loop.serve(0), control), daemon=True).start()
    app = AppContext(InheritedState(config, metrics, arena, CredentialFiles(config), {}), 0)
    app.workers.add(info, front)
    graph, (w,) = small_graph()._finished()
    with closing(ProgramUpload(app.programs, "", "net", graph, Policy())) as upload:
        upload.write(memoryview(w.tobytes()))
        upload.commit()
    return app


def frames_in(data):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(data)
        try:
            return Inbox(ours, longest=2**16).read() if data else []
        except ConnectionAbortedError:
            return []


def check_codec(frame):
    """What the quick decoder accepts, protobuf reads alike, unless the request inside is no request."""
    if decoded := decode_frame(frame):
        request_id, head, chunk = decoded
        try:
            request = None if head is None else pb.Request.FromString(head)
        except DecodeError:
            return
        content = {"chunk": bytes(chunk)} if head is None else {"request": request, "first_chunk": bytes(chunk)}
        expected = pb.ClientFrame(request_id=request_id, **content).SerializeToString()
        assert pb.ClientFrame.FromString(frame).SerializeToString() == expected


async def converse(app, frames):
    received, ended_early = [], False

    async def arriving():
        for frame in frames:
            yield frame

    async def write(frame):
        received.append(frame)

    async with asyncio.timeout(20):
        try:
            await exchange.Exchange(app, write, "fuzz", Caller()).run(arriving())
        except InvalidArgumentError:
            ended_early = True
        check_answers(frames, received, ended_early)
        while app.metrics.inflight_bytes.total() or app.metrics.queued[0].total():
            await asyncio.sleep(0.001)
    assert not app.metrics.failures["INTERNAL"].total()


def main():
    exchange._CANCELLATION_SECONDS = 0
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        app, corpus = runner.run(open_app(Path(folder))), Path(folder) / "corpus"
        corpus.mkdir()
        worker_id = app.workers.infos[0].worker_id
        for number, frames in enumerate(conversations(resident_id=f"{worker_id}-0/float32/2x2x3")):
            (corpus / str(number)).write_bytes(b"".join(map(framed, frames)))

        def try_one(data):
            frames = frames_in(data)
            for frame in frames:
                check_codec(frame)
            runner.run(converse(app, frames))

        atheris.Setup([*sys.argv, "-max_len=1024", str(corpus)], try_one)
        atheris.Fuzz()


if __name__ == "__main__":
    main()
