"""Jobs through crashes, reboots, full disks and damaged files."""

import os
import resource
import signal
import sqlite3
import subprocess
from contextlib import suppress

import numpy as np
import pytest

from convserve.client import (
    NoAlgorithmError,
    StorageError,
    TooLargeError,
)
from convserve.server.jobs.database import JobDatabase
from tests.support.jobs import CASE, GEOMETRY, W, assert_forward, inputs
from tests.support.oracle import Case
from tests.support.servers import eventually, run_command


def test_full_disk_is_a_clear_error_and_loses_nothing(start_server):
    server, case = start_server(frontends=1), Case((2, 3, 200, 200), CASE.w, padding=1)
    client, xs, worker = server.client, inputs(4, case), server.worker_pid
    (frontend,), (scheduler,), unlimited = server.frontend_pids, server.pids("jobs"), resource.RLIM_INFINITY
    os.kill(worker, signal.SIGSTOP)
    try:
        acknowledged = client.submit("forward", xs, W, padding=1, tuning="off")
        for pid in (frontend, scheduler):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (2_000_000, unlimited))
    finally:
        os.kill(worker, signal.SIGCONT)
    with pytest.raises(StorageError, match="File too large"):
        client.submit("forward", xs, W, padding=1, tuning="off", key="later")
    assert "File too large" in eventually(lambda: acknowledged.status().obstacle)
    assert server.metric("convserve_job_storage_failures_total") > 0
    assert [each.id for each in client.jobs()] == [acknowledged.id]
    CASE.check(client, "forward", tuning="off")
    for pid in (frontend, scheduler):
        resource.prlimit(pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
    for job in (acknowledged, client.submit("forward", xs, W, padding=1, tuning="off", key="later")):
        assert_forward(job.results(), xs, case)
        assert job.status().obstacle is None


def test_job_outlasts_its_worker_and_scheduler_and_a_crashing_item_fails_alone(start_server, saboteur):
    server, xs = start_server(environment=saboteur.environment, device="0,1", engine="cpu"), inputs(300)
    saboteur.order(fault="segfault", batch=7)
    job = server.client.submit("forward", [*xs[:150], np.ones((7, 3, 9, 8), "f4"), *xs[150:]], W, **GEOMETRY)
    eventually(saboteur.victims)
    os.kill(*server.pids("jobs"), signal.SIGKILL)
    assert_forward(job.results(errors="skip"), xs)
    assert [(each.item, type(each.error)) for each in job.failures()] == [(150, NoAlgorithmError)]
    assert all(server.metric("convserve_flops_total", device=device) for device in "01")


@pytest.mark.slow
def test_kills_in_a_row_hold_a_job_up_and_fail_no_item(start_server, saboteur):
    server, case = start_server(environment=saboteur.environment), Case((7, 3, 9, 8), CASE.w, stride=2, padding=1)
    saboteur.order(fault="slow", batch=7)
    job = server.client.submit("forward", inputs(9, case), W, **GEOMETRY)
    for number in (1, 2, 3):
        eventually(lambda number=number: len(saboteur.victims()) >= number)
        os.kill(server.worker_pid, signal.SIGKILL)
    assert "waits ten minutes" in eventually(lambda: job.status().obstacle)
    assert_forward(server.client.submit("forward", inputs(2), W, **GEOMETRY).results(), inputs(2))
    server.stop()
    assert_forward(start_server().client.job(job.id).results(), inputs(9, case), case)


def test_long_names_count_and_an_upload_starts_again_after_a_reboot(start_server, small_segments):
    server = start_server(job_bytes=200_000)
    with pytest.raises(TooLargeError, match="job_bytes limit"):
        server.client.submit("forward", {f"{n:1000}": None for n in range(100)}, W, key="long")
    (before,) = server.client.jobs()
    assert before.items < 40
    store = JobDatabase(server.state_dir / "jobs")
    with store.writing():
        store.update(store.job(before.id), boot="an earlier one")
    job = server.client.submit("forward", inputs(2), W, key="long", **GEOMETRY)
    assert [each.id for each in server.client.jobs()] == [job.id] != [before.id]


@pytest.mark.slow
def test_disk_that_another_program_fills(start_server, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=80m", "tmpfs", disk], capture_output=True).returncode:
        pytest.skip("a small file system cannot be mounted here")
    try:
        with start_server(job_dir=disk / "jobs") as server:
            client, (scheduler,) = server.client, server.pids("jobs")
            with pytest.raises(StorageError, match="disk is full"):
                client.submit("forward", [np.ones((1, 3, 2000, 1000), "f4")], W)
            os.kill(scheduler, signal.SIGSTOP)
            jobs = [client.submit("forward", inputs(3), W, **GEOMETRY) for _ in range(2)]
            with suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
                while filler.write(bytes(4096)):
                    pass
            os.kill(scheduler, signal.SIGCONT)
            assert_forward(jobs[0].results(), inputs(3))
            jobs[1].delete()
            with suppress(OSError), open(disk / "filler", "ab", buffering=0) as filler:
                while filler.write(bytes(4096)):
                    pass
            fetched = run_command("job", "fetch", jobs[0].id, "-o", disk / "out", "--address", server.address)
            assert (fetched.returncode, "is full" in fetched.stderr) == (1, True)
            assert list((disk / "out").iterdir()) == []
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


def test_damage_on_disk_is_never_a_wrong_result_and_later_formats_are_left_alone(start_server):
    with start_server() as server:
        xs, worker = inputs(3), server.worker_pid
        os.kill(server.pids("jobs")[0], signal.SIGSTOP)
        job = server.client.submit("forward", xs, W, **GEOMETRY)

        def damage(part, offset):
            with open(server.state_dir / f"jobs/spool/{job.id}.{part}", "r+b") as file:
                file.seek(offset, os.SEEK_END)
                file.write(b"rot")

        damage("inputs", -9)
        os.kill(server.pids("jobs")[0], signal.SIGCONT)
        assert (job.wait().failed, server.worker_pid) == (1, worker)
        damage("results", -700)
        first, *others = job.results(errors="return")
        assert_forward([first], xs[:1])
        assert [type(each) for each in others] == [StorageError] * 2
        os.kill(server.pids("jobs")[0], signal.SIGSTOP)
        lost = server.client.submit("forward", xs, W, **GEOMETRY)
        os.remove(server.state_dir / f"jobs/spool/{lost.id}.inputs")
        os.kill(server.pids("jobs")[0], signal.SIGCONT)
        assert lost.wait().state == "failed"
        with pytest.raises(StorageError, match="is missing"):
            list(lost.results())
    with sqlite3.connect(server.state_dir / "jobs/jobs.sqlite") as database:
        assert database.execute("PRAGMA user_version").fetchone() == (2,)
        database.execute("PRAGMA user_version = 3")
    client = start_server().client
    with pytest.raises(StorageError, match="format 3"):
        client.jobs()
    CASE.check(client, "forward")
    assert (server.state_dir / f"jobs/spool/{job.id}.results").exists()
