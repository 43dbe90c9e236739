"""convserve program"""

import dataclasses
import json
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

import typer

from convserve.cli import common
from convserve.cli.common import Address, AsJson, CommandError, Timeout, print_table
from convserve.client import ProgramInfo, connect
from convserve.client.common.config import DEFAULT_ADDRESS
from convserve.client.programs.store import describe_replacement, name_of_file
from convserve.core.dtypes import Shape
from convserve.core.graph import shape_text
from convserve.core.units import format_bytes

app = typer.Typer(help="Register whole networks, and list or remove them.", no_args_is_help=True)


@app.command()
def load(
    model: Annotated[Path, typer.Argument(help="An ONNX file.")],
    name: Annotated[str | None, typer.Option(help="By default the file's, without its suffix.")] = None,
    dtype: Annotated[str | None, typer.Option(help="For all that is floating-point; by default its own.")] = None,
    precision: common.Precision = None,
    deterministic: common.Deterministic = False,
    tuning: Annotated[str | None, typer.Option(help="For a new shape: wait (the default), background or off.")] = None,
    workspace_limit: common.WorkspaceLimit = None,
    address: Address = DEFAULT_ADDRESS,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Register an ONNX model, in place of your own program of that name."""
    with connect(address, timeout=timeout) as client:
        before = client.programs()
        try:
            program = client.load_onnx(
                model,
                name=name_of_file(model) if name is None else name,
                dtype=dtype,
                precision=precision,
                deterministic=deterministic,
                tuning=tuning,
                workspace_limit=workspace_limit,
            )
        except ImportError as error:
            raise CommandError(str(error)) from None
    if notice := describe_replacement(before, program.info):
        print(f"convserve: {notice} (--name)", file=sys.stderr)
    print(json.dumps(dataclasses.asdict(program.info), indent=2)) if as_json else _print_all([program.info])


@app.command("list")
def list_programs(address: Address = DEFAULT_ADDRESS, timeout: Timeout = None, as_json: AsJson = False) -> None:
    """Show the server's programs."""
    with connect(address, timeout=timeout) as client:
        programs = client.programs()
    if as_json:
        print(json.dumps(list(map(dataclasses.asdict, programs)), indent=2))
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


def _print_all(programs: list[ProgramInfo]) -> None:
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
        ]
        for each in programs
    ]
    print_table(["name", "version", "dtype", "inputs", "outputs", "weights", "loaded", "owner"], rows)


def _tensors(shapes: Mapping[str, Shape], dtypes: Mapping[str, str], usual: str) -> str:
    own = {name: "" if dtype == usual else f" {dtype}" for name, dtype in dtypes.items()}
    return ", ".join(f"{name} {shape_text(shape)}{own[name]}" for name, shape in shapes.items())
