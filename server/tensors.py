"""Resident tensors: their ids, leases and byte budget."""

import secrets
import threading
import time
from collections import OrderedDict
from dataclasses import dataclass

from convserve.core.dtypes import TensorSpec
from convserve.core.errors import TensorNotFoundError, TooLargeError
from convserve.core.units import format_bytes
from convserve.server.memory import Block, DeviceMemory

# So that the budget bounds the number of tensors too.
_LEAST_CHARGE = 512


@dataclass
class Resident:
    spec: TensorSpec
    block: Block
    expires: float


class ResidentTensors:
    """Any thread may use or free a tensor. Only the device thread reuses its memory, so never under a kernel."""

    def __init__(self, memory: DeviceMemory, generation: int, budget: int, lease_seconds: float) -> None:
        self._memory = memory
        self._prefix = f"{generation}-"
        self.budget = budget
        self.lease_seconds = lease_seconds
        self.held_bytes = 0
        self._lock = threading.Lock()
        # The next to expire comes first.
        self._by_id: OrderedDict[str, Resident] = OrderedDict()
        self._retired: list[Block] = []

    def use(self, tensor_id: str) -> Resident:
        """Starts its lease anew."""
        with self._lock:
            if tensor := self._by_id.get(tensor_id):
                tensor.expires = time.monotonic() + self.lease_seconds
                self._by_id.move_to_end(tensor_id)
                return tensor
        generation, dash, _ = tensor_id.partition("-")
        if dash and generation.isdigit() and not tensor_id.startswith(self._prefix):
            raise TensorNotFoundError("the resident tensor was lost when the worker restarted; put it again")
        raise TensorNotFoundError(
            f"no resident tensor has this id: it was freed, went {self.lease_seconds:g} s without use or "
            "renewal, or belongs to another run of the server"
        )

    def require_room(self, spec: TensorSpec) -> None:
        if self.held_bytes + _charge(spec) > self.budget:
            raise TooLargeError(
                f"a tensor of {format_bytes(spec.nbytes)} does not fit beside the {format_bytes(self.held_bytes)} "
                f"already resident: the server's resident_bytes limit is {format_bytes(self.budget)}"
            )

    def free(self, tensor_id: str) -> None:
        with self._lock:
            if tensor := self._by_id.pop(tensor_id, None):
                self._retire(tensor)

    def create(self, spec: TensorSpec) -> tuple[str, int]:
        """Device thread only. The id and the address of a new tensor."""
        self.reclaim()
        self.require_room(spec)
        block = self._memory.borrow(spec.nbytes)
        tensor_id = self._prefix + secrets.token_hex(16)
        with self._lock:
            self._by_id[tensor_id] = Resident(spec, block, time.monotonic() + self.lease_seconds)
            self.held_bytes += _charge(spec)
        return tensor_id, block.address

    def reclaim(self) -> None:
        """Device thread only. Takes back the memory of freed and expired tensors."""
        with self._lock:
            while self._by_id and next(iter(self._by_id.values())).expires <= time.monotonic():
                self._retire(self._by_id.popitem(last=False)[1])
            blocks, self._retired = self._retired, []
        for block in blocks:
            self._memory.give_back(block)

    def _retire(self, tensor: Resident) -> None:
        self.held_bytes -= _charge(tensor.spec)
        self._retired.append(tensor.block)


def _charge(spec: TensorSpec) -> int:
    return max(spec.nbytes, _LEAST_CHARGE)
