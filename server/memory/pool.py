"""Device memory. Blocks are reused, so that a warm request asks the driver for nothing."""

from collections import OrderedDict
from typing import NamedTuple

from convserve.core.units import format_bytes
from convserve.server.common.errors import DeviceFullError
from convserve.server.engines.base import OutOfMemoryError
from convserve.server.engines.device import Device
from convserve.server.metrics.registry import DeviceMetrics

_MIN_BLOCK_BYTES = 512
# Sizes are rounded up to one of this many steps per doubling, so that similar requests share blocks.
_STEP_BITS = 3


class Block(NamedTuple):
    address: int
    nbytes: int


class MemoryPool:
    def __init__(self, device: Device, metrics: DeviceMetrics) -> None:
        self._device = device
        self._metrics = metrics
        # The other half of the host's memory is for requests in flight.
        self._capacity = device.memory_bytes // (2 if device.shares_host_memory else 1)
        # By size, the least recently used size first.
        self._idle: OrderedDict[int, list[Block]] = OrderedDict()
        self._idle_bytes = 0
        self.idle_addresses: set[int] = set()
        self._workspace = Block(0, 0)
        self._allocated_bytes = 0
        # How many blocks have gone back to the driver.
        self.frees = 0
        # Since the last `release_unneeded`: the fewest idle blocks of each size, and the largest workspace used.
        self._unneeded: dict[int, int] = {}
        self._needed_workspace = 0

    def acquire(self, nbytes: int) -> Block:
        """Takes a block from the pool, or allocates one. `release` puts it back."""
        step = 1 << max(nbytes.bit_length() - 1 - _STEP_BITS, 0)
        size = max(-(-nbytes // step) * step, _MIN_BLOCK_BYTES)
        return self._take_idle(size) if size in self._idle else self.allocate(size)

    def release(self, block: Block) -> None:
        self._idle.setdefault(block.nbytes, []).append(block)
        self._idle.move_to_end(block.nbytes)
        self._idle_bytes += block.nbytes
        self.idle_addresses.add(block.address)
        self._shrink_to(self._capacity // 4)

    def workspace(self, nbytes: int) -> int:
        """One buffer serves every plan, since they run one after another."""
        if nbytes > self._workspace.nbytes:
            self._release_workspace()
            self._workspace = self.allocate(nbytes)
        if nbytes > self._needed_workspace:
            self._needed_workspace = nbytes
        return self._workspace.address

    def release_unneeded(self) -> None:
        """Frees what no task has needed since the last call, since other programs may share the device."""
        for size, count in list(self._unneeded.items()):
            for _ in range(count):
                self.free(self._take_idle(size))
        if 2 * self._needed_workspace < self._workspace.nbytes:
            self._release_workspace()
        self._unneeded, self._needed_workspace = {size: len(blocks) for size, blocks in self._idle.items()}, 0

    def release_all(self) -> None:
        """Frees every idle block and the workspace. No task may be running."""
        self._shrink_to(0)
        self._release_workspace()

    def allocate(self, nbytes: int) -> Block:
        """Allocates a block outside the pool, which the caller must `free`."""
        try:
            return self._allocate(nbytes)
        except OutOfMemoryError:
            self._shrink_to(0)
        try:
            return self._allocate(nbytes)
        except OutOfMemoryError:
            raise DeviceFullError(
                f"the device cannot spare {format_bytes(nbytes)}: the server may use {format_bytes(self._capacity)}, "
                f"and holds {format_bytes(self._allocated_bytes)}"
            ) from None

    def free(self, block: Block) -> None:
        if block.nbytes:
            self._device.synchronize()
            self._device.free(block.address)
            self.frees += 1
            self._allocated_bytes -= block.nbytes
            self._metrics.allocated_bytes.set(self._allocated_bytes)

    def _release_workspace(self) -> None:
        block, self._workspace = self._workspace, Block(0, 0)
        self.free(block)

    def _allocate(self, nbytes: int) -> Block:
        # The host overcommits memory and kills the process that then uses it, so the capacity is checked here.
        if self._allocated_bytes + nbytes > self._capacity:
            raise OutOfMemoryError
        block = Block(self._device.allocate(nbytes), nbytes)
        self._allocated_bytes += nbytes
        self._metrics.allocations.add(1)
        self._metrics.allocated_bytes.set(self._allocated_bytes)
        return block

    def _take_idle(self, size: int) -> Block:
        block = self._idle[size].pop()
        if len(self._idle[size]) < self._unneeded.get(size, 0):
            self._unneeded[size] -= 1
        if not self._idle[size]:
            del self._idle[size]
        self._idle_bytes -= size
        self.idle_addresses.remove(block.address)
        return block

    def _shrink_to(self, idle_bytes: int) -> None:
        while self._idle_bytes > idle_bytes:
            self.free(self._take_idle(next(iter(self._idle))))
