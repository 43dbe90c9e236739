"""The worker's start: it opens the device, warms the caches, and then runs its loop."""

import faulthandler
import gc
import logging
import math
import os
import socket
import sys
import threading
import time

from convserve.core.errors import ConvError
from convserve.server.common import logs
from convserve.server.common.process import exit_now, name_process
from convserve.server.common.shared_memory import SharedRegion
from convserve.server.engines.base import DeviceLostError, EngineUnavailableError
from convserve.server.engines.device import Device
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.registry import open_engine
from convserve.server.ipc.supervisor_protocol import Cleared, Failed, Ready, Warmed, WorkerConfig
from convserve.server.metrics.registry import DeviceMetrics, RequestMetrics
from convserve.server.metrics.request_log import RequestLog
from convserve.server.runtime.runtime import Runtime
from convserve.server.runtime.scheduler import Scheduler
from convserve.server.tasks import Tune
from convserve.server.worker.direct import DirectSettings
from convserve.server.worker.loop import SupervisorChannel, WorkerLoop

_LOAD_REPORT_SECONDS = 1.0

log = logging.getLogger("convserve.server.worker")


def serve(startup: WorkerConfig, supervisor: SupervisorChannel) -> None:
    config = startup.config
    kernels = KernelCache(config.state_dir / "kernels")
    engine, reason = open_engine(config.engine, startup.device, kernels)
    reason = startup.engine_reason or reason
    metrics = DeviceMetrics(*startup.descriptors[:1])
    requests = RequestMetrics(config.frontends or 1, config.devices or (startup.device,), *startup.descriptors[2:])
    runtime = Runtime(engine, kernels, config, metrics, program_metrics=requests.programs)
    supervisor.send(runtime.describe(startup.device, reason))
    if not startup.descriptors:
        return
    log.info("using the %s engine on %s, because %s", engine.info.name, engine.info.device, reason)
    threading.Thread(target=_report_load, args=(engine.device, metrics), daemon=True).start()
    runtime.guards.on_cleared = lambda key: supervisor.send(Cleared(key))
    for quarantine in startup.quarantines:
        runtime.guards.update(quarantine)
    scheduler, arena = Scheduler(runtime), startup.descriptors[1]
    requests.block.row = requests.row_of_worker(startup.device)
    settings = DirectSettings(scheduler, RequestLog(requests), startup.device, config.queue_length)
    loop = WorkerLoop(settings, SharedRegion(arena, os.fstat(arena).st_size), supervisor)
    _warm(scheduler, startup, supervisor)
    gc.freeze()
    supervisor.send(Ready())
    loop.serve(config.spin_seconds or 0)
    runtime.close()


def _warm(scheduler: Scheduler, startup: WorkerConfig, supervisor: SupervisorChannel) -> None:
    if startup.preload_seconds:
        scheduler.background.rebuild_programs(startup.preload_seconds)
    started = time.perf_counter()
    if count := scheduler.runtime.preload(startup.config.preload_plans, startup.preload_seconds):
        log.info("rebuilt %d cached algorithms in %.2f s", count, time.perf_counter() - started)
    for problem, policy in startup.warm:
        try:
            scheduler.complete(Tune(problem, policy, chosen_only=True))
            supervisor.send(Warmed(None))
        except ConvError as error:
            supervisor.send(Warmed(str(error)))


def _report_load(device: Device, metrics: DeviceMetrics) -> None:
    """Outside Linux, this thread also ends a busy worker whose supervisor has died."""
    supervisor = os.getppid()
    while os.getppid() == supervisor:
        for counter, reading in zip((metrics.utilisation, metrics.used_bytes), device.load(), strict=True):
            counter.set(math.nan if reading is None else reading)
        time.sleep(_LOAD_REPORT_SECONDS)
    exit_now(1)


def main() -> None:
    # A crash inside a vendor library then shows where it was called from.
    faulthandler.enable()
    supervisor = SupervisorChannel(socket.socket(fileno=int(sys.argv[1])))
    try:
        startup: WorkerConfig = supervisor.first_message()
        for descriptor in (supervisor.connection.fileno(), *startup.descriptors):
            os.set_inheritable(descriptor, False)
        name_process(f"w{startup.device}")
        logs.configure(startup.config.log_level, startup.config.log_format, device=startup.device)
        serve(startup, supervisor)
    except EngineUnavailableError as error:
        supervisor.send(Failed(str(error)))
    except DeviceLostError as error:
        supervisor.send(Failed(str(error), device_lost=True))
    except Exception:
        log.exception("the worker failed")
        exit_now(1)
    exit_now()


if __name__ == "__main__":
    main()
