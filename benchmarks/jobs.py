"""A batch job against a hand-written loop over the same files, its memory, and its effect on other requests."""

import contextlib
import io
import os
import random
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
import scipy.ndimage
import tifffile
import torch

from benchmarks import report, servers
from benchmarks.timing import check
from convserve.cli.main import app
from convserve.client import Client, connect
from convserve.client.scipy import ndimage
from convserve.core.dtypes import Array

_LAYER, _SMALL_LAYER = ((1, 64, 56, 56), (64, 64, 3, 3)), ((1, 8, 32, 32), (8, 8, 3, 3))
_IMAGE, _PSF, _ITEMS_PER_IMAGE = (2048, 2048), (7, 7), 20
_ROUNDS, _LATENCY_SECONDS, _MIB = 3, 4.0, 2**20


def main(arguments: Sequence[str]) -> None:
    parser = report.options("jobs", __doc__)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--items", type=int, default=1000, help="for throughput and latency")
    parser.add_argument("--folder", type=Path, help="for the files and the server's state; by default a temporary one")
    given = parser.parse_args(arguments)
    with (
        tempfile.TemporaryDirectory(dir=given.folder) as name,
        servers.convserve(engine=given.engine, state_dir=Path(name, "state")) as server,
        connect(server.address) as client,
    ):
        folder, info = Path(name), client.info()
        machine = report.machine(info.device, info.versions.items())
        dtype = "float32" if info.engine == "cpu" else "float16"
        images = max(given.items // _ITEMS_PER_IMAGE, 1)
        tables = {
            f"{given.items} files of 1x64x56x56 in {dtype}, file to file. {machine}": _throughput(
                client, _layer_work(folder / "layer", dtype, given.items)
            ),
            f"{images} TIFF files of 2048x2048 in uint16, filtered by 7x7 into float32": _throughput(
                client, _image_work(folder / "images", images)
            ),
            "Median latency of other requests, in ms": _latency(client, server, folder / "layer"),
            "Peak memory in MiB": _memory(server, folder),
        }
    for title, (headings, *rows) in tables.items():
        report.print_table(title, list(map(str, headings)), rows)
    report.save(given.json, tables)


def _make_files(folder: Path, layer: tuple[tuple[int, ...], ...], dtype: str, count: int) -> Path:
    (folder / "in").mkdir(parents=True)
    rng = np.random.default_rng(0)
    x, w = (rng.standard_normal(shape).astype(dtype) for shape in layer)
    np.save(folder / "w.npy", w)
    for number in range(count):
        np.save(folder / f"in/{number}.npy", np.roll(x, number))
    return folder


def _expected(x: Array, w: Array) -> Array:
    return torch.conv2d(torch.from_numpy(x).double(), torch.from_numpy(w).double(), padding=1).numpy()


class _Work(NamedTuple):
    """One task over the files in `folder`/in, as a job and as a loop."""

    folder: Path
    arguments: tuple[object, ...]
    read: Callable[[Path], Array]
    write: Callable[[Path, Array], object]
    # For a client, what it computes for each array.
    prepare: Callable[[Client], Callable[[Array], Array]]
    expected: Callable[[Array], Array]


def _layer_work(folder: Path, dtype: str, count: int) -> _Work:
    w = np.load(_make_files(folder, _LAYER, dtype, count) / "w.npy")
    arguments = ("forward", folder / "in", "--w", folder / "w.npy", "--padding", 1)
    return _Work(
        folder,
        arguments,
        np.load,
        np.save,
        lambda own: partial(own.forward, w=own.put(w), padding=1),
        partial(_expected, w=w),
    )


def _image_work(folder: Path, count: int) -> _Work:
    (folder / "in").mkdir(parents=True)
    rng = np.random.default_rng(0)
    image, w = rng.integers(0, 4096, _IMAGE, np.uint16), rng.random(_PSF, np.float32)
    np.save(folder / "w.npy", w)
    for number in range(count):
        tifffile.imwrite(folder / f"in/{number}.tif", np.roll(image, number))
    return _Work(
        folder,
        ("filter", folder / "in", "--w", folder / "w.npy"),
        tifffile.imread,
        tifffile.imwrite,
        lambda own: partial(ndimage.convolve, weights=w, output=np.float32, client=own),
        partial(scipy.ndimage.convolve, weights=w, output=np.float64),
    )


def _throughput(client: Client, work: _Work) -> list[list[object]]:
    files, out = sorted((work.folder / "in").iterdir()), work.folder / "out"
    expected = {file.name: work.expected(work.read(file)) for file in files[:: max(len(files) // 5, 1)]}

    def loop(shared_memory: bool) -> None:
        with connect(client.address, shared_memory=shared_memory) as own:
            compute = work.prepare(own)
            out.mkdir()
            for file in files:
                work.write(out / file.name, compute(work.read(file)))

    def job() -> None:
        _command(client.address, "fetch", _command(client.address, "submit", *work.arguments), "-o", out)

    ways: dict[str, Callable[[], None]] = {
        "loop over TCP": partial(loop, False),
        "loop by shared memory": partial(loop, True),
        "job: submit, then fetch": job,
    }
    work.prepare(client)(work.read(files[0]))
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(_ROUNDS):
        for name, way in ways.items():
            # So that none pays for writing out what another has left in the page cache.
            os.sync()
            started = time.perf_counter()
            way()
            rates[name].append(len(files) / (time.perf_counter() - started))
            for file_name, values in expected.items():
                check(name, work.read(out / file_name), values)
            if len(os.listdir(out)) != len(files):
                raise RuntimeError(f"{name} left out some files")
            shutil.rmtree(out)
            _delete_jobs(client)
    *_, jobs = medians = [statistics.median(each) for each in rates.values()]
    return [
        ["", "items/s", "the job's over it"],
        *([name, rate, jobs / rate] for name, rate in zip(ways, medians, strict=True)),
    ]


def _latency(client: Client, server: servers.Running, folder: Path) -> list[list[object]]:
    w, items = np.load(folder / "w.npy"), [np.load(file) for file in (folder / "in").iterdir()]
    scheduler = next(pid for pid, name in server.processes().items() if name == "convserve-jobs")
    rows: list[list[object]] = [["request", "pauses", "alone", "beside a job", "ratio", "the job's items/s"]]
    with connect(server.address, shared_memory=False) as remote, remote.put(w) as resident:
        for x, pause in ((x, pause) for x in (items[0][..., :8, :8].copy(), items[0]) for pause in (0.0, 0.01)):
            call = partial(remote.forward, x, resident, padding=1)
            check("a request", call(), _expected(x, w))
            alone = _median_milliseconds(call, pause, lambda: True, _LATENCY_SECONDS / 2)
            # A GPU computes the items as fast as they are uploaded, so the job is held until it is whole.
            os.kill(scheduler, signal.SIGSTOP)
            try:
                job = client.submit("forward", items, w, padding=1)
            finally:
                os.kill(scheduler, signal.SIGCONT)
            started = time.perf_counter()
            beside = _median_milliseconds(call, pause, lambda: job.status().state == "running", _LATENCY_SECONDS)  # noqa: B023
            rate = job.status().finished / (time.perf_counter() - started)
            job.delete()
            rows.append(
                ["x".join(map(str, x.shape)), "up to 10 ms" if pause else "none", alone, beside, beside / alone, rate]
            )
    return rows


def _median_milliseconds(
    call: Callable[[], object], pause: float, goes_on: Callable[[], bool], seconds: float
) -> float:
    """Of the calls that are known to have ended while `goes_on` held."""
    times, end = list[float](), time.perf_counter() + seconds
    while time.perf_counter() < end:
        latest = []
        for _ in range(10):
            if pause:
                time.sleep(random.uniform(0, pause))
            started = time.perf_counter()
            call()
            latest.append(time.perf_counter() - started)
        if not goes_on():
            break
        times += latest
    return 1e3 * statistics.median(times)


def _memory(server: servers.Running, folder: Path) -> list[list[object]]:
    rows: list[list[object]] = [["items", "submit", "fetch", "front ends", "job scheduler", "worker"]]
    for count in (1000, 10_000):
        files, peaks = _make_files(folder / str(count), _SMALL_LAYER, "float32", count), dict[str, int]()
        arguments = ("forward", files / "in", "--w", files / "w.npy", "--padding", 1)
        job_id = _watch(server, peaks, "submit", *arguments)
        _watch(server, peaks, "fetch", job_id, "-o", files / "out")
        rows.append(
            [count, *(peaks[name] / _MIB for name in ("submit", "fetch", "convserve-f", "convserve-j", "convserve-w"))]
        )
        shutil.rmtree(files)
    return rows


def _watch(server: servers.Running, peaks: dict[str, int], verb: str, *arguments: object) -> str:
    """Runs a command, and notes the most private memory that it and the largest process of each kind take meanwhile."""
    command = [
        sys.executable,
        "-P",
        "-m",
        "convserve.cli",
        "job",
        verb,
        *map(str, arguments),
        "--address",
        server.address,
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        watched = {pid: name[:11] for pid, name in server.processes().items()} | {process.pid: verb}
        while process.poll() is None:
            for pid, name in watched.items():
                with suppress(psutil.Error):
                    usage = psutil.Process(pid).memory_info()
                    peaks[name] = max(peaks.get(name, 0), usage.rss - usage.shared)
            time.sleep(0.05)
        if process.returncode:
            raise RuntimeError(f"job {verb} failed")
        return process.communicate()[0].strip()


def _command(address: str, *arguments: object) -> str:
    """In this process, since the loop does not pay for starting Python either."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        app(["job", *map(str, arguments), "--address", address], standalone_mode=False)
    return output.getvalue().strip()


def _delete_jobs(client: Client) -> None:
    for status in client.jobs():
        client.job(status.id).delete()
