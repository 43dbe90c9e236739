"""ResNet-50 as a program: on the device against PyTorch's CUDA graph, and end to end against Triton."""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.optimization import fuse

from benchmarks import report, servers, timing, triton_server
from benchmarks.callers import SHARED, TCP, Caller, ConvserveProgram, Triton
from benchmarks.resnet import ResNet, export, randomised
from convserve.client import Program, Stats, connect
from convserve.core.dtypes import Array

_NAME, _IMAGE, _CLASSES = "resnet50", (3, 224, 224), 1000
# Fifty layers each round their result, on every side.
_TOLERANCE = 1e-2
_TURNS, _REPLAYS = 5, 20
_HIDING_CYCLES = 200_000
_ON_DEVICE = ("batch", "convserve", "PyTorch", "against it", "normalisations folded", "against that", "first call, s")
_END_TO_END = ("batch", "client", "transport", "convserve", "Triton", "its best", "against Triton")


def main(arguments: list[str]) -> None:
    parser = report.options("network", __doc__)
    parser.add_argument("--triton", type=Path, default=os.environ.get("TRITON"), help="as for wire")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--precision", default="fast", help="fast allows what PyTorch allows by default")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each latency")
    parser.add_argument("--state-dir", type=Path, help="to keep the tuning for another run")
    given, gpu = parser.parse_args(arguments), torch.cuda.is_available()
    dtype, device = ("float16", "cuda") if gpu else ("float32", "cpu")
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    model = randomised(ResNet(50), torch.randn(8, *_IMAGE))
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        server = servers.convserve(engine="cudnn" if gpu else "cpu", state_dir=given.state_dir)
        client = running.enter_context(connect(running.enter_context(server).address))
        path = export(model, torch.zeros(1, *_IMAGE), folder / "net.onnx")
        program = client.load_onnx(path, name=_NAME, dtype=dtype, precision=given.precision)
        info, peers = client.info(), dict[str, str]()
        versions = dict(info.versions)
        if given.triton:
            torch.save(copy.deepcopy(model).to(getattr(torch, dtype)).state_dict(), folder / "weights")
            peer = triton_server.running(given.triton, folder / "weights", triton_server.FOR_NETWORK, dtype)
            peers = dict.fromkeys(triton_server.FOR_NETWORK, address := running.enter_context(peer))
            versions["Triton"] = triton_server.version(address)
        on_device, end_to_end = [], []
        for batch in given.batches:
            x = np.random.default_rng(batch).standard_normal((batch, *_IMAGE), np.float32).astype(dtype)
            expected = copy.deepcopy(model).to(device).double()(torch.from_numpy(x).to(device).double()).cpu().numpy()
            started = time.perf_counter()
            timing.check("the first call", program(x), expected, _TOLERANCE)
            first_call = time.perf_counter() - started
            if gpu:
                on_device.append([batch, *_device_times(program, model, x, expected), first_call])
            end_to_end += _latencies(client.address, peers, x, expected, given.seconds)
    machine = f"{dtype}, {given.precision}. {report.machine(info.device, versions.items())}"
    if gpu:
        report.print_table(f"Median microseconds on the device, {machine}", _ON_DEVICE, on_device)
    report.print_table(f"Median milliseconds from array to array, {machine}", _END_TO_END, end_to_end)
    report.save(given.json, {"machine": machine, "on_device": on_device, "end_to_end": end_to_end})


def _device_times(program: Program, model: torch.nn.Module, x: Array, expected: Array) -> list[float]:
    """Ours starts from channels-first, and PyTorch from channels-last."""

    def ours() -> tuple[float, Array]:
        reports: list[Stats] = []
        y = program(x, on_stats=reports.append)
        return reports[0].compute_seconds, y

    sides = [ours, _replayer(model, x), _replayer(fuse(model), x)]
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(_TURNS):
        for side, spent in zip(sides, times, strict=True):
            seconds, results = zip(*(side() for _ in range(_REPLAYS)), strict=True)
            timing.check(side, results[-1], expected, _TOLERANCE)
            spent += seconds
    mine, plain, folded = (1e6 * statistics.median(each) for each in times)
    return [mine, plain, plain / mine, folded, folded / mine]


def _replayer(model: Any, x: Array) -> Callable[[], tuple[float, Array]]:
    model = copy.deepcopy(model).to("cuda", torch.float16, memory_format=torch.channels_last).requires_grad_(False)
    given, graph = torch.from_numpy(x).cuda().contiguous(memory_format=torch.channels_last), torch.cuda.CUDAGraph()
    for _ in range(2):
        model(given)
    with torch.cuda.graph(graph):
        y = model(given)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay(kept_alive: object = (model, given)) -> tuple[float, Array]:
        y.fill_(torch.nan)
        # As on our side, the device is still busy while the graph is launched.
        torch.cuda._sleep(_HIDING_CYCLES)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3, y.cpu().numpy()

    return replay


def _latencies(address: str, peers: dict[str, str], x: Array, expected: Array, seconds: float) -> list[list[Any]]:
    rows, y_shape = [], (len(x), _CLASSES)
    for transport in (TCP, SHARED):
        ours: dict[str, Caller] = {"SDK": ConvserveProgram(address, _NAME)}
        ours |= {"tritonclient": Triton(address, _NAME)} if peers and transport == TCP else {}
        callers = ours | {name: Triton(peer, name, y_shape) for name, peer in peers.items()}
        with ExitStack() as opened:
            calls = {name: opened.enter_context(each.open(x, x, transport)) for name, each in callers.items()}
            times = timing.median_milliseconds(calls, expected, seconds, _TOLERANCE)
        best = min(peers, key=times.__getitem__, default="")
        theirs = times.get(best)
        rows += [[len(x), name, transport, times[name], theirs, best, theirs and theirs / times[name]] for name in ours]
    return rows
