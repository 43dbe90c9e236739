"""Tensors that stay on the server, and the thread that keeps their leases."""

import os
import queue
import threading
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from convserve.client.common.deadline import Deadline
from convserve.core.dtypes import Array, Shape, TensorSpec
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.protos.v1 import convserve_pb2 as pb

if TYPE_CHECKING:
    from convserve.client.api import Client
    from convserve.client.transport.connection import Connection

_RENEWALS_PER_LEASE = 4
_PATIENCE_SECONDS = 5.0


@dataclass(frozen=True)
class Lease:
    """Where a tensor is. One that `Leases.hold` has made keeps it there until the object is collected."""

    id: str
    address: str


class RemoteTensor:
    """A tensor on the server. It goes wherever an array goes.

    It lasts until `free()`, until its client closes, or until this object is collected.
    """

    def __init__(self, client: "Client", lease: Lease, spec: TensorSpec, copy: Array | None = None) -> None:
        self._client = client
        self._lease = lease
        self._spec = spec
        # To put it again from, if it was put with restore=True.
        self._copy = copy

    @property
    def id(self) -> str:
        """It changes when the tensor is restored."""
        return self._lease.id

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._spec.dtype.numpy

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def nbytes(self) -> int:
        return self._spec.nbytes

    def numpy(self, *, out: Array | None = None, timeout: float | None = None) -> Array:
        """Fetches the elements. The tensor stays on the server."""
        return self._client.fetch(self, out=out, timeout=timeout)

    def free(self) -> None:
        """Releases the server's memory. A repeat does nothing."""
        self._copy = None
        self._client._release(self._lease)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a RemoteTensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def __reduce__(self) -> tuple[Any, ...]:
        """The copy borrows the tensor, which lasts only as long as the original does."""
        return RemoteTensor, (self._client, Lease(self.id, self._lease.address), self._spec, self._copy)

    def __copy__(self) -> Self:
        # A second object would not keep the lease.
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        # Where the server authenticates nobody, whoever has the id can read the tensor.
        return f"RemoteTensor(shape={self.shape}, dtype={self._spec.dtype})"


def check_remote(tensor: object) -> None:
    if not isinstance(tensor, RemoteTensor):
        raise InvalidArgumentError(f"tensor is {type(tensor).__name__}; give a RemoteTensor")


class Leases:
    """One client's tensors in one process. A forked child may use its parent's, but does not keep or free them."""

    _keeping: bool

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._reset()
        _all_leases.add(self)

    def hold(self, tensor_id: str, lease_seconds: float) -> Lease:
        lease = Lease(tensor_id, self._connection.channel.address)
        with self._lock:
            self._ids.add(tensor_id)
            self._period = lease_seconds / _RENEWALS_PER_LEASE
            if not self._keeping:
                self._keeping = True
                threading.Thread(target=self._keep, name="convserve-leases", daemon=True).start()
        # Collection can interrupt anything, so the finalizer takes no lock and makes no call.
        weakref.finalize(lease, self._dropped.put, tensor_id).atexit = False
        return lease

    def free(self, ids: list[str]) -> None:
        with self._lock:
            self._ids.difference_update(ids)
        # No longer renewed, they end with their lease if the server cannot be told.
        with suppress(ConvError):
            self._connection.channel.unary(
                "Free", pb.FreeRequest(ids=ids), pb.FreeReply, Deadline.after(_PATIENCE_SECONDS)
            )

    def close(self) -> None:
        if ids := self._held():
            self.free(ids)
        self._dropped.put("")

    def _held(self) -> list[str]:
        with self._lock:
            return list(self._ids)

    def _keep(self) -> None:
        renewed = time.monotonic()
        while True:
            with suppress(queue.Empty):
                first = self._dropped.get(timeout=max(renewed + self._period - time.monotonic(), 0))
                dropped = {first, *(self._dropped.get() for _ in range(self._dropped.qsize()))}
                if ids := list(dropped.intersection(self._held())):
                    self.free(ids)
            with self._lock:
                if not self._ids:
                    self._keeping = False
                    return
            if time.monotonic() >= renewed + self._period:
                renewed = time.monotonic()
                with suppress(ConvError):
                    request = pb.RenewRequest(ids=self._held())
                    self._connection.channel.unary("Renew", request, pb.RenewReply, Deadline.after(_PATIENCE_SECONDS))

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._ids: set[str] = set()
        self._dropped: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._keeping = False
        self._period = 0.0


def _disown_after_fork() -> None:
    for leases in _all_leases:
        leases._reset()


_all_leases: weakref.WeakSet[Leases] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_after_fork)
