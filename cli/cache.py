"""convserve cache. Its commands work on the state folder, with or without a server running."""

import json
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from convserve.cli.common import AsJson, CommandError, StateDir, print_table, replacing
from convserve.core.units import format_seconds
from convserve.server.algo_cache import CacheFolder, Record
from convserve.server.common.config import default_state_dir
from convserve.server.faults.history import BarredAlgorithms

_EXPORT_FORMAT_VERSION = 1

app = typer.Typer(help="List, clear, export or import the algorithm cache.", no_args_is_help=True)


def _folder(state_dir: Path | None) -> CacheFolder:
    return CacheFolder(state_dir.expanduser() if state_dir else default_state_dir())


@app.command("list")
def list_entries(state_dir: StateDir = None, as_json: AsJson = False) -> None:
    """Show each cached problem and its algorithm."""
    folder = _folder(state_dir)
    records = sorted(folder.records(), key=lambda record: str(record.signature["summary"]))
    if as_json:
        print(json.dumps([_summary(record) for record in records], indent=2))
        return
    rows = []
    for record in records:
        signature, chosen = record.signature, record.entry.chosen
        how = "pinned" if signature["pin"] else "tuned" if signature["timed"] else "first"
        policy = [how, signature["precision"]]
        if signature["deterministic"]:
            policy.append("deterministic")
        time = "" if chosen.seconds is None else format_seconds(chosen.seconds)
        rows.append([signature["summary"], ", ".join(policy), time, chosen.name, signature["fingerprint"]])
    if rows:
        print_table(["problem", "policy", "time", "algorithm", "machine"], rows)
    print(f"{len(rows)} entries in {folder.path}")


@app.command()
def clear(state_dir: StateDir = None) -> None:
    """Remove every entry and every bar on an algorithm. A running server remembers some until it restarts."""
    folder = _folder(state_dir)
    keys = folder.keys()
    for key in keys:
        folder.remove(key)
    print(f"removed {len(keys)} entries from {folder.path}")
    if count := BarredAlgorithms(folder.path.parent).clear():
        print(f"lifted the bars on the algorithms of {count} problems")


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="The file to write.")],
    state_dir: StateDir = None,
    force: Annotated[bool, typer.Option("--force", help="Replace the file if it exists.")] = False,
) -> None:
    """Write every entry to one file, for `import` on an equal machine."""
    if file.exists() and not force:
        raise CommandError(f"{file} exists; choose another name, or pass --force")
    folder = _folder(state_dir)
    entries = [record.to_json() for record in folder.records()]
    if not entries:
        raise CommandError(f"there are no entries in {folder.path}")
    with replacing(file) as output:
        output.write(json.dumps({"convserve_cache_export": _EXPORT_FORMAT_VERSION, "entries": entries}).encode())
    print(f"exported {len(entries)} entries to {file}")


@app.command("import")
def import_entries(
    file: Annotated[Path, typer.Argument(help="A file from `export`.")], state_dir: StateDir = None
) -> None:
    """Add exported entries. Those already here stay, and each is used only on the machine model that it names."""
    folder = _folder(state_dir)
    records = _read_export(file)
    new = [record for record in records if folder.read(record.key) is None]
    for record in new:
        folder.write(record)
    print(f"imported {len(new)} entries into {folder.path}; {len(records) - len(new)} were there already")
    for fingerprint, count in Counter(record.signature.get("fingerprint") for record in records).items():
        print(f"{count} are for {fingerprint}")


def _read_export(file: Path) -> list[Record]:
    try:
        content = json.loads(file.read_bytes())
        version, entries = content["convserve_cache_export"], list(content["entries"])
    except (LookupError, TypeError, ValueError):
        raise CommandError(f"{file} is not a whole file from `convserve cache export`") from None
    if version != _EXPORT_FORMAT_VERSION:
        raise CommandError(
            f"{file} has format {version}, and this version reads {_EXPORT_FORMAT_VERSION}; upgrade convserve"
        )
    records = []
    for number, entry in enumerate(entries, 1):
        try:
            records.append(Record.from_json(entry))
        except ValueError as error:
            raise CommandError(f"nothing was imported, because entry {number} of {file} is damaged: {error}") from None
    return records


def _summary(record: Record) -> dict[str, object]:
    signature, chosen = record.signature, record.entry.chosen
    return {
        "problem": signature["summary"],
        **{name: signature[name] for name in ("precision", "deterministic", "workspace_limit", "timed", "pin")},
        "machine": signature["fingerprint"],
        "algorithm": chosen.name,
        "algorithm_id": chosen.algorithm_id,
        "seconds": chosen.seconds,
        "error": chosen.error,
    }
