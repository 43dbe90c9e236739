"""The shared-memory transport, for a server on this host. Tensors lie in shared regions, and headers cross a lane."""

import errno
import os
import sys
from collections.abc import Callable
from functools import lru_cache, partial
from typing import TypeVar

import numpy as np

from convserve.client.calls.arrays import copy_into
from convserve.client.calls.call import TensorCall
from convserve.client.common.cancellation import current_scope, on_cancel
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.transport.base import NotRetryableError, Transport
from convserve.client.transport.channel import GrpcChannel
from convserve.client.transport.lane_pool import MAX_BOUNCE_BYTES, LanePool, PooledLane, Span
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.errors import CancelledError, ConvError, DeadlineExceededError, UnavailableError
from convserve.core.messages import LANE_SOCKET_PREFIX, SPAN_ALIGNMENT
from convserve.protos.v1 import convserve_pb2 as pb

_Result = TypeVar("_Result")

# In a span, this stands for the lane's bounce buffer, which is not known yet. No region has this number.
_BOUNCE = 0


class SharedMemoryTransport(Transport):
    def __init__(self, channel: GrpcChannel, config: ClientConfig) -> None:
        self._channel = channel
        self._enabled = config.shared_memory and sys.platform == "linux"
        # By process id. If several threads attach at once, the first to finish wins.
        self._pools: dict[int, LanePool] = {}

    def run(self, call: TensorCall, header: bytes, deadline: Deadline) -> bool:
        return self._enabled and bool(self._with_pool(partial(_run, call, header), deadline))

    def allocate(self, spec: TensorSpec, deadline: Deadline) -> Array | None:
        return self._with_pool(lambda pool, expires_at: pool.allocate(spec, expires_at), deadline)

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.close(PooledLane.abort)

    def after_fork_in_child(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close(PooledLane.close_in_child)

    def _with_pool(self, work: Callable[[LanePool, float | None], _Result], deadline: Deadline) -> _Result | None:
        """Runs `work`, attaching first if needed. Returns None if this process cannot share memory with the server."""
        while self._enabled:
            existing = self._pools.get(os.getpid())
            pool = existing or self._attach(deadline)
            if pool is None:
                break
            try:
                return work(pool, deadline.expires_at)
            except NotRetryableError:
                self._discard(pool)
                raise
            except (TimeoutError, ConvError):
                raise
            except OSError as error:
                if error.errno in (errno.EMFILE, errno.ENFILE):
                    break
                self._discard(pool)
                # Attach again only if the lane was found closed before the request left.
                if not (existing and isinstance(error, BrokenPipeError | ConnectionRefusedError)):
                    address = self._channel.address
                    raise UnavailableError(f"the convserve server at {address} has stopped: {error}") from None
        return None

    def _discard(self, pool: LanePool) -> None:
        """Drops a pool after one of its lanes has broken, unless this client aborted that lane itself."""
        if self._channel.is_closed or ((scope := current_scope()) and scope.cancelled):
            raise CancelledError("the call was cancelled, or its client closed") from None
        if self._pools.get(os.getpid()) is pool:
            self._pools.pop(os.getpid(), None)

    def _attach(self, deadline: Deadline) -> LanePool | None:
        offer = self._channel.unary("Attach", pb.AttachRequest(), pb.AttachReply, deadline)
        try:
            if offer.socket.startswith(LANE_SOCKET_PREFIX):
                pool = self._pools.setdefault(os.getpid(), LanePool(offer, deadline.expires_at))
                if self._channel.is_closed:
                    self.close()
                    raise CancelledError("this client was closed during the call")
                return pool
        except TimeoutError:
            raise
        except OSError:
            pass  # The server is on another host, or in another container.
        self._enabled = False
        return None


def _run(call: TensorCall, header: bytes, pool: LanePool, expires_at: float | None) -> bool:
    """Gives each operand and result a span. Returns False if those that need a bounce buffer do not fit in one."""
    specs = [*call.upload_specs, *[download.spec for download in call.downloads]]
    outs = [None if call.overwrites_operand else download.out for download in call.downloads]
    spans, bounce_bytes = [], 0
    for spec, array in zip(specs, [*call.arrays, *outs], strict=True):
        span = pool.span_of(array) if pool.array_regions else None
        spans.append(span or (_BOUNCE, bounce_bytes))
        if span is None:
            bounce_bytes += -(-max(spec.nbytes, 1) // SPAN_ALIGNMENT) * SPAN_ALIGNMENT
    if bounce_bytes > MAX_BOUNCE_BYTES:
        return False
    lane = pool.acquire(expires_at)
    try:
        if bounce_bytes and not pool.reserve_bounce_buffer(lane, bounce_bytes, expires_at):
            return False
        on_cancel(lane.abort)
        _exchange(lane, call, spans, header, expires_at)
        return True
    finally:
        on_cancel(None)
        pool.release(lane)


def _exchange(lane: PooledLane, call: TensorCall, spans: list[Span], header: bytes, expires_at: float | None) -> None:
    bounce, operands = lane.bounce_buffer, len(call.arrays)
    for array, spec, (region, offset) in zip(call.arrays, call.upload_specs, spans, strict=False):
        if region == _BOUNCE and bounce is not None:
            copy_into(bounce.view(offset, spec), array)
    header += _encode_spans(tuple(spans), operands, _BOUNCE if bounce is None else bounce.number)
    try:
        call.receive(lane.exchange(header, expires_at))
    except DeadlineExceededError:
        # The worker may still be running this call, and would write to the bounce buffer during a later one.
        lane.abort()
        raise
    except ConnectionResetError as error:
        if any(region != _BOUNCE for region, _ in spans[operands:]):
            raise NotRetryableError(
                "the connection ended during the call, which is not repeated: its worker may still write to the "
                "shared `out`. Use another array from now on"
            ) from error
        raise
    for download, (region, offset) in zip(call.downloads, spans[operands:], strict=True):
        if region == _BOUNCE and bounce is not None:
            if download.buffer is None:
                download.buffer = np.empty(download.spec.shape, download.spec.dtype.numpy)
            copy_into(download.buffer, bounce.view(offset, download.spec))


@lru_cache(maxsize=1024)
def _encode_spans(spans: tuple[Span, ...], operands: int, bounce: int) -> bytes:
    messages = [pb.Span(region=bounce if region == _BOUNCE else region, offset=offset) for region, offset in spans]
    return pb.Request(operands=messages[:operands], results=messages[operands:]).SerializeToString()
