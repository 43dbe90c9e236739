"""The client that the adapters use when they are given none."""

import os
import threading

from convserve.client.api import Client, connect
from convserve.client.local_server import local

_lock = threading.Lock()
_by_address: dict[str, Client] = {}


def _unlock_in_child() -> None:
    """The thread that held the lock does not exist there."""
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_in_child)


def default_client() -> Client:
    """Of CONVSERVE_ADDRESS, or else of a local server that lasts until this process ends."""
    address = os.environ.get("CONVSERVE_ADDRESS", "")
    with _lock:
        if address not in _by_address:
            _by_address[address] = connect(address) if address else local()
        return _by_address[address]
