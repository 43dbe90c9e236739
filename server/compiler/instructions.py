"""A program at one set of input shapes, as instructions over numbered buffers."""

from dataclasses import dataclass, field
from typing import NamedTuple

from convserve.core.dtypes import TensorSpec
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Problem
from convserve.server.engines.loops.kernel import Kernel


class Instruction(NamedTuple):
    work: Convolution | Pooling | Kernel
    # A kernel's buffers, or another work's inputs and then its output.
    buffers: tuple[int, ...]


@dataclass
class Lowered:
    """The first buffers are the graph's weights, in their order. Inputs and outputs are row-major."""

    weight_count: int
    sizes: list[int]
    instructions: list[Instruction] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[tuple[int, TensorSpec]] = field(default_factory=list)

    @property
    def problems(self) -> list[Problem]:
        return list(dict.fromkeys(work for work, _ in self.instructions if isinstance(work, Convolution)))

    @property
    def kernels(self) -> list[Kernel]:
        return list(dict.fromkeys(work for work, _ in self.instructions if isinstance(work, Kernel)))
