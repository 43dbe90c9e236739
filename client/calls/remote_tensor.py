"""The handle of a tensor that stays on the server."""

from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np

from convserve.client.common.deadline import Deadline
from convserve.core.dtypes import Array, Shape, TensorSpec
from convserve.core.errors import InvalidArgumentError


@dataclass(frozen=True)
class Lease:
    """Where a tensor is. If `LeaseKeeper.add` made this object, the tensor lasts until the object is collected."""

    id: str
    address: str


class TensorOwner(Protocol):
    """What a `RemoteTensor` needs of the client that made it. It must be picklable."""

    def fetch(self, tensor: "RemoteTensor", out: Array | None, timeout: float | None) -> Array: ...

    def fetch_once(self, tensor: "RemoteTensor", deadline: Deadline) -> Any:
        """Fetches with no retry, for a call that is going to another server and has retries of its own."""

    def free(self, lease: Lease) -> None: ...

    def free_later(self, lease: Lease) -> None: ...


class RemoteTensor:
    """A tensor on the server. Any call accepts it in place of an array.

    It lasts until `free()`, until its client closes, or until this object is collected.
    """

    def __init__(self, owner: TensorOwner, lease: Lease, spec: TensorSpec, backup: Array | None = None) -> None:
        # These are hidden from users, not from the router, which replaces the lease when it restores the tensor.
        self._owner = owner
        self._lease = lease
        self._spec = spec
        # A copy of the elements, if the tensor was put with restore=True.
        self._backup = backup

    @property
    def id(self) -> str:
        """The server's id for the tensor, which changes when the tensor is restored."""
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
        return self._owner.fetch(self, out, timeout)

    def free(self) -> None:
        """Releases the server's memory. Freeing it again does nothing."""
        self._backup = None
        self._owner.free(self._lease)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a RemoteTensor cannot become an array without a copy")
        return np.asarray(self.numpy(), dtype)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.free()

    def __reduce__(self) -> tuple[Any, ...]:
        """An unpickled copy only borrows the tensor, which lasts as long as the original does."""
        return RemoteTensor, (self._owner, Lease(self.id, self._lease.address), self._spec, self._backup)

    def __copy__(self) -> Self:
        # A second object would not keep the lease.
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __repr__(self) -> str:
        # Where the server authenticates nobody, whoever has the id can read the tensor.
        return f"RemoteTensor(shape={self.shape}, dtype={self._spec.dtype})"


def free_later(tensor: RemoteTensor) -> None:
    """Frees it in the background. Dropping it may not, since an error's traceback can hold it until a collection."""
    tensor._owner.free_later(tensor._lease)


def check_remote(tensor: object) -> None:
    if not isinstance(tensor, RemoteTensor):
        raise InvalidArgumentError(f"tensor is {type(tensor).__name__}; give a RemoteTensor")
