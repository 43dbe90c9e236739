"""Each program's metrics, and Triton's statistics call."""

import time

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from convserve.client import Graph, ProgramNotFoundError
from convserve.server.metrics.programs import MAX_LABELLED
from tests.support.graphs import block
from tests.support.servers import eventually

NET = block(seed=4)


def test_every_route_counts_each_call_once(server, clients, load):
    name, started = load(server.client, NET.graph, tuning="off").name, time.time()
    assert server.metric("convserve_program_requests_total", program=name, code="OK") == 0
    for client in clients.values():
        program = client.program(name)
        for _ in range(5):
            NET.check(program, (2, 3, 6, 5))
    with triton.InferenceServerClient(server.address) as client:
        for shape in ((2, 3, 6, 5), (2, 4, 6, 5)):
            given = triton.InferInput("in0", shape, "FP32").set_data_from_numpy(NET.array(shape))
            try:
                client.infer(name, [given])
            except InferenceServerException:
                assert shape[1] == 4
        eventually(lambda: server.metric("convserve_program_duration_seconds_count", program=name) == 17)
        (own,), everyone = (client.get_inference_statistics(each).model_stats for each in (name, ""))
        assert own in everyone
        with pytest.raises(InferenceServerException, match="no program named 'absent'"):
            client.get_inference_statistics("absent")
    codes = [
        server.metric("convserve_program_requests_total", program=name, code=code)
        for code in ("OK", "INVALID_ARGUMENT")
    ]
    assert codes == [16, 1] and server.metric("convserve_program_samples_total", program=name) == 32
    stats = own.inference_stats
    assert (own.name, own.version, own.inference_count, own.execution_count) == (name, "1", 32, 16)
    assert [each.count for each in (stats.success, stats.fail, stats.queue, stats.compute_infer)] == [16, 1, 16, 16]
    assert 0 < stats.compute_infer.ns < stats.success.ns < 1e9 * (time.time() - started)
    assert started - 1 < own.last_inference / 1e3 <= time.time()


@pytest.mark.slow
def test_labels_are_bounded_and_a_removal_frees_one(start_server):
    server, graph = start_server(), Graph("float32")
    graph.output("y", graph.relu(graph.input("x", 1, 0)))
    x, client = NET.array((1, 1)), server.client
    programs = [client.load_program(graph, name=f"net{number}") for number in range(MAX_LABELLED + 2)]
    for program in (programs[0], programs[0], *programs[-2:]):
        program(x)
    eventually(lambda: server.metric("convserve_program_requests_total", program="(other)") == 2)
    assert server.metrics_page().count("convserve_program_duration_seconds_count{") == MAX_LABELLED + 1
    client.remove_program("net0")
    with pytest.raises(ProgramNotFoundError):
        programs[0](x)
    client.load_program(graph, name="later")(x)
    eventually(lambda: server.metric("convserve_program_requests_total", program="later") == 1)
    assert 'program="net0"' not in server.metrics_page()
