"""The programs on a device: their weights and the most recently used shapes. All can be rebuilt from disk."""

import itertools
import os
from collections import Counter, OrderedDict
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convserve.core.errors import StorageError
from convserve.core.graph import Operator
from convserve.core.problem import StorageOrder
from convserve.server.common.alignment import ALIGNMENT, aligned
from convserve.server.engines.device import Device
from convserve.server.memory.pool import Block, MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.programs.file_format import ProgramFile, file_stamp
from convserve.server.runtime.batch_sizes import ReadyShape
from convserve.server.runtime.executable import Executable
from convserve.server.tasks import RunProgram

# Requests wait while a part is read, checked and transposed.
_UPLOAD_PART_BYTES = 2**19


class _Weights(NamedTuple):
    block: Block
    addresses: list[int]
    # The files that calls have named for these weights, with the state in which each was last seen.
    paths: dict[str, tuple[int, ...]]
    # For a file that is still being loaded, where it will be moved to.
    moves: dict[str, str]


class ProgramCache:
    def __init__(
        self, device: Device, memory: MemoryPool, metrics: DeviceMetrics, max_shapes: int, max_bytes: int
    ) -> None:
        self._device, self._memory, self._metrics = device, memory, metrics
        self._max_shapes, self.max_bytes = max_shapes, max_bytes
        self._shapes: OrderedDict[str, ReadyShape] = OrderedDict()
        # By the program's digest. Weights stay as long as one of their executables does, or is being built.
        self._weights: dict[str, _Weights] = {}
        self._builds = Counter[str]()
        # Raised when a call may get another executable.
        self.revision = 0

    def __contains__(self, shape: ReadyShape) -> bool:
        return self._shapes.get(shape.key) is shape

    @property
    def is_full(self) -> bool:
        return len(self._shapes) >= self._max_shapes or self.free_bytes <= 0

    @property
    def free_bytes(self) -> int:
        weights = sum(each.block.nbytes for each in self._weights.values())
        executables = sum(shape.nbytes for shape in self._shapes.values())
        return self.max_bytes - weights - executables

    @property
    def has_loads(self) -> bool:
        """Whether a new version is being warmed. Until it replaces the earlier one, the cache may hold both."""
        return any(weights.moves for weights in self._weights.values())

    def bytes_unused_since(self, moment: float) -> int:
        return sum(shape.nbytes for shape in self._shapes.values() if shape.used_at < moment)

    def make_first_to_go(self, shape: ReadyShape) -> None:
        self._shapes.move_to_end(shape.key, last=False)

    def find(self, task: RunProgram) -> ReadyShape | None:
        return self._shapes.get(task.sample_key) or self._shapes.get(task.key)

    def touch(self, shape: ReadyShape, path: str) -> None:
        if shape in self:
            self._shapes.move_to_end(shape.key)
            self._weights[shape.task.digest].paths.setdefault(path, ())

    def follow_move(self, task: RunProgram, final_path: str) -> None:
        if weights := self._weights.get(task.digest):
            weights.paths.setdefault(task.path, ())
            weights.moves[task.path] = final_path

    def paths_of(self, digest: str) -> list[str]:
        weights = self._weights.get(digest)
        return [*weights.paths, *weights.moves.values()] if weights else []

    @contextmanager
    def holding_weights(self, digest: str) -> Iterator[None]:
        self._builds[digest] += 1
        try:
            yield
        finally:
            self._builds -= Counter([digest])
            self._drop_unused_weights()

    def upload_weights(self, file: ProgramFile, storage: StorageOrder) -> Generator[None, None, None]:
        """Yields after each part. It does nothing if they are there."""
        graph, digest = file.header.graph, file.header.digest
        if digest in self._weights:
            return
        owners = [node for node in graph.nodes for _ in node.weights(graph.dtype)]
        *offsets, nbytes = itertools.accumulate((aligned(spec.nbytes) for spec in graph.weights), initial=0)
        block = self._memory.allocate(nbytes + ALIGNMENT)
        try:
            for number, offset, array in file.weights(_UPLOAD_PART_BYTES):
                is_filter = owners[number].operator is not Operator.CONSTANT and array.ndim > 2
                is_moved = is_filter and storage is StorageOrder.CHANNELS_LAST
                stored = np.ascontiguousarray(np.moveaxis(array, 1, -1)) if is_moved else array
                self._device.upload(block.address + offsets[number] + offset, stored.ctypes.data, stored.nbytes)
                self._device.synchronize()
                yield
        except BaseException:
            self._memory.free(block)
            raise
        self._weights[digest] = _Weights(block, [block.address + offset for offset in offsets], {}, {})

    def weight_addresses(self, digest: str) -> list[int]:
        return self._weights[digest].addresses

    def put(self, task: RunProgram, is_separable: bool, executable: Executable) -> ReadyShape:
        """The cache may then be over its limits, until `trim`."""
        shape = self.find(task) or ReadyShape(task, is_separable)
        self._shapes[shape.key] = shape
        self.touch(shape, task.path)
        if earlier := shape.executables.pop(executable.size, None):
            executable.runs = earlier.runs
            earlier.close()
        shape.executables[executable.size] = executable
        self.revision += 1
        self._metrics.program_builds.add(1)
        return shape

    def trim(self) -> None:
        """The latest shape stays, however large it is."""
        while len(self._shapes) > 1 and (len(self._shapes) > self._max_shapes or self.free_bytes < 0):
            self.drop(next(iter(self._shapes.values())))

    def drop(self, shape: ReadyShape, only: Executable | None = None) -> None:
        for executable in list(shape.executables.values()):
            if only in (None, executable):
                shape.executables.pop(executable.size).close()
        if not shape.executables and shape in self:
            del self._shapes[shape.key]
        self.revision += 1
        self._drop_unused_weights()

    def drop_all(self) -> None:
        for shape in list(self._shapes.values()):
            self.drop(shape)

    def drop_removed(self) -> None:
        """Drops the programs that no file holds any more."""
        for digest, weights in list(self._weights.items()):
            for path, stamp in list(weights.paths.items()):
                if not (seen := _stamp_if_it_holds(digest, path, stamp)):
                    del weights.paths[path]
                    path = weights.moves.pop(path, "")
                    seen = _stamp_if_it_holds(digest, path, ()) if path else None
                if seen:
                    weights.paths[path] = seen
            for shape in [each for each in self._shapes.values() if each.task.digest == digest and not weights.paths]:
                self.drop(shape)

    def _drop_unused_weights(self) -> None:
        for digest in self._weights.keys() - self._builds.keys() - {each.task.digest for each in self._shapes.values()}:
            self._memory.free(self._weights.pop(digest).block)
        self._metrics.program_bytes.set(self.max_bytes - self.free_bytes)


def _stamp_if_it_holds(digest: str, path: str, known: tuple[int, ...]) -> tuple[int, ...] | None:
    with suppress(OSError, StorageError):
        if file_stamp(os.stat(path)) == known:
            return known
        with ProgramFile(Path(path)) as file:
            return file.stamp if file.header.digest == digest else None
    return None
