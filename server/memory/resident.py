"""Resident tensors: their ids, their leases, their byte budget, and the layout in which each is stored."""

import math
import secrets
import time
from collections import OrderedDict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import TensorNotFoundError, TooLargeError
from convserve.server.limits import require_room, resident_charge
from convserve.server.memory.pool import Block, MemoryPool
from convserve.server.memory.transposition import Transposition
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.tasks import new_tensor_id

_MAX_TRANSFORMS_PER_FILTER = 8
# Transformed filters may take this share of the budget, on top of it.
_TRANSFORMED_SHARE = 0.25


@dataclass(eq=False)
class ResidentTensor:
    spec: TensorSpec
    block: Block
    expires: float
    owner: str
    # How the block differs from what the client sees.
    transposition: Transposition | None = None
    # A filter's transformed copies, by the plan that made each.
    transformed: dict[Hashable, Block] = field(default_factory=dict)
    # Raised when one of its blocks is given up.
    revision: int = 0


class ResidentTensors:
    """Work on the device is in order, so a block may be reused as soon as its last use is enqueued."""

    def __init__(self, memory: MemoryPool, budget: int, lease_seconds: float, metrics: DeviceMetrics) -> None:
        self._memory = memory
        self._budget = budget
        self._lease_seconds = lease_seconds
        self._held, self._count = metrics.resident_bytes, metrics.resident_tensors
        self._transformed_bytes = 0
        self.worker_id = secrets.token_hex(6)
        # The next to expire comes first.
        self._by_id: OrderedDict[str, ResidentTensor] = OrderedDict()

    def use(self, tensor_id: str, owner: str = "") -> ResidentTensor:
        """Returns the tensor, and renews its lease."""
        if not self.renew(tensor_id, owner):
            causes = f"went {self._lease_seconds:g} s without use or renewal, or belongs to another identity"
            if self._lease_seconds == math.inf:
                causes = "or belongs to a server, another process or another embedded client"
            raise TensorNotFoundError(f"no resident tensor has this id: it was freed, {causes}")
        return self._by_id[tensor_id]

    def renew(self, tensor_id: str, owner: str) -> bool:
        tensor = self._by_id.get(tensor_id)
        if tensor is None or tensor.owner != owner:
            return False
        tensor.expires = time.monotonic() + self._lease_seconds
        self._by_id.move_to_end(tensor_id)
        return True

    def create(self, spec: TensorSpec, transposition: Transposition | None = None, owner: str = "") -> tuple[str, int]:
        """Returns the id and the address of a new tensor."""
        self._require_room(spec)
        block, tensor_id = self._memory.acquire(spec.nbytes), new_tensor_id(self.worker_id, spec)
        self._by_id[tensor_id] = ResidentTensor(
            spec, block, time.monotonic() + self._lease_seconds, owner, transposition
        )
        self._held.add(resident_charge(spec))
        self._count.add(1)
        return tensor_id, block.address

    @contextmanager
    def charged(self, nbytes: int) -> Iterator[None]:
        """Counts other memory that a client holds against the same budget."""
        self._require_room(TensorSpec(DType.UINT8, (nbytes,)))
        self._held.add(nbytes)
        try:
            yield
        finally:
            self._held.add(-nbytes)

    def room_for_transformed(self, tensor: ResidentTensor, plan: Hashable, nbytes: int) -> Block | None:
        """A block for a transformed filter, or None. The caller fills it, or calls `drop_transformed`."""
        if len(tensor.transformed) == _MAX_TRANSFORMS_PER_FILTER:
            self.drop_transformed(tensor, next(iter(tensor.transformed)))
        if self._transformed_bytes + nbytes > _TRANSFORMED_SHARE * self._budget:
            return None
        try:
            block = tensor.transformed[plan] = self._memory.acquire(nbytes)
        except TooLargeError:
            return None
        self._transformed_bytes += block.nbytes
        return block

    def drop_transformed(self, tensor: ResidentTensor, plan: Hashable) -> None:
        block = tensor.transformed.pop(plan)
        tensor.revision += 1
        self._transformed_bytes -= block.nbytes
        self._memory.release(block)

    def drop_all_transformed(self) -> None:
        for tensor in self._by_id.values():
            for plan in list(tensor.transformed):
                self.drop_transformed(tensor, plan)

    def free(self, tensor_id: str) -> None:
        if tensor := self._by_id.pop(tensor_id, None):
            self._held.add(-resident_charge(tensor.spec))
            self._count.add(-1)
            self._memory.release(tensor.block)
            for plan in list(tensor.transformed):
                self.drop_transformed(tensor, plan)

    def expire(self, moment: float) -> None:
        while self._by_id and self._by_id[oldest := next(iter(self._by_id))].expires <= moment:
            self.free(oldest)

    def _require_room(self, spec: TensorSpec) -> None:
        require_room(spec, int(self._held.total()), self._budget)
