"""Caches prepared calls: calls repeat, and validating one takes longer than a small convolution does."""

from typing import Any

from convserve.client.calls.prepare import Keywords, PreparedCall, ProgramRef, prepare

_MAX_ENTRIES = 2048
# Two equal values of one of these types mean the same. A call with a value of any other type is not cached.
_CACHEABLE_TYPES = frozenset((int, float, str, bool, type(None), ProgramRef))
_UNCACHEABLE = object()
# Only whether these are given makes another kind of call.
_PER_CALL = frozenset(("out", "on_stats", "timeout"))

_cache: dict[Any, PreparedCall] = {}


def get_prepared(op: str, operands: dict[str, Any], argument: Any, keywords: Keywords) -> PreparedCall:
    parts = [op, argument if argument is None else _key_of(argument)]
    for name, given in operands.items():
        parts += (name, type(given), given.dtype, given.shape)
    for name, value in keywords.items():
        if name in _PER_CALL:
            parts += (name, value is None)
        elif type(value) in _CACHEABLE_TYPES:
            parts += (name, type(value), value)
        else:
            parts += (name, _key_of(value))
    key = tuple(parts)
    prepared = _cache.get(key)
    if prepared is None:
        if len(_cache) >= _MAX_ENTRIES:
            _cache.clear()
        prepared = prepare(op, operands, argument, keywords)
        # A lane knows its handles by this object, so all the ways to write one kind of call share one.
        prepared = _cache.setdefault((prepared.template, *prepared.results.items()), prepared)
        if not _is_uncacheable(key):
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
