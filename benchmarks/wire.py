"""One 3x3 convolution with 64 filters, array in to array out, against Triton and a plain grpcio server."""

import os
import statistics
import subprocess
import tempfile
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import plain_server, report, servers, timing, triton_server
from benchmarks.callers import GRPC, IN_PLACE, SHARED, TCP, Caller, Convserve, Plain, Triton
from convserve.client import connect
from convserve.core.dtypes import Array

_SHAPES = ((1, 64, 8, 8), (1, 64, 56, 56), (32, 64, 56, 56))
_LOAD_SHAPE = (1, 64, 56, 56)
_LOAD_ROUNDS = 3
_PAUSE_SECONDS = 0.01
_HEADINGS = (
    *("case", "transport", "convserve", "p99", "Triton", "its p99", "its best", "plain"),
    *("against Triton", "against plain"),
)

# By the name of its row: a server of ours, and the transport to it.
Ways = dict[str, tuple[Caller, str]]
# By the name of a way or a peer: its figure, and each call's milliseconds.
Figures = dict[str, tuple[float, list[float]]]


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
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        np.save(weights := folder / "w.npy", w)
        # The two servers share their tuning.
        flags: dict[str, object] = {"engine": "cudnn" if gpu else "cpu", "state_dir": folder / "state"}
        plain = Convserve(running.enter_context(servers.convserve(**flags)).address)
        tls = _certificate(folder)
        secure = Convserve(running.enter_context(servers.convserve(**flags, **tls)).address, tls["tls_cert"])
        ours: Ways = {transport: (plain, transport) for transport in (TCP, GRPC, SHARED, IN_PLACE)}
        ours |= {f"{transport}, TLS": (secure, transport) for transport in (TCP, GRPC)}
        info = running.enter_context(connect(plain.address)).info()
        always: dict[str, Caller] = {"plain": Plain(running.enter_context(plain_server.running(weights)))}
        versions, for_latency, for_throughput = dict(info.versions), dict(always), dict(always)
        if given.triton:
            models = triton_server.FOR_LATENCY | triton_server.FOR_THROUGHPUT
            models = {name: model for name, model in models.items() if gpu or not model.on_gpu}
            peer = running.enter_context(triton_server.running(given.triton, weights, models, dtype))
            versions["Triton"] = triton_server.version(peer)
            for name in models:
                (for_latency if name in triton_server.FOR_LATENCY else for_throughput)[name] = Triton(peer, name)
        machine = f"{dtype}. {report.machine(info.device, versions.items())}"
        latencies = [row for shape in _SHAPES for row in _latencies(ours, for_latency, shape, w, given.seconds)]
        paused = {name: ours[name] for name in (TCP, GRPC, SHARED)}
        latencies += _latencies(paused, for_latency, _SHAPES[0], w, 2 * given.seconds, _PAUSE_SECONDS)
        report.print_table(f"Median milliseconds, {machine}", _HEADINGS, latencies)
        rates = _throughputs(ours, for_throughput, w, given.clients, 2 * given.seconds)
        report.print_table("Requests a second, with the 99th percentiles in milliseconds", _HEADINGS, rates)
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


def _certificate(folder: Path) -> dict[str, Path]:
    cert, key = folder / "server.pem", folder / "server.key"
    subject = ("-subj", "/CN=benchmark", "-addext", "subjectAltName=IP:127.0.0.1")
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject, "-out", cert, "-keyout", key]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return {"tls_cert": cert, "tls_key": key}


def _latencies(
    ours: Ways, peers: dict[str, Caller], shape: tuple[int, ...], w: Array, seconds: float, pause: float = 0.0
) -> list[list[Any]]:
    """The ways that face the same calls of the peers take turns with them."""
    x, w, expected = operands_of(shape, w)
    case, rows = "x".join(map(str, shape)) + (f", {1e3 * pause:g} ms apart" if pause else ""), []
    for transport in (TCP, SHARED, IN_PLACE):
        ways = {name: way for name, way in ours.items() if {GRPC: TCP}.get(way[1], way[1]) == transport}
        if not ways:
            continue
        with ExitStack() as opened:
            callers = ways | {name: (each, transport) for name, each in _able(peers, transport)}
            calls = {name: opened.enter_context(each.open(x, w, way)) for name, (each, way) in callers.items()}
            times = timing.latencies(calls, expected, seconds, pause=pause)
        figures = {name: (statistics.median(each), each) for name, each in times.items()}
        rows += _rows(case, ways, figures, more_is_better=False)
    return rows


def _throughputs(ours: Ways, peers: dict[str, Caller], w: Array, clients: int, seconds: float) -> list[list[Any]]:
    operands, rows = operands_of(_LOAD_SHAPE, w), []
    with timing.loads([clients]) as loads:
        for transport, names in ((TCP, (TCP, GRPC)), (SHARED, (SHARED,))):
            callers = {name: ours[name] for name in names}
            callers |= {name: (each, transport) for name, each in _able(peers, transport)}
            runs: dict[str, list[timing.Throughput]] = {name: [] for name in callers}
            # In turns, as the latencies are. Each takes its median round.
            for name in list(callers) * _LOAD_ROUNDS:
                runs[name].append(loads[clients].run(*callers[name], operands, seconds / _LOAD_ROUNDS))
            figures: Figures = {name: sorted(each)[_LOAD_ROUNDS // 2][:2] for name, each in runs.items()}
            rows += _rows(f"{clients} clients, {'x'.join(map(str, _LOAD_SHAPE))}", names, figures, more_is_better=True)
    return rows


def _able(peers: dict[str, Caller], transport: str) -> list[tuple[str, Caller]]:
    return [(name, caller) for name, caller in peers.items() if transport == TCP or name != "plain"]


def _rows(case: str, ways: Collection[str], figures: Figures, more_is_better: bool) -> list[list[Any]]:
    models = [name for name in figures if name not in (*ways, "plain")]
    best = (max if more_is_better else min)(models, key=lambda name: figures[name][0], default="")
    plain, rows = figures["plain"][0] if "plain" in figures else None, []
    triton, its_tail = (figures[best][0], _tail(figures[best][1])) if best else (None, None)
    for way in ways:
        own, milliseconds = figures[way]
        gains = [theirs and (own / theirs if more_is_better else theirs / own) for theirs in (triton, plain)]
        rows.append([case, way, own, _tail(milliseconds), triton, its_tail, best, plain, *gains])
    return rows


def _tail(milliseconds: list[float]) -> float:
    return float(np.percentile(milliseconds, 99))
