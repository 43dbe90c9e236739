"""Opens jobs.sqlite: for writing where the disk allows that, and else for reading alone."""

import errno
import fcntl
import logging
import os
import shutil
import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from convserve.core.errors import OverloadedError
from convserve.server.common import files, logs
from convserve.server.jobs import schema

_BUSY_SECONDS, _MIN_PAUSE_SECONDS, _MAX_PAUSE_SECONDS = 20, 0.0005, 0.01
_CANNOT_WRITE = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)
# The log takes the new tables and the freed pages of the old ones, and then the database grows.
_MIGRATION_ROOM_FACTOR = 3
BUSY = "the server's job database is busy; try again"

log = logging.getLogger(__name__)


def is_write_failure(error: BaseException) -> bool:
    """As a full or read-only disk causes."""
    return isinstance(error, OSError) or getattr(error, "sqlite_errorcode", 0) & 0xFF in _CANNOT_WRITE


@contextmanager
def transaction(database: sqlite3.Connection, durably: bool = True) -> Iterator[None]:
    """The caller holds `Connections.write_lock`."""
    database.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
    database.execute("BEGIN IMMEDIATE")
    try:
        yield
        database.commit()
    finally:
        database.rollback()


class Connections:
    """Keeps one connection for each thread."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._path = self._folder / "jobs.sqlite"
        self._wal, self._shm = (self._folder / f"jobs.sqlite-{suffix}" for suffix in ("wal", "shm"))
        self._local = threading.local()
        # A process's connections share one mapping of the -shm file, so no writer may inherit a read-only one.
        self._opening = threading.RLock()

    def exists(self) -> bool:
        return hasattr(self._local, "database") or self._path.exists()

    @contextmanager
    def write_lock(self) -> Iterator[None]:
        """Excludes every other thread and process that writes. It is re-entrant, and needs no room on the disk.

        SQLite's own write lock is released before the checkpoint that follows a commit. Before SQLite 3.51.3, a write
        that resets the log while another connection starts a checkpoint can lose transactions (the WAL-reset bug).
        """
        if getattr(self._local, "has_lock", False):
            yield
            return
        files.make_folder(self._folder)
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            _wait_for_lock(descriptor)
            self._local.has_lock = True
            yield
        finally:
            self._local.has_lock = False
            os.close(descriptor)

    def writer(self) -> sqlite3.Connection:
        """Creates or migrates the database if need be."""
        if not hasattr(self._local, "database"):
            self._local.database = self._open()
        database: sqlite3.Connection = self._local.database
        return database

    @contextmanager
    def reader(self) -> Iterator[tuple[sqlite3.Connection, int]]:
        """Yields a connection and the format's version, which is an earlier one if the disk allowed no migration."""
        database = None
        try:
            database = self.writer()
        except (OSError, sqlite3.Error) as error:
            if not is_write_failure(error):
                raise
        if database:
            yield database, schema.FORMAT_VERSION
        else:
            # Not kept, so that writing resumes as soon as the disk allows.
            with self._opening, closing(self._open_read_only()) as database:
                yield database, schema.version_of(database)

    def _open(self) -> sqlite3.Connection:
        files.make_folder(self._folder)
        # SQLite would open such a file for reading, without a word and for good.
        if not all(os.access(path, os.W_OK) for path in (self._folder, self._path) if path.exists()):
            raise OSError(errno.EROFS, "it is read-only")
        if not _size(self._path):
            self._preserve_log()
        database = self._connect()
        try:
            with self._opening:
                version = schema.version_of(database)
            if version != schema.FORMAT_VERSION:
                with self.write_lock():
                    self._upgrade(database)
        except BaseException:
            database.close()
            raise
        return database

    def _preserve_log(self) -> None:
        """SQLite deletes the log of an empty database, though it may hold the only record of the newest jobs."""
        with self.write_lock():
            if not _size(self._path) and _size(self._wal):
                kept = self._wal.rename(f"{self._wal}.{time.time_ns()}")
                log.error("the job database is empty or missing; its log is kept", extra=logs.fields(path=kept))

    def _upgrade(self, database: sqlite3.Connection) -> None:
        # Read again, since another process may have been quicker.
        version = schema.version_of(database)
        if version == 0:
            database.execute("PRAGMA journal_mode = WAL")
            with transaction(database):
                schema.create(database)
        elif version == 1:
            if shutil.disk_usage(self._folder).free < _MIGRATION_ROOM_FACTOR * (_size(self._path) + _size(self._wal)):
                raise OSError(errno.ENOSPC, "its disk lacks the room to upgrade the database")
            with closing(self._connect()) as source, transaction(database):
                schema.migrate(database, source)
            log.info("the job database is upgraded", extra=logs.fields(format=schema.FORMAT_VERSION))

    def _open_read_only(self) -> sqlite3.Connection:
        """Creates and changes no file, and still sees the transactions that are only in the log."""
        if not _size(self._wal) or not _size(self._path):
            return self._connect("mode=ro&immutable=1")
        if self._shm.exists():
            return self._connect("mode=ro&readonly_shm=1")
        # In exclusive mode SQLite indexes the log in memory. A read-only file cannot take that lock, hence unix-none.
        database = self._connect("mode=ro&vfs=unix-none")
        database.execute("PRAGMA locking_mode = EXCLUSIVE")
        return database

    def _connect(self, options: str = "") -> sqlite3.Connection:
        database = sqlite3.connect(f"{self._path.as_uri()}?{options}", _BUSY_SECONDS, isolation_level=None, uri=True)
        # Damaged text is then found by its row's checksum, and does not fail the whole query.
        database.text_factory = lambda data: data.decode(errors="replace")
        return database


def _wait_for_lock(descriptor: int) -> None:
    deadline, pause = time.monotonic() + _BUSY_SECONDS, _MIN_PAUSE_SECONDS
    while time.monotonic() < deadline:
        with suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(pause)
        pause = min(2 * pause, _MAX_PAUSE_SECONDS)
    raise OverloadedError(BUSY)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
