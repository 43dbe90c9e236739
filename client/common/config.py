"""The arguments of `connect`, parsed. They are all that a pickled client holds."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, TypedDict

from convserve.client.common.credentials import Credentials, parse_credentials
from convserve.client.common.keywords import check_keywords, parse_timeout
from convserve.core.errors import InvalidArgumentError
from convserve.core.options import parse_bool

DEFAULT_ADDRESS = "127.0.0.1:50051"

_File = str | os.PathLike[str] | None


class ConnectKeywords(TypedDict, total=False):
    timeout: float | None
    retry_seconds: float | None
    shared_memory: bool | None
    tcp_lanes: bool | None
    token: str | None
    tls: bool | None
    ca_file: _File
    cert_file: _File
    key_file: _File


@dataclass(frozen=True)
class ClientConfig:
    addresses: tuple[str, ...]
    timeout: float | None = None
    retry_seconds: float = 30.0
    shared_memory: bool = True
    credentials: Credentials = field(default_factory=Credentials)
    # If set, the first server that is up takes every call; otherwise the least busy one does.
    in_order: bool = False
    tcp_lanes: bool = True
    # For a runtime in this process, in place of a server: the keywords of `embedded`.
    embedded: tuple[tuple[str, Any], ...] | None = None


def parse_config(address: Any, keywords: ConnectKeywords) -> ClientConfig:
    check_keywords("connect", keywords, ConnectKeywords)
    retry_seconds, shared_memory = keywords.get("retry_seconds"), keywords.get("shared_memory")
    if retry_seconds is None:
        retry_seconds = ClientConfig.retry_seconds
    if isinstance(retry_seconds, bool) or not isinstance(retry_seconds, Real) or not retry_seconds >= 0:
        raise InvalidArgumentError(f"retry_seconds is {retry_seconds!r}; use a number of seconds, 0 or more")
    return ClientConfig(
        parse_addresses(address),
        parse_timeout(keywords.get("timeout")),
        float(retry_seconds),
        shared_memory is None or parse_bool("shared_memory", shared_memory),
        parse_credentials(*map(keywords.get, ("token", "tls", "ca_file", "cert_file", "key_file"))),
        tcp_lanes=(tcp_lanes := keywords.get("tcp_lanes")) is None or parse_bool("tcp_lanes", tcp_lanes),
    )


def parse_addresses(given: Any) -> tuple[str, ...]:
    if given is None:
        given = os.environ.get("CONVSERVE_ADDRESS") or DEFAULT_ADDRESS
    # Split only at commas that an address follows, because a socket's path may hold one too.
    addresses = re.split(r",(?=\s*(?:unix:|[^,/]*:|$))", given.strip().rstrip(",")) if isinstance(given, str) else given
    if not (isinstance(addresses, Sequence) and addresses and all(map(_is_address, addresses))):
        raise InvalidArgumentError(
            f"address is {given!r}; write HOST:PORT, such as {DEFAULT_ADDRESS}, or unix:PATH, or a list of them"
        )
    return tuple(dict.fromkeys(address.strip() for address in addresses))


def _is_address(given: Any) -> bool:
    if not isinstance(given, str) or ":" not in given or given.strip().startswith(("http://", "https://", "grpc://")):
        return False
    return given.strip().startswith("unix:") or "," not in given
