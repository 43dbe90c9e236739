"""Loads, finds, lists and removes the programs that the servers store."""

import itertools
import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from convserve.client.calls.arrays import chunk_frames
from convserve.client.common.deadline import Deadline
from convserve.client.common.helper_threads import off_main_thread
from convserve.client.common.keywords import LoadKeywords, parse_timeout
from convserve.client.common.results import ProgramInfo, from_message
from convserve.client.programs.graph import Graph
from convserve.client.programs.size_checks import encode_with_size_checks
from convserve.client.programs.warm import parse_warm
from convserve.client.routing.server_pool import Server, ServerPool
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import check_program_name
from convserve.core.messages import DTYPES, PROGRAM_SERVICE, decode_policy, encode_policy
from convserve.core.options import Tuning, parse_max_batch, parse_policy
from convserve.protos.v1 import convserve_pb2 as pb


def load(pool: ServerPool, graph: Graph, name: str, keywords: LoadKeywords) -> pb.Program:
    """Uploads the graph to every server."""
    if not isinstance(graph, Graph):
        raise InvalidArgumentError(f"graph is {type(graph).__name__}; give a Graph, or use load_onnx for a file")
    finished, weights = graph._finished()
    policy = parse_policy(keywords)
    if keywords.get("tuning") is None:
        policy = replace(policy, tuning=Tuning.BACKGROUND)
    request = pb.PutProgramRequest(
        name=check_program_name(name),
        graph=encode_with_size_checks(finished),
        policy=encode_policy(policy),
        max_batch=parse_max_batch(keywords.get("max_batch")),
        warm=[{"inputs": [{"shape": each} for each in call]} for call in parse_warm(finished, keywords.get("warm"))],
    )
    first_frame = pb.ProgramFrame(number=1, request=request).SerializeToString()

    def send(server: Server, deadline: Deadline) -> pb.Program:
        frames = itertools.chain([first_frame], chunk_frames(weights))
        try:
            reply = off_main_thread(
                partial(server.channel.stream_unary, f"/{PROGRAM_SERVICE}/PutProgram", frames, deadline)
            )
        except InvalidArgumentError as error:
            # This SDK has accepted the same request by the same rules.
            raise InvalidArgumentError(
                f"the program needs a later version of the server, which says: {error}"
            ) from None
        program = pb.Program.FromString(reply)
        if not program.max_batch and (request.warm or (keywords.get("max_batch") or 1) > 1):
            logging.getLogger("convserve").warning("%s: the server is too old for max_batch and warm", name)
        return program

    return pool.on_each(send, parse_timeout(keywords.get("timeout")))[0]


def describe_replacement(before: list[ProgramInfo], loaded: ProgramInfo) -> str | None:
    """A notice of what a load replaced, given the programs before it. None if the name is new, or nothing differs."""
    for earlier in before:
        if earlier.name == loaded.name and earlier.digest != loaded.digest:
            return (
                f"this replaced version {earlier.version} of program {earlier.name!r}, which had other content; "
                "to keep two models, give each a name of its own"
            )
    return None


def name_of_file(model: Any) -> str:
    with suppress(InvalidArgumentError, TypeError, AttributeError):
        return check_program_name(Path(model.name if hasattr(model, "read") else model).stem)
    raise InvalidArgumentError("the model has no file name that a program can have; give it a name (--name)")


def find(pool: ServerPool, name: str, timeout: float | None) -> pb.Program:
    request = pb.GetProgramRequest(name=check_program_name(name))
    found: pb.Program = pool.unary(f"/{PROGRAM_SERVICE}/GetProgram", request, pb.Program, parse_timeout(timeout))
    return found


def list_all(pool: ServerPool, timeout: float | None) -> list[ProgramInfo]:
    path = f"/{PROGRAM_SERVICE}/ListPrograms"
    reply = pool.unary(path, pb.ListProgramsRequest(), pb.ListProgramsReply, parse_timeout(timeout))
    return list(map(info_of, reply.programs))


def remove(pool: ServerPool, name: str, timeout: float | None) -> bool:
    path, request = f"/{PROGRAM_SERVICE}/RemoveProgram", pb.RemoveProgramRequest(name=check_program_name(name))
    replies = pool.on_each(
        lambda server, deadline: server.channel.unary(path, request, pb.RemoveProgramReply, deadline),
        parse_timeout(timeout),
    )
    return any(reply.removed for reply in replies)


def info_of(message: pb.Program) -> ProgramInfo:
    policy = decode_policy(message.policy)
    input_dtypes, output_dtypes = (
        {each.name: str(DTYPES.require("dtype", each.dtype or message.dtype)) for each in tensors}
        for tensors in (message.inputs, message.outputs)
    )
    return from_message(
        ProgramInfo,
        message,
        dtype=str(DTYPES.require("dtype", message.dtype)),
        inputs={each.name: tuple(each.shape) for each in message.inputs},
        outputs={each.name: tuple(each.shape) for each in message.outputs},
        input_dtypes=input_dtypes,
        output_dtypes=output_dtypes,
        precision=str(policy.precision),
        deterministic=policy.deterministic,
        tuning=str(policy.tuning),
        workspace_limit=policy.workspace_limit,
        max_batch=message.max_batch or 1,
    )
