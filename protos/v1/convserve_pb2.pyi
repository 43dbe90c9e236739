from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DTYPE_UNSPECIFIED: _ClassVar[DType]
    DTYPE_FLOAT16: _ClassVar[DType]
    DTYPE_BFLOAT16: _ClassVar[DType]
    DTYPE_FLOAT32: _ClassVar[DType]
    DTYPE_FLOAT64: _ClassVar[DType]
    DTYPE_COMPLEX64: _ClassVar[DType]
    DTYPE_COMPLEX128: _ClassVar[DType]
    DTYPE_INT8: _ClassVar[DType]
    DTYPE_INT32: _ClassVar[DType]
    DTYPE_UINT8: _ClassVar[DType]
    DTYPE_INT16: _ClassVar[DType]
    DTYPE_UINT16: _ClassVar[DType]
    DTYPE_INT64: _ClassVar[DType]
    DTYPE_BOOL: _ClassVar[DType]

class Layout(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    LAYOUT_UNSPECIFIED: _ClassVar[Layout]
    LAYOUT_CHANNELS_FIRST: _ClassVar[Layout]
    LAYOUT_CHANNELS_LAST: _ClassVar[Layout]
    LAYOUT_NCHW_VECT_C: _ClassVar[Layout]

class PaddingMode(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PADDING_MODE_UNSPECIFIED: _ClassVar[PaddingMode]
    PADDING_MODE_SAME: _ClassVar[PaddingMode]
    PADDING_MODE_VALID: _ClassVar[PaddingMode]
    PADDING_MODE_FULL: _ClassVar[PaddingMode]
    PADDING_MODE_SAME_LOWER: _ClassVar[PaddingMode]
    PADDING_MODE_REFLECT: _ClassVar[PaddingMode]
    PADDING_MODE_REPLICATE: _ClassVar[PaddingMode]
    PADDING_MODE_CIRCULAR: _ClassVar[PaddingMode]
    PADDING_MODE_SYMMETRIC: _ClassVar[PaddingMode]

class Activation(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTIVATION_UNSPECIFIED: _ClassVar[Activation]
    ACTIVATION_RELU: _ClassVar[Activation]

class Precision(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRECISION_UNSPECIFIED: _ClassVar[Precision]
    PRECISION_FULL: _ClassVar[Precision]
    PRECISION_DIRECT: _ClassVar[Precision]
    PRECISION_FAST: _ClassVar[Precision]

class Tuning(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TUNING_UNSPECIFIED: _ClassVar[Tuning]
    TUNING_WAIT: _ClassVar[Tuning]
    TUNING_BACKGROUND: _ClassVar[Tuning]
    TUNING_OFF: _ClassVar[Tuning]

class Direction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DIRECTION_UNSPECIFIED: _ClassVar[Direction]
    DIRECTION_FORWARD: _ClassVar[Direction]
    DIRECTION_DGRAD: _ClassVar[Direction]
    DIRECTION_WGRAD: _ClassVar[Direction]

class JobState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    JOB_STATE_UNSPECIFIED: _ClassVar[JobState]
    JOB_STATE_UPLOADING: _ClassVar[JobState]
    JOB_STATE_RUNNING: _ClassVar[JobState]
    JOB_STATE_DONE: _ClassVar[JobState]
    JOB_STATE_CANCELLED: _ClassVar[JobState]
    JOB_STATE_FAILED: _ClassVar[JobState]

class Operator(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OPERATOR_UNSPECIFIED: _ClassVar[Operator]
    OPERATOR_CONV: _ClassVar[Operator]
    OPERATOR_CONV_TRANSPOSE: _ClassVar[Operator]
    OPERATOR_DENSE: _ClassVar[Operator]
    OPERATOR_ADD: _ClassVar[Operator]
    OPERATOR_CONCAT: _ClassVar[Operator]
    OPERATOR_MAX_POOL: _ClassVar[Operator]
    OPERATOR_AVERAGE_POOL: _ClassVar[Operator]
    OPERATOR_GLOBAL_MAX_POOL: _ClassVar[Operator]
    OPERATOR_GLOBAL_AVERAGE_POOL: _ClassVar[Operator]
    OPERATOR_FLATTEN: _ClassVar[Operator]
    OPERATOR_RELU: _ClassVar[Operator]
    OPERATOR_LEAKY_RELU: _ClassVar[Operator]
    OPERATOR_CLIP: _ClassVar[Operator]
    OPERATOR_SIGMOID: _ClassVar[Operator]
    OPERATOR_SOFTMAX: _ClassVar[Operator]
    OPERATOR_CONSTANT: _ClassVar[Operator]
    OPERATOR_SHAPE: _ClassVar[Operator]
    OPERATOR_RANGE: _ClassVar[Operator]
    OPERATOR_CAST: _ClassVar[Operator]
    OPERATOR_SUBTRACT: _ClassVar[Operator]
    OPERATOR_MULTIPLY: _ClassVar[Operator]
    OPERATOR_DIVIDE: _ClassVar[Operator]
    OPERATOR_MODULO: _ClassVar[Operator]
    OPERATOR_FMOD: _ClassVar[Operator]
    OPERATOR_POWER: _ClassVar[Operator]
    OPERATOR_MINIMUM: _ClassVar[Operator]
    OPERATOR_MAXIMUM: _ClassVar[Operator]
    OPERATOR_EQUAL: _ClassVar[Operator]
    OPERATOR_LESS: _ClassVar[Operator]
    OPERATOR_LESS_EQUAL: _ClassVar[Operator]
    OPERATOR_LOGICAL_AND: _ClassVar[Operator]
    OPERATOR_LOGICAL_OR: _ClassVar[Operator]
    OPERATOR_LOGICAL_NOT: _ClassVar[Operator]
    OPERATOR_WHERE: _ClassVar[Operator]
    OPERATOR_NEGATE: _ClassVar[Operator]
    OPERATOR_ABS: _ClassVar[Operator]
    OPERATOR_SIGN: _ClassVar[Operator]
    OPERATOR_FLOOR: _ClassVar[Operator]
    OPERATOR_CEIL: _ClassVar[Operator]
    OPERATOR_ROUND: _ClassVar[Operator]
    OPERATOR_SQRT: _ClassVar[Operator]
    OPERATOR_EXP: _ClassVar[Operator]
    OPERATOR_LOG: _ClassVar[Operator]
    OPERATOR_SIN: _ClassVar[Operator]
    OPERATOR_COS: _ClassVar[Operator]
    OPERATOR_TANH: _ClassVar[Operator]
    OPERATOR_ERF: _ClassVar[Operator]
    OPERATOR_PRELU: _ClassVar[Operator]
    OPERATOR_SILU: _ClassVar[Operator]
    OPERATOR_GELU: _ClassVar[Operator]
    OPERATOR_GELU_TANH: _ClassVar[Operator]
    OPERATOR_HARD_SWISH: _ClassVar[Operator]
    OPERATOR_HARD_SIGMOID: _ClassVar[Operator]
    OPERATOR_ELU: _ClassVar[Operator]
    OPERATOR_SOFTPLUS: _ClassVar[Operator]
    OPERATOR_MISH: _ClassVar[Operator]
    OPERATOR_RESHAPE: _ClassVar[Operator]
    OPERATOR_SQUEEZE: _ClassVar[Operator]
    OPERATOR_UNSQUEEZE: _ClassVar[Operator]
    OPERATOR_TRANSPOSE: _ClassVar[Operator]
    OPERATOR_EXPAND: _ClassVar[Operator]
    OPERATOR_SLICE: _ClassVar[Operator]
    OPERATOR_GATHER: _ClassVar[Operator]
    OPERATOR_PAD: _ClassVar[Operator]
    OPERATOR_RESIZE: _ClassVar[Operator]
    OPERATOR_SUM: _ClassVar[Operator]
    OPERATOR_MEAN: _ClassVar[Operator]
    OPERATOR_PRODUCT: _ClassVar[Operator]
    OPERATOR_MAX: _ClassVar[Operator]
    OPERATOR_MIN: _ClassVar[Operator]
    OPERATOR_ARGMAX: _ClassVar[Operator]
    OPERATOR_ARGMIN: _ClassVar[Operator]
    OPERATOR_LOG_SOFTMAX: _ClassVar[Operator]
    OPERATOR_NORMALIZE: _ClassVar[Operator]
DTYPE_UNSPECIFIED: DType
DTYPE_FLOAT16: DType
DTYPE_BFLOAT16: DType
DTYPE_FLOAT32: DType
DTYPE_FLOAT64: DType
DTYPE_COMPLEX64: DType
DTYPE_COMPLEX128: DType
DTYPE_INT8: DType
DTYPE_INT32: DType
DTYPE_UINT8: DType
DTYPE_INT16: DType
DTYPE_UINT16: DType
DTYPE_INT64: DType
DTYPE_BOOL: DType
LAYOUT_UNSPECIFIED: Layout
LAYOUT_CHANNELS_FIRST: Layout
LAYOUT_CHANNELS_LAST: Layout
LAYOUT_NCHW_VECT_C: Layout
PADDING_MODE_UNSPECIFIED: PaddingMode
PADDING_MODE_SAME: PaddingMode
PADDING_MODE_VALID: PaddingMode
PADDING_MODE_FULL: PaddingMode
PADDING_MODE_SAME_LOWER: PaddingMode
PADDING_MODE_REFLECT: PaddingMode
PADDING_MODE_REPLICATE: PaddingMode
PADDING_MODE_CIRCULAR: PaddingMode
PADDING_MODE_SYMMETRIC: PaddingMode
ACTIVATION_UNSPECIFIED: Activation
ACTIVATION_RELU: Activation
PRECISION_UNSPECIFIED: Precision
PRECISION_FULL: Precision
PRECISION_DIRECT: Precision
PRECISION_FAST: Precision
TUNING_UNSPECIFIED: Tuning
TUNING_WAIT: Tuning
TUNING_BACKGROUND: Tuning
TUNING_OFF: Tuning
DIRECTION_UNSPECIFIED: Direction
DIRECTION_FORWARD: Direction
DIRECTION_DGRAD: Direction
DIRECTION_WGRAD: Direction
JOB_STATE_UNSPECIFIED: JobState
JOB_STATE_UPLOADING: JobState
JOB_STATE_RUNNING: JobState
JOB_STATE_DONE: JobState
JOB_STATE_CANCELLED: JobState
JOB_STATE_FAILED: JobState
OPERATOR_UNSPECIFIED: Operator
OPERATOR_CONV: Operator
OPERATOR_CONV_TRANSPOSE: Operator
OPERATOR_DENSE: Operator
OPERATOR_ADD: Operator
OPERATOR_CONCAT: Operator
OPERATOR_MAX_POOL: Operator
OPERATOR_AVERAGE_POOL: Operator
OPERATOR_GLOBAL_MAX_POOL: Operator
OPERATOR_GLOBAL_AVERAGE_POOL: Operator
OPERATOR_FLATTEN: Operator
OPERATOR_RELU: Operator
OPERATOR_LEAKY_RELU: Operator
OPERATOR_CLIP: Operator
OPERATOR_SIGMOID: Operator
OPERATOR_SOFTMAX: Operator
OPERATOR_CONSTANT: Operator
OPERATOR_SHAPE: Operator
OPERATOR_RANGE: Operator
OPERATOR_CAST: Operator
OPERATOR_SUBTRACT: Operator
OPERATOR_MULTIPLY: Operator
OPERATOR_DIVIDE: Operator
OPERATOR_MODULO: Operator
OPERATOR_FMOD: Operator
OPERATOR_POWER: Operator
OPERATOR_MINIMUM: Operator
OPERATOR_MAXIMUM: Operator
OPERATOR_EQUAL: Operator
OPERATOR_LESS: Operator
OPERATOR_LESS_EQUAL: Operator
OPERATOR_LOGICAL_AND: Operator
OPERATOR_LOGICAL_OR: Operator
OPERATOR_LOGICAL_NOT: Operator
OPERATOR_WHERE: Operator
OPERATOR_NEGATE: Operator
OPERATOR_ABS: Operator
OPERATOR_SIGN: Operator
OPERATOR_FLOOR: Operator
OPERATOR_CEIL: Operator
OPERATOR_ROUND: Operator
OPERATOR_SQRT: Operator
OPERATOR_EXP: Operator
OPERATOR_LOG: Operator
OPERATOR_SIN: Operator
OPERATOR_COS: Operator
OPERATOR_TANH: Operator
OPERATOR_ERF: Operator
OPERATOR_PRELU: Operator
OPERATOR_SILU: Operator
OPERATOR_GELU: Operator
OPERATOR_GELU_TANH: Operator
OPERATOR_HARD_SWISH: Operator
OPERATOR_HARD_SIGMOID: Operator
OPERATOR_ELU: Operator
OPERATOR_SOFTPLUS: Operator
OPERATOR_MISH: Operator
OPERATOR_RESHAPE: Operator
OPERATOR_SQUEEZE: Operator
OPERATOR_UNSQUEEZE: Operator
OPERATOR_TRANSPOSE: Operator
OPERATOR_EXPAND: Operator
OPERATOR_SLICE: Operator
OPERATOR_GATHER: Operator
OPERATOR_PAD: Operator
OPERATOR_RESIZE: Operator
OPERATOR_SUM: Operator
OPERATOR_MEAN: Operator
OPERATOR_PRODUCT: Operator
OPERATOR_MAX: Operator
OPERATOR_MIN: Operator
OPERATOR_ARGMAX: Operator
OPERATOR_ARGMIN: Operator
OPERATOR_LOG_SOFTMAX: Operator
OPERATOR_NORMALIZE: Operator

class Tensor(_message.Message):
    __slots__ = ("dtype", "shape", "data", "values", "id", "chunked", "lease_seconds", "device")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    CHUNKED_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    data: bytes
    values: _containers.RepeatedScalarFieldContainer[float]
    id: str
    chunked: bool
    lease_seconds: float
    device: int
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., values: _Optional[_Iterable[float]] = ..., id: _Optional[str] = ..., chunked: _Optional[bool] = ..., lease_seconds: _Optional[float] = ..., device: _Optional[int] = ...) -> None: ...

class Convolution(_message.Message):
    __slots__ = ("stride", "padding", "padding_mode", "dilation", "groups", "layout", "filter_layout", "flip", "activation", "out_dtype", "padding_rule")
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PADDING_MODE_FIELD_NUMBER: _ClassVar[int]
    DILATION_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    FILTER_LAYOUT_FIELD_NUMBER: _ClassVar[int]
    FLIP_FIELD_NUMBER: _ClassVar[int]
    ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    OUT_DTYPE_FIELD_NUMBER: _ClassVar[int]
    PADDING_RULE_FIELD_NUMBER: _ClassVar[int]
    stride: _containers.RepeatedScalarFieldContainer[int]
    padding: _containers.RepeatedScalarFieldContainer[int]
    padding_mode: PaddingMode
    dilation: _containers.RepeatedScalarFieldContainer[int]
    groups: int
    layout: Layout
    filter_layout: Layout
    flip: bool
    activation: Activation
    out_dtype: DType
    padding_rule: PaddingMode
    def __init__(self, stride: _Optional[_Iterable[int]] = ..., padding: _Optional[_Iterable[int]] = ..., padding_mode: _Optional[_Union[PaddingMode, str]] = ..., dilation: _Optional[_Iterable[int]] = ..., groups: _Optional[int] = ..., layout: _Optional[_Union[Layout, str]] = ..., filter_layout: _Optional[_Union[Layout, str]] = ..., flip: _Optional[bool] = ..., activation: _Optional[_Union[Activation, str]] = ..., out_dtype: _Optional[_Union[DType, str]] = ..., padding_rule: _Optional[_Union[PaddingMode, str]] = ...) -> None: ...

class Policy(_message.Message):
    __slots__ = ("precision", "deterministic", "algorithm_id", "tuning", "workspace_limit")
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_ID_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_LIMIT_FIELD_NUMBER: _ClassVar[int]
    precision: Precision
    deterministic: bool
    algorithm_id: str
    tuning: Tuning
    workspace_limit: int
    def __init__(self, precision: _Optional[_Union[Precision, str]] = ..., deterministic: _Optional[bool] = ..., algorithm_id: _Optional[str] = ..., tuning: _Optional[_Union[Tuning, str]] = ..., workspace_limit: _Optional[int] = ...) -> None: ...

class Delivery(_message.Message):
    __slots__ = ("keep", "as_values")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    AS_VALUES_FIELD_NUMBER: _ClassVar[int]
    keep: bool
    as_values: bool
    def __init__(self, keep: _Optional[bool] = ..., as_values: _Optional[bool] = ...) -> None: ...

class ForwardRequest(_message.Message):
    __slots__ = ("x", "w", "bias", "convolution", "policy", "delivery")
    X_FIELD_NUMBER: _ClassVar[int]
    W_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    x: Tensor
    w: Tensor
    bias: Tensor
    convolution: Convolution
    policy: Policy
    delivery: Delivery
    def __init__(self, x: _Optional[_Union[Tensor, _Mapping]] = ..., w: _Optional[_Union[Tensor, _Mapping]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ...) -> None: ...

class DgradRequest(_message.Message):
    __slots__ = ("dy", "w", "bias", "convolution", "policy", "delivery", "x_shape")
    DY_FIELD_NUMBER: _ClassVar[int]
    W_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    X_SHAPE_FIELD_NUMBER: _ClassVar[int]
    dy: Tensor
    w: Tensor
    bias: Tensor
    convolution: Convolution
    policy: Policy
    delivery: Delivery
    x_shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, dy: _Optional[_Union[Tensor, _Mapping]] = ..., w: _Optional[_Union[Tensor, _Mapping]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., x_shape: _Optional[_Iterable[int]] = ...) -> None: ...

class WgradRequest(_message.Message):
    __slots__ = ("dy", "x", "w_shape", "convolution", "policy", "delivery")
    DY_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    W_SHAPE_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    dy: Tensor
    x: Tensor
    w_shape: _containers.RepeatedScalarFieldContainer[int]
    convolution: Convolution
    policy: Policy
    delivery: Delivery
    def __init__(self, dy: _Optional[_Union[Tensor, _Mapping]] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., w_shape: _Optional[_Iterable[int]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ...) -> None: ...

class Gradient(_message.Message):
    __slots__ = ("algorithm_id",)
    ALGORITHM_ID_FIELD_NUMBER: _ClassVar[int]
    algorithm_id: str
    def __init__(self, algorithm_id: _Optional[str] = ...) -> None: ...

class BackwardRequest(_message.Message):
    __slots__ = ("dy", "x", "w", "convolution", "policy", "delivery", "dx", "dw", "db")
    DY_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    W_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    DX_FIELD_NUMBER: _ClassVar[int]
    DW_FIELD_NUMBER: _ClassVar[int]
    DB_FIELD_NUMBER: _ClassVar[int]
    dy: Tensor
    x: Tensor
    w: Tensor
    convolution: Convolution
    policy: Policy
    delivery: Delivery
    dx: Gradient
    dw: Gradient
    db: Gradient
    def __init__(self, dy: _Optional[_Union[Tensor, _Mapping]] = ..., x: _Optional[_Union[Tensor, _Mapping]] = ..., w: _Optional[_Union[Tensor, _Mapping]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., dx: _Optional[_Union[Gradient, _Mapping]] = ..., dw: _Optional[_Union[Gradient, _Mapping]] = ..., db: _Optional[_Union[Gradient, _Mapping]] = ...) -> None: ...

class ConvTransposeRequest(_message.Message):
    __slots__ = ("x", "w", "bias", "convolution", "policy", "delivery", "output_padding")
    X_FIELD_NUMBER: _ClassVar[int]
    W_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PADDING_FIELD_NUMBER: _ClassVar[int]
    x: Tensor
    w: Tensor
    bias: Tensor
    convolution: Convolution
    policy: Policy
    delivery: Delivery
    output_padding: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, x: _Optional[_Union[Tensor, _Mapping]] = ..., w: _Optional[_Union[Tensor, _Mapping]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ..., output_padding: _Optional[_Iterable[int]] = ...) -> None: ...

class SoftmaxRequest(_message.Message):
    __slots__ = ("x", "axis", "log", "policy", "delivery")
    X_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    x: Tensor
    axis: int
    log: bool
    policy: Policy
    delivery: Delivery
    def __init__(self, x: _Optional[_Union[Tensor, _Mapping]] = ..., axis: _Optional[int] = ..., log: _Optional[bool] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ...) -> None: ...

class Stats(_message.Message):
    __slots__ = ("algorithm_id", "algorithm", "cache_hit", "queue_seconds", "tuning_seconds", "transfer_seconds", "compute_seconds", "request_id", "device", "batch_size")
    ALGORITHM_ID_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    CACHE_HIT_FIELD_NUMBER: _ClassVar[int]
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TUNING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_SECONDS_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    algorithm_id: str
    algorithm: str
    cache_hit: bool
    queue_seconds: float
    tuning_seconds: float
    transfer_seconds: float
    compute_seconds: float
    request_id: str
    device: int
    batch_size: int
    def __init__(self, algorithm_id: _Optional[str] = ..., algorithm: _Optional[str] = ..., cache_hit: _Optional[bool] = ..., queue_seconds: _Optional[float] = ..., tuning_seconds: _Optional[float] = ..., transfer_seconds: _Optional[float] = ..., compute_seconds: _Optional[float] = ..., request_id: _Optional[str] = ..., device: _Optional[int] = ..., batch_size: _Optional[int] = ...) -> None: ...

class TensorReply(_message.Message):
    __slots__ = ("result", "stats")
    RESULT_FIELD_NUMBER: _ClassVar[int]
    STATS_FIELD_NUMBER: _ClassVar[int]
    result: Tensor
    stats: Stats
    def __init__(self, result: _Optional[_Union[Tensor, _Mapping]] = ..., stats: _Optional[_Union[Stats, _Mapping]] = ...) -> None: ...

class BackwardReply(_message.Message):
    __slots__ = ("dx", "dw", "db")
    DX_FIELD_NUMBER: _ClassVar[int]
    DW_FIELD_NUMBER: _ClassVar[int]
    DB_FIELD_NUMBER: _ClassVar[int]
    dx: TensorReply
    dw: TensorReply
    db: TensorReply
    def __init__(self, dx: _Optional[_Union[TensorReply, _Mapping]] = ..., dw: _Optional[_Union[TensorReply, _Mapping]] = ..., db: _Optional[_Union[TensorReply, _Mapping]] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("tensor",)
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    tensor: Tensor
    def __init__(self, tensor: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class FetchRequest(_message.Message):
    __slots__ = ("id", "as_values")
    ID_FIELD_NUMBER: _ClassVar[int]
    AS_VALUES_FIELD_NUMBER: _ClassVar[int]
    id: str
    as_values: bool
    def __init__(self, id: _Optional[str] = ..., as_values: _Optional[bool] = ...) -> None: ...

class FreeRequest(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class FreeReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RenewRequest(_message.Message):
    __slots__ = ("ids",)
    IDS_FIELD_NUMBER: _ClassVar[int]
    ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, ids: _Optional[_Iterable[str]] = ...) -> None: ...

class RenewReply(_message.Message):
    __slots__ = ("unknown_ids",)
    UNKNOWN_IDS_FIELD_NUMBER: _ClassVar[int]
    unknown_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, unknown_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class TuneRequest(_message.Message):
    __slots__ = ("direction", "x_shape", "w_shape", "convolution", "policy", "dtype", "bias", "chosen_only")
    DIRECTION_FIELD_NUMBER: _ClassVar[int]
    X_SHAPE_FIELD_NUMBER: _ClassVar[int]
    W_SHAPE_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_ONLY_FIELD_NUMBER: _ClassVar[int]
    direction: Direction
    x_shape: _containers.RepeatedScalarFieldContainer[int]
    w_shape: _containers.RepeatedScalarFieldContainer[int]
    convolution: Convolution
    policy: Policy
    dtype: DType
    bias: bool
    chosen_only: bool
    def __init__(self, direction: _Optional[_Union[Direction, str]] = ..., x_shape: _Optional[_Iterable[int]] = ..., w_shape: _Optional[_Iterable[int]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., dtype: _Optional[_Union[DType, str]] = ..., bias: _Optional[bool] = ..., chosen_only: _Optional[bool] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ("algorithm_id", "algorithm", "seconds", "workspace_bytes", "error", "notes", "rejection", "chosen", "resident_seconds", "chosen_for_resident")
    ALGORITHM_ID_FIELD_NUMBER: _ClassVar[int]
    ALGORITHM_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    WORKSPACE_BYTES_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    REJECTION_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FOR_RESIDENT_FIELD_NUMBER: _ClassVar[int]
    algorithm_id: str
    algorithm: str
    seconds: float
    workspace_bytes: int
    error: float
    notes: _containers.RepeatedScalarFieldContainer[str]
    rejection: str
    chosen: bool
    resident_seconds: float
    chosen_for_resident: bool
    def __init__(self, algorithm_id: _Optional[str] = ..., algorithm: _Optional[str] = ..., seconds: _Optional[float] = ..., workspace_bytes: _Optional[int] = ..., error: _Optional[float] = ..., notes: _Optional[_Iterable[str]] = ..., rejection: _Optional[str] = ..., chosen: _Optional[bool] = ..., resident_seconds: _Optional[float] = ..., chosen_for_resident: _Optional[bool] = ...) -> None: ...

class TuneReply(_message.Message):
    __slots__ = ("candidates", "cache_hit")
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    CACHE_HIT_FIELD_NUMBER: _ClassVar[int]
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    cache_hit: bool
    def __init__(self, candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ..., cache_hit: _Optional[bool] = ...) -> None: ...

class InfoRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class InfoReply(_message.Message):
    __slots__ = ("engine", "engine_reason", "device", "versions", "limits", "device_memory_bytes", "resident_bytes", "restarts", "devices", "serving_devices", "identity")
    class VersionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LimitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    ENGINE_REASON_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RESTARTS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    SERVING_DEVICES_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    engine: str
    engine_reason: str
    device: str
    versions: _containers.ScalarMap[str, str]
    limits: _containers.ScalarMap[str, float]
    device_memory_bytes: int
    resident_bytes: int
    restarts: int
    devices: _containers.RepeatedScalarFieldContainer[int]
    serving_devices: _containers.RepeatedScalarFieldContainer[int]
    identity: str
    def __init__(self, engine: _Optional[str] = ..., engine_reason: _Optional[str] = ..., device: _Optional[str] = ..., versions: _Optional[_Mapping[str, str]] = ..., limits: _Optional[_Mapping[str, float]] = ..., device_memory_bytes: _Optional[int] = ..., resident_bytes: _Optional[int] = ..., restarts: _Optional[int] = ..., devices: _Optional[_Iterable[int]] = ..., serving_devices: _Optional[_Iterable[int]] = ..., identity: _Optional[str] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("timeout_seconds", "forward", "dgrad", "wgrad", "backward", "conv_transpose", "softmax", "put", "fetch", "run_program", "omit_stats", "early_chunks", "operands", "results", "preferred_device", "wants_handle", "wants_direct_socket")
    TIMEOUT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FORWARD_FIELD_NUMBER: _ClassVar[int]
    DGRAD_FIELD_NUMBER: _ClassVar[int]
    WGRAD_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_FIELD_NUMBER: _ClassVar[int]
    CONV_TRANSPOSE_FIELD_NUMBER: _ClassVar[int]
    SOFTMAX_FIELD_NUMBER: _ClassVar[int]
    PUT_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    RUN_PROGRAM_FIELD_NUMBER: _ClassVar[int]
    OMIT_STATS_FIELD_NUMBER: _ClassVar[int]
    EARLY_CHUNKS_FIELD_NUMBER: _ClassVar[int]
    OPERANDS_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    PREFERRED_DEVICE_FIELD_NUMBER: _ClassVar[int]
    WANTS_HANDLE_FIELD_NUMBER: _ClassVar[int]
    WANTS_DIRECT_SOCKET_FIELD_NUMBER: _ClassVar[int]
    timeout_seconds: float
    forward: ForwardRequest
    dgrad: DgradRequest
    wgrad: WgradRequest
    backward: BackwardRequest
    conv_transpose: ConvTransposeRequest
    softmax: SoftmaxRequest
    put: PutRequest
    fetch: FetchRequest
    run_program: RunProgramRequest
    omit_stats: bool
    early_chunks: bool
    operands: _containers.RepeatedCompositeFieldContainer[Span]
    results: _containers.RepeatedCompositeFieldContainer[Span]
    preferred_device: int
    wants_handle: bool
    wants_direct_socket: bool
    def __init__(self, timeout_seconds: _Optional[float] = ..., forward: _Optional[_Union[ForwardRequest, _Mapping]] = ..., dgrad: _Optional[_Union[DgradRequest, _Mapping]] = ..., wgrad: _Optional[_Union[WgradRequest, _Mapping]] = ..., backward: _Optional[_Union[BackwardRequest, _Mapping]] = ..., conv_transpose: _Optional[_Union[ConvTransposeRequest, _Mapping]] = ..., softmax: _Optional[_Union[SoftmaxRequest, _Mapping]] = ..., put: _Optional[_Union[PutRequest, _Mapping]] = ..., fetch: _Optional[_Union[FetchRequest, _Mapping]] = ..., run_program: _Optional[_Union[RunProgramRequest, _Mapping]] = ..., omit_stats: _Optional[bool] = ..., early_chunks: _Optional[bool] = ..., operands: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., results: _Optional[_Iterable[_Union[Span, _Mapping]]] = ..., preferred_device: _Optional[int] = ..., wants_handle: _Optional[bool] = ..., wants_direct_socket: _Optional[bool] = ...) -> None: ...

class Span(_message.Message):
    __slots__ = ("region", "offset")
    REGION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    region: int
    offset: int
    def __init__(self, region: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AttachReply(_message.Message):
    __slots__ = ("socket", "ticket", "proof", "tcp", "gpus", "job_buffers")
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    TCP_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    JOB_BUFFERS_FIELD_NUMBER: _ClassVar[int]
    socket: str
    ticket: bytes
    proof: bytes
    tcp: TcpOffer
    gpus: _containers.RepeatedScalarFieldContainer[bytes]
    job_buffers: bool
    def __init__(self, socket: _Optional[str] = ..., ticket: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., tcp: _Optional[_Union[TcpOffer, _Mapping]] = ..., gpus: _Optional[_Iterable[bytes]] = ..., job_buffers: _Optional[bool] = ...) -> None: ...

class SharedBuffer(_message.Message):
    __slots__ = ("ticket", "region")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    region: int
    def __init__(self, ticket: _Optional[bytes] = ..., region: _Optional[int] = ...) -> None: ...

class TcpOffer(_message.Message):
    __slots__ = ("port", "tls", "greeting", "proof", "max_stripes")
    PORT_FIELD_NUMBER: _ClassVar[int]
    TLS_FIELD_NUMBER: _ClassVar[int]
    GREETING_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    MAX_STRIPES_FIELD_NUMBER: _ClassVar[int]
    port: int
    tls: bool
    greeting: bytes
    proof: bytes
    max_stripes: int
    def __init__(self, port: _Optional[int] = ..., tls: _Optional[bool] = ..., greeting: _Optional[bytes] = ..., proof: _Optional[bytes] = ..., max_stripes: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("tensor", "backward", "program")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    BACKWARD_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    tensor: TensorReply
    backward: BackwardReply
    program: RunProgramReply
    def __init__(self, tensor: _Optional[_Union[TensorReply, _Mapping]] = ..., backward: _Optional[_Union[BackwardReply, _Mapping]] = ..., program: _Optional[_Union[RunProgramReply, _Mapping]] = ...) -> None: ...

class Cancel(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "reason", "message", "request_id")
    CODE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    code: int
    reason: str
    message: str
    request_id: str
    def __init__(self, code: _Optional[int] = ..., reason: _Optional[str] = ..., message: _Optional[str] = ..., request_id: _Optional[str] = ...) -> None: ...

class ClientFrame(_message.Message):
    __slots__ = ("request_id", "request", "chunk", "cancel", "map_bytes", "unmap", "first_chunk", "map_gpu")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CANCEL_FIELD_NUMBER: _ClassVar[int]
    MAP_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNMAP_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_FIELD_NUMBER: _ClassVar[int]
    MAP_GPU_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    request: Request
    chunk: bytes
    cancel: Cancel
    map_bytes: int
    unmap: int
    first_chunk: bytes
    map_gpu: bytes
    def __init__(self, request_id: _Optional[int] = ..., request: _Optional[_Union[Request, _Mapping]] = ..., chunk: _Optional[bytes] = ..., cancel: _Optional[_Union[Cancel, _Mapping]] = ..., map_bytes: _Optional[int] = ..., unmap: _Optional[int] = ..., first_chunk: _Optional[bytes] = ..., map_gpu: _Optional[bytes] = ...) -> None: ...

class ServerFrame(_message.Message):
    __slots__ = ("request_id", "reply", "chunk", "error", "mapped", "first_chunk", "handle", "has_direct_socket")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    REPLY_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    MAPPED_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    HAS_DIRECT_SOCKET_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    reply: Reply
    chunk: bytes
    error: Error
    mapped: int
    first_chunk: bytes
    handle: int
    has_direct_socket: bool
    def __init__(self, request_id: _Optional[int] = ..., reply: _Optional[_Union[Reply, _Mapping]] = ..., chunk: _Optional[bytes] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., mapped: _Optional[int] = ..., first_chunk: _Optional[bytes] = ..., handle: _Optional[int] = ..., has_direct_socket: _Optional[bool] = ...) -> None: ...

class JobTensor(_message.Message):
    __slots__ = ("dtype", "shape", "checksum")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    checksum: int
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., checksum: _Optional[int] = ...) -> None: ...

class JobItem(_message.Message):
    __slots__ = ("name", "x", "w", "dy", "bias", "x_shape", "w_shape", "failure", "note")
    NAME_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    W_FIELD_NUMBER: _ClassVar[int]
    DY_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    X_SHAPE_FIELD_NUMBER: _ClassVar[int]
    W_SHAPE_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    name: str
    x: JobTensor
    w: JobTensor
    dy: JobTensor
    bias: JobTensor
    x_shape: _containers.RepeatedScalarFieldContainer[int]
    w_shape: _containers.RepeatedScalarFieldContainer[int]
    failure: str
    note: str
    def __init__(self, name: _Optional[str] = ..., x: _Optional[_Union[JobTensor, _Mapping]] = ..., w: _Optional[_Union[JobTensor, _Mapping]] = ..., dy: _Optional[_Union[JobTensor, _Mapping]] = ..., bias: _Optional[_Union[JobTensor, _Mapping]] = ..., x_shape: _Optional[_Iterable[int]] = ..., w_shape: _Optional[_Iterable[int]] = ..., failure: _Optional[str] = ..., note: _Optional[str] = ...) -> None: ...

class JobSpec(_message.Message):
    __slots__ = ("direction", "convolution", "policy", "shared", "sum", "program", "program_digest")
    DIRECTION_FIELD_NUMBER: _ClassVar[int]
    CONVOLUTION_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    SHARED_FIELD_NUMBER: _ClassVar[int]
    SUM_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_FIELD_NUMBER: _ClassVar[int]
    PROGRAM_DIGEST_FIELD_NUMBER: _ClassVar[int]
    direction: Direction
    convolution: Convolution
    policy: Policy
    shared: JobItem
    sum: bool
    program: str
    program_digest: str
    def __init__(self, direction: _Optional[_Union[Direction, str]] = ..., convolution: _Optional[_Union[Convolution, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., shared: _Optional[_Union[JobItem, _Mapping]] = ..., sum: _Optional[bool] = ..., program: _Optional[str] = ..., program_digest: _Optional[str] = ...) -> None: ...

class SubmitRequest(_message.Message):
    __slots__ = ("key", "spec", "first_item", "items", "known_items", "last", "buffer")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    FIRST_ITEM_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    KNOWN_ITEMS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    key: str
    spec: JobSpec
    first_item: int
    items: _containers.RepeatedCompositeFieldContainer[JobItem]
    known_items: int
    last: bool
    buffer: SharedBuffer
    def __init__(self, key: _Optional[str] = ..., spec: _Optional[_Union[JobSpec, _Mapping]] = ..., first_item: _Optional[int] = ..., items: _Optional[_Iterable[_Union[JobItem, _Mapping]]] = ..., known_items: _Optional[int] = ..., last: _Optional[bool] = ..., buffer: _Optional[_Union[SharedBuffer, _Mapping]] = ...) -> None: ...

class SubmitFrame(_message.Message):
    __slots__ = ("number", "request", "chunk")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    number: int
    request: SubmitRequest
    chunk: bytes
    def __init__(self, number: _Optional[int] = ..., request: _Optional[_Union[SubmitRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "key", "spec", "state", "items", "finished", "failed", "first_failure", "obstacle", "stored_bytes", "created", "expires")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    FINISHED_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    FIRST_FAILURE_FIELD_NUMBER: _ClassVar[int]
    OBSTACLE_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    EXPIRES_FIELD_NUMBER: _ClassVar[int]
    id: str
    key: str
    spec: JobSpec
    state: JobState
    items: int
    finished: int
    failed: int
    first_failure: str
    obstacle: str
    stored_bytes: int
    created: float
    expires: float
    def __init__(self, id: _Optional[str] = ..., key: _Optional[str] = ..., spec: _Optional[_Union[JobSpec, _Mapping]] = ..., state: _Optional[_Union[JobState, str]] = ..., items: _Optional[int] = ..., finished: _Optional[int] = ..., failed: _Optional[int] = ..., first_failure: _Optional[str] = ..., obstacle: _Optional[str] = ..., stored_bytes: _Optional[int] = ..., created: _Optional[float] = ..., expires: _Optional[float] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("id", "key")
    ID_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    id: str
    key: str
    def __init__(self, id: _Optional[str] = ..., key: _Optional[str] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ("page_token",)
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_token: str
    def __init__(self, page_token: _Optional[str] = ...) -> None: ...

class ListJobsReply(_message.Message):
    __slots__ = ("jobs", "next_page_token")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    next_page_token: str
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class FetchResultsRequest(_message.Message):
    __slots__ = ("id", "first_item", "failures_only", "omit_data", "buffer")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_ITEM_FIELD_NUMBER: _ClassVar[int]
    FAILURES_ONLY_FIELD_NUMBER: _ClassVar[int]
    OMIT_DATA_FIELD_NUMBER: _ClassVar[int]
    BUFFER_FIELD_NUMBER: _ClassVar[int]
    id: str
    first_item: int
    failures_only: bool
    omit_data: bool
    buffer: SharedBuffer
    def __init__(self, id: _Optional[str] = ..., first_item: _Optional[int] = ..., failures_only: _Optional[bool] = ..., omit_data: _Optional[bool] = ..., buffer: _Optional[_Union[SharedBuffer, _Mapping]] = ...) -> None: ...

class JobResult(_message.Message):
    __slots__ = ("item", "name", "tensor", "error", "note")
    ITEM_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    item: int
    name: str
    tensor: JobTensor
    error: Error
    note: str
    def __init__(self, item: _Optional[int] = ..., name: _Optional[str] = ..., tensor: _Optional[_Union[JobTensor, _Mapping]] = ..., error: _Optional[_Union[Error, _Mapping]] = ..., note: _Optional[str] = ...) -> None: ...

class Results(_message.Message):
    __slots__ = ("results", "next_item", "last", "job", "in_buffer")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_ITEM_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    IN_BUFFER_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[JobResult]
    next_item: int
    last: bool
    job: Job
    in_buffer: bool
    def __init__(self, results: _Optional[_Iterable[_Union[JobResult, _Mapping]]] = ..., next_item: _Optional[int] = ..., last: _Optional[bool] = ..., job: _Optional[_Union[Job, _Mapping]] = ..., in_buffer: _Optional[bool] = ...) -> None: ...

class ResultsFrame(_message.Message):
    __slots__ = ("number", "results", "chunk")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    number: int
    results: Results
    chunk: bytes
    def __init__(self, number: _Optional[int] = ..., results: _Optional[_Union[Results, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class ListItemsRequest(_message.Message):
    __slots__ = ("id", "first_item")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_ITEM_FIELD_NUMBER: _ClassVar[int]
    id: str
    first_item: int
    def __init__(self, id: _Optional[str] = ..., first_item: _Optional[int] = ...) -> None: ...

class ListedItem(_message.Message):
    __slots__ = ("item", "succeeded")
    ITEM_FIELD_NUMBER: _ClassVar[int]
    SUCCEEDED_FIELD_NUMBER: _ClassVar[int]
    item: JobItem
    succeeded: bool
    def __init__(self, item: _Optional[_Union[JobItem, _Mapping]] = ..., succeeded: _Optional[bool] = ...) -> None: ...

class ListItemsReply(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[ListedItem]
    def __init__(self, items: _Optional[_Iterable[_Union[ListedItem, _Mapping]]] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DeleteJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DeleteJobReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Node(_message.Message):
    __slots__ = ("name", "operator", "inputs", "w_shape", "bias", "stride", "padding", "padding_mode", "dilation", "groups", "flip", "output_padding", "window", "ceil_mode", "count_padding", "axis", "slope", "low", "high", "features", "dtype", "axes", "shape", "integers", "numbers", "mode", "coordinates", "antialias", "exclude_outside")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    W_SHAPE_FIELD_NUMBER: _ClassVar[int]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    STRIDE_FIELD_NUMBER: _ClassVar[int]
    PADDING_FIELD_NUMBER: _ClassVar[int]
    PADDING_MODE_FIELD_NUMBER: _ClassVar[int]
    DILATION_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    FLIP_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PADDING_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    CEIL_MODE_FIELD_NUMBER: _ClassVar[int]
    COUNT_PADDING_FIELD_NUMBER: _ClassVar[int]
    AXIS_FIELD_NUMBER: _ClassVar[int]
    SLOPE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    INTEGERS_FIELD_NUMBER: _ClassVar[int]
    NUMBERS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    COORDINATES_FIELD_NUMBER: _ClassVar[int]
    ANTIALIAS_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_OUTSIDE_FIELD_NUMBER: _ClassVar[int]
    name: str
    operator: Operator
    inputs: _containers.RepeatedScalarFieldContainer[str]
    w_shape: _containers.RepeatedScalarFieldContainer[int]
    bias: bool
    stride: _containers.RepeatedScalarFieldContainer[int]
    padding: _containers.RepeatedScalarFieldContainer[int]
    padding_mode: PaddingMode
    dilation: _containers.RepeatedScalarFieldContainer[int]
    groups: int
    flip: bool
    output_padding: _containers.RepeatedScalarFieldContainer[int]
    window: _containers.RepeatedScalarFieldContainer[int]
    ceil_mode: bool
    count_padding: bool
    axis: int
    slope: float
    low: float
    high: float
    features: int
    dtype: DType
    axes: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    integers: _containers.RepeatedScalarFieldContainer[int]
    numbers: _containers.RepeatedScalarFieldContainer[float]
    mode: str
    coordinates: str
    antialias: bool
    exclude_outside: bool
    def __init__(self, name: _Optional[str] = ..., operator: _Optional[_Union[Operator, str]] = ..., inputs: _Optional[_Iterable[str]] = ..., w_shape: _Optional[_Iterable[int]] = ..., bias: _Optional[bool] = ..., stride: _Optional[_Iterable[int]] = ..., padding: _Optional[_Iterable[int]] = ..., padding_mode: _Optional[_Union[PaddingMode, str]] = ..., dilation: _Optional[_Iterable[int]] = ..., groups: _Optional[int] = ..., flip: _Optional[bool] = ..., output_padding: _Optional[_Iterable[int]] = ..., window: _Optional[_Iterable[int]] = ..., ceil_mode: _Optional[bool] = ..., count_padding: _Optional[bool] = ..., axis: _Optional[int] = ..., slope: _Optional[float] = ..., low: _Optional[float] = ..., high: _Optional[float] = ..., features: _Optional[int] = ..., dtype: _Optional[_Union[DType, str]] = ..., axes: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ..., integers: _Optional[_Iterable[int]] = ..., numbers: _Optional[_Iterable[float]] = ..., mode: _Optional[str] = ..., coordinates: _Optional[str] = ..., antialias: _Optional[bool] = ..., exclude_outside: _Optional[bool] = ...) -> None: ...

class GraphInput(_message.Message):
    __slots__ = ("name", "channels", "spatial_axes", "fixed_size", "fixed_by", "dtype", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CHANNELS_FIELD_NUMBER: _ClassVar[int]
    SPATIAL_AXES_FIELD_NUMBER: _ClassVar[int]
    FIXED_SIZE_FIELD_NUMBER: _ClassVar[int]
    FIXED_BY_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    channels: int
    spatial_axes: int
    fixed_size: _containers.RepeatedScalarFieldContainer[int]
    fixed_by: str
    dtype: DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., channels: _Optional[int] = ..., spatial_axes: _Optional[int] = ..., fixed_size: _Optional[_Iterable[int]] = ..., fixed_by: _Optional[str] = ..., dtype: _Optional[_Union[DType, str]] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class GraphOutput(_message.Message):
    __slots__ = ("name", "source")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: str
    def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ...) -> None: ...

class Graph(_message.Message):
    __slots__ = ("dtype", "inputs", "nodes", "outputs", "fallback_nodes")
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_NODES_FIELD_NUMBER: _ClassVar[int]
    dtype: DType
    inputs: _containers.RepeatedCompositeFieldContainer[GraphInput]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    outputs: _containers.RepeatedCompositeFieldContainer[GraphOutput]
    fallback_nodes: int
    def __init__(self, dtype: _Optional[_Union[DType, str]] = ..., inputs: _Optional[_Iterable[_Union[GraphInput, _Mapping]]] = ..., nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[GraphOutput, _Mapping]]] = ..., fallback_nodes: _Optional[int] = ...) -> None: ...

class PutProgramRequest(_message.Message):
    __slots__ = ("name", "graph", "policy", "max_batch", "warm")
    NAME_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    WARM_FIELD_NUMBER: _ClassVar[int]
    name: str
    graph: Graph
    policy: Policy
    max_batch: int
    warm: _containers.RepeatedCompositeFieldContainer[CallShape]
    def __init__(self, name: _Optional[str] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., max_batch: _Optional[int] = ..., warm: _Optional[_Iterable[_Union[CallShape, _Mapping]]] = ...) -> None: ...

class CallShape(_message.Message):
    __slots__ = ("inputs",)
    class Input(_message.Message):
        __slots__ = ("shape",)
        SHAPE_FIELD_NUMBER: _ClassVar[int]
        shape: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, shape: _Optional[_Iterable[int]] = ...) -> None: ...
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[CallShape.Input]
    def __init__(self, inputs: _Optional[_Iterable[_Union[CallShape.Input, _Mapping]]] = ...) -> None: ...

class ProgramFrame(_message.Message):
    __slots__ = ("number", "request", "chunk")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    number: int
    request: PutProgramRequest
    chunk: bytes
    def __init__(self, number: _Optional[int] = ..., request: _Optional[_Union[PutProgramRequest, _Mapping]] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class ProgramTensor(_message.Message):
    __slots__ = ("name", "shape", "dtype")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: DType
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[DType, str]] = ...) -> None: ...

class Program(_message.Message):
    __slots__ = ("name", "version", "digest", "owner", "created", "dtype", "inputs", "outputs", "weight_bytes", "policy", "graph", "max_batch")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    CREATED_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    digest: str
    owner: str
    created: float
    dtype: DType
    inputs: _containers.RepeatedCompositeFieldContainer[ProgramTensor]
    outputs: _containers.RepeatedCompositeFieldContainer[ProgramTensor]
    weight_bytes: int
    policy: Policy
    graph: Graph
    max_batch: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., digest: _Optional[str] = ..., owner: _Optional[str] = ..., created: _Optional[float] = ..., dtype: _Optional[_Union[DType, str]] = ..., inputs: _Optional[_Iterable[_Union[ProgramTensor, _Mapping]]] = ..., outputs: _Optional[_Iterable[_Union[ProgramTensor, _Mapping]]] = ..., weight_bytes: _Optional[int] = ..., policy: _Optional[_Union[Policy, _Mapping]] = ..., graph: _Optional[_Union[Graph, _Mapping]] = ..., max_batch: _Optional[int] = ...) -> None: ...

class GetProgramRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class ListProgramsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListProgramsReply(_message.Message):
    __slots__ = ("programs",)
    PROGRAMS_FIELD_NUMBER: _ClassVar[int]
    programs: _containers.RepeatedCompositeFieldContainer[Program]
    def __init__(self, programs: _Optional[_Iterable[_Union[Program, _Mapping]]] = ...) -> None: ...

class RemoveProgramRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: str
    def __init__(self, name: _Optional[str] = ...) -> None: ...

class RemoveProgramReply(_message.Message):
    __slots__ = ("removed",)
    REMOVED_FIELD_NUMBER: _ClassVar[int]
    removed: bool
    def __init__(self, removed: _Optional[bool] = ...) -> None: ...

class RunProgramRequest(_message.Message):
    __slots__ = ("name", "digest", "inputs", "delivery")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    DELIVERY_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    inputs: _containers.RepeatedCompositeFieldContainer[Tensor]
    delivery: Delivery
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., inputs: _Optional[_Iterable[_Union[Tensor, _Mapping]]] = ..., delivery: _Optional[_Union[Delivery, _Mapping]] = ...) -> None: ...

class RunProgramReply(_message.Message):
    __slots__ = ("outputs",)
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    outputs: _containers.RepeatedCompositeFieldContainer[TensorReply]
    def __init__(self, outputs: _Optional[_Iterable[_Union[TensorReply, _Mapping]]] = ...) -> None: ...
