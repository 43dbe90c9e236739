"""The bindings against cuDNN's own headers and library, neither of which needs a GPU."""

import ctypes
import enum
import re
import sys
from dataclasses import replace
from importlib import metadata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

if sys.platform != "linux":
    pytest.skip("cuDNN is installed on Linux only", allow_module_level=True)

import nvidia.cudnn

from convserve.core import geometry
from convserve.core.dtypes import DType
from convserve.core.options import Activation, ConvSettings, Layout
from convserve.core.problem import Direction, Gate
from convserve.server.engines.base import EngineError
from convserve.server.engines.cuda import copies, kernels
from convserve.server.engines.cudnn import constants, errata, graph, library
from convserve.server.engines.cufft import library as cufft


@pytest.fixture(scope="module")
def headers():
    folder = Path(next(iter(nvidia.cudnn.__path__))) / "include"
    text = (folder / "cudnn_graph.h").read_text() + (folder / "cudnn_ops.h").read_text()
    return re.sub(r"/\*.*?\*/|//[^\n]*|CUDNN_DEPRECATED_ENUM", "", text, flags=re.DOTALL)


def test_constants_are_the_headers(headers):
    declared = {}
    for body in re.findall(r"typedef enum \{(.*?)\}", headers, re.DOTALL):
        value = -1
        for name, text in re.findall(r"(\w+)\s*(?:=\s*(\w+?)U?)?\s*(?:,|$)", body):
            value = declared[name] = value + 1 if not text else int(text) if text.isdigit() else declared[text]
    kinds = [kind for kind in vars(constants).values() if isinstance(kind, enum.EnumType) and kind.__members__]
    ours = {kind.PREFIX + name: member.value for kind in kinds for name, member in kind.__members__.items()}
    assert len(ours) > 100
    assert ours == {name: declared[name] for name in ours}


@pytest.mark.parametrize("name", library.PROTOTYPES)
def test_prototypes_are_the_headers(headers, name):
    def c_type(parameter):
        if "*" in parameter or re.search(r"Handle_t|Descriptor_t|Stream_t", parameter):
            return ctypes.c_void_p
        return ctypes.c_int64 if "int64_t" in parameter else ctypes.c_int

    (parameters,) = re.findall(rf"cudnnStatus_t CUDNNWINAPI\s+{name}\((.*?)\);", headers, re.DOTALL)
    ours = [ctypes.c_void_p if issubclass(each, ctypes._Pointer) else each for each in library.PROTOTYPES[name]]
    assert ours == [c_type(parameter) for parameter in parameters.split(",")]


def test_cufft_bindings_are_its_headers():
    folder = Path(cufft.load()._name).parents[1] / "include"
    header = re.sub(r"/\*.*?\*/|//[^\n]*", "", (folder / "cufft.h").read_text(), flags=re.DOTALL)
    for name, value in (*cufft.TYPES.items(), ("ALLOC_FAILED", cufft.ALLOC_FAILED)):
        assert int(re.search(rf"CUFFT_{name}\s*=\s*(\w+)", header)[1], 16) == value
    for name in ("FORWARD", "INVERSE"):
        assert int(re.search(rf"#define CUFFT_{name}\s+(\S+)", header)[1]) == getattr(cufft, name)
    for name, parameters in cufft.PROTOTYPES.items():
        (declared,) = re.findall(rf"cufftResult CUFFTAPI\s+{name}\((.*?)\);", header, re.DOTALL)
        theirs = [
            ctypes.c_void_p
            if re.search(r"\*|Stream_t", each)
            else ctypes.c_longlong
            if "long" in each
            else ctypes.c_int
            for each in declared.split(",")
        ]
        assert [ctypes.c_void_p if issubclass(each, ctypes._Pointer) else each for each in parameters] == theirs


def test_cublas_version_is_its_packages():
    assert metadata.version("nvidia-cublas").startswith(f"{library.cublas_version()}.")


@pytest.mark.parametrize(
    ("direction", "rank", "platform", "banned"),
    [
        ("dgrad", 3, (90, (9, 19, 0), (13, 1, 0)), {23}),
        ("dgrad", 2, (90, (9, 19, 0), (13, 1, 0)), set()),
        ("wgrad", 3, (90, (9, 29, 0), (13, 1, 0)), set()),
        ("forward", 2, (120, (9, 23, 0), (13, 6, 0)), {58}),
        ("dgrad", 3, (120, (9, 29, 0), (13, 6, 0)), {23, 63}),
        ("wgrad", 2, (120, (9, 29, 0), ()), {63}),
        ("wgrad", 2, (120, (9, 29, 0), (13, 6, 1)), set()),
        ("wgrad", 2, (120, (9, 22, 9), (13, 1, 0)), set()),
        ("forward", 2, (86, (9, 23, 1), (13, 1, 0)), {5}),
        ("forward", 2, (86, (9, 23, 0), (13, 1, 0)), set()),
        ("forward", 2, (86, (9, 24, 0), (13, 1, 0)), set()),
        ("forward", 2, (89, (9, 23, 1), (13, 1, 0)), set()),
    ],
)
def test_engines_are_banned_by_version_and_architecture(direction, rank, platform, banned):
    shapes = (1, 1, *[8] * rank), (4, 1, *[3] * rank)
    problem = geometry.describe(Direction(direction), DType.FLOAT16, *shapes, ConvSettings(), False)
    assert errata.banned_engines(errata.Platform(*platform), problem) == banned


@given(st.integers(1, 2**31 - 1), st.integers(0, 2**31 - 1))
def test_multiplying_by_the_magic_number_divides(divisor, number):
    magic, shift = copies._magic_number(divisor)
    for each in (number, number // divisor * divisor, max(number // divisor * divisor - 1, 0)):
        assert (each + (each * magic >> 32)) % 2**32 >> shift == each // divisor


@pytest.mark.parametrize("direction", Direction)
@pytest.mark.parametrize("dtype", [DType.FLOAT16, DType.BFLOAT16, DType.FLOAT32, DType.FLOAT64])
def test_cudnn_accepts_our_operations_and_shape_arithmetic(direction, dtype):
    fused = direction is not Direction.WGRAD
    settings = ConvSettings(
        (2, 1), (1, 2), (1, 2), 2, Layout.CHANNELS_LAST, activation=Activation.RELU if fused else None
    )
    problem = geometry.describe(direction, dtype, (2, 9, 8, 6), (4, 3, 2, 3), settings, bias=fused)
    wrong = replace(problem)
    vars(wrong)["y_size"] = (problem.y_size[0] + 1, problem.y_size[1])
    with library.Descriptors(library.Library()) as descriptors:
        assert len(graph.operations(descriptors, problem)) == (3 if fused else 1)
        with pytest.raises(EngineError, match="BAD_PARAM"):
            graph.operations(descriptors, wrong)


@pytest.mark.parametrize("architecture", [75, 90, 120])
@pytest.mark.parametrize(
    "variant",
    [
        kernels.Variant("cuda/copy.cu", DType.BFLOAT16, DType.FLOAT32),
        kernels.Variant("cuda/copy.cu", DType.INT32, DType.FLOAT64, wide_index=True),
        kernels.Variant("cuda/copy.cu", DType.INT8, DType.INT8),
        kernels.Variant("cuda/copy.cu", DType.FLOAT32, DType.UINT16, vector_width=4),
        kernels.Variant("cuda/copy.cu", DType.UINT8, DType.FLOAT64, vector_width=2),
        kernels.Variant("cuda/copy.cu", DType.FLOAT16, DType.FLOAT16, vector_width=8, gate=Gate.GELU),
        kernels.Variant("cuda/copy.cu", DType.FLOAT16, DType.FLOAT16, vector_width=8),
        kernels.Variant("cuda/copy.cu", DType.FLOAT32, DType.FLOAT32, vector_width=4, moves_bits=True),
        kernels.Variant("cuda/copy.cu", DType.FLOAT16, DType.FLOAT16, moves_bits=True),
        kernels.Variant("cuda/pooling.cu", DType.FLOAT16, DType.FLOAT16, vector_width=8),
        kernels.Variant("cuda/pooling.cu", DType.FLOAT64, DType.FLOAT64, wide_index=True),
        kernels.Variant("cuda/stream_pause.cu", DType.FLOAT32, DType.FLOAT32),
        kernels.Variant("cufft/spectra.cu", DType.FLOAT64, DType.FLOAT64),
        kernels.Variant("cufft/spectra.cu", DType.FLOAT32, DType.FLOAT32, vector_width=4),
        kernels.Variant("cufft/nonfinite.cu", DType.FLOAT32, DType.FLOAT32),
        kernels.Variant("cufft/nonfinite.cu", DType.FLOAT64, DType.FLOAT64, vector_width=2),
        kernels.Variant("cudnn/log_softmax.cu", DType.FLOAT16, DType.FLOAT16),
        kernels.Variant("cudnn/log_softmax.cu", DType.FLOAT64, DType.FLOAT64),
    ],
)
@pytest.mark.slow
def test_helper_kernel_compiles(variant, architecture):
    assert kernels.compile_source(kernels.source_of(variant), architecture).startswith(b"\x7fELF")
