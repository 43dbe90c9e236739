"""Tiled results against PyTorch's untiled ones, and a real cluster."""

import os
import signal
import subprocess
import sys
from dataclasses import replace

import dask
import dask.array as da
import numpy as np
import pytest
import scipy.ndimage
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st

from convserve.client import InvalidArgumentError
from convserve.client import dask as tiled
from convserve.client.dask.tasks import _nearest_first
from convserve.core.halos import ConvAxis
from tests.support.docs import ROOT
from tests.support.oracle import OPS, PADDING_MODES, Case, assert_close, random_case, to_layout
from tests.support.servers import eventually


def in_random_chunks(array, rng):
    """Uneven ones, on every axis, some of them empty."""
    cuts = (np.sort([0, *rng.integers(0, size + 1, rng.integers(3)), size]) for size in array.shape)
    return da.from_array(array, tuple(tuple(np.diff(each).tolist()) for each in cuts))


def call(case, op, x, w, dy, bias=None, **more):
    keywords = {**case.keywords, **more}
    if op == "wgrad":
        return tiled.wgrad(dy, x, w.shape, **keywords)
    keywords.update(bias=bias, activation="relu" if case.relu else None)
    return tiled.forward(x, w, **keywords) if op == "forward" else tiled.dgrad(dy, w, x.shape, **keywords)


@settings(max_examples=500)
@given(*[st.integers(1, 6)] * 3, st.integers(0, 20), st.integers(0, 30), st.integers(1, 12))
def test_halos_hold_exactly_the_taps_that_reach_a_tile(stride, taps, dilation, before, start, length):
    span, tile = dilation * (taps - 1) + 1, range(start, start + length)
    axis = ConvAxis(stride, span, before)
    read = {y * stride + tap * dilation - before for y in tile for tap in range(taps)}
    assert axis.x_for(tile) == range(min(read), max(read) + 1)

    reaching = {y for y in range(-40, 70) for tap in range(taps) if y * stride + tap * dilation - before in tile}
    y, (local_before, local_after) = axis.y_for(tile)
    assert reaching <= set(y)
    assert min(local_before, local_after) >= 0
    assert (local_before + length + local_after - span) // stride + 1 == len(y)
    assert start - local_before == y.start * stride - before


@pytest.mark.parametrize("mode", [None, *PADDING_MODES])
@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(each, marks=pytest.mark.slow) for each in range(3, 30))])
def test_tiled_equals_untiled(server, seed, mode):
    case, rng = (
        random_case(seed, ("float32", "float16", "complex64", "float64", "bfloat16")),
        np.random.default_rng(seed),
    )
    case = replace(case, policy={"tuning": "off"}, padding_mode=mode)
    x, w, dy = operands = case.operands()
    x, dy, w = (
        in_random_chunks(each, rng) for each in (to_layout(x, case.layout), to_layout(dy, case.layout), case.w_form(w))
    )
    for op in OPS:
        bias, shape = case.bias_for(op), (x if op == "dgrad" else dy).shape
        chunks = tuple(int(rng.integers(max(size // 3, 1), size + 1)) for size in shape) if seed % 2 else None
        result = call(case, op, x, w, dy, bias, servers=server.address, chunks=chunks)
        expected = case.expected(op, *operands, bias)
        assert (result.shape, result.dtype) == (expected.shape, x.dtype)
        assert_close(result.compute(scheduler="threads"), expected, case.dtype)


@pytest.mark.parametrize(
    "case",
    [
        Case((1, 1, 9), (1, 1, 2), padding=((7, 8),)),
        Case((1, 1, 20), (1, 1, 1), stride=6),
        Case((2, 2, 12), (2, 2, 3), dilation=5, padding=2),
        Case((0, 2, 12), (2, 2, 3)),
        Case((1, 1, 3), (1, 1, 2), padding=((7, 8),), padding_mode="reflect"),
    ],
    ids=["tiles of padding alone", "tiles that the stride skips", "halos wider than tiles", "no samples", "mirrors"],
)
def test_tiles_of_two(server, case):
    x, w, dy = operands = case.operands()
    for op in OPS:
        result = call(
            case, op, da.from_array(x, 2), w, da.from_array(dy, 2), servers=server.address, chunks=2, tuning="off"
        )
        assert_close(result.compute(scheduler="sync"), case.expected(op, *operands), "float32")


def test_camera_data_with_no_batch_axis(server):
    x, w = np.random.default_rng(0).integers(0, 4096, (1, 9, 10), "u2"), np.arange(9.0).reshape(1, 1, 3, 3)
    keywords = {"padding": 1, "padding_mode": "symmetric", "out_dtype": "uint16", "servers": server.address}
    y = tiled.forward(da.from_array(x, 4), w, **keywords)
    assert y.dtype == y.compute().dtype == np.uint16
    np.testing.assert_array_equal(y, scipy.ndimage.correlate(x, w[0]))


def test_no_batch_axis_and_one_upload_of_the_filter(server, monkeypatch):
    monkeypatch.setenv("CONVSERVE_ADDRESS", server.address)
    case = Case((1, 2, 16, 16), (3, 2, 3, 3), padding=1)
    (x, w, dy), before = case.operands(seed=71), server.metric("convserve_requests_total", op="put")
    y = tiled.forward(da.from_array(x[0], (1, 8, 4)), w, padding="same", tuning="off")
    dx = tiled.dgrad(y, w, x.shape[1:], padding="same", tuning="off")
    assert y.chunks == ((3,), (8, 8), (4,) * 4)
    expected = case.expected("dgrad", x, w, case.expected("forward", x, w, dy))
    assert_close(dx.compute(scheduler="threads"), expected[0], "float32")
    assert server.metric("convserve_requests_total", op="put") == before + 1


def test_float16_parts_may_pass_its_range_when_their_sum_does_not(server):
    x, dy = np.full((2, 1, 400), 200, "f2"), np.ones((2, 1, 400), "f2") * np.array([1, -0.75], "f2")[:, None, None]
    dw = tiled.wgrad(da.from_array(dy, (1, 1, 400)), x, (1, 1, 1), servers=server.address, precision="direct")
    assert dw.compute(scheduler="sync").tolist() == [[[20_000]]]


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"keep": True}, "no keyword 'keep'"),
        ({"chunks": (1, 1)}, "does not fit shape"),
        ({"servers": ["host"]}, "write HOST:PORT"),
        ({"connect": {"tokn": "x"}}, "no keyword 'tokn'"),
        ({"groups": 2}, "has 2 channels"),
    ],
)
def test_refusal_comes_before_any_task_runs(keywords, message):
    with pytest.raises(InvalidArgumentError, match=message):
        tiled.forward(da.ones((1, 2, 9)), np.ones((2, 2, 3)), **keywords)


def test_masked_elements_are_refused(server):
    with pytest.raises(InvalidArgumentError, match="masked"):
        x = da.ma.masked_equal(da.ones((1, 1, 9), chunks=3), 1)
        tiled.forward(x, np.ones((1, 1, 3)), servers=server.address).compute(scheduler="sync")


def test_worker_prefers_the_servers_of_its_own_host():
    # The first and third are reserved for documentation. Nothing is sent to any.
    order = _nearest_first(("192.0.2.1:1", "127.0.0.1:1", "[2001:db8::1]:1", "unix:/absent"))
    assert set(order[:2]) == {"127.0.0.1:1", "unix:/absent"}
    assert len(order) == 4


@pytest.mark.slow
def test_cluster_of_two_workers_and_two_servers_also_when_one_of_each_is_killed(start_server):
    import distributed

    servers, case = (
        [start_server() for _ in range(2)],
        Case((4, 2, 48, 48, 48), (3, 2, 3, 3, 3), stride=2, dilation=2, padding=3),
    )
    x, w, dy = operands = case.operands()
    x, dy = da.from_array(x, (1, 2, 24, 24, 16)), da.from_array(dy, (1, 3, 13, 13, 9))
    expected = [case.expected(op, *operands) for op in OPS]

    def served(server):
        return sum(server.metric("convserve_requests_total", op=op, code="OK") for op in OPS)

    options = {"n_workers": 2, "threads_per_worker": 2, "host": "127.0.0.1", "dashboard_address": None}
    with distributed.LocalCluster(**options) as cluster, distributed.Client(cluster) as client:
        results = [call(case, op, x, w, dy, servers=[each.address for each in servers], tuning="off") for op in OPS]
        for actual, wanted in zip(dask.compute(*results), expected, strict=True):
            assert_close(actual, wanted, "float32")
        assert min(map(served, servers)) > 0
        assert [server.metric("convserve_requests_total", op="put") for server in servers] == [1, 1]

        # Worker 0 has the first server, so the survivor must fail over.
        results = [
            call(case, op, x * 2, w * 2, dy * 2, servers=[each.address for each in servers], tuning="off") for op in OPS
        ]
        victim = client.run(os.getpid, workers=[cluster.workers[1].worker_address]).popitem()[1]
        before, futures = list(map(served, servers)), client.compute(results)
        eventually(lambda: all(served(server) > count + 3 for server, count in zip(servers, before, strict=True)))
        os.kill(servers[0].process.pid, signal.SIGKILL)
        os.kill(victim, signal.SIGKILL)
        assert not all(future.done() for future in futures)
        for future, wanted in zip(futures, expected, strict=True):
            assert_close(future.result(), 4 * wanted, "float32")


@pytest.mark.slow
def test_example_goes_from_zarr_to_zarr(server, tmp_path):
    command = [sys.executable, ROOT / "examples/zarr_to_zarr.py", "volume.zarr", "smooth.zarr"]
    subprocess.run(command, check=True, cwd=tmp_path, env=os.environ | {"CONVSERVE_ADDRESS": server.address})
    volume, smooth = (zarr.open_array(tmp_path / name)[...] for name in ("volume.zarr", "smooth.zarr"))
    assert_close(smooth, scipy.ndimage.gaussian_filter(volume.astype("f8"), 1), "float32")
