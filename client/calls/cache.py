"""Caches prepared calls: calls repeat, and validating one takes longer than a small convolution does."""

from typing import Any

from convserve.client.calls.prepare import Keywords, PreparedCall, ProgramRef, prepare
from convserve.client.calls.remote_tensor import Lease

_MAX_ENTRIES = 1024
# Two equal values of one of these types mean the same. A call with a value of any other type is not cached.
_CACHEABLE_TYPES = frozenset((int, float, str, bool, type(None), ProgramRef))
_UNCACHEABLE = object()

_cache: dict[Any, PreparedCall] = {}


def get_prepared(
    op: str, operands: dict[str, Any], leases: dict[str, Lease], argument: Any, keywords: Keywords
) -> PreparedCall:
    parts = [op, _key_of(argument)]
    for name, given in operands.items():
        parts.append(leases[name].id if name in leases else (given.dtype, given.shape))
    for name, value in keywords.items():
        parts.append((name, value is None) if name in ("out", "on_stats") else (name, _key_of(value)))
    key = tuple(parts)
    prepared = _cache.get(key)
    if prepared is None:
        prepared = prepare(op, operands, {name: lease.id for name, lease in leases.items()}, argument, keywords)
        if not _is_uncacheable(key):
            if len(_cache) >= _MAX_ENTRIES:
                _cache.clear()
            _cache[key] = prepared
    return prepared


def _key_of(value: Any) -> Any:
    """The key includes the type, because 1, 1.0 and True are equal but are not validated alike."""
    kind = type(value)
    if kind in _CACHEABLE_TYPES:
        return kind, value
    return tuple(map(_key_of, value)) if isinstance(value, tuple | list) else _UNCACHEABLE


def _is_uncacheable(key: Any) -> bool:
    return key is _UNCACHEABLE or (type(key) is tuple and any(map(_is_uncacheable, key)))
