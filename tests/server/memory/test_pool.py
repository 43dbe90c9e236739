"""The pool of device memory."""

import pytest

from convserve.core.errors import TooLargeError
from convserve.server.engines.base import OutOfMemoryError
from convserve.server.memory.pool import MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from tests.support.inprocess import CpuEngine


def test_idle_blocks_are_released_before_a_request_is_refused():
    engine = CpuEngine()
    allocate = engine.device.allocate

    def allocate_one_block(nbytes):
        if engine.device._blocks:
            raise OutOfMemoryError
        return allocate(nbytes)

    engine.device.allocate = allocate_one_block
    memory = MemoryPool(engine.device, DeviceMetrics())
    memory.release(memory.acquire(1000))
    assert memory.acquire(5000).nbytes >= 5000
    with pytest.raises(TooLargeError, match="cannot spare"):
        memory.acquire(1000)


def test_memory_that_is_in_use_between_two_releases_is_kept():
    metrics = DeviceMetrics()
    memory = MemoryPool(CpuEngine().device, metrics)
    for block in [memory.acquire(1024) for _ in range(3)] + [memory.acquire(4096)]:
        memory.release(block)
    memory.workspace(2**20)
    for _ in range(3):
        memory.release_unneeded()
        memory.release(memory.acquire(1024))
        memory.workspace(2**16)
    assert (metrics.allocated_bytes.total(), metrics.allocations.total()) == (1024 + 2**16, 6)
