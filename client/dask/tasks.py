"""What runs in a Dask worker's tasks. Each process keeps its clients, and its filters on the server."""

import hashlib
import ipaddress
import os
import socket
import sys
import threading
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from convserve.client.api import Client
from convserve.client.calls.arrays import as_array, chunks_of
from convserve.client.calls.remote_tensor import RemoteTensor
from convserve.client.common.config import parse_config
from convserve.core.dtypes import Array, Shape

_MOST_CLIENTS, _MOST_FILTERS = 8, 16

# An array, after the digest that names it.
Labelled = tuple[str, Array]
Index = tuple[slice, ...]


@dataclass(frozen=True)
class Servers:
    """The arguments of `connect`. Each worker reads its own variables and files."""

    addresses: str | tuple[str, ...] | None
    options: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        # Dask logs a failed task's arguments, and the options may hold a token.
        return f"Servers({self.addresses!r})"


@dataclass(frozen=True)
class Gather:
    """A tile with its halo, from pieces of the blocks that it overlaps. The rest is zeros."""

    shape: Shape
    dtype: np.dtype[Any]
    places: Sequence[Index]

    def __call__(self, *pieces: Array) -> Array:
        if len(pieces) == 1 and pieces[0].shape == self.shape:
            return pieces[0]
        tile = np.zeros(self.shape, self.dtype)
        for place, piece in zip(self.places, pieces, strict=True):
            tile[place] = as_array("an operand", piece)
        return tile


@dataclass(frozen=True)
class Convolve:
    op: str
    servers: Servers
    keywords: Mapping[str, Any]

    def __call__(self, first: Array, second: Array | Labelled, bias: Labelled | None = None) -> Array:
        state = _state()
        client = state.client(self.servers)
        if self.op == "wgrad":
            dw: Array = client.wgrad(first, second, **self.keywords)
            return dw.astype(np.complex128 if dw.dtype.kind == "c" else np.float64)[None]
        w, resident_bias = (each and state.resident(client, *each) for each in (second, bias))
        result: Array = getattr(client, self.op)(first, w, bias=resident_bias, **self.keywords)
        return result


def cut(index: Index, block: Array) -> Array:
    """A copy, so that a halo does not keep its whole block in memory."""
    return np.array(as_array("an operand", block[index]))


def label(array: Array) -> Labelled:
    """By content, since a filter's name in the graph may outlast a change to its file."""
    array = as_array("the filter or bias", array)
    digest = hashlib.sha256(f"{array.dtype.name} {array.shape}".encode())
    for chunk in chunks_of(array):
        digest.update(chunk)
    return digest.hexdigest(), array


class _State:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # The latest used come last.
        self._clients: dict[Servers, Client] = {}
        self._filters: dict[tuple[Client, str], RemoteTensor] = {}

    def client(self, servers: Servers) -> Client:
        with self._lock:
            if not (client := self._clients.pop(servers, None)):
                options: Any = dict(servers.options)
                settings = parse_config(servers.addresses, options)
                client = Client(replace(settings, addresses=_nearest_first(settings.addresses), in_order=True))
            _remember(self._clients, servers, client, _MOST_CLIENTS)
            return client

    def resident(self, client: Client, digest: str, array: Array) -> RemoteTensor:
        with self._lock:
            tensor = self._filters.pop((client, digest), None) or client.put(array, restore=True)
            _remember(self._filters, (client, digest), tensor, _MOST_FILTERS)
            return tensor


# By process id.
_states: dict[int, _State] = {}


def _state() -> _State:
    return _states.get(os.getpid()) or _states.setdefault(os.getpid(), _State())


def _remember(recent: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    recent[key] = value
    if len(recent) > most:
        del recent[next(iter(recent))]


def _nearest_first(addresses: tuple[str, ...]) -> tuple[str, ...]:
    """Those of this host, and then the others. Workers start at different places in each group."""
    if len(addresses) == 1:
        return addresses
    near = tuple(filter(_is_on_this_host, addresses))
    groups, number = (near, tuple(each for each in addresses if each not in near)), _worker_number()
    return tuple(group[(number + index) % len(group)] for group in groups for index in range(len(group)))


def _is_on_this_host(address: str) -> bool:
    if address.startswith("unix:"):
        return True
    with suppress(OSError, UnicodeError, ValueError):
        for family, *_, where in socket.getaddrinfo(address.rpartition(":")[0].strip("[]"), 0, type=socket.SOCK_DGRAM):
            # Only an address of this host can be bound. Nothing is sent.
            with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.bind(where)
                return not ipaddress.ip_address(where[0]).is_multicast
    return False


def _worker_number() -> int:
    with suppress(KeyError, ValueError):
        name = sys.modules["distributed"].get_worker().name
        return int(name) if str(name).isdecimal() else zlib.crc32(str(name).encode())
    return os.getpid()
