"""Cuts a dask array into tiles that overlap."""

import bisect
import itertools
import uuid
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks
from dask.highlevelgraph import HighLevelGraph

from convserve.client.dask.tasks import Gather, copy_slice
from convserve.core.dtypes import Shape

Box = list[range]
Chunks = tuple[Shape, ...]


class Blocks:
    """The blocks of one array."""

    def __init__(self, array: da.Array) -> None:
        self._array = array
        self._edges = _edges(array.chunks)

    def gather(self, box: Box, key: tuple[Any, ...], tasks: dict[Any, Any]) -> Any:
        """The task that assembles `box`. Each piece is sliced by a task of its own, so only halos travel.

        Those are added to `tasks`, under keys that start with `key`.
        """
        places, pieces = [], []
        overlaps = (_overlaps(part, edges) for part, edges in zip(box, self._edges, strict=True))
        for number, parts in enumerate(itertools.product(*overlaps)):
            block, within, place, whole = zip(*parts, strict=True)
            places.append(place)
            pieces.append((self._array.name, *block))
            if not all(whole):
                tasks[*key, number] = (partial(copy_slice, within), pieces[-1])
                pieces[-1] = (*key, number)
        return (Gather(tuple(map(len, box)), self._array.dtype, places), *pieces)


def tiles_of(chunks: Chunks) -> Iterator[tuple[Shape, Box]]:
    edges = _edges(chunks)
    for position in itertools.product(*(range(len(sizes)) for sizes in chunks)):
        yield position, [range(ends[index], ends[index + 1]) for ends, index in zip(edges, position, strict=True)]


def array_of(name: str, tasks: dict[Any, Any], sources: Sequence[da.Array], chunks: Chunks, dtype: Any) -> da.Array:
    graph = HighLevelGraph.from_collections(name, tasks, cast(Any, sources))
    return da.Array(graph, name, chunks, meta=np.empty((0,) * len(chunks), dtype))


def map_windows(
    function: Callable[..., Any], shared: Any, x: da.Array, spans: Sequence[int], like: Chunks, dtype: Any
) -> da.Array:
    """`function` takes a tile and `shared`, and gives one result for each window of `spans` that the tile holds.

    The result has the chunks `like` on each axis where they fit, and elsewhere even ones of their size.
    """
    shape = tuple(size - span + 1 for size, span in zip(x.shape, spans, strict=True))
    sizes = (
        tuple(filter(None, each)) if sum(each) == size else max(each) for each, size in zip(like, shape, strict=True)
    )
    chunks, name, blocks = normalize_chunks(tuple(sizes), shape), f"convserve-filter-{uuid.uuid4().hex}", Blocks(x)
    # Under a key of its own, it reaches each worker once and not with every task.
    tasks: dict[Any, Any] = {f"shared-{name}": shared}
    for position, box in tiles_of(chunks):
        needed = [range(part.start, part.stop + span - 1) for part, span in zip(box, spans, strict=True)]
        tasks[name, *position] = (function, blocks.gather(needed, (f"halo-{name}", *position), tasks), f"shared-{name}")
    return array_of(name, tasks, [x], chunks, dtype)


def _edges(chunks: Chunks) -> list[list[int]]:
    return [list(itertools.accumulate(sizes, initial=0)) for sizes in chunks]


def _overlaps(part: range, edges: list[int]) -> Iterator[tuple[int, slice, slice, bool]]:
    """For each block that overlaps `part`: its index, the overlap in each, and whether that is the whole block."""
    for block in range(max(bisect.bisect_right(edges, part.start) - 1, 0), len(edges) - 1):
        low, high = edges[block : block + 2]
        if low >= part.stop:
            return
        if (start := max(low, part.start)) < (stop := min(high, part.stop)):
            within, place = slice(start - low, stop - low), slice(start - part.start, stop - part.start)
            yield block, within, place, stop - start == high - low
