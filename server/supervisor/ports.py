"""Takes the server's ports. The supervisor holds them, so that they last while its children come and go."""

import errno
import ipaddress
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from convserve.server.common.config import Config
from convserve.server.common.errors import StartupError, cannot_listen
from convserve.server.ipc.lane_port import LanePort


def reserve_for_grpc(flag: str, address: str, resources: ExitStack) -> str:
    """Returns the address, with the port that was chosen if it was 0. The children then share that port."""
    if address.startswith("unix:"):
        path = Path(address.removeprefix("unix:").removeprefix("//"))
        if not path.parent.is_dir():
            raise StartupError(f"cannot listen on {address}: there is no folder {path.parent}")
        _refuse_live_socket(address, path)
        return address
    host, port = _split(flag, address)
    reserved = False
    try:
        for family, *_, where in dict.fromkeys(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)):
            try:
                port, reserved = (
                    _reserve(resources.enter_context(socket.socket(family)), (where[0], port, *where[2:])),
                    True,
                )
            except OSError as error:
                # A name may resolve to a family that this machine lacks.
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
    except (OSError, UnicodeError) as error:
        raise StartupError(cannot_listen(flag, f"{host}:{port}")) from error
    if not reserved:
        raise StartupError(cannot_listen(flag, f"{host}:{port}"))
    return f"{host}:{port}"


def listen_for_metrics(address: str, resources: ExitStack) -> tuple[socket.socket | None, str]:
    if address == "off":
        return None, address
    host, port = _split("--metrics-listen", address)
    try:
        family, *_, where = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
        both = family == socket.AF_INET6 and socket.has_dualstack_ipv6()
        listener = resources.enter_context(socket.create_server(where, family=family, dualstack_ipv6=both))
    except (OSError, UnicodeError) as error:
        raise StartupError(
            f"cannot serve metrics on {address}: {str(getattr(error, 'strerror', error)).partition(' (')[0]}. "
            "If another server is running, choose another --listen and --metrics-listen, or 'off'"
        ) from error
    return listener, f"{host}:{listener.getsockname()[1]}"


def listen_for_lanes(config: Config, resources: ExitStack) -> LanePort | None:
    """Listens on the host of --listen, and so no wider than gRPC."""
    if config.lane_port == "off" or config.listen.startswith("unix:"):
        return None
    if not (config.lane_port.isdecimal() and int(config.lane_port) < 2**16):
        raise StartupError(f"--lane-port is {config.lane_port!r}; write a port, 0 for any free one, or off")
    host, port = _split("--listen", config.listen)[0].strip("[]"), int(config.lane_port)
    listeners: list[socket.socket] = []
    for family, *_, where in dict.fromkeys(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)):
        both = where[0] == "::" and socket.has_dualstack_ipv6()
        try:
            listener = socket.create_server((where[0], port, *where[2:]), family=family, dualstack_ipv6=both)
        except OSError as error:
            # A name may resolve to a family that this machine lacks.
            if error.errno in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT) or (listeners and config.lane_port == "0"):
                continue
            raise StartupError(
                f"cannot listen for TCP lanes on port {port}: {os.strerror(error.errno or 0)}. "
                "Choose another --lane-port, 0 for any free one, or 'off'"
            ) from error
        listeners.append(resources.enter_context(listener))
        port = listener.getsockname()[1]
    return LanePort(listeners, config.frontends or 1) if listeners else None


def is_private(address: str) -> bool:
    """Whether only this machine can reach the address."""
    if address.startswith("unix:"):
        return True
    host = _split("--listen", address)[0]
    with suppress(ValueError):
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    return host == "localhost"


def _reserve(reservation: socket.socket, where: tuple[Any, ...]) -> int:
    """Binds exclusively, which fails beside any other server, and only then lets the children share the port."""
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
    reservation.bind(where)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, False)
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, True)
    return int(reservation.getsockname()[1])


def _split(flag: str, address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16) or (":" in host and not host.startswith("[")):
        other = "unix:PATH" if flag == "--listen" else "off"
        raise StartupError(
            f"{flag} is {address!r}; write HOST:PORT, [IPv6]:PORT, a port alone for loopback, or {other}"
        )
    return host or "127.0.0.1", int(port)


def _refuse_live_socket(address: str, path: Path) -> None:
    """gRPC would replace the socket file, and so take another server's clients."""
    with socket.socket(socket.AF_UNIX) as probe, suppress(OSError):
        probe.connect(str(path))
        raise StartupError(f"cannot listen on {address}: another server is listening there")
