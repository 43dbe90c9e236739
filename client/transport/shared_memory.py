"""The shared-memory transport, for a server on this host. Tensors lie in shared regions, and headers cross a lane."""

import errno
import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

from convserve.client.calls.call import TensorCall
from convserve.client.common.cancellation import current_scope, on_cancel
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.gpu.array import GpuArray
from convserve.client.transport.base import NotRetryableError, Transport
from convserve.client.transport.channel import GrpcChannel
from convserve.client.transport.shm_lane import Spans
from convserve.client.transport.shm_pool import LanePool, Placement, PooledLane, Region, Span
from convserve.core.dtypes import TensorSpec
from convserve.core.errors import CancelledError, ConvError, DeadlineExceededError, UnavailableError
from convserve.core.messages import LANE_SOCKET_PREFIX
from convserve.core.records import MAX_HANDLES, SPAN_ALIGNMENT, pack_spans
from convserve.protos.v1 import convserve_pb2 as pb

_Result = TypeVar("_Result")


class SharedMemoryTransport(Transport):
    name = "shared_memory"

    def __init__(self, channel: GrpcChannel, config: ClientConfig) -> None:
        self._channel = channel
        self._enabled = config.shared_memory and sys.platform == "linux"
        # By process id. If several threads attach at once, the first to finish wins.
        self._pools: dict[int, LanePool] = {}

    def run(self, call: TensorCall, deadline: Deadline) -> bool:
        return self._enabled and bool(self._with_pool(partial(_run, call), deadline))

    def allocate(self, spec: TensorSpec, like: GpuArray | None, deadline: Deadline) -> Any:
        region = None if like else self._allocate_region(spec.nbytes, deadline)
        return region and region.view(0, spec)

    def close(self) -> None:
        if pool := self._pools.pop(os.getpid(), None):
            pool.close(PooledLane.abort)

    def after_fork_in_child(self) -> None:
        while self._pools:
            self._pools.popitem()[1].close(PooledLane.close_in_child)

    def _allocate_region(self, nbytes: int, deadline: Deadline) -> Region | None:
        return self._with_pool(lambda pool, deadline: pool.allocate(nbytes, deadline.expires_at), deadline)

    def _open_pool(self, offer: pb.AttachReply, deadline: Deadline) -> LanePool | None:
        return LanePool(offer, deadline.expires_at)

    def _with_pool(self, work: Callable[[LanePool, Deadline], _Result], deadline: Deadline) -> _Result | None:
        """Runs `work`, attaching first if needed. Returns None if this process cannot share memory with the server."""
        while self._enabled:
            existing = self._pools.get(os.getpid())
            pool = existing or self._attach(deadline)
            if pool is None:
                break
            try:
                return work(pool, deadline)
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
            if offer.socket.startswith(LANE_SOCKET_PREFIX) and (opened := self._open_pool(offer, deadline)):
                pool = self._pools.setdefault(os.getpid(), opened)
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


def _run(call: TensorCall, pool: LanePool, deadline: Deadline) -> bool:
    """Returns False if the tensors that need a bounce buffer do not fit in one."""
    shared = pool.spans_of(call) if pool.array_regions else ()
    lane = pool.acquire(deadline.expires_at)
    try:
        placement = lane.placements.get((call.prepared, shared)) or _place(call, shared, pool, lane, deadline)
        if placement is None:
            return False
        on_cancel(lane.abort)
        pool.copy_in(call, placement)
        _exchange(lane, call, placement, deadline)
        pool.copy_out(call, placement)
        return True
    finally:
        on_cancel(None)
        pool.release(lane)


def _place(
    call: TensorCall, shared: tuple[Span | None, ...], pool: LanePool, lane: PooledLane, deadline: Deadline
) -> Placement | None:
    """Gives each operand and result that is not in shared memory a span in the lane's bounce buffer."""
    specs, count = [*call.prepared.uploads.values(), *call.prepared.downloads], len(call.prepared.uploads)
    given = shared or (None,) * len(specs)
    sizes = [
        0 if span else -(-max(spec.nbytes, 1) // SPAN_ALIGNMENT) * SPAN_ALIGNMENT
        for spec, span in zip(specs, given, strict=True)
    ]
    *offsets, nbytes = itertools.accumulate(sizes, initial=0)
    if nbytes and not pool.reserve_bounce_buffer(lane, nbytes, deadline.expires_at):
        return None
    spans, views = list[Span](), list[Any]()
    for spec, span, offset in zip(specs, given, offsets, strict=True):
        bounce = cast(Region, lane.bounce_buffer)
        spans.append(span or (bounce.number, offset))
        views.append(None if span else bounce.view(offset, spec))
    messages = [pb.Span(region=region, offset=offset) for region, offset in spans]
    serialised = pb.Request(operands=messages[:count], results=messages[count:]).SerializeToString()
    if len(lane.placements) >= MAX_HANDLES:
        lane.placements.clear()
    placement = Placement(Spans(pack_spans(spans), serialised), views[:count], views[count:])
    lane.placements[call.prepared, shared] = placement
    return placement


def _exchange(lane: PooledLane, call: TensorCall, placement: Placement, deadline: Deadline) -> None:
    try:
        lane.run(call, placement.spans, deadline)
    except DeadlineExceededError:
        # The worker may still be running this call, and would write to the bounce buffer during a later one.
        lane.abort()
        raise
    except ConnectionResetError as error:
        if any(view is None for view in placement.results):
            raise NotRetryableError(
                "the connection ended during the call, which is not repeated: its worker may still write to the "
                "shared `out`. Use another array from now on"
            ) from error
        raise
