"""Real layers at full size, and again after a restart."""

import csv
import random
from pathlib import Path

import pytest
import torch

from tests.support.oracle import OPS, TOLERANCES, Case

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(1800)]

SHARDS = 8


def workloads():
    lines = (Path(__file__).parents[2] / "benchmarks" / "workloads.csv").read_text().splitlines()
    for row in csv.DictReader(line for line in lines if not line.startswith("#")):
        x, w = (tuple(map(int, row[name].split("x"))) for name in "xw")
        for dtype in ("float16", "float32") if row["set"] == "resnet50" else ("float16",):
            yield row["id"], Case(x, w, dtype, int(row["stride"]), int(row["padding"]), groups=int(row["groups"]))


def run(client, name, case):
    """Checks the three directions against PyTorch in float64 on the GPU, and returns their stats."""
    torch.manual_seed(0)
    dtype, reports = getattr(torch, case.dtype), []
    x, w = (torch.randn(shape, device="cuda").to(dtype).double().requires_grad_() for shape in (case.x, case.w))
    y = case.convolve(x, w)
    dy = torch.randn_like(y, dtype=dtype).double()
    results = (y.detach(), *torch.autograd.grad(y, (x, w), dy))
    operands = [tensor.detach().to(dtype).cpu().numpy() for tensor in (x, w, dy)]
    del x, w, y, dy
    torch.cuda.empty_cache()
    for op, expected in zip(OPS, results, strict=True):
        actual = torch.from_numpy(case.call(client, op, *operands, on_stats=reports.append))
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        error = float((actual.cuda() - expected).norm() / expected.norm())
        stats = reports[-1]
        print(f"{name} {case.dtype} {op}: error {error:.1e}, tuned in {stats.tuning_seconds:.2f} s, {stats.algorithm}")
        assert error <= TOLERANCES[case.dtype], (name, op, stats.algorithm)
    del results, expected
    torch.cuda.empty_cache()
    return reports


def test_the_list_is_whole():
    dtypes = [case.dtype for _, case in workloads()]
    assert (dtypes.count("float16"), dtypes.count("float32")) == (77, 23)


@pytest.mark.parametrize("shard", range(SHARDS))
def test_workloads_are_right_and_stay_tuned(start_server, shard):
    cases = list(workloads())[shard::SHARDS]
    # So that shards running side by side do not all reach the largest layers at once.
    random.Random(shard).shuffle(cases)
    with start_server(tuning_seconds=3) as server:
        first = [stats for name, case in cases for stats in run(server.client, name, case)]
        assert server.metric("convserve_tunings_total") == sum(not stats.cache_hit for stats in first) > 0
    with start_server() as server:
        again = [stats for name, case in cases for stats in run(server.client, name, case)]
        assert server.metric("convserve_tunings_total") == 0
    assert [(True, stats.algorithm_id) for stats in first] == [(stats.cache_hit, stats.algorithm_id) for stats in again]
