"""One front end, from its fork to its exit."""

import asyncio
import ctypes
import gc
import logging
import os
import signal
import socket
from contextlib import suppress
from typing import NoReturn

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from convserve.core.messages import MAX_MESSAGE_BYTES, SERVICE
from convserve.server.arena import Arena
from convserve.server.frontend.desk import Desk
from convserve.server.frontend.lanes import Lanes
from convserve.server.frontend.link import Link
from convserve.server.frontend.service import Service
from convserve.server.lifecycle import DRAIN_SECONDS, Orders
from convserve.server.listeners import cannot_listen
from convserve.server.metrics import Metrics
from convserve.server.tasks import Ask, Drain, Open

_GRPC_OPTIONS = (
    # The front ends share one port. The worker has made sure that no other server has it.
    ("grpc.so_reuseport", 1),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Finds clients that vanished without closing their connection, whose requests hold memory.
    ("grpc.keepalive_time_ms", 60_000),
    # The SDK pings too, and by default that often would get it disconnected.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_HEAP_BYTES = 32 * 2**20
_LAST_REPLIES_SECONDS = 0.5

log = logging.getLogger(__name__)


def run(orders: Orders, connection: socket.socket, arena: Arena, metrics: Metrics) -> NoReturn:
    # Until there is something to drain.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _keep_freed_memory()
    try:
        asyncio.run(_serve(orders, connection, arena, metrics))
    except BaseException:
        log.exception("a front end failed")
    _exit()


async def _serve(orders: Orders, connection: socket.socket, arena: Arena, metrics: Metrics) -> None:
    link = Link(connection, metrics.queued, orders.config.queue_length, on_closed=_exit)
    facts = await link.orders.get()
    if not isinstance(facts, Open):
        _exit()
    desk = Desk(orders.config, facts, link, arena, metrics)
    server = grpc.aio.server(handlers=[Service(desk, Lanes(desk), orders.generation).handler()], options=_GRPC_OPTIONS)
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection((SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    try:
        server.add_insecure_port(facts.listen)
    except RuntimeError:
        link.tell(Ask.REPORT, 0, str(cannot_listen(facts.listen)))
        await link.orders.get()
        _exit()
    await server.start()
    # What exists now lasts, and a collection that went through it would stall requests.
    gc.freeze()
    asyncio.get_running_loop().add_signal_handler(
        signal.SIGTERM, link.orders.put_nowait, Drain("the server is stopping")
    )
    link.tell(Ask.REPORT, 0, None)

    order = await link.orders.get()
    await health_service.enter_graceful_shutdown()
    await desk.drain(order.why if isinstance(order, Drain) else "", DRAIN_SECONDS)
    # Idle streams never end by themselves, so the grace is only for the last replies to leave.
    await server.stop(grace=_LAST_REPLIES_SECONDS)
    _exit()


def _keep_freed_memory() -> None:
    """glibc would hand each chunk's buffers back to the system, and the next chunk would fault them in again."""
    with suppress(AttributeError, OSError):
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _KEPT_HEAP_BYTES)


def _exit() -> NoReturn:
    logging.shutdown()
    os._exit(0)
