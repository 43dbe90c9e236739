"""Arrays on a GPU, made by each library in its own way, and clients that send all their operands as those."""

import sys
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from convserve.client.gpu import driver
from tests.support import simulated_gpu
from tests.support.oracle import numpy_dtype

# A GPU's clock runs at up to 2 GHz.
BUSY_CYCLES = 300_000_000
# One to prepare, and three to be recorded as a graph.
CALLS_BEFORE_A_GRAPH = 4


class CuPy:
    def __init__(self):
        self.module = __import__("cupy")
        self.type = self.module.ndarray

    def put(self, array):
        return self.module.asarray(np.array(array, array.dtype.newbyteorder("="), order="C"))

    def get(self, array):
        assert isinstance(array, self.type)
        return array.get()

    def permute(self, array, axes):
        return array.transpose(axes)

    def broadcast(self, array, shape):
        return self.module.broadcast_to(array, shape)

    def strides(self, array):
        return tuple(stride // array.itemsize for stride in array.strides)

    @contextmanager
    def side_stream(self):
        """Yields what keeps that stream busy for a while, and what tells whether it still is."""
        with self.module.cuda.Stream(non_blocking=True) as stream:
            if self.module is simulated_gpu.CUPY:
                yield SimpleNamespace(occupy=lambda: None, is_busy=lambda: True)
            else:
                yield _controls(torch.cuda.ExternalStream(stream.ptr))
                stream.synchronize()


class PyTorch:
    type = torch.Tensor
    permute, strides, broadcast = map(staticmethod, (torch.permute, torch.Tensor.stride, torch.broadcast_to))

    def put(self, array):
        dense = np.array(array, array.dtype.newbyteorder("="), order="C")
        if dense.dtype.name == "bfloat16":
            return torch.from_numpy(dense.view("i2")).cuda().view(torch.bfloat16)
        return torch.from_numpy(dense).cuda()

    def get(self, array):
        assert array.is_cuda
        if array.dtype is torch.bfloat16:
            return array.view(torch.int16).cpu().numpy().view(numpy_dtype("bfloat16"))
        return array.cpu().numpy()

    @contextmanager
    def side_stream(self):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            yield _controls(stream)
            stream.synchronize()


def _controls(stream):
    def occupy():
        with torch.cuda.stream(stream):
            torch.cuda._sleep(BUSY_CYCLES)

    return SimpleNamespace(occupy=occupy, is_busy=lambda: not stream.query())


@contextmanager
def library_named(name):
    if name != "simulated":
        yield {"cupy": CuPy, "torch": PyTorch}[name]()
        return
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", simulated_gpu.CUPY)
        patch.setattr(driver, "gpu_at", lambda ordinal: _SIMULATED)
        simulated_gpu.share_the_cpu(partial(patch.setattr, raising=False))
        yield CuPy()


_SIMULATED = simulated_gpu.Gpu()


def with_gpu_arrays(client, library, transport):
    """Makes the client move each NumPy operand to the GPU, and the results back. A test sees a repeated call."""
    call = client._router.call
    (server,) = client._pool.servers
    run, taken = server.connection.run, []

    def run_and_note(sent, deadline):
        run(sent, deadline)
        taken.append(sent.transport)

    def call_on_gpu(op, operands, argument, keywords):
        moved = {name: library.put(each) for name, each in operands.items() if _is_numeric(each)}
        if not moved:
            return call(op, operands, argument, keywords)
        if not (keywords.get("keep") or keywords.get("on_stats") or keywords.get("out") is not None):
            for name, each in moved.items():
                each[...] = library.put(np.zeros_like(operands[name]))
            for _ in range(CALLS_BEFORE_A_GRAPH):
                call(op, operands | moved, argument, keywords)
            for name, each in moved.items():
                each[...] = library.put(operands[name])
        taken.clear()
        results = call(op, operands | moved, argument, keywords)
        assert set(taken) <= {transport}
        return {name: library.get(each) if isinstance(each, library.type) else each for name, each in results.items()}

    client._router.call, server.connection.run = call_on_gpu, run_and_note
    return client


def _is_numeric(operand):
    return type(operand) is np.ndarray and (operand.dtype.kind in "biufc" or operand.dtype.name == "bfloat16")
