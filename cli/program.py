"""convserve program"""

import dataclasses
import json
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from convserve.cli import common
from convserve.cli.common import Address, AsJson, CommandError, Timeout, print_table, warn
from convserve.cli.program_loader import Loader, ModelError
from convserve.cli.triton_repository import as_one_model, list_models
from convserve.cli.warm_shapes import parse_call
from convserve.client import ProgramInfo, connect
from convserve.client.common.config import DEFAULT_ADDRESS
from convserve.client.common.keywords import LoadKeywords
from convserve.core.dtypes import Shape
from convserve.core.graph import shape_text
from convserve.core.options import DEFAULT_MAX_BATCH, parse_max_batch, parse_policy
from convserve.core.units import format_bytes

app = typer.Typer(help="Register whole networks, and list or remove them.", no_args_is_help=True)


@app.command()
def load(
    model: Annotated[
        Path, typer.Argument(help="An ONNX file, or a folder in Triton's layout: a repository, a model or a version.")
    ],
    name: Annotated[
        str | None, typer.Option(help="By default the file's without its suffix, or the model's folder's.")
    ] = None,
    dtype: Annotated[str | None, typer.Option(help="For all that is floating-point; by default its own.")] = None,
    max_batch: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="The most samples to merge waiting calls into; 1 turns dynamic batching off. "
            f"By default that of config.pbtxt, or {DEFAULT_MAX_BATCH}.",
        ),
    ] = None,
    warm: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHAPE",
            help="An input shape to prepare before the program takes calls, such as 1x3x224x224. It may be repeated. "
            "Join several inputs with +, in order or each as NAME=SHAPE.",
        ),
    ] = None,
    precision: common.Precision = None,
    deterministic: common.Deterministic = False,
    tuning: Annotated[str | None, typer.Option(help="For a new shape: background (the default), wait or off.")] = None,
    workspace_limit: common.WorkspaceLimit = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Register an ONNX model, or those of a Triton repository, each in place of your own program of that name."""
    keywords = LoadKeywords(
        precision=precision, deterministic=deterministic, tuning=tuning, workspace_limit=workspace_limit
    )
    # Checked here, so that a bad option is not reported once for each model.
    parse_policy(keywords)
    if max_batch is not None:
        keywords["max_batch"] = parse_max_batch(max_batch)
    if warm:
        keywords["warm"] = list(map(parse_call, warm))
    model = Path(os.path.expanduser(model))
    with connect(address, timeout=timeout) as client:
        loader = Loader(client, name, dtype, keywords)
        if not model.is_dir():
            info = loader.load_file(model)
            _print_json(dataclasses.asdict(info)) if as_json else _print_all([info])
        elif folder := as_one_model(model):
            info, file = loader.load_folder(folder)
            _print_json(dataclasses.asdict(info)) if as_json else _print_all([info], [file])
        else:
            _load_repository(loader, model, as_json)


def _load_repository(loader: Loader, repository: Path, as_json: bool) -> None:
    folders = list_models(repository)
    if loader.name is not None and len(folders) > 1:
        raise CommandError(f"--name is for one model, but {repository} has {len(folders)}; name one model's folder")
    programs, files, failed = [], [], []
    for folder in folders:
        try:
            info, file = loader.load_folder(folder)
        except ModelError as error:
            warn(str(error))
            failed.append(folder.name)
        else:
            programs.append(info)
            files.append(file)
    if as_json:
        _print_json(list(map(dataclasses.asdict, programs)))
    elif programs:
        _print_all(programs, files)
    if failed:
        raise CommandError(f"{len(failed)} of {len(folders)} models failed to load: {', '.join(failed)}")


@app.command("list")
def list_programs(address: Address = DEFAULT_ADDRESS, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Show the server's programs."""
    with connect(address, timeout=timeout) as client:
        programs = client.programs()
    if as_json:
        _print_json(list(map(dataclasses.asdict, programs)))
    else:
        _print_all(programs) if programs else print("the server has no programs")


@app.command()
def remove(
    name: Annotated[str, typer.Argument(help="From `list`.")],
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Remove one of your programs. Jobs that were submitted with it go on."""
    with connect(address, timeout=timeout) as client:
        if not client.remove_program(name):
            raise CommandError(f"the server has no program named {name!r}")
    print(json.dumps({"name": name, "removed": True}) if as_json else f"{name} is removed")


def _print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def _print_all(programs: list[ProgramInfo], files: list[Path] | None = None) -> None:
    headings = ["name", "version", "dtype", "inputs", "outputs", "weights", "loaded", "owner", "max_batch"]
    rows = [
        [
            each.name,
            str(each.version),
            each.dtype,
            _tensors(each.inputs, each.input_dtypes, each.dtype),
            _tensors(each.outputs, each.output_dtypes, each.dtype),
            format_bytes(each.weight_bytes),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each.created)),
            each.owner,
            str(each.max_batch),
        ]
        for each in programs
    ]
    if files:
        headings.append("file")
        rows = [[*row, str(file)] for row, file in zip(rows, files, strict=True)]
    print_table(headings, rows)


def _tensors(shapes: Mapping[str, Shape], dtypes: Mapping[str, str], usual: str) -> str:
    own = {name: "" if dtype == usual else f" {dtype}" for name, dtype in dtypes.items()}
    return ", ".join(f"{name} {shape_text(shape)}{own[name]}" for name, shape in shapes.items())
