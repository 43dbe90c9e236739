"""The worker's loop: it reads what the front ends ask, and gives the executor its turns.

It is one thread, so that a request waits for no handover and no other thread holds the interpreter.
"""

import logging
import os
import pickle
import selectors
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

from convserve.core.errors import ConvError, OverloadedError, UnavailableError
from convserve.core.framing import Inbox, framed
from convserve.server.engines.base import EngineError
from convserve.server.executor import Executor, Ticket
from convserve.server.regions import Region
from convserve.server.tasks import ARENA, Ask, Drain, Job, Open

log = logging.getLogger(__name__)

_task_from = lru_cache(maxsize=4096)(pickle.loads)


class Dispatcher:
    def __init__(
        self, executor: Executor, arena: Region, connections: Sequence[socket.socket], must_stop: Callable[[], bool]
    ) -> None:
        self._executor = executor
        self._must_stop = must_stop
        self._selector = selectors.DefaultSelector()
        self._peers = [_Peer(executor, arena, connection) for connection in connections]
        for peer in self._peers:
            self._selector.register(peer.connection, selectors.EVENT_READ, peer)
        self._draining = False
        _pin(executor, arena)

    def open(self, facts: Open) -> str | None:
        """Returns once every front end is listening, or with the reason why one cannot."""
        for peer in self._peers:
            peer.send(0, facts)
        while len(self._selector.get_map()) == len(self._peers) and not all(peer.reports for peer in self._peers):
            self._read(None)
        failures = (report for peer in self._peers for report in peer.reports or ["a front end ended as it started"])
        return next(filter(None, failures), None)

    def serve(self, spin_seconds: float) -> None:
        """Until every front end has drained and ended. After a request it polls for a moment, to stay quick."""
        executor = self._executor
        looked = spin_until = time.monotonic()
        while self._selector.get_map():
            now = time.monotonic()
            spinning = now < spin_until
            if self._read(0 if spinning else executor.patience):
                executor.work()
                spin_until = time.monotonic() + spin_seconds
            elif spinning and executor.patience:
                os.sched_yield()
            else:
                executor.work()
            # By the moment of the pass before, so that a renewal which a long task held up has been read.
            executor.tensors.expire(looked)
            looked = now
            if self._must_stop():
                self._drain("the server is stopping")

    def refuse_all(self, why: str) -> None:
        """When the device is lost."""
        self._drain(why)
        for peer in self._peers:
            peer.refuse(UnavailableError(why))
        while self._selector.get_map():
            self._read(None)

    def _read(self, patience: float | None) -> bool:
        ready = self._selector.select(patience)
        for key, _ in ready:
            try:
                key.data.read()
            except ConnectionError:
                self._selector.unregister(key.fileobj)
                key.data.refuse(UnavailableError("its front end has ended"))
                if not (self._draining or self._must_stop()):
                    log.critical("a front end has ended, so the worker must be replaced")
                    self._drain("the worker is being replaced")
        return bool(ready)

    def _drain(self, why: str) -> None:
        if not self._draining:
            self._draining = True
            for peer in self._peers:
                peer.send(0, Drain(why))


class _Peer:
    """One front end. Its tickets and regions are numbered by it."""

    def __init__(self, executor: Executor, arena: Region, connection: socket.socket) -> None:
        self.connection = connection
        self.reports: list[str | None] = []
        self._executor = executor
        self._inbox = Inbox(connection, wants_descriptors=True)
        self._regions = {ARENA: arena}
        self._tickets: dict[int, Ticket] = {}
        self._refusal: ConvError | None = None
        self._handlers: dict[int, Callable[..., None]] = {
            Ask.RUN: self._run,
            Ask.CANCEL: self._cancel,
            Ask.MAP: self._map,
            Ask.UNMAP: self._unmap,
            Ask.FREE: self._free,
            Ask.RENEW: self._renew,
            Ask.REPORT: lambda number, failure: self.reports.append(failure),
        }

    def read(self) -> None:
        for message in self._inbox.read():
            ask, number, *arguments = pickle.loads(message)
            if self._refusal is None:
                self._handlers[ask](number, *arguments)
            elif ask not in (Ask.CANCEL, Ask.UNMAP):
                self.send(number, self._refusal)

    def send(self, number: int, outcome: object) -> None:
        # `read` finds out that the front end has ended.
        with suppress(ConnectionError):
            self.connection.sendall(framed(pickle.dumps((number, outcome))))

    def refuse(self, error: ConvError) -> None:
        self._refusal = error
        while self._tickets:
            number, ticket = self._tickets.popitem()
            ticket.abandoned = True
            self.send(number, error)

    def _run(self, number: int, task: bytes, *fields: Any) -> None:
        job = Job(*fields)
        try:
            locations = [at if isinstance(at, str) else self._regions[at[0]].address + at[1] for at in job.places]
        except KeyError:
            self.send(number, OverloadedError("the worker could not map host memory for the request; try again"))
        else:
            self._tickets[number] = self._executor.submit(_task_from(task), job, locations, partial(self._done, number))

    def _done(self, number: int, outcome: Any) -> None:
        del self._tickets[number]
        # Plain tuples pickle several times faster than named ones.
        self.send(number, list(map(tuple, outcome)) if isinstance(outcome, list) else outcome)

    def _cancel(self, number: int) -> None:
        if number in self._tickets:
            self._tickets[number].cancel()

    def _map(self, number: int, region: int, nbytes: int, pin: bool) -> None:
        try:
            with open(self._inbox.take_descriptor(), "r+b", buffering=0) as file:
                self._regions[region] = Region(file.fileno(), nbytes)
        except OSError as error:
            self.send(number, OverloadedError(f"the worker cannot map host memory: {error}"))
            return
        if pin:
            _pin(self._executor, self._regions[region])
        self.send(number, True)

    def _unmap(self, number: int, region: int) -> None:
        """The front end asks only once no task of its own uses the region."""
        if mapped := self._regions.pop(region, None):
            self._executor.engine.unpin(mapped.address)

    def _free(self, number: int, ids: list[str]) -> None:
        for tensor_id in ids:
            self._executor.tensors.free(tensor_id)
        self.send(number, True)

    def _renew(self, number: int, ids: list[str]) -> None:
        self.send(number, [tensor_id for tensor_id in ids if not self._executor.tensors.renew(tensor_id)])


def _pin(executor: Executor, region: Region) -> None:
    try:
        executor.engine.pin(region.address, region.nbytes)
    except EngineError as error:
        log.warning("host memory cannot be pinned, so transfers will be slower: %s", error)
