"""Marks the regions of a photograph by what an ImageNet classifier sees in each.

    python examples/segment.py cat.jpg regions.png

The uint8 pixels go to the server as they are, at any size, and a label for each comes back. It needs
`pip install huggingface_hub pillow`, which fetches timm's ResNet-18, and a running server.
"""

import argparse
import uuid
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

from convserve.client import Graph, GraphTensor, connect

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]) * 255, np.array([0.229, 0.224, 0.225]) * 255
BACKGROUND = -1


def segmenter(weights: dict[str, np.ndarray], size: tuple[int, int]) -> Graph:
    """ResNet-18 without its pooling, so that it classifies every place. It sees the photograph at `size`."""
    graph = Graph("float16")

    def conv(x: GraphTensor, name: str, norm: str, stride: int = 1) -> GraphTensor:
        w, scale = weights[f"{name}.weight"], weights[f"{norm}.weight"] / np.sqrt(weights[f"{norm}.running_var"] + 1e-5)
        bias = weights[f"{norm}.bias"] - weights[f"{norm}.running_mean"] * scale
        return graph.conv(x, w * scale[:, None, None, None], bias, stride=stride, padding=w.shape[-1] // 2)

    pixels = graph.input("pixels", shape=(-1, -1, -1, 3), dtype="uint8")
    x = graph.transpose(graph.divide(graph.subtract(graph.cast(pixels), MEAN), DEVIATION), (0, 3, 1, 2))
    x = graph.resize(x, size, mode="linear", antialias=True)
    x = graph.max_pool(graph.relu(conv(x, "conv1", "bn1", 2)), 3, stride=2, padding=1)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in weights else 1
        skip = conv(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x
        x = graph.relu(conv(x, f"{block}.conv1", f"{block}.bn1", stride))
        x = graph.relu(graph.add(conv(x, f"{block}.conv2", f"{block}.bn2"), skip))
    # One place alone is too noisy, so each is judged with its neighbours.
    x = graph.average_pool(x, 3, stride=1, padding=1, count_padding=False)
    scores = graph.conv(x, weights["fc.weight"][..., None, None], weights["fc.bias"])
    scores = graph.resize(scores, scale=4, mode="linear")
    # The network was trained to give each class that is present a positive score.
    is_seen = graph.less(0, graph.max(scores, 1, keepdims=True))
    labels = graph.cast(graph.where(is_seen, graph.argmax(scores, 1, keepdims=True), BACKGROUND), "int16")
    graph.output("labels", graph.resize(labels, graph.slice(graph.shape(pixels), 0, 1, 3), mode="nearest-exact"))
    return graph


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photograph", type=Path)
    parser.add_argument("regions", type=Path, help="the photograph, tinted by class")
    given = parser.parse_args()
    with Image.open(given.photograph) as image:
        # Pillow's conversion to RGB clips wider pixels at 255, and does not scale them.
        if image.mode.startswith(("I", "F")):
            raise SystemExit(f"{given.photograph} has more than 8 bits per pixel; save it with 8")
        upright = ImageOps.exif_transpose(image).convert("RGB")
    width, height = (32 * max(round(12 * side / min(upright.size)), 1) for side in upright.size)
    graph = segmenter(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")), (height, width))

    with connect() as c:
        # Under a fixed name, another run would replace this one's program.
        net = c.load_program(graph, name=f"segmenter-{uuid.uuid4()}")
        try:
            labels = net(np.asarray(upright)[None])[0, 0]
        finally:
            c.remove_program(net.name)
    tints = np.random.default_rng(0).integers(256, size=(1001, 3), dtype=np.uint8)
    tints[BACKGROUND] = 0
    Image.blend(upright, Image.fromarray(tints[labels]), 0.5).save(given.regions)
    classes, counts = np.unique(labels[labels != BACKGROUND], return_counts=True)
    for count, number in sorted(zip(counts, classes, strict=True), reverse=True)[:5]:
        row, column = np.argwhere(labels == number).mean(0)
        print(f"class {number}: {count / labels.size:.0%} of the pixels, around row {row:.0f}, column {column:.0f}")


if __name__ == "__main__":
    main()
