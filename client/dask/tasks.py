"""The tasks that run on Dask workers. Each process caches its clients, and keeps its filters on the server."""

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

_MAX_CLIENTS, _MAX_FILTERS = 8, 16

DigestAndArray = tuple[str, Array]
Index = tuple[slice, ...]


@dataclass(frozen=True)
class ServerSpec:
    """The arguments of `connect`, unparsed, because each worker reads its own variables and files."""

    addresses: str | tuple[str, ...] | None
    options: tuple[tuple[str, Any], ...]

    def __repr__(self) -> str:
        # Dask logs a failed task's arguments, and the options may hold a token.
        return f"ServerSpec({self.addresses!r})"


@dataclass(frozen=True)
class Gather:
    """Assembles a tile and its halo from pieces of the blocks that it overlaps. The rest is zeros."""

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
    servers: ServerSpec
    keywords: Mapping[str, Any]

    def __call__(self, first: Array, second: Array | DigestAndArray, bias: DigestAndArray | None = None) -> Array:
        cache = _caches.get(os.getpid()) or _caches.setdefault(os.getpid(), _ProcessCache())
        client = cache.client(self.servers)
        if self.op == "wgrad":
            dw: Array = client.wgrad(first, second, **self.keywords)
            return dw.astype(np.complex128 if dw.dtype.kind == "c" else np.float64)[None]
        w = cache.resident(client, *second)
        resident_bias = cache.resident(client, *bias) if bias else None
        result: Array = getattr(client, self.op)(first, w, bias=resident_bias, **self.keywords)
        return result


def copy_slice(index: Index, block: Array) -> Array:
    """A view would keep the halo's whole block in memory."""
    return np.array(as_array("an operand", block[index]))


def with_digest(array: Array) -> DigestAndArray:
    """Identifies a filter by its content, since its name in the graph may outlast a change to its file."""
    array = as_array("the filter or bias", array)
    digest = hashlib.sha256(f"{array.dtype.name} {array.shape}".encode())
    for chunk in chunks_of(array):
        digest.update(chunk)
    return digest.hexdigest(), array


class _ProcessCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        # In both, the most recently used entry comes last.
        self._clients: dict[ServerSpec, Client] = {}
        self._filters: dict[tuple[Client, str], RemoteTensor] = {}

    def client(self, servers: ServerSpec) -> Client:
        with self._lock:
            if not (client := self._clients.pop(servers, None)):
                options: Any = dict(servers.options)
                config = parse_config(servers.addresses, options)
                client = Client(replace(config, addresses=_nearest_first(config.addresses), in_order=True))
            _lru_insert(self._clients, servers, client, _MAX_CLIENTS)
            return client

    def resident(self, client: Client, digest: str, array: Array) -> RemoteTensor:
        with self._lock:
            tensor = self._filters.pop((client, digest), None) or client.put(array, restore=True)
            _lru_insert(self._filters, (client, digest), tensor, _MAX_FILTERS)
            return tensor


# By process id.
_caches: dict[int, _ProcessCache] = {}


def _lru_insert(entries: dict[Any, Any], key: Any, value: Any, limit: int) -> None:
    entries[key] = value
    if len(entries) > limit:
        del entries[next(iter(entries))]


def _nearest_first(addresses: tuple[str, ...]) -> tuple[str, ...]:
    """This host's addresses, and then the others. Each worker rotates both groups, to spread the load."""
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
