"""The process that owns one device. The supervisor starts it, and it forks the front ends."""

import faulthandler
import gc
import logging
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace

from convserve.core.errors import ConvError
from convserve.server import host
from convserve.server.arena import Arena
from convserve.server.config import Config
from convserve.server.dispatch import Dispatcher
from convserve.server.engines.base import DeviceLostError, EngineUnavailableError
from convserve.server.engines.kernel_store import KernelStore
from convserve.server.engines.registry import open_engine
from convserve.server.executor import Executor
from convserve.server.frontend import process as frontend
from convserve.server.ledger import Ledger
from convserve.server.lifecycle import DRAIN_SECONDS, Failed, Orders, Ready, Warmed, configure_logging
from convserve.server.listeners import ListenError, listen_for_metrics, reserve_for_grpc
from convserve.server.metrics import Metrics
from convserve.server.tasks import Open, Tune

_CORES_PER_FRONTEND = 3
_MOST_DEFAULT_FRONTENDS = 8
_SPIN_SECONDS, _FEWEST_CORES_TO_SPIN = 0.002, 8

log = logging.getLogger("convserve.server.worker")


class _Stop:
    """A plain flag, which a signal handler can set without taking a lock."""

    def __init__(self, frontends: Iterable[int]) -> None:
        self._frontends = list(frontends)
        self.asked = False

    def ask(self, *signal_details: object) -> None:
        self.asked = True
        # They must turn requests away at once, while the worker's loop may be inside a long task.
        for pid in self._frontends:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)


def serve(orders: Orders, tell: Callable[[object], None]) -> None:
    config = _fitted_to_host(orders.config)
    orders, ledger = replace(orders, config=config), Ledger(1 + (config.frontends or 0))
    metrics, arena = Metrics(ledger), Arena(config.staging_bytes)
    # Before this process has a thread or a GPU, neither of which survives a fork.
    connections = _fork_frontends(orders, ledger, arena, metrics)
    stop = _Stop(connections)
    threading.Thread(target=_follow_supervisor, args=(stop.ask,), daemon=True).start()
    signal.signal(signal.SIGTERM, stop.ask)

    kernels = KernelStore(config.state_dir / "kernels")
    engine, reason = open_engine(config.engine, config.device, kernels)
    identity, reason = engine.identity, orders.engine_reason or reason
    log.info("using the %s engine on %s, because %s", identity.name, identity.device, reason)
    executor = Executor(engine, kernels, config, metrics, orders.generation)
    dispatcher = Dispatcher(executor, arena.region, list(connections.values()), lambda: stop.asked)
    metrics_listen = listen_for_metrics(metrics, config.metrics_listen)
    with ExitStack() as held:
        listen = reserve_for_grpc(config.listen, held)
        _warm(executor, orders, tell, stop)
        if stop.asked:
            return
        if failure := dispatcher.open(
            Open(identity, reason, executor.workspace_limit, executor.tensors.budget, listen)
        ):
            raise ListenError(failure)
        log.info("serving on %s, with metrics %s", listen, "off" if metrics_listen == "off" else f"on {metrics_listen}")
        tell(Ready(listen, metrics_listen, identity.name, reason))
        gc.freeze()
        try:
            dispatcher.serve(config.spin_seconds or 0)
        except Exception as error:
            log.critical("the worker must be replaced: %s", error, exc_info=not isinstance(error, DeviceLostError))
            dispatcher.refuse_all(f"the worker is being replaced: {error}")


def _fitted_to_host(config: Config) -> Config:
    cores = host.cpu_count()
    frontends = config.frontends or min(max(cores // _CORES_PER_FRONTEND, 1), _MOST_DEFAULT_FRONTENDS)
    # Only Linux spreads a port's connections over its listeners, and a Unix socket has one listener.
    if sys.platform != "linux" or config.listen.startswith("unix:"):
        frontends = 1
    spin = _SPIN_SECONDS * (cores >= _FEWEST_CORES_TO_SPIN) if config.spin_seconds is None else config.spin_seconds
    return replace(config, frontends=frontends, spin_seconds=spin)


def _fork_frontends(orders: Orders, ledger: Ledger, arena: Arena, metrics: Metrics) -> dict[int, socket.socket]:
    """By process id."""
    connections: dict[int, socket.socket] = {}
    for row in range(1, 1 + (orders.config.frontends or 0)):
        ours, theirs = socket.socketpair()
        if not (pid := os.fork()):
            for connection in (ours, *connections.values()):
                connection.close()
            ledger.row = row
            frontend.run(orders, theirs, arena, metrics)
        theirs.close()
        connections[pid] = ours
    return connections


def _warm(executor: Executor, orders: Orders, tell: Callable[[object], None], stop: _Stop) -> None:
    started = time.perf_counter()
    if count := executor.preload(orders.config.preload_plans):
        log.info("rebuilt %d cached algorithms in %.2f s", count, time.perf_counter() - started)
    for index, (problem, policy) in enumerate(orders.warm):
        if stop.asked:
            return
        try:
            executor.complete(Tune(problem, policy, chosen_only=True))
            tell(Warmed(index, None))
        except ConvError as error:
            tell(Warmed(index, str(error)))


def _follow_supervisor(request_stop: Callable[[], None]) -> None:
    """The input ends when the supervisor closes it or dies, so no worker outlives its supervisor."""
    while os.read(sys.stdin.fileno(), 1):
        pass
    request_stop()
    time.sleep(DRAIN_SECONDS + 3)
    os._exit(1)


def main() -> None:
    # A crash inside a vendor library then shows where it was called from.
    faulthandler.enable()
    # Ctrl-C reaches the whole process group, and the supervisor answers it.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Libraries print to standard output, which must carry messages only.
    channel = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def tell(message: object) -> None:
        with suppress(BrokenPipeError):
            os.write(channel, pickle.dumps(message))

    # Every lane and every shared region takes a descriptor.
    with suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    orders: Orders = pickle.load(sys.stdin.buffer)
    configure_logging(orders.config.log_level)
    try:
        serve(orders, tell)
    except (EngineUnavailableError, ListenError) as error:
        tell(Failed(str(error)))
    # A normal exit would wait for the compiler's threads, or for a lost context.
    logging.shutdown()
    os._exit(0)


if __name__ == "__main__":
    main()
