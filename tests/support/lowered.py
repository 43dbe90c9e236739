"""Runs a lowered graph in this process: by NumPy, or with its generated CUDA kernels compiled for the CPU."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.graph import Operator
from convserve.core.pooling import Pooling
from convserve.core.problem import StorageOrder
from convserve.server.compiler.lowering import lower
from convserve.server.compiler.memory_plan import plan_memory
from convserve.server.engines.cpu.arrays import dense_array
from convserve.server.engines.cpu.device import CpuDevice
from convserve.server.engines.cuda.loop_schedule import schedule_of
from convserve.server.engines.cuda.loop_source import source_of
from convserve.server.engines.cuda.sources import packaged
from convserve.server.engines.loops.kernel import Kernel
from convserve.server.engines.rewrites import recipes
from tests.support.inprocess import CpuEngine, outcome_of

# A vector that is not aligned ends the process, as it would end a worker. So does an index outside a kernel's arrays.
CHECKS = ("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error")
FLAGS = ("-shared", "-fPIC", "-w", "-ffp-contract=off", *CHECKS)


@cache
def compiled(source):
    with tempfile.TemporaryDirectory() as folder:
        kernel, library = Path(folder, "kernel.cu"), Path(folder, "kernel.so")
        kernel.write_text(
            source.replace(packaged("cuda/hardware.cu"), "").replace(packaged("cuda/tensor_cores.cu"), "")
        )
        shim = Path(__file__).with_name("cuda_on_host.cpp")
        subprocess.run(["g++", *FLAGS, "-fno-gnu-unique", f'-DKERNEL="{kernel}"', shim, "-o", library], check=True)
        return ctypes.CDLL(str(library))


class EmulatedLauncher:
    def __init__(self, kernel, edit=lambda source: source):
        self.kernel, self.schedule = kernel, schedule_of(kernel)
        self.library = compiled(edit(source_of(self.schedule)))

    def run(self, addresses):
        pointers = [*addresses, *(table.elements.ctypes.data for table in self.schedule.kernel.tables)]
        arguments = (ctypes.c_void_p * len(pointers))(*pointers)
        shape = self.schedule.blocks, self.schedule.block
        self.library.launch(self.library.generated, arguments, *shape, bool(self.kernel.reductions), 0)

    def close(self):
        pass


class EmulatedModule:
    def __init__(self, source):
        self.library = compiled(source)

    def launcher(self, arguments, name, blocks, threads, shared_bytes):
        return lambda: self.library.launch(getattr(self.library, name), arguments, blocks, threads, True, shared_bytes)

    def close(self):
        pass


class EmulatedCuda(CpuDevice):
    def launcher(self, kernel):
        return EmulatedLauncher(kernel)


def lowered_for(graph, arrays, storage=StorageOrder.CHANNELS_LAST):
    return outcome_of(
        lower(graph._finished()[0], tuple(TensorSpec(DType(x.dtype.name), x.shape) for x in arrays), storage)
    )


def run_lowered(graph, arrays, storage=StorageOrder.CHANNELS_LAST, device=None):
    """Channels-last is what a GPU gets, and a server with the CPU engine never tries."""
    (finished, weights), engine, device = graph._finished(), CpuEngine(), device or CpuDevice()
    lowered = lowered_for(graph, arrays, storage)
    offsets, nbytes = plan_memory(lowered)
    owners = [node for node in finished.nodes for _ in node.weights(finished.dtype)]
    block, addresses = device.allocate(nbytes), []
    device.fill(block, 0xFF, nbytes)
    for node, array in zip(owners, weights, strict=True):
        is_moved = storage is StorageOrder.CHANNELS_LAST and node.operator is not Operator.CONSTANT and array.ndim > 2
        stored = np.ascontiguousarray(np.moveaxis(array, 1, -1) if is_moved else array)
        addresses.append(device.allocate(stored.nbytes))
        device.upload(addresses[-1], stored.ctypes.data, stored.nbytes)
    addresses += [block + offsets.get(buffer, 0) for buffer in range(len(weights), len(lowered.sizes))]
    for buffer, array in zip(lowered.inputs, arrays, strict=True):
        dense_array(addresses[buffer], TensorSpec(DType(array.dtype.name), array.shape))[...] = array
    for work, buffers in lowered.instructions:
        *inputs, output = given = [addresses[buffer] for buffer in buffers]
        if isinstance(work, Kernel):
            device.launcher(work).run(given)
        elif isinstance(work, Pooling):
            device.pooler(work).run(inputs, output, 0)
        else:
            plan = recipes.build(engine, work, next(recipes.candidate_tiers(engine, work, 2**30))[0].recipe)
            plan.run(inputs, output, device.allocate(plan.workspace_bytes))
    return tuple(dense_array(addresses[buffer], spec).copy() for buffer, spec in lowered.outputs)
