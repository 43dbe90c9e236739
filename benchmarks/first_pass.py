"""One new process's first pass, for the embedded benchmark. It imports convserve only once its clock is running."""

import json
import sys
import time
from typing import Any


def main(side: str, shapes: list[Any]) -> None:
    """`side` is "pytorch", or a state folder. Each layer has the shapes of x, w and dy, and its keywords."""
    launched = time.perf_counter()
    import torch
    from torch.nn import grad as gradients

    torch.backends.cudnn.benchmark = True
    layers = [([torch.randn(each, device="cuda").half() for each in sizes], keywords) for *sizes, keywords in shapes]
    torch.cuda.synchronize()
    started, results = time.perf_counter(), []
    if side == "pytorch":
        opened = started
        for (x, w, dy), keywords in layers:
            results.append(torch.conv2d(x, w, **keywords))
            results.append(gradients.conv2d_input(x.shape, w, dy, **keywords))
            results.append(gradients.conv2d_weight(x, w.shape, dy, **keywords))
    else:
        from convserve.client import embedded

        client = embedded(engine="cudnn", state_dir=side)
        opened = time.perf_counter()
        for (x, w, dy), keywords in layers:
            results.append(client.forward(x, w, **keywords, precision="fast"))
            results.append(client.dgrad(dy, w, x.shape, **keywords, precision="fast"))
            results.append(client.wgrad(dy, x, w.shape, **keywords, precision="fast"))
    torch.cuda.synchronize()
    ended = time.perf_counter()

    from benchmarks.workloads import OPS, Workload, check

    for operands, keywords in layers:
        layer = Workload("", tuple(operands[0].shape), tuple(operands[1].shape), **keywords)
        for op in OPS:
            check(f"{layer} {op}", results.pop(0), layer.expected(op, *operands), 5e-2 if side == "pytorch" else 2e-3)
    seconds = {"import and open": opened - started, "first pass": ended - opened, "together": ended - started}
    print(json.dumps({**seconds, "with importing PyTorch and making the operands": ended - launched}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
