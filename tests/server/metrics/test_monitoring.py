"""Metrics and logs tell the truth about requests whose cost is known."""

import queue
import re
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from convserve.client import InvalidArgumentError
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import ConvServiceStub
from tests.support.frames import inline, start
from tests.support.servers import eventually
from tests.support.transports import connect_by


def series(server):
    return {line.rpartition(" ")[0] for line in server.metrics_page().splitlines() if not line.startswith("#")}


def test_counts_times_and_labels(start_server, connect_to):
    server = start_server()
    eventually(lambda: server.metric("convserve_device_used_bytes") > 0)
    x, w, before = np.ones((2, 3, 10, 12), "f4"), np.ones((5, 3, 3, 3), "f4"), series(server)
    with connect_to(server) as client:
        y, reports = client.forward(x, w), []
        with client.put(w) as resident:
            client.forward(x, resident, on_stats=reports.append)
            assert server.metric("convserve_resident_tensors") == 1
    eventually(lambda: server.metric("convserve_compute_duration_seconds_count") == 2)
    assert server.metric("convserve_flops_total") == 2 * (2 * y.size * 27)
    assert server.metric("convserve_tensor_bytes_total", direction="received") == 2 * x.nbytes + 2 * w.nbytes
    assert server.metric("convserve_tensor_bytes_total", direction="sent") == 2 * y.nbytes
    assert server.metric("convserve_algo_cache_entries") == 1
    stages = ("queue", "transfer", "compute", "tuning")
    assert [server.metric(f"convserve_{each}_duration_seconds_count") for each in stages] == [3, 3, 2, 1]
    total = server.metric("convserve_request_duration_seconds_sum")
    assert reports[0].compute_seconds < server.metric("convserve_compute_duration_seconds_sum") < total
    assert 0 < server.metric("convserve_tuning_duration_seconds_sum") < total
    assert 0 <= server.metric("convserve_device_utilization_ratio") <= 1
    assert server.metric("convserve_device_info", engine=server.client.info().engine) == 1
    assert server.metric("convserve_process_private_bytes", role="worker") > 2**20
    assert {name for name in series(server) - before if "utilization" not in name} == set()


@pytest.mark.slow
def test_client_that_closes_as_soon_as_it_has_its_result_is_no_failure(start_server):
    server = start_server(frontends=3)
    x, w = np.ones((2, 3, 400, 300), "f4"), np.ones((4, 3, 3, 3), "f4")

    def call(_):
        with connect_by("grpc", server.address) as client:
            client.forward(x, w)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(1600)))
    eventually(lambda: server.metric("convserve_requests_total", op="forward") == 1600)
    assert server.metric("convserve_requests_total", op="forward", code="OK") == 1600


@pytest.mark.slow
def test_reply_of_one_frame_that_is_never_read_is_a_failure(start_server):
    server, outbox = start_server(stall_seconds=0.5), queue.SimpleQueue()
    outbox.put(start(1, inline(np.ones((1, 1, 100, 100), "f4")), inline(np.ones((20, 1, 1, 1), "f4"))))
    # Without probing, the client's window stays smaller than the reply.
    with grpc.insecure_channel(server.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        call = ConvServiceStub(channel).Exchange(iter(outbox.get, None))
        eventually(lambda: server.metric("convserve_requests_total", op="forward") == 1)
        call.cancel()
        outbox.put(None)
    assert server.metric("convserve_requests_total", op="forward", code="OK") == 0


def test_failures_are_logged_under_the_id_that_the_client_sees(start_server, stub_for, connect_to, tmp_path):
    server = start_server(log=tmp_path / "log", log_level="info", frontends=1)
    with connect_to(server) as client, pytest.raises(InvalidArgumentError) as refusal:
        client.forward([[[1.0]]], [[[1.0]]], algo="unlisted")
    ids = [refusal.value.request_id]
    for given in ("trace-17", 'no" good=1', *["flood"] * 100):
        with pytest.raises(grpc.RpcError) as failure:
            request = pb.ForwardRequest(x={"id": "a\nforged line"})
            stub_for(server).Forward(request, metadata=[("x-request-id", given)])
        ids.append(dict(failure.value.trailing_metadata())["x-request-id"])
    server.stop()
    log = (tmp_path / "log").read_text()
    assert ids[1] == "trace-17"
    assert re.fullmatch(r"[\w.-]+", ids[2])
    assert f"request failed request_id={ids[0]} op=forward seconds=" in log
    assert all(f"request_id={each} " in log for each in ids)
    assert "forged" not in log
    assert log.count("request_id=flood") < 100
