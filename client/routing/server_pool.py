"""A client's servers: which of them takes a call, and what happens when that fails."""

import itertools
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from convserve.client.calls.remote_tensor import Leases
from convserve.client.common.cancellation import cancellable_sleep
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.transport.base import NotRetryableError
from convserve.client.transport.connection import Connection
from convserve.core.errors import (
    ConvError,
    DeadlineExceededError,
    OverloadedError,
    ProgramNotFoundError,
    UnavailableError,
)
from convserve.protos.v1 import convserve_pb2 as pb

_Result = TypeVar("_Result")

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5
_PROBE_INTERVAL_SECONDS, _PROBE_SECONDS = 1.0, 2.0


class ElsewhereError(UnavailableError):
    """It says nothing of the server that the call was for."""


class Server:
    def __init__(self, address: str, settings: ClientConfig) -> None:
        self.address = address
        self.connection = Connection(address, settings)
        self.leases = Leases(self.connection)
        # A token for each call in progress, since a list's own operations need no lock.
        self.calls: list[int] = []
        # It gets no call that another server could take, until a probe finds it serving.
        self.is_down = False
        self._next_probe = 0.0

    def mark_down(self) -> None:
        self.is_down, self._next_probe = True, time.monotonic() + _PROBE_INTERVAL_SECONDS

    def answers(self, deadline: Deadline) -> "Server":
        self.connection.channel.unary("Info", pb.InfoRequest(), pb.InfoReply, deadline)
        return self

    def probe_if_due(self) -> None:
        """On a thread, since a host that has vanished would hold a call up for seconds."""
        if self.is_down and time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + _PROBE_SECONDS + _PROBE_INTERVAL_SECONDS
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                threading.Thread(target=self._probe, name="convserve-probe", daemon=True).start()

    def _probe(self) -> None:
        with suppress(ConvError):
            self.is_down = not self.connection.channel.is_serving(_PROBE_SECONDS)
        self._next_probe = time.monotonic() + _PROBE_INTERVAL_SECONDS


class Fleet:
    def __init__(self, settings: ClientConfig) -> None:
        self.settings = settings
        self.servers = [Server(address, settings) for address in settings.addresses]
        self._turns = itertools.count()
        # By process id. Where results are kept, so that a client's tensors meet on one server.
        self._homes: dict[int, Server] = {}

    def pick(self, avoiding: Sequence[Server] = ()) -> Server:
        """The one with the fewest of this client's calls. Equals take turns."""
        if len(self.servers) == 1:
            return self.servers[0]
        usable = self._usable(avoiding)
        if self.settings.in_order:
            return usable[0]
        # Short-lived processes must not all begin with the first.
        turn = (next(self._turns) + os.getpid()) % len(usable)
        return min(usable[turn:] + usable[:turn], key=lambda server: len(server.calls))

    def home(self, avoiding: Sequence[Server] = ()) -> Server:
        if len(self.servers) == 1:
            return self.servers[0]
        home = self._homes.get(os.getpid())
        if home is None or home.is_down or home in avoiding:
            before, home = home, self.pick(avoiding)
            self._homes = {os.getpid(): home} if before else self._homes
            home = self._homes.setdefault(os.getpid(), home)
        return home

    def persist(
        self,
        choose: Callable[[Sequence[Server]], Server],
        work: Callable[[Server, Deadline], _Result],
        timeout: float | None,
    ) -> _Result:
        """`choose` is told which servers have just failed."""
        deadline, failed, patience = Deadline.after(timeout or self.settings.timeout), list[Server](), None
        server = choose(failed)
        while True:
            server.calls.append(0)
            try:
                outcome = work(server, deadline)
            except DeadlineExceededError as error:
                if error.request_id is None:
                    server.mark_down()
                raise
            except ProgramNotFoundError:
                # While a program is being loaded, some servers have it and some do not.
                failed.append(server)
                if (following := choose(failed)) in failed or following.is_down:
                    raise
            except (OverloadedError, UnavailableError) as error:
                if isinstance(error, UnavailableError) and not isinstance(error, ElsewhereError):
                    server.mark_down()
                if isinstance(error, NotRetryableError):
                    raise
                patience = patience or _Patience(self.settings.retry_seconds, deadline)
                failed.append(server)
                if (following := choose(failed)) in failed:
                    # An address that has never answered is likelier wrong than restarting.
                    if not (any(each.connection.channel.has_answered for each in failed) and patience.pause()):
                        raise
                    failed.clear()
                    following = choose(failed)
            else:
                server.is_down = False
                return outcome
            finally:
                server.calls.pop()
            server = following

    def ask(self, method: str, request: Any, reply_type: Any, timeout: float | None) -> Any:
        """A unary call to the first server that is up."""
        return self.persist(
            self._first,
            lambda server, deadline: server.connection.channel.unary(method, request, reply_type, deadline),
            timeout,
        )

    def ask_all(self, method: str, request: Any, reply_type: Any, timeout: float | None) -> Any:
        """The same, and then to the others that are up, for its effect there."""

        def work(first: Server, deadline: Deadline) -> Any:
            reply = first.connection.channel.unary(method, request, reply_type, deadline)
            for server in self.servers:
                if server is not first and not server.is_down:
                    with suppress(OverloadedError, UnavailableError):
                        server.connection.channel.unary(method, request, reply_type, deadline)
            return reply

        return self.persist(self._first, work, timeout)

    def ask_one(self, server: Server, method: str, request: Any, reply_type: Any, timeout: float | None) -> Any:
        return self.persist(
            lambda failed: server,
            lambda _, deadline: server.connection.channel.unary(method, request, reply_type, deadline),
            timeout,
        )

    def on_each(self, work: Callable[[Server, Deadline], _Result], timeout: float | None) -> list[_Result]:
        """A server that fails keeps none of the others from their turn."""
        outcomes, failures = [], []
        for server in self.servers:
            try:
                outcomes.append(self.persist(lambda failed: server, work, timeout))  # noqa: B023
            except ConvError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return outcomes

    def usable_first(self) -> list[Server]:
        return sorted(self.servers, key=lambda server: server.is_down)

    def close(self) -> None:
        for server in self.servers:
            server.leases.close()
            server.connection.close()

    def _first(self, avoiding: Sequence[Server]) -> Server:
        return self._usable(avoiding)[0]

    def _usable(self, avoiding: Sequence[Server]) -> list[Server]:
        if len(self.servers) > 1:
            for server in self.servers:
                server.probe_if_due()
        untried = [server for server in self.servers if server not in avoiding] or self.servers
        return [server for server in untried if not server.is_down] or untried


class _Patience:
    """From a call's first failure."""

    def __init__(self, seconds: float, deadline: Deadline) -> None:
        self._until = min(time.monotonic() + seconds, deadline.expires_at or float("inf"))
        self._pause = _FIRST_PAUSE_SECONDS

    def pause(self) -> bool:
        """False, at once, if the time would run out. It is uneven, so that clients do not all return together."""
        # Not from the module's own generator, which belongs to the user's program.
        seconds = self._pause * random.SystemRandom().uniform(0.5, 1)
        if time.monotonic() + seconds >= self._until:
            return False
        self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        cancellable_sleep(seconds)
        return True
