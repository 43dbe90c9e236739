"""Validation: turns a call's shapes and settings into a problem. The SDK and the server both run it."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import cast

from convserve.core.axis_rules import Padding, is_same, padding_of, per_axis, steps_of, transposed_size
from convserve.core.conversion import Conversion
from convserve.core.dtype_rules import common_dtype, computed_result_dtype
from convserve.core.dtypes import DType, Shape, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import ConvSettings, Layout
from convserve.core.pooling import PoolAxis
from convserve.core.problem import RELU, Convolution, Direction, Problem, Role, Softmax, StorageOrder

MAX_ELEMENTS = 2**58
MAX_AXES = 32
# One more product of -128 by -128 would overflow int32.
MAX_INT8_REDUCTION = 2**17 - 1

_AXES_HINT = (
    ". A plain image or volume lacks its batch and channel axes: pass x[None, None] and w[None, None], or "
    "x[:, None] for a stack of planes. convserve.client.scipy.ndimage and the operation `filter` take them as they are"
)

_cached = lru_cache(maxsize=1024)


@dataclass(frozen=True)
class Operation:
    """A problem, and its result as the caller sees it, which may lack the batch axis."""

    problem: Problem
    result: TensorSpec
    # What leads from the caller's tensors to the problem's, and back.
    conversion: Conversion | None = None

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return (self.conversion or self.problem).inputs


@_cached
def forward(x: TensorSpec, w: TensorSpec, bias: TensorSpec | None, settings: ConvSettings) -> Operation:
    dtype = common_dtype(x=x.dtype, w=w.dtype)
    problem = _as_asked(Direction.FORWARD, dtype, x.shape, w.shape, settings, bias is not None)
    _check_bias(bias, problem)
    return _operation(problem, settings, (x.dtype, w.dtype), _y_shape(problem, x.shape))


@_cached
def dgrad(dy: TensorSpec, w: TensorSpec, bias: TensorSpec | None, x_shape: Shape, settings: ConvSettings) -> Operation:
    dtype = common_dtype(dy=dy.dtype, w=w.dtype)
    problem = _as_asked(Direction.DGRAD, dtype, x_shape, w.shape, settings, bias is not None)
    _check_dy(dy, problem, x_shape)
    _check_bias(bias, problem)
    return _operation(problem, settings, (dy.dtype, w.dtype), x_shape)


@_cached
def wgrad(dy: TensorSpec, x: TensorSpec, w_shape: Shape, settings: ConvSettings) -> Operation:
    problem = _as_asked(Direction.WGRAD, common_dtype(dy=dy.dtype, x=x.dtype), x.shape, w_shape, settings, bias=False)
    _check_dy(dy, problem, x.shape)
    return _operation(problem, settings, (dy.dtype, x.dtype), w_shape)


@_cached
def backward(dy: TensorSpec, x: TensorSpec, w: TensorSpec, settings: ConvSettings) -> tuple[Operation, ...]:
    """The operations for dx, dw and db. db is the wgrad of a one-tap filter over a single channel of ones."""
    dw = wgrad(dy, x, w.shape, settings)
    dx = dgrad(dy, w, None, x.shape, settings)
    problem = cast(Convolution, dw.problem)
    ones = (1,) * problem.rank
    summed = replace(
        problem,
        channels=1,
        groups=1,
        x_size=problem.y_size,
        w_size=ones,
        stride=ones,
        dilation=ones,
        padding=((0, 0),) * problem.rank,
        filter_storage=problem.data_storage,
        flip=False,
    )
    return dx, dw, _operation(summed, settings, (dy.dtype, problem.dtype), (problem.filters,))


@_cached
def conv_transpose(
    x: TensorSpec, w: TensorSpec, bias: TensorSpec | None, output_padding: Shape, settings: ConvSettings
) -> Operation:
    dtype = common_dtype(x=x.dtype, w=w.dtype)
    computed_result_dtype(Direction.DGRAD, dtype, settings)
    storage, (batch, in_channels, in_size), _, (filters, group_channels, w_size) = _unpack(x.shape, w.shape, settings)
    if in_channels != filters:
        raise InvalidArgumentError(
            f"x has {in_channels} channels, but w of shape {w.shape} takes {filters}: "
            "the first axis of a transposed convolution's filter is its input channels"
        )
    size, padding = transposed_size(in_size, w_size, output_padding, settings)
    full_shape = storage.shape(batch, group_channels * _groups(settings), size)
    shape = full_shape[len(full_shape) - len(x.shape) :]
    problem = _as_asked(Direction.DGRAD, dtype, shape, w.shape, settings, bias is not None, padding)
    problem = replace(problem, plain_transpose=dtype.is_complex)
    _check_bias(bias, problem)
    return _operation(problem, settings, (x.dtype, w.dtype), shape)


def describe(
    direction: Direction, dtype: DType, x_shape: Shape, w_shape: Shape, settings: ConvSettings, bias: bool
) -> Convolution:
    """The problem that is tuned for the forward convolution's shapes and settings."""
    problem = _as_asked(direction, dtype, x_shape, w_shape, settings, bias)
    return cast(Convolution, _operation(problem, settings, (dtype, dtype), ()).problem)


def softmax(x: TensorSpec, axis: int, log: bool) -> Operation:
    if not x.dtype.is_real_float:
        raise InvalidArgumentError(f"x is {x.dtype}; softmax takes float16, bfloat16, float32 or float64")
    if not -len(x.shape) <= axis < len(x.shape):
        raise InvalidArgumentError(f"axis is {axis}, but x of shape {x.shape} has {len(x.shape)} axes")
    axis %= len(x.shape)
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    return Operation(Softmax(x.dtype, outer, x.shape[axis], inner, log), x)


def pool_axes(x_size: Shape, window: Shape, settings: ConvSettings, ceil_mode: bool) -> tuple[PoolAxis, ...]:
    window = per_axis("window", window, len(x_size), 1)
    axes = []
    given = zip(x_size, window, *steps_of(settings, len(x_size)), padding_of(settings, x_size, window), strict=True)
    for size, taps, stride, dilation, (before, after) in given:
        span = dilation * (taps - 1) + 1
        if max(before, after) >= span:
            raise InvalidArgumentError(f"padding is {(before, after)}; it must be less than the window's span, {span}")
        room = size + before + after - span
        # "same" padding has rounded up already.
        if ceil_mode and not is_same(settings):
            room += stride - 1
        count = room // stride + 1
        # The last window may not start beyond the end of x.
        if (count - 1) * stride >= size + before:
            count -= 1
        if count < 1:
            raise InvalidArgumentError(f"the window spans {span}, but an axis of x has only {size} and its padding")
        axes.append(PoolAxis(size, count, taps, stride, dilation, before, after))
    return tuple(axes)


def check_shape(name: str, shape: Shape) -> None:
    if len(shape) > MAX_AXES:
        raise InvalidArgumentError(f"{name} has {len(shape)} axes; at most {MAX_AXES} are allowed")
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"{name} has shape {shape}; no size may be negative")
    if math.prod(max(size, 1) for size in shape) > MAX_ELEMENTS:
        raise InvalidArgumentError(f"{name} has shape {shape}, which no memory can hold")


_Extents = tuple[int, int, Shape]


def _operation(asked: Convolution, settings: ConvSettings, dtypes: tuple[DType, DType], shape: Shape) -> Operation:
    result = TensorSpec(settings.out_dtype or asked.out_dtype, shape)
    if conversion := Conversion.of(asked, settings.padding_mode, dtypes, result.dtype):
        check_shape("x with its padding", conversion.inner.spec(Role.X).shape)
        return Operation(conversion.inner, result, conversion)
    return Operation(asked, result)


def _as_asked(
    direction: Direction,
    dtype: DType,
    x_shape: Shape,
    w_shape: Shape,
    settings: ConvSettings,
    bias: bool,
    padding: Padding | None = None,
) -> Convolution:
    """The problem that the forward convolution's shapes and settings amount to. `padding` overrides theirs."""
    out_dtype = computed_result_dtype(direction, dtype, settings)
    if direction is Direction.WGRAD and (bias or settings.activation):
        raise InvalidArgumentError("bias and activation belong to forward, dgrad and conv_transpose")
    data_storage, (batch, channels, x_size), filter_storage, (filters, group_channels, w_size) = _unpack(
        x_shape, w_shape, settings
    )
    groups = _groups(settings)
    if channels != group_channels * groups:
        may_be_bare = len(x_shape) <= 3 or group_channels * groups == 1
        raise InvalidArgumentError(
            f"x of shape {x_shape} has {channels} channels, but w of shape {w_shape} with groups={groups} "
            f"takes {group_channels * groups} (layout is {settings.layout})" + (_AXES_HINT if may_be_bare else "")
        )
    if filters % groups:
        raise InvalidArgumentError(f"groups is {groups}; it must divide the {filters} filters of w")
    if data_storage.vector and filters % data_storage.vector:
        raise InvalidArgumentError(
            f"w has {filters} filters; a result in nchw_vect_c needs a multiple of {data_storage.vector}"
        )
    stride, dilation = steps_of(settings, len(w_size))
    problem = Convolution(
        direction=direction,
        dtype=dtype,
        out_dtype=out_dtype,
        batch=batch,
        channels=channels,
        filters=filters,
        groups=groups,
        x_size=x_size,
        w_size=w_size,
        stride=stride,
        padding=padding or padding_of(settings, x_size, w_size),
        dilation=dilation,
        data_storage=data_storage,
        filter_storage=filter_storage,
        flip=settings.flip,
        bias=bias,
        activation=RELU if settings.activation else None,
    )
    _check_sizes(problem)
    return _without_unused_steps(_with_even_padding(problem))


def _check_sizes(problem: Convolution) -> None:
    if min(problem.y_size) < 1:
        raise InvalidArgumentError(
            f"w spans {problem.span} with its dilation, but x is only {problem.padded_size} with its "
            "padding; the filter must fit inside the padded input"
        )
    check_shape("y", problem.spec(Role.Y).shape)
    if problem.dtype is DType.INT8 and problem.reduction_length > MAX_INT8_REDUCTION:
        raise InvalidArgumentError(
            f"w sums {problem.reduction_length} int8 products per result, which can overflow int32; "
            f"at most {MAX_INT8_REDUCTION} are allowed"
        )


def _with_even_padding(problem: Convolution) -> Convolution:
    """Makes the padding even where the stride skips the difference, since that spares some engines a copy."""
    even = replace(problem, padding=tuple((before, before) for before, _ in problem.padding))
    return even if even.y_size == problem.y_size else problem


def _without_unused_steps(problem: Convolution) -> Convolution:
    """Shrinks strides and dilations that are never taken, so that no library meets a needlessly huge one."""
    rooms = (size - span + 1 for size, span in zip(problem.padded_size, problem.span, strict=True))
    return replace(
        problem,
        stride=tuple(map(min, problem.stride, rooms)),
        dilation=tuple(map(min, problem.dilation, problem.span)),
    )


def _unpack(
    x_shape: Shape, w_shape: Shape, settings: ConvSettings
) -> tuple[StorageOrder, _Extents, StorageOrder, _Extents]:
    check_shape("x", x_shape)
    check_shape("w", w_shape)
    filter_layout = settings.filter_layout or settings.layout
    other_axes = 3 if filter_layout is Layout.NCHW_VECT_C else 2
    rank = len(w_shape) - other_axes
    if not 1 <= rank <= 3:
        raise InvalidArgumentError(
            f"w has shape {w_shape}; a filter has {other_axes + 1} to {other_axes + 3} axes: "
            f"filters, channels, and 1 to 3 spatial ones{_AXES_HINT if rank < 1 else ''}"
        )
    x_axes = rank + (3 if settings.layout is Layout.NCHW_VECT_C else 2)
    if len(x_shape) not in (x_axes, x_axes - 1):
        raise InvalidArgumentError(
            f"x has shape {x_shape}; with w of shape {w_shape} it needs {x_axes} axes, or {x_axes - 1} with no batch"
            + (_AXES_HINT if len(x_shape) < x_axes else "")
        )
    batched = x_shape if len(x_shape) == x_axes else (1, *x_shape)
    if 0 in batched[1:]:
        raise InvalidArgumentError(f"x has shape {x_shape}; only its batch axis may be empty")
    if 0 in w_shape:
        raise InvalidArgumentError(f"w has shape {w_shape}; no axis of a filter may be empty")
    data_storage = _storage("x", x_shape, settings.layout)
    filter_storage = _storage("w", w_shape, filter_layout)
    return data_storage, data_storage.unpack(batched), filter_storage, filter_storage.unpack(w_shape)


def _storage(name: str, shape: Shape, layout: Layout) -> StorageOrder:
    if layout is not Layout.NCHW_VECT_C:
        return StorageOrder(layout.value)
    if shape[-1] not in (4, 32):
        raise InvalidArgumentError(f"{name} has shape {shape}; in nchw_vect_c its last axis must be 4 or 32")
    return StorageOrder.VECTORS_OF_4 if shape[-1] == 4 else StorageOrder.VECTORS_OF_32


def _groups(settings: ConvSettings) -> int:
    if settings.groups < 1:
        raise InvalidArgumentError(f"groups is {settings.groups}; use 1 or more")
    return settings.groups


def _y_shape(problem: Convolution, x_shape: Shape) -> Shape:
    """The shape of y, with a batch axis only if x has one."""
    return problem.spec(Role.Y).shape[-len(x_shape) :]


def _check_dy(dy: TensorSpec, problem: Convolution, x_shape: Shape) -> None:
    expected = _y_shape(problem, x_shape)
    if dy.shape != expected:
        raise InvalidArgumentError(
            f"dy has shape {dy.shape}, but x of shape {x_shape} and w of shape "
            f"{problem.spec(Role.W).shape} give {expected} with this stride, padding and dilation"
        )


def _check_bias(bias: TensorSpec | None, problem: Convolution) -> None:
    expected = problem.spec(Role.BIAS)
    if bias is not None and bias != expected:
        raise InvalidArgumentError(
            f"bias is {bias.dtype} of shape {bias.shape}; it must be {expected.dtype} of shape "
            f"{expected.shape}: one value per channel of the result, in the result's dtype"
        )
