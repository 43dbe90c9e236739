import asyncio
import inspect
import multiprocessing
import os
import signal
import threading
from contextlib import contextmanager

import numpy as np
import pytest

from convserve.client import AsyncClient, Client, DeadlineExceededError, InvalidArgumentError, connect_async
from tests.support.oracle import Case, assert_close
from tests.support.servers import eventually
from tests.support.transports import keywords_for

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3))


@pytest.fixture
def run(server, transport):
    async def with_client(work):
        async with connect_async(server.address, **keywords_for(transport)) as client:
            await work(client)

    return lambda work: asyncio.run(with_client(work))


@contextmanager
def frozen(server):
    worker = server.worker_pid
    os.kill(worker, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(worker, signal.SIGCONT)


def test_it_has_every_method_of_the_blocking_client():
    methods = [name for name, _ in inspect.getmembers(Client, inspect.isfunction) if not name.startswith("_")]
    assert len(methods) > 10
    for name in methods:
        assert inspect.iscoroutinefunction(getattr(AsyncClient, name))
        twin, original = (inspect.signature(getattr(kind, name)).parameters for kind in (AsyncClient, Client))
        assert [(each.name, each.kind, each.default) for each in twin.values()] == [
            (each.name, each.kind, each.default) for each in original.values()
        ]


def test_resident_tensors_stats_and_refusals(run):
    async def work(client):
        (x, w, dy), threads = CASE.operands(), []
        kept = await client.forward(
            x, await client.put(w), keep=True, on_stats=lambda stats: threads.append(threading.current_thread())
        )
        assert_close(await client.fetch(kept), CASE.expected("forward", x, w, dy), "float32")
        assert threads == [threading.current_thread()]
        await client.free(kept)
        with pytest.raises(LookupError):
            await client.fetch(kept)
        with pytest.raises(InvalidArgumentError, match="give a RemoteTensor"):
            await client.fetch(x)

    run(work)


@pytest.mark.every_transport
def test_cancelled_and_late_calls_end_at_once_and_leave_out_alone(server, run):
    async def work(client):
        x, w, dy = CASE.operands()
        out = np.zeros_like(dy)
        await client.forward(x, w)
        with frozen(server):
            cancelled = asyncio.create_task(client.forward(x, w, out=out))
            # More than have a thread.
            late = [client.forward(x, w, out=out, timeout=0.5) for _ in range(70)]
            failures = await asyncio.gather(*late, return_exceptions=True)
            assert {type(failure) for failure in failures} == {DeadlineExceededError}
            cancelled.cancel()
            with pytest.raises(asyncio.CancelledError):
                await cancelled
        assert_close(await client.forward(x, w), CASE.expected("forward", x, w, dy), "float32")
        assert not out.any()

    run(work)


def test_cancelled_tune_ends_on_the_server_too(server, run):
    async def work(client):
        before = server.metric("convserve_requests_total", op="tune", code="CANCELLED")
        await client.info()
        with frozen(server):
            tuning = asyncio.create_task(client.tune("forward", CASE.x, CASE.w))
            await asyncio.sleep(0.3)
            tuning.cancel()
            with pytest.raises(asyncio.CancelledError):
                await tuning
        eventually(lambda: server.metric("convserve_requests_total", op="tune", code="CANCELLED") > before)

    run(work)


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_forked_child_goes_on_using_it(server):
    client = connect_async(server.address, timeout=20)
    asyncio.run(client.info())
    child = multiprocessing.get_context("fork").Process(target=lambda: asyncio.run(client.info()))
    child.start()
    child.join()
    asyncio.run(client.close())
    assert child.exitcode == 0
