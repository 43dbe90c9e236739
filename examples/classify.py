"""Classifies photographs with an ImageNet network, in one round trip.

    python examples/classify.py resnet50.onnx cat.jpg

It needs `pip install "convserve[onnx]" pillow`, and a running server. docs/programs.md says how to get such a file.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from convserve.client import connect

MEAN, DEVIATION = np.array([0.485, 0.456, 0.406]), np.array([0.229, 0.224, 0.225])


def prepared(path: Path) -> np.ndarray:
    with Image.open(path) as image:
        square = ImageOps.fit(ImageOps.exif_transpose(image).convert("RGB"), (224, 224))
    return ((np.asarray(square) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("photographs", type=Path, nargs="+")
    parser.add_argument(
        "--labels", type=Path, help="a text file with the name of one class on each line, in the network's order"
    )
    given = parser.parse_args()
    labels = given.labels.read_text().splitlines() if given.labels else [f"class {number}" for number in range(1000)]

    with connect() as c:
        net = c.load_onnx(given.model, name="classifier", dtype="float16", tuning="background")
        logits = net(np.stack([prepared(path) for path in given.photographs]).astype(np.float16))
        c.remove_program(net.name)
        probabilities = c.softmax(logits.astype(np.float32))
    for path, row in zip(given.photographs, probabilities, strict=True):
        print(f"{path}: " + ", ".join(f"{labels[number]} {row[number]:.0%}" for number in np.argsort(-row)[:5]))


if __name__ == "__main__":
    main()
