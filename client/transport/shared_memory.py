"""Calls through memory that is shared with a server on this host."""

import mmap
import os
import weakref
from contextlib import suppress
from functools import lru_cache

import numpy as np

from convserve.client.calls.arrays import copy_into
from convserve.client.calls.call import Call
from convserve.client.common.cancellation import on_cancel
from convserve.client.transport.lane import Lane
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.errors import DeadlineExceededError, OverloadedError, TooLargeError, UnavailableError
from convserve.core.messages import SPAN_ALIGNMENT
from convserve.protos.v1 import convserve_pb2 as pb

# Ordinary arrays are copied through one relay region per lane. Together these stay within this size.
_MOST_RELAY_BYTES = 256 * 2**20
_SMALLEST_RELAY_BYTES = 2**20
# Each holds a file descriptor.
_MOST_SHARED_ARRAYS = 256
_MOST_IDLE_LANES = 16

_Span = tuple[int, int]
# Stands for the number of the relay, which no region has.
_RELAY = 0


class UnrepeatableError(UnavailableError):
    """A worker may still write to the call's `out`, even after a second attempt has filled it."""


class _Region(mmap.mmap):
    """The server lets go of it once no array here uses it."""

    number: int
    address: int


class _RelayLane(Lane):
    relay: _Region | None = None
    relay_bytes = 0


class Session:
    """One process's lanes to one front end. It takes no lock, so that no interruption can leave one held."""

    def __init__(self, offer: pb.AttachReply, deadline: float | None) -> None:
        self._offer = offer
        # Carries no call, so that the regions outlast any that is abandoned.
        self._anchor = Lane(offer, deadline)
        self._anchor.stop_waiting()
        self._lanes: dict[int, weakref.ref[_RelayLane]] = {}
        self._idle: list[_RelayLane] = []
        self._owed: list[Lane] = []
        self._arrays: dict[int, weakref.ref[_Region]] = {}

    def empty(self, spec: TensorSpec, deadline: float | None) -> Array | None:
        """None if no more can be shared."""
        if not spec.nbytes or len(self._arrays) >= _MOST_SHARED_ARRAYS:
            return None
        lane = self._take_lane(deadline)
        try:
            region = self._map(lane, spec.nbytes, deadline)
        finally:
            self._put_back(lane)
        if region is None:
            return None
        arrays, number = self._arrays, region.number
        arrays[number] = weakref.ref(region, lambda _: arrays.pop(number, None))
        return _view(region, 0, spec)

    def run(self, call: Call, head: bytes, deadline: float | None) -> bool:
        """False if the call has not begun, because its arrays cannot be relayed."""
        specs = [*call.upload_specs, *[download.spec for download in call.downloads]]
        outs = [None if call.overwrites_operand else download.out for download in call.downloads]
        spans, nbytes = [], 0
        for spec, array in zip(specs, [*call.arrays, *outs], strict=True):
            span = self._span_of(array) if self._arrays else None
            spans.append(span or (_RELAY, nbytes))
            if span is None:
                nbytes += -(-max(spec.nbytes, 1) // SPAN_ALIGNMENT) * SPAN_ALIGNMENT
        if nbytes > _MOST_RELAY_BYTES:
            return False
        lane = self._take_lane(deadline)
        try:
            if nbytes and not self._fit_relay(lane, nbytes, deadline):
                return False
            on_cancel(lane.abort)
            _exchange(lane, call, specs, spans, head, deadline)
            return True
        finally:
            on_cancel(None)
            self._put_back(lane)

    def close(self, in_child: bool = False) -> None:
        self._idle.clear()
        self._owed.clear()
        for lane in (self._anchor, *self._live_lanes()):
            lane.disown() if in_child else lane.abort()

    def _span_of(self, array: Array | None) -> _Span | None:
        """Where the server can use the array as it lies."""
        if array is None or not (array.flags.c_contiguous and array.dtype.isnative):
            return None
        address = array.ctypes.data
        for reference in self._arrays.copy().values():
            region = reference()
            if region is not None and 0 <= (offset := address - region.address) <= len(region) - array.nbytes:
                return None if offset % SPAN_ALIGNMENT else (region.number, offset)
        return None

    def _fit_relay(self, lane: _RelayLane, nbytes: int, deadline: float | None) -> bool:
        if lane.relay is None or len(lane.relay) < nbytes:
            size = max(1 << (nbytes - 1).bit_length(), _SMALLEST_RELAY_BYTES)
            # Counted before it is mapped, so that other threads see it.
            lane.relay, lane.relay_bytes = None, size
            try:
                if self._make_room():
                    lane.relay = self._map(lane, size, deadline)
            finally:
                lane.relay_bytes = len(lane.relay or ())
        return lane.relay is not None

    def _make_room(self) -> bool:
        while sum(lane.relay_bytes for lane in self._live_lanes()) > _MOST_RELAY_BYTES:
            try:
                self._idle.pop(0).abort()
            except IndexError:
                return False
        return True

    def _map(self, lane: Lane, nbytes: int, deadline: float | None) -> _Region | None:
        with suppress(IndexError):
            for _ in range(len(self._owed)):
                if not (late := self._owed.pop(0)).decline_region():
                    self._owed.append(late)
        try:
            number, descriptor = lane.map(nbytes, deadline)
        except (OverloadedError, TooLargeError):
            return None
        try:
            region = _Region(descriptor, nbytes)
        except OSError:
            lane.unmap(number)
            return None
        finally:
            os.close(descriptor)
        region.number, region.address = number, np.frombuffer(region, np.uint8).ctypes.data
        weakref.finalize(region, self._anchor.unmap, number).atexit = False
        return region

    def _take_lane(self, deadline: float | None) -> _RelayLane:
        with suppress(IndexError):
            return self._idle.pop()
        lanes, lane = self._lanes, _RelayLane(self._offer, deadline)
        key = id(lane)
        lanes[key] = weakref.ref(lane, lambda _: lanes.pop(key, None))
        return lane

    def _put_back(self, lane: _RelayLane) -> None:
        if lane.reusable and len(self._idle) < _MOST_IDLE_LANES:
            self._idle.append(lane)
            return
        if lane.relay is not None:
            # A traceback may hold the mapping for long.
            self._anchor.unmap(lane.relay.number)
        lane.relay, lane.relay_bytes = None, 0
        # A region that it is owed would otherwise last as long as this client.
        self._owed.append(lane) if lane.is_owed_a_region else lane.abort()

    def _live_lanes(self) -> list[_RelayLane]:
        return [lane for reference in self._lanes.copy().values() if (lane := reference())]


def _exchange(
    lane: _RelayLane,
    call: Call,
    specs: list[TensorSpec],
    spans: list[_Span],
    head: bytes,
    deadline: float | None,
) -> None:
    relay, operands = lane.relay, len(call.arrays)
    for array, spec, (region, offset) in zip(call.arrays, specs, spans, strict=False):
        if region == _RELAY and relay is not None:
            copy_into(_view(relay, offset, spec), array)
    head += _serialised(tuple(spans), operands, _RELAY if relay is None else relay.number)
    try:
        call.receive(lane.exchange(head, deadline))
    except DeadlineExceededError:
        # The worker may still be running it, and would write to the relay under a later call.
        lane.abort()
        raise
    except ConnectionResetError as error:
        if any(region != _RELAY for region, _ in spans[operands:]):
            raise UnrepeatableError(
                "the connection ended during the call, which is not repeated: its worker may still write to the "
                "shared `out`. Use another array from now on"
            ) from error
        raise
    for download, (region, offset) in zip(call.downloads, spans[operands:], strict=True):
        if region == _RELAY and relay is not None:
            if download.landing is None:
                download.landing = np.empty(download.spec.shape, download.spec.dtype.numpy)
            copy_into(download.landing, _view(relay, offset, download.spec))


@lru_cache(maxsize=1024)
def _serialised(spans: tuple[_Span, ...], operands: int, relay: int) -> bytes:
    named = [pb.Span(region=relay if region == _RELAY else region, offset=offset) for region, offset in spans]
    return pb.Request(operands=named[:operands], results=named[operands:]).SerializeToString()


def _view(region: _Region, offset: int, spec: TensorSpec) -> Array:
    # np.ndarray(buffer=...) would not keep the mapping from being closed under it.
    return np.frombuffer(region, spec.dtype.numpy, spec.size, offset).reshape(spec.shape)
