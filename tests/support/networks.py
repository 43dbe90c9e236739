"""Whole networks in PyTorch, and real photographs for them."""

import numpy as np
import skimage.data
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

from benchmarks.mobilenet import unit
from benchmarks.resnet import ResNet

# In scikit-image's wheel, with the ImageNet classes that each shows.
PHOTOGRAPHS = {"chelsea": {281, 282, 285}, "coffee": {967, 968}, "rocket": None, "astronaut": None}


def pretrained_resnet(depth):
    model = ResNet(depth)
    model.load_state_dict(load_file(hf_hub_download(f"timm/resnet{depth}.a1_in1k", "model.safetensors")))
    return model.eval().requires_grad_(False)


def photographs(size=(224, 224)):
    images = (torch.from_numpy(getattr(skimage.data, name)()).permute(2, 0, 1)[None] / 255 for name in PHOTOGRAPHS)
    batch = torch.cat([nn.functional.interpolate(image, size, mode="bilinear", antialias=True) for image in images])
    mean, deviation = (np.float32(each)[:, None, None] for each in ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]))
    return np.ascontiguousarray((batch.numpy() - mean) / deviation)


class UNet(nn.Module):
    def __init__(self, widths=(8, 16, 32)):
        super().__init__()
        pairs = list(zip((3, *widths), widths, strict=False))
        self.down = nn.ModuleList(unit(given, width, 3, nn.LeakyReLU(0.1)) for given, width in pairs)
        self.grow = nn.ModuleList(
            nn.Sequential(nn.ConvTranspose2d(width, half, 2, 2), nn.BatchNorm2d(half)) for half, width in pairs[:0:-1]
        )
        self.up = nn.ModuleList(unit(2 * half, half, 3, nn.ReLU()) for half, _ in pairs[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skipped = []
        for layer in self.down:
            skipped.append(x := layer(nn.functional.max_pool2d(x, 2) if skipped else x))
        for grow, layer, skip in zip(self.grow, self.up, skipped[-2::-1], strict=True):
            x = layer(torch.cat([skip, grow(x)], 1))
        return self.head(x).sigmoid()
