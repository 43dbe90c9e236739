"""Validates a call's shapes and keywords, and serialises its request. Nothing here reads a tensor's elements."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from convserve.client.calls.remote_tensor import RemoteTensor
from convserve.core import geometry
from convserve.core.dtypes import DType, TensorSpec, parse_dtype, parse_operand_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Graph
from convserve.core.graph_rules import resolve_call
from convserve.core.messages import DTYPES, GRADIENTS, OPERANDS, encode_policy, encode_settings
from convserve.core.options import parse_bool, parse_int, parse_ints, parse_policy, parse_settings
from convserve.protos.v1 import convserve_pb2 as pb

Keywords = Mapping[str, Any]
Specs = Mapping[str, TensorSpec]

# Maps each gradient ("dx") to its name in the arguments of `backward` ("x").
WRT = dict(zip(GRADIENTS, ("x", "w", "bias"), strict=True))


@dataclass(frozen=True, eq=False)
class ProgramRef:
    """One version of a program."""

    name: str
    digest: str
    graph: Graph


class _Description(NamedTuple):
    # The operation's request message, without its tensors.
    request: Any
    # Keyed by `Stats.op`, or by a program's output names.
    results: dict[str, TensorSpec]
    # Operands whose elements the operation does not need.
    shape_only: tuple[str, ...] = ()
    # How large an integer bias may be before a sum can overflow.
    max_bias: int | None = None


@dataclass(eq=False)
class PreparedCall:
    """Everything that calls with equal shapes and keywords have in common. Tensor ids and the timeout may differ."""

    op: str
    # A serialised Request.
    template: bytes
    # The operands to send, in the order of their chunks.
    uploads: dict[str, TensorSpec]
    # The operands that are sent as ids, in the same order, each with its position among all.
    resident: dict[str, int]
    results: dict[str, TensorSpec]
    keep: bool
    max_bias: int | None
    # A reply header that has passed the checks. Without stats or a tensor id, every reply has the same one.
    checked_reply: bytes | None = None

    def __post_init__(self) -> None:
        self.upload_bytes = sum(spec.nbytes for spec in self.uploads.values())
        self.downloads = [] if self.keep else list(self.results.values())
        self.tensor_bytes = self.upload_bytes + sum(spec.nbytes for spec in self.downloads)

    def header(self, ids: Sequence[str]) -> bytes:
        if not ids:
            return self.template
        whole = pb.Request.FromString(self.template)
        request = getattr(whole, self.op)
        for (name, position), tensor_id in zip(self.resident.items(), ids, strict=True):
            if self.op == "fetch":
                request.id = tensor_id
            else:
                (request.inputs[position] if self.op == "run_program" else getattr(request, name)).id = tensor_id
        return whole.SerializeToString()


def prepare(op: str, operands: Mapping[str, Any], argument: Any, keywords: Keywords) -> PreparedCall:
    if isinstance(argument, ProgramRef):
        for (name, given), wanted in zip(operands.items(), argument.graph.inputs, strict=True):
            if given.dtype.name != (dtype := wanted.dtype or argument.graph.dtype):
                raise InvalidArgumentError(f"{name} is {given.dtype}, but the program takes {dtype}")
    parse = parse_dtype if op in ("run_program", "put", "fetch") else parse_operand_dtype
    specs = {
        name: TensorSpec(parse(f"the dtype of {name}", given.dtype), given.shape) for name, given in operands.items()
    }
    request, results, shape_only, max_bias = _DESCRIBERS[op](specs, argument, keywords)
    keep, uploads, resident = parse_bool("keep", keywords.get("keep") or False), {}, {}
    for position, name in enumerate(name for name in OPERANDS.get(op, specs) if name in specs):
        if name not in shape_only and isinstance(operands[name], RemoteTensor):
            resident[name] = position
        elif name not in shape_only:
            uploads[name] = specs[name]
        if op != "fetch":
            tensor = request.inputs.add() if op == "run_program" else getattr(request, name)
            tensor.dtype, tensor.chunked = DTYPES.encode(specs[name].dtype), name in uploads
            tensor.shape.extend(specs[name].shape)
    if keep and op != "put":
        request.delivery.keep = True
    template = pb.Request(omit_stats=keywords.get("on_stats") is None, **{op: request}).SerializeToString()
    return PreparedCall(op, template, uploads, resident, results, keep, max_bias)


def per_gradient(name: str, given: Any, wanted: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(given, list | tuple) and len(given) == len(WRT):
        given = {key: value for key, value in zip(WRT.values(), given, strict=True) if value is not None}
    if given is None or (isinstance(given, Mapping) and all(key in wanted for key in given)):
        return given or {}
    raise InvalidArgumentError(
        f"backward() takes {name} per gradient: a mapping with keys among {list(wanted)}, "
        "or three values for x, w and bias"
    )


def _forward(specs: Specs, unused: None, keywords: Keywords) -> _Description:
    operation = geometry.forward(specs["x"], specs["w"], specs.get("bias"), parse_settings(keywords))
    problem: Any = operation.problem
    max_bias = None
    if problem.bias and problem.out_dtype is DType.INT32:
        # A product of two int8 values is at most 2**14.
        max_bias = 2**31 - 1 - problem.reduction_length * 2**14
    return _Description(pb.ForwardRequest(**_options(keywords)), {"forward": operation.result}, max_bias=max_bias)


def _dgrad(specs: Specs, x_shape: Any, keywords: Keywords) -> _Description:
    shape = parse_ints("x_shape", x_shape)
    operation = geometry.dgrad(specs["dy"], specs["w"], specs.get("bias"), shape, parse_settings(keywords))
    return _Description(pb.DgradRequest(x_shape=shape, **_options(keywords)), {"dgrad": operation.result})


def _wgrad(specs: Specs, w_shape: Any, keywords: Keywords) -> _Description:
    shape = parse_ints("w_shape", w_shape)
    operation = geometry.wgrad(specs["dy"], specs["x"], shape, parse_settings(keywords))
    return _Description(pb.WgradRequest(w_shape=shape, **_options(keywords)), {"wgrad": operation.result})


def _conv_transpose(specs: Specs, output_padding: Any, keywords: Keywords) -> _Description:
    extra = parse_ints("output_padding", output_padding)
    operation = geometry.conv_transpose(specs["x"], specs["w"], specs.get("bias"), extra, parse_settings(keywords))
    request = pb.ConvTransposeRequest(output_padding=extra, **_options(keywords))
    return _Description(request, {"conv_transpose": operation.result})


def _backward(specs: Specs, wrt: Any, keywords: Keywords) -> _Description:
    wanted = [wrt] if isinstance(wrt, str) else list(wrt) if isinstance(wrt, Sequence | set | frozenset) else []
    if not wanted or not all(name in WRT.values() for name in wanted):
        raise InvalidArgumentError(f"wrt is {wrt!r}; name one or more of 'x', 'w' and 'bias'")
    pins = per_gradient("algo", keywords.get("algo"), wanted)
    operations = geometry.backward(specs["dy"], specs["x"], specs["w"], parse_settings(keywords))
    request, results = pb.BackwardRequest(**_options({**keywords, "algo": None})), {}
    for (field, name), operation in zip(WRT.items(), operations, strict=True):
        if name in wanted:
            getattr(request, field).algorithm_id = parse_policy({"algo": pins.get(name)}).algo or ""
            results[field] = operation.result
    # Only dw reads x, and only dx reads w.
    shape_only = tuple(operand for operand, gradient in (("x", "w"), ("w", "x")) if gradient not in wanted)
    return _Description(request, results, shape_only)


def _softmax(specs: Specs, axis_and_log: tuple[Any, bool], keywords: Keywords) -> _Description:
    axis, log = parse_int("axis", axis_and_log[0]), axis_and_log[1]
    request = pb.SoftmaxRequest(axis=axis, log=log, policy=encode_policy(parse_policy(keywords)))
    return _Description(request, {"softmax": geometry.softmax(specs["x"], axis, log).result})


def _program(specs: Specs, program: ProgramRef, keywords: Keywords) -> _Description:
    graph, resolved = program.graph, resolve_call(program.graph, tuple(specs.values()))
    results = {each.name: resolved[each.source].spec for each in graph.outputs}
    return _Description(pb.RunProgramRequest(name=program.name, digest=program.digest), results)


def _options(keywords: Keywords) -> dict[str, Any]:
    return {"convolution": encode_settings(parse_settings(keywords)), "policy": encode_policy(parse_policy(keywords))}


_DESCRIBERS: dict[str, Callable[[Specs, Any, Keywords], _Description]] = {
    "forward": _forward,
    "dgrad": _dgrad,
    "wgrad": _wgrad,
    "conv_transpose": _conv_transpose,
    "backward": _backward,
    "softmax": _softmax,
    "run_program": _program,
    "put": lambda specs, *_: _Description(pb.PutRequest(), {"put": specs["tensor"]}),
    "fetch": lambda specs, *_: _Description(pb.FetchRequest(), {"fetch": specs["tensor"]}),
}
