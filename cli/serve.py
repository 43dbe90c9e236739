"""convserve serve"""

import dataclasses
import json
import os
import signal
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from convserve.cli.common import CommandError, StateDir, progress_bar, size_option
from convserve.cli.shapes import Shape, read_shapes
from convserve.server.config import Config
from convserve.server.engines.registry import ENGINE_CHOICES
from convserve.server.lifecycle import Orders, Ready, Warmed, configure_logging
from convserve.server.supervisor import StartupError, supervise

_LOG_LEVELS = ("debug", "info", "warning", "error")


def _option(name: str, help: str, **more: Any) -> Any:
    return typer.Option(envvar=f"CONVSERVE_{name}", help=help, **more)


def _size(name: str, help: str, default: str) -> Any:
    return size_option(help, envvar=f"CONVSERVE_{name}", show_default=default)


def _one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def check(value: str) -> str:
        if value.lower() not in choices:
            raise typer.BadParameter(f"{value!r} is not one of {', '.join(choices)}")
        return value.lower()

    return check


def serve(
    context: typer.Context,
    listen: Annotated[str, _option("LISTEN", "HOST:PORT or unix:PATH. Port 0 picks a free one.")] = Config.listen,
    metrics_listen: Annotated[
        str, _option("METRICS_LISTEN", "HOST:PORT for Prometheus, or off.")
    ] = Config.metrics_listen,
    state_dir: StateDir = None,
    engine: Annotated[
        str, _option("ENGINE", f"{', '.join(ENGINE_CHOICES)}.", callback=_one_of(ENGINE_CHOICES))
    ] = Config.engine,
    device: Annotated[int, _option("DEVICE", "Which GPU to use.", min=0)] = Config.device,
    warm: Annotated[Path | None, _option("WARM", "A file of shapes to tune before listening.")] = None,
    tuning_seconds: Annotated[
        float, _option("TUNING_SECONDS", "The time budget for tuning one problem.", min=0)
    ] = Config.tuning_seconds,
    workspace_limit: Annotated[
        int | None,
        _size("WORKSPACE_LIMIT", "Scratch memory for one algorithm.", "4GiB, less on a small device"),
    ] = None,
    cache_entries: Annotated[
        int, _option("CACHE_ENTRIES", "How many tuned problems to remember.", min=1)
    ] = Config.cache_entries,
    resident_bytes: Annotated[
        int | None,
        _size("RESIDENT_BYTES", "Memory for resident tensors.", "half the GPU's, or a quarter of RAM"),
    ] = None,
    lease_seconds: Annotated[
        float,
        _option("LEASE_SECONDS", "How long an unused, unrenewed resident tensor lasts.", min=0.1, max=1e6),
    ] = Config.lease_seconds,
    inflight_bytes: Annotated[
        int | None, _size("INFLIGHT_BYTES", "Host memory for requests in progress.", "half of RAM")
    ] = None,
    staging_bytes: Annotated[
        int, _size("STAGING_BYTES", "Pinned host memory for fast transfers.", "512MiB")
    ] = Config.staging_bytes,
    shared_bytes: Annotated[
        int | None,
        _size("SHARED_BYTES", "Memory shared with clients on this host; 0 shares none.", "a quarter of RAM"),
    ] = None,
    frontends: Annotated[
        int | None,
        _option("FRONTENDS", "How many processes speak gRPC.", min=1, max=64, show_default="a third of the cores"),
    ] = None,
    spin_seconds: Annotated[
        float | None,
        _option(
            "SPIN_SECONDS", "How long to poll for the next request.", min=0, max=1, show_default="0.002 from 8 cores up"
        ),
    ] = None,
    preload_plans: Annotated[
        int, _option("PRELOAD_PLANS", "How many cached algorithms to rebuild at start-up.", min=0)
    ] = Config.preload_plans,
    queue_length: Annotated[
        int, _option("QUEUE_LENGTH", "How many requests may wait for the device.", min=1)
    ] = Config.queue_length,
    log_level: Annotated[
        str, _option("LOG_LEVEL", f"{', '.join(_LOG_LEVELS)}.", callback=_one_of(_LOG_LEVELS))
    ] = Config.log_level,
    # For `local()`: report on standard output, and stop when standard input ends.
    managed: Annotated[bool, typer.Option("--managed", hidden=True)] = False,
) -> None:
    """Run the server until it is interrupted."""
    given = {field.name: context.params[field.name] for field in dataclasses.fields(Config)}
    given["state_dir"] = state_dir and state_dir.expanduser().absolute()
    config = Config(**{name: value for name, value in given.items() if value is not None})
    configure_logging(config.log_level)

    stop = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        # A handler may interrupt its own thread inside the event's lock.
        signal.signal(number, lambda *_: threading.Thread(target=stop.set).start())
    if managed:
        threading.Thread(target=_stop_when_input_ends, args=(stop,), daemon=True).start()
    try:
        _run(config, read_shapes(warm, {}) if warm else [], stop, managed)
    except (CommandError, OSError, StartupError) as error:
        if managed:
            print(json.dumps({"error": str(error)}), flush=True)
            raise typer.Exit(1) from None
        raise CommandError(str(error)) from None
    if managed and config.listen.startswith("unix:"):
        # The program that made the socket's folder may have ended without a chance to remove it.
        folder = Path(config.listen.removeprefix("unix:")).parent
        if folder.name.startswith("convserve-"):
            with suppress(OSError):
                folder.rmdir()


def _run(config: Config, shapes: list[Shape], stop: threading.Event, managed: bool) -> None:
    progress = progress_bar()
    bar = progress.add_task("warming", total=len(shapes))

    def on_message(message: Ready | Warmed) -> None:
        if isinstance(message, Ready):
            if managed:
                print(json.dumps(dataclasses.asdict(message)), flush=True)
            return
        if message.failure:
            progress.console.print(f"{shapes[message.index].where}: {message.failure}", markup=False, soft_wrap=True)
        progress.advance(bar)
        if progress.finished:
            progress.stop()

    if shapes:
        progress.start()
    try:
        supervise(Orders(config, warm=tuple((shape.problem, shape.policy) for shape in shapes)), stop, on_message)
    finally:
        if not progress.finished and shapes:
            progress.stop()


def _stop_when_input_ends(stop: threading.Event) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    stop.set()
