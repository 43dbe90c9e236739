import os
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from convserve.client import TensorNotFoundError, UnavailableError
from tests.support.oracle import Case
from tests.support.servers import eventually, is_running

STREAMED = Case((2, 3, 400, 300), (4, 3, 3, 3))


def restarts(client):
    with suppress(UnavailableError):
        return client.info().restarts


def test_dead_worker_is_replaced_on_the_same_ports(start_server):
    server = start_server()
    STREAMED.check(server.client, "forward")
    resident = server.client.put(np.ones(3))
    os.kill(server.worker_pid, signal.SIGKILL)
    eventually(lambda: restarts(server.client) == 1)
    STREAMED.check(server.client, "forward")
    assert server.metric("convserve_tunings_total") == 0
    with pytest.raises(TensorNotFoundError, match="worker restarted"):
        resident.numpy()


def test_worker_does_not_outlive_its_supervisor(start_server):
    server = start_server()
    worker = server.worker_pid
    server.process.kill()
    eventually(lambda: not is_running(worker))


def test_sigterm_lets_a_request_in_progress_finish(start_server):
    server = start_server(tuning_seconds=1)
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(Case((8, 32, 56, 56), (32, 32, 3, 3)).check, server.client, "forward")
        eventually(lambda: server.metric("convserve_algo_cache_misses_total"))
        server.process.terminate()
        call.result()
    assert server.process.wait(30) == 0


@pytest.mark.parametrize("flag", ["listen", "metrics_listen"])
def test_port_in_use_is_an_error_not_a_silent_share(start_server, server, flag):
    address = server.address if flag == "listen" else server.metrics_address
    with pytest.raises(RuntimeError, match=f"{address}.*--{flag.replace('_', '-')}"):
        start_server(**{flag: address})


def test_unix_socket_is_not_taken_from_a_live_server(start_server, tmp_path_factory):
    address = f"unix:{tmp_path_factory.mktemp('s')}/socket"
    first = start_server(listen=address)
    with pytest.raises(RuntimeError, match="another server is listening"):
        start_server(listen=address)
    first.kill()
    STREAMED.check(start_server(listen=address).client, "forward")


def test_supervisor_loads_no_gpu_library_and_worker_no_pytorch(server):
    STREAMED.check(server.client, "forward")
    supervisor, worker = (Path(f"/proc/{pid}/maps").read_text() for pid in (server.process.pid, server.worker_pid))
    assert "libcud" not in supervisor
    assert "libtorch" not in worker
    assert "memfd:convserve-staging" in worker


def test_tensors_larger_than_the_staging_arena(start_server):
    server = start_server(staging_bytes="1MiB")
    for op in ("forward", "dgrad", "wgrad"):
        STREAMED.check(server.client, op)
    eventually(lambda: server.metric("convserve_inflight_bytes") == 0)


def test_auto_says_what_it_chose_and_why(start_server, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    info = start_server(engine="auto").client.info()
    assert info.engine == "cpu"
    assert info.engine_reason.startswith("cudnn is unusable: ")
