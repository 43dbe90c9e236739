"""The first pass over ResNet-50's layers after a restart, against PyTorch's first pass in benchmark mode."""

import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from benchmarks import report, servers, workloads
from benchmarks.workloads import OPS, Workload, check
from convserve.client import connect

Layers = list[tuple[Workload, list[torch.Tensor]]]


def main(arguments: list[str]) -> None:
    parser = report.options("cold", __doc__)
    parser.add_argument("--state-dir", type=Path, help="one that is tuned already saves minutes")
    given = parser.parse_args(arguments)
    report.require_gpu()
    layers = [(layer, layer.operands(torch.float16, "cuda")) for layer in workloads.read("^resnet50")]
    theirs = _pytorch(layers)
    with tempfile.TemporaryDirectory() as folder:
        state_dir = given.state_dir or Path(folder)
        # It fills the cache.
        _convserve(layers, state_dir, 0)
        ours, unprepared = _convserve(layers, state_dir, None), _convserve(layers, state_dir, 0)
    if ours["tuned"] or unprepared["tuned"]:
        raise RuntimeError("the restarted server tuned again")
    rows = [
        ["PyTorch", None, *theirs, None],
        *(
            [name, run["start"], *run["passes"], theirs[0] / run["passes"][0]]
            for name, run in (("convserve", ours), ("convserve --preload-plans 0", unprepared))
        ),
    ]
    headings = ["", "start-up, ms", "first pass, ms", "second pass, ms", "PyTorch's first pass over ours"]
    report.print_table(f"{len(layers)} layers, three directions, float16. {ours['machine']}", headings, rows)
    report.save(
        given.json, {"machine": ours["machine"], "rows": [dict(zip(headings, row, strict=True)) for row in rows]}
    )


def _pytorch(layers: Layers) -> list[float]:
    torch.backends.cudnn.benchmark = True
    # Loading cuDNN is start-up, which neither side's pass includes.
    small = Workload("", (1, 8, 8, 8), (8, 8, 3, 3), 1, 0, 1)
    for op in OPS:
        small.in_pytorch(op, *small.operands(torch.float16, "cuda"))
    passes = []
    for _ in range(2):
        torch.cuda.synchronize()
        started = time.perf_counter()
        results = [layer.in_pytorch(op, *operands) for layer, operands in layers for op in OPS]
        torch.cuda.synchronize()
        passes.append(1e3 * (time.perf_counter() - started))
    _check_all(layers, results, 5e-2)
    return passes


def _convserve(layers: Layers, state_dir: Path, preload_plans: int | None) -> dict[str, Any]:
    launched = time.perf_counter()
    with (
        servers.convserve(engine="cudnn", state_dir=state_dir, preload_plans=preload_plans) as server,
        connect(server.address) as client,
    ):
        info = client.info()
        start = 1e3 * (time.perf_counter() - launched)
        resident = [(layer, [client.put(each.cpu()) for each in operands]) for layer, operands in layers]
        passes, reports = [], []  # type: ignore[var-annotated]
        for turn in range(2):
            started = time.perf_counter()
            results = [
                layer.in_convserve(client, op, *operands, precision="fast", keep=True, on_stats=reports.append)
                for layer, operands in resident
                for op in OPS
            ]
            passes.append(1e3 * (time.perf_counter() - started))
            if not turn:
                _check_all(layers, [result.numpy() for result in results], 2e-3)
            for result in results:
                result.free()
    tuned = sum(not stats.cache_hit for stats in reports)
    return {
        "start": start,
        "passes": passes,
        "tuned": tuned,
        "machine": report.machine(info.device, info.versions.items()),
    }


def _check_all(layers: Layers, results: list[Any], tolerance: float) -> None:
    cases = ((layer, op, operands) for layer, operands in layers for op in OPS)
    for (layer, op, operands), result in zip(cases, results, strict=True):
        check(f"{layer.name} {op}", result, layer.expected(op, *operands), tolerance)
