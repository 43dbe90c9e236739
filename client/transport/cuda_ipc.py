"""The transport for arrays on the server's own GPU: shared-memory lanes, whose regions are in that GPU's memory."""

import logging
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

from convserve.client.calls.call import TensorCall
from convserve.client.calls.gpu_call import GpuCall
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.gpu import driver
from convserve.client.gpu.array import GpuArray, address_of
from convserve.client.gpu.libraries import StreamLibrary
from convserve.client.transport.base import NotRetryableError, Transport
from convserve.client.transport.channel import GrpcChannel
from convserve.client.transport.shared_memory import SharedMemoryTransport
from convserve.client.transport.shm_lane import ShmLane
from convserve.client.transport.shm_pool import LanePool, Placement, Region, Span
from convserve.core.dtypes import TensorSpec
from convserve.core.errors import TooLargeError, UnavailableError
from convserve.core.records import GPU_REGION_MULTIPLE
from convserve.protos.v1 import convserve_pb2 as pb

_Result = TypeVar("_Result")


class CudaIpcTransport(Transport):
    name = "cuda_ipc"
    takes_gpu_arrays = True

    def __init__(self, channel: GrpcChannel, config: ClientConfig) -> None:
        self._channel, self._config = channel, config
        self._by_gpu: dict[driver.Gpu, _OneGpu] = {}

    def run(self, call: TensorCall, deadline: Deadline) -> bool:
        return isinstance(call, GpuCall) and call.is_on_gpu and self._to(call.gpu).run(call, deadline)

    def allocate(self, spec: TensorSpec, like: GpuArray | None, deadline: Deadline) -> Any:
        if not (like and isinstance(like.library, StreamLibrary)):
            return None
        region = self._to(driver.gpu_at(like.ordinal))._allocate_region(spec.nbytes, deadline)
        return region and like.library.wrap(region, spec, like.ordinal)

    def close(self) -> None:
        for each in list(self._by_gpu.values()):
            each.close()

    def after_fork_in_child(self) -> None:
        for each in self._by_gpu.values():
            each.after_fork_in_child()

    def _to(self, gpu: driver.Gpu) -> "_OneGpu":
        return self._by_gpu.get(gpu) or self._by_gpu.setdefault(gpu, _OneGpu(self._channel, self._config, gpu))


class _OneGpu(SharedMemoryTransport):
    def __init__(self, channel: GrpcChannel, config: ClientConfig, gpu: driver.Gpu) -> None:
        super().__init__(channel, config)
        self._gpu = gpu

    def _open_pool(self, offer: pb.AttachReply, deadline: Deadline) -> LanePool | None:
        return _GpuPool(offer, deadline.expires_at, self._gpu) if self._gpu.uuid in offer.gpus else None

    def _with_pool(self, work: Callable[[LanePool, Deadline], _Result], deadline: Deadline) -> _Result | None:
        def guarded(pool: LanePool, deadline: Deadline) -> _Result | None:
            try:
                return work(pool, deadline)
            except _CannotMapError as error:
                logging.getLogger("convserve").warning("GPU arrays will travel through host memory: %s", error)
                self._enabled = False
                self._discard(pool)
            except TooLargeError:
                # The bounce buffers count as resident, and may be what leaves a kept result no room.
                pool.drop_idle_bounce_buffers()
            except UnavailableError:
                # The regions end with the worker that made them.
                self._discard(pool)
                raise
            return None

        if os.getpid() in self._pools:
            try:
                return super()._with_pool(guarded, deadline)
            except UnavailableError as error:
                # A new worker may be serving already.
                if isinstance(error, NotRetryableError):
                    raise
        return super()._with_pool(guarded, deadline)


class _CannotMapError(Exception):
    pass


class _GpuRegion:
    number: int

    def __init__(self, gpu: driver.Gpu, descriptor: int, nbytes: int) -> None:
        try:
            self.address, self._nbytes = gpu.map(descriptor, nbytes), nbytes
        except driver.DriverError as error:
            raise _CannotMapError(error) from None
        weakref.finalize(self, _unmap, os.getpid(), gpu, self.address, nbytes).atexit = False

    def __len__(self) -> int:
        return self._nbytes

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self._nbytes,), "typestr": "|u1", "data": (self.address, False)}

    def view(self, offset: int, spec: TensorSpec) -> int:
        return self.address + offset


class _GpuPool(LanePool):
    # The other transports would take the arrays through host memory.
    _exceeds_bounce_limit = True

    def __init__(self, offer: pb.AttachReply, expires_at: float | None, gpu: driver.Gpu) -> None:
        super().__init__(offer, expires_at)
        self._gpu, self.gpu_uuid = gpu, gpu.uuid

    def spans_of(self, call: TensorCall) -> tuple[Span | None, ...]:
        return tuple([self._span_at(address_of(each), each.nbytes) for each in call.in_memory()])

    def copy_in(self, call: TensorCall, placement: Placement) -> None:
        pairs = zip(placement.operands, call.in_memory(), strict=False)
        self._copy(call, [(place, address_of(each), each.nbytes) for place, each in pairs if place])

    def copy_out(self, call: TensorCall, placement: Placement) -> None:
        pairs = zip(placement.results, call.in_memory()[len(placement.operands) :], strict=True)
        if copies := [(address_of(each), place, each.nbytes) for place, each in pairs if place]:
            self._copy(call, copies)

    def _copy(self, call: TensorCall, copies: Iterable[tuple[int, int, int]]) -> None:
        """Waits for the caller's stream, since the server, or the lane's next call, uses the memory next."""
        stream = cast(GpuCall, call).stream
        try:
            for target, source, nbytes in copies:
                self._gpu.copy(target, source, nbytes, stream)
        finally:
            self._gpu.synchronize(stream)

    def _map(self, lane: ShmLane, nbytes: int, expires_at: float | None) -> Region | None:
        return super()._map(lane, nbytes + -nbytes % GPU_REGION_MULTIPLE, expires_at)

    def _open_region(self, descriptor: int, nbytes: int) -> Region:
        return _GpuRegion(self._gpu, descriptor, nbytes)


def _unmap(owner_pid: int, gpu: driver.Gpu, address: int, nbytes: int) -> None:
    if os.getpid() == owner_pid:
        gpu.unmap(address, nbytes)
