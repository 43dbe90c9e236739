"""A front end, from its fork to its exit: it builds the gRPC server and serves until it is drained."""

import asyncio
import ctypes
import gc
import socket
import time
from contextlib import suppress

import grpc
from grpc_reflection.v1alpha import reflection

from convserve.core.messages import INFERENCE_SERVICE, JOB_SERVICE, MAX_MESSAGE_BYTES, PROGRAM_SERVICE, SERVICE
from convserve.server.common.errors import StartupError, cannot_listen
from convserve.server.common.process import name_process
from convserve.server.frontend.auth_interceptor import AuthInterceptor
from convserve.server.frontend.services.conv import ConvService
from convserve.server.frontend.services.health import HEALTH_SERVICE, HealthService
from convserve.server.frontend.services.jobs import JobService
from convserve.server.frontend.services.programs import ProgramService
from convserve.server.frontend.transports.lanes import Lanes
from convserve.server.requests.app import AppContext, InheritedState
from convserve.server.requests.supervisor_client import SupervisorClient

# Each pending call takes about 14 KB, plus its first message.
_MAX_PENDING_CALLS = 30_000
_GRPC_OPTIONS = (
    # The front ends share one port. The supervisor has made sure that no other server has it.
    ("grpc.so_reuseport", 1),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Finds clients that vanished without closing their connection.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # The SDK pings too, and by default that often would get it disconnected.
    ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
    # By default gRPC's core cancels calls that wait for Python once there are 1,000, or after 30 s. No metric would
    # count those, and their status would not tell a client to try again.
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", _MAX_PENDING_CALLS),
    ("grpc.server_max_unrequested_time_in_server", 3600),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_KEPT_HEAP_BYTES = 32 * 2**20
_LAST_REPLIES_SECONDS = 0.5
_HOUSEKEEPING_SECONDS = 0.25


def run(inherited: InheritedState, process_index: int, control: socket.socket) -> None:
    name_process(f"f{process_index}")
    _keep_freed_memory()
    asyncio.run(_serve(inherited, process_index, control))


async def _serve(inherited: InheritedState, process_index: int, control: socket.socket) -> None:
    app = AppContext(inherited, process_index)
    supervisor = SupervisorClient(control, app.workers, inherited.arena, inherited.metrics)
    await supervisor.can_start.wait()
    try:
        server = await _listen(app, Lanes(app, inherited.lane_port))
    except StartupError as error:
        supervisor.fail(str(error))
    # The objects made so far are permanent, and a collection that went through them would stall requests.
    gc.freeze()
    async with supervisor.ready() as tasks:
        tasks.create_task(_housekeeping(app))
        await supervisor.should_drain.wait()
        await app.tracker.drain()
        await server.stop(grace=_LAST_REPLIES_SECONDS)


async def _listen(app: AppContext, lanes: Lanes) -> grpc.aio.Server:
    # Imported here, so that a program can import both the command line and tritonclient.
    from convserve.server.frontend.services.inference import InferenceService

    services = (ConvService(app, lanes), JobService(app, lanes), ProgramService(app), InferenceService(app))
    address, credentials = app.config.listen, app.auth.server_credentials()
    server = grpc.aio.server(
        handlers=[service.handler() for service in services],
        interceptors=[AuthInterceptor(app)] if app.config.token_file else [],
        options=_GRPC_OPTIONS,
    )
    HealthService(server, app.is_serving)
    names = (SERVICE, JOB_SERVICE, PROGRAM_SERVICE, INFERENCE_SERVICE, HEALTH_SERVICE, reflection.SERVICE_NAME)
    reflection.enable_server_reflection(names, server)
    try:
        if credentials:
            server.add_secure_port(address, credentials)
        else:
            server.add_insecure_port(address)
    except RuntimeError:
        raise StartupError(cannot_listen("--listen", address)) from None
    await server.start()
    return server


async def _housekeeping(app: AppContext) -> None:
    last_stall_check = time.monotonic()
    while True:
        if app.auth.refresh():
            for stream in list(app.tracker.streams):
                stream.check_token()
        if time.monotonic() - last_stall_check >= app.config.stall_seconds:
            last_stall_check = time.monotonic()
            for stream in list(app.tracker.streams):
                stream.check_stalls()
        await asyncio.sleep(_HOUSEKEEPING_SECONDS)


def _keep_freed_memory() -> None:
    """glibc would hand each chunk's buffers back to the system, and the next chunk would fault them in again."""
    with suppress(AttributeError, OSError):
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, _KEPT_HEAP_BYTES)
