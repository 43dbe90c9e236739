"""The layers of workloads.csv, and how PyTorch and the SDK run them."""

import csv
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch

from convserve.client import Client, output_shape

OPS = ("forward", "dgrad", "wgrad")

Shape = tuple[int, ...]


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class Workload:
    name: str
    x: Shape
    w: Shape
    stride: int
    padding: int
    groups: int

    @property
    def keywords(self) -> dict[str, Any]:
        return {"stride": self.stride, "padding": self.padding, "groups": self.groups}

    def with_batch(self, batch: int) -> Self:
        return replace(self, x=(batch, *self.x[1:]))

    def operands(self, dtype: torch.dtype, device: str) -> list[torch.Tensor]:
        """x, w and dy."""
        generator = torch.Generator(device).manual_seed(0)
        shapes = (self.x, self.w, output_shape(self.x, self.w, **self.keywords))
        return [torch.randn(shape, generator=generator, device=device, dtype=dtype) for shape in shapes]

    def geometry_for(self, w: torch.Tensor) -> tuple[Any, ...]:
        """The last arguments of `torch.convolution`."""
        extra, rank = w.ndim - len(self.w), len(self.w) - 2
        stride, padding = [1] * extra + [self.stride] * rank, [0] * extra + [self.padding] * rank
        return stride, padding, [1] * len(stride), False, [0] * len(stride), self.groups

    def in_pytorch(
        self, op: str, x: torch.Tensor, w: torch.Tensor, dy: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        """A bias brings a ReLU with it. A 1-D layer may come as a single row, which is how it can be channels-last."""
        geometry = self.geometry_for(w)
        if op == "forward":
            y = torch.convolution(x, w, bias, *geometry)
            return y if bias is None else y.relu_()
        wanted = [op == "dgrad", op == "wgrad", False]
        gradient: torch.Tensor = torch.ops.aten.convolution_backward(dy, x, w, None, *geometry, wanted)[op == "wgrad"]
        return gradient

    def in_convserve(self, client: Client, op: str, x: Any, w: Any, dy: Any, **keywords: Any) -> Any:
        if op == "forward":
            return client.forward(x, w, **self.keywords, **keywords)
        if op == "dgrad":
            return client.dgrad(dy, w, self.x, **self.keywords, **keywords)
        return client.wgrad(dy, x, self.w, **self.keywords, **keywords)

    def expected(self, op: str, *operands: torch.Tensor) -> torch.Tensor:
        with torch.backends.cudnn.flags(enabled=True, benchmark=False):
            return self.in_pytorch(op, *(operand.double() for operand in operands))


def read(pattern: str = "") -> list[Workload]:
    lines = Path(__file__).with_name("workloads.csv").read_text().splitlines()
    return [
        Workload(
            row["id"], _shape(row["x"]), _shape(row["w"]), int(row["stride"]), int(row["padding"]), int(row["groups"])
        )
        for row in csv.DictReader(line for line in lines if not line.startswith("#"))
        if re.search(pattern, row["id"])
    ]


def channels_last(tensor: torch.Tensor) -> torch.Tensor:
    """A 1-D tensor becomes a single row, since PyTorch has no such format for it."""
    tensor = tensor.unsqueeze(2) if tensor.ndim == 3 else tensor
    layout = torch.channels_last if tensor.ndim == 4 else torch.channels_last_3d
    return torch.empty_like(tensor, memory_format=layout).copy_(tensor)


def check(label: str, actual: Any, expected: torch.Tensor, tolerance: float) -> float:
    """Returns the relative error."""
    difference = torch.as_tensor(actual).to(expected.device).reshape(expected.shape) - expected
    error = float(difference.norm() / expected.norm())
    if not error <= tolerance:
        raise WrongResultError(f"{label} has a relative error of {error:.1e}, and {tolerance:g} is allowed")
    return error


def _shape(text: str) -> Shape:
    return tuple(map(int, text.split("x")))
