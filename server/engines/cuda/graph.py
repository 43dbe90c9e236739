"""Work as a CUDA graph, which one call launches."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver

from convserve.server.engines.cuda.context import check


class CudaGraph:
    def __init__(self, stream: Any, work: Callable[[], None]) -> None:
        self._stream = stream
        # The mode is relaxed, since the compiler's threads keep running, and cuDNN may load a kernel.
        check(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            work()
        except BaseException:
            failed, unfinished = driver.cuStreamEndCapture(stream)
            if not failed:
                driver.cuGraphDestroy(unfinished)
            raise
        graph = check(driver.cuStreamEndCapture(stream))
        try:
            self._executable = check(driver.cuGraphInstantiate(graph, 0))
        finally:
            driver.cuGraphDestroy(graph)

    def replay(self) -> None:
        check(driver.cuGraphLaunch(self._executable, self._stream))

    def close(self) -> None:
        check(driver.cuGraphExecDestroy(self._executable))
