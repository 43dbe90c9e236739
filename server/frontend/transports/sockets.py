"""Accepts the sockets of lanes, and interprets their errors."""

import asyncio
import logging
import socket
from collections.abc import Callable

from convserve.core.errors import ConvError, DeadlineExceededError
from convserve.server.metrics.request_log import abandonment

_ACCEPT_RETRY_SECONDS = 0.1

log = logging.getLogger(__name__)


async def accept_all(listener: socket.socket, on_connection: Callable[[socket.socket], None]) -> None:
    while True:
        try:
            connection, _ = await asyncio.get_running_loop().sock_accept(listener)
        except OSError as error:
            log.warning("a lane cannot be accepted: %s", error)
            await asyncio.sleep(_ACCEPT_RETRY_SECONDS)
        else:
            on_connection(connection)
            # A flood of connections must leave time for requests.
            await asyncio.sleep(0)


def failure_of(error: OSError, seconds_left: float) -> ConvError:
    """What a socket's error means for its request, which had this long until its deadline."""
    if isinstance(error, TimeoutError):
        return DeadlineExceededError("the lane has all but stopped for the server's stall_seconds limit")
    return abandonment(seconds_left)
