"""The CPU engine and its plans, with no server around them."""

import numpy as np

from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.options import parse_settings
from convserve.core.problem import Direction, StorageOrder
from convserve.server.engines.base import Traits
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.cpu.provider import NumpyProvider
from convserve.server.engines.engine import Engine
from tests.support.oracle import to_layout

GPU_TRAITS = Traits(StorageOrder.CHANNELS_LAST, channel_alignment=16, min_rank=2, takes_uneven_padding=False)


class CpuEngine(Engine):
    """The CPU engine as a class, so that a test can override what it lists and builds."""

    def __init__(self):
        super().__init__(CpuDevice(), [NumpyProvider()], Traits())


def problem_of(case, op):
    x, w = to_layout(np.empty(case.x, "i1"), case.layout), case.w_form(np.empty(case.w, "i1"))
    settings = parse_settings({**case.keywords, "activation": "relu" if case.relu and op != "wgrad" else None})
    return geometry.describe(Direction(op), DType(case.dtype), x.shape, w.shape, settings, case.bias and op != "wgrad")


def inputs_of(case, op, x, w, dy, bias):
    x, w, dy = to_layout(x, case.layout), case.w_form(w), to_layout(dy, case.layout)
    arrays = {"forward": (x, w, bias), "dgrad": (dy, w, bias), "wgrad": (dy, x)}[op]
    return [np.ascontiguousarray(array) for array in arrays if array is not None]


def run_plan(plan, problem, inputs):
    """The output and the workspace start as NaNs."""
    output, workspace = (np.full(nbytes, 0xFF, "u1") for nbytes in (problem.output.nbytes, plan.workspace_bytes))
    plan.run([array.ctypes.data for array in inputs], output.ctypes.data, workspace.ctypes.data)
    return output.view(problem.output.dtype.numpy).reshape(problem.output.shape)


def on_device(gpu, array):
    address = gpu.device.allocate(array.nbytes)
    gpu.device.upload(address, array.ctypes.data, array.nbytes)
    return address


def run_on_device(gpu, plan, problem, inputs):
    result = np.full(problem.output.nbytes, 0xFF, "u1")
    *addresses, output = (on_device(gpu, array) for array in (*inputs, result))
    workspace = gpu.device.allocate(plan.workspace_bytes + 1)
    gpu.device.fill(workspace, 0xFF, plan.workspace_bytes)
    plan.run(addresses, output, workspace)
    gpu.device.download(result.ctypes.data, output, result.nbytes)
    gpu.device.synchronize()
    for address in (*addresses, output, workspace):
        gpu.device.free(address)
    plan.close()
    return result.view(problem.output.dtype.numpy).reshape(problem.output.shape)


def outcome_of(steps):
    """Runs a generator to its end, and returns what it returns."""
    while True:
        try:
            next(steps)
        except StopIteration as end:
            return end.value
