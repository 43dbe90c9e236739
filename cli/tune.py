"""convserve tune"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from convserve.cli import common
from convserve.cli.common import CommandError, print_table, progress_bar
from convserve.cli.shapes import Shape, parse_shapes, read_shapes
from convserve.client import Candidate, Client, ConvError, UnavailableError, connect
from convserve.client.common.config import DEFAULT_ADDRESS
from convserve.core.units import format_bytes, format_seconds

_NOT_OF_THE_PROBLEM = ("file", "show_all", "as_json", "address", "timeout")


def tune(
    context: typer.Context,
    file: Annotated[
        Path | None, typer.Argument(help="Shapes as JSON, JSON Lines or CSV. Options fill its blanks.")
    ] = None,
    op: Annotated[str | None, typer.Option(help="forward (the default), dgrad, wgrad or all.")] = None,
    x: Annotated[str | None, typer.Option("--x", "--x-shape", help="The input's shape, like 8x64x56x56.")] = None,
    w: Annotated[str | None, typer.Option("--w", "--w-shape", help="The filter's shape.")] = None,
    dtype: Annotated[str | None, typer.Option(help="float32 unless given.")] = None,
    bias: Annotated[bool, typer.Option("--bias", help="Calls will add a bias.")] = False,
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
    show_all: Annotated[bool, typer.Option("--all", help="Show every candidate for a file's shapes too.")] = False,
    as_json: common.AsJson = False,
    address: common.Address = DEFAULT_ADDRESS,
    timeout: common.Timeout = None,
) -> None:
    """Tune one problem, or a file of them, and show the candidates."""
    cells = {name: value for name, value in context.params.items() if name not in _NOT_OF_THE_PROBLEM}
    if file is None and not (x and w):
        raise CommandError("give a file of shapes, or --x and --w")
    shapes = parse_shapes("tune", cells) if file is None else read_shapes(file, cells)
    chosen_only = file is not None and not show_all
    with connect(address, timeout=timeout) as client:
        rankings = _tune_all(client, shapes, chosen_only)

    if as_json:
        reports = [
            {"problem": str(shape.problem), "candidates": list(map(dataclasses.asdict, ranking))}
            for shape, ranking in rankings
        ]
        print(json.dumps(reports, indent=2))
    elif not chosen_only:
        for shape, ranking in rankings:
            print(shape.problem)
            headings = ["", "id", "time", "resident", "workspace", "error", "notes", "algorithm", "rejected"]
            print_table(headings, [_candidate_row(candidate) for candidate in ranking])
    else:
        rows = [[str(shape.problem), _time(each), each.algorithm] for shape, ranking in rankings for each in ranking]
        print_table(["problem", "time", "algorithm"], rows)
    if len(rankings) < len(shapes):
        raise CommandError(f"{len(shapes) - len(rankings)} of {len(shapes)} problems could not be tuned")


def _tune_all(client: Client, shapes: list[Shape], chosen_only: bool) -> list[tuple[Shape, list[Candidate]]]:
    rankings = []
    client.info()
    with progress_bar() as progress:
        for shape in progress.track(shapes, description="tuning"):
            try:
                op = shape.problem.direction
                rankings.append((shape, client.tune(op, shape.x, shape.w, chosen_only=chosen_only, **shape.keywords)))
            except UnavailableError:
                raise
            except ConvError as error:
                print(f"{shape.where}: {error}", file=sys.stderr)
    return rankings


def _time(candidate: Candidate) -> str:
    return "" if candidate.seconds is None else format_seconds(candidate.seconds)


def _resident_time(candidate: Candidate) -> str:
    seconds = candidate.resident_seconds
    return "" if seconds is None else format_seconds(seconds) + " *" * candidate.chosen_for_resident


def _candidate_row(candidate: Candidate) -> list[str]:
    return [
        "*" if candidate.chosen else "",
        candidate.algorithm_id,
        _time(candidate),
        _resident_time(candidate),
        "" if candidate.workspace_bytes is None else format_bytes(candidate.workspace_bytes),
        "" if candidate.error is None else f"{candidate.error:.1e}",
        ", ".join(candidate.notes),
        candidate.algorithm,
        candidate.rejection or "",
    ]
