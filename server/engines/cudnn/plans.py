"""Built cuDNN plans."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import ExitStack

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Softmax
from convserve.server.engines.base import Recipe
from convserve.server.engines.cuda.context import CudaContext
from convserve.server.engines.cuda.kernels import THREADS, Kernels, Variant
from convserve.server.engines.cudnn.compiler import Compiler
from convserve.server.engines.cudnn.constants import Attr, Kind, Mode, Type
from convserve.server.engines.cudnn.graph import UIDS
from convserve.server.engines.cudnn.library import DATA_TYPES, Descriptors, Library

# Pooled buffers come back at a few addresses, and each combination needs a variant pack.
_MAX_PACKS = 16
_WARP_THREADS = 32


class Handle:
    """The cuDNN handle that runs the plans."""

    def __init__(self, library: Library, context: CudaContext) -> None:
        self._library, self._context, self._stream = library, context, None
        self._address = library.create_handle()

    def on_stream(self) -> int:
        """The handle, set to the stream that the device is using."""
        if self._stream is not self._context.stream:
            self._library.cudnnSetStream(self._address, int(self._context.stream))
            self._stream = self._context.stream
        return self._address

    def close(self) -> None:
        self._library.cudnnDestroy(self._address)


class ConvolutionPlan:
    def __init__(
        self, library: Library, handle: Handle, compiler: Compiler, problem: Convolution, recipe: Recipe
    ) -> None:
        self._library = library
        self._handle = handle
        self._uids = [UIDS[role] for role in (*problem.input_roles, problem.output_role)]
        self._packs: OrderedDict[tuple[int, ...], tuple[int, Descriptors]] = OrderedDict()
        with ExitStack() as cleanup:
            descriptors = cleanup.enter_context(Descriptors(library))
            self._plan = compiler.execution_plan(descriptors, handle.on_stream(), problem, recipe)
            self.workspace_bytes = descriptors.value(self._plan, Attr.EXECUTION_PLAN_WORKSPACE_SIZE)
            self._cleanup = cleanup.pop_all()

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        self._library.cudnnBackendExecute(
            self._handle.on_stream(), self._plan, self._pack((*inputs, output, workspace))
        )

    def close(self) -> None:
        while self._packs:
            self._drop_oldest_pack()
        self._cleanup.close()

    def _pack(self, addresses: tuple[int, ...]) -> int:
        if addresses in self._packs:
            self._packs.move_to_end(addresses)
            return self._packs[addresses][0]
        if len(self._packs) == _MAX_PACKS:
            self._drop_oldest_pack()
        descriptors = Descriptors(self._library)
        pack = descriptors.finalized(
            Kind.VARIANT_PACK_DESCRIPTOR,
            (Attr.VARIANT_PACK_UNIQUE_IDS, Type.INT64, self._uids),
            (Attr.VARIANT_PACK_DATA_POINTERS, Type.VOID_PTR, addresses[:-1]),
            (Attr.VARIANT_PACK_WORKSPACE, Type.VOID_PTR, addresses[-1]),
        )
        self._packs[addresses] = pack, descriptors
        return pack

    def _drop_oldest_pack(self) -> None:
        _, (_, descriptors) = self._packs.popitem(last=False)
        descriptors.close()


class SoftmaxPlan:
    workspace_bytes = 0

    def __init__(self, library: Library, handle: Handle, kernels: Kernels, problem: Softmax) -> None:
        self._library = library
        self._handle = handle
        self._algorithm = Mode.SOFTMAX_LOG if problem.log else Mode.SOFTMAX_ACCURATE
        self._mode = Mode.SOFTMAX_MODE_INSTANCE if problem.inner == 1 else Mode.SOFTMAX_MODE_CHANNEL
        scalar = ctypes.c_double if problem.dtype is DType.FLOAT64 else ctypes.c_float
        self._one, self._zero = ctypes.byref(scalar(1)), ctypes.byref(scalar(0))
        self._refine_peaks = _peak_refiner(kernels, problem) if problem.log else None
        self._tensor = ctypes.c_void_p()
        library.cudnnCreateTensorDescriptor(ctypes.byref(self._tensor))
        with ExitStack() as cleanup:
            cleanup.callback(self.close)
            library.cudnnSetTensor4dDescriptor(
                self._tensor, Mode.TENSOR_NCHW, DATA_TYPES[problem.dtype], *problem.output.shape, 1
            )
            cleanup.pop_all()

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        self._library.cudnnSoftmaxForward(
            self._handle.on_stream(),
            self._algorithm,
            self._mode,
            self._one,
            self._tensor,
            inputs[0],
            self._zero,
            self._tensor,
            output,
        )
        if self._refine_peaks:
            self._refine_peaks(output, inputs[0])

    def close(self) -> None:
        self._library.cudnnDestroyTensorDescriptor(self._tensor)


class _PeakArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("y", "x")),
        *((name, ctypes.c_int64) for name in ("rows", "length", "inner", "row_threads")),
    )


def _peak_refiner(kernels: Kernels, problem: Softmax) -> Callable[[int, int], None]:
    rows = problem.outer * problem.inner
    row_threads = _WARP_THREADS if problem.inner < _WARP_THREADS <= problem.length else 1
    arguments = _PeakArguments(None, None, rows, problem.length, problem.inner, row_threads)
    variant = Variant("cudnn/log_softmax.cu", problem.dtype, problem.dtype)
    launch = kernels.launcher(variant, "refine_peak", -(-rows * row_threads // THREADS), arguments)

    def run(y: int, x: int) -> None:
        arguments.y, arguments.x = y, x
        launch()

    return run
