"""One front end, from its fork to its exit."""

import asyncio
import ctypes
import gc
import itertools
import pickle
import socket
import time
from collections.abc import Mapping
from contextlib import suppress

import grpc
from grpc_reflection.v1alpha import reflection

from convserve.core.messages import MAX_MESSAGE_BYTES, SERVICE
from convserve.server.arena import Arena
from convserve.server.children import exit_now, name_process
from convserve.server.config import Config, StartupError
from convserve.server.frontend.crew import Crew
from convserve.server.frontend.desk import Desk
from convserve.server.frontend.doorman import Doorman
from convserve.server.frontend.lanes import Lanes
from convserve.server.frontend.pipe import Pipe
from convserve.server.frontend.service import Service
from convserve.server.health import HEALTH_SERVICE, Health
from convserve.server.lifecycle import Drain, Facts, Failed, Gone, Join, Listen, Ready
from convserve.server.listeners import cannot_listen
from convserve.server.metrics import Metrics
from convserve.server.tasks import Ask

_GRPC_OPTIONS = (
    # The front ends share one port. The supervisor has made sure that no other server has it.
    ("grpc.so_reuseport", 1),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Finds clients that vanished without closing their connection.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # The SDK pings too, and by default that often would get it disconnected.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_HEAP_BYTES = 32 * 2**20
_LAST_REPLIES_SECONDS = 0.5
_ROUND_SECONDS = 0.25


def run(
    config: Config, metrics: Metrics, arena: Arena, facts: Mapping[int, Facts], row: int, control: socket.socket
) -> None:
    name_process(f"f{row}")
    _keep_freed_memory()
    metrics.take_row(row)
    asyncio.run(_Frontend(config, metrics, arena, Crew(config, metrics, facts)).serve(control))


class _Frontend:
    def __init__(self, config: Config, metrics: Metrics, arena: Arena, crew: Crew) -> None:
        self._config = config
        self._metrics = metrics
        self._arena = arena
        self._crew = crew
        self._left_behind = arena.take_row(metrics.row)
        self._may_listen, self._must_drain = asyncio.Event(), asyncio.Event()

    async def serve(self, control: socket.socket) -> None:
        self._control = Pipe(control, self._obey, on_closed=exit_now, wants_descriptors=True)
        await self._may_listen.wait()
        try:
            desk = Desk(self._config, self._crew, self._arena, self._metrics)
            server = await self._listen(desk)
        except StartupError as error:
            self._control.send(pickle.dumps(Failed(str(error))))
            exit_now(1)
        # What exists now lasts, and a collection that went through it would stall requests.
        gc.freeze()
        async with asyncio.TaskGroup() as chores:
            chores.create_task(self._make_rounds(desk))
            chores.create_task(self._reclaim_arena())
            self._control.send(pickle.dumps(Ready()))
            await self._must_drain.wait()
            await desk.drain()
            await server.stop(grace=_LAST_REPLIES_SECONDS)
            exit_now()

    async def _listen(self, desk: Desk) -> grpc.aio.Server:
        address, credentials = self._config.listen, desk.access.server_credentials()
        server = grpc.aio.server(
            handlers=[Service(desk, Lanes(desk)).handler()],
            interceptors=[Doorman(desk)] if self._config.token_file else [],
            options=_GRPC_OPTIONS,
        )
        Health(server, desk.is_serving)
        reflection.enable_server_reflection((SERVICE, HEALTH_SERVICE, reflection.SERVICE_NAME), server)
        try:
            server.add_secure_port(address, credentials) if credentials else server.add_insecure_port(address)
        except RuntimeError:
            raise StartupError(cannot_listen("--listen", address)) from None
        await server.start()
        return server

    def _obey(self, data: bytes) -> None:
        match pickle.loads(data):
            case Join(facts=facts):
                try:
                    self._crew.join(facts, socket.socket(fileno=self._control.take_descriptor()))
                except OSError as error:
                    # Otherwise it would never reach that worker.
                    self._control.send(pickle.dumps(Failed(f"a front end cannot reach its worker: {error}")))
                    exit_now(1)
            case Gone(device, why):
                self._crew.leave(device, why)
            case Listen():
                self._may_listen.set()
            case Drain():
                self._must_drain.set()

    async def _make_rounds(self, desk: Desk) -> None:
        looked = time.monotonic()
        for pulse in itertools.count():
            self._metrics.pulses[self._metrics.row] = pulse
            desk.access.refresh()
            if time.monotonic() - looked >= self._config.stall_seconds:
                looked = time.monotonic()
                for stream in list(desk.streams):
                    stream.look_for_stalls()
            await asyncio.sleep(_ROUND_SECONDS)

    async def _reclaim_arena(self) -> None:
        """A worker that answers this front end has finished with the buffers of the one that it replaces."""
        if self._left_behind:
            pings = (link.ask(Ask.RENEW, [], "") for link in self._crew.links())
            await asyncio.gather(*pings, return_exceptions=True)
            for offset, nbytes in self._left_behind:
                self._arena.rejoin(offset, nbytes)


def _keep_freed_memory() -> None:
    """glibc would hand each chunk's buffers back to the system, and the next chunk would fault them in again."""
    with suppress(AttributeError, OSError):
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _KEPT_HEAP_BYTES)
