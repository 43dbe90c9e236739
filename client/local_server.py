"""Starts a private server as a subprocess, and holds the adapters' default clients."""

import json
import logging
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import weakref
from pathlib import Path
from typing import IO, Any, cast

from convserve.client.api import Client, connect, embedded
from convserve.client.common.config import ClientConfig
from convserve.client.common.keywords import parse_timeout
from convserve.client.gpu.libraries import ordinal_of
from convserve.core.errors import InvalidArgumentError, UnavailableError

# The shortest limit on the path of a Unix socket, which is macOS's.
_MAX_SOCKET_PATH = 103
_STOP_TIMEOUT_SECONDS = 20
_USAGE_EXIT_CODE = 2
# These variables are meant for a server that other programs reach.
_NOT_INHERITED = ("CONVSERVE_TLS_", "CONVSERVE_TOKEN", "CONVSERVE_HEALTH_LISTEN", "CONVSERVE_JOB_DIR")

# By process id, because a thread that holds a lock during a fork does not exist in the child to release it.
_locks: dict[int, threading.Lock] = {}
# By address, or by the GPU's ordinal, or None for the local server.
_default_clients: dict[str | int | None, Client] = {}


def local(*, timeout: float | None = None, **settings: Any) -> Client:
    """Starts a server for this program alone, on the GPU if one is usable, and connects to it.

    Each keyword is a flag of `convserve serve`: `engine="cpu"`, `state_dir=...`. The server stops when the
    client closes or this process ends.
    """
    if os.name != "posix":
        raise UnavailableError("the server runs on Linux and macOS only; use connect() to reach one there")
    timeout = parse_timeout(timeout)
    # Only this user can enter the folder, and so reach the socket.
    folder = Path(tempfile.mkdtemp(prefix="convserve-"))
    if len(bytes(folder / "socket")) > _MAX_SOCKET_PATH:
        folder.rmdir()
        folder = Path(tempfile.mkdtemp(prefix="convserve-", dir="/tmp"))
    flags = {
        "listen": f"unix:{folder / 'socket'}",
        "metrics_listen": "off",
        "log_level": "warning",
        "drain_seconds": 10,
        # With the default job folder, this server would run another server's jobs.
        "job_dir": None if settings.get("state_dir") else folder / "jobs",
        **settings,
    }
    command = [sys.executable, "-P", "-m", "convserve.cli", "serve", "--managed", *_as_flags(flags)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
    # In a session of its own, the server does not get a Ctrl-C that is meant for one call.
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, start_new_session=True
    )
    stop = weakref.finalize(process, _stop, os.getpid(), process, folder)
    try:
        report = json.loads(cast(IO[bytes], process.stdout).readline() or "{}")
        if not report and process.wait() == _USAGE_EXIT_CODE:
            raise InvalidArgumentError(f"convserve serve refuses {' '.join(_as_flags(settings))}; see standard error")
        if "listen" not in report:
            raise UnavailableError(f"the local server did not start: {report.get('error', 'see standard error')}")
    except BaseException:
        stop()
        raise
    return Client(ClientConfig((report["listen"],), timeout), stop)


def default_client(operand: Any = None) -> Client:
    """For adapters given no client: one of CONVSERVE_ADDRESS; or else an embedded one for an operand on a GPU, and for
    any other one of a local server that ends with this process.
    """
    key = os.environ.get("CONVSERVE_ADDRESS") or ordinal_of(operand)
    if key not in _default_clients:
        with _locks.setdefault(os.getpid(), threading.Lock()):
            if key not in _default_clients:
                _default_clients[key] = _open_default(key)
    return _default_clients[key]


def _open_default(key: str | int | None) -> Client:
    if key is None:
        return local()
    if isinstance(key, str):
        return connect(key)
    client = embedded(device=key)
    if (info := client.info()).engine == "cpu":
        logging.getLogger("convserve").warning("GPU arrays are convolved on the CPU, because %s", info.engine_reason)
    return client


def _as_flags(settings: dict[str, Any]) -> list[str]:
    flags = {f"--{name.replace('_', '-')}": value for name, value in settings.items()}
    # Compared with `is`, so that 0, which equals False, is still passed on.
    given = {flag: value for flag, value in flags.items() if value is not None and value is not False}
    return [flag if value is True else f"{flag}={value}" for flag, value in given.items()]


def _stop(owner_pid: int, process: "subprocess.Popen[bytes]", folder: Path) -> None:
    if os.getpid() != owner_pid:
        return
    process.terminate()
    try:
        process.communicate(timeout=_STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()
    shutil.rmtree(folder, ignore_errors=True)
