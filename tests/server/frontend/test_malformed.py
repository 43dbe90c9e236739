"""Seeded mangling of valid requests, against a real server."""

import random
from collections import Counter

import grpc
import numpy as np
import pytest

from convserve.core.messages import PROGRAM_SERVICE, SERVICE, TENSOR_METHODS
from convserve.protos.v1 import convserve_pb2 as pb
from tests.fuzz.conversations import CLEAR_REASONS, SMALL_LIMITS, calls, check_answers, conversations, small_graph
from tests.support.servers import eventually

EXTREMES = (0, 1, 2, 3, 4, 7, 32, -1, 2**15, 2**31 - 1, 2**31, 2**32 + 1, 2**62, 2**63 - 1, -(2**63))


def with_bytes_changed(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.choice((0, 1, 1, 1, 9))] = rng.choice((b"", b"\0", b"\xff", rng.randbytes(1)))
    return bytes(data)


def change_a_field(message, rng):
    """It stays valid protobuf, and so gets further in."""
    field = rng.choice([each for each, _ in message.ListFields()] * 3 + list(message.DESCRIPTOR.fields) or [None])
    if field is None:
        return
    if field.message_type:
        target = getattr(message, field.name)
        change_a_field(target.add() if field.is_repeated else target, rng)
        return
    value = {
        field.TYPE_STRING: rng.choice(("", "é" * 3000, "0-0/int8/1x-1", "-/float32/" + "9x" * 99 + "9", "\0\n")),
        field.TYPE_BYTES: rng.randbytes(rng.choice((0, 1, 4, 40))),
        field.TYPE_DOUBLE: rng.choice((float("nan"), float("inf"), -1.0, 1e-300, 1e300)),
        field.TYPE_BOOL: rng.random() < 0.5,
    }.get(field.type, rng.choice(EXTREMES))
    try:
        if field.is_repeated:
            values = getattr(message, field.name)
            at = rng.randint(0, len(values))
            values[at : at + rng.choice((0, 1, 1, 1))] = [value] * rng.choice((0, 1, 1, 1, 70))
        else:
            setattr(message, field.name, value)
    except ValueError:
        pass  # The field cannot hold it.


def mangled(data, kind, rng):
    if rng.random() < 0.3:
        return with_bytes_changed(data, rng)
    message = kind.FromString(data)
    for _ in range(rng.randint(1, 3)):
        change_a_field(message, rng)
    return message.SerializeToString()


def clear_reason(error):
    reason = dict(error.trailing_metadata()).get("convserve-reason")
    assert reason in CLEAR_REASONS, error
    assert error.details()
    return reason


@pytest.mark.parametrize(("seed", "rounds"), [(0, 20), pytest.param(1, 400, marks=pytest.mark.slow)])
def test_each_gets_a_clear_status_and_the_server_is_unharmed(start_server, channel_for, seed, rounds):
    server, rng, outcomes = start_server(**SMALL_LIMITS, lease_seconds=2), random.Random(seed), Counter()
    channel, resident = channel_for(server), server.client.put(np.ones((2, 2, 3), "f4"))
    server.client.load_program(small_graph(), name="net")
    tune = {"direction": 2, "dtype": 1, "x_shape": [1, 2, 5], "w_shape": [2, 2, 3], "convolution": {"stride": [1]}}
    unary = [(TENSOR_METHODS.get(kind, "RunProgram"), call) for kind, call in calls(False, resident.id)]
    unary += [("Tune", tune), ("Renew", {"ids": [resident.id]}), ("Free", {"ids": ["0"]}), ("Info", {}), ("Attach", {})]
    unary += [("Forward", {**unary[0][1], "convolution": {"padding": [10**5]}})]
    for _ in range(rounds):
        for method, call in unary:
            kind, service = getattr(pb, f"{method}Request"), PROGRAM_SERVICE if "Program" in method else SERVICE
            try:
                channel.unary_unary(f"/{service}/{method}")(mangled(kind(**call).SerializeToString(), kind, rng), 60)
                outcomes["OK"] += 1
            except grpc.RpcError as error:
                outcomes[clear_reason(error)] += 1
        for frames in conversations(resident_id=resident.id):
            for at in rng.sample((0, 0, 0, 1, 2, 3, 4), 1):
                frames[at] = mangled(frames[at], pb.ClientFrame, rng)
            if rng.random() < 0.3:
                frames = rng.choices(frames, k=rng.randint(0, 7))
            received, ended_early = [], False
            try:
                received.extend(channel.stream_stream(f"/{SERVICE}/Exchange")(iter(frames), 60))
            except grpc.RpcError as error:
                ended_early = clear_reason(error)
            outcomes += check_answers(frames, received, ended_early)
    print(outcomes)
    assert min(outcomes[each] for each in ("OK", "INVALID_ARGUMENT", "TOO_LARGE", "CANCELLED")) > 0
    eventually(lambda: server.metric("convserve_inflight_bytes") + server.metric("convserve_queue_depth") == 0)
    assert server.metric("convserve_request_failures_total", reason="INTERNAL") == server.client.info().restarts == 0
    assert server.metric("convserve_frontend_restarts_total") == 0
