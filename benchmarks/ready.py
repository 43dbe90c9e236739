"""A network on a new server with an empty cache: how soon it answers, and how soon it is fully tuned."""

import copy
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import report, servers, timing
from benchmarks.mobilenet import mobilenet_v2
from benchmarks.resnet import ResNet, export, randomised
from convserve.client import Program, Stats, connect
from convserve.core.dtypes import Array

_IMAGE = (3, 224, 224)
# Every layer rounds its result.
_TOLERANCE = 2e-2
_RUNS = 100
_NEW_BATCHES = (2, 7, 24)
_HEADINGS = (
    *("network", "batch", "first call, s", "tuned after, s", "first choices, us", "tuned, us", "ratio"),
    *(f"new batch of {batch}, ms" for batch in _NEW_BATCHES),
)


def main(arguments: list[str]) -> None:
    parser = report.options("ready", __doc__)
    networks = ["resnet50", "mobilenet_v2", "densenet121"]
    parser.add_argument("--networks", nargs="+", default=networks, help="classifiers, by torchvision's names")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--precision", default="fast", help="fast allows what PyTorch allows by default")
    given, rows, gpu = parser.parse_args(arguments), [], torch.cuda.is_available()
    dtype, device = ("float16", "cuda") if gpu else ("float32", "cpu")
    for name in given.networks:
        torch.manual_seed(0)
        model = randomised(_model(name), torch.randn(8, *_IMAGE))
        x = np.random.default_rng(0).standard_normal((max(*given.batches, *_NEW_BATCHES), *_IMAGE)).astype(dtype)
        expected = copy.deepcopy(model).to(device).double()(torch.from_numpy(x).to(device).double()).cpu().numpy()
        with tempfile.TemporaryDirectory() as folder:
            path = export(model, torch.zeros(1, *_IMAGE), Path(folder) / "net.onnx")
            for batch in given.batches:
                # NVRTC keeps a cache of its own.
                os.environ["CUDA_CACHE_PATH"] = f"{folder}/compiled{batch}"
                with servers.convserve(engine="cudnn" if gpu else "cpu") as server, connect(server.address) as client:
                    program, info = client.load_onnx(path, dtype=dtype, precision=given.precision), client.info()
                    rows.append([name, batch, *_measure(server, program, batch, x, expected)])
                print(f"{name} at batch {batch} was tuned after {rows[-1][3]:.1f} s", flush=True)
    machine = f"{dtype}, {given.precision}. {report.machine(info.device, info.versions.items())}"
    report.print_table(f"With an empty cache, {machine}", _HEADINGS, rows)
    report.save(given.json, {"machine": machine, "rows": rows})


def _model(name: str) -> torch.nn.Module:
    if name in ("resnet50", "mobilenet_v2"):
        return ResNet(50) if name == "resnet50" else mobilenet_v2()
    import torchvision

    model: torch.nn.Module = torchvision.models.get_model(name)
    return model


def _measure(server: servers.Running, program: Program, batch: int, x: Array, expected: Array) -> list[Any]:
    """Both times count from the start of the first call."""

    def call(samples: int) -> float:
        started = time.perf_counter()
        y = program(x[:samples])
        seconds = time.perf_counter() - started
        timing.check(f"a batch of {samples}", y, expected[:samples], _TOLERANCE)
        return seconds

    started, first_call = time.perf_counter(), call(batch)
    untuned = _device_microseconds(program, x[:batch])
    server.wait_until_tuned()
    tuned_after, tuned = time.perf_counter() - started, _device_microseconds(program, x[:batch])
    call(batch)
    return [first_call, tuned_after, untuned, tuned, untuned / tuned, *(1e3 * call(each) for each in _NEW_BATCHES)]


def _device_microseconds(program: Program, x: Array) -> float:
    reports: list[Stats] = []
    for _ in range(_RUNS):
        program(x, on_stats=reports.append)
    return 1e6 * statistics.median(each.compute_seconds for each in reports)
