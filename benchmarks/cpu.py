"""Times the CPU engine against PyTorch on the ResNet-50 layers, in float32 and channels-first.

A ratio is PyTorch's best time over convserve's, so more is better. Ours is the server's compute time.
"""

import argparse
import csv
import ctypes
import json
import os
import platform
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from convserve.client import Client, Stats, local

BATCH, ROUNDS, RUNS = 8, 2, 4
OPS = ("forward", "dgrad", "wgrad")
TOLERANCE = 1e-4
BLAS_THREADS = ("OPENBLAS_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# Idle threads spin for a while, on cores that the other side is about to need.
SETTLE_SECONDS = 0.15


def read_layers(pattern: str) -> list[dict[str, str]]:
    lines = Path(__file__).with_name("workloads.csv").read_text().splitlines()
    rows = csv.DictReader(line for line in lines if not line.startswith("#"))
    return [row for row in rows if row["set"] == "resnet50" and re.search(pattern, row["id"])]


def keep_freed_memory() -> None:
    """The server reuses its buffers, so PyTorch must not pay for page faults on each large result either."""
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)


def in_pytorch(op: str, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor, geometry: dict[str, Any]) -> torch.Tensor:
    if op == "forward":
        return torch.nn.functional.conv2d(x, w, **geometry)
    stride, padding, mask = [geometry["stride"]] * 2, [geometry["padding"]] * 2, [op == "dgrad", op == "wgrad", False]
    gradients: list[torch.Tensor] = torch.ops.aten.convolution_backward(
        dy, x, w, None, stride, padding, [1, 1], False, [0, 0], geometry["groups"], mask
    )
    return gradients[mask.index(True)]


def measure(client: Client, layer: dict[str, str]) -> Iterator[dict[str, Any]]:
    geometry: dict[str, Any] = {name: int(layer[name]) for name in ("stride", "padding", "groups")}
    x_shape, w_shape = ([int(size) for size in layer[name].split("x")] for name in "xw")
    x, w = torch.randn(BATCH, *x_shape[1:]), torch.randn(w_shape)
    dy = torch.randn_like(torch.nn.functional.conv2d(x, w, **geometry))
    our_x, our_w, our_dy = (client.put(tensor.numpy()) for tensor in (x, w, dy))
    operands = {"forward": (our_x, our_w), "dgrad": (our_dy, our_w, x.shape), "wgrad": (our_dy, our_x, w.shape)}
    for op in OPS:
        reports: list[Stats] = []
        call, keywords = getattr(client, op), {**geometry, "keep": True, "on_stats": reports.append}
        expected = in_pytorch(op, x.double(), w.double(), dy.double(), geometry).numpy()
        error = float(np.linalg.norm(call(*operands[op], **keywords).numpy() - expected) / np.linalg.norm(expected))
        if not error <= TOLERANCE:
            raise SystemExit(f"{layer['id']} {op}: {reports[0].algorithm} differs from float64 by {error:.1e}")
        pause, theirs = SETTLE_SECONDS * (torch.get_num_threads() > 1), float("inf")
        for _ in range(ROUNDS):
            time.sleep(pause)
            for _ in range(RUNS):
                call(*operands[op], **keywords).free()
            time.sleep(pause)
            for _ in range(RUNS):
                started = time.perf_counter()
                in_pytorch(op, x, w, dy, geometry)
                theirs = min(theirs, time.perf_counter() - started)
        ours = min(report.compute_seconds for report in reports[1:])
        times = {"pytorch_seconds": theirs, "convserve_seconds": ours, "ratio": theirs / ours}
        yield {"id": layer["id"], "op": op, **times, "error": error, "algorithm": reports[0].algorithm}


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads(), help="on each side")
    parser.add_argument("--filter", default="", metavar="REGEX", help="only the layers whose id matches")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    arguments = parser.parse_args(argv)
    if not (layers := read_layers(arguments.filter)):
        parser.error(f"no layer matches {arguments.filter!r}")
    os.environ.update(dict.fromkeys(BLAS_THREADS, str(arguments.threads)))
    torch.set_num_threads(arguments.threads)
    torch.manual_seed(0)
    keep_freed_memory()
    cases = []
    with tempfile.TemporaryDirectory() as state_dir, local(engine="cpu", state_dir=state_dir) as client:
        info = client.info()
        setup = {"device": info.device, "threads": arguments.threads, **info.versions, "torch": torch.__version__}
        print(", ".join(f"{name} {value}" for name, value in setup.items()))
        print(f"{'layer':32}{'op':8}{'PyTorch ms':>11}{'ours ms':>9}{'ratio':>7}  algorithm")
        for case in (case for layer in layers for case in measure(client, layer)):
            cases.append(case)
            times = f"{case['pytorch_seconds'] * 1e3:11.2f}{case['convserve_seconds'] * 1e3:9.2f}{case['ratio']:7.2f}"
            print(f"{case['id']:32}{case['op']:8}{times}  {case['algorithm']}", flush=True)
    ratios = {op: [case["ratio"] for case in cases if op in (case["op"], "all")] for op in (*OPS, "all")}
    means = {op: statistics.geometric_mean(values) for op, values in ratios.items()}
    print("geometric means:", ", ".join(f"{op} {mean:.2f}" for op, mean in means.items()))
    if arguments.json:
        arguments.json.write_text(json.dumps({"setup": setup, "cases": cases, "means": means}, indent=1))


if __name__ == "__main__":
    main(sys.argv[1:])
