"""What the server does with wrong records, and with clients that stop half-way."""

import random
import socket
import time
from collections import Counter
from contextlib import ExitStack, suppress

import numpy as np
import pytest

from convserve.core.records import CALL, CLOSED, DECLINED, JOIN, OK, SENT_AT, call_record
from convserve.protos.v1 import convserve_pb2 as pb
from tests.fuzz.conversations import CLEAR_REASONS, SMALL_LIMITS
from tests.server.frontend.test_malformed import with_bytes_changed
from tests.support.frames import chunked
from tests.support.oracle import Case, assert_close
from tests.support.raw_lanes import RawDirect, RawTcp, X, scaling
from tests.support.servers import eventually, frozen
from tests.support.transports import connect_by

CASE = Case((2, 3, 9, 8), (4, 3, 3, 3), policy={"tuning": "off"})


def three(client):
    return client.put(np.full((1, 1, 1), 3, "f4"))


def held(server):
    return server.metric("convserve_inflight_bytes") + server.metric("convserve_queue_depth")


def test_worker_declines_a_record_that_names_what_is_not_its_own(server, stub):
    w, longer = three(server.client), server.client.put(np.ones((1, 1, 2), "f4"))
    own, stranger = (RawDirect(stub.Attach(pb.AttachRequest()), w.id) for _ in range(2))
    mine, theirs = own.region, stranger.region
    own.memory[128:] = stranger.memory[128:] = 0
    for wrong in (
        *({"spans": [(mine, 0), (region, 512)]} for region in (0, theirs, 2**63)),
        *({"spans": [(region, 0), (mine, 512)]} for region in (0, theirs)),
        *({"spans": [(mine, 0), (mine, offset)]} for offset in (256, 1000, 3840, 2**64 - 256)),
        {"spans": [(mine, 0)]},
        {"spans": [(mine, 0)], "w_id": ""},
        *({"w_id": w_id} for w_id in ("", longer.id, f"{w.id} {w.id}", "0" + w.id, longer.id.replace("x2", "x1"))),
        {"handle": stranger.handle},
        *({"timeout": timeout} for timeout in (-1, float("nan"))),
    ):
        assert own.status_of(own.record(**wrong)) == DECLINED, wrong
    assert not own.memory[128:].any()
    assert not stranger.memory[128:].any()
    for sent_at in (0, 1e300, float("nan"), time.monotonic()):
        own.memory[128:] = 0
        assert own.status_of(SENT_AT.pack(sent_at) + own.record(timeout=20)[SENT_AT.size :]) == OK
        assert own.memory[128:256].tolist() == (3 * X).ravel().tolist()
    own.lane.unmap(mine)
    eventually(lambda: own.status_of(own.record()) == DECLINED)
    assert stranger.status_of(b"short") == CLOSED


def test_direct_client_that_never_reads_is_dropped_and_holds_up_nobody(server, stub):
    w = three(server.client)
    deaf = RawDirect(stub.Attach(pb.AttachRequest()), w.id)

    def send_without_reading():
        for _ in range(5000):
            deaf.socket.sendall(deaf.record())
            time.sleep(0.0005)

    with pytest.raises(ConnectionError):
        send_without_reading()
    CASE.check(server.client, "forward")


def test_region_that_is_unmapped_while_its_call_waits_is_not_written(server, stub):
    w = three(server.client)
    raw, worker = RawDirect(stub.Attach(pb.AttachRequest()), w.id), server.worker_pid
    for _ in range(4):
        assert raw.status_of(raw.record()) == OK
    raw.memory[128:] = 0
    with frozen(worker):
        raw.socket.sendall(raw.record())
        raw.lane.unmap(raw.region)
        time.sleep(0.1)
    assert raw.status_of(b"") == DECLINED
    assert (raw.memory[128:].any(), server.worker_pid) == (False, worker)


def test_tcp_lane_refuses_requests_that_do_not_match_their_bytes_and_goes_on(server, stub):
    w, offer = three(server.client), stub.Attach(pb.AttachRequest())
    with RawTcp(offer) as lane, RawTcp(offer) as other:
        for request, payload, cause in (
            (scaling(w.id), X.tobytes()[:-1], "bytes follow the request"),
            (scaling(w.id), X.tobytes() + b"0", "bytes follow the request"),
            (scaling(w.id, np.empty((1, 1, 2**20))), b"", "need stripes"),
            (scaling(w.id, operands=[{"region": 0}]), X.tobytes(), "only on a Unix socket"),
            (pb.Request(fetch={"id": w.id, "as_values": True}), b"", "only as bytes"),
            (pb.Request(), b"", "names no call"),
        ):
            assert cause in lane.ask(request, payload).error.message
        handle = lane.handle_for(w.id)
        for asked, number, w_id, payload in (
            (other, handle, w.id, X.tobytes()),
            (lane, handle + 1, w.id, X.tobytes()),
            (lane, handle, w.id, X.tobytes()[:-4]),
            (lane, handle, "0" * 20_000, X.tobytes()),
            (lane, handle, "", X.tobytes()),
        ):
            asked.socket.send(call_record(number, None, w_id.encode(), len(payload)), payload)
            assert asked.answer() == DECLINED
        lane.socket.send(call_record(handle, None, w.id.encode(), X.nbytes), X.tobytes())
        assert (lane.answer(), lane.socket.receive(X.nbytes)) == (OK, (3 * X).tobytes())
        lane.socket.send(CALL.pack(0, 0, 2**32 - 1, 0))
        with pytest.raises(ConnectionResetError):
            lane.answer()
    for stripes, chunk_bytes in ((1, 2**16), (2, 0)):
        with RawTcp(offer, stripes) as lane:
            assert "stripes come in pairs" in lane.ask(scaling(w.id), tensor_bytes=chunk_bytes).error.message


def test_first_samples_come_back_on_a_stripe_while_the_rest_is_on_its_way(server, stub):
    case = Case((8, 1, 2048, 1024), (2, 1, 2, 2), stride=1024)
    x, w, dy = case.operands()
    expected, resident = case.expected("forward", x, w, dy), server.client.put(w)
    call = {"x": chunked(x), "w": {"id": resident.id}, "convolution": {"stride": [1024]}}
    record = call_record(0, None, pb.Request(forward=call, early_chunks=True).SerializeToString(), 2**22)
    with RawTcp(stub.Attach(pb.AttachRequest()), 2) as lane:
        upload, download = lane.stripes
        download.expires_at = lane.socket.expires_at
        # The first request shows the server that the algorithm is quick.
        for parts in ([slice(0, 8)], [slice(0, 4), slice(4, 8)]):
            lane.socket.send(record)
            for part in parts:
                upload.send(x[part].tobytes())
                y = np.frombuffer(download.receive(expected[part].size * 4), "f4")
                assert_close(y, expected[part].ravel(), "float32")
            assert lane.answer().HasField("reply")


def test_tcp_lane_needs_a_ticket(stub):
    offer = stub.Attach(pb.AttachRequest())
    for ticket in (b"", offer.ticket[:-1], bytes(16) + offer.ticket[16:]):
        with pytest.raises(ConnectionResetError):
            RawTcp(pb.AttachReply(ticket=ticket, tcp=offer.tcp))
    with pytest.raises(ConnectionResetError):
        RawTcp(offer, stripes=2 * offer.tcp.max_stripes + 1)
    magic, nonce = offer.tcp.greeting[:8], offer.tcp.greeting[10:]
    for greeting in (b"GET / HTTP/1.1\r\n".ljust(26), magic + b"\xff\xff" + nonce):
        with socket.create_connection(("127.0.0.1", offer.tcp.port), 20) as plain:
            plain.sendall(greeting)
            assert plain.recv(64) == b""


def test_clients_that_stop_half_way_hold_up_nobody_and_lose_their_memory(start_server, stub_for):
    server = start_server(stall_seconds=0.5, frontends=1, inflight_bytes="100MiB")
    w, offer = three(server.client), stub_for(server).Attach(pb.AttachRequest())
    large = np.ones((1, 1, 2**23), "f4")
    big = server.client.put(large)
    with ExitStack() as opened, connect_by("tcp", server.address) as client:
        silent = [opened.enter_context(socket.create_connection(("127.0.0.1", offer.tcp.port))) for _ in range(2)]
        silent[1].sendall(offer.tcp.greeting + JOIN.pack(bytes(16), False, 999))
        direct, relayed, upload, download = (opened.enter_context(RawTcp(offer, count)) for count in (0, 0, 2, 2))
        direct.socket.send(call_record(direct.handle_for(w.id), None, w.id.encode(), X.nbytes), b"1")
        relayed.socket.send(call_record(0, None, scaling(w.id).SerializeToString(), X.nbytes), b"1")
        assert download.ask(pb.Request(fetch={"id": big.id}), tensor_bytes=2**20).HasField("reply")
        upload.socket.send(call_record(0, None, scaling(w.id, large).SerializeToString(), 2**20))
        eventually(lambda: server.metric("convserve_inflight_bytes") == 3 * large.nbytes + 2 * X.nbytes)
        with RawTcp(offer, 2) as further:
            assert further.ask(scaling(w.id, large), tensor_bytes=2**20).error.reason == "OVERLOADED"
        CASE.check(client, "forward")
        assert "stall_seconds" in upload.answer().error.message
        for lane in (direct, relayed):
            with pytest.raises(ConnectionResetError):
                lane.answer()
        eventually(lambda: held(server) == 0)
        assert server.metric("convserve_request_failures_total", reason="DEADLINE_EXCEEDED") == 3


def test_drain_waits_for_a_reply_that_is_being_read_slowly(start_server, stub_for):
    server, array = start_server(), np.arange(2**20, dtype="i4")
    resident = server.client.put(array)
    with RawTcp(stub_for(server).Attach(pb.AttachRequest())) as lane:
        lane.socket.connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        assert lane.ask(pb.Request(fetch={"id": resident.id})).HasField("reply")
        server.process.terminate()
        time.sleep(0.7)
        assert lane.socket.receive(array.nbytes) == array.tobytes()


@pytest.mark.parametrize(("seed", "rounds"), [(0, 150), pytest.param(1, 4000, marks=pytest.mark.slow)])
def test_mangled_records_get_an_answer_or_a_closed_socket_and_harm_nothing(start_server, stub_for, seed, rounds):
    server, rng, outcomes = start_server(**SMALL_LIMITS, frontends=1), random.Random(seed), Counter()
    w, offer, direct = three(server.client), stub_for(server).Attach(pb.AttachRequest()), None
    for _ in range(rounds):
        direct = direct or RawDirect(offer, w.id)
        outcomes[status := direct.status_of(with_bytes_changed(direct.record(), rng))] += 1
        direct = None if status == CLOSED else direct
        with RawTcp(offer) as lane:
            handle, body = rng.choice(((lane.handle_for(w.id), w.id.encode()), (0, scaling(w.id).SerializeToString())))
            lane.socket.send(with_bytes_changed(call_record(handle, None, body, X.nbytes), rng), X.tobytes(), bytes(32))
            time.sleep(0.002)
            with suppress(OSError):
                lane.socket.connection.shutdown(socket.SHUT_WR)
            try:
                answer = lane.answer()
            except ConnectionResetError:
                answer = CLOSED
            outcomes[answer.error.reason or OK if isinstance(answer, pb.ServerFrame) else answer] += 1
    print(outcomes)
    assert {OK, DECLINED, CLOSED} <= outcomes.keys() <= {OK, DECLINED, CLOSED, *CLEAR_REASONS}
    eventually(lambda: held(server) == 0)
    assert server.metric("convserve_request_failures_total", reason="INTERNAL") == server.client.info().restarts == 0
    assert server.metric("convserve_frontend_restarts_total") == 0
