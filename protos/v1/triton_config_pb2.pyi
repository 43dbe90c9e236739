from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TYPE_INVALID: _ClassVar[DataType]
    TYPE_BOOL: _ClassVar[DataType]
    TYPE_UINT8: _ClassVar[DataType]
    TYPE_UINT16: _ClassVar[DataType]
    TYPE_UINT32: _ClassVar[DataType]
    TYPE_UINT64: _ClassVar[DataType]
    TYPE_INT8: _ClassVar[DataType]
    TYPE_INT16: _ClassVar[DataType]
    TYPE_INT32: _ClassVar[DataType]
    TYPE_INT64: _ClassVar[DataType]
    TYPE_FP16: _ClassVar[DataType]
    TYPE_FP32: _ClassVar[DataType]
    TYPE_FP64: _ClassVar[DataType]
    TYPE_STRING: _ClassVar[DataType]
    TYPE_BF16: _ClassVar[DataType]
TYPE_INVALID: DataType
TYPE_BOOL: DataType
TYPE_UINT8: DataType
TYPE_UINT16: DataType
TYPE_UINT32: DataType
TYPE_UINT64: DataType
TYPE_INT8: DataType
TYPE_INT16: DataType
TYPE_INT32: DataType
TYPE_INT64: DataType
TYPE_FP16: DataType
TYPE_FP32: DataType
TYPE_FP64: DataType
TYPE_STRING: DataType
TYPE_BF16: DataType

class ModelConfig(_message.Message):
    __slots__ = ("name", "platform", "backend", "runtime", "version_policy", "default_model_filename", "cc_model_filenames", "max_batch_size", "input", "output", "model_warmup", "batch_input", "batch_output", "dynamic_batching", "sequence_batching", "ensemble_scheduling", "optimization", "instance_group", "parameters", "metric_tags", "model_metrics", "model_operations", "model_transaction_policy", "model_repository_agents", "response_cache")
    class CcModelFilenamesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ParametersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: ModelConfig.Parameter
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[ModelConfig.Parameter, _Mapping]] = ...) -> None: ...
    class MetricTagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class Parameter(_message.Message):
        __slots__ = ("string_value",)
        STRING_VALUE_FIELD_NUMBER: _ClassVar[int]
        string_value: str
        def __init__(self, string_value: _Optional[str] = ...) -> None: ...
    class Operations(_message.Message):
        __slots__ = ("op_library_filename",)
        OP_LIBRARY_FILENAME_FIELD_NUMBER: _ClassVar[int]
        op_library_filename: _containers.RepeatedScalarFieldContainer[str]
        def __init__(self, op_library_filename: _Optional[_Iterable[str]] = ...) -> None: ...
    class TransactionPolicy(_message.Message):
        __slots__ = ("decoupled",)
        DECOUPLED_FIELD_NUMBER: _ClassVar[int]
        decoupled: bool
        def __init__(self, decoupled: _Optional[bool] = ...) -> None: ...
    class Agents(_message.Message):
        __slots__ = ("agents",)
        AGENTS_FIELD_NUMBER: _ClassVar[int]
        agents: _containers.RepeatedCompositeFieldContainer[Plugin]
        def __init__(self, agents: _Optional[_Iterable[_Union[Plugin, _Mapping]]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    PLATFORM_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    RUNTIME_FIELD_NUMBER: _ClassVar[int]
    VERSION_POLICY_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_MODEL_FILENAME_FIELD_NUMBER: _ClassVar[int]
    CC_MODEL_FILENAMES_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    MODEL_WARMUP_FIELD_NUMBER: _ClassVar[int]
    BATCH_INPUT_FIELD_NUMBER: _ClassVar[int]
    BATCH_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    DYNAMIC_BATCHING_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_BATCHING_FIELD_NUMBER: _ClassVar[int]
    ENSEMBLE_SCHEDULING_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZATION_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_GROUP_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    METRIC_TAGS_FIELD_NUMBER: _ClassVar[int]
    MODEL_METRICS_FIELD_NUMBER: _ClassVar[int]
    MODEL_OPERATIONS_FIELD_NUMBER: _ClassVar[int]
    MODEL_TRANSACTION_POLICY_FIELD_NUMBER: _ClassVar[int]
    MODEL_REPOSITORY_AGENTS_FIELD_NUMBER: _ClassVar[int]
    RESPONSE_CACHE_FIELD_NUMBER: _ClassVar[int]
    name: str
    platform: str
    backend: str
    runtime: str
    version_policy: VersionPolicy
    default_model_filename: str
    cc_model_filenames: _containers.ScalarMap[str, str]
    max_batch_size: int
    input: _containers.RepeatedCompositeFieldContainer[Input]
    output: _containers.RepeatedCompositeFieldContainer[Output]
    model_warmup: _containers.RepeatedCompositeFieldContainer[Warmup]
    batch_input: _containers.RepeatedCompositeFieldContainer[BatchTensor]
    batch_output: _containers.RepeatedCompositeFieldContainer[BatchTensor]
    dynamic_batching: DynamicBatching
    sequence_batching: SequenceBatching
    ensemble_scheduling: Ensemble
    optimization: Optimization
    instance_group: _containers.RepeatedCompositeFieldContainer[InstanceGroup]
    parameters: _containers.MessageMap[str, ModelConfig.Parameter]
    metric_tags: _containers.ScalarMap[str, str]
    model_metrics: Metrics
    model_operations: ModelConfig.Operations
    model_transaction_policy: ModelConfig.TransactionPolicy
    model_repository_agents: ModelConfig.Agents
    response_cache: Switch
    def __init__(self, name: _Optional[str] = ..., platform: _Optional[str] = ..., backend: _Optional[str] = ..., runtime: _Optional[str] = ..., version_policy: _Optional[_Union[VersionPolicy, _Mapping]] = ..., default_model_filename: _Optional[str] = ..., cc_model_filenames: _Optional[_Mapping[str, str]] = ..., max_batch_size: _Optional[int] = ..., input: _Optional[_Iterable[_Union[Input, _Mapping]]] = ..., output: _Optional[_Iterable[_Union[Output, _Mapping]]] = ..., model_warmup: _Optional[_Iterable[_Union[Warmup, _Mapping]]] = ..., batch_input: _Optional[_Iterable[_Union[BatchTensor, _Mapping]]] = ..., batch_output: _Optional[_Iterable[_Union[BatchTensor, _Mapping]]] = ..., dynamic_batching: _Optional[_Union[DynamicBatching, _Mapping]] = ..., sequence_batching: _Optional[_Union[SequenceBatching, _Mapping]] = ..., ensemble_scheduling: _Optional[_Union[Ensemble, _Mapping]] = ..., optimization: _Optional[_Union[Optimization, _Mapping]] = ..., instance_group: _Optional[_Iterable[_Union[InstanceGroup, _Mapping]]] = ..., parameters: _Optional[_Mapping[str, ModelConfig.Parameter]] = ..., metric_tags: _Optional[_Mapping[str, str]] = ..., model_metrics: _Optional[_Union[Metrics, _Mapping]] = ..., model_operations: _Optional[_Union[ModelConfig.Operations, _Mapping]] = ..., model_transaction_policy: _Optional[_Union[ModelConfig.TransactionPolicy, _Mapping]] = ..., model_repository_agents: _Optional[_Union[ModelConfig.Agents, _Mapping]] = ..., response_cache: _Optional[_Union[Switch, _Mapping]] = ...) -> None: ...

class VersionPolicy(_message.Message):
    __slots__ = ("latest", "all", "specific")
    class Latest(_message.Message):
        __slots__ = ("num_versions",)
        NUM_VERSIONS_FIELD_NUMBER: _ClassVar[int]
        num_versions: int
        def __init__(self, num_versions: _Optional[int] = ...) -> None: ...
    class All(_message.Message):
        __slots__ = ()
        def __init__(self) -> None: ...
    class Specific(_message.Message):
        __slots__ = ("versions",)
        VERSIONS_FIELD_NUMBER: _ClassVar[int]
        versions: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, versions: _Optional[_Iterable[int]] = ...) -> None: ...
    LATEST_FIELD_NUMBER: _ClassVar[int]
    ALL_FIELD_NUMBER: _ClassVar[int]
    SPECIFIC_FIELD_NUMBER: _ClassVar[int]
    latest: VersionPolicy.Latest
    all: VersionPolicy.All
    specific: VersionPolicy.Specific
    def __init__(self, latest: _Optional[_Union[VersionPolicy.Latest, _Mapping]] = ..., all: _Optional[_Union[VersionPolicy.All, _Mapping]] = ..., specific: _Optional[_Union[VersionPolicy.Specific, _Mapping]] = ...) -> None: ...

class Input(_message.Message):
    __slots__ = ("name", "data_type", "dims", "reshape", "format", "optional", "allow_ragged_batch", "is_shape_tensor", "is_non_linear_format_io")
    class Format(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        FORMAT_NONE: _ClassVar[Input.Format]
        FORMAT_NHWC: _ClassVar[Input.Format]
        FORMAT_NCHW: _ClassVar[Input.Format]
    FORMAT_NONE: Input.Format
    FORMAT_NHWC: Input.Format
    FORMAT_NCHW: Input.Format
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    RESHAPE_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    OPTIONAL_FIELD_NUMBER: _ClassVar[int]
    ALLOW_RAGGED_BATCH_FIELD_NUMBER: _ClassVar[int]
    IS_SHAPE_TENSOR_FIELD_NUMBER: _ClassVar[int]
    IS_NON_LINEAR_FORMAT_IO_FIELD_NUMBER: _ClassVar[int]
    name: str
    data_type: DataType
    dims: _containers.RepeatedScalarFieldContainer[int]
    reshape: Reshape
    format: Input.Format
    optional: bool
    allow_ragged_batch: bool
    is_shape_tensor: bool
    is_non_linear_format_io: bool
    def __init__(self, name: _Optional[str] = ..., data_type: _Optional[_Union[DataType, str]] = ..., dims: _Optional[_Iterable[int]] = ..., reshape: _Optional[_Union[Reshape, _Mapping]] = ..., format: _Optional[_Union[Input.Format, str]] = ..., optional: _Optional[bool] = ..., allow_ragged_batch: _Optional[bool] = ..., is_shape_tensor: _Optional[bool] = ..., is_non_linear_format_io: _Optional[bool] = ...) -> None: ...

class Output(_message.Message):
    __slots__ = ("name", "data_type", "dims", "reshape", "label_filename", "is_shape_tensor", "is_non_linear_format_io")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    DIMS_FIELD_NUMBER: _ClassVar[int]
    RESHAPE_FIELD_NUMBER: _ClassVar[int]
    LABEL_FILENAME_FIELD_NUMBER: _ClassVar[int]
    IS_SHAPE_TENSOR_FIELD_NUMBER: _ClassVar[int]
    IS_NON_LINEAR_FORMAT_IO_FIELD_NUMBER: _ClassVar[int]
    name: str
    data_type: DataType
    dims: _containers.RepeatedScalarFieldContainer[int]
    reshape: Reshape
    label_filename: str
    is_shape_tensor: bool
    is_non_linear_format_io: bool
    def __init__(self, name: _Optional[str] = ..., data_type: _Optional[_Union[DataType, str]] = ..., dims: _Optional[_Iterable[int]] = ..., reshape: _Optional[_Union[Reshape, _Mapping]] = ..., label_filename: _Optional[str] = ..., is_shape_tensor: _Optional[bool] = ..., is_non_linear_format_io: _Optional[bool] = ...) -> None: ...

class Reshape(_message.Message):
    __slots__ = ("shape",)
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, shape: _Optional[_Iterable[int]] = ...) -> None: ...

class Warmup(_message.Message):
    __slots__ = ("name", "batch_size", "inputs", "count")
    class InputsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Warmup.Sample
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Warmup.Sample, _Mapping]] = ...) -> None: ...
    class Sample(_message.Message):
        __slots__ = ("data_type", "dims", "zero_data", "random_data", "input_data_file")
        DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
        DIMS_FIELD_NUMBER: _ClassVar[int]
        ZERO_DATA_FIELD_NUMBER: _ClassVar[int]
        RANDOM_DATA_FIELD_NUMBER: _ClassVar[int]
        INPUT_DATA_FILE_FIELD_NUMBER: _ClassVar[int]
        data_type: DataType
        dims: _containers.RepeatedScalarFieldContainer[int]
        zero_data: bool
        random_data: bool
        input_data_file: str
        def __init__(self, data_type: _Optional[_Union[DataType, str]] = ..., dims: _Optional[_Iterable[int]] = ..., zero_data: _Optional[bool] = ..., random_data: _Optional[bool] = ..., input_data_file: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    name: str
    batch_size: int
    inputs: _containers.MessageMap[str, Warmup.Sample]
    count: int
    def __init__(self, name: _Optional[str] = ..., batch_size: _Optional[int] = ..., inputs: _Optional[_Mapping[str, Warmup.Sample]] = ..., count: _Optional[int] = ...) -> None: ...

class BatchTensor(_message.Message):
    __slots__ = ("kind", "target_name", "source_input", "data_type")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        BATCH_ELEMENT_COUNT: _ClassVar[BatchTensor.Kind]
        BATCH_ACCUMULATED_ELEMENT_COUNT: _ClassVar[BatchTensor.Kind]
        BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO: _ClassVar[BatchTensor.Kind]
        BATCH_MAX_ELEMENT_COUNT_AS_SHAPE: _ClassVar[BatchTensor.Kind]
        BATCH_ITEM_SHAPE: _ClassVar[BatchTensor.Kind]
        BATCH_ITEM_SHAPE_FLATTEN: _ClassVar[BatchTensor.Kind]
        BATCH_SCATTER_WITH_INPUT_SHAPE: _ClassVar[BatchTensor.Kind]
    BATCH_ELEMENT_COUNT: BatchTensor.Kind
    BATCH_ACCUMULATED_ELEMENT_COUNT: BatchTensor.Kind
    BATCH_ACCUMULATED_ELEMENT_COUNT_WITH_ZERO: BatchTensor.Kind
    BATCH_MAX_ELEMENT_COUNT_AS_SHAPE: BatchTensor.Kind
    BATCH_ITEM_SHAPE: BatchTensor.Kind
    BATCH_ITEM_SHAPE_FLATTEN: BatchTensor.Kind
    BATCH_SCATTER_WITH_INPUT_SHAPE: BatchTensor.Kind
    KIND_FIELD_NUMBER: _ClassVar[int]
    TARGET_NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_INPUT_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    kind: BatchTensor.Kind
    target_name: _containers.RepeatedScalarFieldContainer[str]
    source_input: _containers.RepeatedScalarFieldContainer[str]
    data_type: DataType
    def __init__(self, kind: _Optional[_Union[BatchTensor.Kind, str]] = ..., target_name: _Optional[_Iterable[str]] = ..., source_input: _Optional[_Iterable[str]] = ..., data_type: _Optional[_Union[DataType, str]] = ...) -> None: ...

class DynamicBatching(_message.Message):
    __slots__ = ("preferred_batch_size", "max_queue_delay_microseconds", "preserve_ordering", "priority_levels", "default_priority_level", "default_queue_policy", "priority_queue_policy")
    class TimeoutAction(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        REJECT: _ClassVar[DynamicBatching.TimeoutAction]
        DELAY: _ClassVar[DynamicBatching.TimeoutAction]
    REJECT: DynamicBatching.TimeoutAction
    DELAY: DynamicBatching.TimeoutAction
    class PriorityQueuePolicyEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: DynamicBatching.QueuePolicy
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[DynamicBatching.QueuePolicy, _Mapping]] = ...) -> None: ...
    class QueuePolicy(_message.Message):
        __slots__ = ("timeout_action", "default_timeout_microseconds", "allow_timeout_override", "max_queue_size")
        TIMEOUT_ACTION_FIELD_NUMBER: _ClassVar[int]
        DEFAULT_TIMEOUT_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
        ALLOW_TIMEOUT_OVERRIDE_FIELD_NUMBER: _ClassVar[int]
        MAX_QUEUE_SIZE_FIELD_NUMBER: _ClassVar[int]
        timeout_action: DynamicBatching.TimeoutAction
        default_timeout_microseconds: int
        allow_timeout_override: bool
        max_queue_size: int
        def __init__(self, timeout_action: _Optional[_Union[DynamicBatching.TimeoutAction, str]] = ..., default_timeout_microseconds: _Optional[int] = ..., allow_timeout_override: _Optional[bool] = ..., max_queue_size: _Optional[int] = ...) -> None: ...
    PREFERRED_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_DELAY_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
    PRESERVE_ORDERING_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_LEVELS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_PRIORITY_LEVEL_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_QUEUE_POLICY_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_QUEUE_POLICY_FIELD_NUMBER: _ClassVar[int]
    preferred_batch_size: _containers.RepeatedScalarFieldContainer[int]
    max_queue_delay_microseconds: int
    preserve_ordering: bool
    priority_levels: int
    default_priority_level: int
    default_queue_policy: DynamicBatching.QueuePolicy
    priority_queue_policy: _containers.MessageMap[int, DynamicBatching.QueuePolicy]
    def __init__(self, preferred_batch_size: _Optional[_Iterable[int]] = ..., max_queue_delay_microseconds: _Optional[int] = ..., preserve_ordering: _Optional[bool] = ..., priority_levels: _Optional[int] = ..., default_priority_level: _Optional[int] = ..., default_queue_policy: _Optional[_Union[DynamicBatching.QueuePolicy, _Mapping]] = ..., priority_queue_policy: _Optional[_Mapping[int, DynamicBatching.QueuePolicy]] = ...) -> None: ...

class SequenceBatching(_message.Message):
    __slots__ = ("direct", "oldest", "max_sequence_idle_microseconds", "control_input", "state", "iterative_sequence")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        CONTROL_SEQUENCE_START: _ClassVar[SequenceBatching.Kind]
        CONTROL_SEQUENCE_READY: _ClassVar[SequenceBatching.Kind]
        CONTROL_SEQUENCE_END: _ClassVar[SequenceBatching.Kind]
        CONTROL_SEQUENCE_CORRID: _ClassVar[SequenceBatching.Kind]
    CONTROL_SEQUENCE_START: SequenceBatching.Kind
    CONTROL_SEQUENCE_READY: SequenceBatching.Kind
    CONTROL_SEQUENCE_END: SequenceBatching.Kind
    CONTROL_SEQUENCE_CORRID: SequenceBatching.Kind
    class Strategy(_message.Message):
        __slots__ = ("max_queue_delay_microseconds", "minimum_slot_utilization", "max_candidate_sequences", "preferred_batch_size", "preserve_ordering")
        MAX_QUEUE_DELAY_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
        MINIMUM_SLOT_UTILIZATION_FIELD_NUMBER: _ClassVar[int]
        MAX_CANDIDATE_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
        PREFERRED_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
        PRESERVE_ORDERING_FIELD_NUMBER: _ClassVar[int]
        max_queue_delay_microseconds: int
        minimum_slot_utilization: float
        max_candidate_sequences: int
        preferred_batch_size: _containers.RepeatedScalarFieldContainer[int]
        preserve_ordering: bool
        def __init__(self, max_queue_delay_microseconds: _Optional[int] = ..., minimum_slot_utilization: _Optional[float] = ..., max_candidate_sequences: _Optional[int] = ..., preferred_batch_size: _Optional[_Iterable[int]] = ..., preserve_ordering: _Optional[bool] = ...) -> None: ...
    class ControlInput(_message.Message):
        __slots__ = ("name", "control")
        NAME_FIELD_NUMBER: _ClassVar[int]
        CONTROL_FIELD_NUMBER: _ClassVar[int]
        name: str
        control: _containers.RepeatedCompositeFieldContainer[SequenceBatching.Control]
        def __init__(self, name: _Optional[str] = ..., control: _Optional[_Iterable[_Union[SequenceBatching.Control, _Mapping]]] = ...) -> None: ...
    class Control(_message.Message):
        __slots__ = ("kind", "data_type", "bool_false_true", "int32_false_true", "fp32_false_true")
        KIND_FIELD_NUMBER: _ClassVar[int]
        DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
        BOOL_FALSE_TRUE_FIELD_NUMBER: _ClassVar[int]
        INT32_FALSE_TRUE_FIELD_NUMBER: _ClassVar[int]
        FP32_FALSE_TRUE_FIELD_NUMBER: _ClassVar[int]
        kind: SequenceBatching.Kind
        data_type: DataType
        bool_false_true: _containers.RepeatedScalarFieldContainer[bool]
        int32_false_true: _containers.RepeatedScalarFieldContainer[int]
        fp32_false_true: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, kind: _Optional[_Union[SequenceBatching.Kind, str]] = ..., data_type: _Optional[_Union[DataType, str]] = ..., bool_false_true: _Optional[_Iterable[bool]] = ..., int32_false_true: _Optional[_Iterable[int]] = ..., fp32_false_true: _Optional[_Iterable[float]] = ...) -> None: ...
    class State(_message.Message):
        __slots__ = ("input_name", "output_name", "data_type", "dims", "initial_state", "use_same_buffer_for_input_output", "use_growable_memory")
        INPUT_NAME_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_NAME_FIELD_NUMBER: _ClassVar[int]
        DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
        DIMS_FIELD_NUMBER: _ClassVar[int]
        INITIAL_STATE_FIELD_NUMBER: _ClassVar[int]
        USE_SAME_BUFFER_FOR_INPUT_OUTPUT_FIELD_NUMBER: _ClassVar[int]
        USE_GROWABLE_MEMORY_FIELD_NUMBER: _ClassVar[int]
        input_name: str
        output_name: str
        data_type: DataType
        dims: _containers.RepeatedScalarFieldContainer[int]
        initial_state: _containers.RepeatedCompositeFieldContainer[SequenceBatching.InitialState]
        use_same_buffer_for_input_output: bool
        use_growable_memory: bool
        def __init__(self, input_name: _Optional[str] = ..., output_name: _Optional[str] = ..., data_type: _Optional[_Union[DataType, str]] = ..., dims: _Optional[_Iterable[int]] = ..., initial_state: _Optional[_Iterable[_Union[SequenceBatching.InitialState, _Mapping]]] = ..., use_same_buffer_for_input_output: _Optional[bool] = ..., use_growable_memory: _Optional[bool] = ...) -> None: ...
    class InitialState(_message.Message):
        __slots__ = ("name", "data_type", "dims", "zero_data", "data_file")
        NAME_FIELD_NUMBER: _ClassVar[int]
        DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
        DIMS_FIELD_NUMBER: _ClassVar[int]
        ZERO_DATA_FIELD_NUMBER: _ClassVar[int]
        DATA_FILE_FIELD_NUMBER: _ClassVar[int]
        name: str
        data_type: DataType
        dims: _containers.RepeatedScalarFieldContainer[int]
        zero_data: bool
        data_file: str
        def __init__(self, name: _Optional[str] = ..., data_type: _Optional[_Union[DataType, str]] = ..., dims: _Optional[_Iterable[int]] = ..., zero_data: _Optional[bool] = ..., data_file: _Optional[str] = ...) -> None: ...
    DIRECT_FIELD_NUMBER: _ClassVar[int]
    OLDEST_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCE_IDLE_MICROSECONDS_FIELD_NUMBER: _ClassVar[int]
    CONTROL_INPUT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ITERATIVE_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    direct: SequenceBatching.Strategy
    oldest: SequenceBatching.Strategy
    max_sequence_idle_microseconds: int
    control_input: _containers.RepeatedCompositeFieldContainer[SequenceBatching.ControlInput]
    state: _containers.RepeatedCompositeFieldContainer[SequenceBatching.State]
    iterative_sequence: bool
    def __init__(self, direct: _Optional[_Union[SequenceBatching.Strategy, _Mapping]] = ..., oldest: _Optional[_Union[SequenceBatching.Strategy, _Mapping]] = ..., max_sequence_idle_microseconds: _Optional[int] = ..., control_input: _Optional[_Iterable[_Union[SequenceBatching.ControlInput, _Mapping]]] = ..., state: _Optional[_Iterable[_Union[SequenceBatching.State, _Mapping]]] = ..., iterative_sequence: _Optional[bool] = ...) -> None: ...

class Ensemble(_message.Message):
    __slots__ = ("step", "max_inflight_requests")
    class Step(_message.Message):
        __slots__ = ("model_name", "model_version", "model_namespace", "input_map", "output_map")
        class InputMapEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        class OutputMapEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: str
            def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
        MODEL_NAME_FIELD_NUMBER: _ClassVar[int]
        MODEL_VERSION_FIELD_NUMBER: _ClassVar[int]
        MODEL_NAMESPACE_FIELD_NUMBER: _ClassVar[int]
        INPUT_MAP_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_MAP_FIELD_NUMBER: _ClassVar[int]
        model_name: str
        model_version: int
        model_namespace: str
        input_map: _containers.ScalarMap[str, str]
        output_map: _containers.ScalarMap[str, str]
        def __init__(self, model_name: _Optional[str] = ..., model_version: _Optional[int] = ..., model_namespace: _Optional[str] = ..., input_map: _Optional[_Mapping[str, str]] = ..., output_map: _Optional[_Mapping[str, str]] = ...) -> None: ...
    STEP_FIELD_NUMBER: _ClassVar[int]
    MAX_INFLIGHT_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    step: _containers.RepeatedCompositeFieldContainer[Ensemble.Step]
    max_inflight_requests: int
    def __init__(self, step: _Optional[_Iterable[_Union[Ensemble.Step, _Mapping]]] = ..., max_inflight_requests: _Optional[int] = ...) -> None: ...

class Optimization(_message.Message):
    __slots__ = ("graph", "priority", "cuda", "execution_accelerators", "input_pinned_memory", "output_pinned_memory", "gather_kernel_buffer_threshold", "eager_batching")
    class Priority(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        PRIORITY_DEFAULT: _ClassVar[Optimization.Priority]
        PRIORITY_MAX: _ClassVar[Optimization.Priority]
        PRIORITY_MIN: _ClassVar[Optimization.Priority]
    PRIORITY_DEFAULT: Optimization.Priority
    PRIORITY_MAX: Optimization.Priority
    PRIORITY_MIN: Optimization.Priority
    class Graph(_message.Message):
        __slots__ = ("level",)
        LEVEL_FIELD_NUMBER: _ClassVar[int]
        level: int
        def __init__(self, level: _Optional[int] = ...) -> None: ...
    class Cuda(_message.Message):
        __slots__ = ("graphs", "busy_wait_events", "output_copy_stream", "graph_spec")
        GRAPHS_FIELD_NUMBER: _ClassVar[int]
        BUSY_WAIT_EVENTS_FIELD_NUMBER: _ClassVar[int]
        OUTPUT_COPY_STREAM_FIELD_NUMBER: _ClassVar[int]
        GRAPH_SPEC_FIELD_NUMBER: _ClassVar[int]
        graphs: bool
        busy_wait_events: bool
        output_copy_stream: bool
        graph_spec: _containers.RepeatedCompositeFieldContainer[Optimization.GraphSpec]
        def __init__(self, graphs: _Optional[bool] = ..., busy_wait_events: _Optional[bool] = ..., output_copy_stream: _Optional[bool] = ..., graph_spec: _Optional[_Iterable[_Union[Optimization.GraphSpec, _Mapping]]] = ...) -> None: ...
    class GraphSpec(_message.Message):
        __slots__ = ("batch_size", "input", "graph_lower_bound")
        class InputEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: str
            value: Optimization.Shape
            def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Optimization.Shape, _Mapping]] = ...) -> None: ...
        BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
        INPUT_FIELD_NUMBER: _ClassVar[int]
        GRAPH_LOWER_BOUND_FIELD_NUMBER: _ClassVar[int]
        batch_size: int
        input: _containers.MessageMap[str, Optimization.Shape]
        graph_lower_bound: Optimization.GraphSpec
        def __init__(self, batch_size: _Optional[int] = ..., input: _Optional[_Mapping[str, Optimization.Shape]] = ..., graph_lower_bound: _Optional[_Union[Optimization.GraphSpec, _Mapping]] = ...) -> None: ...
    class Shape(_message.Message):
        __slots__ = ("dim",)
        DIM_FIELD_NUMBER: _ClassVar[int]
        dim: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, dim: _Optional[_Iterable[int]] = ...) -> None: ...
    class Accelerators(_message.Message):
        __slots__ = ("gpu_execution_accelerator", "cpu_execution_accelerator")
        GPU_EXECUTION_ACCELERATOR_FIELD_NUMBER: _ClassVar[int]
        CPU_EXECUTION_ACCELERATOR_FIELD_NUMBER: _ClassVar[int]
        gpu_execution_accelerator: _containers.RepeatedCompositeFieldContainer[Plugin]
        cpu_execution_accelerator: _containers.RepeatedCompositeFieldContainer[Plugin]
        def __init__(self, gpu_execution_accelerator: _Optional[_Iterable[_Union[Plugin, _Mapping]]] = ..., cpu_execution_accelerator: _Optional[_Iterable[_Union[Plugin, _Mapping]]] = ...) -> None: ...
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_ACCELERATORS_FIELD_NUMBER: _ClassVar[int]
    INPUT_PINNED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_PINNED_MEMORY_FIELD_NUMBER: _ClassVar[int]
    GATHER_KERNEL_BUFFER_THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    EAGER_BATCHING_FIELD_NUMBER: _ClassVar[int]
    graph: Optimization.Graph
    priority: Optimization.Priority
    cuda: Optimization.Cuda
    execution_accelerators: Optimization.Accelerators
    input_pinned_memory: Switch
    output_pinned_memory: Switch
    gather_kernel_buffer_threshold: int
    eager_batching: bool
    def __init__(self, graph: _Optional[_Union[Optimization.Graph, _Mapping]] = ..., priority: _Optional[_Union[Optimization.Priority, str]] = ..., cuda: _Optional[_Union[Optimization.Cuda, _Mapping]] = ..., execution_accelerators: _Optional[_Union[Optimization.Accelerators, _Mapping]] = ..., input_pinned_memory: _Optional[_Union[Switch, _Mapping]] = ..., output_pinned_memory: _Optional[_Union[Switch, _Mapping]] = ..., gather_kernel_buffer_threshold: _Optional[int] = ..., eager_batching: _Optional[bool] = ...) -> None: ...

class InstanceGroup(_message.Message):
    __slots__ = ("name", "kind", "count", "gpus", "secondary_devices", "rate_limiter", "profile", "passive", "host_policy")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_AUTO: _ClassVar[InstanceGroup.Kind]
        KIND_GPU: _ClassVar[InstanceGroup.Kind]
        KIND_CPU: _ClassVar[InstanceGroup.Kind]
        KIND_MODEL: _ClassVar[InstanceGroup.Kind]
        KIND_NVDLA: _ClassVar[InstanceGroup.Kind]
    KIND_AUTO: InstanceGroup.Kind
    KIND_GPU: InstanceGroup.Kind
    KIND_CPU: InstanceGroup.Kind
    KIND_MODEL: InstanceGroup.Kind
    KIND_NVDLA: InstanceGroup.Kind
    class SecondaryDevice(_message.Message):
        __slots__ = ("kind", "device_id")
        KIND_FIELD_NUMBER: _ClassVar[int]
        DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
        kind: InstanceGroup.Kind
        device_id: int
        def __init__(self, kind: _Optional[_Union[InstanceGroup.Kind, str]] = ..., device_id: _Optional[int] = ...) -> None: ...
    class RateLimiter(_message.Message):
        __slots__ = ("resources", "priority")
        RESOURCES_FIELD_NUMBER: _ClassVar[int]
        PRIORITY_FIELD_NUMBER: _ClassVar[int]
        resources: _containers.RepeatedCompositeFieldContainer[InstanceGroup.Resource]
        priority: int
        def __init__(self, resources: _Optional[_Iterable[_Union[InstanceGroup.Resource, _Mapping]]] = ..., priority: _Optional[int] = ...) -> None: ...
    class Resource(_message.Message):
        __slots__ = ("name", "count")
        NAME_FIELD_NUMBER: _ClassVar[int]
        GLOBAL_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        name: str
        count: int
        def __init__(self, name: _Optional[str] = ..., count: _Optional[int] = ..., **kwargs) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    GPUS_FIELD_NUMBER: _ClassVar[int]
    SECONDARY_DEVICES_FIELD_NUMBER: _ClassVar[int]
    RATE_LIMITER_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    PASSIVE_FIELD_NUMBER: _ClassVar[int]
    HOST_POLICY_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: InstanceGroup.Kind
    count: int
    gpus: _containers.RepeatedScalarFieldContainer[int]
    secondary_devices: _containers.RepeatedCompositeFieldContainer[InstanceGroup.SecondaryDevice]
    rate_limiter: InstanceGroup.RateLimiter
    profile: _containers.RepeatedScalarFieldContainer[str]
    passive: bool
    host_policy: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[_Union[InstanceGroup.Kind, str]] = ..., count: _Optional[int] = ..., gpus: _Optional[_Iterable[int]] = ..., secondary_devices: _Optional[_Iterable[_Union[InstanceGroup.SecondaryDevice, _Mapping]]] = ..., rate_limiter: _Optional[_Union[InstanceGroup.RateLimiter, _Mapping]] = ..., profile: _Optional[_Iterable[str]] = ..., passive: _Optional[bool] = ..., host_policy: _Optional[str] = ...) -> None: ...

class Metrics(_message.Message):
    __slots__ = ("metric_control",)
    class Control(_message.Message):
        __slots__ = ("metric_identifier", "histogram_options")
        METRIC_IDENTIFIER_FIELD_NUMBER: _ClassVar[int]
        HISTOGRAM_OPTIONS_FIELD_NUMBER: _ClassVar[int]
        metric_identifier: Metrics.Identifier
        histogram_options: Metrics.Histogram
        def __init__(self, metric_identifier: _Optional[_Union[Metrics.Identifier, _Mapping]] = ..., histogram_options: _Optional[_Union[Metrics.Histogram, _Mapping]] = ...) -> None: ...
    class Identifier(_message.Message):
        __slots__ = ("family",)
        FAMILY_FIELD_NUMBER: _ClassVar[int]
        family: str
        def __init__(self, family: _Optional[str] = ...) -> None: ...
    class Histogram(_message.Message):
        __slots__ = ("buckets",)
        BUCKETS_FIELD_NUMBER: _ClassVar[int]
        buckets: _containers.RepeatedScalarFieldContainer[float]
        def __init__(self, buckets: _Optional[_Iterable[float]] = ...) -> None: ...
    METRIC_CONTROL_FIELD_NUMBER: _ClassVar[int]
    metric_control: _containers.RepeatedCompositeFieldContainer[Metrics.Control]
    def __init__(self, metric_control: _Optional[_Iterable[_Union[Metrics.Control, _Mapping]]] = ...) -> None: ...

class Plugin(_message.Message):
    __slots__ = ("name", "parameters")
    class ParametersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    name: str
    parameters: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., parameters: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Switch(_message.Message):
    __slots__ = ("enable",)
    ENABLE_FIELD_NUMBER: _ClassVar[int]
    enable: bool
    def __init__(self, enable: _Optional[bool] = ...) -> None: ...
