"""What the tilings of the two templates for tensor cores share. The sizes here are those of `fragments.cu`."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, StorageOrder
from convserve.server.engines.base import Note
from convserve.server.engines.direct.template import Axis, Gpu, group_sizes

FILES = ("cuda/tensor_cores.cu", "direct/fragments.cu")
CHUNK_BYTES, WARP = 16, 32
# A thread has at most this many registers for sums, and for elements on their way to shared memory.
MAX_SUMS, MAX_GATHERED = 128, 40
# A processor runs this many instructions in a cycle.
INSTRUCTIONS_PER_CYCLE = 128

_MIN_ARCHITECTURES = {DType.FLOAT16: 75, DType.BFLOAT16: 80, DType.FLOAT32: 80}
_MAX_GATHERED_CHANNELS, _MAX_GATHERED_TERMS = 7, 512
_REGISTERS_PER_PROCESSOR, _MAX_REGISTERS, _MAX_THREADS = 2**16, 255, 1024
_RESERVED_SHARED_BYTES = 1024


class Box(NamedTuple):
    """The tiles that a block takes at a time."""

    samples: int
    rows: int
    columns: int

    def needed(self, batch: int, axes: Sequence[Axis]) -> int:
        z, y, x = axes[:3]
        return -(-batch // self.samples) * z.tiles * -(-y.tiles // self.rows) * -(-x.tiles // self.columns)

    def pixels(self, y: Axis, x: Axis, whole_steps: bool = False) -> int:
        """Those that it needs of one plane of the source."""
        columns = (self.columns - 1) * x.step + x.window
        return self.samples * ((self.rows - 1) * y.step + y.window) * (columns + -columns % x.step * whole_steps)

    @property
    def constants(self) -> dict[str, int]:
        return {"BOX_SAMPLES": self.samples, "BOX_Y": self.rows, "BOX_X": self.columns}


def takes(problem: Convolution, gpu: Gpu) -> bool:
    is_last = problem.data_storage is StorageOrder.CHANNELS_LAST
    return is_last and gpu.architecture >= _MIN_ARCHITECTURES.get(problem.dtype, math.inf)


def chunk_of(problem: Convolution) -> int:
    return CHUNK_BYTES // problem.dtype.itemsize


def is_gathered(problem: Convolution) -> bool:
    """Whether the source's channels are not whole chunks."""
    return group_sizes(problem)[0] % chunk_of(problem) != 0


def can_gather(problem: Convolution) -> bool:
    sources = group_sizes(problem)[0]
    return sources <= _MAX_GATHERED_CHANNELS and sources * math.prod(problem.w_size) <= _MAX_GATHERED_TERMS


def arithmetic_notes(problem: Convolution) -> frozenset[Note]:
    return frozenset([Note.TENSOR_CORE, *([Note.SPLIT_TF32] if problem.dtype is DType.FLOAT32 else [])])


def resident_blocks(threads: int, registers: int, shared_bytes: int, gpu: Gpu) -> int:
    """How many blocks a processor holds at once."""
    if registers > _MAX_REGISTERS:
        return 0
    # Each quarter of a processor has its own registers.
    warps = _REGISTERS_PER_PROCESSOR // (4 * WARP * (registers + -registers % 8)) * 4
    by_memory = (gpu.shared_bytes + _RESERVED_SHARED_BYTES) // (shared_bytes + _RESERVED_SHARED_BYTES)
    return min(warps * WARP // threads, by_memory if shared_bytes <= gpu.shared_bytes else 0, _MAX_THREADS // threads)


@lru_cache(maxsize=4096)
def best_box(batch: int, axes: tuple[Axis, ...], tiles: int, is_exact: bool) -> Box:
    """Of up to so many tiles, or exactly so many: the one that wastes least on edges and on halos."""
    _, y, x = axes[:3]
    boxes = set()
    for columns in {*_divisors(tiles), *(-(-x.tiles // parts) for parts in range(1, 9))}:
        for rows in _divisors(tiles // columns) if is_exact else range(1, min(tiles // columns, y.tiles) + 1):
            samples = tiles // (columns * rows)
            if not is_exact or tiles % columns == 0:
                boxes.add(Box(samples if is_exact else min(samples, batch), rows, columns))

    def waste(box: Box) -> tuple[float, int]:
        # Eight tiles of different rows may meet in a bank.
        work = tiles * y.step * x.step * (3 if box.columns % 8 == 0 else 3.3) + box.pixels(y, x)
        return box.needed(batch, axes) * work, -box.columns

    return min(sorted(boxes), key=waste)


def _divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
