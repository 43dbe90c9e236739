"""`Graph`'s index maps. Sizes and positions may be numbers, or tensors that are computed from `shape`."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from convserve.client.calls.arrays import as_array
from convserve.client.common.keywords import Ints
from convserve.client.programs.elementwise import ElementwiseMethods, parse_number
from convserve.client.programs.nodes import GraphTensor, parse_sizes
from convserve.core.dtypes import DType, Shape
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Operator, shape_text
from convserve.core.options import parse_bool, parse_int, parse_ints
from convserve.core.static_values import MAX_STATIC_ELEMENTS

_END = 2**63 - 1
# PyTorch's modes: the node's mode, and its coordinates.
_RESIZINGS = {
    "nearest": ("floor", "asymmetric"),
    "nearest-exact": ("round_prefer_ceil", "half_pixel"),
    "linear": ("linear", "half_pixel"),
    "cubic": ("cubic", "half_pixel"),
}


class MovementMethods(ElementwiseMethods):
    def shape(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        """The sizes of x in each call, as int64."""
        return self._add(Operator.SHAPE, [x], name)

    def arange(self, start: Any, stop: Any, step: Any = 1, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.RANGE, self._like(start, stop, step), name)

    def concat(self, tensors: list[GraphTensor], axis: int = 1, *, name: str | None = None) -> GraphTensor:
        if not isinstance(tensors, list | tuple):
            raise InvalidArgumentError(f"tensors is {type(tensors).__name__}; give a list of the graph's tensors")
        return self._add(Operator.CONCAT, tensors, name, axis=parse_int("axis", axis))

    def flatten(self, x: GraphTensor, *, features: int | None = None, name: str | None = None) -> GraphTensor:
        """With `features`, a call is refused unless each sample has that many elements."""
        return self._add(Operator.FLATTEN, [x], name, features=parse_int("features", features or 0))

    def reshape(self, x: GraphTensor, shape: Any, *, name: str | None = None) -> GraphTensor:
        """A 0 keeps that axis's size, and one -1 takes the rest."""
        return self._add(Operator.RESHAPE, [x, self._sizes("shape", shape)], name)

    def squeeze(self, x: GraphTensor, axes: Ints, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.SQUEEZE, [x], name, axes=parse_sizes("axes", axes))

    def unsqueeze(self, x: GraphTensor, axes: Ints, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.UNSQUEEZE, [x], name, axes=parse_sizes("axes", axes))

    def transpose(self, x: GraphTensor, axes: Sequence[int], *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.TRANSPOSE, [x], name, axes=parse_sizes("axes", axes))

    def expand(self, x: GraphTensor, shape: Any, *, name: str | None = None) -> GraphTensor:
        """Broadcasts x against the shape, so a 1 keeps that axis's size."""
        return self._add(Operator.EXPAND, [x, self._sizes("shape", shape)], name)

    def slice(
        self, x: GraphTensor, axes: Ints, start: Any = None, stop: Any = None, step: Any = 1, *, name: str | None = None
    ) -> GraphTensor:
        """As x[start:stop:step] on each of the axes. Each bound is one value for all of them, or one for each."""
        along = parse_sizes("axes", axes)
        is_reversed = not isinstance(step, GraphTensor) and np.array(parse_ints("step", step)) < 0
        start = np.where(is_reversed, -1, 0) if start is None else start
        stop = np.where(is_reversed, -_END, _END) if stop is None else stop
        bounds = (self._sizes(*each, len(along)) for each in (("start", start), ("stop", stop), ("step", step)))
        return self._add(Operator.SLICE, [x, *bounds], name, axes=along)

    def split(self, x: GraphTensor, parts: Any, axis: int = 1) -> list[GraphTensor]:
        """`parts` is a list of sizes, or a count of equal parts, of which the last may be smaller."""
        size = self.gather(self.shape(x), [axis], 0)
        if isinstance(parts, int | np.integer):
            if not 1 <= parts <= MAX_STATIC_ELEMENTS:
                raise InvalidArgumentError(f"parts is {parts}; use 1 to {MAX_STATIC_ELEMENTS}")
            each = self.divide(self.add(size, parts - 1), parts, truncate=True)
            ends = [self.multiply(each, number) for number in range(parts + 1)]
        else:
            sizes, ends = self._sizes("parts", parts), [self._static([0])]
            for number in range(sizes.shape[0]):
                ends.append(self.add(ends[-1], self.gather(sizes, [number], 0)))
            # This changes nothing, but fails unless the sizes add up to the axis.
            is_split = np.arange(len(x.shape)) == axis % len(x.shape)
            x = self.reshape(x, self._folded(self.multiply(ends[-1], is_split)))
        bounds = list(map(self._folded, ends))
        return [self.slice(x, axis, start, stop) for start, stop in itertools.pairwise(bounds)]

    def gather(self, x: GraphTensor, positions: Any, axis: int = 1, *, name: str | None = None) -> GraphTensor:
        """As `numpy.take`."""
        return self._add(Operator.GATHER, [x, self._static(positions)], name, axis=parse_int("axis", axis))

    def pad(
        self, x: GraphTensor, padding: Any, mode: str = "constant", value: float = 0, *, name: str | None = None
    ) -> GraphTensor:
        """`padding` is one amount for all spatial axes, or a (before, after) pair for each of the last axes."""
        rank = len(self._shape_of(x))
        pairs, mode = as_array("padding", padding), str(mode)
        pairs = pairs if pairs.ndim else np.full((max(rank - 2, 0), 2), pairs)
        if pairs.ndim != 2 or pairs.shape[1] != 2 or not 1 <= len(pairs) <= rank:
            raise InvalidArgumentError(f"padding is {padding!r}; give a (before, after) pair for each of the last axes")
        numbers = (parse_number("value", value),) if mode == "constant" else ()
        fields = {"axes": tuple(range(-len(pairs), 0)), "mode": mode, "numbers": numbers}
        return self._add(Operator.PAD, [x, self._static(pairs.T.ravel())], name, **fields)

    def resize(
        self,
        x: GraphTensor,
        size: Any = None,
        scale: Any = None,
        mode: str = "nearest",
        *,
        align_corners: bool = False,
        antialias: bool = False,
        name: str | None = None,
    ) -> GraphTensor:
        """As `torch.nn.functional.interpolate`, on the spatial axes. The modes linear and cubic take any number."""
        axes = tuple(range(2, len(self._shape_of(x))))
        if (size is None) == (scale is None) or not axes:
            raise InvalidArgumentError("resize needs either size or scale, and an x with spatial axes")
        if str(mode) not in _RESIZINGS:
            raise InvalidArgumentError(f"mode is {mode!r}; use one of {', '.join(_RESIZINGS)}")
        node_mode, coordinates = _RESIZINGS[mode]
        is_smooth, is_aligned = parse_bool("antialias", antialias), parse_bool("align_corners", align_corners)
        if (is_smooth or is_aligned) and node_mode != mode:
            raise InvalidArgumentError("align_corners and antialias are for the modes linear and cubic")
        if scale is None:
            target = self._sizes("size", size, len(axes))
        else:
            target = self._static([scale] * len(axes) if isinstance(scale, int | float) else scale, DType.FLOAT64)
        return self._add(
            Operator.RESIZE,
            [x, target],
            name,
            axes=axes,
            mode=node_mode,
            coordinates="align_corners" if is_aligned else coordinates,
            antialias=is_smooth,
            exclude_outside=is_smooth,
            numbers=(-0.5 if is_smooth else -0.75,) if mode == "cubic" else (),
        )

    def depth_to_space(self, x: GraphTensor, block: int, mode: str = "CRD") -> GraphTensor:
        """On every spatial axis. CRD is PyTorch's pixel shuffle; with DCR, the blocks are the outer part of C."""
        count, block = self._spatial_axes(x, mode), parse_int("block", block)
        blocks = [block] * count
        x = self._split_axis(x, 1, [-1, *blocks] if mode == "CRD" else [*blocks, -1])
        channels, first = (1, 2) if mode == "CRD" else (1 + count, 1)
        x = self.transpose(x, [0, channels, *(at for axis in range(count) for at in (2 + count + axis, first + axis))])
        for axis in range(2, 2 + count):
            x = self._merge_axes(x, axis, 2)
        return x

    def space_to_depth(self, x: GraphTensor, block: int, mode: str = "CRD") -> GraphTensor:
        """The inverse of `depth_to_space`."""
        count, block = self._spatial_axes(x, mode), parse_int("block", block)
        for axis in range(count):
            x = self._split_axis(x, 2 + 2 * axis, [-1, block])
        pixels, blocks = range(2, 2 + 2 * count, 2), range(3, 3 + 2 * count, 2)
        x = self.transpose(x, [0, 1, *blocks, *pixels] if mode == "CRD" else [0, *blocks, 1, *pixels])
        return self._merge_axes(x, 1, 1 + count)

    def _split_axis(self, x: GraphTensor, axis: int, sizes: Sequence[int]) -> GraphTensor:
        """The new axes are first inserted, so that the 0s of the reshape keep all others, whatever their sizes."""
        if min(sizes) < -1 or 0 in sizes:
            raise InvalidArgumentError(f"an axis of {shape_text(x.shape)} cannot be split into {sizes}")
        spread = self.unsqueeze(x, range(axis + 1, axis + len(sizes)))
        return self.reshape(spread, [*[0] * axis, *sizes, *[0] * (len(x.shape) - axis - 1)])

    def _merge_axes(self, x: GraphTensor, axis: int, count: int) -> GraphTensor:
        merged = self.reshape(x, [*[0] * axis, -1, *[1] * (count - 1), *[0] * (len(x.shape) - axis - count)])
        return self.squeeze(merged, range(axis + 1, axis + count))

    def _folded(self, x: GraphTensor) -> GraphTensor:
        """A static tensor as a constant, if it is the same in every call."""
        _, dtype, _, value, unknown = self._resolved[x.name]
        return x if value is None or np.any(unknown) else self._static(value, dtype)

    def _sizes(self, name: str, given: Any, count: int | None = None) -> GraphTensor:
        if isinstance(given, GraphTensor):
            return given
        sizes: Shape = parse_sizes(name, given)
        return self._static(sizes * count if count is not None and len(sizes) == 1 else sizes)

    def _spatial_axes(self, x: GraphTensor, mode: str = "CRD") -> int:
        if str(mode) not in ("CRD", "DCR"):
            raise InvalidArgumentError(f"mode is {mode!r}; use CRD or DCR")
        if len(self._shape_of(x)) < 3:
            raise InvalidArgumentError(f"x is {shape_text(x.shape)}, which has no spatial axis")
        return len(x.shape) - 2
