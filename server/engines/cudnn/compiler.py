"""Plans of cuDNN's runtime-compiled engines, which take about a second each, serialised in the kernel cache."""

import json
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from convserve.core.problem import Convolution
from convserve.server.common import host
from convserve.server.common.problem_format import problem_to_json
from convserve.server.engines.base import EngineError, Recipe
from convserve.server.engines.cuda.device import CudaDevice
from convserve.server.engines.cudnn.configs import configuration
from convserve.server.engines.cudnn.constants import Attr, Kind, Type
from convserve.server.engines.cudnn.graph import operation_graph
from convserve.server.engines.cudnn.library import Descriptors, Library
from convserve.server.engines.kernel_cache import KernelCache

_MAX_THREADS = 8


class Compiler:
    """Compiles plans on threads. Each has its own cuDNN handle and hands over bytes: no descriptor crosses threads."""

    def __init__(self, device: CudaDevice, library: Library, cache: KernelCache, fingerprint: str) -> None:
        self._device = device
        self._library = library
        self._cache = cache
        self._fingerprint = fingerprint
        self._handles: dict[int, int] = {}
        self._threads = ThreadPoolExecutor(min(max(host.cpu_count() // 2, 1), _MAX_THREADS), "convserve-compiler")

    def start(self, problem: Convolution, recipe: Recipe) -> Future[None]:
        return self._threads.submit(self._compile, problem, recipe)

    def execution_plan(self, descriptors: Descriptors, handle: int, problem: Convolution, recipe: Recipe) -> int:
        """Builds any recipe's plan. One that is not in the cache is compiled on the caller's thread."""
        key = self._key(problem, recipe) if recipe.get("compiles") else None
        with_handle = (Attr.EXECUTION_PLAN_HANDLE, Type.HANDLE, handle)
        if key and (serialised := self._cache.get(key)):
            with suppress(EngineError):
                text = (Attr.EXECUTION_PLAN_JSON_REPRESENTATION, Type.CHAR, serialised)
                return descriptors.finalized(Kind.EXECUTION_PLAN_DESCRIPTOR, with_handle, text)
        graph = operation_graph(descriptors, handle, problem)
        config = configuration(descriptors, graph, recipe["engine"], recipe["knobs"])
        plan = descriptors.finalized(
            Kind.EXECUTION_PLAN_DESCRIPTOR,
            with_handle,
            (Attr.EXECUTION_PLAN_ENGINE_CONFIG, Type.BACKEND_DESCRIPTOR, config),
        )
        if key:
            # Not every engine can be serialised.
            with suppress(EngineError):
                self._cache.put(key, descriptors.text(plan, Attr.EXECUTION_PLAN_JSON_REPRESENTATION))
        return plan

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while self._handles:
            self._library.cudnnDestroy(self._handles.popitem()[1])

    def _compile(self, problem: Convolution, recipe: Recipe) -> None:
        if self._cache.get(self._key(problem, recipe)):
            return
        thread = threading.get_ident()
        if thread not in self._handles:
            self._device.enter_thread()
            self._handles[thread] = self._library.create_handle()
        with Descriptors(self._library) as descriptors:
            self.execution_plan(descriptors, self._handles[thread], problem, recipe)

    def _key(self, problem: Convolution, recipe: Recipe) -> str:
        return json.dumps([self._fingerprint, problem_to_json(problem), recipe], sort_keys=True)
