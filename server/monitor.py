"""The process that serves metrics and the health port. It answers while workers and front ends are away."""

import asyncio
import pickle
import socket
import threading
from http.server import ThreadingHTTPServer
from typing import Any

import grpc
from prometheus_client import CollectorRegistry, MetricsHandler

from convserve.core.framing import framed
from convserve.server.children import name_process
from convserve.server.config import Config
from convserve.server.exposition import Exposition
from convserve.server.health import Health
from convserve.server.lifecycle import Failed, Ready
from convserve.server.listeners import cannot_listen
from convserve.server.metrics import Metrics


class _Handler(MetricsHandler):
    # For a scraper that stalls.
    timeout = 10


class _Server(ThreadingHTTPServer):
    def handle_error(self, request: Any, client_address: Any) -> None:
        """A scraper that hangs up is no news."""


def run(config: Config, metrics: Metrics, listener: socket.socket | None, control: socket.socket) -> None:
    name_process("mon")
    if listener:
        _Handler.registry = CollectorRegistry()
        _Handler.registry.register(Exposition(config, metrics))
        server = _Server(("", 0), _Handler, bind_and_activate=False)
        server.socket.close()
        server.socket = listener
        threading.Thread(target=server.serve_forever, args=(60,), daemon=True).start()
    asyncio.run(_serve_health(config.health_listen, metrics, control))


async def _serve_health(address: str, metrics: Metrics, control: socket.socket) -> None:
    server = None
    if address != "off":
        server = grpc.aio.server(options=(("grpc.so_reuseport", 1), ("grpc.max_connection_idle_ms", 60_000)))
        Health(server, lambda: bool(metrics.serving.total()))
        try:
            server.add_insecure_port(address)
        except RuntimeError:
            control.sendall(framed(pickle.dumps(Failed(cannot_listen("--health-listen", address)))))
            return
        await server.start()
    control.sendall(framed(pickle.dumps(Ready())))
    control.setblocking(False)
    await asyncio.get_running_loop().sock_recv(control, 1)
    if server:
        await server.stop(None)
