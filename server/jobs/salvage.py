"""Reads what is intact in tables that may be damaged, so that one bad row costs only its own job or item."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from convserve.server.jobs import records
from convserve.server.jobs.records import ItemRow, JobRow


def is_corruption(error: BaseException) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT


@contextmanager
def ignoring_corruption() -> Iterator[None]:
    try:
        yield
    except sqlite3.DatabaseError as error:
        if not is_corruption(error):
            raise


def all_jobs(database: sqlite3.Connection, version: int) -> tuple[list[JobRow], list[JobRow]]:
    """The intact jobs, and a failed job in place of each damaged one."""
    # These two are answered from indexes, which hold a second copy of each job's id, owner and key.
    ids = dict(_rows(database, "SELECT rowid, id FROM jobs ORDER BY id"))
    owners = {row[0]: row[1:] for row in _rows(database, "SELECT rowid, owner, key FROM jobs ORDER BY owner, key")}
    select = f"SELECT rowid, {records.job_columns(version)} FROM jobs NOT INDEXED"
    found = {row[0]: records.read_job(row[1:], version) for row in _rows(database, select)}
    # A scan ends at a malformed row.
    for rowid in (ids.keys() | owners.keys()) - found.keys():
        for row in _rows(database, f"{select} WHERE rowid = ?", rowid):
            found[rowid] = records.read_job(row[1:], version)
    intact = {job.id: job for job in found.values() if job}
    damaged = []
    for rowid, job_id in ids.items():
        if not found.get(rowid) and isinstance(job_id, str) and job_id not in intact:
            owner, key = owners.get(rowid, ("", job_id))
            damaged.append(records.damaged_job(job_id, str(owner), str(key), time.time()))
    return list(intact.values()), damaged


def items(database: sqlite3.Connection, version: int, job_id: str, numbers: range) -> list[ItemRow]:
    """Returns one item for each number, with a failed one in place of each that is damaged or missing."""
    found: dict[int, ItemRow] = {}

    def search(condition: str, *values: object) -> None:
        for row in _rows(database, f"SELECT {records.item_columns(version)} FROM items WHERE {condition}", *values):
            if item := records.read_item(row, version):
                found[item.number] = item

    if numbers:
        search("job = ? AND number >= ? AND number < ?", job_id, numbers.start, numbers.stop)
    # A scan ends at a malformed row.
    for number in numbers:
        if number not in found:
            search("job = ? AND number = ?", job_id, number)
    if any(number not in found for number in numbers):
        # A damaged key misleads the search for its neighbours. With the plus signs, SQLite reads the whole table.
        search("+job = ? AND +number >= ? AND +number < ?", job_id, numbers.start, numbers.stop)
    return [found.get(number) or records.damaged_item(job_id, number) for number in numbers]


def _rows(database: sqlite3.Connection, query: str, *values: object) -> Iterator[Any]:
    """Yields the query's rows, up to the first that SQLite cannot read."""
    with ignoring_corruption():
        yield from database.execute(query, values)
