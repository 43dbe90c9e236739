"""convserve run"""

from pathlib import Path
from typing import Annotated, Any

import typer

from convserve.cli import array_files, common, images, operands
from convserve.cli.cells import parse_cell
from convserve.cli.common import CommandError
from convserve.cli.operands import FILTER, Filter
from convserve.client import Stats, connect
from convserve.client.common.config import DEFAULT_ADDRESS
from convserve.core.options import POLICY_KEYWORDS, SETTINGS_KEYWORDS
from convserve.core.units import format_seconds

# The option that each operation needs beside its two files, and the others that it alone may have.
_OWN_OPTIONS = {
    "forward": (None, {"bias", "activation"}),
    "dgrad": ("x_shape", {"x_shape", "bias", "activation"}),
    "wgrad": ("w_shape", {"w_shape"}),
    FILTER: (None, set()),
    "conv_transpose": (None, {"output_padding", "bias", "activation"}),
}


def run(
    context: typer.Context,
    op: Annotated[str, typer.Argument(help=f"{', '.join(_OWN_OPTIONS)}.")],
    first: Annotated[Path, typer.Argument(help="The file of x or the image, or for dgrad and wgrad of dy.")],
    second: Annotated[Path, typer.Argument(help="The file of w, or for wgrad of x.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write, in the format that it names.")],
    bias: Annotated[Path | None, typer.Option(help="A file with one value per channel of the result.")] = None,
    x_shape: Annotated[str | None, typer.Option(help="For dgrad: the shape of x, like 8x64x56x56.")] = None,
    w_shape: Annotated[str | None, typer.Option(help="For wgrad: the shape of w.")] = None,
    output_padding: Annotated[str | None, typer.Option(help="For conv_transpose.")] = None,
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
    algo: Annotated[str | None, typer.Option(help="Pin an algorithm by the id that `tune` shows.")] = None,
    tuning: Annotated[str | None, typer.Option(help="wait (the default), background or off.")] = None,
    mode: common.Mode = None,
    cval: common.Cval = None,
    origin: common.Origin = None,
    axes: common.Axes = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the output file if it exists.")] = False,
    address: common.Address = DEFAULT_ADDRESS,
    timeout: common.Timeout = None,
) -> None:
    """Run one convolution on arrays or images in files."""
    op = op.lower().replace("-", "_")
    keywords = _keywords(op, {name: value for name, value in context.params.items() if value is not None})
    operands.check_options(op, context.params)
    if output.exists() and not force:
        raise CommandError(f"{output} exists; choose another --output, or pass --force")
    array_files.check_can_write(output)
    names = {"wgrad": ("dy", "x"), "dgrad": ("dy", "w")}.get(op, ("x", "w"))
    files = {name: _read(path) for name, path in zip((*names, "bias"), (first, second, bias), strict=True) if path}
    if op == FILTER:
        own, adapt = Filter.from_options(context.params).as_forward(files["w"].array)
        op, keywords = "forward", own | {name: keywords[name] for name in POLICY_KEYWORDS & keywords.keys()}
    else:
        adapt = operands.for_convolution(op, keywords)
    arrays, image_axes, metadata = adapt(files)
    reports: list[Stats] = []
    with common.replacing(output) as file, connect(address, timeout=timeout) as client:
        tensor = getattr(client, op)(**arrays, **keywords, on_stats=reports.append)
        result = operands.result_image(tensor, image_axes, metadata)
        array_files.save_as(file, output, result)
    print(f"{output}: {result.array.dtype} {result.array.shape}")
    if metadata and (kind := images.format_of(output)) and not images.keeps_geometry(kind, result):
        common.warn(f"{output} has another format or shape than {first}, so it lacks its voxel size and orientation")
    if reports[0].algorithm:
        source = "cached" if reports[0].cache_hit else f"chosen in {format_seconds(reports[0].tuning_seconds)}"
        print(f"{reports[0].algorithm} ({source}), computed in {format_seconds(reports[0].compute_seconds)}")


def _keywords(op: str, given: dict[str, Any]) -> dict[str, Any]:
    if op not in _OWN_OPTIONS:
        raise CommandError(f"the operation is {op!r}; use one of {', '.join(_OWN_OPTIONS)}")
    required, allowed = _OWN_OPTIONS[op]
    if required and required not in given:
        raise CommandError(f"{op} needs --{required.replace('_', '-')}, which a stride makes ambiguous")
    for _, options in _OWN_OPTIONS.values():
        if misplaced := (options - allowed) & given.keys():
            raise CommandError(f"--{min(misplaced).replace('_', '-')} has no meaning for {op}")
    names = (SETTINGS_KEYWORDS | POLICY_KEYWORDS | allowed) - {"bias"}
    return {
        name: value if name == "algo" else parse_cell(name, value) for name, value in given.items() if name in names
    }


def _read(given: Path) -> images.Image:
    return array_files.read(*array_files.split_member(str(given)))
