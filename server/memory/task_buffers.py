"""One task's device buffers: uploads, transposes and downloads its operands."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, cast

from convserve.core.dtypes import TensorSpec
from convserve.server.engines.device import Device
from convserve.server.engines.strided_copy import Copier
from convserve.server.memory.pool import Block, MemoryPool
from convserve.server.memory.resident import ResidentTensor, ResidentTensors
from convserve.server.memory.transposition import Transposition
from convserve.server.tasks import TaskContext


class HostOperand(NamedTuple):
    address: int


class DeviceOperand(NamedTuple):
    """Device memory that is the caller's. Plans use it in place."""

    address: int


class ResidentOperand(NamedTuple):
    tensor_id: str


# Where one of a task's inputs or results is.
Operand = HostOperand | DeviceOperand | ResidentOperand
# A range of a tensor's bytes.
Part = tuple[int, int]


@dataclass
class Recording:
    """What one run enqueued, and what must stay as it is for that to be enqueued again."""

    # Of the runtime as a whole; see `Replays`.
    revision: int
    actions: list[Callable[[], None]] = field(default_factory=list)
    # The addresses of the blocks that it took from the pool, and gave back.
    scratch: set[int] = field(default_factory=set)
    # The id, the tensor and its revision.
    tensors: set[tuple[str, ResidentTensor, int]] = field(default_factory=set)


class TaskBuffers:
    """A context that waits for the device when it ends, since the caller may then reuse its operands' memory."""

    def __init__(
        self,
        device: Device,
        memory: MemoryPool,
        tensors: ResidentTensors,
        transposer: Callable[[Transposition], Copier],
        operands: Sequence[Operand],
        context: TaskContext,
        recording: Recording | None = None,
    ) -> None:
        self._recording = recording
        self._owner = context.owner
        self.waits = context.waits
        self._device = device
        self._memory = memory
        self._tensors = tensors
        self._transposer = transposer
        self._operands = operands
        self._uploaded: dict[int, int] = {}
        self._acquired: list[Block] = []
        self._created: list[str] = []

    def __enter__(self) -> "TaskBuffers":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        if self.waits or failure:
            self._device.synchronize()
        if self._recording:
            self._recording.scratch = {block.address for block in self._acquired}
        # In reverse, so that the next such task gets the same addresses, for which its plan is set up.
        for block in reversed(self._acquired):
            self._memory.release(block)
        if failure:
            for tensor_id in self._created:
                self._tensors.free(tensor_id)

    def resident(self, index: int) -> ResidentTensor | None:
        operand = self._operands[index]
        if not isinstance(operand, ResidentOperand):
            return None
        tensor = self._tensors.use(operand.tensor_id, self._owner)
        if self._recording:
            self._recording.tensors.add((operand.tensor_id, tensor, tensor.revision))
        return tensor

    def enqueue(self, action: Callable[..., None], *arguments: object) -> None:
        """For work that each run of the task needs."""
        action(*arguments)
        if self._recording:
            self._recording.actions.append(partial(action, *arguments))

    def input(self, index: int, nbytes: int, transposition: Transposition | None = None) -> int:
        """The device address of an input, in the wanted layout. A resident tensor then keeps that layout."""
        if tensor := self.resident(index):
            if tensor.transposition != transposition:
                self._rearrange(tensor, transposition)
            return tensor.block.address
        if index not in self._uploaded:
            address = self._uploaded[index] = self.output(index, nbytes)
            self.upload(index, address, (0, nbytes))
        return self._transposed(self._uploaded[index], nbytes, transposition)

    def upload(self, index: int, address: int, part: Part) -> None:
        self._copy(index, self._device.upload, address, self._address(index), part)

    def partial_input(self, index: int, nbytes: int, part: Part) -> int:
        """Uploads a part and zeroes the rest, since the host's memory there may hold another client's bytes."""
        address = self.scratch(nbytes)
        self._device.fill(address, 0, nbytes)
        self.upload(index, address, part)
        return address

    def output(self, index: int, nbytes: int) -> int:
        is_in_place = self._device.shares_host_memory or type(self._operands[index]) is DeviceOperand
        return self._address(index) if is_in_place else self.scratch(nbytes)

    def scratch(self, nbytes: int) -> int:
        self._acquired.append(self._memory.acquire(nbytes))
        return self._acquired[-1].address

    def create(self, spec: TensorSpec, transposition: Transposition | None = None) -> tuple[str, int]:
        tensor_id, address = self._tensors.create(spec, transposition, self._owner)
        self._created.append(tensor_id)
        return tensor_id, address

    def in_client_layout(self, address: int, nbytes: int, transposition: Transposition | None) -> int:
        return self._transposed(address, nbytes, transposition and transposition.inverse)

    def download(self, index: int, address: int, part: Part) -> None:
        self._copy(index, self._device.download, self._address(index), address, part)

    def _copy(self, index: int, across_the_bus: Callable[..., None], target: int, source: int, part: Part) -> None:
        start, end = part
        if target != source and start < end:
            copy = self._device.copy_bytes if type(self._operands[index]) is DeviceOperand else across_the_bus
            self.enqueue(copy, target + start, source + start, end - start)

    def _address(self, index: int) -> int:
        return cast("HostOperand | DeviceOperand", self._operands[index]).address

    def _transposed(self, address: int, nbytes: int, transposition: Transposition | None) -> int:
        if transposition is None:
            return address
        target = self.scratch(nbytes)
        self.enqueue(self._transposer(transposition), target, address, 0)
        return target

    def _rearrange(self, tensor: ResidentTensor, transposition: Transposition | None) -> None:
        address = tensor.block.address
        for step in (tensor.transposition and tensor.transposition.inverse, transposition):
            address = self._transposed(address, tensor.spec.nbytes, step)
        # The old block lasts until the task ends, since the same tensor may be another operand in the old layout.
        self._acquired[-1], tensor.block = tensor.block, self._acquired[-1]
        tensor.transposition = transposition
        tensor.revision += 1
