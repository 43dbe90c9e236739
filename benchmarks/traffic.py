"""ResNet-50 under callers that each send one image at a time: throughput and latency, against Triton's batcher."""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import report, servers, timing, triton_server
from benchmarks.callers import SHARED, TCP, Caller, ConvserveProgram, Triton
from benchmarks.resnet import ResNet, export, randomised
from convserve.client import Client, Graph, Stats, connect
from convserve.client.onnx import read_graph
from convserve.core.dtypes import Array

_NAME, _ALONE, _IMAGE, _CLASSES, _MAX_BATCH = "resnet50", "unbatched", (3, 224, 224), 1000, 32
# Fifty layers each round their result, on every side.
_TOLERANCE = 1e-2
_CURVES = ("way", "callers", "images a second", "median, ms", "99th percentile, ms", "of the device", "mean batch")
_PERIODS = ("period", "seconds", "images a second", "median, ms", "99th percentile, ms", "slowest, ms")
# Before a swap, and after it, in which time the callers move to the new version and the old one is freed.
_BEFORE_SWAP_SECONDS, _AFTER_SWAP_SECONDS = 2.0, 1.5

Operands = tuple[Array, Array, Array]


def main(arguments: list[str]) -> None:
    parser = report.options("traffic", __doc__)
    parser.add_argument("--triton", type=Path, default=os.environ.get("TRITON"), help="as for wire")
    parser.add_argument("--callers", type=int, nargs="+", default=[1, 2, 4, 8, 16, 32, 64])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each point")
    parser.add_argument("--swap-seconds", type=float, default=10.0, help="of load, within which the swap must end")
    parser.add_argument("--state-dir", type=Path, help="to keep the tuning for another run")
    given, gpu = parser.parse_args(arguments), torch.cuda.is_available()
    dtype, device = ("float16", "cuda") if gpu else ("float32", "cpu")
    torch.manual_seed(0)
    model = randomised(ResNet(50), torch.randn(8, *_IMAGE))
    x = np.random.default_rng(0).standard_normal((1, *_IMAGE)).astype(dtype)
    operands = x, x, copy.deepcopy(model).to(device).double()(torch.from_numpy(x).to(device).double()).cpu().numpy()
    busy = max(count for count in (1, *given.callers) if count <= _MAX_BATCH)
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        server = running.enter_context(servers.convserve(engine="cudnn" if gpu else "cpu", state_dir=given.state_dir))
        client, ours = running.enter_context(connect(server.address)), ConvserveProgram(server.address, _NAME)
        info, peers = client.info(), dict[str, Caller]()
        versions = dict(info.versions)
        if given.triton:
            torch.save(copy.deepcopy(model).to(getattr(torch, dtype)).state_dict(), folder / "weights")
            models = triton_server.FOR_TRAFFIC
            address = running.enter_context(triton_server.running(given.triton, folder / "weights", models, dtype))
            peers = {name: Triton(address, name, (1, _CLASSES)) for name in models}
            versions["Triton"] = triton_server.version(address)
        first, second = (_graph(model, shift, dtype, folder) for shift in (0, 1e-3))
        loads = running.enter_context(timing.loads({busy, *given.callers}, _TOLERANCE))
        client.load_program(first, name=_NAME, precision="fast", warm=[x.shape])
        periods = [_while_tuning(server, loads[busy], ours, operands, 4 * given.seconds)]
        device_rate = _tune(server, client, x)
        curves = _curves(server, {count: loads[count] for count in given.callers}, peers, operands, given.seconds)
        rows = [[*row[:5], row[2] / device_rate, row[5]] for row in curves]
        client.load_program(first, name=_ALONE, precision="fast", max_batch=1)
        lone = [_lone_caller(server.address, transport, operands, given.seconds) for transport in (TCP, SHARED)]
        periods += _swap(client, second, loads[busy], ours, operands, given.swap_seconds)
    machine = f"{dtype}, fast. {report.machine(info.device, versions.items())}"
    report.print_table(
        f"The device does {device_rate:.0f} images a second at batch {_MAX_BATCH}. {machine}", _CURVES, rows
    )
    report.print_table("One caller's median milliseconds", ("transport", "batching on", "off", "on / off"), lone)
    report.print_table(f"{busy} callers over TCP", _PERIODS, periods)
    figures = {"curves": [dict(zip(_CURVES, row, strict=True)) for row in rows], "lone": lone, "periods": periods}
    report.save(given.json, {"machine": machine, "device rate": device_rate, **figures})


def _graph(model: torch.nn.Module, shift: float, dtype: str, folder: Path) -> Graph:
    """A shift makes another version, whose results stay within the tolerance."""
    model = copy.deepcopy(model)
    model.get_parameter("fc.bias").add_(shift)
    return read_graph(export(model, torch.zeros(1, *_IMAGE), folder / "net.onnx"), dtype)


def _while_tuning(
    server: servers.Running, load: timing.Load, caller: Caller, operands: Operands, seconds: float
) -> list[Any]:
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load.run, caller, TCP, operands, seconds)
        readings = []
        while not loading.done():
            readings.append((time.monotonic(), server.metric("convserve_background_seconds_total")))
            time.sleep(seconds / 20)
    run = loading.result()
    start, end = min(run.ends), max(run.ends)
    times, totals = zip(*(each for each in readings if start <= each[0] <= end), strict=True)
    share = (totals[-1] - totals[0]) / (times[-1] - times[0])
    return _period(f"while tuning, which took {share:.0%}", run, start, end)


def _tune(server: servers.Running, client: Client, x: Array) -> float:
    """Has every size that is ready tuned. Returns the device's images a second at the largest."""
    program, reports = client.program(_NAME), list[Stats]()
    for batch in (1, 4, 16, _MAX_BATCH):
        program(x.repeat(batch, 0))
    server.wait_until_tuned()
    for _ in range(20):
        program(x.repeat(_MAX_BATCH, 0), on_stats=reports.append)
    return _MAX_BATCH / statistics.median(each.compute_seconds for each in reports)


def _curves(
    server: servers.Running,
    loads: Mapping[int, timing.Load],
    peers: Mapping[str, Caller],
    operands: Operands,
    seconds: float,
) -> list[list[Any]]:
    """Triton has its best configuration at each point."""
    ours, rows = ConvserveProgram(server.address, _NAME), []
    ways: dict[str, tuple[Sequence[Caller], str]] = {
        "convserve, TCP": ([ours], TCP),
        "convserve, shared memory": ([ours], SHARED),
    }
    if peers:
        ways["convserve, tritonclient"] = [Triton(server.address, _NAME)], TCP
        ways |= {"Triton, gRPC": (list(peers.values()), TCP), "Triton, shared memory": (list(peers.values()), SHARED)}
    for count, load in loads.items():
        for way, (callers, transport) in ways.items():
            before = _batch_totals(server)
            run = max(load.run(each, transport, operands, seconds) for each in callers)
            samples, batches = np.subtract(_batch_totals(server), before)
            mean_batch = float(samples / batches) if batches else None
            rows.append([way, count, run.requests_per_second, *_percentiles(run.milliseconds), mean_batch])
    return sorted(rows, key=lambda row: list(ways).index(row[0]))


def _batch_totals(server: servers.Running) -> list[float]:
    return [server.metric(f"convserve_program_batch_size_{part}") for part in ("sum", "count")]


def _lone_caller(address: str, transport: str, operands: Operands, seconds: float) -> list[Any]:
    x, w, expected = operands
    with ExitStack() as opened:
        calls = {
            name: opened.enter_context(ConvserveProgram(address, name).open(x, w, transport))
            for name in (_NAME, _ALONE)
        }
        on, off = timing.median_milliseconds(calls, expected, seconds, _TOLERANCE).values()
    return [transport, on, off, on / off]


def _swap(
    client: Client, graph: Graph, load: timing.Load, caller: Caller, operands: Operands, seconds: float
) -> list[list[Any]]:
    """A call that fails ends the benchmark."""
    version = client.program(_NAME).info.version
    with ThreadPoolExecutor(1) as thread:
        loading = thread.submit(load.run, caller, TCP, operands, seconds)
        time.sleep(_BEFORE_SWAP_SECONDS + 1)
        began = time.monotonic()
        loaded = client.load_program(graph, name=_NAME, precision="fast")
        swapped = time.monotonic()
    run = loading.result()
    if loaded.info.version == version or not min(run.ends) < began < swapped < max(run.ends) - _AFTER_SWAP_SECONDS:
        raise RuntimeError("no swap happened within the load; raise --swap-seconds")
    return [
        _period("before a swap", run, min(run.ends), began),
        _period("across it", run, began, swapped + _AFTER_SWAP_SECONDS),
        _period("the second around the change", run, swapped - 0.5, swapped + 0.5),
    ]


def _period(name: str, run: timing.Throughput, start: float, end: float) -> list[Any]:
    times = [each for each, ended in zip(run.milliseconds, run.ends, strict=True) if start <= ended <= end]
    return [name, end - start, len(times) / (end - start), *_percentiles(times), max(times)]


def _percentiles(milliseconds: Sequence[float]) -> list[float]:
    return [float(each) for each in np.percentile(milliseconds, (50, 99))]
