"""A job's bytes by shared memory, and the ways back to chunks."""

import os
import subprocess
import sys
import zlib
from contextlib import closing

import grpc
import numpy as np
import pytest

from convserve.client import StorageError, connect
from convserve.client.common.deadline import Deadline
from convserve.client.jobs import buffers, download, segments, upload
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import JobServiceStub
from tests.support.servers import eventually, frozen

DOUBLING = np.full((1, 1, 1), 2, "f4")


def signals(count, length=100_001):
    return list(np.random.default_rng(0).integers(0, 100, (count, 1, 1, length)).astype("f4"))


def assert_doubled(results, xs):
    for y, x in zip(results, xs, strict=True):
        np.testing.assert_array_equal(y, 2 * x.astype("f4"), strict=True)


@pytest.fixture
def in_chunks(monkeypatch):
    """The bytes of the tensors that have gone in chunks, each way."""
    counts, send, write = {"up": 0, "down": 0}, segments.chunk_frames, download.Assembler.write

    def sending(arrays):
        counts["up"] += sum(array.nbytes for array in arrays)
        return send(arrays)

    class Counting(download.Assembler):
        def write(self, chunk):
            counts["down"] += chunk.nbytes
            write(self, chunk)

    monkeypatch.setattr(segments, "chunk_frames", sending)
    monkeypatch.setattr(download, "Assembler", Counting)
    return counts


def test_items_of_any_order_and_alignment_need_no_chunk_and_leave_no_memory(start_server, in_chunks):
    server, xs = start_server(), signals(60)
    xs[1], xs[2], xs[3], xs[4] = xs[1].astype("u1"), xs[2][..., ::-2], xs[3].astype(">f4"), xs[4].astype("u2")
    job = server.client.submit("forward", [*xs[:7], "no array", np.ones((1, 2, 9), "f4"), *xs[7:]], DOUBLING)
    assert_doubled(job.results(errors="skip"), xs)
    assert [each.item for each in job.failures()] == [7, 8]
    assert in_chunks == {"up": 0, "down": 0}
    eventually(lambda: server.metric("convserve_shared_bytes") == 0)


@pytest.mark.parametrize(
    ("flags", "shared_memory"), [({"shared_bytes": 0}, True), ({"shared_bytes": 2**22}, True), ({}, False)]
)
def test_without_shared_memory_the_bytes_go_in_chunks(start_server, in_chunks, flags, shared_memory):
    xs = signals(8)
    with connect(start_server(**flags).address, shared_memory=shared_memory) as client:
        assert_doubled(client.submit("forward", xs, DOUBLING).results(), xs)
    assert in_chunks == {"up": 8 * xs[0].nbytes + 4, "down": 8 * xs[0].nbytes}


def test_buffer_grows_after_a_result_that_did_not_fit(server, in_chunks, monkeypatch):
    monkeypatch.setattr(buffers, "_MIN_BYTES", 2**20)
    xs = signals(3, 2**22 + 1)
    job = server.client.submit("forward", xs, DOUBLING, tuning="off")
    job.wait()
    assert_doubled(job.results(), xs)
    assert in_chunks == {"up": 0, "down": xs[0].nbytes}
    job.delete()


def test_upload_and_download_outlast_their_front_end(start_server, in_chunks, monkeypatch):
    monkeypatch.setattr(upload, "_SEGMENT_ITEMS", 4)
    server, xs = start_server(frontends=1), signals(130)

    def with_a_kill(items):
        for number, item in enumerate(items):
            if number == 20:
                os.kill(*server.frontend_pids, 9)
            yield item

    job = server.client.submit("forward", with_a_kill(xs), DOUBLING)
    job.wait()
    assert_doubled(with_a_kill(job.results()), xs)
    assert 0 < in_chunks["up"] < 130 * xs[0].nbytes


def test_forked_child_and_its_parent_both_finish_a_download(server):
    script = f"""
import os, numpy as np
from convserve.client import connect
client = connect({server.address!r})
xs = [np.full((1, 1, 2**20), n, "f4") for n in range(40)]
job = client.submit("forward", xs, np.ones((1, 1, 1), "f4"), tuning="off")
job.wait()
results = enumerate(job.results())
for _ in range(6):
    next(results)
child = os.fork()
assert [n for n, y in results if (y == n).all()] == list(range(6, 40))
if not child:
    os._exit(0)
assert os.waitpid(child, 0)[1] == 0
job.delete()
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


def test_closing_the_client_frees_the_memory_of_an_unfinished_download(start_server):
    server = start_server()
    with connect(server.address) as client:
        results = client.submit("forward", signals(3), DOUBLING).results()
        next(results)
        assert server.metric("convserve_shared_bytes") > 0
    eventually(lambda: server.metric("convserve_shared_bytes") == 0)


def test_damage_fails_one_item_of_a_batch(start_server):
    server, xs = start_server(), signals(40)

    def damage(part, item):
        with open(server.state_dir / f"jobs/spool/{job.id}.{part}", "r+b") as file:
            file.seek(item * xs[0].nbytes + 1000)
            file.write(b"rot")

    with frozen(*server.pids("jobs")):
        job = server.client.submit("forward", xs, DOUBLING)
        damage("inputs", 1)
    job.wait()
    damage("results", 30)
    results = list(job.results(errors="return"))
    assert [type(results.pop(each)) for each in (30, 1)] == [StorageError] * 2
    assert_doubled(results, [xs[0], *xs[2:30], *xs[31:]])


def test_only_its_identity_can_name_a_buffer(start_server, channel_for, tmp_path):
    tokens = {name: f"{name}-secret-0123456789" for name in ("first", "second")}
    (tmp_path / "tokens").write_text("\n".join(map(" ".join, tokens.items())))
    server = start_server(credentials={"token": tokens["first"]}, token_file=tmp_path / "tokens", frontends=1)
    stub, (x,), pool = JobServiceStub(channel_for(server)), signals(1, 5), server.client._pool
    payload = np.frombuffer(DOUBLING.tobytes() + x.tobytes(), "u1")

    def described(array):
        return {"dtype": pb.DTYPE_FLOAT32, "shape": array.shape, "checksum": zlib.crc32(array.tobytes())}

    def submit(name, buffer, item=None):
        spec = {"direction": pb.DIRECTION_FORWARD, "shared": {"w": described(DOUBLING)}}
        request = {"key": "k", "spec": spec, "items": [{"x": item or described(x)}], "last": True, "buffer": buffer}
        frames = iter([pb.SubmitFrame(number=1, request=request)])
        return stub.SubmitJob(frames, metadata=[("authorization", f"Bearer {tokens[name]}")])

    with closing(buffers.JobBuffers(pool.servers[0].connection, pool.config)) as own:
        buffer = own.take(1, Deadline())
        buffer.bytes[: payload.size], ticket, region = payload, buffer.message.ticket, buffer.message.region
        for name, named in (
            ("second", buffer.message),
            ("first", {"ticket": ticket, "region": region + 1}),
            ("first", {"ticket": ticket[1:], "region": region}),
        ):
            with pytest.raises(grpc.RpcError, match="no such buffer"):
                submit(name, named)
        assert not server.client.jobs()
        job = server.client.job(submit("first", buffer.message).id)
        assert_doubled(job.results(), [x])
        job.delete()
        with pytest.raises(grpc.RpcError, match="8 bytes short"):
            submit("first", buffer.message, {"dtype": pb.DTYPE_FLOAT32, "shape": (1, 1, buffer.bytes.size // 4 + 1)})
        with connect(server.address, token=tokens["second"]) as other:
            theirs = other.submit("forward", [-x], DOUBLING)
            theirs.wait()
        request = pb.FetchResultsRequest(id=theirs.id, buffer=buffer.message)
        _, chunk = stub.FetchResults(request, metadata=[("authorization", f"Bearer {tokens['second']}")])
        assert chunk.chunk == (-2 * x).tobytes()
        np.testing.assert_array_equal(buffer.bytes[: payload.size], payload)
