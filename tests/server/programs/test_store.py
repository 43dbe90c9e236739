"""Programs on real servers: versions, owners, restarts, limits, faults and jobs."""

import asyncio
import functools
import hashlib
import json
import os
import signal
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from convserve.client import (
    InvalidArgumentError,
    NoAlgorithmError,
    PermissionDeniedError,
    ProgramNotFoundError,
    StorageError,
    TooLargeError,
    connect,
    connect_async,
)
from tests.support.graphs import Twin, block
from tests.support.oracle import relative_error
from tests.support.servers import eventually

SHAPE = (2, 3, 6, 5)
FIRST, SECOND = block(seed=1), block(seed=2)


@pytest.mark.slow
def test_versions_survive_a_kill_and_only_the_owner_changes_them(start_server, tmp_path):
    (tokens := tmp_path / "tokens").write_text("owner owners-secret-0123456789\nother others-secret-0123456789\n")
    flags = {"token_file": tokens, "credentials": {"token": "owners-secret-0123456789"}}
    server = start_server(**flags)
    following = server.client.load_program(FIRST.graph, name="net")
    pinned = server.client.program("net", version=1)
    assert server.client.load_program(FIRST.graph, name="net").info == following.info
    assert (following.info.inputs, following.info.outputs) == ({"in0": (-1, 3, -1, -1)}, {"out0": (-1, 5)})
    FIRST.check(pinned, SHAPE)

    with connect(server.address, token="others-secret-0123456789") as other:
        FIRST.check(other.program("net"), SHAPE)
        for change in (lambda: other.load_program(SECOND.graph, name="net"), lambda: other.remove_program("net")):
            with pytest.raises(PermissionDeniedError, match="belongs to token:owner"):
                change()

    server.client.load_program(SECOND.graph, name="net")
    SECOND.check(following, SHAPE)
    assert following.info.version == 2
    with pytest.raises(ProgramNotFoundError, match="replaced by version 2"):
        FIRST.check(pinned, SHAPE)
    with pytest.raises(ProgramNotFoundError, match="has version 2, not 1"):
        server.client.program("net", version=1)

    server.kill()
    server = start_server(**flags)
    assert server.client.programs() == [following.info]
    SECOND.check(program := server.client.program("net"), SHAPE)
    assert server.metric("convserve_algo_cache_misses_total") == 0
    assert [server.client.remove_program("net") for _ in range(2)] == [True, False]
    with pytest.raises(ProgramNotFoundError, match="no program named 'net'"):
        SECOND.check(program, SHAPE)
    eventually(lambda: server.metric("convserve_program_allocated_bytes") == 0)
    other_inputs = block("float16")
    assert server.client.load_program(other_inputs.graph, name="net").info.version == 3
    other_inputs.check(program, SHAPE)


def test_calls_during_replacements_get_one_version_or_the_other(server, client):
    x, name = FIRST.array(SHAPE), f"changing{os.getpid()}"
    program, expected = client.load_program(FIRST.graph, name=name), [each.expected(x)[0] for each in (FIRST, SECOND)]
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(lambda: [client.load_program(each.graph, name=name) for each in [SECOND, FIRST] * 8])
        while not loading.done():
            y = program(x)
            assert min(relative_error(y, each) for each in expected) < 1e-4
    assert loading.result()[-1].info.version == 17
    client.remove_program(name)


def test_limits_and_the_bounded_cache_of_shapes(start_server):
    server = start_server(program_bytes="32MiB", program_shapes=2, resident_bytes="1MiB", request_operations=1e6)
    client, large = server.client, Twin()
    program = client.load_program(FIRST.graph, name="first", tuning="off")
    for width, builds in ((4, 1), (5, 2), (4, 2), (6, 3), (4, 3), (5, 4)):
        FIRST.check(program, (1, 3, 4, width))
        assert server.metric("convserve_program_builds_total") == builds
    counters = ("convserve_device_allocations_total", "convserve_plans_built_total")
    before = list(map(server.metric, counters))
    FIRST.check(program, (1, 3, 4, 4))
    assert list(map(server.metric, counters)) == before

    with pytest.raises(TooLargeError, match="resident_bytes"):
        client.load_program(large.output(large.layer("dense", large.input(600, 0), (600, 600))).graph, name="large")
    chain = Twin()
    chain.output(functools.reduce(lambda x, _: chain.op("sigmoid", x), range(200), chain.input(1, 1)))
    with pytest.raises(TooLargeError, match="request_operations"):
        client.load_program(chain.graph, name="second")(np.ones((1, 1, 10_000), "f4"))
    with pytest.raises(TooLargeError, match="program_bytes"):
        client.load_program(SECOND.graph, name="third")
    # What a killed upload has left counts for nothing.
    (server.state_dir / "programs" / "left.upload").write_bytes(b"1234")
    assert client.load_program(FIRST.graph, name="second").info.version == 2
    assert sorted(path.suffix for path in (server.state_dir / "programs").iterdir()) == ["", ".program", ".program"]


def test_damaged_file_is_an_error_until_it_is_loaded_again(start_server):
    server = start_server()
    client = server.client
    program = client.load_program(FIRST.graph, name="net")
    (path,) = (server.state_dir / "programs").glob("*.program")
    whole = path.read_bytes()
    for damaged in (whole[:100] + b"\1\2" + whole[102:], whole[:-30], whole[:-30] + b"x" + whole[-29:], b""):
        path.write_bytes(damaged)
        with pytest.raises(StorageError, match=r"damaged .* load the program again"):
            FIRST.check(program, SHAPE)
    assert client.programs() == []
    FIRST.check(client.load_program(FIRST.graph, name="net"), SHAPE)

    length, _, weights_checksum = struct.unpack("<III", whole[-12:])
    header = whole[-12 - length : -12].replace(b'"relu"', b'"gain"')
    unknown_operator = (
        whole[: -12 - length] + header + struct.pack("<III", length, zlib.crc32(header), weights_checksum)
    )
    for later in (whole.replace(b"program 1\n", b"program 2\n"), unknown_operator):
        path.write_bytes(later)
        for use in (lambda: client.program("net"), lambda: client.load_program(FIRST.graph, name="net")):
            with pytest.raises(StorageError, match="later version"):
                use()
        client.load_program(SECOND.graph, name="other")
        assert ([each.name for each in client.programs()], path.read_bytes()) == (["other"], later)


def test_file_of_format_1_opens(start_server, tmp_path):
    """It is written out here, and must open in every later release."""
    weights = np.float32([2, -3, 1]).tobytes()
    nodes = [
        {"name": "c", "operator": "conv", "inputs": ["x"], "w_shape": [1, 1, 2], "bias": True, "padding": "same"},
        {"name": "r", "operator": "clip", "inputs": ["c"], "high": 5.0},
    ]
    graph = {"dtype": "float32", "inputs": [["x", 1, 1]], "nodes": nodes, "outputs": [["y", "r"]]}
    named = {"name": "old", "owner": "", "version": 7, "created": 1e9, "digest": "0" * 32}
    header = json.dumps({**named, "graph": graph, "policy": {"precision": "direct"}}).encode()
    trailer = struct.pack("<III", len(header), zlib.crc32(header), zlib.crc32(weights))
    (folder := tmp_path / "state/programs").mkdir(parents=True)
    path = folder / f"{hashlib.sha256(b'old').hexdigest()[:32]}.program"
    path.write_bytes(b"convserve program 1\n".ljust(64, b"\0") + weights + header + trailer)
    (folder / "retired.json").write_text('{"format": 1, "versions": {"gone": 4}}')
    client = start_server().client
    assert client.program("old", version=7)(np.float32([[[1, 2, 3]]])).tolist() == [[[-3, -4, 5]]]
    assert client.load_program(FIRST.graph, name="gone").info.version == 5


@pytest.mark.slow
def test_program_outlasts_its_worker_and_a_shortage_and_cannot_loop_restarts(start_server, saboteur):
    server = start_server(environment=saboteur.environment)
    program = server.client.load_program(FIRST.graph, name="net", tuning="off")
    FIRST.check(program, SHAPE)
    os.kill(server.worker_pid, signal.SIGKILL)
    FIRST.check(program, SHAPE)

    big = (64, 3, 64, 64)
    FIRST.check(program, big)
    saboteur.order(memory=server.metric("convserve_device_allocated_bytes") + 2**20)
    server.client.put(np.ones(2**21, "f4")).free()
    assert server.metric("convserve_program_allocated_bytes") == 0

    saboteur.order(fault="segfault", batch=7)
    with pytest.raises(NoAlgorithmError, match="crashed or hung"):
        FIRST.check(program, (7, 3, 6, 6))
    FIRST.check(program, SHAPE)
    assert server.client.info().restarts <= 4


def test_job_keeps_its_program_through_a_removal_and_a_kill(start_server):
    server = start_server()
    client, items = server.client, [FIRST.array((1, 3, 4, 4 + number % 2)) for number in range(20)]
    program = client.load_program(FIRST.graph, name="net", tuning="off")
    with pytest.raises(InvalidArgumentError, match="padding has no meaning"):
        client.submit(program, items, padding=1)
    two = block()
    with pytest.raises(InvalidArgumentError, match="2 outputs; a job takes one of each"):
        client.submit(client.load_program(two.output(two.inputs[0]).graph, name="two"), items)
    os.kill(*server.pids("jobs"), signal.SIGSTOP)
    job = client.submit(program, given := [*items, items[0][:, :2]], key="mine")
    assert client.submit(program, given, key="mine").id == job.id
    held = job.status().stored_bytes
    client.remove_program("net")
    with pytest.raises(ProgramNotFoundError):
        client.submit(program, items)
    client.load_program(SECOND.graph, name="net")
    began_with = program.info
    with pytest.raises(InvalidArgumentError, match="another version of its program"):
        client.submit(program, given, key="mine")
    server.kill()

    server = start_server()
    job = server.client.job(job.id)
    *results, failure = job.results(errors="return")
    for result, item in zip(results, items, strict=True):
        FIRST.assert_right(result, item)
    assert "but the program takes ?x3x?x?" in str(failure)
    (status,) = server.client.jobs()
    assert (status.op, status.program, status.program_digest) == ("program", "net", began_with.digest)
    eventually(lambda: job.status().stored_bytes < held - program.info.weight_bytes - sum(x.nbytes for x in items))
    assert not list(server.state_dir.glob("jobs/spool/*.program"))


def test_several_servers_and_asyncio(start_server, tmp_path):
    servers = [start_server(tmp_path / name) for name in "ab"]

    async def use():
        async with connect_async([server.address for server in servers]) as client:
            program, x = await client.load_program(FIRST.graph, name="net", tuning="off"), FIRST.array(SHAPE)
            assert [len(server.client.programs()) for server in servers] == [1, 1]
            (result,) = [each async for each in (await client.submit(program, [x])).results()]
            servers[0].client.remove_program("net")
            program = await client.program("net")
            for y in (result, *await asyncio.gather(*(program(x) for _ in range(4)))):
                FIRST.assert_right(y, x)
            assert await client.remove_program("net")
            assert servers[1].client.programs() == []

    asyncio.run(use())
