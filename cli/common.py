"""Options, errors and output that several commands share."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from convserve.core.units import parse_bytes

_MAX_ERRORS_SHOWN = 20


class CommandError(Exception):
    """Shown as one message, with no traceback."""


def printable(text: str) -> str:
    """Escapes the line breaks, terminal codes and invalid Unicode that a file name or a client's text may hold."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def warn(message: str) -> None:
    print(f"convserve: {printable(message)}", file=sys.stderr)


def report_faults(errors: Sequence[str]) -> None:
    """Raises one CommandError for all the errors in a file's rows, if there are any."""
    if errors:
        more = [f"and {len(errors) - _MAX_ERRORS_SHOWN} more"] if len(errors) > _MAX_ERRORS_SHOWN else []
        raise CommandError("\n".join([*map(printable, errors[:_MAX_ERRORS_SHOWN]), *more]))


def _size(text: str | int) -> int:
    try:
        return parse_bytes(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def size_option(help: str, **more: Any) -> Any:
    return typer.Option(parser=_size, metavar="SIZE", help=help, **more)


Address = Annotated[
    str, typer.Option(envvar="CONVSERVE_ADDRESS", help="The server: HOST:PORT or unix:PATH, or several with commas.")
]
Timeout = Annotated[float | None, typer.Option(help="Seconds to allow each call.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
StateDir = Annotated[
    Path | None,
    typer.Option(
        envvar="CONVSERVE_STATE_DIR",
        show_default="~/.local/state/convserve",
        help="The folder of the algorithm cache.",
    ),
]

# A convolution's options, as `cells.parse_cell` reads them.
Stride = Annotated[str | None, typer.Option(help="One value, or one per axis: 2 or 2,1.")]
Padding = Annotated[
    str | None, typer.Option(help="One value, one per axis, all starts then all ends, same, valid or full.")
]
PaddingMode = Annotated[
    str | None, typer.Option(help="zeros (the default), reflect, replicate, circular or symmetric.")
]
Dilation = Annotated[str | None, typer.Option(help="One value, or one per axis.")]
Groups = Annotated[int | None, typer.Option(help="The number of channel groups.")]
Layout = Annotated[str | None, typer.Option(help="channels_first (the default), channels_last or NCHW_VECT_C.")]
FilterLayout = Annotated[str | None, typer.Option(help="The filter's layout, if it is not the data's.")]
Flip = Annotated[bool, typer.Option("--flip", help="True convolution rather than cross-correlation.")]
Activation = Annotated[str | None, typer.Option(help="relu.")]
OutDtype = Annotated[str | None, typer.Option(help="The result's dtype, if it is not to be the usual one.")]
Precision = Annotated[str | None, typer.Option(help="full (the default), direct or fast.")]
Deterministic = Annotated[bool, typer.Option("--deterministic", help="The same bits on every call.")]
WorkspaceLimit = Annotated[int | None, size_option("The most scratch memory to use, such as 256MiB.")]

# The options of `filter`, as scipy.ndimage.convolve has them.
Mode = Annotated[str | None, typer.Option(help="For filter: reflect (the default), constant, nearest, mirror or wrap.")]
Cval = Annotated[float | None, typer.Option(help="For filter: what lies outside in the mode constant.")]
Origin = Annotated[str | None, typer.Option(help="For filter: shifts its centre. One value, or one per axis.")]
Axes = Annotated[str | None, typer.Option(help="For filter: the image's axes that it is for, if not all: 1,2.")]


def print_table(headings: list[str], rows: list[list[str]]) -> None:
    table = Table(box=None, pad_edge=False, show_header=any(headings))
    for heading in headings:
        table.add_column(heading, overflow="fold", no_wrap=heading == "id")
    for row in rows:
        table.add_row(*map(printable, row))
    # Only a terminal has a width to fit.
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 1000
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def progress_bar(auto_refresh: bool = True) -> Progress:
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    console = Console(stderr=True)
    # A forked child would inherit a redirection, and draw the bar again with each line that it logs.
    return Progress(*columns, console=console, auto_refresh=auto_refresh, redirect_stdout=False, redirect_stderr=False)


class _RateColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        speed = task.finished_speed or task.speed
        return Text(f"{speed:,.{1 if speed < 100 else 0}f} items/s" if speed else "")


@contextmanager
def rate_bar(description: str, total: int, hidden: bool, done: int = 0) -> Iterator[Callable[..., None]]:
    """Shows a progress bar. Yields a function that takes how many items are done, and a new total if there is one."""
    console = Console(stderr=True)
    columns = ("{task.description}", BarColumn(), MofNCompleteColumn(), _RateColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, redirect_stdout=False, disable=hidden or not console.is_terminal) as bar:
        task = bar.add_task(description, total=total, completed=done)
        yield lambda done, total=None: bar.update(task, completed=done, total=total)


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """Yields a temporary file, which replaces `path` only once it is complete."""
    if path.exists() and not path.is_file():
        raise CommandError(f"cannot write {path}: it is a folder, a device or a pipe; name a file")
    # Path.resolve raises RuntimeError for a link that leads to itself.
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no folder {path.parent}")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        with open(Path(folder) / "partial", "wb") as file:
            yield file
        os.replace(file.name, path)
