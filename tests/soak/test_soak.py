"""A long mixed load, after which the server must hold no more than it did part of the way through."""

import asyncio
import itertools
import queue
import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import grpc
import numpy as np
import pytest

from convserve.client import DeadlineExceededError, InvalidArgumentError, TooLargeError, connect_async
from convserve.protos.v1.convserve_pb2_grpc import ConvServiceStub
from tests.support.frames import chunked, inline, start
from tests.support.graphs import block
from tests.support.oracle import OPS, Case, assert_close
from tests.support.servers import eventually
from tests.support.transports import TRANSPORTS, connect_by, keywords_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

MIB, STAGES, CLIENTS = 2**20, 20, 4
LARGE = Case((2, 3, 300, 200), (4, 3, 3, 3))
STRIPED = Case((2, 1, 800, 700), (2, 1, 2, 2), stride=100)
ROLES = ("supervisor", "frontend", "worker", "clerk", "monitor")


def nth_case(number):
    """No two are alike, and late ones are no larger than early ones."""
    scrambled = number * 7919 % 48_000
    scrambled, (height, width) = scrambled // 400, divmod(scrambled % 400, 20)
    scrambled, (channels, filters) = scrambled // 30, divmod(scrambled % 30, 5)
    x, w = (1 + scrambled % 2, 1 + channels, 3 + height, 3 + width), (1 + filters, 1 + channels, 3, 3)
    return Case(x, w, ("float32", "float16")[scrambled // 2], padding=1, policy={"tuning": "off"})


class Load:
    def __init__(self, server, new_shapes):
        self._server = server
        self._numbers = itertools.count(40)
        self._usual = [self._prepared(nth_case(number), OPS[number % 3]) for number in range(40)]
        self._large, self._striped = (self._prepared(case, "forward") for case in (LARGE, STRIPED))
        self.clients = [connect_by(each, server.address) for each in (*TRANSPORTS, "shared")]
        self._network = block()
        self._programs = [each.load_program(self._network.graph, name="soak", tuning="off") for each in self.clients]
        self.counts, self._lock = Counter(), threading.Lock()
        self._weights = {
            self.usual: 850 - new_shapes,
            self.new_shape: new_shapes,
            self.newly_tuned: 1,
            self.resident: 50,
            self.large: 10,
            self.refused: 30,
            self.timed_out: 10,
            self.cancelled: 5,
            self.dropped_connection: 10,
            self.brief_client: 5,
            self.job: 2,
            self.program: 30,
            self.replaced_program: 1,
        }

    def run(self, turn, seed, until):
        rng = random.Random(seed)
        while not until():
            for kind in rng.choices(list(self._weights), self._weights.values(), k=20):
                kind(self.clients[turn], rng)
                with self._lock:
                    self.counts[kind.__name__] += 1

    def usual(self, client, rng):
        self._check(client, *rng.choice(self._usual))

    def new_shape(self, client, rng):
        nth_case(next(self._numbers)).check(client, rng.choice(OPS))

    def newly_tuned(self, client, rng):
        replace(nth_case(next(self._numbers)), policy={}).check(client, rng.choice(OPS))

    def resident(self, client, rng):
        """One tensor is freed, and the other left to the collector."""
        case, op, (x, w, dy), expected = rng.choice(self._usual)
        with client.put(w) as weights:
            assert_close(case.call(client, op, x, weights, dy, keep=True).numpy(), expected, case.dtype)

    def large(self, client, rng):
        self._check(client, *rng.choice((self._large, self._striped)))

    def refused(self, client, rng):
        with pytest.raises((InvalidArgumentError, TooLargeError)):
            client.forward([[[[1.0]]]], [[[[1.0]]]], **rng.choice([{"algo": "none"}, {"padding": 10**6}]))

    def timed_out(self, client, rng):
        with suppress(DeadlineExceededError):
            self._check(client, *rng.choice((self._large, self._striped)), timeout=rng.uniform(1e-4, 5e-3))

    def cancelled(self, client, rng):
        async def call_and_cancel():
            async with connect_async(self._server.address, **keywords_for(rng.choice(TRANSPORTS))) as other:
                call = asyncio.create_task(other.forward(*self._large[2][:2], keep=rng.random() < 0.5))
                await asyncio.sleep(rng.uniform(0, 0.02))
                call.cancel()
                await asyncio.wait([call])

        asyncio.run(call_and_cancel())

    def dropped_connection(self, client, rng):
        """In the middle of an upload, or of a download."""
        (x, w, _), outbox = self._large[2], queue.SimpleQueue()
        with grpc.insecure_channel(self._server.address, [("grpc.use_local_subchannel_pool", 1)]) as channel:
            frames = ConvServiceStub(channel).Exchange(iter(outbox.get, None))
            outbox.put(start(1, chunked(x), inline(w)))
            outbox.put(start(2, inline(x), inline(w)))
            next(frames)
        outbox.put(None)

    def brief_client(self, client, rng):
        with connect_by(rng.choice(("shared", "tcp")), self._server.address) as other:
            other.empty(1000)
            self.usual(other, rng)

    def job(self, client, rng):
        case, _, (x, w, dy), _ = rng.choice(self._usual)
        job = client.submit("forward", [x] * 5, w, **case.keywords)
        for y in job.results():
            assert_close(y, case.expected("forward", x, w, dy), case.dtype)
        job.delete()

    def program(self, client, rng):
        """With more shapes than the server keeps ready."""
        x = np.random.default_rng(rng.getrandbits(32)).standard_normal(
            (rng.randint(1, 2), 3, rng.randint(4, 6), 5), "f4"
        )
        self._network.assert_right(self._programs[self.clients.index(client)](x), x)

    def replaced_program(self, client, rng):
        network = block(seed=rng.getrandbits(32))
        program = client.load_program(network.graph, name=f"brief{self.clients.index(client)}", tuning="off")
        network.check(program, (1, 3, 4, 5))

    def _prepared(self, case, op):
        operands = case.operands()
        return case, op, operands, case.expected(op, *operands)

    def _check(self, client, case, op, operands, expected, **more):
        assert_close(case.call(client, op, *operands, **more), expected, case.dtype)


def reading(server):
    """Once all that the stage began has ended."""
    held = ("inflight_bytes", "queue_depth", "resident_bytes")
    eventually(lambda: not any(server.metric(f"convserve_{name}") for name in held), 60)
    time.sleep(1)
    figures = {f"{role} MiB": server.metric("convserve_process_private_bytes", role=role) / MIB for role in ROLES}
    return figures | {
        "threads": server.metric("convserve_process_threads"),
        "descriptors": server.metric("convserve_process_open_fds"),
        "shared MiB": server.metric("convserve_shared_bytes") / MIB,
        "pool MiB": server.metric("convserve_device_allocated_bytes") / MIB,
        "device MiB": server.metric("convserve_device_used_bytes") / MIB,
    }


def soak(server, requests, new_shapes):
    """Returns how much each figure has grown, from the three stages that end at 65% of the load to the last three.

    `new_shapes` are per thousand calls.
    """
    load, readings = Load(server, new_shapes), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        for stage in range(1, STAGES + 1):

            def until(stage=stage):
                return load.counts.total() >= requests * stage // STAGES

            for each in [pool.submit(load.run, turn, stage * CLIENTS + turn, until) for turn in range(CLIENTS)]:
                each.result()
            readings.append(reading(server))
            print(load.counts.total(), {name: round(value, 1) for name, value in readings[-1].items()})
    for client in load.clients:
        client.close()
    eventually(lambda: server.metric("convserve_shared_bytes") == 0)
    failures = {
        reason: server.metric("convserve_request_failures_total", reason=reason)
        for reason in ("CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL")
    }
    print(dict(load.counts), failures, server.metric("convserve_requests_total"), "requests")
    assert server.metric("convserve_algo_cache_misses_total") > 0.8 * requests * new_shapes / 1000
    assert failures["CANCELLED"] > requests / 200
    assert failures["INTERNAL"] == server.client.info().restarts == 0
    return {
        name: statistics.median(each[name] for each in readings[-3:])
        - statistics.median(each[name] for each in readings[10:13])
        for name in readings[0]
    }


def test_host_memory_threads_and_descriptors_stay_flat(start_server):
    server = start_server(
        engine="cpu", frontends=1, cache_entries=2000, lease_seconds=2, tuning_seconds=0.05, program_shapes=4
    )
    # The worker's bounded caches settle after about 13,000 shapes, which must come before the middle.
    growth = soak(server, 100_000, new_shapes=270)
    print("growth", growth)
    # A leak of 60 bytes a request would exceed this. A front end's heap of chunk buffers varies by a few MiB.
    assert all(growth[f"{role} MiB"] < (5 if role == "frontend" else 2) for role in ROLES)
    assert growth["shared MiB"] <= 8
    assert max(growth["threads"], growth["descriptors"]) <= 4


@pytest.mark.gpu
def test_device_memory_stays_flat(start_server):
    """Nothing else may use the GPU meanwhile."""
    server = start_server(cache_entries=500, lease_seconds=2, tuning_seconds=0.2, program_shapes=4)
    growth = soak(server, 6_000, new_shapes=25)
    print("growth", growth)
    assert server.metric("convserve_device_used_bytes") > 100 * MIB
    assert max(growth["device MiB"], growth["pool MiB"]) <= 8


def test_making_a_program_ready_again_and_again_leaks_nothing(start_server):
    """On a GPU, each call builds and destroys plans and a CUDA graph."""
    server, network, readings = start_server(program_shapes=1), block("float16"), []
    program = server.client.load_program(network.graph, name="net", tuning="off")
    for rounds in (100, 400):
        for turn in range(rounds):
            network.check(program, (1, 3, 4, 4 + turn % 2))
        readings.append(reading(server))
    growth = {name: readings[1][name] - readings[0][name] for name in ("worker MiB", "pool MiB", "device MiB")}
    print("growth", growth)
    assert server.metric("convserve_program_builds_total") == 500
    assert max(growth["worker MiB"], growth["pool MiB"]) < 2
    # On the CPU engine, that is the whole host's memory.
    assert growth["device MiB"] <= 2 or server.client.info().engine == "cpu"
