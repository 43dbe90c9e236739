"""SigPy's convolution and its two adjoints, with SigPy's signatures and meaning, for arrays on the CPU or a GPU."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from convserve.client.api import Client, output_shape
from convserve.client.calls.arrays import as_array
from convserve.client.gpu.array import GpuArray, on_gpu
from convserve.client.local_server import default_client
from convserve.core.dtypes import Array, Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import Precision, parse_choice, parse_ints

__all__ = ["convolve", "convolve_data_adjoint", "convolve_filter_adjoint", "install"]


def convolve(
    data: Any,
    filt: Any,
    mode: str = "full",
    strides: Sequence[int] | None = None,
    multi_channel: bool = False,
    *,
    client: Client | None = None,
    precision: str | None = None,
) -> Any:
    """True convolution over the last axes of `data`; any axes before them are a batch.

    With `multi_channel`, `data` has an axis of input channels before the spatial ones, and `filt` starts with
    the output and input channels.
    """
    pair = _OperandPair(data, filt, precision)
    shapes = _Shapes.of(pair.first.shape, pair.second.shape, mode, strides, multi_channel)
    x, w = pair.first.reshape(shapes.x), pair.second.reshape(shapes.w)
    y = pair.compute(partial((client or default_client(pair.on_gpu)).forward, **shapes.keywords), x, w)
    return pair.finish(y, shapes.output)


def convolve_data_adjoint(
    output: Any,
    filt: Any,
    data_shape: Sequence[int],
    mode: str = "full",
    strides: Sequence[int] | None = None,
    multi_channel: bool = False,
    *,
    client: Client | None = None,
    precision: str | None = None,
) -> Any:
    """The adjoint of `convolve` in its data. The filter is conjugated."""
    pair, shape = _OperandPair(output, filt, precision), parse_ints("data_shape", data_shape)
    shapes = _Shapes.of(shape, pair.second.shape, mode, strides, multi_channel)
    dy, w = shapes.as_y(pair.first), pair.second.reshape(shapes.w)
    dx = pair.compute(
        partial((client or default_client(pair.on_gpu)).dgrad, x_shape=shapes.x, **shapes.keywords), dy, w
    )
    return pair.finish(dx, shape)


def convolve_filter_adjoint(
    output: Any,
    data: Any,
    filt_shape: Sequence[int],
    mode: str = "full",
    strides: Sequence[int] | None = None,
    multi_channel: bool = False,
    *,
    client: Client | None = None,
    precision: str | None = None,
) -> Any:
    """The adjoint of `convolve` in its filter. The data is conjugated, and the batch is summed over."""
    pair, shape = _OperandPair(output, data, precision), parse_ints("filt_shape", filt_shape)
    shapes = _Shapes.of(pair.second.shape, shape, mode, strides, multi_channel)
    dy, x = shapes.as_y(pair.first), pair.second.reshape(shapes.x)
    dw = pair.compute(
        partial((client or default_client(pair.on_gpu)).wgrad, w_shape=shapes.w, **shapes.keywords), dy, x
    )
    return pair.finish(dw, shape)


def install(*, client: Client | None = None, precision: str | None = None) -> None:
    """Puts these three functions in place of SigPy's own, so that its operators and apps convolve here."""
    import sigpy

    if not isinstance(client, Client | None):
        raise InvalidArgumentError(f"client is {type(client).__name__}; give a Client, or None")
    if precision is not None:
        parse_choice("precision", precision, Precision)
    for function in (convolve, convolve_data_adjoint, convolve_filter_adjoint):
        for module in (sigpy, sigpy.conv):
            setattr(module, function.__name__, partial(function, client=client, precision=precision))


@dataclass(frozen=True)
class _Shapes:
    """x, w and y as the server takes them, and the output as SigPy shapes it."""

    x: Shape
    w: Shape
    y: Shape
    output: Shape
    keywords: dict[str, Any]

    @staticmethod
    def of(data: Shape, filt: Shape, mode: str, strides: Sequence[int] | None, multi_channel: bool) -> "_Shapes":
        data, filt = tuple(data), tuple(filt)
        rank = len(filt) - (2 if multi_channel else 0)
        if not 1 <= rank <= 3:
            channels = ", after its output and input channels" if multi_channel else ""
            raise InvalidArgumentError(f"filt has shape {filt}; it must have 1 to 3 spatial axes{channels}")
        batch_axes = len(data) - rank - bool(multi_channel)
        if batch_axes < 0:
            raise InvalidArgumentError(f"data has shape {data}, too few axes for filt of shape {filt}")
        if mode not in ("full", "valid"):
            raise InvalidArgumentError(f"mode is {mode!r}; use 'full' or 'valid'")
        if strides is not None and len(parse_ints("strides", strides)) != rank:
            raise InvalidArgumentError(f"strides is {strides}; give {rank}, one per spatial axis")
        if mode == "valid" and any(n > m for n, m in zip(filt[-rank:], data[-rank:], strict=True)):
            raise InvalidArgumentError(
                f"filt of shape {filt} is larger than data of shape {data}, so mode 'valid' has no result; "
                "swap the two, or use 'full'"
            )
        batch = data[:batch_axes]
        x = (math.prod(batch), data[batch_axes] if multi_channel else 1, *data[-rank:])
        w = filt if multi_channel else (1, 1, *filt)
        keywords: dict[str, Any] = {"padding": mode, "stride": strides, "flip": True}
        y = output_shape(x, w, **keywords)
        return _Shapes(x, w, y, (*batch, *y[1 if multi_channel else 2 :]), keywords)

    def as_y(self, output: Array) -> Array:
        """Reshapes SigPy's output to y. Axes of size 1 may be missing or extra, as SigPy allows."""
        if [size for size in output.shape if size != 1] != [size for size in self.output if size != 1]:
            raise InvalidArgumentError(f"output has shape {output.shape}, but this convolution gives {self.output}")
        return output.reshape(self.y)


class _OperandPair:
    """Two arrays in one dtype, and how their result is to be computed and returned."""

    def __init__(self, first: Any, second: Any, precision: str | None) -> None:
        first, second = (on_gpu("an operand", each) or np.asanyarray(each) for each in (first, second))
        self._like = next((each for each in (first, second) if isinstance(each, GpuArray)), None)
        self.on_gpu = self._like and self._like.source
        common = np.result_type(first.dtype, second.dtype)
        # As in SigPy, the result has the first operand's dtype, unless the second is of a wider kind.
        self._dtype = (first.dtype if first.dtype.kind == common.kind else common).newbyteorder("=")
        self._precision = None if precision is None else parse_choice("precision", precision, Precision)
        if first.dtype.kind in "biu" and second.dtype.kind in "biu":
            common, self._precision = np.dtype(np.float64), Precision.DIRECT
            self._dtype = self._dtype if self._dtype.kind in "iu" else np.dtype(np.int64)
        self._is_plain = bool(self._precision) or (_is_finite(first) and _is_finite(second))
        # Integers, NaNs and infinities are rare, and need NumPy.
        if self._like and (self._dtype.kind in "iu" or not self._is_plain):
            first, second = as_array("an operand", first), as_array("an operand", second)
        self.first, self.second = _astype(first, common), _astype(second, common)
        if self._dtype.kind in "iu":
            sizes = np.abs(self.first), np.abs(self.second)
            if min(a.max(initial=0) * b.sum() for a, b in (sizes, sizes[::-1])) >= 2**53:
                raise InvalidArgumentError(
                    "these integers can sum past 2**53, which float64 does not hold exactly; "
                    "convert them to floating point to accept rounding"
                )

    def compute(self, call: Callable[..., Array], first: Array, second: Array) -> Array:
        """With no precision given, NaNs and infinities end up exactly where sums of products put them."""
        if self._is_plain:
            return call(first, second, precision=self._precision)
        finite = np.isfinite(first), np.isfinite(second)
        result = call(np.where(finite[0], first, 0), np.where(finite[1], second, 0))

        # Counting the products that are not finite is a convolution too, so a large filter keeps FFT's speed.
        def count(left: Array, right: Array) -> Any:
            dtype = np.result_type(first, np.float32)
            return call(left.astype(dtype), right.astype(dtype)).real if left.any() and right.any() else 0

        products = count(~finite[0], np.ones(second.shape)) + count(finite[0], ~finite[1])
        if result.dtype.kind == "c":
            result[products > 0.5] = complex(np.nan, np.nan)
            return result
        signs = np.nan_to_num(np.sign(first)), np.nan_to_num(np.sign(second))
        sign_sum = count(signs[0] * ~finite[0], signs[1]) + count(signs[0] * finite[0], signs[1] * ~finite[1])
        # A sum is infinite only if all those products are infinities of one sign.
        nonfinite = np.where(products - np.abs(sign_sum) < 0.5, np.copysign(np.inf, sign_sum), np.nan)
        return np.where(products > 0.5, nonfinite, result)

    def finish(self, result: Any, shape: Shape) -> Any:
        # Going through int64 makes an overflow wrap, as it does in NumPy's own integer arithmetic.
        exact = result.astype(np.int64) if self._dtype.kind in "iu" else result
        result = _astype(on_gpu("the result", exact) or exact, self._dtype).reshape(shape)
        return self._like.from_host(result) if self._like and isinstance(result, np.ndarray) else result


def _is_finite(array: Array | GpuArray) -> bool:
    return array.library.is_finite(array.source) if isinstance(array, GpuArray) else bool(np.isfinite(array).all())


def _astype(array: Array | GpuArray, dtype: np.dtype[Any]) -> Any:
    return array.library.astype(array.source, dtype) if isinstance(array, GpuArray) else array.astype(dtype, copy=False)
