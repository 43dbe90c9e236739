"""Keeps a worker running. It never touches the GPU, because only a new process recovers from a device fault."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import IO, cast

from convserve.server.lifecycle import DRAIN_SECONDS, Failed, Orders, Ready, Warmed

_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 0.1, 10.0
# A worker that lasted this long was healthy, and its end starts no crash loop.
_HEALTHY_SECONDS = 30.0
_FRONTEND_EXIT_SECONDS = 5.0

log = logging.getLogger(__name__)


class StartupError(Exception):
    """The first worker never became ready."""


def supervise(orders: Orders, stop: threading.Event, on_message: Callable[[Ready | Warmed], None]) -> None:
    """Returns once `stop` is set and the worker has ended. `on_message` hears the first worker, on another thread."""
    backoff = _FIRST_BACKOFF_SECONDS
    while not stop.is_set():
        started = time.monotonic()
        worker = _Worker(orders, on_message if orders.generation == 0 else lambda message: None)
        ending = worker.wait(stop)
        if stop.is_set():
            return
        if worker.ready:
            # A replacement takes the same ports, and never falls back to another engine.
            ready = worker.ready
            config = replace(
                orders.config, listen=ready.listen, metrics_listen=ready.metrics_listen, engine=ready.engine
            )
            orders = replace(orders, config=config, engine_reason=ready.engine_reason, warm=())
        elif orders.generation == 0:
            raise StartupError(ending)
        else:
            # A cached plan may be what ended it.
            orders = replace(orders, config=replace(orders.config, preload_plans=0))
        if time.monotonic() - started > _HEALTHY_SECONDS:
            backoff = _FIRST_BACKOFF_SECONDS
        log.error("%s; starting another in %g s", ending, backoff)
        stop.wait(backoff)
        backoff = min(2 * backoff, _LONGEST_BACKOFF_SECONDS)
        orders = replace(orders, generation=orders.generation + 1)


class _Worker:
    def __init__(self, orders: Orders, on_message: Callable[[Ready | Warmed], None]) -> None:
        self.ready: Ready | None = None
        self._failure: str | None = None
        self._on_message = on_message
        command = [sys.executable, "-P", "-m", "convserve.server.worker"]
        # OpenBLAS's idle threads would spin for 0.1 s, on cores that the CPU engine's own threads need.
        environment = {"OPENBLAS_THREAD_TIMEOUT": "20", **os.environ}
        # The worker inherits the mask, so that Ctrl-C cannot interrupt its imports.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self._input = cast(IO[bytes], self._process.stdin)
        with suppress(BrokenPipeError):
            pickle.dump(orders, self._input)
            self._input.flush()
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def wait(self, stop: threading.Event) -> str:
        """Waits for the worker to end, or ends it when `stop` is set. Returns how it ended."""
        while self._listener.is_alive() and self._process.poll() is None and not stop.is_set():
            self._listener.join(0.05)
        with suppress(BrokenPipeError):
            self._input.close()
        try:
            self._process.wait(DRAIN_SECONDS + 5)
        except subprocess.TimeoutExpired:
            self._process.kill()
        status = self._process.wait()
        # Its front ends hold its output open, and the port that a replacement needs.
        self._listener.join(_FRONTEND_EXIT_SECONDS)
        how = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
        return self._failure or f"the worker {how}"

    def _listen(self) -> None:
        with cast(IO[bytes], self._process.stdout) as output, suppress(EOFError, pickle.UnpicklingError):
            while True:
                message = pickle.load(output)
                if isinstance(message, Failed):
                    self._failure = message.cause
                    continue
                if isinstance(message, Ready):
                    self.ready = message
                self._on_message(message)
