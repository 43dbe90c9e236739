"""Time per byte as tensors grow, and the memory that moving a 2 GiB tensor takes beyond the tensors. Linux only."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import report, servers, timing, wire
from benchmarks.callers import IN_PLACE, SHARED, TCP, Convserve
from convserve.client import connect
from convserve.core.dtypes import Array

_SAMPLE = (64, 56, 56)
_MIB = 2**20


def main(arguments: list[str]) -> None:
    given = report.options("scaling", __doc__).parse_args(arguments)
    gpu = torch.cuda.is_available()
    w = wire.filter_of("float16" if gpu else "float32")
    with servers.convserve(engine="cudnn" if gpu else "cpu") as server, connect(server.address) as client:
        info = client.info()
        machine = report.machine(info.device, info.versions.items())
        small, large = (_per_megabyte(server.address, batch // w.itemsize, w) for batch in (64, 640))
        times = [
            [transport, small[transport], large[transport], large[transport] / small[transport]] for transport in small
        ]
        report.print_table(f"Microseconds per MB of x. {machine}", ["", "12.8 MB", "128 MB", "ratio"], times)
        memory = _memory(server, w)
        headings = ["", "client", "its new tensors", "server", "its new tensors"]
        report.print_table("Peak growth of host memory in MiB, for tensors of 2 GiB", headings, memory)
    report.save(given.json, {"machine": machine, "microseconds_per_megabyte": times, "growth_mebibytes": memory})


def _per_megabyte(address: str, batch: int, w: Array) -> dict[str, float]:
    x, w, expected = wire.operands_of((batch, *_SAMPLE), w)
    times: dict[str, float] = {}
    for transport in (TCP, SHARED, IN_PLACE):
        with Convserve(address).open(x, w, transport) as call:
            times |= timing.median_milliseconds({transport: call}, expected, 1.0)
    return {transport: 1e3 * each / (x.nbytes / 1e6) for transport, each in times.items()}


def _memory(server: servers.Running, w: Array) -> list[list[Any]]:
    """The server's growth is from its state at rest, with its pinned arena."""
    part, w, expected = wire.operands_of((7, *_SAMPLE), w)
    x = np.tile(part, (-(-(2**31) // part.nbytes), 1, 1, 1))
    processes, size, rows = [Path(f"/proc/{pid}") for pid in server.processes()], x.nbytes / _MIB, []

    def watch(name: str, call: Callable[[], Any], for_client: float, for_server: float) -> Any:
        with _Peak(lambda: _held([Path("/proc/self")])) as client_peak, _Peak(lambda: _held(processes)) as server_peak:
            result = call()
        rows.append([name, client_peak.growth / _MIB, for_client, server_peak.growth / _MIB, for_server])
        return result

    with connect(server.address) as client:
        # On the CPU engine, the check of a new shape has an x and a y of its own in host memory.
        client.tune("forward", x.shape, w.shape, dtype=x.dtype, padding=1, deterministic=True, chosen_only=True)
        y = watch("forward", lambda: client.forward(x, w, padding=1, deterministic=True), size, 2 * size)
        for copy in y.reshape(-1, *part.shape)[::37]:
            timing.check("the 2 GiB result", copy, expected)
        del y, copy
        resident = watch("put", lambda: client.put(x), 0.0, size)
        if not np.array_equal(watch("fetch", resident.numpy, size, 0.0).view(np.uint16), x.view(np.uint16)):
            raise RuntimeError("the 2 GiB tensor came back changed")
    return rows


class _Peak:
    def __init__(self, measure: Callable[[], int]) -> None:
        self._measure, self._start, self.growth = measure, measure(), 0
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._watch)

    def __enter__(self) -> "_Peak":
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        finished = False
        while not finished:
            finished = self._done.wait(0.005)
            self.growth = max(self.growth, self._measure() - self._start)


def _held(processes: list[Path]) -> int:
    """Private memory adds up. Shared pages count once, by the process that has mapped the most: the worker."""
    statuses = [dict(line.split(":", 1) for line in (each / "status").read_text().splitlines()) for each in processes]
    private, shared = ([1024 * int(status[name].split()[0]) for status in statuses] for name in ("RssAnon", "RssShmem"))
    return sum(private) + max(shared)
