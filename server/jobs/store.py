"""The jobs and their items, in SQLite. Items arrive and end in order, so two counts say how far a job has come."""

import os
import secrets
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from convserve.core.errors import ConvError, JobNotFoundError, OverloadedError, StorageError
from convserve.server import files, host

FORMAT_VERSION = 1

_Outcome = TypeVar("_Outcome")

_BUSY_SECONDS = 20
_BALLAST_BYTES = 4 * 2**20
_NO_ROOM = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
# The blobs are messages of the contract, which only ever gains fields.
_SCHEMA = (
    """CREATE TABLE jobs (
        id TEXT PRIMARY KEY, owner TEXT NOT NULL, key TEXT NOT NULL, spec BLOB NOT NULL,
        created REAL NOT NULL, changed REAL NOT NULL, boot TEXT NOT NULL, state TEXT NOT NULL,
        items INTEGER NOT NULL, finished INTEGER NOT NULL, failed INTEGER NOT NULL,
        first_failure TEXT NOT NULL, obstacle TEXT NOT NULL,
        input_bytes INTEGER NOT NULL, result_bytes INTEGER NOT NULL, row_bytes INTEGER NOT NULL,
        charge INTEGER NOT NULL,
        sum BLOB, sum_slot INTEGER, slot_checksum INTEGER,
        UNIQUE (owner, key))""",
    "CREATE INDEX jobs_by_state ON jobs (state, changed)",
    """CREATE TABLE items (
        job TEXT NOT NULL, number INTEGER NOT NULL, header BLOB NOT NULL, result BLOB NOT NULL,
        input_at INTEGER NOT NULL, result_at INTEGER NOT NULL, failed INTEGER NOT NULL,
        PRIMARY KEY (job, number)) WITHOUT ROWID""",
    f"PRAGMA user_version = {FORMAT_VERSION}",
)


class State(StrEnum):
    UPLOADING = "uploading"
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"
    FAILED = "failed"


class JobRow(NamedTuple):
    id: str
    owner: str
    key: str
    # A JobSpec.
    spec: bytes
    created: float
    # When it last gained items, or ended.
    changed: float
    # Of the machine, when the upload began. Its bytes are synced only at its end, so it cannot outlast that boot.
    boot: str
    state: str = State.UPLOADING
    items: int = 0
    finished: int = 0
    failed: int = 0
    first_failure: str = ""
    obstacle: str = ""
    # The lengths of its spool files. That of the inputs is 0 once they have been removed.
    input_bytes: int = 0
    result_bytes: int = 0
    # About what its items take in the database.
    row_bytes: int = 0
    # Against its owner's quota.
    charge: int = 0
    # For a job that sums: the JobTensor of its result, and which of two slots has the sum of the finished items.
    sum: bytes | None = None
    sum_slot: int | None = None
    slot_checksum: int | None = None

    @property
    def has_ended(self) -> bool:
        return self.state not in (State.UPLOADING, State.RUNNING)


class ItemRow(NamedTuple):
    job: str
    number: int
    # A JobItem, and a JobResult that lacks its checksum until the item has finished.
    header: bytes
    result: bytes
    input_at: int
    result_at: int
    failed: bool


@contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except ConvError:
        raise
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
            raise OverloadedError("the server's job database is busy; try again") from error
        raise StorageError(f"the server's job database cannot be used: {error}") from error
    except OSError as error:
        raise StorageError(f"the server's job folder cannot be used: {error.strerror}") from error


class Store:
    """For any thread of any process. Nothing is written until the first job comes."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "jobs.sqlite"
        self._ballast = folder / "ballast"
        self._local = threading.local()

    def exists(self) -> bool:
        return hasattr(self._local, "database") or self._path.exists()

    @contextmanager
    def changing(self, durably: bool = True) -> Iterator[None]:
        """Every change is inside this. Any change survives its process; a durable one survives the machine too."""
        database = self._database()
        database.execute(f"PRAGMA synchronous = {'FULL' if durably else 'NORMAL'}")
        database.execute("BEGIN IMMEDIATE")
        try:
            yield
            database.commit()
        finally:
            database.rollback()

    def has_ballast(self) -> bool:
        return self._ballast.exists()

    def lay_ballast(self) -> None:
        files.write_whole(self._ballast, os.urandom(_BALLAST_BYTES))

    def with_room(self, work: Callable[[], _Outcome]) -> _Outcome:
        """On a full disk even deleting a job would fail, so a file is kept for giving up then."""
        try:
            return work()
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in _NO_ROOM or not self.has_ballast():
                raise
        self._ballast.unlink(missing_ok=True)
        return work()

    def jobs(self, condition: str, *values: object) -> list[JobRow]:
        return [JobRow(*row) for row in self.rows(f"SELECT * FROM jobs WHERE {condition}", *values)]

    def job(self, job_id: str, owner: str | None = None) -> JobRow:
        for job in self.jobs("id = ?", job_id):
            if owner in (None, job.owner):
                return job
        raise JobNotFoundError(
            "there is no such job: it was deleted, has expired, or belongs to another identity. "
            "`convserve job list` shows your ids"
        )

    def items(self, job: JobRow, start: int, end: int, most: int, failures_only: bool = False) -> list[ItemRow]:
        query = (
            "SELECT * FROM items WHERE job = ? AND number >= ? AND number < ? AND failed >= ? ORDER BY number LIMIT ?"
        )
        return [ItemRow(*row) for row in self.rows(query, job.id, start, end, failures_only, most)]

    def rows(self, query: str, *values: object) -> list[Any]:
        return self._database().execute(query, values).fetchall() if self.exists() else []

    def add_job(self, owner: str, key: str, spec: bytes, charge: int) -> JobRow:
        job = JobRow(secrets.token_hex(8), owner, key, spec, time.time(), time.time(), host.boot_id(), charge=charge)
        self._database().execute(f"INSERT INTO jobs VALUES ({', '.join('?' * len(job))})", job)
        return job

    def update(self, job: JobRow, **changes: Any) -> JobRow:
        assignments = ", ".join(f"{name} = ?" for name in changes)
        self._database().execute(f"UPDATE jobs SET {assignments} WHERE id = ?", (*changes.values(), job.id))
        return job._replace(**changes)

    def put_items(self, items: list[ItemRow]) -> None:
        self._database().executemany("INSERT OR REPLACE INTO items VALUES (?, ?, ?, ?, ?, ?, ?)", items)

    def remove(self, job: JobRow) -> None:
        self._database().execute("DELETE FROM items WHERE job = ?", (job.id,))
        self._database().execute("DELETE FROM jobs WHERE id = ?", (job.id,))

    def _database(self) -> sqlite3.Connection:
        if not hasattr(self._local, "database"):
            files.make_folder(self._path.parent)
            database = sqlite3.connect(self._path, _BUSY_SECONDS, isolation_level=None)
            try:
                _prepare(database)
            except BaseException:
                database.close()
                raise
            self._local.database = database
        connection: sqlite3.Connection = self._local.database
        return connection


def _prepare(database: sqlite3.Connection) -> None:
    def version() -> int:
        return int(database.execute("PRAGMA user_version").fetchone()[0])

    if not version():
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("BEGIN IMMEDIATE")
        # Another process may have been quicker.
        for statement in () if version() else _SCHEMA:
            database.execute(statement)
        database.commit()
    if version() != FORMAT_VERSION:
        raise StorageError(
            f"the server's jobs have format {version()}, and this version reads {FORMAT_VERSION}; upgrade convserve"
        )
