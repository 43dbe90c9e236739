"""The TCP transport. No call waits for a connection: lanes open in the background, and until then calls use gRPC."""

import logging
import os
import socket
import threading
import time
import weakref
from contextlib import suppress
from urllib.parse import urlsplit

from convserve.client.calls.call import TensorCall
from convserve.client.common.cancellation import current_scope, on_cancel
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import CORES
from convserve.client.transport.base import Transport
from convserve.client.transport.channel import GrpcChannel
from convserve.client.transport.tcp_lane import Endpoint, TcpLane
from convserve.core.errors import CancelledError, ConvError
from convserve.core.records import MAX_REQUEST_BYTES, MAX_UNSTRIPED_BYTES
from convserve.protos.v1 import convserve_pb2 as pb

_ATTACH_SECONDS = 5.0
# After a failure to open a lane. The delay doubles with each one.
_MIN_RETRY_SECONDS, _MAX_RETRY_SECONDS = 1.0, 300.0
# Without stripes, and with them.
_MAX_LANES = (32, 8)
_MAX_STRIPES, _CORES_PER_STRIPE = 4, 4
# An array that is not dense is copied whole. gRPC converts a larger one a chunk at a time.
_MAX_CONVERTED_BYTES = 256 * 2**20

log = logging.getLogger("convserve")


class TcpTransport(Transport):
    name = "tcp"

    def __init__(self, channel: GrpcChannel, config: ClientConfig) -> None:
        self._channel = channel
        self._credentials = config.credentials
        self._enabled = config.tcp_lanes and os.name == "posix" and not channel.address.startswith("unix")
        self._reset()

    def run(self, call: TensorCall, deadline: Deadline) -> bool:
        if not self._enabled:
            return False
        is_large = call.prepared.tensor_bytes > MAX_UNSTRIPED_BYTES
        if len(call.prepared.template) > MAX_REQUEST_BYTES // 2 or (is_large and _converts_too_much(call)):
            return False
        try:
            lane = self._idle[is_large].pop()
        except IndexError:
            self._open_in_background(is_large)
            return False
        try:
            on_cancel(lane.abort)
            lane.run(call, deadline)
            return True
        except MemoryError:
            # gRPC allocates a result only once the server has accepted the call, and so gets its refusal.
            return False
        except (CancelledError, OSError) as error:
            # The server reports a stripe that broke as a cancellation.
            if isinstance(error, ConvError | TimeoutError) and not isinstance(error, CancelledError):
                raise
            if self._channel.is_closed or ((scope := current_scope()) and scope.cancelled):
                raise CancelledError("the call was cancelled, or its client closed") from None
            # The server may have restarted since the lane's last call. gRPC finds out.
            self._drop_idle()
            return False
        finally:
            on_cancel(None)
            self._release(lane)

    def open_lane(self, is_large: bool) -> None:
        """Raises OSError or ConvError if it cannot."""
        offer = self._channel.unary("Attach", pb.AttachRequest(), pb.AttachReply, Deadline.after(_ATTACH_SECONDS))
        if not offer.HasField("tcp"):
            raise ConnectionRefusedError("the server offers none")
        if offer.tcp.tls != self._credentials.tls:
            raise ConnectionRefusedError("TLS ends at a proxy")
        # Threads gain little under TLS. And calls on several lanes are side by side already.
        widest = 1 if offer.tcp.tls else min(CORES // _CORES_PER_STRIPE, _MAX_STRIPES, offer.tcp.max_stripes)
        stripes = max(widest >> len(self._lanes[True]), 1) if is_large else 0
        host = urlsplit(f"//{self._channel.address.rpartition('/')[2]}").hostname or ""
        context, failure = self._credentials.tls_context(), OSError("the host has no address")
        # A name may stand for several servers, and only the one that made the offer knows its proof.
        for family, *_, address in socket.getaddrinfo(host, offer.tcp.port, type=socket.SOCK_STREAM):
            try:
                lane = TcpLane(Endpoint(host, family, address, offer, context), stripes)
            except OSError as error:
                failure = error
            else:
                lanes, key = self._lanes[is_large], id(lane)
                lanes[key] = weakref.ref(lane, lambda _: lanes.pop(key, None))  # noqa: B023
                self._release(lane)
                return
        raise failure

    def close(self) -> None:
        for lane in self._live_lanes():
            lane.abort()
        self._drop_idle()

    def after_fork_in_child(self) -> None:
        for lane in self._live_lanes():
            lane.close_in_child()
        self._reset()

    def _reset(self) -> None:
        # Each pair is for lanes without stripes, and with them. No lock guards these, since an interrupt could hold it.
        self._lanes: tuple[dict[int, weakref.ref[TcpLane]], ...] = ({}, {})
        self._idle: tuple[list[TcpLane], ...] = ([], [])
        self._opening = threading.Lock()
        self._next_attempt, self._retry_seconds = 0.0, _MIN_RETRY_SECONDS

    def _live_lanes(self) -> list[TcpLane]:
        return [lane for lanes in self._lanes for reference in lanes.copy().values() if (lane := reference())]

    def _release(self, lane: TcpLane) -> None:
        idle = self._idle[lane.stripes > 0]
        if not lane.is_reusable or self._channel.is_closed:
            lane.abort()
            self._lanes[lane.stripes > 0].pop(id(lane), None)
        elif lane.stripes == 1:
            # The widest lane is taken first.
            idle.insert(0, lane)
        else:
            idle.append(lane)

    def _drop_idle(self) -> None:
        for idle in self._idle:
            idle.clear()

    def _open_in_background(self, is_large: bool) -> None:
        has_room = len(self._lanes[is_large]) < _MAX_LANES[is_large]
        is_due = time.monotonic() >= self._next_attempt and not self._opening.locked()
        if has_room and is_due and self._channel.has_answered:
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                threading.Thread(target=self._open, args=(is_large,), name="convserve-lanes", daemon=True).start()

    def _open(self, is_large: bool) -> None:
        if not self._opening.acquire(blocking=False):
            return
        try:
            # Another thread may have just opened one.
            if not self._idle[is_large]:
                self.open_lane(is_large)
            self._retry_seconds = _MIN_RETRY_SECONDS
        except (ConvError, OSError, ValueError) as error:
            log.debug("calls to %s use gRPC, since no TCP lane opens: %s", self._channel.address, error)
            self._next_attempt = time.monotonic() + self._retry_seconds
            # A server that is down says nothing about its port.
            if not isinstance(error, ConvError):
                self._retry_seconds = min(2 * self._retry_seconds, _MAX_RETRY_SECONDS)
        finally:
            self._opening.release()


def _converts_too_much(call: TensorCall) -> bool:
    converted = (array for array in call.arrays if not (array.flags.c_contiguous and array.dtype.isnative))
    return sum(array.nbytes for array in converted) > _MAX_CONVERTED_BYTES
