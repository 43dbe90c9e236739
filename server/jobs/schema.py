"""The tables of the job database, and the migration from their earlier format."""

import logging
import sqlite3
from collections.abc import Iterable, Mapping
from typing import Any

from convserve.core.errors import StorageError
from convserve.server.common import logs
from convserve.server.jobs import records, salvage
from convserve.server.jobs.records import ItemRow, JobRow

# Format 1 lacked the checksums.
FORMAT_VERSION = 2

# The blobs are messages of the contract, which only ever gains fields.
_JOBS = """CREATE TABLE jobs (
    id TEXT PRIMARY KEY, owner TEXT NOT NULL, key TEXT NOT NULL, spec BLOB NOT NULL,
    created REAL NOT NULL, changed REAL NOT NULL, boot TEXT NOT NULL, state TEXT NOT NULL,
    items INTEGER NOT NULL, finished INTEGER NOT NULL, failed INTEGER NOT NULL,
    first_failure TEXT NOT NULL, obstacle TEXT NOT NULL,
    input_bytes INTEGER NOT NULL, result_bytes INTEGER NOT NULL, row_bytes INTEGER NOT NULL,
    charge INTEGER NOT NULL,
    sum BLOB, sum_slot INTEGER, slot_checksum INTEGER, checksum INTEGER NOT NULL,
    UNIQUE (owner, key))"""
_JOBS_BY_STATE = "CREATE INDEX jobs_by_state ON jobs (state, changed)"
_ITEMS = """CREATE TABLE items (
    job TEXT NOT NULL, number INTEGER NOT NULL, header BLOB NOT NULL, result BLOB NOT NULL,
    input_at INTEGER NOT NULL, result_at INTEGER NOT NULL, failed INTEGER NOT NULL, checksum INTEGER NOT NULL,
    PRIMARY KEY (job, number)) WITHOUT ROWID"""
# An old SQLite takes 999 values in a statement.
_ROWS_PER_STATEMENT = 32
_ITEMS_PER_BATCH = 4096

log = logging.getLogger(__name__)


def version_of(database: sqlite3.Connection) -> int:
    """0 if it has no tables yet."""
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if not 0 <= version <= FORMAT_VERSION:
        raise StorageError(
            f"the server's jobs have format {version}, and this version reads up to {FORMAT_VERSION}; upgrade convserve"
        )
    return int(version)


def create(database: sqlite3.Connection) -> None:
    for statement in (_JOBS, _JOBS_BY_STATE, _ITEMS, f"PRAGMA user_version = {FORMAT_VERSION}"):
        database.execute(statement)


def migrate(database: sqlite3.Connection, source: sqlite3.Connection) -> None:
    """From format 1, in the caller's transaction.

    `source` is a second connection to the same file, since SQLite lets no transaction write after it has read a
    malformed row.
    """
    intact, damaged = salvage.all_jobs(source, 1)
    database.execute("DROP TABLE jobs")
    database.execute("DROP TABLE items")
    create(database)
    put_jobs(database, [*damaged, *intact])
    for job in intact:
        for start in range(0, job.items, _ITEMS_PER_BATCH):
            batch = salvage.items(source, 1, job.id, range(job.items)[start : start + _ITEMS_PER_BATCH])
            put_items(database, (item for item in batch if not item.is_damaged))
            # A damaged count may be huge.
            if all(item.is_damaged for item in batch):
                break
    _report(damaged)


def rebuild_jobs(database: sqlite3.Connection, intact: list[JobRow], damaged: list[JobRow]) -> None:
    """With new indexes, since SQLite refuses to change or delete a row that disagrees with them."""
    for statement in ("DROP TABLE jobs", _JOBS, _JOBS_BY_STATE):
        database.execute(statement)
    put_jobs(database, [*damaged, *intact])
    log.warning("the table of jobs was damaged, and is rebuilt from its intact rows")
    _report(damaged)


def put_jobs(database: sqlite3.Connection, jobs: Iterable[JobRow]) -> None:
    _put(database, "jobs", list(map(records.write_job, jobs)))


def put_items(database: sqlite3.Connection, items: Iterable[ItemRow]) -> None:
    _put(database, "items", list(map(records.write_item, items)))


def _put(database: sqlite3.Connection, table: str, rows: list[Mapping[str, Any]]) -> None:
    """Many rows go in one statement, since after each the thread waits for the interpreter, holding the write lock."""
    for start in range(0, len(rows), _ROWS_PER_STATEMENT):
        some = rows[start : start + _ROWS_PER_STATEMENT]
        columns, values = ", ".join(some[0]), ", ".join([f"({', '.join('?' * len(some[0]))})"] * len(some))
        cells = [cell for row in some for cell in row.values()]
        database.execute(f"INSERT OR REPLACE INTO {table} ({columns}) VALUES {values}", cells)


def _report(damaged: list[JobRow]) -> None:
    for job in damaged:
        log.error("job failed: its record is damaged", extra=logs.fields(job=job.id, identity=job.owner))
