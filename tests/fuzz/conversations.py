"""Valid requests of every kind, to be mangled, and what any answer to them must be like."""

import math
from collections import Counter

from convserve.client import Graph
from convserve.protos.v1 import convserve_pb2 as pb

# So that no mangled size makes real work.
SMALL_LIMITS = {"tensor_bytes": 2**16, "request_operations": 1e6, "resident_bytes": 2**20, "tuning_seconds": 0}
CLEAR_REASONS = {
    *("INVALID_ARGUMENT", "NO_ALGORITHM", "TENSOR_NOT_FOUND", "TENSOR_LOST", "TOO_LARGE"),
    *("DEADLINE_EXCEEDED", "CANCELLED", "PROGRAM_NOT_FOUND"),
}


def small_graph():
    """To be loaded as "net"."""
    graph = Graph()
    graph.output("y", graph.max_pool(graph.conv(graph.input("x", 2, 1), [[[1, 2], [3, 4]]]), 2))
    return graph


def calls(chunked, resident_id="0-0/float32/2x2x3"):
    def tensor(*shape, dtype=pb.DTYPE_FLOAT32, itemsize=4):
        source = {"chunked": True} if chunked else {"data": bytes(math.prod(shape) * itemsize)}
        return {"dtype": dtype, "shape": shape, **source}

    x, w, dy, policy = tensor(1, 2, 5), tensor(2, 2, 3), tensor(1, 2, 3), {"precision": 1, "tuning": 3}
    geometry = {"stride": [1], "padding": [0, 0], "dilation": [1], "groups": 1, "layout": 1, "filter_layout": 1}
    common = {"convolution": geometry, "policy": policy}
    int8 = {name: tensor(1, 1, 2, 4, dtype=pb.DTYPE_INT8, itemsize=1) for name in "xw"}
    return [
        ("forward", {"x": x, "w": w, "bias": tensor(2), **common}),
        ("forward", {"x": x, "w": {"id": resident_id}, "delivery": {"keep": True}}),
        ("forward", {**int8, "convolution": {"layout": 3, "padding_mode": 1, "activation": 1, "out_dtype": 3}}),
        ("dgrad", {"dy": dy, "w": w, "x_shape": [1, 2, 5], **common, "delivery": {"as_values": True}}),
        ("wgrad", {"dy": dy, "x": x, "w_shape": [2, 2, 3], "policy": {"deterministic": True, "workspace_limit": 9999}}),
        ("backward", {"dy": dy, "x": x, "w": w, "dx": {}, "dw": {"algorithm_id": "0"}, "db": {}, **common}),
        ("backward", {"dy": dy, "x": x, "w": w, "dx": {}, "db": {}, "convolution": {"flip": True}}),
        ("conv_transpose", {"x": dy, "w": w, "output_padding": [1], "convolution": {"stride": [2]}}),
        ("softmax", {"x": x, "axis": 1, "log": True}),
        ("put", {"tensor": {"dtype": pb.DTYPE_COMPLEX64, "shape": [1], "values": [1, 2]}}),
        ("put", {"tensor": x}),
        ("fetch", {"id": resident_id, "as_values": True}),
        ("run_program", {"name": "net", "inputs": [x]}),
        ("run_program", {"name": "net", "inputs": [{"id": resident_id}], "delivery": {"keep": True}}),
    ]


def conversations(**more):
    """Each is the serialised frames of one stream."""
    for kind, call in calls(chunked=True, **more):
        request = pb.Request(timeout_seconds=50, early_chunks=True, preferred_device=0, **{kind: call})
        given = call.get("inputs", call.values())
        shapes = [each["shape"] for each in given if isinstance(each, dict) and each.get("chunked")]
        payload = bytes(sum(map(math.prod, shapes)) * (1 if call.get("x", {}).get("dtype") == pb.DTYPE_INT8 else 4))
        frames = [
            pb.ClientFrame(request_id=1, request=request, first_chunk=payload[:3]),
            pb.ClientFrame(request_id=1, chunk=payload[3:9]),
            pb.ClientFrame(request_id=2, request=request),
            pb.ClientFrame(request_id=1, chunk=payload[9:]),
            pb.ClientFrame(request_id=2, cancel={}),
        ]
        yield [frame.SerializeToString() for frame in frames]


def check_answers(sent, received, ended_early):
    """Each request has one answer, and each refusal is a clear one. Returns how many there are of each kind."""
    answers = [frame for frame in map(pb.ServerFrame.FromString, received) if not frame.HasField("chunk")]
    for answer in answers:
        assert answer.HasField("reply") or (answer.error.reason in CLEAR_REASONS and answer.error.message), answer
    if not ended_early:
        requests = (frame for frame in map(pb.ClientFrame.FromString, sent) if frame.HasField("request"))
        assert Counter(frame.request_id for frame in requests) == Counter(frame.request_id for frame in answers)
    return Counter(answer.error.reason or "OK" for answer in answers)
