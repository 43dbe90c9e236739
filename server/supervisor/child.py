"""Forks a child and talks to it. With no GPU and only the log relay's threads, the supervisor can always fork."""

import logging
import os
import pickle
import signal
import socket
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NoReturn

from convserve.core.framing import Inbox, framed, send_with_descriptor
from convserve.server.common.process import die_with_parent, exit_now

_SEND_SECONDS = 30.0

log = logging.getLogger(__name__)


class ChildProcess:
    _controls: ClassVar[set[socket.socket]] = set()

    def __init__(self, run: Callable[[socket.socket], object]) -> None:
        """`run` is called in the new process, with its end of the socket."""
        self.control, theirs = socket.socketpair()
        self.control.settimeout(_SEND_SECONDS)
        self._inbox = Inbox(self.control)
        self._controls.add(self.control)
        self._status: int | None = None
        supervisor = os.getpid()
        with theirs:
            try:
                self.pid = os.fork()
            except OSError:
                self.disconnect()
                raise
            if not self.pid:
                _run_child(run, theirs, supervisor)

    def send(self, message: object, descriptor: int | None = None) -> None:
        data = framed(pickle.dumps(message))
        try:
            sent = 0 if descriptor is None else send_with_descriptor(self.control, data, descriptor)
            self.control.sendall(data[sent:])
        except ConnectionError:
            pass  # `receive` will report that the child has ended.
        except OSError:
            # A child that has missed a message would act on stale state.
            self.kill()

    def receive(self) -> list[Any]:
        """Raises ConnectionError once the child has ended."""
        return list(map(pickle.loads, self._inbox.read()))

    def disconnect(self) -> None:
        self._controls.discard(self.control)
        self.control.close()

    def kill(self) -> None:
        if self._status is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self, seconds: float) -> int | None:
        """Returns the exit code, or minus the signal that ended the child, or None if it is still running."""
        deadline = time.monotonic() + seconds
        while self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            if pid:
                self._status = os.waitstatus_to_exitcode(status)
            elif time.monotonic() >= deadline:
                break
            else:
                time.sleep(0.002)
        return self._status


def exec_worker(descriptors: Sequence[int], control: socket.socket) -> NoReturn:
    """Starts a new interpreter, since BLAS and vendor libraries do not all survive a fork."""
    for descriptor in (control.fileno(), *descriptors):
        os.set_inheritable(descriptor, True)
    # OpenBLAS's idle threads would spin for 0.1 s, on cores that the CPU engine's own threads need.
    environment = {"OPENBLAS_THREAD_TIMEOUT": "20", **os.environ}
    command = [sys.executable, "-P", "-m", "convserve.server.worker", str(control.fileno())]
    os.execve(sys.executable, command, environment)


def _run_child(run: Callable[[socket.socket], object], control: socket.socket, supervisor: int) -> NoReturn:
    try:
        # Ctrl-C and systemd signal the whole group, and only the supervisor should react.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)
        die_with_parent()
        for inherited in ChildProcess._controls:
            inherited.close()
        # Libraries print to standard output, which belongs to whoever started the server.
        os.dup2(2, 1)
        if os.getppid() == supervisor:
            run(control)
    except BaseException:
        log.exception("a process of the server failed")
        exit_now(1)
    exit_now()
