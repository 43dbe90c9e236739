"""MobileNetV2 in PyTorch."""

import torch
from torch import nn


def unit(channels: int, filters: int, taps: int, activation: nn.Module, stride: int = 1, groups: int = 1) -> nn.Module:
    conv = nn.Conv2d(channels, filters, taps, stride, taps // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(filters), activation)


class InvertedResidual(nn.Module):
    def __init__(self, channels: int, filters: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide, self.adds = channels * expansion, stride == 1 and channels == filters
        self.expand = unit(channels, wide, 1, nn.ReLU6()) if expansion > 1 else nn.Identity()
        self.depthwise = unit(wide, wide, 3, nn.ReLU6(), stride, groups=wide)
        self.project, self.bn3 = nn.Conv2d(wide, filters, 1, bias=False), nn.BatchNorm2d(filters)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = self.bn3(self.project(self.depthwise(self.expand(x))))
        return x + y if self.adds else y


def mobilenet_v2() -> nn.Module:
    """As in Sandler and others (2018), table 2."""
    layers, channels = [unit(3, 32, 3, nn.ReLU6(), 2)], 32
    stages = zip((16, 24, 32, 64, 96, 160, 320), (1, 2, 3, 4, 3, 3, 1), (1, 2, 2, 2, 1, 2, 1), strict=True)
    for filters, count, stride in stages:
        for position in range(count):
            layers.append(InvertedResidual(channels, filters, 1 if position else stride, 1 if filters == 16 else 6))
            channels = filters
    head = (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.2), nn.Linear(1280, 1000))
    return nn.Sequential(*layers, unit(channels, 1280, 1, nn.ReLU6()), *head)
