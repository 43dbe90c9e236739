"""Keeps a standard error that nobody reads from blocking the server.

It replaces descriptor 2 with a pipe that the supervisor always drains. The children inherit that pipe, so what gRPC,
vendor libraries and faulthandler write is covered as well as Python's logging.
"""

import fcntl
import logging
import os
import queue
import select
import stat
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from convserve.server.common import logs

_BUFFER_BYTES = 2**20
_READ_BYTES = 2**16
_FLUSH_SECONDS = 2.0


class LogRelay:
    """Its threads take no lock that a forked child uses, so the supervisor can still fork at any time."""

    def __init__(self) -> None:
        # Each chunk follows the number of lines that were dropped before it. An empty chunk is the last.
        self._chunks: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        # Each of these is changed by one thread only.
        self._queued_bytes = self._overflowed_lines = 0
        self._written_bytes = self._refused_lines = 0

    @property
    def dropped_lines(self) -> int:
        return self._overflowed_lines + self._refused_lines

    @contextmanager
    def running(self) -> Iterator[None]:
        # A file has no reader to wait for. On macOS, system libraries abort in a fork of a process with threads.
        if sys.platform != "linux" or stat.S_ISREG(os.fstat(2).st_mode):
            yield
            return
        destination, (source, sink) = os.dup(2), os.pipe()
        with suppress(OSError):
            fcntl.fcntl(sink, fcntl.F_SETPIPE_SZ, _BUFFER_BYTES)
        # The children must not block even while the supervisor is frozen.
        os.set_blocking(sink, False)
        os.dup2(sink, 2)
        os.close(sink)
        writer = threading.Thread(target=self._write, args=(destination,), daemon=True)
        writer.start()
        threading.Thread(target=self._read, args=(source,), daemon=True).start()
        try:
            yield
        finally:
            os.dup2(destination, 2)
            writer.join(_FLUSH_SECONDS)

    def _read(self, source: int) -> None:
        dropped, is_mid_line, skips_line = 0, False, False
        while chunk := os.read(source, _READ_BYTES):
            # Lines are dropped whole, although a read may end in the middle of one.
            *whole, rest = chunk.split(b"\n")
            for line in [*(each + b"\n" for each in whole), *filter(None, [rest])]:
                room = _BUFFER_BYTES - (self._queued_bytes - self._written_bytes)
                if not is_mid_line:
                    skips_line = room <= 0
                    if skips_line:
                        dropped += 1
                        self._overflowed_lines += 1
                is_mid_line = not line.endswith(b"\n")
                # The second limit is for output that has no line ends.
                if not skips_line and room > -_BUFFER_BYTES:
                    self._queued_bytes += len(line)
                    self._chunks.put((dropped, line))
                    dropped = 0
        self._chunks.put((dropped, b""))

    def _write(self, destination: int) -> None:
        while True:
            dropped, chunk = self._chunks.get()
            try:
                if dropped:
                    notice = logs.format_line(logging.WARNING, "standard error was not read", dropped_lines=dropped)
                    _write_all(destination, f"{notice}\n".encode())
                _write_all(destination, chunk)
            except OSError:
                self._refused_lines += chunk.count(b"\n")
            if not chunk:
                return
            self._written_bytes += len(chunk)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])
