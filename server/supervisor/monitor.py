"""The process that serves metrics and the health port. It answers while workers and front ends are away."""

import asyncio
import pickle
import socket
import threading
import time
from http import HTTPStatus
from http.server import ThreadingHTTPServer
from typing import Any
from urllib.parse import urlsplit

import grpc
from prometheus_client import CollectorRegistry, MetricsHandler

from convserve.core.framing import framed
from convserve.server.common.config import Config
from convserve.server.common.errors import cannot_listen
from convserve.server.common.process import name_process
from convserve.server.frontend.services.health import HealthService
from convserve.server.ipc.supervisor_protocol import Failed, Ready
from convserve.server.metrics.prometheus import PrometheusCollector
from convserve.server.metrics.registry import ServerMetrics

_HEARTBEAT_SECONDS = 1.0
_PATHS = ("/metrics", "/metrics/", "/")


class _Handler(MetricsHandler):
    # For a scraper that stalls.
    timeout = 10

    def do_GET(self) -> None:
        # To an HTTP client of the inference protocol, a 200 on any other path would mean that a model is ready.
        if urlsplit(self.path).path in _PATHS:
            super().do_GET()
        else:
            explanation = "This port serves only /metrics. Everything else is gRPC, on the --listen port"
            self.send_error(HTTPStatus.NOT_FOUND, explain=explanation)


class _Server(ThreadingHTTPServer):
    # When its accepting loop last ran, by time.monotonic().
    last_active = 0.0

    def service_actions(self) -> None:
        self.last_active = time.monotonic()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up is not worth a log line."""


def run(config: Config, metrics: ServerMetrics, listener: socket.socket | None, control: socket.socket) -> None:
    name_process("mon")
    server = None
    if listener:
        _Handler.registry = CollectorRegistry()
        _Handler.registry.register(PrometheusCollector(config, metrics))
        server = _Server(("", 0), _Handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=(_HEARTBEAT_SECONDS,), daemon=True).start()
    asyncio.run(_serve_health(config.health_listen, metrics, control, server))


async def _beat(metrics: ServerMetrics, http_server: _Server | None) -> None:
    """The heartbeat stops if either the event loop or the HTTP server's loop does."""
    while True:
        metrics.monitor_heartbeat[0] = http_server.last_active if http_server else time.monotonic()
        await asyncio.sleep(_HEARTBEAT_SECONDS)


async def _serve_health(
    address: str, metrics: ServerMetrics, control: socket.socket, http_server: _Server | None
) -> None:
    server = None
    if address != "off":
        server = grpc.aio.server(options=(("grpc.so_reuseport", 1), ("grpc.max_connection_idle_ms", 60_000)))
        HealthService(server, lambda: bool(metrics.serving.total()))
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            control.sendall(framed(pickle.dumps(Failed(cannot_listen("--health-listen", address)))))
            return
        await server.start()
    control.sendall(framed(pickle.dumps(Ready())))
    control.setblocking(False)
    beat = asyncio.create_task(_beat(metrics, http_server))
    await asyncio.get_running_loop().sock_recv(control, 1)
    beat.cancel()
    if server:
        await server.stop(None)
