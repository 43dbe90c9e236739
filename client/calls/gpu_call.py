"""A call with an operand or an `out` on a GPU. Its results are arrays of that library, on that GPU."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from convserve.client.calls import channels_last
from convserve.client.calls.arrays import as_array, as_dense
from convserve.client.calls.cache import get_prepared
from convserve.client.calls.call import Download, TensorCall
from convserve.client.calls.prepare import Keywords
from convserve.client.gpu import driver
from convserve.client.gpu.array import GpuArray, on_gpu
from convserve.client.gpu.libraries import StreamLibrary
from convserve.core.dtypes import TensorSpec
from convserve.core.errors import InvalidArgumentError
from convserve.protos.v1 import convserve_pb2 as pb


class _Result(NamedTuple):
    # The dense array that a transport fills.
    target: GpuArray
    # The caller's `out`, and the same with the target's order of axes.
    out: GpuArray | None
    view: GpuArray | None
    is_channels_last: bool


class GpuCall(TensorCall):
    """A transport takes the arrays `in_memory`, in order with `stream`; or as any call after `use_host_memory`."""

    _read = staticmethod(lambda name, given: on_gpu(name, given) or as_array(name, given))

    # Set by the embedded transport: what enqueued the call, and can again, and the workspace that it took.
    launched: tuple[Any, Any] | None = None

    def __init__(self, op: str, operands: dict[str, Any], argument: Any, keywords: Keywords) -> None:
        super().__init__(op, operands, argument, keywords)
        outs: list[Any] = [download.out for download in self.downloads]
        first, *others = [each for each in (*operands.values(), *outs) if type(each) is GpuArray]
        self.library, self.ordinal, self.stream = first.library, first.ordinal, first.stream
        self.gpu, self.is_on_gpu = driver.gpu_at(self.ordinal), True
        restated = channels_last.restate(op, operands, argument, keywords, outs)
        if restated:
            self.prepared, operands = get_prepared(op, *restated), restated.operands
        # Whether a kernel can use every array of the caller's as it is.
        self.is_in_place = True
        self._inputs = [self._input_for(operands[name]) for name in self.prepared.uploads]
        self._results: list[_Result | None] = []
        for (name, spec), download in zip(self.prepared.results.items(), self.downloads, strict=False):
            self._results.append(self._result_for(download, spec, bool(restated and restated.moves(name))))
        self._in_memory: list[Any] | None = None
        self.has_one_stream = self.library.has_streams
        for each in others:
            if each.ordinal != self.ordinal:
                raise InvalidArgumentError(f"the arrays are on GPUs {self.ordinal} and {each.ordinal}; put them on one")
            # A library orders the uses of its arrays on its own stream alone.
            if each.library is not self.library:
                self.has_one_stream = False
                self.gpu.synchronize(each.stream)

    def in_memory(self) -> list[Any]:
        if self._in_memory is None:
            inputs = [each if isinstance(each, GpuArray) else as_dense(each) for each in self._inputs]
            results = zip(self._results, self.downloads, strict=True)
            self._in_memory = inputs + [each.target if each else self._buffer_for(host) for each, host in results]
        return self._in_memory

    def use_host_memory(self) -> None:
        """Makes it a call that any transport can take."""
        if self.is_on_gpu:
            self.arrays = [each.to_host() if isinstance(each, GpuArray) else each for each in self._inputs]
            self.is_on_gpu = False

    def finish(self, wrap_kept: Callable[[pb.Tensor, TensorSpec], Any]) -> dict[str, Any]:
        for result, download in zip(self._results, self.downloads, strict=True):
            if result and download.buffer is not None:
                # The buffer is pageable, so the driver has taken its bytes when this returns.
                self.gpu.copy(result.target.address, download.buffer.ctypes.data, download.spec.nbytes, self.stream)
        if not self.has_one_stream:
            self.gpu.synchronize(self.stream)
        values = super().finish(wrap_kept)
        for name, result in zip(list(values), self._results, strict=False):
            if result:
                values[name] = _deliver(result)
        return values

    def _input_for(self, given: Any) -> Any:
        if type(given) is not GpuArray or given.is_dense:
            return given
        self.is_in_place = False
        return given.dense()

    def _result_for(self, download: Download, spec: TensorSpec, is_channels_last: bool) -> _Result | None:
        """None for an `out` in host memory, which stays with its download."""
        out: Any = download.out
        if not (out is None or type(out) is GpuArray):
            return None
        download.spec, download.out, download.buffer = spec, None, None
        view = out.permuted(channels_last.to_last(len(spec.shape))) if out and is_channels_last else out
        if view and view.is_dense and not any(type(each) is GpuArray and view.overlaps(each) for each in self._inputs):
            return _Result(view, out, view, is_channels_last)
        self.is_in_place &= out is None
        return _Result(GpuArray.empty((out or self).library, spec, self.ordinal), out, view, is_channels_last)


def new_call(op: str, operands: dict[str, Any], argument: Any, keywords: Keywords) -> TensorCall:
    is_on_gpu = False
    for name, given in operands.items():
        if array := on_gpu(name, given):
            operands[name], is_on_gpu = array, True
    if not is_on_gpu and (out := keywords.get("out")) is not None:
        is_on_gpu = any(on_gpu("out", each) for each in arrays_in(out))
    return (GpuCall if is_on_gpu else TensorCall)(op, operands, argument, keywords)


def arrays_in(given: Any) -> Iterator[Any]:
    """An argument itself, or the arrays in it if it has one for each gradient, input or output."""
    return iter(given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given])


def _deliver(result: _Result) -> Any:
    target, out, view, is_channels_last = result
    if out and view:
        library = cast(StreamLibrary, out.library)
        if view is not target:
            library.assign(view.source, target.source)
        library.note_written(out.source)
        return out.source
    if is_channels_last:
        return target.library.permute(target.source, channels_last.to_first(len(target.shape)))
    return target.source
