"""convserve selftest"""

import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer

from convserve.cli.common import CommandError, print_table, progress_bar
from convserve.cli.definitions import Geometry, log_softmax, relative_error, widened
from convserve.client import Client, ConvError, Graph, NoAlgorithmError, Stats, local
from convserve.core.dtypes import Array, DType, Shape
from convserve.core.extras import install_command
from convserve.core.units import format_bytes
from convserve.server.engines.registry import ENGINE_CHOICES

_TOLERANCES = {
    DType.FLOAT16: 2e-3,
    DType.BFLOAT16: 1e-2,
    DType.FLOAT32: 1e-4,
    DType.FLOAT64: 1e-12,
    DType.COMPLEX64: 1e-4,
    DType.INT8: 0.0,
}
_DIRECTIONS = ("forward", "dgrad", "wgrad")
_TUNING_SECONDS = 1
# A library may have to compile every kernel that it tries.
_MAX_SECONDS = 600

_LAYER = Geometry((2, 16, 10, 9), (16, 16, 3, 3), padding=(1, 1))
_GROUPED = Geometry((2, 8, 11, 10), (6, 4, 3, 2), stride=2, padding=(2, 2), dilation=2, groups=2)
_UNEVEN = Geometry((2, 3, 19), (4, 3, 4), stride=2, padding=(1, 2))
_VOLUME = Geometry((1, 4, 5, 6, 7), (4, 4, 3, 2, 3), padding=(1, 1))


@dataclass(frozen=True)
class Check:
    what: str
    dtype: DType
    # Takes the client, and keywords for its call.
    call: Callable[..., Array]
    expected: Array


class Outcome(NamedTuple):
    status: str
    error: float | None
    # The algorithm, or why there is no result.
    detail: str


def selftest(
    engine: Annotated[str, typer.Option(envvar="CONVSERVE_ENGINE", help="As for `serve`.")] = "auto",
    device: Annotated[int, typer.Option(min=0, help="Which GPU to check.")] = 0,
) -> None:
    """Start a private server, and check every kind of operation on its engine against float64."""
    if engine.lower() not in ENGINE_CHOICES:
        raise CommandError(f"--engine is {engine!r}; use one of {', '.join(ENGINE_CHOICES)}")
    checks = list(_checks())
    with tempfile.TemporaryDirectory() as state_dir:
        seconds = {"timeout": _MAX_SECONDS, "hang_seconds": _MAX_SECONDS, "tuning_seconds": _TUNING_SECONDS}
        start = partial(local, device=device, state_dir=state_dir, **seconds)
        with start(engine=engine) as client:
            info = client.info()
            heading = [
                ["engine", f"{info.engine}, because {info.engine_reason}"],
                ["device", f"{info.device}, with {format_bytes(info.device_memory_bytes)}"],
                ["versions", ", ".join(f"{name} {version}" for name, version in sorted(info.versions.items()))],
            ]
            print_table(["", ""], [*heading, ["", ""]])
            if warning := untested_cudnn(info.versions):
                print(f"{warning}\n")
            with progress_bar() as progress:
                outcomes = [run(client, check) for check in progress.track(checks, description="checking")]
        with start(engine=info.engine) as client:
            checks.append(replace(checks[0], what="forward from the cache, after a restart"))
            outcomes.append(run(client, checks[-1], from_cache=True))
    report(info.engine, checks, outcomes)


def untested_cudnn(versions: Mapping[str, str]) -> str | None:
    """A warning, if the engine has loaded another cuDNN than the one that the `pinned` extra names."""
    pinned = re.search(r"nvidia-cudnn-cu\d+==(\d+\.\d+\.\d+)", " ".join(metadata.requires("convserve") or ()))
    if not pinned or versions.get("cudnn") in (None, pinned[1]):
        return None
    return (
        f"Warning: cuDNN is {versions['cudnn']}, but convserve has been tested on a GPU only with {pinned[1]}. "
        f"To install that: {install_command('cuda,pinned')}"
    )


def run(client: Client, check: Check, from_cache: bool = False) -> Outcome:
    reports: list[Stats] = []
    try:
        error = relative_error(check.call(client, on_stats=reports.append), check.expected)
    except ConvError as failure:
        # An engine may lack float64, if it says so.
        lacks = isinstance(failure, NoAlgorithmError) and "does not compute in float64" in str(failure)
        return Outcome("refused", None, "this engine lacks it") if lacks else Outcome("FAILED", None, str(failure))
    if from_cache and not reports[0].cache_hit:
        return Outcome("FAILED", error, "it was tuned again")
    return Outcome("ok" if error <= _TOLERANCES[check.dtype] else "FAILED", error, reports[0].algorithm)


def report(engine: str, checks: list[Check], outcomes: list[Outcome]) -> None:
    rows = [
        [
            status,
            check.what,
            check.dtype,
            "" if error is None else f"{error:.1e}",
            f"{_TOLERANCES[check.dtype]:g}",
            detail,
        ]
        for check, (status, error, detail) in zip(checks, outcomes, strict=True)
    ]
    print_table(["", "check", "dtype", "error", "allowed", "algorithm"], rows)
    statuses = [outcome.status for outcome in outcomes]
    if failed := statuses.count("FAILED"):
        raise CommandError(f"{failed} of {len(checks)} checks failed on the {engine} engine")
    print(f"\nThe {engine} engine passed all {statuses.count('ok')} checks that it supports.")


def _checks() -> Iterator[Check]:
    for op in _DIRECTIONS:
        yield _convolution(op, op, DType.FLOAT32, _LAYER)
        yield _convolution(f"{op}, channels-last", op, DType.FLOAT16, _LAYER, last=True)
        yield _convolution(f"{op}, strided, dilated, grouped", op, DType.BFLOAT16, _GROUPED)
    yield _convolution("wgrad, deterministic", "wgrad", DType.FLOAT32, _LAYER, deterministic=True)
    yield _convolution("forward, bias, ReLU", "forward", DType.FLOAT16, _LAYER, last=True, epilogue=True)
    yield _convolution("transposed, bias, ReLU", "conv_transpose", DType.FLOAT32, _LAYER, epilogue=True)
    yield _convolution("forward, 1-D, uneven padding", "forward", DType.FLOAT32, _UNEVEN)
    yield _convolution("forward, 3-D", "forward", DType.FLOAT32, _VOLUME)
    yield _convolution("forward, channels-last", "forward", DType.INT8, _LAYER, last=True)
    yield _convolution("dgrad, 1-D, uneven padding", "dgrad", DType.COMPLEX64, _UNEVEN)
    yield _convolution("forward", "forward", DType.FLOAT64, _LAYER)
    x, half = (_random((4, 300, 3), dtype, 0) for dtype in (DType.FLOAT32, DType.FLOAT16))
    yield Check("softmax", DType.FLOAT32, partial(Client.softmax, x=x, axis=1), np.exp(log_softmax(x, 1)))
    yield Check("log_softmax", DType.FLOAT16, partial(Client.log_softmax, x=half, axis=1), log_softmax(half, 1))
    yield from map(_program, (DType.FLOAT32, DType.FLOAT16))


def _convolution(
    what: str, op: str, dtype: DType, geometry: Geometry, last: bool = False, epilogue: bool = False, **keywords: Any
) -> Check:
    def laid_out(array: Array) -> Array:
        return np.moveaxis(array, 1, -1) if last else array

    x, w, dy = (_random(shape, dtype, seed) for seed, shape in enumerate((geometry.x, geometry.w, geometry.y)))
    expected = geometry.results(x, w, dy)["dgrad" if op == "conv_transpose" else op]
    if epilogue:
        bias = _random((expected.shape[1],), dtype, 3)
        expected = np.maximum(expected + widened(bias).reshape(-1, *[1] * (x.ndim - 2)), 0)
        keywords.update(bias=bias, activation="relu")
    keywords.update(
        stride=geometry.stride,
        padding=[geometry.padding] * (x.ndim - 2),
        dilation=geometry.dilation,
        groups=geometry.groups,
        layout="channels_last" if last else "channels_first",
    )
    x, w, dy = map(laid_out, (x, w, dy))
    given = {"forward": (x, w), "dgrad": (dy, w, x.shape), "wgrad": (dy, x, w.shape), "conv_transpose": (dy, w)}[op]
    return Check(
        what, dtype, lambda client, **more: getattr(client, op)(*given, **keywords, **more), laid_out(expected)
    )


def _program(dtype: DType) -> Check:
    x, w, dy = (_random(shape, dtype, seed) for seed, shape in enumerate((_LAYER.x, _LAYER.w, _LAYER.y)))
    graph = Graph(dtype)
    source = graph.input("x", x.shape[1])
    block = graph.clip(graph.add(graph.conv(source, w, padding=1), source), 0, 20)
    graph.output("y", graph.concat([graph.max_pool(block, (2, 3)), graph.average_pool(block, (2, 3))]))
    summed = _LAYER.results(x, w, dy)["forward"] + widened(x)
    windows = summed.clip(0, 20).reshape(*x.shape[:2], -1, 2, x.shape[3] // 3, 3)

    def call(client: Client, **keywords: Any) -> Any:
        program = client.load_program(graph, name="selftest")
        # On a GPU, the second call replays the graph that the first has captured.
        program(-x)
        return program(x, **keywords)

    expected = np.concatenate([windows.max((3, 5)), windows.mean((3, 5))], 1)
    return Check("a program: residual, clip, pooling", dtype, call, expected)


def _random(shape: Shape, dtype: DType, seed: int) -> Array:
    random = np.random.default_rng(seed)
    if dtype.is_integer:
        return random.integers(-128, 128, shape).astype(dtype.numpy)
    real, imaginary = random.standard_normal((2, *shape))
    values: Array = real + 1j * imaginary if dtype.is_complex else real
    return values.astype(dtype.numpy)
