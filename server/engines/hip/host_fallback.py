"""Work that neither HIP nor MIOpen can do: its operands travel to the host, and the result travels back."""

from collections.abc import Sequence
from contextlib import ExitStack

from convserve.core.pooling import Pooling
from convserve.core.problem import Problem
from convserve.server.engines.base import Plan
from convserve.server.engines.device import Device
from convserve.server.engines.hip.context import HipContext
from convserve.server.engines.loops.kernel import Kernel
from convserve.server.engines.strided_copy import Copier, Copy
from convserve.server.engines.views import View


class HostPlan:
    """One of the host engine's plans, on tensors that are on the device."""

    workspace_bytes = 0

    def __init__(self, device: HipContext, host: Device, problem: Problem | Pooling, plan: Plan) -> None:
        self._device = device
        self._host = host
        self._problem = problem
        self._plan = plan

    def run(self, inputs: Sequence[int], output: int, workspace: int) -> None:
        with _HostBuffers(self._device, self._host) as buffers:
            given = zip(inputs, self._problem.inputs, strict=True)
            operands = [buffers.fetch(address, spec.nbytes) for address, spec in given]
            result = buffers.allocate(self._problem.output.nbytes)
            self._device.synchronize()
            self._plan.run(operands, result, buffers.allocate(self._plan.workspace_bytes))
            self._device.upload(output, result, self._problem.output.nbytes)

    def close(self) -> None:
        self._plan.close()


class HostLauncher:
    """A loop kernel on the host. Its targets travel both ways, since it may write only a part of them."""

    def __init__(self, device: HipContext, host: Device, kernel: Kernel) -> None:
        self._device = device
        self._host = host
        self._kernel = kernel
        self._launcher = host.launcher(kernel)

    def run(self, addresses: Sequence[int]) -> None:
        with _HostBuffers(self._device, self._host) as buffers:
            sizes = [spec.nbytes for spec in self._kernel.buffers]
            staged = list(map(buffers.fetch, addresses, sizes))
            self._device.synchronize()
            self._launcher.run(staged)
            for at in self._kernel.targets:
                self._device.upload(addresses[at], staged[at], sizes[at])

    def close(self) -> None:
        self._launcher.close()


def host_copier(device: HipContext, host: Device, copy: Copy) -> Copier:
    """Copies on the host. Each view's whole byte range is transferred, so the target's gaps keep their contents."""
    views = (copy.target, copy.source, copy.addend or copy.target)
    ranges = [byte_range(view) for view in views]
    on_host = host.copier(copy)

    def run(target: int, source: int, addend: int) -> None:
        firsts = (target, source, addend if copy.addend else target)
        spans = [(first + part.start, len(part)) for first, part in zip(firsts, ranges, strict=True)]
        with _HostBuffers(device, host) as buffers:
            staged = {span: buffers.fetch(*span) for span in set(spans)}
            device.synchronize()
            on_host(*(staged[span] - part.start for span, part in zip(spans, ranges, strict=True)))
            device.upload(spans[0][0], staged[spans[0]], spans[0][1])

    return run


def byte_range(view: View) -> range:
    """The bytes from a view's lowest address to its highest, as offsets from its first element."""
    ends = [(size - 1) * stride for size, stride in zip(view.shape, view.strides, strict=True)]
    return range(sum(end for end in ends if end < 0), sum(end for end in ends if end > 0) + view.dtype.itemsize)


class _HostBuffers(ExitStack):
    """Host memory, which is freed once the device has done with it."""

    def __init__(self, device: HipContext, host: Device) -> None:
        super().__init__()
        self._device = device
        self._host = host

    def allocate(self, nbytes: int) -> int:
        address = self._host.allocate(nbytes)
        self.callback(self._host.free, address)
        self.callback(self._device.synchronize)
        return address

    def fetch(self, address: int, nbytes: int) -> int:
        """Enqueues a download into a new buffer, and returns that buffer without waiting."""
        copy = self.allocate(nbytes)
        self._device.download(copy, address, nbytes)
        return copy
