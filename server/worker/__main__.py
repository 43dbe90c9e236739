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
from convserve.server.common.shared_memory import Region
from convserve.server.engines.base import DeviceLostError, Engine, EngineUnavailableError
from convserve.server.engines.kernel_cache import KernelStore
from convserve.server.engines.registry import open_engine
from convserve.server.ipc.messages import Cleared, Facts, Failed, Orders, Ready, Warmed
from convserve.server.metrics.registry import DeviceMetrics
from convserve.server.runtime.scheduler import Executor
from convserve.server.tasks import Tune
from convserve.server.worker.loop import Dispatcher, Superior

_METERING_SECONDS = 1.0

log = logging.getLogger("convserve.server.worker")


def serve(orders: Orders, superior: Superior) -> None:
    config, kernels = orders.config, KernelStore(orders.config.state_dir / "kernels")
    engine, reason = open_engine(config.engine, orders.device, kernels)
    identity, reason = engine.identity, orders.engine_reason or reason
    metrics = DeviceMetrics(*orders.descriptors[:1])
    executor = Executor(engine, kernels, config, metrics)
    epoch, has_float64 = executor.tensors.epoch, engine.traits.computes_float64
    superior.tell(Facts(orders.device, identity, reason, executor.limits, epoch, has_float64))
    if not orders.descriptors:
        return
    log.info("using the %s engine on %s, because %s", identity.name, identity.device, reason)
    threading.Thread(target=_meter, args=(engine, metrics), daemon=True).start()
    executor.dossiers.on_cleared = lambda key: superior.tell(Cleared(key))
    for verdict in orders.verdicts:
        executor.dossiers.hear(verdict)
    arena = orders.descriptors[1]
    dispatcher = Dispatcher(executor, Region(arena, os.fstat(arena).st_size), superior)
    _warm(executor, orders, superior)
    gc.freeze()
    superior.tell(Ready())
    dispatcher.serve(config.spin_seconds or 0)
    executor.close()


def _warm(executor: Executor, orders: Orders, superior: Superior) -> None:
    started = time.perf_counter()
    if count := executor.preload(orders.config.preload_plans, orders.preload_seconds):
        log.info("rebuilt %d cached algorithms in %.2f s", count, time.perf_counter() - started)
    for problem, policy in orders.warm:
        try:
            executor.complete(Tune(problem, policy, chosen_only=True))
            superior.tell(Warmed(None))
        except ConvError as error:
            superior.tell(Warmed(str(error)))


def _meter(engine: Engine, metrics: DeviceMetrics) -> None:
    """Outside Linux, this is also what ends a busy worker whose supervisor has died."""
    supervisor = os.getppid()
    while os.getppid() == supervisor:
        for tally, reading in zip((metrics.utilisation, metrics.used_bytes), engine.load(), strict=True):
            tally.set(math.nan if reading is None else reading)
        time.sleep(_METERING_SECONDS)
    exit_now(1)


def main() -> None:
    # A crash inside a vendor library then shows where it was called from.
    faulthandler.enable()
    superior = Superior(socket.socket(fileno=int(sys.argv[1])))
    try:
        orders: Orders = superior.first_message()
        for descriptor in (superior.connection.fileno(), *orders.descriptors):
            os.set_inheritable(descriptor, False)
        name_process(f"w{orders.device}")
        logs.configure(orders.config.log_level, orders.config.log_format, device=orders.device)
        serve(orders, superior)
    except EngineUnavailableError as error:
        superior.tell(Failed(str(error)))
    except DeviceLostError as error:
        superior.tell(Failed(str(error), device_lost=True))
    except Exception:
        log.exception("the worker failed")
        exit_now(1)
    exit_now()


if __name__ == "__main__":
    main()
