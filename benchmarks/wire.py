"""One 3x3 convolution with 64 filters, array in to array out, against Triton and a plain grpcio server."""

import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import plain_server, report, servers, timing, triton_server
from benchmarks.callers import IN_PLACE, SHARED, TCP, Caller, Convserve, Plain, Triton
from convserve.client import connect
from convserve.core.dtypes import Array

_SHAPES = ((1, 64, 8, 8), (1, 64, 56, 56), (32, 64, 56, 56))
_LOAD_SHAPE = (1, 64, 56, 56)
_HEADINGS = ("case", "transport", "convserve", "Triton", "its best", "plain", "against Triton", "against plain")


def main(arguments: list[str]) -> None:
    parser = report.options("wire", __doc__)
    parser.add_argument(
        "--triton", type=Path, default=os.environ.get("TRITON"), help="the folder with bin/tritonserver"
    )
    parser.add_argument("--clients", type=int, default=16, help="for the throughput")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each latency, and twice for each throughput")
    given = parser.parse_args(arguments)
    if given.triton and not (given.triton / "bin" / "tritonserver").is_file():
        parser.error(f"{given.triton} has no bin/tritonserver; see docs/performance.md")
    gpu = torch.cuda.is_available()
    dtype = "float16" if gpu else "float32"
    w = filter_of(dtype)
    with ExitStack() as running:
        weights = Path(running.enter_context(tempfile.TemporaryDirectory()), "w.npy")
        np.save(weights, w)
        address = running.enter_context(servers.convserve(engine="cudnn" if gpu else "cpu")).address
        info = running.enter_context(connect(address)).info()
        always: dict[str, Caller] = {
            "convserve": Convserve(address),
            "plain": Plain(running.enter_context(plain_server.running(weights))),
        }
        versions, for_latency, for_throughput = dict(info.versions), dict(always), dict(always)
        if given.triton:
            models = triton_server.FOR_LATENCY | triton_server.FOR_THROUGHPUT
            models = {name: model for name, model in models.items() if gpu or not model.on_gpu}
            peer = running.enter_context(triton_server.running(given.triton, weights, models, dtype))
            versions["Triton"] = triton_server.version(peer)
            for name in models:
                (for_latency if name in triton_server.FOR_LATENCY else for_throughput)[name] = Triton(peer, name)
        machine = f"{dtype}. {report.machine(info.device, versions.items())}"
        latencies = [row for shape in _SHAPES for row in _latencies(for_latency, shape, w, given.seconds)]
        report.print_table(f"Median milliseconds, {machine}", _HEADINGS, latencies)
        rates = _throughputs(for_throughput, w, given.clients, 2 * given.seconds)
        report.print_table("Requests a second", _HEADINGS, rates)
    rows = [dict(zip(_HEADINGS, row, strict=True)) for row in (*latencies, *rates)]
    report.save(given.json, {"machine": machine, "rows": rows})


def filter_of(dtype: str) -> Array:
    return (np.random.default_rng(0).standard_normal((64, 64, 3, 3)) / 24).astype(dtype)


def operands_of(shape: tuple[int, ...], w: Array) -> tuple[Array, Array, Array]:
    """x, w, and y as float64 gives it."""
    x = np.random.default_rng(1).standard_normal(shape, np.float32).astype(w.dtype)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    wide_x, wide_w = (torch.from_numpy(array).to(device).double() for array in (x, w))
    y = torch.conv2d(wide_x, wide_w, padding=1)
    return x, w, y.float().cpu().numpy()


def _latencies(callers: dict[str, Caller], shape: tuple[int, ...], w: Array, seconds: float) -> list[list[Any]]:
    x, w, expected = operands_of(shape, w)
    rows = []
    for transport in (TCP, SHARED, IN_PLACE):
        with ExitStack() as opened:
            calls = {name: opened.enter_context(each.open(x, w, transport)) for name, each in _able(callers, transport)}
            times = timing.median_milliseconds(calls, expected, seconds)
        rows.append(_row("x".join(map(str, shape)), transport, times, more_is_better=False))
    return rows


def _throughputs(callers: dict[str, Caller], w: Array, clients: int, seconds: float) -> list[list[Any]]:
    operands, rows = operands_of(_LOAD_SHAPE, w), []
    with timing.load(clients) as load:
        for transport in (TCP, SHARED):
            able = _able(callers, transport)
            rates = {name: load.requests_per_second(each, transport, operands, seconds) for name, each in able}
            rows.append(_row(f"{clients} clients, {'x'.join(map(str, _LOAD_SHAPE))}", transport, rates, True))
    return rows


def _able(callers: dict[str, Caller], transport: str) -> list[tuple[str, Caller]]:
    return [(name, caller) for name, caller in callers.items() if transport == TCP or name != "plain"]


def _row(case: str, transport: str, figures: dict[str, float], more_is_better: bool) -> list[Any]:
    ours, plain = figures.pop("convserve"), figures.pop("plain", None)
    best = (max if more_is_better else min)(figures, key=figures.__getitem__, default="")
    triton = figures.get(best)
    gains = [theirs and (ours / theirs if more_is_better else theirs / ours) for theirs in (triton, plain)]
    return [case, transport, ours, triton, best, plain, *gains]
