"""Resident tensors: their ids, leases and byte budget, and the form in which each is stored."""

import time
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass, field

from convserve.core.dtypes import TensorSpec
from convserve.core.errors import TensorNotFoundError, TooLargeError
from convserve.core.units import format_bytes
from convserve.server.ledger import Tally
from convserve.server.memory import Block, DeviceMemory
from convserve.server.tasks import new_tensor_id
from convserve.server.transposition import Transposition

# So that the budget bounds the number of tensors too.
_LEAST_CHARGE = 512
_MOST_TRANSFORMS_PER_FILTER = 8
# Transformed filters may take this share of the budget, on top of it.
_TRANSFORMED_SHARE = 0.25


@dataclass
class Resident:
    spec: TensorSpec
    block: Block
    expires: float
    # How the block differs from what the client sees.
    form: Transposition | None = None
    # Of a filter, by the plan that made each.
    transformed: dict[Hashable, Block] = field(default_factory=dict)


class ResidentTensors:
    """Work on the device is in order, so a block may be reused as soon as its last use is enqueued."""

    def __init__(self, memory: DeviceMemory, generation: int, budget: int, lease_seconds: float, held: Tally) -> None:
        self._memory = memory
        self._generation = generation
        self.budget = budget
        self._lease_seconds = lease_seconds
        self._held = held
        self._transformed_bytes = 0
        # The next to expire comes first.
        self._by_id: OrderedDict[str, Resident] = OrderedDict()

    def use(self, tensor_id: str) -> Resident:
        """Starts its lease anew."""
        if tensor := self._by_id.get(tensor_id):
            tensor.expires = time.monotonic() + self._lease_seconds
            self._by_id.move_to_end(tensor_id)
            return tensor
        generation, dash, _ = tensor_id.partition("-")
        if dash and generation.isdigit() and generation != str(self._generation):
            raise TensorNotFoundError("the resident tensor was lost when the worker restarted; put it again")
        raise TensorNotFoundError(
            f"no resident tensor has this id: it was freed, went {self._lease_seconds:g} s without use or "
            "renewal, or belongs to another run of the server"
        )

    def renew(self, tensor_id: str) -> bool:
        return tensor_id in self._by_id and bool(self.use(tensor_id))

    def create(self, spec: TensorSpec, form: Transposition | None = None) -> tuple[str, int]:
        """The id and the address of a new tensor."""
        require_room(spec, int(self._held.total()), self.budget)
        block, tensor_id = self._memory.borrow(spec.nbytes), new_tensor_id(self._generation, spec)
        self._by_id[tensor_id] = Resident(spec, block, time.monotonic() + self._lease_seconds, form)
        self._held.add(_charge(spec))
        return tensor_id, block.address

    def room_for_transformed(self, tensor: Resident, plan: Hashable, nbytes: int) -> Block | None:
        """None if there is no room to spare. The caller fills it, or else calls `drop_transformed`."""
        if len(tensor.transformed) == _MOST_TRANSFORMS_PER_FILTER:
            self.drop_transformed(tensor, next(iter(tensor.transformed)))
        if self._transformed_bytes + nbytes > _TRANSFORMED_SHARE * self.budget:
            return None
        try:
            block = tensor.transformed[plan] = self._memory.borrow(nbytes)
        except TooLargeError:
            return None
        self._transformed_bytes += block.nbytes
        return block

    def drop_transformed(self, tensor: Resident, plan: Hashable) -> None:
        block = tensor.transformed.pop(plan)
        self._transformed_bytes -= block.nbytes
        self._memory.give_back(block)

    def free(self, tensor_id: str) -> None:
        if tensor := self._by_id.pop(tensor_id, None):
            self._held.add(-_charge(tensor.spec))
            self._memory.give_back(tensor.block)
            for plan in list(tensor.transformed):
                self.drop_transformed(tensor, plan)

    def expire(self, moment: float) -> None:
        while self._by_id and self._by_id[oldest := next(iter(self._by_id))].expires <= moment:
            self.free(oldest)


def require_room(spec: TensorSpec, held_bytes: int, budget: int) -> None:
    if held_bytes + _charge(spec) > budget:
        raise TooLargeError(
            f"a tensor of {format_bytes(spec.nbytes)} does not fit beside the {format_bytes(held_bytes)} "
            f"already resident: the server's resident_bytes limit is {format_bytes(budget)}"
        )


def _charge(spec: TensorSpec) -> int:
    return max(spec.nbytes, _LEAST_CHARGE)
