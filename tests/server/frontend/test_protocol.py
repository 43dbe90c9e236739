"""The contract as a client with no SDK meets it."""

import itertools
import queue
import re

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from hypothesis import given, settings
from hypothesis import strategies as st

from convserve.core.messages import encode_settings
from convserve.core.options import parse_settings
from convserve.protos.v1 import convserve_pb2 as pb
from tests.support.frames import F32, chunked, inline, outcomes, start
from tests.support.oracle import Case, assert_close
from tests.support.servers import eventually

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3))


def test_unary_calls_and_their_stats(stub):
    x, w, dy = CASE.operands()
    replies = {
        "forward": lambda: stub.Forward(pb.ForwardRequest(x=inline(x), w=inline(w))),
        "dgrad": lambda: stub.Dgrad(pb.DgradRequest(dy=inline(dy), w=inline(w), x_shape=x.shape)),
        "wgrad": lambda: stub.Wgrad(pb.WgradRequest(dy=inline(dy), x=inline(x), w_shape=w.shape)),
    }
    for op, call in replies.items():
        call()
        reply = call()
        result = np.frombuffer(reply.result.data, "f4").reshape(reply.result.shape)
        assert_close(result, CASE.expected(op, x, w, dy), "float32")
        stats = reply.stats
        assert (stats.cache_hit, stats.tuning_seconds, bool(stats.algorithm and stats.algorithm_id)) == (True, 0, True)
        assert min(stats.queue_seconds, stats.transfer_seconds, stats.compute_seconds) > 0


def test_values_in_and_out_with_a_resident_filter(stub):
    w = stub.Put(pb.PutRequest(tensor={"dtype": pb.DTYPE_COMPLEX64, "shape": [1, 1, 1], "values": [0, 1]})).result
    x = {"dtype": pb.DTYPE_COMPLEX64, "shape": [1, 1, 2], "values": [1, 2, 3, 4]}
    reply = stub.Forward(pb.ForwardRequest(x=x, w={"id": w.id}, delivery={"as_values": True}))
    assert list(reply.result.values) == pytest.approx([-2, 1, -4, 3], abs=1e-5)
    assert list(stub.Fetch(pb.FetchRequest(id=w.id, as_values=True)).result.values) == [0, 1]
    stub.Free(pb.FreeRequest(ids=[w.id, "no such id"]))
    with pytest.raises(grpc.RpcError) as gone:
        stub.Fetch(pb.FetchRequest(id=w.id))
    assert gone.value.code() is grpc.StatusCode.NOT_FOUND


ONE = {"dtype": F32, "shape": [1, 1, 1], "values": [1]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"x": None}, "x is missing"),
        ({"x": {"shape": [1, 1, 1], "values": [1]}}, "x.dtype is not set"),
        ({"x": {**ONE, "dtype": 99}}, "x.dtype is 99"),
        ({"x": {**ONE, "values": [1, 2]}}, "x.values has 2 numbers"),
        ({"x": {**ONE, "values": [], "data": b"abc"}}, "x.data has 3 bytes"),
        ({"x": {**ONE, "values": []}}, "x.data has 0 bytes"),
        ({"x": {**ONE, "data": b"abcd"}}, "more than one of"),
        ({"x": {**ONE, "values": [], "chunked": True}}, "only Exchange allows"),
        ({"x": {**ONE, "shape": [-1, -1, 1]}}, "negative"),
        ({"x": {**ONE, "shape": [2**62, 2**62, 0]}}, "no memory can hold"),
        ({"x": {**ONE, "dtype": pb.DTYPE_FLOAT16}}, "x is float16 but w is float32"),
        (
            {"x": {**ONE, "dtype": pb.DTYPE_INT8, "values": [200]}, "w": {**ONE, "dtype": pb.DTYPE_INT8}},
            "integers from",
        ),
        ({"w": {**ONE, "shape": [1, 1, 2], "values": [1, 2]}}, "the filter must fit"),
        ({"convolution": {"stride": [0]}}, "stride is 0"),
        ({"convolution": {"dilation": [0]}}, "dilation is 0"),
        ({"convolution": {"groups": 0}}, "groups is 0"),
        ({"convolution": {"padding": [1], "padding_mode": pb.PADDING_MODE_SAME}}, "both set"),
        ({"convolution": {"padding_rule": pb.PADDING_MODE_SAME}}, "names no boundary"),
        ({"convolution": {"padding_mode": 5, "padding_rule": 6}}, "padding_rule is 6"),
        ({"convolution": {"activation": 7}}, "activation is 7"),
        ({"policy": {"algorithm_id": '{"engine": 0}'}}, "does not list it"),
        ({"delivery": {"keep": True, "as_values": True}}, "both keep and as_values"),
    ],
)
def test_server_validates_for_itself(stub, fields, message):
    with pytest.raises(grpc.RpcError, match=re.escape(message)) as refusal:
        stub.Forward(pb.ForwardRequest(**{"x": ONE, "w": ONE, **fields}))
    assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert ("convserve-reason", "INVALID_ARGUMENT") in refusal.value.trailing_metadata()


def test_a_boundary_is_sent_where_release_0_1_0_refuses_it():
    """That release knows the values up to 3 there, and ignores fields that it does not know."""
    sent = encode_settings(parse_settings({"padding": "same", "padding_mode": "circular"}))
    assert (sent.padding_mode, sent.padding_rule) == (7, 1)


def test_bytes_that_are_not_protobuf(channel_for, server):
    channel = channel_for(server)
    for call in (
        lambda: channel.unary_unary("/convserve.v1.ConvService/Forward")(b"\xff\xff"),
        lambda: list(channel.stream_stream("/convserve.v1.ConvService/Exchange")(iter([b"\xff\xff"]))),
    ):
        with pytest.raises(grpc.RpcError, match="not a valid") as refusal:
            call()
        assert refusal.value.code() is grpc.StatusCode.INVALID_ARGUMENT


def test_tiny_request_with_a_huge_result_is_refused_from_its_header(stub):
    three_axes = {**ONE, "shape": [1] * 5}
    request = pb.ForwardRequest(x=three_axes, w=three_axes, convolution={"padding": [20_000]})
    with pytest.raises(grpc.RpcError, match="in chunks, on Exchange"):
        stub.Forward(request)
    (error,) = outcomes(stub.Exchange(iter([pb.ClientFrame(request={"forward": request})]))).values()
    assert (error.reason, error.code) == ("TOO_LARGE", grpc.StatusCode.RESOURCE_EXHAUSTED.value[0])
    assert "tensor_bytes" in error.message


def test_stream_interleaves_requests_that_fail_alone(stub):
    ids = (0, 7, 2**64 - 1)
    operands = {request_id: CASE.operands(seed) for seed, request_id in enumerate(ids)}
    x, w, _ = operands[0]

    def frames_of(request_id, x, w, _):
        yield start(request_id, chunked(x), chunked(w))
        payload = w.tobytes() + x.tobytes()
        yield from (
            pb.ClientFrame(request_id=request_id, chunk=payload[at : at + 301]) for at in range(0, len(payload), 301)
        )

    failing = [
        start(1, inline(x), inline(w[:, :2])),
        pb.ClientFrame(request_id=1, chunk=b"ignored"),
        start(2, chunked(x), inline(w), timeout_seconds=1e-4),
        start(3, chunked(x), inline(w)),
        pb.ClientFrame(request_id=3, cancel={}),
        start(4, chunked(x), inline(w)),
        pb.ClientFrame(request_id=4, chunk=bytes(x.nbytes + 1)),
        start(5, chunked(x), inline(w)),
        pb.ClientFrame(request_id=6, request={}),
    ]
    sources = [failing, *(frames_of(request_id, *each) for request_id, each in operands.items())]
    frames = [frame for turn in itertools.zip_longest(*sources) for frame in turn if frame is not None]
    outbox = queue.SimpleQueue()
    for frame in frames:
        outbox.put(frame)
    received = []
    for frame in stub.Exchange(iter(outbox.get, None), timeout=60):
        received.append(frame)
        if frame.request_id == 2:
            outbox.put(None)
    results = outcomes(received)

    for request_id in ids:
        assert_close(results[request_id], CASE.expected("forward", *operands[request_id]), "float32")
    reasons = [results[request_id].reason for request_id in range(1, 7)]
    assert reasons == ["INVALID_ARGUMENT", "DEADLINE_EXCEEDED", "CANCELLED", *["INVALID_ARGUMENT"] * 3]
    assert f"{x.nbytes} bytes short" in results[5].message


@pytest.mark.parametrize("ending", ["the rest", "cancel"])
def test_first_samples_come_back_while_the_rest_is_on_its_way(stub, ending):
    case = Case((8, 1, 2048, 1024), (2, 1, 2, 2), stride=1024)
    x, w, dy = case.operands()
    expected, outbox = case.expected("forward", x, w, dy), queue.SimpleQueue()
    frames = stub.Exchange(iter(outbox.get, None), timeout=60)
    # The first request shows the server that the algorithm is quick.
    for request_id, samples in ((1, 8), (2, 4)):
        call = {"x": chunked(x), "w": inline(w), "convolution": {"stride": [1024]}}
        outbox.put(pb.ClientFrame(request_id=request_id, request={"forward": call, "early_chunks": True}))
        outbox.put(pb.ClientFrame(request_id=request_id, chunk=x.tobytes()[: samples * x[0].nbytes + 99]))
        frame = next(frames)
        assert (frame.request_id, frame.HasField("reply")) == (request_id, request_id == 1)
        part = np.frombuffer(frame.chunk or frame.first_chunk, "f4")
        assert_close(part, expected[:samples].ravel(), "float32")
    rest = {"cancel": {}} if ending == "cancel" else {"chunk": x[4:].tobytes()[99:]}
    outbox.put(pb.ClientFrame(request_id=2, **rest))
    outbox.put(None)
    (last,) = frames
    if ending == "cancel":
        assert last.error.reason == "CANCELLED"
    else:
        assert_close(np.frombuffer(last.first_chunk, "f4"), expected[4:].ravel(), "float32")


def test_reused_request_id_ends_the_stream(stub):
    x, w, _ = CASE.operands()
    with pytest.raises(grpc.RpcError, match="already in use"):
        list(stub.Exchange(iter([start(1, chunked(x), inline(w))] * 2)))


@pytest.mark.parametrize("stage", ["uploading", "downloading"])
@pytest.mark.slow
def test_vanished_client_holds_no_memory(start_server, stub_for, stage):
    server = start_server(inflight_bytes="100MB")
    x, w = np.ones((1, 1, 1000, 1000), "f4"), np.ones((20, 1, 1, 1), "f4")
    outbox = queue.SimpleQueue()
    outbox.put(start(1, (chunked if stage == "uploading" else inline)(x), inline(w)))
    call = stub_for(server).Exchange(iter(outbox.get, None))
    if stage == "downloading":
        assert next(call).HasField("reply")
    eventually(lambda: server.metric("convserve_inflight_bytes") > 80e6)
    (refusal,) = outcomes(stub_for(server).Exchange(iter([start(1, chunked(x), inline(w))]))).values()
    assert refusal.reason == "OVERLOADED"
    call.cancel()
    outbox.put(None)
    eventually(lambda: server.metric("convserve_inflight_bytes") == 0)
    assert server.metric("convserve_requests_total", code="CANCELLED") == 1


sizes = st.lists(st.sampled_from([1, 1, 1, 2, 2, 3, 0, -1, 2**40]), max_size=4)


@settings(max_examples=300)
@given(
    shapes=st.lists(st.one_of(st.lists(st.integers(1, 2), min_size=3, max_size=3), sizes), min_size=2, max_size=2),
    dtype=st.integers(0, 9),
    geometry=st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(("stride", "padding", "dilation"), sizes),
            **dict.fromkeys(("groups", "layout", "filter_layout", "padding_mode", "out_dtype"), st.integers(0, 4)),
        },
    ),
    kind=st.sampled_from(["forward", "conv_transpose"]),
    lengths=st.lists(st.sampled_from([0, 1, 4, 8, 16]), max_size=6),
)
def test_any_request_gets_one_clear_answer(stub, shapes, dtype, geometry, kind, lengths):
    x, w = ({"dtype": dtype, "shape": shape, "chunked": True} for shape in shapes)
    call = {"x": x, "w": w, "convolution": geometry, "policy": {"tuning": pb.TUNING_OFF}}
    frames = [pb.ClientFrame(request={kind: call}), *(pb.ClientFrame(chunk=bytes(length)) for length in lengths)]
    (answer,) = (frame for frame in stub.Exchange(iter(frames), timeout=60) if not frame.HasField("chunk"))
    assert answer.HasField("reply") or answer.error.reason in ("INVALID_ARGUMENT", "TOO_LARGE")


@pytest.mark.parametrize("service", ["", "convserve.v1.ConvService"])
def test_health(channel_for, server, service):
    reply = health_pb2_grpc.HealthStub(channel_for(server)).Check(health_pb2.HealthCheckRequest(service=service))
    assert reply.status == health_pb2.HealthCheckResponse.SERVING
