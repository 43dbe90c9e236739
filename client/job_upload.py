"""Sends a job in segments. Each is kept until the server has it, so a broken connection costs only that one."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from convserve.client.calls.arrays import chunk_frames
from convserve.client.common.cancellation import cancellable_sleep
from convserve.client.common.helper_threads import BackgroundTask
from convserve.client.common.keywords import parse_timeout
from convserve.client.jobs.items import PROGRAM, Packed, pack, pack_items, shared_arguments
from convserve.client.programs.program import Program
from convserve.client.routing.server_pool import Fleet, Server
from convserve.core.errors import InvalidArgumentError, JobNotFoundError
from convserve.core.messages import DIRECTIONS, JOB_SERVICE, encode_policy, encode_settings
from convserve.core.options import parse_bool, parse_choice, parse_policy, parse_settings
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb

_SEGMENT_ITEMS, _SEGMENT_BYTES = 256, 16 * 2**20
_LONGEST_KEY = 256
_FOR_ANY_JOB = ("key", "label", "timeout", "on_progress")


class FreshKey(str):
    """One that no server can know yet."""

    @classmethod
    def make(cls) -> "FreshKey":
        return cls(secrets.token_hex(12))


def find(fleet: Fleet, request: pb.GetJobRequest, timeout: float | None) -> tuple[Server, pb.Job]:
    """Raises JobNotFoundError only if every server says so."""
    failures: list[Exception] = []
    for server in fleet.usable_first():
        try:
            return server, fleet.ask_one(server, f"/{JOB_SERVICE}/GetJob", request, pb.Job, timeout)
        except (ConnectionError, JobNotFoundError) as error:
            failures.append(error)
    raise min(failures, key=lambda error: isinstance(error, JobNotFoundError))


def submit(
    fleet: Fleet,
    op: str | Program,
    given: Any,
    positional: Sequence[Any],
    keywords: Mapping[str, Any],
    on_progress: Callable[[pb.Job], object],
) -> tuple[Server, pb.Job]:
    if not isinstance(op, Program) and str(op).lower() not in list(Direction):
        raise InvalidArgumentError(f"op is {op!r}; use one of {', '.join(Direction)}, or a Program from program(NAME)")
    kind = PROGRAM if isinstance(op, Program) else op.lower()
    key, label = keywords.get("key"), keywords.get("label") or ""
    for name, text in (("key", "-" if key is None else key), ("label", label or "-")):
        if not (isinstance(text, str) and text.isprintable() and 0 < len(text.encode()) <= _LONGEST_KEY):
            raise InvalidArgumentError(f"{name} is {text!r}; give a line of text, of 1 to {_LONGEST_KEY} bytes")
    shared = pack(label, shared_arguments(kind, positional, keywords))
    spec = _spec(op, shared.header, keywords)
    items, timeout = pack_items(kind, given), parse_timeout(keywords.get("timeout"))
    server, known = None, 0
    if key is None:
        key = FreshKey.make()
    if not isinstance(key, FreshKey):
        with suppress(JobNotFoundError):
            server, job = find(fleet, pb.GetJobRequest(key=key), timeout)
            known = job.items
    # Chosen before anything is sent, since a repeat must reach the same server.
    server = server or fleet.persist(fleet.pick, lambda chosen, deadline: chosen.answers(deadline), timeout)
    first = 0
    sending: BackgroundTask[pb.Job] | None = None
    for segment, last in _segments(items):
        request = pb.SubmitRequest(key=key, spec=spec, first_item=first, last=last)
        request.items.extend(item.header for item in segment)
        request.known_items = skipped = min(max(known - first, 0), len(segment))
        payload = [shared] * (not first and not skipped) + segment[skipped:]
        # For the asyncio client.
        cancellable_sleep(0)
        if sending:
            on_progress(sending.result())
        # The next segment is read meanwhile.
        sending, first = BackgroundTask(partial(_send, fleet, server, request, payload, timeout)), first + len(segment)
    if sending is None:
        raise InvalidArgumentError("there are no items; a job needs at least one")
    on_progress(job := sending.result())
    return server, job


def _spec(op: str | Program, shared: pb.JobItem, keywords: Mapping[str, Any]) -> pb.JobSpec:
    if isinstance(op, Program):
        if misplaced := [name for name, value in keywords.items() if name not in _FOR_ANY_JOB and value]:
            raise InvalidArgumentError(f"{misplaced[0]} has no meaning for a program's job")
        op._follow(keywords.get("timeout"))
        return pb.JobSpec(program=op.name, program_digest=op.info.digest, shared=shared)
    return pb.JobSpec(
        direction=DIRECTIONS.encode(parse_choice("op", op, Direction)),
        convolution=encode_settings(parse_settings(keywords)),
        policy=encode_policy(parse_policy(keywords)),
        shared=shared,
        sum=parse_bool("sum", keywords.get("sum") or False),
    )


def _segments(items: Iterator[Packed]) -> Iterator[tuple[list[Packed], bool]]:
    """Each, and whether it is the last."""
    segment, nbytes = list[Packed](), 0
    for item in items:
        if len(segment) == _SEGMENT_ITEMS or nbytes >= _SEGMENT_BYTES:
            yield segment, False
            segment, nbytes = [], 0
        segment.append(item)
        nbytes += sum(array.nbytes for array in item.arrays)
    if segment:
        yield segment, True


def _send(
    fleet: Fleet, server: Server, request: pb.SubmitRequest, payload: list[Packed], timeout: float | None
) -> pb.Job:
    path = f"/{JOB_SERVICE}/SubmitJob"
    reply = fleet.persist(
        lambda failed: server,
        lambda _, deadline: server.connection.channel.stream_unary(path, _frames(request, payload), deadline),
        timeout,
    )
    return pb.Job.FromString(reply)


def _frames(request: pb.SubmitRequest, payload: list[Packed]) -> Iterator[bytes]:
    yield pb.SubmitFrame(number=1, request=request).SerializeToString()
    yield from chunk_frames(array for item in payload for array in item.arrays)
