"""The linear filters of `scipy.ndimage`, for NumPy, GPU and Dask arrays. `client=` says where they run."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from convserve.client.api import Client
from convserve.client.gpu.array import on_gpu
from convserve.client.scipy.kernels import gaussian, line_filter, per_axis, read_weights, whole_filter
from convserve.client.scipy.operands import dtype_of, parse_axes, read
from convserve.client.scipy.passes import Pass, run_passes
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import parse_int

__all__ = [
    "convolve",
    "convolve1d",
    "correlate",
    "correlate1d",
    "gaussian_filter",
    "laplace",
    "sobel",
    "uniform_filter",
]

# SciPy leaves an axis alone unless its sigma is larger.
_MIN_SIGMA = 1e-15


def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    client: Client | None = None,
) -> Any:
    x = read("input", input)
    one = whole_filter(x.ndim, read_weights(weights), axes, mode, cval, origin, convolves=True)
    return _filter(x, [one], output, client)


def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    client: Client | None = None,
) -> Any:
    x = read("input", input)
    one = whole_filter(x.ndim, read_weights(weights), axes, mode, cval, origin, convolves=False)
    return _filter(x, [one], output, client)


def convolve1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    client: Client | None = None,
) -> Any:
    x = read("input", input)
    one = line_filter(x.ndim, read_weights(weights), axis, mode, cval, origin, convolves=True)
    return _filter(x, [one], output, client)


def correlate1d(
    input: Any,
    weights: Any,
    axis: int = -1,
    output: Any = None,
    mode: str = "reflect",
    cval: complex = 0.0,
    origin: int = 0,
    *,
    client: Client | None = None,
) -> Any:
    x = read("input", input)
    return _filter(x, [line_filter(x.ndim, read_weights(weights), axis, mode, cval, origin)], output, client)


def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
    client: Client | None = None,
) -> Any:
    x, passes = read("input", input), []
    for axis, width, derivative, boundary, reach in _by_axis(
        x, axes, sigma=sigma, order=order, mode=mode, radius=radius
    ):
        if not math.isfinite(width := float(width)):
            raise InvalidArgumentError(f"sigma is {sigma!r}; use a finite number of pixels")
        if width > _MIN_SIGMA:
            reach = int(truncate * width + 0.5) if reach is None else parse_int("radius", reach)
            if min(reach, parse_int("order", derivative)) < 0:
                raise InvalidArgumentError(f"the radius is {reach} and the order {derivative}; use 0 or more")
            weights = gaussian(width, derivative, reach)
            passes.append(line_filter(x.ndim, weights, axis, boundary, cval, convolves=True))
    return _filter(x, passes, output, client)


def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
    client: Client | None = None,
) -> Any:
    x = read("input", input)
    passes = [
        line_filter(x.ndim, np.full(int(taps), 1 / int(taps)), axis, boundary, cval, shift)
        for axis, taps, boundary, shift in _by_axis(x, axes, size=size, mode=mode, origin=origin)
        if taps > 1
    ]
    return _filter(x, passes, output, client)


def sobel(
    input: Any,
    axis: int = -1,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    client: Client | None = None,
) -> Any:
    x = read("input", input)
    (first,), modes = parse_axes("axis", parse_int("axis", axis), x.ndim), per_axis("mode", mode, x.ndim)
    lines = {first: [-1.0, 0.0, 1.0]} | {other: [1.0, 2.0, 1.0] for other in range(x.ndim) if other != first}
    passes = [line_filter(x.ndim, np.array(line), along, modes[along], cval) for along, line in lines.items()]
    return _filter(x, passes, output, client)


def laplace(
    input: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: complex = 0.0,
    *,
    axes: Any = None,
    client: Client | None = None,
) -> Any:
    x, line = read("input", input), np.array([1.0, -2.0, 1.0])
    passes = [line_filter(x.ndim, line, axis, boundary, cval) for axis, boundary in _by_axis(x, axes, mode=mode)]
    dtype = _result_dtype(x, passes, output)
    total = run_passes(x, passes[:1], dtype, client)
    for one in passes[1:]:
        total = _added(total, run_passes(x, [one], dtype, client))
    return _delivered(total, output)


def _by_axis(x: Any, axes: Any, **settings: Any) -> list[tuple[Any, ...]]:
    along = parse_axes("axes", axes, x.ndim)
    return list(zip(along, *(per_axis(name, given, len(along)) for name, given in settings.items()), strict=True))


def _filter(x: Any, passes: Sequence[Pass], output: Any, client: Client | None) -> Any:
    return _delivered(run_passes(x, passes, _result_dtype(x, passes, output), client), output)


def _is_array(output: Any) -> bool:
    return hasattr(output, "__setitem__") and not isinstance(output, type)


def _result_dtype(x: Any, passes: Sequence[Pass], output: Any) -> np.dtype[Any]:
    is_complex = dtype_of(x).kind == "c" or any(each.weights.dtype.kind == "c" for each in passes)
    if not is_complex and any(each.has_fill and isinstance(each.fill, complex) for each in passes):
        raise InvalidArgumentError("cval is complex, but the input and the weights are real")
    if _is_array(output):
        if tuple(output.shape) != tuple(x.shape):
            raise InvalidArgumentError(f"output has shape {tuple(output.shape)}, but the input has {tuple(x.shape)}")
        if is_complex and dtype_of(output).kind != "c":
            raise InvalidArgumentError(f"output is {dtype_of(output)}, but the result is complex")
        return dtype_of(output)
    try:
        dtype = dtype_of(x) if output is None else np.dtype(str(output)[6:] if _is_torch_dtype(output) else output)
    except TypeError:
        raise InvalidArgumentError(f"output is {output!r}; give an array or a dtype") from None
    return np.promote_types(dtype, np.complex64) if is_complex else dtype.newbyteorder("=")


def _is_torch_dtype(output: Any) -> bool:
    return str(output).startswith("torch.")


def _added(first: Any, second: Any) -> Any:
    gpu = on_gpu("the result", first)
    if gpu and gpu.dtype == np.uint16:
        # PyTorch cannot add uint16.
        wide = [gpu.library.astype(each, np.dtype(np.int32)) for each in (first, second)]
        return gpu.library.astype(wide[0] + wide[1], gpu.dtype)
    with np.errstate(invalid="ignore"):
        return first + second


def _delivered(result: Any, output: Any) -> Any:
    if not _is_array(output):
        return result
    if (gpu := on_gpu("output", output)) and not on_gpu("the result", result):
        result = gpu.from_host(np.asarray(result))
    elif not gpu and (source := on_gpu("the result", result)):
        result = source.to_host()
    output[...] = result
    return output
