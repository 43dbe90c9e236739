"""Runs an algorithm block by block, which bounds its memory and spares it layouts, dtypes and padding."""

from collections.abc import Sequence

import numpy as np

from convserve.core.dtypes import Array, Shape
from convserve.core.problem import Convolution, Direction, Role, Storage
from convserve.server.engines.cpu.algorithms import Algorithm
from convserve.server.engines.cpu.arrays import Buffers, carve, dense_array, total_bytes
from convserve.server.engines.tiles import Tile, largest_tile, tiles


def workspace_bytes(algorithm: Algorithm, block: Convolution) -> int:
    return total_bytes(_filter_buffers(algorithm, block)) + total_bytes(_block_buffers(algorithm, block))


class BlockedPlan:
    def __init__(self, problem: Convolution, algorithm: Algorithm, tile: Shape) -> None:
        self._problem = problem
        self._algorithm = algorithm
        self._tile = tile
        self._filter_buffers = _filter_buffers(algorithm, problem)
        self.workspace_bytes = workspace_bytes(algorithm, largest_tile(problem, tile))

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        problem = self._problem
        addresses = zip((*problem.input_roles, problem.output_role), (*inputs, output), strict=True)
        given = {role: self._in_block_order(role, address) for role, address in addresses}
        staged = carve(workspace, self._filter_buffers)
        w = staged.get("w", given[Role.W])
        with np.errstate(all="ignore"):
            if problem.direction is Direction.WGRAD:
                staged["total"].fill(0)
            elif "w" in staged:
                np.copyto(w, given[Role.W])
            if problem.direction is Direction.DGRAD:
                given[Role.X].fill(0)
            for tile in tiles(problem, self._tile):
                self._solve(tile, given, w, workspace + total_bytes(self._filter_buffers))
                if problem.direction is Direction.WGRAD:
                    staged["total"] += w
            if problem.direction is Direction.WGRAD:
                np.copyto(given[Role.W], staged["total"], casting="unsafe")

    def close(self) -> None:
        pass

    def _solve(self, tile: Tile, given: dict[Role, Array], w: Array, workspace: int) -> None:
        block = tile.problem
        scratch = carve(workspace, _block_buffers(self._algorithm, block))
        x, y = scratch["x"], scratch["y"]
        x_part, y_part = given[Role.X][:, :, *tile.x_window], given[Role.Y][:, :, *tile.y_window]
        if block.direction is not Direction.DGRAD:
            if tile.has_margins:
                x.fill(0)
            np.copyto(x[:, :, *tile.x_local], x_part)
        if block.direction is not Direction.FORWARD:
            np.copyto(y, y_part)
        self._algorithm.solve(block, x, w, y, scratch)
        if block.direction is Direction.DGRAD:
            np.copyto(x_part, x[:, :, *tile.x_local], casting="unsafe")
        elif block.direction is Direction.FORWARD:
            if block.bias:
                y += given[Role.BIAS]
            if block.relu:
                np.maximum(y, 0, out=y)
            np.copyto(y_part, y, casting="unsafe")

    def _in_block_order(self, role: Role, address: int) -> Array:
        problem = self._problem
        array = dense_array(address, problem.spec(role))
        if role is Role.BIAS:
            return array.reshape(problem.groups, -1, *[1] * (1 + problem.rank))
        if problem.storage(role) is Storage.CHANNELS_LAST:
            array = np.moveaxis(array, -1, 1)
        if role is not Role.W:
            array = array.swapaxes(0, 1)
        return array.reshape(problem.groups, -1, *array.shape[1:], copy=False)


def _filter_buffers(algorithm: Algorithm, problem: Convolution) -> Buffers:
    dtype = algorithm.dtype(problem)
    buffer = ((problem.groups, problem.group_filters, problem.group_channels, *problem.w_size), dtype)
    if problem.direction is Direction.WGRAD:
        return {"w": buffer, "total": (buffer[0], np.dtype(np.float64))}
    usable_as_is = dtype == problem.dtype.numpy and problem.filter_storage is Storage.CHANNELS_FIRST
    return {} if usable_as_is else {"w": buffer}


def _block_buffers(algorithm: Algorithm, block: Convolution) -> Buffers:
    dtype = algorithm.dtype(block)
    return {
        "x": ((block.groups, block.group_channels, block.batch, *block.x_size), dtype),
        "y": ((block.groups, block.group_filters, block.batch, *block.y_size), dtype),
        **algorithm.buffers(block),
    }
