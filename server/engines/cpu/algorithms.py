"""The direct algorithms. Each solves one unpadded block, in the working dtype, inside given buffers.

Blocks put the groups first: x is (groups, channels, batch, *x_size), y is
(groups, filters, batch, *y_size) and w is (groups, filters, channels, *w_size). w is dense, and y is a matrix per
group. So is x if the block is pointwise; otherwise it may have any strides.
"""

import math
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from convserve.core.dtypes import Array, DType
from convserve.core.problem import Convolution, Direction
from convserve.server.engines.base import Note
from convserve.server.engines.cpu.arrays import Buffers, assign, working_dtype
from convserve.server.engines.cpu.windows import col2im, col2im_buffers, im2col, under_tap

Scratch = Mapping[str, Array]

# Rough costs, in units of one multiply-add in BLAS. They need only be right within a small factor.
ELEMENT_COST = 20
CALL_COST = 100_000
COST_PER_SECOND = 2e10


class Algorithm(Protocol):
    notes: frozenset[Note]
    # The block sizes to offer, in bytes beyond the smallest block.
    block_bytes: tuple[int, ...]

    def dtype(self, block: Convolution) -> np.dtype[Any]:
        """The working dtype, which is the same for every block of a problem."""

    def buffers(self, block: Convolution) -> Buffers: ...

    def cost(self, block: Convolution) -> float: ...

    def solve(self, block: Convolution, x: Array, w: Array, y: Array, scratch: Scratch) -> None:
        """Overwrites the one of x, w and y that the block's direction produces."""


class _Direct:
    notes: frozenset[Note] = frozenset()

    def dtype(self, block: Convolution) -> np.dtype[Any]:
        # A float32 sum of like-signed terms drifts past the promised error after this many terms.
        is_long = math.prod(block.w_size) > 2**11 or block.reduction_length > 2**16
        drifts = block.dtype is DType.FLOAT32 and block.direction is not Direction.WGRAD and is_long
        return working_dtype(DType.FLOAT64 if drifts else block.dtype)


class Im2col(_Direct):
    """Unrolls the windows of x, then makes one matrix product per group."""

    block_bytes: tuple[int, ...] = (4 * 2**20, 32 * 2**20)

    def buffers(self, block: Convolution) -> Buffers:
        if is_pointwise(block):
            return {}
        dtype = self.dtype(block)
        shape = (block.groups, block.group_channels, *block.w_size, block.batch, *block.y_size)
        buffers = {"columns": (shape, dtype)}
        if block.direction is Direction.DGRAD:
            buffers.update(col2im_buffers(block, dtype))
        return buffers

    def cost(self, block: Convolution) -> float:
        calls = math.prod(block.w_size) if block.direction is Direction.DGRAD else 1
        return _window_elements(block) * (block.group_filters + ELEMENT_COST) + calls * CALL_COST

    def solve(self, block: Convolution, x: Array, w: Array, y: Array, scratch: Scratch) -> None:
        columns = scratch.get("columns", x)
        w_matrix, y_matrix = _matrices(w), _matrices(y)
        column_matrix = columns.reshape(block.groups, w_matrix.shape[2], -1, copy=False)
        if block.direction is Direction.DGRAD:
            _multiply(w_matrix.mT, y_matrix, column_matrix)
            if columns is not x:
                col2im(block, columns, x, scratch)
            return
        if columns is not x:
            im2col(block, x, columns)
        if block.direction is Direction.FORWARD:
            _multiply(w_matrix, column_matrix, y_matrix)
        else:
            _multiply(y_matrix, column_matrix.mT, w_matrix)


class Taps(_Direct):
    """Makes one matrix product per filter tap, so that it needs little memory."""

    block_bytes: tuple[int, ...] = (2 * 2**20,)

    def buffers(self, block: Convolution) -> Buffers:
        dtype, positions = self.dtype(block), (block.batch, *block.y_size)
        buffers = {
            "patch": ((block.groups, block.group_channels, *positions), dtype),
            "weights": ((block.groups, block.group_filters, block.group_channels), dtype),
        }
        if block.direction is Direction.FORWARD:
            buffers["product"] = ((block.groups, block.group_filters, math.prod(positions)), dtype)
        return buffers

    def cost(self, block: Convolution) -> float:
        moved = ELEMENT_COST * (1 + block.filters / block.channels)
        return _window_elements(block) * (block.group_filters + moved) + math.prod(block.w_size) * CALL_COST

    def solve(self, block: Convolution, x: Array, w: Array, y: Array, scratch: Scratch) -> None:
        patch, weights = scratch["patch"], scratch["weights"]
        patch_matrix, y_matrix = _matrices(patch), _matrices(y)
        if block.direction is Direction.FORWARD:
            y.fill(0)
        elif block.direction is Direction.DGRAD:
            x.fill(0)
        for tap in np.ndindex(block.w_size):
            window = under_tap(block, x, tap)
            if block.direction is Direction.FORWARD:
                assign(patch, window)
                np.copyto(weights, w[..., *tap])
                _multiply(weights, patch_matrix, scratch["product"])
                y_matrix += scratch["product"]
            elif block.direction is Direction.DGRAD:
                np.copyto(weights, w[..., *tap])
                _multiply(weights.mT, y_matrix, patch_matrix)
                window += patch
            else:
                assign(patch, window)
                _multiply(y_matrix, patch_matrix.mT, weights)
                w[..., *tap] = weights


def is_pointwise(block: Convolution) -> bool:
    return block.x_size == block.y_size


def _window_elements(block: Convolution) -> int:
    return block.channels * math.prod(block.w_size) * block.batch * math.prod(block.y_size)


def _matrices(array: Array) -> Array:
    return array.reshape(*array.shape[:2], -1, copy=False)


def _multiply(left: Array, right: Array, out: Array) -> None:
    # NumPy's matmul is slow on an outer product.
    multiply = np.multiply if left.shape[-1] == 1 else np.matmul
    multiply(left, right, out=out)
