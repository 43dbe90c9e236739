"""Strided views of buffers whose addresses are known only when a plan runs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from convserve.core.dtypes import DType, Shape, TensorSpec
from convserve.core.problem import StorageOrder


@dataclass(frozen=True, slots=True)
class View:
    """Strides and the offset are in bytes. `slot` says which of a plan's buffers the offset counts from."""

    dtype: DType
    shape: Shape
    strides: Shape
    slot: int = 0
    offset: int = 0

    @staticmethod
    def dense(spec: TensorSpec, slot: int = 0, offset: int = 0) -> "View":
        strides, step = [], spec.dtype.itemsize
        for size in reversed(spec.shape):
            strides.append(step)
            step *= size
        return View(spec.dtype, spec.shape, tuple(reversed(strides)), slot, offset)

    def recast(self, spec: TensorSpec) -> "View":
        """Reinterprets the memory at this view's start as another dense tensor."""
        return View.dense(spec, self.slot, self.offset)

    def __getitem__(self, window: Sequence[slice]) -> "View":
        """Slices the leading axes as NumPy does."""
        shape, strides, offset = list(self.shape), list(self.strides), self.offset
        for axis, part in enumerate(window):
            kept = range(shape[axis])[part]
            offset += kept.start * strides[axis]
            shape[axis] = len(kept)
            strides[axis] *= kept.step
        return View(self.dtype, tuple(shape), tuple(strides), self.slot, offset)

    def select(self, axis: int, index: int) -> "View":
        axis %= len(self.shape)
        return self._with_axis(axis, (), (), self.offset + index * self.strides[axis])

    def split(self, axis: int, outer: int) -> "View":
        """Makes two axes of one; the first has `outer` elements."""
        axis %= len(self.shape)
        inner, stride = self.shape[axis] // outer, self.strides[axis]
        return self._with_axis(axis, (outer, inner), (inner * stride, stride), self.offset)

    def repeat(self, axis: int, count: int) -> "View":
        """Inserts an axis along which the elements repeat."""
        return replace(
            self,
            shape=(*self.shape[:axis], count, *self.shape[axis:]),
            strides=(*self.strides[:axis], 0, *self.strides[axis:]),
        )

    def move(self, axis: int, position: int) -> "View":
        order = list(range(len(self.shape)))
        order.insert(position % len(order), order.pop(axis))
        return self._permuted(order)

    def as_real(self) -> "View":
        """A complex view gains a last axis for its two parts."""
        if not self.dtype.is_complex:
            return self
        real = self.dtype.real
        return View(real, (*self.shape, 2), (*self.strides, real.itemsize), self.slot, self.offset)

    def lies_like(self, other: "View") -> bool:
        """Whether both views have every element at the same offset."""
        axes = zip(self.shape, self.strides, other.strides, strict=True)
        return (self.dtype, self.shape, self.offset) == (other.dtype, other.shape, other.offset) and all(
            size == 1 or mine == theirs for size, mine, theirs in axes
        )

    def _permuted(self, order: Iterable[int]) -> "View":
        axes = [(self.shape[axis], self.strides[axis]) for axis in order]
        return replace(self, shape=tuple(size for size, _ in axes), strides=tuple(step for _, step in axes))

    def _with_axis(self, axis: int, sizes: Shape, strides: Shape, offset: int) -> "View":
        return replace(
            self,
            shape=self.shape[:axis] + sizes + self.shape[axis + 1 :],
            strides=self.strides[:axis] + strides + self.strides[axis + 1 :],
            offset=offset,
        )


def channels_first(view: View, storage: StorageOrder) -> View:
    """The same elements, with the channels on the second axis. Vectors of channels stay last."""
    return view.move(-1, 1) if storage is StorageOrder.CHANNELS_LAST else view
