"""Registers the commands."""

import sys
from importlib import metadata
from typing import Annotated

import typer

from convserve.cli import cache, demo, health, info, job, program, run, selftest, serve, tune
from convserve.cli.common import CommandError, printable
from convserve.client import ConvError

app = typer.Typer(
    name="convserve",
    help="A convolution server: cuDNN or MIOpen over gRPC, with a tuned and lasting algorithm cache.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (serve.serve, demo.demo, info.info, health.health, run.run, tune.tune, selftest.selftest):
    app.command()(command)
app.add_typer(job.app, name="job")
app.add_typer(program.app, name="program")
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"convserve {metadata.version('convserve')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def run_app() -> None:
    try:
        app(prog_name="convserve")
    except (CommandError, ConvError, OSError) as error:
        sys.exit("\n".join(map(printable, f"convserve: {error}".split("\n"))))
