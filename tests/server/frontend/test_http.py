"""The server as HTTP software meets it: a proxy in front, and clients of the metrics port."""

import http.client
import re
import shutil
import socket
import subprocess
from contextlib import closing, contextmanager

import numpy as np
import pytest

from convserve.client import ConvError, TooLargeError, connect
from tests.support.docs import ROOT
from tests.support.oracle import Case
from tests.support.servers import eventually

SMALL, LARGE = (Case((1, 3, side, side), (2, 3, 3, 3), policy={"tuning": "off"}) for side in (8, 512))
DOCUMENTED = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.S)[0]

needs_nginx = pytest.mark.skipif(not shutil.which("nginx"), reason="nginx is not installed")


@contextmanager
def client_through_nginx(server, block, folder):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    block = block.replace("127.0.0.1:8443", f"127.0.0.1:{port}").replace("127.0.0.1:50051", server.address)
    paths = "".join(f"{kind}_temp_path {folder};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = f"daemon off; master_process off; pid {folder}/pid; error_log stderr; events {{}}"
    (folder / "nginx.conf").write_text(f"{main} http {{ access_log off; {paths} {block} }}")

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(["nginx", "-c", folder / "nginx.conf"]) as nginx:
        try:
            eventually(is_listening)
            with connect(f"127.0.0.1:{port}", shared_memory=False, tcp_lanes=False, timeout=120) as client:
                yield client
        finally:
            nginx.terminate()


@needs_nginx
def test_default_nginx_fails_a_large_call_and_the_error_names_the_cure(server, tmp_path):
    with client_through_nginx(server, DOCUMENTED.replace("client_max_body_size 0;", ""), tmp_path) as client:
        SMALL.check(client, "forward")
        with pytest.raises(ConvError, match="client_max_body_size 0;"):
            LARGE.check(client, "forward")
        with pytest.raises(TooLargeError, match="client_max_body_size 0;"):
            client.submit("forward", [np.ones(LARGE.x, "f4")], np.ones(LARGE.w, "f4"))


@needs_nginx
def test_documented_nginx_carries_a_large_call(server, tmp_path):
    with client_through_nginx(server, DOCUMENTED, tmp_path) as client:
        LARGE.check(client, "forward")


def test_metrics_port_serves_its_own_paths_only(server):
    def get(path):
        with closing(http.client.HTTPConnection(server.metrics_address, timeout=30)) as connection:
            connection.request("GET", path)
            reply = connection.getresponse()
            return reply.status, b"convserve_serving" in reply.read()

    for path in ("/", "/metrics", "/metrics/", "/metrics?unknown=1"):
        assert get(path) == (200, True)
    for path in ("/v2/models/absent/ready", "/v2/health/ready", "/v2", "/metricsx"):
        assert get(path) == (404, False)
