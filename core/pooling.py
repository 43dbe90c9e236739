"""Pooling: the largest or the mean of each window."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.problem import StorageOrder


class PoolAxis(NamedTuple):
    x_size: int
    y_size: int
    taps: int
    stride: int = 1
    dilation: int = 1
    before: int = 0
    # The last window may reach past this padding.
    after: int = 0


@dataclass(frozen=True)
class Pooling:
    """A maximum ignores the padding. A mean counts it as zeros if `counts_padding`, and else leaves it out."""

    dtype: DType
    batch: int
    channels: int
    axes: tuple[PoolAxis, ...]
    takes_max: bool
    counts_padding: bool = False
    storage: StorageOrder = StorageOrder.CHANNELS_FIRST

    @property
    def outer_and_inner(self) -> tuple[int, int]:
        """The sizes ahead of the spatial axes in memory, and after them."""
        if self.storage is StorageOrder.CHANNELS_LAST:
            return self.batch, self.channels
        return self.batch * self.channels, 1

    @cached_property
    def inputs(self) -> tuple[TensorSpec, ...]:
        size = tuple(axis.x_size for axis in self.axes)
        return (TensorSpec(self.dtype, self.storage.shape(self.batch, self.channels, size)),)

    @cached_property
    def output(self) -> TensorSpec:
        size = tuple(axis.y_size for axis in self.axes)
        return TensorSpec(self.dtype, self.storage.shape(self.batch, self.channels, size))

    @property
    def max_taps(self) -> int:
        """The most elements of x that one window covers."""
        return math.prod(min(axis.taps, axis.x_size) for axis in self.axes)

    @property
    def operations(self) -> int:
        return self.output.size * self.max_taps
