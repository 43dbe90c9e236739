"""One process's lanes to one front end, and the shared regions that were mapped over them."""

import mmap
import os
import weakref
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import numpy as np

from convserve.client.calls.arrays import copy_into
from convserve.client.calls.call import TensorCall
from convserve.client.transport.shm_lane import ShmLane, Spans
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.errors import OverloadedError, TooLargeError
from convserve.core.records import SPAN_ALIGNMENT
from convserve.protos.v1 import convserve_pb2 as pb

# Ordinary arrays are copied through a shared bounce buffer, one per lane. This limits their total size.
MAX_BOUNCE_BYTES = 256 * 2**20
_MIN_BOUNCE_BYTES = 2**20
# Each shared array holds a file descriptor.
_MAX_SHARED_ARRAYS = 256
_MAX_IDLE_LANES = 16

# A region's number, and an offset in that region.
Span = tuple[int, int]


class Region(Protocol):
    """Memory that is shared with the server, which unmaps it once no array here uses it."""

    number: int
    address: int

    def __len__(self) -> int: ...

    def view(self, offset: int, spec: TensorSpec) -> Any:
        """A tensor's place, as its pool's `copy_in` and `copy_out` take it."""


class _HostRegion(mmap.mmap):
    number: int
    address: int

    def view(self, offset: int, spec: TensorSpec) -> Array:
        # np.ndarray(buffer=...) would not keep the mapping from being closed under it.
        return np.frombuffer(self, spec.dtype.numpy, spec.size, offset).reshape(spec.shape)


class Placement(NamedTuple):
    """Where one kind of call has its tensors."""

    spans: Spans
    # For each, its place in the bounce buffer, or None if it is in shared memory itself.
    operands: list[Any]
    results: list[Any]


class PooledLane(ShmLane):
    def __init__(self, offer: pb.AttachReply, expires_at: float | None) -> None:
        super().__init__(offer, expires_at)
        self.bounce_buffer: Region | None = None
        self.bounce_bytes = 0
        self.keeps_bounce_buffer = True
        self.placements: dict[Hashable, Placement] = {}

    def drop_bounce_buffer(self, next_bytes: int = 0) -> None:
        self.bounce_buffer, self.bounce_bytes = None, next_bytes
        self.placements.clear()


class LanePool:
    """Takes no lock, so that a KeyboardInterrupt cannot leave one held."""

    # The GPU whose memory the regions are in. They are in the host's if this is empty.
    gpu_uuid = b""
    # Whether a call that does not fit `MAX_BOUNCE_BYTES` gets a buffer for itself, rather than another transport.
    _exceeds_bounce_limit = False

    def __init__(self, offer: pb.AttachReply, expires_at: float | None) -> None:
        self.offer = offer
        # Regions last while any lane is open. This one carries no call, so it is never aborted along with one.
        self._control_lane = ShmLane(offer, expires_at)
        self._control_lane.set_nonblocking()
        self._lanes: dict[int, weakref.ref[PooledLane]] = {}
        self._idle: list[PooledLane] = []
        self._awaiting_regions: list[ShmLane] = []
        self.array_regions: dict[int, weakref.ref[Region]] = {}

    def allocate(self, nbytes: int, expires_at: float | None) -> Region | None:
        """A region for one array, or None if no more memory can be shared."""
        if not nbytes or len(self.array_regions) >= _MAX_SHARED_ARRAYS:
            return None
        lane = self.acquire(expires_at)
        try:
            region = self._map(lane, nbytes, expires_at)
        finally:
            self.release(lane)
        if region is None:
            return None
        regions, number = self.array_regions, region.number
        regions[number] = weakref.ref(region, lambda _: regions.pop(number, None))
        return region

    def close(self, close_lane: Callable[[ShmLane], None]) -> None:
        self._idle.clear()
        self._awaiting_regions.clear()
        for lane in (self._control_lane, *self._live_lanes()):
            close_lane(lane)

    def spans_of(self, call: TensorCall) -> tuple[Span | None, ...]:
        """Where each operand and result lies in shared memory, if the server can use it in place."""
        outs = [None if call.overwrites_operand else download.out for download in call.downloads]
        return tuple(
            [
                self._span_at(each.ctypes.data, each.nbytes)
                if each is not None and each.flags.c_contiguous and each.dtype.isnative
                else None
                for each in (*call.arrays, *outs)
            ]
        )

    def copy_in(self, call: TensorCall, placement: Placement) -> None:
        for view, array in zip(placement.operands, call.arrays, strict=True):
            if view is not None:
                copy_into(view, array)

    def copy_out(self, call: TensorCall, placement: Placement) -> None:
        for view, download in zip(placement.results, call.downloads, strict=True):
            if view is not None:
                if download.buffer is None:
                    download.buffer = np.empty(view.shape, view.dtype)
                copy_into(download.buffer, view)

    def reserve_bounce_buffer(self, lane: PooledLane, nbytes: int, expires_at: float | None) -> bool:
        if nbytes > MAX_BOUNCE_BYTES and not self._exceeds_bounce_limit:
            return False
        if lane.bounce_buffer is None or len(lane.bounce_buffer) < nbytes:
            size = nbytes if nbytes > MAX_BOUNCE_BYTES else max(1 << (nbytes - 1).bit_length(), _MIN_BOUNCE_BYTES)
            # The size is counted before the buffer is mapped, so that other threads see it.
            lane.drop_bounce_buffer(size)
            try:
                lane.keeps_bounce_buffer = size <= MAX_BOUNCE_BYTES and self._evict_idle_lanes()
                if lane.keeps_bounce_buffer or self._exceeds_bounce_limit:
                    lane.bounce_buffer = self._map(lane, size, expires_at)
            finally:
                lane.bounce_bytes = len(lane.bounce_buffer or ())
        return lane.bounce_buffer is not None

    def drop_idle_bounce_buffers(self) -> None:
        with suppress(IndexError):
            while True:
                (lane := self._idle.pop()).drop_bounce_buffer()
                lane.abort()

    def _span_at(self, address: int, nbytes: int) -> Span | None:
        for reference in self.array_regions.copy().values():
            region = reference()
            if region is not None and 0 <= (offset := address - region.address) <= len(region) - nbytes:
                return None if offset % SPAN_ALIGNMENT else (region.number, offset)
        return None

    def _open_region(self, descriptor: int, nbytes: int) -> Region:
        region = _HostRegion(descriptor, nbytes)
        region.address = np.frombuffer(region, np.uint8).ctypes.data
        return region

    def _evict_idle_lanes(self) -> bool:
        while sum(lane.bounce_bytes for lane in self._live_lanes()) > MAX_BOUNCE_BYTES:
            try:
                self._idle.pop(0).abort()
            except IndexError:
                return False
        return True

    def _map(self, lane: ShmLane, nbytes: int, expires_at: float | None) -> Region | None:
        with suppress(IndexError):
            for _ in range(len(self._awaiting_regions)):
                if not (late := self._awaiting_regions.pop(0)).discard_late_region():
                    self._awaiting_regions.append(late)
        try:
            number, descriptor = lane.map(nbytes, expires_at, self.gpu_uuid)
        except (OverloadedError, TooLargeError):
            return None
        try:
            region = self._open_region(descriptor, nbytes)
        except OSError:
            lane.unmap(number)
            return None
        finally:
            os.close(descriptor)
        region.number = number
        weakref.finalize(region, self._control_lane.unmap, number).atexit = False
        return region

    def acquire(self, expires_at: float | None) -> PooledLane:
        try:
            return self._idle.pop()
        except IndexError:
            pass
        lanes, lane = self._lanes, PooledLane(self.offer, expires_at)
        key = id(lane)
        lanes[key] = weakref.ref(lane, lambda _: lanes.pop(key, None))
        return lane

    def release(self, lane: PooledLane) -> None:
        if not lane.keeps_bounce_buffer:
            lane.drop_bounce_buffer()
        if lane.reusable and len(self._idle) < _MAX_IDLE_LANES:
            self._idle.append(lane)
            return
        if lane.bounce_buffer is not None:
            # Unmapped now, because a traceback may keep the mapping from being collected for long.
            self._control_lane.unmap(lane.bounce_buffer.number)
        lane.drop_bounce_buffer()
        if lane.awaits_region:
            # The lane stays open until `_map` can give the region back, or that would last as long as this client.
            self._awaiting_regions.append(lane)
        else:
            lane.abort()

    def _live_lanes(self) -> list[PooledLane]:
        return [lane for reference in self._lanes.copy().values() if (lane := reference())]
