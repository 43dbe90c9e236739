"""What the tilings of the two templates for tensor cores share. The sizes here are those of `fragments.cu`."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, StorageOrder
from convserve.server.engines.base import Note
from convserve.server.engines.direct.template import Axis, Gpu, group_sizes, roles_of

FILES = ("cuda/tensor_cores.cu", "direct/fragments.cu")
CHUNK_BYTES, WARP = 16, 32
# A thread has at most this many registers for sums, and fetches at most this many elements or chunks at a time.
MAX_SUMS, MAX_FETCHES = 128, 48
# Blocks and weights are counted in 32 bits.
MAX_COUNT = 2**30

_MIN_ARCHITECTURES = {DType.FLOAT16: 75, DType.BFLOAT16: 80, DType.FLOAT32: 80}
_MAX_GATHERED_CHANNELS, _MAX_GATHERED_TERMS = 7, 512
_REGISTERS_PER_PROCESSOR, _MAX_REGISTERS, _MAX_THREADS = 2**16, 255, 1024
_RESERVED_SHARED_BYTES = 1024
_INSTRUCTIONS_PER_CYCLE, _BYTES_PER_CYCLE = 128, 10
_MIN_CHANNELS = 8
# In 16 bits, cuDNN wins on a layer with more channels and filters than this, unless it is small.
_MAX_THIN_CHANNELS, _MAX_SMALL_OPERATIONS = 96, 2**30
# The tilings whose depth and stages are varied.
VARIED_TILINGS = 8


class Box(NamedTuple):
    """The tiles that a block takes at a time."""

    samples: int
    rows: int
    columns: int

    def needed(self, batch: int, axes: Sequence[Axis]) -> int:
        z, y, x = axes[:3]
        return -(-batch // self.samples) * z.tiles * -(-y.tiles // self.rows) * -(-x.tiles // self.columns)

    def window(self, y: Axis, x: Axis) -> tuple[int, int]:
        """The rows and columns that it needs of one plane of a sample."""
        return (self.rows - 1) * y.step + y.window, (self.columns - 1) * x.step + x.window

    def pixels(self, y: Axis, x: Axis, whole_steps: bool = False) -> int:
        rows, columns = self.window(y, x)
        return self.samples * rows * (columns + -columns % x.step * whole_steps)

    def fetches(self, y: Axis, x: Axis, planes: int, per_pixel: int, threads: int) -> int:
        """The turns of `Spread`."""
        (rows, columns), turns = self.window(y, x), 1
        for count in (columns * per_pixel, rows, self.samples * planes):
            turns, threads = turns * -(-count // threads), max(threads // count, 1)
        return turns

    @property
    def constants(self) -> dict[str, int]:
        return {"BOX_SAMPLES": self.samples, "BOX_Y": self.rows, "BOX_X": self.columns}


class Load(NamedTuple):
    """The cycles for which a block keeps each part of a processor busy. The weights in them were fitted on an H200."""

    tensor_cores: float
    shared_memory: float
    l2_cache: float
    other_instructions: float

    @property
    def cycles(self) -> float:
        """The parts overlap, though not wholly."""
        return 0.6 * max(self) + 0.4 * sum(self)


def takes(problem: Convolution, gpu: Gpu) -> bool:
    is_last = problem.data_storage is StorageOrder.CHANNELS_LAST
    is_thin = min(group_sizes(problem)) <= _MAX_THIN_CHANNELS
    may_win = is_thin or problem.dtype is DType.FLOAT32 or problem.operations <= _MAX_SMALL_OPERATIONS
    is_filled = max(group_sizes(problem)) >= _MIN_CHANNELS
    return is_last and may_win and is_filled and gpu.architecture >= _MIN_ARCHITECTURES.get(problem.dtype, math.inf)


def cost_of(problem: Convolution, cycles: float, gpu: Gpu) -> float:
    """Given the cycles of the busiest processor. Those count the waits for memory, which an estimate adds by itself."""
    nbytes = sum(problem.spec(role).nbytes for role in roles_of(problem))
    return _INSTRUCTIONS_PER_CYCLE * max(
        cycles * gpu.processors - nbytes / _BYTES_PER_CYCLE, cycles * gpu.processors / 8
    )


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
