"""The shape rules of index maps. Each also gives the map as its work."""

import math
from typing import Any

import numpy as np

from convserve.core import index_maps
from convserve.core.dtypes import DType, Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import UNKNOWN, Node, Resolved, shape_text
from convserve.core.shape_rules import (
    ANY,
    FLOATS,
    Inputs,
    axes_of,
    axis_of,
    broadcast,
    common_dtype,
    static_elements,
    unify,
)

# Resizing and all but constant padding take a table on the host with an entry for each position along an axis.
_MAX_TABLE_AXIS = 2**24


def flatten(node: Node, default: DType, inputs: Inputs) -> Resolved:
    x = inputs[0].shape
    size = _product(x[1:])
    if not x or node.features < 0 or (node.features and size not in (UNKNOWN, node.features)):
        raise InvalidArgumentError(f"x is {shape_text(x)}, but each sample must have {node.features} elements")
    return Resolved((x[0], node.features or size), inputs[0].dtype, index_maps.Reshape())


def reshape(node: Node, default: DType, inputs: Inputs) -> Resolved:
    x, target = inputs[0].shape, _integers("its shape", inputs[1])
    kept = [axis for axis, size in enumerate(target[: len(x)]) if size == 0]
    # The kept axes are left out on both sides, so that they may be unknown or empty.
    count = _product([size for axis, size in enumerate(x) if axis not in kept])
    given = [size for axis, size in enumerate(target) if axis not in kept and size != -1]
    wanted, rest = UNKNOWN if None in given else math.prod(given), UNKNOWN
    fits = target.count(-1) <= 1 and all(size is None or size >= 0 for size in given)
    if fits and UNKNOWN not in (count, wanted):
        rest = count // wanted if wanted and -1 in target else 1
        fits = wanted * rest == count and not (-1 in target and wanted == 0)
    if not fits:
        raise InvalidArgumentError(f"x is {shape_text(x)}, which cannot be reshaped to {target!r:.300}")
    sizes = (x[axis] if axis in kept else {None: UNKNOWN, -1: rest}.get(size, size) for axis, size in enumerate(target))
    return Resolved(tuple(sizes), inputs[0].dtype, index_maps.Reshape())


def squeeze(node: Node, default: DType, inputs: Inputs) -> Resolved:
    axes = axes_of(node, x := inputs[0].shape)
    if any(x[axis] not in (1, UNKNOWN) for axis in axes):
        raise InvalidArgumentError(f"x is {shape_text(x)}, but its axes {node.axes} must have size 1")
    shape = tuple(size for axis, size in enumerate(x) if axis not in axes)
    return Resolved(shape, inputs[0].dtype, index_maps.Reshape())


def unsqueeze(node: Node, default: DType, inputs: Inputs) -> Resolved:
    shape = list(inputs[0].shape)
    for axis in sorted(axes_of(node, (*shape, *node.axes))):
        shape.insert(axis, 1)
    return Resolved(tuple(shape), inputs[0].dtype, index_maps.Reshape())


def transpose(node: Node, default: DType, inputs: Inputs) -> Resolved:
    axes = axes_of(node, x := inputs[0].shape)
    if len(axes) != len(x):
        raise InvalidArgumentError(f"its axes are {node.axes}; give all {len(x)} of x, in their new order")
    return Resolved(tuple(x[axis] for axis in axes), inputs[0].dtype, index_maps.Transpose(axes))


def expand(node: Node, default: DType, inputs: Inputs) -> Resolved:
    target = _integers("its shape", inputs[1])
    if any(size is not None and size < 0 for size in target):
        raise InvalidArgumentError(f"its shape is {target!r:.300}; no size may be negative")
    shape = broadcast([inputs[0].shape, tuple(UNKNOWN if size is None else size for size in target)])
    return Resolved(shape, inputs[0].dtype, index_maps.Expand())


def slicing(node: Node, default: DType, inputs: Inputs) -> Resolved:
    axes = axes_of(node, x := inputs[0].shape)
    bounds = (_integers(f"its {name}", inputs[at], len(axes)) for at, name in enumerate(("starts", "ends", "steps"), 1))
    kept, shape = [range(size) for size in x], list(x)
    for axis, start, end, step in zip(axes, *bounds, strict=True):
        if step == 0:
            raise InvalidArgumentError("a step is 0")
        # ONNX keeps the first element where a reversed slice starts ahead of it.
        kept[axis] = kept[axis][start and max(start, -x[axis]) : end : step]
        shape[axis] = UNKNOWN if x[axis] == UNKNOWN or None in (start, end, step) else len(kept[axis])
    return Resolved(tuple(shape), inputs[0].dtype, index_maps.Slice(tuple(kept)))


def gather(node: Node, default: DType, inputs: Inputs) -> Resolved:
    x, given = inputs
    axis = axis_of(node, x.shape)
    if given.value is None or not given.dtype.is_integer:
        raise InvalidArgumentError("its positions must be integers that are constant, or computed from shapes alone")
    size, positions = x.shape[axis], given.value if given.unknown is None else np.where(given.unknown, 0, given.value)
    if size != UNKNOWN and (outside := positions[(positions < -size) | (positions >= size)]).size:
        raise InvalidArgumentError(f"a position is {outside[0]}, but axis {axis} of x has size {size}")
    work = index_maps.Gather(axis, np.where(positions < 0, positions + size, positions))
    return Resolved((*x.shape[:axis], *given.shape, *x.shape[axis + 1 :]), x.dtype, work)


def concat(node: Node, default: DType, inputs: Inputs) -> Resolved:
    shapes = [each.shape for each in inputs]
    axis = axis_of(node, shapes[0])
    common: Shape | None = (UNKNOWN,) * len(shapes[0])
    for shape in shapes:
        common = common and unify(common, tuple(UNKNOWN if at == axis else size for at, size in enumerate(shape)))
    if common is None:
        listed = ", ".join(dict.fromkeys(map(shape_text, shapes)))
        raise InvalidArgumentError(f"its inputs are {listed}; they may differ only along axis {axis}")
    sizes = [shape[axis] for shape in shapes]
    shape = (*common[:axis], UNKNOWN if UNKNOWN in sizes else sum(sizes), *common[axis + 1 :])
    return Resolved(shape, common_dtype(inputs, ANY), index_maps.Concat(axis))


def pad(node: Node, default: DType, inputs: Inputs) -> Resolved:
    axes = axes_of(node, x := inputs[0].shape)
    _require_choice("mode", node.mode, index_maps.PADDING_MODES)
    if len(node.numbers) != (node.mode == "constant"):
        raise InvalidArgumentError("it takes one value with the mode constant, and none with any other")
    given, shape, amounts = _integers("its padding", inputs[1], 2 * len(axes)), list(x), [(0, 0)] * len(x)
    for axis, before, after in zip(axes, given, given[len(axes) :], strict=False):
        if x[axis] == UNKNOWN or None in (before, after):
            shape[axis] = UNKNOWN
            continue
        shape[axis], amounts[axis] = x[axis] + before + after, (before, after)
        left = x[axis] + min(before, 0) + min(after, 0)
        if shape[axis] < 0 or (left <= 0 < shape[axis] and node.mode != "constant"):
            raise InvalidArgumentError(
                f"a padding of {(before, after)} leaves nothing of axis {axis} of {shape_text(x)}"
            )
    _require_short_axes(x, shape, () if node.mode == "constant" else axes)
    return Resolved(tuple(shape), inputs[0].dtype, index_maps.Pad(tuple(amounts)))


def resize(node: Node, default: DType, inputs: Inputs) -> Resolved:
    axes = axes_of(node, x := inputs[0].shape)
    _require_choice("mode", node.mode, index_maps.RESIZE_MODES)
    _require_choice("coordinates", node.coordinates, index_maps.COORDINATES)
    if len(node.numbers) != (node.mode == "cubic") or not all(map(math.isfinite, node.numbers)):
        raise InvalidArgumentError("it takes one finite coefficient with the mode cubic, and none with any other")
    dtype = common_dtype(inputs[:1], ANY if node.mode in index_maps.NEAREST_MODES else FLOATS)
    by_size, shape = inputs[1].dtype.is_integer, list(x)
    name = "its sizes" if by_size else "its scales"
    scales: list[float | None] = [None] * len(x)
    for axis, given in zip(axes, static_elements(name, inputs[1], len(axes)), strict=True):
        if given is None or (x[axis] == UNKNOWN and not by_size):
            shape[axis] = UNKNOWN
        elif not 0 <= given < 2**62 or (x[axis] == 0 and by_size and given):
            raise InvalidArgumentError(f"one of {name} is {given}, for an axis of {x[axis]}")
        elif by_size:
            shape[axis] = given
        else:
            # In the scale's own type, as in ONNX Runtime: 10 times the float32 nearest to 0.7 must be 7.
            shape[axis], scales[axis] = int(inputs[1].dtype.working.numpy.type(given) * x[axis]), given
    _require_short_axes(x, shape, axes)
    return Resolved(tuple(shape), dtype, index_maps.Resize(tuple(scales)))


def _require_short_axes(x: Shape, result: list[int], axes: Shape) -> None:
    if (longest := max((max(x[axis], result[axis]) for axis in axes), default=0)) > _MAX_TABLE_AXIS:
        raise InvalidArgumentError(f"it works on an axis of {longest} elements; at most {_MAX_TABLE_AXIS} are allowed")


def _integers(name: str, given: Resolved, count: int | None = None) -> list[Any]:
    if not given.dtype.is_integer:
        raise InvalidArgumentError(f"{name} is {given.dtype}; it must be of integers")
    return static_elements(name, given, count)


def _product(sizes: Shape | list[int]) -> int:
    return UNKNOWN if UNKNOWN in sizes else math.prod(sizes)


def _require_choice(name: str, given: str, choices: tuple[str, ...]) -> None:
    if given not in choices:
        raise InvalidArgumentError(f"{name} is {given!r:.100}; use one of {', '.join(choices)}")
