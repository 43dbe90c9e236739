"""One call that carries tensors: what to send, and what to make of the reply. Nothing here does any I/O."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np

from convserve.client.calls import prepare as templates
from convserve.client.calls.arrays import as_array, bytes_of, check_out, chunks_of, landing_for
from convserve.client.calls.prepare import WRT, Callee, Keywords, Template
from convserve.client.calls.remote_tensor import Lease, RemoteTensor
from convserve.client.common.results import Stats, from_message
from convserve.core.dtypes import Array, TensorSpec, parse_dtype
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.messages import DTYPES
from convserve.protos.v1 import convserve_pb2 as pb

_MOST_TEMPLATES = 1024
# Two values of these types that are equal, and of one type, mean the same.
_PLAIN = frozenset((int, float, str, bool, type(None), Callee))
_UNUSUAL = object()

_templates: dict[Any, Template] = {}


class Download:
    __slots__ = ("landing", "out", "spec")

    def __init__(self, spec: TensorSpec, out: Array | None) -> None:
        self.spec = spec
        self.out = out
        # The array that holds the result, or is about to.
        self.landing = out


class Call:
    def __init__(self, kind: str, operands: dict[str, Any], extra: Any, keywords: Keywords) -> None:
        """A bias may be None."""
        if operands.get("bias", operands) is None:
            del operands["bias"]
        self.resident: dict[str, RemoteTensor] = {}
        # Holding a lease keeps its tensor resident until the call ends.
        self.leases: dict[str, Lease] = {}
        for name, given in operands.items():
            if isinstance(given, RemoteTensor):
                self.resident[name], self.leases[name] = given, given._lease
            elif type(given) is not np.ndarray:
                operands[name] = as_array(name, given)
        self._kind, self._arguments = kind, (kind, operands, extra, keywords)
        self._on_stats = keywords.get("on_stats")
        if not (self._on_stats is None or callable(self._on_stats)):
            raise InvalidArgumentError(f"on_stats is {self._on_stats!r}; give a function that takes a Stats")
        self._template = template = _template_for(kind, operands, self.leases, extra, keywords)
        self._replies: dict[str, pb.TensorReply] = {}
        self.timeout, self.keeps = template.timeout, template.keep
        self.upload_specs = template.uploads.values()
        self.arrays: list[Array] = [operands[name] for name in template.uploads]
        if template.bias_room is not None and "bias" in template.uploads:
            _check_headroom(operands["bias"], template.bias_room)
        self.overwrites_operand = False
        out = keywords.get("out")
        outs = {} if out is None else self._checked_outs(kind, out)
        self.downloads = (
            [] if template.keep else [Download(spec, outs.get(op)) for op, spec in template.results.items()]
        )

    def as_it_stands(self, stand_ins: dict[str, Array]) -> "Call":
        """The same call, with these arrays for resident tensors, and the present id of each that was restored."""
        if not stand_ins and all(self.leases[name] is tensor._lease for name, tensor in self.resident.items()):
            return self
        kind, operands, extra, keywords = self._arguments
        return Call(kind, operands | stand_ins, extra, keywords)

    def head(self, timeout: float | None, home_device: int | None) -> bytes:
        """A serialised Request. Protobuf merges what is appended to one."""
        return self._template.head + _tail(timeout, not self.overwrites_operand, home_device if self.keeps else None)

    def chunks(self) -> Iterator[memoryview]:
        return (chunk for array in self.arrays for chunk in chunks_of(array))

    def landings(self) -> list[memoryview]:
        """The buffers that chunks must fill."""
        buffers = []
        for download in self.downloads:
            # An operand stays whole until the call has succeeded, so that the call can be repeated.
            download.landing = landing_for(None if self.overwrites_operand else download.out, download.spec)
            buffers.append(bytes_of(download.landing))
        return buffers

    def receive(self, head: bytes) -> None:
        template = self._template
        if head == template.checked_reply:
            return
        reply = pb.Reply.FromString(head)
        if self._kind == "run_program":
            self._replies = dict(zip(template.results, reply.program.outputs, strict=False))
        else:
            self._replies = {op: getattr(reply.backward, op) if op in WRT else reply.tensor for op in template.results}
        for op, spec in template.results.items():
            tensor = self._replies[op].result if op in self._replies else pb.Tensor()
            if (tensor.dtype, tuple(tensor.shape)) != (DTYPES.encode(spec.dtype), spec.shape):
                raise ConvError(f"the server's result is not {spec.dtype} of shape {spec.shape}")
        if not (template.keep or self._on_stats):
            template.checked_reply = head

    def finish(self, adopt: Callable[[pb.Tensor, TensorSpec], Any]) -> dict[str, Any]:
        """Each result, by its name in the template."""
        results, values = self._template.results, dict[str, Any]()
        if self._template.keep:
            values = {op: adopt(self._replies[op].result, spec) for op, spec in results.items()}
        for op, download in zip(results, self.downloads, strict=False):
            out, landing = download.out, download.landing
            if out is not None and landing is not None and not np.may_share_memory(landing, out):
                out[...] = landing
            values[op] = landing if out is None else out
        if self._on_stats:
            reports = self._replies
            if self._kind == "run_program":
                reports = {"program": next(iter(reports.values()))}
            for op, reply in reports.items():
                self._on_stats(from_message(Stats, reply.stats, op=op))
        return values

    def _checked_outs(self, kind: str, out: Any) -> dict[str, Array]:
        results, outs = self._template.results, {kind: out}
        if kind == "backward":
            given = templates.per_gradient("out", out, [WRT[op] for op in results])
            outs = {op: given[WRT[op]] for op in results if given.get(WRT[op]) is not None}
        elif kind == "run_program":
            arrays = out if isinstance(out, list | tuple) else [out]
            if len(arrays) != len(results):
                raise InvalidArgumentError(f"out needs an array, or None, for each of {', '.join(results)}")
            outs = {name: array for name, array in zip(results, arrays, strict=True) if array is not None}
        for op, each in outs.items():
            if self._template.keep:
                raise InvalidArgumentError("out and keep are both given; a kept result stays on the server")
            check_out("out", each, results[op])
            self.overwrites_operand |= any(np.may_share_memory(each, array) for array in self.arrays)
        return outs


def _template_for(
    kind: str, operands: dict[str, Any], leases: dict[str, Lease], extra: Any, keywords: Keywords
) -> Template:
    """Calls repeat, and to validate one takes longer than a small convolution does."""
    key: Any = [kind, _frozen(extra)]
    for name, given in operands.items():
        key.append(leases[name].id if name in leases else (given.dtype, given.shape))
    for name, value in keywords.items():
        key.append((name, value is None) if name in ("out", "on_stats") else (name, _frozen(value)))
    key = tuple(key)
    template = _templates.get(key)
    if template is None:
        for name, given in operands.items() if isinstance(extra, Callee) else ():
            if given.dtype.name != extra.graph.dtype:
                raise InvalidArgumentError(f"{name} is {given.dtype}, but the program takes {extra.graph.dtype}")
        specs = {
            name: TensorSpec(parse_dtype(f"the dtype of {name}", given.dtype), given.shape)
            for name, given in operands.items()
        }
        ids = {name: lease.id for name, lease in leases.items()}
        template = templates.write(kind, specs, ids, extra, keywords)
        if not _holds_unusual(key):
            if len(_templates) >= _MOST_TEMPLATES:
                _templates.clear()
            _templates[key] = template
    return template


def _frozen(value: Any) -> Any:
    """Equal only for values that mean the same. One of an unusual type is not looked into."""
    kind = type(value)
    if kind in _PLAIN:
        return kind, value
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else _UNUSUAL


def _holds_unusual(key: Any) -> bool:
    return key is _UNUSUAL or (type(key) is tuple and any(map(_holds_unusual, key)))


@lru_cache(maxsize=64)
def _tail(timeout: float | None, early_chunks: bool, device: int | None) -> bytes:
    return pb.Request(timeout_seconds=timeout, early_chunks=early_chunks, preferred_device=device).SerializeToString()


def _check_headroom(bias: Array, room: int) -> None:
    if (largest := max(int(bias.max()), -int(bias.min()))) > room:
        raise InvalidArgumentError(
            f"bias reaches {largest}, which can overflow int32; with this filter, stay within {room}"
        )
