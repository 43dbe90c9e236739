"""forward, dgrad and wgrad on dask arrays, a tile at a time. Dask schedules the tiles, and repeats lost ones."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Unpack, cast

import numpy as np

from convserve.core.extras import install_command

try:
    import dask.array as da
    from dask.array.core import normalize_chunks
    from dask.base import tokenize
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"this needs the dask extra: {install_command('dask')}", name=error.name) from error

from convserve.client.calls.arrays import as_array
from convserve.client.calls.remote_tensor import RemoteTensor
from convserve.client.common.config import ConnectKeywords, parse_addresses
from convserve.client.common.keywords import DaskKeywords, check_keywords, parse_timeout
from convserve.client.dask.boundaries import folded, padded
from convserve.client.dask.tasks import Convolve, ServerSpec, with_digest
from convserve.client.dask.tiles import Blocks, Box, array_of, tiles_of
from convserve.core import geometry
from convserve.core.boundaries import Boundary
from convserve.core.dtypes import DType, Shape, TensorSpec, parse_operand_dtype
from convserve.core.errors import InvalidArgumentError
from convserve.core.halos import ConvAxis
from convserve.core.options import ConvSettings, Layout, parse_ints, parse_policy, parse_settings
from convserve.core.problem import Convolution, Role

__all__ = ["dgrad", "forward", "wgrad"]


def forward(x: Any, w: Any, bias: Any = None, **keywords: Unpack[DaskKeywords]) -> da.Array:
    """As `Client.forward`. The result has a chunk for about each chunk of x, unless `chunks` says otherwise."""
    given = _operands("forward", keywords, x=x, w=w, bias=bias)
    tiling = _Tiling(geometry.forward(*_specs(given, "x", "w", "bias"), parse_settings(keywords)), given, keywords)
    steps = [-(-size // axis.stride) for size, axis in zip(tiling.spatial_chunk(given["x"]), tiling.axes, strict=True)]
    chunks = tiling.chunks(Role.Y, "x", steps)
    for position, box in tiles_of(chunks):
        tiling.add(position, {}, tiling.gather("x", tiling.x_for(box), position), *tiling.filters())
    return tiling.result(chunks)


def dgrad(dy: Any, w: Any, x_shape: Sequence[int], bias: Any = None, **keywords: Unpack[DaskKeywords]) -> da.Array:
    """As `Client.dgrad`. `chunks` are those of the result."""
    given, shape = _operands("dgrad", keywords, dy=dy, w=w, bias=bias), parse_ints("x_shape", x_shape)
    operation = geometry.dgrad(*_specs(given, "dy", "w", "bias"), shape, parse_settings(keywords))
    tiling = _Tiling(operation, given, keywords)
    steps = [size * axis.stride for size, axis in zip(tiling.spatial_chunk(given["dy"]), tiling.axes, strict=True)]
    chunks = tiling.chunks(Role.X, "dy", steps)
    if tiling.margins:
        return _dgrad_with_margins(tiling, chunks, operation.result.dtype, given.get("bias"), parse_settings(keywords))
    _add_dgrad_tiles(tiling, chunks, {}, list(tiling.filters()))
    return tiling.result(chunks)


def wgrad(dy: Any, x: Any, w_shape: Sequence[int], **keywords: Unpack[DaskKeywords]) -> da.Array:
    """As `Client.wgrad`. The tiles are the chunks of dy, or `chunks`, and their results are summed in float64."""
    given, shape = _operands("wgrad", keywords, dy=dy, x=x), parse_ints("w_shape", w_shape)
    tiling = _Tiling(geometry.wgrad(*_specs(given, "dy", "x"), shape, parse_settings(keywords)), given, keywords)
    problem = tiling.problem
    # A partial sum may be far larger than the total, and so overflow a 16-bit type.
    out_dtype = problem.dtype.accumulator if problem.dtype.itemsize == 2 else problem.out_dtype
    tiles = list(tiles_of(tiling.chunks(Role.Y, "dy", tiling.spatial_chunk(given["dy"]))))
    for number, (position, box) in enumerate(tiles):
        parts = tiling.gather("dy", box, position), tiling.gather("x", tiling.x_for(box), position)
        tiling.add((number, *[0] * len(shape)), {"w_shape": shape, "out_dtype": out_dtype}, *parts)
    if not tiles:
        return cast(da.Array, da.zeros(shape, dtype=problem.out_dtype.numpy, chunks=-1))
    sum_dtype = np.dtype(np.complex128 if problem.dtype.is_complex else np.float64)
    stacked = tiling.array(((1,) * len(tiles), *((size,) for size in shape)), sum_dtype)
    return cast(da.Array, stacked.sum(axis=0).astype(problem.out_dtype.numpy))


class _Tiling:
    """Builds the task graph of one call. Here, each filter is one chunk, and data always has its batch axis."""

    def __init__(self, operation: geometry.Operation, given: dict[str, da.Array], keywords: Mapping[str, Any]) -> None:
        self.problem = problem = cast(Convolution, operation.problem)
        self.axes = [ConvAxis.of(problem, axis) for axis in range(problem.rank)]
        self._channels_last = parse_settings(keywords).layout is Layout.CHANNELS_LAST
        self.spatial = slice(1, -1) if self._channels_last else slice(2, None)
        self._has_batch = next(iter(given.values())).ndim == problem.rank + 2
        self._arrays = dict(given)
        for name, array in given.items():
            if name in ("w", "bias"):
                self._arrays[name] = array.rechunk(-1)
            elif not self._has_batch:
                self._arrays[name] = array[None]
        self._result, conversion = operation.result, operation.conversion
        self._asked = conversion.asked if conversion else problem
        self.boundary = conversion.boundary if conversion and not problem.is_empty else Boundary.ZEROS
        # By axis of the data: the padding that the problem's x has written out.
        self.margins: dict[int, tuple[int, int]] = {}
        if conversion and self.boundary is not Boundary.ZEROS:
            self.margins = dict(enumerate(conversion.margins, self.spatial.start))
        for axis, widths in self.margins.items() if "x" in given else ():
            self._arrays["x"] = padded(self._arrays["x"], axis, widths, self.boundary)
        self._blocks = {name: Blocks(array) for name, array in self._arrays.items()}
        self._chunks, self._servers = keywords.get("chunks"), _servers(keywords)
        self._keywords = {
            **{name: value for name, value in keywords.items() if name not in ("chunks", "servers", "connect")},
            "stride": problem.stride,
            "dilation": problem.dilation,
            "padding": 0,
            "padding_mode": None,
        }
        token = tokenize(*self._arrays.values(), repr(problem), sorted(keywords.items()))
        self._name = f"convserve-{problem.direction}-{token}"
        self._tasks: dict[Any, Any] = {}

    def spatial_chunk(self, array: da.Array) -> list[int]:
        return [max(sizes) for sizes in (array.chunks if self._has_batch else ((1,), *array.chunks))[self.spatial]]

    def box(self, batch: Any, channels: Any, spatial: Sequence[Any]) -> list[Any]:
        channels = range(channels) if isinstance(batch, range) else channels
        return [batch, *spatial, channels] if self._channels_last else [batch, channels, *spatial]

    def chunks(self, role: Role, operand: str, spatial: Sequence[int]) -> tuple[Shape, ...]:
        """The chunks of the tiling: by default even, as a Zarr store needs. Every tile has all the channels."""
        shape = tuple(self.box(*self._asked.extents(role)))
        chunks: Any = tuple(self.box(max(*self._arrays[operand].chunks[0], 1), -1, spatial))
        try:
            if self._chunks is not None:
                user_shape = shape if self._has_batch else shape[1:]
                asked = normalize_chunks(self._chunks, user_shape, dtype=self.problem.out_dtype.numpy)
                asked = asked if self._has_batch else ((1,), *asked)
                chunks = tuple(self.box(asked[0], -1, asked[self.spatial]))
            chunks = normalize_chunks(chunks, shape)
        except (TypeError, ValueError, ZeroDivisionError) as error:
            raise InvalidArgumentError(
                f"chunks is {self._chunks!r}, which does not fit shape {shape}: {error}"
            ) from None
        return tuple(tuple(filter(None, sizes)) for sizes in chunks)

    def x_for(self, y: Box) -> Box:
        spatial = [axis.x_for(part) for axis, part in zip(self.axes, y[self.spatial], strict=True)]
        return self.box(y[0], self.problem.channels, spatial)

    def gather(self, operand: str, box: Box, position: Shape) -> Any:
        return self._blocks[operand].gather(box, (f"halo-{operand}-{self._name}", *position), self._tasks)

    def filters(self) -> Iterator[Any]:
        for name in ("w", "bias"):
            if (array := self._arrays.get(name)) is not None:
                key = f"{name}-{self._name}"
                self._tasks[key] = (with_digest, (array.name, *[0] * array.ndim))
                yield key

    def add(self, position: Shape, keywords: Mapping[str, Any], *operands: Any) -> None:
        task = Convolve(str(self.problem.direction), self._servers, {**self._keywords, **keywords})
        self._tasks[(self._name, *position)] = (task, *operands)

    def array(self, chunks: tuple[Shape, ...], dtype: np.dtype[Any]) -> da.Array:
        return array_of(self._name, self._tasks, list(self._arrays.values()), chunks, dtype)

    def result(self, chunks: tuple[Shape, ...]) -> da.Array:
        if self.problem.is_empty:
            return cast(da.Array, da.empty(self._result.shape, dtype=self._result.dtype.numpy, chunks=-1))
        return self.as_asked(self.array(chunks, self._result.dtype.numpy))

    def as_asked(self, array: da.Array) -> da.Array:
        return array if self._has_batch else cast(da.Array, array[0])


def _dgrad_with_margins(
    tiling: _Tiling, chunks: tuple[Shape, ...], dtype: DType, bias: da.Array | None, settings: ConvSettings
) -> da.Array:
    """The margins are tiles of their own. The bias, the activation and any rounding wait until those are added."""
    extended = list(chunks)
    for axis, (before, after) in tiling.margins.items():
        extended[axis] = tuple(filter(None, (before, *chunks[axis], after)))
    w, *_ = tiling.filters()
    _add_dgrad_tiles(tiling, tuple(extended), {"activation": None, "out_dtype": dtype.accumulator}, [w])
    dx = tiling.array(tuple(extended), dtype.accumulator.numpy)
    for axis, widths in tiling.margins.items():
        dx = folded(dx, axis, widths, tiling.boundary)
    if bias is not None:
        dx = dx + bias.rechunk(-1).astype(dx.dtype).reshape(tiling.box(1, -1, [1] * tiling.problem.rank))
    dx = da.maximum(dx, 0) if settings.activation else dx
    return tiling.as_asked(dx.astype(dtype.numpy).rechunk(chunks))


def _add_dgrad_tiles(
    tiling: _Tiling, chunks: tuple[Shape, ...], keywords: Mapping[str, Any], filters: list[Any]
) -> None:
    for position, box in tiles_of(chunks):
        dy_parts = [axis.y_for(part) for axis, part in zip(tiling.axes, box[tiling.spatial], strict=True)]
        needed = tiling.box(box[0], tiling.problem.filters, [part for part, _ in dy_parts])
        overrides = {"x_shape": tuple(map(len, box)), "padding": [padding for _, padding in dy_parts]}
        tiling.add(position, {**keywords, **overrides}, tiling.gather("dy", needed, position), *filters)


def _operands(op: str, keywords: Mapping[str, Any], **given: Any) -> dict[str, da.Array]:
    check_keywords(op, keywords, DaskKeywords)
    # These are parsed only to fail now, rather than in every task.
    parse_policy(keywords)
    parse_timeout(keywords.get("timeout"))
    if parse_settings(keywords).layout is Layout.NCHW_VECT_C:
        raise InvalidArgumentError("layout is NCHW_VECT_C, which is not tiled; use channels_first or channels_last")
    arrays = {}
    for name, value in given.items():
        if value is None and name == "bias":
            continue
        if not isinstance(value, da.Array):
            # An array on disk, such as Zarr's, is read a chunk at a time.
            is_stored = hasattr(value, "chunks") and not isinstance(value, RemoteTensor)
            value = da.from_array(value) if is_stored else da.from_array(as_array(name, value))
        if np.isnan(value.shape).any():
            raise InvalidArgumentError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")
        arrays[name] = value
    return arrays


def _specs(given: Mapping[str, da.Array], *names: str) -> Any:
    def spec(name: str) -> TensorSpec:
        return TensorSpec(
            parse_operand_dtype(f"the dtype of {name}", given[name].dtype), tuple(map(int, given[name].shape))
        )

    return [spec(name) if name in given else None for name in names]


def _servers(keywords: Mapping[str, Any]) -> ServerSpec:
    addresses, options = keywords.get("servers"), keywords.get("connect") or {}
    check_keywords("connect", options, ConnectKeywords)
    return ServerSpec(None if addresses is None else parse_addresses(addresses), tuple(sorted(options.items())))
