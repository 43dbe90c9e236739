"""Times the CPU engine against PyTorch on the ResNet-50 layers, in float32 and channels-first.

A ratio is PyTorch's best time over convserve's, so more is better. Ours is the server's compute time.
"""

import ctypes
import os
import platform
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import report, servers, workloads
from benchmarks.workloads import OPS, Workload, check
from convserve.client import Client, Stats, connect

_BATCH, _ROUNDS, _RUNS = 8, 2, 4
_BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# Idle threads spin for a while, on cores that the other side is about to need.
_SETTLE_SECONDS = 0.15
_HEADINGS = ("layer", "direction", "PyTorch, ms", "convserve, ms", "ratio", "algorithm")


def main(arguments: list[str]) -> None:
    parser = report.options("cpu", __doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="on each side")
    parser.add_argument(
        "--filter", type=report.regex, default="", metavar="REGEX", help="only the layers whose names match"
    )
    given = parser.parse_args(arguments)
    layers = [layer.with_batch(_BATCH) for layer in workloads.read(given.filter) if layer.name.startswith("resnet50")]
    if not layers:
        parser.error("no resnet50 layer of benchmarks/workloads.csv matches")
    os.environ.update(dict.fromkeys(_BLAS_THREADS, str(given.threads)))
    torch.set_num_threads(given.threads)
    with servers.convserve(engine="cpu") as server, connect(server.address) as client:
        _keep_freed_memory()
        info = client.info()
        machine = f"{given.threads} threads. {report.machine(info.device, info.versions.items())}"
        rows = [row for layer in layers for row in _measure(client, layer)]
    report.print_table(machine, _HEADINGS, rows)
    ratios = {op: [row[4] for row in rows if op in (row[1], "all")] for op in (*OPS, "all")}
    means = [[op, statistics.geometric_mean(values), min(values)] for op, values in ratios.items()]
    report.print_table("PyTorch's time over ours", ["direction", "geometric mean", "least"], means)
    report.save(given.json, {"machine": machine, "rows": [dict(zip(_HEADINGS, row, strict=True)) for row in rows]})


def _keep_freed_memory() -> None:
    """The server reuses its buffers, so PyTorch must not pay for page faults on each large result either."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)


def _measure(client: Client, layer: Workload) -> Iterator[list[Any]]:
    operands = layer.operands(torch.float32, "cpu")
    resident = [client.put(tensor) for tensor in operands]
    pause = _SETTLE_SECONDS * (torch.get_num_threads() > 1)
    for op in OPS:
        check(f"{layer.name} {op}", layer.in_convserve(client, op, *resident), layer.expected(op, *operands), 1e-4)
        reports: list[Stats] = []
        theirs = float("inf")
        for _ in range(_ROUNDS):
            time.sleep(pause)
            for _ in range(_RUNS):
                layer.in_convserve(client, op, *resident, keep=True, on_stats=reports.append).free()
            time.sleep(pause)
            for _ in range(_RUNS):
                started = time.perf_counter()
                layer.in_pytorch(op, *operands)
                theirs = min(theirs, time.perf_counter() - started)
        ours = min(stats.compute_seconds for stats in reports)
        yield [layer.name, op, 1e3 * theirs, 1e3 * ours, theirs / ours, reports[0].algorithm]
