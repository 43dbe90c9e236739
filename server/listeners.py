"""Reserves the gRPC port, and opens the metrics port."""

import errno
import ipaddress
import logging
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from prometheus_client import start_http_server

from convserve.server.metrics import Metrics

log = logging.getLogger(__name__)


class ListenError(Exception):
    pass


def reserve_for_grpc(address: str, held: ExitStack) -> str:
    """Returns the address, with the port that was chosen if it was 0. The front ends then share that port."""
    if address.startswith("unix:"):
        path = Path(address.removeprefix("unix:").removeprefix("//"))
        if not path.parent.is_dir():
            raise ListenError(f"cannot listen on {address}: there is no folder {path.parent}")
        _refuse_live_socket(address, path)
        return address
    host, port = _split("--listen", address)
    if not _is_loopback(host):
        log.warning("listening on %s with no authentication: anyone who can reach it can use this server", host)
    reserved = False
    try:
        for family, *_, where in dict.fromkeys(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)):
            try:
                port, reserved = _reserve(held.enter_context(socket.socket(family)), (where[0], port, *where[2:])), True
            except OSError as error:
                # A name may resolve to a family that this machine lacks.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
    except (OSError, UnicodeError) as error:
        raise cannot_listen(f"{host}:{port}") from error
    if not reserved:
        raise cannot_listen(f"{host}:{port}")
    return f"{host}:{port}"


def cannot_listen(address: str) -> ListenError:
    return ListenError(
        f"cannot listen on {address}: it is in use, or not an address of this machine. Choose another --listen"
    )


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


def _reserve(holder: socket.socket, where: tuple[Any, ...]) -> int:
    """It binds alone, which fails beside any other server, and only then lets sockets that ask for it share."""
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    holder.bind(where)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    return int(holder.getsockname()[1])


def _split(flag: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16) or (":" in host and not host.startswith("[")):
        other = "unix:PATH" if flag == "--listen" else "off"
        raise ListenError(f"{flag} is {address!r}; write HOST:PORT, [IPv6]:PORT, a port alone for loopback, or {other}")
    return host or "127.0.0.1", int(port)


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _refuse_live_socket(address: str, path: Path) -> None:
    """gRPC would replace the socket file, and so take another server's clients."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.connect(str(path))
        raise ListenError(f"cannot listen on {address}: another server is listening there")
