"""Uses MIOpen and HIP with no engine in between. The `experiment` fixture runs each function in its own process."""

import ctypes
import json
import os
import sys
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import replace

import numpy as np

from convserve.core.dtypes import DType
from convserve.core.problem import Convolution, Direction, Role, StorageOrder
from convserve.server.engines.base import EngineError
from convserve.server.engines.hip.context import HipContext
from convserve.server.engines.miopen import descriptors, plans, solvers
from convserve.server.engines.miopen.constants import Attribute
from convserve.server.engines.miopen.library import Library, Objects

PLAIN = Convolution(
    Direction.FORWARD, DType.FLOAT32, DType.FLOAT32, 2, 4, 4, 1, (8, 8), (3, 3), (1, 1), ((0, 0), (0, 0)), (1, 1)
)
# Large enough for a solver that MIOpen does not count as deterministic.
WIDE = replace(PLAIN, channels=16, filters=16, x_size=(10, 10))
# Adds that solver, 80, which the double has no code for. When it is skipping, the kernel silently does nothing.
GPU_ONLY = {
    "MIOPEN_DEBUG_CONV_IMPLICIT_GEMM": "1",
    "MIOPEN_DEBUG_FIND_ONLY_SOLVER": "80;85",
    "MIOPEN_FIND_MODE": "NORMAL",
}
SKIPPING = {**GPU_ONLY, "HIP_DOUBLE_SKIP_GPU_ONLY_KERNELS": "1"}
GEMM = {"MIOPEN_DEBUG_CONV_GEMM": "1"}
AMPLE = 2**28


class Bare:
    def __init__(self):
        self.device, self.library = HipContext(0), Library()
        self.dll, self.objects = self.library._dll, Objects(self.library)
        self.handle = self.objects.make(
            self.library.miopenCreateWithStream, self.library.miopenDestroy, int(self.device.stream)
        )

    def find(self, problem, workspace_limit=AMPLE):
        return solvers.find(self.device, self.library, self.handle, problem, workspace_limit)

    def plan(self):
        return plans.SavedSolution(self.objects, self.handle, PLAIN, self.find(PLAIN)[0].saved_solution)

    def output_shape(self, described):
        rank, sizes = c_int(), (c_int * 5)()
        given = map(c_void_p, (described.convolution, described.tensors[Role.X], described.tensors[Role.W]))
        assert self.dll.miopenGetConvolutionNdForwardOutputDim(*given, byref(rank), sizes) == 0
        return sizes[: rank.value]

    def initialise(self, described, mode):
        zeros, ones = (c_int * 2)(0, 0), (c_int * 2)(1, 1)
        self.library.miopenInitConvolutionNdDescriptor(described.convolution, 2, zeros, ones, ones, mode)

    def close(self):
        self.objects.close()
        self.device.close()


def always_deterministic():
    described = solvers.ConvolutionDescriptors
    solvers.ConvolutionDescriptors = lambda objects, problem, deterministic: described(objects, problem, True)


def solver_counts_of_what_it_lacks():
    def count(problem):
        try:
            return len(bare.find(problem))
        except EngineError:
            return "error"

    bare, int8 = Bare(), replace(PLAIN, dtype=DType.INT8, out_dtype=DType.INT32)
    counts = {"int8": count(int8), "int8 dgrad": count(replace(int8, direction=Direction.DGRAD, out_dtype=DType.INT8))}
    descriptors._DATA_TYPES[DType.FLOAT64] = 6
    counts["float64"] = count(replace(PLAIN, dtype=DType.FLOAT64, out_dtype=DType.FLOAT64))
    operand, last = descriptors._operand, replace(PLAIN, data_storage=StorageOrder.CHANNELS_LAST)
    descriptors._operand = lambda objects, problem, role: operand(objects, last if role is Role.W else problem, role)
    counts["two layouts"] = count(PLAIN)
    descriptors._operand = lambda objects, problem, role: descriptors.dense_tensor(
        objects, problem.dtype, problem.spec(role).shape
    )
    counts["1-D"] = count(replace(PLAIN, x_size=(8,), w_size=(3,), stride=(1,), padding=((0, 0),), dilation=(1,)))
    return counts


def deterministic_find(after_an_ordinary_one):
    bare = Bare()
    if after_an_ordinary_one:
        bare.find(WIDE)
    always_deterministic()
    return [each.solver for each in bare.find(WIDE)]


def saved_when_deterministic():
    always_deterministic()
    return Bare().find(PLAIN)[0].saved_solution.hex()


def workspaces_found_with_none_allowed(after_an_ample_search):
    bare = Bare()
    if after_an_ample_search:
        bare.find(PLAIN)
    # The limit as MIOpen's own option, in place of a buffer.
    bare.library.miopenSetFindOptionPreallocatedWorkspace = lambda options, *buffer: (
        bare.dll.miopenSetFindOptionWorkspaceLimit(c_void_p(options), c_size_t(0))
    )
    found = bare.find(PLAIN)
    return [
        plans.SavedSolution(bare.objects, bare.handle, PLAIN, each.saved_solution).workspace_bytes for each in found
    ]


def load(saved):
    bare = Bare()
    plans.SavedSolution(bare.objects, bare.handle, PLAIN, bytes.fromhex(saved))
    return bare.device.architecture


def no_groups():
    bare = Bare()
    described = descriptors.ConvolutionDescriptors(bare.objects, PLAIN, False)
    bare.library.miopenSetConvolutionGroupCount(described.convolution, 0)
    solvers.ConvolutionDescriptors = lambda *arguments, deterministic: described
    return len(bare.find(PLAIN))


def unchecked_shapes():
    bare, wrong = Bare(), replace(PLAIN)
    vars(wrong)["y_size"] = (5, 5)
    too_long = replace(PLAIN, x_size=(2, 2))
    vars(too_long)["y_size"] = (1, 1)
    return len(bare.find(wrong)), bare.output_shape(descriptors.ConvolutionDescriptors(bare.objects, too_long, False))


def groups_and_attributes_before_and_after_initialising():
    def read():
        values, convolution = [c_int() for _ in range(3)], c_void_p(described.convolution)
        bare.dll.miopenGetConvolutionGroupCount(convolution, byref(values[0]))
        bare.dll.miopenGetConvolutionAttribute(convolution, Attribute.DETERMINISTIC, byref(values[1]))
        bare.dll.miopenGetConvolutionAttribute(convolution, Attribute.FP16_ALT_IMPL, byref(values[2]))
        return [value.value for value in values]

    bare = Bare()
    described = descriptors.ConvolutionDescriptors(bare.objects, replace(PLAIN, groups=2), deterministic=True)
    before = read()
    bare.initialise(described, 0)
    return before, read()


def output_shapes_by_mode():
    bare = Bare()
    described = descriptors.ConvolutionDescriptors(bare.objects, PLAIN, False)
    ours = bare.output_shape(described)
    bare.initialise(described, 1)
    return ours, bare.output_shape(described)


def forbid_tf32_as_a_later_release_would():
    bare = Bare()
    bare.library._may_have_tf32 = True
    return [len(bare.find(PLAIN)) for _ in range(2)]


def create_handle():
    return Library()._dll.miopenCreate(byref(c_void_p()))


def failure_message():
    bare = Bare()
    try:
        plans.SavedSolution(bare.objects, bare.handle, PLAIN, b"not a solution")
    except EngineError as error:
        return str(error)


def misuse(how):
    """Returns the name of the error that it met, if any."""
    bare, host = Bare(), np.ones(4096, "u1")
    device, plan, block = bare.device, bare.plan(), bare.device.allocate(4096)
    ways = {
        "nothing": lambda: plan.run([block, block], block + 2048, 0),
        "host memory in a kernel": lambda: plan.run([host.ctypes.data, block], block + 2048, 0),
        "host memory in a copy": lambda: device.copy_bytes(block, host.ctypes.data, 16),
        "host memory in a fill": lambda: device.fill(host.ctypes.data, 0, 16),
        "device memory as the host's": lambda: device.download(block, block + 16, 16),
        "a copy past the end": lambda: device.upload(block + 1, host.ctypes.data, 4096),
        "a kernel past the end": lambda: plan.run([block, block], block + 4000, 0),
        "reading device memory": lambda: ctypes.string_at(block, 1),
        "leaking memory": lambda: device.allocate(1),
        "leaking a handle": lambda: setattr(bare, "objects", Objects(bare.library)),
        "leaking a stream": lambda: HipContext(0),
        "a kernel for matrix cores": lambda: bare.find(WIDE),
    }
    try:
        ways[how]()
        device.synchronize()
    except Exception as error:
        return type(error).__name__
    device.free(block)
    bare.close()
    return None


def download_before_and_after_synchronising():
    device, host = HipContext(0), np.zeros(1, "u1")
    block = device.allocate(1)
    device.fill(block, 7, 1)
    device.download(host.ctypes.data, block, 1)
    before = host.item()
    device.synchronize()
    return before, host.item()


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))), flush=True)
    os._exit(0)
