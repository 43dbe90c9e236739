"""The types that devices, kernel providers and the tuner share: errors, candidates, traits and plans.

`device.py` has the rules for memory, threads and the order of work.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Flag, StrEnum, auto
from typing import Any, Protocol

from convserve.core.problem import StorageOrder

# Plain JSON from which a plan can be built again. The algorithm cache stores it.
Recipe = Mapping[str, Any]


class EngineUnavailableError(Exception):
    """The engine cannot start here. The message gives the cause and the cure."""


class EngineError(Exception):
    """One operation failed, and the engine is still usable."""


class OutOfMemoryError(EngineError):
    pass


class DeviceLostError(Exception):
    """The device is in a state from which only a new process recovers."""


class Note(StrEnum):
    """What sets an algorithm's arithmetic apart."""

    TENSOR_CORE = "tensor-core"
    TF32 = "tf32"
    # Each float32 product is three TF32 products of its operands' leading and trailing bits.
    SPLIT_TF32 = "split-tf32"
    DOWN_CONVERTS = "down-converts"
    REDUCED_PRECISION = "reduced-precision"
    FFT = "fft"
    # One NaN or infinity can fill the result, as in a vendor's FFT.
    SPREADS_NAN = "spreads-nan"
    WINOGRAD = "winograd"
    # The filter gains zeros, which carry a NaN or an infinity to neighbouring results.
    ZERO_TAPS = "zero-taps"
    # It runs a filter that is separable to within rounding in passes, and any other as it is.
    SEPARABLE = "separable"
    NONDETERMINISTIC = "nondeterministic"


class Purpose(Flag):
    """What a route of rewrites is for, where not every provider needs it."""

    SEPARATE_EPILOGUE = auto()
    # Zeros to align them, or the parts of complex numbers.
    EXTRA_CHANNELS = auto()
    # Any other form that only a library's matrix products gain from.
    MATRIX_SHAPE = auto()


NO_PURPOSE = Purpose(0)


@dataclass(frozen=True)
class Candidate:
    """An algorithm that the tuner may try."""

    name: str
    recipe: Recipe
    notes: frozenset[Note] = frozenset()
    # Building it runs a compiler, so the tuner has it precompiled, and tries it last.
    compiles: bool = False
    # The likely time in seconds, if known. The tuner orders candidates by it, and skips hopeless ones.
    estimate: float | None = None
    # The time if the estimate is far off. If that is long, the tuner first tries a part of the problem.
    worst_case: float = 0.0
    # If it compiles, roughly how long that takes.
    compile_seconds: float = 0.5
    # Its plan takes far longer to build than to run, as a GPU's FFT does.
    plans_slowly: bool = False
    # The part of the estimate that only changes the layout.
    layout_seconds: float = 0.0


@dataclass(frozen=True)
class Traits:
    """An engine's limits and preferences, which decide the rewrites that are tried."""

    # The layout that is fast enough to be worth copying the operands into.
    preferred_storage: StorageOrder | None = None
    # Channel counts run fastest when they fill a multiple of this many bytes.
    channel_alignment: int = 1
    min_rank: int = 1
    takes_uneven_padding: bool = True
    max_elements: int = 2**62
    max_batch: int = 2**62
    computes_float64: bool = True
    # For estimating a rewrite's copies: bytes read and written per second, and each copy's fixed cost.
    bytes_per_second: float = 4e9
    step_seconds: float = 1e-5
    # The engine's FFT takes complex operands and uneven padding as they are, but needs tiles to save workspace.
    has_fft_route: bool = False
    # Its TF32 kernels are so much faster than its float32 ones that three times the products may pay.
    splits_tf32: bool = False


class Plan(Protocol):
    """An algorithm that is built for one problem, and is ready to run."""

    @property
    def workspace_bytes(self) -> int: ...

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        """Enqueues the work. The output and the workspace may hold anything."""

    def close(self) -> None: ...


class TwoStagePlan(ABC):
    """A plan whose work on the filter can be done once for many runs."""

    # The aligned size of the transformed filter; 0 if the first stage has nothing to do.
    filter_bytes = 0
    scratch_bytes = 0

    @property
    def workspace_bytes(self) -> int:
        return self.filter_bytes + self.scratch_bytes

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        if self.filter_bytes:
            self.transform_filter(inputs[1], workspace, workspace + self.filter_bytes)
        self.run_transformed(inputs, output, workspace + self.filter_bytes, workspace)

    @abstractmethod
    def transform_filter(self, w: int, transformed: int, scratch: int) -> None: ...

    @abstractmethod
    def run_transformed(self, inputs: Sequence[int], output: int, scratch: int, transformed: int) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
