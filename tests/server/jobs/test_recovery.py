"""A server on a job folder that has been damaged, replaced or made read-only."""

import os
import shutil
import signal

import pytest

from convserve.client import StorageError
from tests.release import contents
from tests.server.jobs.test_database import remount, small_disk, sql
from tests.support.jobs import GEOMETRY, W, assert_forward, inputs
from tests.support.oracle import assert_close
from tests.support.servers import eventually


@pytest.mark.slow
def test_older_database_with_damaged_rows(start_server, tmp_path):
    folder, xs, log = tmp_path / "state/jobs", inputs(3), tmp_path / "log"
    with start_server(frontends=1) as server:
        ids = {key: server.client.submit("forward", xs, W, key=key, **GEOMETRY).id for key in ("newer", "intact")}
        for job_id in ids.values():
            server.client.job(job_id).wait()
        os.kill(*server.pids("jobs"), signal.SIGSTOP)
        for key in ("option", "item", "waiting"):
            ids[key] = server.client.submit("forward", xs, W, key=key, flip=key == "option", **GEOMETRY).id
        server.kill()
    sql(folder, "VACUUM INTO ?", str(tmp_path / "newest"))
    sql(folder, "DELETE FROM jobs WHERE key = 'newer'")
    ((spec,),) = sql(folder, "SELECT spec FROM jobs WHERE key = 'option'")
    assert spec.count(b"\x40\x01") == 1
    sql(folder, "UPDATE jobs SET spec = ? WHERE key = 'option'", spec.replace(b"\x40\x01", b"\x40\x00"))
    sql(folder, "UPDATE items SET result_at = 0 WHERE job = ? AND number = 2", ids["item"])

    with start_server(frontends=1, log=log) as server:
        client = server.client
        for key in ("intact", "waiting"):
            assert_forward(client.job(ids[key]).results(), xs)
        for key in ("option", "item"):
            with pytest.raises(StorageError, match="damaged"):
                list(client.job(ids[key]).results())
        assert sorted(each.state for each in client.jobs()) == ["done", "done", "failed", "failed"]
        eventually(lambda: all(ids[key] in log.read_text() for key in ("newer", "option", "item")))
        client.job(ids["option"]).delete()
        assert_forward(client.submit("forward", xs, W, key="option", **GEOMETRY).results(), xs)
    assert "Traceback" not in log.read_text()

    for path in folder.glob("jobs.sqlite*"):
        path.unlink()
    shutil.copy(tmp_path / "newest", folder / "jobs.sqlite")
    assert_forward(start_server(frontends=1).client.job(ids["newer"]).results(), xs)


def test_first_releases_results_are_fetched_from_a_read_only_disk(tmp_path):
    with small_disk(tmp_path / "state") as disk:
        state = shutil.copytree(contents.HERE / "0.1.0/state", disk, dirs_exist_ok=True)
        remount(disk, "ro")
        with contents.start_server(state) as server:
            jobs = {status.key: status for status in server.client.jobs()}
            assert (len(jobs), "read-only" in jobs["waiting"].obstacle) == (6, True)
            results = server.client.job(jobs["done"].id).results(errors="skip")
            for pair in zip(results, contents.job_results("forward", contents.job_items()), strict=True):
                assert_close(*pair, "float32")
            with pytest.raises(StorageError, match="read-only"):
                server.client.submit("forward", inputs(1), W)
