"""Turns the weights, modes and origins of `scipy.ndimage` into passes."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np

from convserve.client.calls.arrays import as_array
from convserve.client.scipy.operands import parse_axes, read
from convserve.client.scipy.passes import Pass
from convserve.core.boundaries import Boundary
from convserve.core.dtypes import Array, Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import parse_int

_BOUNDARIES = {
    "reflect": Boundary.SYMMETRIC,
    "constant": Boundary.ZEROS,
    "nearest": Boundary.REPLICATE,
    "mirror": Boundary.REFLECT,
    "wrap": Boundary.CIRCULAR,
    "grid-mirror": Boundary.SYMMETRIC,
    "grid-constant": Boundary.ZEROS,
    "grid-wrap": Boundary.CIRCULAR,
}


def per_axis(name: str, given: Any, count: int) -> list[Any]:
    if isinstance(given, str) or not np.iterable(given):
        return [given] * count
    if len(values := list(given)) != count:
        raise InvalidArgumentError(f"{name} has {len(values)} values; give one, or one for each of the {count} axes")
    return values


def read_weights(given: Any) -> Array:
    weights = as_array("weights", read("weights", given))
    if not weights.size:
        raise InvalidArgumentError(f"weights has shape {weights.shape}; no axis of a filter may be empty")
    return weights.astype(np.complex128 if weights.dtype.kind == "c" else np.float64)


def whole_filter(ndim: int, weights: Array, axes: Any, mode: Any, cval: Any, origin: Any, convolves: bool) -> Pass:
    """The pass of `convolve` or `correlate`."""
    along = parse_axes("axes", axes, ndim)
    if weights.ndim != len(along):
        raise InvalidArgumentError(
            f"the filter has {weights.ndim} axes, but {len(along)} are to be filtered; "
            "name those that it is for in axes"
        )
    # SciPy leaves out the weights that are this small, or NaN.
    weights = np.where(np.abs(weights) > np.finfo(np.float64).eps, weights, 0)
    # It pairs the origins with the axes as they are listed, but the filter's axes with them in ascending order.
    origins = dict(zip(along, per_axis("origin", origin, len(along)), strict=True))
    along = tuple(sorted(along))
    return _pass(ndim, weights, along, mode, cval, [origins[axis] for axis in along], convolves, skips_zeros=True)


def line_filter(
    ndim: int, weights: Array, axis: int, mode: Any, cval: Any, origin: Any = 0, convolves: bool = False
) -> Pass:
    if weights.ndim != 1:
        raise InvalidArgumentError(f"weights has shape {weights.shape}; give one axis")
    along = parse_axes("axis", parse_int("axis", axis), ndim)
    return _pass(ndim, weights, along, mode, cval, [origin], convolves, skips_zeros=False)


def gaussian(sigma: float, order: int, radius: int) -> Array:
    """The weights that convolve with a sampled Gaussian of sum 1, or with its derivative."""
    scaled = np.arange(-radius, radius + 1) / sigma
    bell = np.exp(-0.5 * scaled**2)
    # The nth derivative of exp(-t**2 / 2) is that function times (-1)**n and the nth Hermite polynomial.
    hermite = np.polynomial.HermiteE.basis(order)(scaled)
    weights: Array = bell / bell.sum() * hermite * (-1 / sigma) ** order
    return weights


def _pass(
    ndim: int,
    weights: Array,
    axes: Shape,
    mode: Any,
    cval: Any,
    origins: Sequence[Any],
    convolves: bool,
    skips_zeros: bool,
) -> Pass:
    if not (isinstance(mode, str) and mode in _BOUNDARIES):
        raise InvalidArgumentError(f"mode is {mode!r}; use one of {', '.join(_BOUNDARIES)}")
    if not isinstance(fill := np.asarray(cval)[()], Number | np.bool_):
        raise InvalidArgumentError(f"cval is {cval!r}; use a number")
    shape, padding = [1] * ndim, [(0, 0)] * ndim
    for axis, taps, origin in zip(axes, weights.shape, origins, strict=True):
        before = taps // 2 + parse_int("origin", origin)
        if not 0 <= before < taps:
            raise InvalidArgumentError(
                f"origin is {origin}; with {taps} weights, use {-(taps // 2)} to {(taps - 1) // 2}"
            )
        shape[axis], padding[axis] = taps, (taps - 1 - before, before) if convolves else (before, taps - 1 - before)
    weights = np.flip(weights) if convolves else weights.conj()
    return Pass(np.reshape(weights, shape), tuple(padding), _BOUNDARIES[mode], fill.item(), skips_zeros)
