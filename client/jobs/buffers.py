"""Shared memory for a job's bytes, if the server is on this host. The calls themselves stay on gRPC."""

from contextlib import suppress
from functools import partial
from typing import NamedTuple

from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.transport.connection import Connection
from convserve.client.transport.shared_memory import SharedMemoryTransport
from convserve.client.transport.shm_pool import MAX_BOUNCE_BYTES, LanePool
from convserve.core.dtypes import Array, DType, TensorSpec
from convserve.core.errors import ConvError
from convserve.protos.v1 import convserve_pb2 as pb

# Twice a segment, since its last item may pass the limit. Pages that are never touched take no memory.
_MIN_BYTES = 32 * 2**20


class Buffer(NamedTuple):
    message: pb.SharedBuffer
    bytes: Array


class JobBuffers(SharedMemoryTransport):
    """For one upload or download. It attaches anew, since only the front end that gRPC reaches now can use them."""

    def __init__(self, connection: Connection, config: ClientConfig) -> None:
        super().__init__(connection.channel, config)
        self._spare: list[Buffer] = []
        connection.adopt(self)

    def take(self, nbytes: int, deadline: Deadline) -> Buffer | None:
        """None if the bytes must go in chunks."""
        with suppress(IndexError):
            if (buffer := self._spare.pop()).bytes.size >= nbytes:
                return buffer
        size = max(1 << (nbytes - 1).bit_length(), _MIN_BYTES)
        # If the server is away, the call itself finds out, and is retried.
        with suppress(ConvError, TimeoutError):
            return self._with_pool(partial(_allocate, size), deadline) if size <= MAX_BOUNCE_BYTES else None
        return None

    def give_back(self, buffer: Buffer) -> None:
        """Not after a call that has failed, since the server may still be using it."""
        if self._enabled:
            self._spare.append(buffer)

    def close(self) -> None:
        """Later calls use chunks."""
        self._enabled = False
        self._spare.clear()
        super().close()

    def after_fork_in_child(self) -> None:
        self._spare.clear()
        super().after_fork_in_child()

    def _open_pool(self, offer: pb.AttachReply, deadline: Deadline) -> LanePool | None:
        return super()._open_pool(offer, deadline) if offer.job_buffers else None


def _allocate(nbytes: int, pool: LanePool, deadline: Deadline) -> Buffer | None:
    if not (region := pool.allocate(nbytes, deadline.expires_at)):
        return None
    message = pb.SharedBuffer(ticket=pool.offer.ticket, region=region.number)
    return Buffer(message, region.view(0, TensorSpec(DType.UINT8, (nbytes,))))
