"""The process that owns one device and serves it. The supervisor starts it."""

import asyncio
import faulthandler
import logging
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from convserve.core.errors import ConvError
from convserve.core.messages import MAX_MESSAGE_BYTES, SERVICE
from convserve.server import host
from convserve.server.calls import Desk
from convserve.server.engines.base import EngineUnavailableError
from convserve.server.executor import Executor
from convserve.server.lifecycle import DRAIN_SECONDS, Failed, Orders, Ready, Warmed, configure_logging
from convserve.server.listeners import ListenError, listen_for_grpc, listen_for_metrics
from convserve.server.metrics import Metrics
from convserve.server.service import Service
from convserve.server.staging import Staging
from convserve.server.tasks import Tune

_GRPC_OPTIONS = (
    # By default a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Finds clients that vanished without closing their connection, whose requests hold memory.
    ("grpc.keepalive_time_ms", 60_000),
    # The SDK pings too, and by default that often would get it disconnected.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
)

log = logging.getLogger("convserve.server.worker")


async def serve(orders: Orders, tell: Callable[[object], None]) -> None:
    config, loop, stop = orders.config, asyncio.get_running_loop(), asyncio.Event()

    def request_stop() -> None:
        with suppress(RuntimeError):  # The loop has closed.
            loop.call_soon_threadsafe(stop.set)

    threading.Thread(target=_follow_supervisor, args=(request_stop,), daemon=True).start()
    loop.add_signal_handler(signal.SIGTERM, stop.set)

    metrics = Metrics()
    inflight_bytes = host.memory_bytes() // 2 if config.inflight_bytes is None else config.inflight_bytes
    staging = Staging(config.staging_bytes, inflight_bytes)
    metrics.inflight_bytes.set_function(lambda: staging.held_bytes)
    executor = Executor(config, orders.generation, staging.arena, metrics, on_lost=request_stop)
    identity, reason = executor.device.identity, orders.engine_reason or executor.device.engine_reason
    log.info("using the %s engine on %s, because %s", identity.name, identity.device, reason)
    metrics_listen = listen_for_metrics(metrics, config.metrics_listen)
    await _warm(executor, orders, tell, stop)
    if stop.is_set():
        return

    desk = Desk(executor, staging, metrics)
    server = grpc.aio.server(
        handlers=[Service(desk, config, orders.generation, reason).handler()], options=_GRPC_OPTIONS
    )
    health_service = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    await health_service.set(SERVICE, health_pb2.HealthCheckResponse.SERVING)
    reflection.enable_server_reflection((SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    listen = listen_for_grpc(server, config.listen)
    await server.start()
    log.info("serving on %s, with metrics %s", listen, "off" if metrics_listen == "off" else f"on {metrics_listen}")
    tell(Ready(listen, metrics_listen, identity.name, reason))

    await stop.wait()
    await health_service.enter_graceful_shutdown()
    await desk.drain(DRAIN_SECONDS)
    # Idle streams never end by themselves, so the grace is only for the last replies to leave.
    await server.stop(grace=0.5)
    executor.close(timeout=1.0)


async def _warm(executor: Executor, orders: Orders, tell: Callable[[object], None], stop: asyncio.Event) -> None:
    for index, (problem, policy) in enumerate(orders.warm):
        if stop.is_set():
            return
        try:
            await asyncio.wrap_future(executor.submit(Tune(problem, policy, chosen_only=True)))
            tell(Warmed(index, None))
        except ConvError as error:
            tell(Warmed(index, str(error)))


def _follow_supervisor(request_stop: Callable[[], None]) -> None:
    """The input ends when the supervisor closes it or dies, so no worker outlives its supervisor."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    request_stop()
    time.sleep(DRAIN_SECONDS + 3)
    os._exit(1)


def main() -> None:
    # A crash inside a vendor library then shows where it was called from.
    faulthandler.enable()
    # Ctrl-C reaches the whole process group, and the supervisor answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Libraries print to standard output, which must carry messages only.
    channel = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def tell(message: object) -> None:
        with suppress(BrokenPipeError):
            os.write(channel, pickle.dumps(message))

    orders: Orders = pickle.load(sys.stdin.buffer)
    configure_logging(orders.config.log_level)
    try:
        asyncio.run(serve(orders, tell))
    except (EngineUnavailableError, ListenError) as error:
        tell(Failed(str(error)))
    # The device thread may be inside a kernel or a lost context, which a normal exit would wait for.
    logging.shutdown()
    os._exit(0)


if __name__ == "__main__":
    main()
