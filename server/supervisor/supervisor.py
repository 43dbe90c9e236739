"""Keeps the workers, front ends, job scheduler and monitor running: restarts each that crashes or hangs."""

import json
import logging
import math
import os
import select
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

from convserve.server.common import logs
from convserve.server.common.config import Config
from convserve.server.common.credentials import CredentialFiles
from convserve.server.common.errors import StartupError
from convserve.server.faults.history import CrashHistory, Quarantine
from convserve.server.frontend import server as frontend
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.lane_port import LanePort
from convserve.server.ipc.supervisor_protocol import (
    Cleared,
    Connect,
    Drain,
    Failed,
    Listen,
    Ready,
    Shapes,
    Warmed,
    WorkerConfig,
    WorkerExited,
    WorkerStuck,
)
from convserve.server.jobs import scheduler as job_scheduler
from convserve.server.metrics.registry import ServerMetrics
from convserve.server.requests.app import InheritedState
from convserve.server.supervisor import monitor, ports, startup
from convserve.server.supervisor.child import ChildProcess, exec_worker
from convserve.server.supervisor.log_relay import LogRelay
from convserve.server.supervisor.slots import ExitReason, PendingExit, ProcessSlot
from convserve.server.tasks import WorkerInfo

_TICK_SECONDS, _REAPING_TICK_SECONDS = 0.05, 0.002
# The time for preloading plans. A replacement gets less, since clients are waiting for it.
_FIRST_PRELOAD_SECONDS, _LATER_PRELOAD_SECONDS = 20.0, 2.0
# For every child but a worker, since --hang-seconds may be set low for the workers' sake.
_MIN_HANG_SECONDS = 10.0
_EXIT_SECONDS = 3.0

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Listening:
    listen: str
    metrics_listen: str
    health_listen: str
    engine: str
    engine_reason: str


def supervise(
    config: Config, warm: Shapes, should_stop: Callable[[], bool], on_event: Callable[[Listening | Warmed], None]
) -> None:
    """Returns once `should_stop` has held and every child has ended. `on_event` is told of the start's progress."""
    os.umask(0o077)
    # Otherwise gRPC logs every failed handshake, in a format of its own.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    relay = LogRelay()
    with relay.running(), ExitStack() as resources:
        config = startup.reserve(config.fitted_to_host(), resources)
        metrics_socket, metrics_listen = ports.listen_for_metrics(config.metrics_listen, resources)
        lane_port = ports.listen_for_lanes(config, resources)
        config, engine_reason = startup.detect_devices(replace(config, metrics_listen=metrics_listen))
        supervisor = _Supervisor(config, engine_reason, warm, metrics_socket, lane_port, relay, on_event)
        resources.callback(supervisor.stop_all)
        while not should_stop():
            supervisor.start_children()
            supervisor.poll()
        supervisor.drain()


@dataclass(eq=False)
class _WorkerSlot(ProcessSlot):
    device: int = 0
    warm: Shapes = ()
    preload_seconds: float = _FIRST_PRELOAD_SECONDS


class _Supervisor:
    def __init__(
        self,
        config: Config,
        engine_reason: str,
        warm: Shapes,
        metrics_socket: socket.socket | None,
        lane_port: LanePort | None,
        relay: LogRelay,
        on_event: Callable[[Listening | Warmed], None],
    ) -> None:
        self._config = config
        self._engine_reason = engine_reason
        self._metrics_socket = metrics_socket
        self._lane_port = lane_port
        self._relay = relay
        self._on_event = on_event
        rows = (config.frontends or 1) + 1
        self._metrics = ServerMetrics(rows - 1, config.devices)
        self._arena = Arena(config.staging_bytes)
        self._credentials = CredentialFiles(config)
        self._crashes = CrashHistory(config.state_dir)
        # By device, its latest worker.
        self._worker_infos: dict[int, WorkerInfo] = {}
        self._frontends = [ProcessSlot("a front end", row, start_at=math.inf) for row in range(rows - 1)]
        self._job_scheduler = ProcessSlot("the job scheduler", rows - 1, start_at=math.inf)
        # The processes that send tasks to the workers.
        self._senders = [*self._frontends, self._job_scheduler]
        self._workers = [
            _WorkerSlot("the worker", rows + index, device=device, warm=warm)
            for index, device in enumerate(config.devices)
        ]
        has_monitor = metrics_socket is not None or config.health_listen != "off"
        self._monitor = ProcessSlot("the monitor", rows + len(self._workers), start_at=0 if has_monitor else math.inf)
        self._slots = [*self._workers, self._monitor, *self._senders]
        # Children that have been killed and replaced, but have not yet exited.
        self._unreaped: list[ChildProcess] = []
        self._started = self._stopping = False
        self._last_poll = time.monotonic()

    def start_children(self) -> None:
        self._credentials.refresh(should_log=True)
        for slot in self._slots:
            if slot.child is None and slot.start_at <= time.monotonic():
                try:
                    self._metrics.pids[slot.index] = self._start(slot).pid
                except OSError as error:
                    log.error(
                        "%s cannot be started: %s; trying again in %g s", slot.name, error, slot.schedule_restart()
                    )

    def poll(self) -> None:
        by_socket = {slot.child.control: (slot, slot.child) for slot in self._slots if slot.child}
        is_reaping = any(slot.exit and not slot.exit.reason for slot in self._slots)
        tick = _REAPING_TICK_SECONDS if is_reaping else _TICK_SECONDS
        for control in select.select(list(by_socket), [], [], tick)[0]:
            slot, child = by_socket[control]
            try:
                messages = child.receive()
            except ConnectionError:
                self._stop(slot, child, hung=False)
            else:
                for message in messages:
                    self._on_message(slot, message)
        # The elapsed time is capped, so that no child seems hung after the whole server was paused.
        now = time.monotonic()
        elapsed, self._last_poll = min(now - self._last_poll, 10 * _TICK_SECONDS), now
        for slot in self._slots:
            if slot.child and self._is_hung(slot, elapsed):
                self._stop(slot, slot.child, hung=True)
            if slot.exit:
                self._reap(slot, slot.exit)
        self._unreaped = [child for child in self._unreaped if child.wait(0) is None]
        self._metrics.dropped_log_lines.set(self._relay.dropped_lines)

    def drain(self) -> None:
        self._stopping = True
        self._update_health()
        if not self._started:
            return
        log.info("stopping, once the requests in progress have finished")
        for slot in self._senders:
            slot.send(Drain())
        deadline = time.monotonic() + self._config.drain_seconds + _EXIT_SECONDS
        while any(slot.child for slot in self._frontends) and time.monotonic() < deadline:
            self.poll()

    def stop_all(self) -> None:
        children = [(slot, slot.child) for slot in self._slots if slot.child]
        children += [(slot, slot.exit.child) for slot in self._slots if slot.exit]
        for _, child in children:
            child.disconnect()
        deadline = time.monotonic() + _EXIT_SECONDS
        for slot, child in children:
            # A child that is not ready is not reading its socket, so it is killed at once.
            if child.wait(deadline - time.monotonic() if slot.ready else 0) is None:
                child.kill()
                child.wait(_EXIT_SECONDS)

    def _start(self, slot: ProcessSlot) -> ChildProcess:
        config, metrics = self._config, self._metrics
        if isinstance(slot, _WorkerSlot):
            device_metrics = metrics.devices[slot.device]
            metrics.reset_worker(slot.device)
            device_metrics.heartbeat.idle(startup.DEVICE_OPEN_SECONDS)
            descriptors = (device_metrics.block.descriptor, self._arena.descriptor, metrics.block.descriptor)
            child = slot.start(partial(exec_worker, descriptors))
            rest = (self._engine_reason, slot.warm, self._crashes.quarantines(), slot.preload_seconds)
            child.send(WorkerConfig(config, slot.device, descriptors, *rest))
        elif slot is self._monitor:
            child = slot.start(partial(monitor.run, config, metrics, self._metrics_socket))
        else:
            run = job_scheduler.run if slot is self._job_scheduler else frontend.run
            inherited = InheritedState(
                config, metrics, self._arena, self._credentials, self._worker_infos, self._lane_port
            )
            child = slot.start(partial(run, inherited, slot.index))
            for worker in self._workers:
                self._connect(slot, worker)
                if worker.exit:
                    child.send(WorkerStuck(worker.device, "the worker is being replaced"))
            child.send(Listen())
        return child

    def _connect(self, sender: ProcessSlot, worker: _WorkerSlot) -> None:
        if sender.child and worker.ready:
            for slot, end in zip((worker, sender), socket.socketpair(), strict=True):
                with end:
                    slot.send(Connect(sender.index, self._worker_infos[worker.device]), end.fileno())

    def _on_message(self, slot: ProcessSlot, message: object) -> None:
        if isinstance(message, Failed):
            slot.failure = message
        elif isinstance(message, Cleared):
            self._broadcast(self._crashes.clear(message.key))
        elif isinstance(message, WorkerInfo):
            # A replacement never falls back to another engine.
            self._config = replace(self._config, engine=message.engine.name)
            self._worker_infos[message.device], self._engine_reason = message, message.engine_reason
            self._metrics.devices[message.device].worker_info.write(json.dumps(asdict(message)))
        elif isinstance(message, Warmed) and isinstance(slot, _WorkerSlot):
            slot.warm = slot.warm[1:]
            if slot is self._workers[0]:
                self._on_event(message)
        elif isinstance(message, Ready):
            slot.ready = True
            if isinstance(slot, _WorkerSlot):
                self._on_worker_ready(slot)
            elif not self._started and all(each.ready for each in self._senders):
                self._on_all_ready()
            self._update_health()

    def _on_worker_ready(self, worker: _WorkerSlot) -> None:
        worker.preload_seconds = _LATER_PRELOAD_SECONDS
        for sender in self._senders:
            self._connect(sender, worker)
        self._metrics.devices[worker.device].up.set(1)
        if self._started:
            log.info("the worker has been replaced", extra=logs.fields(device=worker.device))
        elif all(each.ready for each in self._workers):
            for sender in self._senders:
                sender.start_at = 0

    def _on_all_ready(self) -> None:
        self._started, config = True, self._config
        self._update_health()
        metrics = "off" if config.metrics_listen == "off" else f"on {config.metrics_listen}"
        lanes = f"on port {self._lane_port.number}" if self._lane_port else "off"
        log.info("serving on %s, with metrics %s and TCP lanes %s", config.listen, metrics, lanes)
        addresses = (config.listen, config.metrics_listen, config.health_listen)
        self._on_event(Listening(*addresses, config.engine, self._engine_reason))

    def _is_hung(self, slot: ProcessSlot, elapsed: float) -> bool:
        seconds = self._config.hang_seconds
        if isinstance(slot, _WorkerSlot):
            heartbeat = self._metrics.devices[slot.device].heartbeat
            return slot.is_hung(heartbeat.beat, elapsed, seconds + heartbeat.allowance)
        beat = self._metrics.monitor_heartbeat[0] if slot is self._monitor else self._metrics.heartbeats[slot.index]
        return slot.is_hung(beat, elapsed, max(seconds, _MIN_HANG_SECONDS))

    def _stop(self, slot: ProcessSlot, child: ChildProcess, hung: bool) -> None:
        slot.stop(child, hung)
        self._update_health()
        if isinstance(slot, _WorkerSlot):
            self._metrics.devices[slot.device].up.set(0)

    def _reap(self, slot: ProcessSlot, exit: PendingExit) -> None:
        """Handles a child's exit. A worker's buffers and device are reused only once it has exited."""
        status = exit.child.wait(0)
        details: dict[str, object] = {}
        if exit.reason is None:
            if status is None and time.monotonic() < exit.deadline:
                return
            exit.child.kill()
            exit.reason = slot.exit_reason(exit.hung, status)
            details = self._record_exit(slot, exit.reason, exit.was_ready)
            if status is None and isinstance(slot, _WorkerSlot):
                message = "%s, and SIGKILL has not ended it; its device is out of service until process %d has gone"
                log.error(message, exit.reason.cause, exit.child.pid, extra=logs.fields(**details))
                for sender in self._senders:
                    sender.send(WorkerStuck(slot.device, exit.reason.cause))
        if isinstance(slot, _WorkerSlot):
            if status is None:
                return
            details["device"] = slot.device
            self._metrics.reset_worker(slot.device)
            for sender in self._senders:
                sender.send(WorkerExited(slot.device, exit.reason.cause))
        elif status is None:
            self._unreaped.append(exit.child)
        slot.exit, self._metrics.pids[slot.index] = None, 0
        if not self._stopping:
            log.error(
                "%s; starting another in %g s", exit.reason.cause, slot.schedule_restart(), extra=logs.fields(**details)
            )

    def _record_exit(self, slot: ProcessSlot, reason: ExitReason, was_ready: bool) -> dict[str, object]:
        """Counts a child's end, and returns what to log. Raises if that end means that the server cannot start."""
        details: dict[str, object] = {}
        if isinstance(slot, _WorkerSlot):
            details = self._on_worker_exit(slot, reason, was_ready)
        if self._stopping:
            return details
        # A problem that crashes the worker during warm-up will be quarantined, so another start is worth trying.
        if not (self._started or details.get("problem")):
            several = isinstance(slot, _WorkerSlot) and len(self._workers) > 1
            raise StartupError(f"device {details['device']}: {reason.cause}" if several else reason.cause)
        if slot in self._frontends:
            self._metrics.frontend_restarts.add(1)
        return details

    def _on_worker_exit(self, worker: _WorkerSlot, reason: ExitReason, was_ready: bool) -> dict[str, object]:
        """Counts the exit and blames the problem that was running. Returns what to log."""
        device_metrics = self._metrics.devices[worker.device]
        device_metrics.exits[reason.kind].add(1)
        details: dict[str, object] = {"device": worker.device}
        if activity := device_metrics.heartbeat.activity:
            request_id = device_metrics.heartbeat.request_id.read()
            details |= {"problem": activity.problem, "algorithm_id": activity.algorithm_id, "request_id": request_id}
            # The workers are told before any client, which would take the problem to the next device.
            self._broadcast(self._crashes.blame(activity, killed=reason.kind == "killed"))
        if not was_ready:
            # The cached plans together may be what ended it.
            worker.preload_seconds = 0.0
        return details

    def _broadcast(self, quarantine: Quarantine) -> None:
        for worker in self._workers:
            worker.send(quarantine)

    def _update_health(self) -> None:
        is_available = all(any(slot.ready for slot in slots) for slots in (self._workers, self._frontends))
        self._metrics.serving.set(is_available and self._started and not self._stopping)
