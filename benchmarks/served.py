"""ResNet-50 as a program, from array to array, against Triton."""

import copy
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import report, servers, timing, triton_server
from benchmarks.callers import SHARED, TCP, Caller, ConvserveProgram, Triton
from benchmarks.resnet import ResNet, export, randomised
from convserve.client import connect
from convserve.core.dtypes import Array

_NAME, _IMAGE, _CLASSES = "resnet50", (3, 224, 224), 1000
# Fifty layers each round their result, on every side.
_TOLERANCE = 1e-2
_END_TO_END = ("batch", "client", "transport", "convserve", "Triton", "its best", "against Triton")


def main(arguments: list[str]) -> None:
    parser = report.options("served", __doc__)
    parser.add_argument("--triton", type=Path, default=os.environ.get("TRITON"), help="as for wire")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--precision", default="fast", help="fast allows what PyTorch allows by default")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each latency")
    parser.add_argument("--state-dir", type=Path, help="to keep the tuning for another run")
    given, gpu = parser.parse_args(arguments), torch.cuda.is_available()
    dtype, device = ("float16", "cuda") if gpu else ("float32", "cpu")
    torch.manual_seed(0)
    model = randomised(ResNet(50), torch.randn(8, *_IMAGE))
    with ExitStack() as running:
        folder = Path(running.enter_context(tempfile.TemporaryDirectory()))
        server = running.enter_context(servers.convserve(engine="cudnn" if gpu else "cpu", state_dir=given.state_dir))
        client = running.enter_context(connect(server.address))
        path = export(model, torch.zeros(1, *_IMAGE), folder / "net.onnx")
        warm = [(batch, *_IMAGE) for batch in given.batches]
        program = client.load_onnx(path, name=_NAME, dtype=dtype, precision=given.precision, warm=warm)
        server.wait_until_tuned()
        info, peers = client.info(), dict[str, str]()
        versions = dict(info.versions)
        if given.triton:
            torch.save(copy.deepcopy(model).to(getattr(torch, dtype)).state_dict(), folder / "weights")
            peer = triton_server.running(given.triton, folder / "weights", triton_server.FOR_NETWORK, dtype)
            peers = dict.fromkeys(triton_server.FOR_NETWORK, address := running.enter_context(peer))
            versions["Triton"] = triton_server.version(address)
        end_to_end = []
        for batch in given.batches:
            x = np.random.default_rng(batch).standard_normal((batch, *_IMAGE), np.float32).astype(dtype)
            expected = copy.deepcopy(model).to(device).double()(torch.from_numpy(x).to(device).double()).cpu().numpy()
            timing.check("the first call", program(x), expected, _TOLERANCE)
            end_to_end += _latencies(client.address, peers, x, expected, given.seconds)
    machine = f"{dtype}, {given.precision}. {report.machine(info.device, versions.items())}"
    report.print_table(f"Median milliseconds from array to array, {machine}", _END_TO_END, end_to_end)
    report.save(given.json, {"machine": machine, "end_to_end": end_to_end})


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
