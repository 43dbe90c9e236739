"""The process that owns one device."""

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
from convserve.server.engines.engine import Engine
from convserve.server.engines.kernel_cache import KernelCache
from convserve.server.engines.registry import open_engine
from convserve.server.ipc.messages import Cleared, Failed, Ready, Warmed, WorkerConfig, WorkerInfo
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.scheduler import Executor
from convserve.server.tasks import Tune
from convserve.server.worker.loop import SupervisorChannel, WorkerLoop

_METERING_SECONDS = 1.0

log = logging.getLogger("convserve.server.worker")


def serve(startup: WorkerConfig, supervisor: SupervisorChannel) -> None:
    config, kernels = startup.config, KernelCache(startup.config.state_dir / "kernels")
    engine, reason = open_engine(config.engine, startup.device, kernels)
    identity, reason = engine.info, startup.engine_reason or reason
    metrics = DeviceMetrics(*startup.descriptors[:1])
    executor = Executor(engine, kernels, config, metrics)
    worker_id, has_float64 = executor.tensors.worker_id, engine.traits.computes_float64
    supervisor.send(WorkerInfo(startup.device, identity, reason, executor.limits, worker_id, has_float64))
    if not startup.descriptors:
        return
    log.info("using the %s engine on %s, because %s", identity.name, identity.device, reason)
    threading.Thread(target=_meter, args=(engine, metrics), daemon=True).start()
    executor.guards.on_cleared = lambda key: supervisor.send(Cleared(key))
    for quarantine in startup.quarantines:
        executor.guards.update(quarantine)
    arena = startup.descriptors[1]
    dispatcher = WorkerLoop(executor, SharedRegion(arena, os.fstat(arena).st_size), supervisor)
    _warm(executor, startup, supervisor)
    gc.freeze()
    supervisor.send(Ready())
    dispatcher.serve(config.spin_seconds or 0)
    executor.close()


def _warm(executor: Executor, startup: WorkerConfig, supervisor: SupervisorChannel) -> None:
    started = time.perf_counter()
    if count := executor.preload(startup.config.preload_plans, startup.preload_seconds):
        log.info("rebuilt %d cached algorithms in %.2f s", count, time.perf_counter() - started)
    for problem, policy in startup.warm:
        try:
            executor.complete(Tune(problem, policy, chosen_only=True))
            supervisor.send(Warmed(None))
        except ConvError as error:
            supervisor.send(Warmed(str(error)))


def _meter(engine: Engine, metrics: DeviceMetrics) -> None:
    """Outside Linux, this is also what ends a busy worker whose supervisor has died."""
    supervisor = os.getppid()
    while os.getppid() == supervisor:
        for counter, reading in zip((metrics.utilisation, metrics.used_bytes), engine.device.load(), strict=True):
            counter.set(math.nan if reading is None else reading)
        time.sleep(_METERING_SECONDS)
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
