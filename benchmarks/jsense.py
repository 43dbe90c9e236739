"""SigPy's JsenseRecon in 3-D, with its defaults: on the CPU as SigPy has it, and on the GPU after `install`."""

import tempfile
import time
from typing import Any

import numpy as np
import sigpy
import sigpy.mri

from benchmarks import report
from benchmarks.timing import check
from convserve.client import embedded, signal
from convserve.core.dtypes import Array

_COILS, _SIZE = 8, 64


def main(arguments: list[str]) -> None:
    given = report.options("jsense", __doc__).parse_args(arguments)
    report.require_gpu()
    image = sigpy.shepp_logan((_SIZE,) * 3)
    kspace = sigpy.fft(sigpy.mri.birdcage_maps((_COILS, *image.shape)) * image, axes=(1, 2, 3)).astype(np.complex64)
    expected, seconds = _reconstruct(kspace, sigpy.cpu_device)
    rows: list[list[Any]] = [["SigPy on the CPU", seconds, None]]
    with tempfile.TemporaryDirectory() as folder, embedded(engine="cudnn", state_dir=folder) as client:
        signal.install(client=client)
        for name in ("the GPU, with an empty cache", "the GPU, again"):
            maps, seconds = _reconstruct(kspace, sigpy.Device(0))
            check(name, maps, expected, 1e-2)
            rows.append([name, seconds, f"{np.linalg.norm(maps - expected) / np.linalg.norm(expected):.1e}"])
        machine = report.machine(client.info().device, client.info().versions.items())
    headings = ["", "seconds", "relative difference"]
    report.print_table(f"{_COILS} coils of {_SIZE}^3, complex64. {machine}", headings, rows)
    report.save(given.json, {"machine": machine, "rows": [dict(zip(headings, row, strict=True)) for row in rows]})


def _reconstruct(kspace: Array, device: Any) -> tuple[Array, float]:
    started = time.perf_counter()
    maps = sigpy.mri.app.JsenseRecon(kspace, device=device, show_pbar=False).run()
    return maps, time.perf_counter() - started
