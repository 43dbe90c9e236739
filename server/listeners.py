"""Opens the gRPC port and the metrics port."""

import ipaddress
import logging
import socket
from contextlib import suppress

import grpc
from prometheus_client import start_http_server

from convserve.server.metrics import Metrics

log = logging.getLogger(__name__)


class ListenError(Exception):
    pass


def listen_for_grpc(server: grpc.aio.Server, address: str) -> str:
    """Returns the address, with the port that was chosen if it was 0."""
    if address.startswith("unix:"):
        _refuse_live_socket(address)
        _bind(server, address)
        return address
    host, port = _split("--listen", address)
    if not _is_loopback(host):
        log.warning("listening on %s with no authentication: anyone who can reach it can use this server", host)
    return f"{host}:{_bind(server, f'{host}:{port}')}"


def listen_for_metrics(metrics: Metrics, address: str) -> str:
    if address == "off":
        return address
    host, port = _split("--metrics-listen", address)
    try:
        server, _ = start_http_server(port, host.strip("[]"), metrics.registry)
    except OSError as error:
        raise ListenError(
            f"cannot serve metrics on {address}: {error.strerror}. If another server is running, "
            "choose another --listen and --metrics-listen, or 'off'"
        ) from error
    return f"{host}:{server.server_port}"


def _bind(server: grpc.aio.Server, address: str) -> int:
    try:
        return server.add_insecure_port(address)
    except RuntimeError as error:
        raise ListenError(
            f"cannot listen on {address}: it is in use, or not an address of this machine. Choose another --listen"
        ) from error


def _split(flag: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16):
        raise ListenError(f"{flag} is {address!r}; write HOST:PORT, or a port alone for loopback")
    return host or "127.0.0.1", int(port)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _refuse_live_socket(address: str) -> None:
    """gRPC would replace the socket file, and so take another server's clients."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.connect(address.removeprefix("unix:").removeprefix("//"))
        raise ListenError(f"cannot listen on {address}: another server is listening there")
