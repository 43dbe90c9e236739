"""SciPy's functions on a uint16 volume, from array to array, against CuPy with its own upload and download.

Without a GPU, the peer is SciPy.
"""

import importlib
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import scipy.ndimage
import scipy.signal
import torch

from benchmarks import report, servers, timing
from convserve.client import connect, embedded
from convserve.client.scipy import ndimage
from convserve.core.dtypes import Array

_SIGMA, _TAPS = 2.0, 31
# A uint16 result loses up to one count for each axis, of about 2,000.
_TOLERANCES = {"uint16": 2e-3, "float32": 1e-5}


def main(arguments: list[str]) -> None:
    parser = report.options("imaging", __doc__)
    has_gpu = torch.cuda.is_available()
    parser.add_argument("--size", type=int, default=256 if has_gpu else 128, help="of each side of the volume")
    parser.add_argument("--seconds", type=float, default=1.0, help="for each side of each case")
    given, random, rows = parser.parse_args(arguments), np.random.default_rng(0), []
    volume, psf = random.integers(0, 4096, (given.size,) * 3, np.uint16), random.random((_TAPS,) * 3, np.float32)
    psf /= psf.sum()
    expected = {
        "Gaussian": scipy.ndimage.gaussian_filter(volume, _SIGMA, output=np.float64),
        "PSF": scipy.signal.fftconvolve(np.pad(volume, _TAPS // 2, "symmetric"), psf.astype(np.float64), "valid"),
    }
    with tempfile.TemporaryDirectory() as state, servers.convserve(state_dir=state) as server, ExitStack() as opened:
        ways = {
            "shared memory": opened.enter_context(connect(server.address)),
            "TCP": opened.enter_context(connect(server.address, shared_memory=False)),
            "embedded()": opened.enter_context(embedded(state_dir=state)),
        }
        for name, dtype in ((name, dtype) for name in expected for dtype in _TOLERANCES):
            function = (
                partial(ndimage.gaussian_filter, sigma=_SIGMA)
                if name == "Gaussian"
                else partial(ndimage.convolve, weights=psf)
            )
            calls: dict[str, Callable[[], Array]] = {
                way: partial(function, volume, output=dtype, client=client) for way, client in ways.items()
            }
            calls["peer"] = partial(_by_peer, "cupy" if has_gpu else "numpy", name, volume, psf, dtype)
            times = timing.median_milliseconds(calls, expected[name], given.seconds, _TOLERANCES[dtype])
            rows += [[name, dtype, way, times[way], times["peer"], times["peer"] / times[way]] for way in ways]
        info = ways["TCP"].info()
    machine, peer = report.machine(info.device, info.versions.items()), "CuPy" if has_gpu else "SciPy"
    headings = ["filter", "result", "route", "convserve", peer, f"against {peer}"]
    report.print_table(f"Median milliseconds on {given.size}^3 of uint16. {machine}", headings, rows)
    report.save(given.json, {"machine": machine, "rows": rows})


def _by_peer(library: str, name: str, volume: Array, psf: Array, dtype: str) -> Array:
    """The PSF goes by FFT in float32, since the peer's `ndimage.convolve` is far slower on so many taps."""
    arrays, root = importlib.import_module(library), "cupyx.scipy" if library == "cupy" else "scipy"
    x: Any = arrays.asarray(volume)
    if name == "Gaussian":
        y = importlib.import_module(f"{root}.ndimage").gaussian_filter(x, _SIGMA, output=np.dtype(dtype))
    else:
        padded = arrays.pad(x, _TAPS // 2, "symmetric").astype(np.float32)
        y = importlib.import_module(f"{root}.signal").fftconvolve(padded, arrays.asarray(psf), "valid")
    y = y.astype(dtype, copy=False)
    result: Array = y.get() if library == "cupy" else y
    return result
