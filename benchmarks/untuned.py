"""MobileNetV2 and ResNet-50 as programs: what tuning="off" costs on the device, and saves on the first call."""

import copy
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import report, servers, timing
from benchmarks.mobilenet import mobilenet_v2
from benchmarks.resnet import ResNet, export, randomised
from convserve.client import Stats, connect

_NETWORKS: dict[str, Callable[[], torch.nn.Module]] = {"mobilenet_v2": mobilenet_v2, "resnet50": partial(ResNet, 50)}
_IMAGE = (3, 224, 224)
# Fifty layers each round their result.
_TOLERANCE = 2e-2
_RUNS = 50
_HEADINGS = ("batch", "untuned", "first call, s", "tuned", "first call, s", "untuned / tuned")


def main(arguments: list[str]) -> None:
    parser = report.options("untuned", __doc__)
    parser.add_argument("--network", choices=_NETWORKS, default="mobilenet_v2")
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--precision", default="full")
    parser.add_argument("--state-dir", help="to keep the tuning; it must be empty, or the untuned side would use it")
    given, rows = parser.parse_args(arguments), []
    report.require_gpu()
    torch.manual_seed(0)
    model = randomised(_NETWORKS[given.network](), torch.randn(8, *_IMAGE))
    with (
        tempfile.TemporaryDirectory() as folder,
        servers.convserve(engine="cudnn", state_dir=given.state_dir) as server,
        connect(server.address) as client,
    ):
        path = export(model, torch.zeros(1, *_IMAGE), Path(folder) / "net.onnx")
        for batch in given.batches:
            x = np.random.default_rng(batch).standard_normal((batch, *_IMAGE), np.float32).astype(np.float16)
            expected = copy.deepcopy(model).cuda().double()(torch.from_numpy(x).cuda().double()).cpu().numpy()
            row: list[Any] = [batch]
            for tuning in ("off", "wait"):
                program = client.load_onnx(path, name=tuning, dtype="float16", precision=given.precision, tuning=tuning)
                started, reports = time.perf_counter(), list[Stats]()
                timing.check(f"tuning={tuning}", program(x), expected, _TOLERANCE)
                first_call = time.perf_counter() - started
                for _ in range(_RUNS):
                    program(x, on_stats=reports.append)
                row += [1e6 * statistics.median(each.compute_seconds for each in reports), first_call]
            rows.append([*row, row[1] / row[3]])
        machine = report.machine(client.info().device, dict(client.info().versions).items())
    report.print_table(f"Median microseconds on the device, {given.network}, float16. {machine}", _HEADINGS, rows)
    report.save(given.json, {"machine": machine, "rows": rows})
