"""The programs on a device: their weights and the most recently used executables. All can be rebuilt from disk."""

import itertools
import os
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from convserve.core.dtypes import TensorSpec
from convserve.core.errors import StorageError
from convserve.core.graph import Operator
from convserve.core.options import Policy
from convserve.core.problem import StorageOrder
from convserve.server.common.alignment import ALIGNMENT, aligned
from convserve.server.engines.device import Device
from convserve.server.memory.pool import Block, MemoryPool
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.programs.file_format import ProgramFile, file_stamp
from convserve.server.runtime.executable import Executable


class Key(NamedTuple):
    digest: str
    inputs: tuple[TensorSpec, ...]
    policy: Policy


@dataclass
class _Weights:
    block: Block
    addresses: list[int]
    # The files that calls have named for these weights, with the state in which each was last seen.
    paths: dict[str, tuple[int, ...]] = field(default_factory=dict)


class ProgramCache:
    def __init__(
        self, device: Device, memory: MemoryPool, metrics: DeviceMetrics, max_executables: int, max_bytes: int
    ) -> None:
        self._device, self._memory, self._metrics = device, memory, metrics
        self._max_executables, self._max_bytes = max_executables, max_bytes
        self._executables: OrderedDict[Key, Executable] = OrderedDict()
        # By the program's digest. Weights stay as long as one of their executables does.
        self._weights: dict[str, _Weights] = {}

    def get(self, key: Key, path: str) -> Executable | None:
        if executable := self._executables.get(key):
            self._executables.move_to_end(key)
            self._weights[key.digest].paths.setdefault(path, ())
        return executable

    def put(
        self,
        key: Key,
        path: str,
        file: ProgramFile,
        storage: StorageOrder,
        build: Callable[[Sequence[int]], Executable],
    ) -> Executable:
        """`build` takes the addresses of the weights. The newest executable stays, however large it is."""
        try:
            if key.digest not in self._weights:
                self._weights[key.digest] = self._upload(file, storage)
            self._weights[key.digest].paths[path] = file.stamp
            executable = build(self._weights[key.digest].addresses)
            if earlier := self._executables.pop(key, None):
                earlier.close()
            self._executables[key] = executable
            self._metrics.program_builds.add(1)
        finally:
            self._drop_unused_weights()
        while len(self._executables) > 1 and (
            len(self._executables) > self._max_executables or self._held_bytes() > self._max_bytes
        ):
            self.drop(next(iter(self._executables)))
        return executable

    def drop(self, key: Key) -> None:
        self._executables.pop(key).close()
        self._drop_unused_weights()

    def drop_all(self) -> None:
        for key in list(self._executables):
            self.drop(key)

    def drop_removed(self) -> None:
        """Drops the programs that no file holds any more."""
        for digest, weights in list(self._weights.items()):
            seen = ((path, _stamp_if_it_holds(digest, path, stamp)) for path, stamp in weights.paths.items())
            weights.paths = {path: stamp for path, stamp in seen if stamp}
            for key in [key for key in self._executables if key.digest == digest and not weights.paths]:
                self.drop(key)

    def _upload(self, file: ProgramFile, storage: StorageOrder) -> _Weights:
        graph = file.header.graph
        owners = [node for node in graph.nodes for _ in node.weights(graph.dtype)]
        *offsets, nbytes = itertools.accumulate((aligned(spec.nbytes) for spec in graph.weights), initial=0)
        block = self._memory.allocate(nbytes + ALIGNMENT)
        try:
            for array, offset, node in zip(file.weights(), offsets, owners, strict=True):
                is_filter = node.operator is not Operator.CONSTANT and array.ndim > 2
                is_moved = is_filter and storage is StorageOrder.CHANNELS_LAST
                stored = np.ascontiguousarray(np.moveaxis(array, 1, -1)) if is_moved else array
                self._device.upload(block.address + offset, stored.ctypes.data, stored.nbytes)
                self._device.synchronize()
        except BaseException:
            self._memory.free(block)
            raise
        return _Weights(block, [block.address + offset for offset in offsets])

    def _drop_unused_weights(self) -> None:
        for digest in self._weights.keys() - {key.digest for key in self._executables}:
            self._memory.free(self._weights.pop(digest).block)
        self._metrics.program_bytes.set(self._held_bytes())

    def _held_bytes(self) -> int:
        weights = sum(each.block.nbytes for each in self._weights.values())
        return weights + sum(each.nbytes for each in self._executables.values())


def _stamp_if_it_holds(digest: str, path: str, known: tuple[int, ...]) -> tuple[int, ...] | None:
    with suppress(OSError, StorageError):
        if file_stamp(os.stat(path)) == known:
            return known
        with ProgramFile(Path(path)) as file:
            return file.stamp if file.header.digest == digest else None
    return None
