"""Validates a request's shapes and options, and turns it into a `PreparedRequest`, which is cached."""

import math
import pickle
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

from google.protobuf.message import DecodeError, Message

from convserve.core import geometry
from convserve.core.dtypes import TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.geometry import Operation
from convserve.core.graph_rules import MAX_INPUTS_OR_OUTPUTS, resolve_call
from convserve.core.messages import DIRECTIONS, DTYPES, GRADIENTS, TENSOR_METHODS, decode_policy, decode_settings
from convserve.core.options import Policy
from convserve.core.pooling import Pooling
from convserve.core.problem import Convolution, Direction
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.limits import min_operations
from convserve.server.programs.store import ProgramStore, StoredProgram
from convserve.server.requests.operands import SourceKind, Sources, check_inline, take_source, take_sources
from convserve.server.requests.prepared import ONES, ONLY_RESULT, PreparedRequest, TransferOptions
from convserve.server.tasks import Compute, ComputeStep, Transfer, Tune

_Message = TypeVar("_Message", bound=Message)
# By the result's field: its operation, that operation's policy, and the names of its inputs.
_Wanted = dict[str, tuple[Operation, Policy, tuple[str, ...]]]

MAX_CACHED_HEADER_BYTES = 4096
_MAX_CACHED_PER_PROGRAM = 256

# The keys are weak, so that nothing outlasts a version that is replaced.
_by_program: WeakKeyDictionary[StoredProgram, dict[object, PreparedRequest]] = WeakKeyDictionary()


def parse(kind: type[_Message], data: bytes) -> _Message:
    """Not left to gRPC, which would report bad bytes as INTERNAL."""
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InvalidArgumentError(f"the message is not a valid {kind.DESCRIPTOR.name}") from None


def prepare(op: str, request: Any, streaming: bool) -> tuple[PreparedRequest, Sources]:
    """For every `op` that carries tensors but run_program. It strips the elements and ids out of `request`."""
    as_values = op == "fetch" and request.as_values
    if op == "fetch":
        request = pb.PutRequest(tensor=pb.Tensor(id=request.id))
    sources = take_sources(op, request)
    if "tensor" in sources and bool(sources["tensor"].tensor_id) == (op == "put"):
        raise InvalidArgumentError("Put takes a tensor's elements, and Fetch the id of a resident tensor")
    header, options = request.SerializeToString(), TransferOptions(_kinds(sources), streaming, as_values=as_values)
    if len(header) <= MAX_CACHED_HEADER_BYTES:
        prepared = _validate_cached(op, header, options)
    else:
        prepared = _validate(op, request, options)
    _check_inline(prepared, sources)
    return prepared, sources


def prepare_program(
    stored: StoredProgram,
    inputs: tuple[TensorSpec, ...],
    sources: Sources,
    streaming: bool,
    keep: bool = False,
    as_values: bool = False,
) -> PreparedRequest:
    """`sources` are named by `program_input`."""
    cache = _by_program.setdefault(stored, {})
    key = (inputs, TransferOptions(_kinds(sources), streaming, keep, as_values))
    if (prepared := cache.get(key)) is None:
        if len(cache) >= _MAX_CACHED_PER_PROGRAM:
            cache.clear()
        prepared = cache[key] = _validate_program(stored, *key)
    _check_inline(prepared, sources)
    return prepared


def tune_task(request: pb.TuneRequest) -> Tune:
    problem = geometry.describe(
        DIRECTIONS.require("direction", request.direction),
        DTYPES.require("dtype", request.dtype),
        tuple(request.x_shape),
        tuple(request.w_shape),
        decode_settings(request.convolution),
        request.bias,
    )
    policy = decode_policy(request.policy)
    if policy.algo:
        raise InvalidArgumentError("policy.algorithm_id is set; Tune ranks every algorithm, and takes no pin")
    return Tune(problem, policy, request.chosen_only)


def program_input(position: int) -> str:
    return f"inputs[{position}]"


class ProgramCall:
    """A RunProgramRequest, read once. It is prepared for each use, since its program may have been replaced."""

    def __init__(self, request: pb.RunProgramRequest, streaming: bool) -> None:
        if len(request.inputs) > MAX_INPUTS_OR_OUTPUTS:
            raise InvalidArgumentError(f"the request has {len(request.inputs)} inputs, more than any program takes")
        self._name = request.name
        self._digest = request.digest
        self._streaming = streaming
        named = {program_input(position): tensor for position, tensor in enumerate(request.inputs)}
        self._sources = {name: take_source(name, tensor) for name, tensor in named.items()}
        self._specs = tuple(spec_of(name, tensor) for name, tensor in named.items())
        self._delivery = _read_delivery(request.delivery)

    def prepare(
        self, programs: ProgramStore, on_found: Callable[[StoredProgram], object] = lambda stored: None
    ) -> tuple[PreparedRequest, Sources]:
        stored = programs.get(self._name)
        # The SDK learns of a new version from this refusal, which is no failure of the program.
        stored.require_digest(self._digest)
        on_found(stored)
        return prepare_program(stored, self._specs, self._sources, self._streaming, *self._delivery), self._sources


def spec_of(name: str, message: pb.Tensor | pb.JobTensor) -> TensorSpec:
    geometry.check_shape(name, tuple(message.shape))
    return TensorSpec(DTYPES.require(f"{name}.dtype", message.dtype), tuple(message.shape))


# A stream caches whole headers too, but misses for each new tensor id or span. This key has neither.
@lru_cache(maxsize=4096)
def _validate_cached(op: str, header: bytes, options: TransferOptions) -> PreparedRequest:
    message_type = getattr(pb, f"{TENSOR_METHODS['put' if op == 'fetch' else op]}Request")
    return _validate(op, message_type.FromString(header), options)


def _validate(op: str, request: Any, options: TransferOptions) -> PreparedRequest:
    if op in ("put", "fetch"):
        spec, options = _spec("tensor", request), options._replace(keep=op == "put")
        task = pickle.dumps(Transfer(spec))
        return PreparedRequest(task, {"tensor": spec}, ("tensor",), {ONLY_RESULT: spec}, options, is_transfer=True)
    keep, as_values = _read_delivery(request.delivery)
    policy = decode_policy(request.policy)
    specs, wanted = _read_backward(request, policy) if op == "backward" else _read_single(op, request, policy)
    used = tuple(dict.fromkeys(name for _, _, names in wanted.values() for name in names))
    steps = tuple(
        ComputeStep(operation, step_policy, tuple(map(used.index, names)), None if keep else position)
        for position, (operation, step_policy, names) in enumerate(wanted.values(), len(used))
    )
    results = {field: operation.result for field, (operation, _, _) in wanted.items()}
    options = options._replace(keep=keep, as_values=as_values)
    solved = (step.operation.problem for step in steps)
    inner_bytes = max(spec.nbytes for each in solved for spec in (*each.inputs, each.output))
    task = pickle.dumps(Compute(steps))
    prepared = PreparedRequest(task, specs, used, results, options, largest_inner_bytes=inner_bytes)
    prepared.operations = min_operations((step.operation.problem for step in steps), policy)
    problem = steps[0].operation.problem
    if len(steps) == 1 and isinstance(problem, Convolution) and problem.direction is not Direction.WGRAD:
        # An FFT may pair samples, and so give other bits for a part of the batch.
        prepared.separable_samples = 0 if policy.deterministic else problem.batch
    return prepared


def _validate_program(
    stored: StoredProgram, inputs: tuple[TensorSpec, ...], options: TransferOptions
) -> PreparedRequest:
    header, graph = stored.header, stored.header.graph
    resolved = resolve_call(graph, inputs)
    specs = {program_input(position): spec for position, spec in enumerate(inputs)}
    layers = {name: each.work for name, each in resolved.items() if isinstance(each.work, Convolution | Pooling)}
    operations = min_operations(layers.values(), header.policy)
    operations += sum(math.prod(each.shape) for name, each in resolved.items() if name not in layers)
    return PreparedRequest(
        pickle.dumps(stored.task(inputs, options.keep)),
        specs,
        tuple(specs),
        {each.name: resolved[each.source].spec for each in graph.outputs},
        options,
        is_program=True,
        program_stamp=stored.stamp,
        operations=operations,
        largest_inner_bytes=max(each.spec.nbytes for each in resolved.values()),
    )


def _kinds(sources: Sources) -> tuple[tuple[str, SourceKind], ...]:
    return tuple([(name, source.kind) for name, source in sources.items()])


def _check_inline(prepared: PreparedRequest, sources: Sources) -> None:
    for name in prepared.inline:
        if name != ONES:
            check_inline(name, sources[name], prepared.specs[name])


def _read_delivery(delivery: pb.Delivery) -> tuple[bool, bool]:
    if delivery.keep and delivery.as_values:
        raise InvalidArgumentError("delivery sets both keep and as_values; give one of them")
    return delivery.keep, delivery.as_values


def _read_single(op: str, request: Any, policy: Policy) -> tuple[dict[str, TensorSpec], _Wanted]:
    if op == "softmax":
        specs = {"x": _spec("x", request)}
        operation = geometry.softmax(specs["x"], request.axis if request.HasField("axis") else -1, request.log)
        return specs, {ONLY_RESULT: (operation, policy, ("x",))}
    settings = decode_settings(request.convolution)
    names = ["dy" if op in ("dgrad", "wgrad") else "x", "x" if op == "wgrad" else "w"]
    if op != "wgrad" and request.HasField("bias"):
        names.append("bias")
    specs = {name: _spec(name, request) for name in names}
    first, second, bias = specs[names[0]], specs[names[1]], specs.get("bias")
    if op == "forward":
        operation = geometry.forward(first, second, bias, settings)
    elif op == "dgrad":
        operation = geometry.dgrad(first, second, bias, tuple(request.x_shape), settings)
    elif op == "wgrad":
        operation = geometry.wgrad(first, second, tuple(request.w_shape), settings)
    else:
        operation = geometry.conv_transpose(first, second, bias, tuple(request.output_padding) or (0,), settings)
    return specs, {ONLY_RESULT: (operation, policy, tuple(names))}


def _read_backward(request: pb.BackwardRequest, policy: Policy) -> tuple[dict[str, TensorSpec], _Wanted]:
    if policy.algo:
        raise InvalidArgumentError("policy.algorithm_id is set; Backward takes its pins in dx, dw and db")
    specs = {name: _spec(name, request) for name in ("dy", "x", "w")}
    operations = geometry.backward(specs["dy"], specs["x"], specs["w"], decode_settings(request.convolution))
    specs[ONES] = operations[-1].problem.inputs[1]
    wanted: _Wanted = {
        field: (operation, replace(policy, algo=getattr(request, field).algorithm_id or None), ("dy", other))
        for field, operation, other in zip(GRADIENTS, operations, ("w", "x", ONES), strict=True)
        if request.HasField(field)
    }
    if not wanted:
        raise InvalidArgumentError("no gradient is asked for; set at least one of dx, dw and db")
    return specs, wanted


def _spec(name: str, request: Any) -> TensorSpec:
    if not request.HasField(name):
        raise InvalidArgumentError(f"{name} is missing")
    return spec_of(name, getattr(request, name))
