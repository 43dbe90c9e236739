"""convserve demo"""

import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Annotated

import numpy as np
import typer

from convserve.cli.common import CommandError, print_table
from convserve.client import Stats, local
from convserve.core.dtypes import Array
from convserve.core.units import format_seconds

# The 3x3 layer of ResNet-50's first stage.
_X_SHAPE, _W_SHAPE = (8, 64, 56, 56), (64, 64, 3, 3)
_TOLERANCE = 1e-4


def demo(
    engine: Annotated[str, typer.Option(envvar="CONVSERVE_ENGINE", help="As for `serve`.")] = "auto",
) -> None:
    """Start a private server, run a ResNet layer in all three directions, and check the results."""
    random = np.random.default_rng(0)
    x, w, dy = (random.standard_normal(shape, np.float32) for shape in (_X_SHAPE, _W_SHAPE, _X_SHAPE))
    # An empty state folder, so that there is tuning to show.
    with tempfile.TemporaryDirectory() as state_dir, local(engine=engine, state_dir=state_dir) as client:
        info = client.info()
        if engine == "auto" and info.engine == "cpu":
            print("No usable GPU was found, so this runs on the CPU; `convserve selftest` says why.")
        else:
            print(f"Using the {info.engine} engine on {info.device}, because {info.engine_reason}.")
        print(f"A ResNet-50 layer in float32: x {_X_SHAPE}, w {_W_SHAPE}, padding 1.\n", flush=True)
        calls = {
            "forward": partial(client.forward, x, w, padding=1),
            "dgrad": partial(client.dgrad, dy, w, x.shape, padding=1),
            "wgrad": partial(client.wgrad, dy, x, w.shape, padding=1),
        }
        runs = [
            _run(op, call, expected)
            for (op, call), expected in zip(calls.items(), _by_definition(x, w, dy), strict=True)
            for _ in range(2)
        ]
    print_table(["", "cache", "call", "compute", "error", "algorithm"], [row for row, _ in runs])
    if not all(error <= _TOLERANCE for _, error in runs):
        raise CommandError(f"a result differs from float64 by more than {_TOLERANCE:g}")
    print(f"\nEvery result agrees with float64 within {_TOLERANCE:g}.")


def _run(op: str, call: Callable[..., Array], expected: Array) -> tuple[list[str], float]:
    reports: list[Stats] = []
    started = time.perf_counter()
    result = call(on_stats=reports.append)
    seconds, (stats,) = time.perf_counter() - started, reports
    # Not by BLAS, whose threads would go on spinning and slow a CPU engine's next call.
    error = float(np.sqrt(np.square(result - expected).sum() / np.square(expected).sum()))
    cache = "hit" if stats.cache_hit else f"miss, tuned in {format_seconds(stats.tuning_seconds)}"
    times = map(format_seconds, (seconds, stats.compute_seconds))
    return [op, cache, *times, f"{error:.1e}", stats.algorithm], error


def _by_definition(x: Array, w: Array, dy: Array) -> tuple[Array, Array, Array]:
    """y, dx and dw in float64."""
    x, w, dy = (array.astype(np.float64) for array in (np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1))), w, dy))
    y, dx, dw = np.zeros_like(dy), np.zeros_like(x), np.zeros_like(w)
    for row, column in np.ndindex(w.shape[2:]):
        window = np.s_[:, :, row : row + dy.shape[2], column : column + dy.shape[3]]
        y += np.einsum("nchw,kc->nkhw", x[window], w[:, :, row, column], optimize=True)
        dx[window] += np.einsum("nkhw,kc->nchw", dy, w[:, :, row, column], optimize=True)
        dw[:, :, row, column] = np.einsum("nkhw,nchw->kc", dy, x[window], optimize=True)
    return y, dx[:, :, 1:-1, 1:-1], dw
