"""The client that the adapters use when they are given none."""

import os
import threading

from convserve.client.api import Client, connect
from convserve.client.local_server import local

# By process id, because a thread that holds a lock during a fork does not exist in the child to release it.
_locks: dict[int, threading.Lock] = {}
_by_address: dict[str, Client] = {}


def default_client() -> Client:
    """A client of CONVSERVE_ADDRESS, or else of a local server that lasts until this process ends."""
    address = os.environ.get("CONVSERVE_ADDRESS", "")
    with _locks.setdefault(os.getpid(), threading.Lock()):
        if address not in _by_address:
            _by_address[address] = connect(address) if address else local()
        return _by_address[address]
