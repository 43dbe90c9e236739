"""Uploads a job in segments. Each is kept until the server has it, so a broken connection resends only that one."""

import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any

from convserve.client.common.cancellation import cancellable_sleep
from convserve.client.common.helper_threads import BackgroundTask
from convserve.client.common.keywords import parse_timeout
from convserve.client.jobs.items import (
    PROGRAM,
    PackedItem,
    pack,
    pack_items,
    shared_arguments,
    with_checksums,
)
from convserve.client.jobs.job import Job, find_job, status_of
from convserve.client.jobs.segments import SegmentSender
from convserve.client.programs.program import Program
from convserve.client.routing.server_pool import Server, ServerPool
from convserve.core.errors import InvalidArgumentError, JobNotFoundError
from convserve.core.messages import DIRECTIONS, encode_policy, encode_settings
from convserve.core.options import parse_bool, parse_choice, parse_policy, parse_settings
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb

_SEGMENT_ITEMS, _SEGMENT_BYTES = 256, 16 * 2**20
_MAX_KEY_BYTES = 256
_COMMON_KEYWORDS = ("key", "label", "timeout", "on_progress")


class GeneratedKey(str):
    """A random job key, which no server can know yet, so there is no earlier upload to look for."""

    @classmethod
    def make(cls) -> "GeneratedKey":
        return cls(secrets.token_hex(12))


def submit(
    pool: ServerPool,
    op: str | Program,
    given: Any,
    positional: Sequence[Any],
    keywords: Mapping[str, Any],
    note: str = "",
) -> Job:
    if not isinstance(op, Program) and str(op).lower() not in list(Direction):
        raise InvalidArgumentError(f"op is {op!r}; use one of {', '.join(Direction)}, or a Program from program(NAME)")
    kind = PROGRAM if isinstance(op, Program) else op.lower()
    key, label = keywords.get("key"), keywords.get("label") or ""
    for name, text in (("key", "-" if key is None else key), ("label", label or "-")):
        if not (isinstance(text, str) and text.isprintable() and 0 < len(text.encode()) <= _MAX_KEY_BYTES):
            raise InvalidArgumentError(f"{name} is {text!r}; give a line of text, of 1 to {_MAX_KEY_BYTES} bytes")
    shared = with_checksums(pack(label, shared_arguments(kind, positional, keywords)))
    shared.header.note = note
    spec = _spec(op, shared.header, keywords)
    items, timeout = pack_items(kind, given), parse_timeout(keywords.get("timeout"))
    server, uploaded = None, 0
    if key is None:
        key = GeneratedKey.make()
    if not isinstance(key, GeneratedKey):
        with suppress(JobNotFoundError):
            server, job = find_job(pool, pb.GetJobRequest(key=key), timeout)
            uploaded = job.items
    # The server is chosen before anything is sent, since every segment and every retry must reach the same one.
    server = server or pool.with_retries(pool.pick, Server.ping, timeout)
    first, on_progress = 0, keywords.get("on_progress") or (lambda status: None)
    sending: BackgroundTask[pb.Job] | None = None
    with closing(SegmentSender(pool, server, timeout)) as sender:
        for segment, last in _segments(items):
            skipped = min(max(uploaded - first, 0), len(segment))
            request = pb.SubmitRequest(key=key, spec=spec, first_item=first, known_items=skipped, last=last)
            payload = [shared] * (first == 0 and skipped == 0) + segment[skipped:]
            # This raises if the asyncio client has cancelled the call.
            cancellable_sleep(0)
            # One segment is sent while the next is checksummed, and a third is packed.
            preparing = BackgroundTask(partial(sender.prepare, request, segment, payload))
            if sending:
                on_progress(status_of(sending.result()))
            sending = BackgroundTask(partial(sender.send, preparing))
            first += len(segment)
        if sending is None:
            raise InvalidArgumentError("there are no items; a job needs at least one")
        on_progress(status_of(job := sending.result()))
    return Job(pool, server, job.id)


def _spec(op: str | Program, shared: pb.JobItem, keywords: Mapping[str, Any]) -> pb.JobSpec:
    if isinstance(op, Program):
        if misplaced := [name for name, value in keywords.items() if name not in _COMMON_KEYWORDS and value]:
            raise InvalidArgumentError(f"{misplaced[0]} has no meaning for a program's job")
        op._refresh(keywords.get("timeout"))
        return pb.JobSpec(program=op.name, program_digest=op.info.digest, shared=shared)
    return pb.JobSpec(
        direction=DIRECTIONS.encode(parse_choice("op", op, Direction)),
        convolution=encode_settings(parse_settings(keywords)),
        policy=encode_policy(parse_policy(keywords)),
        shared=shared,
        sum=parse_bool("sum", keywords.get("sum") or False),
    )


def _segments(items: Iterator[PackedItem]) -> Iterator[tuple[list[PackedItem], bool]]:
    """Yields each segment, and whether it is the last."""
    segment, nbytes = list[PackedItem](), 0
    for item in items:
        if len(segment) == _SEGMENT_ITEMS or nbytes >= _SEGMENT_BYTES:
            yield segment, False
            segment, nbytes = [], 0
        segment.append(item)
        nbytes += item.nbytes
    if segment:
        yield segment, True
