"""Compiled kernels, in memory and on disk, so that a restart runs no compiler."""

import hashlib
import logging
import os
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from convserve.server.common import files

# A file holds this line, the SHA-256 of its key and its kernel, and the kernel. Any other file is a miss.
_FORMAT = b"convserve kernel 1\n"
_MAX_MEMORY_BYTES = 128 * 2**20
_MAX_DISK_BYTES = 2**30

log = logging.getLogger(__name__)


class KernelCache:
    """A thread-safe cache. The tuner discards most kernels, so only those used inside `persisting` reach the disk."""

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._recent: OrderedDict[str, bytes] = OrderedDict()
        self._recent_bytes = 0
        self._persisting_thread: int | None = None

    @contextmanager
    def persisting(self) -> Iterator[None]:
        """Writes to disk the kernels that this thread gets or puts inside the block. For one thread at a time."""
        outer, self._persisting_thread = self._persisting_thread, threading.get_ident()
        try:
            yield
        finally:
            self._persisting_thread = outer

    def get(self, key: str) -> bytes | None:
        """Returns the kernel, or None for a miss. The key must name everything that the kernel depends on."""
        with self._lock:
            kernel = self._recent.get(key)
        stored = self._read(key) if kernel is None or self._is_persisting else None
        if stored is not None:
            return stored
        if kernel is not None:
            self.put(key, kernel)
        return kernel

    def put(self, key: str, kernel: bytes) -> None:
        with self._lock:
            self._recent_bytes += len(kernel) - len(self._recent.pop(key, b""))
            self._recent[key] = kernel
            while self._recent_bytes > _MAX_MEMORY_BYTES:
                self._recent_bytes -= len(self._recent.popitem(last=False)[1])
        if self._folder is not None and self._is_persisting:
            try:
                files.write_atomic(_file(self._folder, key), _header(key, kernel) + kernel)
                _trim(self._folder)
            except OSError as error:
                log.warning("a compiled kernel will not outlast this worker: %s", error)

    def folder_for(self, library: str) -> Path | None:
        """A private folder for a library that keeps kernels itself. None if it cannot be made."""
        if self._folder is None:
            return None
        try:
            files.make_folder(self._folder / library)
        except OSError:
            return None
        return self._folder / library

    @property
    def _is_persisting(self) -> bool:
        return self._persisting_thread == threading.get_ident()

    def _read(self, key: str) -> bytes | None:
        if self._folder is None:
            return None
        path = _file(self._folder, key)
        try:
            content = path.read_bytes()
        except OSError:
            return None
        kernel = content[len(_header(key, b"")) :]
        if not content.startswith(_header(key, kernel)):
            log.warning("ignoring %s: it is damaged, or from another version", path)
            return None
        with suppress(OSError):
            os.utime(path)
        return kernel


def _file(folder: Path, key: str) -> Path:
    return folder / hashlib.sha256(key.encode()).hexdigest()[:32]


def _header(key: str, kernel: bytes) -> bytes:
    return _FORMAT + hashlib.sha256(key.encode() + kernel).digest()


def _trim(folder: Path) -> None:
    """Removes the least recently used files."""
    found = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            if entry.is_file():
                found.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    room = _MAX_DISK_BYTES
    for _, size, path in sorted(found, reverse=True):
        room -= size
        if room < 0:
            Path(path).unlink(missing_ok=True)
