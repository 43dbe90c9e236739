"""The lanes of one front end, of both kinds, and the offer of them to a client."""

from contextlib import AbstractContextManager, nullcontext

from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.frontend.transports.shm_lanes import ShmListener
from convserve.server.frontend.transports.tcp_listener import TcpListener
from convserve.server.frontend.transports.tickets import Tickets
from convserve.server.ipc.lane_port import LanePort
from convserve.server.requests.app import AppContext
from convserve.server.requests.auth import Caller


class Lanes:
    def __init__(self, app: AppContext, port: LanePort | None) -> None:
        self._workers = app.workers
        self._tickets = Tickets()
        self._shm = ShmListener(app, self._tickets)
        self._tcp = TcpListener(app, self._tickets, port) if port else None

    def attach(self, caller: Caller) -> pb.AttachReply:
        if not (self._shm.name or self._tcp):
            return pb.AttachReply()
        ticket, tcp = self._tickets.issue(caller), self._tcp.offer() if self._tcp else None
        gpus = [bytes.fromhex(each.gpu_uuid) for each in self._workers.infos.values() if each.gpu_uuid]
        return pb.AttachReply(
            socket=self._shm.name,
            ticket=ticket,
            proof=self._tickets.proof(ticket),
            tcp=tcp,
            gpus=gpus,
            job_buffers=True,
        )

    def viewed(self, caller: Caller, buffer: pb.SharedBuffer) -> AbstractContextManager[memoryview | None]:
        """Gives None unless this front end made the buffer, and for this identity."""
        regions = self._shm.regions_of(buffer.ticket)
        owner = regions and self._tickets.caller_of(buffer.ticket)
        if regions and owner and owner.identity == caller.identity:
            return regions.viewed(buffer.region)
        return nullcontext()
