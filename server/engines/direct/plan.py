"""Runs a template's kernels."""

import ctypes
from collections.abc import Sequence

from convserve.core.dtypes import TensorSpec
from convserve.core.problem import Convolution, Direction, Role
from convserve.server.common.alignment import aligned
from convserve.server.engines.base import TwoStagePlan
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.direct.template import Kernel
from convserve.server.engines.strided_copy import Copy
from convserve.server.engines.views import View


class TemplatePlan(TwoStagePlan):
    def __init__(self, device: CudaDevice, problem: Convolution, kernel: Kernel) -> None:
        source, result = (Role.Y, Role.X) if problem.direction is Direction.DGRAD else (Role.X, Role.Y)
        # The order of `Arguments` in template.cu, whose last is the scratch memory.
        fields = source, Role.W, Role.BIAS, Role.RESIDUAL, result
        self._places = [fields.index(role) for role in (*problem.input_roles, problem.output_role)]
        self._arguments = (ctypes.c_void_p * (len(fields) + 1))()
        self.scratch_bytes = kernel.scratch_bytes
        if order := kernel.filter_order:
            self._reorder = device.copier(Copy(View.dense(TensorSpec(order.dtype, order.shape)), order))
            self._filter_offset, self.filter_bytes = order.offset, aligned(problem.spec(Role.W).nbytes)
        self._module = device.load_module(kernel.source)
        self._launches = [self._module.launcher(*each, self._arguments) for each in kernel.launches]

    def transform_filter(self, w: int, transformed: int, scratch: int) -> None:
        self._reorder(transformed, w + self._filter_offset, transformed)

    def run_transformed(self, inputs: Sequence[int], output: int, scratch: int, transformed: int) -> None:
        arguments = self._arguments
        for place, address in zip(self._places, (*inputs, output), strict=True):
            arguments[place] = address
        if self.filter_bytes:
            arguments[1] = transformed
        arguments[-1] = scratch
        for launch in self._launches:
            launch()

    def close(self) -> None:
        self._module.close()
