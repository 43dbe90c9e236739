"""A client's servers: load balancing, retries with back-off, and health probes."""

import itertools
import os
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from convserve.client.common.cancellation import cancellable_sleep
from convserve.client.common.config import ClientConfig
from convserve.client.common.deadline import Deadline
from convserve.client.routing.leases import LeaseKeeper
from convserve.client.transport.base import NotRetryableError
from convserve.client.transport.connection import Connection
from convserve.core import errors
from convserve.protos.v1 import convserve_pb2 as pb

_Result = TypeVar("_Result")

_MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.02, 0.5
_PROBE_INTERVAL_SECONDS, _PROBE_TIMEOUT_SECONDS = 1.0, 2.0


class OtherServerError(errors.UnavailableError):
    """A server that holds one of the operands is down. The server that the call was for may be healthy."""


class Server:
    def __init__(self, address: str, config: ClientConfig) -> None:
        self.address = address
        self.connection = Connection(address, config)
        self.channel = self.connection.channel
        self.leases = LeaseKeeper(self.connection)
        # One entry per call in progress. It is a list because append and pop, unlike +=, need no lock.
        self.in_flight: list[int] = []
        # A server that is down gets no call that another could take, until a probe finds it serving.
        self.is_down = False
        self._next_probe = 0.0

    def mark_down(self) -> None:
        self.is_down, self._next_probe = True, time.monotonic() + _PROBE_INTERVAL_SECONDS

    def ping(self, deadline: Deadline) -> "Server":
        self.channel.unary("Info", pb.InfoRequest(), pb.InfoReply, deadline)
        return self

    def probe_if_due(self) -> None:
        """The probe runs on a thread, since a host that has vanished would hold up the call for seconds."""
        if self.is_down and time.monotonic() >= self._next_probe:
            self._next_probe = time.monotonic() + _PROBE_TIMEOUT_SECONDS + _PROBE_INTERVAL_SECONDS
            with suppress(RuntimeError):  # Python starts no thread while it exits.
                threading.Thread(target=self._probe, name="convserve-probe", daemon=True).start()

    def _probe(self) -> None:
        with suppress(errors.ConvError):
            self.is_down = not self.channel.is_serving(_PROBE_TIMEOUT_SECONDS)
        self._next_probe = time.monotonic() + _PROBE_INTERVAL_SECONDS


class ServerPool:
    def __init__(self, config: ClientConfig) -> None:
        self.config = config
        self.servers = [Server(address, config) for address in config.addresses]
        self._round_robin = itertools.count()
        # By process id.
        self._homes: dict[int, Server] = {}

    def pick(self, failed: Sequence[Server] = ()) -> Server:
        """The server with the fewest of this client's calls in flight. Ties are broken round-robin."""
        if len(self.servers) == 1:
            return self.servers[0]
        usable = self._usable(failed)
        if self.config.in_order:
            return usable[0]
        # The process id keeps short-lived processes from all starting with the first server.
        start = (next(self._round_robin) + os.getpid()) % len(usable)
        return min(usable[start:] + usable[:start], key=lambda server: len(server.in_flight))

    def home(self, failed: Sequence[Server] = ()) -> Server:
        """The server for kept results, so that a client's resident tensors are all on one server."""
        if len(self.servers) == 1:
            return self.servers[0]
        home = self._homes.get(os.getpid())
        if home is None or home.is_down or home in failed:
            previous, home = home, self.pick(failed)
            if previous:
                self._homes = {os.getpid(): home}
            home = self._homes.setdefault(os.getpid(), home)
        return home

    def with_retries(
        self,
        choose: Callable[[Sequence[Server]], Server],
        work: Callable[[Server, Deadline], _Result],
        timeout: float | None,
    ) -> _Result:
        """Runs `work` until it succeeds or may not be retried. `choose` is given the servers that have just failed."""
        deadline = Deadline.after(timeout or self.config.timeout)
        failed, backoff = list[Server](), None
        server = choose(failed)
        while True:
            server.in_flight.append(0)
            try:
                result = work(server, deadline)
            except errors.DeadlineExceededError as error:
                if error.request_id is None:
                    server.mark_down()
                raise
            except errors.ProgramNotFoundError:
                # While a program is being loaded, some servers have it and some do not.
                failed.append(server)
                if (next_server := choose(failed)) in failed or next_server.is_down:
                    raise
            except (errors.OverloadedError, errors.UnavailableError) as error:
                if isinstance(error, errors.UnavailableError) and not isinstance(error, OtherServerError):
                    server.mark_down()
                if isinstance(error, NotRetryableError):
                    raise
                backoff = backoff or _Backoff(self.config.retry_seconds, deadline)
                failed.append(server)
                if (next_server := choose(failed)) in failed:
                    # An address that has never answered is likelier wrong than restarting.
                    if not (any(each.channel.has_answered for each in failed) and backoff.sleep()):
                        raise
                    failed.clear()
                    next_server = choose(failed)
            else:
                server.is_down = False
                return result
            finally:
                server.in_flight.pop()
            server = next_server

    def on_server(self, server: Server, work: Callable[[Server, Deadline], _Result], timeout: float | None) -> _Result:
        return self.with_retries(lambda failed: server, work, timeout)

    def unary(
        self, method: str, request: Any, reply_type: Any, timeout: float | None, server: Server | None = None
    ) -> Any:
        """An RPC to `server`, or by default to the first server that is up."""
        return self.with_retries(
            lambda failed: server or self._first(failed),
            lambda chosen, deadline: chosen.channel.unary(method, request, reply_type, deadline),
            timeout,
        )

    def broadcast(self, method: str, request: Any, reply_type: Any, timeout: float | None) -> Any:
        """An RPC to every server that is up. Returns the first one's reply, and skips others that are unavailable."""

        def work(first: Server, deadline: Deadline) -> Any:
            reply = first.channel.unary(method, request, reply_type, deadline)
            for server in self.servers:
                if server is not first and not server.is_down:
                    with suppress(errors.OverloadedError, errors.UnavailableError):
                        server.channel.unary(method, request, reply_type, deadline)
            return reply

        return self.with_retries(self._first, work, timeout)

    def on_each(self, work: Callable[[Server, Deadline], _Result], timeout: float | None) -> list[_Result]:
        """Runs `work` on every server, even after one has failed, and then raises the first failure."""
        results, failures = [], []
        for server in self.servers:
            try:
                results.append(self.on_server(server, work, timeout))
            except errors.ConvError as error:
                failures.append(error)
        if failures:
            raise failures[0]
        return results

    def close(self) -> None:
        for server in self.servers:
            server.leases.close()
            server.connection.close()

    def _first(self, failed: Sequence[Server]) -> Server:
        return self._usable(failed)[0]

    def _usable(self, failed: Sequence[Server]) -> list[Server]:
        if len(self.servers) > 1:
            for server in self.servers:
                server.probe_if_due()
        untried = [server for server in self.servers if server not in failed] or self.servers
        return [server for server in untried if not server.is_down] or untried


class _Backoff:
    """Growing delays between attempts, for up to `seconds` after a call's first failure."""

    def __init__(self, seconds: float, deadline: Deadline) -> None:
        self._until = min(time.monotonic() + seconds, deadline.expires_at or float("inf"))
        self._delay = _MIN_BACKOFF_SECONDS

    def sleep(self) -> bool:
        """Returns False, without sleeping, if the time would run out."""
        # Jitter keeps clients from retrying together. The global generator is left to the user's program.
        seconds = self._delay * random.SystemRandom().uniform(0.5, 1)
        if time.monotonic() + seconds >= self._until:
            return False
        self._delay = min(2 * self._delay, _MAX_BACKOFF_SECONDS)
        cancellable_sleep(seconds)
        return True
