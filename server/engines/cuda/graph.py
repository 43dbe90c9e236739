"""Work as a CUDA graph, which one call launches."""

from collections.abc import Callable

from cuda.bindings import driver

from convserve.server.engines.cuda.context import CudaContext, check


class CudaGraph:
    def __init__(self, context: CudaContext, work: Callable[[], None]) -> None:
        self._context, stream = context, context.stream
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
        check(driver.cuGraphLaunch(self._executable, self._context.stream))

    def close(self) -> None:
        check(driver.cuGraphExecDestroy(self._executable))
