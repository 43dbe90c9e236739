"""Reads a DLPack capsule."""

import ctypes
import itertools
import operator
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

import numpy as np

from convserve.core.dtypes import Shape, parse_dtype

HOST_DEVICES = (1, 3)  # kDLCPU and kDLCUDAHost
CUDA_DEVICES = (2, 13)  # kDLCUDA and kDLCUDAManaged
UNSIGNED, BFLOAT = 1, 4
_KINDS = {0: "int", UNSIGNED: "uint", 2: "float", BFLOAT: "bfloat", 5: "complex"}
_BOOL = 6


class Tensor(ctypes.Structure):
    """DLTensor."""

    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


def tensor_in(capsule: Any) -> Tensor:
    """Valid for as long as the capsule is."""
    prototype = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    return Tensor.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


def read(capsule: Any) -> tuple[int, int, np.dtype[Any], Shape, Shape]:
    """The device's ordinal, the address, the dtype, the shape, and the strides in elements."""
    tensor = tensor_in(capsule)
    shape = tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else ()
    strides = tuple(tensor.strides[: tensor.ndim]) if tensor.strides else dense_strides(shape)
    kind = _KINDS.get(tensor.type_code, f"DLPack's type {tensor.type_code}, of bits ")
    dtype = parse_dtype("its dtype", "bool" if tensor.type_code == _BOOL else f"{kind}{tensor.bits}")
    return tensor.device_id, (tensor.data or 0) + tensor.byte_offset, dtype.numpy, shape, strides


def dense_strides(shape: Shape) -> Shape:
    return tuple(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1] if shape else ()
