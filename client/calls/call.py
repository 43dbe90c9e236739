"""One call that carries tensors: what a transport must send, and how its reply becomes results."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, cast

import numpy as np

from convserve.client.calls.arrays import as_array, as_dense, bytes_of, check_out, chunks_of, result_buffer
from convserve.client.calls.cache import get_prepared
from convserve.client.calls.prepare import WRT, Keywords, per_gradient
from convserve.client.calls.remote_tensor import Lease, RemoteTensor
from convserve.client.common.keywords import parse_timeout
from convserve.client.common.results import Stats, from_message
from convserve.client.gpu.array import on_gpu
from convserve.core.dtypes import Array, TensorSpec
from convserve.core.errors import ConvError, InvalidArgumentError
from convserve.core.messages import DTYPES
from convserve.core.records import unpack_ids
from convserve.protos.v1 import convserve_pb2 as pb


class Download:
    """A result that comes back to the client. The transport fills `buffer`, which may be the caller's `out`."""

    __slots__ = ("buffer", "out", "spec")

    def __init__(self, spec: TensorSpec, out: Array | None) -> None:
        self.spec = spec
        self.out = self.buffer = out


class TensorCall:
    """A transport sends `header` and `arrays`, gives the reply's header to `receive`, and fills `downloads`."""

    _read: Callable[[str, Any], Any] = staticmethod(as_array)

    def __init__(self, op: str, operands: dict[str, Any], argument: Any, keywords: Keywords) -> None:
        """`argument` is the one that is neither a tensor nor a keyword, such as dgrad's x_shape. A bias may be None."""
        if "bias" in operands and operands["bias"] is None:
            del operands["bias"]
        self.resident: dict[str, RemoteTensor] = {}
        # Holding a lease keeps its tensor resident until the call ends.
        self.leases: dict[str, Lease] = {}
        for name, given in operands.items():
            if isinstance(given, RemoteTensor):
                self.resident[name], self.leases[name] = given, given._lease
            elif type(given) is not np.ndarray:
                operands[name] = self._read(name, given)
        self._op, self._arguments = op, (operands, argument, keywords)
        self._on_stats = keywords.get("on_stats")
        if not (self._on_stats is None or callable(self._on_stats)):
            raise InvalidArgumentError(f"on_stats is {self._on_stats!r}; give a function that takes a Stats")
        self.prepared = prepared = get_prepared(op, operands, argument, keywords)
        self.ids = [self.leases[name].id for name in prepared.resident]
        self.timeout = parse_timeout(keywords["timeout"]) if "timeout" in keywords else None
        self.keep, self.wants_stats = prepared.keep, self._on_stats is not None
        # The connection sets these. The device is where a kept result should go.
        self.transport, self.home_device = "", cast(int | None, None)
        self._replies: dict[str, pb.TensorReply] = {}
        # The results that stayed on the server.
        self.kept: list[pb.Tensor] = []
        self.arrays: list[Array] = [operands[name] for name in prepared.uploads]
        if prepared.max_bias is not None and "bias" in prepared.uploads:
            _check_bias(as_array("bias", operands["bias"]), prepared.max_bias)
        self.overwrites_operand = False
        out = keywords.get("out")
        outs = {} if out is None else self._check_outs(out)
        self.downloads = [] if self.keep else [Download(spec, outs.get(key)) for key, spec in prepared.results.items()]

    def with_operands(self, replacements: dict[str, Array]) -> "TensorCall":
        """This call with arrays in place of some resident tensors, and with the new id of any restored tensor."""
        if not replacements and list(self.leases.values()) == [tensor._lease for tensor in self.resident.values()]:
            return self
        operands, argument, keywords = self._arguments
        return type(self)(self._op, operands | replacements, argument, keywords)

    def header(self, timeout: float | None) -> bytes:
        """A serialised Request. Protobuf merges concatenated messages, so fields can be appended to the cached ones."""
        device = self.home_device if self.keep else None
        return self.prepared.header(self.ids) + _attempt_fields(timeout, not self.overwrites_operand, device)

    def chunks(self) -> Iterator[memoryview]:
        return (chunk for array in self.arrays for chunk in chunks_of(array))

    def result_buffers(self) -> list[memoryview]:
        """Allocates the buffers that the reply's chunks must fill."""
        return [bytes_of(self._buffer_for(download)) for download in self.downloads]

    def in_memory(self) -> list[Any]:
        """For a transport that takes addresses: a dense array for each operand that is sent, then for each result."""
        return [*map(as_dense, self.arrays), *map(self._buffer_for, self.downloads)]

    def receive(self, header: bytes) -> None:
        """Takes a serialised Reply, and checks that its results have the expected dtypes and shapes."""
        prepared = self.prepared
        if header == prepared.checked_reply:
            return
        reply, results = pb.Reply.FromString(header), prepared.results
        if self._op == "run_program":
            self._replies = dict(zip(results, reply.program.outputs, strict=False))
        else:
            self._replies = {name: getattr(reply.backward, name) if name in WRT else reply.tensor for name in results}
        for name, spec in results.items():
            tensor = self._replies[name].result if name in self._replies else pb.Tensor()
            if (tensor.dtype, tuple(tensor.shape)) != (DTYPES.encode(spec.dtype), spec.shape):
                raise ConvError(f"the server's result is not {spec.dtype} of shape {spec.shape}")
        if self.keep:
            self.kept = [reply.result for reply in self._replies.values()]
        elif not self.wants_stats:
            prepared.checked_reply = header

    def receive_ids(self, body: bytes, earlier: pb.Tensor) -> None:
        """Takes a direct call's answer. `earlier` was kept by the call that got the handle."""
        lease_seconds, device = earlier.lease_seconds, earlier.device
        self.kept = [pb.Tensor(id=each, lease_seconds=lease_seconds, device=device) for each in unpack_ids(body)]

    def finish(self, wrap_kept: Callable[[pb.Tensor, TensorSpec], Any]) -> dict[str, Any]:
        """The results by name. `wrap_kept` makes the value of a result that stayed on the server."""
        results, values = self.prepared.results, dict[str, Any]()
        if self.keep:
            values = {
                name: wrap_kept(kept, spec) for (name, spec), kept in zip(results.items(), self.kept, strict=True)
            }
        for name, download in zip(results, self.downloads, strict=False):
            out, buffer = download.out, download.buffer
            if buffer is not out and out is not None and buffer is not None and not np.may_share_memory(buffer, out):
                out[...] = buffer
            values[name] = buffer if out is None else out
        if self._on_stats is not None:
            replies = self._replies
            if self._op == "run_program":
                replies = {"program": next(iter(replies.values()))}
            for name, reply in replies.items():
                self._on_stats(from_message(Stats, reply.stats, op=name, transport=self.transport))
        return values

    def _buffer_for(self, download: Download) -> Array:
        # An operand must not be overwritten until the call has succeeded, or the call could not be retried.
        download.buffer = result_buffer(None if self.overwrites_operand else download.out, download.spec)
        return download.buffer

    def _check_outs(self, out: Any) -> dict[str, Any]:
        results, outs = self.prepared.results, {self._op: out}
        if self._op == "backward":
            given = per_gradient("out", out, [WRT[name] for name in results])
            outs = {name: given[WRT[name]] for name in results if given.get(WRT[name]) is not None}
        elif self._op == "run_program":
            arrays = out if isinstance(out, list | tuple) else [out]
            if len(arrays) != len(results):
                raise InvalidArgumentError(f"out needs an array, or None, for each of {', '.join(results)}")
            outs = {name: array for name, array in zip(results, arrays, strict=True) if array is not None}
        for name, each in outs.items():
            if self.keep:
                raise InvalidArgumentError("out and keep are both given; a kept result stays on the server")
            outs[name] = each = on_gpu("out", each) or each
            check_out(each, results[name])
            if isinstance(each, np.ndarray):
                on_host = (array for array in self.arrays if isinstance(array, np.ndarray))
                self.overwrites_operand |= any(np.may_share_memory(each, array) for array in on_host)
        return outs


@lru_cache(maxsize=64)
def _attempt_fields(timeout: float | None, early_chunks: bool, device: int | None) -> bytes:
    return pb.Request(timeout_seconds=timeout, early_chunks=early_chunks, preferred_device=device).SerializeToString()


def _check_bias(bias: Array, limit: int) -> None:
    if (largest := max(int(bias.max()), -int(bias.min()))) > limit:
        raise InvalidArgumentError(
            f"bias reaches {largest}, which can overflow int32; with this filter, stay within {limit}"
        )
