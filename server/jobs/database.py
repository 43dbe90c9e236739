"""The jobs and their items, in SQLite. Items arrive and end in order, so two counts say how far a job has come."""

import os
import secrets
import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from convserve.core.errors import JobNotFoundError, OverloadedError, StorageError
from convserve.server.common import files, host
from convserve.server.jobs import records, salvage, schema
from convserve.server.jobs.connections import BUSY, Connections, is_write_failure, transaction
from convserve.server.jobs.markers import CANCELLED, DELETED, Markers
from convserve.server.jobs.records import ItemRow, JobRow, State

_Outcome = TypeVar("_Outcome")

_RESERVE_BYTES = 4 * 2**20
# Assigning to these would rewrite their indexes.
_FIXED_COLUMNS = ("id", "owner", "key")


@contextmanager
def database_errors() -> Iterator[None]:
    """Turns a failure of SQLite, or of the job folder, into the error that a client is sent."""
    try:
        with files.storage_errors("job folder"):
            yield
    except sqlite3.Error as error:
        if getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY:
            raise OverloadedError(BUSY) from error
        raise StorageError(f"the server's job database cannot be used: {error}") from error


class JobDatabase:
    """Safe for any thread of any process. Nothing is written until the first job comes."""

    def __init__(self, folder: Path) -> None:
        self._connections = Connections(folder)
        self._reserve_file = folder / "ballast"
        # The next change then rebuilds the table of jobs.
        self._has_seen_damage = False
        self.markers = Markers(folder)
        self.exists, self.write_lock = self._connections.exists, self._connections.write_lock

    @contextmanager
    def writing(self, durably: bool = True) -> Iterator[None]:
        """The transaction for every change. Any change survives its process; a durable one survives the machine too."""
        with self.write_lock():
            if self._has_seen_damage:
                self.repair()
            try:
                with transaction(self._connections.writer(), durably):
                    yield
            except sqlite3.DatabaseError as error:
                self._has_seen_damage |= salvage.is_corruption(error)
                raise

    def repair(self) -> None:
        """Checks every job's row and the indexes, and records each damaged job as failed."""
        database = self._connections.writer()
        if not _jobs_are_intact(database):
            # Damage to a whole page cannot be repaired, and must not stop the changes that avoid that page.
            with self.write_lock(), salvage.ignoring_corruption():
                intact, damaged = salvage.all_jobs(database, schema.FORMAT_VERSION)
                with transaction(database):
                    schema.rebuild_jobs(database, intact, damaged)
        self._has_seen_damage = False

    def has_reserve(self) -> bool:
        return self._reserve_file.exists()

    def make_reserve(self) -> None:
        files.write_atomic(self._reserve_file, os.urandom(_RESERVE_BYTES))

    def retry_with_reserve(self, work: Callable[[], _Outcome]) -> _Outcome:
        """Runs `work`, and on a full disk deletes the reserve file and runs it again, so that progress is recorded."""
        try:
            return work()
        except sqlite3.OperationalError as error:
            if not is_write_failure(error) or not self.has_reserve():
                raise
        self._reserve_file.unlink(missing_ok=True)
        return work()

    def jobs(self, condition: str, *values: object, limit: int | None = None) -> list[JobRow]:
        """The condition applies to the stored rows. In the result, the markers have taken effect."""
        # A marker is removed after its transaction, so it is read first.
        markers = self.markers.read()
        deleted, cancelled = markers[DELETED], markers[CANCELLED]
        row_limit = -1 if limit is None else limit + len(deleted)

        def select(database: sqlite3.Connection, version: int) -> list[JobRow] | None:
            query = f"SELECT {records.job_columns(version)} FROM jobs WHERE {condition} LIMIT {row_limit}"
            jobs = [records.read_job(row, version) for row in database.execute(query, values)]
            return list(filter(None, jobs)) if all(jobs) else None

        return [
            job._replace(state=State.CANCELLED, changed=cancelled[job.id], obstacle="")
            if job.id in cancelled and not job.has_ended
            else job
            for job in self._read(select)
            if job.id not in deleted
        ][:limit]

    def job(self, job_id: str, owner: str | None = None) -> JobRow:
        for job in self.jobs("id = ?", job_id):
            if owner in (None, job.owner):
                return job
        raise JobNotFoundError(
            "there is no such job: it was deleted, has expired, or belongs to another identity. "
            "`convserve job list` shows your ids"
        )

    def items(self, job: JobRow, start: int, end: int) -> list[ItemRow]:
        with self._connections.reader() as (database, version):
            return salvage.items(database, version, job.id, range(job.items)[start:end])

    def rows(self, query: str, *values: object) -> list[Any]:
        """Runs a query for totals over the table of jobs. The rows' checksums are not checked."""
        return self._read(lambda database, version: database.execute(query, values).fetchall())

    def add_job(self, owner: str, key: str, spec: bytes, charge: int) -> JobRow:
        """Replaces any row with this key, which can only be of a job whose deletion is not recorded yet."""
        job = JobRow(secrets.token_hex(8), owner, key, spec, time.time(), time.time(), host.boot_id(), charge=charge)
        schema.put_jobs(self._connections.writer(), [job])
        return job

    def update(self, job: JobRow, **changes: Any) -> JobRow:
        """`job` must have been read in this transaction, since its other fields are written too."""
        job = job._replace(**changes)
        row = records.write_job(job)
        assignments = ", ".join(f"{name} = :{name}" for name in row if name not in _FIXED_COLUMNS)
        self._connections.writer().execute(f"UPDATE jobs SET {assignments} WHERE id = :id", row)
        return job

    def put_items(self, items: list[ItemRow]) -> None:
        schema.put_items(self._connections.writer(), items)

    def remove(self, job_id: str) -> None:
        """Uses transactions of its own, so that items which cannot be deleted for damage do not keep their job."""
        with salvage.ignoring_corruption(), self.writing(durably=False):
            self._connections.writer().execute("DELETE FROM items WHERE job = ?", (job_id,))
        with self.writing():
            self._connections.writer().execute("DELETE FROM jobs WHERE id = ?", (job_id,))

    def _read(self, select: Callable[[sqlite3.Connection, int], list[_Outcome] | None]) -> list[_Outcome]:
        """`select` returns None for a damaged row. It is then run on a repaired copy in memory."""
        if not self.exists():
            return []
        with self._connections.reader() as (database, version):
            if not version:
                return []
            with salvage.ignoring_corruption():
                if (found := select(database, version)) is not None:
                    return found
            self._has_seen_damage = True
            intact, damaged = salvage.all_jobs(database, version)
        with closing(sqlite3.connect(":memory:")) as copy:
            schema.create(copy)
            schema.put_jobs(copy, [*damaged, *intact])
            return select(copy, schema.FORMAT_VERSION) or []


def _jobs_are_intact(database: sqlite3.Connection) -> bool:
    version = schema.FORMAT_VERSION
    with salvage.ignoring_corruption():
        if database.execute("PRAGMA integrity_check(jobs)").fetchall() == [("ok",)]:
            with closing(database.execute(f"SELECT {records.job_columns(version)} FROM jobs NOT INDEXED")) as rows:
                return all(records.read_job(row, version) for row in rows)
    return False
