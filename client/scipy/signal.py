"""The convolutions of `scipy.signal`, for NumPy, GPU and Dask arrays. `client=` says where they run."""

import math
from typing import Any

import numpy as np

from convserve.client.api import Client
from convserve.client.calls.arrays import as_array
from convserve.client.gpu.array import on_gpu
from convserve.client.scipy.operands import dtype_of, is_dask, parse_axes, read
from convserve.client.scipy.passes import Pass, run_passes
from convserve.core.boundaries import Boundary
from convserve.core.dtypes import Shape
from convserve.core.errors import InvalidArgumentError

__all__ = ["convolve", "convolve2d", "correlate", "correlate2d", "fftconvolve", "oaconvolve"]

_BOUNDARIES = {
    **dict.fromkeys(("fill", "pad"), Boundary.ZEROS),
    **dict.fromkeys(("wrap", "circular"), Boundary.CIRCULAR),
    **dict.fromkeys(("symm", "symmetric"), Boundary.SYMMETRIC),
}


def convolve(in1: Any, in2: Any, mode: str = "full", method: str = "auto", *, client: Client | None = None) -> Any:
    _check_choice("method", method, ("auto", "direct", "fft"))
    a, b = _read_both(in1, in2)
    return _part_of_full(a, b, _window(a.shape, b.shape, mode), _common_dtype(a, b), client)


def correlate(in1: Any, in2: Any, mode: str = "full", method: str = "auto", *, client: Client | None = None) -> Any:
    return convolve(in1, _reversed_conjugate(read("in2", in2)), mode, method, client=client)


def fftconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None, *, client: Client | None = None) -> Any:
    a, b = _read_both(in1, in2)
    along = parse_axes("axes", axes, a.ndim)
    if axes is not None and not along:
        raise InvalidArgumentError("axes is empty; name at least one, or leave it out")
    if 0 in (*a.shape, *b.shape):
        return np.array([])
    along = tuple(axis for axis in along if 1 not in (a.shape[axis], b.shape[axis]))
    pairs = list(enumerate(zip(a.shape, b.shape, strict=True)))
    if any(axis not in along and 1 not in sizes and sizes[0] != sizes[1] for axis, sizes in pairs):
        raise InvalidArgumentError(
            f"in1 has shape {tuple(a.shape)} and in2 {tuple(b.shape)}; outside axes, each size must be equal or 1"
        )
    dtype = np.result_type(*map(_transform_dtype, (a, b))) if along else _common_dtype(a, b)
    convolved = _window(tuple(a.shape[axis] for axis in along), tuple(b.shape[axis] for axis in along), mode)
    # The other axes are broadcast, and "same" crops those to the size of in1 too.
    window = [
        convolved[along.index(axis)]
        if axis in along
        else _centre(max(sizes), sizes[0] if mode == "same" else max(sizes))
        for axis, sizes in pairs
    ]
    return _in_pairs(
        a, b, [axis for axis, sizes in pairs if axis not in along and min(sizes) > 1], window, dtype, client
    )


def oaconvolve(in1: Any, in2: Any, mode: str = "full", axes: Any = None, *, client: Client | None = None) -> Any:
    return fftconvolve(in1, in2, mode, axes, client=client)


def convolve2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0, *, client: Client | None = None
) -> Any:
    a, b = _read_both(in1, in2)
    return _in_two_dimensions(a, b, _window(a.shape, b.shape, mode), mode, boundary, fillvalue, client)


def correlate2d(
    in1: Any, in2: Any, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0, *, client: Client | None = None
) -> Any:
    a, b = _read_both(in1, in2)
    window = _window(a.shape, b.shape, mode)
    if mode == "same":
        # With an even filter, this is one pixel from where `correlate` has it.
        window = [range(taps // 2, taps // 2 + size) for size, taps in zip(a.shape, b.shape, strict=True)]
    result = _in_two_dimensions(a, _reversed_conjugate(b), window, mode, boundary, fillvalue, client)
    # Where SciPy swaps the two, it conjugates in1 in place of in2.
    is_swapped = mode == "valid" and math.prod(b.shape) > math.prod(a.shape)
    return result.conj() if is_swapped and dtype_of(result).kind == "c" else result


def _check_choice(name: str, given: Any, choices: Any) -> None:
    if not (isinstance(given, str) and given in choices):
        raise InvalidArgumentError(f"{name} is {given!r}; use one of {', '.join(choices)}")


def _read_both(in1: Any, in2: Any) -> tuple[Any, Any]:
    a, b = read("in1", in1), read("in2", in2)
    if a.ndim != b.ndim:
        raise InvalidArgumentError(f"in1 has {a.ndim} axes and in2 has {b.ndim}; give both the same number")
    return a, b


def _common_dtype(a: Any, b: Any) -> np.dtype[Any]:
    return np.result_type(dtype_of(a), dtype_of(b))


def _transform_dtype(array: Any) -> np.dtype[Any]:
    dtype = dtype_of(array)
    return np.dtype(np.float64) if dtype.kind in "biu" else np.promote_types(dtype, np.float32)


def _reversed_conjugate(array: Any) -> Any:
    if gpu := on_gpu("in2", array):
        return gpu.from_host(_reversed_conjugate(gpu.to_host()))
    reversed_array = array[(*[slice(None, None, -1)] * array.ndim, ...)]
    return reversed_array.conj() if dtype_of(array).kind == "c" else reversed_array


def _centre(whole: int, size: int) -> range:
    return range(start := (whole - size) // 2, start + size)


def _window(first: Shape, second: Shape, mode: str) -> list[range]:
    """The part of the full convolution that the mode keeps."""
    _check_choice("mode", mode, ("full", "same", "valid"))
    pairs = list(zip(first, second, strict=True))
    if 0 in (*first, *second):
        raise InvalidArgumentError(f"in1 has shape {tuple(first)} and in2 {tuple(second)}; neither may be empty")
    if mode == "valid" and any(m > n for m, n in pairs) and any(m < n for m, n in pairs):
        raise InvalidArgumentError(
            f"in1 has shape {tuple(first)} and in2 {tuple(second)}; "
            "in the mode 'valid', one must be at least as large as the other on every axis"
        )
    return [_centre(m + n - 1, {"full": m + n - 1, "same": m, "valid": abs(m - n) + 1}[mode]) for m, n in pairs]


def _in_two_dimensions(
    a: Any, b: Any, window: list[range], mode: str, boundary: str, fillvalue: Any, client: Client | None
) -> Any:
    _check_choice("boundary", boundary, _BOUNDARIES)
    if a.ndim != 2:
        raise InvalidArgumentError(f"in1 and in2 have {a.ndim} axes; give arrays with 2")
    dtype, fill = _common_dtype(a, b), np.asarray(fillvalue)
    if fill.size != 1 or fill.dtype.kind not in ("biufc" if dtype.kind == "c" else "biuf"):
        raise InvalidArgumentError(f"fillvalue is {fillvalue!r}; use one number that {dtype} can hold")
    if mode == "valid":
        return _part_of_full(a, b, window, dtype, client)
    return _part_of_full(a, b, window, dtype, client, _BOUNDARIES[boundary], fill.astype(dtype).item())


def _in_pairs(
    a: Any, b: Any, paired: list[int], window: list[range], dtype: np.dtype[Any], client: Client | None
) -> Any:
    """Along the `paired` axes, each slice of a has a filter of its own in b."""
    if not paired:
        return _part_of_full(a, b, window, dtype, client)
    (axis, *others), gpu = paired, on_gpu("in1", a)
    if gpu:
        return gpu.from_host(_in_pairs(gpu.to_host(), as_array("in2", b), paired, window, dtype, client))
    window, b = [*window[:axis], range(1), *window[axis + 1 :]], as_array("in2", b)
    slices = ((*[slice(None)] * axis, slice(at, at + 1)) for at in range(a.shape[axis]))
    return np.concatenate([_in_pairs(a[each], b[each], others, window, dtype, client) for each in slices], axis)


def _part_of_full(
    a: Any,
    b: Any,
    window: list[range],
    dtype: np.dtype[Any],
    client: Client | None,
    boundary: Boundary = Boundary.ZEROS,
    fill: complex = 0,
) -> Any:
    if boundary is Boundary.ZEROS and fill == 0 and _rank_as_data(b) > _rank_as_data(a):
        a, b = b, a
    axes = zip(window, a.shape, b.shape, strict=True)
    padding = [(taps - 1 - kept.start, kept.stop - size) for kept, size, taps in axes]
    if min(map(min, padding), default=0) < 0:
        a = a[tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in padding)]
    pairs = tuple((max(before, 0), max(after, 0)) for before, after in padding)
    weights = np.asarray(np.flip(as_array("the filter", b)))
    return run_passes(a, [Pass(weights, pairs, boundary, fill, is_exact=True)], dtype, client)


def _rank_as_data(array: Any) -> tuple[bool, bool, int]:
    """The other operand becomes the filter, which is read into host memory."""
    return is_dask(array), not isinstance(array, np.ndarray), math.prod(array.shape)
