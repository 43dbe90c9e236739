"""Runs a template's kernels."""

import ctypes
from collections.abc import Sequence
from contextlib import ExitStack, closing

from convserve.core.problem import Convolution, Role
from convserve.server.common.alignment import aligned
from convserve.server.engines.base import TwoStagePlan
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.direct.template import ARRANGING_BLOCK, Instance, Launch, roles_of

# Places in `Arguments` of template.cu.
_FILTER, _RESULT, _PARTIAL = 1, 4, 5


class TemplatePlan(TwoStagePlan):
    def __init__(self, device: CudaDevice, problem: Convolution, instance: Instance) -> None:
        source, result = roles_of(problem)
        fields = source, Role.W, Role.BIAS, Role.RESIDUAL, result
        self._places = [fields.index(role) for role in (*problem.input_roles, problem.output_role)]
        self._arguments = (ctypes.c_void_p * (_PARTIAL + 1))()
        self.scratch_bytes = instance.scratch_bytes
        self.filter_bytes = aligned(instance.arranged_weights * problem.dtype.itemsize)
        with ExitStack() as cleanup:
            module = cleanup.enter_context(closing(device.load_module(instance.source)))
            self._launches = [module.launcher(self._arguments, *each) for each in instance.launches]
            if self.filter_bytes:
                launch = Launch("arrange_filter", -(-instance.arranged_weights // ARRANGING_BLOCK), ARRANGING_BLOCK)
                self._arrange = module.launcher(self._arguments, *launch)
            self._cleanup = cleanup.pop_all()

    def transform_filter(self, w: int, transformed: int, scratch: int) -> None:
        self._arguments[_FILTER], self._arguments[_RESULT] = w, transformed
        self._arrange()

    def run_transformed(self, inputs: Sequence[int], output: int, scratch: int, transformed: int) -> None:
        arguments = self._arguments
        for place, address in zip(self._places, (*inputs, output), strict=True):
            arguments[place] = address
        if self.filter_bytes:
            arguments[_FILTER] = transformed
        arguments[_PARTIAL] = scratch
        for launch in self._launches:
            launch()

    def close(self) -> None:
        self._cleanup.close()
