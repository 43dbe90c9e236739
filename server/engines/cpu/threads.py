"""Runs tasks on threads in place of BLAS's own, so that NumPy's copies and sums use every core too."""

import ctypes
import importlib
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")

# OpenBLAS as NumPy's wheels name it, and as distributions do.
_CONTROL_NAMES = ("scipy_openblas_{}_num_threads64_", "scipy_openblas_{}_num_threads", "openblas_{}_num_threads")


@cache
def thread_count() -> int:
    """The number of threads that BLAS was started with, or 1 if its thread count cannot be controlled."""
    return max(int(get()), 1) if (get := _blas_control("get")) else 1


def blas_threads() -> int | None:
    """BLAS's thread count, if known. BLAS splits its sums among them, so the count decides a result's last bits."""
    return thread_count() if _blas_control("get") else None


def run_all(tasks: Sequence[Callable[[], T]]) -> list[T]:
    """Runs the tasks in parallel, and returns or raises only once all have ended.

    Call it from one thread only, since it changes BLAS's thread count for the whole process.
    """
    if len(tasks) == 1 or thread_count() == 1:
        return [task() for task in tasks]
    set_blas_threads = _blas_control("set")
    futures = []
    set_blas_threads(1)
    try:
        for task in tasks:
            # The context holds NumPy's error state and buffer size.
            futures.append(_pool().submit(copy_context().run, task))
    finally:
        wait(futures)
        set_blas_threads(thread_count())
    return [future.result() for future in futures]


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_count(), "convserve-cpu")


# An embedded runtime's process may fork, and the child has none of the threads.
os.register_at_fork(after_in_child=_pool.cache_clear)


@cache
def _blas_control(verb: str) -> Any:
    for name in _CONTROL_NAMES:
        with suppress(ImportError, OSError, AttributeError):
            # A library's handle also finds the symbols of the libraries that it links.
            library = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
            return getattr(library, name.format(verb))
    return None
