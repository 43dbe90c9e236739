"""Test data for a problem, and sampled results computed from the definition in float64.

An operand repeats a short random pattern, so that it is cheap to make at any size and needs no copy on the
host. The periods are odd primes: an index that is wrong, or wraps at a power of two, finds another value.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from convserve.core.dtypes import Array, DType, Shape
from convserve.core.options import Precision
from convserve.core.problem import (
    ActivationFunction,
    Convolution,
    Direction,
    Gate,
    Problem,
    Role,
    Softmax,
    StorageOrder,
)

_PERIODS = (32749, 32719, 32717, 32713)
_MAX_SAMPLES, _MIN_SAMPLES = 192, 2
_TERMS_FOR_ALL_SAMPLES = 2**24
_TERMS_AT_ONCE = 2**18

# The relative error that results are promised to stay within, and what a correct algorithm has on a short sum.
_PROMISED = {DType.FLOAT64: 1e-12, DType.FLOAT32: 1e-4, DType.FLOAT16: 2e-3, DType.BFLOAT16: 1e-2}
_TYPICAL = {DType.FLOAT64: 1e-13, DType.FLOAT32: 2e-5, DType.FLOAT16: 8e-4, DType.BFLOAT16: 5e-3}
_PROMISED_FAST_FLOAT32 = 2e-3
# Leaves room for the samples to understate the error.
_MARGIN = 0.75

_GATES: dict[Gate, Callable[[float], float]] = {
    Gate.SILU: lambda x: (1 + math.tanh(x / 2)) / 2,
    Gate.GELU: lambda x: (1 + math.erf(x / math.sqrt(2))) / 2,
    Gate.GELU_TANH: lambda x: (1 + math.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2,
    Gate.HARD_SWISH: lambda x: min(max(x + 3, 0), 6) / 6,
}

# The offsets of a sum's factors in the two operands, along one of its axes.
_Terms = tuple[range | Array, range | Array]


@dataclass(frozen=True)
class Sample:
    index: int
    value: complex
    # The size that errors are measured against: a value may be small only because its terms cancel.
    scale: float


def tolerance(problem: Problem, precision: Precision) -> float:
    dtype = problem.output.dtype.real
    if dtype.is_integer:
        return 0.0
    if precision is Precision.FAST:
        return _MARGIN * (_PROMISED_FAST_FLOAT32 if dtype is DType.FLOAT32 else _PROMISED[dtype])
    length = problem.length if isinstance(problem, Softmax) else problem.reduction_length
    rounding = float(np.finfo(dtype.accumulator.numpy).eps) * math.sqrt(length)
    return min(_TYPICAL[dtype] + rounding, _MARGIN * _PROMISED[dtype])


class Reference:
    def __init__(self, problem: Problem, separable: bool = False) -> None:
        self._problem = problem
        # Seeded, so that a check has the same result on every run.
        self._random = np.random.default_rng(0)
        self.patterns = [
            self._pattern(spec.dtype, min(spec.size, period), position)
            for position, (spec, period) in enumerate(zip(problem.inputs, _PERIODS, strict=False))
        ]
        if separable and isinstance(problem, Convolution):
            self.patterns[1] = self._separable_filter(problem)
        wide = np.complex128 if problem.dtype.is_complex else np.float64
        # Two periods, so that the sum of two offsets within one needs no division.
        self._values = [np.tile(pattern.astype(wide), 2) for pattern in self.patterns]

    def samples(self) -> Iterator[Sample]:
        problem = self._problem
        if isinstance(problem, Softmax):
            for outer, position, inner in self._points(problem.output.shape, problem.length):
                yield self._softmax_sample(problem, outer, position, inner)
        else:
            outer, channels, spatial = problem.extents(problem.output_role)
            for point in self._points((outer, channels, *spatial), problem.reduction_length):
                yield self._convolution_sample(problem, point)

    def _pattern(self, dtype: DType, count: int, position: int) -> Array:
        random, problem = self._random, self._problem
        if dtype is DType.INT8:
            # Mostly large and of one sign, so that sums grow past what float32 holds exactly.
            spread = np.where(random.random(count) < 1 / 64, 256, 4)
            return (random.integers(spread) - 128).astype(np.int8)
        if dtype is DType.INT32:
            return random.integers(-1000, 1000, count, np.int32)
        values: Array = random.standard_normal(count)
        if dtype.is_complex:
            values = values + 1j * random.standard_normal(count)
        if isinstance(problem, Softmax):
            # An unshifted exponential of these overflows float32.
            values = 2 * values + 100
        else:
            # All but the filter are scaled, so that some results reach an activation's upper bound and some do not.
            if position != 1 and problem.activation and problem.activation.high:
                values *= problem.activation.high
            values *= problem.reduction_length**-0.25 if position < 2 else 1
        return values.astype(dtype.numpy)

    def _separable_filter(self, problem: Convolution) -> Array:
        """For one channel in a group. The factors have so few bits that every dtype holds their products exactly."""
        shapes = (problem.filters, math.prod(problem.w_size[:-1]), 1), (problem.filters, 1, problem.w_size[-1])
        rows, columns = (self._random.choice([-1, 1], shape) * self._random.integers(1, 16, shape) for shape in shapes)
        scale = 2.0 ** round(math.log2(problem.reduction_length**-0.25 / 80))
        values: Array = (rows * columns * scale).ravel().astype(problem.dtype.numpy)
        return values

    def _points(self, extents: Shape, terms_each: int) -> Iterator[Shape]:
        """The last element, the first, and random ones that favour the borders."""
        count = min(max(_TERMS_FOR_ALL_SAMPLES // terms_each, _MIN_SAMPLES), _MAX_SAMPLES)
        if math.prod(extents) <= count:
            return np.ndindex(extents)
        last = np.array(extents) - 1
        points = self._random.integers(extents, size=(count, len(extents)))
        sides = self._random.integers(6, size=points.shape)
        points = np.where(sides == 0, 0, np.where(sides == 1, last, points))
        points[:2] = last, 0 * last
        return map(tuple, points.tolist())

    def _softmax_sample(self, problem: Softmax, outer: int, position: int, inner: int) -> Sample:
        values, period = self._values[0], len(self.patterns[0])
        first = outer * problem.length * problem.inner + inner
        # The row repeats with the pattern, so one period of it, counted often enough, is all of it.
        steps = np.arange(min(problem.length, period))
        row = values[(first + steps * problem.inner) % period]
        repeats = (problem.length - steps - 1) // period + 1
        value = row[position % period] - row.max() - math.log(repeats @ np.exp(row - row.max()))
        index = first + position * problem.inner
        if problem.log:
            return Sample(index, value, max(-value, 1))
        smallest = float(np.finfo(np.float16).smallest_normal) if problem.dtype is DType.FLOAT16 else 0.0
        return Sample(index, math.exp(value), max(math.exp(value), 1 / problem.length, smallest))

    def _convolution_sample(self, problem: Convolution, point: Shape) -> Sample:
        value, energy = self._sum(problem, _terms(problem, point))
        index = element_index(problem, problem.output_role, point)
        for position, role in enumerate(problem.input_roles[2:], 2):
            addend = self._values[position][(point[1] if role is Role.BIAS else index) % len(self.patterns[position])]
            value, energy = value + addend, energy + abs(addend) ** 2
        scale = max(math.sqrt(energy), abs(value))
        return Sample(index, _activated(problem.activation, value.real) if problem.activation else value, scale)

    def _sum(self, problem: Convolution, axes: list[_Terms]) -> tuple[complex, float]:
        """The sum of the products, and of their squares."""
        axes = sorted(axes, key=lambda terms: len(terms[0]))
        if not len(axes[0][0]):
            return 0, 0
        if math.prod(len(first) for first, _ in axes) > _TERMS_AT_ONCE:
            # Halving a short axis keeps the long one whole, which is the fast way to gather.
            at = next(index for index, (first, _) in enumerate(axes) if len(first) > 1)
            (first, second), others = axes[at], axes[:at] + axes[at + 1 :]
            half = len(first) // 2
            low = self._sum(problem, [(first[:half], second[:half]), *others])
            high = self._sum(problem, [(first[half:], second[half:]), *others])
            return low[0] + high[0], low[1] + high[1]
        first, second = (self._gather(operand, [terms[operand] for terms in axes]) for operand in (0, 1))
        adjoint = problem.direction is not Direction.FORWARD and not problem.plain_transpose
        products = first * (second.conj() if adjoint else second)
        return products.sum(), float(np.square(np.abs(products)).sum())

    def _gather(self, operand: int, axes: Sequence[range | Array]) -> Array:
        period = len(self.patterns[operand])
        offsets = np.zeros(1, np.int64)
        for axis in axes:
            steps = np.arange(axis.start, axis.stop, axis.step) if isinstance(axis, range) else axis
            offsets = ((offsets % period)[:, None] + steps % period).ravel()
        return self._values[operand].take(offsets)


def _activated(activation: ActivationFunction, value: float) -> float:
    if activation.gate:
        return value * _GATES[activation.gate](value)
    if activation.sigmoid:
        return _GATES[Gate.SILU](value)
    value = value * activation.slope if value < 0 else value
    value = value if activation.low is None else max(value, activation.low)
    return value if activation.high is None else min(value, activation.high)


def nan_test_point(problem: Convolution, margin: int = 0) -> tuple[int, int, int]:
    """An input's position, the index of a central element in it, and how many results depend on that.

    The input is x where there is one: a NaN in any other may or may not be multiplied by the padding. A `margin`
    also counts the results within that many pixels of those.
    """
    role = Role.Y if problem.direction is Direction.DGRAD else Role.X
    outer, channels, spatial = problem.extents(role)
    point = (outer // 2, channels // 2, *(size // 2 for size in spatial))
    count = problem.group_channels if role is Role.Y else problem.group_filters
    for axis, position in enumerate(point[2:]):
        rows = len((_taps_at_y if role is Role.Y else _taps_at_x)(problem, axis, position)[0])
        if margin:
            rows = min(problem.span[axis] + 2 * margin, problem.extents(problem.output_role)[2][axis])
        count *= rows
    return problem.input_roles.index(role), element_index(problem, role, point), count


def element_index(problem: Convolution, role: Role, point: Shape) -> int:
    return sum(int(_offsets(problem, role, axis, np.array(position))) for axis, position in enumerate(point))


def _offsets(problem: Convolution, role: Role, axis: int, positions: Any) -> Any:
    """The element offsets of positions along the outer axis (0), the channels (1) or a spatial axis."""
    storage = problem.storage(role)
    _, channels, spatial = problem.extents(role)
    if axis == 1 and storage.vector:
        vectors, within = np.divmod(positions, storage.vector)
        return vectors * math.prod(spatial) * storage.vector + within
    innermost = channels if storage is StorageOrder.CHANNELS_LAST else storage.vector or 1
    if axis == 0:
        stride = channels * math.prod(spatial)
    elif axis == 1:
        stride = 1 if storage is StorageOrder.CHANNELS_LAST else math.prod(spatial)
    else:
        stride = math.prod(spatial[axis - 1 :]) * innermost
    if isinstance(positions, range):
        return range(positions.start * stride, positions.stop * stride, positions.step * stride)
    return positions * stride


def _terms(problem: Convolution, point: Shape) -> list[_Terms]:
    """The products that one result sums, axis by axis."""
    outer, channel, *spatial = point
    per_group = problem.group_channels, problem.group_filters

    def one(position: int) -> range:
        return range(position, position + 1)

    def group(index: int, size: int) -> range:
        return range(index * size, (index + 1) * size)

    # Each axis of the sum: for each operand, its axis and the positions along that.
    axes: list[tuple[int, Any, int, Any]]
    along: Callable[[Convolution, int, int], _Terms]
    if problem.direction is Direction.FORWARD:
        x_channels = group(channel // per_group[1], per_group[0])
        axes = [(0, one(outer), 0, one(channel)), (1, x_channels, 1, range(per_group[0]))]
        along = _taps_at_y
    elif problem.direction is Direction.DGRAD:
        filters = group(channel // per_group[0], per_group[1])
        axes = [(0, one(outer), 1, one(channel % per_group[0])), (1, filters, 0, filters)]
        along = _taps_at_x
    else:
        x_channel = outer // per_group[1] * per_group[0] + channel
        axes = [(0, range(problem.batch), 0, range(problem.batch)), (1, one(outer), 1, one(x_channel))]
        along = _rows_at_tap
    for axis, position in enumerate(spatial):
        first, second = along(problem, axis, position)
        axes.append((axis + 2, first, axis + 2, second))
    roles = problem.input_roles
    return [(_offsets(problem, roles[0], *axis[:2]), _offsets(problem, roles[1], *axis[2:])) for axis in axes]


def _reaches(problem: Convolution, axis: int) -> Array:
    """For each tap, the position of x that it meets at the first position of y."""
    taps = np.arange(problem.w_size[axis])
    return (taps[::-1] if problem.flip else taps) * problem.dilation[axis] - problem.padding[axis][0]


def _taps_at_y(problem: Convolution, axis: int, y: int) -> _Terms:
    """The positions of x, and the taps, that meet at one position of y."""
    x = y * problem.stride[axis] + _reaches(problem, axis)
    (taps,) = np.nonzero((x >= 0) & (x < problem.x_size[axis]))
    return x[taps], taps


def _taps_at_x(problem: Convolution, axis: int, x: int) -> _Terms:
    """The positions of y, and the taps, that meet at one position of x."""
    y, skipped = np.divmod(x - _reaches(problem, axis), problem.stride[axis])
    (taps,) = np.nonzero((skipped == 0) & (y >= 0) & (y < problem.y_size[axis]))
    return y[taps], taps


def _rows_at_tap(problem: Convolution, axis: int, tap: int) -> _Terms:
    """The positions of y and of x that meet at one tap."""
    reach, stride = int(_reaches(problem, axis)[tap]), problem.stride[axis]
    start = max(-(reach // stride), 0)
    stop = max(min((problem.x_size[axis] - 1 - reach) // stride + 1, problem.y_size[axis]), start)
    return range(start, stop), range(start * stride + reach, stop * stride + reach, stride)
