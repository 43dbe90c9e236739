"""convserve serve"""

import dataclasses
import json
import math
import os
import re
import select
import shutil
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from convserve.cli.common import CommandError, StateDir, progress_bar, size_option
from convserve.cli.shapes import Shape, read_shapes
from convserve.server.common import logs
from convserve.server.common.config import Config
from convserve.server.common.errors import StartupError
from convserve.server.engines.registry import ENGINE_CHOICES
from convserve.server.ipc.supervisor_protocol import Warmed
from convserve.server.supervisor.supervisor import Listening, supervise

_MAX_DEVICES = 64
_LOG_LEVELS = ("debug", "info", "warning", "error")


def _option(name: str, help: str, **more: Any) -> Any:
    return typer.Option(envvar=f"CONVSERVE_{name}", help=help, **more)


def _size(name: str, help: str, default: str) -> Any:
    return size_option(help, envvar=f"CONVSERVE_{name}", show_default=default)


def _seconds(name: str, help: str, minimum: float, maximum: float = 1e6, **more: Any) -> Any:
    return _option(name, help, min=minimum, max=maximum, callback=_refuse_nan, **more)


def _refuse_nan(value: float | None) -> float | None:
    if value is not None and math.isnan(value):
        raise typer.BadParameter("nan is not a number")
    return value


def _parse_devices(text: str) -> tuple[int, ...]:
    if text.strip().lower() == "all":
        return ()
    numbers = re.split(r"\s*,\s*", text.strip())
    devices = tuple(int(each) for each in numbers if re.fullmatch(r"[0-9]{1,4}", each))
    if len(set(devices)) != len(numbers) or len(devices) > _MAX_DEVICES:
        raise typer.BadParameter(f"{text!r} is not all, or different numbers like 0 or 0,2,3", param_hint="--device")
    return devices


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
    health_listen: Annotated[
        str, _option("HEALTH_LISTEN", "HOST:PORT for gRPC health alone, with no TLS, or off.")
    ] = Config.health_listen,
    lane_port: Annotated[
        str, _option("LANE_PORT", "The port of the SDK's TCP lanes, on the host of --listen. 0 picks one; or off.")
    ] = Config.lane_port,
    state_dir: StateDir = None,
    engine: Annotated[
        str, _option("ENGINE", f"{', '.join(ENGINE_CHOICES)}.", callback=_one_of(ENGINE_CHOICES))
    ] = Config.engine,
    device: Annotated[str, _option("DEVICE", "Which GPUs to use: 0, or 0,2,3, or all.")] = "0",
    tls_cert: Annotated[Path | None, _option("TLS_CERT", "The server's certificate chain, in PEM.")] = None,
    tls_key: Annotated[Path | None, _option("TLS_KEY", "Its private key, in PEM.")] = None,
    tls_client_ca: Annotated[
        Path | None, _option("TLS_CLIENT_CA", "Admit only clients with a certificate from these authorities.")
    ] = None,
    token_file: Annotated[
        Path | None, _option("TOKEN_FILE", "Admit only clients with a token from this file of NAME TOKEN lines.")
    ] = None,
    insecure: Annotated[
        bool,
        typer.Option("--insecure", envvar="CONVSERVE_INSECURE", help="Listen beyond loopback with no authentication."),
    ] = False,
    warm: Annotated[Path | None, _option("WARM", "A file of shapes to tune before listening.")] = None,
    tuning_seconds: Annotated[
        float, _seconds("TUNING_SECONDS", "The time budget for tuning one problem.", 0)
    ] = Config.tuning_seconds,
    tuning_share: Annotated[
        float,
        _option(
            "TUNING_SHARE",
            "The share of a busy device that background tuning may take.",
            min=0,
            max=1,
            callback=_refuse_nan,
        ),
    ] = Config.tuning_share,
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
        _seconds("LEASE_SECONDS", "How long an unused, unrenewed resident tensor lasts.", 0.1),
    ] = Config.lease_seconds,
    tensor_bytes: Annotated[
        int | None, _size("TENSOR_BYTES", "The largest operand or result.", "the GPU's memory, or half of RAM")
    ] = None,
    request_operations: Annotated[
        float | None,
        _option(
            "REQUEST_OPERATIONS",
            "The most arithmetic in one request.",
            min=0,
            max=1e300,
            callback=_refuse_nan,
            show_default="1e14 on a GPU, 1e13 on the CPU",
        ),
    ] = None,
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
        _seconds("SPIN_SECONDS", "How long to poll for the next request.", 0, 1, show_default="0.002 from 8 cores up"),
    ] = None,
    preload_plans: Annotated[
        int, _option("PRELOAD_PLANS", "How many cached algorithms to rebuild at start-up.", min=0)
    ] = Config.preload_plans,
    queue_length: Annotated[
        int, _option("QUEUE_LENGTH", "How many requests may wait for one device.", min=1)
    ] = Config.queue_length,
    stall_seconds: Annotated[
        float, _seconds("STALL_SECONDS", "How long a client may stop sending or reading a request's tensors.", 0.1)
    ] = Config.stall_seconds,
    hang_seconds: Annotated[
        float,
        _seconds("HANG_SECONDS", "How long a worker may make no progress, beyond what its task's size allows.", 1),
    ] = Config.hang_seconds,
    release_seconds: Annotated[
        float, _seconds("RELEASE_SECONDS", "How long unneeded device memory is kept for reuse.", 0.1)
    ] = Config.release_seconds,
    drain_seconds: Annotated[
        float, _seconds("DRAIN_SECONDS", "How long requests in progress get to finish when the server stops.", 0)
    ] = Config.drain_seconds,
    job_dir: Annotated[
        Path | None, _option("JOB_DIR", "The folder of batch jobs.", show_default="jobs in the state folder")
    ] = None,
    job_bytes: Annotated[int, _size("JOB_BYTES", "Disk for one identity's jobs.", "100GiB")] = Config.job_bytes,
    job_days: Annotated[
        float, _seconds("JOB_DAYS", "How long a job is kept after it ends, or its upload stops.", 1e-5)
    ] = Config.job_days,
    program_bytes: Annotated[
        int, _size("PROGRAM_BYTES", "Disk for one identity's programs.", "16GiB")
    ] = Config.program_bytes,
    program_shapes: Annotated[
        int, _option("PROGRAM_SHAPES", "How many input shapes of programs a device keeps ready.", min=1)
    ] = Config.program_shapes,
    log_format: Annotated[
        str, _option("LOG_FORMAT", f"{', '.join(logs.FORMATS)}.", callback=_one_of(logs.FORMATS))
    ] = Config.log_format,
    log_level: Annotated[
        str, _option("LOG_LEVEL", f"{', '.join(_LOG_LEVELS)}.", callback=_one_of(_LOG_LEVELS))
    ] = Config.log_level,
    # For `local()`: report on standard output, and stop when standard input ends.
    managed: Annotated[bool, typer.Option("--managed", hidden=True)] = False,
) -> None:
    """Run the server until it is interrupted."""
    given = {field.name: context.params.get(field.name) for field in dataclasses.fields(Config)}
    for name in ("state_dir", "job_dir", "tls_cert", "tls_key", "tls_client_ca", "token_file"):
        given[name] = given[name] and Path(given[name] or "").expanduser()
    given["devices"] = _parse_devices(device)
    config = Config(**{name: value for name, value in given.items() if value is not None})
    logs.configure(config.log_level, config.log_format)

    signals: list[int] = []
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: signals.append(number))
    try:
        _run(
            config,
            read_shapes(warm, {}) if warm else [],
            lambda: bool(signals) or (managed and _input_ended()),
            managed,
        )
    except (CommandError, OSError, StartupError) as error:
        if managed:
            print(json.dumps({"error": str(error)}), flush=True)
            raise typer.Exit(1) from None
        raise CommandError(str(error)) from None
    if managed and config.listen.startswith("unix:"):
        # The program that made the socket's folder may have ended without a chance to remove it.
        folder = Path(config.listen.removeprefix("unix:")).parent
        if folder.name.startswith("convserve-"):
            if config.job_dir == folder / "jobs":
                shutil.rmtree(config.job_dir, ignore_errors=True)
            with suppress(OSError):
                folder.rmdir()


def _run(config: Config, shapes: list[Shape], should_stop: Callable[[], bool], managed: bool) -> None:
    waiting = iter(shapes)
    # The bar has no thread to refresh it, since the supervisor forks.
    progress = progress_bar(auto_refresh=False)
    # The supervisor replaces descriptor 2 with a pipe, which would hide a terminal from the bar.
    progress.live.console = Console(stderr=True, force_terminal=progress.console.is_terminal)
    bar = progress.add_task("warming", total=len(shapes))

    def on_event(event: Listening | Warmed) -> None:
        if isinstance(event, Listening):
            if managed:
                print(json.dumps(dataclasses.asdict(event)), flush=True)
            return
        shape = next(waiting)
        if event.failure:
            progress.console.print(f"{shape.where}: {event.failure}", markup=False, soft_wrap=True)
        progress.update(bar, advance=1, refresh=True)
        if progress.finished:
            progress.stop()

    if shapes:
        progress.start()
    try:
        supervise(config, tuple((shape.problem, shape.policy) for shape in shapes), should_stop, on_event)
    finally:
        if not progress.finished and shapes:
            progress.stop()


def _input_ended() -> bool:
    return bool(select.select([sys.stdin], [], [], 0)[0]) and not os.read(sys.stdin.fileno(), 4096)
