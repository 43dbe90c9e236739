"""No stream that was opened with a token gets anywhere once that token is withdrawn."""

import queue

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from convserve.client import Graph, UnauthenticatedError, connect
from convserve.client.transport.channel import GrpcChannel
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import ConvServiceStub, JobServiceStub
from tests.support.servers import eventually

OLD, NEW = "old-secret-0123456789", "new-secret-0123456789"
X, W = np.ones((1, 3, 8, 8), "f4"), np.ones((2, 3, 3, 3), "f4")


def network(w):
    graph = Graph("float32")
    graph.output("y", graph.conv(graph.input("x", 3, 2), w))
    return graph


def frames_of(call, monkeypatch):
    """The method and the frames that the SDK would send."""
    sent = []

    def record(self, path, frames, deadline):
        sent.extend((path, list(frames)))
        raise KeyError

    with monkeypatch.context() as patched, pytest.raises(KeyError):
        patched.setattr(GrpcChannel, "stream_unary", record)
        call()
    return sent


def is_refused(client):
    try:
        client.info()
    except UnauthenticatedError:
        return True
    return False


def test_open_streams_end_with_their_token(start_server, tmp_path, monkeypatch):
    (tokens := tmp_path / "tokens").write_text(f"alice {OLD}\nalice {NEW}\n")
    server, metadata = (
        start_server(token_file=tokens, frontends=1, credentials={"token": NEW}),
        [("authorization", f"Bearer {OLD}")],
    )
    client, pending = server.client, []
    client.load_program(network(W), name="p")
    # Its result is far more than the windows of HTTP/2 let through unread.
    large = client.submit("forward", [np.ones((1, 1, 4096), "f4")], np.ones((2048, 1, 1), "f4"), tuning="off")
    assert large.wait().failed == 0

    def held(first, rest):
        """The rest, and the end of the stream, follow the withdrawal."""
        frames = queue.SimpleQueue()
        for frame in first:
            frames.put(frame)
        pending.append((frames, [*rest, None]))
        return iter(frames.get, None)

    options = [("grpc.http2.bdp_probe", 0), ("grpc.max_receive_message_length", -1)]
    with grpc.insecure_channel(server.address, options) as channel, connect(server.address, token=OLD) as old:
        uploads = []
        for split in (0, 1, 99):
            for call in (lambda: old.submit("forward", [X], W), lambda: old.load_program(network(-W), name="p")):
                path, frames = frames_of(call, monkeypatch)
                uploads.append(channel.stream_unary(path).future(held(frames[:split], frames[split:]), 60, metadata))
        fetch = JobServiceStub(channel).FetchResults(pb.FetchResultsRequest(id=large.id), 60, metadata)
        put = {"put": {"tensor": {"dtype": pb.DTYPE_FLOAT32, "shape": [2], "chunked": True}}}
        first, rest = [pb.ClientFrame(request_id=1, request=put)], [pb.ClientFrame(request_id=1, chunk=bytes(8))]
        exchange = ConvServiceStub(channel).Exchange(held(first, rest), 60, metadata)
        listing = [reflection_pb2.ServerReflectionRequest(list_services="")]
        reflection = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo(
            held(listing, listing), 60, metadata
        )
        assert next(fetch).results.last and next(reflection).list_services_response.service
        eventually(lambda: len(client.jobs()) == 3 and server.metric("convserve_inflight_bytes"))

        tokens.write_text(f"alice {NEW}\n")
        eventually(lambda: is_refused(old))
        for frames, rest in pending:
            for frame in rest:
                frames.put(frame)
        assert [each.code() for each in uploads] == [grpc.StatusCode.UNAUTHENTICATED] * 6
        for stream in (fetch, exchange, reflection):
            with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                list(stream)
    assert [each.items for each in client.jobs()] == [1, 0, 0]
    assert client.program("p").info.version == 1
    assert server.metric("convserve_resident_bytes") == 0
