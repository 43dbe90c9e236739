"""`Graph`, with its layers and reductions. Its base classes have the pointwise operators and the index maps."""

from functools import reduce
from typing import Any, Protocol, TypedDict, Unpack, cast

from convserve.client.calls.arrays import as_array
from convserve.client.common.keywords import Ints, WindowKeywords, check_keywords
from convserve.client.programs.elementwise import parse_number
from convserve.client.programs.movement import MovementMethods
from convserve.client.programs.nodes import GraphTensor, parse_sizes
from convserve.core.axis_rules import is_same, padding_of
from convserve.core.boundaries import Boundary
from convserve.core.dtypes import DType
from convserve.core.errors import InvalidArgumentError
from convserve.core.graph import Operator
from convserve.core.options import flat_padding, parse_bool, parse_int, parse_ints, parse_settings

__all__ = ["Graph", "GraphTensor"]


class _NameKeywords(TypedDict, total=False):
    name: str | None


class _ConvKeywords(WindowKeywords, _NameKeywords, total=False):
    groups: int | None
    flip: bool | None


class _ForwardKeywords(_ConvKeywords, total=False):
    padding_mode: str | None


class _PoolKeywords(WindowKeywords, _NameKeywords, total=False):
    ceil_mode: bool | None


class _Reduction(Protocol):
    def __call__(
        self, x: GraphTensor, axes: Ints, *, keepdims: bool = False, name: str | None = None
    ) -> GraphTensor: ...


def _reduction(operator: Operator) -> _Reduction:
    def method(
        self: MovementMethods, x: GraphTensor, axes: Ints, *, keepdims: bool = False, name: str | None = None
    ) -> GraphTensor:
        along = parse_sizes("axes", axes)
        if parse_bool("keepdims", keepdims):
            return self._add(operator, [x], name, axes=along)
        return self.squeeze(self._add(operator, [x], None, axes=along), along, name=name)

    method.__name__ = method.__qualname__ = operator.value
    return cast(_Reduction, method)


class Graph(MovementMethods):
    """A network, built node by node. Layers take N,C,spatial. Their weights are copied, and rounded to x's dtype."""

    sum = _reduction(Operator.SUM)
    mean = _reduction(Operator.MEAN)
    product = _reduction(Operator.PRODUCT)
    max = _reduction(Operator.MAX)
    min = _reduction(Operator.MIN)
    argmax = _reduction(Operator.ARGMAX)
    argmin = _reduction(Operator.ARGMIN)

    def conv(self, x: GraphTensor, w: Any, bias: Any = None, **keywords: Unpack[_ForwardKeywords]) -> GraphTensor:
        check_keywords("conv", keywords, _ForwardKeywords)
        settings, fields = parse_settings(keywords), _geometry_fields(keywords)
        if settings.padding_mode is not Boundary.ZEROS:
            size, taps = self._shape_of(x)[2:], as_array("w", w).shape[2:]
            if len(taps) != len(size):
                raise InvalidArgumentError(f"w has {len(taps)} spatial axes, and x has {len(size)}")
            if is_same(settings) and max(settings.stride) > 1 and -1 in size:
                raise InvalidArgumentError("with a stride and a padding_mode, give the padding as numbers")
            x, fields["padding"] = self.pad(x, padding_of(settings, size, taps), settings.padding_mode), (0,)
        return self._add_weighted(Operator.CONV, x, w, bias, keywords.get("name"), **fields)

    def conv_transpose(
        self, x: GraphTensor, w: Any, bias: Any = None, *, output_padding: Ints = 0, **keywords: Unpack[_ConvKeywords]
    ) -> GraphTensor:
        """w is C_in,C_out/groups,spatial."""
        check_keywords("conv_transpose", keywords, _ConvKeywords)
        fields = {"output_padding": parse_ints("output_padding", output_padding), **_geometry_fields(keywords)}
        return self._add_weighted(Operator.CONV_TRANSPOSE, x, w, bias, keywords.get("name"), **fields)

    def dense(
        self, x: GraphTensor, w: Any, bias: Any = None, *, groups: int = 1, name: str | None = None
    ) -> GraphTensor:
        """A fully connected layer from C to K on the last axis. w is K,C/groups."""
        return self._add_weighted(Operator.DENSE, x, w, bias, name, groups=parse_int("groups", groups))

    def max_pool(self, x: GraphTensor, window: Ints, **keywords: Unpack[_PoolKeywords]) -> GraphTensor:
        """The stride defaults to the window."""
        check_keywords("max_pool", keywords, _PoolKeywords)
        return self._add(Operator.MAX_POOL, [x], keywords.get("name"), **_pool_fields(window, keywords))

    def average_pool(
        self, x: GraphTensor, window: Ints, *, count_padding: bool = True, **keywords: Unpack[_PoolKeywords]
    ) -> GraphTensor:
        """The stride defaults to the window. With `count_padding`, the padding counts as zeros."""
        check_keywords("average_pool", keywords, _PoolKeywords)
        fields = {"count_padding": parse_bool("count_padding", count_padding), **_pool_fields(window, keywords)}
        return self._add(Operator.AVERAGE_POOL, [x], keywords.get("name"), **fields)

    def global_max_pool(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.GLOBAL_MAX_POOL, [x], name)

    def global_average_pool(self, x: GraphTensor, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.GLOBAL_AVERAGE_POOL, [x], name)

    def softmax(self, x: GraphTensor, axis: int = 1, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.SOFTMAX, [x], name, axis=parse_int("axis", axis))

    def log_softmax(self, x: GraphTensor, axis: int = 1, *, name: str | None = None) -> GraphTensor:
        return self._add(Operator.LOG_SOFTMAX, [x], name, axis=parse_int("axis", axis))

    def layer_norm(
        self, x: GraphTensor, axes: Ints = -1, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5
    ) -> GraphTensor:
        """`scale` and `bias` broadcast against x."""
        fields = {"axes": parse_sizes("axes", axes), "numbers": (parse_number("epsilon", epsilon),)}
        return self._scaled(self._add(Operator.NORMALIZE, [x], None, **fields), scale, bias)

    def instance_norm(
        self, x: GraphTensor, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5
    ) -> GraphTensor:
        """`scale` and `bias` have one value per channel."""
        axes = range(2, 2 + self._spatial_axes(x))
        return self._scaled_per_channel(self.layer_norm(x, axes, epsilon=epsilon), scale, bias)

    def group_norm(
        self, x: GraphTensor, groups: int, scale: Any = None, bias: Any = None, *, epsilon: float = 1e-5
    ) -> GraphTensor:
        """`scale` and `bias` have one value per channel."""
        if len(self._shape_of(x)) < 2 or parse_int("groups", groups) < 1 or max(x.shape[1], 0) % groups:
            raise InvalidArgumentError(f"groups is {groups}; it must divide the channels of x, of shape {x.shape}")
        grouped = self.layer_norm(self._split_axis(x, 1, [groups, -1]), range(2, len(x.shape) + 1), epsilon=epsilon)
        return self._scaled_per_channel(self._merge_axes(grouped, 1, 2), scale, bias)

    def local_response_norm(
        self, x: GraphTensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
    ) -> GraphTensor:
        """x / (k + alpha * mean of the squares of `size` channels) ** beta. An odd one out is after, as in ONNX."""
        if len(self._shape_of(x)) < 2 or not 1 <= parse_int("size", size) <= 256:
            raise InvalidArgumentError(f"size is {size} and x has shape {x.shape}; use 1 to 256, and N,C,spatial")
        # The squares would overflow float16.
        wide = self.cast(x, DType(x.dtype).working)
        squares = self.pad(self.multiply(wide, wide), [((size - 1) // 2, size // 2), *[(0, 0)] * (len(x.shape) - 2)])
        total = reduce(self.add, (self.slice(squares, 1, at, at + 1 - size or None) for at in range(size)))
        divisor = self.power(self.add(self.multiply(total, parse_number("alpha", alpha) / size), k), beta)
        return self.cast(self.divide(wide, divisor), x.dtype)

    def _scaled(self, x: GraphTensor, scale: Any, bias: Any) -> GraphTensor:
        x = x if scale is None else self.multiply(x, scale)
        return x if bias is None else self.add(x, bias)

    def _scaled_per_channel(self, x: GraphTensor, scale: Any, bias: Any) -> GraphTensor:
        given = (("scale", scale), ("bias", bias))
        return self._scaled(x, *(None if each is None else self._per_channel(x, name, each) for name, each in given))


def _geometry_fields(keywords: Any) -> dict[str, Any]:
    settings = parse_settings(keywords)
    named = {name: getattr(settings, name) for name in ("stride", "dilation", "groups", "flip")}
    return {**named, "padding": flat_padding(settings)}


def _pool_fields(window: Ints, keywords: Any) -> dict[str, Any]:
    window_size, stride = parse_ints("window", window), keywords.get("stride")
    geometry = _geometry_fields({**keywords, "stride": window_size if stride is None else stride})
    return {**geometry, "window": window_size, "ceil_mode": parse_bool("ceil_mode", keywords.get("ceil_mode") or False)}
