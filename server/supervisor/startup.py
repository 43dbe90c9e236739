"""What is settled before the supervisor's loop begins: access, ports, and which devices to serve."""

import resource
import select
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial

from convserve.server.common import credentials
from convserve.server.common.config import Config
from convserve.server.common.errors import StartupError
from convserve.server.ipc.supervisor_protocol import WorkerConfig
from convserve.server.supervisor import ports
from convserve.server.supervisor.child import ChildProcess, exec_worker
from convserve.server.tasks import WorkerInfo

# For loading the vendor's libraries from a cold disk, beyond --hang-seconds.
DEVICE_OPEN_SECONDS = 120.0


def reserve(config: Config, resources: ExitStack) -> Config:
    """Returns the settings with the ports that were chosen."""
    # Every lane and every shared region takes a descriptor.
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    credentials.check(config, ports.is_private(config.listen))
    listen, health = ports.reserve_for_grpc("--listen", config.listen, resources), config.health_listen
    if health != "off":
        health = ports.reserve_for_grpc("--health-listen", health, resources)
    return replace(config, listen=listen, health_listen=health)


def detect_devices(config: Config) -> tuple[Config, str]:
    """With several devices, picks one engine for all and counts them. Also returns the reason for that engine."""
    if len(config.devices) == 1:
        return config, ""
    child = ChildProcess(partial(exec_worker, ()))
    try:
        child.send(WorkerConfig(config, config.devices[0] if config.devices else 0))
        messages: list[object] = []
        while not messages and select.select([child.control], [], [], config.hang_seconds + DEVICE_OPEN_SECONDS)[0]:
            messages = child.receive()
    except ConnectionError:
        pass
    finally:
        child.disconnect()
        child.kill()
        child.wait(5)
    reply = messages[0] if messages else None
    if not isinstance(reply, WorkerInfo):
        raise StartupError(getattr(reply, "cause", "a worker crashed or hung while it opened the first device"))
    devices = config.devices or tuple(range(reply.engine.device_count))
    return replace(config, engine=reply.engine.name, devices=devices), reply.engine_reason
