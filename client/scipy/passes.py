"""`run_passes`, which computes every one of SciPy's functions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from convserve.client.api import Client
from convserve.client.calls.remote_tensor import RemoteTensor, free_later
from convserve.client.gpu.array import on_gpu
from convserve.client.local_server import default_client
from convserve.client.scipy import nonfinite
from convserve.client.scipy.arrangement import MAX_FILTERED_AXES, Arrangement
from convserve.client.scipy.operands import dtype_of, is_dask
from convserve.core.axis_rules import Padding
from convserve.core.boundaries import Boundary
from convserve.core.conversion import truncated
from convserve.core.dtypes import CAMERA_DTYPES, Array, Shape
from convserve.core.errors import InvalidArgumentError

# Up to here an FFT gains little, and a plain sum keeps zeros and NaNs exact with no look at the data.
_MAX_DIRECT_TAPS = 128
# On larger sums, an FFT's rounding could pass TRUNCATION_SLACK.
_MAX_INTEGER_BY_FFT = 2**29
_MAX_EXACT_INTEGER = 2**53
# A pass on so little data is quicker than `free`, so its operand is freed in the background.
_MAX_BYTES_FREED_LATER = 128 * 2**20


@dataclass(frozen=True, eq=False)
class Pass:
    """A cross-correlation. The weights and the padding have all the data's axes."""

    weights: Array
    padding: Padding
    boundary: Boundary = Boundary.ZEROS
    # What stands in for zeros.
    fill: complex = 0
    # Whether a weight of zero hides a NaN or an infinity.
    skips_zeros: bool = False
    # Whether integers must come out exactly, or not at all.
    is_exact: bool = False

    @property
    def axes(self) -> set[int]:
        return {axis for axis, taps in enumerate(self.weights.shape) if taps > 1 or any(self.padding[axis])}

    @property
    def has_fill(self) -> bool:
        return self.boundary is Boundary.ZEROS and self.fill != 0

    def shape_from(self, shape: Shape) -> Shape:
        axes = zip(shape, self.padding, self.weights.shape, strict=True)
        return tuple(size + sum(pair) - taps + 1 for size, pair, taps in axes)

    def unpadded(self) -> "Pass":
        return replace(self, padding=((0, 0),) * self.weights.ndim, fill=0)


def run_passes(x: Any, passes: Sequence[Pass], dtype: np.dtype[Any], client: Client | None) -> Any:
    """Each pass has axes of its own. As in SciPy, each one's result is converted to `dtype` before the next."""
    if not (client is None or isinstance(client, Client)):
        raise InvalidArgumentError(f"client is {type(client).__name__}; give a Client")
    if not x.ndim:
        passes = [replace(each, weights=each.weights.reshape(1), padding=((0, 0),)) for each in passes]
        return run_passes(x.reshape(1), passes, dtype, client).reshape(())
    if not passes or 0 in x.shape:
        library = (gpu := on_gpu("the input", x)) and gpu.library
        return library.astype(library.dense_copy(x), dtype) if library else x.astype(dtype)
    work, axes = working_dtype(dtype_of(x), dtype), set[int]().union(*(each.axes for each in passes))
    server_gives_dtype = dtype == work or dtype.name in CAMERA_DTYPES
    has_fill = any(each.has_fill for each in passes)
    if len(passes) > 1 and (has_fill or len(axes) > MAX_FILTERED_AXES or not server_gives_dtype):
        return _one_at_a_time(x, passes, dtype, client)
    arrangement = Arrangement(x.ndim, axes)
    if is_dask(x):
        return _in_tiles(x, passes, dtype, client)
    client, gpu = client or default_client(x), on_gpu("the input", x)
    if has_fill and not gpu:
        return run_passes(filled(x, passes[0], work), [passes[0].unpadded()], dtype, client)
    has_nonfinite = any(_depends_on_algorithm(each) for each in passes) and not _is_finite(x)
    has_nonfinite |= not all(np.isfinite(each.weights).all() for each in passes)
    if gpu and (has_fill or has_nonfinite or not server_gives_dtype):
        return gpu.from_host(run_passes(gpu.to_host(), passes, dtype, client))
    if has_nonfinite and len(passes) > 1:
        return _one_at_a_time(x, passes, dtype, client)
    if has_nonfinite:

        def correlate(data: Array, weights: Array, to: np.dtype[Any]) -> Any:
            return run_passes(data, [replace(passes[0], weights=weights)], to, client)

        return _converted(nonfinite.correlate(x, passes[0].weights, passes[0].skips_zeros, work, correlate), dtype)
    result = _on_server(x, passes, arrangement, work, dtype, client)
    return result if server_gives_dtype else _converted(result, dtype)


def working_dtype(data: np.dtype[Any], result: np.dtype[Any]) -> np.dtype[Any]:
    """SciPy always sums in double precision. Single is enough where neither the data nor the result has more."""
    is_single = result.kind not in "biu" and all(np.can_cast(each, np.complex64) for each in (data, result))
    if result.kind == "c":
        return np.dtype(np.complex64 if is_single else np.complex128)
    return np.dtype(np.float32 if is_single else np.float64)


def as_sent(x: Any, work: np.dtype[Any]) -> Any:
    """Camera data is widened on the device."""
    if dtype_of(x).name in CAMERA_DTYPES and work.kind == "f":
        return x
    gpu = on_gpu("the input", x)
    return gpu.library.astype(x, work) if gpu else x.astype(work, copy=False)


def filled(x: Array, one: Pass, work: np.dtype[Any]) -> Array:
    """Pads the last axes with the pass's fill."""
    padding = ((0, 0),) * (x.ndim - len(one.padding)) + one.padding
    return np.pad(x.astype(work, copy=False), padding, constant_values=np.array(one.fill, work))


def precision_for(one: Pass, dtype: np.dtype[Any], x: Any) -> str:
    if dtype.kind in "biu" and (one.is_exact or one.weights.size > _MAX_DIRECT_TAPS):
        is_camera_data = dtype_of(x).name in CAMERA_DTYPES
        largest = 2 ** (8 * dtype_of(x).itemsize) if is_camera_data else max(float(x.max()), -float(x.min()))
        largest *= float(np.abs(one.weights.astype(np.float64)).sum())
        if one.is_exact and largest >= _MAX_EXACT_INTEGER:
            raise InvalidArgumentError(
                f"a sum of these integers may reach {largest:.1e}, and is exact only below 2**53; "
                "for rounded sums, convert them to float64"
            )
        if largest > _MAX_INTEGER_BY_FFT:
            return "direct"
    return "direct" if one.weights.size <= _MAX_DIRECT_TAPS else "full"


def _on_server(
    x: Any, passes: Sequence[Pass], arrangement: Arrangement, work: np.dtype[Any], dtype: np.dtype[Any], client: Client
) -> Any:
    """Between the passes, the data stays on the device."""
    shape, sent = tuple(x.shape), as_sent(x, work)
    tensor, is_on_host = arrangement.tensor(sent), isinstance(x, np.ndarray)
    for one in passes:
        operand, shape = tensor, one.shape_from(shape)
        try:
            tensor = client.forward(
                operand,
                arrangement.tensor(one.weights.astype(work)),
                padding=arrangement.padding(one.padding),
                padding_mode=one.boundary.value,
                out_dtype=dtype.name if dtype.name in CAMERA_DTYPES else None,
                precision=precision_for(one, dtype, sent),
                keep=is_on_host and one is not passes[-1],
            )
        finally:
            if isinstance(operand, RemoteTensor):
                free = free_later if operand.nbytes <= _MAX_BYTES_FREED_LATER else RemoteTensor.free
                free(operand)
    return arrangement.array(tensor, shape)


def _one_at_a_time(x: Any, passes: Sequence[Pass], dtype: np.dtype[Any], client: Client | None) -> Any:
    for one in passes:
        x = run_passes(x, [one], dtype, client)
    return x


def _in_tiles(x: Any, passes: Sequence[Pass], dtype: np.dtype[Any], client: Client | None) -> Any:
    from convserve.client.dask import boundaries, tiles

    chunks, spans = x.chunks, [1] * x.ndim
    for one in passes:
        x = x.astype(working_dtype(dtype_of(x), dtype)) if one.has_fill else x
        for axis in one.axes:
            x = boundaries.padded(x, axis, one.padding[axis], one.boundary, one.fill)
            spans[axis] = one.weights.shape[axis]
    function = partial(_on_tile, [one.unpadded() for one in passes], dtype)
    return tiles.map_windows(function, client, x, spans, chunks, dtype)


def _on_tile(passes: Sequence[Pass], dtype: np.dtype[Any], tile: Array, client: Client | None) -> Any:
    return run_passes(tile, passes, dtype, client)


def _depends_on_algorithm(one: Pass) -> bool:
    """Whether a NaN or an infinity could reach other results than in SciPy."""
    return one.weights.size > _MAX_DIRECT_TAPS or (one.skips_zeros and not one.weights.all())


def _is_finite(x: Any) -> bool:
    if dtype_of(x).kind in "biu":
        return True
    gpu = on_gpu("the input", x)
    return gpu.library.is_finite(x) if gpu else bool(np.isfinite(x).all())


def _converted(values: Array, dtype: np.dtype[Any]) -> Array:
    if dtype.kind not in "biu":
        return values.astype(dtype, copy=False)
    whole = truncated(values).astype(dtype)
    if dtype == np.uint64:
        is_huge = (values >= 2.0**63) & (values < 2.0**64)
        whole[is_huge] = values[is_huge]
    return whole
