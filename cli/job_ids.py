"""Finds the job that a command names, and describes it for scripts."""

import dataclasses
import json
from typing import Annotated, Any

import typer

from convserve.cli.common import CommandError
from convserve.client import Client, Job, JobNotFoundError, JobStatus

JobId = Annotated[str, typer.Argument(metavar="ID", help="From `submit` or `list`, or enough of its start.")]


def find(client: Client, given: str) -> Job:
    start = given.strip()
    try:
        return client.job(start)
    except JobNotFoundError as error:
        ids = [each.id for each in client.jobs() if start and each.id.startswith(start)]
        if not ids:
            raise JobNotFoundError(f"{start!r}: {error}") from None
    if len(ids) > 1:
        raise CommandError(f"{len(ids)} of your jobs start with {start}: {', '.join(ids[:8])}; give more of the id")
    return client.job(ids[0])


def status_json(status: JobStatus, **more: Any) -> str:
    return json.dumps(dataclasses.asdict(status) | more, indent=2)
