"""Runs an algorithm block by block, which bounds its memory and hides layouts, dtypes and padding from it.

A block's operands are staged in the workspace only where the algorithm cannot use them in place.
"""

from collections.abc import Sequence
from functools import cache, partial

import numpy as np

from convserve.core.dtypes import Array, Shape
from convserve.core.problem import Convolution, Direction, Role, StorageOrder
from convserve.server.engines.cpu.algorithms import CALL_COST, ELEMENT_COST, Algorithm, is_pointwise
from convserve.server.engines.cpu.arrays import (
    Buffers,
    activate,
    allocate_arrays,
    assign,
    dense_array,
    is_matrix,
    total_bytes,
)
from convserve.server.engines.cpu.threads import run_all
from convserve.server.engines.tiles import Tile, count_tiles, largest_tile, tiles

# Up to this many blocks of wgrad can be summed without drifting. More are summed in float64.
_MAX_BLOCKS_IN_WORKING_DTYPE = 32
_MAX_KEPT_TILES = 8
_BLOCK_COST = 20 * CALL_COST


def workspace_bytes(algorithm: Algorithm, block: Convolution) -> int:
    return total_bytes(_filter_buffers(algorithm, block)) + total_bytes(_block_buffers(algorithm, block))


def cost(problem: Convolution, algorithm: Algorithm, tile: Shape) -> float:
    """The algorithm's own cost, and that of staging each block and of going over the filter for each."""
    block = largest_tile(problem, tile)
    moved = block.spec(Role.W).size
    if block.batch > 1 and block.data_storage is StorageOrder.CHANNELS_FIRST:
        moved += block.spec(Role.X).size + block.spec(Role.Y).size
    elif any(map(any, problem.padding)):
        moved += block.spec(Role.X).size
    return count_tiles(problem, tile) * (algorithm.cost(block) + moved * ELEMENT_COST + _BLOCK_COST)


class BlockedPlan:
    """Solves the blocks on threads. Each has a fixed share of them and of the workspace, so results are repeatable."""

    def __init__(self, problem: Convolution, algorithm: Algorithm, tile: Shape, threads: int = 1) -> None:
        self._problem = problem
        self._algorithm = algorithm
        self._tile = tile
        self._threads = min(threads, count_tiles(problem, tile))
        self._filter_buffers = _filter_buffers(algorithm, problem)
        self._thread_bytes = workspace_bytes(algorithm, largest_tile(problem, tile))
        self.workspace_bytes = self._threads * self._thread_bytes
        # Working these out would take much of a small problem's run. A problem with many tiles is not small.
        self._tiles = list(tiles(problem, tile)) if count_tiles(problem, tile) <= _MAX_KEPT_TILES else None
        self._block_buffers = cache(partial(_block_buffers, algorithm))
        self._filter_bytes = total_bytes(self._filter_buffers)
        self._dtype = algorithm.dtype(problem)

    @np.errstate(all="ignore")
    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        problem = self._problem
        # NumPy's own buffers lie outside the workspace, so the threads divide their size. `errstate` restores it.
        np.setbufsize(max(np.getbufsize() // self._threads // 16, 8) * 16)
        addresses = zip((*problem.input_roles, problem.output_role), (*inputs, output), strict=True)
        given = {role: in_block_order(problem, role, address) for role, address in addresses}
        w = given[Role.W]
        if w.dtype != self._dtype or not w.flags.c_contiguous:
            w = allocate_arrays(workspace, self._filter_buffers)["w"]
            if problem.direction is not Direction.WGRAD:
                assign(w, given[Role.W])
        if problem.direction is Direction.DGRAD:
            self._zero_outside_tiles(given[Role.X])
        blocks = self._tiles or list(tiles(problem, self._tile))
        threads = self._threads
        shares = [(blocks[n::threads], workspace + n * self._thread_bytes) for n in range(threads)]
        if problem.direction is not Direction.WGRAD:
            run_all([partial(self._solve_all, given, w, *share) for share in shares])
            return
        # Only one thread can sum in the result itself.
        targets = [w, *(allocate_arrays(address, self._filter_buffers)["w"] for _, address in shares[1:])]
        total, *others = run_all([partial(self._sum_all, given, targets[n], *shares[n]) for n in range(threads)])
        for other in others:
            total += other
        if total is not given[Role.W]:
            assign(given[Role.W], total)

    def close(self) -> None:
        pass

    def _solve_all(self, given: dict[Role, Array], w: Array, blocks: list[Tile], workspace: int) -> None:
        for tile in blocks:
            self._solve(tile, given, w, workspace)

    def _sum_all(self, given: dict[Role, Array], w: Array, blocks: list[Tile], workspace: int) -> Array:
        """Returns these blocks' part of the filter's gradient, in `w` or in the workspace."""
        wide = allocate_arrays(workspace, self._filter_buffers)["total"]
        self._solve(blocks[0], given, w, workspace)
        if count_tiles(self._problem, self._tile) <= _MAX_BLOCKS_IN_WORKING_DTYPE:
            total, term = w, np.ndarray(w.shape, w.dtype, wide)
        else:
            total, term = wide, w
            assign(total, w)
        for tile in blocks[1:]:
            self._solve(tile, given, term, workspace)
            total += term
        return total

    def _zero_outside_tiles(self, dx: Array) -> None:
        problem = self._problem
        for axis, rows in enumerate(problem.y_size):
            stride, span = problem.stride[axis], problem.span[axis]
            has_gaps = span < stride and self._tile[1 + axis] < rows
            reach = max((rows - 1) * stride + span - problem.padding[axis][0], 0)
            dx.swapaxes(0, 3 + axis)[0 if has_gaps else reach :].fill(0)

    def _solve(self, tile: Tile, given: dict[Role, Array], w: Array, workspace: int) -> None:
        block = tile.problem
        scratch = allocate_arrays(workspace + self._filter_bytes, self._block_buffers(block))
        x_part, y_part = given[Role.X][:, :, *tile.x_window], given[Role.Y][:, :, *tile.y_window]
        x, y = scratch["x"], scratch["y"]
        # Staging channels-last windows transposes them once, and not once per tap.
        x_fits = is_matrix(x_part) if is_pointwise(block) else block.data_storage is StorageOrder.CHANNELS_FIRST
        if x_part.dtype == x.dtype and x_fits and not tile.has_margins:
            x = x_part
        elif block.direction is not Direction.DGRAD:
            if tile.has_margins:
                x.fill(0)
            assign(x[:, :, *tile.x_local], x_part)
        if y_part.dtype == y.dtype and is_matrix(y_part):
            y = y_part
        elif block.direction is not Direction.FORWARD:
            assign(y, y_part)
        self._algorithm.solve(block, x, w, y, scratch)
        if block.direction is Direction.DGRAD and x is not x_part:
            assign(x_part, x[:, :, *tile.x_local])
        elif block.direction is Direction.FORWARD:
            if block.bias:
                y += given[Role.BIAS]
            if block.activation:
                activate(y, block.activation)
            if y is not y_part:
                assign(y_part, y)


def in_block_order(problem: Convolution, role: Role, address: int) -> Array:
    """Views an operand with its groups first, as `algorithms` describes."""
    array = dense_array(address, problem.spec(role))
    if role is Role.BIAS:
        return array.reshape(problem.groups, -1, *[1] * (1 + problem.rank))
    if problem.storage(role) is StorageOrder.CHANNELS_LAST:
        array = np.moveaxis(array, -1, 1)
    if role is not Role.W:
        array = array.swapaxes(0, 1)
    return array.reshape(problem.groups, -1, *array.shape[1:], copy=False)


def _filter_buffers(algorithm: Algorithm, problem: Convolution) -> Buffers:
    dtype = algorithm.dtype(problem)
    buffer = ((problem.groups, problem.group_filters, problem.group_channels, *problem.w_size), dtype)
    if problem.direction is Direction.WGRAD:
        return {"w": buffer, "total": (buffer[0], np.dtype(np.float64))}
    usable_as_is = dtype == problem.dtype.numpy and problem.filter_storage is StorageOrder.CHANNELS_FIRST
    return {} if usable_as_is else {"w": buffer}


def _block_buffers(algorithm: Algorithm, block: Convolution) -> Buffers:
    dtype = algorithm.dtype(block)
    return {
        "x": ((block.groups, block.group_channels, block.batch, *block.x_size), dtype),
        "y": ((block.groups, block.group_filters, block.batch, *block.y_size), dtype),
        **algorithm.buffers(block),
    }
