"""Time on the GPU, against PyTorch in benchmark mode, over the layers of workloads.csv."""

import multiprocessing
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import report, workloads
from benchmarks.device_case import Case, Rig

# By name: the dtype, the precision, and whether it is forward alone, with a bias and a ReLU.
SUITES = {
    "float16": ("float16", "fast", False),
    "fused": ("float16", "fast", True),
    "float16-full": ("float16", "full", False),
    "float32": ("float32", "fast", False),
    "float32-full": ("float32", "full", False),
}

Row = dict[str, Any]


def main(arguments: list[str]) -> None:
    parser = report.options("device", __doc__)
    parser.add_argument(
        "suites",
        type=report.regex,
        nargs="*",
        default=list(SUITES),
        help=f"any of {', '.join(SUITES)}, each perhaps with =REGEX",
    )
    parser.add_argument(
        "--filter", type=report.regex, default="", metavar="REGEX", help="only the layers whose names match"
    )
    parser.add_argument("--processes", type=int, default=4, help="they take turns on the GPU")
    parser.add_argument("--state-dir", type=Path, help="keeps the tuning for another run")
    given = parser.parse_args(arguments)
    cases = []
    for suite, _, pattern in (each.partition("=") for each in given.suites):
        if suite not in SUITES:
            parser.error(f"there is no suite {suite!r}")
        dtype, precision, fused = SUITES[suite]
        ops = workloads.OPS[: 1 if fused else None]
        layers = workloads.read(pattern or given.filter)
        cases += [(suite, Case(layer, op, dtype, precision, fused)) for layer in layers for op in ops]
    if not cases:
        parser.error("no layer of benchmarks/workloads.csv matches")
    report.require_gpu()

    figures: dict[str, Any] = {"machine": "", "cases": []}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(given.processes) as threads:
        paths, remaining = (given.state_dir or Path(folder), Path(folder, "lock")), iter(cases)
        list(threads.map(lambda _: _work(remaining, paths, figures, given.json), range(given.processes)))
    summarise(figures)
    if failed := [row for row in figures["cases"] if "failure" in row]:
        sys.exit(f"{len(failed)} cases failed")


def ratios(rows: list[Row]) -> dict[str, list[float]]:
    """PyTorch's time over ours."""
    return {
        "resident against NCHW": [row["pytorch_nchw"] / row["resident"] for row in rows],
        "resident against channels-last": [row["pytorch_nhwc"] / row["resident"] for row in rows],
        "resident against the better": [
            min(row["pytorch_nchw"], row["pytorch_nhwc"]) / row["resident"] for row in rows
        ],
        "NCHW in and out against NCHW": [row["pytorch_nchw"] / row["nchw"] for row in rows],
    }


def summarise(figures: dict[str, Any]) -> None:
    lines = []
    for suite in SUITES:
        rows = [row for row in figures["cases"] if row["suite"] == suite and "failure" not in row]
        for name, values in ratios(rows).items() if rows else ():
            losses = sum(value < 0.9 for value in values)
            lines.append([suite, name, len(rows), geometric_mean(values), min(values), max(values), losses])
    headings = ["suite", "PyTorch's time over ours", "cases", "geometric mean", "least", "most", "under 0.9"]
    report.print_table(figures["machine"], headings, lines)


def _work(cases: Iterator[tuple[str, Case]], paths: tuple[Path, Path], figures: dict[str, Any], file: Path) -> None:
    """A failure may have ruined its process, so the next case gets another."""
    spawning, process = multiprocessing.get_context("spawn"), None
    for suite, case in cases:
        process = process or ProcessPoolExecutor(1, spawning)
        row: Row = {"suite": suite, "layer": case.workload.name, "op": case.op}
        try:
            figures["machine"], measured = process.submit(_measure, paths, case).result()
            row |= measured
            times = "PyTorch {pytorch_nchw:.1f} and {pytorch_nhwc:.1f}, ours {nchw:.1f} and {resident:.1f}"
            outcome = f"{times} us: {{algorithm}}".format(**row)
        except Exception as error:
            outcome = row["failure"] = f"FAILED: {error!r} {error.__cause__ or ''}"
            process.shutdown()
            process = None
        print(f"{suite} {case.workload.name} {case.op}: {outcome}", flush=True)
        figures["cases"].append(row)
        report.save(file, {**figures, "cases": list(figures["cases"])})
    if process:
        process.shutdown()


_rig = cache(Rig)


def _measure(paths: tuple[Path, Path], case: Case) -> tuple[str, Row]:
    rig = _rig(*paths)
    return report.machine(rig.info.device, rig.info.versions.items()), rig.measure(case)
