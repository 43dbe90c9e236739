"""A program on a server."""

import itertools
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

from convserve.client.calls.arrays import chunk_frames
from convserve.client.calls.call import TensorCall
from convserve.client.calls.prepare import ProgramRef
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import off_main_thread
from convserve.client.common.keywords import LoadKeywords, ProgramKeywords, check_keywords, parse_timeout
from convserve.client.common.results import ProgramInfo, from_message
from convserve.client.programs.graph import Graph
from convserve.client.programs.size_checks import encode_with_size_checks
from convserve.client.routing.server_pool import Fleet, Server
from convserve.core.errors import ConvError, InvalidArgumentError, ProgramNotFoundError
from convserve.core.graph import check_program_name
from convserve.core.graph_messages import decode_graph
from convserve.core.messages import DTYPES, PROGRAM_SERVICE, decode_policy, encode_policy
from convserve.core.options import parse_policy
from convserve.protos.v1 import convserve_pb2 as pb

if TYPE_CHECKING:
    from convserve.client.api import Client

_MOST_REFRESHES = 3


class _Version(NamedTuple):
    info: ProgramInfo
    callee: ProgramRef


class Program:
    """Made by `Client.load_program`, `load_onnx` or `program`. It follows new versions, unless it was asked for one."""

    def __init__(self, client: "Client", message: pb.Program, is_pinned: bool = False) -> None:
        self._client = client
        self._is_pinned = is_pinned
        self._version = _version_of(message)

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def info(self) -> ProgramInfo:
        """Of the version that it last met."""
        return self._version.info

    def __call__(self, *inputs: Any, **keywords: Unpack[ProgramKeywords]) -> Any:
        """Takes the inputs in order, or one mapping of them by name. Returns the output, or a tuple of several."""
        if named := keywords.keys() & (self.info.inputs.keys() - ProgramKeywords.__optional_keys__):
            raise InvalidArgumentError(f"{min(named)} is an input; give the inputs in order, or as one mapping")
        check_keywords(self.name, keywords, ProgramKeywords)
        for _ in range(_MOST_REFRESHES * (not self._is_pinned)):
            version = self._version
            try:
                return self._call(version, inputs, keywords)
            except ProgramNotFoundError:
                self._follow(keywords.get("timeout"))
            except InvalidArgumentError:
                # The inputs may suit a later version.
                with suppress(ConvError):
                    self._follow(keywords.get("timeout"))
                if self.info.digest == version.info.digest:
                    raise
        return self._call(self._version, inputs, keywords)

    def __repr__(self) -> str:
        return f"Program({self.name!r}, version={self.info.version})"

    def _follow(self, timeout: float | None) -> None:
        if not self._is_pinned:
            self._version = _version_of(find(self._client._fleet, self.name, timeout))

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
        first, *others = self._client._run(TensorCall("run_program", operands, version.callee, keywords)).values()
        return (first, *others) if others else first


def load(fleet: Fleet, graph: Graph, name: str, keywords: LoadKeywords) -> pb.Program:
    """Onto every server."""
    if not isinstance(graph, Graph):
        raise InvalidArgumentError(f"graph is {type(graph).__name__}; give a Graph, or use load_onnx for a file")
    finished, weights = graph._finished()
    policy = encode_policy(parse_policy(keywords))
    request = pb.PutProgramRequest(
        name=check_program_name(name), graph=encode_with_size_checks(finished), policy=policy
    )
    first = pb.ProgramFrame(number=1, request=request).SerializeToString()

    def send(server: Server, deadline: Deadline) -> pb.Program:
        frames = itertools.chain([first], chunk_frames(weights))
        reply = off_main_thread(
            partial(server.connection.channel.stream_unary, f"/{PROGRAM_SERVICE}/PutProgram", frames, deadline)
        )
        return pb.Program.FromString(reply)

    return fleet.on_each(send, parse_timeout(keywords.get("timeout")))[0]


def describe_replacement(before: list[ProgramInfo], loaded: ProgramInfo) -> str | None:
    """What a load has replaced, given the programs from before it. None if the name was new, or nothing differs."""
    for earlier in before:
        if earlier.name == loaded.name and earlier.digest != loaded.digest:
            return (
                f"this replaced version {earlier.version} of program {earlier.name!r}, which had other content; "
                "to keep two models, give each a name of its own"
            )
    return None


def name_of_file(model: Any) -> str:
    with suppress(InvalidArgumentError, TypeError):
        return check_program_name(Path(model).stem)
    raise InvalidArgumentError("the model has no file name that a program can have; give it a name (--name)")


def find(fleet: Fleet, name: str, timeout: float | None) -> pb.Program:
    request = pb.GetProgramRequest(name=check_program_name(name))
    found: pb.Program = fleet.ask(f"/{PROGRAM_SERVICE}/GetProgram", request, pb.Program, parse_timeout(timeout))
    return found


def list_all(fleet: Fleet, timeout: float | None) -> list[ProgramInfo]:
    path = f"/{PROGRAM_SERVICE}/ListPrograms"
    reply = fleet.ask(path, pb.ListProgramsRequest(), pb.ListProgramsReply, parse_timeout(timeout))
    return list(map(_info_of, reply.programs))


def remove(fleet: Fleet, name: str, timeout: float | None) -> bool:
    path, request = f"/{PROGRAM_SERVICE}/RemoveProgram", pb.RemoveProgramRequest(name=check_program_name(name))
    replies = fleet.on_each(
        lambda server, deadline: server.connection.channel.unary(path, request, pb.RemoveProgramReply, deadline),
        parse_timeout(timeout),
    )
    return any(reply.removed for reply in replies)


def _version_of(message: pb.Program) -> _Version:
    try:
        return _Version(_info_of(message), ProgramRef(message.name, message.digest, decode_graph(message.graph)))
    except InvalidArgumentError as error:
        raise ConvError(f"program {message.name!r} needs a later version of this SDK: {error}") from None


def _info_of(message: pb.Program) -> ProgramInfo:
    policy = decode_policy(message.policy)
    return from_message(
        ProgramInfo,
        message,
        dtype=str(DTYPES.require("dtype", message.dtype)),
        inputs={each.name: tuple(each.shape) for each in message.inputs},
        outputs={each.name: tuple(each.shape) for each in message.outputs},
        precision=str(policy.precision),
        deterministic=policy.deterministic,
        tuning=str(policy.tuning),
        workspace_limit=policy.workspace_limit,
    )
