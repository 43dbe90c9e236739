"""Where one task's tensors are on the device, and in which form."""

from collections.abc import Callable, Sequence

from convserve.core.dtypes import TensorSpec
from convserve.server.engines.base import Copier, Engine
from convserve.server.memory.pool import Block, DeviceMemory
from convserve.server.memory.resident import Resident, ResidentTensors
from convserve.server.memory.transposition import Transposition

# The id of a resident tensor, or an address in host memory.
Location = str | int
# A range of a tensor's bytes.
Part = tuple[int, int]


class Placement:
    """A context that waits for the device when it ends, since no buffer may be handed on while that uses it."""

    def __init__(
        self,
        engine: Engine,
        memory: DeviceMemory,
        tensors: ResidentTensors,
        transposer: Callable[[Transposition], Copier],
        locations: Sequence[Location],
        owner: str,
    ) -> None:
        self._owner = owner
        self._engine = engine
        self._memory = memory
        self._tensors = tensors
        self._transposer = transposer
        self._locations = locations
        self._uploaded: dict[int, int] = {}
        self._borrowed: list[Block] = []
        self._created: list[str] = []

    def __enter__(self) -> "Placement":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        self._engine.synchronize()
        # In reverse, so that the next such task gets the same addresses, for which its plan is set up.
        for block in reversed(self._borrowed):
            self._memory.give_back(block)
        for tensor_id in self._created if failure else ():
            self._tensors.free(tensor_id)

    def resident(self, index: int) -> Resident | None:
        location = self._locations[index]
        return self._tensors.use(location, self._owner) if isinstance(location, str) else None

    def input(self, index: int, nbytes: int, form: Transposition | None = None) -> int:
        """A resident tensor stays in the form that it was last wanted in."""
        location = self._locations[index]
        if isinstance(location, str):
            tensor = self._tensors.use(location, self._owner)
            if tensor.form != form:
                self._rearrange(tensor, form)
            return tensor.block.address
        if index not in self._uploaded:
            address = self._uploaded[index] = self.output(index, nbytes)
            self.upload(index, address, (0, nbytes))
        return self._transposed(self._uploaded[index], nbytes, form)

    def upload(self, index: int, address: int, part: Part) -> None:
        (start, end), host = part, self._host(index)
        if address != host:
            self._engine.upload(address + start, host + start, end - start)

    def partial_input(self, index: int, nbytes: int, part: Part) -> int:
        """The rest is zeros, since the host's memory there may hold another client's bytes."""
        address = self.scratch(nbytes)
        self._engine.fill(address, 0, nbytes)
        self.upload(index, address, part)
        return address

    def output(self, index: int, nbytes: int) -> int:
        return self._host(index) if self._engine.traits.shares_host_memory else self.scratch(nbytes)

    def scratch(self, nbytes: int) -> int:
        self._borrowed.append(self._memory.borrow(nbytes))
        return self._borrowed[-1].address

    def create(self, spec: TensorSpec, form: Transposition | None = None) -> tuple[str, int]:
        tensor_id, address = self._tensors.create(spec, form, self._owner)
        self._created.append(tensor_id)
        return tensor_id, address

    def as_seen(self, address: int, nbytes: int, form: Transposition | None) -> int:
        """In the client's layout."""
        return self._transposed(address, nbytes, form and form.inverse)

    def deliver(self, index: int, address: int, part: Part) -> None:
        (start, end), host = part, self._host(index)
        if address != host:
            self._engine.download(host + start, address + start, end - start)

    def _host(self, index: int) -> int:
        return int(self._locations[index])

    def _transposed(self, address: int, nbytes: int, form: Transposition | None) -> int:
        if form is None:
            return address
        target = self.scratch(nbytes)
        self._transposer(form)(target, address, 0)
        return target

    def _rearrange(self, tensor: Resident, form: Transposition | None) -> None:
        address = tensor.block.address
        for step in (tensor.form and tensor.form.inverse, form):
            address = self._transposed(address, tensor.spec.nbytes, step)
        # The old block lasts until the task ends: the same tensor may be another operand, in that form.
        self._borrowed[-1], tensor.block, tensor.form = tensor.block, self._borrowed[-1], form
