"""Coverage-guided fuzzing of the binary records: `make fuzz`.

One input goes to a TCP lane, and to a worker's direct socket. Both have the handle 1 already, and run in this process.
"""

import asyncio
import itertools
import logging.handlers
import mmap
import socket
import sys
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["convserve"], exclude=["convserve.protos"], enable_loader_override=False):
    from convserve.core.records import ANSWER, CLOSED, DECLINED, OK, SENT_AT, call_record, pack_spans
    from convserve.core.tcp_socket import TcpSocket
    from convserve.server.frontend.transports.header import parse_header
    from convserve.server.frontend.transports.tcp_lane import TcpLane
    from convserve.server.requests import direct
    from tests.fuzz.exchange import open_app

from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.ipc.worker_protocol import DirectCaller, WorkerOp
from convserve.server.requests.auth import Caller
from convserve.server.requests.client_regions import ClientRegions
from convserve.server.requests.reply import build_reply
from tests.fuzz.conversations import calls
from tests.support.raw_lanes import X, scaling

REGION_BYTES = 4096


class Target:
    async def open(self, folder):
        self.app = app = await open_app(folder, lease_seconds=1e6)
        # A lane's thread only logs its faults.
        self.errors = logging.handlers.BufferingHandler(1000)
        self.errors.setLevel(logging.ERROR)
        logging.getLogger("convserve").addHandler(self.errors)
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.own, self.strangers = (ClientRegions(app.workers, app.metrics.shared_bytes, 2**22) for _ in range(2))
        self.region, (other, descriptor) = self.own.map(REGION_BYTES)[0], self.strangers.map(REGION_BYTES)
        self.others_memory = mmap.mmap(descriptor, REGION_BYTES)
        self.others_memory[:] = b"\1" * REGION_BYTES
        put = pb.Request(put={"tensor": {"dtype": pb.DTYPE_FLOAT32, "shape": [1, 1, 1], "values": [3]}})
        self.w_id = (await self.relay(put))[1].tensor.result.id
        # The worker maps a region when a relayed request first uses it.
        for regions, region in ((self.strangers, other), (self.own, self.region)):
            spans = {"operands": [{"region": region}], "results": [{"region": region, "offset": 512}]}
            self.task = (await self.relay(scaling(self.w_id, **spans), regions))[0]
        self.untouched = self.others_memory[:]

    async def relay(self, message, regions=None):
        header = parse_header(message.SerializeToString())
        with closing(header.open(self.app, header.info(Caller(), "fuzz", "grpc"), regions)) as request:
            return direct.prepared_task(request), build_reply(request, await request.run())

    async def try_direct(self, data):
        direct._handles, loop = itertools.count(), asyncio.get_running_loop()
        link = direct.DirectLink(*self.app.workers.available(), DirectCaller(self.own.client, "", "fuzz"))
        link.prepare(self.task)
        await self.app.workers.call_holders(WorkerOp.RENEW, [self.w_id], "")
        with link.take_callers_end() as end:
            end.setblocking(False)
            end.send(SENT_AT.pack(0) + data)
            assert ANSWER.unpack_from(await loop.sock_recv(end, 4096))[0] in (OK, DECLINED, CLOSED)
        assert self.others_memory[:] == self.untouched

    async def try_tcp(self, data):
        direct._handles, loop, ended = itertools.count(), asyncio.get_running_loop(), asyncio.Event()
        with socket.create_connection(self.listener.getsockname()) as client:
            TcpLane(self.app, TcpSocket(self.listener.accept()[0]), Caller(), ended.set)
            client.setblocking(False)
            first = scaling(self.w_id, wants_handle=True).SerializeToString()
            client.send(call_record(0, None, first, X.nbytes) + X.tobytes())
            await loop.sock_recv(client, 2**16)
            client.send(data)
            # A lane takes the end of its input for a cancellation, so it first gets a moment to answer.
            with suppress(TimeoutError, ConnectionError):
                await asyncio.wait_for(loop.sock_recv(client, 2**16), 0.01)
        await ended.wait()

    async def try_one(self, data):
        async with asyncio.timeout(20):
            await self.try_direct(data)
            await self.try_tcp(data)
            while self.app.metrics.inflight_bytes.total() or self.app.metrics.queued[0].total():
                await asyncio.sleep(0.001)
        assert not self.app.metrics.failures["INTERNAL"].total()
        assert not self.errors.buffer, self.errors.buffer[0].exc_info

    def seeds(self):
        yield call_record(1, 50, pack_spans([(self.region, 0), (self.region, 512)]) + self.w_id.encode())
        yield call_record(1, 50, self.w_id.encode(), X.nbytes) + X.tobytes()
        for kind, call in calls(chunked=False):
            yield call_record(0, None, pb.Request(wants_handle=True, **{kind: call}).SerializeToString())


def main():
    with tempfile.TemporaryDirectory() as folder, asyncio.Runner() as runner:
        target, corpus = Target(), Path(folder) / "corpus"
        runner.run(target.open(Path(folder)))
        corpus.mkdir()
        for number, seed in enumerate(target.seeds()):
            (corpus / str(number)).write_bytes(seed)
        atheris.Setup([*sys.argv, "-max_len=1024", str(corpus)], lambda data: runner.run(target.try_one(data)))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
