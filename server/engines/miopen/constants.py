"""MIOpen's enums. A member's name in `miopen.h` is its class's prefix and its own name, give or take underscores."""

from enum import IntEnum, nonmember


class Status(IntEnum):
    PREFIX = nonmember("miopenStatus")
    SUCCESS = 0
    BAD_PARM = 3
    ALLOC_FAILED = 4


class DataType(IntEnum):
    PREFIX = nonmember("miopen")
    HALF = 0
    FLOAT = 1
    INT32 = 2
    INT8 = 3
    BFLOAT16 = 5


class Layout(IntEnum):
    PREFIX = nonmember("miopenTensor")
    NCHW = 0
    NHWC = 1
    NCDHW = 7
    NDHWC = 8


class ConvolutionMode(IntEnum):
    PREFIX = nonmember("miopen")
    # A cross-correlation. The next mode transposes the convolution; none flips the filter.
    CONVOLUTION = 0


class Attribute(IntEnum):
    PREFIX = nonmember("MIOPEN_CONVOLUTION_ATTRIB_")
    FP16_ALT_IMPL = 0
    DETERMINISTIC = 1
    # Later than MIOpen 3.4.
    MATH_TYPE = 3


class MathType(IntEnum):
    """Later than MIOpen 3.4."""

    PREFIX = nonmember("miopenMath")
    PEDANTIC = 1


class ProblemDirection(IntEnum):
    PREFIX = nonmember("miopenProblemDirection")
    FORWARD = 0
    BACKWARD = 1
    BACKWARD_WEIGHTS = 2


class Argument(IntEnum):
    PREFIX = nonmember("miopenTensorConvolution")
    X = 1
    W = 2
    Y = 3


class Family(IntEnum):
    PREFIX = nonmember("miopenConvolutionAlgo")
    GEMM = 0
    DIRECT = 1
    FFT = 2
    WINOGRAD = 3
    IMPLICIT_GEMM = 5


class TensorOp(IntEnum):
    PREFIX = nonmember("miopenTensorOp")
    ADD = 0
    MAX = 3


class SoftmaxOption(IntEnum):
    PREFIX = nonmember("MIOPEN_SOFTMAX_")
    ACCURATE = 1
    MODE_CHANNEL = 1
