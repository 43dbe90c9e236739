"""Batch jobs through the SDK and the contract."""

import asyncio
import itertools
import os
import zlib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from convserve.client import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    JobNotFoundError,
    NoAlgorithmError,
    TooLargeError,
    connect,
    connect_async,
    local,
)
from convserve.client.jobs import segments
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.protos.v1.convserve_pb2_grpc import JobServiceStub
from tests.support.jobs import CASE, GEOMETRY, W, assert_forward, inputs
from tests.support.oracle import Case, assert_close
from tests.support.servers import eventually


@pytest.mark.parametrize(
    "dtype", ["bfloat16", *(pytest.param(each, marks=pytest.mark.slow) for each in ("float32", "complex64"))]
)
def test_three_directions_with_shared_and_own_arguments_and_shapes(client, dtype, small_segments):
    cases = [Case((1 + n % 2, 3, 7 + n % 3, 8), CASE.w, dtype, stride=2, padding=1) for n in range(6)]
    given = [case.operands(seed) for seed, case in enumerate(cases)]
    shared, bias = given[0][1], np.ones(4, given[0][1].dtype)
    filters = [w if n % 2 else shared for n, (_, w, _) in enumerate(given)]
    jobs = {
        "forward": client.submit(
            "forward", [(x, w) if n % 2 else x for n, (x, w, _) in enumerate(given)], shared, bias, **GEOMETRY
        ),
        "dgrad": client.submit(
            "dgrad", [(dy, w if n % 2 else None, x.shape) for n, (x, w, dy) in enumerate(given)], shared, **GEOMETRY
        ),
        "wgrad": client.submit("wgrad", ((dy, x) for x, _, dy in given), CASE.w, **GEOMETRY),
    }
    for op, job in jobs.items():
        for result, case, (x, _, dy), w in zip(job.results(), cases, given, filters, strict=True):
            assert_close(result, case.expected(op, x, w, dy, bias if op == "forward" else None), dtype)
        status = client.job(job.id).wait()
        assert (status.op, status.state, status.items, status.finished, status.failed) == (op, "done", 6, 6, 0)
    (total,) = client.submit("wgrad", [(dy, x) for x, _, dy in given], w_shape=CASE.w, sum=True, **GEOMETRY).results()
    assert_close(total, sum(case.expected("wgrad", *each) for case, each in zip(cases, given, strict=True)), dtype)


@pytest.mark.slow
def test_large_items_and_a_generator_that_reuses_its_buffer(client):
    case = Case((2, 3, 800, 900), CASE.w, padding=1)
    xs, buffer = inputs(3, case), np.empty(case.x, "f4", order="F")

    def refill():
        for x in xs:
            buffer[...] = x
            yield buffer

    with client.put(W) as resident:
        job = client.submit("forward", refill(), resident, padding=1, tuning="off")
    assert_forward(job.results(), xs, case)
    assert_forward(job.results(start=2), xs[2:], case)
    job.delete()


def test_bad_items_fail_alone_with_their_name_and_cause(client):
    good = inputs(2)
    items = {
        "first": good[0],
        "wrong channels": good[0][:, :2],
        "integers": good[0].astype("i4"),
        "nothing": None,
        "too many": (good[0],) * 4,
        "no algorithm": (good[0].astype("c8"), W.astype("c8")),
        "empty": good[0][:0],
        "last": good[1],
    }
    job = client.submit("forward", items, W, workspace_limit=5000 if client.info().engine == "cpu" else 0, **GEOMETRY)
    status = job.wait()
    assert (status.state, status.finished, status.failed) == ("done", 8, 5)
    assert status.first_failure.startswith("wrong channels: x of shape (2, 2, 9, 8) has 2 channels")
    causes = ("has 2 channels", "int32", "x is missing", "tuple of 4", "workspace")
    for failure, number, cause in zip(job.failures(), range(1, 6), causes, strict=True):
        assert (failure.item, failure.name) == (number, list(items)[number])
        assert str(failure.error).startswith(f"{failure.name}: ") and cause in str(failure.error)
    assert [name for name, _ in job.results(errors="skip", named=True)] == ["first", "empty", "last"]
    first, empty, last = job.results(errors="skip")
    assert_forward((first, last), good)
    assert empty.shape == (0, 4, 5, 4)
    assert isinstance(list(job.results(errors="return"))[5], NoAlgorithmError)
    with pytest.raises(InvalidArgumentError, match="wrong channels"):
        list(job.results())


def test_sum_with_a_failed_item_is_given_only_on_request(client):
    x, _, dy = operands = CASE.operands()
    job = client.submit(
        "wgrad", [(dy, x[:1]), (dy, x), (dy.astype("f8"), x.astype("f8")), (dy, x)], CASE.w, sum=True, **GEOMETRY
    )
    with pytest.raises(InvalidArgumentError, match="item 0: dy has shape"):
        next(job.results())
    with pytest.raises(InvalidArgumentError, match="one result"):
        job.results(start=1)
    (partial,) = job.results(errors="skip")
    assert_close(partial, 2 * CASE.expected("wgrad", *operands), "float32")
    assert "but the sum is float32" in str(job.failures()[1].error)
    assert list(client.submit("wgrad", [dy], CASE.w, sum=True).results(errors="skip")) == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c: c.submit("backward", [W], W), "op is 'backward'"),
        (lambda c: c.submit("forward", [], W), "no items"),
        (lambda c: c.submit("forward", "*.npy", W), "convserve job submit"),
        (lambda c: c.submit("forward", [W], W, w=W), "each at most once"),
        (lambda c: c.submit("forward", [W], W, x_shape=(1, 2)), "cannot share x_shape"),
        (lambda c: c.submit("forward", [W], W, sum=True), "sum is for wgrad"),
        (lambda c: c.submit("forward", [W], W, stride=0), "must be 1 or more"),
        (lambda c: c.submit("forward", [W], W, keep=True), "no keyword 'keep'"),
        (lambda c: c.submit("forward", [W], W, key=""), "key is ''"),
        (lambda c: c.submit("forward", [W], W.astype(int)), "the dtype of w is int64"),
    ],
)
def test_refusals_of_a_whole_job(client, call, message):
    with pytest.raises(InvalidArgumentError, match=message):
        call(client)


def test_key_resumes_an_upload_finds_its_job_and_refuses_other_content(start_server, small_segments, monkeypatch):
    client, xs, sent = start_server().client, inputs(18), []
    send = segments.chunk_frames
    monkeypatch.setattr(segments, "chunk_frames", lambda arrays: sent.extend(arrays) or send(arrays))

    def interrupted():
        yield from xs[:11]
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        client.submit("forward", interrupted(), W, key="nightly", **GEOMETRY)
    eventually(lambda: [(each.state, each.finished) for each in client.jobs()] == [("uploading", 8)])
    sent.clear()
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(client.submit, "forward", xs, W, key="nightly", **GEOMETRY).result()
    assert len(sent) == 10
    assert_forward(job.results(), xs)
    assert client.submit("forward", xs, W, key="nightly", **GEOMETRY).id == job.id
    assert len(sent) == 10
    for items, w, difference in (
        ([*xs[:9], -xs[9], *xs[10:]], W, "another item 9"),
        (xs[:-1], W, "18 items"),
        ([*xs, xs[0]], W, "18 items"),
        (xs, -W, "other options or shared arguments"),
    ):
        with pytest.raises(InvalidArgumentError, match=f"job {job.id}, which has {difference}"):
            client.submit("forward", items, w, key="nightly", **GEOMETRY)
    with ThreadPoolExecutor(4) as pool:
        twins = list(pool.map(lambda _: client.submit("forward", xs, W, key="raced", **GEOMETRY), range(4)))
    assert len({each.id for each in twins}) == 1
    assert_forward(twins[0].results(), xs)
    assert len(client.jobs()) == 2


@pytest.mark.slow
def test_cancel_delete_and_requests_going_first(start_server, saboteur):
    server, case = start_server(environment=saboteur.environment), Case((7, 3, 9, 8), CASE.w, stride=2, padding=1)
    client, xs = server.client, inputs(30, case)
    for each in (case, CASE):
        each.check(client, "forward", tuning="off")
    saboteur.order(fault="slow", batch=7)
    job = client.submit("forward", xs, W, **GEOMETRY)
    with pytest.raises(DeadlineExceededError, match="of 30 items"):
        job.wait(timeout=0.1)
    eventually(saboteur.victims)
    # Three more items were in the worker's queue ahead of these.
    for _ in range(10):
        CASE.check(client, "forward", tuning="off")
    assert len(saboteur.victims()) <= 2
    eventually(lambda: job.status().finished)
    status = job.cancel()
    saboteur.order()
    assert (status.state, job.wait().finished, job.cancel().state) == ("cancelled", status.finished, "cancelled")
    assert_forward(job.results(errors="skip"), xs[: status.finished], case)
    with pytest.raises(CancelledError, match="of its 30 items"):
        list(job.results())
    assert [path.suffix for path in (server.state_dir / "jobs/spool").iterdir()] == [".results"]
    for _ in range(2):
        job.delete()
    with pytest.raises(JobNotFoundError):
        job.status()
    assert (list((server.state_dir / "jobs/spool").iterdir()), client.jobs()) == ([], [])
    assert_forward(client.submit("forward", xs[:2], W, **GEOMETRY).results(), xs[:2], case)
    eventually(lambda: server.metric("convserve_resident_bytes") + server.metric("convserve_inflight_bytes") == 0)


@pytest.mark.slow
def test_few_slow_items_start_at_once_after_quick_ones(start_server, saboteur):
    server, case = start_server(environment=saboteur.environment), Case((7, 3, 9, 8), CASE.w, stride=2, padding=1)
    saboteur.order(fault="lag", batch=7)
    job = server.client.submit("forward", inputs(1) * 1500 + inputs(1, case) * 60, W, **GEOMETRY)
    eventually(saboteur.victims)
    held = [server.metric("convserve_inflight_bytes") for _ in range(5)]
    assert job.cancel().finished < 1560
    x, _, y = case.operands()
    assert 0 < max(held) <= 4 * (x.nbytes + y.nbytes)


def test_jobs_belong_to_an_identity_with_a_quota_and_expire(start_server, tmp_path, small_segments):
    (tmp_path / "tokens").write_text("first first-secret-0123456789\nsecond second-secret-0123456789")
    flags = {"token_file": tmp_path / "tokens", "job_bytes": 95_000, "job_days": 3 / 86_400}
    server = start_server(credentials={"token": "first-secret-0123456789"}, **flags)
    owner, xs = server.client, inputs(12)
    job = owner.submit("forward", xs[:4], W, key="same", **GEOMETRY)
    with connect(server.address, token="second-secret-0123456789") as other:
        theirs = other.submit("forward", xs[:1], W, key="same", **GEOMETRY)
        with pytest.raises(JobNotFoundError):
            other.job(job.id)
        theirs._id = job.id
        for use in (theirs.cancel, theirs.failures, lambda: next(theirs.results())):
            with pytest.raises(JobNotFoundError):
                use()
        theirs.delete()
        assert job.id not in [each.id for each in other.jobs()]
    assert_forward(job.results(), xs[:4])
    with pytest.raises(TooLargeError, match="job_bytes limit"):
        owner.submit("forward", xs[:1], W, **GEOMETRY)
    eventually(lambda: not owner.jobs() and not any((server.state_dir / "jobs/spool").iterdir()))
    with pytest.raises(TooLargeError, match="job_bytes limit"):
        owner.submit("forward", xs, W, **GEOMETRY)
    assert [(each.state, each.items) for each in owner.jobs()] == [("uploading", 8)]


def test_float16_parts_may_pass_its_range_when_their_sum_does_not(client):
    x = np.full((1, 1, 400), 200, "f2")
    job = client.submit("wgrad", [np.ones_like(x), np.full_like(x, -0.75)], x, (1, 1, 1), sum=True, precision="direct")
    np.testing.assert_array_equal(*job.results(), np.array([[[20_000]]], "f2"), strict=True)


def test_contract_with_the_stock_codec(server, channel_for):
    stub, (x,) = JobServiceStub(channel_for(server)), inputs(1)

    def described(array):
        return {"dtype": pb.DTYPE_FLOAT32, "shape": array.shape, "checksum": zlib.crc32(array.tobytes())}

    def submit(payload, numbers=None, **changes):
        spec = {
            "direction": pb.DIRECTION_FORWARD,
            "convolution": {"stride": [2], "padding": [1]},
            "shared": {"w": described(W)},
        }
        request = {
            "key": f"stock {os.getpid()}",
            "spec": spec,
            "items": [{"name": "/etc/passwd", "x": described(x)}],
            **changes,
        }
        chunks = ({"chunk": payload[at : at + 500]} for at in range(0, len(payload), 500))
        frames = zip(numbers or itertools.count(1), ({"request": request}, *chunks), strict=False)
        return stub.SubmitJob(pb.SubmitFrame(number=number, **content) for number, content in frames)

    payload = W.tobytes() + x.tobytes()
    for call, message in (
        (lambda: stub.SubmitJob(iter([])), "first frame"),
        (lambda: submit(payload[:-1]), "1 bytes short"),
        (lambda: submit(payload + b"x"), "lack only"),
        (lambda: submit(payload, numbers=[1, 2, 4]), "frame 3 must"),
        (lambda: submit(b"", first_item=2**64 - 1), "the job has 0 items"),
        (lambda: submit(b"", known_items=1), "no job has this key"),
        (lambda: submit(b"", items=[{"x": {"dtype": 3, "shape": [-1]}}]), "negative"),
        (lambda: submit(b"", items=[{"x": {"dtype": 3, "shape": [2**57]}}] * 99), "job_bytes"),
        (lambda: stub.ListJobs(pb.ListJobsRequest(page_token="?")), "page_token"),
    ):
        with pytest.raises(grpc.RpcError, match=message):
            call()
    # The repeat is what a client sends whose reply was lost.
    assert [submit(payload).items for _ in range(2)] == [1, 1]
    job = submit(b"", first_item=1, items=[], last=True)
    eventually(lambda: stub.GetJob(pb.GetJobRequest(key=job.key)).state == pb.JOB_STATE_DONE)
    head, *chunks = stub.FetchResults(pb.FetchResultsRequest(id=job.id))
    (result,) = head.results.results
    assert (head.results.last, head.results.next_item, result.name) == (True, 1, "/etc/passwd")
    assert_forward([np.frombuffer(b"".join(each.chunk for each in chunks), "f4").reshape(result.tensor.shape)], [x])
    (beyond,) = stub.FetchResults(pb.FetchResultsRequest(id=job.id, first_item=2**64 - 1))
    assert (beyond.results.last, len(beyond.results.results)) == (True, 0)


def test_asyncio(server):
    async def main(xs):
        async with connect_async(server.address) as client:
            job = await client.job((await client.submit("forward", xs, W, label="async", **GEOMETRY)).id)
            assert ((await job.wait()).label, await job.failures()) == ("async", [])
            assert job.id in [each.id for each in await client.jobs()]
            return [each async for each in job.results()]

    assert_forward(asyncio.run(main(inputs(3))), inputs(3))


def test_private_server_keeps_its_jobs_to_itself(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVSERVE_STATE_DIR", str(tmp_path))
    with local(engine=engine) as client:
        assert_forward(client.submit("forward", inputs(2), W, **GEOMETRY).results(), inputs(2))
    assert not (tmp_path / "jobs").exists()
