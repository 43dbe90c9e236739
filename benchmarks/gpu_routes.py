"""One convolution of an array that is on the GPU, by each route, against the least that two processes can do."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from benchmarks import report, servers
from benchmarks.workloads import check
from convserve.client import connect, embedded

_SHAPES = ((1, 64, 8, 8), (32, 64, 56, 56))
_SECONDS = 0.2


def main(arguments: list[str]) -> None:
    given = report.options("gpu_routes", __doc__).parse_args(arguments)
    report.require_gpu()
    torch.backends.cudnn.benchmark = True
    w, rows = torch.randn(64, 64, 3, 3, device="cuda").half() / 24, []
    with ExitStack() as opened:
        state_dir = opened.enter_context(tempfile.TemporaryDirectory())
        server = opened.enter_context(servers.convserve(engine="cudnn", state_dir=state_dir))
        near, far = (opened.enter_context(connect(server.address, shared_memory=each)) for each in (True, False))
        inside, resident = opened.enter_context(embedded(state_dir=state_dir)), near.put(w)
        bare = opened.enter_context(_bare_server())
        for shape in _SHAPES:
            x = torch.randn(shape, device="cuda").half()
            shared_x, shared_y = (near.empty(shape, "float16", like=x).copy_(x) for _ in range(2))
            calls: dict[str, Callable[[], Tensor]] = {
                "PyTorch, in this process": partial(torch.conv2d, x, w, padding=1),
                "embedded": partial(inside.forward, x, w, padding=1),
                "a bare server, on shared arrays": bare(x, w),
                "CUDA IPC, on shared arrays": partial(near.forward, shared_x, resident, padding=1, out=shared_y),
                "CUDA IPC": partial(near.forward, x, resident, padding=1),
                "host memory and TCP": partial(far.forward, x, resident, padding=1),
            }
            for name, call in calls.items():
                call()
                times = [_milliseconds(call, between) for between in (lambda: None, partial(shared_x.mul_, 1))]
                call().fill_(torch.nan)
                torch.cuda.synchronize()
                check(name, call(), torch.conv2d(x.double(), w.double(), padding=1), 2e-3)
                rows.append([f"{x.nbytes:,}", name, *times])
        machine = report.machine(near.info().device, near.info().versions.items())
    headings = ["bytes", "route", "ms", "ms, with a kernel of the caller's before each call"]
    report.print_table(f"3x3, 64 filters, float16, until the result is complete. {machine}", headings, rows)
    report.save(given.json, {"machine": machine, "rows": [dict(zip(headings, row, strict=True)) for row in rows]})


def _milliseconds(call: Callable[[], object], between: Callable[[], object]) -> float:
    spent, until = list[float](), time.perf_counter() + _SECONDS
    while len(spent) < 20 or time.perf_counter() < until:
        started = time.perf_counter()
        between()
        call()
        torch.cuda.synchronize()
        spent.append(1e3 * (time.perf_counter() - started))
    return statistics.median(spent)


@contextmanager
def _bare_server() -> Iterator[Callable[[Tensor, Tensor], Callable[[], Tensor]]]:
    """It replays a CUDA graph on PyTorch's shared tensors for each byte on a pipe, and validates nothing."""
    spawning = torch.multiprocessing.get_context("spawn")
    pipe, theirs = spawning.Pipe()
    process = spawning.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()

    def prepare(x: Tensor, w: Tensor) -> Callable[[], Tensor]:
        y = torch.empty_like(x)
        torch.cuda.synchronize()
        pipe.send_bytes(b"new")
        pipe.send((x, w, y))
        pipe.recv_bytes()

        def call() -> Tensor:
            torch.cuda.synchronize()
            pipe.send_bytes(b"run")
            pipe.recv_bytes()
            return y

        return call

    try:
        yield prepare
    finally:
        pipe.send_bytes(b"end")
        process.join()


def _serve(pipe: Connection) -> None:
    torch.backends.cudnn.benchmark = True
    while (command := pipe.recv_bytes()) != b"end":
        if command == b"new":
            (x, w, y), graph = pipe.recv(), torch.cuda.CUDAGraph()
            torch.conv2d(x, w, padding=1)
            with torch.cuda.graph(graph):
                y.copy_(torch.conv2d(x, w, padding=1))
        graph.replay()
        torch.cuda.synchronize()
        pipe.send_bytes(b"done")
