"""`embedded()` against eager PyTorch in benchmark mode, by the wall clock, in float16 with `precision="fast"`."""

import copy
import json
import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import report, workloads
from benchmarks.device_case import Rig
from benchmarks.workloads import OPS, Workload, channels_last, check
from convserve.client import Client, embedded
from convserve.client.torch import convert
from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.options import Policy, Precision, parse_settings
from convserve.core.problem import Direction
from convserve.server.tasks import Tune

PARTS = ("layers", "start", "training")
LAYOUTS = ("channels_first", "channels_last")
_ROUNDS, _ROUND_SECONDS, _LONG_MICROSECONDS = 5, 0.008, 50


def main(arguments: list[str]) -> None:
    parser = report.options("embedded", __doc__)
    parser.add_argument("--parts", nargs="*", choices=PARTS, default=PARTS, help="with none, it only tunes")
    parser.add_argument("--filter", type=report.regex, default="", metavar="REGEX", help="only the layers that match")
    parser.add_argument("--processes", type=int, default=4, help="they tune ahead, and take turns on the GPU")
    parser.add_argument("--state-dir", type=Path, help="keeps the tuning for another run")
    given = parser.parse_args(arguments)
    if not (layers := workloads.read(given.filter)):
        parser.error("no layer of benchmarks/workloads.csv matches")
    report.require_gpu()
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as folder:
        state_dir = given.state_dir or Path(folder)
        if given.processes:
            cases = [(layer, op, layout) for layer in layers for op in OPS for layout in LAYOUTS]
            with ProcessPoolExecutor(given.processes, multiprocessing.get_context("spawn")) as pool:
                list(pool.map(partial(_tune, state_dir, Path(folder, "lock")), cases))
        with embedded(engine="cudnn", state_dir=state_dir) as client:
            figures: dict[str, Any] = {"machine": report.machine(client.info().device, client.info().versions.items())}
            print(figures["machine"])
            parts = {
                "layers": partial(_layers, client, layers),
                "start": partial(_start, state_dir),
                "training": partial(_training, client),
            }
            for part in given.parts:
                figures[part] = parts[part]()
                report.save(given.json, figures)


def microseconds(calls: Mapping[str, Callable[[], object]], seconds: float = _ROUND_SECONDS) -> dict[str, float]:
    """Each loop ends by waiting for the GPU. The calls take turns, and the first round sizes the loops."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + _ROUNDS):
        for name, call in calls.items():
            count = max(int(seconds / times[name][-1]), 5) if times[name] else 10
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(count):
                call()
            torch.cuda.synchronize()
            times[name].append((time.perf_counter() - started) / count)
    return {name: round(1e6 * statistics.median(each[1:]), 2) for name, each in times.items()}


_rig = cache(Rig)


def _tune(state_dir: Path, lock_file: Path, case: tuple[Workload, str, str]) -> None:
    layer, op, layout = case
    x, w = (each if layout == LAYOUTS[0] else (each[0], *each[2:], each[1]) for each in (layer.x, layer.w))
    settings = parse_settings({**layer.keywords, "layout": layout})
    problem = geometry.describe(Direction(op), DType.FLOAT16, x, w, settings, False)
    _rig(state_dir, lock_file).tune(Tune(problem, Policy(Precision.FAST), chosen_only=True))


def _layers(client: Client, layers: list[Workload]) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = []
    for layer in layers:
        operands = layer.operands(torch.float16, "cuda")
        for op in OPS:
            expected = layer.expected(op, *operands)
            for layout, laid_out in zip(LAYOUTS, (operands, list(map(channels_last, operands))), strict=True):
                calls = {
                    "pytorch": _in_pytorch(layer, op, *laid_out),
                    "ours": _in_convserve(client, layer, op, *laid_out),
                }
                for call in calls.values():
                    call()
                rows.append({"layer": layer.name, "op": op, "layout": layout, **microseconds(calls)})
                # The next result will lie where this one does, and must not be right by being left over.
                calls["ours"]().fill_(torch.nan)  # type: ignore[attr-defined]
                check(str(rows[-1]), calls["ours"](), expected, 2e-3)
    lines = []
    for layout in (*LAYOUTS, "both"):
        for name, least in (("all", 0), (f"over {_LONG_MICROSECONDS} us in PyTorch", _LONG_MICROSECONDS)):
            chosen = [row for row in rows if layout in (row["layout"], "both") and row["pytorch"] > least]
            if ratios := [row["pytorch"] / row["ours"] for row in chosen]:
                figures = statistics.geometric_mean(ratios), statistics.median(ratios), min(ratios), max(ratios)
                lines.append([layout, name, len(ratios), *figures, sum(each < 0.9 for each in ratios)])
    headings = ["layout", "cases", "count", "geometric mean", "median", "least", "most", "under 0.9"]
    report.print_table("PyTorch's time over ours", headings, lines)
    worst = sorted(rows, key=lambda row: row["pytorch"] / row["ours"])[:5]
    report.print_table("The worst, in microseconds", list(rows[0]), [list(row.values()) for row in worst])
    quickest = [[min(row[side] for row in rows) for side in ("pytorch", "ours")]]
    report.print_table("The quickest call, in microseconds", ["pytorch", "ours"], quickest)
    return rows


def _in_pytorch(layer: Workload, op: str, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor) -> Callable[[], object]:
    if op == "forward":
        return partial(torch.convolution, x, w, None, *layer.geometry_for(w))
    wanted = [op == "dgrad", op == "wgrad", False]
    return partial(torch.ops.aten.convolution_backward.default, dy, x, w, None, *layer.geometry_for(w), wanted)


def _in_convserve(client: Client, layer: Workload, op: str, *operands: torch.Tensor) -> Callable[[], object]:
    x, w, dy = (each.squeeze(2) if each.ndim > len(layer.x) else each for each in operands)
    arguments = {"forward": (x, w), "dgrad": (dy, w, layer.x), "wgrad": (dy, x, layer.w)}[op]
    return partial(getattr(client, op), *arguments, **layer.keywords, precision="fast")


def _start(state_dir: Path) -> list[dict[str, Any]]:
    """Each figure is the median of three processes."""
    layers = workloads.read("^resnet50")
    shapes = [
        [*(tuple(each.shape) for each in layer.operands(torch.float16, "cuda")), layer.keywords] for layer in layers
    ]
    rows = []
    for side in ("pytorch", str(state_dir)):
        command = [sys.executable, "-m", "benchmarks.first_pass", side, json.dumps(shapes)]
        runs = [json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) for _ in range(3)]
        medians = {name: statistics.median(run[name] for run in runs) for name in runs[0]}
        rows.append({"": "PyTorch" if side == "pytorch" else "convserve", **medians})
    title = f"A new process's first pass over {len(layers)} layers in three directions, in seconds"
    report.print_table(title, list(rows[0]), [list(row.values()) for row in rows])
    return rows


def _training(client: Client) -> list[dict[str, Any]]:
    import torchvision

    def step(model: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
        model.zero_grad()
        with torch.autocast("cuda", torch.float16):
            logits: torch.Tensor = model(x)
        logits.float().square().mean().backward()
        return logits.detach()

    rows = []
    for layout, memory_format in zip(LAYOUTS, (torch.contiguous_format, torch.channels_last), strict=True):
        model = torchvision.models.resnet50(zero_init_residual=True).to("cuda", memory_format=memory_format)
        x = torch.randn(32, 3, 224, 224, device="cuda").contiguous(memory_format=memory_format)
        converted = convert(copy.deepcopy(model), client=client, precision="fast")
        check("the converted model", step(converted, x), step(model, x).double(), 2e-2)
        times = microseconds({"pytorch": partial(step, model, x), "converted": partial(step, converted, x)}, 0.2)
        rows.append({"layout": layout, **{name: each / 1000 for name, each in times.items()}})
    title = "ResNet-50's forward and backward pass at batch 32 under autocast, in milliseconds"
    report.print_table(title, list(rows[0]), [list(row.values()) for row in rows])
    return rows
