"""convserve job submit, and convserve job retry"""

import dataclasses
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import typer

from convserve.cli import array_files, common, images, operands
from convserve.cli.cells import parse_cell
from convserve.cli.common import Address, AsJson, CommandError, Timeout, printable, rate_bar, warn
from convserve.cli.job_ids import JobId, find, status_json
from convserve.cli.job_inputs import ARGUMENTS, Source, find_sources, read_members, sources_from
from convserve.cli.job_names import UniqueStems, folded, stem_of
from convserve.cli.job_notes import ItemNote, JobNote
from convserve.cli.operands import FILTER, Adapter, Filter
from convserve.client import Client, ConvError, Job, JobNotFoundError, JobStatus, Program, connect
from convserve.client.common.config import DEFAULT_ADDRESS
from convserve.client.jobs import upload
from convserve.client.jobs.items import PROGRAM, pack, with_checksums
from convserve.core.messages import JOB_SERVICE, decode_policy, decode_settings
from convserve.core.options import POLICY_KEYWORDS, SETTINGS_KEYWORDS
from convserve.core.problem import Direction
from convserve.protos.v1 import convserve_pb2 as pb

Key = Annotated[str | None, typer.Option(help="With the same key, a repeat resumes or finds the same job.")]


@dataclasses.dataclass
class _Work:
    """What all the items of a job have in common."""

    op: str | Program
    # For `Client.submit`, with the shared arrays.
    keywords: dict[str, Any]
    adapt: Adapter
    note: JobNote


def submit(
    context: typer.Context,
    op: Annotated[str, typer.Argument(help="filter, forward, dgrad, wgrad, or program:NAME.")],
    inputs: Annotated[list[str], typer.Argument(help="Files, folders, quoted globs, or manifests.")],
    w: Annotated[str | None, typer.Option(help="The filter's file, or FILE:KEY.")] = None,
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
    mode: common.Mode = None,
    cval: common.Cval = None,
    origin: common.Origin = None,
    axes: common.Axes = None,
    with_images: Annotated[bool, typer.Option("--images", help="Take a folder's images too, as filter does.")] = False,
    label: Annotated[str, typer.Option(help="Shown by `list`.")] = "",
    key: Key = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Upload a job and print its id. It then runs without this machine."""
    (word, _, program), given = op.partition(":"), context.params
    if (kind := word.lower()) not in ARGUMENTS or (kind == PROGRAM) != bool(program):
        raise CommandError(f"op is {op!r}; use one of {', '.join(Direction)}, {FILTER}, or program:NAME")
    operands.check_options(kind, given)
    if kind == FILTER and w is None:
        raise CommandError("filter needs --w, the file of its weights")
    parsed = POLICY_KEYWORDS | (set() if kind == FILTER else SETTINGS_KEYWORDS | {"x_shape", "w_shape"})
    keywords = {name: parse_cell(name, value) for name, value in given.items() if name in parsed and value is not None}
    files = {name: array_files.split_member(given[name]) for name in ("w", "x", "bias") if given[name] is not None}
    members = tuple((name, os.path.abspath(path), member) for name, (path, member) in files.items())
    loaded = {name: array_files.read(*member) for name, member in files.items()}
    sources = find_sources(kind, inputs, list(files.values()), with_images or kind == FILTER)
    _name_results(sources)
    readable = [source for source in sources if not source.failure]
    for name in ARGUMENTS[kind][1:]:
        if readable and name not in ("bias", *keywords, *files) and not any(each.has(name) for each in readable):
            raise CommandError(f"no item has {name}; give --{name.replace('_', '-')}, or a manifest with that column")
    note = JobNote(len(sources), members, Filter.from_options(given) if kind == FILTER else None)
    with connect(address, timeout=timeout) as client:
        if kind == FILTER or any(images.suffix_of(source.file) for source in sources):
            _require_notes(client)
        work = _work(client.program(program) if program else kind, keywords | {"sum": total}, loaded, note)
        _upload(client, work, sources, label, key, as_json)


def retry(
    job_id: JobId, key: Key = None, address: Address = DEFAULT_ADDRESS, timeout: Timeout = None, as_json: AsJson = False
) -> None:
    """Read the files of a job's failed or unfinished items afresh, and submit them. Prints the id to fetch."""
    with connect(address, timeout=timeout) as client:
        job = find(client, job_id)
        status, spec = job.status(), job._message().spec
        note = JobNote.read(spec.shared.note)
        _check_can_retry(status, note)
        _require_notes(client)
        sources, kept = _sources_to_retry(job, FILTER if note.filter else status.op, spec.sum)
        if not sources or (status.state == "done" and not status.failed):
            warn(f"every item of {job.id} has succeeded, so there is nothing to retry")
            print(status_json(status) if as_json else printable(job.id))
            return
        keywords = {} if spec.program else _keywords_of(spec, is_filter=bool(note.filter))
        op = client.program(spec.program) if spec.program else status.op
        work = _work(op, keywords, read_members(note.members), dataclasses.replace(note, items=len(sources)))
        if kept:
            _check_is_same_work(work, spec)
        _upload(client, work, sources, status.label, key, as_json)


def _work(op: str | Program, keywords: Mapping[str, Any], shared: Mapping[str, images.Image], note: JobNote) -> _Work:
    if note.filter:
        own, adapt = note.filter.as_forward(shared["w"].array)
        return _Work(Direction.FORWARD, {**own, **keywords}, adapt, note)
    arrays = {name: operands.as_filter(each, keywords) if name == "w" else each.array for name, each in shared.items()}
    given = {**keywords, **arrays}
    adapt = operands.for_program(op.info) if isinstance(op, Program) else operands.for_convolution(op, given)
    return _Work(op, given, adapt, note)


def _require_notes(client: Client) -> None:
    """A server that returned no notes would have its results fetched in another shape and format."""
    try:
        client._pool.unary(f"/{JOB_SERVICE}/ListItems", pb.ListItemsRequest(), pb.ListItemsReply, None)
    except JobNotFoundError:
        pass
    except ConvError as error:
        if "UNIMPLEMENTED" in str(error):
            raise CommandError("the server is too old for images, filter and retry; upgrade it") from None
        raise


def _name_results(sources: Sequence[Source]) -> None:
    """Collisions are settled here, so that a retry of some items gives them the same names."""
    unique = UniqueStems()
    stems = [stem_of(source.name, bool(images.suffix_of(source.file))) for source in sources]
    counts = Counter(map(folded, stems))
    for number, (source, stem) in enumerate(zip(sources, stems, strict=True)):
        taken = unique.take(number, stem, images.suffix_of(source.file) or ".npy")
        # The server gets a name with invalid bytes in an escaped form, which would give another stem.
        source.stem = "" if taken == stem and source.name.isprintable() else taken
        source.shares_stem = counts[folded(stem)] > 1


def _upload(client: Client, work: _Work, sources: Sequence[Source], label: str, key: str | None, as_json: bool) -> None:
    # A missing library is no fault of an item's.
    for kind in {images.format_of(source.file) for source in sources}:
        if kind:
            images.library_for(kind)
    key, statuses = upload.GeneratedKey.make() if key is None else key, list[JobStatus]()
    with rate_bar("uploading", len(sources), as_json) as show:

        def on_progress(status: JobStatus) -> None:
            statuses[:] = [status]
            show(min(status.items, len(sources)))

        try:
            keywords = {**work.keywords, "key": key, "label": label, "on_progress": on_progress}
            items = (source.load(work.adapt) for source in sources)
            upload.submit(client._pool, work.op, items, (), keywords, work.note.write())
        except (ConvError, KeyboardInterrupt) as error:
            if not isinstance(error, ValueError | LookupError) and (
                statuses or isinstance(error, KeyboardInterrupt | OSError)
            ):
                warn(f"to resume this upload, repeat the command with --key {key}")
            raise
    (status,) = statuses
    print(status_json(status) if as_json else printable(status.id))
    if status.failed == status.items:
        raise CommandError(f"every item fails; first {printable(status.first_failure or '')}")
    if status.failed:
        warn(f"{status.failed} of {status.items} items fail; first {status.first_failure}")


def _check_can_retry(status: JobStatus, note: JobNote) -> None:
    if not note.items:
        raise CommandError(
            f"job {status.id} does not record its files, since it is from the SDK or an earlier version; "
            "submit the items that `job watch` lists again"
        )
    if status.state in ("uploading", "running"):
        raise CommandError(f"job {status.id} is still {status.state}; wait for it with `job watch`, or cancel it")
    if status.items < note.items:
        raise CommandError(
            f"only {status.items} of the {note.items} items of job {status.id} were ever uploaded; submit it again"
        )


def _sources_to_retry(job: Job, kind: str, sums: bool) -> tuple[list[Source], int]:
    """And how many results are kept: none of a sum, which needs every item again."""
    sources, kept = list[Source](), 0
    for number, listed in enumerate(job._items()):
        if listed.succeeded and not sums:
            kept += 1
        elif (note := ItemNote.read(listed.item.note)).file:
            sources += sources_from(kind, listed.item.name, note)
        else:
            raise CommandError(f"job {job.id} has no record of the file of item {number}; submit it again")
    return sources, kept


def _keywords_of(spec: pb.JobSpec, is_filter: bool) -> dict[str, Any]:
    keywords = dataclasses.asdict(decode_policy(spec.policy))
    if is_filter:
        return keywords
    shapes = {name: tuple(getattr(spec.shared, name)) or None for name in ("x_shape", "w_shape")}
    return {**keywords, **dataclasses.asdict(decode_settings(spec.convolution)), **shapes, "sum": spec.sum}


def _check_is_same_work(work: _Work, spec: pb.JobSpec) -> None:
    """The new results go beside the old ones, so both must come from the same weights."""
    cure = "so the results would not match the earlier ones; submit the whole job again"
    if isinstance(work.op, Program) and work.op.info.digest != spec.program_digest:
        raise CommandError(f"program {spec.program!r} has been replaced since, {cure}")
    shared = with_checksums(pack("", work.keywords)).header
    for name, file, _ in work.note.members:
        if getattr(shared, name) != getattr(spec.shared, name):
            raise CommandError(f"{file} has changed since, {cure}")
