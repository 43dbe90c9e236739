"""A convolution as a cuDNN operation graph."""

from collections.abc import Sequence

from convserve.core.dtypes import DType, TensorSpec
from convserve.core.problem import RELU, ActivationFunction, Convolution, Direction, Gate, Role
from convserve.server.engines.cudnn.constants import Attr, Kind, Mode, Type
from convserve.server.engines.cudnn.library import DATA_TYPES, Attribute, Descriptors
from convserve.server.engines.views import View, channels_first

UIDS = {Role.X: 1, Role.W: 2, Role.Y: 3, Role.BIAS: 4, Role.RESIDUAL: 5}
_FIRST_VIRTUAL_UID = 10
# The widest load that cuDNN's kernels make.
_ALIGNMENT = 32

# The operation's kind, its attributes' common prefix, and their names for x, w and y.
_OPERATIONS = {
    Direction.FORWARD: (Kind.OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR, "FORWARD", ("X", "W", "Y")),
    Direction.DGRAD: (Kind.OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR, "BWD_DATA", ("DX", "W", "DY")),
    Direction.WGRAD: (Kind.OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR, "BWD_FILTER", ("X", "DW", "DY")),
}
_GATES = {
    Gate.SILU: Mode.POINTWISE_SWISH_FWD,
    Gate.GELU: Mode.POINTWISE_GELU_FWD,
    Gate.GELU_TANH: Mode.POINTWISE_GELU_APPROX_TANH_FWD,
}


def is_native(problem: Convolution) -> bool:
    natural = DType.INT32 if problem.dtype is DType.INT8 else problem.dtype
    return (
        problem.dtype in DATA_TYPES
        and problem.out_dtype is natural
        and problem.rank >= 2
        and problem.data_storage is problem.filter_storage
        and not problem.data_storage.vector
        and not problem.flip
        and (problem.activation and problem.activation.gate) in (None, *_GATES)
        # cuDNN 9.19 accepts uneven padding, but then a heuristic crashes and some kernels write out of bounds.
        and all(before == after for before, after in problem.padding)
    )


def operation_graph(descriptors: Descriptors, handle: int, problem: Convolution) -> int:
    return descriptors.finalized(
        Kind.OPERATIONGRAPH_DESCRIPTOR,
        (Attr.OPERATIONGRAPH_HANDLE, Type.HANDLE, handle),
        (Attr.OPERATIONGRAPH_OPS, Type.BACKEND_DESCRIPTOR, operations(descriptors, problem)),
    )


def operations(descriptors: Descriptors, problem: Convolution) -> list[int]:
    """The convolution, residual, bias and activation, in the order that precompiled engines expect. Needs no GPU."""
    tensors = {role: _tensor(descriptors, problem, role) for role in problem.input_roles}
    adding = [(Attr.POINTWISE_MODE, Type.POINTWISE_MODE, Mode.POINTWISE_ADD)]
    epilogue: list[tuple[Sequence[Attribute], int]] = [
        (adding, tensors[role]) for role in (Role.RESIDUAL, Role.BIAS) if role in tensors
    ]
    if problem.activation:
        epilogue.append((_activation(problem.activation), 0))
    results = [_tensor(descriptors, problem, problem.output_role, _FIRST_VIRTUAL_UID + i) for i in range(len(epilogue))]
    results.append(_tensor(descriptors, problem, problem.output_role))
    tensors[problem.output_role] = results[0]
    return [
        _convolution(descriptors, problem, tensors),
        *(
            _pointwise(descriptors, problem, function, source, addend, target)
            for (function, addend), source, target in zip(epilogue, results, results[1:], strict=False)
        ),
    ]


def _activation(activation: ActivationFunction) -> list[Attribute]:
    if activation.gate:
        return [(Attr.POINTWISE_MODE, Type.POINTWISE_MODE, _GATES[activation.gate])]
    mode = Mode.POINTWISE_SIGMOID_FWD if activation.sigmoid else Mode.POINTWISE_RELU_FWD
    attributes: list[Attribute] = [
        (Attr.POINTWISE_MODE, Type.POINTWISE_MODE, mode),
        (Attr.POINTWISE_NAN_PROPAGATION, Type.NAN_PROPOGATION, Mode.PROPAGATE_NAN),
    ]
    if activation.high is not None:
        attributes.append((Attr.POINTWISE_RELU_UPPER_CLIP, Type.DOUBLE, activation.high))
    elif activation != RELU and not activation.sigmoid:
        attributes.append((Attr.POINTWISE_RELU_LOWER_CLIP_SLOPE, Type.DOUBLE, activation.slope))
    return attributes


def _tensor(descriptors: Descriptors, problem: Convolution, role: Role, virtual_uid: int = 0) -> int:
    spec = problem.spec(role)
    if role is Role.BIAS:
        spec = TensorSpec(spec.dtype, problem.data_storage.shape(1, spec.size, (1,) * problem.rank))
    view = channels_first(View.dense(spec), problem.storage(role))
    dtype = spec.dtype.accumulator if virtual_uid else spec.dtype
    return descriptors.finalized(
        Kind.TENSOR_DESCRIPTOR,
        (Attr.TENSOR_DATA_TYPE, Type.DATA_TYPE, DATA_TYPES[dtype]),
        (Attr.TENSOR_DIMENSIONS, Type.INT64, view.shape),
        (Attr.TENSOR_STRIDES, Type.INT64, [stride // spec.dtype.itemsize for stride in view.strides]),
        (Attr.TENSOR_UNIQUE_ID, Type.INT64, virtual_uid or UIDS[role]),
        (Attr.TENSOR_BYTE_ALIGNMENT, Type.INT64, _ALIGNMENT),
        (Attr.TENSOR_IS_VIRTUAL, Type.BOOLEAN, bool(virtual_uid)),
    )


def _convolution(descriptors: Descriptors, problem: Convolution, tensors: dict[Role, int]) -> int:
    before, after = zip(*problem.padding, strict=True)
    geometry = descriptors.finalized(
        Kind.CONVOLUTION_DESCRIPTOR,
        (Attr.CONVOLUTION_COMP_TYPE, Type.DATA_TYPE, DATA_TYPES[problem.dtype.accumulator]),
        (Attr.CONVOLUTION_CONV_MODE, Type.CONVOLUTION_MODE, Mode.CROSS_CORRELATION),
        (Attr.CONVOLUTION_SPATIAL_DIMS, Type.INT64, problem.rank),
        (Attr.CONVOLUTION_PRE_PADDINGS, Type.INT64, before),
        (Attr.CONVOLUTION_POST_PADDINGS, Type.INT64, after),
        (Attr.CONVOLUTION_DILATIONS, Type.INT64, problem.dilation),
        (Attr.CONVOLUTION_FILTER_STRIDES, Type.INT64, problem.stride),
    )
    kind, prefix, (x, w, y) = _OPERATIONS[problem.direction]
    scalar = Type.DOUBLE if problem.dtype is DType.FLOAT64 else Type.FLOAT
    attributes = {
        x: (Type.BACKEND_DESCRIPTOR, tensors[Role.X]),
        w: (Type.BACKEND_DESCRIPTOR, tensors[Role.W]),
        y: (Type.BACKEND_DESCRIPTOR, tensors[Role.Y]),
        "CONV_DESC": (Type.BACKEND_DESCRIPTOR, geometry),
        "ALPHA": (scalar, 1),
        "BETA": (scalar, 0),
    }
    return descriptors.finalized(
        kind,
        *((Attr[f"OPERATION_CONVOLUTION_{prefix}_{name}"], *typed) for name, typed in attributes.items()),
    )


def _pointwise(
    descriptors: Descriptors,
    problem: Convolution,
    attributes: Sequence[Attribute],
    source: int,
    addend: int,
    target: int,
) -> int:
    precision = (Attr.POINTWISE_MATH_PREC, Type.DATA_TYPE, DATA_TYPES[problem.dtype.accumulator])
    function = descriptors.finalized(Kind.POINTWISE_DESCRIPTOR, *attributes, precision)
    return descriptors.finalized(
        Kind.OPERATION_POINTWISE_DESCRIPTOR,
        (Attr.OPERATION_POINTWISE_PW_DESCRIPTOR, Type.BACKEND_DESCRIPTOR, function),
        (Attr.OPERATION_POINTWISE_XDESC, Type.BACKEND_DESCRIPTOR, source),
        *([(Attr.OPERATION_POINTWISE_BDESC, Type.BACKEND_DESCRIPTOR, addend)] if addend else []),
        (Attr.OPERATION_POINTWISE_YDESC, Type.BACKEND_DESCRIPTOR, target),
    )
