"""A full-size detector and a 3-D segmenter, with the layers of YOLOv8s and of nnU-Net."""

import itertools

import torch
from torch import Tensor, nn


def _unit(given: int, made: int, taps: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(given, made, taps, stride, taps // 2, bias=False), nn.BatchNorm2d(made), nn.SiLU())


class _SplitBlock(nn.Module):
    """Half of the channels pass a chain of bottlenecks, and every step of it is concatenated."""

    def __init__(self, given: int, made: int, count: int = 1, adds: bool = False) -> None:
        super().__init__()
        half, self.adds = made // 2, adds
        self.first, self.last = _unit(given, made, 1), _unit((2 + count) * half, made, 1)
        self.chain = nn.ModuleList(nn.Sequential(_unit(half, half), _unit(half, half)) for _ in range(count))

    def forward(self, x: Tensor) -> Tensor:
        parts = list(self.first(x).chunk(2, 1))
        for step in self.chain:
            parts.append(parts[-1] + step(parts[-1]) if self.adds else step(parts[-1]))
        joined: Tensor = self.last(torch.cat(parts, 1))
        return joined


class Detector(nn.Module):
    """Gives a box and a score for each class at 8,400 places of a 640x640 image, before any suppression."""

    centres: Tensor
    strides: Tensor
    steps: Tensor

    def __init__(self, size: int = 640, classes: int = 80, bins: int = 16) -> None:
        super().__init__()
        self.bins, self.classes = bins, classes
        widths = itertools.pairwise((32, 64, 128, 256, 512))
        self.stem = _unit(3, 32, 3, 2)
        self.stages = nn.ModuleList(
            nn.Sequential(_unit(given, made, 3, 2), _SplitBlock(made, made, count, adds=True))
            for (given, made), count in zip(widths, (1, 2, 2, 1), strict=True)
        )
        self.before_pools, self.after_pools = _unit(512, 256, 1), _unit(1024, 512, 1)
        self.up = nn.ModuleList([_SplitBlock(768, 256), _SplitBlock(384, 128)])
        self.shrink = nn.ModuleList([_unit(128, 128, 3, 2), _unit(256, 256, 3, 2)])
        self.down = nn.ModuleList([_SplitBlock(384, 256), _SplitBlock(768, 512)])
        self.boxes, self.scores = (
            nn.ModuleList(
                nn.Sequential(_unit(given, width), _unit(width, width), nn.Conv2d(width, made, 1))
                for given in (128, 256, 512)
            )
            for width, made in ((64, 4 * bins), (128, classes))
        )
        grids = {stride: torch.cartesian_prod(*[torch.arange(size // stride) + 0.5] * 2) for stride in (8, 16, 32)}
        self.register_buffer("centres", torch.cat(list(grids.values())).flip(1).T.contiguous())
        self.register_buffer("strides", torch.cat([torch.full((len(at),), 1.0 * step) for step, at in grids.items()]))
        self.register_buffer("steps", torch.arange(1.0 * bins).view(1, bins, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.stem(x)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pools = [self.before_pools(levels.pop())]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        rising = [self.after_pools(torch.cat(pools, 1))]
        for block in self.up:
            rising.append(block(torch.cat([nn.functional.interpolate(rising[-1], scale_factor=2), levels.pop()], 1)))
        maps = [rising.pop()]
        for shrink, block in zip(self.shrink, self.down, strict=True):
            maps.append(block(torch.cat([shrink(maps[-1]), rising.pop()], 1)))
        heads = zip(maps, self.boxes, self.scores, strict=True)
        rows = torch.cat([torch.cat([box(each), score(each)], 1).flatten(2) for each, box, score in heads], 2)
        box, scores = rows.split([4 * self.bins, self.classes], 1)
        shares = box.view(len(x), 4, self.bins, -1).transpose(1, 2).softmax(1)
        before, after = nn.functional.conv2d(shares, self.steps).view(len(x), 4, -1).chunk(2, 1)
        low, high = self.centres - before, self.centres + after
        return torch.cat([torch.cat([(low + high) / 2, high - low], 1) * self.strides, scores.sigmoid()], 1)


def _stage(given: int, made: int, stride: int = 1) -> nn.Sequential:
    convs = nn.Conv3d(given, made, 3, stride, 1), nn.Conv3d(made, made, 3, 1, 1)
    return nn.Sequential(
        *(each for conv in convs for each in (conv, nn.InstanceNorm3d(made, affine=True), nn.LeakyReLU()))
    )


class UNet3d(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 320), classes: int = 4) -> None:
        super().__init__()
        pairs = list(itertools.pairwise(widths))
        self.down = nn.ModuleList([_stage(1, widths[0]), *(_stage(narrow, wide, 2) for narrow, wide in pairs)])
        self.grow = nn.ModuleList(nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in pairs[::-1])
        self.up = nn.ModuleList(_stage(2 * narrow, narrow) for narrow, _ in pairs[::-1])
        self.head = nn.Conv3d(widths[0], classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        skipped = []
        for stage in self.down:
            skipped.append(x := stage(x))
        for grow, stage, skip in zip(self.grow, self.up, skipped[-2::-1], strict=True):
            x = stage(torch.cat([grow(x), skip], 1))
        logits: Tensor = self.head(x)
        return logits
