"""ResNet-18 and ResNet-50 in PyTorch, with the parameter names that published weights have, and their export."""

import warnings
from pathlib import Path

import torch
from torch import nn

_BLOCKS = {18: (2, 2, 2, 2), 50: (3, 4, 6, 3)}


class _Block(nn.Module):
    def __init__(self, channels: int, width: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        self.result_channels = 4 * width if is_bottleneck else width
        # The filters, taps and stride of each layer.
        layers = [(width, 1, 1)] * is_bottleneck + [
            (width, 3, stride),
            (self.result_channels, 3 - 2 * is_bottleneck, 1),
        ]
        self._depth, given = len(layers), channels
        for number, (filters, taps, step) in enumerate(layers, 1):
            self.add_module(f"conv{number}", nn.Conv2d(given, filters, taps, step, taps // 2, bias=False))
            self.add_module(f"bn{number}", nn.BatchNorm2d(given := filters))
        self.downsample = nn.Sequential()
        if stride > 1 or channels != given:
            self.downsample.extend([nn.Conv2d(channels, given, 1, stride, bias=False), nn.BatchNorm2d(given)])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self._depth + 1):
            y = self.get_submodule(f"bn{number}")(self.get_submodule(f"conv{number}")(y))
            if number == self._depth:
                y += self.downsample(x)
            y = y.relu_()
        return y


class ResNet(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.conv1, self.bn1, channels = nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), 64
        for stage, count in enumerate(_BLOCKS[depth]):
            blocks = nn.Sequential()
            for position in range(count):
                blocks.append(block := _Block(channels, 64 << stage, 1 + (stage and not position), depth >= 50))
                channels = block.result_channels
            self.add_module(f"layer{stage + 1}", blocks)
        self.fc = nn.Linear(channels, 1000)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        for stage in range(1, 5):
            x = self.get_submodule(f"layer{stage}")(x)
        logits: torch.Tensor = self.fc(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1))
        return logits


def randomised(model: nn.Module, sample: torch.Tensor) -> nn.Module:
    """Ready for inference, with each normalisation uneven and fitted to the sample, so that values keep their size."""
    with torch.no_grad():
        for name, module in model.named_modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                # A trained block adds little to its input. An untrained one would amplify every rounding.
                module.weight.uniform_(0.5, 1.5).mul_(0.2 if name.endswith("bn3") else 1)
                module.bias.uniform_(-0.2, 0.5)
                module.momentum = 1.0
        model.train()(sample)
    return model.eval().requires_grad_(False)


def export(model: nn.Module, sample: torch.Tensor, path: Path, *, dynamo: bool = False, folds: bool = True) -> Path:
    """With an input x and an output y. Unless it `folds`, the file keeps its batch normalisations."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model,
            (sample,),
            path,
            input_names=["x"],
            output_names=["y"],
            dynamo=dynamo,
            do_constant_folding=folds,
            optimize=folds,
            verbose=False,
        )
    return path
