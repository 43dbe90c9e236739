"""Tensors that stay on the server, and the thread that keeps their leases."""

import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from convserve.core.dtypes import Array, Shape, TensorSpec
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.protos.v1 import convserve_pb2 as pb

if TYPE_CHECKING:
    from convserve.client.connection import Connection

_RENEWALS_PER_LEASE = 4
_PATIENCE_SECONDS = 5.0


class RemoteTensor:
    """A tensor on the server. It goes wherever an array goes.

    It lasts until `free()`, until its client closes, or until this object is collected.
    """

    def __init__(
        self,
        tensor_id: str,
        spec: TensorSpec,
        leases: "Leases",
        fetch: Callable[["RemoteTensor", Any, Any], Array],
    ) -> None:
        self._id = tensor_id
        self._spec = spec
        self._leases = leases
        self._fetch = fetch

    @property
    def id(self) -> str:
        return self._id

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
        return self._fetch(self, out, timeout)

    def free(self) -> None:
        """Releases the server's memory. A repeat does nothing."""
        self._leases.free([self._id])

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
        return _borrow, (self._id, self._spec, self._fetch)

    def __copy__(self) -> Self:
        # A second object would not keep the lease.
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        # The id is a secret: whoever has it can read the tensor.
        return f"RemoteTensor(shape={self.shape}, dtype={self._spec.dtype})"


def require_remote(tensor: object) -> None:
    if not isinstance(tensor, RemoteTensor):
        raise InvalidArgumentError(f"tensor is {type(tensor).__name__}; give a RemoteTensor")


def _borrow(tensor_id: str, spec: TensorSpec, fetch: Any) -> RemoteTensor:
    return RemoteTensor(tensor_id, spec, fetch.__self__._leases, fetch)


class Leases:
    """One client's tensors in one process. A forked child may use its parent's, but does not keep or free them."""

    _keeping: bool

    def __init__(self, connection: "Connection") -> None:
        self._connection = connection
        self._reset()
        _all_leases.add(self)

    def hold(self, tensor: RemoteTensor, lease_seconds: float) -> None:
        with self._lock:
            self._ids.add(tensor.id)
            self._period = lease_seconds / _RENEWALS_PER_LEASE
            if not self._keeping:
                self._keeping = True
                threading.Thread(target=self._keep, name="convserve-leases", daemon=True).start()
        # Collection can interrupt anything, so the finalizer takes no lock and makes no call.
        weakref.finalize(tensor, self._dropped.put, tensor.id).atexit = False

    def free(self, ids: list[str]) -> None:
        with self._lock:
            self._ids.difference_update(ids)
        # No longer renewed, they end with their lease if the server cannot be told.
        with suppress(ConvError):
            self._connection.unary("Free", pb.FreeRequest(ids=ids), pb.FreeReply, _PATIENCE_SECONDS)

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
                    self._connection.unary("Renew", pb.RenewRequest(ids=self._held()), pb.RenewReply, _PATIENCE_SECONDS)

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
