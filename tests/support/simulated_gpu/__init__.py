"""A GPU made of host memory, with a stand-in for CuPy, so that the paths of GPU arrays run where there is none.

The work on a stream is put off until something waits for that stream, so a missing wait gives wrong numbers.
"""

import ctypes
import mmap
import os
import sys
import threading
import uuid
from collections import defaultdict, deque
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np

from convserve.server.engines.cpu.device import CpuDevice

UUID = uuid.UUID(int=1)
# A server with this environment has the same GPU.
ENVIRONMENT = {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parent), str(Path(__file__).parents[3]), *sys.path])}

_pending = defaultdict(deque)
_thread = threading.local()


def finish(stream):
    while _pending[stream]:
        _pending[stream].popleft()()


class Stream:
    def __init__(self, non_blocking=True, ptr=None):
        self.ptr, self._outer = id(self) if ptr is None else ptr, []

    def __enter__(self):
        self._outer.append(get_current_stream())
        _thread.stream = self
        return self

    def __exit__(self, *exception):
        _thread.stream = self._outer.pop()


_DEFAULT = Stream(ptr=0)


def get_current_stream(ordinal=0):
    return getattr(_thread, "stream", _DEFAULT)


def _alloc(nbytes):
    block = np.full(nbytes + 256, 0xFF, "u1")
    return block[-block.ctypes.data % 256 :][:nbytes]


class ndarray:
    device = nullcontext()

    def __init__(self, shape, dtype, memory, strides=None):
        self.host = np.ndarray(shape, dtype, memory, 0, strides)

    def __getattr__(self, name):
        if name in ("shape", "ndim", "dtype", "strides", "itemsize", "nbytes"):
            return getattr(self.host, name)
        if name in ("transpose", "reshape", "view"):
            return lambda *arguments: _over(getattr(self.host, name)(*arguments))
        raise AttributeError(name)

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host.ctypes.data, device_id=0)

    def __dlpack_device__(self):
        return 2, 0

    def __getitem__(self, index):
        return _over(self.host[index])

    def __setitem__(self, index, source):
        _pending[get_current_stream().ptr].append(lambda: self.host.__setitem__(index, source.host))

    def __add__(self, other):
        total = empty(self.shape, self.dtype)
        _pending[get_current_stream().ptr].append(lambda: np.add(self.host, other.host, out=total.host))
        return total

    def conj(self):
        return asarray(self.get().conj())

    def max(self):
        return self.get().max()

    def min(self):
        return self.get().min()

    def astype(self, dtype):
        copy = empty(self.shape, dtype)
        copy[...] = self
        return copy

    def copy(self, order="C"):
        return self.astype(self.dtype)

    def get(self):
        finish(get_current_stream().ptr)
        return self.host.copy()


def _over(host):
    array = ndarray.__new__(ndarray)
    array.host = host
    return array


def empty(shape, dtype):
    return ndarray(shape, dtype, _alloc(int(np.prod(shape)) * np.dtype(dtype).itemsize))


def asarray(given):
    if interface := getattr(given, "__cuda_array_interface__", None):
        return _over(np.asarray(SimpleNamespace(__array_interface__=interface, owner=given)))
    array = empty(given.shape, given.dtype)
    array.host[...] = given
    return array


CUPY = ModuleType("cupy")
vars(CUPY).update(
    ndarray=ndarray,
    empty=empty,
    asarray=asarray,
    broadcast_to=lambda array, shape: _over(np.broadcast_to(array.host, shape)),
    get_default_memory_pool=lambda: SimpleNamespace(free_all_blocks=lambda: None),
    isfinite=lambda array: np.isfinite(array.get()),
    cuda=SimpleNamespace(
        Device=lambda ordinal: nullcontext(), Stream=Stream, get_current_stream=get_current_stream, alloc=_alloc
    ),
)


class Gpu:
    """In place of the SDK's driver."""

    uuid = UUID.bytes
    synchronize = staticmethod(finish)

    def __init__(self):
        self.mappings = {}

    def copy(self, target, source, nbytes, stream):
        finish(stream)
        ctypes.memmove(target, source, nbytes)

    def map(self, descriptor, nbytes):
        memory = np.frombuffer(mmap.mmap(descriptor, nbytes), "u1")
        self.mappings[memory.ctypes.data] = memory
        return memory.ctypes.data

    def unmap(self, address, nbytes):
        for stream in list(_pending):
            finish(stream)
        del self.mappings[address]


def _allocate_exported(device, nbytes, cleanup):
    os.ftruncate(descriptor := os.memfd_create("exported"), nbytes)
    address = (gpu := Gpu()).map(descriptor, nbytes)
    ctypes.memset(address, 0xFF, nbytes)
    cleanup.callback(gpu.unmap, address, nbytes)
    return address, descriptor


def share_the_cpu(set_attribute=setattr):
    """Makes the CPU engine's device a `SharedDevice`. It works at once, so it first finishes the stream it uses."""
    members = {
        "uuid": UUID,
        "use_stream": lambda device, handle: finish(handle),
        "synchronize_all": lambda device: None,
        "is_capturing": lambda device: False,
        "allocate_exported": _allocate_exported,
    }
    for name, member in members.items():
        set_attribute(CpuDevice, name, member)
