"""Several workers behind one port, and one client of several servers."""

import os
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convserve.client import InvalidArgumentError, TensorLostError, UnavailableError, connect
from tests.support.faults import health_of
from tests.support.oracle import Case, assert_close
from tests.support.servers import eventually, run_command
from tests.support.transports import keywords_for

CASE = Case((2, 4, 40, 40), (4, 4, 3, 3), padding=1, policy={"tuning": "off"})
X, W, DY = CASE.operands()
EXPECTED = CASE.expected("forward", X, W, DY)


@pytest.fixture
def start_on_cpu(start_server):
    return lambda **flags: start_server(engine="cpu", **flags)


def device_of(client, x=X, w=W):
    reports = []
    assert_close(client.forward(x, w, on_stats=reports.append, **CASE.keywords), EXPECTED, "float32")
    return reports[0].device


def served(server, op="forward"):
    return server.metric("convserve_requests_total", op=op, code="OK")


def test_workers_share_the_calls_and_tensors_stay_together(start_on_cpu, connect_to):
    server = start_on_cpu(device="0,2,5", resident_bytes=3 * X.nbytes)
    with connect_to(server) as first, connect_to(server) as second:
        assert first.info().devices == first.info().serving_devices == (0, 2, 5)
        assert {device_of(first) for _ in range(6)} == {0, 2, 5}
        w, x, other_w = first.put(W), first.put(X), second.put(W)
        (home,), (other_home,) = ({device_of(first, X, each) for _ in range(4)} for each in (w, other_w))
        assert device_of(first, x, W) == home != other_home
        # The smaller operand comes over from its own device.
        assert device_of(first, x, other_w) == home
        # Past the room on its own device, a client's tensors go to another.
        assert [device_of(first, each, W) == home for each in [first.put(X), first.put(X)]] == [True, False]

        (victim,), restored = server.pids(f"w{home}"), first.put(W, restore=True)
        away = device_of(first, X, restored)
        os.kill(victim, signal.SIGKILL)
        eventually(lambda: first.info().restarts == 1)
        assert health_of(server.address) == "SERVING"
        assert device_of(second, X, other_w) == other_home
        with pytest.raises(TensorLostError):
            device_of(first, X, w)
        eventually(lambda: device_of(first) == home)
        os.kill(*server.pids(f"w{away}"), signal.SIGKILL)
        assert device_of(first, X, restored) == away
    assert server.metric("convserve_worker_restarts_total", device=str(home)) >= 1


def test_all_means_every_device_that_the_engine_has(start_server):
    server = start_server(device="all")
    assert device_of(server.client) in server.client.info().devices
    assert len(server.pids("w")) == len(server.client.info().devices) >= 1


@pytest.mark.parametrize("given", ["0,0", "gpu0"])
def test_unusable_device_list_is_explained(given):
    assert "0,2,3" in run_command("serve", "--device", given).stderr


@pytest.mark.slow
def test_client_of_several_servers(start_on_cpu, transport):
    servers = [start_on_cpu() for _ in range(2)]
    addresses = [server.address for server in servers]
    for server in servers:
        device_of(server.client)
    with connect(addresses, retry_seconds=1, **keywords_for(transport)) as client:
        for _ in range(10):
            device_of(client)
        eventually(lambda: list(map(served, servers)) == [6, 6])
        client.tune("forward", (1, 1, 9), (1, 1, 3))
        assert [served(server, "tune") for server in servers] == [1, 1]

        plain, restored, x = client.put(W), client.put(W, restore=True), client.put(X)
        away, home = sorted(servers, key=lambda server: served(server, "put"))
        assert served(home, "put") == 3
        before = served(away)
        for _ in range(4):
            device_of(client, X, plain)
        assert served(away) == before
        device_of(client, x, away.client.put(W))
        assert (served(away), served(away, "fetch")) == (before, 1)
        copy, borrowed = pickle.loads(pickle.dumps((client, restored)))

        with ThreadPoolExecutor(4) as pool, copy:
            calls = [pool.submit(device_of, client, X, (W, restored)[turn % 2]) for turn in range(200)]
            eventually(lambda: calls[20].done())
            home.kill()
            for call in calls:
                call.result()
            device_of(client, X, restored)
            device_of(copy, X, borrowed)
        assert client.info().engine == "cpu"
        with pytest.raises(UnavailableError, match="operand's own server"):
            device_of(client, away.client.put(X), plain)
        assert {server.address: server.is_down for server in client._pool.servers} == {
            home.address: True,
            away.address: False,
        }
        with pytest.raises(UnavailableError, match=home.address):
            device_of(client, X, plain)

        again = start_on_cpu(listen=home.address)
        eventually(lambda: device_of(client) == 0 and served(again))
        with pytest.raises(TensorLostError):
            device_of(client, X, plain)


def test_call_outlasts_a_restart_of_its_only_server(start_on_cpu, connect_to):
    server = start_on_cpu()
    with connect_to(server) as client, ThreadPoolExecutor(1) as pool:
        w, both = client.put(W, restore=True), X.copy()
        server.stop()
        call = pool.submit(client.forward, both, w, out=both, **CASE.keywords)
        start_on_cpu(listen=server.address)
        assert_close(call.result(), EXPECTED, "float32")


def test_addresses(server, monkeypatch):
    monkeypatch.setenv("CONVSERVE_ADDRESS", f"unix:/absent/a,b, {server.address},{server.address},")
    with connect() as client:
        assert client.address == f"unix:/absent/a,b,{server.address}"
        for _ in range(3):
            np.testing.assert_allclose(client.softmax([0.0, 0.0]), 0.5)
    for wrong in ([], [server.address, "host"], f"{server.address},host", 50051):
        with pytest.raises(InvalidArgumentError, match="or a list of them"):
            connect(wrong)
