"""Keeps the workers, front ends, clerk and monitor running. It never touches a GPU, so no fault can reach it."""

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
from convserve.server.common.credentials import Credentials
from convserve.server.common.errors import StartupError
from convserve.server.faults.history import Faults, Verdict
from convserve.server.frontend import server as frontend
from convserve.server.ipc.arena import Arena
from convserve.server.ipc.messages import (
    Cleared,
    Drain,
    Facts,
    Failed,
    Gone,
    Join,
    Listen,
    Orders,
    Ready,
    Shapes,
    Stuck,
    Warmed,
)
from convserve.server.jobs import scheduler as job_scheduler
from convserve.server.metrics.registry import Metrics
from convserve.server.requests.app import Estate
from convserve.server.supervisor import monitor, ports, startup
from convserve.server.supervisor.child import Child, become_worker
from convserve.server.supervisor.log_relay import LogRelay
from convserve.server.supervisor.slots import Ending, Exit, Post

_TICK_SECONDS, _REAPING_TICK_SECONDS = 0.05, 0.002
# A replacement has clients waiting for it.
_FIRST_PRELOAD_SECONDS, _LATER_PRELOAD_SECONDS = 20.0, 2.0
# For every child but a worker, since --hang-seconds may be set low for the workers' sake.
_LEAST_HANG_SECONDS = 10.0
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
    config: Config, warm: Shapes, must_stop: Callable[[], bool], on_news: Callable[[Listening | Warmed], None]
) -> None:
    """Returns once `must_stop` has held and every child has ended. `on_news` hears the first worker's warming."""
    os.umask(0o077)
    # Otherwise gRPC logs every failed handshake, in a format of its own.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    relay = LogRelay()
    with relay.running(), ExitStack() as held:
        config = startup.reserve(config.fitted_to_host(), held)
        metrics_socket, metrics_listen = ports.listen_for_metrics(config.metrics_listen, held)
        config, engine_reason = startup.survey(replace(config, metrics_listen=metrics_listen))
        supervisor = _Supervisor(config, engine_reason, warm, metrics_socket, relay, on_news)
        held.callback(supervisor.dismiss_all)
        while not must_stop():
            supervisor.fill_posts()
            supervisor.attend()
        supervisor.drain()


@dataclass(eq=False)
class _WorkerPost(Post):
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
        relay: LogRelay,
        on_news: Callable[[Listening | Warmed], None],
    ) -> None:
        self._config = config
        self._engine_reason = engine_reason
        self._metrics_socket = metrics_socket
        self._relay = relay
        self._on_news = on_news
        rows = (config.frontends or 1) + 1
        self._metrics = Metrics(rows, config.devices)
        self._arena = Arena(config.staging_bytes)
        self._credentials = Credentials(config)
        self._faults = Faults(config.state_dir)
        # Of each device's latest worker.
        self._facts: dict[int, Facts] = {}
        self._frontends = [Post("a front end", row, due=math.inf) for row in range(rows - 1)]
        self._clerk = Post("the clerk", rows - 1, due=math.inf)
        # Those that send tasks to the workers.
        self._senders = [*self._frontends, self._clerk]
        self._workers = [
            _WorkerPost("the worker", rows + index, device=device, warm=warm)
            for index, device in enumerate(config.devices)
        ]
        has_monitor = metrics_socket is not None or config.health_listen != "off"
        self._monitor = Post("the monitor", rows + len(self._workers), due=0 if has_monitor else math.inf)
        self._posts = [*self._workers, self._monitor, *self._senders]
        # Killed and replaced, but not yet gone.
        self._unreaped: list[Child] = []
        self._started = self._stopping = False
        self._looked = time.monotonic()

    def fill_posts(self) -> None:
        self._credentials.refresh(tells=True)
        for post in self._posts:
            if post.child is None and post.due <= time.monotonic():
                try:
                    self._metrics.pids[post.index] = self._fill(post).pid
                except OSError as error:
                    log.error("%s cannot be started: %s; trying again in %g s", post.name, error, post.postpone())

    def attend(self) -> None:
        by_socket = {post.child.control: (post, post.child) for post in self._posts if post.child}
        is_reaping = any(post.exit and not post.exit.ending for post in self._posts)
        tick = _REAPING_TICK_SECONDS if is_reaping else _TICK_SECONDS
        for control in select.select(list(by_socket), [], [], tick)[0]:
            post, child = by_socket[control]
            try:
                messages = child.receive()
            except ConnectionError:
                self._vacate(post, child, hung=False)
            else:
                for message in messages:
                    self._hear(post, message)
        # If the whole server was paused, nobody has hung.
        now = time.monotonic()
        elapsed, self._looked = min(now - self._looked, 10 * _TICK_SECONDS), now
        for post in self._posts:
            if post.child and self._hangs(post, elapsed):
                self._vacate(post, post.child, hung=True)
            if post.exit:
                self._reap(post, post.exit)
        self._unreaped = [child for child in self._unreaped if child.wait(0) is None]
        self._metrics.dropped_log_lines.set(self._relay.dropped_lines)

    def drain(self) -> None:
        self._stopping = True
        self._show_health()
        if not self._started:
            return
        log.info("stopping, once the requests in progress have finished")
        for post in self._senders:
            post.tell(Drain())
        deadline = time.monotonic() + self._config.drain_seconds + _EXIT_SECONDS
        while any(post.child for post in self._frontends) and time.monotonic() < deadline:
            self.attend()

    def dismiss_all(self) -> None:
        children = [(post, post.child) for post in self._posts if post.child]
        children += [(post, post.exit.child) for post in self._posts if post.exit]
        for _, child in children:
            child.dismiss()
        deadline = time.monotonic() + _EXIT_SECONDS
        for post, child in children:
            # One that is not ready is not reading its socket.
            if child.wait(deadline - time.monotonic() if post.ready else 0) is None:
                child.kill()
                child.wait(_EXIT_SECONDS)

    def _fill(self, post: Post) -> Child:
        config, metrics = self._config, self._metrics
        if isinstance(post, _WorkerPost):
            board = metrics.devices[post.device]
            board.vacate()
            board.recorder.rest(startup.OPENING_SECONDS)
            descriptors = (board.ledger.descriptor, self._arena.descriptor)
            child = post.fill(partial(become_worker, descriptors))
            rest = (self._engine_reason, post.warm, self._faults.verdicts(), post.preload_seconds)
            child.send(Orders(config, post.device, descriptors, *rest))
        elif post is self._monitor:
            child = post.fill(partial(monitor.run, config, metrics, self._metrics_socket))
        else:
            run = job_scheduler.run if post is self._clerk else frontend.run
            child = post.fill(
                partial(run, Estate(config, metrics, self._arena, self._credentials, self._facts), post.index)
            )
            for worker in self._workers:
                self._join(post, worker)
                if worker.exit:
                    child.send(Stuck(worker.device, "the worker is being replaced"))
            child.send(Listen())
        return child

    def _join(self, sender: Post, worker: _WorkerPost) -> None:
        if sender.child and worker.ready:
            for post, end in zip((worker, sender), socket.socketpair(), strict=True):
                with end:
                    post.tell(Join(sender.index, self._facts[worker.device]), end.fileno())

    def _hear(self, post: Post, message: object) -> None:
        if isinstance(message, Failed):
            post.failure = message
        elif isinstance(message, Cleared):
            self._announce(self._faults.clear(message.key))
        elif isinstance(message, Facts):
            # A replacement never falls back to another engine.
            self._config = replace(self._config, engine=message.identity.name)
            self._facts[message.device], self._engine_reason = message, message.engine_reason
            self._metrics.devices[message.device].facts.write(json.dumps(asdict(message)))
        elif isinstance(message, Warmed) and isinstance(post, _WorkerPost):
            post.warm = post.warm[1:]
            if post is self._workers[0]:
                self._on_news(message)
        elif isinstance(message, Ready):
            post.ready = True
            if isinstance(post, _WorkerPost):
                self._welcome(post)
            elif not self._started and all(each.ready for each in self._senders):
                self._open()
            self._show_health()

    def _welcome(self, worker: _WorkerPost) -> None:
        worker.preload_seconds = _LATER_PRELOAD_SECONDS
        for sender in self._senders:
            self._join(sender, worker)
        self._metrics.devices[worker.device].up.set(1)
        if self._started:
            log.info("the worker has been replaced", extra=logs.fields(device=worker.device))
        elif all(each.ready for each in self._workers):
            for sender in self._senders:
                sender.due = 0

    def _open(self) -> None:
        self._started, config = True, self._config
        self._show_health()
        metrics = "off" if config.metrics_listen == "off" else f"on {config.metrics_listen}"
        log.info("serving on %s, with metrics %s", config.listen, metrics)
        addresses = (config.listen, config.metrics_listen, config.health_listen)
        self._on_news(Listening(*addresses, config.engine, self._engine_reason))

    def _hangs(self, post: Post, elapsed: float) -> bool:
        seconds = self._config.hang_seconds
        if isinstance(post, _WorkerPost):
            recorder = self._metrics.devices[post.device].recorder
            return post.hangs(recorder.pulse, elapsed, seconds + recorder.allowance)
        pulse = self._metrics.monitor_pulse[0] if post is self._monitor else self._metrics.pulses[post.index]
        return post.hangs(pulse, elapsed, max(seconds, _LEAST_HANG_SECONDS))

    def _vacate(self, post: Post, child: Child, hung: bool) -> None:
        post.vacate(child, hung)
        self._show_health()
        if isinstance(post, _WorkerPost):
            self._metrics.devices[post.device].up.set(0)

    def _reap(self, post: Post, exit: Exit) -> None:
        """A worker's buffers and device are used again only once it has gone, however long that takes."""
        status, details = exit.child.wait(0), dict[str, object]()
        if exit.ending is None:
            if status is None and time.monotonic() < exit.deadline:
                return
            exit.child.kill()
            exit.ending = post.ending(exit.hung, status)
            details = self._record(post, exit.ending, exit.was_ready)
            if status is None and isinstance(post, _WorkerPost):
                message = "%s, and SIGKILL has not ended it; its device is out of service until process %d has gone"
                log.error(message, exit.ending.cause, exit.child.pid, extra=logs.fields(**details))
                for sender in self._senders:
                    sender.tell(Stuck(post.device, exit.ending.cause))
        if isinstance(post, _WorkerPost):
            if status is None:
                return
            details["device"] = post.device
            self._metrics.devices[post.device].vacate()
            for sender in self._senders:
                sender.tell(Gone(post.device, exit.ending.cause))
        elif status is None:
            self._unreaped.append(exit.child)
        post.exit, self._metrics.pids[post.index] = None, 0
        if not self._stopping:
            log.error("%s; starting another in %g s", exit.ending.cause, post.postpone(), extra=logs.fields(**details))

    def _record(self, post: Post, ending: Ending, was_ready: bool) -> dict[str, object]:
        """Counts a child's end, and returns what to log. Raises if that end means that the server cannot start."""
        details: dict[str, object] = {}
        if isinstance(post, _WorkerPost):
            details = self._examine(post, ending, was_ready)
        if self._stopping:
            return details
        # A problem that ends the worker while it warms will be refused, so that much is worth another start.
        if not (self._started or details.get("problem")):
            several = isinstance(post, _WorkerPost) and len(self._workers) > 1
            raise StartupError(f"device {details['device']}: {ending.cause}" if several else ending.cause)
        self._metrics.frontend_restarts.add(post in self._frontends)
        return details

    def _examine(self, worker: _WorkerPost, ending: Ending, was_ready: bool) -> dict[str, object]:
        """Returns what to log."""
        board = self._metrics.devices[worker.device]
        board.endings[ending.kind].add(1)
        details: dict[str, object] = {"device": worker.device}
        if activity := board.recorder.activity:
            request_id = board.recorder.request_id.read()
            details |= {"problem": activity.problem, "algorithm_id": activity.algorithm_id, "request_id": request_id}
            # Before any client hears of it, and takes the problem to the next device.
            self._announce(self._faults.blame(activity, killed=ending.kind == "killed"))
        if not was_ready:
            # The cached plans together may be what ended it.
            worker.preload_seconds = 0.0
        return details

    def _announce(self, verdict: Verdict) -> None:
        for worker in self._workers:
            worker.tell(verdict)

    def _show_health(self) -> None:
        staffed = all(any(post.ready for post in posts) for posts in (self._workers, self._frontends))
        self._metrics.serving.set(staffed and self._started and not self._stopping)
