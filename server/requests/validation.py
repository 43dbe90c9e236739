"""Validates all of a request but its tensors' elements. Requests repeat, so the outcome is remembered."""

import math
import pickle
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

from convserve.core import geometry
from convserve.core.dtypes import TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.geometry import Operation
from convserve.core.graph_rules import resolve_call
from convserve.core.messages import DTYPES, GRADIENTS, TENSOR_METHODS, decode_policy, decode_settings
from convserve.core.options import Policy
from convserve.core.problem import Convolution, Direction
from convserve.protos.v1 import convserve_pb2 as pb
from convserve.server.limits import min_operations
from convserve.server.programs.store import StoredProgram
from convserve.server.tasks import Compute, ComputeStep, RunProgram, Transfer

# The tensor of ones that the gradient of the bias takes, which the server makes itself.
ONES = "ones"

MAX_REMEMBERED = 4096
_MAX_FORMS_PER_PROGRAM = 256


@dataclass
class Form:
    """The task's places are the operands that it uses, in this order, and then the results unless they are kept."""

    task: bytes
    specs: dict[str, TensorSpec]
    used: tuple[str, ...]
    # By their field in a BackwardReply, their name in a program, or "".
    results: dict[str, TensorSpec]
    keep: bool
    as_values: bool
    is_transfer: bool = False
    is_program: bool = False
    operations: float = 0.0
    # Of the tensors that a program makes on its way.
    largest_inner_bytes: int = 0
    # The size of the batch, if each sample of the result follows from that of the first operand alone.
    separable_samples: int = 0
    # The algorithm's time on the device, once a request has told it.
    expected_seconds: float | None = None


# Weakly, so that nothing outlasts a version that is replaced.
_program_forms: WeakKeyDictionary[StoredProgram, dict[object, Form]] = WeakKeyDictionary()


def form_of(kind: str, request: Any) -> Form:
    """Every tensor of the request must have its dtype and shape, and nothing else. Fetch comes as a PutRequest."""
    header = request.SerializeToString()
    return _remembered(kind, header) if len(header) <= MAX_REMEMBERED else _read(kind, request)


def program_form(stored: StoredProgram, inputs: tuple[TensorSpec, ...], keep: bool, as_values: bool) -> Form:
    forms, key = _program_forms.setdefault(stored, {}), (inputs, keep, as_values)
    if (form := forms.get(key)) is None:
        if len(forms) >= _MAX_FORMS_PER_PROGRAM:
            forms.clear()
        form = forms[key] = _read_program(stored, *key)
    return form


def _read_program(stored: StoredProgram, inputs: tuple[TensorSpec, ...], keep: bool, as_values: bool) -> Form:
    header, graph = stored.header, stored.header.graph
    resolved = resolve_call(graph, inputs)
    specs = {f"inputs[{position}]": spec for position, spec in enumerate(inputs)}
    results = {each.name: TensorSpec(graph.dtype, resolved[each.source].shape) for each in graph.outputs}
    task = pickle.dumps(RunProgram(str(stored.path), header.digest, inputs, header.policy, keep))
    form = Form(task, specs, tuple(specs), results, keep, as_values, is_program=True)
    sizes = [TensorSpec(graph.dtype, each.shape).nbytes for each in resolved.values()]
    form.operations = min_operations((each.work for each in resolved.values() if each.work), header.policy)
    form.operations += sum(math.prod(each.shape) for each in resolved.values() if not each.work)
    form.largest_inner_bytes = max(sizes)
    return form


def read_delivery(delivery: pb.Delivery) -> tuple[bool, bool]:
    if delivery.keep and delivery.as_values:
        raise InvalidArgumentError("delivery sets both keep and as_values; give one of them")
    return delivery.keep, delivery.as_values


def spec_of(name: str, message: pb.Tensor | pb.JobTensor) -> TensorSpec:
    geometry.check_shape(name, tuple(message.shape))
    return TensorSpec(DTYPES.require(f"{name}.dtype", message.dtype), tuple(message.shape))


@lru_cache(maxsize=4096)
def _remembered(kind: str, header: bytes) -> Form:
    return _read(kind, getattr(pb, f"{TENSOR_METHODS['put' if kind == 'fetch' else kind]}Request").FromString(header))


def _read(kind: str, request: Any) -> Form:
    if kind in ("put", "fetch"):
        spec = _spec("tensor", request)
        task, keep = pickle.dumps(Transfer(spec)), kind == "put"
        return Form(task, {"tensor": spec}, ("tensor",), {"": spec}, keep, as_values=False, is_transfer=True)
    keep, as_values = read_delivery(request.delivery)
    policy = decode_policy(request.policy)
    specs, wanted = _read_backward(request, policy) if kind == "backward" else _read_single(kind, request, policy)
    used = tuple(dict.fromkeys(name for _, _, names in wanted.values() for name in names))
    steps = tuple(
        ComputeStep(operation, step_policy, tuple(map(used.index, names)), None if keep else position)
        for position, (operation, step_policy, names) in enumerate(wanted.values(), len(used))
    )
    results = {field: operation.result for field, (operation, _, _) in wanted.items()}
    form = Form(pickle.dumps(Compute(steps)), specs, used, results, keep, as_values)
    form.operations = min_operations((step.operation.problem for step in steps), policy)
    problem = steps[0].operation.problem
    if len(steps) == 1 and isinstance(problem, Convolution) and problem.direction is not Direction.WGRAD:
        # An FFT may pair samples, and so give other bits for a part of the batch.
        form.separable_samples = 0 if policy.deterministic else problem.batch
    return form


# By field: the operation, its policy and the names of its inputs.
_Wanted = dict[str, tuple[Operation, Policy, tuple[str, ...]]]


def _read_single(kind: str, request: Any, policy: Policy) -> tuple[dict[str, TensorSpec], _Wanted]:
    if kind == "softmax":
        specs = {"x": _spec("x", request)}
        operation = geometry.softmax(specs["x"], request.axis if request.HasField("axis") else -1, request.log)
        return specs, {"": (operation, policy, ("x",))}
    settings = decode_settings(request.convolution)
    names = ["dy" if kind in ("dgrad", "wgrad") else "x", "x" if kind == "wgrad" else "w"]
    if kind != "wgrad" and request.HasField("bias"):
        names.append("bias")
    specs = {name: _spec(name, request) for name in names}
    first, second, bias = specs[names[0]], specs[names[1]], specs.get("bias")
    if kind == "forward":
        operation = geometry.forward(first, second, bias, settings)
    elif kind == "dgrad":
        operation = geometry.dgrad(first, second, bias, tuple(request.x_shape), settings)
    elif kind == "wgrad":
        operation = geometry.wgrad(first, second, tuple(request.w_shape), settings)
    else:
        operation = geometry.conv_transpose(first, second, bias, tuple(request.output_padding) or (0,), settings)
    return specs, {"": (operation, policy, tuple(names))}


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
