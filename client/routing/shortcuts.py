"""Repeats an embedded call on GPU arrays in a few microseconds of Python, which is as long as a small layer takes."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, cast

from convserve.client.calls.gpu_call import GpuCall, new_call
from convserve.client.calls.prepare import Keywords
from convserve.client.common.config import ClientConfig
from convserve.client.gpu.libraries import StreamLibrary, library_of
from convserve.client.routing.router import TensorRouter
from convserve.core.records import SPAN_ALIGNMENT

_MAX_SHORTCUTS = 2048

# For each type of array that has had a shortcut, `StreamLibrary.signature`.
_signatures: dict[type, Callable[[Any], Hashable]] = {}


class _Shortcut:
    """For the calls whose arrays and keywords differ from this one's only in their addresses."""

    def __init__(self, call: GpuCall, results: Mapping[str, Any], argument: Any, keywords: Keywords) -> None:
        assert call.launched
        has_out, given = keywords.get("out") is not None, {"": argument, **keywords}
        self._sequences = [(name, each, _types_in(each)) for name, each in given.items() if _is_sequence(each)]
        library, (self._launch, workspace) = cast(StreamLibrary, call.library), call.launched
        self._address, self._stream, self._ordinal = library.address, library.stream, call.ordinal
        self._note_written = library.note_written
        self._operands = list(call.prepared.uploads)
        self._sizes = [spec.nbytes for spec in (*call.prepared.uploads.values(), *call.prepared.downloads)]
        self._results = [(name, None if has_out else library.allocator(each)) for name, each in results.items()]
        self._workspace = library.allocator(workspace) if self._launch.workspace_bytes else None

    def run(self, operands: Mapping[str, Any], argument: Any, keywords: Keywords, out: Any) -> dict[str, Any] | None:
        """None if this call must take the long way after all."""
        # The key leaves out the types inside sequences, since a loop mostly passes the very same tuples.
        for name, known, types in self._sequences:
            given = keywords[name] if name else argument
            if given is not known and _types_in(given) != types:
                return None
        address, addresses, results = self._address, [], {}
        for name in self._operands:
            addresses.append(address(operands[name]))
        for name, allocate in self._results:
            results[name] = result = allocate() if allocate else out
            addresses.append(address(result))
        for each in addresses:
            if each % SPAN_ALIGNMENT or not each:
                return None
        if out is not None:
            if self._overwrites_operand(addresses):
                return None
            self._note_written(out)
        if self._workspace:
            # It goes back to the library's pool on return, where only later work on this stream can get it.
            workspace = self._workspace()
            return results if self._launch((*addresses, address(workspace)), self._stream(self._ordinal)) else None
        return results if self._launch((*addresses, 0), self._stream(self._ordinal)) else None

    def _overwrites_operand(self, addresses: list[int]) -> bool:
        *operands, (out, out_bytes) = zip(addresses, self._sizes, strict=True)
        return any(out < start + nbytes and start < out + out_bytes for start, nbytes in operands)


class EmbeddedRouter(TensorRouter):
    def __init__(self, config: ClientConfig) -> None:
        super().__init__(config)
        self._shortcuts: dict[Hashable, _Shortcut] = {}

    def call(self, op: str, operands: dict[str, Any], argument: Any, keywords: Keywords) -> dict[str, Any]:
        key = _key_of(op, operands, argument, keywords)
        try:
            shortcut = self._shortcuts.get(key)
        except TypeError:
            shortcut = self._shortcuts.get(key := _hashable(key))
        out = keywords.get("out")
        if shortcut and (results := shortcut.run(operands, argument, keywords, out)):
            return results
        call = new_call(op, dict(operands), argument, keywords)
        results = self.run(call)
        if isinstance(call, GpuCall) and _can_repeat(call) and (op != "backward" or out is None):
            for each in (*operands.values(), out):
                if isinstance(library := library_of(each), StreamLibrary):
                    _signatures[type(each)] = library.signature
            if len(self._shortcuts) >= _MAX_SHORTCUTS:
                self._shortcuts.clear()
            if key := _hashable(_key_of(op, operands, argument, keywords)):
                self._shortcuts[key] = _Shortcut(call, results, argument, keywords)
        return results


def _can_repeat(call: GpuCall) -> bool:
    # The range of an integer bias is checked on every call.
    return bool(call.launched) and call.is_in_place and call.prepared.max_bias is None


def _key_of(op: str, operands: Mapping[str, Any], argument: Any, keywords: Keywords) -> Any:
    """It includes the keywords' types, because 1, 1.0 and True are equal but are not validated alike."""
    parts = [op, argument]
    try:
        for each in operands.values():
            parts.append(each if each is None else _signatures[type(each)](each))
        if (out := keywords.get("out")) is not None:
            keywords = {**keywords, "out": _signatures[type(out)](out)}
    except (KeyError, RuntimeError):
        return None
    return (*parts, *keywords, *keywords.values(), *map(type, keywords.values()))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list)


def _types_in(value: Any) -> Any:
    return tuple(map(_types_in, value)) if _is_sequence(value) else type(value)


def _hashable(key: Any) -> Hashable:
    """With tuples in place of lists, or None if that is not enough."""

    def frozen(part: Any) -> Any:
        return tuple(map(frozen, part)) if type(part) in (list, tuple) else part

    try:
        hash(key := frozen(key))
    except TypeError:
        return None
    return cast(Hashable, key)
