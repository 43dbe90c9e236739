"""The server that `local()` and the adapters start."""

import os
import subprocess
import sys

import pytest

from convserve.client import InvalidArgumentError, UnavailableError, local
from tests.support.oracle import Case
from tests.support.servers import eventually, is_running

SMALL = Case((2, 3, 9, 8), (4, 3, 3, 3))


def test_local_server_stops_with_its_client(engine, tmp_path):
    with local(engine=engine, state_dir=tmp_path, lease_seconds=7) as client:
        SMALL.check(client, "forward")
        assert (client.info().engine, client.info().limits["lease_seconds"]) == (engine, 7)
    assert not os.path.exists(client.address.removeprefix("unix:"))


def test_local_server_does_not_outlive_a_killed_program(tmp_path):
    program = (
        f"from convserve.client import local; c = local(engine='cpu', state_dir={str(tmp_path)!r}); print(); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-Pu", "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        owner.stdout.readline()
        supervisor = int(subprocess.check_output(["ps", "-o", "pid=", "--ppid", str(owner.pid)]))
        owner.kill()
    eventually(lambda: not is_running(supervisor))


def test_local_says_why_it_cannot_start(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UnavailableError, match=r"cudnn is unusable: .*--engine cpu"):
        local(engine="cudnn", state_dir=tmp_path)
    with pytest.raises(InvalidArgumentError, match="--engin"):
        local(engin="cpu")


def test_adapters_use_convserve_address_or_else_a_local_server(server, tmp_path):
    program = "from convserve.client.signal import convolve; print(convolve([1, 2], [1, 10]))"
    environment = {**os.environ, "CONVSERVE_STATE_DIR": str(tmp_path)}
    for address, served in (({"CONVSERVE_ADDRESS": server.address}, 1), ({}, 0)):
        before = server.metric("convserve_requests_total", op="forward")
        output = subprocess.check_output([sys.executable, "-P", "-c", program], env=environment | address, text=True)
        assert output == "[ 1 12 20]\n"
        assert server.metric("convserve_requests_total", op="forward") == before + served
