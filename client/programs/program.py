"""The handle of a program, through which it is called."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Unpack

from convserve.client.calls.prepare import ProgramRef
from convserve.client.common.keywords import ProgramKeywords, check_keywords
from convserve.client.common.results import ProgramInfo
from convserve.client.programs import store
from convserve.client.routing.router import TensorRouter
from convserve.core.errors import ConvError, InvalidArgumentError, ProgramNotFoundError
from convserve.core.graph_messages import decode_graph
from convserve.protos.v1 import convserve_pb2 as pb

_MAX_REFRESHES = 3


class _Version(NamedTuple):
    info: ProgramInfo
    ref: ProgramRef


class Program:
    """Made by `Client.load_program`, `load_onnx` or `program`. It follows new versions, unless pinned to one."""

    def __init__(self, router: TensorRouter, message: pb.Program, is_pinned: bool = False) -> None:
        self._router = router
        self._is_pinned = is_pinned
        self._version = _version_of(message)

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def info(self) -> ProgramInfo:
        """Describes the latest version that this handle has seen."""
        return self._version.info

    def __call__(self, *inputs: Any, **keywords: Unpack[ProgramKeywords]) -> Any:
        """Takes the inputs in order, or one mapping of them by name. Returns the output, or a tuple of several."""
        if named := keywords.keys() & (self.info.inputs.keys() - ProgramKeywords.__optional_keys__):
            raise InvalidArgumentError(f"{min(named)} is an input; give the inputs in order, or as one mapping")
        check_keywords(self.name, keywords, ProgramKeywords)
        for _ in range(0 if self._is_pinned else _MAX_REFRESHES):
            version = self._version
            try:
                return self._call(version, inputs, keywords)
            except ProgramNotFoundError:
                self._refresh(keywords.get("timeout"))
            except InvalidArgumentError:
                # The inputs may suit a later version.
                with suppress(ConvError):
                    self._refresh(keywords.get("timeout"))
                if self.info.digest == version.info.digest:
                    raise
        return self._call(self._version, inputs, keywords)

    def __repr__(self) -> str:
        return f"Program({self.name!r}, version={self.info.version})"

    def _refresh(self, timeout: float | None) -> None:
        if not self._is_pinned:
            self._version = _version_of(store.find(self._router.pool, self.name, timeout))

    def _call(self, version: _Version, inputs: tuple[Any, ...], keywords: ProgramKeywords) -> Any:
        names = list(version.info.inputs)
        if len(inputs) == 1 and isinstance(named := inputs[0], Mapping):
            if named.keys() != set(names):
                raise InvalidArgumentError(
                    f"{self.name} takes {', '.join(names)}, but the mapping has {', '.join(map(str, named))}"
                )
            inputs = tuple(named[name] for name in names)
        if len(inputs) != len(names):
            raise InvalidArgumentError(f"{self.name} takes {', '.join(names)}, but was given {len(inputs)} inputs")
        operands = {f"input {name!r}": given for name, given in zip(names, inputs, strict=True)}
        first, *others = self._router.call("run_program", operands, version.ref, keywords).values()
        return (first, *others) if others else first


def _version_of(message: pb.Program) -> _Version:
    try:
        return _Version(store.info_of(message), ProgramRef(message.name, message.digest, decode_graph(message.graph)))
    except InvalidArgumentError as error:
        raise ConvError(f"program {message.name!r} needs a later version of this SDK: {error}") from None
