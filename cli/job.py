"""convserve job"""

import dataclasses
import errno
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from convserve.cli import array_files, common
from convserve.cli.cells import parse_cell
from convserve.cli.common import Address, AsJson, CommandError, Timeout, print_table, printable, rate_bar
from convserve.cli.job_inputs import find_sources
from convserve.cli.job_outputs import OutputFolder
from convserve.client import ConvError, Job, JobStatus, UnavailableError, connect
from convserve.client.common.config import DEFAULT_ADDRESS
from convserve.client.jobs.download import ItemResult
from convserve.client.jobs.items import ARGUMENTS, PROGRAM
from convserve.client.jobs.job import incomplete_error
from convserve.client.jobs.upload import GeneratedKey
from convserve.core.options import POLICY_KEYWORDS, SETTINGS_KEYWORDS
from convserve.core.problem import Direction
from convserve.core.units import format_bytes
from convserve.protos.v1 import convserve_pb2 as pb

_MAX_FAILURES_SHOWN = 20

app = typer.Typer(help="Submit batch jobs, and watch, fetch, cancel or delete them.", no_args_is_help=True)

JobId = Annotated[str, typer.Argument(metavar="ID", help="From `submit` or `list`.")]


@app.command()
def submit(
    context: typer.Context,
    op: Annotated[str, typer.Argument(help="forward, dgrad, wgrad, or program:NAME.")],
    inputs: Annotated[list[str], typer.Argument(help="Files, folders, quoted globs, or manifests.")],
    w: Annotated[str | None, typer.Option(help="For forward and dgrad: the filter's file, or FILE:KEY.")] = None,
    x: Annotated[str | None, typer.Option(help="For wgrad: one x for every item.")] = None,
    bias: Annotated[str | None, typer.Option(help="For forward and dgrad: the bias.")] = None,
    x_shape: Annotated[str | None, typer.Option(help="For dgrad: the shape of x, like 8x64x56x56.")] = None,
    w_shape: Annotated[str | None, typer.Option(help="For wgrad: the shape of w.")] = None,
    total: Annotated[bool, typer.Option("--sum", help="For wgrad: one result, summed over the items.")] = False,
    stride: common.Stride = None,
    padding: common.Padding = None,
    padding_mode: common.PaddingMode = None,
    dilation: common.Dilation = None,
    groups: common.Groups = None,
    layout: common.Layout = None,
    filter_layout: common.FilterLayout = None,
    flip: common.Flip = False,
    activation: common.Activation = None,
    out_dtype: common.OutDtype = None,
    precision: common.Precision = None,
    deterministic: common.Deterministic = False,
    workspace_limit: common.WorkspaceLimit = None,
    tuning: Annotated[str | None, typer.Option(help="wait (the default), or off for many different shapes.")] = None,
    label: Annotated[str, typer.Option(help="Shown by `list`.")] = "",
    key: Annotated[str | None, typer.Option(help="With the same key, a repeat resumes or finds the same job.")] = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Upload a job and print its id. It then runs without this machine."""
    (word, _, program), given = op.partition(":"), context.params
    if (kind := word.lower()) not in ARGUMENTS or (kind == PROGRAM) != bool(program):
        raise CommandError(f"op is {op!r}; use one of {', '.join(Direction)}, or program:NAME")
    parsed = SETTINGS_KEYWORDS | POLICY_KEYWORDS | {"x_shape", "w_shape"}
    keywords = {name: parse_cell(name, value) for name, value in given.items() if name in parsed and value is not None}
    files = {name: array_files.split_member(given[name]) for name in ("w", "x", "bias") if given[name] is not None}
    keywords |= {name: array_files.load(*member) for name, member in files.items()}
    sources = find_sources(kind, inputs, list(files.values()))
    readable = [source for source in sources if not source.failure]
    for name in ARGUMENTS[kind][1:]:
        if readable and name not in ("bias", *keywords) and not any(each.has(name) for each in readable):
            raise CommandError(f"no item has {name}; give --{name.replace('_', '-')}, or a manifest with that column")
    key, statuses = GeneratedKey.make() if key is None else key, list[JobStatus]()
    with connect(address, timeout=timeout) as client, rate_bar("uploading", len(sources), as_json) as show:

        def on_progress(status: JobStatus) -> None:
            statuses[:] = [status]
            show(min(status.items, len(sources)))

        try:
            items = (source.load() for source in sources)
            work = client.program(program) if program else op
            client.submit(work, items, sum=total, key=key, label=label, on_progress=on_progress, **keywords)
        except (ConvError, KeyboardInterrupt) as error:
            if not isinstance(error, ValueError | LookupError) and (
                statuses or isinstance(error, KeyboardInterrupt | OSError)
            ):
                _warn(f"to resume this upload, repeat the command with --key {key}")
            raise
    (status,) = statuses
    print(_as_json(status) if as_json else printable(status.id))
    if status.failed == status.items:
        raise CommandError(f"every item fails; first {printable(status.first_failure or '')}")
    if status.failed:
        _warn(f"{status.failed} of {status.items} items fail; first {status.first_failure}")


@app.command("list")
def list_jobs(address: Address = DEFAULT_ADDRESS, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Show your jobs, the oldest first."""
    with connect(address, timeout=timeout) as client:
        jobs = client.jobs()
    if as_json:
        print(json.dumps(list(map(dataclasses.asdict, jobs)), indent=2))
    elif jobs:
        print_table(
            ["id", "op", "state", "finished", "failed", "stored", "submitted", "expires", "label"],
            list(map(_row, jobs)),
        )
    else:
        print("you have no jobs")


@app.command()
def watch(job_id: JobId, address: Address = DEFAULT_ADDRESS, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Wait for a job to end. It fails unless every item has succeeded."""
    with _opened(job_id, address, timeout, waits=True) as job:
        status, obstacles = job.status(), set[str]()

        with rate_bar("running", status.items, as_json, status.finished) as show:

            def on_progress(status: JobStatus) -> None:
                show(status.finished, status.items)
                if status.obstacle and status.state != "failed" and status.obstacle not in obstacles:
                    obstacles.add(status.obstacle)
                    _warn(f"the job is held up, and keeps trying: {status.obstacle}")

            status = job.wait(on_progress=on_progress)
        failures = [_failure(each.item, each.name, each.error) for each in job.failures()]
    _conclude(status, failures, {}, f"{status.finished - len(failures)} of {status.items} items succeeded", as_json)


@app.command()
def fetch(
    job_id: JobId,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for one .npy file per item.")],
    force: Annotated[bool, typer.Option("--force", help="Replace files that have other content.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Download results as they become ready. A repeat skips those that are there. It fails if any item does."""
    failures, counts = [], {"written": 0, "already_there": 0}
    with _opened(job_id, address, timeout, waits=True) as job:
        status, folder = job.status(), OutputFolder(output, force)
        with rate_bar("fetching", status.items, as_json) as show:
            for outcome, path, is_there in _to_fetch(job, folder, status.sum):
                try:
                    if outcome.error:
                        raise outcome.error
                    if outcome.array is not None and not is_there:
                        folder.write(path, outcome.array)
                    counts["already_there" if is_there else "written"] += 1
                except (CommandError, ConvError, OSError) as error:
                    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                        raise CommandError(f"the disk of {output} is full; make room, and fetch again") from None
                    failures.append(_failure(outcome.item, outcome.name, error))
                show(min(outcome.item + 1, status.items))
        status = job.status()
    summary = f"wrote {counts['written']} results to {output}"
    summary += f"; {counts['already_there']} were there already" * bool(counts["already_there"])
    _conclude(status, failures, counts, summary, as_json)


@app.command()
def cancel(job_id: JobId, address: Address = DEFAULT_ADDRESS, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Stop a job. Its results so far can still be fetched."""
    with _opened(job_id, address, timeout) as job:
        status = job.cancel()
    summary = f"{status.id} is {status.state}, after {status.finished} of {status.items} items"
    print(_as_json(status) if as_json else printable(summary))


@app.command()
def delete(job_id: JobId, address: Address = DEFAULT_ADDRESS, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Remove a job with its results."""
    with _opened(job_id, address, timeout) as job:
        job.delete()
    print(json.dumps({"id": job.id, "deleted": True}) if as_json else printable(f"{job.id} is deleted"))


@contextmanager
def _opened(job_id: str, address: str, timeout: float | None, waits: bool = False) -> Iterator[Job]:
    with connect(address, timeout=timeout) as client:
        job = client.job(job_id.strip())
        if waits and (status := job.status()).state == "uploading":
            cure = f"If that has stopped, repeat its command with --key {status.key}"
            _warn(f"waiting for the rest of the job's upload. {cure}")
        try:
            yield job
        except KeyboardInterrupt:
            _warn("the job goes on; repeat this command to carry on from here")
            raise
        except UnavailableError as error:
            raise CommandError(f"{error}\nThe job is safe; repeat this command when the server is back") from None


def _to_fetch(job: Job, folder: OutputFolder, sums: bool) -> Iterator[tuple[ItemResult, Path, bool]]:
    """Each with its path, and whether it is there. Nothing is downloaded up to the first that is not."""
    request, pending, has_failed = pb.FetchResultsRequest(id=job.id, omit_data=True), dict[int, Path](), False
    for _ in ("compare", "download"):
        for outcome in job._item_results(request):
            # A sum that lacks some items must not pass for the whole.
            name = "partial-sum" if sums and has_failed and not outcome.error else outcome.name
            path = pending.pop(outcome.item, None) or folder.path_for(outcome.item, name)
            is_there, has_failed = folder.has(path, outcome), has_failed or bool(outcome.error)
            if request.omit_data and not (is_there or outcome.error):
                request, pending = pb.FetchResultsRequest(id=job.id, first_item=outcome.item), {outcome.item: path}
                break
            yield outcome, path, is_there
        else:
            return


def _failure(item: int, name: str, error: Exception) -> dict[str, Any]:
    return {"item": item, "name": name, "error": str(error)}


def _conclude(
    status: JobStatus, failures: list[dict[str, Any]], counts: dict[str, int], summary: str, as_json: bool
) -> None:
    print(_as_json(status, **counts, failures=failures) if as_json else printable(summary))
    lines = [printable(each["error"]) for each in failures[:_MAX_FAILURES_SHOWN]]
    lines += [f"and {len(failures) - len(lines)} more; --json lists all"] * (len(failures) > len(lines))
    if failures:
        raise CommandError("\n".join([f"{len(failures)} of {status.items} items failed:", *lines]))
    if error := incomplete_error(status):
        raise CommandError(printable(str(error)))


def _as_json(status: JobStatus, **more: Any) -> str:
    return json.dumps(dataclasses.asdict(status) | more, indent=2)


def _row(job: JobStatus) -> list[str]:
    times = [
        time.strftime("%Y-%m-%d %H:%M", time.localtime(each)) if each else "" for each in (job.created, job.expires)
    ]
    state, progress = "held up" if job.obstacle and job.state != "failed" else job.state, f"{job.finished}/{job.items}"
    label = job.label or f"key {job.key}" * (job.state == "uploading")
    return [
        job.id,
        f"{job.op}:{job.program}" if job.program else job.op + " sum" * job.sum,
        state,
        progress,
        str(job.failed),
        format_bytes(job.stored_bytes),
        *times,
        label,
    ]


def _warn(message: str) -> None:
    print(f"convserve: {printable(message)}", file=sys.stderr)
