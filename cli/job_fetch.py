"""Downloads a job's results, and writes several at a time."""

import errno
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from convserve.cli.common import CommandError
from convserve.cli.job_notes import ItemNote
from convserve.cli.job_outputs import OutputFolder
from convserve.client import ConvError, Job
from convserve.client.jobs.download import ItemResult
from convserve.protos.v1 import convserve_pb2 as pb

_THREADS = 3
# Of the results that wait to be written.
_MAX_ITEMS, _MAX_BYTES = 64, 64 * 2**20


class Fetched(NamedTuple):
    item: int
    name: str
    was_there: bool
    error: BaseException | None


def fetch_into(folder: OutputFolder, job: Job, sums: bool) -> Generator[Fetched, None, None]:
    """In the items' order."""
    writing, held, threads = deque[tuple[Fetched, Future[None] | None, int]](), 0, ThreadPoolExecutor(_THREADS)
    try:
        for outcome, note, path, is_there in _to_fetch(job, folder, sums):
            write, nbytes = None, 0
            if outcome.array is not None and not is_there:
                write, nbytes = threads.submit(folder.write, path, outcome.array, note), outcome.array.nbytes
            writing.append((Fetched(outcome.item, outcome.name, is_there, outcome.error), write, nbytes))
            held += nbytes
            while writing and (len(writing) > _MAX_ITEMS or held > _MAX_BYTES or _has_ended(writing[0][1])):
                fetched, write, nbytes = writing.popleft()
                held -= nbytes
                yield _once_written(fetched, write, folder)
        for fetched, write, _ in writing:
            yield _once_written(fetched, write, folder)
    except (GeneratorExit, KeyboardInterrupt):
        folder.abandon()
        raise
    finally:
        threads.shutdown()


def _has_ended(write: Future[None] | None) -> bool:
    return write is None or write.done()


def _once_written(fetched: Fetched, write: Future[None] | None, folder: OutputFolder) -> Fetched:
    if write is None or (error := write.exception()) is None:
        return fetched
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        raise CommandError(f"the disk of {folder.path} is full; make room, and fetch again")
    if not isinstance(error, CommandError | ConvError | OSError):
        raise error
    return fetched._replace(error=error)


def _to_fetch(job: Job, folder: OutputFolder, sums: bool) -> Iterator[tuple[ItemResult, ItemNote, Path, bool]]:
    """Each with its note and path, and whether it is there. Nothing is downloaded up to the first that is not."""
    request, pending, has_failed = pb.FetchResultsRequest(id=job.id, omit_data=True), dict[int, Path](), False
    for _ in ("compare", "download"):
        for outcome in job._item_results(request):
            # A sum that lacks some items must not pass for the whole.
            name = "partial-sum" if sums and has_failed and not outcome.error else outcome.name
            note = ItemNote.read(outcome.note)
            path = pending.pop(outcome.item, None) or folder.path_for(outcome.item, name, note, outcome.spec)
            is_there, has_failed = folder.has(path, outcome, note), has_failed or bool(outcome.error)
            if request.omit_data and not (is_there or outcome.error):
                request, pending = pb.FetchResultsRequest(id=job.id, first_item=outcome.item), {outcome.item: path}
                break
            yield outcome, note, path, is_there
        else:
            return
