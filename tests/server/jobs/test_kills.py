"""A job is whole and right however often its server is killed."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convserve.client import connect
from convserve.client.jobs import upload
from tests.support.oracle import Case, assert_close
from tests.support.servers import eventually

CASE, ITEMS = Case((1, 8, 48, 48), (8, 8, 3, 3), padding=1), 1000


@pytest.mark.slow
def test_thousand_items_through_kill_after_kill(start_server, monkeypatch):
    monkeypatch.setattr(upload, "_SEGMENT_ITEMS", 20)
    rng, whole = random.Random(0), Case((ITEMS, *CASE.x[1:]), CASE.w, padding=1)
    xs, w, dys = whole.operands()
    server, moments = start_server(), []
    client = connect(server.address, retry_seconds=120)
    client.info()

    def forward():
        job = client.submit("forward", list(xs[:, None]), w, padding=1, tuning="off")
        return job, list(job.results())

    def summed():
        job = client.submit(
            "wgrad", list(zip(dys[:, None], xs[:, None], strict=True)), w.shape, sum=True, padding=1, tuning="off"
        )
        return job, list(job.results())

    def progress():
        return sum(each.items + each.finished for each in server.client.jobs())

    with client, ThreadPoolExecutor(2) as pool:
        runs = [pool.submit(forward), pool.submit(summed)]
        while not all(run.done() for run in runs):
            # Kills land in uploads, computing, records and fetches.
            goal = progress() + rng.randint(0, 160)
            eventually(lambda goal=goal: progress() >= goal or all(run.done() for run in runs), 120)
            time.sleep(rng.uniform(0, 0.02))
            moments.append(progress())
            server.kill()
            server = start_server(listen=server.address)
        (job, results), (sum_job, (total,)) = (run.result() for run in runs)
        print(f"{len(moments)} kills, at", moments)
        assert len(moments) >= 8
        for fetched in (results, list(job.results())):
            expected = whole.expected("forward", xs, w, dys)
            assert len(fetched) == ITEMS
            for y, wanted in zip(fetched, expected, strict=True):
                assert_close(y[0], wanted, "float32")
        # An item that was added twice, or left out, would make an error of 3%.
        assert_close(total, whole.expected("wgrad", xs, w, dys), "float32")
        assert [(each.state, each.finished, each.failed) for each in client.jobs()] == [("done", ITEMS, 0)] * 2
        assert np.array_equal(next(sum_job.results()), total)
