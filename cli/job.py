"""convserve job"""

import dataclasses
import json
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from convserve.cli.common import Address, AsJson, CommandError, Timeout, print_table, printable, rate_bar, warn
from convserve.cli.job_fetch import fetch_into
from convserve.cli.job_ids import JobId, find, status_json
from convserve.cli.job_outputs import OutputFolder
from convserve.cli.job_submit import retry, submit
from convserve.client import Job, JobStatus, UnavailableError, connect
from convserve.client.common.config import DEFAULT_ADDRESS
from convserve.client.jobs.job import incomplete_error
from convserve.core.units import format_bytes

_MAX_FAILURES_SHOWN = 20

app = typer.Typer(help="Submit batch jobs, and watch, fetch, retry, cancel or delete them.", no_args_is_help=True)

app.command()(submit)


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
                    warn(f"the job is held up, and keeps trying: {status.obstacle}")

            status = job.wait(on_progress=on_progress)
        failures = [_failure(each.item, each.name, each.error) for each in job.failures()]
    _conclude(status, failures, {}, f"{status.finished - len(failures)} of {status.items} items succeeded", as_json)


@app.command()
def fetch(
    job_id: JobId,
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for one file per item.")],
    force: Annotated[bool, typer.Option("--force", help="Replace files that have other content.")] = False,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Download results as they become ready. A repeat skips those that are there. It fails if any item does."""
    failures, counts = [], {"written": 0, "already_there": 0}
    with _opened(job_id, address, timeout, waits=True) as job:
        status, folder = job.status(), OutputFolder(output, force)
        with (
            rate_bar("fetching", status.items, as_json) as show,
            closing(fetch_into(folder, job, status.sum)) as results,
        ):
            for fetched in results:
                if fetched.error:
                    failures.append(_failure(fetched.item, fetched.name, fetched.error))
                else:
                    counts["already_there" if fetched.was_there else "written"] += 1
                show(min(fetched.item + 1, status.items))
        status = job.status()
    summary = f"wrote {counts['written']} results to {output}"
    summary += f"; {counts['already_there']} were there already" * bool(counts["already_there"])
    _conclude(status, failures, counts, summary, as_json)


app.command()(retry)


@app.command()
def cancel(job_id: JobId, address: Address = DEFAULT_ADDRESS, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Stop a job. Its results so far can still be fetched."""
    with _opened(job_id, address, timeout) as job:
        status = job.cancel()
    summary = f"{status.id} is {status.state}, after {status.finished} of {status.items} items"
    print(status_json(status) if as_json else printable(summary))


@app.command()
def delete(
    job_id: Annotated[list[str], typer.Argument(metavar="ID...", help="From `submit` or `list`, or enough of each.")],
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Remove jobs with their results. If an id names no job, none is removed."""
    with connect(address, timeout=timeout) as client:
        jobs = {job.id: job for job in (find(client, each) for each in job_id)}
        for job in jobs.values():
            job.delete()
            print(json.dumps({"id": job.id, "deleted": True}) if as_json else printable(f"{job.id} is deleted"))


@contextmanager
def _opened(job_id: str, address: str, timeout: float | None, waits: bool = False) -> Iterator[Job]:
    with connect(address, timeout=timeout) as client:
        job = find(client, job_id)
        if waits and (status := job.status()).state == "uploading":
            cure = f"If that has stopped, repeat its command with --key {status.key}"
            warn(f"waiting for the rest of the job's upload. {cure}")
        try:
            yield job
        except KeyboardInterrupt:
            warn("the job goes on; repeat this command to carry on from here")
            raise
        except UnavailableError as error:
            raise CommandError(f"{error}\nThe job is safe; repeat this command when the server is back") from None


def _failure(item: int, name: str, error: BaseException) -> dict[str, Any]:
    return {"item": item, "name": name, "error": str(error)}


def _conclude(
    status: JobStatus, failures: list[dict[str, Any]], counts: dict[str, int], summary: str, as_json: bool
) -> None:
    print(status_json(status, **counts, failures=failures) if as_json else printable(summary))
    lines = [printable(each["error"]) for each in failures[:_MAX_FAILURES_SHOWN]]
    lines += [f"and {len(failures) - len(lines)} more; --json lists all"] * (len(failures) > len(lines))
    if failures:
        raise CommandError("\n".join([f"{len(failures)} of {status.items} items failed:", *lines]))
    if error := incomplete_error(status):
        raise CommandError(printable(str(error)))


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
