"""A call's options as typed values, and how they are read from what users write."""

import operator
from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Any, TypeVar

import numpy as np

from convserve.core.boundaries import Boundary
from convserve.core.dtypes import DType, Shape, parse_dtype
from convserve.core.errors import InvalidArgumentError

_Choice = TypeVar("_Choice", bound=StrEnum)


class Layout(StrEnum):
    CHANNELS_FIRST = "channels_first"
    CHANNELS_LAST = "channels_last"
    NCHW_VECT_C = "nchw_vect_c"


class PaddingMode(StrEnum):
    SAME = "same"
    VALID = "valid"
    FULL = "full"
    SAME_LOWER = "same_lower"

    @property
    def is_same(self) -> bool:
        return self in (PaddingMode.SAME, PaddingMode.SAME_LOWER)


class Activation(StrEnum):
    RELU = "relu"


class Precision(StrEnum):
    FULL = "full"
    DIRECT = "direct"
    FAST = "fast"


class Tuning(StrEnum):
    WAIT = "wait"
    BACKGROUND = "background"
    OFF = "off"


@dataclass(frozen=True, slots=True)
class ConvSettings:
    """A convolution's options, before they are matched with the number of spatial axes."""

    stride: Shape = (1,)
    padding: PaddingMode | Shape | tuple[tuple[int, int], ...] = (0,)
    dilation: Shape = (1,)
    groups: int = 1
    layout: Layout = Layout.CHANNELS_FIRST
    filter_layout: Layout | None = None
    flip: bool = False
    activation: Activation | None = None
    out_dtype: DType | None = None
    padding_mode: Boundary = Boundary.ZEROS


@dataclass(frozen=True, slots=True)
class Policy:
    """How an algorithm is chosen."""

    precision: Precision = Precision.FULL
    deterministic: bool = False
    algo: str | None = None
    tuning: Tuning = Tuning.WAIT
    workspace_limit: int | None = None


DEFAULT_MAX_BATCH, _LARGEST_MAX_BATCH = 32, 4096

SETTINGS_KEYWORDS = frozenset(field.name for field in fields(ConvSettings))
POLICY_KEYWORDS = frozenset(field.name for field in fields(Policy))

_LAYOUT_ALIASES = {
    **dict.fromkeys(("ncw", "nchw", "ncdhw"), Layout.CHANNELS_FIRST),
    **dict.fromkeys(("nwc", "nhwc", "ndhwc"), Layout.CHANNELS_LAST),
}


def parse_choice(name: str, given: Any, kind: type[_Choice]) -> _Choice:
    try:
        return kind(given.lower())
    except (AttributeError, ValueError):
        raise InvalidArgumentError(f"{name} is {given!r}; use one of {', '.join(kind)}") from None


def parse_int(name: str, given: Any) -> int:
    try:
        value = operator.index(given)
    except TypeError:
        value = None
    if value is None or isinstance(given, bool):
        raise InvalidArgumentError(f"{name} is {given!r}; use an integer")
    if abs(value) >= 2**63:
        raise InvalidArgumentError(f"{name} is {value}; use an integer that fits 64 bits")
    return value


def parse_ints(name: str, given: Any) -> Shape:
    """Reads one integer or a sequence of them."""
    if getattr(given, "ndim", 0) > 1:
        raise InvalidArgumentError(f"{name} is an array of shape {tuple(given.shape)}; give a sequence of integers")
    if _is_sequence(given):
        return tuple(parse_int(f"{name}[{index}]", item) for index, item in enumerate(given))
    return (parse_int(name, given),)


def parse_bool(name: str, given: Any) -> bool:
    if isinstance(given, int | np.bool_ | np.integer) and given in (0, 1):
        return bool(given)
    raise InvalidArgumentError(f"{name} is {given!r}; use True or False")


def _is_sequence(given: Any) -> bool:
    return isinstance(given, list | tuple | range) or getattr(given, "ndim", 0) > 0


def _parse_layout(name: str, given: Any) -> Layout:
    return _LAYOUT_ALIASES.get(str(given).lower()) or parse_choice(name, given, Layout)


def _parse_padding(name: str, given: Any) -> PaddingMode | Shape | tuple[tuple[int, int], ...]:
    if isinstance(given, str):
        return parse_choice(name, given, PaddingMode)
    if not (_is_sequence(given) and any(map(_is_sequence, given))):
        return parse_ints(name, given)
    pairs = [parse_ints(name, pair) for pair in given]
    if any(len(pair) != 2 for pair in pairs):
        raise InvalidArgumentError(f"{name} is {given!r}; use one (before, after) pair per axis")
    return tuple((before, after) for before, after in pairs)


def _parse_algo(name: str, given: Any) -> str:
    algorithm_id = getattr(given, "algorithm_id", given)
    if not (isinstance(algorithm_id, str) and algorithm_id and algorithm_id.isprintable()):
        raise InvalidArgumentError(f"{name} is {given!r}; use a candidate from tune(), or its algorithm_id")
    return algorithm_id


def _parse_byte_count(name: str, given: Any) -> int:
    count = parse_int(name, given)
    if count < 0:
        raise InvalidArgumentError(f"{name} is {count}; use a number of bytes, 0 or more")
    return count


_PARSERS: dict[str, Any] = {
    "stride": parse_ints,
    "padding": _parse_padding,
    "padding_mode": lambda name, given: parse_choice(name, given, Boundary),
    "dilation": parse_ints,
    "groups": parse_int,
    "layout": _parse_layout,
    "filter_layout": _parse_layout,
    "flip": parse_bool,
    "activation": lambda name, given: parse_choice(name, given, Activation),
    "out_dtype": parse_dtype,
    "precision": lambda name, given: parse_choice(name, given, Precision),
    "deterministic": parse_bool,
    "algo": _parse_algo,
    "tuning": lambda name, given: parse_choice(name, given, Tuning),
    "workspace_limit": _parse_byte_count,
}


def _parse_known(keywords: Mapping[str, Any], names: frozenset[str]) -> dict[str, Any]:
    """Parses the keywords that are in `names`. A value of None stands for the default."""
    return {
        name: _PARSERS[name](name, given) for name, given in keywords.items() if name in names and given is not None
    }


def parse_settings(keywords: Mapping[str, Any]) -> ConvSettings:
    return ConvSettings(**_parse_known(keywords, SETTINGS_KEYWORDS))


def flat_padding(settings: ConvSettings) -> PaddingMode | Shape:
    """The padding with any (before, after) pairs flattened to all starts, then all ends."""
    padding: Any = settings.padding
    if isinstance(padding, PaddingMode) or not (padding and isinstance(padding[0], tuple)):
        return padding  # type: ignore[no-any-return]
    return tuple(pair[side] for side in (0, 1) for pair in padding)


def parse_max_batch(given: Any) -> int:
    count = DEFAULT_MAX_BATCH if given is None else parse_int("max_batch", given)
    if not 1 <= count <= _LARGEST_MAX_BATCH:
        raise InvalidArgumentError(f"max_batch is {count}; use 1 to {_LARGEST_MAX_BATCH}, where 1 turns batching off")
    return count


def parse_policy(keywords: Mapping[str, Any]) -> Policy:
    return Policy(**_parse_known(keywords, POLICY_KEYWORDS))
