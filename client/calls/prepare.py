"""Validates a call's shapes and keywords, and writes its request. Nothing here sees a tensor's elements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convserve.client.common.keywords import parse_timeout
from convserve.core import geometry
from convserve.core.dtypes import DType, TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Graph
from convserve.core.graph_rules import resolve_call
from convserve.core.messages import DTYPES, GRADIENTS, OPERANDS, encode_policy, encode_settings
from convserve.core.options import parse_bool, parse_int, parse_ints, parse_policy, parse_settings
from convserve.protos.v1 import convserve_pb2 as pb

Keywords = Mapping[str, Any]
Specs = Mapping[str, TensorSpec]

# The names by which `backward` takes each gradient.
WRT = dict(zip(GRADIENTS, ("x", "w", "bias"), strict=True))


@dataclass(frozen=True, eq=False)
class Callee:
    """One version of a program."""

    name: str
    digest: str
    graph: Graph


class Described(NamedTuple):
    # Without its tensors.
    arguments: Any
    # By `Stats.op`, or by their names in a program.
    results: dict[str, TensorSpec]
    # Operands that travel as their shape alone.
    unneeded: tuple[str, ...] = ()
    # How large an integer bias may be before a sum can overflow.
    bias_room: int | None = None


@dataclass
class Template:
    """All that calls with equal shapes and keywords have in common."""

    head: bytes
    # The arrays that go out, in the order of their chunks.
    uploads: dict[str, TensorSpec]
    results: dict[str, TensorSpec]
    keep: bool
    timeout: float | None
    bias_room: int | None
    # A reply that has passed the checks. One with no stats and no id is the same every time.
    checked_reply: bytes | None = None


def write(kind: str, specs: Specs, ids: Mapping[str, str], extra: Any, keywords: Keywords) -> Template:
    """`extra` is the call's one argument that is neither a tensor nor a keyword."""
    arguments, results, unneeded, bias_room = _DESCRIBERS[kind](specs, extra, keywords)
    keep, uploads = parse_bool("keep", keywords.get("keep") or False), {}
    for name in OPERANDS.get(kind, specs):
        if name in specs and kind != "fetch":
            tensor = arguments.inputs.add() if kind == "run_program" else getattr(arguments, name)
            tensor.dtype = DTYPES.encode(specs[name].dtype)
            tensor.shape.extend(specs[name].shape)
            if name in ids and name not in unneeded:
                tensor.id = ids[name]
            elif name not in unneeded:
                tensor.chunked, uploads[name] = True, specs[name]
    if kind == "fetch":
        arguments.id = ids["tensor"]
    elif keep and kind != "put":
        arguments.delivery.keep = True
    request = pb.Request(omit_stats=keywords.get("on_stats") is None, **{kind: arguments})
    timeout = parse_timeout(keywords.get("timeout"))
    return Template(request.SerializeToString(), uploads, results, keep, timeout, bias_room)


def per_gradient(name: str, given: Any, wanted: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(given, list | tuple) and len(given) == len(WRT):
        given = {key: value for key, value in zip(WRT.values(), given, strict=True) if value is not None}
    if given is None or (isinstance(given, Mapping) and all(key in wanted for key in given)):
        return given or {}
    raise InvalidArgumentError(
        f"backward() takes {name} per gradient: a mapping with keys among {list(wanted)}, "
        "or three values for x, w and bias"
    )


def _forward(specs: Specs, extra: None, keywords: Keywords) -> Described:
    operation = geometry.forward(specs["x"], specs["w"], specs.get("bias"), parse_settings(keywords))
    problem: Any = operation.problem
    room = 2**31 - 1 - problem.reduction_length * 2**14 if problem.bias and problem.out_dtype is DType.INT32 else None
    return Described(pb.ForwardRequest(**_options(keywords)), {"forward": operation.result}, bias_room=room)


def _dgrad(specs: Specs, x_shape: Any, keywords: Keywords) -> Described:
    shape = parse_ints("x_shape", x_shape)
    operation = geometry.dgrad(specs["dy"], specs["w"], specs.get("bias"), shape, parse_settings(keywords))
    return Described(pb.DgradRequest(x_shape=shape, **_options(keywords)), {"dgrad": operation.result})


def _wgrad(specs: Specs, w_shape: Any, keywords: Keywords) -> Described:
    shape = parse_ints("w_shape", w_shape)
    operation = geometry.wgrad(specs["dy"], specs["x"], shape, parse_settings(keywords))
    return Described(pb.WgradRequest(w_shape=shape, **_options(keywords)), {"wgrad": operation.result})


def _conv_transpose(specs: Specs, output_padding: Any, keywords: Keywords) -> Described:
    extra = parse_ints("output_padding", output_padding)
    operation = geometry.conv_transpose(specs["x"], specs["w"], specs.get("bias"), extra, parse_settings(keywords))
    arguments = pb.ConvTransposeRequest(output_padding=extra, **_options(keywords))
    return Described(arguments, {"conv_transpose": operation.result})


def _backward(specs: Specs, wrt: Any, keywords: Keywords) -> Described:
    wanted = [wrt] if isinstance(wrt, str) else list(wrt) if isinstance(wrt, Sequence | set | frozenset) else []
    if not wanted or not all(name in WRT.values() for name in wanted):
        raise InvalidArgumentError(f"wrt is {wrt!r}; name one or more of 'x', 'w' and 'bias'")
    pins = per_gradient("algo", keywords.get("algo"), wanted)
    operations = geometry.backward(specs["dy"], specs["x"], specs["w"], parse_settings(keywords))
    arguments, results = pb.BackwardRequest(**_options({**keywords, "algo": None})), {}
    for (field, name), operation in zip(WRT.items(), operations, strict=True):
        if name in wanted:
            getattr(arguments, field).algorithm_id = parse_policy({"algo": pins.get(name)}).algo or ""
            results[field] = operation.result
    return Described(arguments, results, ("x",) * ("w" not in wanted) + ("w",) * ("x" not in wanted))


def _softmax(specs: Specs, axis_and_log: tuple[Any, bool], keywords: Keywords) -> Described:
    axis, log = parse_int("axis", axis_and_log[0]), axis_and_log[1]
    arguments = pb.SoftmaxRequest(axis=axis, log=log, policy=encode_policy(parse_policy(keywords)))
    return Described(arguments, {"softmax": geometry.softmax(specs["x"], axis, log).result})


def _program(specs: Specs, callee: Callee, keywords: Keywords) -> Described:
    graph, resolved = callee.graph, resolve_call(callee.graph, tuple(specs.values()))
    results = {each.name: TensorSpec(graph.dtype, resolved[each.source].shape) for each in graph.outputs}
    return Described(pb.RunProgramRequest(name=callee.name, digest=callee.digest), results)


def _options(keywords: Keywords) -> dict[str, Any]:
    return {"convolution": encode_settings(parse_settings(keywords)), "policy": encode_policy(parse_policy(keywords))}


_DESCRIBERS: dict[str, Callable[[Specs, Any, Keywords], Described]] = {
    "forward": _forward,
    "dgrad": _dgrad,
    "wgrad": _wgrad,
    "conv_transpose": _conv_transpose,
    "backward": _backward,
    "softmax": _softmax,
    "run_program": _program,
    "put": lambda specs, *_: Described(pb.PutRequest(), {"put": specs["tensor"]}),
    "fetch": lambda specs, *_: Described(pb.FetchRequest(), {"fetch": specs["tensor"]}),
}
