"""The job database and the spool under damage, loss and disks that cannot be written, without a server.

The jobs are those that the first release stored. Their rows are in a log that kill -9 left behind.
"""

import fcntl
import os
import shutil
import sqlite3
import struct
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import pytest

from convserve.core.errors import JobNotFoundError, StorageError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.jobs import records, schema
from convserve.server.jobs.database import database_errors
from convserve.server.jobs.records import ItemRow, JobRow, State
from convserve.server.jobs.repository import JobRepository
from convserve.server.jobs.spool import DamageError, Spool
from tests.release import contents

RELEASED, OWNER = contents.HERE / "0.1.0/state/jobs", f"token:{contents.OWNER}"


def open_repository(folder, days=100_000):
    return JobRepository(SimpleNamespace(job_dir=folder, job_bytes=2**30, job_days=days))


def sql(folder, query, *values):
    with closing(sqlite3.connect(folder / "jobs.sqlite")) as database, database:
        return database.execute(query, values).fetchall()


def in_thread(work, *arguments):
    """The connection that it opens is closed when the thread ends."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work, *arguments).result()


def everything(repository):
    """By key, each job's row and its items' rows, as format 1 has them."""
    jobs = repository.database.jobs("owner = ?", OWNER)
    return {job.key: (job[:20], [item[:7] for item in repository.database.items(job, 0, job.items)]) for job in jobs}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The same, by SQLite alone."""
    folder = shutil.copytree(RELEASED, tmp_path_factory.mktemp("stored") / "jobs")
    assert sql(folder, "PRAGMA user_version") == [(1,)]
    jobs = sql(folder, "SELECT * FROM jobs")
    assert len(jobs) == 6
    return {job[2]: (job, sql(folder, "SELECT * FROM items WHERE job = ? ORDER BY number", job[0])) for job in jobs}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(RELEASED, tmp_path / "jobs")


@pytest.fixture
def migrated(folder):
    """With everything in the database's own file."""
    in_thread(lambda: everything(open_repository(folder)))
    sql(folder, "VACUUM")
    sql(folder, "PRAGMA wal_checkpoint(TRUNCATE)")
    return folder


@contextmanager
def small_disk(path, options="rw"):
    path.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", path], capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    try:
        # A sandbox such as gVisor may mount one, and then refuse or ignore new options.
        subprocess.run(["mount", "-o", f"remount,size=2m,{options}", path], capture_output=True)
        if shutil.disk_usage(path).total != 2 * 2**20:
            pytest.skip("a file system cannot be resized here")
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)


def remount(disk, options):
    subprocess.run(["mount", "-o", f"remount,{options}", disk], check=True)


def test_stored_bytes_stay_as_they_are(tmp_path):
    def text(data):
        return b"s" + struct.pack("<q", len(data)) + data

    def numbers(*values):
        return b"".join(b"i" + struct.pack("<q", value) for value in values)

    item = ItemRow("é", 1, b"head", b"", 2, 2**40, True)
    encoded = text("é".encode()) + numbers(1) + text(b"head") + text(b"") + numbers(2, 2**40, 1)
    assert records.write_item(item)["checksum"] == zlib.crc32(encoded)
    job = JobRow("id", "me", "key", b"spec", 0.5, 2.0, "boot", State.DONE, 3, 4, 5, "a", "b", 6, 7, 8, 9, None, 1, 10)
    encoded = b"".join(map(text, (b"id", b"me", b"key", b"spec"))) + struct.pack("<cdcd", b"f", 0.5, b"f", 2)
    encoded += text(b"boot") + text(b"done") + numbers(3, 4, 5) + text(b"a") + text(b"b") + numbers(6, 7, 8, 9)
    assert records.write_job(job)["checksum"] == zlib.crc32(encoded + b"n" + numbers(1, 10))

    spool, path = Spool(tmp_path), tmp_path / "spool/a.inputs"
    spool.open("a", "inputs", create=True).close()
    assert path.read_bytes() == next(RELEASED.glob("spool/*.inputs")).read_bytes()[:64]
    path.write_bytes(b"convserve spool 2\n".ljust(64, b"\0"))
    with pytest.raises(StorageError, match="format 2") as refusal:
        spool.open("a", "inputs")
    assert not isinstance(refusal.value, DamageError)


def test_migration_keeps_every_value_even_if_it_is_interrupted_or_raced(folder, stored, monkeypatch):
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(schema, "put_items", lambda database, items: 1 / 0)
        everything(open_repository(folder))
    assert sql(folder, "PRAGMA user_version") == [(1,)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: everything(open_repository(folder)), range(4))) == [stored] * 4
    assert sql(folder, "PRAGMA user_version") == [(2,)]


def test_migration_fails_only_what_was_damaged_before(folder, stored):
    sql(folder, "UPDATE jobs SET spec = x'ff' WHERE key = 'waiting'")
    sql(folder, "UPDATE jobs SET state = CAST(x'e46f6e65' AS TEXT) WHERE key = 'summed'")
    sql(folder, "UPDATE items SET result = x'ff' WHERE job = ? AND number = 2", stored["done"][0][0])
    repository = open_repository(folder)
    found = everything(repository)
    assert {key for key in stored if found[key] != stored[key]} == {"waiting", "summed", "done"}
    assert {job.key for job in repository.database.jobs("state = 'failed'")} == {"waiting", "summed"}
    assert [mine == theirs for mine, theirs in zip(found["done"][1], stored["done"][1], strict=True)] == [1, 1, 0, 1]


@pytest.mark.parametrize("files", ["log and index", "log alone", "neither", "migrated"])
@pytest.mark.parametrize("trouble", ["ro", "full"])
def test_disk_that_cannot_be_written_is_read_whole(folder, stored, tmp_path, files, trouble):
    if files == "log alone":
        os.remove(folder / "jobs.sqlite-shm")
    elif files == "neither":
        sql(folder, "PRAGMA user_version")
    elif files == "migrated":
        in_thread(lambda: everything(open_repository(folder)))
        sql(folder, "PRAGMA user_version")
    with small_disk(tmp_path / "disk") as disk:
        repository = open_repository(shutil.copytree(folder, disk / "jobs"))
        remount(disk, "ro") if trouble == "ro" else fill(disk)
        assert everything(repository) == stored
        waiting = repository.get(OWNER, pb.GetJobRequest(key="waiting"))
        if trouble == "ro":
            assert "read-only" in waiting.obstacle
            with pytest.raises(StorageError, match="Read-only"), database_errors():
                repository.delete(OWNER, pb.DeleteJobRequest(id=waiting.id))
        remount(disk, "rw,size=8m")
        assert everything(repository) == stored
        repository.delete(OWNER, pb.DeleteJobRequest(id=waiting.id))
        assert repository.database.rows("SELECT count(*), count(checksum) FROM jobs") == [(5, 5)]


def fill(disk):
    with suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
        while filler.write(bytes(4096)):
            pass


@pytest.mark.parametrize("has_inodes", [True, False])
def test_delete_and_cancel_need_no_room_and_are_recorded_later(folder, stored, tmp_path, monkeypatch, has_inodes):
    with small_disk(tmp_path / "disk", "nr_inodes=60") as disk:
        repository = open_repository(shutil.copytree(folder, disk / "jobs"))

        def take_all_room():
            fill(disk)
            with suppress(OSError):
                while not has_inodes:
                    (disk / str(time.monotonic_ns())).touch()

        # Another program takes whatever is freed, at once.
        remove = repository.spool.remove
        monkeypatch.setattr(repository.spool, "remove", lambda *arguments: (remove(*arguments), take_all_room()))
        done, waiting = (stored[key][0][0] for key in ("done", "waiting"))
        take_all_room()
        repository.delete("token:another", pb.DeleteJobRequest(id=done))
        assert repository.spool.paths(done)
        repository.delete(OWNER, pb.DeleteJobRequest(id=done))
        assert repository.cancel(OWNER, pb.CancelJobRequest(id=waiting)).state == pb.JOB_STATE_CANCELLED
        assert repository.database.rows("SELECT state FROM jobs WHERE id IN (?, ?) ORDER BY state", done, waiting) == [
            ("done",),
            ("running",),
        ]
        assert "disk is full" in repository.get(OWNER, pb.GetJobRequest(key="program")).obstacle

        for later in (open_repository(disk / "jobs"), repository):
            with pytest.raises(JobNotFoundError):
                later.database.job(done)
            assert len(later.database.jobs("1", limit=5)) == 5
            assert later.database.job(waiting).state == State.CANCELLED
            assert (later.spool.paths(done), later.spool.paths(waiting, "inputs")) == ([], [])
        remount(disk, "size=8m,nr_inodes=1000")
        open_repository(disk / "jobs").finish_marked()
        assert repository.database.rows("SELECT state FROM jobs WHERE id IN (?, ?)", done, waiting) == [("cancelled",)]
        assert repository.database.rows("SELECT count(*) FROM items WHERE job = ?", done) == [(0,)]
        assert not any(repository.database.markers.read().values())


def test_other_files_in_the_job_folder_are_not_taken_for_markers(migrated):
    others = [migrated / name for name in ("jobs.sqlite.deleted", "orders.cancelled")]
    for path in others:
        path.write_text("not the server's")
    open_repository(migrated).finish_marked()
    assert [path.exists() for path in others] == [True, True]


def record_around(data, body_start):
    """The start of the SQLite record whose values begin there. Its header starts with its own length."""
    header = next(length for length in range(3, 40) if data[body_start - length] == length)
    return body_start - header


def flips(folder, positions, bits):
    """Leaves each damaged copy of the folder in turn."""
    data, copy = (folder / "jobs.sqlite").read_bytes(), folder.with_name("copy")
    for position in positions:
        for bit in bits(position):
            shutil.rmtree(copy, ignore_errors=True)
            shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("jobs.sqlite*"))
            (copy / "jobs.sqlite").write_bytes(
                data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]
            )
            yield copy


SWEEPS = [
    pytest.param(lambda position: [position % 8] * (position % 3 == 0), id="some bits"),
    pytest.param(lambda position: range(position % 4, 8, 4), id="two bits of each byte", marks=pytest.mark.slow),
]


@pytest.mark.parametrize("bits", SWEEPS)
def test_flipped_bit_in_a_job_or_its_indexes_costs_at_most_that_job(migrated, stored, bits):
    row, data = stored["waiting"][0], (migrated / "jobs.sqlite").read_bytes()
    job_id, owner, key = (each.encode() for each in row[:3])
    others, outcomes = {key: each for key, each in stored.items() if key != "waiting"}, set()
    at, by_key, by_state = (
        data.index(job_id + owner),
        data.index(owner + key),
        data.index(b"running" + struct.pack(">d", row[5])),
    )
    by_key = by_key if by_key != at + 16 else data.index(owner + key, by_key + 1)
    by_id = data.index(b"\x03\x2d\x01" + job_id) + 3
    end = data.index(b"running", at) + 20
    positions = [*range(record_around(data, at), end)]
    positions += [
        *range(by_id, by_id + 17),
        *range(by_key, by_key + len(owner + key) + 1),
        *range(by_state, by_state + 16),
    ]

    def check(folder):
        repository = open_repository(folder)
        # What the job scheduler would run.
        assert all(job[:20] == stored[job.key][0] for job in repository.database.jobs("state = 'running'"))
        repository.clean_up()
        found = everything(repository)
        job, victim = repository.database.job(row[0], OWNER), found.pop("waiting")
        assert victim == stored["waiting"] or (job.state, "damaged" in job.obstacle) == (State.FAILED, True)
        assert {key: items for key, (_, items) in found.items()} == {key: items for key, (_, items) in others.items()}
        assert all(found[key][0][:13] == others[key][0][:13] for key in others)
        assert len(repository.spool.paths(job.id)) == 2
        repository.delete(OWNER, pb.DeleteJobRequest(id=job.id))
        assert (repository.database.rows("SELECT count(*) FROM jobs"), repository.spool.paths(job.id)) == ([(5,)], [])
        return job.state

    for folder in flips(migrated, positions, bits):
        outcomes.add(in_thread(check, folder))
    assert outcomes == {State.RUNNING, State.FAILED}


@pytest.mark.parametrize("bits", SWEEPS)
def test_flipped_bit_in_an_item_fails_that_item(migrated, stored, bits):
    (row, items), data = stored["done"], (migrated / "jobs.sqlite").read_bytes()
    at = data.index(row[0].encode() + b"\x02" + items[2][2])
    # The header's first bytes describe the key, which SQLite must parse to find the neighbours.
    positions = range(record_around(data, at) + 3, at + 17 + len(items[2][2] + items[2][3]) + 4)

    def check(folder):
        repository = open_repository(folder)
        reply, extents = repository.results(OWNER, pb.FetchResultsRequest(id=row[0]))
        assert [each.SerializeToString() == item[3] for each, item in zip(reply.results, items, strict=True)] == [
            1,
            1,
            0,
            1,
        ]
        assert ("damaged" in reply.results[2].error.message, [at for at, _ in extents]) == (
            True,
            [items[0][5], items[3][5]],
        )
        found = everything(repository)
        assert {key for key in stored if found[key] != stored[key]} == {"done"}
        repository.delete(OWNER, pb.DeleteJobRequest(id=row[0]))
        assert repository.database.rows("SELECT count(*) FROM jobs") == [(5,)]

    for folder in flips(migrated, positions, bits):
        in_thread(check, folder)


def test_failure_is_listed_even_if_its_flag_is_lost(migrated, stored):
    sql(migrated, "UPDATE items SET failed = 0")
    reply, _ = open_repository(migrated).results(
        OWNER, pb.FetchResultsRequest(id=stored["done"][0][0], failures_only=True)
    )
    assert [each.item for each in reply.results] == [1]


def test_failures_are_listed_across_pages(tmp_path):
    repository, failing = open_repository(tmp_path), [*range(129), 4223, 4224, 8999]
    with repository.database.writing():
        job = repository.database.add_job(OWNER, "long", b"", 0)
        repository.database.update(job, state=State.DONE, items=9000, finished=9000, failed=len(failing))
        results = (pb.JobResult(item=number).SerializeToString() for number in range(9000))
        repository.database.put_items(
            [ItemRow(job.id, n, b"", each, 0, 0, n in failing) for n, each in enumerate(results)]
        )
    reply, listed = pb.Results(), []
    while not reply.last:
        request = pb.FetchResultsRequest(id=job.id, first_item=reply.next_item, failures_only=True)
        reply, _ = repository.results(OWNER, request)
        listed += [each.item for each in reply.results]
    assert listed == failing


@pytest.mark.parametrize("loss", ["emptied", "missing"])
def test_lost_database_costs_no_file_and_not_its_log(folder, stored, loss):
    before = {path.name: path.read_bytes() for path in (folder / "spool").iterdir()}
    (folder / "jobs.sqlite").write_bytes(b"") if loss == "emptied" else os.remove(folder / "jobs.sqlite")
    repository = open_repository(folder, days=0)
    repository.clean_up()
    assert repository.unknown_job_ids() == {job[0] for job, _ in stored.values()}
    assert {path.name: path.read_bytes() for path in (folder / "spool").iterdir()} == before
    (kept,) = folder.glob("jobs.sqlite-wal.*")
    assert kept.read_bytes() == (RELEASED / "jobs.sqlite-wal").read_bytes()


def test_older_row_of_a_finished_job_does_not_cost_its_results(migrated, stored):
    repository = open_repository(migrated, days=1)
    job_id = stored["done"][0][0]
    (results,) = repository.spool.paths(job_id)
    results.touch()
    with repository.database.writing():
        repository.database.update(
            repository.database.job(job_id), state=State.UPLOADING, changed=1.0, boot="an earlier one"
        )
    repository.clean_up()
    assert repository.by_key(OWNER, "done") is None
    repository.clean_up()
    assert (results.exists(), repository.unknown_job_ids()) == (True, {job_id})


def test_no_other_writer_can_start_before_a_commit_and_its_checkpoint_end(migrated):
    """The WAL-reset race needs a write during another connection's checkpoint, which runs inside COMMIT."""
    database, locked = open_repository(migrated).database, []

    def try_lock(statement):
        if statement == "COMMIT":
            descriptor = os.open(migrated, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                locked.append(statement)
            os.close(descriptor)

    database._connections.writer().set_trace_callback(try_lock)
    size = (migrated / "jobs.sqlite").stat().st_size
    with database.writing(durably=False):
        database.add_job(OWNER, "large", bytes(5 * 2**20), 0)
    assert (locked, (migrated / "jobs.sqlite").stat().st_size > size) == (["COMMIT"], True)

    def write():
        other = open_repository(migrated).database
        with other.writing():
            other.add_job(OWNER, "later", b"", 0)

    with ThreadPoolExecutor(1) as pool:
        with database.write_lock():
            writing = pool.submit(write)
            with pytest.raises(TimeoutError):
                writing.result(0.2)
        writing.result()
