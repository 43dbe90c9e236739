"""A network under torch.compile, frozen, channels-last and replayed as a CUDA graph, in a process of its own."""

import copy
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from multiprocessing.synchronize import Barrier, Lock
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch._inductor.config
import torchvision
from torch import nn

from benchmarks.architectures import Detector, UNet3d
from benchmarks.resnet import export, randomised

_HIDING_CYCLES = 200_000
_START_SECONDS = 600


class Network(NamedTuple):
    make: Callable[[], nn.Module]
    sample: tuple[int, ...]
    large_batch: int


def _classifier(name: str, **options: float) -> Network:
    return Network(partial(torchvision.models.get_model, name, **options), (3, 224, 224), 32)


NETWORKS = {
    "DenseNet-121": _classifier("densenet121"),
    "EfficientNet-B0": _classifier("efficientnet_b0", stochastic_depth_prob=0),
    "detector": Network(Detector, (3, 640, 640), 16),
    "MobileNetV2": _classifier("mobilenet_v2"),
    "ResNet-50": _classifier("resnet50"),
    # Untrained, its blocks would be scaled to nothing.
    "ConvNeXt-T": _classifier("convnext_tiny", stochastic_depth_prob=0, layer_scale=0.2),
    "3-D U-Net": Network(UNet3d, (1, 96, 96, 96), 4),
}


def serve(name: str, batch: int, folder: Path, pipe: Connection, gpu: Lock, searched: Barrier) -> None:
    """Writes the model, an input and its float32 result to the folder. Then it times as many replays as asked."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.backends.cudnn.allow_tf32 = False
    torch._inductor.config.freezing, torch._inductor.config.compile_threads = True, 2
    network = NETWORKS[name]
    layout = torch.channels_last if len(network.sample) == 3 else torch.channels_last_3d
    model = randomised(network.make().cuda(), torch.randn(4, *network.sample).cuda())
    x = torch.randn(batch, *network.sample).half().cuda()
    np.savez(folder / "arrays", x=x.cpu().numpy(), y=model(x.float()).cpu().numpy())
    export(model, x[:1].float(), folder / "net.onnx")
    halves, x = copy.deepcopy(model).to(torch.float16, memory_format=layout), x.contiguous(memory_format=layout)  # type: ignore[call-overload]
    torch.cuda.synchronize()
    torch.backends.cudnn.benchmark = True
    with torch.no_grad():
        # cuDNN's search needs an idle GPU.
        searched.wait(_START_SECONDS)
        with gpu:
            halves(x)
            torch.cuda.synchronize()
        compiled, graph = torch.compile(halves), torch.cuda.CUDAGraph()
        for _ in range(2):
            compiled(x)
        with torch.cuda.graph(graph):
            y = compiled(x)
    torch.cuda.empty_cache()
    pipe.send("ready")
    while count := pipe.recv():
        y.fill_(torch.nan)
        pipe.send(([_replay_seconds(graph) for _ in range(count)], y.cpu().numpy()))


def _replay_seconds(graph: torch.cuda.CUDAGraph) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    # As on our side, the device is still busy while the graph is launched.
    torch.cuda._sleep(_HIDING_CYCLES)
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
